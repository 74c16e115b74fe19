import shutil
import subprocess
import sys

import pytest

import tine
from tests.project import AGENTS
from tests.stage import closed_port, wait_until_listening

BLOCKING = """
    import grpc
    from grpc_shop import Item, Stub
    with grpc.insecure_channel(os.environ["SHOP"]) as channel:
        grpc.channel_ready_future(channel).result(30)
        shop = Stub(channel)
        item, call = shop.Stock.with_call(Item(name="kettle"), metadata=[("tenant", "alice"), ("authorization", "Bearer Zk81MqpL04XwT7")])
        print(item.name[:6], call.initial_metadata()[0].value, shop.Order.future(Item(name="kettle")).result().name)
        print([each.count for each in shop.Watch(Item(count=3))], shop.Sum(Item(count=n) for n in (4, 5)).count)
        print([each.name for each in shop.Chat(iter([Item(name="hi")]))])
        next(shop.Watch(Item(name="for ever", count=2)))
        endless = shop.Watch(Item(name="for ever", count=1))
        print(next(endless).count, endless.cancel(), endless.code())
        try: shop.Stock(Item(name="absent"))
        except grpc.RpcError as error: print(error.code(), error.details(), error.trailing_metadata()[0].value)
"""
ASYNC = """
    import asyncio, grpc
    from grpc_shop import Item, Stub
    class Tenant(grpc.aio.UnaryUnaryClientInterceptor):
        async def intercept_unary_unary(self, go_on, details, request):
            return await go_on(details._replace(metadata=grpc.aio.Metadata(("tenant", "alice"), ("authorization", "Bearer Zk81MqpL04XwT7"))), request)
    async def main():
        async with grpc.aio.insecure_channel(os.environ["SHOP"], interceptors=[Tenant()]) as channel:
            await channel.channel_ready()
            shop = Stub(channel)
            item = await (call := shop.Stock(Item(name="kettle")))
            print(item.name[:6], (await call.initial_metadata())["shelf"], (await shop.Order(Item(name="kettle"))).name)
            print([each.count async for each in shop.Watch(Item(count=3))], (await shop.Sum(Item(count=n) for n in (4, 5))).count)
            print([each.name async for each in shop.Chat(iter([Item(name="hi")]))])
            endless = shop.Watch(Item(name="for ever", count=1))
            print((await endless.read()).count, endless.cancel(), await endless.code())
            try: await shop.Stock(Item(name="absent"))
            except grpc.RpcError as error: print(error.code(), error.details(), error.trailing_metadata()["cost-bin"])
    asyncio.run(main())
"""
PRINTED = (
    "kettle 7 kettle\n[1, 2, 3] 9\n['hi']\n1 True StatusCode.CANCELLED\nStatusCode.NOT_FOUND no such item b'\\xff'\n"
)


@pytest.fixture
def ordered(project, monkeypatch):
    shutil.copy(AGENTS / "grpc_shop.py", project.folder)
    server = subprocess.Popen([sys.executable, "grpc_shop.py", str(port := closed_port())])
    monkeypatch.setenv("SHOP", f"127.0.0.1:{port}")
    wait_until_listening(server, port)
    yield lambda: (project / "served.txt").read_text().split()
    server.kill()
    server.wait()


@pytest.mark.parametrize("client", [BLOCKING, ASYNC], ids=["blocking", "async"])
def test_record_replay_and_rerun(project, ordered, client):
    run = project.record(client)
    assert run.coverage.complete and run.outcome.stdout == PRINTED
    assert [(step.name, step.effect) for step in run.steps[:2]] == [
        ("grpc shop.Shop/Stock", False),
        ("grpc shop.Shop/Order", True),
    ]
    assert b'[{"name": "kettle"}]' in project.stored() and b"Zk81MqpL04XwT7" not in project.stored()
    project.exact(run)
    project.edit("alice", "bob")
    assert project.diverged(run).step == 1
    project.edit("kettle", "teapot")
    assert run.rerun().outcome.stdout.startswith("teapot 7 kettle\n[1, 2, 3] 9") and ordered() == ["kettle", "hi"]


CONVERSATIONS = {
    "blocking": """
        import grpc, queue
        from grpc_shop import Item, Stub
        ask("Go?")
        words = queue.Queue()
        with grpc.insecure_channel(os.environ["SHOP"]) as channel:
            call = Stub(channel).Chat(Item(name=word) for word in iter(words.get, None))
            words.put("kettle")
            for answer in call:
                print(answer.name)
                words.put("lid" if answer.name == "kettle" else None)
    """,
    "async": """
        import asyncio, grpc
        from grpc_shop import Item, Stub
        async def main():
            ask("Go?")
            words = asyncio.Queue()
            async def requests():
                while word := await words.get(): yield Item(name=word)
            async with grpc.aio.insecure_channel(os.environ["SHOP"]) as channel:
                words.put_nowait("kettle")
                async for answer in Stub(channel).Chat(requests()):
                    print(answer.name)
                    words.put_nowait("lid" if answer.name == "kettle" else None)
        asyncio.run(main())
    """,
    "write": """
        import asyncio, grpc
        from grpc_shop import Item, Stub
        async def main():
            ask("Go?")
            async with grpc.aio.insecure_channel(os.environ["SHOP"]) as channel:
                call = Stub(channel).Chat()
                for word in ("kettle", "lid"):
                    await call.write(Item(name=word))
                    print((await call.read()).name)
                await call.done_writing()
                assert await call.read() is grpc.aio.EOF
        asyncio.run(main())
    """,
}


@pytest.mark.parametrize("style", CONVERSATIONS)
def test_each_request_of_a_conversation_is_a_step(project, ordered, style):
    run = project.record(CONVERSATIONS[style])
    assert run.coverage.complete and run.outcome.stdout == "kettle\nlid\n"
    names = [step.name.removeprefix("grpc shop.Shop/") for step in run.steps[1:]]
    assert names == ["Chat", "Chat send", "Chat send", "Chat end"]
    project.exact(run)
    project.edit('"lid"', '"cup"')
    assert project.diverged(run).effect == "grpc shop.Shop/Chat send"
    assert [step.origin for step in run.rerun().steps[-2:]] == ["simulated"] * 2
    with pytest.raises(tine.TineError, match="was served"):
        run.rerun(allow_effects=["Chat"])
    with pytest.raises(tine.TineError, match="allow both"):
        run.fork(1, model="other").rerun(allow_effects=["grpc shop.Shop/Chat"])
    assert ordered() == ["kettle", "lid"]
    rerun = run.fork(1, model="other").rerun(allow_effects=["Chat"])
    assert rerun.outcome.stdout == "kettle\ncup\n" and ordered() == ["kettle", "lid", "kettle", "cup"]
    project.exact(rerun)
