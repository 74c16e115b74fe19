"""psycopg 3, in threads and in tasks.

psycopg writes each operation once, as a generator that `Connection.wait` drives. While one runs, what it gives libpq
to send is collected, and becomes a step where it would wait for the answer. So its own code still makes transactions,
cursors, pipelines and rows. Whatever else reaches libpq's ways of sending is a gap.

A connection that is served is a stand-in: a PGconn that never connected, whose state is read from its `Link`.
"""

import inspect
import sys
from collections import deque
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from tine.capture.boundary import Boundary, Function, Patch, where_present
from tine.capture.postgres import libpq
from tine.capture.postgres.libpq import Connected, ServedResult
from tine.capture.postgres.link import IN_A_TOOL, PASSWORDS, VIA, Address, Link, Results, Server
from tine.capture.postgres.results import Result, bytes_of
from tine.capture.postgres.sql import Statement
from tine.capture.work import Work, adrive, drive
from tine.engine import lanes
from tine.engine.comparison import is_own
from tine.engine.session import Session, current, current_unless_first_rules

_COLLECTED = ("send_query", "send_query_params", "send_describe_portal", "send_close_prepared")
_ENDINGS = ("pipeline_sync", "send_flush_request")
_UNCAPTURED = (
    *("exec_", "exec_params", "exec_prepared", "prepare", "send_prepare", "send_query_prepared", "describe_prepared"),
    *("send_describe_prepared", "describe_portal", "close_prepared", "close_portal", "send_close_portal", "reset"),
    *("reset_start", "get_cancel", "cancel_conn", "change_password", "encrypt_password", "notifies"),
)
_OWN_OPTIONS = ("autocommit", "prepare_threshold", "context", "row_factory", "cursor_factory")
_OK, _BAD = 0, 1


@dataclass
class _State:
    """What tine keeps for one PGconn."""

    link: Link
    queue: list[Statement | str] = field(default_factory=list)  # A string names the method that ends a batch.
    is_collecting: bool = False
    is_in_pipeline: bool = False

    @property
    def is_stand_in(self) -> bool:
        return self.link.open_server is not None

    @property
    def real(self) -> Any:
        """The PGconn behind a stand-in, once there is one."""
        return getattr(self.link.server, "pgconn", None)


@dataclass(frozen=True)
class _Native:
    """Asks `wait` to drive a generator of psycopg's as it would without tine."""

    generator: Any


_states: WeakKeyDictionary[Any, _State] = WeakKeyDictionary()


def _guard(what: str) -> None:
    if session := current_unless_first_rules():
        session.guard(f"psycopg's {what}", IN_A_TOOL, gap=VIA)


# Connecting.


def _connect(original: Function) -> Function:
    def connect(cls: Any, conninfo: str = "", **options: Any) -> Any:
        real = partial(original, cls, conninfo, **options)
        session = current_unless_first_rules()
        return drive(_connecting(session, cls, conninfo, options), lambda _: real()) if session else real()

    async def aconnect(cls: Any, conninfo: str = "", **options: Any) -> Any:
        real = partial(original, cls, conninfo, **options)
        session = current_unless_first_rules()
        return await (adrive(_connecting(session, cls, conninfo, options), lambda _: real()) if session else real())

    return aconnect if inspect.iscoroutinefunction(original) else connect


def _connecting(session: Session, cls: Any, conninfo: str, options: dict[str, Any]) -> Work[Any]:
    psycopg = sys.modules["psycopg"]
    given = {name: value for name, value in options.items() if name not in _OWN_OPTIONS}
    parameters = psycopg.conninfo.conninfo_to_dict(conninfo, **given)
    passwords = [str(parameters[name]) for name in PASSWORDS if parameters.get(name)]
    for password in passwords:
        session.credentials.hide(password)
    if not cls._get_connection_params.__module__.startswith("psycopg"):
        _guard("_get_connection_params, as a subclass has changed it")

    def open_server() -> Server:
        connection = psycopg.Connection.connect(**parameters)
        return Connected(vars(connection).pop("pgconn"))

    connections = []

    def perform() -> Work[Server]:
        connections.append((yield _Native(None)))
        return Connected(connections[0].pgconn)

    link = Link(Address.of(parameters), psycopg.OperationalError, open_server, " ".join(passwords))
    if session.lane.is_answered and (yield from link.connect(session, perform)):
        _states[connections[0].pgconn] = _State(link)
        return connections[0]
    with lanes.suppress_capture():
        pgconn = psycopg.pq.PGconn.connect_start(b"sslmode=unconnected")  # libpq gives up before it opens a socket.
    _states[pgconn] = _State(link)
    connection = cls(pgconn)
    connection._autocommit = bool(options.get("autocommit"))
    connection.row_factory = options.get("row_factory") or connection.row_factory
    connection.cursor_factory = options.get("cursor_factory") or connection.cursor_factory
    connection.prepare_threshold = options.get("prepare_threshold", connection.prepare_threshold)
    if context := options.get("context"):
        connection._adapters = psycopg.adapt.AdaptersMap(context.adapters)
    libpq.adapt_without_server(connection.adapters)
    return connection


def _state_of(pgconn: Any) -> _State | None:
    """Return the state of a connection whose statements are to be collected. It may be older than the run."""
    state, session = _states.get(pgconn), current_unless_first_rules()
    if state is None and session and pgconn.status == _OK:
        with lanes.suppress_capture():
            address = Address.of({each.keyword.decode(): (each.val or b"").decode() for each in pgconn.info})
        state = _states[pgconn] = _State(Link(address, sys.modules["psycopg"].OperationalError))
    return state if state and (session or state.is_stand_in or state.queue) else None


# Round trips.


def _wait(original: Function) -> Function:
    def wait(connection: Any, generator: Any, *arguments: Any, **options: Any) -> Any:
        work = _operation(connection.pgconn, generator)
        return drive(work, lambda asked: original(connection, asked.generator, *arguments, **options))

    async def await_(connection: Any, generator: Any, *arguments: Any, **options: Any) -> Any:
        work = _operation(connection.pgconn, generator)
        return await adrive(work, lambda asked: original(connection, asked.generator, *arguments, **options))

    return await_ if inspect.iscoroutinefunction(original) else wait


def _operation(pgconn: Any, generator: Any) -> Work[Any]:
    state = _state_of(pgconn)
    try:
        if state is None:
            return (yield _Native(generator))
        resume = partial(generator.send, None)
        while True:
            state.is_collecting = True
            try:
                asked = resume()
            except StopIteration as end:
                return end.value
            finally:
                state.is_collecting = False
            if not inspect.isgenerator(asked):
                _guard("wait for a notification, a stream or a copy")
                return (yield _Native(_resumed(asked, generator)))
            try:
                resume = partial(generator.send, (yield from asked))
            except BaseException as error:
                resume = partial(generator.throw, error)
    finally:
        if (lane := lanes.around_tool()) and (known := _states.get(pgconn)):
            known.link.used_by_tool(Session(lane), Connected(pgconn).transaction())


def _resumed(asked: Any, generator: Any) -> Generator[Any, Any, Any]:
    try:
        while True:
            asked = generator.send((yield asked))
    except StopIteration as end:
        return end.value


def _round_trip(pgconn: Any, state: _State) -> Work[list[list[Any]]]:
    """Return the results of each command in the queue. They are libpq's own if they are live."""
    queue, state.queue = state.queue, []
    statements = [each for each in queue if isinstance(each, Statement)]
    link, session = state.link, current_unless_first_rules()
    live: list[list[Any]] = []

    def perform() -> Work[Results]:
        live.extend((yield _Native(_sending(state.real or pgconn, queue))))
        return [[libpq.stored(each) for each in group] for group in live if group[0].status != libpq.PIPELINE_SYNC]

    server: Server | None = None if state.is_stand_in else Connected(pgconn)
    if session and (statements or link.is_unsynced):
        link.is_unsynced = queue[-1] == "send_flush_request"
        results = yield from link.execute(session, statements, server, perform)
    elif server or statements:
        with lanes.suppress_capture(lanes.suppression() or lanes.OWN_WORK):
            server = server or link.catch_up()
            results = yield from perform()
        if state.is_stand_in:
            link.transaction = server.transaction()
    else:
        results = []
    if live:
        return live
    groups, sync = iter(results), [ServedResult(Result(), libpq.PIPELINE_SYNC)]
    answered = (each for each in queue if each != "send_flush_request")
    return [sync if isinstance(each, str) else [ServedResult(result) for result in next(groups)] for each in answered]


def _sending(pgconn: Any, queue: list[Statement | str]) -> Generator[Any, Any, list[list[Any]]]:
    generators = sys.modules["psycopg"].generators
    if isinstance(queue[-1], Statement):
        if pgconn.pipeline_status:
            pgconn.exit_pipeline_mode()
        libpq.send(pgconn, queue[-1])
        return [(yield from generators.execute(pgconn))]
    if not pgconn.pipeline_status:
        pgconn.enter_pipeline_mode()
    sends = deque(
        getattr(pgconn, each) if isinstance(each, str) else partial(libpq.send, pgconn, each) for each in queue
    )
    groups: list[list[Any]] = yield from generators.pipeline_communicate(pgconn, sends)
    while len(groups) < len(queue) - queue.count("send_flush_request"):
        if not (group := (yield from generators.fetch_many(pgconn))):
            raise sys.modules["psycopg"].OperationalError("the connection is lost")
        groups.append(group)
    return groups


def _collecting(pgconn: Any) -> _State | None:
    state = _states.get(pgconn)
    return state if state and state.is_collecting else None


def _execute(original: Function) -> Function:
    def execute(pgconn: Any) -> Work[Any]:
        if state := _collecting(pgconn):
            return (yield _round_trip(pgconn, state))[0]
        return (yield from original(pgconn))

    return execute


def _communicate(original: Function) -> Function:
    def communicate(pgconn: Any, commands: deque[Callable[[], None]]) -> Work[Any]:
        """Send a pipeline only when an answer is needed. Otherwise the steps would depend on the server's speed."""
        if not (state := _collecting(pgconn)):
            return (yield from original(pgconn, commands))
        while commands:
            commands.popleft()()
        return (yield _round_trip(pgconn, state)) if state.queue and state.queue[-1] in _ENDINGS else []

    return communicate


def _fetch(original: Function) -> Function:
    def fetch(pipeline: Any, *, flush: bool) -> Work[None]:
        if not _collecting(pipeline.pgconn):
            yield from original(pipeline, flush=flush)
        elif flush and pipeline.result_queue:
            pipeline.command_queue.append(pipeline.pgconn.send_flush_request)
            yield from pipeline._communicate_gen()
        else:
            pipeline.result_queue.clear()  # Only a round trip that failed leaves any.

    return fetch


def _get_prepared(original: Function) -> Function:
    def get_prepared(cursor: Any, query: Any, prepare: bool | None = None) -> Any:
        """A step must not depend on how often its connection has seen the statement."""
        return original(cursor, query, False if _collecting(cursor._pgconn) else prepare)

    return get_prepared


def _select_result(original: Function) -> Function:
    def select_result(cursor: Any, n: int, *arguments: Any, **options: Any) -> Any:
        """The transformer in C reads only libpq's own results."""
        state, session = _states.get(cursor._pgconn), current_unless_first_rules()
        # A named cursor keeps its transformer for later results, which may be served although this one is live.
        if state and (state.is_stand_in or state.link.is_behind or (session and session.set_up().is_deferred)):
            from psycopg._py_transformer import Transformer

            cursor._tx = cursor._tx if isinstance(cursor._tx, Transformer) else Transformer(cursor)
        return original(cursor, n, *arguments, **options)

    return select_result


def _not_captured(what: str, original: Function) -> Function:
    def start(cursor: Any, *arguments: Any, **options: Any) -> Work[Any]:
        generator = original(cursor, *arguments, **options)
        if not (state := _collecting(cursor._pgconn)):
            return (yield from generator)
        _guard(what)
        if state.is_stand_in:
            raise sys.modules["psycopg"].NotSupportedError(f"{what} cannot use a connection that tine has served")
        return (yield _unseen(generator))

    return start


def _unseen(generator: Any) -> Work[Any]:
    with lanes.suppress_capture(lanes.suppression() or lanes.OWN_WORK):
        return (yield _Native(generator))


def _add_notice_handler(original: Function) -> Function:
    def add_notice_handler(connection: Any, callback: Any) -> Any:
        if (session := current_unless_first_rules()) and is_own(callback):
            session.gap(VIA, "the notices that PostgreSQL sends to a handler", IN_A_TOOL)
        return original(connection, callback)

    return add_notice_handler


# libpq's connection.


def _method(name: str, original: Function) -> Function:
    def method(pgconn: Any, *arguments: Any, **options: Any) -> Any:
        state = _states.get(pgconn)
        if state and state.is_collecting and name in _ENDINGS:
            return state.queue.append(name)
        if state and state.is_collecting and name in _COLLECTED:
            with lanes.suppress_capture():
                return state.queue.append(libpq.statement_of(name, list(arguments), options, pgconn._encoding))
        _guard("cancel" if "cancel" in name else f"PGconn.{name}")
        return original((state and state.real) or pgconn, *arguments, **options)

    return method


def _raw_connect(original: Any) -> Any:
    def connect(cls: Any, *arguments: Any, **options: Any) -> Any:
        _guard("PGconn.connect")
        return original(cls, *arguments, **options)

    return connect


def _stand_in_method(served: Function, original: Function) -> Function:
    def method(pgconn: Any, *arguments: Any) -> Any:
        state = _states.get(pgconn) if _states else None  # At exit, `finish` is called after the globals are cleared.
        return served(state, *arguments) if state and state.is_stand_in else original(pgconn, *arguments)

    return method


def _stand_in_property(served: Callable[[_State], Any], original: Any) -> property:
    return property(_stand_in_method(served, original.__get__))


def _transaction_status(original: Any) -> property:
    def transaction_status(pgconn: Any) -> Any:
        state = _states.get(pgconn)
        if state and (state.queue or state.is_stand_in or (state.link.is_behind and current())):
            return libpq.TRANSACTIONS.index("busy" if state.queue else state.link.transaction)
        return original.__get__(pgconn)

    return property(transaction_status)


def _finish(state: _State) -> None:
    state.link.transaction = "closed"
    if state.real:
        state.real.finish()


def _encoding(state: _State) -> Any:
    return sys.modules["psycopg._encodings"].pg2pyenc(state.link.facts.get("client_encoding", "UTF8").encode())


def _stand_in_patches(cls: Any) -> Iterator[Patch]:
    def fact(name: str, state: _State) -> Any:
        return (
            state.link.facts.get(f"{name} number", 0)
            if name in libpq.NUMBER_FACTS
            else (bytes_of(state.link.facts.get(name, "")))
        )

    properties: dict[str, Callable[[_State], Any]] = {
        "status": lambda state: _BAD if state.link.transaction == "closed" else _OK,
        "pipeline_status": lambda state: int(state.is_in_pipeline),
        "socket": lambda state: state.real.socket if state.real else -1,
        "error_message": lambda state: b"",
        "_encoding": _encoding,
        **{name: partial(fact, name) for name in (*libpq.TEXT_FACTS, *libpq.NUMBER_FACTS)},
    }
    methods: dict[str, Function] = {
        "parameter_status": lambda state, name: bytes_of(state.link.facts.get(name.decode())),
        "enter_pipeline_mode": lambda state: setattr(state, "is_in_pipeline", True),
        "exit_pipeline_mode": lambda state: setattr(state, "is_in_pipeline", False),
        "finish": _finish,
    }
    yield from (Patch(cls, name, partial(_stand_in_property, served)) for name, served in properties.items())
    yield from (Patch(cls, name, partial(_stand_in_method, served)) for name, served in methods.items())


def _patches(psycopg: Any) -> Iterator[Patch]:
    pgconn, cursor = psycopg.pq.PGconn, psycopg._cursor_base.BaseCursor
    for connection in (psycopg.Connection, psycopg.AsyncConnection):
        yield Patch(connection, "connect", _connect)
        yield Patch(connection, "wait", _wait)
    yield Patch(
        psycopg, "connect", lambda _: lambda *arguments, **options: psycopg.Connection.connect(*arguments, **options)
    )
    yield Patch(psycopg.BaseConnection, "add_notice_handler", _add_notice_handler)
    yield Patch(psycopg.generators, "execute", _execute)
    yield Patch(psycopg.generators, "pipeline_communicate", _communicate)
    yield Patch(psycopg.Pipeline.__base__, "_fetch_gen", _fetch)
    yield Patch(cursor, "_get_prepared", _get_prepared)
    yield Patch(cursor, "_select_current_result", _select_result)
    yield Patch(cursor, "_start_copy_gen", partial(_not_captured, "COPY"))
    yield Patch(cursor, "_stream_send_gen", partial(_not_captured, "Cursor.stream"))
    yield from (Patch(pgconn, name, partial(_method, name)) for name in (*_COLLECTED, *_ENDINGS))
    for name in _UNCAPTURED:
        yield from where_present(pgconn, partial(_method, name), name)
    yield from (Patch(pgconn, name, _raw_connect) for name in ("connect", "connect_start", "ping"))
    yield Patch(pgconn, "transaction_status", _transaction_status)
    yield from _stand_in_patches(pgconn)


_REQUIRES = ("BaseConnection._autocommit", "BaseConnection._adapters", "Connection._get_connection_params")
BOUNDARIES = [Boundary("psycopg", "psycopg", _patches, requires=[*_REQUIRES, "Pipeline._communicate_gen"])]
