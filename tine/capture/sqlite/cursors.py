"""The cursors of a connection whose statements are steps."""

import copy
import sys
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from functools import cache, partial
from typing import Any

from tine.capture.sqlite import housekeeping
from tine.capture.sqlite.rows import Rows
from tine.capture.sqlite.statements import is_effect
from tine.engine import lanes
from tine.engine.session import current, current_answered

_NO_ROWS: dict[str, Any] = {"columns": [], "rows": [], "counts": [0, None]}
_before_statement: ContextVar[Callable[[], None] | None] = ContextVar("tine.sqlite.batch", default=None)


def named_as(cls: type, base: type) -> type:
    """Let a subclass show as its base in messages and in `repr`."""
    cls.__name__, cls.__qualname__, cls.__module__ = base.__name__, base.__qualname__, base.__module__
    return cls


@cache
def _fetching_type() -> type:
    """This goes below the program's own subclass, which may change the rows that it gets."""
    real = sys.modules["_sqlite3"].Cursor

    class Fetching(real):  # type: ignore[misc,valid-type]
        _rows: Rows | None = None  # It is None while the real cursor holds them.

        def _take(self, rows: Rows, count: int | None) -> list[Any]:
            self.connection.getlimit(0)  # This raises if the connection is closed, or is another thread's.
            taken = rows.take(self.connection, count)
            return [self.row_factory(self, row) for row in taken] if self.row_factory else taken

        def __iter__(self) -> Iterator[Any]:
            if self._rows:
                self._rows.is_looped_over = True
            return self

        def __next__(self) -> Any:
            return next(iter(self._take(self._rows, 1))) if self._rows else super().__next__()

        def fetchone(self) -> Any:
            return next(iter(self._take(self._rows, 1)), None) if self._rows else super().fetchone()

        def fetchmany(self, size: int | None = None) -> Any:
            size = self.arraysize if size is None else size
            if not self._rows:
                return super().fetchmany(size)
            if size > 0:
                return self._take(self._rows, size)
            # sqlite3 takes any other size to mean all rows. Under the first rules it meant none.
            session = current()
            return self._take(self._rows, 0 if session and session.has_first_rules else None)

        def fetchall(self) -> Any:
            return self._take(self._rows, None) if self._rows else super().fetchall()

        def close(self) -> None:
            super().close()
            self._drop_rows()

        def _drop_rows(self) -> None:
            rows, self._rows = self._rows, None
            if rows:
                rows.finish()

        def __del__(self) -> None:
            # The collector may call this in the middle of tine's own work. The next step ends the open one then.
            if self._rows and current():
                self._drop_rows()

    return Fetching


@cache
def cursor_type(base: Any) -> type:
    real = sys.modules["_sqlite3"].Cursor
    bases = (_fetching_type(),) if base is real else (base, _fetching_type())

    class Cursor(*bases):  # type: ignore[misc]
        _counts: Any = None

        rowcount = property(lambda self: self._counts[0] if self._counts else base.rowcount.__get__(self))
        lastrowid = property(lambda self: self._counts[1] if self._counts else base.lastrowid.__get__(self))

        def execute(self, sql: str, parameters: Any = (), /) -> Any:
            return self._run("execute", sql, copy.copy(parameters) if type(parameters) in (list, dict) else parameters)

        def executemany(self, sql: str, parameters: Any, /) -> Any:
            session = current()
            if session is None:
                return self._run("executemany", sql, parameters)
            if session.has_first_rules or isinstance(parameters, list | tuple):
                return self._run("executemany", sql, list(parameters))
            each, given, counts = iter(parameters), list[Any](), list[int]()

            def execute_given() -> None:
                batch, given[:] = given[:], []
                if batch:
                    counts.append(self._run("executemany", sql, batch).rowcount)

            # The iterator may itself ask the database, and must then find the rows that it has given so far.
            token = _before_statement.set(execute_given)
            try:
                for item in each:
                    given.append(copy.copy(item) if type(item) in (list, dict) else item)
            finally:  # What it gave before it raised is executed all the same.
                _before_statement.reset(token)
                execute_given()
            if not counts:
                return self._run("executemany", sql, [])
            self._counts = [sum(counts), self.lastrowid]
            return self

        def executescript(self, script: str, /) -> Any:
            return self._run("executescript", script)

        def _run(self, method: str, sql: str, *parameters: Any) -> Any:
            if execute_given := _before_statement.get():
                execute_given()
            self._drop_rows()
            self._counts = None
            connection, session = self.connection, current_answered()
            statements, execute = connection._tine, partial(getattr(super(), method), sql, *parameters)
            if session is None or not isinstance(sql, str):
                return statements.run(connection, sql, parameters, execute) if session is None else execute()
            rows = Rows(self, sql, parameters, partial(_on_new_cursor, base, method, sql, parameters))
            exchange = None
            is_housekeeping = housekeeping.is_housekeeping(session, statements, sql)
            if is_housekeeping:
                result = housekeeping.run(session, statements, sql, parameters, partial(self._whole, execute))
            elif is_effect(sql) or method != "execute":
                again = partial(_on_new_cursor, base, method, sql, parameters, connection)
                again = real(connection).execute if method == "executescript" else again
                result = statements.run(connection, sql, parameters, partial(self._whole, execute), again)
            else:
                call = statements.call(session, connection, sql, parameters)
                result, exchange = statements.start(call, connection, partial(self._head, execute))
            result = result or _NO_ROWS
            if exchange:
                rows.gather(self, call, exchange, result)
            else:
                if is_housekeeping or statements.served_transaction is not None:
                    self._take_columns(result["columns"])
                rows.serve(result)
            self._rows, self._counts = rows, result["counts"]
            return self

        def _head(self, execute: Any) -> dict[str, Any]:
            execute()
            columns = [column[0] for column in self.description or ()]
            return {"columns": columns, "rows": [], "counts": [self.rowcount, self.lastrowid]}

        def _whole(self, execute: Any) -> dict[str, Any]:
            head, factory = self._head(execute), self.row_factory
            self.row_factory: Any = None
            try:
                rows = [list(row) for row in real.fetchall(self)]
            finally:
                self.row_factory = factory
            return head | {"rows": rows, "counts": [self.rowcount, self.lastrowid]}

        def _take_columns(self, columns: list[str]) -> None:
            """sqlite3.Row takes its names from the real cursor. This also raises, as it must, if that is closed."""
            names = ", ".join('null as "{}"'.format(name.replace('"', '""')) for name in columns)
            with lanes.suppress_capture():
                real.execute(self, f"select {names} where 0" if names else "")

    return named_as(Cursor, base)


def _on_new_cursor(base: Any, method: str, sql: str, parameters: tuple[Any, ...], connection: Any) -> Any:
    cursor = base(connection)
    cursor.row_factory = None
    getattr(cursor, method)(sql, *parameters)
    return cursor
