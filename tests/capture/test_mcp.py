import os
import shutil
import subprocess
import time

import pytest

import tine
from tests.project import AGENTS, needs
from tests.stage import closed_port, wait_until_listening
from tine.engine.waiting import STALL_SECONDS

FIRST_SDK = os.environ.get("TINE_TEST_MCP_1")
CLIENT = """
    import asyncio, mcp
    address = os.environ.get("MCP_URL") or mcp.StdioServerParameters(command=sys.executable, args=["mcp_server.py"], env={"SHOP_TOKEN": "Zk81MqpL04Xw"})
    async def main():
        async with mcp.Client(address, mode=sys.argv[1]) as client:
            await client.list_tools()
            for tool in ("stock", "order"):
                print((await client.call_tool(tool, {"item": "kettle"})).content[0].text)
    asyncio.run(main())
"""


@pytest.fixture(params=["stdio", "http"])
def served(request, project, monkeypatch):
    shutil.copyfile(AGENTS / "mcp_server.py", "mcp_server.py")
    server = None
    if request.param == "http":
        server = subprocess.Popen(["python", "mcp_server.py", str(port := closed_port())], stderr=subprocess.DEVNULL)
        monkeypatch.setenv("MCP_URL", f"http://127.0.0.1:{port}/mcp")
        wait_until_listening(server, port)
    yield lambda: (project / "served.txt").read_text().split()
    if server:
        server.kill()
        server.wait()


@pytest.mark.parametrize("mode", ["auto", "legacy"])
def test_record_replay_and_rerun(project, served, mode):
    run = project.record(CLIENT, mode)
    calls = [(step.kind, step.name, step.effect) for step in run.steps[1:]]
    assert calls == [
        ("mcp", "tools/list", False),
        ("mcp", "tools/call stock", False),
        ("mcp", "tools/call order", True),
    ]
    assert run.coverage.complete and served() == ["start", "stock", "order"]
    assert b"Zk81MqpL04Xw" not in project.stored()
    project.exact(run)
    edited = run.fork(3, tool_results={"stock": "none left"}).rerun()
    assert edited.outcome.stdout.startswith("none left\n") and served() == ["start", "stock", "order"]
    project.edit("kettle", "teapot")
    branch = run.rerun()
    assert [step.origin for step in branch.steps[2:]] == ["live", "simulated"] and "teapot" in branch.outcome.stdout
    assert "ordered a teapot" in branch.outcome.stdout and branch.step(4).made_up
    assert [what for what in served() if what != "start"] == ["stock", "order", "stock"]


def test_the_programs_own_metadata_is_compared(project, served):
    run = project.record(CLIENT.replace('"kettle"}', '"kettle"}, meta={"tenant": "alice"}'), "auto")
    project.exact(run)
    project.edit("alice", "bob")
    assert project.diverged(run).step == 3


@pytest.mark.parametrize("given", ['cwd="test"', 'env=os.environ.update(MODE="test") or dict(os.environ)'])
def test_how_a_server_is_started_is_compared(project, given):
    (project / "test").mkdir()
    server = f"args=[{str(AGENTS / 'mcp_server.py')!r}], {given}"
    run = project.record(CLIENT.replace('args=["mcp_server.py"], env={"SHOP_TOKEN": "Zk81MqpL04Xw"}', server), "auto")
    project.edit('"test"', '"live"')
    assert "live" in str(project.diverged(run).diff)


@pytest.mark.parametrize("served", ["http"], indirect=True)
def test_a_subscription_is_one_step_that_holds_its_events(project, served):
    run = project.record("""
        import asyncio, mcp
        address = os.environ.get("MCP_URL") or mcp.StdioServerParameters(command=sys.executable, args=["mcp_server.py"])
        async def main():
            async with mcp.Client(address) as client, client.listen(resource_subscriptions=["shop://kettle"]) as events:
                for _ in range(2):
                    await client.call_tool("restock", {"item": "kettle"})
                    print((await anext(events)).uri)
        asyncio.run(main())
    """)
    assert run.coverage.complete and run.outcome.stdout == "shop://kettle\n" * 2
    assert (run.steps[1].name, run.steps[1].effect) == ("subscriptions/listen", False)
    project.exact(run)
    project.edit("shop://kettle", "shop://teapot")
    assert project.diverged(run).step == 2


@pytest.mark.parametrize("served", ["http"], indirect=True)
def test_a_rerun_within_a_subscription(project, served):
    run = project.record("""
        import asyncio, mcp
        async def main():
            async with mcp.Client(os.environ["MCP_URL"]) as client, client.listen(resource_subscriptions=["shop://kettle"]) as events:
                await client.call_tool("restock", {"item": "kettle"})
                print((await anext(events)).uri)
                await asyncio.to_thread(get, "/quick")
        asyncio.run(main())
    """)
    longer = run.step(2).seconds + STALL_SECONDS + 0.5
    project.stage.routes["/slow"] = lambda handler, _: (time.sleep(longer), handler.stream([b"late"]))
    project.edit("/quick", "/slow")
    assert run.rerun().outcome.stdout == "shop://kettle\n" and [hit.path for hit in project.stage.hits] == ["/slow"]
    with pytest.raises(tine.TineError, match="would not hear"):
        run.fork(3).rerun(allow_effects=["restock"])
    project.edit("/slow", "/quick")
    assert run.fork(2).rerun(allow_effects=["restock"]).outcome.stdout == "shop://kettle\n"


SESSION = """
    import asyncio, mcp
    from mcp.client.streamable_http import streamable_http_client
    url = os.environ.get("MCP_URL")
    server = mcp.StdioServerParameters(command=sys.executable, args=["mcp_server.py"])
    async def main():
        async with streamable_http_client(url) if url else mcp.stdio_client(server) as (read, write, *more):
            async with mcp.ClientSession(read, write) as client:
                await client.initialize()
                await client.list_tools()
                for tool in ("stock", "order", "chat"):
                    print(len(more), (await client.call_tool(tool, {"item": "kettle"})).content[0].text)
                try:
                    await client.read_resource("shop://absent")
                except mcp.McpError as error:
                    print(error.error.message)
    asyncio.run(main())
"""


@pytest.fixture
def first_sdk(project, monkeypatch):
    needs(FIRST_SDK, "set TINE_TEST_MCP_1 to a folder that has mcp 1.x")
    monkeypatch.setenv("PYTHONPATH", FIRST_SDK)


@pytest.mark.parametrize("served", ["http"], indirect=True)
def test_version_1_of_the_sdk(project, first_sdk, served):
    run = project.record(SESSION)
    assert run.coverage.complete and "Unknown resource" in run.outcome.stdout
    assert [step.name for step in run.steps if step.effect] == ["tools/call order", "tools/call chat"]
    project.exact(run)
    project.edit("kettle", "teapot")
    assert [step.origin for step in run.rerun().steps[2:4]] == ["live", "simulated"]
    assert [what for what in served() if what != "start"] == ["stock", "order", "stock"]


@pytest.mark.parametrize("served", ["http"], indirect=True)
def test_a_log_that_the_program_listens_to_is_a_gap(project, served):
    listening = "ClientSession(read, write, logging_callback=lambda _: asyncio.sleep(0))"
    run = project.record(SESSION.replace("ClientSession(read, write)", listening).replace("McpError", "MCPError"))
    assert [gap.detail for gap in run.coverage.gaps] == ["the server's notification message"]
