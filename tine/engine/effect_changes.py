"""How two runs differ in what they do to the world and in what they return, field by field."""

import json
import re
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, Self
from urllib.parse import parse_qs

from tine.engine.call import endpoint_of
from tine.engine.loose_keys import Volatile
from tine.history.contents import decode_json, plain_json
from tine.objects.exchange import Request, decoded, header
from tine.objects.ids import Id
from tine.objects.keys import canonical_headers, input_key, json_document, without_boundary

ENDING = ("result", "exit code", "exception")
_ORDER = "order of effects"


@dataclass(frozen=True)
class Difference:
    """One changed value: in a `field` of the effect that is named `where`, or of the result, with both its values.

    A whole effect may be `added` or `dropped`, and then its arguments are the one value. A field that one side lacks
    is None there. `turn` counts from 1 in a session, and `may_vary` is true if the user has let this field differ.
    """

    where: str
    field: str
    old: Any
    new: Any
    kind: Literal["changed", "added", "dropped"] = "changed"
    turn: int | None = None
    may_vary: bool = False


@dataclass(frozen=True)
class Effect:
    kind: str
    name: str
    request: Request
    body: bytes
    lane: str = ""

    @classmethod
    def of(cls, kind: str, name: str, request: Request, body: bytes, volatile: Volatile, lane: str = "") -> Self:
        """Leave out the text that may differ, such as the working folder."""
        masked, body = volatile.without(request, body)
        headers = [(name, line.removeprefix(f"{name.lower()}: ")) for name, line in masked.headers]
        return cls(kind, volatile.masked(name), Request(masked.method, masked.target, headers), body, lane)

    @cached_property
    def key(self) -> Id:
        return input_key(self.kind, self.request, self.body, json_document(self.request, self.body))

    @cached_property
    def arguments(self) -> dict[str, Any]:
        """The fields of its body, by the names that a user would give them."""
        headers = self.request.headers
        body = decoded(headers, without_boundary(self.request, self.body))
        found = plain_json(body)
        if isinstance(found, str) and "=" in found and "x-www-form-urlencoded" in header(headers, "content-type"):
            return _form(found)
        if header(headers, "via") == "sqlite3" and isinstance(found, list) and found:
            return {"sql": found[0], "parameters": found[1] if len(found) == 2 else found[1:]}
        if isinstance(found, list) and len(found) == 1 and isinstance(found[0], dict) and "sql" in found[0]:
            return found[0]
        return found if isinstance(found, dict) else {"body": found} if body else {}

    @property
    def head(self) -> dict[str, Any]:
        target, _, query = self.request.target.partition("?")
        headers = defaultdict(list)
        for name, value in canonical_headers(self.request):
            headers[name].append(value)
        return {"target": target, "query": _form(query), "header": {n: ", ".join(v) for n, v in headers.items()}}


# Effects are paired by the first of these in which they agree.
_LIKENESSES: tuple[Callable[[Effect], object], ...] = (
    lambda effect: effect.key,
    lambda effect: (effect.name, str(effect.arguments.get("sql"))),
    lambda effect: (effect.kind, endpoint_of(effect.name), _table(effect)),
)


def effect_changes(old: Sequence[Effect], new: Sequence[Effect]) -> list[Difference]:
    partners: dict[int, int] = {}
    for likeness in _LIKENESSES:
        waiting: dict[object, deque[int]] = defaultdict(deque)
        for n in sorted(set(range(len(old))).difference(partners.values())):
            waiting[likeness(old[n])].append(n)
        for n, effect in enumerate(new):
            if n not in partners and (alike := waiting[likeness(effect)]):
                partners[n] = alike.popleft()
    found: list[Difference] = []
    for n, effect in enumerate(new):
        added = Difference(effect.name, "", None, effect.arguments, "added")
        found += _of_pair(old[partners[n]], effect) if n in partners else [added]
    dropped = (old[n] for n in sorted(set(range(len(old))).difference(partners.values())))
    found += (Difference(effect.name, "", effect.arguments, None, "dropped") for effect in dropped)
    lanes = defaultdict(list)  # Effects of different lanes have no order.
    for n, was in sorted(partners.items()):
        lanes[old[was].lane, new[n].lane].append(was)
    for order in lanes.values():
        if moved := [(a, b) for a, b in zip(sorted(order), order, strict=True) if a != b]:
            before, after = ([{old[n].name: old[n].arguments} for n in side] for side in zip(*moved, strict=True))
            found.append(Difference(_ORDER, "", before, after))
    return found


def ending_changes(old: dict[str, Any], new: dict[str, Any]) -> list[Difference]:
    """Compare two readable outcomes. What a program prints is left out, and a declared outcome has its own place."""
    pairs = {where: [_readable(side[where.replace(" ", "_")]) for side in (old, new)] for where in ENDING}
    return [change for where, pair in pairs.items() for change in _fields(where, "", *pair)]


def _of_pair(old: Effect, new: Effect) -> list[Difference]:
    if old.key == new.key:
        return []
    found = [*_fields(old.name, "", old.head, new.head), *_fields(old.name, "", old.arguments, new.arguments)]
    # Reading can hide a difference, as in the last digits of a long number.
    sent = (f"{side.request.target} {side.body.decode(errors='backslashreplace')}" for side in (old, new))
    return found or [Difference(old.name, "", next(sent), next(sent))]


def _fields(where: str, path: str, old: Any, new: Any) -> Iterator[Difference]:
    if json.dumps(old, sort_keys=True) == json.dumps(new, sort_keys=True):
        return
    found: list[Difference] = []
    if isinstance(old, dict) and isinstance(new, dict):
        for key in old | new:
            found += _fields(where, f"{path}.{key}" if path else key, old.get(key), new.get(key))
    elif isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        for n, pair in enumerate(zip(old, new, strict=True)):
            found += _fields(where, f"{path}[{n}]", *pair)
    yield from found or [Difference(where, path, old, new)]


def _readable(result: Any) -> Any:
    """Give a service's response named headers, and read the JSON in its body."""
    if not (isinstance(result, dict) and result.keys() == {"status", "headers", "body"}):
        return result
    headers, body = result["headers"], result["body"]
    if not (isinstance(headers, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in headers)):
        return result
    named = {str(name): ", ".join(str(v) for n, v in headers if n == name) for name, _ in headers}
    named.pop("content-length", None)
    return {"status": result["status"], "headers": named, "body": decode_json(body) if isinstance(body, str) else body}


def _form(text: str) -> dict[str, Any]:
    fields = parse_qs(text, keep_blank_values=True, errors="backslashreplace")
    return {name: values[0] if len(values) == 1 else values for name, values in fields.items()}


def _table(effect: Effect) -> str:
    named = re.search(r"\b(?:into|update|from)\s+(\S+)", str(effect.arguments.get("sql", "")), re.IGNORECASE)
    return named[1] if named else ""
