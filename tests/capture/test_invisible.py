"""A program behaves the same with and without the recorder."""

import subprocess
import sys

import pytest

PROGRAMS = {
    "exception of a signal handler": """
        import signal
        def ring(*_):
            rung.append(1)
            raise TimeoutError
        signal.signal(signal.SIGALRM, ring)
        caught = 0
        for n in range(200):
            rung = []
            try:
                signal.setitimer(signal.ITIMER_REAL, 0.001 + n / 1e5)
                while not rung:
                    with open("work", "w") as file: file.write("x")
            except TimeoutError:
                caught += 1
        print(caught, signal.getsignal(signal.SIGALRM) is ring)
    """,
    "closing all descriptors": """
        post("/first", 1)
        os.closerange(3, 512)
        for descriptor in range(3, 512):
            try: os.close(descriptor)
            except OSError: pass
        files = [open(f"{n}.txt", "w") for n in range(150)]
        post("/second", "x" * 100_000)
        for file in files: file.close()
        print({os.path.getsize(file.name) for file in files})
    """,
    "redirecting low descriptors": """
        target = os.open("target", os.O_WRONLY | os.O_CREAT)
        for descriptor in range(target + 1, 20): os.dup2(target, descriptor)
        post("/first", 1)
        print(os.path.getsize("target"))
    """,
    "iterator of arguments": """
        import subprocess
        print(subprocess.check_output(word for word in ("echo", "hi")))
    """,
    "lock of a dropped file": """
        import fcntl
        for buffering in (0, 0, -1, -1, 0):
            fcntl.flock((file := open("lock", "wb", buffering=buffering)), fcntl.LOCK_EX | fcntl.LOCK_NB)
            del file
    """,
    "calls of an SQL function": """
        import sqlite3
        db, calls = sqlite3.connect("shop.db"), []
        db.create_function("seen", 1, calls.append)
        db.execute("select seen(column1) from (values (1), (2), (3), (4), (5))").fetchone()
        print(calls)
    """,
    "connections that threads share": """
        import sqlite3
        from concurrent.futures import ThreadPoolExecutor
        for name in ("shop.db", ":memory:"):
            db = sqlite3.connect(name, check_same_thread=False)
            def total(k):
                return sum(db.execute(f"select ? + {k} - {k}, {n}", [n]).fetchone()[0] for n in range(300))
            with ThreadPoolExecutor(4) as pool: print(list(pool.map(total, range(4))))
    """,
    "an iterator that asks the database": """
        import sqlite3
        db = sqlite3.connect("shop.db")
        db.execute("create temp table t as select 4 as n")
        rows = (db.execute("select max(n) + 1 from t").fetchone() for _ in range(3))
        print(db.executemany("insert into t values (?)", rows).rowcount, db.execute("select * from t").fetchall())
    """,
    "a loop that changes its table": """
        import sqlite3
        db = sqlite3.connect("shop.db")
        db.execute("create temp table t as select 1 as n union select 2 union select 3 union select 4")
        for (n,) in db.execute("select * from t"):
            print(n, bool(post("/pay", n)), db.execute("delete from t where n = 3").rowcount)
    """,
    "rows before an iterator fails": """
        import sqlite3
        db = sqlite3.connect("shop.db")
        db.execute("create temp table t(n)")
        try: db.executemany("insert into t values (?)", ([1 / n] for n in (1, 0)))
        except ZeroDivisionError: print(db.execute("select * from t").fetchall())
    """,
}


@pytest.mark.parametrize("code", PROGRAMS.values(), ids=PROGRAMS)
def test_the_recorder_changes_nothing(project, code):
    run = project.record(code)
    plain = subprocess.run([sys.executable, "agent.py"], capture_output=True, text=True, check=True)
    assert run.outcome.stdout == plain.stdout and run.verify().ok


@pytest.mark.parametrize("how", ["'w'", "'ab', buffering=0"])
def test_capture_outlasts_a_signal_at_any_point_of_a_write(project, how):
    """Python runs a handler as a function starts or a call of C returns. Each round sends the signal at the next."""
    run = project.record(f"""
        import gc, itertools, signal
        def ring(number, frame): raise TimeoutError
        signal.signal(signal.SIGUSR1, ring)
        def count_down(frame, event, _):
            global left
            if event in ("call", "c_return") and (left := left - 1) == 0:
                handler(signal.SIGUSR1, frame)
        import _signal
        handler = _signal.getsignal(signal.SIGUSR1)
        for n in itertools.count(1):
            left = n
            try:
                sys.setprofile(count_down)
                with open("work", {how}) as file: pass
                sys.setprofile(None)
            except TimeoutError:
                sys.setprofile(None)
                print(n, "caught")
            gc.collect(0)
            print(n, "after")
            if left > 0: break
    """)
    printed = (project.folder.parent / "stdout").read_text()
    assert printed.count("caught") > 100 and run.outcome.stdout == printed
