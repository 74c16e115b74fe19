"""How a command's CPU time grows with the work. Each figure is a ratio of a long run to a short one."""

import sys
from pathlib import Path

import pytest

from benchmarks import workload
from benchmarks.measuring import TINE, recorded, run

pytestmark = pytest.mark.timeout(900)
LOOKING = """
import sys, tine
look = tine.tool(read_only=True)(lambda n: n)
for n in range(int(sys.argv[1])):
    look({"same": 0, "old": n, "new": -n if n % 2 else n}[sys.argv[2]])
"""
BACKING_OFF = """
import time, tenacity, tine
tries = []
ask = tine.tool(read_only=True)(lambda: 1 / len(tries[2:]))
tenacity.Retrying(wait=tenacity.wait_exponential())(lambda: tries.append(1) or ask())
time.sleep(2)
"""


def program(source, *arguments):
    Path("agent.py").write_text(source)
    return recorded([sys.executable, "agent.py", *map(str, arguments)]).id


def cpu(*words, exit_code=0):
    return run([TINE, *words], exit_code=exit_code)[0].cpu


def test_diff(row):
    few, many = (
        cpu("diff", program(LOOKING, n, "old"), program(LOOKING, n, "new"), exit_code=1) for n in (1000, 10000)
    )
    row("diff of 10,000 steps", many, "1,000 steps", few, 10)


def test_identical_requests(row):
    few, many = (cpu("replay", program(LOOKING, n, "same")) for n in (1000, 4000))
    row("replay of 4,000 identical requests", many, "1,000", few, 4)


def test_waits(row):
    made = program(BACKING_OFF)
    row("replay of 5 s of waits", run([TINE, "replay", made])[0].wall, "the waits", 5)


@pytest.mark.parametrize("variant", ["plain", "clock"])
def test_reading_a_long_conversation(row, agent, variant):
    short, long = (recorded(agent(turns, variant)).id for turns in (200, 1000))
    growth = workload.unique_bytes(1000) / workload.unique_bytes(200)
    exports = [["export", "--format", kind, "-o", "exported"] for kind in ("jsonl", "atif", "otlp")]
    for words in (["audit", "-o", "audit.html"], *(exports if variant == "plain" else ())):
        name = " ".join(words[:-2])
        row(f"{name} of 1,000 turns, {variant}", cpu(*words, long), "200 turns", cpu(*words, short), growth)
