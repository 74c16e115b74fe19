"""A run as one conversation, in which each message stands once."""

import re
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Literal

from tine.api import Run, Step
from tine.api.bodies import new_messages
from tine.errors import IntegrityError
from tine.objects.model import DECLARED_KINDS
from tine.providers.base import Answer, Message
from tine.report.viewer.steps import Detail, StepReader, StepRow, row

_TOLD = ("model", "tool", "mcp", "retrieval", "policy", "approval")


@dataclass(frozen=True)
class Passage:
    """Steps that are shown together. Those of another agent, and the routine ones, are folded."""

    kind: Literal["told", "agent", "routine"]
    entries: Sequence[tuple[StepRow, Detail | None]]


def passages(run: Run, start: int = 1, count: int | None = None, after: Run | None = None) -> Iterator[Passage]:
    """Yield `count` steps from `start` on. What was said in `after`, the session's run before, is left out."""
    reader, models = StepReader(run), [step for step in run.steps if step.kind == "model"]
    trunk = models[0].lane if models else ""
    agents = {step.lane for step in models} - {trunk}
    before = [step for step in after.steps if step.kind == "model"][-1:] if after else []
    latest = {step.lane: step for step in models if step.n < start}
    unechoed = Counter(_gist(answer) for step in [*before, *latest.values()] if (answer := _answer(step)))

    def entry(step: Step) -> tuple[StepRow, Detail | None]:
        if step.kind != "model":  # No request tells a result that comes after the last model call.
            is_untold = step.kind in DECLARED_KINDS and not (models and step.n < models[-1].n)
            return row(step), reader.detail(step.n) if is_untold else None
        found = reader.detail(step.n, whole=True)
        if before and found.contents and step.n == models[0].n:
            with suppress(IntegrityError):
                found = replace(found, new=new_messages(found.contents, [(0, before[0].contents())]).messages)
        new = []
        for message in found.new:  # The next request repeats an answer, which has been shown.
            if message.role == "assistant" and unechoed[_gist(message)]:
                unechoed[_gist(message)] -= 1
            else:
                new.append(message)
        if answer := _answer(step):
            unechoed[_gist(answer)] += 1
        return found.row, replace(found, new=new)

    shown = run.steps[start - 1 :][:count]
    for is_agent, steps in groupby(shown, lambda step: step.lane in agents):
        entries = list(map(entry, steps))
        if is_agent:
            for lane in dict.fromkeys(each.step.lane for each, _ in entries):
                yield Passage("agent", [each for each in entries if each[0].step.lane == lane])
        else:
            for is_told, group in groupby(entries, lambda each: _is_told(each[0].step)):
                yield Passage("told" if is_told else "routine", list(group))


def _is_told(step: Step) -> bool:
    return step.kind in _TOLD or step.effect or step.failed


def _answer(step: Step) -> Answer | None:
    with suppress(IntegrityError):
        return step.answer
    return None


def _gist(said: Message | Answer) -> Hashable:
    """A request names the parts that are not text in brackets, and an answer does not."""
    return re.sub(r"\[\w+\]|\s", "", said.text), repr([(call.name, call.arguments) for call in said.tool_calls])
