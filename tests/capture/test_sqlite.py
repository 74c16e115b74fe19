import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest

import tine

SQL = """
    import sqlite3
    db = sqlite3.connect("shop.db")
    db.row_factory = sqlite3.Row
    db.executescript("create table if not exists note(id integer primary key, text unique, data); pragma user_version = 1")
    with db:
        print(db.execute("insert into note(text, data) values (?, ?)", (text := ask("hi"), b"\\xff")).lastrowid, db.in_transaction)
        print(db.executemany("insert into note(data) values (:n)", ({"n": n} for n in (1.5, None))).rowcount)
    try:
        with db:
            db.execute("insert into note(text) values (?)", [text])
    except sqlite3.IntegrityError as error:
        print(error, error.sqlite_errorname)
    cursor = db.execute("select id, text as words, data from note")
    print(dict(cursor.fetchone()), [tuple(row) for row in cursor.fetchmany(1)], len(cursor.fetchall()), cursor.description[1][0])
"""


def notes(project):
    with closing(sqlite3.connect(project / "shop.db")) as database:
        return database.execute("select count(*) from note").fetchone()[0]


def test_sqlite_replays_without_its_database(project):
    run = project.record(SQL)
    assert [(step.name.split()[0], step.effect) for step in run.steps][-2:] == [("rollback", True), ("select", False)]
    assert run.coverage.complete and run.coverage.boundaries["sqlite3"] == "captured" and notes(project) == 3
    project.exact(run)
    (project / "shop.db").unlink()
    project.exact(run)
    project.edit("1.5", "2.5")
    assert project.diverged(run).step == 4


def test_commit_that_fails_rolls_back_and_a_cursor_made_by_hand_is_a_gap(project):
    run = project.record("""
        import sqlite3
        db = sqlite3.connect("shop.db")
        db.executescript("pragma foreign_keys = 1; create table a(id primary key); create table b(a references a deferrable initially deferred)")
        try:
            with db: db.execute("insert into b values (1)")
        except sqlite3.IntegrityError: print(db.in_transaction, db.execute("select * from b").fetchall())
    """)
    assert run.outcome.stdout == "False []\n"
    project.exact(run)
    run = project.record(
        'import sqlite3; sqlite3.Cursor(sqlite3.connect("shop.db")).execute("insert into a values (1)")'
    )
    assert run.coverage.boundaries["sqlite3"] == "gap"
    project.edit('"shop.db"', '"shop.db", check_same_thread=False')
    project.edit("(1)", "(2)")
    assert project.record().coverage.boundaries["sqlite3"] == "gap"


def test_sqlite_in_a_rerun_reads_live_and_writes_only_when_allowed(project):
    run = project.record(SQL)
    project.edit("cursor = db", 'print("rows", db.execute("select count(*) from note").fetchone()[0])\ncursor = db')
    assert "rows 3" in run.fork(2).rerun().outcome.stdout and notes(project) == 3
    assert "rows 6" in run.fork(2).rerun(allow_effects=["shop.db"]).outcome.stdout and notes(project) == 6


def query(project, sql, name="shop.db"):
    with closing(sqlite3.connect(project / name)) as database:
        return [row[0] for row in database.execute(sql)]


COUNTING = """
    import sqlite3
    db = sqlite3.connect("shop.db")
    NUMBERS = "with recursive n(i) as (select 1 union all select i + 1 from n) select i from n"
"""


def test_only_the_rows_that_are_asked_for_are_fetched(project):
    run = project.record(COUNTING + "    cursor = db.execute(NUMBERS); print(cursor.fetchmany(2)); ask('hi')")
    assert b'"rows": [[1], [2]],' in run.steps[0].body("output")
    project.exact(run)
    project.edit("fetchmany(2)", "fetchmany(3)")
    assert "fetch shop.db" in str(project.diverged(run))
    assert run.rerun().outcome.stdout == "[(1,), (2,), (3,)]\n"


def test_a_loop_over_endless_rows_replays(project):
    run = project.record(COUNTING + "    for _, (n,) in zip(range(3), db.execute(NUMBERS)): post('/pay', n)")
    assert [step.kind for step in run.steps] == ["file", "http"] * 3
    project.exact(run)


def test_rows_after_another_step_are_a_step_of_their_own(project):
    run = project.record(COUNTING + "    c = db.execute(NUMBERS); print(c.fetchone(), bool(ask('hi')), c.fetchone())")
    assert [step.name.split()[0] for step in run.steps[::2]] == ["with", "fetch"]
    assert run.outcome.stdout == "(1,) True (2,)\n"
    project.exact(run)
    assert run.fork(2).rerun().outcome.stdout == run.outcome.stdout


def test_more_rows_are_refused_if_the_database_has_changed(project):
    query(project, "create table t as select 1 as n union select 2 union select 3")
    run = project.record('import sqlite3; print(sqlite3.connect("shop.db").execute("select * from t").fetchmany(1))')
    with closing(sqlite3.connect(project / "shop.db")) as database, database:
        database.execute("delete from t where n = 1")
    project.edit("fetchmany(1)", "fetchall()")
    with pytest.raises(tine.TineError, match="the database has changed"):
        run.rerun()


def test_an_error_comes_with_its_row(project):
    run = project.record("""
        import sqlite3
        sql = "select json(column1) from (values ('1'), ('2'), ('3'), ('oops'))"
        try:
            for row in sqlite3.connect("shop.db").execute(sql): print(row)
        except sqlite3.OperationalError as error: print(error)
    """)
    plain = subprocess.run([sys.executable, "agent.py"], capture_output=True, text=True, check=True)
    assert run.outcome.stdout == plain.stdout and "malformed JSON" in plain.stdout
    project.exact(run)


def test_a_dropped_cursor_lets_others_write(project):
    query(project, "create table t as select 1 as n union select 2 union select 3")
    run = project.record("""
        import sqlite3
        reader, writer = sqlite3.connect("shop.db"), sqlite3.connect("shop.db", timeout=0)
        reader.execute("select * from t").fetchone()
        with writer: writer.execute("delete from t")
    """)
    project.exact(run)


def test_the_programs_own_classes_and_callbacks_keep_working(project):
    run = project.record("""
        import sqlite3
        class Cursor(sqlite3.Cursor):
            def fetchone(self): return "mine", super().fetchone()
        class Connection(sqlite3.Connection):
            def __init__(self, *arguments, **options):
                super().__init__(*arguments, **options)
                self.execute("pragma foreign_keys = 1")
        db = sqlite3.connect("shop.db", factory=Connection)
        print(db.cursor(Cursor).execute("select 1").fetchone(), type(db).__name__)
        memory = sqlite3.connect(":memory:")
        memory.set_trace_callback(print)
        memory.execute("select 2")
        memory.set_authorizer(lambda *_: sqlite3.SQLITE_DENY)
        try: memory.execute("select 3")
        except sqlite3.DatabaseError as error: print(error)
    """)
    assert run.outcome.stdout == "('mine', (1,)) Connection\nselect 2\nnot authorized\n"
    project.exact(run)


@pytest.mark.parametrize(
    ("sql", "effect"),
    [
        ("with a as (select 'x' as t) select replace(t, 'x', 'y') from a", False),
        ("with a as (select 1) replace into t select * from a", True),
        ("pragma table_info(t)", False),
        ("pragma user_version", False),
        ("pragma user_version(7)", True),
        ("pragma wal_checkpoint", True),
    ],
)
def test_reads_are_told_from_effects(project, sql, effect):
    query(project, "create table t(n)")
    assert project.record(f'import sqlite3; sqlite3.connect("shop.db").execute("{sql}")').steps[0].effect == effect


ATTACHING = """
    import sqlite3
    db = sqlite3.connect({main!r})
    db.execute("attach ? as shop", ["shop.db"])
    def pay():
        with db: db.execute("insert into shop.paid values (5)")
"""
KILLED = "    pay(); ask('hi')\n    if os.path.exists('crash'): os.kill(os.getpid(), 9)\n    pay()"


def killed_once(project, code):
    query(project, "create table paid(cents)")
    project.write(code)
    (project / "crash").touch()
    project.tine("record", "--", "python", "agent.py", code=137)
    (project / "crash").unlink()


def test_a_resume_attaches_again_and_repeats_no_write(project):
    killed_once(project, ATTACHING.format(main="main.db") + KILLED)
    project.tine("resume")
    assert query(project, "select * from paid") == [5, 5]


@pytest.mark.parametrize(
    ("code", "rows"),
    [
        ('db.executescript("pragma foreign_keys = on; insert into paid values (1)")', [1, 9]),
        (
            'db.execute("insert into paid values (1)"); db.executescript("begin; insert into paid values (2)")',
            [1, 2, 9],
        ),
        ('db.executescript("insert into paid values (1); begin; insert into paid values (2)")', [1, 2, 9]),
        ('with suppress(sqlite3.Error): db.executemany("insert into paid values (?)", [[1], [2], [3, 4]])', [1, 2, 9]),
    ],
)
def test_a_resume_redoes_just_what_the_kill_rolled_back(project, code, rows):
    start = f"import sqlite3\nfrom contextlib import suppress\ndb = sqlite3.connect('shop.db')\n{code}\nask('hi')\n"
    end = "if os.path.exists('crash'): os.kill(os.getpid(), 9)\nwith db: db.execute('insert into paid values (9)')"
    killed_once(project, start + end)
    project.tine("resume")
    assert query(project, "select * from paid") == rows


def test_a_resume_goes_on_with_a_loop_that_empties_its_table(project):
    query(project, "create table queue as select 1 as n union select 2 union select 3 union select 4")
    killed_once(
        project,
        """
        import sqlite3
        db = sqlite3.connect("shop.db", isolation_level=None)
        for (n,) in db.execute("select * from queue"):
            post("/pay", n), db.execute("delete from queue where n = ?", [n])
            if n == 2 and os.path.exists("crash"): os.kill(os.getpid(), 9)
    """,
    )
    project.tine("resume")
    assert [hit.json for hit in project.stage.hits] == [1, 2, 3, 4]


def test_a_resume_does_not_repeat_what_a_database_in_memory_wrote_to_a_file(project):
    killed_once(project, ATTACHING.format(main=":memory:") + KILLED)
    assert "has attached" in project.tine("resume", code=4).stderr
    assert query(project, "select * from paid") == [5]


def test_a_database_in_memory_may_read_a_file_that_it_attaches(project):
    query(project, "create table paid as select 5")
    code = ATTACHING.format(main=":memory:") + "    db.execute('create table copy as select * from shop.paid')"
    project.exact(project.record(code))


@pytest.mark.parametrize("main", [":memory:", "main.db"])
def test_a_marked_test_does_not_write_through_an_attached_database(project, main, monkeypatch):
    monkeypatch.setenv("TINE_KERNEL", "0")
    query(project, "create table paid(cents)")
    test = "    import pytest\n    @pytest.mark.tine\n    def test_pay(): pay()"
    project.write(ATTACHING.format(main=main) + test, "test_pay.py")
    for flags in (["--tine-record"], []):
        subprocess.run([sys.executable, "-m", "pytest", "-q", *flags], capture_output=True, check=False)
        assert query(project, "select * from paid") == [5]


def test_a_rerun_does_not_repeat_what_a_constructor_writes(project):
    query(project, "create table visits(n)")
    run = project.record("""
        import sqlite3
        class Connection(sqlite3.Connection):
            def __init__(self, *arguments, **options):
                super().__init__(*arguments, **options)
                with self: self.execute("insert into visits values (1)")
        sqlite3.connect("shop.db", factory=Connection)
    """)
    assert run.coverage.boundaries["sqlite3"] == "gap"
    assert "tine blocked" in run.rerun().outcome.exception and query(project, "select * from visits") == [1]


def test_a_savepoint_with_a_random_name_is_known_by_its_place(project):
    run = project.record("""
        import sqlite3
        db = sqlite3.connect("shop.db", isolation_level=None)
        outer, inner = (f"toolkit_{os.urandom(16).hex()}" for _ in range(2))
        db.execute(f"SAVEPOINT {outer};"), db.execute("create table paid(cents)"), db.execute(f'savepoint "{inner}"')
        db.execute(f"ROLLBACK TO SAVEPOINT {inner};"), db.execute(f"RELEASE {outer}")
    """)
    project.exact(run)
    project.edit("SAVEPOINT {inner}", "SAVEPOINT {outer}")
    assert project.diverged(run).step == 4


def test_a_dry_write_with_new_values_changes_as_many_rows_as_the_recorded_one(project):
    run = project.record("""
        import sqlite3
        db = sqlite3.connect("shop.db", isolation_level=None)
        db.executescript("create table chat(id, reply); insert into chat values (1, ''), (2, '')")
        reply = ask("Hello")
        print(db.execute("update chat set reply = ? where id = 1", [reply]).rowcount)
        print(db.execute("update chat set reply = ?", [reply]).rowcount)
    """)
    before = project.files()
    branch = run.fork(2, model="stern").rerun()
    assert branch.outcome.stdout == "1\n2\n" and [step.origin for step in branch.steps[2:]] == ["simulated"] * 2
    assert project.files() == before
