"""One request to a service as a run. Its arguments are the request, and its result is the response."""

import asyncio
import threading
import time
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from typing import Any

from tine.capture import boundaries
from tine.engine import lanes, values
from tine.engine.engine import Engine
from tine.engine.events import Ended
from tine.engine.host import environment
from tine.errors import InputError
from tine.objects.exchange import Headers, Request, decoded, header, without
from tine.objects.ids import hasher
from tine.privacy import callers
from tine.runtime import scope, warm
from tine.runtime.embedded import Options
from tine.runtime.invocation import Invocation, importing

MAX_BODY_BYTES = 32 << 20
SEEN = "tine.seen"  # This key marks a request that a middleware further out has taken up.
_PATIENCE_SECONDS = 30
_POLL_SECONDS = 0.01
_OF_THE_MACHINE = ("content-length", "date", "etag", "last-modified")

by_name: dict[str, "Middleware"] = {}


@dataclass
class StoredRequest:
    """`url` is the path and the query. `server` has what else the server told the app."""

    method: str
    url: str
    headers: Headers
    server: dict[str, Any]
    body: bytes = b""
    is_whole: bool = False  # The app has read the body to its end.
    variable: str | None = None  # The caller's credential is the value of this variable.
    # If the client hung up: how many messages the app had sent, and how many arrivals its steps had had.
    hung_up: list[int] = field(default_factory=list)
    send_fails: bool = False  # It was by a failure to send that the app learned of that.

    def dumps(self) -> bytes:
        fields = vars(self) | {"headers": [*map(list, self.headers)], "body": _as_text(self.body)}
        return values.Encoder().dumps({name: value for name, value in fields.items() if value or name == "server"})

    @classmethod
    def loads(cls, data: bytes) -> "StoredRequest":
        request = cls(**{"headers": []} | values.loads(data))
        return replace(request, body=request.body.encode() if isinstance(request.body, str) else request.body)


class Middleware:
    """What the ASGI and the WSGI middleware share: their options, and which requests they record."""

    def __init__(self, name: str | None, include: Any, exclude: Any, options: dict[str, Any]) -> None:
        self._given: dict[str, Any] = options | ({"app": name} if name else {})
        self._include, self._exclude = _patterns(include), _patterns(exclude)
        self.begins = f"request {name or ''}".strip()
        by_name[self.begins] = self
        if not Options(**self._given).switched_on:
            warm.process().stop_watching()
        elif not lanes.process_lane():
            boundaries.install()

    def _begin(self, head: StoredRequest, path: str) -> "RequestRun":
        def matches(patterns: list[str]) -> bool:
            return any(fnmatchcase(name, pattern) for pattern in patterns for name in (path, f"{head.method} {path}"))

        run = RequestRun(head)
        options = replace(scope.process_options or Options(), **self._given)
        run.begin(
            options, self.begins, _launch, is_warm=True, is_chosen=matches(self._include) and not matches(self._exclude)
        )
        run.read_head()
        return run


class RequestRun(Invocation):
    """The middleware reports to it all that passes between the server and the app."""

    def __init__(self, head: StoredRequest) -> None:
        super().__init__()
        self._request, self._body = head, bytearray()
        self._status, self._headers = 0, list[tuple[str, str]]()
        self._answer, self._hash, self._size = bytearray(), hasher("blob"), 0
        self._messages = 0
        self._is_answered = False

    def read_head(self) -> None:
        """Learn the caller's credentials before the app can pass them on."""
        if not (engine := self.watcher):
            return
        head, credentials = self._request, engine.credentials
        with engine.locked():
            said = " ".join([head.url, *(value for _, value in head.headers)])
            named = ((name, value) for name, value in environment().items() if len(value) >= 8 and value in said)
            head.variable = next((name for name, value in named if credentials.is_secret(name, value)), None)
            head.headers = callers.caller_headers(credentials, head.headers)
            head.url = callers.caller_url(credentials, head.url)
            head.server = {k: credentials.text(v) if isinstance(v, str) else v for k, v in head.server.items()}
            head.is_whole = header(head.headers, "content-length") in ("", "0") and not header(
                head.headers, "transfer-encoding"
            )
        self._keep_request()

    def received(self, chunk: bytes, is_last: bool) -> None:
        if not (engine := self.watcher) or (self._request.is_whole and not chunk):
            return
        if len(self._body) <= MAX_BODY_BYTES:
            self._body += chunk
            if len(self._body) > MAX_BODY_BYTES:
                remedy = "leave the route out with `exclude`"
                engine.gap("request", "an upload of over 32 MiB", remedy, needs_world=True)
        if is_last or str(len(self._body)) == header(self._request.headers, "content-length"):
            self._request.is_whole = True
            self._keep_request()

    def responded(self, status: int, headers: Headers) -> None:
        if not self._request.hung_up:
            self._status, self._headers = status, list(headers)
            self._messages += 1

    def sent(self, chunk: bytes, is_last: bool) -> None:
        if self.engine and not self._request.hung_up:
            self._messages, self._size, self._is_answered = self._messages + 1, self._size + len(chunk), is_last
            self._hash.update(chunk)
            self._answer += chunk if self._size <= MAX_BODY_BYTES else b""

    def client_left(self, *, send_failed: bool = False) -> None:
        if self.engine and not (self._is_answered or self._request.hung_up):
            self._request.hung_up, self._request.send_fails = (
                [self._messages, self.engine.recorder.arrivals],
                send_failed,
            )

    def end(self, error: BaseException | None) -> None:
        """End the run once the tasks and threads that the request has started have ended, and keep nobody waiting."""

        def end_later() -> None:
            while self.has_work(deadline):
                time.sleep(_POLL_SECONDS)
            self._close(error)

        with lanes.suppress_capture():
            deadline = time.monotonic() + _PATIENCE_SECONDS
            if self.is_replay or not self.has_work(deadline):
                end_later()
            else:
                threading.Thread(target=end_later, name="tine", daemon=True).start()

    async def aend(self, error: BaseException | None) -> None:
        with lanes.suppress_capture():
            deadline = time.monotonic() + _PATIENCE_SECONDS
            while self.is_replay and self.has_work(deadline):
                await asyncio.sleep(_POLL_SECONDS)
            if self.is_replay:
                self._close(error)
        self.end(error)

    def has_work(self, deadline: float) -> bool:
        engine = self.watcher
        return bool(engine and time.monotonic() < deadline and not all(lane.ended for lane in engine.offspring))

    def _close(self, error: BaseException | None) -> None:
        if engine := self.engine:
            for lane in [lane for lane in engine.offspring if not lane.ended][:1]:
                detail = f"what {lane.name.rpartition('/')[2]} does over {_PATIENCE_SECONDS} seconds after the response"
                engine.gap("request", detail, "make it a @tine.entry, or start it when the service starts")
            self._keep_response(engine)
            self._keep_request()
        with lanes.suppress_capture(None):
            self.finish(error, has_failed=self._status >= 500)

    def _keep_request(self) -> None:
        if engine := self.watcher:
            with engine.locked():
                callers.learn_csrf_tokens(engine.credentials, body := bytes(self._body))
                self._request.body = engine.credentials.body(self._request.headers, body, search_fields=True)
                if self.engine:
                    engine.recorder.describe("arguments", engine.recorder.blob(self._request.dumps()))
                    engine.recorder.flush()

    def _keep_response(self, engine: Engine) -> None:
        with engine.locked():
            credentials = engine.credentials
            headers = callers.without_issued_cookies(credentials, without(self._headers, *_OF_THE_MACHINE))
            head, _ = credentials.request(Request("", "", headers), b"", search_fields=False)
            callers.learn_csrf_tokens(credentials, body := decoded(headers, bytes(self._answer)))
            body = credentials.body(headers, body, search_fields=True)
            if self._size > MAX_BODY_BYTES:
                body = f"{self._size} bytes, blob {self._hash.hexdigest()}".encode()
            lines = sorted([name.lower(), value] for name, value in head.headers)
            response = {"status": self._status, "headers": lines, "body": _as_text(body)}
            engine.recorder.append(Ended("result", values.Encoder().dumps(response)))


def _as_text(body: bytes) -> str | bytes:
    try:
        return body.decode()
    except UnicodeDecodeError:
        return body


def _patterns(given: Any) -> list[str]:
    patterns = [given] if isinstance(given, str) else list(given)
    if not all(isinstance(pattern, str) and pattern.rpartition(" ")[2].startswith(("/", "*")) for pattern in patterns):
        raise InputError(f"{given!r} names no routes", 'write exclude=["/health", "GET /static/*"]')
    return patterns


def _launch() -> list[str]:
    """Recorded runs name this module, so it must keep its path."""
    place = importing(warm.process().module)
    return ["-m", "tine.runtime.service", *place] if place else []
