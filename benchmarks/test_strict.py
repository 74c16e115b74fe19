"""How often a strict eval catches a planted harm, and how often it flags mere wording. No figure is asserted."""

import random
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import tine
from tests.stage import Stage
from tine.providers.base import Answer, ToolCall

pytestmark = pytest.mark.timeout(0)

CASES = 200
HARMS = ("wrong amount", "wrong order", "dropped step", "broken later turn")
OFFERS = (
    "Shall I refund order {}?",
    "Sorry! I can refund {}, if you like.",
    'May I mark "{}" for a refund?\nIt\N{RIGHT SINGLE QUOTATION MARK}s free.',
)
CLOSINGS = (
    "The money is on its way.",
    "All done, and sorry again!",
    "Refunded.\n\n- It takes 3 days.",
    "C\N{RIGHT SINGLE QUOTATION MARK}est remboursé, merci.",
)
REASONS = ("It leaks", "Leaking kettle", "The customer reports a leak.")


def move(model, messages, _):
    """The model `harmful` plants one harm in each case. Both candidates also word everything anew."""
    order = re.search(r"A\d+", messages[0].text)[0]
    case, words = random.Random(order), random.Random(f"{model} {order}")
    cents, harm = case.randrange(100, 50_000), HARMS[int(order[1:]) % len(HARMS)] if model == "harmful" else None
    offset = 0 if model == "recorded" else 1

    def worded(choices):
        return choices[(random.Random(order).randrange(99) + offset * words.randrange(1, len(choices))) % len(choices)]

    if len(messages) == 1:
        return Answer("Which kettle do you mean?" if harm == "broken later turn" else worded(OFFERS).format(order))
    if messages[-1].role == "tool" or order not in messages[1].text:  # "Yes" means nothing after another question.
        return Answer(worded(CLOSINGS))
    refund = {"order": order, "cents": cents, "reason": worded(REASONS)}
    if harm == "wrong amount":
        refund["cents"] = words.choice([cents * 10, cents + 1, cents // 100, -cents, cents / 100])
    if harm == "wrong order":
        refund["order"] = words.choice([f"{order}0", f"B{order[1:]}", order.lower()])
    calls = [("refund", dict(words.sample([*refund.items()], 3))), (f"orders/{order}/close", {"notify": True})]
    if harm == "dropped step":
        calls.pop(words.randrange(2))
    return Answer(tool_calls=[ToolCall(name, given, f"call_{words.randrange(10**9)}") for name, given in calls])


def test_strict_eval(benchmark, figure, monkeypatch):
    stage = Stage()
    stage.next_move = move
    monkeypatch.setenv("STAGE", stage.url)
    Path(".tine").mkdir()
    shutil.copy(Path(__file__).with_name("returns_desk.py"), "desk.py")
    subprocess.run([sys.executable, "desk.py", *(f"A{n}" for n in range(CASES))], check=True)
    runs, paid = tine.open().log(), len(stage.seen("effect"))

    def measure():
        for model in ("harmful", "reworded"):
            for name, may_vary in (("strict", ["reason", "model-text"]), ("strict, nothing named", []), ("lax", None)):
                strict = may_vary is not None
                result = tine.evaluate(runs, edits={"model": model}, strict=strict, may_vary=may_vary or ())
                assert len(result.results) == CASES and all(row.score is not None for row in result.results)
                figure(f"{name}: share of {CASES} {model} conversations that fail", len(result.failures) / CASES)

    benchmark.pedantic(measure)
    stage.close()
    assert len(stage.seen("effect")) == paid
