"""A dry run works on a scratch copy of a database, so that it reads back its own writes.

A database that the run made begins empty, and gets every write. Any other is copied as it is today, when it usually
holds the recording's writes already. So a served write is repeated only where that cannot count twice, and a changed
insert first takes out the row that it replaces.
"""

import os
import re
import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import closing, suppress
from typing import Any

from tine import sandbox
from tine.engine import lanes, values
from tine.engine.call import CopyState
from tine.engine.exchange import Rehearsal
from tine.engine.files.base import Database
from tine.engine.session import Part, Session

_MAX_BYTES = 256 << 20
_OF_THE_CONNECTION = re.compile(r"(begin|commit|end|rollback|savepoint|release|pragma)\b[^;]*;?")
_REPEATABLE = re.compile(r"create [^;]*;?|update [^;+*/|-]*;?")
_INSERT = re.compile(r"(?:insert|replace)(?: or \w+)? into ([^\s(]+)[^;]*;?")
_SCHEMA = "select lower(name), type, lower(sql) from sqlite_master where type != 'index'"


class ScratchCopy:
    """All connections to one database share it. Statements come as their `words`: in lower case, without strings."""

    def __init__(self, place: str, *, began_empty: bool) -> None:
        self.place, self.began_empty = place, began_empty
        self._changed: set[str] = set()  # These tables are not as the recording had them.
        self._refilled: set[str] = set()  # These lacked a row that the recording inserted.

    def state(self, words: str, *, effect: bool) -> CopyState | None:
        """Say whether the copy can answer a statement, and whether a recorded answer to it would be out of date."""
        if _names(words, "vacuum"):  # It changes no row, and may write another file.
            return None
        is_safe = not effect or self.began_empty or _INSERT.fullmatch(words)
        if is_safe and any(_names(words, table) for table in self._changed):
            return "changed"
        return "ready" if effect else None

    def may_call(self, connection: Any, words: str, functions: Collection[str]) -> bool:
        """Return whether a write could call one of these functions, by itself or through the schema."""
        with suppress(sys.modules["_sqlite3"].Error), lanes.suppress_capture():
            texts = [words, *(sql or "" for _, _, sql in _query(connection, _SCHEMA))] if functions else []
            return any(_names(text, function) for text in texts for function in functions)
        return True

    def rehearse(self, connection: Any, words: str, perform: Callable[[], Any], exchange: Rehearsal) -> Any:
        """Make a write that the record does not hold, and return its result."""
        sqlite, schema = sys.modules["_sqlite3"], _query(connection, _SCHEMA)
        nearest = None if self.began_empty or not exchange.nearest else values.loads(exchange.nearest.body or b"null")
        _allow_writes(connection)
        if exchange.replaced and not self.began_empty:
            with suppress(sqlite.Error):
                _take_out(connection, words, *map(values.loads, exchange.replaced))
        try:
            result = perform()
        except sqlite.Error as error:
            # A clash with today's rows, or a table that is gone, says nothing of the run.
            is_its_own = isinstance(error, sqlite.IntegrityError) and "UNIQUE" not in str(error)
            if is_its_own or not nearest:
                raise
        else:
            if not _OF_THE_CONNECTION.fullmatch(words):
                self._note_changes(words, schema + _query(connection, _SCHEMA))
            if not (nearest and _count(result) == 0 < _count(nearest[0])):
                return result
        exchange.takes_nearest = True
        return nearest[0]

    def repeat(self, connection: Any, words: str, perform: Callable[[], Any], result: Any) -> None:
        """Bring the copy up to date with a write that was served."""
        with suppress(sys.modules["_sqlite3"].Error), lanes.suppress_capture(lanes.LIVE_CALL):
            is_due = bool(self.began_empty or _OF_THE_CONNECTION.fullmatch(words) or _REPEATABLE.fullmatch(words))
            if not is_due and (table := _table_of(words, result)) and not _row(connection, table, result):
                self._refilled.add(table.strip('"`[]'))
                is_due = True
            # The row may have been missing because the recording went on to delete it.
            if is_due or (words.startswith("delete") and any(_names(words, table) for table in self._refilled)):
                _allow_writes(connection)
                perform()

    def _note_changes(self, words: str, schema: list[Any]) -> None:
        """A view, a trigger and a cascade take a change on to the other tables that they name."""
        names = {name for name, _, _ in schema}
        changed = self._changed | {name for name in names if _names(words, name)}
        links = [sql for _, kind, sql in schema if kind != "table" or "cascade" in (sql or "")]
        while reached := next((sql for sql in links if any(_names(sql, name) for name in changed)), None):
            links.remove(reached)
            changed |= {name for name in names if _names(reached, name)}
        self._changed = changed | ({"sqlite_master"} if words.startswith(("create", "drop", "alter")) else set())


class ScratchCopies(Part):
    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self._by_place: dict[str, ScratchCopy] = {}

    def of(self, database: Database) -> ScratchCopy | None:
        """Return the copy of a database, and make it on first use. One that is large or cannot be read gets none."""
        place = database.copy
        if place and not os.path.exists(place):
            self._by_place.pop(place, None)
            with suppress(OSError, sys.modules["_sqlite3"].Error):
                sandbox.unconfined(lambda: _copy(database.original, place))
        if not (place and os.path.exists(place)):
            return None
        return self._by_place.setdefault(place, ScratchCopy(place, began_empty=database.original is None))


def _copy(original: str | None, place: str) -> None:
    sqlite, draft = sys.modules["_sqlite3"], f"{place}.{os.urandom(8).hex()}"
    if original and os.path.getsize(original) > _MAX_BYTES:
        return
    with closing(sqlite.Connection(draft)) as copy:
        if original:
            with closing(sqlite.Connection(original)) as source:
                source.execute("begin")
                source.execute(_SCHEMA).fetchall()  # This gives up on a locked database, which a backup never does.
                source.backup(copy)
    os.link(draft, place)  # Another process or thread may have been first.


def _query(connection: Any, sql: str, *parameters: Any) -> list[Any]:
    """Run a statement of tine's own, past the program's subclasses and factories."""
    factory, connection.text_factory = connection.text_factory, str
    try:
        return list(sys.modules["_sqlite3"].Cursor(connection).execute(sql, parameters))
    finally:
        connection.text_factory = factory


def _allow_writes(connection: Any) -> None:
    connection.setlimit(sys.modules["_sqlite3"].SQLITE_LIMIT_ATTACHED, 0)  # So no write can reach another file.
    _query(connection, "pragma query_only = false")


def _names(sql: str, table: str) -> bool:
    return re.search(rf"(?<!\w){re.escape(table)}(?!\w)", sql) is not None


def _count(result: Any) -> int:
    return int(result["counts"][0]) if isinstance(result, dict) else -1


def _flattened(given: Any) -> Iterator[Any]:
    if isinstance(given, dict | list | tuple):
        for item in given.values() if isinstance(given, dict) else given:
            yield from _flattened(item)
    else:
        yield given


def _spelled(value: Any) -> str:
    """A column may store a value in another type than it was given."""
    return str(int(value) if isinstance(value, bool) else value).removesuffix(".0")


def _table_of(words: str, result: Any) -> str | None:
    """Return the table of a recorded insert that made one numbered row."""
    insert = _INSERT.fullmatch(words)
    return insert[1] if insert and _count(result) == 1 and result["counts"][1] else None


def _row(connection: Any, table: str, result: Any) -> tuple[Any, ...]:
    return next(iter(_query(connection, f"select * from {table} where rowid = ?", result["counts"][1])), ())


def _take_out(connection: Any, words: str, recorded: Any, answer: Any) -> None:
    """Where SQLite numbered the recorded row, those with higher numbers came later still, and go as well."""
    result, given = answer and answer[0], [*map(_spelled, _flattened(recorded[1:]))]
    table = _table_of(words, result)
    if table and (row := _row(connection, table, result)) and {*given} <= {*map(_spelled, row)}:
        number = result["counts"][1]
        is_own = str(number) in (*given, *re.findall(r"\d+", words))
        _query(connection, f"delete from {table} where rowid {'=' if is_own else '>='} ?", number)
