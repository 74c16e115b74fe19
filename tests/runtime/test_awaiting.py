"""`areplay` and `arerun`."""

import asyncio
import subprocess
import sys
import threading

import pytest

import tine

pytestmark = pytest.mark.asyncio


async def test_replays_and_reruns_can_be_awaited_side_by_side(project):
    run = project.record('print(ask("Hello"))')
    replay, rerun = await asyncio.gather(run.areplay(), run.fork(1, model="other").arerun(name="awaited"))
    assert replay.verdict == "exact" and rerun == project.repo.get("awaited") and rerun.step(1).model == "other"
    with pytest.raises(tine.InputError, match="no budget"):
        await run.arerun(max_cost=-1)


@pytest.mark.parametrize("verb", ["areplay", "arerun"])
async def test_cancelling_ends_the_program_behind_a_shell(project, verb):
    run = project.record('ask("Hello")')
    project.edit('ask("Hello")', 'ask("Hello"); print("waiting", flush=True)\nwhile True: pass')
    chosen = run.fork(1, model="other") if verb == "arerun" else run
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as pipe:
        command = ["sh", "-c", f"{sys.executable} agent.py; true"]
        task = asyncio.create_task(getattr(chosen, verb)(command, output=pipe.stdin))
        assert await asyncio.to_thread(pipe.stdout.readline) == b"waiting\n"
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        assert pipe.communicate(timeout=60)[0] == b""  # The pipe ends only when no process holds it.
    assert list((project / ".tine/live").iterdir()) == []
    if verb == "arerun":
        assert (project.repo.get().status, project.repo.get().step(1).model) == ("interrupted", "other")


async def test_cancelling_at_once_leaves_no_program(project):
    run = project.record("pass")
    project.write("while True: pass")
    with pytest.raises(TimeoutError):
        async with asyncio.timeout(0):
            await run.areplay()


async def test_cancelling_stops_an_agent_in_this_process_at_its_next_call(project):
    inside, go_on = threading.Event(), threading.Event()

    @tine.tool
    def find_order(order: str = "") -> str:
        """Look an order up."""
        inside.set()
        return str(go_on.wait(60))

    agent = tine.Agent("gpt-4o", tools=[find_order])
    go_on.set()
    run = agent.run("Where is order T7?").run
    assert [step.kind for step in run.steps[:3]] == ["model", "tool", "model"]
    for event in (inside, go_on):
        event.clear()
    project.stage.hits.clear()
    task = asyncio.create_task(agent.bind(run).fork(1, model="other").arerun(allow_effects="*"))
    assert await asyncio.to_thread(inside.wait, 60)
    task.cancel()
    await asyncio.sleep(0)
    go_on.set()
    with pytest.raises(asyncio.CancelledError):
        await task
    assert len(project.stage.seen("model")) == 1
