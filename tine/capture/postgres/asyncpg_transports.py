"""What lies below asyncpg's protocol: a real connection that tine can watch, or a stand-in that never connected."""

import struct
from collections.abc import Callable, Coroutine, Sequence
from typing import Any, TypeVar

from tine.capture.postgres import frames
from tine.capture.postgres.libpq import REPORTED
from tine.capture.postgres.link import Results
from tine.capture.postgres.results import Result, Transaction
from tine.capture.postgres.sql import Statement
from tine.engine import lanes

T = TypeVar("T")

PID = "backend_pid number"
_TOLD = (*REPORTED, "crdb_version", "crate_version", "padb_revision")  # asyncpg knows a server's kind by the last.
LAST_OF_A_REQUEST = b"SHQ"  # These are a sync, a flush and a plain query.
LAST_OF_A_COPY = b"cf"  # It is done, or has failed.


class Tap:
    """The transport of one connection. Without a `real` one below it, it is a stand-in.

    While `held` is a list, what asyncpg writes goes there, and `is_whole` is called after one of the `last_letters`.
    While `heard` is a list, it gets a copy of what the server sends.
    """

    def __init__(self, protocol: Any, real: Any = None, loop: Any = None) -> None:
        self.protocol, self.real, self._loop = protocol, real, loop
        self.held: list[bytes] | None = None
        self.heard: list[bytes] | None = None
        self.last_letters = LAST_OF_A_REQUEST
        self.has_dropped_a_copy = False
        self.is_whole: Callable[[], object] = lambda: None
        self.on_abort: Callable[[], object] = lambda: None
        self._ready = frames.ready("none")  # The last message that told the state of the transaction.

    def __getattr__(self, name: str) -> Any:
        return getattr(self.real, name)

    def get_extra_info(self, name: str, default: Any = None) -> Any:
        return self.real.get_extra_info(name, default) if self.real else default

    def write(self, data: Any) -> None:
        if self.held is not None:
            self.held.append(data := bytes(data))
            self.has_dropped_a_copy = data.startswith(b"f")
            if any(letter in self.last_letters for letter, _ in frames.frames(data)):
                self.is_whole()
        elif self.real:
            self.real.write(data)
        elif bytes(data[:1]) == b"C":  # It closes a statement, which no server has heard of.
            self._loop.call_soon(self.answer, frames.frame(b"3") + self._ready)
        elif bytes(data[:1]) == b"X" and not self._loop.is_closed():
            self._loop.call_soon(self.protocol.connection_lost, None)

    def writelines(self, pieces: Sequence[Any]) -> None:
        for piece in pieces:
            self.write(piece)

    def pause_reading(self) -> None:
        """Only a COPY pauses, for a slow receiver. One that is a step is read whole."""
        if self.real and self.heard is None:
            self.real.pause_reading()

    def resume_reading(self) -> None:
        if self.real:
            self.real.resume_reading()

    def abort(self) -> None:
        (self.real.abort if self.real else self.on_abort)()

    def answer(self, data: bytes) -> None:
        """Give asyncpg what the server did not send."""
        self.protocol.data_received(data)

    def received(self, data: bytes) -> None:
        if self.heard is not None:
            self.heard.append(data)
        if data[-6:-1] == self._ready[:-1]:
            self._ready = data[-6:]

    # With these, a real connection is the `Server` of a `Link`.

    def run(self, statement: Statement) -> list[Result]:
        raise AssertionError("a connection of the program's own is never served, and so has nothing to catch up with")

    def transaction(self) -> Transaction:
        if not self.protocol.is_connected():
            return "closed"
        if not self.protocol.is_in_transaction():
            return "none"
        return "failed" if self._ready == frames.ready("failed") else "open"

    def facts(self) -> dict[str, Any]:
        return facts_of(self.protocol)


def facts_of(protocol: Any) -> dict[str, Any]:
    settings = protocol.get_settings()
    return {name: getattr(settings, name) for name in _TOLD if hasattr(settings, name)} | {
        PID: protocol.get_server_pid()
    }


def greeting(facts: dict[str, Any]) -> bytes:
    """Return what a server says to a client that needs no password."""
    signed_in, key = frames.frame(b"R", bytes(4)), frames.frame(b"K", struct.pack("!ii", facts.get(PID, 0), 0))
    return signed_in + frames.reporting(facts) + key + frames.ready("none")


class Backend:
    """The `Server` behind a stand-in. asyncpg signs in, and tine then takes the transport over.

    A `Server` blocks, and the program's loop is running meanwhile. So this one has a loop and a thread of its own.
    """

    def __init__(self, connect: Callable[[Any], Coroutine[Any, Any, Any]]) -> None:
        import asyncio
        from concurrent.futures import ThreadPoolExecutor

        self._loop, self._thread = asyncio.new_event_loop(), ThreadPoolExecutor(1)
        self._transaction: Transaction = "none"
        self._is_closed = False
        self._submit(self._open(connect)).result()

    def run(self, statement: Statement) -> list[Result]:
        results: Results = self.start([statement]).result()
        return results[0]

    def start(self, statements: Sequence[Statement]) -> Any:
        """Return a future for the results of one round trip."""
        return self._submit(self._round_trip(statements))

    def transaction(self) -> Transaction:
        return self._transaction

    def facts(self) -> dict[str, Any]:
        return dict(self._facts)

    def close(self) -> None:
        async def terminate() -> None:
            self._connection.terminate()

        if not self._is_closed:
            self._is_closed = True
            self._submit(terminate())
            self._thread.shutdown(wait=False)

    def _submit(self, work: Coroutine[Any, Any, T]) -> Any:
        def run() -> T:
            with lanes.suppress_capture(lanes.LIVE_CALL):
                return self._loop.run_until_complete(work)

        with lanes.suppress_capture(lanes.LIVE_CALL):
            return self._thread.submit(run)

    async def _open(self, connect: Callable[[Any], Coroutine[Any, Any, Any]]) -> None:
        import asyncio

        self._connection = await connect(self._loop)
        self._facts, self._reader = facts_of(self._connection._protocol), asyncio.StreamReader()
        self._connection._transport.set_protocol(asyncio.StreamReaderProtocol(self._reader))

    async def _round_trip(self, statements: Sequence[Statement]) -> Results:
        self._connection._transport.write(frames.request_for(statements))
        received: list[frames.Frame] = []
        while not received or received[-1][0] != b"Z":
            try:
                head = await self._reader.readexactly(5)
                received.append((head[:1], await self._reader.readexactly(int.from_bytes(head[1:]) - 4)))
            except EOFError:
                self._transaction = "closed"
                raise ConnectionResetError("the server closed the connection") from None
        self._transaction = frames.STATUS[received[-1][1]]
        self._facts |= frames.facts_in(received)
        return frames.results_in(received, statements)
