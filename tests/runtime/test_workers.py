"""Workers of `multiprocessing` and of process pools are part of the run."""

import subprocess
import sys

import pytest

from tests.stage import KEY
from tine import RerunError
from tine.errors import RefusedError

JOBS = """
    import multiprocessing, random, uuid
    from concurrent.futures import ProcessPoolExecutor, as_completed
    def work(n):
        answer = ask(f"Job {n} {random.random()} {uuid.uuid4()}") + ask("The same for all")
        post("/payments", {"cents": n})
        with open(f"out{n}.txt", "w") as file:
            file.write(answer + open("brief.txt").read())
        return answer
    if __name__ == "__main__":
        context = multiprocessing.get_context(sys.argv[1])
        with open("brief.txt", "w") as file:
            file.write(ask("Brief them"))
        START
        print(ask(str(answers) + open("out2.txt").read()))
"""
WAYS = {
    "joblib": "import joblib; answers = joblib.Parallel(2)(joblib.delayed(work)(n) for n in range(3))",
    "executor": "with ProcessPoolExecutor(2, context) as pool: "
    "answers = [done.result() for done in as_completed([pool.submit(work, n) for n in range(3)])]",
    "pool": "with context.Pool(2) as pool: answers = [*pool.map(work, range(2)), pool.apply(work, (2,))]",
    "processes": "workers = [context.Process(target=work, args=(n,)) for n in range(3)]; "
    "[worker.start() for worker in workers]; answers = [worker.join() for worker in workers]",
}


def passes(project, run):
    before, project.stage.hits = project.files(), []
    replay = run.replay()
    assert (replay.verdict, replay.root) == ("equivalent", run.root), replay.divergence or replay.refusal
    assert project.files() == before and not project.stage.hits


@pytest.mark.parametrize(
    ("way", "method"),
    [("joblib", "spawn"), ("executor", "fork"), ("executor", "spawn"), ("pool", "forkserver"), ("processes", "fork")],
)
def test_the_calls_of_workers_are_steps(project, way, method):
    run = project.record(JOBS.replace("START", WAYS[way]), method)
    kinds = [step.kind for step in run.steps]
    assert [kinds.count(kind) for kind in ("model", "http", "file")] == [8, 3, 4]
    assert kinds[:2] == ["model", "file"] and kinds[-1] == "model"
    for path in project.folder.glob("*.txt"):
        path.unlink()
    passes(project, run)

    branch = run.fork(3, model="other").rerun()
    assert [(hit.kind, hit.json["model"]) for hit in project.stage.hits] == [("model", "other")] * 7
    assert branch.status == "complete" and not list(project.folder.glob("*.txt"))
    passes(project, branch)

    project.edit('{"cents": n}', '{"cents": 9000 if n == 1 else n}')
    assert "9000" in str(project.diverged(run).diff)


ONE_WORKER = """
    import multiprocessing
    def work():
        ask("In the worker")
    worker = multiprocessing.get_context("fork").Process(target=work)
    worker.start(); worker.join()
    ask("After it")
"""


def test_a_worker_that_does_less_diverges(project):
    run = project.record(ONE_WORKER)
    project.edit('ask("After it")', "pass")
    project.edit('ask("In the worker")', "pass")
    assert project.diverged(run).step == 1


def test_a_reruns_worker_is_confined(project):
    run = project.record(ONE_WORKER)
    project.edit('worker")', 'worker"); import ctypes; print(ctypes.CDLL(None).mkdir(b"escaped", 0o777))')
    run.fork(1, model="other").rerun()
    assert len(project.stage.hits) == 2 and not (project / "escaped").exists()


def test_all_workers_share_one_budget(project):
    code = ONE_WORKER.replace('ask("After it")', ONE_WORKER.splitlines()[4].strip() + "; worker.start(); worker.join()")
    fork = project.record(code).fork(1, model="gpt-5")
    both = fork.rerun(max_cost=1).cost
    project.stage.hits.clear()
    with pytest.raises(RerunError, match="over budget"):
        fork.rerun(max_cost=both * 0.75)
    assert len(project.stage.hits) == 1


@pytest.mark.parametrize(("first", "options"), [("import tine; tine.record()", None), ("pass", {"redact": ["email"]})])
def test_workers_that_are_not_followed_are_a_gap(project, first, options):
    project.write(f"    {first}{ONE_WORKER}")
    project.record(**options) if options else subprocess.run([sys.executable, "agent.py"], check=True)
    run, project.stage.hits = project.repo.get(), []
    assert "multiprocessing" in str(run.coverage.gaps) and run.replay().verdict == "refused"
    with pytest.raises(RefusedError, match="multiprocessing"):
        run.fork(1, model="other").rerun()
    assert not project.stage.hits


def test_a_resume_is_refused(project):
    run = project.record(ONE_WORKER + "    os.kill(os.getpid(), 9)", exit_code=-9)
    with pytest.raises(RefusedError, match="worker processes"):
        run.resume()
    assert not project.stage.hits


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_worker_keeps_out_a_secret_that_its_parent_has_learned(project, method):
    secret = KEY[::-1]
    project.record(f"""
        import multiprocessing
        if __name__ == "__main__":
            secret = "{secret[:6]}" + "{secret[6:]}"
            get("/orders/1", authorization="Bearer " + secret)
            with multiprocessing.get_context("{method}").Pool(1) as pool:
                pool.apply(ask, ("It is " + secret,))
    """)
    assert secret.encode() in project.recorded_hits[-1].body and secret.encode() not in project.stored()


PROGRAMS = {
    "sqlite": """
    import multiprocessing, sqlite3
    def setup():
        global db; db = sqlite3.connect("shop.db", timeout=30, isolation_level=None)
    def work(n):
        db.execute("insert into paid values (?)", (ask(str(n)),)); return n
    if __name__ == "__main__":
        c = sqlite3.connect("shop.db"); c.execute("create table if not exists paid(n)"); c.commit()
        with multiprocessing.Pool(2, setup) as pool: print(list(pool.imap(work, range(6))))
        print(c.execute("select count(*) from paid").fetchone())
""",
    "timeout": """
    import multiprocessing as mp, time, subprocess, tempfile
    def code(q):
        with tempfile.TemporaryDirectory() as d:
            q.put(subprocess.run(["echo", "hi"], capture_output=True, text=True, cwd=d).stdout + ask("a"))
    def hang(): time.sleep(100)
    q = mp.Queue(); p = mp.Process(target=code, args=(q,)); p.start(); print(q.get()); p.join(20)
    h = mp.Process(target=hang); h.start(); h.join(0.3)
    if h.is_alive(): h.terminate(); h.join()
    d = mp.Process(target=hang, daemon=True); d.start()
    v = mp.Value("i", 3)
    print(h.exitcode, ask("end"), v.value)
""",
    "nested": """
    import multiprocessing as mp
    from concurrent.futures import ProcessPoolExecutor
    def outer():
        with ProcessPoolExecutor(2) as p: ask(str(list(p.map(ask, "ab"))))
    p = mp.Process(target=outer); p.start(); p.join(); print(ask("z"))
""",
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_ordinary_uses_replay_and_fork(project, name):
    run = project.record(PROGRAMS[name])
    passes(project, run)
    before = project.files()
    assert run.fork(1, model="other").rerun().status == "complete" and project.files() == before
