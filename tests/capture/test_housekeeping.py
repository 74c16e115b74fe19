"""What a library does for itself is no step. What it does to the user's files still is."""

import shutil
import sqlite3
from contextlib import closing

import pytest

LIBRARY = """
import os, pathlib, sqlite3
HOME = pathlib.Path.home()
def save(path, data=b"same"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)
def cached(key, compute):
    (HOME / ".cache/acme").mkdir(parents=True, exist_ok=True)
    with sqlite3.connect(HOME / ".cache/acme/answers.db") as db:
        if not db.execute("select 1 from sqlite_master").fetchone():
            db.execute("create table answers(key, value)")
        if row := db.execute("select value from answers where key = ?", [key]).fetchone():
            return row[0]
        db.execute("insert into answers values (?, ?)", [key, value := compute(key)])
        return value
def migrate(columns):
    with sqlite3.connect("shop.db") as db:
        db.execute("create table t(a, b, c, d)")
        for column in sorted(columns, key=lambda _: os.urandom(16)):
            if not db.execute("select 1 from sqlite_master where type = 'index' and name = ?", [column]).fetchone():
                db.execute(f"create index {column} on t({column})")
def announce(*words):
    import threading
    threads = [threading.Thread(target=print, args=[word]) for word in words]
    for thread in threads[:: -1 if (HOME / "other order").exists() else 1]:
        thread.start(), thread.join()
def draw(size): return os.urandom(size).hex()
def connect(foreign_keys):
    db = sqlite3.connect("shop.db")
    assert db.execute("PRAGMA journal_mode=WAL").fetchone() == ("wal",)
    db.execute(f"pragma foreign_keys = {foreign_keys}")
    return db
class Client:
    def __init__(self): self.connection = object()
    def charge(self, cents): return os.system(f"echo {cents} >> ledger")
def balance(): return os.urandom(4).hex()
"""


@pytest.fixture(autouse=True)
def library(project, monkeypatch):
    (folder := project.folder.with_name("site-packages")).mkdir()
    (folder / "acme.py").write_text(LIBRARY)
    monkeypatch.setenv("PYTHONPATH", str(folder))


def test_a_librarys_key_file_is_listed_and_neither_stored_nor_a_step(project):
    run = project.record("import acme; acme.save(acme.HOME / '.config/acme/id', os.urandom(16).hex().encode())")
    key = (project.folder.parent / ".config/acme/id").read_bytes()
    assert run.steps == [] and key not in project.stored()
    assert run.coverage.housekeeping == {"~/.config/acme": "a library's settings"}
    replay = run.replay()
    assert replay.verdict == "equivalent" and "housekeeping, which differs" in replay.findings[-1]
    assert (project.folder.parent / ".config/acme/id").read_bytes() == key


def test_housekeeping_that_is_the_same_leaves_a_replay_exact(project):
    project.exact(project.record("import acme; acme.save(acme.HOME / '.cache/acme/model')"))


@pytest.mark.parametrize(
    "code",
    [
        "acme.save(acme.HOME / 'Documents/report', b'one')",
        "acme.save(pathlib.Path('.cache/report'), b'one')",
        "(acme.HOME / '.config').mkdir(); (acme.HOME / '.config/own').write_bytes(b'one')",
    ],
)
def test_the_users_files_and_the_programs_own_writes_are_behaviour(project, code):
    run = project.record(f"import acme, pathlib; {code}")
    project.edit("b'one'", "b'two'")
    project.diverged(run)


def test_the_settings_can_ignore_files(project):
    (project / "tine.toml").write_text('ignore = ["state/*.json", "~/.acme"]')
    run = project.record("""
        import acme, pathlib
        for path in (pathlib.Path("state/a.json"), acme.HOME / ".acme/deep/b", pathlib.Path("state/a.txt")):
            acme.save(path)
    """)
    assert [step.name for step in run.steps] == ["write state/a.txt"]
    assert set(run.coverage.housekeeping) == {"state/*.json", "~/.acme"}
    (project / "tine.toml").unlink()
    project.exact(run)


def test_a_librarys_database_is_no_steps_and_replays_cold_or_warm(project):
    cold = project.record("import acme; print(acme.cached('Hello', ask))")
    warm = project.record()
    assert [len(run.steps) for run in (cold, warm)] == [1, 0]
    project.exact(cold), project.exact(warm)
    assert cold.fork(1, model="stern").rerun().outcome.stdout.startswith("Noted (stern")
    assert project.record().outcome.stdout == cold.outcome.stdout  # The rerun left the real cache alone.
    shutil.rmtree(project.folder.parent / ".cache")
    project.exact(cold), project.exact(warm)
    project.edit("Hello", "Goodbye")
    project.diverged(cold), project.diverged(warm)


def test_other_values_in_a_librarys_database_are_not_exact(project):
    run = project.record("import acme; acme.cached('price', lambda _: 5)")
    project.edit(": 5", ": 500")
    assert run.replay().verdict == "equivalent"


def test_a_database_that_the_program_opens_through_a_toolkit_is_behaviour(project):
    (project.folder.parent / ".config").mkdir(exist_ok=True)
    run = project.record("""
        import sqlalchemy
        with sqlalchemy.create_engine("sqlite:///" + os.path.expanduser("~/.config/ledger.db")).begin() as db:
            db.exec_driver_sql("create table paid(cents)")
            db.exec_driver_sql("insert into paid values (?)", (5,))
    """)
    project.exact(run)
    project.edit("(5,)", "(500,)")
    project.diverged(run)


def test_indexes_may_be_made_in_any_order_and_another_one_diverges(project):
    run = project.record("import acme; acme.migrate('abc')")
    with closing(sqlite3.connect("shop.db")) as database:
        assert len(database.execute("pragma index_list(t)").fetchall()) == 3
    assert [step.name for step in run.steps] == ["create shop.db"]
    for _ in range(3):
        project.exact(run)
    project.edit("'abc'", "'ab'")
    assert "other indexes" in project.diverged(run).reason
    project.exact(run.rerun())


def test_housekeeping_that_the_recording_did_not_have_is_not_exact(project):
    run = project.record("import acme; pass")
    project.edit("pass", "acme.save(acme.HOME / '.cache/acme/model')")
    assert run.replay().verdict == "equivalent"


def test_the_settings_can_declare_a_librarys_functions(project):
    (project / "tine.toml").write_text('tools = ["acme:Client.charge ignore=self"]\nread_only_tools = ["acme:balance"]')
    run = project.record("from acme import Client, balance; Client().charge(10); print(balance())")
    assert [(step.name, step.effect) for step in run.steps] == [("Client.charge", True), ("balance", False)]
    project.exact(run)
    project.edit("(10)", "(99)")
    assert project.diverged(run).step == 1
    run.rerun()
    assert (project / "ledger").read_text() == "10\n"


def test_a_tool_that_is_misspelt_in_the_settings_is_refused(project):
    (project / "tine.toml").write_text('tools = ["acme.Client.charge"]')
    assert "module:Class.method" in project.tine("record", "--", "python", "-c", "", code=2).stderr


def test_the_order_in_which_a_librarys_threads_print_may_differ_and_what_they_print_may_not(project):
    run = project.record("import acme; acme.announce('started', 'done')")
    (project.folder.parent / "other order").touch()
    replay = run.replay()
    assert replay.verdict == "equivalent" and "threads printed" in replay.findings[-1]
    project.edit("done", "failed")
    project.diverged(run)


def test_a_librarys_short_random_names_are_replayed_and_its_keys_are_not(project):
    run = project.record("import acme; post('/pay', acme.draw(6))")
    project.exact(run)
    for size in (1, 12, 32):
        project.diverged(project.record(f"import acme; post('/pay', [acme.draw({size}) for _ in range(8)])"))


def test_a_pool_may_open_more_connections_and_what_it_sets_on_them_is_compared(project):
    run = project.record("""
        import acme
        pool = [acme.connect("on") for _ in range(1)]
        pool[-1].execute("create table paid(cents)")
    """)
    assert [step.name for step in run.steps] == ["create shop.db"]
    project.exact(run)
    project.edit("range(1)", "range(3)")
    assert run.replay().verdict == "equivalent"
    project.edit('"on"', '"off"')
    assert "foreign_keys" in project.diverged(run).diff[0].path


def test_a_librarys_stopwatch_is_replayed_and_its_deadline_is_real(project):
    for name, reading in (("stopwatch", "started = time.monotonic()"), ("patience", "started = time.monotonic() + 5")):
        code = f"import time\ndef begin():\n    {reading}\n    return started\n"
        (project.folder.with_name("site-packages") / f"{name}.py").write_text(code)
    project.exact(project.record("import stopwatch; post('/took', stopwatch.begin())"))
    project.diverged(project.record("import patience; post('/until', patience.begin())"))


def test_a_run_with_settings_and_a_database_that_it_found_is_shown_as_json(project):
    (project / "tine.toml").write_text('ignore = ["state"]')
    (project / "shop.db").touch()
    project.record("import sqlite3; sqlite3.connect('shop.db')")
    manifest = project.json("show")["manifest"]
    assert (manifest["found"]["0 shop.db"]["kind"], manifest["declared"]["ignore"]) == ("file", ["state"])
