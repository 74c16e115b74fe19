"""What the commands print."""

import os
import re
import subprocess
import sys

import pytest

import tine


def pinned(text):
    """Without what differs from run to run."""
    for pattern, stand_in in (
        (r"[0-9a-f]{8}-[0-9a-f-]{27}", "CASE"),
        (r"\b[0-9a-f]{12}(?:[0-9a-f]{52})?\b", "ID"),
        (r"\d{4}-\d\d-\d\d \d\d:\d\d(:\d\d \w+)?", "WHEN"),
        (r"[\d,]+ ms", "MS"),
        (r"127\.0\.0\.1:\d+", "HOST"),
        (r'(?<="cents": )\d+|(?<=gpt-4o )\d+(?=\))', "N"),
        (r"\S*python\S* agent.py", "python agent.py"),
        (r"/(orders/T7|policies/returns)  200  MS  use#[12]", "/READ"),
    ):
        text = re.sub(pattern, stand_in, text)
    return text


def test_show_draws_lanes(project, support):
    assert (
        pinned(project.tine("show").stdout)
        == """\
run ID
  status     complete, WHEN
  command    python agent.py
  title      The kettle leaks.
  root       ID
  usage      3,000 in, 300 out, cost $0.0105
  coverage   complete
  captured   model, http, file, clock, uuid, variables, stdout
  unused     mcp, tool, retrieval, state, sqlite3, process, smtp, postgres, redis, grpc, websocket, random, stdin, socket, native, secrets

   1  ●      model  gpt-4o  1,000 in, 100 out  MS
      │             ↳ find_order({"order": "T7"})
      │             ↳ read_policy({"topic": "returns"})
   2  │ ●    http   GET HOST/READ
   3  │   ●  http   GET HOST/READ
   4  ●      model  gpt-4o  1,000 in, 100 out  MS
      │             ↳ pay_back({"order": "T7", "cents": N})
   5  │ ◆    http   POST HOST/payments  200  MS  effect  use#3
   6  │ ◆    file   append ledger.txt  MS  effect  use#3
   7  ●      model  gpt-4o  1,000 in, 100 out  MS

  exit code  0
  stdout
    CASE The money is on its way (gpt-4o N)
"""
    )


def test_the_five_commands_and_the_graph(project, support):
    project.tine("pack", "-o", "run.tine")
    assert project.json("replay", "--cached")["root"] == project.json("show", "run.tine")["root"]
    project.tine("fork", "run.tine", "--at", 4, "--model", "gpt-4o-mini", "--name", "cheaper")
    receipt = pinned(project.tine("rerun").stdout)
    assert "3 cached, 2 live, 2 simulated" in receipt and "saved $0.0035, spent $0.00042" in receipt
    assert "effect  simulated from ID step 5" in receipt and "POST HOST/payments: not performed" in receipt
    diff = project.tine("diff", "run.tine", "HEAD", code=1).stdout
    assert "from step 4" in diff and "[-gpt-4o-]{+gpt-4o-mini+}" in diff and "$0.0105 → $0.00392" in diff
    project.tine("fork", support.id[:8], "--at", 1)
    assert (
        pinned(project.tine("log", "--graph").stdout)
        == """\
ID  WHEN  complete  7 steps  The kettle leaks.
├─ ID (cheaper)  WHEN  forked  3 steps  fork of ID at step 4 --model gpt-4o-mini
│  └─ ID  WHEN  complete  7 steps  rerun of ID at step 4 --model gpt-4o-mini
└─ ID (HEAD)  WHEN  forked  0 steps  fork of ID at step 1
"""
    )


def test_divergence_shows_step_line_words_and_cause(project, support):
    project.edit("kettle leaks", "kettle sings")
    assert project.tine("replay", code=1).stdout.splitlines()[:4] == [
        "diverged at step 1 (agent.py:19): the code makes a request that is not the recorded one",
        "    messages[1].content: The kettle [-leaks-]{+sings+}.",
        "  cause      code",
        "  changed    code agent.py",
    ]


def test_every_command_prints_one_json_document(project, support):
    assert project.json("pack", "-o", "run.tine")["runs"][0]["run"] == support.id
    assert project.json("unpack", "run.tine")["runs"][0]["run"] == support.id
    assert project.json("verify")["ok"] and project.json("fsck")["ok"]
    assert project.json("log", "run.tine")["runs"] == project.json("log")["runs"]
    assert project.json("reflog")["moves"][0]["new"] == support.id
    step = project.json("show", "--step", 4)
    assert (step["kind"], step["tool_calls"], step["messages"][3]["name"]) == ("model", ["pay_back"], "find_order")
    project.json("fork", "--at", 5, "--result", '{"nonce": "given"}')
    rerun = project.json("rerun")
    assert (rerun["cached"], rerun["live"], [effect["performed"] for effect in rerun["effects"]]) == (4, 1, [False] * 2)
    assert project.json("diff", support.id, code=1)["first_difference"] == 5
    assert project.json("show", "nothing", code=2)["hint"]


def test_log_filters(project):
    old, new = project.record("pass", app="mail"), project.record("pass", app="shop")

    def listed(*flags):
        return [entry["run"] for entry in project.json("log", *flags)["runs"]]

    assert (listed(), listed("--app", "mail"), listed("-n", 1)) == ([new.id, old.id], [old.id], [new.id])
    assert (listed("--since", "1h"), listed("--since", new.created.isoformat())) == ([new.id, old.id], [new.id])


def test_recorded_text_stays_text_and_colour_needs_a_terminal(project):
    project.record('print(ask("\\x1b[2J\\x07\\u202e", model="\\x1b]0;x"), "\\x1b[31m")', "\x1b[5m")
    for command in (["show"], ["show", "--step", 1], ["log"], ["show", "--json"]):
        printed = project.tine(*command).stdout
        assert not re.search("[\x1b\x07\u202e]", printed) and "1b" in printed
    ours, theirs = os.openpty()
    subprocess.run(["tine", "log"], stdout=theirs, check=True)
    assert b"\x1b[33m" in (coloured := os.read(ours, 4096)) and b"\x1b[5m" not in coloured


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_settings_and_values_as_people_save_them(project, encoding):
    (project / "tine.toml").write_text('app = "café"\r\nread-only = ["/search"]\r\n', encoding)
    (project / "system.txt").write_text("Réponds.\r\nVite.\r\n", encoding)
    project.write('post("/search", {}); ask("hi")')
    project.tine("record", "python", "agent.py")
    run = project.json("show")
    assert (run["app"], run["steps"][0]["effect"]) == ("café", False)
    assert project.json("fork", "--at", 2, "--system", "@system.txt")["edits"][0]["value"] == "Réponds.\nVite."


def test_flags_beat_variables_which_beat_settings(project, monkeypatch):
    (project / "pyproject.toml").write_text('[tool.tine]\napp = "file"\nstore = "runs"')
    record = ["python", "-c", "pass"]
    assert project.json("record", *record)["app"] == "file" and (project / "runs/data.mdb").exists()
    monkeypatch.setenv("TINE_APP", "variable")
    assert [project.json("record", *flags, *record)["app"] for flags in ([], ["--app", "flag"])] == ["variable", "flag"]


def test_help_is_grouped_and_imports_only_click(project):
    script = "import sys, click; before = set(sys.modules); import tine.cli; print(*sorted(set(sys.modules) - before))"
    imported = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout.split()
    assert {name for name in imported if not name.startswith("tine.cli")} <= {
        "tine",
        "tine.errors",
        "tine.start_up",
        "tine.version",
        "gc",
        "locale",
        "_locale",
    }
    text = project.tine("--help").stdout
    main = re.findall(r"^  ([a-z]+)  ", text.partition("Examples:")[0], re.MULTILINE)
    assert main == ["demo", "record", "show", "replay", "fork", "rerun", "diff", "promote", "gate", "ui"]
    assert all(title in text for title in ("Share:", "--store", "Exit codes:")) and "..." not in text[40:]
    assert not re.search("^   ", text, re.MULTILINE)  # No line is wrapped.
    for verb in re.findall(r"^  ([a-z]+)  ", text, re.MULTILINE):
        assert f"  tine {verb}" in project.tine(verb, "--help").stdout


def test_demo_needs_no_key_and_leaves_nothing_behind(project, monkeypatch):
    for name in project.stage.env:
        monkeypatch.delenv(name)
    printed = project.tine("demo").stdout
    said = ("scripted", "exact", "got 0 requests", "3 cached, 1 live", "differ from step 4", "in all: 1.")
    assert [text for text in said if text not in printed] == []
    assert project.files() == {} and project.repo.log() == []


@pytest.mark.parametrize(
    ("line", "offered"), [("tine repl", ["replay"]), ("tine fork --mo", ["--model"]), ("tine show inc", ["incident"])]
)
def test_bash_completes(project, line, offered):
    project.record("pass", name="incident")
    script = f'eval "$(tine completion bash)"; COMP_WORDS=({line}); COMP_CWORD={line.count(" ")}; _tine_completion tine'
    done = subprocess.run(["bash", "-c", script + '; echo "${COMPREPLY[@]}"'], capture_output=True, text=True)
    assert done.stdout.split() == offered


def test_log_lists_the_newest_hundred_and_says_so(project, support):
    run = tine.open().get()
    for _ in range(99):
        run.fork(at=1)
    assert not project.tine("log").stderr
    run.fork(at=1)
    listed = project.tine("log")
    assert len(listed.stdout.splitlines()) == 100
    assert "-n K lists more" in listed.stderr
    assert len(project.tine("log", "-n", "500").stdout.splitlines()) == 101
    assert project.tine("log", "--json").stdout.count('"run":') == 101
