"""What every request passes before a route sees it: who asks, how often, and with how large a body."""

import ipaddress
import re
import time
from dataclasses import dataclass
from urllib.parse import urlsplit

from starlette.concurrency import run_in_threadpool
from starlette.datastructures import Headers, MutableHeaders
from starlette.requests import HTTPConnection
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tine.errors import InputError, TineError
from tine.remotes.tokens import SCOPES, Token, find_token, has_had_token
from tine.store.store import Store
from tine.web.responses import HttpError
from tine.web.viewer.sign_in import SIGN_IN, SIGN_OUT, cookie_of, explained, refusal

_MAX_JSON_BYTES = 4 << 20
_BURST_SECONDS = 2
_ANYBODY = Token("", SCOPES, 0)
SAFETY = {
    "x-content-type-options": "nosniff",
    "cache-control": "no-store",
    "content-security-policy": "default-src 'none'; style-src 'unsafe-inline'; frame-ancestors 'none'",
}


@dataclass(frozen=True)
class Limits:
    size: int = 256 << 20  # The bytes in one request.
    rate: float = 500  # The requests a second for each token, and for each address that has none.

    def __post_init__(self) -> None:
        if not (self.size > 0 and self.rate > 0):
            raise InputError("a limit must be above 0", "leave it out for its default")


def is_loopback(host: str | None) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return False


class Guard:
    """Once the store has had a token, every request needs one. Until then, only this machine is answered."""

    def __init__(self, app: ASGIApp, store: Store, limits: Limits) -> None:
        self._app, self._store, self._limits = app, store, limits
        self._needs_token = has_had_token(store)
        self._paid_until: dict[str, float] = {}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._app(scope, receive, send)
        if scope["type"] != "http":
            return None

        async def send_safely(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                headers.update({name: value for name, value in SAFETY.items() if name not in headers})
            await send(message)

        path, headers = scope["path"].removeprefix(scope.get("root_path", "")), Headers(scope=scope)
        try:
            if path != "/health":
                await self._admit(scope, path, headers)
            receive = self._limited(receive, headers, is_upload=scope["method"] == "PUT" or path == "/v1/traces")
        except TineError as error:
            return await explained(HTTPConnection(scope), error)(scope, receive, send_safely)
        await self._app(scope, receive, send_safely)

    async def _admit(self, scope: Scope, path: str, headers: Headers) -> None:
        client = (scope.get("client") or [""])[0]
        secret = _secret(HTTPConnection(scope), path)
        token = await run_in_threadpool(self._token, secret)
        self._count(f"token {token.name}" if token and token.name else client)
        if path in (SIGN_IN, SIGN_OUT):
            return
        if token is None:
            hint = "set TINE_TOKEN to one that `tine token add` made on the server"
            if "text/html" in headers.get("accept", "") or cookie_of(HTTPConnection(scope)):
                hint = "sign in with one that `tine token add NAME` made on the server"
            raise await run_in_threadpool(refusal, self._store, secret, hint)
        if token is _ANYBODY and not is_local(client, headers):
            raise HttpError(403, "a server with no tokens answers only its own machine", "run `tine token add` there")
        scope.setdefault("state", {})["scopes"] = token.scopes
        if path != "/api/sync/survey":  # A token that only writes needs this route, so it checks for itself.
            require(scope, "read" if scope["method"] in ("GET", "HEAD") or path.endswith("/replay") else "write")

    def _token(self, secret: str) -> Token | None:
        self._needs_token = self._needs_token or has_had_token(self._store)
        return find_token(self._store, secret) if self._needs_token else _ANYBODY

    def _count(self, who: str) -> None:
        """Limit the rate. Each request books its share of a second, and bookings may reach only so far ahead."""
        now = time.monotonic()
        if len(self._paid_until) > 10_000:
            self._paid_until = {other: until for other, until in self._paid_until.items() if until > now}
        until = max(self._paid_until.get(who, now), now)
        if until - now > _BURST_SECONDS:
            hint = "slow down, or raise --rate"
            raise HttpError(429, f"there are over {self._limits.rate:g} requests a second", hint)
        self._paid_until[who] = until + 1 / self._limits.rate

    def _limited(self, receive: Receive, headers: Headers, *, is_upload: bool) -> Receive:
        limit, received = self._limits.size if is_upload else _MAX_JSON_BYTES, 0
        too_large = HttpError(413, f"the request is over the limit of {limit:,} bytes", "raise the server's --max-size")
        length = headers.get("content-length", "")
        if length.isdecimal() and int(length) > limit:
            raise too_large

        async def counting() -> Message:
            nonlocal received
            message = await receive()
            received += len(message.get("body", b""))
            if received > limit:
                raise too_large
            return message

        return counting


def _secret(request: HTTPConnection, path: str) -> str:
    scheme, _, secret = request.headers.get("authorization", "").partition(" ")
    # Another site can make a browser send its cookie. The route for labels checks where its form came from.
    if not scheme and (request.scope["method"] == "GET" or re.fullmatch("/runs/[^/]+/labels", path)):
        return cookie_of(request)
    return secret.strip() if scheme.lower() == "bearer" else ""


def require(scope: Scope, needed: str) -> None:
    if needed not in scope["state"]["scopes"]:
        raise HttpError(403, f"the token may not {needed}", f"make one with `tine token add NAME --scope {needed}`")


def is_local(client: str, headers: Headers) -> bool:
    """Check the host and the origin too, because any web page can make a browser send requests to loopback."""
    host = headers.get("host", "")
    try:
        named, origin = urlsplit(f"//{host}").hostname, urlsplit(headers.get("origin", f"//{host}")).netloc
    except ValueError:
        return False
    return is_loopback(client) and is_loopback(named) and origin == host
