"""`record` leaves the program as it is, and a replay finds and starts it again."""

import os
import signal
import subprocess
import sys

import pytest

import tine


def test_output_and_exit_code_pass_through(project):
    project.write('print("out"); print("err", file=sys.stderr); sys.exit(7)')
    done = project.tine("record", "--", "python", "agent.py", code=7)
    assert done.stdout == "out\n" and done.stderr.startswith("err\nRecorded")
    done = project.tine("record", "--json", "python", "agent.py", "--json", code=7)
    assert done.stdout.startswith("{") and "out\n" in done.stderr


def start_recording(traps):
    command = ["sh", "-c", f"{traps} exec tine record -- python agent.py"]
    return subprocess.Popen(command, stdout=subprocess.PIPE, process_group=0)


@pytest.mark.parametrize("send", [os.kill, os.killpg])
@pytest.mark.parametrize(
    ("number", "traps"), [(signal.SIGINT, ""), (signal.SIGTERM, ""), (signal.SIGINT, "trap '' INT;")]
)
def test_signal_reaches_the_program_exactly_once(project, send, number, traps):
    project.write(f"""
        import signal, time
        got = []
        signal.signal({int(number)}, lambda *_: got.append(1))
        time.sleep(0.1); print("ready", flush=True)
        while not got: time.sleep(0.01)
        time.sleep(0.5); print(len(got))
    """)
    with start_recording(traps) as recorder:
        recorder.stdout.readline()
        send(recorder.pid, number)
        assert (recorder.stdout.read(), recorder.wait()) == (b"1\n", 0)
    assert [gap.boundary for gap in project.repo.get().coverage.gaps] == ["signal"]


@pytest.mark.parametrize("send", [os.kill, os.killpg])
def test_a_signal_that_the_program_inherits_as_ignored_changes_nothing(project, send):
    project.write("""
        import signal, time
        time.sleep(0.1); print(signal.getsignal(signal.SIGINT).name, signal.getsignal(signal.SIGHUP).name, flush=True)
        while not os.path.exists("../sent"): time.sleep(0.01)
        time.sleep(1)
    """)
    with start_recording("trap '' INT HUP;") as recorder:
        said = recorder.stdout.readline()
        send(recorder.pid, signal.SIGINT)
        send(recorder.pid, signal.SIGHUP)
        (project / "../sent").touch()
    run = project.repo.get()
    assert (said, recorder.returncode, run.status) == (b"SIG_IGN SIG_IGN\n", 0, "complete")
    assert run.coverage.complete or sys.platform != "linux"  # Only Linux says which signals a process ignores.


def test_ctrl_c_in_a_call_leaves_an_interrupted_run(project):
    project.write('ask("hi"); get("/slow")')
    with subprocess.Popen(
        ["tine", "record", "--", "python", "agent.py"], stderr=subprocess.PIPE, process_group=0
    ) as recorder:

        def interrupt(handler, hit):
            os.killpg(recorder.pid, signal.SIGINT)
            project.stage.released.wait(30)

        project.stage.routes["/slow"] = interrupt
        assert b"KeyboardInterrupt" in recorder.stderr.read() and recorder.wait() == 130
    run = project.repo.get()
    assert (run.status, [step.error for step in run.steps]) == ("interrupted", [None, "interrupted"])
    del project.stage.routes["/slow"]
    assert [step.origin for step in run.rerun().steps] == ["cached", "live"]


def test_hard_exit_and_exit_handlers_are_recorded(project):
    project.exact(project.record("import time; print(time.time(), flush=True); os._exit(5)", exit_code=5))
    run = project.record('import atexit; atexit.register(post, "/bye", {})')
    assert len(run) == 1
    project.exact(run)


@pytest.mark.parametrize(
    "command", [["python", "-m", "agent"], ["./agent.py"], ["env", "A=1", "python", "-u", "agent.py"]]
)
def test_ways_to_start_a_program(project, command):
    project.write('print(ask("hi"))')
    project.edit("import json", "#!/usr/bin/env python\nimport json")
    (project / "agent.py").chmod(0o755)
    run = project.repo.record(command)
    assert len(run) == 1 and run.coverage.complete
    project.exact(run)


def test_what_a_wrapper_script_does_is_not_done_again(project):
    project.write('print(ask("hi"))')
    run = project.repo.record(["sh", "-c", "echo paid >> ledger.txt; python agent.py"])
    replay = run.replay()
    assert (replay.verdict, replay.root) == ("equivalent", run.root)
    assert replay.findings == ["not compared: what sh does around the Python program"]
    assert (project / "ledger.txt").read_text() == "paid\n" and project.stage.hits[1:] == []


def test_interpreter_without_tine_borrows_it(project):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", "../bare"], check=True)
    project.write('print(ask("hi"), [entry for entry in sys.path if "-packages" in entry and "bare" not in entry])')
    run = project.repo.record(["../bare/bin/python", "agent.py"])
    assert run.outcome.stdout.endswith(" []\n")
    project.exact(run)


def test_replay_finds_its_folder(project, monkeypatch):
    (project / "app").mkdir()
    project.write('ask("hi")', "app/agent.py")
    monkeypatch.chdir("app")
    run = project.record()
    monkeypatch.chdir("..")
    project.exact(run)
    project.write('ask("a copy that differs")')
    assert project.diverged(run).step == 1


def test_file_from_elsewhere_runs_only_with_consent(project, support, move_elsewhere):
    support.save("run.tine")
    assert project.repo.get("run.tine").replay().verdict == "exact"
    move_elsewhere()
    repo = tine.open()
    refused = repo.get("run.tine").replay()
    assert refused.verdict == "refused" and "agent.py" in refused.refusal.message
    assert repo.get("run.tine").replay(trust=True).verdict == "exact"
    assert repo.get("run.tine").replay(["python", "agent.py"]).verdict == "exact"
    assert not (project / ".tine").exists()
    for run in (*repo.unpack("run.tine"), repo.get("run.tine").fork(4)):
        assert run.replay().verdict == "refused"
        with pytest.raises(tine.RefusedError):
            run.rerun()


@pytest.mark.parametrize(("answer", "code"), [(b"y\n", 0), (b"\n", 4)])
def test_terminal_is_asked_for_consent(project, support, move_elsewhere, answer, code):
    support.save("run.tine")
    move_elsewhere()
    ours, theirs = os.openpty()
    os.write(ours, answer)
    assert subprocess.run(["tine", "replay", "run.tine"], stdin=theirs, stderr=theirs).returncode == code


def test_file_from_elsewhere_does_not_choose_who_gets_the_key(project, support, move_elsewhere, monkeypatch):
    support.fork(4).save("fork.tine")
    move_elsewhere()
    monkeypatch.delenv("STAGE")
    with pytest.raises(tine.RefusedError, match="set STAGE yourself"):
        tine.open().get("fork.tine").rerun(trust=True)
    assert project.stage.hits == []
