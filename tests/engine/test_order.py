"""Parallel calls: siblings in the graph, each with its own answer, in the recorded order."""

import time

import pytest

GATHER = """
    import asyncio, httpx2
    async def fetch(client, n):
        print(n, (await client.get(f"{STAGE}/same")).json())
    async def main():
        async with httpx2.AsyncClient() as client:
            await client.get(f"{STAGE}/first")
            await asyncio.gather(*(fetch(client, n) for n in range(8)))
            await client.get(f"{STAGE}/last")
    asyncio.run(main())
"""


def test_gathered_calls_are_siblings_and_replay_in_their_order(project):
    run = project.record(GATHER)
    first, *batch, last = run.steps
    assert len({step.lane for step in batch}) == 8
    assert all(list(step.parents) == [first.id] for step in batch)
    assert set(last.parents) == {step.id for step in batch}
    for _ in range(3):
        assert project.exact(run).notes == []


def test_threads_that_ask_the_same_get_their_own_answers(project):
    run = project.record("""
        import threading
        answers = {}
        def work(n):
            answers[n] = [get("/same") for _ in range(3)]
        threads = [threading.Thread(target=work, args=(n,)) for n in range(6)]
        for thread in threads: thread.start()
        for thread in threads: thread.join()
        print(sorted(answers.items()))
    """)
    assert len(run) == 18
    for _ in range(3):
        project.exact(run)


def test_chunks_of_parallel_streams_interleave_as_recorded(project):
    project.stage.routes["/count"] = lambda handler, hit: handler.stream(b"%d " % n for n in range(20))
    run = project.record("""
        import asyncio, httpx2
        async def listen(client, name):
            async with client.stream("GET", f"{STAGE}/count") as response:
                async for chunk in response.aiter_text():
                    print(name, chunk)
        async def main():
            async with httpx2.AsyncClient() as client:
                await asyncio.gather(*(listen(client, name) for name in "abc"))
        asyncio.run(main())
    """)
    names = [line[0] for line in run.outcome.stdout.splitlines()]
    assert names != sorted(names)
    project.exact(run)


def test_parallel_made_sequential_does_not_deadlock(project):
    run = project.record(GATHER.replace("print(n, ", "(n, "))
    project.edit(
        "await asyncio.gather(*(fetch(client, n) for n in range(8)))", "for n in range(8): await fetch(client, n)"
    )
    project.exact(run)


def test_time_out_replays_as_a_time_out(project):
    project.stage.routes["/slow"] = lambda handler, hit: project.stage.released.wait(30)
    run = project.record("""
        import asyncio, httpx2
        async def main():
            async with httpx2.AsyncClient() as client:
                try:
                    await asyncio.wait_for(client.get(f"{STAGE}/slow"), 0.3)
                except TimeoutError:
                    print("too slow", (await client.get(f"{STAGE}/next")).text)
        asyncio.run(main())
    """)
    assert [step.error for step in run.steps] == ["cancelled", None]
    project.exact(run)
    project.edit("0.3", "None")
    assert "cancelled" in project.diverged(run).reason


RACES = {
    "async workers share a queue": """
        import asyncio, httpx2, uuid
        jobs = list(range(12))
        async def work(client, n):
            while jobs:
                print(n, (await client.get(f"{STAGE}/job/{jobs.pop()}/{uuid.uuid4()}")).json())
        async def main():
            async with httpx2.AsyncClient() as client:
                await asyncio.gather(*(work(client, n) for n in range(3)))
        asyncio.run(main())
    """,
    "asyncio.as_completed and wait": """
        import asyncio, aiohttp, random
        async def fetch(client, n):
            return n, random.random(), await (await client.get(f"{STAGE}/same")).json()
        async def main():
            async with aiohttp.ClientSession() as client:
                for finished in asyncio.as_completed([fetch(client, n) for n in range(8)]):
                    print(await finished)
                pending = {asyncio.create_task(fetch(client, n)) for n in range(8)}
                while len(pending) > 2:
                    done, pending = await asyncio.wait(pending, return_when=asyncio.FIRST_COMPLETED)
                    print([task.result() for task in done])
                for task in pending:
                    task.cancel()
                for n in range(6):
                    try:
                        print(await asyncio.wait_for(fetch(client, n), 0.015))
                    except TimeoutError:
                        print("late")
        asyncio.run(main())
    """,
    "asyncio.as_completed of work that is no step, and past its time-out": """
        import asyncio, threading
        async def work(n):
            await (asyncio.to_thread(threading.Event().wait, os.getpid() * n % 7 / 100) if n else asyncio.sleep(30))
            return n
        async def main():
            for finished in asyncio.as_completed([work(n) for n in range(8)], timeout=0.3):
                try: print(await finished)
                except TimeoutError: print("late")
        asyncio.run(main())
    """,
    "pool with as_completed and wait": """
        from concurrent.futures import ThreadPoolExecutor, as_completed, wait
        with ThreadPoolExecutor(4) as pool:
            for future in as_completed([pool.submit(post, "/pay", n) for n in range(12)]):
                print(future.result())
            done, pending = wait([pool.submit(get, f"/{n}") for n in range(8)], timeout=0.02)
            print([future.result() for future in done], len(pending))
    """,
    "future that is not ready": """
        import time
        from concurrent.futures import ThreadPoolExecutor
        with ThreadPoolExecutor() as pool:
            future = pool.submit(lambda: [get("/slow") for _ in range(20)])
            try: future.result(timeout=0.05)
            except TimeoutError: print("late")
            while not future.done(): print("waiting"); time.sleep(0.05)
    """,
    "threads that print": """
        from multiprocessing.pool import ThreadPool
        import threading
        threads = [threading.Thread(target=lambda n=n: [print(n, get("/same")) for _ in range(3)]) for n in range(4)]
        for thread in threads: thread.start()
        for thread in threads: thread.join()
        with ThreadPool(3) as pool:
            print(pool.map(get, ["/a", "/b", "/c", "/d"]))
    """,
    "tools in threads under asyncio": """
        import asyncio, random, time, tine
        @tine.tool(read_only=True)
        def slow(n):
            time.sleep(random.uniform(0, 0.05))
            return n
        async def main():
            for finished in asyncio.as_completed([asyncio.to_thread(slow, n) for n in range(5)]):
                print(await finished)
        asyncio.run(main())
    """,
}


@pytest.mark.parametrize("code", RACES.values(), ids=RACES)
def test_race_replays_as_it_was_run(project, code):
    run = project.record(code)
    for _ in range(3):
        project.exact(run)


def test_call_that_was_in_time_stays_so_in_a_slower_replay(project):
    run = project.record("""
        import asyncio, threading
        async def main():
            print(await asyncio.wait_for(asyncio.to_thread(threading.Event().wait, 0.01), 0.5))
        asyncio.run(main())
    """)
    project.edit("0.01", "0.7")
    project.exact(run)


@pytest.mark.parametrize("slower", ["await asyncio.sleep(3)", "await asyncio.sleep(1.5); await asyncio.sleep(1.5)"])
def test_code_that_now_sleeps_past_its_time_out_diverges(project, slower):
    run = project.record("""
        import asyncio
        async def slow(): pass
        async def main():
            try: print(await asyncio.wait_for(slow(), 2))
            except TimeoutError: print("too late")
        asyncio.run(main())
    """)
    project.edit("slow(): pass", f"slow(): {slower}")
    assert "too late" in str(run.replay().divergence)


def test_a_race_is_not_exact_once_a_sleep_has_another_length(project):
    run = project.record("""
        import time
        from concurrent.futures import ThreadPoolExecutor
        def slow(): time.sleep(0.01)
        with ThreadPoolExecutor() as pool: print(pool.submit(slow).exception(1.5))
    """)
    project.exact(run)
    project.edit("0.01", "1.8")
    replay = run.replay()
    assert replay.verdict == "equivalent" and "sleeps for another time" in " ".join(replay.notes)


def test_changed_code_that_waits_on_its_own_progress_does_not_deadlock(project):
    project.stage.routes["/slow"] = lambda handler, hit: (time.sleep(0.3), handler.reply({}))
    run = project.record("""
        import threading
        from concurrent.futures import ThreadPoolExecutor, as_completed
        handled = threading.Event()
        def quick(): return get("/quick")
        with ThreadPoolExecutor() as pool:
            for future in as_completed([pool.submit(get, "/slow"), pool.submit(quick)]):
                handled.set()
    """)
    project.edit("def quick(): return", "def quick(): return handled.wait() and")
    assert "order relaxed" in project.exact(run).notes[0]


def test_call_outlasts_threads_that_took_a_lock_in_another_order(project):
    project.stage.routes["/slow"] = lambda handler, hit: (time.sleep(0.3), handler.reply({}))
    run = project.record("""
        import threading
        from concurrent.futures import ThreadPoolExecutor
        FIRST, SECOND, MAIN = 0, 0.5, 2
        lock = threading.Lock()
        def save(path, delay):
            threading.Event().wait(delay)
            with lock:
                get(path)
        with ThreadPoolExecutor() as pool:
            list(pool.map(get, ["/slow", "/slow"]))  # A run keeps an order only if calls overlapped.
            saves = [pool.submit(save, "/first", FIRST), pool.submit(save, "/second", SECOND)]
            threading.Event().wait(MAIN)
            for future in saves:
                future.add_done_callback(lambda done: done.result())
            get("/last")
    """)
    assert len(run.steps[-1].parents) == 2
    project.edit("0, 0.5, 2", "0.8, 0.3, 0")
    assert "order relaxed" in project.exact(run).notes[0]


SHARED_WORKERS = {
    "aiosqlite": """
        import aiosqlite
        async def start():
            global db
            db = await aiosqlite.connect("shop.db", isolation_level=None)
            await db.execute("create table paid(who, what)")
        async def save(who, what): await db.execute("insert into paid values (?, ?)", [who, what])
        async def stop(): await db.close()
    """,
    "pool": """
        from concurrent.futures import ThreadPoolExecutor
        pool = ThreadPoolExecutor(1)
        async def save(who, what): await asyncio.wrap_future(pool.submit(post, "/pay", [who, what]))
    """,
    "anyio": """
        import anyio
        async def start(): anyio.to_thread.current_default_thread_limiter().total_tokens = 1
        async def save(who, what): await anyio.to_thread.run_sync(post, "/pay", [who, what])
    """,
}
TWO_TASKS = """
        async def customer(who, turn, done):
            await turn.wait()
            for what in ("order", "refund"):
                await save(who, what)
            done.set()
        async def main():
            await start()
            first, second, last = asyncio.Event(), asyncio.Event(), asyncio.Event()
            turns = [(first, second), (second, last)][::1]
            first.set()
            await asyncio.gather(customer("ada", *turns[0]), customer("bo", *turns[1]))
            await stop()
        asyncio.run(main())
"""


@pytest.mark.parametrize("worker", SHARED_WORKERS)
def test_a_worker_that_serves_many_tasks_keeps_only_the_order_of_each(project, worker):
    defaults = "\n        import asyncio\n        async def start(): pass\n        async def stop(): pass"
    run = project.record(defaults + SHARED_WORKERS[worker] + TWO_TASKS)
    project.edit("[::1]", "[::-1]")
    project.exact(run)
    project.edit('"order", "refund"', '"refund", "order"')
    assert "before this one" in project.diverged(run).reason


def test_a_blocking_call_in_a_task_waits_for_a_slower_thread(project):
    run = project.record("""
        import asyncio, threading
        THREAD, TASK = 0, 1
        def save():
            threading.Event().wait(THREAD)
            post("/save", 1)
        async def main():
            threading.Thread(target=save).start()
            threading.Event().wait(TASK)
            post("/pay", 1)
        asyncio.run(main())
    """)
    assert len(run.steps[1].parents) == 1
    project.edit("0, 1", "0.3, 0")
    project.exact(run)


def test_a_blocking_call_past_the_fork_leaves_the_order_of_other_tasks_alone(project):
    project.stage.routes["/slow"] = lambda handler, hit: (time.sleep(0.5), handler.reply({}))
    project.stage.routes["/slower"] = lambda handler, hit: (time.sleep(1), handler.reply({}))
    run = project.record("""
        import asyncio, httpx2
        heard, asked = [], asyncio.Event()
        async def fetch(client, path):
            await client.get(STAGE + path)
            heard.append(path)
        async def second(client):
            await fetch(client, "/slow")
        async def report(client):
            async with asyncio.TaskGroup() as group:
                group.create_task(fetch(client, "/slower"))
                group.create_task(second(client))
            await client.post(f"{STAGE}/report", json=heard)
            asked.set()
        async def blocking():
            await asked.wait()
            ask("Anything else?")
        async def main():
            async with httpx2.AsyncClient() as client:
                await asyncio.gather(report(client), blocking())
        asyncio.run(main())
    """)
    # The blocking call now comes while the answer to /slower is held for that to /slow.
    project.edit('    await fetch(client, "/slow")', '    await asyncio.sleep(0.2)\n    await fetch(client, "/slow")')
    project.edit("await asked.wait()", "await asyncio.sleep(0.1)")
    branch = run.fork(4, model="stern").rerun()
    assert branch.status == "complete" and [hit.json["model"] for hit in project.stage.hits] == ["stern"]


def test_tasks_that_print_in_another_order_are_equivalent_only_while_the_code_is_unchanged(project, monkeypatch):
    code = """
        import asyncio, ctypes
        async def say(word, hops):
            for _ in range(hops):
                await asyncio.sleep(0)
            print(word)
        async def main():
            # This stands for the turns of the loop that a real socket takes, which no recording holds.
            hops = 5 * bool(ctypes.CDLL(None).getenv(b"SLOW"))
            await asyncio.gather(say("one", hops), say("two", 1))
        asyncio.run(main())
    """
    run = project.record(code)
    monkeypatch.setenv("SLOW", "1")
    replay = run.replay()
    assert replay.verdict == "equivalent" and "tasks and threads of unchanged code" in " ".join(replay.findings)
    project.edit("5 * bool", "6 * bool")
    project.diverged(run)


def test_one_lock_out_of_turn_leaves_the_later_answers_in_order(project):
    project.stage.routes["/slow"] = lambda handler, hit: (time.sleep(1), handler.reply({}))
    run = project.record("""
        import threading
        from concurrent.futures import ThreadPoolExecutor
        FIRST, SECOND, THIRD = 0, 0.5, 0
        lock = threading.Lock()
        def save(path, delay):
            threading.Event().wait(delay)
            with lock:
                get(path)
        with ThreadPoolExecutor() as pool:
            list(pool.map(save, ["/first", "/second"], [FIRST, SECOND]))
            pool.submit(save, "/third", THIRD)
            get("/slow")
            pool.submit(save, "/fourth", 0)
    """)
    project.edit("0, 0.5, 0", "0.5, 0, 0.5")
    assert "order relaxed" in project.exact(run).notes[0]


def test_a_changed_variable_that_reorders_what_tasks_print_diverges(project, monkeypatch):
    monkeypatch.setenv("HOPS", "0")
    run = project.record("""
        import asyncio
        async def say(word, hops):
            for _ in range(hops):
                await asyncio.sleep(0)
            print(word)
        async def main():
            await asyncio.gather(say("one", int(os.environ["HOPS"])), say("two", 1))
        asyncio.run(main())
    """)
    monkeypatch.setenv("HOPS", "5")
    project.diverged(run)
