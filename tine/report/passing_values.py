"""The ids, times and places that differ from one recording to the next, and the names that stand for them.

A reviewer must still see another order's id or another appointment. So a value is replaced only if the run shows that
it was made there and then: it was drawn at random, handed out in an answer, or is the time at which the run ran.
"""

import re
from bisect import bisect_left
from contextlib import suppress
from datetime import UTC, datetime, tzinfo
from uuid import UUID
from zoneinfo import ZoneInfo

from tine.api import Run, Step
from tine.history.contents import plain_json
from tine.objects.reads import decode_reads

_NEAR_SECONDS = 60
_SHORTEST_ID = 8
_WORD = re.compile(r"[^\W_]+(?:[-_][^\W_]+)*")
_UUID = re.compile(r"[0-9a-f]{8}(?:(?:-?[0-9a-f]{4}){4}[0-9a-f]{8})?")
_TIME = re.compile(r"(?<!\d)\d{4}-\d\d-\d\d(?:[T ]\d\d:\d\d(?::\d\d(?:\.\d+)?)?(?:Z|[+-]\d\d:?\d\d)?)?(?!\d)")
_EPOCH = re.compile(r"(?<![\w.])(\d{10})(?:\.\d+|(?:\d{3}){0,3})(?!\w)")
_FREE_PORT = re.compile(r"(127\.0\.0\.1|localhost|\[::1\]):[3-6]\d{4}\b")


class PassingValues:
    def __init__(self, run: Run) -> None:
        objects, record = run._objects, run._record
        reads = {} if objects.is_erased(record.reads) else decode_reads(objects.blob(record.reads))
        read = [(kind.split(" in ")[0], value) for (_, _, kind), values in reads.items() for value in values]
        moments = [value / 1e9 for kind, value in read if kind in ("clock", "date") and 0 < value < 2**63]
        self._moments = sorted([*moments, *(step.started for step in run.steps if step.started)])
        self._zones: list[tzinfo] = [UTC]
        with suppress(LookupError, ValueError, OSError):
            self._zones.append(ZoneInfo(run.manifest.timezone))
        self._days = {f"{datetime.fromtimestamp(at, zone):%F}" for at in self._moments for zone in self._zones}
        bits = [value for kind, value in read if kind.startswith("uuid") and 0 <= value < 2**128]
        drawn = [UUID(int=value, version=version) for value in bits for version in (4, None)]
        self._uuids = {form for each in drawn for form in (str(each), each.hex, each.hex[:8])}
        self._ids = {id_ for step in run.steps for id_ in _handed_out(step) if len(id_) >= _SHORTEST_ID}
        places = {value: f"<{kind.removeprefix('the ')}>" for value, kind in run.manifest.surroundings.items()}
        self._places = [(value, places[value]) for value in sorted(places, key=len, reverse=True) if _is_long(value)]

    def replaced(self, text: str) -> str:
        for value, name in self._places:
            text = re.sub(rf"(?<!\w){re.escape(value)}(?!\w)", name.replace("\\", "\\\\"), text)
        text = _WORD.sub(lambda found: "<id>" if found[0] in self._ids else found[0], text)
        text = _UUID.sub(lambda found: "<uuid>" if found[0] in self._uuids else found[0], text)
        text = _EPOCH.sub(lambda found: "<now>" if self._is_now(int(found[1])) else found[0], text)
        return _FREE_PORT.sub(r"\1:<port>", _TIME.sub(self._time, text))

    def _time(self, found: re.Match[str]) -> str:
        if found[0] in self._days:
            return "<today>"
        with suppress(ValueError, OverflowError):
            time = datetime.fromisoformat(found[0])
            if any(self._is_now(time.replace(tzinfo=time.tzinfo or zone).timestamp()) for zone in self._zones):
                return "<now>"
        return found[0]

    def _is_now(self, time: float) -> bool:
        at = bisect_left(self._moments, time - _NEAR_SECONDS)
        return at < len(self._moments) and self._moments[at] <= time + _NEAR_SECONDS


def _is_long(value: str) -> bool:
    """A process id or a short name would be found in text that has nothing to do with it."""
    return len(value) >= 5 and not value.isdigit()


def _handed_out(step: Step) -> list[str]:
    """Return the ids of a model's answer and calls, or of what an effect made. One that it was given is not new."""
    if not (step.effect or step.answer):
        return []
    answer = plain_json(step._objects.readable_output(step._record))
    own = answer.get("id") if isinstance(answer, dict) else None
    ids = [own] if isinstance(own, str) else []
    if step.answer:
        return [*ids, *(call.id for call in step.answer.tool_calls)]
    return [
        id_ for id_ in ids if id_ not in step.target and id_.encode(errors="replace") not in (step.body("input") or b"")
    ]
