"""The credentials of a service's callers. None is stored, and each leaves a stand-in that the service can still parse.

A signed token keeps what it says, and loses its signature. Any other becomes a placeholder with 32 bits of its hash, so
that two callers stay apart, and a wrong key stays wrong.
"""

import hashlib
import re
import zlib
from base64 import b64decode, b64encode, urlsafe_b64encode
from collections.abc import Iterable
from contextlib import suppress
from urllib.parse import unquote_plus

from tine.objects.exchange import Headers, Request
from tine.privacy.credentials import PLACEHOLDER, Credentials
from tine.privacy.known_values import IN_LETTERS, marked
from tine.privacy.secret_patterns import Verdict, judge, judge_cookie

_COOKIE = r'([^=;\s]++)=("?)([^;"]+)'
_MARKED = rf"{PLACEHOLDER}-[a-p]{{8}}"
# Django refuses a token of another length, or with other characters.
_CSRF = rb'(?i)csrf[\w-]{0,32}(?:=|"?: ?"?|" value="|"\r\n\r\n)([a-z0-9]{64}|[a-z0-9]{32})\b'


def caller_headers(credentials: Credentials, headers: Headers) -> list[tuple[str, str]]:
    """Return a request's headers as they are stored, and learn the credentials in them."""
    learn_csrf_tokens(credentials, "\n".join(f"{name}: {value}" for name, value in headers).encode(errors="replace"))
    return [(name, _header(credentials, name, value)) for name, value in headers]


def caller_url(credentials: Credentials, url: str) -> str:
    """Return a request's path and query as they are stored. A `code` beside a `state` is that of an OAuth sign-in."""

    def code(found: re.Match[str]) -> str:
        return _stand_in(credentials, unquote_plus(found[0]))

    if re.search(r"[?&]state=[^&]{8}", url):
        url = re.sub(r"(?<=[?&]code=)[^&]{12,}", code, url)
    return credentials.request(Request("", f"http://-{url}"), b"", False)[0].target.removeprefix("http://-")


def learn_csrf_tokens(credentials: Credentials, data: bytes) -> None:
    for token in re.findall(_CSRF, data):
        credentials.known.hide_as(token.decode(), IN_LETTERS.ljust(len(token), "0"))


def without_issued_cookies(credentials: Credentials, headers: Headers) -> list[tuple[str, str]]:
    """A replay signs its cookies with another key, so none is compared that may be a credential."""

    def hide(found: re.Match[str]) -> str:
        is_data = judge_cookie(found[1], found[3]) is Verdict.DATA
        return found[0] if is_data else f"{found[1]}={found[2]}{credentials.hide(found[3])}"

    return [(n, re.sub(_COOKIE, hide, value, count=1) if n.lower() == "set-cookie" else value) for n, value in headers]


def with_known_credentials(text: str, variable: str | None, candidates: Iterable[str]) -> str:
    """Put back what this machine has itself: the value of a variable, or one of the `candidates`."""
    if variable:
        text = re.sub(rf"{PLACEHOLDER}(?!-)", lambda _: variable, text)
    if re.search(_MARKED, text):
        by_mark = {marked(candidate): candidate for candidate in candidates}
        text = re.sub(_MARKED, lambda found: by_mark.get(found[0], found[0]), text)
    return text


def _header(credentials: Credentials, name: str, value: str) -> str:
    def cookie(found: re.Match[str]) -> str:
        is_data = judge_cookie(found[1], found[3]) is Verdict.DATA
        return found[0] if is_data else f"{found[1]}={found[2]}{_stand_in(credentials, found[3])}"

    scheme, _, token = value.strip().rpartition(" ")
    if name.lower() == "cookie":
        return credentials.text(re.sub(_COOKIE, cookie, value))
    if scheme.lower() == "basic" and (basic := _basic(credentials, token)):
        return f"{scheme} {basic}"
    is_credential = name.lower().endswith("authorization") or judge(name, token, is_setting=True) is not Verdict.DATA
    if token and is_credential and re.fullmatch(r"[\w-]*", scheme):
        return f"{scheme} {_stand_in(credentials, token)}".lstrip()
    [(_, scrubbed)] = credentials.request(Request("", "", [(name, value)]), b"", search_fields=False)[0].headers
    return scrubbed


def _basic(credentials: Credentials, token: str) -> str | None:
    """A password can be guessed from its hash, so it gets the plain placeholder. Without one, the user is a key."""
    with suppress(ValueError):
        user, _, password = b64decode(token, validate=True).decode().partition(":")
        plain = f"{credentials.text(user)}:{credentials.hide(password)}" if password else f"{credentials.hide(user)}:"
        credentials.known.hide_as(token, stand_in := b64encode(plain.encode()).decode())
        return stand_in
    return None


def _stand_in(credentials: Credentials, token: str) -> str:
    known = credentials.known.in_text(token)
    if PLACEHOLDER in token or known == PLACEHOLDER or known.startswith(IN_LETTERS):
        return known
    # A signature of the request, as a webhook has, keeps its labels and its time.
    labelled = re.sub(r"(?<==)[0-9a-f]{32,}\b", PLACEHOLDER, token) if re.match(r"\w{1,6}=\w", token) else token
    stand_in = _unsigned(credentials, token) or (labelled if labelled != token else marked(token))
    credentials.known.hide_as(token, stand_in)
    for digest in (hashlib.sha256, hashlib.sha512):  # A database often holds only the hash of a token.
        credentials.known.hide_as(*(digest(text.encode(errors="replace")).hexdigest() for text in (token, stand_in)))
    return stand_in


def _unsigned(credentials: Credentials, token: str) -> str | None:
    """Return a JWT or a signed cookie without its signature, and without the credentials in what it says."""
    *parts, signature = re.split("([.:])", token)
    said = [_document(part) for part in parts]
    if len(signature) < 16 or not any(said):
        return None
    for n, document in enumerate(said):
        if document and (clean := credentials.body((), document[0], search_fields=True)) != document[0]:
            encoded = urlsafe_b64encode(zlib.compress(clean) if document[1] else clean).decode()
            parts[n] = encoded if parts[n].endswith("=") else encoded.rstrip("=")
        elif not document and len(parts[n]) > 12:  # It is no timestamp, so the token is encrypted.
            return None
    return "".join(parts) + PLACEHOLDER + "0"  # That makes it canonical base64.


def _document(part: str) -> tuple[bytes, bool] | None:
    """Return the JSON object in a part of a token, and whether it was compressed."""
    with suppress(ValueError, zlib.error):
        raw = b64decode(part + "==", b"-_")
        plain = zlib.decompressobj().decompress(raw, 1 << 20) if raw.startswith(b"x") else raw
        return (plain, plain is not raw) if plain.startswith(b'{"') else None
    return None
