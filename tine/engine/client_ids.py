"""Ids that a harness makes up anew in each run, such as that of its session. tine cannot replay its chance.

An id is looked for only in a label: a header or a field that says who asks, and not what. Each recorded id is then
paired with one of the replay's for the whole run. An id that the program was given, in its code, its input or an
answer, is no such id. Only a session's id is followed from its label into the prompt and the output, and
none into an effect.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from tine.engine.call import Call
from tine.objects.codec import encode, parse_exact
from tine.objects.exchange import Request
from tine.objects.model import Step
from tine.store.source import ObjectSource

IDS, TIMES = "ids that the client makes up", "the client's time stamps"
STAMPS = "the timings and serial numbers that the harness adds to its prompt"

UUID_PATTERN = r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}"
_ID = re.compile(rf"(?<![0-9a-f])(?:{UUID_PATTERN}|[0-9a-f]{{16,64}})(?![0-9a-f])", re.IGNORECASE)
_RANDOM_UUID = re.compile(r"[0-9a-f]{8}-[0-9a-f]{4}-[47][0-9a-f]{3}-[0-9a-f]{4}-[0-9a-f]{12}", re.IGNORECASE)
_SESSION_ID = re.compile(rf"(?:session|thread)[-_]?(?:id)?\W{{1,8}}({UUID_PATTERN})", re.IGNORECASE)
_TIME = re.compile(r"\b1\d{12}\b|\b\d{4}-\d\d-\d\dT[\d:.]+Z")

_OF_A_REQUEST = "request|invocation|correlation|trace"
_OF_A_CLIENT = "session|thread|conversation|turn|window|run|agent|installation|device"
_ANY_LABEL = re.compile(rf"(.*[-_])?(({_OF_A_REQUEST})[-_]?id|idempotency-key)", re.IGNORECASE)
_MODEL_LABEL = re.compile(rf"{_ANY_LABEL.pattern}|(.*[-_])?(({_OF_A_CLIENT})[-_]?id|metadata)", re.IGNORECASE)
_LABEL_FIELDS = ("metadata", "client_metadata", "user", "safety_identifier", "prompt_cache_key")

# Each is tied to the start of a JSON string, so that it cannot match within what a tool printed.
_STAMP = re.compile(
    r'(?<="output":")(?:Chunk ID: \w+\\n)?Wall time: [\d.]+ seconds'  # Codex
    r'|(?<="output":"Exit code: \d\\n)Wall time: [\d.]+ seconds'
    r'|(?<="text":"x-anthropic-billing-header: )[^"\\]*'  # Claude Code
)
# Codex sorts these paths, so their order depends on where the scratch space is.
_ROOTS = re.compile(r"(?<=\\n The writable roots are )`[^\"\\]*`(?=\.\\n</permissions instructions>)")

Mask = Callable[[Request, bytes], tuple[Request, bytes]]


@dataclass
class Unlabelled:
    """A request with a token in place of each made-up value, and those values in order, by their kind."""

    request: Request
    body: bytes
    values: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    sessions: set[str] = field(default_factory=set)

    def take(self, kind: str, pattern: re.Pattern[str], text: str) -> str:
        self.values[kind] += pattern.findall(text)
        return pattern.sub(f"({kind})", text)


def unlabelled(kind: str, request: Request, body: bytes) -> Unlabelled:
    found = Unlabelled(request, body)

    def label(name: str, value: Any) -> Any:
        if isinstance(value, dict):
            return {key: label(key, value[key]) for key in sorted(value)}
        if not isinstance(value, str):
            return value
        if kind != "model":
            return found.take(IDS, _RANDOM_UUID, value)
        found.sessions.update(_SESSION_ID.findall(f"{name}: {value}"))
        return found.take(TIMES, _TIME, found.take(IDS, _ID, value))

    is_label = (_MODEL_LABEL if kind == "model" else _ANY_LABEL).fullmatch
    by_name = sorted(request.headers, key=lambda pair: pair[0].lower())
    headers = [(name, label(name, value) if is_label(name) else value) for name, value in by_name]
    found.request = Request(request.method, request.target, headers)
    if kind == "model" and isinstance(document := parse_exact(body), dict):
        document |= {name: label(name, document[name]) for name in _LABEL_FIELDS if name in document}
        for item in _items_with_own_id(document):
            item["id"] = found.take(IDS, re.compile(UUID_PATTERN), item["id"])
        text = found.take(STAMPS, _STAMP, encode(document, keep_order=True).decode())
        found.values[STAMPS] += _ROOTS.findall(text)
        text = _ROOTS.sub(lambda roots: ", ".join(sorted(set(roots[0].split(", ")))), text)
        if found.sessions:
            text = found.take(IDS, re.compile("|".join(found.sessions)), text)
        found.body = text.encode()
    return found


def _items_with_own_id(document: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Yield the items of a Responses request that bring their content. Any other's id says what is meant."""
    items = document.get("input")
    for item in items if isinstance(items, list) else ():
        if isinstance(item, dict) and isinstance(item.get("id"), str) and item.keys() & {"content", "output", "tools"}:
            yield item


class ClientIds:
    """The pairs so far. `given` is all the text that the program has from its user, then or now."""

    def __init__(self, source: ObjectSource, steps: Sequence[Step], without_volatile: Mask) -> None:
        self._source, self._steps, self._without_volatile = source, steps, without_volatile
        self.given = b""
        self._recorded_for: dict[str, str] = {}
        self._sessions: set[str] = set()

    def fits(self, step: Step, call: Call) -> bool:
        """Return whether the ids of a call that is otherwise the step's can be paired with the step's."""
        olds, news = self._recorded(step).values[IDS], self._asked(call).values[IDS]
        if len(olds) != len(news):
            return False
        recorded_for = dict(self._recorded_for)
        for old, now in zip(olds, news, strict=True):
            if now not in recorded_for and old != now and not self._may_pair(old, now):
                return False
            if recorded_for.setdefault(now, old) != old:
                return False
        return len(set(recorded_for.values())) == len(recorded_for)

    def pair(self, step: Step, call: Call) -> None:
        asked = self._asked(call)
        self._recorded_for.update(zip(asked.values[IDS], self._recorded(step).values[IDS], strict=False))
        self._sessions |= asked.sessions

    def needed(self, step: Step, call: Call) -> list[str]:
        """Return the kinds of value in which the two differ."""
        old, new = self._recorded(step).values, self._asked(call).values
        return [kind for kind in (IDS, TIMES, STAMPS) if old[kind] != new[kind]]

    def as_recorded(self, request: Request, body: bytes) -> tuple[Request, bytes]:
        """Return a request with the recorded id in place of each that is paired."""

        def swapped(text: str) -> str:
            return _ID.sub(lambda found: self._recorded_for.get(found[0], found[0]), text)

        headers = [(name, swapped(value)) for name, value in request.headers]
        return Request(request.method, request.target, headers), swapped(body.decode("latin-1")).encode("latin-1")

    def output_as_recorded(self, output: bytes) -> bytes:
        for session in self._sessions:
            output = output.replace(session.encode(), self._recorded_for.get(session, session).encode())
        return output

    def _recorded(self, step: Step) -> Unlabelled:
        return unlabelled(step.kind, *self._without_volatile(self._source.request(step), self._source.blob(step.input)))

    def _asked(self, call: Call) -> Unlabelled:
        return unlabelled(call.kind, *self._without_volatile(call.request, call.body))

    def _may_pair(self, old: str, now: str) -> bool:
        is_given = old.encode() in self.given or now.encode() in self.given
        return not is_given and self._is_own.get(old, False) and now not in self._is_own

    @cached_property
    def _is_own(self) -> dict[str, bool]:
        """For each id in the recording, whether a request had it before any answer did."""
        is_own: dict[str, bool] = {}
        for step in self._steps:
            for value in self._recorded(step).values[IDS]:
                is_own.setdefault(value, True)
            answer = encode(self._source.response(step)) + self._source.readable_output(step)
            for value in _ID.findall(answer.decode(errors="replace")):
                is_own.setdefault(value, False)
        return is_own
