"""The ASGI middleware."""

from collections.abc import Awaitable, Callable, MutableMapping, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any, TypeVar
from urllib.parse import quote

from tine.engine import lanes
from tine.runtime import warm
from tine.runtime.service.request import SEEN, Middleware, RequestRun, StoredRequest

T = TypeVar("T")
Message = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]
App = Callable[[Message, Receive, Send], Awaitable[None]]

_OF_THE_SERVER = ("asgi", "http_version", "scheme", "root_path", "client", "server")


class AsgiRecorder(Middleware):
    def __init__(
        self, app: App, name: str | None, include: Sequence[str], exclude: Sequence[str], options: Any
    ) -> None:
        super().__init__(name, include, exclude, options)
        self.app, self._is_outermost = app, False

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
        """Pass a connection on to the app."""
        if not self._is_outermost:
            self._move_outward(scope.get("app"))
        await self._serve(self.app, scope, receive, send)

    def _move_outward(self, host: Any) -> None:
        """Starlette puts later middleware and its own error page further out. A run must hold what they do too."""
        self._is_outermost = True
        if any(getattr(each, "cls", None) is type(self) for each in getattr(host, "user_middleware", ())):
            host.middleware_stack = partial(self._serve, host.middleware_stack)

    async def _serve(self, app: App, scope: Message, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            lane = None if lanes.in_a_run() else warm.process().start_up_lane()
            with lanes.entered(lane) if lane else nullcontext():
                return await app(scope, partial(_of_server, receive), partial(_of_server, send))
        if scope["type"] != "http" or SEEN in scope:
            return await app(scope, receive, send)
        scope[SEEN] = True
        run, error = self._begin(_head(scope), scope["path"]), None
        if not run.watcher:
            return await app(scope, receive, send)
        # The app would hand the server a file's path, and not its content.
        extensions = scope.get("extensions") or {}
        scope["extensions"] = {name: value for name, value in extensions.items() if not name.endswith("send")}
        try:
            with run.inside():
                return await app(scope, partial(_receive, run, receive), partial(_send, run, send))
        except BaseException as raised:
            error = raised
            raise
        finally:
            await run.aend(error)


def _head(scope: Message) -> StoredRequest:
    path = (scope.get("raw_path") or quote(scope["path"]).encode()).partition(b"?")[0]
    url = (path + b"?" + scope["query_string"] if scope.get("query_string") else path).decode("latin-1")
    server = {name: list(v) if isinstance(v := scope[name], tuple) else v for name in _OF_THE_SERVER if name in scope}
    return StoredRequest(scope["method"], url, _decoded(scope["headers"]), server)


def _decoded(headers: Any) -> list[tuple[str, str]]:
    return [(bytes(name).decode("latin-1"), bytes(value).decode("latin-1")) for name, value in headers]


async def _receive(run: RequestRun, receive: Receive) -> Message:
    message = await _of_server(receive)
    if message["type"] == "http.request":
        run.received(message.get("body", b""), not message.get("more_body"))
    elif message["type"] == "http.disconnect":
        run.client_left()
    return message


async def _send(run: RequestRun, send: Send, message: Message) -> None:
    is_head = message["type"] == "http.response.start"
    if is_head:
        message["headers"] = list(message.get("headers", ()))  # It may be an iterator.
    is_last = not (is_head or message.get("more_body"))
    if is_last:  # The server tells a listener of the end before it returns.
        run.sent(message.get("body", b""), is_last=True)
    try:
        await _of_server(send, message)
    except OSError:
        run.client_left(send_failed=True)
        raise
    if is_head:
        run.responded(message["status"], _decoded(message["headers"]))
    elif not is_last:
        run.sent(message.get("body", b""), is_last=False)


async def _of_server(function: Callable[..., Awaitable[T]], *arguments: Any) -> T:
    """What the server does is no part of a run. It may begin a connection's next request in a copy of this context."""
    suppression = lanes.Suppression()
    try:
        with lanes.entered(None, suppression):
            return await function(*arguments)
    finally:
        suppression.over = True
