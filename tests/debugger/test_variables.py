import pytest

import tine
from tests.project import FIRST_LINE
from tine.api.debugging import variables_at


def test_the_programs_own_frames_are_read_before_a_step(project):
    run = project.record("""
        def pay(cents):
            post("/refund", {"cents": cents})
        total = 0
        for cents in (10, 20, 30):
            pay(cents)
            total += cents
    """)
    _, inner, outer = variables_at(run, 3)
    assert (inner.file, inner.line, inner.function) == ("agent.py", FIRST_LINE + 1, "pay")
    assert inner.variables == {"cents": "30"} and outer.variables["total"] == "30" and project.stage.hits == []
    with pytest.raises(tine.InputError, match="no step 4"):
        variables_at(run, 4)
    project.edit("(10, 20", "(10, 21")
    with pytest.raises(tine.RefusedError, match="did not reach step 3"):
        variables_at(run, 3)


def test_values_are_short_and_hold_no_credential(project, monkeypatch):
    monkeypatch.setenv("SHOP_API_KEY", "k3y-0f-the-sh0p-9d8f7a6b")
    run = project.record("""
        class Lazy:
            def __repr__(self): return get("/lazy")
        copy = ["x9Tq2LmZ7vRw4Kp1"]
        password = "x9Tq2LmZ7vRw4Kp1"
        headers = {"Authorization": "Bearer h7Gf5Dd3Sa1Qw9Er8Ty6"}
        cut = "." * 290 + os.environ["SHOP_API_KEY"]
        literal = "sk-proj-" + "aB3dE5gH7j" * 5
        long, lazy = "word " * 100_000, Lazy()
        get("/first")
    """)
    variables = variables_at(run, 1)[-1].variables
    assert variables["lazy"] == "<Lazy>" and len(variables["long"]) == 303 and project.stage.hits == []
    assert [part for part in ("x9Tq2", "h7Gf5", "k3y-0f", "aB3dE") if part in str(variables)] == []


def test_a_call_in_a_librarys_task_or_thread_shows_the_code_that_awaits_it(project):
    run = project.record("""
        import asyncio, httpx
        async def handle(order):
            async with httpx.AsyncClient() as client:
                await asyncio.gather(client.get(STAGE + "/task"))
            await asyncio.to_thread(httpx.get, STAGE + "/thread")
        asyncio.run(handle("A7"))
    """)
    for n in (1, 2):
        inner, outer = variables_at(run, n)
        assert (inner.line, inner.variables["order"], outer.function) == (FIRST_LINE + 2 + n, "'A7'", "<module>")
