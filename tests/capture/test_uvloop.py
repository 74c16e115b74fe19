"""A program on uvloop makes the steps that it would make on asyncio's own loop."""

import pytest

from tests.capture.test_postgres import paid  # noqa: F401
from tests.capture.test_redis import SETTINGS, server  # noqa: F401

RUN = "\nimport uvloop\nuvloop.run(main())"
CLIENTS = """
import aiohttp, asyncio, httpx, tine
URL, PORT = STAGE.replace("127.0.0.1", "localhost"), int(STAGE.rpartition(":")[2])
CHAT = {"model": "kind", "messages": [{"role": "user", "content": "Hi"}]}
async def with_httpx():
    async with httpx.AsyncClient(verify=False) as client:
        print((await client.post(URL + "/v1/chat/completions", json=CHAT)).status_code)
async def with_aiohttp():
    async with aiohttp.ClientSession() as client, client.post(URL + "/v1/chat/completions", json=CHAT) as response:
        assert response.status == 200
async def with_streams():
    reader, writer = await asyncio.open_connection("localhost", PORT)
    writer.write(b"POST /pay HTTP/1.1\\r\\nHost: shop\\r\\nContent-Length: 1\\r\\n\\r\\n5")
    print(await reader.readline())
    writer.close()
async def with_a_child():
    child = await asyncio.create_subprocess_shell("tee -a ledger; exit 3", stdin=-1, stdout=-1)
    print(await child.communicate(b"paid"), child.returncode)
async def nap():
    print(await asyncio.sleep(0.001, "awake"))
async def main():
    await asyncio.gather(with_httpx(), nap())
    await asyncio.gather(with_aiohttp(), with_streams())
    await with_a_child()
"""


def test_an_import_is_no_gap(project):
    run = project.record("import uvloop")
    assert run.coverage.complete
    project.exact(run)


def test_a_run_replays_on_either_loop_and_goes_live(project):
    run = project.record(CLIENTS + RUN)
    assert run.coverage.complete and "(b'paid', None) 3" in run.outcome.stdout
    assert sorted(step.kind for step in run.steps) == ["http", "model", "model", "process", "process"]
    project.exact(run)
    run.fork(1, model="other").rerun()
    assert [hit.json["model"] for hit in project.stage.hits] == ["other"] * 2
    assert (project / "ledger").read_text() == "paid"
    run.fork(1, model="other").rerun(allow_effects=["*"])
    assert len(project.stage.seen("effect")) == 1 and (project / "ledger").read_text() == "paidpaid"
    project.edit("uvloop.run", "asyncio.run")
    project.exact(run)


def test_database_clients(project, paid, server):  # noqa: F811
    code = f"""
import asyncpg, redis.asyncio
async def main():
    ask("Go?")
    database, memory = await asyncpg.connect(os.environ["DATABASE"]), redis.asyncio.Redis({SETTINGS})
    print(await database.execute("insert into paid(cents) values ($1)", 5), await memory.rpush("paid", 5))
    await database.close(), await memory.aclose()
"""
    run = project.record(code + RUN)
    assert run.coverage.complete and run.outcome.stdout == "INSERT 0 1 1\n"
    project.exact(run)
    project.edit(", 5)", ", 6)")
    run.fork(1, model="other").rerun()
    assert (paid(), server.llen("paid")) == ([5], 1)
    run.fork(1, model="other").rerun(allow_effects=["*"])
    assert (paid(), server.lrange("paid", 0, -1)) == ([5, 6], [b"5", b"6"])


@pytest.mark.parametrize(
    "use",
    [
        'await loop.create_datagram_endpoint(asyncio.DatagramProtocol, remote_addr=("127.0.0.1", PORT))',
        'own = await asyncio.start_server(print, "127.0.0.1"); await asyncio.open_connection(*own.sockets[0].getsockname())',
    ],
    ids=["UDP", "own server"],
)
def test_what_escapes_is_a_gap_where_it_is_used(project, use):
    code = f"import asyncio\nPORT = int(STAGE.rpartition(':')[2])\nasync def main():\n loop = asyncio.get_running_loop()\n {use}"
    run = project.record(code + RUN)
    assert [(gap.boundary, gap.site.partition(":")[0]) for gap in run.coverage.gaps] == [("socket", "agent.py")]
    assert run.replay().verdict == "refused"
