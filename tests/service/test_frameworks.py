"""The same support agent on FastAPI, Flask and Django, behind a sign-in, with PostgreSQL and two workers."""

import os
import shutil
import subprocess
import sys
import uuid
from concurrent.futures import ThreadPoolExecutor

import httpx
import jwt
import psycopg
import pytest

from tests.project import AGENTS, needs
from tests.service.test_requests import passes

POSTGRES = os.environ.get("TINE_TEST_POSTGRES")
SIGNING_SECRET, ACCESS_TOKEN = "Qm4xV8pLr2Zt6WnB0cJ7yHs3Kd9FgA5e", "Tz7Lq2Wm9Xc4Vb6Nn1Rk8Hj3"
SERVERS = {
    "fastapi": ["uvicorn", "agent:app", "--workers", "2"],
    "flask": ["gunicorn", "agent:create_app()", "--workers", "2", "--threads", "2"],
    "django": ["gunicorn", "agent:app", "--workers", "2", "--preload"],
}


@pytest.fixture
def database(project, monkeypatch):
    needs(POSTGRES, "set TINE_TEST_POSTGRES to the address of a PostgreSQL server")
    schema = f"test_{uuid.uuid4().hex}"
    monkeypatch.setenv("DATABASE", f"{POSTGRES}?options=-csearch_path%3D{schema}")
    with psycopg.connect(os.environ["DATABASE"], autocommit=True) as link:
        link.execute(f"create schema {schema}; create table said(session text, role text, content text, at float)")
        yield link
        link.execute(f"drop schema {schema} cascade")


def signed_in(client, framework, user):
    if framework == "fastapi":
        return {"authorization": "Bearer " + jwt.encode({"sub": user, "exp": 4e9}, SIGNING_SECRET)}
    cookies = httpx.get(client.base_url.join(f"/sign-in/{user}"), timeout=120).raise_for_status().cookies
    return {"cookie": "; ".join(map("=".join, cookies.items())), "x-csrftoken": cookies.get("csrftoken", "")}


@pytest.mark.parametrize("framework", SERVERS)
def test_every_request_replays_on_a_laptop(project, database, serve, laptop, monkeypatch, request, framework):
    conversations = 100 if request.config.getoption("--long") else 2
    monkeypatch.setenv("SIGNING_SECRET", SIGNING_SECRET)
    shutil.copy(AGENTS / f"support_{framework}.py", "agent.py")
    shutil.copy(AGENTS / "support_shared.py", ".")
    (project / "prompt.txt").write_text("Be courteous.")
    project.stage.routes["/oauth/token"] = lambda handler, hit: handler.reply({"access_token": ACCESS_TOKEN})
    if framework == "django":
        migrate = "import agent, django.core.management as m; m.call_command('migrate', verbosity=0)"
        subprocess.run([sys.executable, "-c", migrate], check=True)
    credentials = [SIGNING_SECRET, ACCESS_TOKEN]

    def converse(n):
        headers = signed_in(client, framework, f"customer-{n}")
        credentials.extend(part[-24:] for value in headers.values() for part in value.split("; ") if part)
        for turn in range(3):
            url, text = client.base_url.join(f"/chat/talk-{n}"), f"parcel-{n}-{turn}"
            assert "data: " in httpx.post(url, json={"text": text}, headers=headers, timeout=120).text

    with serve(*SERVERS[framework]) as client, ThreadPoolExecutor(4) as pool:
        client.get("/health").raise_for_status()
        list(pool.map(converse, range(conversations)))

    runs = project.repo.log()
    assert sorted(run.session for run in runs) == sorted(f"talk-{n}" for n in range(conversations) for _ in range(3))
    assert [each for each in credentials if each.encode() in project.stored()] == []
    for run in runs:
        run.save(f"{run.id}.tine")
    laptop("prompt.txt")
    for run in runs:
        replay = project.repo.get(f"{run.id}.tine").replay(trust=True)
        assert replay.verdict in ("exact", "equivalent"), replay.divergence or replay.refusal
    project.repo.unpack(f"{runs[0].id}.tine")
    other = "customer-1" if runs[0].user == "customer-0" else "customer-0"
    assert f"/{runs[0].user}".encode() in project.stored() and other.encode() not in project.stored()

    (project / "prompt.txt").write_text("Be brief.")
    divergence = project.repo.get(f"{runs[0].id}.tine").replay(trust=True).divergence
    assert (divergence.cause, divergence.changed[0].name) == ("data", "prompt.txt")
    assert project.stage.hits == []
    assert database.execute("select count(*) from said").fetchone() == (6 * conversations,)


CLIENTS = {  # What the lifespan opens as `link`, and how a request uses it.
    "asyncpg": ("asyncpg.create_pool(os.environ['DATABASE'], min_size=1)", "await link.fetchval('select random()')"),
    "psycopg_pool": (
        "psycopg_pool.AsyncConnectionPool(os.environ['DATABASE'], min_size=2, open=False)",
        "await one(link)",
    ),
    "sqlalchemy.ext.asyncio": ("engine()", "await scalar(link)"),
    "mcp": (
        "mcp.Client(mcp.StdioServerParameters(command=sys.executable, args=['mcp_server.py']))",
        "(await link.call_tool('stock', {'item': 'kettle'})).content[0].text",
    ),
    "aiohttp": ("aiohttp.ClientSession()", "await (await link.get(STAGE + '/orders')).text()"),
}


@pytest.mark.parametrize("client", CLIENTS)
def test_a_client_that_the_lifespan_opened(project, database, serve, runs, client):
    shutil.copy(AGENTS / "mcp_server.py", ".")
    project.write(f"""
        import contextlib, fastapi, tine, {client}
        @contextlib.asynccontextmanager
        async def lifespan(app):
            async with {CLIENTS[client][0]} as app.state.link:
                yield
        @contextlib.asynccontextmanager
        async def engine():
            address = os.environ["DATABASE"].replace("postgresql", "postgresql+asyncpg").partition("?")[0]
            yield sqlalchemy.ext.asyncio.create_async_engine(address, pool_pre_ping=True)
        async def scalar(engine):
            async with engine.connect() as link:
                return await link.scalar(sqlalchemy.text("select random()"))
        async def one(pool):
            async with pool.connection() as link:
                return await (await link.execute("select random()")).fetchone()
        app = fastapi.FastAPI(lifespan=lifespan)
        app.add_middleware(tine.ASGIMiddleware)
        @app.get("/chat")
        async def chat():
            link = app.state.link
            return ask(str({CLIENTS[client][1]}))
    """)
    with serve("uvicorn") as served:
        for _ in range(2):
            served.get("/chat").raise_for_status()
    for run in runs(2):
        passes(project, run)
        passes(project, rerun(project, run))


def rerun(project, run):
    branch = run.fork(len(run), model="other").rerun()
    assert [hit.kind for hit in project.stage.hits] == ["model"]
    project.stage.hits.clear()
    return branch
