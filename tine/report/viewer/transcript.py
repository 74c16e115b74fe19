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
_RECENT = 16  # A conversation may go on from the run's first model step, or from one of this many before.


@dataclass(frozen=True)
class Passage:
    """Steps that are shown together. Those of another agent, and the routine ones, are folded."""

    kind: Literal["told", "agent", "routine"]
    entries: Sequence[tuple[StepRow, Detail | None]]

    @property
    def opening(self) -> str:
        """What its model was told first, which says more about an agent than the name of its lane does."""
        told = (message for _, detail in self.entries if detail for message in detail.new)
        return next((message.text for message in told if message.role in ("system", "user") and message.text), "")


class _Agents:
    """Tells the agents of a run apart. A lane with model calls is an agent, unless it goes on with a conversation.

    Some frameworks make each model call of one agent in a new task.
    """

    def __init__(self, models: Sequence[Step], reader: StepReader) -> None:
        self._models, self._reader = models, reader
        self._first = {step.lane: place for place, step in reversed(list(enumerate(models)))}
        self._known = {step.lane: "" for step in models[:1]}

    def of(self, step: Step) -> str:
        """Return the lane in which the step's agent began, or nothing for the run's first agent."""
        if step.lane in self._first and step.lane not in self._known:
            continued = self._continued(self._first[step.lane])
            self._known[step.lane] = self._known.get(continued.lane, continued.lane) if continued else step.lane
        return self._known.get(step.lane, "")

    def _continued(self, place: int) -> Step | None:
        """Return an earlier model step whose answer this one's request holds."""
        contents = self._reader.detail(self._models[place].n).contents
        messages = contents.messages if contents else ()
        held = {mark for message in messages if message.role == "assistant" for mark in _marks(message)}
        held |= {message.call_id for message in messages if message.call_id}
        earlier = [self._models[0], *reversed(self._models[max(place - _RECENT, 0) : place])] if held else []
        return next((step for step in earlier if held.intersection(_marks(_answer(step)))), None)


def passages(run: Run, start: int = 1, count: int | None = None, after: Run | None = None) -> Iterator[Passage]:
    """Yield `count` steps from `start` on. What was said in `after`, the session's run before, is left out."""
    reader, models = StepReader(run), [step for step in run.steps if step.kind == "model"]
    agents = _Agents(models, reader)
    before = [step for step in after.steps if step.kind == "model"][-1:] if after else []
    latest = {step.lane: step for step in models if step.n < start}
    unechoed = Counter(piece for step in [*before, *latest.values()] for piece in _pieces(_answer(step)))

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
            pieces = Counter(_pieces(message))
            is_repeated = all(unechoed[piece] >= count for piece, count in pieces.items())
            if message.role == "assistant" and is_repeated and (pieces or found.since):
                unechoed.subtract(pieces)
            else:
                new.append(message)
        unechoed.update(_pieces(_answer(step)))
        return found.row, replace(found, new=new)

    shown = run.steps[start - 1 :][:count]
    for is_agent, steps in groupby(shown, lambda step: bool(agents.of(step))):
        entries = list(map(entry, steps))
        if is_agent:
            for agent in dict.fromkeys(agents.of(each.step) for each, _ in entries):
                yield Passage("agent", [each for each in entries if agents.of(each[0].step) == agent])
        else:
            for is_told, group in groupby(entries, lambda each: _is_told(each[0].step)):
                yield Passage("told" if is_told else "routine", list(group))


def _is_told(step: Step) -> bool:
    return step.kind in _TOLD or step.effect or step.failed


def _answer(step: Step) -> Answer | None:
    with suppress(IntegrityError):
        return step.answer
    return None


def _pieces(said: Message | Answer | None) -> list[Hashable]:
    """Return the text and each tool call, since some APIs take an answer back as one message for each.

    A request names the parts that are not text in brackets, and an answer does not.
    """
    if said is None:
        return []
    text = re.sub(r"\[\w+\]|\s", "", said.text)
    calls = ((call.name, repr(call.arguments)) for call in said.tool_calls)
    return [text, *calls] if text else [*calls]


def _marks(said: Message | Answer | None) -> list[Hashable]:
    """Return what tells an answer from those of other agents, which may say the same: the ids of its calls if any."""
    return [call.id for call in (said.tool_calls if said else ()) if call.id] or _pieces(said)
