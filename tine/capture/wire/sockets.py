"""Stream sockets. One that the program connects becomes an instance of a subclass, which talks to a `Link`.

Any other socket, such as a server's, keeps its class and its speed.
"""

import errno
import ipaddress
import os
import socket
import sys
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import cache, partial
from typing import Any

from tine.capture.boundary import Boundary, Function, Patch
from tine.capture.function_call import FunctionCall
from tine.capture.wire.link import Connections, session_for
from tine.capture.wire.socket_link import SocketLink, links, run_blocking
from tine.engine import lanes
from tine.engine.session import Session, current, current_answered
from tine.objects.exchange import Request

# These move bytes, or tell about the server, in ways that are not recorded.
_NOT_SERVED = ("sendto", "sendmsg", "sendfile", "recvmsg", "recvmsg_into", "recvfrom", "recvfrom_into", "dup", "detach")
_NOT_SERVED_IN_TLS = ("getpeercert", "get_channel_binding", "cipher", "version", "unwrap")


class _Linked:
    __slots__ = ()

    def sendall(self: Any, data: Any, flags: int = 0) -> None:
        if _is_unusual(self, flags & ~getattr(socket, "MSG_NOSIGNAL", 0)):
            super().sendall(data, flags)  # type: ignore[misc]
        else:
            self.send(data)

    def send(self: Any, data: Any, flags: int = 0) -> int:
        if _is_unusual(self, flags & ~getattr(socket, "MSG_NOSIGNAL", 0)):
            return int(super().send(data, flags))  # type: ignore[misc]
        whole = bytes(memoryview(data))
        links[self].send(whole)
        return len(whole)

    def recv(self: Any, size: int = 1024, flags: int = 0) -> bytes:
        if size <= 0 or _is_unusual(self, flags & ~(socket.MSG_WAITALL | socket.MSG_PEEK)):
            return links[self].take(size) or bytes(super().recv(size, flags) if size else b"")  # type: ignore[misc]
        link = links[self]
        if self.gettimeout() == 0:
            flags &= ~socket.MSG_WAITALL
            is_readable = link.is_readable(partial(link.read_ahead, size), timeout=0)
            link.looked(is_readable, timeout=0)
            if not is_readable:
                raise self._nothing_yet()
        data = run_blocking(link.receive_by(None, size))
        while (
            flags & socket.MSG_WAITALL
            and 0 < len(data) < size
            and (more := run_blocking(link.receive_by(None, size - len(data))))
        ):
            data += more
        if flags & socket.MSG_PEEK:
            link.put_back(data)
        return data

    def recv_into(self: Any, buffer: Any, nbytes: int | None = 0, flags: int = 0) -> int:
        view = memoryview(buffer).cast("B")
        data = self.recv(nbytes or len(view), flags)
        view[: len(data)] = data
        return len(data)

    def fileno(self: Any) -> int:
        if current():
            links[self].is_polled = True
        return int(super().fileno())  # type: ignore[misc]

    def getsockopt(self: Any, *arguments: Any) -> Any:
        real = partial(super().getsockopt, *arguments)  # type: ignore[misc]
        is_error = arguments == (socket.SOL_SOCKET, socket.SO_ERROR)
        return links[self].number("error of", real) if is_error else real()

    def _nothing_yet(self) -> OSError:
        return BlockingIOError(errno.EAGAIN, os.strerror(errno.EAGAIN))

    def getpeername(self: Any) -> Any:
        link = links[self]
        return link.address if link.is_deferred and current() else super().getpeername()  # type: ignore[misc]

    def shutdown(self: Any, how: int) -> None:
        link = links[self]
        link.flush()
        if not link.is_deferred:
            super().shutdown(how)  # type: ignore[misc]
        elif link.opened:
            link.opened.shutdown(how)

    def _real_close(self: Any) -> None:
        link = links.get(self)  # The collector may have dropped it already.
        try:
            with suppress(OSError):
                while link and link.has_half_a_head:  # The program has seen part of it, so the step must hold it.
                    run_blocking(link.receive_by(None, 1))
            if link:
                link.end()
        finally:
            if link and link.opened:
                link.opened.close()
            super()._real_close()  # type: ignore[misc]


class _LinkedTls(_Linked):
    __slots__ = ()

    def write(self: Any, data: Any) -> Any:
        return self.send(data)

    def read(self: Any, len: int = 1024, buffer: Any = None) -> Any:
        if _is_unusual(self, 0):
            return super().read(len, buffer)  # type: ignore[misc]
        return self.recv(len) if buffer is None else self.recv_into(buffer, len)

    def pending(self: Any) -> Any:
        return links[self].unread_bytes + super().pending()  # type: ignore[misc]

    def do_handshake(self: Any, block: bool = False) -> None:
        """It always blocks, since the number of tries could not be replayed."""
        link = links[self]
        handshake = partial(link.retrying, partial(super().do_handshake, block))  # type: ignore[misc]
        if session := current():
            run_blocking(link.set_up(session, "secure", handshake))
        elif not link.is_deferred:
            run_blocking(handshake())

    def selected_alpn_protocol(self: Any) -> Any:
        return links[self].agreed_protocol()

    def _nothing_yet(self) -> OSError:
        ssl = sys.modules["ssl"]
        return ssl.SSLWantReadError(ssl.SSL_ERROR_WANT_READ, "The operation did not complete (read)")  # type: ignore[no-any-return]


def _is_unusual(sock: Any, flags: int) -> bool:
    """Return whether this send or receive is left to the socket itself, and report that as a gap."""
    if socket.socket.fileno(sock) < 0:
        return True
    link = links[sock]
    if flags or (link.has_given_up and sock.gettimeout() == 0 and not link.is_deferred):
        link.give_up("a flag")
        return True
    return False


def _not_served(name: str) -> Function:
    def method(sock: Any, *arguments: Any, **options: Any) -> Any:
        if current():
            links[sock].give_up(f"{name}()")
        return getattr(super(_Linked, sock), name)(*arguments, **options)

    return method


@cache
def _linked_class(cls: type) -> type:
    is_tls = hasattr(cls, "do_handshake")
    names = (*_NOT_SERVED, *(_NOT_SERVED_IN_TLS if is_tls else ()))
    members = {"__slots__": (), "__module__": cls.__module__} | {name: _not_served(name) for name in names}
    return type(cls.__name__, (_LinkedTls if is_tls else _Linked, cls), members)


def adopt(link: SocketLink, sock: Any) -> None:
    cls: type = type(sock)
    link.adopt(sock, _linked_class(cls))


async def connect_awaited(sock: Any, address: Any, connect: Callable[[], Awaitable[None]]) -> None:
    """Connect a socket in an event loop's way."""
    if (session := _session_for(sock, address)) is None:
        return await connect()
    link = SocketLink(session, address)
    link.is_watched = True
    await link.set_up(session, "connect", connect)
    return adopt(link, sock)


def _session_for(sock: Any, address: Any) -> Session | None:
    return session_for(address) if sock.type == socket.SOCK_STREAM and sock not in links else None


def _secure_later(link: SocketLink, wrap: Callable[[Any], Any]) -> None:
    async def upgrade() -> None:
        link.opened.settimeout(link.opened.gettimeout() or None)
        link.opened = wrap(link.opened)

    if link.is_deferred:
        run_blocking(link.upgrade(upgrade))


def _begin_connecting(link: SocketLink, sock: Any, connect: Callable[[], None]) -> None:
    """A socket that does not block learns later whether it has connected, from `getsockopt` or a failure."""

    def real() -> int:
        try:
            with lanes.suppress_capture(lanes.LIVE_CALL):
                connect()
        except OSError as error:
            if type(error).__module__ != "builtins" or not error.errno:
                raise
            return error.errno
        return 0

    code = link.number("begin to connect", real, errno.EINPROGRESS)
    if code in (0, errno.EINPROGRESS):
        adopt(link, sock)
    if code:
        raise OSError(code, os.strerror(code))


def _set_up(link: SocketLink, session: Session, verb: str, action: Callable[[], Any]) -> Any:
    """Return what the action returns, or None if it is deferred."""
    result = None

    async def perform() -> None:
        nonlocal result
        result = action()

    run_blocking(link.set_up(session, verb, perform))
    return result


def _connect(original: Function) -> Function:
    def connect(sock: Any, address: Any) -> None:
        if (session := _session_for(sock, address)) is None:
            original(sock, address)
            return
        context = getattr(sock, "context", None)
        link = SocketLink(session, address, is_tls=context is not None)
        if context:
            _secure_later(link, partial(context.wrap_socket, server_hostname=sock.server_hostname))
        if sock.gettimeout() == 0:
            _begin_connecting(link, sock, partial(original, sock, address))
        else:
            _set_up(link, session, "connect", partial(original, sock, address))
            adopt(link, sock)

    return connect


def _connect_ex(original: Function) -> Function:
    def connect_ex(sock: Any, address: Any) -> int:
        if _session_for(sock, address) is None:
            return int(original(sock, address))
        try:
            sock.connect(address)
        except OSError as error:
            if type(error).__module__ != "builtins":  # A failure to look the host up, or of TLS, is raised.
                raise
            return error.errno or socket.EAGAIN
        return 0

    return connect_ex


def _create_connection(original: Function) -> Function:
    """The look-up, and the tries of each address, are one piece of set-up."""

    def create_connection(address: Any, *arguments: Any, **options: Any) -> Any:
        timeout = arguments[0] if arguments else options.get("timeout", socket.getdefaulttimeout())
        if timeout == 0 or (session := session_for(address)) is None:
            return original(address, *arguments, **options)
        link = SocketLink(session, address)
        sock = _set_up(link, session, "connect", partial(original, address, *arguments, **options))
        if sock is None:
            sock = socket.socket()
            if isinstance(timeout, int | float | None):
                sock.settimeout(timeout)
        adopt(link, sock)
        return sock

    return create_connection


def _getaddrinfo(original: Function) -> Function:
    def getaddrinfo(host: Any, port: Any, *arguments: Any, **options: Any) -> Any:
        real, session = partial(original, host, port, *arguments, **options), current_answered()
        if session is None or session.has_first_rules or not (host and port):
            return real()
        name = os.fsdecode(host)
        with suppress(ValueError):
            if not options.get("flags", arguments[3] if arguments[3:] else 0) & socket.AI_NUMERICHOST:
                ipaddress.ip_address(name)
            with lanes.suppress_capture():  # An address needs no look-up.
                return real()
        request = Request("look up", f"{name}:{port}", [("via", "socket")])
        found = FunctionCall(session, "tool", f"look up {name}", request, [*arguments, options], effect=False).call(
            real
        )
        session.part(Connections).names.update({address[0]: name for *_, address in found})
        return found

    return getaddrinfo


def _wrap_socket(original: Function) -> Function:
    def wrap_socket(context: Any, sock: Any, *arguments: Any, **options: Any) -> Any:
        link, wrap = links.get(sock), partial(original, context, sock, *arguments, **options)
        if link is None:
            return wrap()
        link.is_tls = True
        _secure_later(link, lambda plain: original(context, plain, *arguments, **options))
        session = current()
        wrapped = _set_up(link, session, "secure", wrap) if session else None
        if wrapped is None:
            with lanes.suppress_capture():
                wrapped = wrap()
        link.release(sock)
        adopt(link, wrapped)
        return wrapped

    return wrap_socket


def _socket_patches(module: Any) -> list[Patch]:
    return [
        Patch(module.socket, "connect", _connect),
        Patch(module.socket, "connect_ex", _connect_ex),
        Patch(module, "create_connection", _create_connection),
        Patch(module, "getaddrinfo", _getaddrinfo),
    ]


def _tls_patches(ssl: Any) -> list[Patch]:
    return [
        Patch(ssl.SSLSocket, "connect", _connect),
        Patch(ssl.SSLSocket, "connect_ex", _connect_ex),
        Patch(ssl.SSLContext, "wrap_socket", _wrap_socket),
    ]


BOUNDARIES = [
    Boundary("socket", "socket", _socket_patches, requires=["socket._real_close"]),
    Boundary("socket", "ssl", _tls_patches, requires=["SSLContext._wrap_socket"]),
]
