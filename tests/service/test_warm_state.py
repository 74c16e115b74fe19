"""A replay starts cold, and the request that it replays did not."""

import shutil
import subprocess
from datetime import timedelta

import pytest

from tests.service.test_requests import FASTAPI, TOKEN, passes, write

CACHING = """
    import functools
    @functools.cache
    def profile(user): return get("/customers/" + user)
    @app.get("/warm-up/{user}")
    def warm_up(user: str): profile(user)
    @app.get("/chat/{user}")
    def chat(user: str):
        tine.identify(user=user)
        return ask(profile(user))
"""


def test_a_look_up_of_a_request_that_was_not_recorded_is_drawn_on_and_said(project, serve, runs, laptop):
    write(project, FASTAPI.replace("GET /health", "/warm-up/*"), CACHING)
    with serve("uvicorn") as client:
        for path in ("/warm-up/ann", "/warm-up/bob", "/chat/ann"):
            client.get(path)
    [run] = runs(1)
    replay, name = passes(project, run), f"GET {project.stage.url.removeprefix('http://')}/customers/ann"
    assert (replay.verdict, replay.findings) == ("equivalent", [f"drawn from the background: {name}"])
    assert name in project.tine("pack", run.id, "-o", "turn.tine").stdout and project.json("fsck")["ok"]
    laptop()
    packed = project.repo.get("turn.tine")
    assert packed.background == [name] and passes(project, packed).findings == replay.findings
    project.repo.unpack("turn.tine")
    assert b"/customers/bob" not in project.stored()


def test_a_rerun_draws_on_the_background_too(project, serve, runs):
    write(project, FASTAPI, CACHING)
    with serve("uvicorn") as client:
        client.get("/chat/ann"), client.get("/chat/ann")
    branch = runs(2)[1].fork(1, model="other").rerun()
    assert [hit.kind for hit in project.stage.hits] == ["model"] and branch.user == "ann"
    project.stage.hits.clear()
    passes(project, branch)


def test_an_effect_of_an_earlier_request_never_answers_a_new_one(project, serve, runs):
    write(project, FASTAPI, """
        @app.get("/chat")
        def chat(pays: bool):
            if pays:
                post("/pay", {"cents": 5})
            return ask("Hi")
    """)  # fmt: skip
    with serve("uvicorn") as client:
        client.get("/chat?pays=1"), client.get("/chat?pays=0")
    project.edit("if pays", "if True")
    assert project.diverged(runs(2)[1]).effect.endswith("/pay")


def test_memory_that_no_call_shows_is_named_as_the_cause(project, serve, runs):
    write(project, FASTAPI, """
        said = []
        @app.get("/chat")
        def chat(text: str):
            said.append(text)
            return ask(" ".join(said))
    """)  # fmt: skip
    with serve("uvicorn") as client:
        client.get("/chat?text=one"), client.get("/chat?text=two")
    first, second = runs(2)
    project.exact(first)
    divergence = project.diverged(second)
    assert divergence.cause == "memory" and "request 2 of its process" in divergence.hint


def test_settings_and_a_lifespan_travel(project, serve, runs, laptop):
    (project / ".env").write_text("SHOP_GREETING=Grüezi\nSHOP_DB_PASSWORD=Xk29fLq07PzmWv51\n")
    project.write("""
        import contextlib, time, uuid, httpx, tine
        from fastapi import FastAPI, Request
        from pydantic_settings import BaseSettings
        class Settings(BaseSettings, env_prefix="SHOP_", env_file=".env"):
            greeting: str
            db_password: str
        settings, instance = Settings(), uuid.uuid4()
        @contextlib.asynccontextmanager
        async def lifespan(app):
            async with httpx.AsyncClient() as client:
                yield {"tariff": (await client.post(STAGE + "/register")).text, "client": client}
        def make():
            app = FastAPI(lifespan=lifespan)
            app.add_middleware(tine.ASGIMiddleware)
            @app.get("/chat")
            async def chat(request: Request):
                await request.state.client.get(f"{STAGE}/open?with={settings.db_password}")
                return ask(f"{settings.greeting} {request.state.tariff} {instance}")
            return app
    """)
    with serve("uvicorn", "agent:make", "--factory") as client:
        client.get("/chat").raise_for_status()
    [run] = runs(1)
    assert b"Xk29fLq07PzmWv51" not in project.stored()
    project.exact(run)
    run.save("turn.tine")
    laptop()
    assert (
        "drawn from the background: .env, which is missing here" in passes(project, project.repo.get("turn.tine")).notes
    )
    project.edit("/register", "/pay")
    assert "not in the run's background" in project.repo.get("turn.tine").replay(trust=True).divergence.reason


@pytest.mark.parametrize("driver", ["sqlite", "sqlite+aiosqlite"])
def test_a_pooled_connection_may_be_older_than_the_request_or_not(project, serve, runs, driver):
    is_async = "aio" in driver
    write(project, FASTAPI, f"""
        import sqlalchemy as sa
        from sqlalchemy.ext.asyncio import create_async_engine
        engine = {"create_async_engine" if is_async else "sa.create_engine"}("{driver}:///chat.db")
        sa.event.listen(getattr(engine, "sync_engine", engine), "connect", lambda link, _: link.cursor().execute("pragma foreign_keys = on"))
        if "aio" not in engine.driver:
            with engine.begin() as link:
                link.execute(sa.text("create table seen(text)")), link.execute(sa.text("create index once on seen(text)"))
        @app.get("/chat")
        async def chat():
            async with engine.begin() as link:
                await link.execute(sa.text("create table if not exists said(text)"))
                await link.execute(sa.text("insert into said values ('a')"))
                return (await link.execute(sa.text("select count(*) from said"))).scalar()
    """.replace(*(("", "") if is_async else ("async ", ""))).replace(*(("", "") if is_async else ("await ", ""))))  # fmt: skip
    with serve("uvicorn") as client:
        assert [client.get("/chat").json() for _ in range(3)] == [1, 2, 3]
    for run in runs(3):
        assert [step.name.split()[0] for step in run.steps] == ["create", "insert", "select", "commit"]
        project.exact(run)


def test_gc_keeps_the_start_up_of_the_runs_that_stay(project, serve, runs):
    write(project, FASTAPI, "POLICY = get('/policy')\n@app.get('/chat')\ndef chat(): return ask(POLICY)")
    with serve("uvicorn") as client:
        client.get("/chat"), client.get("/chat")
    first, second = runs(2)
    assert project.repo.gc(older_than=second.created - timedelta(microseconds=1)).removed == [first.id]
    project.exact(second)
    project.repo.gc(older_than=timedelta(0))
    assert b"/policy" not in project.stored()


def test_a_run_without_its_background_says_so(project, serve, runs, laptop):
    write(project, FASTAPI, "POLICY = get('/policy')\n@app.get('/chat')\ndef chat(): return ask(POLICY)")
    with serve("uvicorn") as client:
        client.get("/chat")
    shutil.move("agent.py", "moved.txt")
    assert "may lack background" in project.tine("pack", "-o", "turn.tine").stderr
    shutil.move("moved.txt", "agent.py")
    laptop()
    assert "background is not here" in project.repo.get("turn.tine").replay(trust=True).divergence.hint


WORKER = """
    import asyncio, functools, httpx, tine
    @functools.cache
    def tariff(): return get("/tariff")
    class Worker:
        def __init__(self, tone):
            self._tone, self.client, self.seen = tone, httpx.Client(), []
        @tine.entry
        def handle(self, job):
            self.seen.append(job)
            return ask(f"{self._tone} {job} {tariff()}") + self.client.get(STAGE + "/orders").text
        @classmethod
        @tine.entry
        def once(cls, job): return ask(cls.__name__ + job)
    @tine.entry
    def words(job):
        for n in range(5):
            yield ask(f"{job} {n}")
    @tine.entry
    async def awords(job):
        yield ask(job)
        yield ask(tariff())
    async def take(items): return [item async for item in items]
    if __name__ == "__main__":
        worker = Worker("kind")
        worker.handle("kettle"), worker.handle("teapot"), Worker.once("cup")
        for n, word in enumerate(words("lid")):
            get("/not-in-the-run")
            if n == 1: break
        asyncio.run(take(awords("spout")))
"""


def test_entries_may_be_methods_and_generators(project, runs):
    project.write(WORKER)
    subprocess.run(["python", "agent.py"], check=True)
    project.stage.hits.clear()
    recorded = runs(5)
    assert [len(run) for run in recorded] == [3, 2, 1, 2, 2] and "kettle" not in str(recorded[1].arguments)
    assert recorded[3].result == [step.answer.text for step in recorded[3].steps]
    assert [passes(project, run).verdict for run in recorded] == ["exact", "equivalent", "exact", "exact", "equivalent"]
    project.edit("yield ask(job)", "yield ask(job).upper()")
    project.diverged(recorded[4])


@pytest.mark.parametrize("path", ["/payments/authorize", "/checkout/session", "/register"])
def test_a_repeated_effect_is_not_taken_for_a_sign_in_or_a_set_up(project, serve, runs, path):
    project.stage.routes[path] = lambda handler, hit: handler.reply({"client_secret": TOKEN})
    write(project, FASTAPI, """
        post("/register", {})
        @app.get("/chat")
        def chat():
            post("/payments/authorize", {})
            post("/checkout/session", {})
    """)  # fmt: skip
    with serve("uvicorn") as client:
        client.get("/chat"), client.get("/chat")
    project.edit(f'post("{path}", {{}})', f'post("{path}", {{}}), post("{path}", {{}})')
    project.diverged(runs(2)[1])


@pytest.mark.parametrize("identify", ["tine.identify(user=user)", "pass"])
def test_a_call_that_differs_only_in_its_credential_is_drawn_from_the_same_caller(project, serve, runs, identify):
    names = iter(["Ann Smith", "Bob Jones"])
    project.stage.routes["/me"] = lambda handler, hit: handler.reply({"name": next(names)})
    write(project, FASTAPI, f"""
        import functools
        @functools.cache
        def me(token): return get("/me", authorization=token)
        @app.get("/chat")
        def chat(user: str, authorization: str = Header()):
            {identify}
            return ask(me(authorization))
    """)  # fmt: skip
    with serve("uvicorn") as client:
        for user in ("ann", "bob", "ann"):
            client.get(f"/chat?user={user}", headers={"authorization": f"Bearer {TOKEN}{user}"})
    passes(project, runs(3)[2])


def test_a_replay_that_strays_packs_no_look_up_of_another_customer(project, serve, runs, laptop):
    write(project, FASTAPI, CACHING)
    with serve("uvicorn") as client:
        client.get("/chat/bob"), client.get("/chat/ann")
    project.edit("ask(profile(user))", 'ask(profile("bob"))')
    assert "may lack background" in project.tine("pack", runs(2)[1].id, "-o", "ann.tine").stderr
    laptop()
    project.repo.unpack("ann.tine")
    assert b"/customers/bob" not in project.stored()


def test_a_failure_draws_on_the_requests_that_were_not_kept(project, serve, runs):
    write(project, FASTAPI.replace('name="shop"', 'keep="failures", redact=["email"]'), """
        import functools
        @functools.cache
        def tariff(): return get("/tariff")
        @app.get("/chat")
        def chat(n: int): return ask(tariff()), 1 / n
        @app.get("/health")
        def health(): tine.identify(user="ann@example.com"), get("/orders")
    """)  # fmt: skip
    with serve("uvicorn") as client:
        assert [client.get(path).status_code for path in ("/health", "/chat?n=1", "/chat?n=0")] == [200, 200, 500]
    [run] = runs(1)
    assert passes(project, run).verdict == "equivalent" and b"ann@example" not in project.stored()


def test_a_migration_that_the_first_request_tried_is_drawn_on(project, serve, runs):
    write(project, FASTAPI, """
        import contextlib, functools, sqlite3
        @functools.cache
        def migrate():
            with contextlib.closing(sqlite3.connect("chat.db")) as link, contextlib.suppress(sqlite3.OperationalError):
                link.execute("create table if not exists said(text)")
                link.execute("alter table said add column text")
        @app.get("/chat")
        def chat(): return migrate(), ask("Hi")
    """)  # fmt: skip
    with serve("uvicorn") as client:
        client.get("/chat"), client.get("/chat")
    assert "drawn from the background: alter chat.db" in passes(project, runs(2)[1]).findings
