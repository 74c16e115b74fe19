"""The `websockets` library's clients, blocking and under asyncio.

The program gets a connection of ours, whose messages go through a `Link`. The library's own is behind it, if any.
"""

import inspect
import threading
from collections.abc import AsyncIterable, Iterable, Mapping
from copy import copy
from functools import partial
from importlib import import_module
from typing import Any, TypeVar

from tine.capture.boundary import Boundary, Function, Patch
from tine.capture.websocket.link import VIA, Link, session_at
from tine.capture.websocket.messages import Closed, Data
from tine.capture.wire.socket_link import run_blocking
from tine.engine import lanes
from tine.engine.session import Session, current_unless_first_rules
from tine.engine.waiting import Waiting
from tine.objects.exchange import Response

T = TypeVar("T")

# With one of these the address does not say where the connection leads, or the program has a class of its own for it.
_UNCAPTURED_OPTIONS = ("sock", "unix", "host", "port", "address", "create_connection")
_OPEN, _CLOSED = 1, 3


def _library(name: str) -> Any:
    return import_module(f"websockets.{name}")


class _BlockingLink(Link):
    def __init__(self, session: Session, uri: str, options: dict[str, Any], connect: Function) -> None:
        headers = list(_library("datastructures").Headers(options.get("additional_headers") or ()).raw_items())
        more = {"Origin": options.get("origin"), "Sec-WebSocket-Protocol": ", ".join(options.get("subprotocols") or ())}
        super().__init__(session, uri, headers + [(name, value) for name, value in more.items() if value])
        self._connect = connect

    async def result(self, returned: Any) -> Any:
        return returned

    async def wait(self, waiting: Waiting[T]) -> T:
        return waiting.block()

    async def open(self) -> Response:
        self.real = await self.result(self._connect())
        self.real.pending_legacy_warning = False  # It is about how the program holds the connection.
        return _head(self.real.response)

    async def write(self, fragments: list[Data]) -> None:
        await self.result(self.real.send(fragments[0] if len(fragments) == 1 else fragments))

    async def read(self, timeout: float | None) -> Data | Closed:
        try:
            return await self.result(self.real.recv() if timeout is None else self.real.recv(timeout))  # type: ignore[no-any-return]
        except _library("exceptions").ConnectionClosed:
            return self.end()

    async def shut(self, code: int, reason: str) -> Closed:
        await self.result(self.real.close(code, reason))
        return self.end()

    def end(self) -> Closed:
        error = self.real.protocol.close_exc
        frames = {
            name: frame and [frame.code, frame.reason] for name, frame in (("rcvd", error.rcvd), ("sent", error.sent))
        }
        code, reason = frames["rcvd"] or (1006, "")
        return Closed(int(code), reason, frames | {"rcvd_then_sent": error.rcvd_then_sent})

    def refusal_in(self, error: Exception) -> tuple[Response, bytes] | None:
        answer = getattr(error, "response", None)
        is_refusal = isinstance(error, _library("exceptions").InvalidStatus) and answer and answer.status_code >= 300
        return (_head(answer), bytes(answer.body or b"")) if answer and is_refusal else None

    def refusal_error(self, head: Response, body: bytes) -> Exception:
        return _library("exceptions").InvalidStatus(_response(head, body))  # type: ignore[no-any-return]


class _AsyncLink(_BlockingLink):
    async def result(self, returned: Any) -> Any:
        return await returned

    async def wait(self, waiting: Waiting[T]) -> T:
        return await waiting


def _head(response: Any) -> Response:
    return Response(response.status_code, response.reason_phrase, "HTTP/1.1", list(response.headers.raw_items()))


def _response(head: Response, body: bytes = b"") -> Any:
    return _library("http11").Response(head.status, head.reason, _library("datastructures").Headers(head.headers), body)


def _fragments(message: Any, text: bool | None) -> list[Data]:
    def typed(fragment: Any) -> Data:
        if isinstance(fragment, str):
            return fragment.encode() if text is False else fragment
        if isinstance(fragment, bytes | bytearray | memoryview):
            return bytes(fragment).decode() if text else bytes(fragment)
        raise TypeError("data must be str, bytes, or iterable")

    is_whole = isinstance(message, str | bytes | bytearray | memoryview | Mapping) or not isinstance(message, Iterable)
    return [*map(typed, [message] if is_whole else message)]


def _message(received: Data | Closed, decode: bool | None) -> Data:
    if isinstance(received, Closed):
        agreed = [received.code, received.reason]
        details = received.details or {"rcvd": agreed, "sent": agreed, "rcvd_then_sent": False}
        frames = [details[name] and _library("frames").Close(*details[name]) for name in ("rcvd", "sent")]
        is_normal = all(frame and frame.code in _library("frames").OK_CLOSE_CODES for frame in frames)
        errors = _library("exceptions")
        raise (errors.ConnectionClosedOK if is_normal else errors.ConnectionClosedError)(
            *frames, details["rcvd_then_sent"]
        )
    if isinstance(received, str):
        return received.encode() if decode is False else received
    return received.decode() if decode else received


class _Connection:
    """The library's class adds what is built on these methods, such as iteration and `with`."""

    def __init__(self, link: _BlockingLink, options: dict[str, Any]) -> None:
        self._link = link
        self.response = link.real.response if link.real else _response(link.head)
        self.logger = options.get("logger") or import_module("logging").getLogger("websockets.client")

    def __getattr__(self, name: str) -> Any:
        """Whatever else the library's connection has, such as its socket, a replay does not have."""
        constructors = (cls.__init__ for cls in type(self).__mro__ if cls.__module__.startswith("websockets"))  # type: ignore[misc]
        if name not in ("transport", "recv_messages") and not any(name in f.__code__.co_names for f in constructors):
            raise AttributeError(f"'ClientConnection' object has no attribute {name!r}")
        self._link.give_up(f"the attribute `{name}`")
        return getattr(self._link.real, name)

    @property
    def subprotocol(self) -> str | None:
        return self._link.subprotocol

    @property
    def state(self) -> Any:
        link = self._link
        found = _CLOSED if link.closed else link.observed("state", lambda: int(link.real.protocol.state), _OPEN)
        return _library("protocol").State(found)

    @property
    def close_code(self) -> int | None:
        return self._link.close_code

    @property
    def close_reason(self) -> str | None:
        link = self._link
        if link.closed or link.real is None:
            return link.closed.reason if link.closed else None
        if link.real.close_reason is not None:
            link.give_up("an early look at the `close_reason`")
        return link.real.close_reason  # type: ignore[no-any-return]

    def maybe_raise_legacy_warning(self) -> None:
        pass


class _BlockingConnection(_Connection):
    def send(self, message: Any, text: bool | None = None) -> None:
        run_blocking(self._link.send(_fragments(message, text)))

    def recv(self, timeout: float | None = None, decode: bool | None = None) -> Data:
        return _message(run_blocking(self._link.receive(timeout)), decode)

    def close(self, code: int = 1000, reason: str = "") -> None:
        run_blocking(self._link.close(int(code), reason))

    def ping(self, *arguments: Any, **options: Any) -> Any:
        if self._link.real is None:
            (answered := threading.Event()).set()
            return answered
        with lanes.suppress_capture(lanes.LIVE_CALL):
            return self._link.real.ping(*arguments, **options)


class _AsyncConnection(_Connection):
    async def send(self, message: Any, text: bool | None = None) -> None:
        message = [fragment async for fragment in message] if isinstance(message, AsyncIterable) else message
        await self._link.send(_fragments(message, text))

    async def recv(self, decode: bool | None = None) -> Data:
        return _message(await self._link.receive(None), decode)

    async def close(self, code: int = 1000, reason: str = "") -> None:
        await self._link.close(int(code), reason)

    async def wait_closed(self) -> None:
        async def end() -> Closed:
            await self._link.real.wait_closed()
            return self._link.end()

        await self._link.until_closed(end)

    async def ping(self, *arguments: Any, **options: Any) -> Any:
        import asyncio

        if self._link.real is None:
            (answered := asyncio.get_running_loop().create_future()).set_result(0.0)
            return answered
        with lanes.suppress_capture(lanes.LIVE_CALL):
            return await self._link.real.ping(*arguments, **options)


def _session(uri: str, options: dict[str, Any]) -> Session | None:
    return None if any(options.get(name) for name in _UNCAPTURED_OPTIONS) else session_at(uri)


def _keeping_options(original: Function) -> Function:
    def initialise(connector: Any, uri: str, *arguments: Any, **options: Any) -> None:
        original(connector, uri, *arguments, **options)
        connector._tine_options = options

    return initialise


def _guarded(original: Function) -> Function:
    """A connection that was opened inside a tool, or before the run, is the library's own."""

    def guard() -> None:
        if session := current_unless_first_rules():
            session.guard("a websocket whose opening was not recorded", gap=VIA)

    def blocking(*arguments: Any, **options: Any) -> Any:
        guard()
        return original(*arguments, **options)

    async def awaited(*arguments: Any, **options: Any) -> Any:
        guard()
        return await original(*arguments, **options)

    return awaited if inspect.iscoroutinefunction(original) else blocking


def _blocking_patches(client: Any) -> list[Patch]:
    connection_type = type("ClientConnection", (_BlockingConnection, client.ClientConnection), {})

    def connected(uri: str, options: dict[str, Any], real: Function) -> Any:
        if (session := _session(uri, options)) is None:
            return real()
        link = _BlockingLink(session, uri, options, real)
        run_blocking(link.connect(session))
        return connection_type(link, options)

    def method(original: Function) -> Function:
        return lambda self: connected(self.uri, self._tine_options, partial(original, self))

    def function(original: Function) -> Function:
        return lambda uri, **options: connected(uri, options, partial(original, uri, **options))

    guards = [Patch(client.ClientConnection, name, _guarded) for name in ("send", "recv")]
    if not hasattr(client, "reconnect"):  # It came with version 17, and `connect` has been built on it since.
        return [*guards, Patch(client, "connect", function)]
    return [*guards, Patch(client.reconnect, "__init__", _keeping_options), Patch(client.reconnect, "connect", method)]


def _async_patches(client: Any) -> list[Patch]:
    connection_type = type("ClientConnection", (_AsyncConnection, client.ClientConnection), {})
    name = "connect" if hasattr(client.connect, "connect") else "__await_impl__"

    def method(original: Function) -> Function:
        async def connect(connector: Any) -> Any:
            options = connector._tine_options
            if (session := _session(connector.uri, options)) is None:
                return await original(connector)
            link = _AsyncLink(session, connector.uri, options, partial(original, copy(connector)))
            await link.connect(session)
            connection = connection_type(link, options)
            if name == "__await_impl__":  # Before version 17 it leaves its result there for `async with` to close.
                connector.connection = connection
            return connection

        return connect

    return [
        *(Patch(client.ClientConnection, verb, _guarded) for verb in ("send", "recv")),
        Patch(client.connect, "__init__", _keeping_options),
        Patch(client.connect, name, method),
    ]


_REQUIRES = ("ClientConnection.protocol", "ClientConnection.response", "ClientConnection.close_code")
BOUNDARIES = [
    Boundary(VIA, "websockets.sync.client", _blocking_patches, _REQUIRES),
    Boundary(VIA, "websockets.asyncio.client", _async_patches, (*_REQUIRES, "connect.uri")),
]
