"""One connection of the program's, whose traffic becomes steps.

An HTTP request is held until it is whole, since only then can the session say who answers it. In any other protocol
each send and each receive is an effect. A live answer reaches the program byte for byte, as it arrives.

Connecting is no step, because a pool opens as many connections as timing makes it. Only a failure to connect is one.
While calls are served nothing is connected. The first live call opens the connection, with its tunnel and its TLS.

The methods that wait are coroutines, so that they are written once. Those of a blocking socket never suspend.
"""

import weakref
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from tine.capture.wire import memory_tls, messages
from tine.capture.wire.handshake import Handshake, readable
from tine.capture.wire.readiness import Readiness
from tine.engine import lanes, values
from tine.engine.exchange import Live, Served
from tine.engine.failures import raise_if
from tine.engine.session import WRAP_IT, Part, Session, current, current_answered
from tine.engine.waiting import Waiting
from tine.objects.exchange import Failure, Request, Response, header

T = TypeVar("T")

_VIA = "socket"
_HUNG_UP = Failure("EOFError", "the server closed the connection before the end of its answer")
READ_BYTES = 1 << 16

listeners: weakref.WeakSet[Any] = weakref.WeakSet()  # The sockets that this process has bound, or their servers.


def session_for(address: Any) -> Session | None:
    """Return the session that is to record a connection to this address. Without one, the guard reports it."""
    session = current_answered()
    if session is None or session.has_first_rules or lanes.is_onlooker() or not isinstance(address, tuple | str):
        return None
    # The program's own server would wait in vain for a connection that is served.
    for sock in (sock for listener in list(listeners) for sock in getattr(listener, "sockets", [listener])):
        with suppress(OSError):
            bound = sock.getsockname()
            if bound == address or (isinstance(address, tuple) and bound[1:2] == address[1:2]):
                return None
    return session


class Connections(Part):
    """A run's connections that have made no step yet, and the host names that it has looked up."""

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self.silent: set[Link] = set()
        self.names: dict[str, str] = {}
        self.opened: Counter[tuple[str, str]] = Counter()  # By lane and place.
        self.receives: Counter[str] = Counter()  # By lane.
        self.looked_at: set[Readiness] = set()

    def close(self) -> None:
        for readiness in list(self.looked_at):
            readiness.close()
        for link in self.silent:
            if link.is_polled and not link.is_watched:
                self.session.gap(_VIA, f"the descriptor of a connection to {link.place}", WRAP_IT, needs_world=True)
            elif link.is_new:
                self.session.uncompared(f"a connection to {link.place} that the recording does not have")


class Link(ABC):
    """A subclass has the real connection, blocking or under asyncio."""

    def __init__(self, session: Session, address: Any, is_tls: bool) -> None:
        self.address, self.is_tls = address, is_tls
        self.is_deferred = session.set_up().is_deferred
        self.is_polled = False  # The program has taken the descriptor.
        self.is_watched = False  # It did so to wait on it.
        self.is_new = False  # The recording does not say that this connection could be made.
        self._connections = session.part(Connections)
        self._connections.silent.add(self)
        self.place = str(address)
        if isinstance(address, tuple):
            host = self._connections.names.get(address[0], address[0])
            self.place = f"[{host}]:{address[1]}" if ":" in str(host) else f"{host}:{address[1]}"
        self._connections.opened[session.lane.name, self.place] += 1
        self._ordinal = self._connections.opened[session.lane.name, self.place]
        name = f"readable {session.credentials.text(self.place)} {self._ordinal}"
        self.readiness = Readiness(name, self._connections.receives)
        self._upgrades: list[Callable[[], Awaitable[None]]] = []  # A deferred connection owes these once it opens.
        self._owed: Callable[[], Awaitable[bytes]] | None = None  # The program has begun a tunnel, or TLS in memory.
        self._gap: tuple[str, str] | None = None
        self._handshake = Handshake()
        self._challenged: Live | None = None  # This receive lasts until the server has let the program in.
        self._request: messages.RequestReader | None = None
        self._answer: _LiveAnswer | _ServedAnswer | None = None
        self._unread = b""
        self._has_ended = self._has_turns = self._has_served_turns = False

    @abstractmethod
    def write(self, data: bytes) -> None:
        """Really send, and first connect if that was deferred."""

    @abstractmethod
    async def read(self, size: int) -> bytes:
        """Really receive, and first connect if that was deferred."""

    @abstractmethod
    async def wait(self, waiting: Waiting[T]) -> T: ...

    @abstractmethod
    async def secure(self, context: Any, host: str | None) -> None:
        """Really begin TLS."""

    @abstractmethod
    def end_tls(self) -> None: ...

    @property
    @abstractmethod
    def tls(self) -> Any:
        """The real connection's TLS object, if it has one."""

    @property
    @abstractmethod
    def is_open(self) -> bool:
        """Whether there is a real connection."""

    @property
    def is_between_requests(self) -> bool:
        return not (self._has_turns or self._answer or self._unread)

    @property
    def is_unused(self) -> bool:
        return not (self.readiness.sends or self._has_turns or self._request or self._gap or self.is_tls)

    @property
    def has_given_up(self) -> bool:
        return self._gap is not None

    @property
    def has_answer(self) -> bool:
        return self._answer is not None

    @property
    def is_served(self) -> bool:
        return not self.is_open or self._has_served_turns or isinstance(self._answer, _ServedAnswer)

    @property
    def _is_at_hand(self) -> bool:
        return bool(self._unread or self._has_ended or self._owed)

    def is_readable(self, real: Callable[[], bool], timeout: float | None) -> bool:
        """Return whether a receive would not wait. `timeout` is for how long the program will look."""
        if self._is_at_hand:
            return True
        if (session := current()) is None:
            return self.is_served or real()
        self._connections.looked_at.add(self.readiness)
        if not self.is_served:
            self.readiness.watched(session)
            return real()
        answer_is_due = self._answer.is_due if isinstance(self._answer, _ServedAnswer) else None
        return self.readiness.is_due(session, timeout, answer_is_due)

    def looked(self, is_readable: bool, timeout: float | None, session: Session | None = None) -> None:
        """Report that the program has found the connection readable, or has waited in vain."""
        session = session or current()
        if session and not (self._is_at_hand or self._challenged or (is_readable and self._answer)):
            self.readiness.found(session, is_readable, timeout, self.is_served)

    def number(self, what: str, real: Callable[[], int], usual: int = 0) -> int:
        """Return something that the real connection tells, or else told when it was recorded."""
        value = usual if self.is_deferred else real()
        if (session := current()) is None:
            return value
        recorded = session.read(f"{what} {session.credentials.text(self.place)}", lambda: value, _VIA)
        return recorded if self.is_deferred else value

    def agreed_protocol(self) -> str | None:
        def real() -> int:
            return int.from_bytes(((self.tls and self.tls.selected_alpn_protocol()) or "").encode())

        number = self.number("protocol of", real)
        return number.to_bytes((number.bit_length() + 7) // 8).decode() or None

    async def upgrade(self, action: Callable[[], Awaitable[None]]) -> None:
        """Do something to a deferred connection now if it has been opened, and otherwise when it is."""
        self._upgrades.append(action)
        if self.is_open:
            await self.catch_up()

    async def catch_up(self) -> None:
        with lanes.suppress_capture(lanes.LIVE_CALL):
            while self._upgrades:
                await self._upgrades.pop(0)()

    async def begin_tls(self, action: Callable[[], Awaitable[None]]) -> None:
        self.is_tls, session = True, current()
        if session:
            await self.set_up(session, "secure", action)
        if self.is_deferred or not session:
            await self.upgrade(action)

    async def set_up(self, session: Session, verb: str, perform: Callable[[], Awaitable[None]]) -> None:
        """Connect or begin TLS, or fail to do so as the recording did."""
        queue = f"{verb} {session.credentials.text(self.place)}"

        def unrecorded() -> int:
            self.is_new = self.is_deferred
            return 0

        if self.is_deferred:
            if session.read(queue, unrecorded, _VIA):
                exchange = await self.wait(self._begin(session, verb, effect=False))
                if isinstance(exchange, Served):
                    raise_if(await self.wait(exchange.whole()))
                else:
                    with exchange.sending():
                        await self.read(0)
                    exchange.deliver(b"null")
            return
        try:
            with lanes.suppress_capture(lanes.LIVE_CALL):
                await perform()
        except BaseException:
            session.read(queue, lambda: 1, _VIA)
            exchange = self._begin(session, verb, effect=False).block()
            if isinstance(exchange, Served):
                exchange.drop()
                raise
            with exchange.sending():
                raise
        session.read(queue, unrecorded, _VIA)

    def give_up(self, what: str, boundary: str = _VIA) -> None:
        """Report a gap, which stops a program that is being served. All later traffic is passed on unrecorded."""
        self._gap = self._gap or (f"a connection to {self.place}, with {what}", boundary)
        self._session()
        self.flush()

    def send(self, data: bytes) -> None:
        if lanes.is_onlooker():
            lanes.block("a send on the program's connection")
        if self._answer and current():
            self.give_up("a send during an HTTP answer")
        if self._owed:
            self.give_up("a send before its tunnel is open")
        if (session := self._session()) is None:
            return self._write_unrecorded(data)
        if not (self.is_tls or self.tls or self._request) and (tls := memory_tls.take_over(data, self)):
            self._owed = partial(self._secure_for, tls)
            return None
        if not (self._request or self._has_turns) and messages.REQUEST_LINE.match(data):
            with lanes.suppress_capture():
                self._request = messages.RequestReader(self._origin())
        if self._request is None:
            return self._send_turn(session, data) if data else None
        try:
            whole = self._request.feed(data)
        except messages.MalformedError:
            return self.flush()
        return self._send_request(session, self._request, *whole) if whole else None

    def flush(self) -> None:
        """Send what began like an HTTP request and is not a whole one."""
        if self._request:
            held, self._request, self._owed = bytes(self._request.raw), None, None
            session = self._session()
            self._send_turn(session, held) if session else self._write_unrecorded(held)

    async def receive(self, size: int) -> bytes:
        if self._owed:
            owed, self._owed = self._owed, None
            self._unread += await owed()
            return self.take(size)
        self.flush()
        if not self._unread and self._answer:
            answer = self._answer
            try:
                self._unread = await answer.read(size)
            finally:
                if answer.is_over:
                    self._answer, self._has_ended = None, answer.ends_connection
        elif not (self._unread or self._has_ended):
            session = self._session()
            self._unread = await (self._receive_turn(session, size) if session else self._read_unrecorded(size))
        return self.take(size)

    def take(self, size: int) -> bytes:
        """Return bytes that have been received already."""
        data, self._unread = self._unread[:size], self._unread[size:]
        return data

    def put_back(self, data: bytes) -> None:
        self._unread = data + self._unread

    @property
    def unread_bytes(self) -> int:
        return len(self._unread)

    def end(self) -> None:
        """Report that the program has closed the connection."""
        self.flush()
        self._connections.looked_at.discard(self.readiness)
        self.readiness.close()
        if self._challenged:
            self._challenged.close()
        answer, self._answer = self._answer, None
        if answer:
            answer.close()

    @property
    def has_half_a_head(self) -> bool:
        return isinstance(self._answer, _LiveAnswer) and self._answer.has_half_a_head

    def _session(self) -> Session | None:
        """Return the session that records the next bytes. A connection may outlive a run, or be used in a tool."""
        session = current()
        if session and self._gap:
            session.guard(self._gap[0], gap=self._gap[1])
            return None
        return session

    def _origin(self) -> str:
        scheme, usual_port = ("https", ":443") if self.is_tls else ("http", ":80")
        place = (
            self.place.removesuffix(usual_port) if isinstance(self.address, tuple) else self.place.replace("/", "%2F")
        )
        return f"{scheme}://{place}"

    def _write_unrecorded(self, data: bytes) -> None:
        self._check_may_connect()
        with lanes.suppress_capture(lanes.LIVE_CALL):
            self.write(data)

    async def _read_unrecorded(self, size: int) -> bytes:
        self._check_may_connect()
        with lanes.suppress_capture(lanes.LIVE_CALL):
            return await self.read(size)

    def _check_may_connect(self) -> None:
        # A session here has let the program past the guard.
        if self._has_served_turns or (self.is_deferred and not (current() or lanes.is_live_call())):
            raise ConnectionError(f"tine has served the connection to {self.place}, so no server is behind it")

    def _send_request(self, session: Session, reader: messages.RequestReader, request: Request, body: bytes) -> None:
        if upgrade := header(request.headers, "upgrade").lower():
            return self.give_up(f"an upgrade to {upgrade}", "websocket" if upgrade == "websocket" else _VIA)
        if request.method == "CONNECT":
            self._owed = partial(self._tunnel, session, request.target, bytes(reader.raw))
            return None
        self.readiness.sent()
        self._request, self._has_ended = None, False
        self._connections.silent.discard(self)
        exchange = session.begin_http(request, body).block()
        if isinstance(exchange, Served):
            self._answer = _ServedAnswer(self, session, request, exchange)
            return None
        is_edited = (exchange.request, exchange.body) != (request, body)
        with exchange.sending():
            self.write(reader.edited(exchange.request, exchange.body) if is_edited else bytes(reader.raw))
            self._answer = _LiveAnswer(self, session, request, exchange)
        return None

    async def _secure_for(self, tls: memory_tls.MemoryTls) -> bytes:
        try:
            await self.begin_tls(partial(self.secure, tls.context, tls.host))
        except OSError as error:
            tls.failure = error
        return memory_tls.SECURED

    async def _tunnel(self, session: Session, target: str, request: bytes) -> bytes:
        """Return the proxy's answer. Only where the tunnel leads is stored of the request, and it is no effect."""

        async def open_again() -> None:
            if not messages.opens_tunnel(await self._ask_proxy(request)):
                raise ConnectionError(f"the proxy has refused a tunnel to {target}")

        self._request = None
        self.readiness.sent()
        exchange = await self.wait(self._begin(session, "tunnel through", target, effect=False))
        if isinstance(exchange, Served):
            answer = await self._served_bytes(exchange)
            if messages.opens_tunnel(answer):
                await self.upgrade(open_again)
        else:
            with exchange.sending():
                answer = await self._ask_proxy(request)
            self._deliver(session, exchange, answer)
        if messages.opens_tunnel(answer):
            self.place, self.is_tls = target, False
        return answer

    async def _ask_proxy(self, request: bytes) -> bytes:
        """Read byte by byte, since what follows the answer is the server's."""
        self.write(request)
        reader, answer = messages.ResponseReader("CONNECT"), b""
        with suppress(messages.MalformedError):
            while not (answer.endswith(b"\r\n\r\n") and messages.opens_tunnel(answer)):
                answer += (byte := await self.read(1))
                if b"" in reader.feed(byte) or not byte:
                    break
        return answer

    def _send_turn(self, session: Session, data: bytes) -> None:
        if self._challenged:
            with self._challenged.sending():
                return self.write(data)
        if self._handshake.cannot_be_replayed(data, session.credentials):
            self.give_up("a handshake that cannot be replayed")
        if not self._may_take_turn():
            return self._write_unrecorded(data)
        with session.locked():
            stored = self._handshake.stored(data, session.credentials)
        exchange = self._begin(session, "send", stored, really_sent=data.decode("latin-1")).block()
        self.readiness.sent()
        if isinstance(exchange, Served):
            self._has_served_turns, self.readiness.is_owed = True, not exchange.is_kept
            exchange.drop()  # A send waits for nobody's turn.
            raise_if(exchange.peek())
            return None
        self._refuse_if_half_served(session, exchange)
        with exchange.sending():
            self.write(data)
        return exchange.deliver(b"null")

    async def _receive_turn(self, session: Session, size: int) -> bytes:
        if not self._may_take_turn():
            return await self._read_unrecorded(size)
        exchange: Live | Served | None
        exchange, self._challenged = self._challenged, None
        if exchange is None:
            self._connections.receives[session.lane.name] += 1
            self.readiness.is_owed = False
            exchange = await self.wait(self._begin(session, "receive"))
        if isinstance(exchange, Served):
            self._has_served_turns = True
            return self._handshake.heard(await self._served_bytes(exchange))
        self._refuse_if_half_served(session, exchange)
        with exchange.sending():
            # All that has come is one step, so that small reads do not cut a credential in two.
            data = await self.read(size if self.is_polled else max(size, READ_BYTES))
        if (kept := self._handshake.heard(data)) or not data:
            self._deliver(session, exchange, kept)
        else:
            self._challenged = exchange
        return data

    async def _served_bytes(self, exchange: Served) -> bytes:
        served = values.loads(raise_if(await self.wait(exchange.whole())) or b"null")
        return served if isinstance(served, bytes) else str(served or "").encode()

    def _deliver(self, session: Session, exchange: Live, data: bytes) -> None:
        with session.locked():
            stored = values.Encoder().dumps(readable(session.credentials.known.replaced(data)))
        exchange.deliver(stored)

    def _may_take_turn(self) -> bool:
        self._has_turns = True
        return self._gap is None

    def _refuse_if_half_served(self, session: Session, exchange: Live) -> None:
        if self._has_served_turns:
            exchange.withdraw()
            reason = f"the start of the conversation with {self.place} was served, so the server cannot go on with it"
            session.refuse(reason, f"fork before the connection is opened, or {WRAP_IT}")

    def _begin(
        self, session: Session, verb: str, sent: str | bytes = "", effect: bool = True, really_sent: str | None = None
    ) -> Waiting[Live | Served]:
        self._connections.silent.discard(self)
        headers = [("via", _VIA), *([("tls", "yes")] if self.is_tls else [])]
        if effect and self._ordinal > 1:  # The same bytes do something else on another connection.
            headers.append(("number", str(self._ordinal)))
        request = Request(verb, self.place, headers)
        body = values.Encoder().dumps([sent] if sent else [])
        return session.begin("tool", f"{verb} {self.place}", request, body, effect=effect, really_sent=really_sent)


def _came_with_head(session: Session, real: bool) -> bool:
    """Return whether the body began in the same read as the head. A program that reads only once can tell."""
    return bool(session.read("body with head", lambda: int(real), _VIA))


class _LiveAnswer:
    """Hands the server's bytes on, and reports the response that they spell."""

    def __init__(self, link: Link, session: Session, request: Request, exchange: Live) -> None:
        self._link, self._session, self._request, self._exchange = link, session, request, exchange
        self._reader = messages.ResponseReader(request.method)
        self._has_head = self.has_half_a_head = self.is_over = self.ends_connection = False

    async def read(self, size: int) -> bytes:
        self.is_over = True  # It is, if the read fails.
        with self._exchange.sending():
            try:
                data = await self._link.read(size)
            except BaseException:
                self._report_rest()
                raise
        self.is_over = False
        try:
            parts = list(self._reader.feed(data))
        except messages.MalformedError:
            self.is_over = True
            self._report_rest()
            if data:
                self._link.give_up("an answer that is not HTTP")
            with suppress(EOFError), self._exchange.sending():
                raise EOFError(_HUNG_UP.message) from None
            self.ends_connection = not data
            return data
        for part in parts:
            self._link.readiness.answered += 1 if isinstance(part, Response) else len(part)
            if isinstance(part, Response):
                self._has_head, self.ends_connection = True, messages.ends_connection(self._request, part)
                _came_with_head(self._session, not data.endswith(b"\r\n\r\n") or any(parts[1:]))
                self._exchange.respond(part)
            else:
                self.is_over = not self._exchange.relay(part)
        self.has_half_a_head = not self._has_head
        return data

    def close(self) -> None:
        self._report_rest()
        self._exchange.close()

    def _report_rest(self) -> None:
        if chunk := self._reader.unfinished_chunk():
            self._exchange.feed(chunk)


class _ServedAnswer:
    """Spells a recorded response as bytes."""

    def __init__(self, link: Link, session: Session, request: Request, exchange: Served) -> None:
        self._link, self._session, self._exchange, self._method = link, session, exchange, request.method
        self._left = exchange.response.length(request.method)
        self._has_head = self.is_over = False
        self.ends_connection = messages.ends_connection(request, exchange.response)

    @property
    def is_due(self) -> bool:
        return self._exchange.is_due

    async def read(self, size: int) -> bytes:
        if self._has_head:
            return await self._chunk()
        if failure := await self._link.wait(self._exchange.head()):
            return self._fail(failure)
        self._has_head, head = True, messages.head_bytes(self._exchange.response)
        self._link.readiness.answered += 1
        with_body = _came_with_head(self._session, False) and self._exchange.peek()
        if self._left == 0:
            await self._finish()
            return head
        return head + await self._chunk() if with_body else head

    def close(self) -> None:
        self._exchange.drop()

    async def _chunk(self) -> bytes:
        chunk = await self._link.wait(self._exchange.chunk())
        if isinstance(chunk, Failure):
            return self._fail(chunk)
        self._link.readiness.answered += len(chunk)
        if self._left is not None:
            self._left -= len(chunk)
        if not chunk or self._left == 0:
            await self._finish()
        is_chunked = messages.is_chunked(self._exchange.response, self._method)
        return b"%x\r\n%b\r\n" % (len(chunk), chunk) if is_chunked else chunk

    async def _finish(self) -> None:
        self.is_over = True
        await self._link.wait(self._exchange.close())

    def _fail(self, failure: Failure) -> bytes:
        self.is_over = True
        self.ends_connection = (failure.type, failure.message) == (_HUNG_UP.type, _HUNG_UP.message)
        return b"" if self.ends_connection else raise_if(failure)
