"""The two servers of a replay. Each sends an app the recorded request, as the real server did."""

import asyncio
import io
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NoReturn
from urllib.parse import unquote

from tine.engine import lanes
from tine.engine.engine import Engine
from tine.engine.events import Stopped
from tine.engine.waiting import STALL_SECONDS
from tine.runtime.service import asgi, wsgi
from tine.runtime.service.request import StoredRequest

_POLL_SECONDS = 0.001


def _reads_too_much(engine: Engine) -> NoReturn:
    engine.stop(Stopped("diverged", "the code reads more of the request's body than it did when recorded"))


class AsgiServer:
    def __init__(self, engine: Engine, request: StoredRequest) -> None:
        self._engine, self._request = engine, request
        self._has_given_body = self._is_answered = self._has_told_of_hang_up = False
        self._messages = self._listeners = 0
        self._stalled_at: float | None = None

    async def serve(self, app: asgi.App) -> None:
        request, state = self._request, dict[str, Any]()
        path, _, query = request.url.partition("?")
        lifespan = await self._start_up(app, state)
        scope = {name: tuple(value) if isinstance(value, list) else value for name, value in request.server.items()}
        scope |= {"type": "http", "method": request.method, "path": unquote(path), "state": dict(state)}
        scope |= {"raw_path": path.encode("latin-1"), "query_string": query.encode("latin-1")}
        scope["headers"] = [(name.encode("latin-1"), value.encode("latin-1")) for name, value in request.headers]
        await app(scope, self._receive, self._send)
        lifespan.cancel()

    async def _start_up(self, app: asgi.App, state: dict[str, Any]) -> asyncio.Task[None]:
        events, started = asyncio.Queue[asgi.Message](), asyncio.Event()
        events.put_nowait({"type": "lifespan.startup"})

        async def send(message: asgi.Message) -> None:
            if message["type"] == "lifespan.startup.failed":
                reason = str(message.get("message", "")).strip().rpartition("\n")[2]
                self._engine.stop(Stopped("diverged", f"the app failed to start: {reason}"))
            started.set()

        async def live() -> None:
            with suppress(Exception):  # That is how an app says that it has no lifespan.
                await app({"type": "lifespan", "asgi": {"version": "3.0"}, "state": state}, events.get, send)
            started.set()

        task = asyncio.create_task(live())
        await started.wait()
        return task

    async def _receive(self) -> asgi.Message:
        request = self._request
        if not self._has_given_body:
            self._has_given_body = True
            return {"type": "http.request", "body": request.body, "more_body": not request.is_whole}
        self._listeners += 1
        try:
            while not (self._is_answered or self._has_hung_up()):
                await asyncio.sleep(_POLL_SECONDS)
                if not (request.is_whole or request.hung_up or self._messages):
                    _reads_too_much(self._engine)
        finally:
            self._listeners -= 1
        self._has_told_of_hang_up = True
        return {"type": "http.disconnect"}

    async def _send(self, message: asgi.Message) -> None:
        if self._request.hung_up and self._messages >= self._request.hung_up[0]:
            if self._request.send_fails:
                raise ConnectionResetError("the client has hung up")
            while self._listeners and not self._has_told_of_hang_up:
                await asyncio.sleep(_POLL_SECONDS)
            return
        self._messages += 1
        self._is_answered = message["type"] == "http.response.body" and not message.get("more_body")

    def _has_hung_up(self) -> bool:
        """The client hangs up when the app has sent and been served as much as it had then."""
        if not self._request.hung_up or self._request.send_fails or self._messages < self._request.hung_up[0]:
            return False
        self._stalled_at = self._stalled_at or time.monotonic() + STALL_SECONDS
        return self._engine.recorder.arrivals >= self._request.hung_up[1] or time.monotonic() > self._stalled_at


class WsgiServer:
    def __init__(self, engine: Engine, request: StoredRequest) -> None:
        self._engine, self._request, self._body = engine, request, io.BytesIO(request.body)
        self._messages = 0

    def serve(self, app: wsgi.App) -> None:
        request = self._request
        path, _, query = request.url.partition("?")
        environ = {name.upper().replace("-", "_"): value for name, value in request.headers}
        environ = {name if name in wsgi.BARE_HEADERS else f"HTTP_{name}": value for name, value in environ.items()}
        environ |= {"REQUEST_METHOD": request.method, "PATH_INFO": unquote(path, "latin-1"), "QUERY_STRING": query}
        process = {"wsgi.multithread": False, "wsgi.multiprocess": False, "wsgi.run_once": False}
        streams = {"wsgi.version": (1, 0), "wsgi.input": self, "wsgi.errors": sys.stderr}
        chunks: Any = app(environ | request.server | process | streams, self._start_response)
        try:
            while not (request.hung_up and self._messages >= request.hung_up[0]) and next(chunks, None) is not None:
                self._messages += 1
        finally:
            chunks.close()

    def read(self, size: int = -1) -> bytes:
        return self._checked(self._body.read(size), size)

    def readline(self, size: int = -1) -> bytes:
        return self._checked(self._body.readline(size), size)

    def _checked(self, chunk: bytes, size: int) -> bytes:
        if not (self._request.is_whole or size == 0 or chunk):
            with lanes.suppress_capture():
                _reads_too_much(self._engine)
        return chunk

    def _start_response(self, *_: object) -> Callable[[bytes], None]:
        def write(chunk: bytes) -> None:
            self._messages += 1

        self._messages += 1
        return write
