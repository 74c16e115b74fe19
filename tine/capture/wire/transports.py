"""Stand-ins for asyncio's transports: one that a stream's writer writes to, and one that also calls a `Protocol`."""

import socket
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, TypeVar

from tine.capture.wire.link import READ_BYTES, Link
from tine.engine import lanes
from tine.engine.session import Session, current
from tine.engine.waiting import Waiting

T = TypeVar("T")

_USUAL_LIMITS = (1 << 14, 1 << 16)
_SLICE_SECONDS = 0.002


class StreamLink(Link):
    """The real connection is a pair of streams, which the program does not see."""

    def __init__(self, session: Session, address: Any, is_tls: bool, connect: Callable[[], Awaitable[Any]]) -> None:
        super().__init__(session, address, is_tls)
        self.reader: Any = None
        self.writer: Any = None
        self.opening: Any = None
        self._connect = connect
        self._unsent: list[bytes] = []

    async def open(self) -> None:
        self.reader, self.writer = await self._connect()
        try:
            await self.catch_up()
        except BaseException:
            self.writer.transport.abort()  # Nothing may be sent without the tunnel or the TLS that was asked for.
            raise
        if self._unsent:
            self.writer.write(b"".join(self._unsent))

    @property
    def is_open(self) -> bool:
        return bool(self.writer or self.opening)

    @property
    def is_opening(self) -> bool:
        """Whether a task other than the caller's is still opening a deferred connection."""
        return bool(self.opening and not self.opening.done() and self.opening is not lanes.running_task())

    @property
    def tls(self) -> Any:
        return self.writer and self.writer.get_extra_info("ssl_object")

    def write(self, data: bytes) -> None:
        if self.writer and not self.is_opening:
            self.writer.write(data)
        else:
            self._unsent.append(data)
            self._start_opening()

    async def read(self, size: int) -> bytes:
        if self.is_opening or not self.writer:
            await self._start_opening()
        return bytes(await self.reader.read(size))

    async def wait(self, waiting: Waiting[T]) -> T:
        return await waiting

    async def secure(self, context: Any, host: str | None) -> None:
        await self.writer.start_tls(context, server_hostname=host)

    async def start_tls(self, *arguments: Any, **options: Any) -> None:
        await self.begin_tls(lambda: self.writer.start_tls(*arguments, **options))

    async def upgrade(self, action: Callable[[], Awaitable[None]]) -> None:
        if self.opening:
            await self.opening
        await super().upgrade(action)

    def end_tls(self) -> None:
        """asyncio cannot go back to plain bytes."""
        self.on_transport("close")

    async def on_writer(self, method: str) -> None:
        """Wait for a method of the real writer, if there is one."""
        with lanes.suppress_capture(lanes.LIVE_CALL):
            if self.opening:
                await self.opening
            if self.writer:
                await getattr(self.writer, method)()

    def on_transport(self, method: str) -> None:
        """Call a method of the real transport, once what was written before has got there."""
        if self.is_opening:
            self.opening.add_done_callback(lambda _: self.on_transport(method.replace("abort", "close")))
        elif self.writer and not self.writer.is_closing():
            with lanes.suppress_capture():
                getattr(self.writer.transport, method)()

    def _start_opening(self) -> Any:
        import asyncio

        self.opening = self.opening or asyncio.ensure_future(self.open())
        return self.opening


class _Socket:
    """What a transport shows of its socket. A served connection has a spare one, whose options can be set."""

    def __init__(self, link: StreamLink) -> None:
        self._link = link
        self.spare: Any = None

    def __getattr__(self, name: str) -> Any:
        if name in ("dup", "detach", "shutdown", "_sock"):
            self._link.give_up(f"the {name} of the transport's socket")
        if self._link.writer:
            return getattr(self._link.writer.get_extra_info("socket"), name)
        if name == "getpeername":
            return lambda: self._link.address
        self.spare = self.spare or socket.socket(
            socket.AF_INET if isinstance(self._link.address, tuple) else socket.AF_UNIX
        )
        return getattr(self.spare, name)


class Transport:
    def __init__(self, link: StreamLink, closed: Callable[[], None]) -> None:
        self._link, self._closed = link, closed
        self._socket = _Socket(link)
        self._is_closing = False

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        self._link.give_up(f"the transport's {name}()")
        return getattr(self._link.writer.transport, name)

    def set_write_buffer_limits(self, *arguments: Any, **options: Any) -> None:
        if self._link.writer:
            self._link.writer.transport.set_write_buffer_limits(*arguments, **options)

    def get_write_buffer_limits(self) -> Any:
        return self._link.writer.transport.get_write_buffer_limits() if self._link.writer else _USUAL_LIMITS

    def get_write_buffer_size(self) -> Any:
        return self._link.writer.transport.get_write_buffer_size() if self._link.writer else 0

    def write(self, data: Any) -> None:
        if not self._is_closing:
            self._link.send(bytes(memoryview(data)))

    def writelines(self, lines: Any) -> None:
        self.write(b"".join(lines))

    def can_write_eof(self) -> bool:
        return not self._link.is_tls

    def write_eof(self) -> None:
        self._link.flush()
        self._link.on_transport("write_eof")

    def get_extra_info(self, name: str, default: Any = None) -> Any:
        if name in ("peercert", "cipher", "ssl_object") and self._link.is_tls:
            self._link.give_up(f"the transport's {name}")
        if name == "socket":
            return self._socket
        if self._link.writer:
            return self._link.writer.get_extra_info(name, default)
        return getattr(self._socket, f"get{name}")() if name in ("peername", "sockname") else default

    def is_closing(self) -> bool:
        return self._is_closing

    def close(self, how: str = "close") -> None:
        if not self._is_closing:
            self._is_closing = True
            self._link.end()
            self._closed()
            self._link.on_transport(how)
            if self._socket.spare:
                self._socket.spare.close()

    def abort(self) -> None:
        self.close("abort")


class CallingTransport(Transport):
    """A task hands the protocol what comes. A receive begins only then, so a silent server makes no step."""

    def __init__(self, session: Session, address: Any, is_tls: bool, connect: Callable[..., Awaitable[Any]]) -> None:
        import asyncio

        super().__init__(StreamLink(session, address, is_tls, partial(self._open, connect)), self._lose)
        self._loop, self._changed = asyncio.get_running_loop(), asyncio.Event()
        self._run = session.lane.owner
        self._protocol: Any = None
        self._task: Any = None
        self._failure: Exception | None = None
        self._is_paused = False
        self._waiting_in: Session | None = None

    async def start(self, session: Session, protocol_factory: Callable[[], Any]) -> tuple[Any, Any]:
        await self._link.set_up(session, "connect", self._link.open)
        self._protocol = protocol = protocol_factory()
        protocol.connection_made(self)
        self._task = self._loop.create_task(self._hand_over())
        return self, protocol

    async def start_tls(self, protocol: Any, *arguments: Any, **options: Any) -> "CallingTransport":
        was_paused, self._is_paused, self._protocol = self._is_paused, True, protocol
        await self._link.start_tls(*arguments, **options)
        self._is_paused = was_paused
        self._changed.set()
        return self

    def get_protocol(self) -> Any:
        return self._protocol

    def set_protocol(self, protocol: Any) -> None:
        self._protocol = protocol

    def is_reading(self) -> bool:
        return not (self._is_paused or self._is_closing)

    def pause_reading(self) -> None:
        if self._waiting_in and not self._is_paused:  # This is how anyio gives up on a receive.
            self._link.looked(False, None, self._waiting_in)
        self._is_paused, self._waiting_in = True, None

    def resume_reading(self) -> None:
        self._is_paused = False
        self._changed.set()

    def write(self, data: Any) -> None:
        if (session := current()) is None or session.lane.owner is not self._run:
            self._link.give_up("a send from a tool or another run")  # The answer would be recorded in this one.
        super().write(data)
        self._changed.set()

    async def _open(self, connect: Callable[..., Awaitable[Any]]) -> tuple[Any, Any]:
        import asyncio

        outer, reader = self, asyncio.StreamReader()

        class Below(asyncio.StreamReaderProtocol):
            def data_received(self, data: bytes) -> None:
                super().data_received(data)
                outer._changed.set()

            def eof_received(self) -> Any:
                outer._changed.set()
                return super().eof_received()

            def connection_lost(self, error: Any) -> None:
                super().connection_lost(error)
                outer._changed.set()

            def pause_writing(self) -> None:
                super().pause_writing()
                outer._protocol.pause_writing()

            def resume_writing(self) -> None:
                super().resume_writing()
                outer._protocol.resume_writing()

        if self._link.opening:
            self._link.opening.add_done_callback(lambda _: self._changed.set())
        transport, below = await connect(partial(Below, reader))
        return reader, asyncio.StreamWriter(transport, below, reader, self._loop)

    def _has_come(self) -> bool:
        reader = self._link.reader
        return not self._link.is_opening and (not reader or reader._buffer or reader._eof or reader.exception())

    async def _until(self, is_over: Callable[[], bool]) -> None:
        while not is_over():
            self._changed.clear()
            timer = self._loop.call_later(_SLICE_SECONDS, self._changed.set) if self._link.is_served else None
            await self._changed.wait()
            if timer:
                timer.cancel()

    def _may_receive(self) -> bool:
        if self._is_paused:
            return False
        if self._link.has_answer or self._link.is_readable(self._has_come, timeout=None):
            self._link.looked(True, None)
            self._waiting_in = None
            return True
        self._waiting_in = current()
        return False

    async def _hand_over(self) -> None:
        import asyncio

        try:
            while not self._is_closing:
                await self._until(self._may_receive)
                data = await self._link.receive(READ_BYTES)
                await self._until(self.is_reading)
                if not data:
                    return self.close() if not self._protocol.eof_received() or self._link.is_tls else None
                self._feed(data)
                await asyncio.sleep(0)  # Whoever was woken may pause.
        except Exception as error:
            if not isinstance(error, OSError):
                self._loop.call_exception_handler({"message": "Fatal error in a protocol", "exception": error})
            self._failure = error
            self.abort()
        return None

    def _feed(self, data: bytes) -> None:
        while data and hasattr(self._protocol, "get_buffer") and not self._is_closing:
            buffer = memoryview(self._protocol.get_buffer(len(data))).cast("B")
            if not (size := min(len(buffer), len(data))):
                raise RuntimeError("get_buffer() returned an empty buffer")
            buffer[:size], data = data[:size], data[size:]
            buffer.release()
            self._protocol.buffer_updated(size)
        if data and not self._is_closing:
            self._protocol.data_received(data)

    def _lose(self) -> None:
        self._waiting_in = None
        if not self._loop.is_closed():
            if self._task:
                self._task.cancel()
            self._loop.call_soon(self._protocol.connection_lost, self._failure)
