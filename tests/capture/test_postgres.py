import os
import subprocess
import sys
import textwrap
import uuid

import psycopg
import pytest

import tine
from tests.project import needs
from tine.capture.postgres.sql import Statement

POSTGRES = os.environ.get("TINE_TEST_POSTGRES")
START = """
import asyncio, signal, psycopg, tine
DATABASE = os.environ["DATABASE"]
def die():
    if os.path.exists("../die"):
        os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.fixture
def paid(project, monkeypatch):
    """Lists the amounts in a table of this test's own."""
    needs(POSTGRES, "set TINE_TEST_POSTGRES to the address of a PostgreSQL server")
    schema = f"test_{uuid.uuid4().hex}"
    monkeypatch.setenv("DATABASE", f"{POSTGRES}?options=-csearch_path%3D{schema}")
    with psycopg.connect(os.environ["DATABASE"], autocommit=True) as database:
        database.execute(f"create schema {schema}; create table paid(id serial, cents int unique)")
        database.execute(
            "create function pay(int) returns int as 'insert into paid(cents) values ($1) returning 1' language sql"
        )
        yield lambda: [row[0] for row in database.execute("select cents from paid order by cents")]
        database.execute(f"drop schema {schema} cascade")


def program(code):
    return START + textwrap.dedent(code)


def as_without_tine(project, code):
    """Records a program, and checks that it replays. The kernel would end a replay that connected."""
    run = project.record(program(code))
    assert run.coverage.complete, run.coverage.gaps
    project.exact(run)
    return run


def killed(project, code):
    (project.folder.parent / "die").touch()
    project.write(program(code))
    project.tine("record", "--", "python", "agent.py", code=137)
    (project.folder.parent / "die").unlink()
    return project.repo.get()


@pytest.mark.parametrize(
    ("sql", "role"),
    [
        ("select 'insert' -- delete", "read"),
        ("(select 1) union (select $a$ ; drop $a$)", "read"),
        ("select * from t for update", "read"),
        ("/* /* */ select */ delete from t", "write"),
        ("select e'\\''; delete from t", "write"),
        ("with gone as (delete from t returning *) select * from gone", "write"),
        ("select * into u from t", "write"),
        ("select nextval('s')", "write"),
        ("explain analyze update t set n = 1", "write"),
        ("rollback prepared 'x'", "write"),
        ("begin; select f(); commit", "write"),
        ("rollback to savepoint s", "control"),
        ("select set_config('a.b', 'c', false)", "setting"),
    ],
)
def test_roles(sql, role):
    assert Statement(sql).role == role


def test_steps_are_readable_and_a_change_diverges(project, paid):
    run = as_without_tine(
        project,
        """
        with psycopg.connect(DATABASE) as db:
            db.execute("insert into paid(cents) values (%s)", [1998])
            print(db.execute("select cents from paid").fetchall())
    """,
    )
    names = [(step.name.removeprefix("postgres "), step.effect) for step in run.steps]
    assert names == [
        ("connect", False),
        ("begin", False),
        ("insert paid", True),
        ("select paid", False),
        ("commit", True),
    ]
    assert (run.outcome.stdout, paid()) == ("[(1998,)]\n", [1998])
    for old, new in [
        ("[1998]", "[19989]"),
        ("(DATABASE)", "(DATABASE, autocommit=True)"),
        ("fetchall())", "fetchall()); db.rollback()"),
    ]:
        project.edit(old, new)
        divergence = project.diverged(run)
        assert "19989" in str(divergence) or "19989" not in new
        project.edit(new, old)
    assert paid() == [1998]


def test_types_errors_cursors_and_pipelines(project, paid):
    run = as_without_tine(
        project,
        """
        from psycopg.rows import dict_row
        db = psycopg.connect(DATABASE, autocommit=True)
        db.execute("set timezone = 'Asia/Tokyo'")
        for binary in (False, True):
            print(db.execute("select array['2020-01-01Z'::timestamptz], 1.50, %s, '{}'::jsonb, int4range(1, 3), null,"
                             " interval '1 day', 'é'", [b"\\xff"], binary=binary).fetchone())
        print(psycopg.ClientCursor(db).execute("select %s, %s", [b"\\xff", "o'\\\\é"]).fetchone())
        cursor = db.cursor(row_factory=dict_row)
        cursor.executemany("insert into paid(cents) values (%s) returning id", [[n] for n in range(8)], returning=True)
        print(cursor.fetchone(), cursor.description, cursor.statusmessage, db.info.server_version > 0)
        with db.transaction():
            try:
                with db.transaction():
                    db.execute("insert into paid(cents) values (1)")
            except psycopg.errors.UniqueViolation as error:
                print(error, error.diag.constraint_name)
            with db.cursor("named") as named:
                print(named.execute("select cents from paid").fetchmany(2))
        try:
            with db.pipeline():
                print(db.execute("insert into paid(cents) values (50) returning cents").fetchone())
                db.execute("insert into paid(cents) values (1)")
                db.execute("insert into paid(cents) values (51)")
        except psycopg.IntegrityError:
            print("undone", [db.execute("select count(*) from paid").fetchone() for _ in range(7)][-1])
        db.close()
        print(db.closed)
    """,
    )
    for expected in ("Asia/Tokyo", "Decimal('1.50')", "{'id': 1}", "paid_cents_key", "[(0,), (1,)]", "undone (8,)"):
        assert expected in run.outcome.stdout
    assert paid() == list(range(8))


def test_tasks_and_their_rerun(project, paid):
    run = as_without_tine(
        project,
        """
        async def pay(cents):
            async with await psycopg.AsyncConnection.connect(DATABASE) as db:
                await db.cursor().executemany("insert into paid(cents) values (%s)", [[cents], [cents + 1]])
                return await (await db.execute("select %s", [cents])).fetchone()
        async def main():
            print(await asyncio.gather(pay(10), pay(20)))
        ask("may I?")
        asyncio.run(main())
    """,
    )
    project.edit("pay(20)", "pay(30), pay(40)")
    assert (run.rerun().outcome.stdout, paid()) == ("[(10,), (30,), (40,)]\n", [10, 11, 20, 21])
    project.edit("pay(10), ", "pay(50), ")
    run.rerun(allow_effects=["postgres *"])
    assert paid() == [10, 11, 20, 21, 30, 31, 40, 41, 50, 51]


def test_a_dry_run_reads_with_the_settings_and_writes_nothing(project, paid):
    run = project.record(
        program("""
        with psycopg.connect(DATABASE) as db:
            db.execute("set shop.tenant = 'acme'")
            db.commit()
            print(db.execute("insert into paid(cents) values (1) returning id").fetchone())
    """)
    )
    project.edit(
        'values (1) returning id").fetchone())',
        """values (2) returning id").fetchone())
    db.execute("delete from paid")
    print(db.execute("select current_setting('shop.tenant'), cents from paid").fetchall())
    db.commit()
    db.autocommit = True
    try: db.execute("select pay(3)")
    except psycopg.errors.ReadOnlySqlTransaction: print("refused")
    """,
    )
    assert (run.rerun().outcome.stdout, paid()) == ("(1,)\n[('acme', 1)]\nrefused\n", [1])


def test_a_resume_redoes_only_the_open_transaction(project, paid):
    run = killed(
        project,
        """
        with psycopg.connect(DATABASE) as db:
            db.execute("set shop.cents = 4")
            db.execute("insert into paid(cents) values (1)")
            db.commit()
            db.execute("insert into paid(cents) values (9)")
            db.rollback()
            db.execute("insert into paid(cents) values (2)")
            db.execute("select pay(3)")
            die()
            db.execute("insert into paid(cents) values (current_setting('shop.cents')::int)")
    """,
    )
    assert paid() == [1]
    resumed = run.resume()
    assert (resumed.outcome.exit_code, paid()) == (0, [1, 2, 3, 4])
    project.exact(resumed)


@pytest.mark.parametrize(
    ("work", "reason"),
    [
        ('db.execute("insert into paid(cents) values (1) returning id")', "another result"),
        ('db.execute("create temp table scratch(n int)"); db.commit()', "temporary table"),
        ('tine.tool(lambda: db.execute("select pay(1)").rowcount)()', "a tool took part"),
        ('db.execute("select 1"); tine.tool(lambda: db.commit())()', "a tool took part"),
        (
            'db.autocommit = True; __import__("threading").Timer(0.3, die).start(); db.execute("select pg_sleep(5)")',
            "calls a function",
        ),
    ],
)
def test_a_resume_refuses_what_it_cannot_redo(project, paid, work, reason):
    run = killed(project, f'db = psycopg.connect(DATABASE)\n{work}\ndie()\ndb.execute("select pay(2)")\ndb.commit()')
    with pytest.raises(tine.TineError, match=reason):
        run.resume()
    assert paid() == []


@pytest.mark.parametrize(
    ("code", "named"),
    [
        ('with db.cursor().copy("copy paid(cents) from stdin") as copy: copy.write_row([1])', "COPY"),
        ('list(db.cursor().stream("select pay(1)"))', "stream"),
        ('db.pgconn.exec_(b"select pay(1)")', "PGconn.exec_"),
        ('db.execute("listen news"); db.execute("select pay(1)")', "LISTEN"),
    ],
)
def test_what_is_not_captured_is_a_gap_and_is_blocked(project, paid, code, named):
    plain = project.record(program("db = psycopg.connect(DATABASE, autocommit=True)\npass"))
    project.edit("pass", code)
    assert named in project.diverged(plain).reason and paid() == []
    run = project.record()
    assert named in run.coverage.gaps[0].detail and paid() == [1]


def test_the_password_is_not_stored(project, paid):
    run = as_without_tine(
        project,
        """
        password = "".join(reversed("42emases-nepo"))
        psycopg.connect(DATABASE, password=password).execute("select 1")
        try: psycopg.connect(DATABASE, password=password, dbname="absent")
        except psycopg.OperationalError as error: print(error)
    """,
    )
    assert '"absent" does not exist' in run.outcome.stdout and b"open-sesame24" not in project.stored()


@pytest.mark.parametrize("driver", ["psycopg", "psycopg2"])
def test_sqlalchemy(project, paid, monkeypatch, driver):
    monkeypatch.setenv("DRIVER", driver)
    run = as_without_tine(
        project,
        """
        from sqlalchemy import create_engine, orm, select
        class Base(orm.DeclarativeBase): pass
        class Paid(Base):
            __tablename__ = "paid"
            id: orm.Mapped[int] = orm.mapped_column(primary_key=True)
            cents: orm.Mapped[int]
        engine = create_engine(DATABASE.replace("postgresql", "postgresql+" + os.environ["DRIVER"], 1), pool_pre_ping=True)
        Base.metadata.create_all(engine)
        with orm.Session(engine) as session, session.begin():
            session.add(Paid(cents=5))
            print(session.scalars(select(Paid.cents)).all())
    """,
    )
    project.edit("cents=5", "cents=6")
    assert (run.outcome.stdout, run.rerun().outcome.exit_code, paid()) == ("[5]\n", 0, [5])


DJANGO = """
import django
from django.conf import settings
from django.db import models, transaction
given = psycopg.conninfo.conninfo_to_dict(DATABASE)
database = {"ENGINE": "django.db.backends.postgresql", "NAME": given.pop("dbname"), "OPTIONS": given}
settings.configure(DATABASES={"default": database})
django.setup()
class Paid(models.Model):
    cents = models.IntegerField()
    class Meta: app_label, db_table = "shop", "paid"
with transaction.atomic():
    Paid.objects.get_or_create(cents=5)
print([each.cents for each in Paid.objects.iterator()])
"""


def test_django(project, paid):
    run = as_without_tine(project, DJANGO)
    project.edit("cents=5", "cents=6")
    assert (run.outcome.stdout, run.rerun().outcome.stdout, paid()) == ("[5]\n", "[5]\n", [5])
    project.edit("objects.iterator", "objects.filter(cents=7).iterator")
    assert run.rerun().outcome.stdout == "[]\n"


def test_a_connection_that_is_older_than_the_run(project, paid):
    project.write(
        program("""
        db = psycopg.connect(DATABASE)
        with tine.record():
            db.execute("select pay(1)")
            print(db.execute("select cents from paid").fetchall())
            db.commit()
    """)
    )
    subprocess.run([sys.executable, "agent.py"], check=True, capture_output=True)
    project.exact(project.repo.get())
    assert paid() == [1]


def test_psycopg2_is_served_as_it_ran(project, paid):
    project.write(
        program(r"""
        import psycopg2, psycopg2.extras as extras
        from psycopg2 import sql
        db = psycopg2.connect(DATABASE)
        db.set_session(isolation_level="serializable")
        with db, db.cursor() as cursor:
            cursor.executemany("insert into paid(cents) values (%s)", [[1], [2]])
            print(cursor.rowcount, cursor.statusmessage, db.status, db.info.transaction_status, db.server_version)
            cursor.execute("select now() - now(), 1.5::numeric(4, 2), %s::jsonb, %s, null::varchar(3), %s",
                           [extras.Json({"é": "\\"}), b"\xff", ["o'\\"]])
            row = cursor.fetchone()
            print(row[:3], bytes(row[3]), row[4:], [tuple(each) for each in cursor.description], cursor.fetchone())
            print(extras.execute_values(cursor, "select * from (values %s) v", [["a\\b"]], fetch=True))
            cursor.execute(sql.SQL("select {} as {}").format(sql.Literal("\\"), sql.Identifier("A")))
            print(list(cursor), cursor.query)
        for factory in (extras.DictCursor, extras.RealDictCursor, extras.NamedTupleCursor):
            cursor = db.cursor(cursor_factory=factory)
            cursor.execute("select cents from paid union all select 3")
            print(cursor.fetchmany(1), list(cursor))
        try: cursor.execute("insert into paid(cents) values (1)")
        except psycopg2.errors.UniqueViolation as error: print(error, error.pgcode, error.diag.constraint_name)
        db.rollback()
        cursor.execute("delete from paid")
        db.rollback()
        db.close()
        print(db.closed, cursor.closed)
    """)
    )
    run = project.record()
    assert run.coverage.complete and "paid_cents_key" in run.outcome.stdout and paid() == [1, 2]
    project.exact(run)
    for old, new in [
        ("[2]]", "[22]]"),
        ('isolation_level="serializable"', "autocommit=True"),
        ("rollback()\ndb.close", "commit()\ndb.close"),
    ]:
        project.edit(old, new)
        project.diverged(run)
        project.edit(new, old)


PSYCOPG2 = """
import psycopg2
db = psycopg2.connect(DATABASE)
cursor = db.cursor()
cursor.execute("insert into paid(cents) values (%s)", [1])
db.commit()
cursor.execute("insert into paid(cents) values (length(%s))", ["a\\\\"])
die()
cursor.execute("select pay(3)")
db.commit()
"""


def test_psycopg2_resumes_and_reruns(project, paid):
    run = killed(project, PSYCOPG2).resume()
    assert paid() == [1, 2, 3]
    project.edit("[1]", "[5]")
    project.edit("pay(3)", "pay(6)")
    assert "ReadOnlySqlTransaction" in run.rerun().outcome.exception and paid() == [1, 2, 3]


@pytest.mark.parametrize("cls", ["extensions.connection", "extras.RealDictConnection"])
def test_psycopg2_connects_through_a_constructor(project, paid, cls):
    code = PSYCOPG2.replace("psycopg2.connect", f"psycopg2.{cls}").replace("import psycopg2", "import psycopg2.extras")
    run = as_without_tine(project, code)
    assert run.step(1).name == "postgres connect"
    project.edit("[1]", "[5]")
    run.rerun()
    assert paid() == [1, 2, 3]


def test_a_driver_in_python_is_recorded_at_its_socket_without_its_sign_in(project, paid, monkeypatch):
    with psycopg.connect(os.environ["DATABASE"], autocommit=True) as database:
        is_guarded = database.execute("select 1 from pg_hba_file_rules where 'guarded' = any(user_name)").fetchone()
        needs(is_guarded, "the server must ask the role `guarded` for a password, as the one of .ci/run does")
        database.execute("drop role if exists guarded; create role guarded login superuser password 'open-sesame-42'")
        monkeypatch.setenv("SCHEMA", database.execute("select current_schema()").fetchone()[0])
        monkeypatch.setenv("PORT", str(database.info.port))
    monkeypatch.setenv("DB_PASSWORD", "open-sesame-42")
    run = project.record("""
        from pg8000.native import Connection, DatabaseError
        connect = lambda word: Connection("guarded", "127.0.0.1", "postgres", int(os.environ["PORT"]), word)
        try: connect("guess")
        except DatabaseError as error: print(error.args[0]["C"])
        with connect(os.environ["DB_PASSWORD"]) as db:
            print(db.run(f"insert into {os.environ['SCHEMA']}.paid(cents) values (1998) returning cents"))
    """)
    assert run.outcome.stdout == "28P01\n[[1998]]\n" and run.coverage.complete
    assert b"open-sesame-42" not in project.stored() and b"SCRAM" not in project.stored()
    monkeypatch.delenv("DB_PASSWORD")
    project.exact(run)
    project.edit("1998", "2999")
    project.diverged(run)
    run.rerun()
    assert paid() == [1998]


def test_psycopg2_names_its_gaps(project, paid):
    run = project.record(program(PSYCOPG2 + "pass"))
    project.edit("\npass", "\ndb.lobject()\ndb.cursor('named').execute('select 1')")
    assert "lobject" in project.diverged(run).reason
    project.edit("cursor = db.cursor()", "cursor = db.cursor(); cursor.execute('delete from paid')")
    assert [gap.detail for gap in project.record().coverage.gaps] == ["psycopg2's lobject", "psycopg2's named cursor"]


def test_django_over_psycopg2(project, paid):
    run = as_without_tine(
        project,
        DJANGO.replace("import django", "sys.modules['psycopg'] = None; import django").replace(
            ".iterator()", ".all()"
        ),
    )
    assert (run.outcome.stdout, paid()) == ("[5]\n", [5])


def on_asyncpg(code, before=""):
    """asyncpg gives the server each parameter of the address that it does not know, `options` among them."""
    body = textwrap.indent(textwrap.dedent(code), "    ")
    return f"import asyncpg\n{before}\nasync def main():\n    db = await asyncpg.connect(DATABASE)\n{body}\nasyncio.run(main())"


def test_asyncpg_is_served_as_it_ran(project, paid):
    code = """
        await db.execute("create type mood as enum ('glad'); set timezone = 'Asia/Tokyo'")
        print(await db.execute("insert into paid(cents) values ($1)", 1998), db.get_settings().TimeZone)
        print(await db.fetchrow("select array['glad'::mood], 1.50, $1::bytea, '{}'::jsonb, gen_random_uuid(), null,"
                                " now(), random(), true, 'é'", b"\\xff"))
        async with db.transaction():
            try:
                async with db.transaction():
                    await db.executemany("insert into paid(cents) values ($1)", [[1], [1998], [3]])
            except asyncpg.UniqueViolationError as error:
                print(error, error.constraint_name, db.is_in_transaction())
            print(await db.fetch("select cents from paid"), await db.fetchval("select generate_series(7, 9)"))
        for failing in (db.fetch("select absent"), db.fetch("select $1::int", "x"), db.fetch("select pg_sleep(9)", timeout=0.2),
                        asyncpg.connect(DATABASE, database="absent")):
            try: await failing
            except Exception as error: print(type(error).__name__, error)
        print(await db.fetchval("select 1"), await db.close(), db.is_closed())
    """
    run = as_without_tine(project, on_asyncpg(code))
    for expected in ("INSERT 0 1 Asia/Tokyo", "['glad']", "paid_cents_key True", "cents=1998>] 7", "TimeoutError"):
        assert expected in run.outcome.stdout
    assert [(step.name, step.effect) for step in run.steps[2:4]] == [
        ("postgres describe insert paid", False),
        ("postgres insert paid", True),
    ]
    project.edit('", 1998)', '", 19989)')
    assert "19989" in str(project.diverged(run)) and paid() == [1998]


def test_asyncpg_pools_dry_runs_and_resumes(project, paid):
    code = """
        async with asyncpg.create_pool(DATABASE, min_size=2, max_size=2) as pool:
            await asyncio.gather(*(pool.execute("insert into paid(cents) values ($1)", n) for n in (1, 2, 3)))
        await db.execute("set shop.cents = 5")
        async with db.transaction():
            await db.executemany("insert into paid(cents) values ($1)", [[4]])
            die()
            await db.execute("insert into paid(cents) values (current_setting('shop.cents')::int)")
        print(await db.fetchval("select sum(cents) from paid"))
    """
    run = killed(project, on_asyncpg(code)).resume()
    assert (run.outcome.stdout, paid()) == ("15\n", [1, 2, 3, 4, 5])
    project.exact(run)
    project.edit("[[4]]", "[[6], [7]]")
    project.edit('sum(cents) from paid"))', 'max(cents) from paid")); await db.fetch("select pay(8)")')
    dry = run.rerun().outcome
    assert (dry.stdout, paid()) == ("5\n", [1, 2, 3, 4, 5]) and "ReadOnlySQLTransaction" in dry.exception


def test_asyncpg_under_sqlalchemy(project, paid):
    run = as_without_tine(
        project,
        """
        import asyncpg
        from sqlalchemy import text
        from sqlalchemy.ext.asyncio import create_async_engine
        async def main():
            engine = create_async_engine("postgresql+asyncpg://", async_creator=lambda: asyncpg.connect(DATABASE), pool_pre_ping=True)
            for cents in (5, 6):
                async with engine.begin() as db, db.begin_nested():
                    await db.execute(text("insert into paid(cents) values (:cents)"), {"cents": cents})
                    print((await db.scalars(text("select cents from paid"))).all())
            await engine.dispose()
        asyncio.run(main())
    """,
    )
    project.edit("(5, 6)", "(7,)")
    assert (run.outcome.stdout, run.rerun().outcome.exit_code, paid()) == ("[5]\n[5, 6]\n", 0, [5, 6])


def test_asyncpg_has_prepared_a_statement_in_an_earlier_run(project, paid):
    project.write(
        program("""
        @tine.entry
        def pay(cents): return loop.run_until_complete(db.fetchval("select pay($1)", cents))
        import asyncpg
        loop = asyncio.new_event_loop()
        db = loop.run_until_complete(asyncpg.connect(DATABASE))
        if __name__ == "__main__": pay(1), pay(2)
    """)
    )
    subprocess.run([sys.executable, "agent.py"], check=True)
    project.exact(project.repo.get())
    assert paid() == [1, 2]


def test_asyncpg_names_its_gaps(project, paid):
    plain = project.record(program(on_asyncpg("async with db.transaction(): pass")))
    project.edit("pass", 'await (await db.cursor("insert into paid(cents) values (1) returning id")).fetch(1)')
    project.diverged(plain)
    assert paid() == [] and "cursor over a statement that writes" in project.record().coverage.gaps[0].detail


CURSORS = """
        await db.execute("insert into paid(cents) select generate_series(1, 9)")
        async with db.transaction():
            print([row[0] async for row in db.cursor("select cents from paid where cents > $1 order by 1", 4, prefetch=2)])
            up, down = [await db.cursor(f"select cents from paid order by cents {way}") for way in ("asc", "desc")]
            print(await up.forward(2), (await up.fetchrow())[0], (await down.fetchrow())[0])
            die()
            print([row[0] for row in await up.fetch(2)])
"""


def test_asyncpg_cursors(project, paid):
    run = killed(project, on_asyncpg(CURSORS)).resume()
    assert run.outcome.stdout == "[5, 6, 7, 8, 9]\n2 3 9\n[4, 5]\n" and run.coverage.complete
    assert not any(step.effect for step in run.steps if "cursor_" in step.name)
    project.exact(run)
    project.edit("up.fetch(2)", "down.fetch(2)")
    project.diverged(run)
    assert run.rerun().outcome.stdout.endswith("[8, 7]\n") and len(paid()) == 9


def test_asyncpg_copy(project, paid):
    code = """
        import io
        def records(): yield [len(ask("How much?")) * 0 + 1]
        print(await db.copy_records_to_table("paid", records=records(), columns=["cents"]))
        print(await db.copy_to_table("paid", source=io.BytesIO(b"2\\n3\\n"), columns=["cents"]))
        for bad in ([[2]], [["two"]]):
            try: await db.copy_records_to_table("paid", records=bad, columns=["cents"])
            except (asyncpg.UniqueViolationError, TypeError) as error: print(type(error).__name__)
        print(await db.copy_from_query("select cents from paid order by 1", output="paid.csv"), open("paid.csv").read())
    """
    run = as_without_tine(project, on_asyncpg(code))
    assert run.outcome.stdout == "COPY 1\nCOPY 2\nUniqueViolationError\nTypeError\nCOPY 3 1\n2\n3\n\n"
    assert [step.effect for step in run.steps if "copy" in step.name] == [True, True, True, False]
    project.edit("3", "4")
    assert project.diverged(run).effect == "postgres copy paid"
    project.edit("order by 1", "order by 1 desc")
    assert run.rerun().outcome.stdout.endswith("COPY 3 3\n2\n1\n\n") and paid() == [1, 2, 3]
    project.edit('b"2', 'b"5')
    run.rerun(allow_effects=["postgres copy paid"])
    assert paid() == [1, 2, 3, 4, 5]


@pytest.mark.parametrize("driver", ["psycopg", "psycopg2"])
def test_a_changed_write_is_told_its_own_values_and_is_not_read_back(project, paid, driver):
    run = project.record(
        program(f"""
        import {driver} as driver
        with driver.connect(DATABASE) as db, db.cursor() as cursor:
            cursor.execute("insert into paid(cents) values (%s) returning id, cents", [1998])
            print(cursor.fetchone())
            cursor.execute("select cents from paid")
            print(cursor.fetchall())
    """)
    )
    project.edit("1998", "19989")
    rerun = run.rerun()
    assert (rerun.outcome.stdout, paid()) == ("(1, 19989)\n[(1998,)]\n", [1998])
    assert sum(step.made_up for step in rerun.steps) == 1 and "do not hold this run's new" in str(rerun.receipt.notes)
    project.exact(rerun)
