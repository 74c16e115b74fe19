"""One connection of the program's: its round trips as steps, and what the server has yet to hear of them.

A served step needs no server, so the real connection is opened at the first live one. It then catches up with the
settings, and with the transaction that is open. Only a resume repeats that transaction's writes, which the kill undid.
"""

import json
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import msgspec

from tine import sandbox
from tine.capture.postgres.results import Answer, Result, StatementError, Transaction
from tine.capture.postgres.sql import Statement
from tine.capture.work import Work
from tine.engine.exchange import Live, Served
from tine.engine.failures import exception_of
from tine.engine.session import Part, Session
from tine.objects.exchange import Failure, Request, header
from tine.objects.model import NOT_PERFORMED

Results = list[list[Result]]

VIA = "postgres"
IN_A_TOOL = "do this in a @tine.tool, on a connection of its own"
PASSWORDS = ("password", "sslpassword", "oauth_client_secret")  # These are among libpq's parameters.
_FORK_INSTEAD = "fork the run instead"


class Server(Protocol):
    """A real connection. Its methods block."""

    def run(self, statement: Statement) -> list[Result]: ...

    def transaction(self) -> Transaction: ...

    def facts(self) -> dict[str, Any]: ...


@dataclass(frozen=True)
class Address:
    """Where a connection leads, and as whom. It holds no password."""

    database: str
    user: str
    options: str

    @classmethod
    def of(cls, parameters: Mapping[str, Any]) -> "Address":
        def given(name: str, variable: str) -> str:
            return str(parameters.get(name) or os.environ.get(variable) or "")

        host, user = given("host", "PGHOST") or given("hostaddr", "PGHOSTADDR"), given("user", "PGUSER")
        place = f"{host or given('service', 'PGSERVICE') or 'local'}:{given('port', 'PGPORT') or 5432}"
        return cls(f"{place}/{given('dbname', 'PGDATABASE') or user}", user, given("options", "PGOPTIONS"))


@dataclass(frozen=True)
class _Missed:
    """A statement that was served. With `is_owed`, a resume must execute it, and get `results` again if it has any."""

    statement: Statement
    results: list[Result] | None = None
    is_owed: bool = False


class _Told(Part):
    """What the run's steps hold about each connection. One may be older than the run."""

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self.facts: dict[object, dict[str, Any]] = {}
        self.writes: dict[object, dict[str, None]] = {}  # The titles of those in the open transaction, in order.
        self.behind: list[Link] = []

    def close(self) -> None:
        for link in self.behind:
            link.forget()


class Link:
    """`error` is the driver's class for a failed connection. `open_server` is given if this one is a stand-in."""

    def __init__(
        self,
        address: Address,
        error: Callable[[str], Exception],
        open_server: Callable[[], Server] | None = None,
        secrets: str = "",
    ) -> None:
        self.address, self._error, self.open_server, self._secrets = address, error, open_server, secrets
        self.server: Server | None = None
        self.transaction: Transaction = "none"
        self.facts: dict[str, Any] = {}
        self.is_unsynced = False  # A pipeline has sent statements, and not yet the sync that commits them.
        self._key = object()
        self._cursors: dict[str, dict[str, Any]] = {}
        self.forget()

    def forget(self) -> None:
        """Drop what the server has missed. A real connection that outlasts a replay is as that found it."""
        self.is_behind = False  # It is a real connection, and has been served all the same.
        self._settings: list[_Missed] = []  # These are from transactions that have ended.
        self._open: list[_Missed] = []
        self._heard: list[_Missed] = []  # The server has this much of the open transaction.
        self._must_roll_back = self._has_lost_state = self._is_cut_in_pipeline = False
        self._left_by_steps: Transaction = "none"
        self._is_held_by_tool = self._was_moved_by_tool = False

    def connect(self, session: Session, perform: Callable[[], Work[Server]]) -> Work[bool]:
        """Make the step for connecting. Return whether `perform` was called, and so there is no need of a stand-in."""
        exchange = yield self._begin(session, "connect", [], effect=False)
        if isinstance(exchange, Served):
            self.facts = (yield from self._served(exchange)).facts
            return False
        is_real = not _is_dry(session)
        with exchange.sending():
            server = (yield from perform()) if is_real else self._opened()
            self.facts = server.facts()
        self.open_server = None if is_real else self.open_server
        exchange.deliver(msgspec.json.encode(Answer(facts=self._news(session))))
        return is_real

    def execute(
        self,
        session: Session,
        statements: Sequence[Statement],
        server: Server | None,
        perform: Callable[[], Work[Results]],
    ) -> Work[Results]:
        """Make the step for a round trip. `server` is the program's own connection, unless that is a stand-in."""
        if any("listen" in each.verbs for each in statements):
            session.guard("PostgreSQL's LISTEN", IN_A_TOOL, gap=VIA)
        if self._was_moved_by_tool:
            remedy = "begin and end it in the same place, or use autocommit"
            session.guard("a transaction that a tool shares with the code around it", remedy, gap=VIA)
        if server and not self.is_behind:
            self.transaction = server.transaction()
        roles = {each.role for each in statements}
        effect = not roles or "write" in roles or ("control" in roles and len(roles) > 1)
        title = ", ".join(dict.fromkeys(each.title for each in statements)) or "sync"
        exchange = yield self._begin(session, title, statements, effect=effect)
        try:
            if isinstance(exchange, Served):
                if server and not self.is_behind:
                    self.is_behind = True
                    session.part(_Told).behind.append(self)
                return (yield from self._serve(session, exchange, statements))
            is_read_only = _is_dry(session) and not effect
            return (yield from self._go_live(session, exchange, statements, server, perform, is_read_only))
        finally:
            writes, self._left_by_steps = session.part(_Told).writes, self.transaction
            if self.transaction == "none":
                writes.pop(self._key, None)
                self._hold(session, False)
            elif effect:
                writes.setdefault(self._key, {})[title] = None

    def used_by_tool(self, session: Session, transaction: Transaction) -> None:
        """A replay does not run the tool, and a resume would take it as done although the kill undid its work."""
        is_shared = self._left_by_steps != "none"  # If the tool commits that, a resume would redo it.
        self._was_moved_by_tool = transaction != self._left_by_steps or (is_shared and self._was_moved_by_tool)
        self._hold(session, is_shared or transaction not in ("none", "closed"))

    def catch_up(
        self, server: Server | None = None, session: Session | None = None, exchange: Live | None = None
    ) -> Server:
        """Return the real connection, in the state that the program believes it to be in."""
        server = server or self._opened()
        if self._must_roll_back and server.transaction() != "none":
            server.run(Statement("rollback"))
        self._must_roll_back = False
        objection = "a temporary table or a lock was lost with the connection" if self._has_lost_state else None
        if self._is_cut_in_pipeline:
            objection = "the run was interrupted within a pipeline"
        while not objection and (queue := self._settings or self._open):
            missed = queue.pop(0)
            self._heard += [missed] if queue is self._open else []
            results = server.run(missed.statement) if missed.is_owed else _run_read_only(server, missed.statement)
            if missed.is_owed and missed.results is not None and _gist(results) != _gist(missed.results):
                objection = f"its open transaction was redone, and `{missed.statement.title}` gave another result"
        if objection:
            server.run(Statement("rollback"))
            self._has_lost_state = True
            reason = f"the connection to {self.address.database} cannot be continued: {objection}"
            if session and exchange:
                exchange.withdraw()
                session.refuse(reason, _FORK_INSTEAD)
            raise self._error(reason)
        return server

    def _opened(self) -> Server:
        if self.server is None:
            assert self.open_server
            self.server = sandbox.unconfined(self.open_server)
        return self.server

    def _begin(self, session: Session, title: str, statements: Sequence[Statement], *, effect: bool) -> Any:
        for each in statements:
            for password in each.passwords:
                session.credentials.hide(password)
        headers = [("via", VIA), ("options", self.address.options)]
        if title == "connect":
            headers.append(("user", self.address.user))
        elif effect:  # The same write or commit does something else on another connection.
            headers.append(("transaction", self.transaction))
            headers.append(("after", ", ".join(session.part(_Told).writes.get(self._key, ()))))
        body = json.dumps([self._described(each) for each in statements], ensure_ascii=False)
        request = Request(title.partition(" ")[0].rstrip(","), self.address.database, [p for p in headers if p[1]])
        sent = body + self._secrets
        return session.begin("tool", f"{VIA} {title}", request, body.encode(), effect=effect, really_sent=sent)

    def _described(self, statement: Statement) -> dict[str, Any]:
        described: dict[str, Any] = {"sql": statement.compared}
        if statement.parameters:
            described["parameters"] = statement.parameters
        if statement.cursor and statement.verbs == ["declare"]:
            self._cursors[statement.cursor] = described
        elif statement.cursor:  # A rerun must not take the rows of another query.
            described["cursor"] = self._cursors.get(statement.cursor)
        return described

    def _go_live(
        self,
        session: Session,
        exchange: Live,
        statements: Sequence[Statement],
        server: Server | None,
        perform: Callable[[], Work[Results]],
        is_read_only: bool,
    ) -> Work[Results]:
        before = self.transaction
        # If a kill comes now, nobody can tell whether such a query wrote, and it commits by itself.
        doubt = f"a query that calls a function was under way in {self.address.database}"
        is_doubtful = before == "none" and any(each.may_write_unseen for each in statements)
        if is_doubtful:
            session.describe("unsettled", True, doubt, at_once=True)
        try:
            with exchange.sending():
                server = self.catch_up(server, session, exchange)
                try:
                    if is_read_only:
                        results = [_run_read_only(server, each) for each in statements]
                    else:
                        results = yield from perform()
                finally:
                    self.transaction = server.transaction()
                    exchange.annotate([("transaction", f"{before} {self.transaction}")])
                if self.transaction == "none":
                    self._heard.clear()
                elif is_read_only:
                    self._heard += map(_Missed, statements, results)
                self.facts = server.facts() or self.facts
                answer = Answer(results, self._news(session))
                if rejected := next((result for group in results for result in group if result.error), None):
                    error = StatementError(rejected.message)
                    error.answer = msgspec.to_builtins(answer)
                    raise error
            exchange.deliver(msgspec.json.encode(answer))
        except StatementError:
            pass
        if is_doubtful:
            session.describe("unsettled", False, doubt, at_once=True)
        return results

    def _serve(self, session: Session, exchange: Served, statements: Sequence[Statement]) -> Work[Results]:
        before = self.transaction
        recorded_before, _, recorded_after = header(exchange.response.headers, "transaction").partition(" ")
        after: Any = recorded_after if recorded_before == before else _expected(before, statements)
        needs_no_rows = not (session.files.redoes_transactions() or any(each.returns_rows for each in statements))
        try:
            answer = yield from self._served(exchange, needs_no_rows=needs_no_rows)
        except BaseException:
            self._miss(session, statements, [[Result(error={})] for _ in statements], after, is_known=False)
            raise
        self.facts |= answer.facts
        # In a dry run, the answer may be that to a like statement, or none at all.
        is_known = len(answer.results) == len(statements)
        results = answer.results if is_known else [(answer.results or [[Result()]])[0] for _ in statements]
        self._miss(session, statements, results, after, is_known=is_known)
        return results

    def _served(self, exchange: Served, *, needs_no_rows: bool = False) -> Work[Answer]:
        whole = yield exchange.whole()
        if isinstance(whole, Failure):
            if whole.type == NOT_PERFORMED and needs_no_rows:
                return Answer()
            error = exception_of(whole, self._error)
            if not isinstance(error, StatementError):
                raise error
            whole = json.dumps(error.answer).encode()
        try:
            return msgspec.json.decode(whole or b"null", type=Answer | None) or Answer()
        except msgspec.DecodeError as problem:
            hint = "give null for a statement that returns nothing, or an answer as `tine show` prints one"
            exchange.refuse(f"the result is no answer of PostgreSQL's ({problem})", hint)

    def _miss(
        self, session: Session, statements: Sequence[Statement], results: Results, after: Transaction, *, is_known: bool
    ) -> None:
        """Keep what the server must be told before a live statement."""
        is_resumed = session.files.redoes_transactions()
        for statement, group in zip(statements, results, strict=True):
            has_failed = any(result.error is not None or result.is_skipped for result in group)
            if statement.ends_transaction:
                is_committed = (
                    self.transaction != "failed" and not has_failed and statement.verbs[0] in ("commit", "end")
                )
                self._end_transaction(is_committed)
                # Which of its commands were committed is unknown, so none may be repeated.
                self._has_lost_state |= (
                    is_resumed and after != "none" and (statement is statements[-1] or len(statement.verbs) > 1)
                )
            elif is_resumed and (after != "none" or statement.role == "setting"):
                self._open.append(_Missed(statement, group if is_known else None, is_owed=after != "none"))
            elif statement.role in ("setting", "control") and not has_failed:
                self._open.append(_Missed(statement))
            self._has_lost_state |= is_resumed and statement.dies_with_connection
        if after == "none":
            self._end_transaction(is_committed=True)
        self.transaction, self._is_cut_in_pipeline = after, is_resumed and self.is_unsynced

    def _end_transaction(self, is_committed: bool) -> None:
        ended, self._heard, self._open = self._heard + self._open, [], []
        self._must_roll_back |= self.transaction != "none"
        if is_committed and any(each.statement.role == "setting" for each in ended):
            kept = [
                _Missed(each.statement)
                for each in ended
                if each.statement.role in ("setting", "control") and not any(r.error for r in each.results or ())
            ]
            self._settings += [*kept, _Missed(Statement("commit"))]

    def _news(self, session: Session) -> dict[str, Any]:
        with session.locked():
            told = session.part(_Told).facts
            old, told[self._key] = told.get(self._key, {}), self.facts
        return {name: value for name, value in self.facts.items() if old.get(name) != value}

    def _hold(self, session: Session, is_held: bool) -> None:
        if is_held != self._is_held_by_tool:
            self._is_held_by_tool = is_held
            what = f"a tool took part in an unfinished transaction in {self.address.database}"
            session.describe("unsettled", is_held, what, at_once=True)


def _is_dry(session: Session) -> bool:
    """Ask this once a step is live. A recording and a resume then act on the world, and only a rerun does not."""
    return session.set_up().is_deferred


def _run_read_only(server: Server, statement: Statement) -> list[Result]:
    """A query can call a function that writes. The server is made to refuse that."""
    if not statement.is_query or server.transaction() == "failed":
        return server.run(statement)
    is_nested = server.transaction() != "none"
    server.run(Statement("savepoint tine; set transaction read only" if is_nested else "begin read only"))
    results = server.run(statement)
    if not is_nested:
        server.run(Statement("rollback" if statement.role == "read" else "commit"))
    elif server.transaction() != "failed":
        server.run(Statement("release tine"))
    return results


def _expected(transaction: Transaction, statements: Sequence[Statement]) -> Transaction:
    """Return the state that statements would leave, if no server has told."""
    for command in (Statement(command) for each in statements for command in each.commands):
        if command.ends_transaction:
            transaction = "open" if command.sql.endswith("and chain") else "none"
        elif command.verbs[0] in ("begin", "start", "rollback"):
            transaction = "open"
    return transaction


def _gist(results: list[Result]) -> list[Any]:
    """The id of a type that the transaction made differs when it is redone, and so may the wording of an error."""
    return [(result.tag, result.rows, (result.error or {}).get("C")) for result in results]
