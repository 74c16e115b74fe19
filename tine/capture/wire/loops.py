"""What event loops offer below streams: the `Protocol` and `sock_*` methods of asyncio and uvloop, and trio's sockets.

anyio's streams are built on these.
"""

import sys
from functools import cache, partial
from typing import Any

from tine.capture.boundary import Boundary, Function, Patch
from tine.capture.wire.link import session_for
from tine.capture.wire.polling import escapes
from tine.capture.wire.socket_link import Pause, SocketLink, link_of
from tine.capture.wire.sockets import connect_awaited
from tine.capture.wire.transports import CallingTransport
from tine.engine.session import current

_ADDRESS_OPTIONS = ("sock", "host", "port", "path")


@cache
def _transport_class() -> Any:
    return type("Transport", (CallingTransport, sys.modules["asyncio"].Transport), {})


def _opener(original: Function) -> Function:
    async def create_connection(loop: Any, protocol_factory: Any, *where: Any, **options: Any) -> Any:
        sock, connect = options.get("sock"), original
        given = (*where, *(options[name] for name in _ADDRESS_OPTIONS[1:] if options.get(name) is not None))
        address = given[:2] if given[1:] else str(given[0]) if given else None
        if link := link_of(sock):
            address = link.address if link.is_unused and session_for(link.address) else None
            if address is None:
                link.give_up("a transport that took it over")
            else:
                link.release(sock)
            if address and link.is_deferred:
                sock.close()  # type: ignore[union-attr]
                options = {name: value for name, value in options.items() if name not in _ADDRESS_OPTIONS}
                where = address[:2] if isinstance(address, tuple) else (address,)
                connect = original if isinstance(address, tuple) else type(loop).create_unix_connection
        elif sock:
            address = None
        if (session := session_for(address)) is None:
            return await original(loop, protocol_factory, *where, **options)
        transport = _transport_class()(
            session, address, bool(options.get("ssl")), lambda factory: connect(loop, factory, *where, **options)
        )
        return await transport.start(session, protocol_factory)

    return create_connection


def _start_tls(original: Function) -> Function:
    async def start_tls(loop: Any, transport: Any, protocol: Any, sslcontext: Any, **options: Any) -> Any:
        if not isinstance(transport, CallingTransport):
            return await original(loop, transport, protocol, sslcontext, **options)
        options.pop("server_side", None)
        return await transport.start_tls(protocol, sslcontext, **options)

    return start_tls


def _sock_connect(original: Function) -> Function:
    async def sock_connect(loop: Any, sock: Any, address: Any) -> None:
        await connect_awaited(sock, address, partial(original, loop, sock, address))

    return sock_connect


def _recording(sock: Any) -> SocketLink | None:
    """Return a socket's link, unless the loop itself is to use the socket."""
    link = link_of(sock)
    if link and link.has_given_up and not (link.is_deferred or link.unread_bytes or link.tls):
        link.give_up("")
        return None
    return link


async def _receive(link: SocketLink, pause: Pause, wanted: Any, size: int = 0) -> Any:
    """Do as `recv` if a number is wanted, and as `recv_into` if it is a buffer."""
    if isinstance(wanted, int):
        return await link.receive_by(pause, wanted)
    view = memoryview(wanted).cast("B")
    data = await link.receive_by(pause, size or len(view))
    view[: len(data)] = data
    return len(data)


async def _until_readable(loop: Any, sock: Any) -> None:
    readable = loop.create_future()
    loop.add_reader(descriptor := sock.fileno(), lambda: readable.done() or readable.set_result(None))
    try:
        await readable
    finally:
        loop.remove_reader(descriptor)


def _sock_recv(original: Function) -> Function:
    async def sock_recv(loop: Any, sock: Any, wanted: Any) -> Any:
        if link := _recording(sock):
            return await _receive(link, partial(_until_readable, loop), wanted)
        return await original(loop, sock, wanted)

    return sock_recv


def _sock_sendall(original: Function) -> Function:
    async def sock_sendall(loop: Any, sock: Any, data: Any) -> Any:
        return sock.sendall(data) if _recording(sock) else await original(loop, sock, data)

    return sock_sendall


def _watch(original: Function) -> Function:
    def watch(loop: Any, file: Any, *arguments: Any) -> Any:
        escapes(file, "an event loop's watch on its descriptor")
        return original(loop, file, *arguments)

    return watch


def _of_any_loop(cls: Any) -> list[Patch]:
    return [Patch(cls, "create_connection", _opener), Patch(cls, "start_tls", _start_tls)]


def _of_a_selector_loop(cls: Any) -> list[Patch]:
    return [
        Patch(cls, "sock_connect", _sock_connect),
        Patch(cls, "sock_recv", _sock_recv),
        Patch(cls, "sock_recv_into", _sock_recv),
        Patch(cls, "sock_sendall", _sock_sendall),
        Patch(cls, "create_unix_connection", _opener),
    ]


def _asyncio_patches(asyncio: Any) -> list[Patch]:
    return _of_any_loop(asyncio.BaseEventLoop) + _of_a_selector_loop(asyncio.SelectorEventLoop)


def _uvloop_patches(uvloop: Any) -> list[Patch]:
    watches = [Patch(uvloop.Loop, name, _watch) for name in ("add_reader", "add_writer")]
    return _of_any_loop(uvloop.Loop) + _of_a_selector_loop(uvloop.Loop) + watches


def _connect_in_trio(original: Function) -> Function:
    async def connect(self: Any, address: Any) -> None:
        await connect_awaited(self._sock, address, partial(original, self, address))
        if link_of(self._sock):
            await sys.modules["trio"].lowlevel.cancel_shielded_checkpoint()

    return connect


def _operation_in_trio(original: Function) -> Function:
    async def operation(self: Any, wait: Any, function: Any, *arguments: Any, **options: Any) -> Any:
        link, name, trio = _recording(self._sock), function.__name__, sys.modules["trio"]
        if link is None or self._sock.fileno() < 0:
            return await original(self, wait, function, *arguments, **options)
        flags = arguments[2:] if name == "recv_into" else arguments[1:]
        if name not in ("send", "recv", "recv_into") or options or any(flags):
            if current():
                link.give_up(f"{name}() of that kind")
            return await original(self, wait, function, *arguments, **options)
        await trio.lowlevel.checkpoint()
        if name == "send":
            return self._sock.send(*arguments)
        return await _receive(link, trio.lowlevel.wait_readable, *arguments[:2])

    return operation


def _trio_patches(module: Any) -> list[Patch]:
    return [
        Patch(module._SocketType, "connect", _connect_in_trio),
        Patch(module._SocketType, "_nonblocking_helper", _operation_in_trio),
    ]


BOUNDARIES = [
    Boundary("socket", "asyncio", _asyncio_patches, ["StreamReader._buffer", "StreamReader._eof"]),
    Boundary("uvloop", "uvloop", _uvloop_patches),
    Boundary("socket", "trio._socket", _trio_patches, ["_SocketType._sock"]),
]
