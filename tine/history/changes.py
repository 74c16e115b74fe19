"""Differences between two values, down to the word. Only what is the same is ever shortened."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any, Literal

from tine.history.alignment import changed_pairs, opcodes
from tine.history.contents import plain_json
from tine.objects.common_bytes import common_items
from tine.objects.exchange import Request
from tine.objects.keys import canonical_headers, without_boundary

Part = tuple[Literal["same", "removed", "added"], str]

_CONTEXT = 60
_WORDS = re.compile(r"\w+(?:[-.]\w+)*|\s+|[^\w\s]")
_LINES = re.compile(r"[^\n.]*[\n.]|[^\n.]+")
ABSENT: Any = object()
MARKS = {"same": ("", ""), "removed": ("[-", "-]"), "added": ("{+", "+}")}


@dataclass(frozen=True)
class Change:
    """A change is the difference at one path of a value. Each part of its text is the same, removed or added."""

    path: str
    parts: Sequence[Part]

    def without(self, left_out: Literal["removed", "added"]) -> str:
        """Return the text of one side."""
        return "".join(text for op, text in self.parts if op != left_out)

    def __str__(self) -> str:
        return "".join(MARKS[op][0] + text + MARKS[op][1] for op, text in self.parts)


def request_changes(old: tuple[Request, bytes], new: tuple[Request, bytes]) -> list[Change]:
    """Compare two requests, leaving out what their keys leave out."""
    bodies = [plain_json(without_boundary(*side)) for side in (old, new)]
    return [*head_changes(old[0], new[0]), *changes("" if isinstance(bodies[0], dict) else "body", *bodies)]


def head_changes(old: Request, new: Request) -> Iterator[Change]:
    yield from changes("target", f"{old.method} {old.target}", f"{new.method} {new.target}")
    yield from changes("header", _joined(old), _joined(new))


def _joined(request: Request) -> dict[str, str]:
    joined: dict[str, str] = {}
    for name, value in canonical_headers(request):
        joined[name] = f"{joined[name]}, {value}" if name in joined else value
    return joined


def changes(path: str, old: Any, new: Any) -> Iterator[Change]:
    if isinstance(old, dict) and isinstance(new, dict):
        for key in old | new:
            yield from changes(f"{path}.{key}".removeprefix("."), old.get(key, ABSENT), new.get(key, ABSENT))
    elif isinstance(old, list) and isinstance(new, list):
        for n, a, b in changed_pairs([*map(_json, old)], [*map(_json, new)]):
            yield from changes(f"{path}[{n}]", ABSENT if a is None else old[a], ABSENT if b is None else new[b])
    elif isinstance(old, str) and isinstance(new, str):
        if old != new:
            yield Change(path, _binary_diff(old, new) if "\0" in old and "\0" in new else word_diff(old, new))
    elif _json(old) != _json(new):
        sides: list[Part] = [("removed", _json(old)), ("added", _json(new))]
        yield Change(path, [side for side in sides if side[1]])


def _json(value: Any) -> str:
    return "" if value is ABSENT else json.dumps(value, sort_keys=True, ensure_ascii=False)


def word_diff(old: str, new: str) -> list[Part]:
    found = _parts(old, new, (_LINES, _WORDS) if len(old) + len(new) > 2000 else (_WORDS,))
    stretches = [list(group) for _, group in groupby((p for p in found if p[1]), key=lambda part: part[0] == "same")]
    parts: list[Part] = []
    removed = added = ""
    for n, stretch in enumerate(stretches):
        text = "".join(text for _, text in stretch)
        # A lone space between two changes reads better as part of one.
        if stretch[0][0] != "same" or (text == " " and 0 < n < len(stretches) - 1):
            removed += "".join(text for op, text in stretch if op != "added")
            added += "".join(text for op, text in stretch if op != "removed")
        else:
            parts += ("removed", removed), ("added", added), ("same", text)
            removed = added = ""
    parts += ("removed", removed), ("added", added)
    parts = [part for part in parts if part[1]]
    last = len(parts) - 1
    return [(op, _shortened(text, n > 0, n < last) if op == "same" else text) for n, (op, text) in enumerate(parts)]


def _binary_diff(old: str, new: str) -> list[Part]:
    same = common_items(old, new)
    removed, added = old[same : same + _CONTEXT], new[same : same + _CONTEXT]
    return [("same", "binary data, from the first difference: "), ("removed", removed), ("added", added)]


def _parts(old: str, new: str, splitters: Sequence[re.Pattern[str]]) -> Iterator[Part]:
    if not (splitters and old and new):
        yield "removed", old
        yield "added", new
        return
    a, b = splitters[0].findall(old), splitters[0].findall(new)
    for op, a0, a1, b0, b1 in opcodes(a, b):
        if op == "equal":
            yield "same", "".join(a[a0:a1])
        else:
            yield from _parts("".join(a[a0:a1]), "".join(b[b0:b1]), splitters[1:])


def _shortened(text: str, keep_start: bool, keep_end: bool) -> str:
    start, end = text[:_CONTEXT] if keep_start else "", text[-_CONTEXT:] if keep_end else ""
    return text if len(text) <= len(start) + len(end) + 10 else f"{start}…{end}"
