"""Puts the recording's surroundings in place of a replay's in all that a harness sends, and back in a model's answers.

So the steps of a rerun name the same folders as those that it kept, and the model never hears of the scratch space.
"""

import os
import re
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from datetime import date
from pathlib import Path
from typing import NamedTuple

from tine import git
from tine.capture.clock import timezone
from tine.engine.surroundings import COMMIT, DATE, FOLDER, HOME, KERNEL, SPELLINGS, ZONE, whole_word

# A piece of a streamed text or of a tool call's arguments, in any provider's events.
_PIECE = re.compile(rb'^(data:.*?"(?:partial_json|delta|text|arguments|content)": ?")((?:[^"\\]|\\.)*)')
_LINE = re.compile(rb"[^\n]*\n")


class _Swap(NamedTuple):
    kind: str
    other: bytes
    pattern: bytes


def of_the_machine(folder: Path) -> dict[str, str]:
    """Return, by kind, what a harness is apt to tell its model besides its folders."""
    zone = timezone()
    found = {DATE: time.strftime("%Y-%m-%d"), KERNEL: os.uname().release, COMMIT: git.commit(folder)}
    return {kind: value for kind, value in (found | {ZONE: zone if "/" in zone else ""}).items() if value}


class Translation:
    """`used` hears of each kind that had to be translated. Until something is added, nothing is changed."""

    def __init__(self, used: Callable[[str], None]) -> None:
        self._used = used
        self._paths: dict[bytes, _Swap] = {}
        self._in_prompts: dict[bytes, _Swap] = {}
        self._back: dict[bytes, _Swap] = {}

    def add_folder(self, kind: str, here: str, recorded: str, *, both_ways: bool = True) -> None:
        for spell in (*SPELLINGS, _as_one_name):
            new, old = os.fsencode(spell(here)), os.fsencode(spell(recorded))
            self._paths.setdefault(new, _Swap(kind, old, re.escape(new)))
            # A short folder's name is too like any other word once it has lost its slashes.
            if both_ways and recorded != os.sep and (spell is not _as_one_name or (kind == FOLDER and len(old) > 8)):
                self._back.setdefault(old, _Swap(kind, new, _word(old) if kind == HOME else re.escape(old)))

    def add_fact(self, kind: str, here: str, recorded: str, is_meant: Callable[[bytes], bool]) -> None:
        """Translate a value only in a model's requests, and not if the program may mean that very text."""
        for new, old in zip(_forms(kind, here), _forms(kind, recorded), strict=False):
            if new != old and not is_meant(new):
                self._in_prompts[new] = _Swap(kind, old, _word(new))
                if kind == COMMIT:
                    self._back[old] = _Swap(kind, new, _word(old))

    def inward(self, data: bytes, *, to_model: bool = False) -> bytes:
        return _swapped(self._paths | self._in_prompts if to_model else self._paths, data, self._used)

    def outward(self, chunks: Iterator[bytes], is_stream: bool) -> Iterator[bytes]:
        if not self._back:
            return chunks
        return self._across_events(chunks) if is_stream else self._whole(chunks)

    def _whole(self, chunks: Iterator[bytes]) -> Iterator[bytes]:
        held = b""
        for chunk in chunks:
            held += chunk
            if not self._may_go_on(held):
                yield _swapped(self._back, held)
                held = b""
        yield _swapped(self._back, held)

    def _across_events(self, chunks: Iterator[bytes]) -> Iterator[bytes]:
        """A model streams a path in pieces. So lines are held back while their text may be the start of one."""
        held: list[bytes] = []
        rest = text = b""
        for chunk in chunks:
            lines, rest = _LINE.findall(rest + chunk), (rest + chunk).rpartition(b"\n")[2]
            ready = b""
            for line in lines:
                held.append(line)
                piece = _PIECE.match(line)
                text += piece[2] if piece else b""
                is_between = not line.startswith(b"data:") or b'"ping"' in line
                if not ((piece or is_between) and self._may_go_on(text)):
                    ready, held, text = ready + self._joined(held, text), [], b""
            yield ready
        yield self._joined([*held, rest], text)

    def _joined(self, lines: list[bytes], text: bytes) -> bytes:
        pieces = [(n, piece) for n, piece in enumerate(map(_PIECE.match, lines)) if piece]
        swapped = [_swapped(self._back, line) for line in lines]
        whole = _swapped(self._back, text)
        if whole != b"".join(_swapped(self._back, piece[2]) for _, piece in pieces):
            for n, piece in pieces:
                swapped[n], whole = piece[1] + whole + lines[n][piece.end() :], b""
        return b"".join(swapped)

    def _may_go_on(self, text: bytes) -> bool:
        return any(text.endswith(value[:n]) for value in self._back for n in range(1, len(value) + 1))


def _swapped(swaps: dict[bytes, _Swap], data: bytes, used: Callable[[str], None] = lambda kind: None) -> bytes:
    """Replace in one pass, the longest first, since the working folder is often in the home folder."""

    def other(found: re.Match[bytes]) -> bytes:
        used(swaps[found[0]].kind)
        return swaps[found[0]].other

    present = sorted((value for value in swaps if value in data), key=len, reverse=True)
    return re.sub(b"|".join(swaps[value].pattern for value in present), other, data) if present else data


def _forms(kind: str, value: str) -> list[bytes]:
    forms = [value[:length] for length in (64, *range(12, 6, -1))] if kind == COMMIT else [value]
    if kind == DATE:
        with suppress(ValueError):
            day = date.fromisoformat(value)
            forms += [f"{day:%B} {day.day}, {day.year}", f"{day:%a %b %d %Y}", f"{day:%B %Y}"]
    return [os.fsencode(form) for form in forms]


def _word(value: bytes) -> bytes:
    return os.fsencode(whole_word(os.fsdecode(value)))


def _as_one_name(path: str) -> str:
    """Spell a path as a harness does that keeps a folder of state for each project."""
    return re.sub(r"[^a-zA-Z0-9]", "-", path)
