"""Tells whether two texts differ only in how a model worded the same answer."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import product
from typing import Any

from tine.api import Run
from tine.providers.wire import decode_json

_FEWEST_WORDS = 3  # A shorter answer is more likely a decision than a wording.
_PROVIDER_ID = re.compile(r'"(?:id|call_id)": ?"((?:resp|msg|rs|fc|call|toolu|chatcmpl)[_-][\w-]{8,})"')
_MARK = re.compile("\0(\\d+)\0")
_AN_ID = "an id"


class Wording:
    """An answer stands only for its counterpart. A draft that is sent in place of the final text is a change."""

    def __init__(self, olds: Sequence[Run], news: Sequence[Run]) -> None:
        self._old, self._new = _Answers(olds), _Answers(news)

    def explains(self, old: Any, new: Any) -> bool:
        if not (isinstance(old, str) and isinstance(new, str)):
            return False
        (old_rest, old_places), (new_rest, new_places) = self._old.split(old), self._new.split(new)
        return old_rest == new_rest and all(a & b for a, b in zip(old_places, new_places, strict=True))


class _Answers:
    """What the models of some runs said in words, as it stands in text and in JSON, and the ids of their answers."""

    def __init__(self, runs: Sequence[Run]) -> None:
        places: dict[str, set[object]] = {id_: {_AN_ID} for id_ in _ids(runs)}
        for turn, run in enumerate(runs):
            for text, in_run in _prose(run):
                for form in (text, *(json.dumps(text, ensure_ascii=only)[1:-1] for only in (True, False))):
                    places.setdefault(form, set()).update(product((turn, turn - len(runs)), in_run))
        self._places = sorted(places.items(), key=lambda item: -len(item[0]))

    def split(self, text: str) -> tuple[list[str], list[set[object]]]:
        """Return the text between the answers that it holds, and for each of those where it was given."""
        if "\0" in text:
            return [text], []
        for n, (answer, _) in enumerate(self._places):
            text = text.replace(answer, f"\0{n}\0")
        pieces = _MARK.split(text.strip())
        return pieces[::2], [self._places[int(n)][1] for n in pieces[1::2]]


def _prose(run: Run) -> Iterator[tuple[str, set[object]]]:
    """Yield each answer in words, with its places in its lane. Another run may need more turns to get as far."""
    lanes = defaultdict(list)
    for step in run.steps:
        if step.answer:
            lanes[step.lane].append(step.answer.text.strip())
    for lane, texts in lanes.items():
        for n, text in enumerate(texts):
            if len(text.split()) >= _FEWEST_WORDS and not _is_data(text):
                yield text, {(lane, "last")} if n == len(texts) - 1 else {(lane, n), (lane, n - len(texts))}


def _ids(runs: Sequence[Run]) -> set[str]:
    """Return the ids that providers gave to answers and tool calls, which a program keeps with its history."""
    steps = [(step, step.answer) for run in runs for step in run.steps if step.answer]
    chosen = json.dumps([[answer.text, *(call.arguments for call in answer.tool_calls)] for _, answer in steps])
    bodies = (step._objects.readable_output(step._record).decode(errors="replace") for step, _ in steps)
    return {id_ for body in bodies for id_ in _PROVIDER_ID.findall(body) if id_ not in chosen}


def _is_data(text: str) -> bool:
    return text.startswith("```") or isinstance(decode_json(text), dict | list)
