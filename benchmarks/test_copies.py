"""What one more trial costs, and how much a gate saves. Both go on in copies of one process.

litellm is no dependency of tine's. To measure it too, set TINE_BENCH_LITELLM to a Python that has it.
"""

import os
import sys
import time
from itertools import pairwise
from pathlib import Path
from statistics import median

import pytest

import tine
from benchmarks import workload
from benchmarks.measuring import TINE, Cost, recorded, run, typical
from tests.project import AGENTS
from tests.stage import Stage

pytestmark = pytest.mark.timeout(0)

LITELLM = os.environ.get("TINE_BENCH_LITELLM")
TRIALS, RUNS, REPLAYS = 20, 50, 5
CHAT = """
import asyncio, sys
{set_up}
messages = []
for n in range(int(sys.argv[1])):
    messages.append({{"role": "user", "content": f"{{sys.argv[2:]}} {{n}}: " + "and then? " * 50}})
    messages.append({{"role": "assistant", "content": ask(model="gpt-4o", messages=messages)}})
    print(messages[-1]["content"])
"""
CLIENTS = {
    "openai": """
import openai
create = openai.OpenAI().chat.completions.create
ask = lambda **request: create(**request).choices[0].message.content""",
    "openai, async": """
import openai
create, runner = openai.AsyncOpenAI().chat.completions.create, asyncio.Runner()
ask = lambda **request: runner.run(create(**request)).choices[0].message.content""",
    "anthropic": """
import anthropic
create = anthropic.Anthropic().messages.create
ask = lambda **request: create(**request, max_tokens=99).content[0].text""",
    "LangChain": """
from langchain_openai import ChatOpenAI
chat = ChatOpenAI(model="gpt-4o")
ask = lambda model, messages: chat.invoke(messages).content""",
    "LangGraph": """
from langchain_openai import ChatOpenAI
from langgraph.graph import MessagesState, StateGraph
chat, graph = ChatOpenAI(model="gpt-4o"), StateGraph(MessagesState)
graph.add_node("chat", lambda state: {"messages": chat.invoke(state["messages"])}).set_entry_point("chat")
app = graph.compile()
ask = lambda model, messages: app.invoke({"messages": messages})["messages"][-1].content""",
    "litellm": """
import litellm
ask = lambda **request: litellm.completion(**request).choices[0].message.content""",
}
AGENTS_WITH_TOOLS = {
    "an agent on openai": Path(__file__).parents[1] / "docs/examples/support_agent.py",
    "an agent on urllib": AGENTS / "support.py",
}


@pytest.fixture
def stage(monkeypatch):
    stage = Stage()
    for name, value in (stage.env | {"LITELLM_LOCAL_MODEL_COST_MAP": "True"}).items():
        monkeypatch.setenv(name, value)
    yield stage
    stage.close()


def program(name):
    """Writes the program, and returns its command without the arguments."""
    if name == "litellm" and not LITELLM:
        pytest.skip("set TINE_BENCH_LITELLM to a Python that has litellm")
    source = CHAT.format(set_up=CLIENTS[name]) if name in CLIENTS else AGENTS_WITH_TOOLS[name].read_text()
    Path("agent.py").write_text(source)
    return [LITELLM if name == "litellm" else sys.executable, "agent.py"]


def so_far():
    """The time, and the CPU of this process, with the model's server, and of this thread's template and copies."""
    children = Path("/proc/thread-self/children").read_text().split()
    ticks = sum(int(n) for pid in children for n in Path(f"/proc/{pid}/stat").read_text().split()[13:17])
    return Cost(time.perf_counter(), time.process_time() + ticks / os.sysconf("SC_CLK_TCK"))


def one_more_trial(of_run):
    """From the end of one trial of the last step to the end of the next, with its scoring: median time, mean CPU."""
    ends = []
    options = {"trials": TRIALS + 1, "workers": 1, "fresh": True, "progress": lambda *_: ends.append(so_far())}
    done = tine.evaluate(of_run, len(of_run), {"system": "Be brief."}, **options)
    assert {(result.score is not None, result.afresh) for result in done.results} == {(True, "")}
    wall = median(later.wall - earlier.wall for earlier, later in pairwise(ends[1:]))
    return Cost(wall, (ends[-1].cpu - ends[1].cpu) / TRIALS)


def cold_replay(of_run):
    before = os.times()
    assert of_run.replay().verdict == "exact"
    spent = [later - earlier for earlier, later in zip(before, os.times(), strict=True)]
    return Cost(spent[4], sum(spent[:4]))


def compare_trials(row, name, short, long):
    of_short, of_long = map(typical, zip(*([*map(one_more_trial, (short, long))] for _ in range(2)), strict=True))
    replay = typical([cold_replay(long) for _ in range(3)])
    for n, measure in enumerate(("one more trial of 100 turns", "its CPU")):
        row(f"{measure}, {name}", of_long[n], "of 5 turns", of_short[n], 1.5)
        row(f"{measure}, {name}", of_long[n], "a cold replay", replay[n], 0.05)


@pytest.mark.parametrize("client", CLIENTS)
def test_trials(stage, row, client):
    command = program(client)
    compare_trials(row, client, *(recorded([*command, turns]) for turns in ("5", "100")))


@pytest.mark.parametrize("variant", workload.VARIANTS)
def test_trials_of_the_workload(agent, row, variant):
    """Its last request has half a megabyte, and the program itself costs next to nothing."""
    compare_trials(row, variant, recorded(agent(5, variant)), recorded(agent(100, variant)))


@pytest.mark.parametrize("name", [*AGENTS_WITH_TOOLS, *CLIENTS])
def test_gate(stage, figure, name):
    """Each run has other arguments. trio is installed, as httpx then imports it."""
    command = [*program(name), *(["3"] if name in CLIENTS else [])]
    files = [tine.promote(recorded([*command, f"Request {n}"]), "golden") for n in range(RUNS)]
    replay = typical([run([TINE, "replay", file])[0] for file in files[:REPLAYS]])
    gate, printed = run([TINE, "gate", "golden"])
    assert b"afresh" not in printed, printed
    figure(f"gate on {RUNS} runs, {name}: seconds", gate.wall)
    figure(f"gate on {RUNS} runs, {name}: seconds of CPU", gate.cpu)
    figure(f"gate on {RUNS} runs, {name}: times faster than `tine replay` of each", RUNS * replay.wall / gate.wall)
    figure(f"gate on {RUNS} runs, {name}: the same in CPU", RUNS * replay.cpu / gate.cpu)
