import csv
import subprocess
import sys
from xml.etree import ElementTree

import pytest

import tine


def classes(result):
    return [row.class_ for row in result.results]


@pytest.mark.parametrize(
    ("old", "new", "class_"),
    [
        ("import tine", "import tine  # a comment", "identical"),
        ("Help the", "Spurn the", "diverged"),
        ('print(message["content"])', 'print("Done")', "same-outcome"),
        ('print(message["content"])', "sys.exit(3)", "outcome-flip"),
        ('print(message["content"])', 'post("/mail", 1)', "new-effect"),
    ],
)
def test_each_class_offline(project, golden, old, new, class_):
    project.edit(old, new)
    result = tine.gate("golden")
    assert classes(result) == [class_] * 3 and result.ok == (class_ in ("identical", "same-outcome"))
    assert tine.gate(golden[0], forbid=["error"]).ok and project.stage.hits == []


ENTRY = """
import random, tine
@tine.entry
def handle():
    get("/order")
    pass
    return "On its way"
if __name__ == "__main__":
    handle()
"""


def promote_entry(project, source=ENTRY):
    project.write(source)
    subprocess.run([sys.executable, "agent.py"], capture_output=True)
    tine.promote(project.repo.get(), "golden")


def test_another_result_fails_and_each_format_has_both_values(project):
    promote_entry(project)
    project.edit("On its way", "On its way back")
    flags = "--junit", "report.xml", "--markdown", "report.md", "--csv", "report.csv"
    shown = [project.tine("gate", "golden", *flags, code=1).stdout, *((project / f).read_text() for f in flags[1::2])]
    assert all('"On its way"' in text and '"On its way back"' in text for text in shown)
    for verb in ("gate", "eval"):
        [row] = project.json(verb, "golden", code=1)["results"]
        assert (row["class"], row["expected"], row["outcome"]) == ("outcome-flip", "On its way", "On its way back")
    assert tine.accept("golden").replaced and tine.gate("golden").ok


@pytest.mark.parametrize(
    ("before", "old", "new", "class_"),
    [
        ("pass", 'return "On its way"', "return None", "outcome-flip"),
        ("raise KeyError('a')", "KeyError", "TypeError", "outcome-flip"),
        ("sys.exit('no stock')", "no stock", "no card", "outcome-flip"),
        ("pass", "pass", "print('hello')", "same-outcome"),
        ("pass", "pass", "print(random.random())", "diverged"),
        ("pass", "pass", "print('hello'); import ctypes; ctypes.CDLL(None)", "diverged"),
        ("tine.outcome('sent')", "On its way", "Sent", "same-outcome"),
        ("tine.outcome('sent')", "'sent'", "'kept'", "outcome-flip"),
        ("tine.outcome('sent')", 'return "On its way"', "raise KeyError", "diverged"),
        ("tine.outcome('sent')", 'return "On its way"', "sys.exit(3)", "diverged"),
    ],
)
def test_each_ending_after_the_same_steps(project, before, old, new, class_):
    promote_entry(project, ENTRY.replace("pass", before))
    project.edit(old, new)
    assert classes(tine.gate("golden")) == [class_]


def test_a_broken_file_is_a_row_and_reports_stay_text(project, golden):
    golden[1].write_bytes(golden[1].read_bytes()[:-9])
    project.edit("Help the", "\\x1b[2J|`<b>& the")
    golden[2].rename("golden/=cmd|<x>.tine")
    flags = "--junit", "report.xml", "--markdown", "report.md", "--csv", "report.csv"
    rows = project.json("gate", "golden", *flags, code=1)["results"]
    assert [row["class"] for row in rows] == ["diverged", "diverged", "error"]
    suite = ElementTree.parse("report.xml").find("testsuite")
    assert (suite.get("failures"), suite.get("errors")) == ("2", "1") and "<b>" in suite.find(".//failure").text
    table = (project / "report.md").read_text().splitlines()[4:]
    assert len(table) == 4 and "2 runs" in table[2] and all(line.replace("\\|", "").count("|") == 4 for line in table)
    assert len(list(csv.reader((project / "report.csv").open()))) == 4
    assert "\x1b" not in project.tine("gate", "golden", code=1).stdout


def test_an_empty_suite_and_a_wrong_class_are_errors(project):
    (project / "golden").mkdir()
    assert "is empty" in project.tine("gate", "golden", code=2).stderr
    assert "no class 'flip'" in project.tine("gate", "golden", "--forbid", "flip", code=2).stderr


def test_a_fresh_checkout_needs_consent_and_stores_no_run(project, golden, move_elsewhere):
    move_elsewhere()
    assert "--trust" in project.tine("gate", "golden", code=4).stdout
    project.tine("gate", "golden", "--trust")
    assert project.repo.log() == []


def test_a_run_that_hangs_is_an_error_row(project, golden):
    project.edit("while True:", "import time; time.sleep(60 * ('1' in sys.argv[1]))\nwhile True:")
    assert classes(tine.gate("golden", timeout=8)) == ["identical", "error", "identical"]


def test_accepting_a_change(project, golden):
    head = project.repo.get()
    project.tine("label", golden[0], "customer=happy")
    project.edit("Help the", "Serve the")
    assert project.json("accept", "golden")["replaced"] == [str(file) for file in golden]
    assert project.stage.seen("effect") == [] and project.repo.get() == head
    assert tine.gate("golden").ok and project.repo.get(golden[0]).labels == {"customer": "happy"}
    assert tine.accept("golden").replaced == []


def test_promote_overwrites_no_other_run(project, golden, shopkeeper):
    assert sum(name.startswith("promoted/") for name in project.repo.refs()) == 3
    with pytest.raises(tine.RefusedError, match="another run"):
        tine.promote(shopkeeper(), "golden", name="case-0")
    with pytest.raises(tine.RefusedError, match="forked"):
        tine.promote(project.repo.get().fork(2), "golden")


def test_a_crash_is_not_accepted(project, golden):
    before = golden[0].read_bytes()
    project.edit("import tine", "import absent")
    assert (
        "ModuleNotFoundError" in project.tine("accept", golden[0], code=1).stdout and golden[0].read_bytes() == before
    )
