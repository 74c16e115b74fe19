"""The statements of one connection as steps, and the state of its transaction."""

import re
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from tine.capture.function_call import FunctionCall
from tine.capture.sqlite.scratch_copy import ScratchCopy
from tine.engine import lanes
from tine.engine.exchange import Live, Rehearsal
from tine.engine.lanes import Lane
from tine.engine.session import WRAP_IT, Session, SetUp, current_answered
from tine.objects.exchange import Request

_NOISE = re.compile(r"--[^\n]*|/\*.*?\*/|'[^']*'", re.DOTALL)
_READ = re.compile(
    r"(select|values|explain)\b.*|with\b(?!.*\b(insert|update|delete|replace into)\b).*|pragma [^=]*", re.DOTALL
)
# These look like a question, and act.
_ACTING_PRAGMA = re.compile(
    r"pragma (\S+\.)?(optimize|wal_checkpoint|incremental_vacuum|(?!\w*(info|list|check)\b)\w+ ?\().*", re.DOTALL
)
_LASTING_PRAGMA = re.compile(r"pragma\s+(foreign_keys|recursive_triggers|ignore_check_constraints)\s*[=(]\s*'?(\w+)")
_MADE_UP_SAVEPOINT = re.compile(
    r"\A(\s*(?:savepoint|release|rollback)\b[\w ]*?\"?\w*?)([0-9a-f]{12,})\b", re.IGNORECASE
)
_SETTINGS = ("pragma", "attach", "detach")  # These last as long as the connection.


def _words(sql: str) -> str:
    return " ".join(_NOISE.sub(" ", sql).lower().split())


def is_effect(sql: str) -> bool:
    words = _words(sql)
    return not _READ.fullmatch(words) or ";" in words.rstrip("; ") or bool(_ACTING_PRAGMA.fullmatch(words))


@dataclass
class Statements:
    """Each method takes the connection, since holding it would keep it open after the program has dropped it."""

    path: str
    is_dry: bool
    options: dict[str, str]  # How it was opened, where that changes what a statement does or gives.
    own_functions: set[str] = field(default_factory=set)
    pragmas: dict[str, str] = field(default_factory=dict)
    is_shared: bool = False  # Threads may use it at the same time.
    is_housekeeping: bool = False  # The database is a library's own.
    began_empty_in: Callable[[], object] = lambda: None  # In that run's housekeeping, no row is older than the run.
    copy: ScratchCopy | None = None  # The connection is to this, and not to the database.
    served_transaction: bool | None = None

    def __post_init__(self) -> None:
        self._set_up = SetUp()
        self._settings: list[Callable[[], Any]] = []
        self._begun_in_tool = False
        self._savepoints: list[str] = []

    def run(
        self,
        connection: Any,
        sql: str,
        parameters: Sequence[Any],
        perform: Callable[[], Any],
        again: Callable[..., Any] | None = None,
    ) -> Any:
        """Run a statement whose result is whole at once.

        A resume may call `again` later in place of `perform`, or for a script with one of its statements.
        """
        session = current_answered()
        if self.is_housekeeping:
            return perform()
        if not lanes.around_tool():
            note_pragmas(self.pragmas, sql)
        if session is None:
            self.served_transaction = None
            try:
                return perform()
            finally:
                self._note_transaction(connection, lanes.around_tool())
        call = self.call(session, connection, sql, parameters)
        is_script = again is not None and not parameters
        try:
            result, exchange = self.start(call, connection, perform)
        except Exception:
            if session.files.redoes_transactions() and not is_script and self.served_transaction is not None:
                self._redo_later("", partial(_failing_again, again or perform))  # It may have done a part.
            raise
        if exchange:
            self.finish(call, exchange, result, connection.in_transaction)
        elif self.copy and call.copy and call.effect:
            self.copy.repeat(connection, _words(sql), perform, result)
        self._note_transaction(connection, session.lane if self._begun_in_tool else None)
        if call.effect and session.files.redoes_transactions():
            if again and is_script:
                self._redo_script_later(session, sql, again)
            else:
                self._redo_later(call.request.method, again or perform)
        return result

    def call(
        self, session: Session, connection: Any, sql: str, parameters: Sequence[Any], *, after_rows: int | None = None
    ) -> FunctionCall:
        """Describe a statement, or with `after_rows` the fetching of more of its rows."""
        words, name, headers = _words(sql), session.files.name(self.path), [("via", "sqlite3")]
        verb, effect = words.partition(" ")[0].rstrip(";"), is_effect(sql)
        described = sql if session.has_first_rules else _MADE_UP_SAVEPOINT.sub(self._numbered, sql)
        arguments = [described, *(listed(each, adapt=not session.has_first_rules) for each in parameters)]
        if after_rows is not None:
            verb, arguments = "fetch", [*arguments, {"after rows": after_rows}]
        if not session.has_first_rules:
            headers += self._headers(connection, effect)
            for function in self.own_functions.intersection(re.findall(r"\w+", words)):
                session.gap("sqlite3", f"what the SQL function {function} computes", WRAP_IT)
        if self.copy and re.search(r"\battach\b", words):  # The copy lacks the other file's tables.
            self.copy = None
        copy = self.copy.state(words, effect=effect) if self.copy else None
        if self.copy and effect and self.copy.may_call(connection, words, self.own_functions):
            copy = None  # A function of the program's could do anything.
        request = Request(verb, name, headers)
        return FunctionCall(session, "file", f"{verb} {name}", request, arguments, effect=effect, copy=copy)

    def start(self, call: FunctionCall, connection: Any, perform: Callable[[], Any]) -> tuple[Any, Live | None]:
        """Return the result. If the call was live, also return its exchange, which awaits `finish`."""

        def live() -> Any:
            if self.is_dry:  # A statement that looks like a read may be none.
                connection.cursor().execute(f"pragma query_only = {not call.effect}")
            return noting_transaction(perform)

        def rehearse(exchange: Rehearsal) -> Any:
            assert self.copy
            if not call.effect:
                return live()
            words = _words(call.arguments[0])
            result = noting_transaction(partial(self.copy.rehearse, connection, words, perform, exchange))
            self.served_transaction = connection.in_transaction if exchange.takes_nearest else None
            return result

        def noting_transaction(work: Callable[[], Any]) -> Any:
            self.served_transaction = None
            try:
                self._set_up.catch_up()
                return work()
            except Exception as error:
                with suppress(Exception):  # The connection may be closed.
                    vars(error)["_in_transaction"] = connection.in_transaction
                raise

        try:
            result, exchange = call.start(live, rehearse)
        except Exception as error:
            self.served_transaction = vars(error).pop("_in_transaction", None)
            raise
        if exchange is None:
            result, self.served_transaction = result or (None, False)
        return result, exchange

    def finish(self, call: FunctionCall, exchange: Live, result: Any, in_transaction: bool) -> None:
        call.finish(exchange, (result, in_transaction))

    def _numbered(self, found: re.Match[str]) -> str:
        """A toolkit names a savepoint at random. Its place among those that are open says as much."""
        if found[2] not in self._savepoints:
            self._savepoints.append(found[2])
        place = self._savepoints.index(found[2])
        if found[1].lstrip().lower().startswith("release"):
            del self._savepoints[place:]
        return f"{found[1]}({place + 1})"

    def _headers(self, connection: Any, effect: bool) -> list[tuple[str, str]]:
        headers = dict(self.options)
        autocommit = getattr(connection, "autocommit", None)
        if effect and (autocommit is True or (autocommit is not False and connection.isolation_level is None)):
            headers["commit"] = "automatic"
        if effect:  # The same write does something else on another connection.
            headers |= self.pragmas | (
                {"transaction": "open"} if connection.in_transaction and not self.is_shared else {}
            )
        if connection.text_factory is not str:
            headers["text"] = getattr(connection.text_factory, "__name__", "custom")
        return sorted(headers.items())

    def _redo_later(self, verb: str, perform: Callable[[], Any]) -> None:
        """The kill rolled an open transaction back, and took the connection's settings. A resume makes both again."""
        if self.served_transaction:
            self._set_up.defer(perform)
        if verb in _SETTINGS:
            self._settings.append(perform)
        if not self.served_transaction:
            self._set_up.actions[:] = self._settings

    def _redo_script_later(self, session: Session, script: str, execute: Callable[[str], Any]) -> None:
        """A script commits what was open. Only what follows its last `begin` can have been left open."""
        statements = [(_words(each).partition(" ")[0].rstrip(";"), each) for each in _statements_of(script)]
        begins = [n for n, (verb, _) in enumerate(statements) if verb == "begin"]
        if self.served_transaction and not begins:
            session.refuse("a script left a savepoint open, which cannot be made again", "fork the run instead")
        start = begins[-1] if self.served_transaction else len(statements)
        self._settings += [partial(execute, each) for verb, each in statements[:start] if verb in _SETTINGS]
        self._set_up.actions[:] = self._settings
        for verb, each in statements[start:]:
            self._redo_later(verb, partial(execute, each))

    def _note_transaction(self, connection: Any, lane: Lane | None) -> None:
        """A kill rolls back what a tool left uncommitted, and a resume would serve that tool as done."""
        if lane and connection.in_transaction != self._begun_in_tool:
            self._begun_in_tool = connection.in_transaction
            session = Session(lane)
            what = f"a tool left a transaction open in {session.files.name(self.path)}"
            session.describe("unsettled", self._begun_in_tool, what, at_once=True)


def note_pragmas(pragmas: dict[str, str], sql: str) -> None:
    """Keep the pragmas that change what the connection's later writes do."""
    pragmas.update(_LASTING_PRAGMA.findall(sql.lower()))


def _statements_of(script: str) -> Iterator[str]:
    statement = ""
    for piece in script.split(";"):
        statement += f"{piece};"
        if sys.modules["_sqlite3"].complete_statement(statement):
            yield statement
            statement = ""


def _failing_again(perform: Callable[[], Any]) -> None:
    with suppress(sys.modules["_sqlite3"].Error):
        perform()


def listed(parameters: Any, *, adapt: bool) -> Any:
    """Return the parameters as lists. With `adapt`, each value is the one that SQLite is given."""
    if isinstance(parameters, tuple | list):
        return [listed(item, adapt=adapt) for item in parameters]
    if adapt and isinstance(parameters, dict):
        return {name: listed(item, adapt=adapt) for name, item in parameters.items()}
    if adapt and not isinstance(parameters, str | bytes | int | float | None):
        sqlite = sys.modules["_sqlite3"]
        with suppress(Exception), lanes.suppress_capture():  # The statement itself will raise it.
            return sqlite.adapt(parameters, sqlite.PrepareProtocol, parameters)
    return parameters
