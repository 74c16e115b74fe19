"""Between psycopg2's values and the stored ones: quoting without a server, and results in both directions."""

import ctypes
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from types import SimpleNamespace
from typing import Any

from tine.capture.postgres.results import Column, Result, bytes_of, cell
from tine.engine import lanes

_NUMERIC, _HEADER_BYTES = 1700, 4
_DIAGNOSTICS = {
    "S": "severity",
    "V": "severity_nonlocalized",
    "C": "sqlstate",
    "M": "message_primary",
    "D": "message_detail",
    "H": "message_hint",
    "P": "statement_position",
    "p": "internal_position",
    "q": "internal_query",
    "W": "context",
    "s": "schema_name",
    "t": "table_name",
    "c": "column_name",
    "d": "datatype_name",
    "n": "constraint_name",
    "F": "source_file",
    "L": "source_line",
    "R": "source_function",
}
NOWHERE = "sslmode=unconnected"  # libpq gives up on this before it opens a socket.


def leave_unconnected(connection: Any) -> None:
    """Set a new connection up so that it can still quote and cast."""
    driver = sys.modules["psycopg2"]
    with suppress(driver.OperationalError):
        driver.extensions.connection.__init__(connection, NOWHERE)


@cache
def scratch_cursor() -> Any:
    extensions = sys.modules["psycopg2"].extensions
    leave_unconnected(connection := extensions.connection.__new__(extensions.connection))
    return extensions.cursor(connection)


def quoted(query: Any, parameters: Any) -> bytes:
    """Return a query with its parameters in place. With no server, libpq doubles each backslash, and that is undone."""
    with lanes.suppress_capture(lanes.suppression() or lanes.OWN_WORK):
        text = query.as_string(scratch_cursor()) if hasattr(query, "as_string") else query
        text = text.encode() if isinstance(text, str) else text
        text = text.replace(b"\\", b"\\\\") if isinstance(text, bytes) else text
        return bytes(scratch_cursor().mogrify(text, parameters)).replace(b"\\\\", b"\\")


@cache
def _libpq(name: str, returns: Any) -> Callable[..., Any]:
    function = getattr(ctypes.CDLL(sys.modules["psycopg2._psycopg"].__file__), name)
    function.restype = returns
    return function  # type: ignore[no-any-return]


def stored(cursor: Any) -> Result:
    """Read the rows as the server sent them, and leave the cursor where it is."""
    if cursor.description is None:
        return Result(cursor.statusmessage or "")
    result = ctypes.c_void_p(cursor.pgresult_ptr)
    size, modifier, is_null = (_libpq(name, ctypes.c_int) for name in ("PQfsize", "PQfmod", "PQgetisnull"))
    value = _libpq("PQgetvalue", ctypes.c_char_p)
    described = enumerate(cursor.description)
    columns = [Column(each.name, each.type_code, size(result, n), modifier(result, n)) for n, each in described]
    rows = [
        [None if is_null(result, row, n) else cell(value(result, row, n)) for n in range(len(columns))]
        for row in range(cursor.rowcount)
    ]
    return Result(cursor.statusmessage, columns, rows)


def stored_error(error: Any) -> Result:
    fields = {letter: getattr(error.diag, name) for letter, name in _DIAGNOSTICS.items()} | {"text": error.pgerror}
    return Result(error={letter: text for letter, text in fields.items() if text is not None}, message=str(error))


def error_of(result: Result) -> Exception:
    driver, fields = sys.modules["psycopg2"], result.error or {}
    try:
        error = driver._psycopg.sqlstate_errors[fields["C"]](result.message)
    except KeyError:
        error = driver.DatabaseError(result.message)
    error.__setstate__({"pgcode": fields.get("C"), "pgerror": fields.get("text")})
    error.served_diag = SimpleNamespace(**{name: fields.get(letter) for letter, name in _DIAGNOSTICS.items()})
    return error  # type: ignore[no-any-return]


def description_of(result: Result) -> tuple[Any, ...] | None:
    def described(column: Column) -> Any:
        modifier = column.modifier - _HEADER_BYTES if column.modifier > 0 else column.modifier
        is_numeric = column.type == _NUMERIC
        size = column.size if column.size != -1 else modifier >> 16 if is_numeric else modifier
        digits = (modifier >> 16 & 0xFFFF, modifier & 0xFFFF) if is_numeric else (None, None)
        return sys.modules["psycopg2"].extensions.Column(column.name, column.type, None, size, *digits)

    return None if result.columns is None else tuple(map(described, result.columns))


def row_of(cursor: Any, result: Result, n: int) -> Any:
    """Build a row as the cursor would, with its own casts and row factory."""
    texts = (None if data is None else data.decode() for data in map(bytes_of, result.rows[n]))
    values = [cursor.cast(column.type, text) for column, text in zip(result.columns or (), texts, strict=True)]
    if cursor.row_factory is None:
        return tuple(values)
    row = cursor.row_factory(cursor)
    for position, value in enumerate(values):
        row[position] = value
    return row
