"""Replaces personal data by numbered placeholders, before anything is written.

A recording numbers values as it meets them. A replay meets fewer, since answers bring placeholders, so it cannot count.
It looks for the place where the record has a placeholder among the same words, and takes that one.
"""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import accumulate
from typing import Any
from urllib.parse import quote

from msgspec.structs import replace

from tine.errors import InputError
from tine.objects.common_bytes import common_items
from tine.objects.exchange import Response, header, split, with_new_body, without
from tine.privacy.detectors import Detector, Span, checked_rules
from tine.privacy.placeholders import KINDS, OTHER, PLACEHOLDER, placeholder, placeholders_in
from tine.privacy.spans import Finder

Expected = Callable[[], Iterable[tuple[bytes, bool]]]  # recorded texts still to come, and whether one is due next

_CONTEXT = 200
_EDGE = "\0\0"  # the start and the end of a body are context too
_SURE = 4  # This many characters in common are not a coincidence.
_DIGESTS = ("etag", "content-md5", "digest", "content-digest", "repr-digest", "x-goog-hash")
_NEEDS_ESCAPING = re.compile(r'["\\\x00-\x1f]')
Replacements = Callable[[str], list[tuple[int, int, str]]]
_Slot = tuple[Any, Any]  # a container, and the key of a string in it

_EVENT = re.compile(r'^(?:data: ?)?([{"][^\r\n]*)', re.MULTILINE)
_CARRIES_TEXT = re.compile(
    "content|text|delta|arguments|partial_json|thinking|reasoning(_content)?|refusal|transcript|response|token|chunk"
    "|input|tool_plan"
)
_TELLS_APART = ("index", "output_index", "content_index", "summary_index", "contentBlockIndex", "type", "thought")


def _refuse(error: BaseException) -> None:
    hint = "it takes a text and returns a list of the personal values in it"
    raise InputError(f"the redaction hook failed: {type(error).__name__}: {error}", hint) from error


def redact(text: str, rules: Iterable[str] | str = KINDS) -> str:
    """Return a text with personal data replaced by marks such as `[email removed]`, which an audit reports.

    A rule is "email", "phone", "card", "key", "re:PATTERN" or "hook:MODULE:FUNCTION".
    """
    listed = checked_rules(rules)
    spans = Finder(Detector(listed), _refuse).spans(text)
    marks = [(span.start, span.end, f"{span.quote}[{span.kind} removed]{span.quote}") for span in spans]
    kinds = {rule if rule in KINDS else OTHER for rule in listed}
    return PLACEHOLDER.sub(
        lambda found: f"[{found[1]} removed]" if found[1] in kinds else found[0], spliced(text, marks)
    )


class Redactor:
    def __init__(
        self,
        rules: Sequence[str],
        counts: Mapping[str, int] | None = None,
        expected: Expected | None = None,
        hook_failed: Callable[[BaseException], None] = _refuse,
    ) -> None:
        """`counts` and `expected` come from the run that is being replayed."""
        self.rules, self.counts = checked_rules(rules), Counter(counts or {})
        self.bound: dict[str, str] = {}  # the real values that are known to belong to recorded placeholders
        self._finder, self._expected = Finder(Detector(self.rules), hook_failed), expected
        self._placeholders: dict[str, str] = {}
        self._guessed: dict[str, str] = {}  # for values that were met with too few words around them
        self._served: set[str] = set()

    def scrub(self, data: bytes, is_body: bool = False) -> bytes:
        text = data.decode(errors="surrogateescape")
        found = self._replacements(text, outgoing=True, before=_EDGE if is_body else "")
        return spliced(text, found).encode(errors="surrogateescape") if found else data

    def meet(self, value: str, before: str) -> None:
        """Match the values in a header, variable or argument to the record. `before` is the text before it there."""
        if self._expected:
            self._replacements(value, outgoing=True, before=before)

    def answer(self, response: Response, body: bytes, of_model: bool) -> bytes:
        """Redact a response. Lines of JSON may be separate records, so each is searched before they are joined."""

        def find(text: str) -> list[tuple[int, int, str]]:
            return self._replacements(text, outgoing=False)

        text = body.decode(errors="surrogateescape")
        if of_model or "event-stream" in header(response.headers, "content-type"):
            text = rejoined(text, find, may_be_array=of_model)
            text = spliced(text, find(text))
        else:
            text = rejoined(spliced(text, find(text)), find, may_be_array=False)
        return text.encode(errors="surrogateescape")

    def restored(self, body: bytes) -> bytes:
        """Put back into a recorded answer the real values that the program has sent, since it may compare them."""

        def real(found: re.Match[str]) -> str:
            value = self.bound.get(placeholder(found[1], int(found[2])))
            if not value or _NEEDS_ESCAPING.search(value):
                return found[0]
            return quote(value, "", errors="surrogatepass") if "%40" in found[0] else value

        held = placeholders_in(body)
        self._served.update(held)
        if self.bound.keys().isdisjoint(held):
            return body
        return PLACEHOLDER.sub(real, body.decode(errors="surrogateescape")).encode(errors="surrogateescape")

    def _replacements(self, text: str, outgoing: bool, before: str = "") -> list[tuple[int, int, str]]:
        found, at = [], 0
        for span in self._finder.spans(text):
            before = (before + text[max(at, span.start - _CONTEXT) : span.start])[-_CONTEXT:]
            if span.value not in self._placeholders and outgoing and self._expected:
                self._bind(span, before + span.quote, span.quote + text[span.end : span.end + _CONTEXT] + _EDGE)
            mark = self._placeholders.get(span.value) or self._guessed.get(span.value) or self._fresh(span)
            mark = span.quote + (mark.replace("@", "%40") if span.in_url else mark) + span.quote
            found.append((span.start, span.end, mark))
            before, at = before + mark, span.end
        return found

    def _fresh(self, span: Span) -> str:
        self.counts[span.kind] += 1
        return self._placeholders.setdefault(span.value, placeholder(span.kind, self.counts[span.kind]))

    def _bind(self, span: Span, before: str, after: str) -> None:
        guessed = {mark for value, mark in self._guessed.items() if value != span.value}
        ranked = (
            (fit, mark not in self._served, mark not in guessed, due and fit > 0, -number, mark)
            for mark, number, fit, due in self._candidates(span.kind, before, after)
        )
        if (best := max(ranked, default=None)) and best[0] >= _SURE:
            self._placeholders[span.value], self.bound[best[-1]] = best[-1], span.value
        elif best:
            self._guessed[span.value] = best[-1]

    def _candidates(self, kind: str, before: str, after: str) -> Iterator[tuple[str, int, int, bool]]:
        """Yield each unmatched placeholder still to come, with how many of the characters around it are the same."""
        for data, due in self._expected() if self._expected else ():
            text = _EDGE + data.decode(errors="surrogateescape") + _EDGE
            for found in PLACEHOLDER.finditer(text):
                if found[1] == kind and (mark := placeholder(kind, int(found[2]))) not in self.bound:
                    left = text[max(0, found.start() - _CONTEXT) : found.start()]
                    right = text[found.end() : found.end() + _CONTEXT]
                    fit = common_items(left[::-1], before[::-1]) + common_items(right, after)
                    yield mark, int(found[2]), fit, due


def rewritten(response: Response, old: bytes, new: bytes, was_encoded: bool) -> tuple[Response, bytes]:
    """Replace a body, and leave no digest or length of the old one. Chunks end at the same lines as before."""
    sizes, at = [], 0
    for chunk in () if was_encoded else split(old, response.chunks)[:-1]:
        start = at
        for _ in range(chunk.count(b"\n")):
            at = new.find(b"\n", at) + 1 or len(new)
        sizes += [at - start] if at > start else []
    head = replace(response, headers=without(response.headers, *_DIGESTS), chunks=sizes)
    return with_new_body(head, new, was_encoded)


def rejoined(body: str, replacements: Replacements, may_be_array: bool) -> str:
    """Join a stream's events into the texts that they carry, so that a value split between them is replaced too.

    The body is server-sent events, JSON lines or an array. A replacement goes into the event where its value began.
    """
    places = [(0, len(body))] if may_be_array and body.startswith("[") else [e.span(1) for e in _EVENT.finditer(body)]
    if len(places) < 2 and not may_be_array:
        return body
    events = [_parsed(body[start:end]) for start, end in places]
    channels: dict[tuple[Any, ...], list[tuple[int, _Slot]]] = defaultdict(list)
    for n in range(len(events)):
        for path, place in _strings(events, n, ()):
            channels[path].append((n, place))
    changed: set[int] = set()
    for channel in channels.values():
        pieces = [holder[key] for _, (holder, key) in channel]
        if len(pieces) > 1 and (found := replacements("".join(pieces))):
            for (n, (holder, key)), piece in zip(channel, _replaced(pieces, found), strict=True):
                if piece != holder[key]:
                    holder[key] = piece
                    changed.add(n)
    return spliced(body, [(*places[n], json.dumps(events[n], separators=(",", ":"))) for n in sorted(changed)])


def spliced(text: str, replacements: Iterable[tuple[int, int, str]]) -> str:
    parts: list[str] = []
    at = 0
    for start, end, replacement in replacements:
        parts += text[at:start], replacement
        at = end
    return "".join([*parts, text[at:]])


def _parsed(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None


def _strings(holder: Any, key: Any, path: tuple[Any, ...]) -> Iterator[tuple[tuple[Any, ...], _Slot]]:
    value = holder[key]
    if isinstance(value, str) and (not path or _CARRIES_TEXT.fullmatch(path[-1])):
        yield path, (holder, key)
    elif isinstance(value, list) and len(path) < 24:
        for n in range(len(value)):
            yield from _strings(value, n, (*path, ""))
    elif isinstance(value, dict) and len(path) < 24:
        which = repr([value.get(name) for name in _TELLS_APART])
        for name in value:
            yield from _strings(value, name, (*path, which, name))


def _replaced(pieces: list[str], found: list[tuple[int, int, str]]) -> Iterator[str]:
    whole, pending, at = "".join(pieces), found[::-1], 0
    for end in accumulate(map(len, pieces)):
        piece = ""
        while pending and pending[-1][0] < end:
            start, after, replacement = pending.pop()
            piece, at = piece + whole[at:start] + replacement, after
        yield piece + whole[at:end]
        at = max(at, end)
