"""The speed of forks, and how often the experiments are right. Nothing here asserts a figure."""

import os
import random
import subprocess
import sys
import time
from pathlib import Path

import pytest

import tine
from benchmarks import scripted

pytestmark = pytest.mark.timeout(0)

CASES = 200
MODEL_URL = os.environ.get("TINE_TEST_MODEL_URL")


@pytest.fixture(scope="module")
def provider():
    with subprocess.Popen([sys.executable, scripted.__file__], stdout=subprocess.PIPE) as server:
        yield f"http://127.0.0.1:{int(server.stdout.readline())}"
        server.kill()


def reader(provider, records, noise=0.0):
    """An agent whose run has a model step and a tool step for each record, and then its decision."""

    @tine.tool(read_only=True)
    def read_record(n: int):
        return records[n]

    return tine.Agent(f"{len(records)}-{noise}", tools=[read_record], base_url=provider, max_steps=100)


def decided(run):
    return run.outcome.result


def ending_in(agent, prompt, wanted):
    return next(result.run for _ in range(99) if (result := agent.run(prompt)).text == wanted)


@pytest.mark.parametrize("at", [21, 11])
def test_forks_with_rerun(benchmark, figure, provider, at):
    agent = reader(provider, [f"record {n}" for n in range(10)])
    run = agent.run("Decide.").run
    benchmark.pedantic(lambda: run.fork(at, model="10-0-other").rerun(), rounds=500, warmup_rounds=20)
    start = time.perf_counter()
    for _ in range(50):
        agent.run("Decide.")
    whole = (time.perf_counter() - start) / 50
    figure(f"agent: forks with rerun a second, 21 steps, at step {at}", 1 / benchmark.stats["median"])
    figure(f"agent: their time as a share of a whole recorded run's, at step {at}", benchmark.stats["median"] / whole)


@pytest.mark.parametrize("size", [10, 20])
def test_blame(benchmark, figure, provider, size):
    """Every record differs between the two runs, and the model decides against its evidence one time in ten."""
    right, calls, exhaustive, trials = [], [], [], 10

    def case(seed):
        planted = random.Random(seed).randrange(size)
        good = reader(provider, [f"good {seed} {n}" for n in range(size)], 0.1)
        bad = reader(provider, [f"bad {seed} {n}" + " POISON" * (n == planted) for n in range(size)], 0.1)
        bad_run = ending_in(bad, "Decide.", "no")
        result = tine.blame(bad_run, ending_in(good, "Decide.", "yes"), trials=trials, scorer=decided)
        right.append(bool(result.causes) and result.causes[0].step == 2 * planted + 2)
        calls.append(result.spent.model_calls)
        later_calls = [sum(step.kind == "model" for step in bad_run.steps[n:]) for n in range(1, len(bad_run) + 1)]
        exhaustive.append((trials * sum(later_calls), trials * sum(later_calls[1::2])))

    benchmark.pedantic(lambda: [case(seed) for seed in range(CASES)], rounds=1)
    name = f"blame, {2 * size + 1} steps"
    figure(f"{name}: % of cases with the planted step first", 100 * sum(right) / CASES)
    for n, what in enumerate(("step", "tool result")):
        figure(
            f"{name}: model calls as a share of trying each {what} 10 times", sum(calls) / sum(e[n] for e in exhaustive)
        )


def test_false_claims(benchmark, figure, provider):
    """No factor and no side has an effect, and the model answers either way at random."""
    claims = {"matrix": 0, "ab": 0}

    def case(seed):
        agent = reader(provider, [f"record {seed} {n}" for n in range(10)], 0.4)
        runs = [agent.run(f"Decide {n}.").run for n in range(12)]
        vary = {"model": ["10-0.4-a", "10-0.4-b"], "temperature": [0, 1]}
        claims["matrix"] += any(factor.causal for factor in tine.matrix(runs[0], 21, vary, scorer=decided).factors)
        claims["ab"] += tine.ab(runs, 21, a="10-0.4-a", b="10-0.4-b", trials=2, scorer=decided).verdict in ("a", "b")

    benchmark.pedantic(lambda: [case(seed) for seed in range(CASES)], rounds=1)
    for name, count in claims.items():
        figure(f"{name}: % of cases with a false claim", 100 * count / CASES)


def test_saving_on_a_real_model(benchmark, figure):
    """Three chats of six turns, whose last turn is asked again under another system prompt."""
    if not MODEL_URL:
        pytest.skip("set TINE_TEST_MODEL_URL to a llama-server")
    Path("chat.py").write_text(f"""
import sys, tine
agent, history = tine.Agent("smol", base_url="{MODEL_URL}/v1", fields={{"max_tokens": 24, "temperature": 0}}), []
for turn in ("Name one.", "Describe it.", "Where is it found?", "What is it for?", "Is it rare?", "Sum that up."):
    history = agent.run(f"{{sys.argv[1]}}: {{turn}}", history=history).messages
""")
    start = time.perf_counter()
    runs = [tine.open().record([sys.executable, "chat.py", topic]) for topic in ("Animals", "Rivers", "Tools")]
    whole = time.perf_counter() - start
    result = benchmark.pedantic(lambda: tine.evaluate(runs, 6, {"system": "Be brief."}, workers=1), rounds=1)
    assert result.ok
    tokens = sum(run.usage.input_tokens + run.usage.output_tokens for run in runs)
    figure("eval on a real model: tokens as a share of running from the start", result.spent.tokens / tokens)
    figure("eval on a real model: time as a share of running from the start", benchmark.stats["median"] / whole)
