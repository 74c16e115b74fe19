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


def without_waits(project, source):
    """Records with waits of a tenth of a second, and replays with waits of a day, which no test would outlast."""
    run = project.record(source)
    project.exact(run)
    project.edit("WAIT = 0.1", "WAIT = 86400")
    replay = run.replay()
    changed = ["not compared: races and time-outs, since the program sleeps for another time than it did"]
    expected = ("equivalent", changed) if "sleep(" in source else ("exact", [])
    assert (replay.verdict, replay.findings[-1:]) == expected and replay.root == run.root
    return run.outcome.stdout


def test_a_replay_skips_the_waits_of_threads_and_tasks(project):
    said = without_waits(project, """
        import asyncio, time
        from concurrent.futures import ThreadPoolExecutor
        WAIT = 0.1
        time.sleep(WAIT)
        with ThreadPoolExecutor(3) as pool:
            print(list(pool.map(lambda n: time.sleep(n * WAIT) or n, (3, 1))))
        async def main():
            print(await asyncio.gather(*(asyncio.sleep(n * WAIT, n) for n in (2, 1))))
            await asyncio.to_thread(lambda: time.sleep(WAIT))
        asyncio.run(main())
    """)  # fmt: skip
    assert said == "[3, 1]\n[2, 1]\n"


def test_a_librarys_back_off_is_skipped_and_its_deadline_still_comes(project):
    said = without_waits(project, """
        import tenacity
        WAIT = 0.1
        tries = tenacity.Retrying(wait=tenacity.wait_fixed(5 * WAIT), stop=tenacity.stop_after_delay(3 * WAIT))
        try:
            tries(lambda: get("/orders") / 0)
        except tenacity.RetryError as error:
            print(error.last_attempt.attempt_number)
    """)  # fmt: skip
    assert said == "2\n"


def test_a_time_out_comes_in_its_place_among_skipped_waits(project):
    said = without_waits(project, """
        import asyncio
        WAIT = 0.1
        async def main():
            waiting = asyncio.create_task(asyncio.wait_for(asyncio.Event().wait(), 5 * WAIT))
            for n in (1, 8):
                await asyncio.sleep(n * WAIT), print(waiting.done())
            waiting.exception()
        asyncio.run(main())
    """)  # fmt: skip
    assert said == "False\nTrue\n"


@pytest.mark.parametrize("work", ["Timer(0.1, done.append, [1])", "Thread(target=lambda: done.append(3**300_000))"])
def test_a_wait_is_not_skipped_while_another_thread_may_use_it(project, work):
    run = project.record(f"""
        import threading, time
        done = []
        threading.{work}.start()
        time.sleep(1.5), print(len(done))
    """)
    assert run.outcome.stdout == "1\n"
    project.exact(run)


def test_a_rerun_waits_between_live_calls(project):
    run = project.record("""
        import time
        ask("One")
        began = time.clock_gettime(time.CLOCK_MONOTONIC)
        time.sleep(0.3)
        ask(str(time.clock_gettime(time.CLOCK_MONOTONIC) - began >= 0.3))
    """)
    assert run.fork(1, model="other").rerun().step(2).contents().messages[0].text == "True"


def test_a_sleep_that_never_ended_takes_no_other_sleeps_place(project):
    run = project.record("""
        import threading, time, tine
        def watchdog(): time.sleep(200); os._exit(9)
        def nap(): time.sleep(0.1); print("awake")
        threading.Thread(target=watchdog, daemon=True).start()
        threading.Event().wait(0.2)
        threading.Thread(target=nap).start()
        tine.tool(lambda: time.sleep(1))()
    """)
    project.exact(run)
