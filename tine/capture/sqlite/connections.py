"""Opening a database, and the connections whose statements are steps."""

import os
import re
import sys
import weakref
from collections.abc import Callable
from contextvars import ContextVar
from functools import cache, partial
from typing import Any
from urllib.parse import parse_qs, quote, unquote

from tine import sandbox
from tine.capture.boundary import Boundary, Function, Patch
from tine.capture.files.tracker import FileTracker
from tine.capture.sqlite import housekeeping
from tine.capture.sqlite.cursors import cursor_type, named_as
from tine.capture.sqlite.memory import is_in_memory, memory_type
from tine.capture.sqlite.scratch_copy import ScratchCopies
from tine.capture.sqlite.statements import Statements, is_effect, note_pragmas
from tine.capture.sqlite.tracing import passed_by, watched_type
from tine.engine import lanes
from tine.engine.comparison import is_own
from tine.engine.files.base import Database
from tine.engine.session import WRAP_IT, current, current_recorded

_POSITIONAL = ("timeout", "detect_types", "isolation_level", "check_same_thread", "factory", "cached_statements", "uri")
_UNCAPTURED = ("backup", "blobopen", "serialize", "deserialize")
_DEFINING = ("create_function", "create_aggregate", "create_window_function", "create_collation")


class Opening:
    """Stands in for `Statements` while the constructor of the program's own subclass runs, which makes no steps."""

    served_transaction = None

    def __init__(self, must_not_write: bool) -> None:
        self._must_not_write, self.has_written = must_not_write, False
        self.own_functions: set[str] = set()
        self.pragmas: dict[str, str] = {}

    def run(self, connection: Any, sql: str, parameters: Any, perform: Callable[[], Any]) -> Any:
        note_pragmas(self.pragmas, sql)
        is_set_up = re.match(r"\s*(pragma|create [\w ]*if not exists)\b[^;]*;?\s*$", sql, re.IGNORECASE)
        self.has_written |= is_effect(sql) and not is_set_up and sql not in ("commit", "rollback")
        if self._must_not_write and self.has_written:
            raise PermissionError("tine blocked a write in the constructor of a connection")
        return perform()


_opening: ContextVar[Opening] = ContextVar("tine.sqlite")


def _connect(original: Function) -> Function:
    def connect(database: Any, *arguments: Any, **options: Any) -> Any:
        given = dict(zip(_POSITIONAL, arguments, strict=False)) | options
        factory = given.get("factory", sys.modules["_sqlite3"].Connection)
        is_valid = len(given) == len(arguments) + len(options) and isinstance(database, str | bytes | os.PathLike)
        if not (is_valid and isinstance(factory, type) and issubclass(factory, sys.modules["_sqlite3"].Connection)):
            return original(database, *arguments, **options)

        def open_(database: Any, **changes: Any) -> Any:
            """Each argument goes the way it came, since the program's own factory may name them otherwise."""
            positional = (changes.pop(name, value) for name, value in zip(_POSITIONAL, arguments, strict=False))
            return original(database, *positional, **options | changes)

        name, is_shared = os.fsdecode(database), not given.get("check_same_thread", True)
        if is_in_memory(name):
            return open_(database, factory=memory_type(factory))
        path, _, query = name.removeprefix("file:").partition("?") if given.get("uri") else (name, "", "")
        session, access, is_served = current(), Database(), False
        is_housekeeping = had_rows = False
        copy = None
        with lanes.suppress_capture():
            path = os.path.abspath(unquote(path) if given.get("uri") else path)
            path = session.files.as_seen(path) if session else path
            if session and session.lane.is_answered and session.files.housekeeping.covers(path):
                session.part(FileTracker).changed_by_python.add(path)
                place, had_rows = housekeeping.open_own_database(session, path)
                is_housekeeping, database = True, database if place == path else place
            elif session:
                if session.lane.is_recorded:
                    with session.locked():
                        session.part(FileTracker).before_connecting(path)
                access = session.files.for_database(path, is_recorded=session.lane.is_answered)
                is_served = access.is_available and (access.is_dry or session.files.redoes_transactions())
                if copy := session.part(ScratchCopies).of(access):
                    is_served = not copy.began_empty
                    database = f"file:{quote(copy.place)}?{query}" if given.get("uri") else copy.place
            changes: dict[str, Any] = {"factory": _file_type(factory)}
            if access.changes_threads:
                changes["check_same_thread"] = False
            if is_shared:  # A cached statement would pass unseen.
                changes["cached_statements"] = 0
            opening = Opening(must_not_write=is_served)
            token = _opening.set(opening)
            try:
                place = database if access.is_available or copy else ":memory:"
                opened = partial(open_, place, **changes)
                connection = opened() if is_housekeeping else sandbox.unconfined(opened)
            finally:
                _opening.reset(token)
        if session and opening.has_written and not is_housekeeping:
            session.gap("sqlite3", f"what the constructor of {factory.__name__} writes", "write after connecting")
        described = {"types": given.get("detect_types"), "mode": parse_qs(query).get("mode", [""])[0]}
        connection._tine = Statements(path, access.is_dry, {k: str(value) for k, value in described.items() if value})
        connection._tine.own_functions, connection._tine.pragmas = opening.own_functions, opening.pragmas
        connection._tine.is_shared, connection._tine.copy = is_shared, copy
        if session and is_housekeeping:
            connection._tine.is_housekeeping = True
            if not had_rows:
                connection._tine.began_empty_in = weakref.ref(session.files.housekeeping)
            return connection
        watcher = partial(passed_by, id(connection), "a cursor that the connection did not make", WRAP_IT)
        connection._watch(watcher, is_shared=is_shared)
        return connection

    return connect


@cache
def _file_type(base: Any) -> type:
    sqlite = sys.modules["_sqlite3"]

    class Connection(watched_type(base)):  # type: ignore[misc]
        def __init__(self, *arguments: Any, **options: Any) -> None:
            self._tine: Any = _opening.get(None) or Opening(must_not_write=False)
            super().__init__(*arguments, **options)

        @property
        def in_transaction(self) -> bool:
            real, served = super().in_transaction, self._tine.served_transaction
            return bool(real if served is None else served)

        def cursor(self, factory: Any = sqlite.Cursor) -> Any:
            is_class = isinstance(factory, type) and issubclass(factory, sqlite.Cursor)
            return super().cursor(cursor_type(factory) if is_class else factory)

        def execute(self, *arguments: Any) -> Any:
            return self.cursor().execute(*arguments)

        def executemany(self, *arguments: Any) -> Any:
            return self.cursor().executemany(*arguments)

        def executescript(self, script: str) -> Any:
            return self.cursor().executescript(script)

        def commit(self) -> None:
            self._end_transaction("commit", super().commit)

        def rollback(self) -> None:
            self._end_transaction("rollback", super().rollback)

        def _end_transaction(self, verb: str, perform: Callable[[], None]) -> None:
            if self.in_transaction:
                self._tine.run(self, verb, (), perform)
            elif self._tine.served_transaction is None:
                perform()

        def set_authorizer(self, authorizer_callback: Any) -> None:
            super().set_authorizer(authorizer_callback)
            if (session := current_recorded()) and authorizer_callback and not session.has_first_rules:
                session.gap("sqlite3", "what the authorizer of a database allows", WRAP_IT)

        def close(self) -> None:
            with lanes.suppress_capture(lanes.suppression() or lanes.OWN_WORK):  # It may roll back.
                super().close()

        def __exit__(self, error: Any, *_: Any) -> None:
            if error:
                return self.rollback()
            try:
                return self.commit()
            except sqlite.Error:
                self.rollback()
                raise

        def __setattr__(self, name: str, value: Any) -> None:
            if (name, value) == ("isolation_level", None) or (name == "autocommit" and value is True):
                self.commit()  # sqlite3 would do it unseen.
            with lanes.suppress_capture(lanes.suppression() or lanes.OWN_WORK):
                super().__setattr__(name, value)

        def __getattribute__(self, name: str) -> Any:
            found = super().__getattribute__(name)
            if name in _UNCAPTURED and (session := current()):
                session.guard(f"Connection.{name}", gap="sqlite3")
            return partial(self._define, found) if name in _DEFINING else found

        def _define(self, define: Function, *arguments: Any, **options: Any) -> None:
            define(*arguments, **options)
            name, *rest = (*arguments, *options.values())
            if any(callable(each) and is_own(each) for each in rest):
                self._tine.own_functions.add(str(name).lower())

    return named_as(Connection, base)


BOUNDARIES = [Boundary("sqlite3", "_sqlite3", lambda module: [Patch(module, "connect", _connect)])]
