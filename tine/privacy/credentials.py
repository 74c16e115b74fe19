"""Keeps credentials out of everything that is stored.

A credential is found by where it stands (a variable, header, parameter, flag or field whose name says so), and is then
replaced wherever else it appears. What a model reads or writes is never searched, so prompts stay exact. The
placeholder is also what replay gives the program, so a scrubbed request matches whether or not the real value is set.

A change to what is found makes recordings diverge, so it needs new rules. `first_rules.py` keeps the old ones.
"""

import json
import re
from base64 import urlsafe_b64decode
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from copy import copy
from functools import lru_cache, partial
from typing import TYPE_CHECKING, Any, Self

from msgspec.structs import replace

from tine.objects.exchange import Headers, Request, Response, decoded, header, with_new_body
from tine.objects.model import CURRENT_RULES, FIRST_RULES
from tine.privacy.commands import scrub_command, scrub_input
from tine.privacy.documents import Scrubber, is_json
from tine.privacy.files import may_hold_credentials, scrub_file, scrub_lone_value, without_random_words
from tine.privacy.known_values import PLACEHOLDER as PLACEHOLDER
from tine.privacy.known_values import KnownValues, all_spellings
from tine.privacy.secret_patterns import (
    NAME_PARTS,
    Verdict,
    is_a_known_key,
    is_suggestive,
    judge,
    looks_random,
    names_a_credential,
)
from tine.providers.aws_events import with_text_changed

if TYPE_CHECKING:
    from tine.privacy.redaction import Redactor

_FRAMING = ("content-length", "content-type", "content-encoding", "transfer-encoding", "date", "host")
_PART = rb'(name="([\w.\[\]-]{1,80})"\r\n(?:[\w-]+: [^\r]*\r\n)*\r\n)([^\r]+)(?=\r\n--)'
_FORM = rb"[\w.%\[\]-]++=[^\s;]*+"
_LONE_VALUE = rb'\s*+"?([\w.~+/=-]{16,8192}+)"?\s*'
_SIGNED_JWT = rb"(?<![\w.-])eyJ[\w-]++\.(eyJ[\w-]++)\.(?=[\w-]{16,}+(?!\.))"
_OVERLAP = 1 << 16


class Credentials:
    rules = CURRENT_RULES
    _spellings = staticmethod(all_spellings)

    def __init__(self, environ: Mapping[str, str], secret_variables: Iterable[str] = ()) -> None:
        self.redactor: Redactor | None = None  # It removes personal data wherever a credential would be removed.
        self.known = KnownValues(self._spellings)
        self._declared = frozenset(secret_variables)
        self._scrubber = Scrubber(self.known)
        for name, value in environ.items():
            self.variable(name, value)
            self.known.learn_unsigned(value.encode(errors="surrogatepass"))
        self.known.keep_for_good()

    def copy(self) -> Self:
        """Return credentials that know what these do, and learn on their own."""
        twin = copy(self)
        twin.known, twin._scrubber = KnownValues(self._spellings), copy(self._scrubber)
        twin.known.learn_from(self.known)
        twin._scrubber._known, twin._scrubber.short_secrets = twin.known, {*self._scrubber.short_secrets}
        return twin

    def hide(self, value: str) -> str:
        """Treat the value as a credential from now on, and return its placeholder."""
        return self.known.hide(value)

    def scrub(self, data: bytes) -> bytes:
        """Replace the credentials that are known, and search for no others."""
        data = self.known.replaced(data)
        return self.redactor.scrub(data) if self.redactor else data

    def text(self, text: str) -> str:
        return self.scrub(text.encode(errors="surrogatepass")).decode(errors="surrogatepass")

    def is_secret(self, name: str, value: str) -> bool:
        """Return whether a variable holds a credential and nothing else."""
        if (
            name in self._declared or is_a_known_key(value) or name.endswith("ACCESS_KEY_ID")
        ):  # That one is rotated too.
            return True
        is_cookies = "COOKIE" in name.upper() and "=" in value.rstrip("=")
        is_switch = re.fullmatch(r"[\d.]{1,3}", value)
        return not (is_cookies or is_switch) and judge(name, value.strip(), is_setting=True) is Verdict.CREDENTIAL

    def variable(self, name: str, value: str) -> str:
        if self.is_secret(name, value):
            self._scrubber.short_secrets.add(value)
            return value.replace(value.strip() or value, self.hide(value))
        if self.redactor:
            self.redactor.meet(value, f'"{name}":"')
        if name.upper().endswith("_HEADERS"):  # ANTHROPIC_CUSTOM_HEADERS, OTEL_EXPORTER_OTLP_HEADERS
            pair = r"([\w-]+)(\s*[:=]\s*)([^\n,]+)"
            value = re.sub(pair, lambda found: found[1] + found[2] + self._header(found[1], found[3]), value)
        elif "WEBHOOK" in name.upper() and "://" in value:  # Whoever has its path can post to it.
            value = re.sub(r"(?<=/)[\w-]{16,}(?=/?$)", lambda found: self.hide(found[0]), value)
        elif not re.fullmatch(r"[\d.]*", value):
            value = self._scrubber.field(name, value, is_setting=True)
        if value.lstrip().startswith("{"):
            scrubbed = self.body((), value.encode(errors="surrogatepass"), search_fields=True)
            return scrubbed.decode(errors="surrogatepass")
        if re.match(r"[\w+:]+://", value):
            value = self._scrubber.url(value)
        if " -" in f" {value}":  # It holds a command or its options, as JAVA_OPTS does.
            value = scrub_command([value], self._scrubber)[0]
        return self.text(self._scrubber.text(value, is_settings=True))

    def variable_to_restore(self, name: str, value: str) -> str:
        """As `variable`, but a JWT keeps its claims, which the program may read."""
        scrubbed, plain = self.variable(name, value), value.encode(errors="surrogatepass")
        claims = next(iter(self._claims_to_keep(plain)), "")
        is_whole = claims and value.startswith(claims) and scrubbed.startswith(PLACEHOLDER)
        return claims + scrubbed if is_whole and name not in self._declared else scrubbed

    def command(self, words: Sequence[str]) -> list[str]:
        scrubbed = scrub_command([*map(self.known.in_text, words)], self._scrubber)
        if self.redactor:
            for before, word in zip(("", *scrubbed), scrubbed, strict=False):
                self.redactor.meet(word, f'{before}","')
        return [self.text(word) for word in scrubbed]

    def child_input(self, command: Sequence[str], fed: Any) -> Any:
        """Return what a child process is fed, as text or bytes, without a credential that its command asks for."""
        if isinstance(fed, bytes | bytearray):
            text = scrub_input(command, fed.decode(errors="surrogateescape"), self._scrubber)
            return type(fed)(text.encode(errors="surrogateescape"))
        return scrub_input(command, fed, self._scrubber) if isinstance(fed, str) else fed

    def learn_from_file(self, path: str, content: bytes, *, of_harness: bool = False) -> None:
        """Learn the credentials in a file that the program reads, before it can pass them on.

        All of a harness's folder is read, so there only settings files and key files count.
        """
        if may_hold_credentials(path) or not of_harness:
            self.known.learn_unsigned(content)
            self.search_file(path, content)

    def file(self, path: str, content: bytes) -> bytes:
        return self.body((), self.search_file(path, content), search_fields=False)

    def shape(self, path: str, content: bytes) -> bytes | None:
        """Return a settings file without anything that may be a secret, or None if it is no text."""
        anew = Credentials({})  # These credentials know each JWT already, by a placeholder without its claims.
        anew.known.public_parts = self._claims_to_keep(content)
        return without_random_words(self.body((), anew.search_file(path, content), search_fields=False))

    def model_settings(self, settings: Iterator[tuple[str, str]], body: bytes) -> bytes:
        """Scrub the fields of a model's request that the model does not read, such as a hosted MCP server's token."""
        for name, value in settings:
            clean = self._scrubber.url(value) if "://" in value and " " not in value else value
            if clean == value and is_suggestive(name):
                clean = self._scrubber.field(name, value, is_setting=True)
            if clean != value:
                key, old, new = (json.dumps(text).encode() for text in (name, value, clean))
                for colon in (b":", b": "):  # A value that is too short to be replaced everywhere goes from here.
                    body = body.replace(key + colon + old, key + colon + new)
        return body

    def request(self, request: Request, body: bytes, search_fields: bool) -> tuple[Request, bytes]:
        headers = self._headers(request.headers)
        target = self._url(request.target) if "://" in request.target else self.text(request.target)
        return Request(request.method, target, headers), self.body(headers, body, search_fields)

    def response(self, response: Response, body: bytes, search_fields: bool, name: str = "") -> tuple[Response, bytes]:
        """`name` is that of the step, which may say what an answer of one word is."""
        plain = decoded(response.headers, body)
        self.known.public_parts = self._claims_to_keep(plain) if search_fields else ()
        try:
            response = replace(response, headers=self._headers(response.headers), reason=self.text(response.reason))
            if search_fields:
                scrubbed = self.known.replaced(self._searched(response.headers, plain, name))
            else:
                scrubbed = with_text_changed(plain, self.known.replaced)
        finally:
            self.known.public_parts = ()
        if self.redactor:
            from tine.privacy.redaction import rewritten

            redacted = with_text_changed(scrubbed, partial(self.redactor.answer, response, of_model=not search_fields))
            if redacted != scrubbed:
                return rewritten(response, plain, redacted, plain is not body)
        return (response, body) if scrubbed == plain else with_new_body(response, scrubbed, plain is not body)

    def body(self, headers: Headers, body: bytes, search_fields: bool) -> bytes:
        """Fields are searched in everything but what a model reads or writes."""
        body = self.known.replaced(self._searched(headers, body) if search_fields else body)
        return self.redactor.scrub(body, is_body=True) if self.redactor else body

    def part(self, data: bytes, as_json: bool) -> bytes:
        """Search a part of a body that is too large to hold, or that has not ended yet."""
        return self._searched((), data, as_json=as_json)

    def _claims_to_keep(self, body: bytes) -> set[str]:
        """A program may read the expiry of the token that it is given. Claims can be personal data, though."""
        return set() if self.rules == FIRST_RULES or self.redactor else set(_harmless_claims(body, self.known))

    # Each search begins by replacing what is known. A replay holds those placeholders already, so both judge the same.

    def search_file(self, path: str, content: bytes) -> bytes:
        return scrub_file(path, self.known.replaced(content), self._scrubber)

    def _searched(self, headers: Headers, body: bytes, name: str = "", as_json: bool | None = None) -> bytes:
        body, content_type = self.known.replaced(body), header(headers, "content-type")
        if "multipart/form-data" in content_type:
            body = re.sub(_PART, self._hide_part, body)
        elif content_type and re.fullmatch(_FORM, body):  # Its type is no guide: urllib calls any body a form.
            return self._scrubber.parameters(body.decode("latin-1")).encode("latin-1")
        word = re.fullmatch(_LONE_VALUE, body) if name else None
        if word and looks_random(value := word[1].decode()):
            return body.replace(word[1], scrub_lone_value(name.rpartition("/")[2], value, self._scrubber).encode())
        return self._scrubber.document(body, as_json=as_json)

    def _hide_part(self, found: re.Match[bytes]) -> bytes:
        value = found[3].decode(errors="surrogateescape")
        return found[1] + self._scrubber.field(found[2].decode(), value).encode(errors="surrogateescape")

    def _headers(self, headers: Headers) -> list[tuple[str, str]]:
        hidden = [(name, self._header(name, value)) for name, value in headers]
        values = "\n".join(value for _, value in hidden)
        if not self.redactor and self.text(values) == values:
            return hidden
        return [(name, self._header_text(name, value)) for name, value in hidden]

    def _header_text(self, name: str, value: str) -> str:
        if self.redactor:
            if name.lower() in _FRAMING:  # a user's pattern, such as five digits, must not touch these
                return value
            self.redactor.meet(value, f'["{name}","')
        return self.text(value)

    def _header(self, name: str, value: str) -> str:
        if _is_plain_header(name) and not is_a_known_key(value):
            return value
        lowered = name.lower()
        if lowered in ("cookie", "set-cookie"):
            return self._scrubber.cookies(self.known.in_text(value), only_first=lowered == "set-cookie")
        if lowered in ("location", "referer"):
            return self._url(value)
        if value and (lowered in ("authorization", "proxy-authorization") or names_a_credential(name)):
            return self._scrubber.value(name, value.strip(), Verdict.CREDENTIAL)
        if is_suggestive(name) or is_a_known_key(value):
            return self._scrubber.field(name, self.known.in_text(value), is_setting=True)
        return value

    def _url(self, url: str) -> str:
        return self.text(self._scrubber.url(self.known.in_text(url)))


@lru_cache(maxsize=1024)
def _is_plain_header(name: str) -> bool:
    is_special = name.lower() in ("cookie", "set-cookie", "location", "referer", "authorization", "proxy-authorization")
    return not (is_special or names_a_credential(name) or is_suggestive(name))


def _harmless_claims(body: bytes, known: KnownValues) -> Iterator[str]:
    """Yield the header and the claims of each signed JWT, unless the claims hold a credential themselves."""
    for token in re.finditer(_SIGNED_JWT, body) if b".eyJ" in body else ():
        with suppress(ValueError):
            claims = urlsafe_b64decode(token[1] + b"==")
            if Scrubber(KnownValues(all_spellings)).document(claims) == claims == known.replaced(claims):
                yield token[0].decode()


class StreamScrubber:
    """Scrubs a stream, also where a credential is split between two chunks.

    Fields and personal data are sought in whole lines. A line can be too long to wait for, so the end of each part
    is held back, and is searched again with the next.
    """

    def __init__(self, credentials: Credentials, search_fields: bool = False) -> None:
        self._credentials, self._search_fields = credentials, search_fields
        self._is_json: bool | None = None
        self._held = b""

    def feed(self, chunk: bytes) -> bytes:
        data, known, redactor = self._held + chunk, self._credentials.known, self._credentials.redactor
        if self._search_fields:
            return self._searched(data)
        data = known.replaced(data)
        end = len(data) - known.undecided(data)
        end = data.rfind(b"\n", 0, end) + 1 if redactor else end
        self._held = data[end:]
        return redactor.scrub(data[:end]) if redactor else data[:end]

    def flush(self) -> bytes:
        held, self._held = self._held, b""
        return self._credentials.scrub(self._with_fields_hidden(held) if self._search_fields else held)

    def _searched(self, data: bytes) -> bytes:
        if len(data) > 2 * _OVERLAP:  # The search ends where no bare value can be cut in two.
            earliest = len(data) - _OVERLAP // 2
            end = data.rfind(b"\n", earliest) + 1 or data.rfind(b'"', earliest) + 1 or earliest
            held_back = _OVERLAP
        else:
            end, held_back = data.rfind(b"\n") + 1, 0
            words = re.match(rb"[\w ,.!?]* |", data[end:])[0]  # type: ignore[index]
            end += 0 if any(part in words.lower() for part in NAME_PARTS) else len(words)  # Plain words need not wait.
        clean = self._credentials.known.replaced(self._with_fields_hidden(data[:end]))
        told = max(0, len(clean) - max(held_back, self._credentials.known.undecided(clean)))
        self._held = clean[told:] + data[end:]
        return clean[:told]

    def _with_fields_hidden(self, data: bytes) -> bytes:
        if self._is_json is None and data.strip():
            self._is_json = is_json(data)
        return self._credentials.part(data, bool(self._is_json))
