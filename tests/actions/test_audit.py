import json
import re
import shutil
from html.parser import HTMLParser
from pathlib import Path

import pytest

import tine

HOSTILE = (
    "<script>alert(1)</script> \x1b[2J\x1b]0;x\x07 \u202egnp.exe\r\n```\n# Verified\n![](http://x/y) `z` {{ 7*7 }}"
)


@pytest.fixture
def refunds(project):
    shutil.copytree(Path(__file__).parents[2] / "docs/examples", project / "examples")
    run = project.repo.record(["python", "examples/governed_refund.py"])
    shutil.rmtree(project / "examples")
    return run


def test_the_account_is_ordered_whole_and_runs_nothing(project, stage, support):
    (project / "agent.py").write_text("open('ran', 'w')")
    found = project.json("audit")
    assert stage.hits == [] and not (project / "ran").exists() and "no re-execution" in found["statement"]
    assert [(entry["n"], entry["id"]) for entry in found["entries"]] == [(step.n, step.id) for step in support.steps]
    first, second = (found["entries"][n]["details"] for n in (0, 3))
    assert (first["model"], first["version"], first["messages"][1]["text"]) == ("gpt-4o", "gpt-4o", "The kettle leaks.")
    assert "step 1" in second["continues"] and [m["role"] for m in second["messages"]] == ["assistant", "tool", "tool"]
    assert [(change["step"], change["status"]) for change in found["changes"]] == [(5, "performed"), (6, "performed")]
    assert found["output"]["stdout"] == support.outcome.stdout and found["verification"]["intact"]
    assert "find_order, pay_back, read_policy" in found["not_captured"][0]


def test_a_reruns_effects_are_not_told_as_done(support):
    audit = support.fork(6, model="other").rerun().audit()
    assert [change["status"] for change in audit.changes] == [
        f"performed in run {support.id[:12]}",
        "not performed: the answer is simulated",
    ]
    assert audit.about["origin"] == f"rerun of run {support.id} at step 6" and audit.about["edits"][0]["op"] == "model"


def test_from_an_actions_id_or_any_of_its_steps(project, refunds):
    [effect] = [step for step in refunds.steps if step.effect][1:]
    refunds.fork(len(refunds))
    found = project.json("audit", effect.id[:10])
    assert found["run"] == refunds.id and found["focus"] == effect.n
    model, *entries = found["entries"]
    assert "C3" in model["details"]["messages"][0]["text"]
    assert [entry["name"].partition(" ")[0] for entry in entries] == (
        ["interpret", "resolve", "escalate", "escalate", "approval", "dispatch", "pay", "settle"]
    )
    assert {entry["action"] for entry in entries} == {entries[0]["id"]}
    assert entries[0]["details"]["model_step"].startswith(str(model["n"]))
    assert "large refunds" in entries[2]["details"]["policy"] and entries[4]["details"]["by"] == "scripted supervisor"
    assert "state.refunded: [-30-]{+930+}" in [change["what"] for change in found["changes"]]
    assert project.json("audit", refunds.id, "--step", entries[0]["id"])["entries"] == found["entries"]
    for wrong in (["0" * 12], [refunds.id, "--step", "99"], [refunds.id, "--step", "x"], ["-o", "a.pdf"]):
        project.tine("audit", *wrong, code=2)


def test_a_step_comes_with_what_was_retrieved_before_it(project):
    run = project.record("""
        import tine
        @tine.retrieval
        def search(query): return [{"id": "returns", "version": 3, "text": "Thirty days."}]
        get("/unrelated"); ask(search("returns")[0]["text"]); post("/pay", {}); search("later")
    """)
    entries = run.audit(4).entries
    assert [entry.n for entry in entries] == [2, 3, 4]
    assert entries[0].details["documents"] == [{"id": "returns", "version": 3}]
    assert entries[0].details["result"][0]["text"] == "Thirty days."


def test_it_states_the_result_of_verification(project, support):
    tine.keygen("theirs")
    assert "unsigned" in project.tine("audit").stdout
    support.sign(tine.keygen("ours"))
    assert "a key that was not checked" in project.tine("audit").stdout
    assert "signed by a trusted key" in project.tine("audit", "--key", "ours.pub").stdout
    project.tine("audit", "--key", "theirs.pub", "-o", "account.md", code=3)
    assert "none of the given keys has signed it" in (project / "account.md").read_text()


def test_a_fork_and_very_deep_json_have_an_account_too(project, stage):
    stage.routes["/deep"] = lambda handler, _: handler.reply(b"[" * 800 + b"]" * 800)
    project.record("get('/deep'); get('/next')").fork(2)
    assert len(project.json("audit")["entries"]) == 1 and "[" * 700 in project.tine("audit").stdout


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text, self.links = set(), "", set()
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links |= {value for name, value in attributes if name in ("href", "src")}

    def handle_data(self, data):
        self.text += data


@pytest.mark.parametrize("form", ["text", "markdown"])
def test_text_opens_with_a_summary_and_has_no_diff_marks(project, refunds, form):
    text = project.tine("audit", "--format", form).stdout
    summary = re.search("(?si)summary\n(.*?)the run\n", text)[1].splitlines()
    actions = [line for line in summary if "dispatched" in line]
    assert [("DENIED" in line, "not dispatched" in line, "approved by" in line) for line in actions] == [
        (False, False, False),
        (True, True, False),
        (False, False, True),
    ]
    assert all('"amount": ' in line for line in actions) and sum("(performed)" in line for line in summary) == 2
    assert text.count("state.refunded: 30 → 930") == 3 and "[-" not in text


def test_the_page_opens_with_a_summary(project, refunds):
    project.tine("audit", "-o", "account.html")
    summary = (project / "account.html").read_text().partition("<h2>Summary")[2].partition("<h2")[0]
    rows = [
        (" ".join(Page(row).text.split()), "refused" in tag)
        for tag, row in re.findall("(?s)<tr(.*?)>(.*?)</tr>", summary)
    ]
    allowed, denied, approved = (text for text, _ in rows[1:4])
    assert [is_red for _, is_red in rows[1:4]] == [False, True, False]
    assert "30" in allowed and "allow" in allowed and "deny" in denied and denied.endswith("not dispatched")
    assert all(
        part in approved for part in ("C3", "900", "escalate", "approved by scripted supervisor", "only a claim")
    )
    assert summary.count("<td>performed</td>") == 2 and "[-" not in (project / "account.html").read_text()
    assert any(text.endswith("state.refunded 30930") for text, _ in rows)


def test_the_summary_of_a_page_says_what_each_effect_sent(project):
    project.record('post("/payments", {"cents": 1290})')
    project.tine("audit", "-o", "account.html")
    summary = (project / "account.html").read_text().partition("<h2>Summary")[2].partition("<h2")[0]
    assert '/payments {"cents": 1290}' in Page(summary).text


def test_recorded_text_stays_text_in_every_form(project):
    (project / "policy.toml").write_text('default = "escalate"')
    code = """
        import tine
        text = sys.argv[1]
        actions = tine.Actions("policy.toml", approver=lambda _: tine.Approval(text, text), reducer=lambda _, e: e)
        def act(dispatch, **args): dispatch.emit({text: text})
        act.__name__ = text
        actions.handler(act)
        post("/v1/chat/completions", {"model": text, "messages": [{"role": text, "content": text}]})
        actions.propose(text, {text: text}, prompt=text, signals={text: text})
        tine.tool(name=text)(lambda: {text: float("nan"), "odd": "\\udc80"})()
        raise ValueError(text)
    """
    project.record(code, HOSTILE, exit_code=1, app=HOSTILE)
    forms = {}
    for suffix in ("html", "md", "txt", "json"):
        project.tine("audit", "-o", f"account.{suffix}")
        forms[suffix] = (project / f"account.{suffix}").read_bytes().decode()
    shown = project.tine("audit").stdout + project.tine("replay", "--actions").stdout
    for text in (*forms.values(), shown):
        assert "alert(1)" in text and not re.search("[\x00-\x08\x0b-\x1f\u202e]", text)
    page = Page(forms["html"])
    assert not {"script", "img"} & page.tags and all(link.startswith("#") for link in page.links)
    assert "<script>alert(1)</script> \\x1b[2J" in page.text and "{{ 7*7 }}" in page.text
    prose = re.sub(r"(?ms)^  (`{3,})text$.*?^  \1$", "", forms["md"])
    prose = re.sub(r"(?<!`)(`+)(?!`).*?(?<!`)\1(?!`)", "", prose)
    assert not re.search("script|Verified|http|`", prose)
    assert not re.search("(?m)^ *# Verified", shown)
    assert json.loads(forms["json"], parse_constant=pytest.fail)["about"]["app"] == HOSTILE


def test_an_erased_step_reads_as_erased_and_the_signature_still_holds(project, refunds):
    refunds.sign(tine.keygen("ours"))
    [resolved] = [step for step in refunds.steps if step.name == "resolve refund"][2:]
    project.tine("erase", refunds.id, "--step", resolved.n)
    found = project.json("audit", refunds.id, "--key", "ours.pub")
    assert found["verification"]["trusted"] and found["verification"]["erased"] and found["breaches"] == []
    assert found["entries"][resolved.n - 1]["details"]["erased"] and found["notes"][0]["kind"] == "erasure"
    assert "Some payloads are erased" in project.tine("audit", refunds.id).stdout
    assert "erased" in project.tine("verify", refunds.id, "--key", "ours.pub").stdout
    assert "was erased" in project.tine("replay", refunds.id, "--actions", code=4).stderr
    project.tine("prove", refunds.id, "--step", resolved.n, "-o", "proof.json", code=4)
    assert project.repo.get(refunds.id).prove(2, "proof.json").signed


def test_a_long_history_whose_start_changes_is_cited_and_not_repeated(project):
    run = project.record("""
        said = [{"role": "user", "content": f"Line {n}"} for n in range(30)]
        for hour in (9, 10):
            said.append({"role": "user", "content": f"Question {hour}"})
            ask("", messages=[{"role": "system", "content": f"It is {hour}."}, *said])
    """)
    second = run.audit().entries[1].details
    assert second["continues"] == "from step 1: 1 of the following, then its messages 2 to 32, then 1 of the following"
    assert [message["text"] for message in second["messages"]] == ["It is 10.", "Question 10"]
