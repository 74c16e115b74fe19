"""A sleep keeps its place among the answers, though those are served at once."""

import pytest

RACE = """
    import anyio, asyncio, time, tine, trio
    ended = []
    @tine.tool
    async def slow(): await {library}.sleep(1)
    async def call(): await slow(); ended.append("call")
    async def nap(seconds): await {library}.sleep(seconds); ended.append(seconds)
    async def main():
        async with anyio.create_task_group() as group:
            group.start_soon(call)
            for seconds in (1.5, 0.4, 0.1): group.start_soon(nap, seconds)
    anyio.run(main, backend="{backend}")
    print(ended)
"""


@pytest.mark.parametrize(("library", "backend"), [("asyncio", "asyncio"), ("anyio", "asyncio"), ("trio", "trio")])
def test_tasks_wake_before_the_answer_that_they_preceded(project, library, backend):
    run = project.record(RACE.format(library=library, backend=backend))
    assert run.outcome.stdout == "[0.1, 0.4, 'call', 1.5]\n"
    project.exact(run)


def test_a_thread_outlasts_the_sleeps_that_it_outlasted(project):
    run = project.record("""
        import threading, time, tine
        thread = threading.Thread(target=tine.tool(lambda: time.sleep(1)))
        thread.start()
        print(time.sleep(0.1) or thread.is_alive()), time.sleep(0.1)
    """)
    assert run.outcome.stdout == "True\n"
    project.exact(run)


def test_concurrent_requests_under_trio_replay(project):
    run = project.record("""
        import httpx, trio
        found = [None] * 6
        async def fetch(client, n): found[n] = (await client.get(f"{STAGE}/items/{n}")).json()
        async def main():
            async with httpx.AsyncClient(verify=False) as client, trio.open_nursery() as nursery:
                for n in range(6): nursery.start_soon(fetch, client, n)
        trio.run(main), print(found)
    """)
    assert len({step.lane for step in run.steps}) == 6
    for _ in range(3):
        project.exact(run)


def test_a_sleep_waits_for_the_answer_that_came_before_its_end(project, monkeypatch):
    """The variable stands for a machine on which a task is slow to make its call."""
    run = project.record("""
        import asyncio, httpx, select
        ended = []
        async def call():
            await asyncio.to_thread(select.select, [], [], [], float(os.environ.get("SLOW", 0)))
            await client.get(STAGE + "/orders"), ended.append("call")
        async def nap(): await asyncio.sleep(0.8), ended.append("nap")
        async def main(): await asyncio.gather(call(), nap())
        client = httpx.AsyncClient(verify=False)
        asyncio.run(main()), print(ended)
    """)
    monkeypatch.setenv("SLOW", "1.2")
    assert run.outcome.stdout == "['call', 'nap']\n"
    project.exact(run)
