"""The statements that are no steps: all on a library's own database, and a library's set-up of indexes and connections.

A replay runs a library's own database in scratch space, from its recorded schema and with no rows. A query that found
rows when it was recorded finds those.
"""

import re
import sys
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from typing import Any

from tine.capture.sqlite.statements import Statements, is_effect, listed, note_pragmas
from tine.engine import frames, lanes, values
from tine.engine.session import Session

_MAKES_INDEX = re.compile(r"\s*create (unique )?index\b[^;]*;?\s*", re.IGNORECASE)
_ASKS_FOR_INDEX = re.compile(
    r"\s*(select\b[^;]*\bfrom sqlite_master\b[^;]*'index'[^;]*|pragma (\w+\.)?index_\w+\([^;]*)", re.IGNORECASE
)
# How many connections a pool opens depends on timing. Of these, only the journal's mode is kept in the file.
_SETS_UP_CONNECTION = re.compile(
    r"\s*pragma\s+((busy_timeout|cache_size|foreign_keys|mmap_size|read_uncommitted|synchronous|temp_store)"
    r"(\s*=\s*[\w'-]+)?|(?P<journal>journal_mode)(\s*=\s*'?wal'?)?)\s*;?\s*",
    re.IGNORECASE,
)
_SCHEMA = "select sql from sqlite_master where sql not null and name not like 'sqlite_%'"


def open_own_database(session: Session, path: str) -> tuple[str, bool]:
    """Return where to open it, and whether it was there before the run."""
    sqlite, place = sys.modules["_sqlite3"], session.files.for_own_database(path)

    def schema() -> list[str]:
        with suppress(sqlite.Error), closing(sqlite.Connection(f"file:{place}?mode=ro", uri=True)) as database:
            return [sql for (sql,) in database.execute(_SCHEMA)]
        return []

    found = session.files.housekeeping.look_up(["schema", session.files.name(path)], schema, keep=bool)
    if place != path and found and not schema():
        with closing(sqlite.Connection(place)) as database:
            for sql in found:
                with suppress(sqlite.Error):  # A virtual table makes tables of its own.
                    database.execute(sql)
    return place, bool(found)


def is_housekeeping(session: Session, statements: Statements, sql: str) -> bool:
    if statements.is_housekeeping:
        return True
    is_set_up = _MAKES_INDEX.fullmatch(sql) or _ASKS_FOR_INDEX.fullmatch(sql) or _SETS_UP_CONNECTION.fullmatch(sql)
    # The background answers in any order and any number of times, so there these can be steps.
    if not is_set_up or session.is_background or session.has_first_rules or not frames.libraries_at_work():
        return False
    if _SETS_UP_CONNECTION.fullmatch(sql):
        return session.files.housekeeping.listed(f"connecting to {session.files.name(statements.path)}", "set-up")
    # Libraries keep indexes in sets, and so make them in another order each time.
    return session.files.housekeeping.listed(f"the indexes of {session.files.name(statements.path)}", "schema set-up")


def run(
    session: Session, statements: Statements, sql: str, parameters: Sequence[Any], perform: Callable[[], Any]
) -> Any:
    """Return the result of a statement that is housekeeping, or None if it was left undone."""
    housekeeping, question = session.files.housekeeping, [session.files.name(statements.path), sql]

    def real() -> Any:
        with lanes.suppress_capture(lanes.LIVE_CALL):
            return perform()

    question += [listed(each, adapt=True) for each in parameters]
    if statements.is_housekeeping and is_effect(sql):
        if not session.is_background:
            housekeeping.did(values.Encoder(compared=True).dumps(question[1:]))
        return real()
    if statements.is_housekeeping:
        may_be_older = statements.began_empty_in() is not housekeeping
        return housekeeping.look_up(question, real, keep=lambda result: may_be_older and bool(result["rows"]))

    def attempt() -> Any:
        try:
            return None if statements.is_dry and is_effect(sql) else real()
        except sys.modules["_sqlite3"].Error as error:
            return error

    if pragma := _SETS_UP_CONNECTION.fullmatch(sql):
        housekeeping.did(sql.encode())
        note_pragmas(statements.pragmas, sql)  # Later writes are compared with those that change what they do.
        if not pragma["journal"]:
            return real()
        result = housekeeping.look_up(question, attempt, keep=lambda found: isinstance(found, dict), is_constant=True)
    else:
        if is_effect(sql):
            housekeeping.made_index(sql.encode(errors="replace"))
        result = housekeeping.look_up(question, attempt, keep=lambda _: True)
    if isinstance(result, Exception):
        raise result
    return result
