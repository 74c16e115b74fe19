"""Search, sessions and counts over 100,000 runs, each with its own words, of 33,000 conversations and 5,000 users."""

import json
import random
import time
from itertools import accumulate
from statistics import median

import tine
from benchmarks.measuring import TINE, seconds
from tine.objects.codec import encode
from tine.objects.exchange import Request, Response
from tine.objects.model import CURRENT_RULES, Identity, Manifest, ModelCall, RunRecord, Step, Usage

RUNS, ROUNDS = 100_000, 5
SYSTEM = {"role": "system", "content": "You are the support agent of a kitchen shop. " * 40}


def fill(store):
    chance, start = random.Random(1), time.time_ns() // 1000 - RUNS * 10**7
    words = ["".join(chance.choices("etaoinshrdlucmfw", k=chance.randint(2, 9))) for _ in range(20_000)]
    weights, history = [*accumulate(1 / n for n in range(1, len(words) + 1))], []

    def said(count):
        return " ".join(chance.choices(words, cum_weights=weights, k=count))

    def add(batch, n):
        history[:] = [*(history if n % 3 else [SYSTEM]), {"role": "user", "content": f"{said(20)} parcel-{n}"}]
        answer, at = {"role": "assistant", "content": said(60)}, start + n * 10**7
        bodies = {"model": "gpt-4o", "messages": history}, {"choices": [{"message": answer}]}
        asked, answered = (batch.put("blob", json.dumps(body).encode()) for body in bodies)
        history.append(answer)
        heads = Request("POST", "https://api.openai.com/v1/chat/completions"), Response(200)
        request, response = (batch.put("blob", encode(head)) for head in heads)
        call = ModelCall("openai-chat", "gpt-4o", usage=Usage(chance.randint(500, 3000), chance.randint(20, 400)))
        found = batch.put("blob", json.dumps({"order": n, "status": said(3)}).encode())
        error = "LookupError" if n % 17 == 0 else None
        steps = [
            Step("tool", f"tool_{n % 9}", found, request, found, response, found, status=200, error=error, started=at),
            Step("model", "gpt-4o", asked, request, asked, response, answered, status=200, started=at, call=call),
        ]
        identity = Identity(f"session-{n // 3}", f"user-{n // 3 % 5000}", {"plan": ("free", "pro")[n // 3 % 2]})
        ids = [batch.put("step", encode(step)) for step in steps]
        batch.put("run", encode(RunRecord("complete", at, Manifest(rules=CURRENT_RULES), ids, identity=identity)))

    for at in range(0, RUNS, 5000):
        store.write(lambda batch, at=at: [add(batch, n) for n in range(at, at + 5000)])
    return words[0]


def timed(work):
    start = time.perf_counter()
    assert work()
    return time.perf_counter() - start


def test_many_runs(row, figure):
    repo = tine.open()
    common = fill(repo._store)
    figure("building the index of words, s", round(timed(lambda: repo.log(text="parcel-50000"))))
    figure("the first stats, s", round(timed(lambda: repo.stats(by="user"))))
    for path in (repo._store.index, repo.path / "data.mdb"):
        figure(f"{path.name}, MB", path.stat().st_size / 1e6)
    cases = {
        "a word of one run": (0.2, ["log", "--text", "parcel-70001"], lambda: repo.log(text="parcel-70001")),
        "the commonest word": (0.2, ["log", "--text", common], lambda: repo.log(text=common, limit=100)),
        "a session": (0.2, ["log", "--session", "session-17"], lambda: repo.log(session="session-17")),
        "stats by user": (2, ["stats", "--by", "user"], lambda: repo.stats(by="user")),
        "stats by tool": (2, ["stats", "--by", "tool"], lambda: repo.stats(by="tool")),
    }
    for name, (target, words, work) in cases.items():
        row(f"{name}, in the library", median(timed(work) for _ in range(ROUNDS)), "the target", target, most=1)
        row("  as a command", median(seconds([TINE, *words]) for _ in range(ROUNDS)), "the target", target)
