"""Carries what a request changed into the answer of the nearest recorded one.

A program that asks for 19989 cents must not be told that 1998 were paid. So where the answer repeats a value of the old
request, it gets that of the new one. What the other side computed from the value, such as a balance, stays as it was.
"""

import json
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any
from urllib.parse import parse_qsl, unquote, urlsplit

from tine.engine.call import Call, Reply
from tine.objects.exchange import Request, decoded, header
from tine.objects.model import DECLARED_KINDS

_SQL_LITERAL = re.compile(r"'((?:[^']|'')*)'|(?<![\w$])(-?\d+(?:\.\d+)?)\b")
_DISTINCTIVE = re.compile(r".{3,}|[^\W\d]\d", re.DOTALL)  # A shorter value may be in the answer by chance.
_OF_THE_ANSWER = re.compile(r"(status_?)?(code)?", re.IGNORECASE)  # 200 cents are not the 200 that means success.
_BINARY = re.compile("[\x00-\x08\x0e-\x1f]")
_OF_THE_ENCODING = ("$", "class", "module")
_HAS_ROWS = ("sqlite3", "postgres")


def carried(reply: Reply, recorded: tuple[Request, bytes], call: Call) -> Reply:
    """Return the answer to a recorded request, as it would plainly be for this call."""
    if call.boundary not in _HAS_ROWS and (call.boundary or call.kind not in ("http", *DECLARED_KINDS)):
        return reply  # Other protocols may count their bytes.
    from tine.privacy.redaction import rewritten

    plain = decoded(reply.response.headers, reply.body)
    with suppress(UnicodeError, RecursionError):
        carrier = _Carrier(_arguments(*recorded), _arguments(call.request, call.body))
        document = _parsed(text := plain.decode())
        if isinstance(document, str) and call.kind == "http":
            new = text if _BINARY.search(text) else carrier.in_text(text)
        else:
            changed = carrier.into(document, is_data=call.boundary not in _HAS_ROWS)
            new = text if changed == document else json.dumps(changed, ensure_ascii=text.isascii())
        if new != text:
            response, body = rewritten(reply.response, plain, new.encode(), plain is not reply.body)
            return replace(reply, response=response, body=body)
    return reply


def _arguments(request: Request, body: bytes) -> list[Any]:
    url, text = urlsplit(request.target), body.decode(errors="replace")
    is_form = "x-www-form-urlencoded" in header(request.headers, "content-type") and text[:1] not in "{["
    segments = [*map(unquote, url.path.split("/"))] if url.scheme.startswith("http") else []
    return [segments, dict(parse_qsl(url.query)), dict(parse_qsl(text)) if is_form else _parsed(text)]


def _parsed(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        return text


def _spelled(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, sort_keys=True)


def _name_within(holder: dict[str, Any], key: str, name: str) -> str:
    """A value of a type that JSON lacks, such as a Decimal, keeps the name of its field."""
    return name if "$" in holder and key == "value" else key


def _pairs(old: Any, new: Any, name: str = "") -> Iterator[tuple[str, Any, Any]]:
    """Yield the values that stand at the same place in both requests, each with the name of its field."""
    if isinstance(old, dict) and isinstance(new, dict):
        for key in old.keys() & new.keys():
            yield from _pairs(old[key], new[key], _name_within(old, key, name))
    elif isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        for pair in zip(old, new, strict=True):
            yield from _pairs(*pair, name)
    elif name == "sql" and isinstance(old, str) and isinstance(new, str):  # Some drivers write the values into it.
        if _SQL_LITERAL.sub("?", old) == _SQL_LITERAL.sub("?", new):
            yield from _pairs(_literals(old), _literals(new))
    else:
        yield name, old, new


def _literals(sql: str) -> list[str]:
    return [number or text.replace("''", "'") for text, number in _SQL_LITERAL.findall(sql)]


class _Carrier:
    """A value is carried only if the old one has a single successor: under its own name, or else in all the request."""

    def __init__(self, old: Any, new: Any) -> None:
        successors: dict[tuple[str | None, str], dict[str, Any]] = defaultdict(dict)
        for name, was, now in _pairs(old, new):
            if name:
                successors[name, _spelled(was)][_spelled(now)] = now
            if type(was) in (str, int, float) and _DISTINCTIVE.fullmatch(_spelled(was)):
                successors[None, _spelled(was)][_spelled(now)] = now
        self._new = {place: next(iter(found.values())) for place, found in successors.items() if len(found) == 1}
        words = sorted((re.escape(was) for name, was in self._new if name is None), key=len, reverse=True)
        self._words = re.compile(rf"(?<![\w-])(?<!\d[.,:])({'|'.join(words) or '(?!)'})(?![\w-]|[.,:]\d)")

    def into(self, value: Any, name: str = "", *, is_data: bool) -> Any:
        """Of a database's answer only the rows are data, and not its counts or the types of its columns."""
        is_data = is_data or name == "rows"
        for place in (name, *(() if name and _OF_THE_ANSWER.fullmatch(name) else (None,))) if is_data else ():
            if (place, _spelled(value)) in self._new:
                return _like(value, self._new[place, _spelled(value)])
        if isinstance(value, dict):
            return {
                key: item
                if "$" in value and key in _OF_THE_ENCODING
                else self.into(item, _name_within(value, key, name), is_data=is_data)
                for key, item in value.items()
            }
        if isinstance(value, list):
            return [self.into(item, name, is_data=is_data) for item in value]
        if not (isinstance(value, str) and is_data):
            return value
        if isinstance(inner := _parsed(value), dict | list):  # An MCP tool gives its JSON as text.
            changed = self.into(inner, is_data=True)
            return value if changed == inner else json.dumps(changed, ensure_ascii=False)
        return self.in_text(value)

    def in_text(self, text: str) -> str:
        return self._words.sub(lambda found: _spelled(self._new[None, found[0]]), text)


def _like(old: Any, new: Any) -> Any:
    """Keep the answer's type: a URL or a form spells as text what the answer has as a number."""
    if isinstance(old, str):
        return _spelled(new) if type(new) in (int, float) else new
    return _parsed(new) if isinstance(new, str) else new
