"""A run follows `exec`, and a notebook's executor into its kernel."""

import json

import pytest

from tests.stage import KEY
from tine.errors import RefusedError

RESTARTS = """
    import random, uuid
    print(random.random(), uuid.uuid4(), flush=True)
    if "AGAIN" not in os.environ:
        os.environ["AGAIN"] = "yes"
        os.execvp("python", ["python", "agent.py"])
    print(os.environ["AGAIN"], hash("seeded"), "TINE_SESSION" in os.environ, ask("Hi"))
    post("/payments", {"cents": 5})
"""


def test_an_exec_before_the_first_step_is_followed(project):
    run = project.record(RESTARTS)
    assert [step.kind for step in run.steps] == ["model", "http"] and not run.coverage.gaps
    assert len(set(run.outcome.stdout.splitlines())) == 3 and " False " in run.outcome.stdout
    project.exact(run)
    branch = run.fork(1, model="other").rerun()
    assert [hit.json["model"] for hit in project.stage.hits] == ["other"]
    project.exact(branch)
    project.edit('"cents": 5', '"cents": 6')
    assert project.diverged(run).step == 2


IN_ROUNDS = """
    import subprocess, time
    n = int((sys.argv[1:] or "0")[0])
    get("/orders/1", authorization="Bearer " + "".join(reversed(os.environ["OPENAI_API_KEY"]))) if n == 0 else None
    subprocess.run(f"echo round {n} > made.txt", shell=True)
    notes = open("notes.txt").read() + ask(f"Go on {time.time()} " + open("made.txt").read())
    with open("notes.txt", "w") as file: file.write(notes)
    post("/payments", {"cents": 5 + n})
    print(notes, flush=True)
    if n < 2:
        os.execv(sys.executable, [sys.executable, "agent.py", str(n + 1)])
    ask("".join(reversed(os.environ["OPENAI_API_KEY"]))) if os.environ.get("LEAK") else None
"""


def test_an_exec_after_steps_is_followed(project):
    (project / "notes.txt").write_text("Start.")
    run = project.record(IN_ROUNDS)
    assert [step.kind for step in run.steps] == ["http", *["process", "model", "file", "http"] * 3]
    (project / "made.txt").unlink()
    assert not project.exact(run).notes
    before = project.files()
    branch = run.fork(7, model="other").rerun()
    assert [hit.json["model"] for hit in project.stage.hits] == ["other"] * 2 and project.files() == before
    project.exact(branch)
    project.edit("5 + n", "5 + min(n, 1)")
    assert project.diverged(run).step == 13


def test_a_secret_stays_out_after_an_exec_and_the_run_is_not_resumed(project, monkeypatch):
    monkeypatch.setenv("LEAK", "yes")
    (project / "notes.txt").write_text("Start.")
    run = project.record(IN_ROUNDS + "    os.kill(os.getpid(), 9)", exit_code=-9)
    assert KEY[::-1].encode() in project.recorded_hits[-1].body and KEY[::-1].encode() not in project.stored()
    with pytest.raises(RefusedError, match="exec"):
        run.resume()


@pytest.mark.parametrize(
    ("before", "command"),
    [
        ('ask("Hi")', '[sys.executable, "-I", "agent.py", "again"]'),
        ("pass", '[sys.executable, "-I", "agent.py", "again"]'),
        ("pass", '["/usr/bin/env", sys.executable, "agent.py", "again"]'),
    ],
)
def test_any_other_exec_is_a_gap_and_is_blocked(project, before, command):
    code = f"""
        if not sys.argv[1:]:
            {before}
            words = {command}
            os.execv(words[0], words)
        post("/payments", {{}})
    """
    run = project.record(code)
    assert project.recorded_hits[-1].path == "/payments" and run.replay().verdict == "refused"
    run = project.record(code.replace("os.execv(words[0], words)", "sys.exit()"))
    project.write(code)
    assert "blocked" in project.diverged(run).reason


def notebook(project, *sources):
    cell = {"cell_type": "code", "metadata": {}, "outputs": [], "execution_count": None}
    cells = [cell | {"id": f"c{n}", "source": source} for n, source in enumerate(sources)]
    (project / "agent.ipynb").write_text(
        json.dumps({"cells": cells, "metadata": {}, "nbformat": 4, "nbformat_minor": 5})
    )


def record_notebook(project, *words, code=0):
    project.write("", "calls.py")
    project.tine("record", "--", "jupyter", *words, "agent.ipynb", code=code)
    project.stage.hits.clear()
    return project.repo.get()


@pytest.fixture(autouse=True)
def own_jupyter(project, monkeypatch):
    for name in ("JUPYTER_DATA_DIR", "JUPYTER_CONFIG_DIR", "IPYTHONDIR"):
        monkeypatch.setenv(name, str(project.folder.parent / "jupyter"))


def test_a_notebook_replays_without_jupyter(project):
    notebook(
        project,
        "from calls import *\nimport asyncio, random\nprint(ask(f'Pick {random.random()}'))",
        "await asyncio.gather(asyncio.to_thread(ask, 'a'), asyncio.sleep(0))",
        "post('/payments', {'cents': 5});",
        "display({'total': 7})\nobject()",
    )
    run = record_notebook(project, "nbconvert", "--execute", "--inplace")
    assert [step.kind for step in run.steps] == ["model", "model", "http"] and "{'total': 7}" in run.outcome.stdout
    before = project.files()
    replay = run.replay()
    assert (replay.verdict, replay.root) == ("equivalent", run.root), replay.divergence
    assert project.files() == before and not project.stage.hits
    run.fork(2, model="other").rerun()
    assert [hit.json["model"] for hit in project.stage.hits] == ["other"]
    project.edit("display({'total': 7})", "display({'total': 8})", "agent.ipynb")
    assert "8" in str(project.diverged(run).diff)


def test_a_shown_number_is_not_taken_for_an_objects_address(project):
    notebook(project, "'paid at 0x52908400098527'")
    run = record_notebook(project, "execute")
    project.edit("0x529", "0x777", "agent.ipynb")
    assert "0x777" in str(project.diverged(run).diff)


def test_a_cell_that_fails_ends_the_replay_too(project):
    notebook(project, "from calls import *\nask('Hi')", "1 / 0", "post('/payments', {})")
    run = record_notebook(project, "execute", code=1)
    assert (run.status, run.outcome.exception) == ("failed", "ZeroDivisionError: division by zero")
    assert run.replay().root == run.root
