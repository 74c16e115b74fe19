"""asyncpg, whose protocol and codecs are compiled.

They always do their own work, above a transport of tine's. What they write for one call is held back and made a step.
Then it is either let through, or the answer is written for them, so a replay runs the real decoders.
"""

import sys
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Iterator, Sequence
from copy import copy
from dataclasses import dataclass, field
from functools import partial
from typing import Any, cast

from tine.capture.boundary import Boundary, Function, Patch
from tine.capture.postgres import frames
from tine.capture.postgres.asyncpg_transports import LAST_OF_A_COPY, LAST_OF_A_REQUEST, Backend, Tap, greeting
from tine.capture.postgres.link import IN_A_TOOL, VIA, Address, Link, Results, Server
from tine.capture.postgres.results import Result
from tine.capture.postgres.sql import Description, Statement
from tine.capture.work import Work, adrive
from tine.engine import lanes
from tine.engine.session import Part, Session, current_unless_first_rules

_PARAMETERS = {  # Each method of the protocol that makes a round trip, and its parameters up to the time-out.
    "query": ("query", "timeout"),
    "prepare": ("stmt_name", "query", "timeout"),
    "bind_execute": ("state", "args", "portal_name", "limit", "return_extra", "timeout"),
    "bind_execute_many": ("state", "args", "portal_name", "timeout"),
    "bind": ("state", "args", "portal_name", "timeout"),
    "execute": ("state", "portal_name", "limit", "return_extra", "timeout"),
    "close_portal": ("portal_name", "timeout"),
    "copy_out": ("copy_stmt", "sink", "timeout"),
    "copy_in": ("copy_stmt", "reader", "data", "records", "record_stmt", "timeout"),
}
_CHANGING_TYPES = {"create", "alter", "drop", "do"}
_NEVER = 1e9  # A stand-in has this time-out, since asyncpg would connect to cancel the call.
_ABANDONED = frames.rejection({"S": "ERROR", "C": "57014", "M": "tine did not send this"})
# A connection that a replay opens before its recording begins learns the real ones with its first step.
_ASSUMED_FACTS = {"server_version": "16.0", "client_encoding": "UTF8"}


class _Run(Part):
    """Tells one run from the next, on a connection that outlasts them."""


@dataclass
class _State:
    """What tine keeps for one connection. `described` holds the descriptions that this run's steps have."""

    link: Link
    tap: Tap
    run: _Run | None = None
    described: dict[str, Result] = field(default_factory=dict)
    portals: dict[str, frames.Portal] = field(default_factory=dict)
    is_busy: bool = False


def _driver() -> Any:
    return sys.modules["asyncpg"]


def _state_of(protocol: Any) -> _State | None:
    state: _State | None = vars(protocol).get("_tine_state")
    return state


def _guard(what: str, state: _State | None) -> None:
    if session := current_unless_first_rules():
        session.guard(f"asyncpg's {what}", IN_A_TOOL, gap=VIA)
    if state and not state.tap.real:
        raise _driver().InterfaceError(f"a {what} cannot use a connection that tine has served")


def _awaiting(work: Awaitable[Any]) -> Work[Any]:
    """Give a coroutine the form that a `Link` takes."""
    return (yield work)


# Connecting.


def _connect(original: Function) -> Function:
    async def _connect_addr(*, addr: Any, loop: Any, params: Any, **options: Any) -> Any:
        connect, session = partial(original, addr=addr, params=params, **options), current_unless_first_rules()
        password = params.password if isinstance(params.password, str) else ""
        link = Link(_address(addr, params), _driver().InterfaceError, None, password)
        connections = []

        async def perform() -> Server:
            connections.append(await connect(loop=loop))
            tap: Tap = connections[0]._protocol._tine_tap
            return tap

        if session is None:
            await perform()
        else:
            if password:
                session.credentials.hide(password)
            link.open_server = partial(Backend, lambda own_loop: connect(loop=own_loop))
            if session.lane.is_answered:
                await adrive(link.connect(session, lambda: _awaiting(perform())), lambda work: work)
        connection = connections[0] if connections else _stand_in(link, addr, loop, params, **options)
        connection._protocol._tine_state = _State(link, connection._protocol._tine_tap)
        return connection

    return _connect_addr


def _address(addr: Any, params: Any) -> Address:
    host, port = addr.rpartition("/.s.PGSQL.")[::2] if isinstance(addr, str) else addr
    options = " ".join(f"{name}={value}" for name, value in sorted((params.server_settings or {}).items()))
    return Address(f"{host}:{port}/{params.database}", params.user, options)


def _stand_in(
    link: Link, addr: Any, loop: Any, params: Any, config: Any, connection_class: Any, record_class: Any
) -> Any:
    protocol = _driver().protocol.Protocol(addr, loop.create_future(), params, record_class, loop)
    tap = Tap(protocol, loop=loop)
    tap.on_abort = partial(_close_backend, link)
    protocol.connection_made(tap)
    tap.answer(greeting(link.facts or _ASSUMED_FACTS))
    connection = connection_class(protocol, tap, loop, addr, config, params)
    protocol.set_connection(connection)
    return connection


def _close_backend(link: Link) -> None:
    if isinstance(link.server, Backend):
        link.server.close()


def _connection_made(original: Function) -> Function:
    def connection_made(protocol: Any, transport: Any) -> None:
        protocol._tine_tap = transport if isinstance(transport, Tap) else Tap(protocol, transport)
        original(protocol, protocol._tine_tap)

    return connection_made


def _data_received(original: Function) -> Function:
    def data_received(protocol: Any, data: bytes) -> None:
        if tap := vars(protocol).get("_tine_tap"):
            tap.received(data)
        original(protocol, data)

    return data_received


# Round trips.


def _method(name: str, original: Function) -> Function:
    async def method(protocol: Any, *arguments: Any, **options: Any) -> Any:
        state, session = _state_of(protocol), current_unless_first_rules()
        given = dict(zip(_PARAMETERS[name], arguments, strict=False)) | options
        real = partial(original, protocol, *arguments, **options)
        if state is None or (session and state.tap.real and session.set_up().is_deferred):
            _guard("connection that was opened before the run", None)
        elif (session or not state.tap.real) and (cursor := _unusual_cursor(state, name, given)):
            _guard(cursor, state)
        elif session or not state.tap.real:
            if not state.tap.real:
                given["timeout"] = _NEVER
            sink, chunks = await _hold_copy(given)
            leading = [given.pop(each) for each in _PARAMETERS[name]]
            call = partial(original, protocol, *leading, *arguments[len(leading) :], **given)
            result = await _captured(session, state, name, leading, call)
            if chunks:
                await sink(b"".join(chunks))
            return result
        return await _unseen(state, real)

    return method


def _unusual_cursor(state: _State, name: str, given: dict[str, Any]) -> str | None:
    if not given.get("portal_name"):
        return None
    if name.startswith("bind"):  # The write would happen at a fetch, which is no effect.
        return None if Statement(given["state"].query).role == "read" else "cursor over a statement that writes"
    return None if given["portal_name"] in state.portals else "cursor that was opened in a tool or before the run"


async def _hold_copy(given: dict[str, Any]) -> tuple[Any, list[bytes]]:
    """The program's own code gives and takes the data of a COPY, so it runs before and after the step.

    Return the program's sink, and the list that takes its place.
    """

    async def keep(chunk: Any) -> None:
        chunks.append(bytes(chunk))

    async def again(pieces: list[bytes]) -> AsyncIterator[bytes]:
        for piece in pieces:
            yield piece

    chunks: list[bytes] = []
    sink, reader, records = given.get("sink"), given.get("reader"), given.get("records")
    if sink:
        given["sink"] = keep
    if isinstance(reader, AsyncIterable):
        given["reader"] = again([bytes(memoryview(piece)) async for piece in reader])
    if isinstance(records, AsyncIterable):
        given["records"] = [copy(record) async for record in records]
    elif records is not None:
        given["records"] = [copy(record) for record in records]
    return sink, chunks


async def _unseen(state: _State | None, real: Callable[[], Awaitable[Any]]) -> Any:
    try:
        return await real()
    finally:
        if state and (lane := lanes.around_tool()):
            state.link.used_by_tool(Session(lane), state.tap.transaction())


async def _captured(session: Session | None, state: _State, name: str, arguments: list[Any], call: Function) -> Any:
    """Prepared statements are cached for longer than a run. So a run describes each once, whatever the cache holds."""
    if state.is_busy:
        raise _driver().InterfaceError("cannot perform operation: another operation is in progress")
    if session and state.run is not (run := session.part(_Run)):
        state.run, state.described = run, {}
    if not state.tap.protocol.is_in_transaction():
        state.portals.clear()
    sql = arguments[0].query if name.startswith(("bind", "execute")) else arguments[name == "prepare"]
    if name == "prepare" and sql in state.described and state.tap.real:
        return await call()
    if name.startswith("bind") and sql not in state.described:
        await state.tap.protocol.prepare("", sql, arguments[-1], record_class=_driver().Record)
    state.is_busy = True
    try:
        return await _RoundTrip(state, name, call).make(session, sql)
    finally:
        state.is_busy = False


class _RoundTrip:
    """One call of the protocol, which runs as a task. It is answered in the end, by the server or by tine."""

    def __init__(self, state: _State, name: str, call: Function) -> None:
        import asyncio

        self._state, self._tap, self._link = state, state.tap, state.link
        self._name = name
        self._sent: list[bytes] = []
        self._is_let_through = False
        self._whole = asyncio.get_running_loop().create_future()
        with lanes.suppress_capture(lanes.LIVE_CALL):
            self._task = asyncio.ensure_future(self._held_back(call))

    async def _held_back(self, call: Function) -> Any:
        await self._tap.protocol._wait_for_cancellation()
        self._tap.held, self._tap.is_whole = self._sent, self._hold_no_more
        self._tap.last_letters = LAST_OF_A_COPY if self._name == "copy_in" else LAST_OF_A_REQUEST
        try:
            return await call()
        finally:
            self._hold_no_more()

    def _hold_no_more(self) -> None:
        if self._tap.held is self._sent:
            self._tap.held = None
            if not self._whole.done():
                self._whole.set_result(None)

    async def make(self, session: Session | None, sql: str) -> Any:
        described = self._state.described
        self._task.add_done_callback(self._ended)
        try:
            await self._whole
            sent, description = b"".join(self._sent), described.get(sql, Result())
            if self._name.startswith("copy"):
                statements = frames.copies_in(sent)
            else:
                statements = frames.statements_in(sent, sql, description, self._state.portals)
            if sent and self._tap.has_dropped_a_copy:
                self._tap.has_dropped_a_copy = False
                self._tap.answer(_ABANDONED + frames.ready(self._link.transaction))
            elif statements:  # There are none if asyncpg has rejected an argument.
                facts, is_known = dict(self._link.facts), isinstance(statements[0], Description) and sql in described
                results = [[described[sql]]] if is_known else await self._results(session, statements)
                self._learn(statements, results)
                news = {name: value for name, value in self._link.facts.items() if facts.get(name) != value}
                answer = (
                    b"" if self._is_let_through else frames.answer_with(results, statements, self._link.transaction)
                )
                self._tap.answer(answer and frames.reporting(news) + answer)
        except BaseException:
            self._abandon()
            raise
        return await self._task

    def _ended(self, task: Any) -> None:
        error = None if task.cancelled() else task.exception()
        if not self._whole.done():
            self._whole.set_exception(error) if error else self._whole.cancel()

    async def _results(self, session: Session | None, statements: Sequence[Statement]) -> Results:
        link, perform = self._link, partial(self._perform, statements)
        if session is None:  # This is a stand-in, inside a tool that a rerun or a resume runs.
            server = link.catch_up()
            results = await perform()
            link.transaction = server.transaction()
            return results
        work = link.execute(session, statements, self._tap if self._tap.real else None, lambda: _awaiting(perform()))
        return cast(Results, await adrive(work, lambda work: work))

    async def _perform(self, statements: Sequence[Statement]) -> Results:
        import asyncio

        if isinstance(server := self._link.server, Backend):
            return cast(Results, await asyncio.wrap_future(server.start(statements)))
        heard: list[bytes] = []
        self._tap.heard, self._is_let_through = heard, True
        self._tap.real.writelines(self._sent)
        try:
            await self._task
        except Exception:
            # If the server has had its say, the program gets this error once that is recorded.
            if not any(letter == b"Z" for letter, _ in frames.frames(b"".join(heard))):
                raise
        finally:
            self._tap.heard = None
        return frames.results_in([*frames.frames(b"".join(heard))], statements)

    def _learn(self, statements: Sequence[Statement], results: Results) -> None:
        first = statements[0]
        if _CHANGING_TYPES.intersection(first.verbs) or any(each.error for group in results for each in group):
            self._state.described.clear()
        elif isinstance(first, Description):
            self._state.described[first.sql] = results[0][0]

    def _abandon(self) -> None:
        """Free the protocol from a call that will get no answer."""
        if self._is_let_through or self._task.done():
            return
        if not self._sent:
            self._task.cancel()
        elif self._tap.held is self._sent:
            self._tap.protocol.abort()
        else:
            self._tap.held = []  # asyncpg follows a description that failed with a sync.
            self._tap.answer(_ABANDONED + frames.ready(self._link.transaction))
            self._tap.held = None


def _cancel(original: Function) -> Function:
    def _cancel_current_command(connection: Any, waiter: Any, *arguments: Any) -> None:
        state = _state_of(connection._protocol)
        if state and state.tap.has_dropped_a_copy:  # The server has heard nothing of it.
            waiter.set_result(None)
        else:
            original(connection, waiter, *arguments)

    return _cancel_current_command


def _add_log_listener(original: Function) -> Function:
    def add_log_listener(connection: Any, callback: Any) -> Any:
        if session := current_unless_first_rules():
            session.gap(VIA, "asyncpg's log listener, which hears nothing in a replay", "do not act on it")
        return original(connection, callback)

    return add_log_listener


def _patches(driver: Any) -> Iterator[Patch]:
    protocol = driver.protocol.Protocol
    yield Patch(driver.connect_utils, "_connect_addr", _connect)
    yield Patch(driver.Connection, "add_log_listener", _add_log_listener)
    yield Patch(protocol, "connection_made", _connection_made)
    yield Patch(protocol, "data_received", _data_received)
    yield from (Patch(protocol, name, partial(_method, name)) for name in _PARAMETERS)
    yield Patch(driver.Connection, "_cancel_current_command", _cancel)


_REQUIRES = (
    *("Connection._protocol", "Connection._transport", "protocol.Protocol._wait_for_cancellation"),
    *(f"connect_utils._connect_addr({name})" for name in ("addr", "loop", "params", "config", "record_class")),
)
BOUNDARIES = [Boundary("asyncpg", "asyncpg", _patches, _REQUIRES)]
