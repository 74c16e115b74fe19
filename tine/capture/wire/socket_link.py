"""The link behind a socket that the program has connected, whether it blocks, is polled, or is awaited."""

import select
import socket
import weakref
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from tine.capture.wire.link import READ_BYTES, Link
from tine.engine import lanes
from tine.engine.session import Session
from tine.engine.waiting import Waiting

T = TypeVar("T")
Pause = Callable[[Any], Awaitable[None]]  # It waits, in an event loop's way, until a socket is readable.

links: "weakref.WeakKeyDictionary[Any, SocketLink]" = weakref.WeakKeyDictionary()
_by_descriptor: "weakref.WeakValueDictionary[int, SocketLink]" = weakref.WeakValueDictionary()


def link_of(file: Any) -> "SocketLink | None":
    """Return the link of a socket, or of its descriptor."""
    if not isinstance(file, int):
        return links.get(file) if isinstance(file, socket.socket) else None
    link = _by_descriptor.get(file)
    sock = link and link.socket()
    return link if sock and sock in links and socket.socket.fileno(sock) == file else None


def run_blocking(coroutine: Coroutine[Any, Any, T]) -> T:
    try:
        coroutine.send(None)
    except StopIteration as end:
        return end.value  # type: ignore[no-any-return]
    raise AssertionError("a blocking socket suspended")


def _would_block(error: OSError) -> bool:
    return isinstance(error, BlockingIOError) or type(error).__name__ in ("SSLWantReadError", "SSLWantWriteError")


def _is_ready(sock: Any, event: int, milliseconds: int | None = None) -> bool:
    with lanes.suppress_capture():
        poller = select.poll()
        poller.register(socket.socket.fileno(sock), event)
        return bool(poller.poll(milliseconds))


class SocketLink(Link):
    """The real connection is the program's own socket, or one that is opened later if connecting was deferred."""

    def __init__(self, session: Session, address: Any, is_tls: bool = False) -> None:
        super().__init__(session, address, is_tls)
        self.opened: Any = None
        self.socket: Callable[[], Any] = lambda: None
        self._pause: Pause | None = None
        self._own_tls: Any = None  # It does what the program meant to do in memory.
        self._ahead: bytes | OSError | None = None  # A look at a socket that does not block has taken this.
        self._has_left_a_byte = False

    def adopt(self, sock: Any, cls: type) -> None:
        sock.__class__ = cls
        self.socket, links[sock], _by_descriptor[socket.socket.fileno(sock)] = weakref.ref(sock), self, self

    def release(self, sock: Any) -> None:
        """Make the socket an ordinary one again. Closing it then does not end the link."""
        sock.__class__ = type(sock).__bases__[-1]
        del links[sock]

    @property
    def is_open(self) -> bool:
        return not self.is_deferred or self.opened is not None

    @property
    def tls(self) -> Any:
        return self._own_tls or getattr(self.opened or self.socket(), "_sslobj", None)

    async def receive_by(self, pause: Pause | None, size: int) -> bytes:
        self._pause = pause
        try:
            return await self.receive(size)
        finally:
            self._pause = None

    def write(self, data: bytes) -> None:
        sock, rest = self._real(), memoryview(data)
        while rest:
            try:
                rest = rest[self.tls.write(rest) if self.tls else socket.socket.send(sock, rest) :]
            except OSError as error:
                if not _would_block(error):
                    raise
                _is_ready(sock, select.POLLIN if type(error).__name__ == "SSLWantReadError" else select.POLLOUT)

    async def read(self, size: int) -> bytes:
        ahead, self._ahead = self._ahead, None
        if isinstance(ahead, OSError):
            raise ahead
        if ahead is not None:
            return ahead
        sock = self._real()
        if self.is_deferred or self.tls or self.is_polled or size < READ_BYTES or sock.gettimeout() == 0:
            return await self.retrying(partial(self._receive_now, size))
        # This may be more than the program asked for. The last byte stays in the socket, or a poll could hang.
        data = bytes(socket.socket.recv(sock, size, socket.MSG_PEEK))
        if len(data) > 1:
            socket.socket.recv(sock, len(data) - 1)
        self._has_left_a_byte = bool(data)
        return data

    def take(self, size: int) -> bytes:
        data = super().take(size)
        if self._has_left_a_byte and not self.unread_bytes:
            self._has_left_a_byte = False
            with suppress(OSError):
                socket.socket.recv(self.socket(), 1)
        return data

    async def wait(self, waiting: Waiting[T]) -> T:
        return await waiting if self._pause else waiting.block()

    async def secure(self, context: Any, host: str | None) -> None:
        self._own_tls = context._wrap_socket(self._real(), False, host)
        await self.retrying(self._own_tls.do_handshake)

    def end_tls(self) -> None:
        if self._own_tls:
            with suppress(OSError):
                self._own_tls.shutdown()
            self._own_tls = None
        self.is_tls = False

    def opened_is_readable(self) -> bool:
        """Return what a poll of the program's own descriptor would miss."""
        is_held = self._ahead is not None or (self._own_tls and self._own_tls.pending())
        return bool(is_held or (self.opened and _is_ready(self.opened, select.POLLIN, 0)))

    def read_ahead(self, size: int) -> bool:
        """Return whether a socket that does not block has something to give. Under TLS, only reading tells."""
        if self._ahead is None:
            try:
                self._ahead = self._receive_now(size)
            except OSError as error:
                self._ahead = None if _would_block(error) else error
        return self._ahead is not None

    async def retrying(self, operation: Callable[[], T]) -> T:
        while True:
            try:
                return operation()
            except OSError as error:
                if not _would_block(error):
                    raise
                wants_to_write = type(error).__name__ == "SSLWantWriteError"
            if self._pause and not wants_to_write:
                await self._pause(self._real())
            else:
                _is_ready(self._real(), select.POLLOUT if wants_to_write else select.POLLIN)

    def _receive_now(self, size: int) -> bytes:
        sock = self._real()
        if self.tls is None:
            return bytes(socket.socket.recv(sock, size))
        try:
            return bytes(self.tls.read(size))
        except OSError as error:
            if type(error).__name__ == "SSLEOFError" and getattr(sock, "suppress_ragged_eofs", True):
                return b""
            raise

    def _real(self) -> Any:
        sock = self.socket()
        if not self.is_deferred:
            return sock
        if self.opened is None:
            if isinstance(self.address, tuple):
                self.opened = socket.create_connection(self.address[:2], sock.gettimeout() or None)
            else:
                self.opened = socket.socket(sock.family)
                self.opened.connect(self.address)
            pause, self._pause = self._pause, None
            try:
                run_blocking(self.catch_up())
            except BaseException:
                self.opened.close()  # Nothing may be sent without the tunnel or the TLS that the program asked for.
                raise
            finally:
                self._pause = pause
        self.opened.settimeout(sock.gettimeout())
        return self.opened
