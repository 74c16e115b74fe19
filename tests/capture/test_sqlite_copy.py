"""A dry run reads its own writes back from a scratch copy, and leaves the database alone."""

import sqlite3
from contextlib import closing

import pytest

REFUNDS = """
    import sqlite3
    db = sqlite3.connect("shop.db")
    db.execute("create table if not exists paid(id integer primary key, ticket unique, cents check (cents < 50000))")
    db.execute("create view if not exists total as select sum(cents) from paid")
    with db:
        db.execute("insert into paid(ticket, cents) values (?, ?)", ["T6", 500])
    with db:
        row = db.execute("insert into paid(ticket, cents) values (?, ?)", ["T7", 1998]).lastrowid
    print(db.execute("select cents from paid where id = ?", [row]).fetchall())
    print(sqlite3.connect("file:shop.db?mode=ro", uri=True).execute("select * from total").fetchall())
"""


def execute(script, path="shop.db"):
    with closing(sqlite3.connect(path)) as db:
        db.executescript(script)


def dry(project, run):
    before = project.files()
    rerun = run.rerun()
    assert project.files() == before
    project.exact(rerun)
    return rerun


@pytest.mark.parametrize("today", ["made by the run", "has moved on", "was reset", "is in WAL mode"])
def test_a_changed_write_is_read_back(project, today):
    if today != "made by the run":
        execute("pragma journal_mode = wal" if "WAL" in today else "create table other(n)")
    run = project.record(REFUNDS)
    execute("delete from paid" if today == "was reset" else "insert into paid(ticket, cents) values ('T8', 1)")
    project.edit("1998", "19989")
    rerun = dry(project, run)
    assert rerun.outcome.stdout == "[(19989,)]\n[(20489,)]\n"
    assert not any(step.made_up for step in rerun.steps) and "scratch copy of shop.db" in str(rerun.receipt.notes)


def test_a_write_that_breaks_a_constraint_fails_as_it_would(project):
    execute("create table other(n)")
    run = project.record(REFUNDS)
    project.edit("1998", "99999")
    assert "CHECK constraint failed" in dry(project, run).outcome.exception


def test_a_row_that_the_recording_used_up_gets_the_recorded_count_and_is_marked(project):
    execute("create table job(state, note); insert into job values ('open', ''); create table log(n)")
    run = project.record("""
        import sqlite3
        db = sqlite3.connect("shop.db", isolation_level=None)
        print(db.execute("update job set state = 'done', note = ? where state = 'open'", ["old"]).rowcount)
        print(db.execute("select count(*) from log").fetchall())
    """)
    execute("insert into log values (1)")
    project.edit('"old"', '"new"')
    rerun = dry(project, run)
    assert rerun.outcome.stdout == "1\n[(0,)]\n" and [step.made_up for step in rerun.steps] == [True, False]


def test_without_the_database_the_nearest_answer_stands_in(project):
    execute("create table paid(cents)")
    run = project.record("""
        import sqlite3
        print(sqlite3.connect("shop.db").execute("insert into paid values (?) returning cents", [1998]).fetchall())
    """)
    (project / "shop.db").unlink()
    project.edit("1998", "19989")
    rerun = dry(project, run)
    assert rerun.outcome.stdout == "[(19989,)]\n" and rerun.step(1).made_up


@pytest.mark.parametrize("kernel", ["1", "0"])
def test_no_write_leaves_the_copy(project, monkeypatch, kernel):
    execute("create table t(n)", "other.db")
    run = project.record('import sqlite3; db = sqlite3.connect("shop.db"); db.execute("create table t(n)")  # end')
    project.edit(
        "  # end",
        """
db.execute("vacuum into 'backup.db'")
db.execute("attach 'other.db' as other"), db.execute("insert into other.t values (1)"), db.commit()
sqlite3.connect("shop.db").executescript("select 1; vacuum into 'second.db'")""",
    )
    if kernel == "0":
        monkeypatch.setenv("TINE_KERNEL", "0")
    assert dry(project, run).status == "complete"


def test_a_write_calls_none_of_the_programs_functions(project):
    execute("create table t(n); create trigger told after insert on t begin select tell(new.n); end")
    run = project.record("""
        import sqlite3
        db = sqlite3.connect("shop.db")
        db.create_function("tell", 1, lambda n: post("/told", n))
        db.execute("insert into t values (?)", [1998]), db.commit()
    """)
    project.edit("1998", "19989")
    assert run.rerun().status == "complete" and project.stage.hits == []


def test_served_writes_count_once(project):
    execute("create table t(n); create table gone(n)")
    run = project.record("""
        import sqlite3
        db = sqlite3.connect("shop.db", isolation_level=None)
        db.execute("insert into t values (?)", [1]), db.execute("update t set n = n + 1")
        db.execute("insert into gone values (?)", [1]), db.execute("delete from gone")
        db.execute("insert into t values (?)", [1998])
        print(db.execute("select n from t union all select n from gone").fetchall())
    """)
    project.edit("1998", "19989")
    assert dry(project, run).outcome.stdout == "[(2,), (19989,)]\n"
