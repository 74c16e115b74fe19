"""What `tine mcp` sends of a long run, and how soon."""

import asyncio
import os
import re
import sys
import time

from mcp import Client, StdioServerParameters

import tine


def test_long_run(agent, figure):
    run = tine.open().record(agent(1000))
    calls = {
        "show": ("show", {}),
        "show, the last turn": ("show", {"step": 1000}),
        "replay": ("replay", {}),
        "variables, the last turn": ("variables", {"step": 1000}),
        "diff, with 500 turns": ("diff", {"a": tine.open().record(agent(500)).id, "b": run.id}),
    }

    async def ask():
        server = StdioServerParameters(command=sys.executable, args=["-m", "tine", "mcp"], env=dict(os.environ))
        async with Client(server) as client:
            for name, (tool, arguments) in calls.items():
                start = time.perf_counter()
                result = await client.call_tool(tool, arguments | ({} if tool == "diff" else {"run": run.id}))
                text = result.content[0].text
                assert not result.is_error and len(text) < 8500
                pages = re.search(r"page 1 of (\d+)", text)
                figure(f"mcp {name}: seconds", time.perf_counter() - start)
                figure(f"mcp {name}: characters", len(text))
                figure(f"mcp {name}: pages", int(pages[1]) if pages else 1)

    asyncio.run(ask())
