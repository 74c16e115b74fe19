"""The credentials that a run has met, and what stands for each of them wherever else it appears."""

import json
import re
from collections.abc import Callable, Collection
from urllib.parse import quote, quote_plus

from tine.objects.common_bytes import MAX_REMEMBERED, common_start
from tine.objects.ids import digest

PLACEHOLDER = "tine-secret"
IN_LETTERS = "tinesecret0"  # This begins the stand-in for a token that may hold only letters and digits.

_LETTERS = str.maketrans("0123456789abcdef", "abcdefghijklmnop")  # A user's pattern for digits must not match a mark.
_MIN_SEARCHED = 8  # A shorter value, such as the key "EMPTY", would also match ordinary words.
_ORDINARY_WORD = re.compile("[A-Z]?[a-z]{1,13}")  # And so would the password "postgres".
_UNSIGNED_JWT = re.compile(rb"(?<![\w.-])eyJ[\w-]++\.eyJ[\w-]++\.(%b(?:-[a-p]{8})?)" % PLACEHOLDER.encode())
_MAX_LEARNED = 256
_LONG_BODY = 1 << 15


def plain_spellings(value: str) -> list[str]:
    """Return a value as JSON and URLs spell it."""
    plain = value.encode(errors="surrogatepass")
    return [json.dumps(value)[1:-1], quote(plain, ""), quote_plus(plain)]


def all_spellings(value: str) -> list[str]:
    """Add the spellings of JSON within JSON, of PHP's and Go's JSON, of XML and of a URL's path."""
    in_json, in_path = json.dumps(value)[1:-1], quote(value.encode(errors="surrogatepass"))
    in_go = in_json.replace("&", r"\u0026").replace("<", r"\u003c").replace(">", r"\u003e")
    in_xml = value.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    return [*plain_spellings(value), json.dumps(in_json)[1:-1], in_json.replace("/", r"\/"), in_go, in_xml, in_path]


def marked(value: str) -> str:
    """Return the placeholder that holds 32 bits of a value's hash."""
    letters = digest("key", b"doubtful ", value.encode(errors="surrogatepass")).hex()[:8].translate(_LETTERS)
    return f"{PLACEHOLDER}-{letters}"


def _in_json(text: str) -> list[bytes]:
    once = json.dumps(text)[1:-1]
    return [once.encode(), json.dumps(once)[1:-1].encode()]


class KnownValues:
    def __init__(self, spell: Callable[[str], list[str]]) -> None:
        self.revision = 0  # It rises with each credential that is learned.
        self._spell = spell
        self._permanent: dict[bytes, bytes] = {}
        self._learned: dict[bytes, bytes] = {}
        self._sorted: list[tuple[bytes, bytes]] | None = None
        self._last_clean = -1, b""
        self.public_parts: Collection[str] = ()  # A JWT that starts with one of these loses only its signature.

    def hide(self, value: str) -> str:
        """Treat the value as a credential from now on, and return its placeholder."""
        placeholder = self._public_part(value) + PLACEHOLDER
        self._learn(value.strip(), placeholder)
        return placeholder

    def mark(self, value: str) -> str:
        """Hide a value that may be data. Its placeholder holds 32 bits of its hash, so two such values still differ."""
        plain = value.encode(errors="surrogatepass")
        if known := self._permanent.get(plain) or self._learned.get(plain):
            return known.decode()
        if PLACEHOLDER in value or value.startswith(IN_LETTERS) or not _is_searchable(value):
            return value
        placeholder = self._public_part(value) + marked(value)
        self._learn(value, placeholder)
        return placeholder

    def hide_as(self, value: str, stand_in: str) -> None:
        """Treat the value as a credential from now on, with a placeholder of its own."""
        if value != stand_in:
            self._learn(value, stand_in)

    def hide_in_place(self, value: str, found: bytes, scrubbed: bytes) -> None:
        """Know a value that is too short to be searched for by the text around it, as in `PASSWORD=postgres`.

        A program may pass that text on to a model, and a replay then passes on the placeholder.
        """
        if not _is_searchable(value) and PLACEHOLDER not in value and found not in self._learned:
            old, new = (_in_json(text.decode(errors="replace")) for text in (found, scrubbed))
            self._add(dict(zip([found, *old], [scrubbed, *new], strict=True)))

    def learn_unsigned(self, given: bytes) -> None:
        """Know each JWT that a replay is given without its signature by the placeholder that the whole one had."""
        if b".eyJ" in given:
            self._add({found[0]: found[1] for found in _UNSIGNED_JWT.finditer(given)})

    def learn_from(self, other: "KnownValues") -> None:
        if other._learned or not other._permanent.items() <= self._permanent.items():
            self._permanent |= other._permanent
            self._add(other._learned)

    def keep_for_good(self) -> None:
        """Never forget the values so far. Of later ones only the last are kept, since some change with each request."""
        self._permanent, self._learned = self._permanent | self._learned, {}

    def replaced(self, data: bytes) -> bytes:
        """A request repeats the one before it, so the start that it shares with the last clean one is not searched."""
        revision, (searched_at, clean), given = self.revision, self._last_clean, data
        is_long = _LONG_BODY < len(data) <= MAX_REMEMBERED
        known = common_start(clean, data) if is_long and searched_at == revision else 0
        for spelling, placeholder in self._longest_first():
            if data.find(spelling, max(0, known - len(spelling))) >= 0 and not self._is_syntax(spelling, data):
                data, known = data.replace(spelling, placeholder), 0
        if is_long and data is given:
            self._last_clean = revision, bytes(data)
        return data

    def in_text(self, text: str) -> str:
        return self.replaced(text.encode(errors="surrogatepass")).decode(errors="surrogatepass")

    def undecided(self, data: bytes) -> int:
        """Return how many bytes at the end of a stream's chunk might be the start of a credential."""
        longest = 0
        for spelling, _ in self._longest_first():
            at = data.find(spelling[0], max(0, len(data) - len(spelling) + 1))
            while at >= 0 and not spelling.startswith(data[at:]):
                at = data.find(spelling[0], at + 1)
            longest = max(longest, len(data) - at if at >= 0 else 0)
        return longest

    def _is_syntax(self, spelling: bytes, data: bytes) -> bool:
        """In JSON a bare quote at a value's edge is a delimiter, and the value itself stands there escaped."""
        has_bare_quote = spelling.startswith(b'"') or (spelling.endswith(b'"') and not spelling.endswith(b'\\"'))
        if not has_bare_quote or self._spell is plain_spellings:  # The first rules replaced it all the same.
            return False
        try:
            return isinstance(json.loads(data), dict | list)
        except (ValueError, RecursionError):
            return False

    def _public_part(self, value: str) -> str:
        start = value[: value.rfind(".") + 1]
        return start if start in self.public_parts else ""

    def _learn(self, value: str, placeholder: str) -> None:
        plain = value.encode(errors="surrogatepass")
        is_known = plain in self._permanent or plain in self._learned
        if _is_searchable(value) and PLACEHOLDER not in value and not is_known:
            spellings = (spelling.encode(errors="surrogatepass") for spelling in self._spell(value))
            self._add(dict.fromkeys([plain, *spellings], placeholder.encode()))

    def _add(self, replacements: dict[bytes, bytes]) -> None:
        self._learned |= replacements
        while len(self._learned) > _MAX_LEARNED:
            del self._learned[next(iter(self._learned))]
        self._sorted = None
        self.revision += 1

    def _longest_first(self) -> list[tuple[bytes, bytes]]:
        if self._sorted is None:
            self._sorted = sorted((self._learned | self._permanent).items(), key=lambda pair: (-len(pair[0]), pair[0]))
        return self._sorted


def _is_searchable(value: str) -> bool:
    return len(value) >= _MIN_SEARCHED and not _ORDINARY_WORD.fullmatch(value)
