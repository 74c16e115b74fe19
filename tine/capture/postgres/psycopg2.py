"""psycopg2, which is written in C.

A real connection does its own work, and each result is read beside it. A connection that is served is a stand-in that
never connected: this module keeps its transaction and its cursors' rows, and psycopg2 still quotes and casts.
"""

import copy
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cache, partial
from types import SimpleNamespace
from typing import Any
from weakref import WeakKeyDictionary

from tine.capture.boundary import Boundary, Function, Patch
from tine.capture.postgres import psycopg2_values as values
from tine.capture.postgres.libpq import REPORTED, TRANSACTIONS
from tine.capture.postgres.link import IN_A_TOOL, PASSWORDS, VIA, Address, Link, Results, Server
from tine.capture.postgres.results import Result, Transaction
from tine.capture.postgres.sql import Statement
from tine.capture.work import Work, drive
from tine.engine import lanes
from tine.engine.session import Session, current_unless_first_rules

_INFO = ("dbname", "user", "host", "port", "options", "server_version", "protocol_version", "backend_pid")
_CHARACTERISTICS = ("isolation_level", "readonly", "deferrable", "autocommit")
_LEVELS = {1: "READ COMMITTED", 2: "REPEATABLE READ", 3: "SERIALIZABLE", 4: "READ UNCOMMITTED"}
_UNCAPTURED_OF_CURSOR = ("copy_from", "copy_to", "copy_expert", "callproc")
_UNCAPTURED = (
    *("lobject", "poll", "cancel", "reset", "get_native_connection"),
    *("tpc_begin", "tpc_prepare", "tpc_commit", "tpc_rollback", "tpc_recover"),
)
_READY, _BEGUN = 1, 2


@dataclass
class _State:
    """What tine keeps for one connection. Only a stand-in uses `characteristics`."""

    link: Link
    is_begun: bool = False  # psycopg2 has begun a transaction, or will with the next statement.
    is_entered: bool = False
    characteristics: dict[str, Any] = field(
        default_factory=lambda: dict.fromkeys(_CHARACTERISTICS) | {"autocommit": False}
    )

    @property
    def is_stand_in(self) -> bool:
        return self.link.open_server is not None


@dataclass
class _Rows:
    """What the cursor of a stand-in holds."""

    result: Result = field(default_factory=Result)
    query: bytes | None = None
    count: int = -1
    position: int = 0
    is_closed: bool = False


_states: WeakKeyDictionary[Any, _State] = WeakKeyDictionary()
_rows: WeakKeyDictionary[Any, _Rows] = WeakKeyDictionary()


def _driver() -> Any:
    return sys.modules["psycopg2"]


def _stand_in(connection: Any) -> _State | None:
    state = _states.get(connection)
    return state if state and state.is_stand_in else None


def _guard(what: str, connection: Any = None) -> None:
    if session := current_unless_first_rules():
        session.guard(f"psycopg2's {what}", IN_A_TOOL, gap=VIA)
    if connection is not None and _stand_in(connection):
        raise _driver().NotSupportedError(f"{what} cannot use a connection that tine has served")


class _Connected:
    """A `Server` over a real connection. A statement's `native` is the query and its parameters."""

    def __init__(self, connection: Any) -> None:
        self.connection = connection

    def run(self, statement: Statement) -> list[Result]:
        if statement.native and _statement(*statement.native).sql != statement.sql:
            raise _driver().OperationalError("a parameter has changed since tine served its statement")
        cursor = self.connection.cursor()
        return [_outcome(cursor, partial(cursor.execute, *statement.native or [statement.sql]))[0]]

    def transaction(self) -> Transaction:
        state = _states.get(self.connection)
        real = "closed" if self.connection.closed else TRANSACTIONS[int(self.connection.info.transaction_status)]
        return "open" if state and state.is_begun and real == "none" and self.connection.status == _READY else real

    def facts(self) -> dict[str, Any]:
        if self.connection.closed:
            return {}
        info = self.connection.info
        reported = {name: info.parameter_status(name) for name in REPORTED}
        return reported | {f"info {name}": getattr(info, name) for name in _INFO}


def _outcome(cursor: Any, perform: Callable[[], Any]) -> tuple[Result, Exception | None]:
    try:
        perform()
    except _driver().Error as error:
        if not error.pgcode:
            raise
        return values.stored_error(error), error
    return (Result() if cursor is None else values.stored(cursor)), None


def _statement(query: Any, parameters: Any) -> Statement:
    sql = values.quoted(query, parameters).decode(errors="backslashreplace")
    return Statement(sql, None, (query, copy.copy(parameters)))


def _done(work: Callable[[], Any]) -> Work[Any]:
    """Give blocking work the form that a `Link` takes."""
    yield from ()
    return work()


# Connecting.


def _connect(original: Function) -> Function:
    """`psycopg2.connect` and every `connection_factory` lead to this constructor."""

    def __init__(connection: Any, dsn: Any, *arguments: Any, **options: Any) -> None:
        real = partial(original, connection, dsn, *arguments, **options)
        if (session := current_unless_first_rules()) is None or dsn is values.NOWHERE:
            return real()  # type: ignore[no-any-return]
        if any(arguments) or any(options.values()):
            _guard("asynchronous mode")
            return real()  # type: ignore[no-any-return]
        extensions = _driver().extensions
        parameters = extensions.parse_dsn(dsn)
        passwords = [parameters[name] for name in PASSWORDS if parameters.get(name)]
        for password in passwords:
            session.credentials.hide(password)

        def open_server() -> Server:
            other = extensions.connection.__new__(extensions.connection)
            original(other, dsn)
            other.autocommit = True  # The stand-in sends its own BEGIN.
            return _Connected(other)

        def perform() -> Server:
            real()
            return _Connected(connection)

        link = Link(Address.of(parameters), _driver().OperationalError, open_server, " ".join(passwords))
        if not (session.lane.is_answered and drive(link.connect(session, partial(_done, perform)))):
            values.leave_unconnected(connection)
        _states[connection] = _State(link)
        if link.facts.get("client_encoding", "UTF8") != "UTF8":
            _guard("use of another encoding than UTF-8", connection)
        return None

    return __init__


def _state_of(connection: Any) -> _State | None:
    """Return the state of a connection whose statements go through here. It may be older than the run."""
    state, session = _states.get(connection), current_unless_first_rules()
    if state and state.is_stand_in:
        if connection.closed:
            raise _driver().InterfaceError("connection already closed")
        return state
    if session is None or connection.closed or connection.async_:
        return None
    if session.set_up().is_deferred:
        _guard("connection that was opened before the run")
    if state is None:
        address = Address.of(connection.get_dsn_parameters())
        state = _states[connection] = _State(Link(address, _driver().OperationalError))
    state.is_begun = connection.status == _BEGUN
    return state


# Statements.


def _round_trip(
    connection: Any, state: _State, statement: Statement, real: Callable[[], Any], cursor: Any = None
) -> Result:
    """Return the result, or raise the server's error. `real` is the work of a connection that is no stand-in."""
    link, session = state.link, current_unless_first_rules()
    errors: list[Exception | None] = []

    def perform() -> Results:
        if link.server:
            return [link.server.run(statement)]
        result, error = _outcome(cursor, real)
        errors.append(error)
        return [[result if result.tag or result.error or cursor is not None else Result(statement.verbs[0].upper())]]

    if session:
        server: Server | None = None if state.is_stand_in else _Connected(connection)
        results = drive(link.execute(session, [statement], server, partial(_done, perform)))
    else:
        server = link.catch_up()
        results = perform()
        link.transaction = server.transaction()
    result: Result = results[0][-1]
    if result.error:
        raise (errors and errors[0]) or values.error_of(result)
    return result


def _begin(connection: Any, state: _State) -> None:
    if state.is_begun or (connection.autocommit and not state.is_entered):
        return
    words = ["BEGIN", f"ISOLATION LEVEL {_LEVELS[connection.isolation_level]}" if connection.isolation_level else ""]
    words.append({True: "READ ONLY", False: "READ WRITE", None: ""}[connection.readonly])
    words.append({True: "DEFERRABLE", False: "NOT DEFERRABLE", None: ""}[connection.deferrable])
    # A real connection sends it with the statement that follows.
    _round_trip(connection, state, Statement(" ".join(filter(None, words))), partial(setattr, state, "is_begun", True))
    state.is_begun = True


def _unseen(connection: Any, real: Callable[[], Any]) -> Any:
    try:
        return real()
    finally:
        if (lane := lanes.around_tool()) and (state := _states.get(connection)):
            state.is_begun = connection.status == _BEGUN
            state.link.used_by_tool(Session(lane), _Connected(connection).transaction())


def _execute(original: Function) -> Function:
    def execute(cursor: Any, query: Any, vars: Any = None) -> None:
        connection, real = cursor.connection, partial(original, cursor, query, vars)
        if not _stand_in(connection):
            _rows.pop(cursor, None)  # It may hold the count of an `executemany`.
        if cursor.name:
            _guard("named cursor", connection)
        if cursor.name or not query or (state := _state_of(connection)) is None:
            return _unseen(connection, real)  # type: ignore[no-any-return]
        if cursor.closed:
            raise _driver().InterfaceError("cursor already closed")
        statement = _statement(query, vars)
        _begin(connection, state)
        if state.is_stand_in:
            _rows[cursor] = _Rows(query=statement.sql.encode())
        result = _round_trip(connection, state, statement, real, cursor)
        if state.is_stand_in:
            count = result.tag.rpartition(" ")[2]
            _rows[cursor].result = result
            _rows[cursor].count = (
                len(result.rows) if result.columns is not None else int(count) if count.isdigit() else -1
            )
        return None

    return execute


def _executemany(original: Function) -> Function:
    def executemany(cursor: Any, query: Any, vars_list: Any) -> None:
        """psycopg2 makes a round trip for each, too."""
        if cursor.name or _state_of(cursor.connection) is None:
            return _unseen(cursor.connection, partial(original, cursor, query, vars_list))  # type: ignore[no-any-return]
        counts = []
        for parameters in vars_list:
            _driver().extensions.cursor.execute(cursor, query, parameters)
            counts.append(cursor.rowcount)
        rows = _rows.setdefault(cursor, _Rows())
        rows.result, rows.count = Result(rows.result.tag), -1 if -1 in counts else sum(counts)
        return None

    return executemany


def _end(verb: str, original: Function) -> Function:
    def end(connection: Any) -> None:
        real = partial(original, connection)
        if (state := _state_of(connection)) is None:
            _unseen(connection, real)
        elif state.is_begun:
            state.is_begun = False
            _round_trip(connection, state, Statement(verb), real)

    return end


def _mogrify(original: Function) -> Function:
    def mogrify(cursor: Any, query: Any, vars: Any = None) -> Any:
        if _stand_in(cursor.connection):
            return values.quoted(query, vars)
        text = original(cursor, query, vars)
        if current_unless_first_rules() and text != values.quoted(query, vars):
            _guard("mogrify of bytes, which needs the server")
        return text

    return mogrify


def _literal(original: Function) -> Function:
    def as_string(literal: Any, context: Any) -> Any:
        connection = getattr(context, "connection", context)
        if connection is values.scratch_cursor().connection or _stand_in(connection):
            return values.quoted("%s", [literal.wrapped]).decode()
        return original(literal, context)

    return as_string


def _not_captured(name: str, original: Function) -> Function:
    def method(owner: Any, *arguments: Any, **options: Any) -> Any:
        connection = getattr(owner, "connection", owner)
        _guard(name, connection)
        return _unseen(connection, partial(original, owner, *arguments, **options))

    return method


def _set_client_encoding(original: Function) -> Function:
    def set_client_encoding(connection: Any, encoding: str) -> Any:
        if encoding.upper().replace("-", "") != connection.encoding:
            _guard("set_client_encoding", connection)
        return None if _stand_in(connection) else original(connection, encoding)

    return set_client_encoding


# The connection of a stand-in.


def _set_session(connection: Any, *given: Any, **named: Any) -> None:
    state = _states[connection]
    if state.is_begun:
        raise _driver().ProgrammingError("set_session cannot be used inside a transaction")
    for name, value in (dict(zip(_CHARACTERISTICS, given, strict=False)) | named).items():
        if isinstance(value, str):
            levels = {words: level for level, words in _LEVELS.items()}
            state.characteristics[name] = None if value.lower() == "default" else levels[value.upper()]
        elif value is not None:
            state.characteristics[name] = value if name == "isolation_level" else bool(value)


def _set_isolation_level(connection: Any, level: int | None) -> None:
    connection.rollback()
    _set_session(connection, None if level == 0 else level or "default", autocommit=level == 0)


def _characterising(served: Function, original: Function) -> Function:
    def method(connection: Any, *arguments: Any, **options: Any) -> Any:
        if served is _set_isolation_level and current_unless_first_rules():
            connection.rollback()  # psycopg2 would do it unseen.
        (served if _stand_in(connection) else original)(connection, *arguments, **options)
        if connection.autocommit and (connection.readonly or connection.isolation_level in (2, 3)):
            _guard("autocommit with a read-only or stricter session", connection)

    return method


def _characteristic(name: str, original: Any) -> property:
    def set_(connection: Any, value: Any) -> None:
        _set_session(connection, **{name: "default" if value is None else value})

    get = _of_connection(lambda connection: _states[connection].characteristics[name], original.__get__)
    return property(get, _characterising(set_, original.__set__))


def _entering(is_entered: bool, original: Function) -> Function:
    def method(connection: Any, *error: Any) -> Any:
        if state := _states.get(connection) or _state_of(connection):
            state.is_entered = is_entered
        if not _stand_in(connection):
            return original(connection, *error)
        return connection if is_entered else connection.rollback() if error[0] else connection.commit()

    return method


def _close(connection: Any) -> None:
    link = _states[connection].link
    link.transaction = "closed"
    if isinstance(link.server, _Connected):
        link.server.connection.close()


def _cursor(connection: Any, name: Any = None, cursor_factory: Any = None, *_: Any, **__: Any) -> Any:
    _state_of(connection)
    return _iterable(cursor_factory or connection.cursor_factory or _driver().extensions.cursor)(connection, name)


@cache
def _iterable(base: type) -> type:
    """A loop calls a slot of the type. Only a subclass that is made after the patches has slots that lead to them."""
    return type(base.__name__, (base,), {"__module__": base.__module__})


def _info(connection: Any) -> Any:
    link = _states[connection].link
    facts = {name: link.facts.get(f"info {name}") for name in _INFO}
    status = {"transaction_status": TRANSACTIONS.index(link.transaction), "status": connection.closed}
    return SimpleNamespace(**facts, **status, parameter_status=link.facts.get)


def _of_connection(served: Function, original: Function) -> Function:
    def method(connection: Any, *arguments: Any, **options: Any) -> Any:
        return (served if _stand_in(connection) else original)(connection, *arguments, **options)

    return method


# The cursor of a stand-in.


def _held(cursor: Any) -> _Rows:
    return _rows.setdefault(cursor, _Rows())


def _fetch(cursor: Any, size: int = -1) -> list[Any]:
    rows = _held(cursor)
    if cursor.closed:
        raise _driver().InterfaceError("cursor already closed")
    if rows.result.columns is None:
        raise _driver().ProgrammingError("no results to fetch")
    start, rows.position = rows.position, rows.count if size < 0 else min(rows.count, rows.position + size)
    return [values.row_of(cursor, rows.result, n) for n in range(start, rows.position)]


def _scroll(cursor: Any, value: int, mode: str = "relative") -> None:
    rows = _held(cursor)
    position = value + (rows.position if mode == "relative" else 0)
    if not 0 <= position < rows.count:
        raise _driver().ProgrammingError("scroll destination out of bounds")
    rows.position = position


def _of_cursor(served: Function, original: Function) -> Function:
    def method(cursor: Any, *arguments: Any, **options: Any) -> Any:
        return (served if _stand_in(cursor.connection) else original)(cursor, *arguments, **options)

    return method


_CONNECTION_METHODS: dict[str, Function] = {
    "cursor": _cursor,
    "close": _close,
    "get_transaction_status": lambda connection: connection.info.transaction_status,
    "get_parameter_status": lambda connection, name: connection.info.parameter_status(name),
    "get_backend_pid": lambda connection: connection.info.backend_pid,
}
_CONNECTION_PROPERTIES: dict[str, Function] = {
    "closed": lambda connection: int(_states[connection].link.transaction == "closed"),
    "status": lambda connection: _BEGUN if _states[connection].is_begun else _READY,
    "encoding": lambda connection: "UTF8",
    "info": _info,
    "server_version": lambda connection: connection.info.server_version,
    "protocol_version": lambda connection: connection.info.protocol_version,
}
_CURSOR_METHODS: dict[str, Function] = {
    "fetchone": lambda cursor: next(iter(_fetch(cursor, 1)), None),
    "fetchmany": lambda cursor, size=None: _fetch(cursor, cursor.arraysize if size is None else size),
    "fetchall": _fetch,
    "__iter__": lambda cursor: cursor,
    "__next__": lambda cursor: next(iter(_fetch(cursor, 1))),
    "scroll": _scroll,
    "close": lambda cursor: setattr(_held(cursor), "is_closed", True),
}
_CURSOR_PROPERTIES: dict[str, Function] = {
    "closed": lambda cursor: _held(cursor).is_closed or bool(cursor.connection.closed),
    "description": lambda cursor: values.description_of(_held(cursor).result),
    "rownumber": lambda cursor: _held(cursor).position,
    "statusmessage": lambda cursor: _held(cursor).result.tag or None,
    "query": lambda cursor: _held(cursor).query,
}


def _rowcount(original: Any) -> property:
    return property(lambda cursor: _rows[cursor].count if cursor in _rows else original.__get__(cursor))


def _diag(original: Any) -> property:
    return property(lambda error: vars(error).get("served_diag") or original.__get__(error))


def _patches(driver: Any) -> Iterator[Patch]:
    connection, cursor = driver.extensions.connection, driver.extensions.cursor

    def as_property(of: Function, served: Function, original: Any) -> property:
        return property(of(served, original.__get__))

    yield Patch(connection, "__init__", _connect)
    yield Patch(driver.Error, "diag", _diag)
    yield Patch(cursor, "execute", _execute)
    yield Patch(cursor, "executemany", _executemany)
    yield Patch(cursor, "mogrify", _mogrify)
    yield Patch(cursor, "rowcount", _rowcount)
    yield Patch(connection, "commit", partial(_end, "COMMIT"))
    yield Patch(connection, "rollback", partial(_end, "ROLLBACK"))
    yield Patch(connection, "__enter__", partial(_entering, True))
    yield Patch(connection, "__exit__", partial(_entering, False))
    yield Patch(connection, "set_session", partial(_characterising, _set_session))
    yield Patch(connection, "set_isolation_level", partial(_characterising, _set_isolation_level))
    yield Patch(connection, "set_client_encoding", _set_client_encoding)
    yield from (Patch(connection, name, partial(_characteristic, name)) for name in _CHARACTERISTICS)
    for owner, of, methods, properties, uncaptured in (
        (connection, _of_connection, _CONNECTION_METHODS, _CONNECTION_PROPERTIES, _UNCAPTURED),
        (cursor, _of_cursor, _CURSOR_METHODS, _CURSOR_PROPERTIES, _UNCAPTURED_OF_CURSOR),
    ):
        yield from (Patch(owner, name, partial(of, served)) for name, served in methods.items())
        yield from (Patch(owner, name, partial(as_property, of, served)) for name, served in properties.items())
        yield from (Patch(owner, name, partial(_not_captured, name)) for name in uncaptured)


BOUNDARIES = [
    Boundary("psycopg2", "psycopg2", _patches, requires=["extensions.cursor.pgresult_ptr", "_psycopg.sqlstate_errors"]),
    Boundary("psycopg2", "psycopg2.sql", lambda sql: [Patch(sql.Literal, "as_string", _literal)]),
]
