"""The rows of a query, which are fetched as the program asks for them.

A live step stays open and gathers rows until they end, or until another step begins. Rows that the program asks for
after that are a `fetch` step. To get more rows than were served, the query is executed again.

A loop often changes the table that it scans, so a resume would then find other rows. For that case the first step of
a loop also holds the rows that were to follow, if they are few.
They are read through another cursor, and the program's is left alone.
"""

import copy
import gc
import sys
import threading
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any

import msgspec

from tine import sandbox
from tine.capture.function_call import FunctionCall
from tine.capture.sqlite.statements import Statements
from tine.engine import lanes
from tine.engine.exchange import Live
from tine.engine.failures import exception_of, failure_of
from tine.engine.session import Session, current_answered
from tine.objects.exchange import Failure

_PAGE = 1000


@dataclass
class _OpenStep:
    call: FunctionCall
    exchange: Live
    result: dict[str, Any]
    in_transaction: bool
    thread: int
    is_pulling: bool = False
    is_overtaken: bool = False


class Rows:
    """`execute_again` returns a new cursor that has executed the same query."""

    def __init__(self, cursor: Any, sql: str, parameters: Sequence[Any], execute_again: Callable[[Any], Any]) -> None:
        self._statements: Statements = cursor.connection._tine
        self._sql, self._parameters, self._execute_again = sql, copy.copy(parameters), execute_again
        self.is_looped_over = False
        self._ready: deque[Any] = deque()
        self._error: BaseException | None = None  # It comes after the rows that are ready.
        self._has_more = False
        self._count = 0
        self._served: list[Any] = []
        self._ahead: list[Any] | None = None  # All the query's rows, if the loop's first step holds them.
        self._source: Callable[[], Any] = lambda: None  # The real cursor, if it stands at the next row.
        self._step: _OpenStep | None = None

    def serve(self, result: dict[str, Any]) -> None:
        """Take the rows of a step that is over."""
        rows = list(map(tuple, result["rows"]))
        self._ready.extend(rows)
        self._count += len(rows)
        self._has_more, self._source = bool(result.get("more")), lambda: None
        self._served += rows
        if "ahead" in result:
            self._ahead = [*rows, *map(tuple, result["ahead"])]
        if "error" in result:
            self._error = exception_of(msgspec.convert(result["error"], Failure))

    def gather(self, cursor: Any, call: FunctionCall, exchange: Live, result: dict[str, Any]) -> None:
        """Take over the live step of a query that the cursor has just executed."""
        self._source, self._has_more = weakref.ref(cursor), True
        self._open(cursor.connection, call, exchange, result)
        self._pull(0)

    def take(self, connection: Any, count: int | None) -> list[Any]:
        """Return this many rows, or with None all that are left."""
        while self._has_more and (count is None or len(self._ready) < count):
            wanted = count and count - len(self._ready)
            session = current_answered()
            if not self._hold_step() and session:
                self._continue(session, connection)
            else:
                self._position(connection)
                self._pull(wanted)
        rows = [self._ready.popleft() for _ in range(min(len(self._ready), count or sys.maxsize))]
        is_of_a_row = isinstance(self._error, sys.modules["_sqlite3"].Error) or self._ready  # Or of a signal handler.
        if self._error and (len(rows) != count or not is_of_a_row):
            error, self._error = self._error, None
            raise error
        return rows

    def finish(self) -> None:
        """End the open step with the rows so far."""
        if step := self._step:
            with step.call.session.locked():
                if self._step is step and not step.call.session.lane.owner.closed:
                    self._step = None
                    result = step.result | ({"more": True} if self._has_more else {})
                    self._statements.finish(step.call, step.exchange, result, step.in_transaction)
                self._step = None

    def _continue(self, session: Session, connection: Any) -> None:
        call = self._statements.call(session, connection, self._sql, self._parameters, after_rows=self._count)
        result, exchange = self._statements.start(call, connection, partial(self._position, connection, session))
        if exchange and result is None:
            return self._open(connection, call, exchange, {"rows": []})
        if exchange:
            self._statements.finish(call, exchange, result, connection.in_transaction)
        return self.serve(result or {"rows": []})

    def _open(self, connection: Any, call: FunctionCall, exchange: Live, result: dict[str, Any]) -> None:
        exchange.hand_over()
        self._step = _OpenStep(call, exchange, result, connection.in_transaction, threading.get_ident(), True)
        call.session.before_next_step(partial(self._overtaken, self._step))

    def _hold_step(self) -> bool:
        """Keep the open step from being finished by another thread. Return whether there is one."""
        if step := self._step:
            with step.call.session.locked():
                step.is_pulling = True
        return self._step is not None

    def _overtaken(self, step: _OpenStep) -> None:
        step.is_overtaken = True
        if step is self._step and not step.is_pulling:
            cursor, is_first = self._source(), "columns" in step.result
            is_in_loop = self.is_looped_over and is_first and cursor and step.thread == threading.get_ident()
            if is_in_loop and not self._statements.own_functions:
                with suppress(Exception):
                    rows = list(
                        map(list, islice(_rows_of(self._execute_again(cursor.connection)), self._count + _PAGE))
                    )
                    if rows[: self._count] == step.result["rows"] and len(rows) < self._count + _PAGE:
                        step.result["ahead"] = rows[self._count :]
            self.finish()

    def _position(self, connection: Any, session: Session | None = None) -> dict[str, Any] | None:
        """Put a real cursor after the rows that were served. If the query has changed, return the recorded rest."""
        if self._source():
            return None
        with lanes.suppress_capture(lanes.LIVE_CALL):
            cursor = self._execute_again(connection)
            is_same = list(islice(_rows_of(cursor), self._count)) == self._served
        if is_same:
            self._source, self._served = lambda: cursor, []
            return None
        if session and self._ahead and self._ahead[: self._count] == self._served:
            return {"rows": list(map(list, self._ahead[self._count :]))}
        reason = "the code asks for more rows of a query than were recorded, and the database has changed since"
        if session:
            session.refuse(reason, "restore the database, or fork before the query")
        raise sys.modules["_sqlite3"].OperationalError(f"tine: {reason}")

    def _pull(self, count: int | None) -> None:
        """Move rows from the real cursor to those that are ready, and to the open step."""
        cursor, rows = self._source(), list[Any]()

        def pull() -> None:
            factory, cursor.row_factory = cursor.row_factory, None
            try:
                rows.extend(islice(_rows_of(cursor), count))
                if len(rows) != count or _seems_exhausted(cursor):
                    rows.extend(_rows_of(cursor))
                    self._has_more = False
            except Exception as error:
                self._error, self._has_more = error, False
            finally:
                cursor.row_factory = factory

        try:
            with lanes.suppress_capture(lanes.suppression() or lanes.LIVE_CALL):
                sandbox.unconfined(pull)
        finally:
            self._ready.extend(rows)
            self._count += len(rows)
            if self._step:
                self._add_to_step(self._step, rows)

    def _add_to_step(self, step: _OpenStep, rows: list[Any]) -> None:
        session = step.call.session
        with session.locked():
            if "types" in self._statements.options:  # A converter may give objects that the program then changes.
                with suppress(Exception):
                    rows = copy.deepcopy(rows)
            step.result["rows"] += map(list, rows)
            if self._error:
                step.result["error"] = msgspec.to_builtins(failure_of(self._error, session.credentials.text))
            step.is_pulling = False
            if step.is_overtaken or not self._has_more:
                self.finish()


def _rows_of(cursor: Any) -> Any:
    """Iterate over the real rows, past every subclass."""
    return iter(partial(sys.modules["_sqlite3"].Cursor.__next__, cursor), None)


def _seems_exhausted(cursor: Any) -> bool:
    """A cursor lets go of its statement with the last row, and has no other way to tell that."""
    return all(type(each).__name__ != "Statement" for each in gc.get_referents(cursor))
