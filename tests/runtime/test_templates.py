"""A copy of a process must do what a fresh one does. Each test runs both, and compares all that they report."""

import asyncio
import os
import select
import signal
import subprocess
import sys
import textwrap
import threading
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

import tine
from tests.project import needs
from tests.stage import next_move
from tine import sandbox
from tine.objects.reads import decode_reads
from tine.providers.base import Answer

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux copies processes")

MODELS = ("red", "green")
CHAT = """
import asyncio, openai
messages = []
def said(text):
    messages.append({"role": "user", "content": text})
    return {"model": "kind", "messages": messages}
"""


@pytest.fixture(autouse=True)
def steady_model(project):
    project.stage.next_move = lambda model, messages, tools: Answer(f"{model} read {messages[-1].text[:200]}")


def summary(run):
    steps = [(step.kind, step.name, step.origin, step._record.key, step._record.output) for step in run.steps]
    receipt = run.receipt
    made_of = run.manifest.code, run.manifest.packages, run.manifest.layout
    return run.status, run.root, steps, run.outcome, made_of, run.coverage.gaps, receipt.notes, receipt.enforcement


def trials(project, run, at, edits=None):
    """Returns the reruns of a `warm` block, after checking that fresh ones are the same and send the same."""
    edits, before = edits or [{"model": model} for model in MODELS], project.files()

    def rerun_all():
        project.stage.hits = []
        reruns = [run.fork(at, **each).rerun() for each in edits]
        return reruns, [(hit.path, hit.body) for hit in project.stage.hits]

    fresh, sent_afresh = rerun_all()
    with tine.warm():
        copies, sent = rerun_all()
    assert [*map(summary, copies)] == [*map(summary, fresh)]
    assert sent == sent_afresh and not project.stage.seen("effect") and project.files() == before
    return copies


def reasons(reruns):
    return {rerun.receipt.afresh for rerun in reruns}


def reads_of(run):
    return decode_reads(run._objects.blob(run._record.reads))


def suite(project, code, *arguments):
    project.write(code)
    return [project.record(None, *words.split()) for words in arguments]


def gated(project, runs):
    """Returns the class of each run and why it started afresh, after checking the class against a fresh replay."""
    before, results = project.files(), tine.gate(runs, workers=1).results
    for run, result in zip(runs, results, strict=True):
        replay = run.replay()
        assert (result.class_ == "identical") == (replay.verdict == "exact")
        assert result.divergence == replay.divergence
    assert project.stage.hits == [] and project.files() == before
    return [(result.class_, result.afresh) for result in results]


# Trials


def test_the_prefix_runs_once_and_no_trial_sees_what_another_did(project):
    run = project.record("""
        import time
        token, seen = time.clock_gettime_ns(time.CLOCK_MONOTONIC), [ask("one")]  # That clock is not recorded.
        seen.append(ask("two"))
        print(seen, token)
    """)
    with tine.warm():
        printed = [run.fork(2, model=model).rerun().outcome.stdout.rpartition(" ") for model in MODELS]
    assert [seen for seen, _, _ in printed] == [f"['kind read one', '{model} read two']" for model in MODELS]
    assert len({token for _, _, token in printed}) == 1


def test_files_output_and_exit_handlers(project):
    (project / "notes.txt").write_text("a\nb\nc\n" * 5000)
    run = project.record("""
        import atexit, logging
        atexit.register(lambda: print("at exit", open("out/both.txt").read()))
        logging.basicConfig(filename="app.log", level="INFO")
        os.mkdir("out")
        notes = open("notes.txt", "rb", buffering=0)
        os.chdir("out")
        both = open("both.txt", "w")
        both.write("on disk ")
        both.flush()
        both.write("in the buffer ")
        print(notes.read(2), end=" unfinished ")
        logging.info(ask("one"))
        post("/refund", {})
        both.write(answer := ask("two"))
        both.close()
        logging.info(answer)
        open(answer.split()[0] + ".txt", "x").close()
        print(notes.read(2), sorted(os.listdir()), open("../app.log").read())
        os.chdir("..")
    """)
    reruns = trials(project, run, 3)
    assert reasons(reruns) == {""}
    assert "['both.txt', 'green.txt']" in reruns[1].outcome.stdout
    project.exact(reruns[1])


def test_recorded_and_seeded_chance_is_the_same_and_new_chance_is_not(project):
    run = project.record("""
        import random, time, uuid
        own = random.Random()
        ask(f"{time.time()} {uuid.uuid4()} {own.random()}")
        answer = ask(f"{time.time()} {random.random()} {own.random()}")
        if answer.startswith("blue"):
            print(random.random())
    """)
    assert reasons(trials(project, run, 2)) == {""}
    with tine.warm():
        assert len({run.fork(2, model="blue").rerun().outcome.stdout for _ in range(2)}) == 2
    seeded = project.record("import random\nrandom.seed(1)\nask('one')\nprint(ask('two'), random.random())")
    assert reasons(trials(project, seeded, 2)) == {""}


def test_a_fork_at_every_step_of_a_program_that_uses_files_and_children(project):
    run = project.record("""
        import shutil, signal, subprocess, tempfile
        signal.signal(signal.SIGUSR1, lambda *_: print("signal"))
        signal.raise_signal(signal.SIGUSR1)
        log, draft = open("log.txt", "a"), tempfile.NamedTemporaryFile("w+")
        print("begun", file=log, flush=True), print("draft", file=draft, flush=True)
        open("a.txt", "w").close()
        os.replace("a.txt", "b.txt")
        os.chmod("b.txt", 0o600)
        shutil.copyfile("b.txt", "c.txt")
        print(subprocess.check_output(["echo", "hi"]), file=draft, flush=True)
        os.remove("b.txt")
        print(ask("one"), file=log, flush=True)
        print(sorted(os.listdir()), open("log.txt").read(), open(draft.name).read())
    """)
    assert len(run) == 8
    for step in run.steps:
        why = "it has a pipe open" if step.kind == "process" else ""
        assert reasons(trials(project, run, step.n, [{"model": "red"} if step.n < 8 else {}])) == {why}


NEW_CHANCE = {
    "a random number": "__import__('random').random()",
    "a UUID": "__import__('uuid').uuid4()",
    "a generator": "__import__('random').Random().random()",
    "a secret": "__import__('secrets').token_hex()",
    "a library's id": "__import__('shop').ID",
    "the time": "__import__('time').time_ns()",
}


@pytest.mark.parametrize("draw", NEW_CHANCE)
def test_trials_do_not_share_what_the_recording_does_not_hold(project, library, draw):
    library.write_text("import uuid\nID = uuid.uuid4()")
    run = project.record("drawn = None\nask('one')\nprint(ask('two'), drawn)")
    project.edit("None", NEW_CHANCE[draw])
    with tine.warm():
        reruns = [run.fork(2).rerun() for _ in range(2)]
    assert len({rerun.outcome.stdout for rerun in reruns}) == 2
    assert reasons(reruns) == {"it draws a time or a random value that the recording does not hold"}


def test_a_library_that_remembers_its_process_id(project):
    run = project.record("""
        import multiprocessing
        worker = multiprocessing.Process()
        ask("one")
        print(ask("two"), worker.start(), worker.join())
    """)
    assert reasons(trials(project, run, 2, [{"model": "red"}])) == {"multiprocessing asks for its process id"}


def test_holding_a_program_sends_it_no_signal(project):
    run = project.record("""
        import signal
        ended = []
        signal.signal(signal.SIGCHLD, lambda *_: ended.append("a child"))
        print(ask("one"), ask("two"), ended)
    """)
    assert reasons(trials(project, run, 2, [{"model": "red"}])) == {""}


@pytest.mark.parametrize("look", ["os.path.exists('rules/strict')", "bool(os.listdir('rules'))"])
def test_a_file_that_appears_is_not_hidden(project, look):
    (project / "rules").mkdir()
    run = project.record(f"is_strict = {look}\nask('one')\nask('two')\nprint(is_strict)")
    with tine.warm():
        assert run.fork(2).rerun().receipt.afresh == ""
        (project / "results.txt").touch()
        assert run.fork(2).rerun().receipt.afresh == ""
        (project / "rules/strict").touch()
        assert run.fork(2).rerun().outcome.stdout == "True\n"


def test_a_large_log_is_not_written_out_for_each_trial(project):
    with open("audit.log", "wb") as log:
        log.truncate(1 << 28)
    run = project.record("""
        with open("audit.log", "a") as log:
            log.write(ask("one"))
        ask("two")
        found = os.stat("audit.log")
        print(found.st_size, found.st_blocks * 512 < 1 << 27, os.pread(os.open("audit.log", 0), 99, 1 << 28))
    """)
    assert reasons(trials(project, run, 3, [{"model": "red"}])) == {""}


def test_each_trial_has_its_own_edits(project):
    project.stage.next_move = next_move
    run = project.record_agent("support.py")
    project.stage.next_move = lambda model, messages, tools: Answer(f"{model} {[each.text for each in messages]}")
    at = [step.n for step in run.steps if step.kind == "model"][1]
    edits = [{}, {"tool_results": {"read_policy": "No returns."}}, {"result": "Bye."}, {"system": "Be brief."}]
    reruns = trials(project, run, at, edits)
    assert reasons(reruns) == {""} and len({rerun.root for rerun in reruns}) == len(edits)


def test_the_sdk_with_and_without_an_event_loop(project):
    plain = 'client = openai.OpenAI()\nfor n in "123": print(client.chat.completions.create(**said(n)).choices)'
    awaited = """
        async def main():
            client = openai.AsyncOpenAI()
            for n in "123":
                print((await client.chat.completions.create(**said(n))).choices, await asyncio.to_thread(str, n))
        asyncio.run(main())
    """
    for code in (plain, awaited):
        run = project.record(CHAT + textwrap.dedent(code))
        assert reasons(trials(project, run, 3)) == {""}


def test_copies_that_run_side_by_side_have_their_own_event_loops(project):
    run = project.record("""
        import asyncio
        async def main():
            ask("one")
            print(ask("two"), sum([await asyncio.to_thread(int, n) for n in range(300)]))
        asyncio.run(main())
    """)
    both = threading.Barrier(2, timeout=60)
    project.stage.next_move = lambda *_: (both.wait(), Answer("met"))[1]
    results = tine.evaluate(run, 2, trials=2, workers=2, timeout=60).results
    assert [(result.afresh, result.rerun.outcome.stdout) for result in results] == [("", "met 44850\n")] * 2


def test_the_time_for_which_a_process_is_held_does_not_count(project):
    run = project.record("""
        import asyncio, time
        async def main():
            clock, real = asyncio.get_running_loop().time, lambda: time.clock_gettime(time.CLOCK_MONOTONIC)
            began, really_began = clock(), real()
            ask("one")
            print((real() - really_began) - (clock() - began))
        asyncio.run(main())
    """)
    with tine.warm():
        run.fork(1).rerun()
        threading.Event().wait(0.3)
        assert float(run.fork(1).rerun().outcome.stdout) > 0.25


@pytest.mark.parametrize(
    "ending",
    [
        "sys.exit(3)",
        "raise ValueError(answer)",
        "os._exit(4)",
        "class Stop(SystemExit): code = 5\n    raise Stop",
        "__import__('signal').raise_signal(9)",
    ],
    ids=["exit", "exception", "_exit", "own code", "kill"],
)
def test_a_trial_that_ends_badly(project, ending):
    run = project.record(f"ask('one')\nanswer = ask('two')\nif 'red' in answer:\n    {ending}")
    reruns = trials(project, run, 2)
    assert reasons(reruns) == {""} and [rerun.outcome.exit_code != 0 for rerun in reruns] == [True, False]


THREAD = "import threading\nthreading.Thread(target=threading.Event().wait, daemon=True).start()"
POOL = "import threading, concurrent.futures as f\npool, own = f.ThreadPoolExecutor(1), threading.local()\n"
OBSTACLES = {
    "other threads are at work": THREAD,
    "the threads of a pool have state of their own": POOL + "pool.submit(setattr, own, 'n', 1).result()",
    "it has opened an SQLite database": "import sqlite3\ndb = sqlite3.connect('shop.db')",
    "it has a socket open": "import socket\nends = socket.socketpair()",
    "it has a pipe open": "ends = os.pipe()",
    "it has a temporary file open": "import tempfile\nfile = tempfile.TemporaryFile()",
    "it has lock open": "import fcntl\nfcntl.flock(file := open('lock', 'w'), fcntl.LOCK_EX)",
    "it has shared memory": "import mmap\nmemory = mmap.mmap(-1, 10)",
    "it has set an alarm": "import signal\nsignal.alarm(500)",
    "it asks for its process id": "os.getpid()",
    "a debugger or a profiler watches it": "sys.setprofile(lambda *_: None)",
    "multiprocessing asks for its process id": "import multiprocessing as m\n(p := m.Process()).start(), p.join()",
    "it calls exec": "sys.argv[1:] or os.execv(sys.executable, [*sys.orig_argv, 'again'])",
}


@pytest.mark.parametrize("why", OBSTACLES)
def test_what_cannot_be_copied_starts_afresh(project, why):
    run = project.record(f"{OBSTACLES[why]}\nask('one')\nprint(ask('two'))")
    with tine.warm():
        rerun = run.fork(2, model="red").rerun()
    assert (rerun.receipt.afresh, rerun.outcome.stdout, len(project.stage.hits)) == (why, "red read two\n", 1)


def test_a_child_process_is_an_obstacle_only_until_it_has_ended(project):
    run = project.record("""
        import subprocess
        child = subprocess.Popen(["true"])
        ask("one")
        child.wait()
        print(ask("two"), subprocess.check_output(["echo", "hi"]))
    """)
    assert reasons(trials(project, run, 2, [{"model": "red"}])) == {"it has a child process"}
    assert reasons(trials(project, run, 3, [{"model": "red"}])) == {""}


def test_workers_and_a_database_after_the_fork_point(project):
    run = project.record("""
        import multiprocessing, sqlite3
        with open("early.txt", "w") as file:
            file.write(ask("one"))
        answer = ask("two")
        with sqlite3.connect("shop.db") as db:
            db.execute("create table notes(body)")
            db.execute("insert into notes values (?)", [answer])
        def work(_):
            return open("early.txt").read()
        with multiprocessing.Pool(1) as pool:
            print(pool.map(work, [0]), db.execute("select * from notes").fetchall())
    """)
    assert reasons(trials(project, run, 3)) == {""}


def test_the_kernel_confines_the_prefix_and_each_copy(project):
    needs(sandbox.can_confine_files(), "this kernel has no Landlock")
    run = project.record("pass\nask('one')\nask('two')\npass")
    project.edit("pass", "import ctypes; print(ctypes.CDLL(None).creat(b'real.txt', 0o600))")
    reruns = trials(project, run, 2)
    assert reasons(reruns) == {""} and reruns[0].outcome.stdout == "-1\n-1\n"


def test_code_that_changes_is_not_hidden(project):
    run = project.record("ask('one')\nprint(ask('two'))")
    with tine.warm():
        assert run.fork(2).rerun().receipt.afresh == ""
        project.edit("print(", "print('new', ")
        rerun = run.fork(2).rerun()
        assert rerun.outcome.stdout.startswith("new") and "changed" in rerun.receipt.afresh
    project.edit("'one'", "'other'")
    project.stage.hits = []
    with tine.warm(), pytest.raises(tine.RerunError, match="stopped at step 1"):
        run.fork(2).rerun()
    assert project.stage.hits == []


def held():
    """Returns the open files of this process, and the children of this thread."""
    found = set()
    with suppress(FileNotFoundError):
        found.update(Path("/proc/thread-self/children").read_text().split())
    for link in Path("/proc/self/fd").iterdir():
        with suppress(FileNotFoundError):
            found.add(os.readlink(link))
    return found


def test_a_copy_that_hangs_is_ended_and_nothing_is_left(project):
    run = project.record("ask('one')\nwhile 'red' in ask('two')[:3]: __import__('signal').pause()")
    before = held()
    with tine.warm():
        run.fork(2).rerun()
        with pytest.raises(tine.RerunError, match="timed out"):
            run.fork(2, model="red").rerun(timeout=0.1)
        assert run.fork(2).rerun().receipt.afresh == ""
    deadline = time.monotonic() + 60
    while held() - before and time.monotonic() < deadline:  # The model's server closes its sockets in its own time.
        time.sleep(0.01)
    assert held() <= before
    assert not list(project.repo._store.journals.iterdir())


def test_cancelling_a_rerun_ends_only_its_own_copy(project):
    run = project.record("ask('one')\nwhile 'red' in ask('two')[:3]: __import__('signal').pause()")

    async def cancel_one():
        task = asyncio.create_task(run.fork(2, model="red").arerun())
        while not project.stage.hits:
            await asyncio.sleep(0.01)
        task.cancel()
        await asyncio.wait([task])
        return await run.fork(2).arerun()

    with tine.warm():
        assert asyncio.run(cancel_one()).receipt.afresh == ""


def test_cancelling_a_rerun_ends_the_children_of_its_copy(project):
    run = project.record("""
        import subprocess, tine
        @tine.tool(read_only=True)
        def search():
            subprocess.run(["sh", "-c", "exec 3>../alive; echo >&3; exec sleep 100"])
        ask("one")
        if "red" in ask("two")[:3]:
            search()
    """)
    os.mkfifo("../alive")

    async def cancel():
        task = asyncio.create_task(run.fork(2, model="red").arerun())
        with open(os.open("../alive", os.O_RDONLY | os.O_NONBLOCK), "rb", 0) as alive:
            while not (alive.read(1) or task.done()):
                await asyncio.sleep(0.01)
            assert not task.done()
            task.cancel()
            await asyncio.wait([task])
            assert select.select([alive], [], [], 30)[0]  # It ends when the last process that has it open does.

    with tine.warm():
        asyncio.run(cancel())


def test_no_fresh_process_follows_an_interrupted_prefix(project):
    run = project.record("pass\nask('one')\nask('two')")
    project.edit("pass", "raise KeyboardInterrupt")
    with tine.warm(), pytest.raises(tine.RefusedError, match="interrupted"):
        run.fork(2).rerun()


def test_the_report_says_why_trials_started_afresh(project):
    project.record(f"{THREAD}\nask('one')")
    shown = project.tine("eval", "HEAD", "--trials", 2).stdout
    assert "2 of 2 ran in a new process: other threads are at work" in shown


# The gate

SHARED = ("identical", "")
FAILED = ("diverged", "a run that does not pass in a copy is replayed again")


def test_runs_differ_in_their_arguments_clock_chance_and_files(project):
    code = """
        import atexit, logging, random, time, uuid
        atexit.register(print, "at exit")
        seen = open("ledger.txt").read() if os.path.exists("ledger.txt") else None
        with open("ledger.txt", "a") as ledger:
            ledger.write(ask(f"{sys.argv[1:]} {seen} {time.time()} {random.random()} {uuid.uuid4()}"))
        post("/refund", {"for": " ".join(sys.argv)})
    """
    runs = suite(project, code, "a", "b c", "")
    assert gated(project, runs) == [SHARED] * 3
    project.edit('post("/refund"', 'sys.argv[1:2] == ["b"] or post("/refund"')
    assert gated(project, runs) == [SHARED, FAILED, SHARED]


FIRST_LOOKS = {
    "argument": "sys.argv[1] == 'b'",
    "imported arguments": "'b' in __import__('argparse').ArgumentParser().parse_known_args()[1]",
    "whole command": "'b' in sys.orig_argv",
    "command in /proc": "open('/proc/self/cmdline').read().endswith('b\\0')",
    "attributes of sys": "'b' in vars(sys)['argv']",
    "file": "os.path.exists('made/flag')",
    "listing": "'made' in os.listdir()",
    "clock": "__import__('time').time() > os.path.getmtime('between')",
}
UNWATCHED = ("command in /proc", "attributes of sys")


@pytest.mark.parametrize("look", FIRST_LOOKS)
def test_a_change_that_only_the_second_run_meets(project, look):
    (project / "between").touch()
    os.utime("between", (2**32, 2**32))
    project.write(f"""
        if {FIRST_LOOKS[look]}: pass
        os.makedirs("made", exist_ok=True)
        open("made/flag", "w").close()
        ask("one")
    """)
    runs = [project.record(None, "a")]
    os.utime("between", (0, 0))
    runs.append(project.record(None, "b"))
    project.edit("pass", "post('/refund', {})")
    first, second = gated(project, runs)
    assert (first[0], second[0]) == ("identical", "new-effect")
    assert look in UNWATCHED or [first, second] == [SHARED, ("new-effect", FAILED[1])]


@pytest.fixture
def library(project, monkeypatch):
    (folder := project.folder.parent / "site-packages").mkdir()
    monkeypatch.setenv("PYTHONPATH", str(folder))
    return folder / "shop.py"


def test_an_import_that_is_now_missing_in_one_run(project, library):
    library.write_text("import xml.dom.minidom")
    code = "import xml\nif sys.argv[1] == 'a': import shop\nimport xml.dom\nask(xml.dom.__name__)"
    runs = suite(project, code, "a", "b")
    project.edit("import xml.dom\n", "")
    assert [class_ for class_, _ in gated(project, runs)] == ["identical", "diverged"]


def test_what_a_library_reads_as_it_is_imported(project, library):
    library.write_text("import random, sys, uuid\nNAME, ID, chance = sys.argv[0], uuid.uuid4(), random.Random()")
    unused = suite(project, "import shop\nask(f'{sys.argv[1]} {shop.chance.random()}')", "a", "b")
    assert gated(project, unused) == [SHARED] * 2
    shown = suite(project, "import shop\nask(f'{sys.argv[1]} {shop.ID}')", "a", "b")
    assert gated(project, shown) == [SHARED] * 2


def test_a_change_that_depends_on_what_a_library_read_as_it_was_imported(project, library):
    library.write_text("import uuid\nID = str(uuid.uuid4())")
    runs = suite(project, "import shop\npass\nask('one')", "a", "b")
    (second,) = [values for name, values in reads_of(runs[1]).items() if name[1] == "shop loading"]
    project.edit("pass", f"if shop.ID.endswith('{second[0] % 16**12:012x}'): post('/refund', {{}})")
    assert [class_ for class_, _ in gated(project, runs)] == ["identical", "new-effect"]


def test_a_run_that_shows_when_logging_was_imported(project):
    runs = suite(project, "import logging\nask(f'{logging._startTime}')", "a", "b")
    assert gated(project, runs) == [SHARED, ("identical", FAILED[1])]


def test_modules_are_ordinary_in_a_copy(project):
    (project / "settings.py").touch()
    code = "import settings, types\nask(str([sys.argv, type(settings) is types.ModuleType, hasattr(settings, 'argv')]))"
    assert gated(project, suite(project, code, "a", "b")) == [SHARED] * 2


def test_a_program_that_replaces_its_arguments(project):
    code = "sys.argv = ['agent', 'x']\nask(f'{sys.argv} {sys.orig_argv[2:]}')"
    assert gated(project, suite(project, code, "a", "b c")) == [SHARED] * 2


def test_threads_begin_in_each_copy(project):
    code = f"{THREAD}\nimport concurrent.futures as f\nprint([*f.ThreadPoolExecutor().map(ask, sys.argv)])"
    assert gated(project, suite(project, code, "a", "b")) == [SHARED] * 2


def test_a_module_and_the_sdk(project):
    project.write(CHAT + "asyncio.run(openai.AsyncOpenAI().chat.completions.create(**said(sys.argv[1])))")
    runs = [project.repo.record([sys.executable, "-m", "agent", word]) for word in "ab"]
    project.stage.hits = []
    assert gated(project, runs) == [SHARED] * 2


def test_runs_that_begin_otherwise_start_afresh(project, monkeypatch):
    project.write("ask(os.environ['TICKET'])")
    runs = []
    for ticket in "112":
        monkeypatch.setenv("TICKET", ticket)
        runs.append(project.record())
    monkeypatch.delenv("TICKET")
    alone = "no other run has its program, variables, input and settings"
    assert gated(project, runs) == [SHARED, SHARED, ("identical", alone)]
    assert f"1 of 3 ran in a new process: {alone}" in project.tine("gate", *(run.id for run in runs)).stdout


def test_an_exit_handler_that_changes_the_exit_code(project):
    runs = suite(project, "ask(sys.argv[1])\npass", "a", "b")
    project.edit("pass", "import atexit; sys.argv[1] == 'b' and atexit.register(os._exit, 3)")
    assert [class_ == "identical" for class_, _ in gated(project, runs)] == [True, False]


@contextmanager
def stuck(project, *words):
    """Yields a command whose program waits for ever in place of `pass`, and a pipe that ends with that program."""
    os.mkfifo("../alive")
    waits = "[c.usleep(9999) for _ in iter(int, 1)]"
    project.edit("pass", f"import ctypes; c = ctypes.CDLL(None); c.open(b'../alive', os.O_RDONLY); {waits}")
    with subprocess.Popen(["tine", *map(str, words)], process_group=0) as command:
        try:
            with open("../alive", "wb") as alive:  # This waits until the program has opened the other end.
                yield command, alive
        finally:
            with suppress(ProcessLookupError):
                os.killpg(command.pid, signal.SIGKILL)


def interrupt(command):
    os.killpg(command.pid, signal.SIGINT)
    assert command.wait(60) == 130
    with pytest.raises(ProcessLookupError):
        os.killpg(command.pid, 0)


def test_ctrl_c_ends_a_gate_and_all_its_processes(project):
    runs = suite(project, "ask(sys.argv[1])\npass", "a", "b")
    with stuck(project, "gate", "--workers", 1, *(run.id for run in runs)) as (gate, _):
        interrupt(gate)


@pytest.mark.parametrize("count", [1, 3])
def test_ctrl_c_ends_an_eval_and_its_trial_is_not_reused(project, count):
    run = project.record("ask('one')\nif not os.path.exists('go'): pass")
    with stuck(project, "eval", run.id, "--at", 1, "--trials", count, "--workers", 1) as (command, _):
        interrupt(command)
    (project / "go").touch()
    assert [(each.class_, each.reused) for each in tine.evaluate(run, 1).results] == [("identical", False)]


def test_no_copy_outlives_a_killed_gate(project):
    runs = suite(project, "ask(sys.argv[1])\npass", "a", "b")
    with stuck(project, "gate", "--workers", 1, *(run.id for run in runs)) as (gate, alive):
        gate.kill()
        poller = select.poll()
        poller.register(alive, select.POLLERR)
        assert poller.poll(60_000)


def test_a_run_that_times_out_in_a_copy_is_not_waited_for_again(project):
    runs = suite(project, "ask(sys.argv[1])\npass", "a", "b")
    project.edit("pass", "__import__('signal').pause()")
    results = tine.gate(runs, timeout=2).results
    assert {result.class_ for result in results} == {"error"}
    assert FAILED[1] not in {result.afresh for result in results}
