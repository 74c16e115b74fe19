"""`tine.record()` and `@tine.entry`, in a program that nobody launched through tine."""

import json
import os
import re
import subprocess
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest

import tine
from tests.stage import closed_port, wait_until_listening


def run_plainly(project, code, *arguments, exit_code=0, **options):
    if code:
        project.write(code)
    done = subprocess.run(["python", "agent.py", *arguments], capture_output=True, text=True, timeout=60, **options)
    assert done.returncode == exit_code, done.stderr
    project.stage.hits.clear()
    return done


@pytest.mark.parametrize(
    ("ending", "code"), [("pass", 0), ("raise SystemExit(3)", 3), ("sys.exit(5)", 5), ("1 / 0", 1), ("os._exit(4)", 4)]
)
def test_one_line_records_the_rest_of_the_process(project, monkeypatch, ending, code):
    run_plainly(
        project,
        f"""
        from datetime import datetime
        from time import time
        import httpx2, tine
        print("before", time()); open("boot.txt", "a").write("x")
        tine.record(app="support")
        print(ask(f"{{datetime.now()}} {{time()}}"), httpx2.post(STAGE + "/payments").text, flush=True)
        {ending}
    """,
        exit_code=code,
    )
    [run] = project.repo.log(app="support")
    assert (len(run), run.outcome.exit_code) == (2, code) and "before" not in run.outcome.stdout
    assert [gap.boundary for gap in run.coverage.gaps] == ["hash seed"]
    monkeypatch.delenv("STAGE")
    project.exact(run)
    project.exact(run.fork(1, model="other").rerun())


def test_block_is_a_run_and_what_follows_it_is_not_run_again(project, monkeypatch):
    monkeypatch.setenv("PYTHONHASHSEED", "7")
    printed = run_plainly(
        project,
        """
        import tine
        with tine.record() as recording:
            ask("inside")
        post("/payments", {})
        print(recording.run.id, len(recording.run))
    """,
    ).stdout
    run = project.repo.get()
    assert printed == f"{run.id} 1\n" and run.coverage.complete
    project.exact(run)


def test_effect_before_the_recording_began_is_blocked_in_a_replay(project):
    run_plainly(project, 'import tine; post("/payments", {}); tine.record(); ask("hi")')
    assert "before the recording began" in project.diverged(project.repo.get()).reason


def test_database_that_was_opened_earlier_is_a_gap(project):
    run_plainly(
        project, 'import sqlite3, tine; db = sqlite3.connect("a.db"); tine.record(); db.execute("create table a(n)")'
    )
    assert project.repo.get().coverage.boundaries["sqlite3"] == "gap"


def test_under_the_launcher_there_is_still_one_run(project):
    run = project.record('import tine; ask("a"); tine.record(app="shop"); tine.entry(lambda: ask("b"))()')
    assert (project.repo.log(), run.app, len(run)) == ([run], "shop", 2)
    project.exact(run)


ENTRIES = """
    import asyncio, dataclasses, httpx2, multiprocessing, tine, uuid
    from concurrent.futures import ThreadPoolExecutor
    @dataclasses.dataclass
    class Ticket:
        n: int
    @tine.entry
    def handle(ticket, *, twice=False):
        print("handling", ticket, uuid.uuid4())
        with ThreadPoolExecutor() as pool:
            return list(pool.map(get, [f"/{ticket.n}"] * (1 + twice)))
    @tine.entry(app="async")
    async def handle_async(ticket):
        async with httpx2.AsyncClient() as client:
            return [r.text for r in await asyncio.gather(*(client.get(f"{STAGE}/{ticket.n}") for _ in range(2)))]
    async def main():
        await asyncio.gather(*(handle_async(Ticket(n)) for n in range(4, 8)))
    if __name__ == "__main__":
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(lambda n: handle(Ticket(n), twice=True), range(4)))
        asyncio.run(main())
        with multiprocessing.get_context("fork").Pool(2) as workers:
            workers.map(handle, map(Ticket, range(8, 12)))
"""


def test_calls_are_kept_apart_in_threads_tasks_and_forked_workers(project):
    run_plainly(project, ENTRIES)
    runs = {tuple(int(step.name.rpartition("/")[2]) for step in run.steps): run for run in project.repo.log()}
    assert sorted(runs) == [(n, n) for n in range(8)] + [(n,) for n in range(8, 12)]
    assert runs[2, 2].outcome.stdout.startswith("handling Ticket(n=2)") and runs[2, 2].outcome.stdout.count("\n") == 1
    for key in ((2, 2), (5, 5), (9,)):
        project.exact(runs[key])
    project.edit("return list(pool.map(get", "return tuple(pool.map(get")
    assert project.diverged(runs[2, 2]).diff[0].path == "result"


def test_entry_that_raises_and_is_called_as_the_module_loads(project):
    run_plainly(
        project,
        "import tine\n@tine.entry\ndef handle(word): raise KeyError(ask(word))\nhandle(sys.argv[-1])",
        "hi",
        exit_code=1,
    )
    run = project.repo.get()
    assert run.status == "failed" and run.outcome.exception.startswith("KeyError")
    project.exact(run)


CALLS = """
    import tine
    @tine.entry(**json.loads(sys.argv[1]) if __name__ == "__main__" else {})
    def handle(n):
        post("/note", f"payload {n}")
        assert n != 3
    for n in range(int(sys.argv[2])) if __name__ == "__main__" else ():
        try: handle(n)
        except AssertionError: pass
    print("served")
"""


def test_sampling_failures_only_and_the_switch(project, monkeypatch):
    run_plainly(project, CALLS, '{"keep": "failures"}', "6")
    [failed] = project.repo.log()
    assert b"payload 3" in project.stored() and b"payload 2" not in project.stored() and project.repo.fsck().ok
    project.exact(failed)
    run_plainly(project, None, '{"sample": 0.5, "app": "half"}', "60")
    assert 8 <= len(project.repo.log(app="half")) <= 52  # fails by chance once in 10^9 times
    run_plainly(project, None, '{"enabled": false, "app": "off"}', "2")
    monkeypatch.setenv("TINE_DISABLE", "1")
    run_plainly(project, None, '{"app": "off"}', "2")
    assert project.repo.log(app="off") == []
    with pytest.raises(tine.InputError):
        tine.record(keep="some")


def warned_once(done):
    return done.stdout == "served\n" and done.stderr.count("\n") == 1 and "tine cannot record" in done.stderr


def test_store_that_cannot_be_made_costs_one_warning(project):
    assert warned_once(run_plainly(project, CALLS, '{"store": "/proc/nowhere"}', "3"))


@contextmanager
def locked_store(project):
    run_plainly(project, CALLS, '{"app": "first"}', "1")
    holding = "import lmdb; held = lmdb.open('.tine', max_dbs=32).begin(write=True); print(flush=True); input()"
    with subprocess.Popen(["python", "-c", holding], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        holder.stdout.readline()
        yield
        holder.communicate(b"\n")


def test_short_runs_wait_out_a_locked_store_in_their_journals(project):
    with locked_store(project):
        assert warned_once(run_plainly(project, None, '{"app": "locked"}', "3"))
    runs = project.repo.log(app="locked")
    assert len(runs) == 3 and project.repo.fsck().ok
    for run in runs:
        project.exact(run)


def test_locked_store_does_not_hang_the_program(project):
    with locked_store(project):
        large = CALLS.replace('f"payload {n}"', 'f"payload {n}" * 200_000')
        assert warned_once(run_plainly(project, large, '{"app": "locked"}', "3"))
    runs = project.repo.log(app="locked")
    assert [run.coverage.boundaries["recorder"] for run in runs] == ["gap"] * 3 and project.repo.fsck().ok
    assert runs[0].replay().verdict == "refused"


@pytest.mark.parametrize("size", [10, 300_000], ids=["all in the journal", "some in the store"])
def test_killed_entry_keeps_each_step_that_it_saw(project, size):
    code = f"""
        import tine
        @tine.entry()
        def handle():
            for n in range(8): post("/note", str(n) * {size})
            os.kill(os.getpid(), 9)
        handle()
    """
    run_plainly(project, code, exit_code=-9)
    [run] = project.repo.log()
    assert [json.loads(step.body("input")) for step in run.steps] == [str(n) * size for n in range(8)]
    assert all(step.body("output") for step in run.steps) and project.repo.fsck().ok


def test_full_disk_leaves_an_incomplete_run(project):
    done = run_plainly(
        project,
        """
        import random, resource, tine
        tine.record()
        resource.setrlimit(resource.RLIMIT_FSIZE, (300_000, 300_000))
        for n in range(30): post("/note", random.Random(n).randbytes(20_000).hex())
        print("served")
    """,
    )
    run = project.repo.get()
    assert warned_once(done) and 0 < len(run) < 30 and run.coverage.boundaries["recorder"] == "gap"
    assert project.repo.fsck().ok


SERVICE = """
    import httpx2, tine
    client = httpx2.AsyncClient()
    @tine.entry(app="service")
    async def handle(n):
        print("request", n)
        return (await client.post(f"{STAGE}/orders/{n}")).json()["path"]
    async def app(scope, receive, send):
        body = json.dumps([os.getpid(), await handle(int(scope["path"][1:]))]).encode()
        await send({"type": "http.response.start", "status": 200})
        await send({"type": "http.response.body", "body": body})
"""


def test_uvicorn_with_two_workers(project):
    def request(n):
        with urllib.request.urlopen(f"http://127.0.0.1:{port}/{n}", timeout=60) as response:
            pid, path = json.load(response)
        assert path == f"/orders/{n}"
        return pid

    def kilobytes(pid):
        return int(re.search(r"RssAnon:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1])

    project.write(SERVICE)
    options = ["--port", str(port := closed_port()), "--workers", "2", "--lifespan", "off", "--log-level", "error"]
    with subprocess.Popen(
        ["uvicorn", "agent:app", "--host", "127.0.0.1", *options], stdout=subprocess.DEVNULL
    ) as server:
        try:
            wait_until_listening(server, port)
            with ThreadPoolExecutor(8) as pool:
                early = {pid: kilobytes(pid) for pid in set(pool.map(request, range(300)))}
                workers = set(pool.map(request, range(300, 1000)))
            growth = [kilobytes(pid) - before for pid, before in early.items()]
        finally:
            os.kill(server.pid, 15)
    assert len(workers) == 2 and max(growth) < 4000
    runs = project.repo.log(app="service")
    told = sorted(
        (run.outcome.stdout, [step.name.partition("/")[2] for step in run.steps], run.outcome.result) for run in runs
    )
    assert told == sorted((f"request {n}\n", [f"orders/{n}"], f"/orders/{n}") for n in range(1000))
    project.exact(runs[500])


def test_the_settings_keep_data_out_of_a_program_that_records_itself(project, monkeypatch):
    monkeypatch.setenv("PIN", "83920174xq")
    (project / "tine.toml").write_text('redact = ["email"]\nsecrets = ["PIN"]')
    run_plainly(project, 'import tine; tine.record(); ask("ada@example.com " + os.environ["PIN"])')
    assert b"redacted-email-1" in (stored := project.stored())
    assert b"ada@example.com" not in stored and b"83920174xq" not in stored
