"""Two runs, step against step. The verdict reads ids only; bodies are read when their changes are asked for."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import zip_longest
from typing import Any, Literal

from tine.history.alignment import changed_pairs, opcodes
from tine.history.changes import ABSENT, Change, changes, head_changes, request_changes
from tine.history.contents import contents, plain_json, readable_outcome
from tine.history.request_reader import RequestReader
from tine.objects.common_bytes import common_items
from tine.objects.model import RunRecord, Step
from tine.objects.root import step_leaf
from tine.providers.base import Answer, Message, beside_text
from tine.store.source import ObjectSource

Numbered = tuple[int, Step]


@dataclass(frozen=True)
class StepDiff:
    """A step diff pairs a step with its counterpart in the other run, if it has one, and lists what changed."""

    op: Literal["same", "changed", "added", "removed"]
    a: int | None  # the step's number in each run
    b: int | None
    kind: str
    name: str
    changes: Sequence[Change] = field(default_factory=list)


class Comparison:
    def __init__(self, a: tuple[ObjectSource, RunRecord], b: tuple[ObjectSource, RunRecord]) -> None:
        (self._source_a, self._a), (self._source_b, self._b) = a, b
        self.shared = common_items(self._a.steps, self._b.steps)

    @cached_property
    def first_difference(self) -> int | None:
        pairs = zip_longest(self._a.steps[self.shared :], self._b.steps[self.shared :])
        for n, (a, b) in enumerate(pairs, self.shared + 1):
            if not (a and b) or step_leaf(self._source_a.step(a)) != step_leaf(self._source_b.step(b)):
                return n
        return None

    @property
    def same(self) -> bool:
        """Whether both runs have the same requests, answers and ending. Times, lanes and headers do not count."""
        if self._a.root is None and self._b.root is None:  # two forks that were not rerun yet
            return (self._a.lineage, list(self._a.edits)) == (self._b.lineage, list(self._b.edits))
        return self._a.root == self._b.root

    @cached_property
    def outcome(self) -> list[Change]:
        old = readable_outcome(self._a.outcome, self._source_a.blob)
        return list(changes("", old, readable_outcome(self._b.outcome, self._source_b.blob)))

    @cached_property
    def steps(self) -> list[StepDiff]:
        return list(self.walk())

    def walk(self) -> Iterator[StepDiff]:
        """Align the steps after the shared prefix. A change to the history is reported where it first shows."""
        told: set[str] = set()
        histories = _Histories()
        for a, b in _aligned(self._suffix(self._source_a, self._a), self._suffix(self._source_b, self._b)):
            if a and b:
                same = step_leaf(a[1]) == step_leaf(b[1])
                found = [] if same else self._changes(a[1], b[1], histories)
                history = [change for change in found if change.path.startswith(("messages", "settings"))]
                found = [change for change in found if str(change) not in told or change not in history]
                told.update(map(str, history))
                yield StepDiff("same" if same else "changed", a[0], b[0], b[1].kind, b[1].name, found)
            elif only := a or b:
                yield StepDiff("removed" if a else "added", a and a[0], b and b[0], only[1].kind, only[1].name)

    def _suffix(self, source: ObjectSource, run: RunRecord) -> list[Numbered]:
        return list(enumerate(map(source.step, run.steps[self.shared :]), self.shared + 1))

    def _changes(self, a: Step, b: Step, histories: "_Histories") -> list[Change]:
        old, new = contents(self._source_a, a, histories.reader), contents(self._source_b, b, histories.reader)
        found = list(changes("", {"status": a.status, "error": a.error}, {"status": b.status, "error": b.error}))
        if old.answer and new.answer:
            asked = [*head_changes(old.request, new.request), *changes("settings", old.settings, new.settings)]
            asked += histories.changes(old.messages, new.messages)
            return asked + found + list(changes("answer", _answered(old.answer), _answered(new.answer)))
        asked = request_changes((old.request, old.input), (new.request, new.input))
        asked = [Change(f"request {change.path}", change.parts) for change in asked]
        return asked + found + list(changes("answer", plain_json(old.output), plain_json(new.output)))


class _Histories:
    """Compares the messages of requests. Two that were compared in earlier requests are not compared again."""

    def __init__(self) -> None:
        self.reader = RequestReader()
        self._numbers: dict[int, int] = {}  # Messages that read the same have one number. These are by their ids.
        self._by_text: dict[str, int] = {}
        self._compared: set[tuple[int | None, int | None]] = set()

    def changes(self, old: Sequence[Message], new: Sequence[Message]) -> Iterator[Change]:
        olds, news = ([self._numbers.get(id(m)) or self._number(m) for m in side] for side in (old, new))
        for n, a, b in changed_pairs(olds, news):
            pair = None if a is None else olds[a], None if b is None else news[b]
            if pair not in self._compared:
                self._compared.add(pair)
                sides = (ABSENT if k is None else _said(side[k]) for side, k in ((old, a), (new, b)))
                yield from changes(f"messages[{n}]", *sides)

    def _number(self, message: Message) -> int:
        text = json.dumps(_said(message), sort_keys=True)
        return self._numbers.setdefault(id(message), self._by_text.setdefault(text, len(self._by_text) + 1))


def _said(message: Message) -> dict[str, Any]:
    """Call ids are left out: they differ between any two live runs."""
    calls = [{call.name: call.arguments} for call in message.tool_calls]
    return (
        {"role": message.role, "text": message.text} | ({"tool_calls": calls} if calls else {}) | beside_text(message)
    )


def _answered(answer: Answer) -> dict[str, Any]:
    calls = [{call.name: call.arguments} for call in answer.tool_calls]
    said = {"text": answer.text, "reasoning": answer.reasoning, "error": answer.error, "tool_calls": calls}
    return said | {"server_tools": answer.server_tools}


def _aligned(a: list[Numbered], b: list[Numbered]) -> Iterator[tuple[Numbered | None, Numbered | None]]:
    """Pair the steps with equal requests, and then pair what lies between them by kind and name."""
    for _, a0, a1, b0, b1 in opcodes([step.key for _, step in a], [step.key for _, step in b]):
        olds, news = a[a0:a1], b[b0:b1]
        for op, c0, c1, d0, d1 in opcodes([_role(step) for _, step in olds], [_role(step) for _, step in news]):
            if op == "equal":
                yield from zip(olds[c0:c1], news[d0:d1], strict=True)
            else:
                yield from ((old, None) for old in olds[c0:c1])
                yield from ((None, new) for new in news[d0:d1])


def _role(step: Step) -> tuple[str, str]:
    return step.kind, "" if step.call else step.name
