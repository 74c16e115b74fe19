"""A call as the engine holds it, and a reply to one."""

import json
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any, Literal
from urllib.parse import urlsplit

from msgspec.structs import replace

from tine.objects.codec import escape_surrogates
from tine.objects.exchange import Request, Response, header, without
from tine.objects.ids import Id
from tine.objects.keys import input_key, json_document
from tine.objects.model import FIRST_RULES, UNKNOWN_MODEL, ModelCall, Origin, Source, Usage
from tine.objects.prefix_cache import PrefixCache
from tine.privacy.credentials import PLACEHOLDER, Credentials
from tine.privacy.secret_patterns import is_suggestive
from tine.providers import recognise
from tine.providers.base import Answer, Provider, settings_of
from tine.providers.unknown import looks_like_a_model_call

CopyState = Literal["ready", "changed"]  # If it has changed under a call, the recorded answer is out of date.

_ID_SEGMENT = re.compile(r"(?<=/)(?!v\d+(/|$))[^/]*\d[^/]*")
_READING_METHODS = ("GET", "HEAD", "OPTIONS")
# These other POSTs of providers compute an answer and change nothing. The body must name a model.
_COMPUTING = re.compile(
    r"/(embeddings|completions|moderations|rerank|count_tokens|input_tokens|api/(chat|generate|embed))$"
)
# Generated SDKs send their own version, and those of Python and the kernel.
_OF_THE_PLATFORM = re.compile(r"x-fern-.*|x-.*-user-agent", re.IGNORECASE)
_GEMINI_COMPUTING = (":countTokens", ":embedContent", ":batchEmbedContents")
_BEDROCK_COMPUTING = re.compile(r"/model/.+/(invoke|invoke-with-response-stream|count-tokens)$")


@dataclass(frozen=True)
class Call:
    """`outgoing` is what the program sends. `request` and `body` are its scrubbed form, which is keyed and stored."""

    kind: str
    name: str
    effect: bool
    key: Id
    request: Request
    body: bytes
    outgoing: tuple[Request, bytes]
    provider: Provider | None = None
    model: str | None = None
    boundary: str | None = None
    really_sent: str | None = None  # What goes out, if `outgoing` only describes it and is scrubbed already.
    moves_provider: bool = False  # A fork has it answered by another provider, which `model` names.
    copy: CopyState | None = None  # A scratch copy of its database can answer it.

    @property
    def asks_unknown_api(self) -> bool:
        """Whether it looks like a model call, and no provider reads it."""
        return self.boundary == UNKNOWN_MODEL

    @property
    def is_billed(self) -> bool:
        return self.provider is not None or self.asks_unknown_api

    @property
    def lacks_credential(self) -> bool:
        """Whether a placeholder would be sent in place of a credential. Only a model's prompt may hold one."""
        if self.moves_provider:
            return False
        if self.really_sent is not None:
            return PLACEHOLDER in self.really_sent
        request, body = self.outgoing
        sent = [request.target, *(value for name, value in request.headers if name.lower() != "cookie")]
        if PLACEHOLDER.encode() in body:
            if not self.provider:
                return True
            sent += [value for name, value in settings_of(self.provider, json.loads(body)) if is_suggestive(name)]
        return any(PLACEHOLDER in text for text in sent)

    def matches(self, patterns: Iterable[str]) -> str | None:
        return first_match(patterns, self.name, self.request)


@dataclass(frozen=True)
class Reply:
    """An answer, and where it came from."""

    response: Response
    body: bytes
    origin: Origin
    source: Source | None = None
    stored: Id | None = None  # This blob stands in for a body that was too large to hold.
    answer: Answer | None = None  # What a model said in such a body.
    usage: Usage | None = None  # What was billed, if the body is a translation and does not tell.
    made_up: bool = False  # It was not given to this very request.
    simulator: ModelCall | None = None


def first_match(patterns: Iterable[str], name: str, request: Request) -> str | None:
    """A pattern is a glob over a step's name, URL, path or last segment, with or without the method before it."""
    url = urlsplit(request.target) if "://" in request.target else None
    path = url.path if url else request.target
    places = [path, path.rstrip("/").rpartition("/")[2]]
    places += [request.target.partition("?")[0], url.netloc + path] if url else []
    places += [os.path.expanduser(path)] if path.startswith("~/") else []
    names = [name, *places, *(f"{request.method} {place}" for place in places)]
    return next((pattern for pattern in patterns if any(fnmatchcase(name, pattern) for name in names)), None)


def endpoint_of(name: str) -> str:
    """Return a step's name without the ids in its path."""
    return _ID_SEGMENT.sub("", name)


def statement_of(body: bytes) -> bytes:
    """Return the SQL of a call to SQLite, without its parameters."""
    found = re.match(rb'\[\s*"(?:[^"\\]|\\.)*+"', body)
    return found[0] if found else b""


def http_call(
    outgoing: Request,
    body: bytes,
    credentials: Credentials,
    read_only: Iterable[str],
    *,
    plugins: frozenset[str] | None = None,
    cache: PrefixCache | None = None,
) -> Call:
    document = json_document(outgoing, body, cache)
    top = document.top if document else None
    provider = recognise(outgoing, top, plugins, credentials.rules)
    headers = without(outgoing.headers, "content-length")
    if credentials.rules != FIRST_RULES:
        headers = [pair for pair in headers if not _OF_THE_PLATFORM.fullmatch(pair[0])]
    stored = Request(outgoing.method, outgoing.target, headers)
    scrubbed = credentials.model_settings(settings_of(provider, top), body) if provider and top else body
    request, scrubbed = credentials.request(stored, scrubbed, search_fields=provider is None)
    if scrubbed != body:
        document = json_document(request, scrubbed, cache)
    kind = "model" if provider else "http"
    key = input_key(kind, request, scrubbed, document, cache)
    if provider:
        model = provider.model(request.target, document.top if document else {})
        return Call(kind, model or provider.api, False, key, request, scrubbed, (outgoing, body), provider, model)
    url = urlsplit(request.target)
    name = f"{request.method} {url.netloc.rpartition('@')[2]}{url.path}"
    computes = _computes(url.path, top) or (credentials.rules != FIRST_RULES and _computes_on_bedrock(outgoing))
    reads = request.method in _READING_METHODS or computes or first_match(read_only, name, request)
    boundary = UNKNOWN_MODEL if request.method == "POST" and looks_like_a_model_call(url.path, top) else None
    return Call(kind, name, not reads, key, request, scrubbed, (outgoing, body), boundary=boundary)


def local_call(kind: str, name: str, outgoing: Request, body: bytes, effect: bool, credentials: Credentials) -> Call:
    """Make the call for anything but an HTTP request. A `via` header names its boundary."""
    is_content = kind == "file" and not header(outgoing.headers, "via") and outgoing.method in ("write", "append")
    scrubbed = credentials.search_file(outgoing.target, body) if is_content else body
    stored = replace(outgoing, target=escape_surrogates(outgoing.target))
    request, scrubbed = credentials.request(stored, scrubbed, search_fields=not is_content)
    key = input_key(kind, request, scrubbed, json_document(request, scrubbed))
    name, boundary = escape_surrogates(credentials.text(name)), header(request.headers, "via") or None
    return Call(kind, name, effect, key, request, scrubbed, (outgoing, body), boundary=boundary)


def _computes_on_bedrock(request: Request) -> bool:
    url = urlsplit(request.target)
    is_bedrock = "bedrock-runtime" in url.netloc or "/bedrock/aws4_request" in header(request.headers, "authorization")
    return is_bedrock and _BEDROCK_COMPUTING.search(url.path) is not None


def _computes(path: str, document: Any) -> bool:
    names_model = isinstance(document, dict) and ("model" in document or "/deployments/" in path)
    return path.endswith(_GEMINI_COMPUTING) or (names_model and _COMPUTING.search(path) is not None)
