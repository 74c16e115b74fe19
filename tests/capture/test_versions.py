"""A version of a library that tine cannot patch is left as it is, and is a named gap."""

import os
from pathlib import Path

import pytest

from tests.project import needs

UNSUPPORTED = os.environ.get("TINE_TEST_UNSUPPORTED")
ROOT = Path(__file__).parents[2]
AIOHTTP = """
    import aiohttp, asyncio, tine
    @tine.entry
    def never_called(): pass
    async def main():
        async with aiohttp.ClientSession() as session, session.post(STAGE + "/payments") as response:
            print(aiohttp.__version__[:4], response.status)
    asyncio.run(main())
"""


@pytest.fixture
def unsupported(project, monkeypatch):
    needs(UNSUPPORTED, "set TINE_TEST_UNSUPPORTED to a folder that has the packages of .ci/unsupported.txt")
    monkeypatch.setenv("PYTHONPATH", UNSUPPORTED)


def details(run):
    return {gap.boundary: gap.detail for gap in run.coverage.gaps}


def test_old_aiohttp_works_and_is_recorded_at_its_socket(project, unsupported):
    run = project.record(AIOHTTP)
    assert run.outcome.stdout == "3.11 200\n" and "this version of aiohttp" in details(run)["http"]
    project.exact(run)
    project.edit("/payments", "/refunds")
    assert project.diverged(run).step == 1


def test_old_aiohttp_works_beside_an_entry_that_records_nothing(project, unsupported):
    project.write(AIOHTTP)
    assert os.popen("python agent.py").read() == "3.11 200\n"


def test_old_library_that_a_replay_only_imports_is_no_difference(project, monkeypatch):
    needs(UNSUPPORTED, "set TINE_TEST_UNSUPPORTED to a folder that has the packages of .ci/unsupported.txt")
    run = project.record("import aiohttp; ask('Hello?')")
    monkeypatch.setenv("PYTHONPATH", UNSUPPORTED)
    assert "this version of aiohttp" in project.exact(run).notes[0]


def test_old_mcp_gets_none_of_its_patches(project, unsupported):
    run = project.record("import mcp; print(type(mcp.stdio_client).__name__)")
    assert run.outcome.stdout == "function\n" and "this version of mcp" in details(run)["mcp"]


def test_old_time_machine_keeps_the_real_clock(project, unsupported):
    run = project.record("""
        import time, time_machine
        with time_machine.travel(0, tick=False):
            print(time.time())
    """)
    assert run.outcome.stdout == "0.0\n" and "this version of _time_machine" in details(run)["clock"]


def test_the_manual_lists_the_oldest_versions_that_ci_runs():
    manual = (ROOT / "docs/capture.md").read_text()
    pins = [line.split("==") for line in (ROOT / ".ci/oldest.txt").read_text().splitlines() if "==" in line]
    assert pins and [name for name, version in pins if f"| {name} | {version} |" not in manual] == []
