"""The tools. Each calls the library, and returns the lines that its command prints. The assistant reads the docstrings.

None takes a command, consent, a name or an effect to allow. Their runs are detached, so HEAD stays where it is.
"""

import threading
from collections.abc import Iterable
from datetime import datetime
from typing import Annotated, Any

from msgspec import UNSET
from pydantic import Field, PositiveInt

from tine.api import Repo, RerunError, Run, diff
from tine.api.debugging import variables_at
from tine.errors import RefusedError, TineError
from tine.experiments.budget import SharedBudget, Spending
from tine.experiments.gate import gate
from tine.experiments.scheduler import spent_on
from tine.report import experiments, verdicts
from tine.report import runs as listings
from tine.report.text import dollars, labelled, one_line
from tine.settings import Settings

Lines = Iterable[str]
RunName = Annotated[str, Field(description="An id or its first digits, a name, HEAD, or a .tine file.")]
Seconds = Annotated[float, Field(gt=0, le=86_400, description="The seconds that the program may take.")]


class Failure(Exception):
    """An error, with the lines that say what happened before it."""

    def __init__(self, error: TineError, lines: Lines = ()) -> None:
        self.lines = [*lines, f"error: {one_line(error)}"]


class Tools:
    """The tools of one server. `max_cost` is for all of its reruns together."""

    def __init__(self, repo: Repo, settings: Settings, max_cost: float) -> None:
        self._repo, self._settings = repo, settings
        self._budget, self._rerunning = SharedBudget(max_cost, workers=1), threading.Lock()

    def log(
        self,
        text: str | None = None,
        where: str | None = None,
        app: str | None = None,
        session: str | None = None,
        user: str | None = None,
        tags: dict[str, str] | None = None,
        since: datetime | None = None,
        runs: list[str] | None = None,
        limit: PositiveInt = 20,
    ) -> Lines:
        """Search and list runs, newest first.

        `text` finds what was said, in any case. `where` is a CEL condition, such as status == "failed" or
        "refund" in tools && steps > 5. `runs` lists .tine files or folders of them, in place of the store.
        """
        filters: dict[str, Any] = {"app": app, "session": session, "user": user, "tags": tags, "since": since}
        found = self._repo.log(*runs or (), text=text, where=where, limit=limit + 1, **filters)
        if not found and any([text, where, *filters.values()]):
            return ["No run matches."]
        more = [f"These are the newest {limit}. A higher limit lists more."] if found[limit:] else []
        return [*listings.log(found[:limit], {} if runs else self._repo.refs(), graph=False), *more]

    def show(self, run: RunName = "HEAD", step: int | None = None) -> Lines:
        """Show a run as a numbered timeline with its outcome, or one step with its whole request and answer."""
        found = self._get(run)
        return listings.show(found) if step is None else listings.show_step(found, found.step(step))

    def diff(self, a: RunName, b: RunName = "HEAD") -> Lines:
        """Compare two runs: messages, tool calls, outcome, tokens and cost."""
        return verdicts.diff(diff(self._get(a), self._get(b)))

    def replay(self, run: RunName = "HEAD", timeout: Seconds = 600) -> Lines:
        """Run the working tree's code against the record: offline, free, and with no effects.

        The answer is `exact`, `equivalent`, or the first difference with its line of code.
        """
        found = self._get(run)
        result = found.replay(timeout=timeout, volatile=self._volatile(found))
        if result.refusal:
            raise result.refusal
        return verdicts.replay(result)

    def variables(self, run: RunName = "HEAD", step: int | None = None, timeout: Seconds = 600) -> Lines:
        """Replay to just before a step, and list the variables in the program's own frames, the innermost first.

        It runs the working tree's code, offline. Without `step`, it stops at the uncaught exception or the divergence.
        """
        return verdicts.frames(variables_at(self._get(run), step, timeout=timeout))

    def fork(
        self,
        at: int,
        run: RunName = "HEAD",
        result: Any = None,
        tool_results: dict[str, Any] | None = None,
        model: str | None = None,
        system: str | None = None,
        prompt: str | None = None,
    ) -> Lines:
        """Branch a run at a step, with edits, and give the fork's id. It runs nothing, and HEAD stays.

        Steps 1 to `at` - 1 are kept. `result` replaces what step `at` observed, `tool_results` the results of tools by
        name (NAME#K for only the Kth), `system` the system prompt, and `prompt` the user's latest message.
        """
        edits: dict[str, Any] = {"tool_results": tool_results, "model": model, "system": system, "prompt": prompt}
        return listings.forked(self._get(run).fork(at, result=UNSET if result is None else result, **edits))

    def gate(self, runs: list[str], timeout: Seconds = 600) -> Lines:
        """Replay suites, which are folders of .tine files, or single runs against the working tree, offline.

        The answer ends with `passed` or `failed`.
        """
        settings = self._settings
        rules: dict[str, Any] = {"may_vary": settings.may_vary, "volatile": settings.volatile}
        return experiments.gate(gate(runs, repo=self._repo, timeout=timeout, strict=settings.strict, **rules))

    def rerun(self, run: RunName = "HEAD", timeout: Seconds = 600) -> Lines:
        """Make a new attempt: cached up to the fork point or the first difference, and live after it.

        It spends money on model calls, from one budget for all reruns. No effect is performed, and HEAD stays.
        """
        found, settings = self._get(run), self._settings
        options: dict[str, Any] = {"stubs": settings.stubs, "read_only": settings.read_only, "timeout": timeout}
        with self._rerunning, self._budget.share(None) as left:
            if not left:
                raise Failure(RefusedError("the budget is used up", "ask the user for a new one"), [self._spent()])
            try:
                made = found.rerun(max_cost=left, volatile=self._volatile(found), **options)
            except RerunError as error:
                self._charge(error.run)
                lines = [*verdicts.rerun(error.run)] if error.run else []
                lines += verdicts.divergence(error.divergence) if error.divergence else ()
                raise Failure(error, [*lines, self._spent()]) from None
            self._charge(made)
            return [*verdicts.rerun(made), self._spent()]

    def _charge(self, run: Run | None) -> None:
        """A program that was killed may have been waiting for an answer, which is billed and was never seen."""
        is_killed = run and run.status == "interrupted" and (run.outcome.exit_code or -1) < 0
        self._budget.add(Spending(cost=None) if is_killed else spent_on(run))

    def _spent(self) -> str:
        return labelled(
            "budget", f"{dollars(self._budget.limit)} for all reruns, spent {dollars(self._budget.spent.cost)}"
        )

    def _get(self, run: str) -> Run:
        return self._repo.get(run).detached()

    def _volatile(self, run: Run) -> list[str]:
        return list(self._settings.volatile) if run.manifest.harness else []
