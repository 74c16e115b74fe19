"""The messages of PostgreSQL's protocol: a driver's as `Statement`s, and the server's as `Result`s and back."""

import struct
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any
from uuid import UUID

from tine.capture.postgres.results import Cell, Column, Result, Transaction, bytes_of, cell
from tine.capture.postgres.sql import Description, Statement

Frame = tuple[bytes, bytes]  # A message's letter and its body.

STATUS: dict[bytes, Transaction] = {b"I": "none", b"T": "open", b"E": "failed"}
_NUMBERS = {20: "!q", 21: "!h", 23: "!i", 26: "!I", 701: "!d"}  # The layouts of int8, int2, int4, oid and float8.
_BOOL, _FLOAT, _UUID = 16, 701, 2950
_FIRST_OWN_TYPE = 16384  # From here on, a type's id differs between databases.


def frame(letter: bytes, *parts: bytes) -> bytes:
    body = b"".join(parts)
    return letter + struct.pack("!i", len(body) + 4) + body


def frames(data: bytes) -> Iterator[Frame]:
    """Yield the messages that are whole."""
    at = 0
    while at + 5 <= len(data) and (end := at + 1 + int.from_bytes(data[at + 1 : at + 5])) <= len(data):
        yield data[at : at + 1], data[at + 5 : end]
        at = end


def _text(text: str) -> bytes:
    return text.encode() + b"\0"


def _counted(layout: str, numbers: Sequence[int]) -> bytes:
    return struct.pack(f"!H{len(numbers)}{layout}", len(numbers), *numbers)


class _Reader:
    def __init__(self, body: bytes) -> None:
        self._body, self._at = body, 0

    def text(self) -> str:
        start, self._at = self._at, self._body.index(b"\0", self._at) + 1
        return self._body[start : self._at - 1].decode(errors="replace")

    def numbers(self, layout: str) -> tuple[int, ...]:
        start, self._at = self._at, self._at + struct.calcsize(f"!{layout}")
        return struct.unpack_from(f"!{layout}", self._body, start)

    def count(self) -> int:
        return self.numbers("H")[0]

    def values(self) -> Iterator[bytes | None]:
        for _ in range(self.count()):
            [size] = self.numbers("i")
            self._at += max(size, 0)
            yield None if size < 0 else self._body[self._at - size : self._at]


def _readable(data: bytes | None, oid: int, is_binary: bool) -> Cell:
    """Store the commonest binary values as text. `_raw` gives the same bytes back."""
    if data is not None and is_binary:
        with suppress(struct.error, ValueError):
            if oid in _NUMBERS:
                return str(struct.unpack(_NUMBERS[oid], data)[0])
            if oid in (_BOOL, _UUID):
                return str(UUID(bytes=data)) if oid == _UUID else "true" if any(data) else "false"
    return cell(data)


def _raw(stored: Cell, column: Column) -> bytes | None:
    if isinstance(stored, str) and column.is_binary:
        if column.type in _NUMBERS:
            return struct.pack(_NUMBERS[column.type], float(stored) if column.type == _FLOAT else int(stored))
        if column.type in (_BOOL, _UUID):
            return UUID(stored).bytes if column.type == _UUID else bytes([stored == "true"])
    return bytes_of(stored)


def _are_binary(formats: Sequence[int], count: int) -> list[bool]:
    """One format, or none, stands for all."""
    return [bool(formats[n] if len(formats) == count else any(formats)) for n in range(count)]


# What a driver sends.


@dataclass(frozen=True)
class Bound:
    """A statement's `native`, if it was prepared: its messages, which need no earlier one, and its result's columns."""

    messages: bytes
    columns: list[Column] | None = None
    done: bytes = b""  # The letter of the server's answer, if that is not the usual end of a command.


@dataclass(frozen=True)
class Copy:
    """The `native` of a COPY. Its messages hold all the data that goes in."""

    messages: bytes
    goes_in: bool


@dataclass(frozen=True)
class Portal:
    """A cursor of the protocol's. Its steps read as those of a cursor in SQL, under a name that every run gives it."""

    alias: str
    columns: list[Column] | None


def statements_in(sent: bytes, sql: str, description: Result, portals: dict[str, Portal]) -> list[Statement]:
    """Read one round trip. If it binds a statement that was prepared earlier, that is `sql`, with this description."""
    statements: list[Statement] = []
    binding = b""
    for letter, body in frames(sent):
        reader = _Reader(body)
        if letter == b"Q":
            statements.append(_query(reader.text(), portals))
        elif letter == b"B" and (name := reader.text()):
            query = _bound(sql, description, body.split(b"\0", 2)[2], portal=name)
            portals[name] = Portal(f"cursor_{len(portals) + 1}", query.native.columns)
            declared = f"declare {portals[name].alias} cursor for {sql}"
            statements.append(Statement(declared, query.parameters, Bound(query.native.messages, done=b"2")))
        elif letter == b"E" and (name := reader.text()):
            fetch = f"fetch {reader.numbers('I')[0]} {portals[name].alias}"
            statements.append(Statement(fetch, native=Bound(frame(letter, body), portals[name].columns)))
        elif letter == b"C" and body.startswith(b"P"):
            close = f"close {portals[body[1:-1].decode()].alias}"
            statements.append(Statement(close, native=Bound(frame(letter, body), done=b"3")))
        elif letter == b"P":
            _, parsed = reader.text(), reader.text()
            sql, description = parsed, description if parsed == sql else Result()
        elif letter == b"D":
            statements.append(Description(sql))
        elif letter == b"B":
            binding = body.split(b"\0", 2)[2]  # The names of the portal and the statement come first.
        elif letter == b"E":
            statements.append(_bound(sql, description, binding, limit=int.from_bytes(body[-4:])))
    return statements


def _query(sql: str, portals: dict[str, Portal]) -> Statement:
    start, _, name = sql.rpartition(" ")
    if name not in portals:
        return Statement(sql)
    return Statement(f"{start} {portals[name].alias}", native=_bound(sql, Result(), bytes(6)).native)


def copies_in(sent: bytes) -> list[Statement]:
    """Read a COPY. There is no statement if the driver gave up while it wrote the data."""
    messages = list(frames(sent))
    if not messages or messages[-1][0] == b"f":
        return []
    goes_in, data = len(messages) > 1, b"".join(body for letter, body in messages if letter == b"d")
    return [Statement(_Reader(messages[0][1]).text(), [cell(data)] if goes_in else None, Copy(sent, goes_in))]


def _bound(sql: str, description: Result, binding: bytes, limit: int = 0, portal: str = "") -> Statement:
    reader, types = _Reader(binding), _parameter_types(description)
    formats, values = reader.numbers(f"{reader.count()}H"), list(reader.values())
    parameters: Any = [*map(_readable, values, [*types, *[0] * len(values)], _are_binary(formats, len(values)))]
    columns = description.columns
    if columns is not None:
        are_binary = _are_binary(reader.numbers(f"{reader.count()}H"), len(columns))
        columns = [Column(each.name, each.type, is_binary=are_binary[n]) for n, each in enumerate(columns)]
    # The values were encoded for these types, whatever the server would infer today.
    parse = frame(b"P", b"\0", _text(sql), _counted("I", [oid if oid < _FIRST_OWN_TYPE else 0 for oid in types]))
    messages = parse + frame(b"B", _text(portal), b"\0", binding)
    messages += b"" if portal else frame(b"E", b"\0", struct.pack("!I", limit))
    return Statement(sql, {"values": parameters, "limit": limit} if limit else parameters, Bound(messages, columns))


def _parameter_types(description: Result) -> list[int]:
    return [int(str(oid)) for row in description.rows for oid in row]


def request_for(statements: Sequence[Statement]) -> bytes:
    """Return one round trip that executes these statements on any connection."""
    first = statements[0]
    if isinstance(first, Description):
        return frame(b"P", b"\0", _text(first.sql), b"\0\0") + frame(b"D", b"S\0") + frame(b"S")
    if first.native is None:
        return frame(b"Q", _text(first.sql))
    if isinstance(first.native, Copy):
        return first.native.messages
    return b"".join(each.native.messages for each in statements) + frame(b"S")


# What the server answers.


def results_in(received: Sequence[Frame], statements: Sequence[Statement]) -> list[list[Result]]:
    """Return each statement's results. A description has its parameters' types as its one row."""
    results: list[Result] = []
    rows: list[list[Cell]] = []
    for letter, body in received:
        reader, bound = _Reader(body), statements[min(len(results), len(statements) - 1)].native
        columns = bound.columns if isinstance(bound, Bound) else None
        if isinstance(bound, Bound) and letter == bound.done:
            results.append(Result())
        elif letter == b"d":
            rows.append([cell(body)])
        elif letter == b"t":
            rows = [[str(oid) for oid in reader.numbers(f"{reader.count()}I")]]
        elif letter in b"Tn" and isinstance(statements[0], Description):
            results.append(Result("", [_column(reader) for _ in range(reader.count())] if body else None, rows))
        elif letter == b"D" and columns is not None:  # asyncpg drops the rows of a plain query.
            values = zip(reader.values(), columns, strict=False)
            rows.append([_readable(value, column.type, column.is_binary) for value, column in values])
        elif letter in b"CsI":  # A statement that has reached its limit of rows has no tag.
            results.append(Result(reader.text() if body else "", columns, rows))
            rows = []
        elif letter == b"E":
            fields = {field[0]: field[1:] for field in body.decode(errors="replace").split("\0") if field}
            results.append(Result(error=fields, message=fields.get("M", "")))
    last = len(statements) - 1
    results += [Result(is_skipped=True)] * (len(statements) - len(results))
    return [*([result] for result in results[:last]), results[last:]]


def _column(reader: _Reader) -> Column:
    name, (_, _, oid, size, modifier, _) = reader.text(), reader.numbers("IhIhih")
    return Column(name, oid, size, modifier)


def facts_in(received: Sequence[Frame]) -> dict[str, str]:
    readers = (_Reader(body) for letter, body in received if letter == b"S")
    return {reader.text(): reader.text() for reader in readers}


def reporting(facts: Mapping[str, Any]) -> bytes:
    return b"".join(frame(b"S", _text(name), _text(value)) for name, value in facts.items() if isinstance(value, str))


def ready(transaction: Transaction) -> bytes:
    return frame(b"Z", next((letter for letter, state in STATUS.items() if state == transaction), b"I"))


def rejection(fields: Mapping[str, str]) -> bytes:
    return frame(b"E", *(_text(letter + value) for letter, value in fields.items()), b"\0")


def answer_with(results: Sequence[Sequence[Result]], statements: Sequence[Statement], after: Transaction) -> bytes:
    """Return what the server would have sent."""
    sent = []
    for statement, group in zip(statements, results, strict=True):
        for result in group:
            if result.error:
                sent.append(rejection(result.error))
            elif isinstance(statement, Description):  # The driver has not asked for a sync.
                return _describing(result)
            elif isinstance(statement.native, Copy):
                sent.append(_copying(result, statement.native.goes_in))
            elif statement.native and statement.native.done:
                sent.append(frame(statement.native.done))
            elif not result.is_skipped:
                sent += (_row(row, result.columns or []) for row in result.rows)
                is_suspended = result.columns is not None and not result.tag
                sent.append(frame(b"s") if is_suspended else frame(b"C", _text(result.tag)))
    return b"".join(sent) + ready(after)


def _copying(result: Result, goes_in: bool) -> bytes:
    data = b"".join(frame(b"d", bytes_of(row[0]) or b"") for row in result.rows)
    middle = frame(b"G", bytes(3)) if goes_in else frame(b"H", bytes(3)) + data + frame(b"c")
    return middle + frame(b"C", _text(result.tag))


def _describing(description: Result) -> bytes:
    parameters, columns = frame(b"t", _counted("I", _parameter_types(description))), description.columns
    if columns is None:
        return parameters + frame(b"n")
    fields = (
        _text(each.name) + struct.pack("!IhIhih", 0, 0, each.type, each.size, each.modifier, 0) for each in columns
    )
    return parameters + frame(b"T", struct.pack("!H", len(columns)), *fields)


def _row(row: Sequence[Cell], columns: Sequence[Column]) -> bytes:
    values = [*map(_raw, row, columns)]
    sized = (struct.pack("!i", -1) if value is None else struct.pack("!i", len(value)) + value for value in values)
    return frame(b"D", struct.pack("!H", len(values)), *sized)
