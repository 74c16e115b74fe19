"""Runs many trials side by side, within a budget, and reuses those that an earlier experiment paid for."""

import json
import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self, TypedDict, TypeVar

from msgspec import structs

from tine.api import Repo, Run, diff, open
from tine.api.run import patterns
from tine.api.step import model_calls_of
from tine.engine.effect_changes import Difference
from tine.engine.simulator import Simulator
from tine.engine.translated import check_key
from tine.errors import AgentError, InputError, RefusedError, TineError
from tine.experiments.budget import SharedBudget, Spending, one_call
from tine.experiments.changes import changes_between, decision_changes, marked, outcome_changes
from tine.experiments.conversations import converse, exchanges, turn_trials
from tine.experiments.datasets import judged
from tine.experiments.scorecard import Mark, Scorecard
from tine.experiments.scoring import ResultClass, Scorer, canonical, effects
from tine.experiments.simulated_user import SimulatedUser, prompt_for
from tine.experiments.trials import (
    Result,
    Trial,
    TrialJob,
    TrialOptions,
    TrialOutput,
    live_calls,
    original_of,
    other_ending,
    perform,
)
from tine.objects.model import Billing, ModelCall
from tine.privacy.credentials import PLACEHOLDER
from tine.providers.prices import price
from tine.providers.translation import split_target
from tine.runtime import cancellation, environment, launcher
from tine.runtime.templates.pool import Templates
from tine.store.store import now

T = TypeVar("T")
R = TypeVar("R")

_PAUSES_SECONDS = (1, 4, 16, 60)
_NOT_SERVED = (400, 401, 403, 404)
_PARTS = ("label", "exception", "exit_code", "result")


class ExperimentOptions(TypedDict, total=False):
    """The keyword arguments that every experiment takes, and hands on to its `Scheduler`."""

    repo: Repo
    scorer: Scorer | Mapping[str, Scorer] | None  # Several have names.
    may_vary: Sequence[str]  # The fields of effects and results whose changes fail nothing.
    workers: int | None
    executor: str | None  # The address of a cluster, as dask://HOST:PORT.
    timeout: float | None  # The seconds that each run may take.
    max_cost: float | None
    fresh: bool  # Whether to run a trial again even if an earlier experiment has it.
    trust: bool
    command: Sequence[str] | None
    stubs: Mapping[str, Any]
    simulate_tools: str | None  # This model answers the effects that have no answer of their own.
    read_only: Sequence[str]
    volatile: Sequence[str]  # These rules apply only to runs of a harness.
    progress: Callable[[int, int], None] | None  # It is told how many trials are done, and how many are planned.


def spent_on(run: Run | None) -> Spending:
    simulated = [step for step in run.steps if step.simulated_by and step._is_paid_here] if run else []
    return sum((one_call(step, step.cost) for step in [*live_calls(run), *simulated]), Spending())


def expected(trial: Trial) -> Spending:
    """Estimate a trial as if each model call from the fork point on used as many tokens as it did when recorded."""
    run = trial.case.run
    if run and run._record.is_blank:  # Only running it would tell.
        return Spending(trials=1, model_calls=1, cost=None)
    if run is None or not (trial.forks or run.status == "forked" or run.changed()):
        return Spending(trials=1)
    first = min((at or 1 for at, _ in trial.forks), default=len(run) + 1 if run.status == "forked" else 1)
    model = _model_of(trial)
    calls = [step for step in original_of(run).steps[max(first, 1) - 1 :] if step.usage and not step.error]
    total = Spending(trials=1)
    for step in calls[:1] if run.manifest.imported else calls:
        tokens = step.usage and structs.replace(step.usage, billing=Billing())  # Another model bills by its own rules.
        cost = price(ModelCall("", model, usage=tokens), "", now()) if model and tokens else step.cost
        total += one_call(step, cost)
    return total


def _model_of(trial: Trial) -> str | None:
    return next((edits["model"] for _, edits in reversed(trial.forks) if edits.get("model")), None)


def _check_keys(trials: Sequence[Trial]) -> None:
    """Refuse before one arm is paid for, if the other cannot be asked."""
    for trial in trials:
        run, model = trial.case.run, _model_of(trial)
        if run and model and split_target(model)[0] and not run.manifest.imported:
            check_key(model, model_calls_of(original_of(run).steps))


@dataclass
class _Estimated(Exception):
    """Ends an experiment once its cost is known."""

    spending: Spending


def estimate(experiment: Callable[..., object], *arguments: Any, **options: Any) -> Spending:
    """Return what an experiment would spend, and run nothing. For one that adapts, this is the most it would spend."""
    try:
        experiment(*arguments, **options, estimating=True)
    except _Estimated as estimated:
        return estimated.spending
    return Spending()


@contextmanager
def warm() -> Iterator[None]:
    """Within the block, run a program only once up to each fork point. Each rerun goes on in a copy of that process."""
    with closing(Templates(for_any_rerun=True)) as templates, templates.in_use():
        yield


class Scheduler:
    """Runs the trials of one experiment. If it is `estimating`, it runs none and raises their cost."""

    def __init__(
        self,
        *,
        repo: Repo | None = None,
        scorer: Scorer | Mapping[str, Scorer] | None = None,
        may_vary: Sequence[str] = (),
        simulate_user: str | None = None,
        max_turns: int | None = None,
        workers: int | None = None,
        executor: str | None = None,
        max_cost: float | None = None,
        fresh: bool = False,
        progress: Callable[[int, int], None] | None = None,
        estimating: bool = False,
        **trial_options: Any,
    ) -> None:
        self.repo, self.may_vary, self.estimating = repo or open(), patterns(may_vary), estimating
        self.options = TrialOptions(**trial_options)
        self._workers = workers or min(8, os.cpu_count() or 1)
        if self._workers < 1 or (self.options.timeout or 1) <= 0:
            raise InputError("--workers and --timeout must be above 0", "give a larger number")
        self._budget, self._fresh, self._progress = SharedBudget(max_cost, self._workers), fresh, progress
        self.scorecard = Scorecard(scorer, self._budget)
        self.judged_by = ", ".join(dict.fromkeys(judge.model for judge in self.scorecard.judges)) or None
        self._user = None if simulate_user is None else SimulatedUser(simulate_user, max_turns, self._budget)
        if max_turns is not None and not self._user:
            raise InputError("--max-turns limits a simulated user", "add --simulate-user MODEL")
        self._lock = threading.Lock()
        self._done = self._total = 0
        self._not_before = 0.0
        self._templates = Templates()
        self._cluster = None
        if executor and not estimating:
            from tine.experiments.cluster import Cluster

            self._cluster = Cluster(executor)
            self._workers = workers or self._cluster.threads

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._templates.close()
        self.scorecard.close()
        if self._cluster:
            self._cluster.close()

    @property
    def spent(self) -> Spending:
        return self._budget.spent

    def stop_if_estimating(self, trials: Sequence[Trial]) -> None:
        if self.estimating:
            turns = (turn for trial in trials for turn in turn_trials(trial))
            costs = (Spending(trials=1, reused=1) if self._known(turn) else expected(turn) for turn in turns)
            raise _Estimated(sum([*costs, *self._expected_of_roles(trials)], Spending()))

    def results(self, trials: Sequence[Trial]) -> list[Result]:
        self.stop_if_estimating(trials)
        unpaid = [turn for trial in trials for turn in turn_trials(trial) if turn.case.run and not self._known(turn)]
        if not self._cluster:  # A cluster's workers have their own keys.
            _check_keys(unpaid)
            if unpaid and self.options.simulate_tools is not None:
                Simulator(self.options.simulate_tools).check(has_budget=self._budget.limit is not None)
        if paying := next((turn.case.run for turn in unpaid if expected(turn).model_calls), None):
            self._check_roles(original_of(paying))
        runs = [turn.case.run for turn in unpaid if turn.case.run]
        self._templates.expect_reruns(run._record.base or run.id for run in runs)
        self.expect_replays(turn.case.run for turn in unpaid if turn.case.run and not turn.forks)
        return self.map(self._result, trials)

    def expect_replays(self, runs: Iterable[Run]) -> None:
        self._templates.expect_replays((run._objects, run.id, run._record) for run in runs)

    def run_job(self, job: TrialJob, run: Run, *arguments: Any) -> TrialOutput:
        try:
            if self._cluster:
                return self._cluster.run(job, run, *arguments)
            with self._templates.in_use(), launcher.sharing_signals():
                return job(run, *arguments)
        except Exception as error:  # One broken run must not end the experiment.
            return _crashed(error)

    def map(self, work: Callable[[T], R], items: Sequence[T]) -> list[R]:
        def counted(item: T) -> R:
            result = work(item)
            self._advance(done=1)
            return result

        self._advance(total=len(items))
        if len(items) == 1:
            return [counted(items[0])]
        awaited = cancellation.CURRENT  # Whoever awaits the experiment can end the programs of all workers.
        pool = ThreadPoolExecutor(self._workers, initializer=partial(awaited.set, awaited.get()))
        try:
            return list(pool.map(counted, items))
        except KeyboardInterrupt:
            self._templates.is_interrupted = True
            raise
        finally:
            pool.shutdown(cancel_futures=True)

    def outcome(self, run: Run, decided_at: int = 0) -> Any:
        return self.scorecard.outcome(run, decided_at)

    def _check_roles(self, original: Run) -> None:
        """Refuse before a trial is paid for. A judge must score the original anyway, which also proves its key."""
        if self._user:
            self._user.model.check(self._budget)
        for judge in self.scorecard.judges:
            judge._asked.check(self._budget)
            try:
                if not original._record.is_blank:
                    judge._verdict(original, self._budget)
            except AgentError as error:
                if error.status in _NOT_SERVED:
                    raise RefusedError(f"the judge {judge.model} refuses: {error.message}", error.hint) from None

    def _expected_of_roles(self, trials: Sequence[Trial]) -> Iterator[Spending]:
        """Estimate what judges and the simulated user cost, as if each conversation went on to its limit."""
        turns = [turn for trial in trials for turn in turn_trials(trial) if turn.case.run]
        originals = {original_of(turn.case.run) for turn in turns if turn.case.run}
        for judge in self.scorecard.judges:
            yield from (judge._expected(run, is_new=False) for run in originals)
            for turn in turns:
                if turn.case.run and (known := self._known(turn) or (expected(turn).model_calls and turn.case.run)):
                    yield judge._expected(known, is_new=known == turn.case.run)
        for trial in trials:
            if self._user and (planned := turn_trials(trial)) and expected(planned[0]).model_calls:
                recorded = exchanges(turn.case.run for turn in planned)
                limit = self._user.limit(len(planned))
                yield from [self._user.model.expected(prompt_for(recorded, recorded))] * (limit - 1)
                yield from [expected(planned[-1])] * (limit - len(planned))

    def _advance(self, done: int = 0, total: int = 0) -> None:
        with self._lock:
            self._done, self._total = self._done + done, self._total + total
            if self._progress:
                self._progress(self._done, self._total)

    def _result(self, trial: Trial) -> Result:
        if trial.case.turns:
            try:
                return converse(trial, self._result, self._compare, self._user)
            except Exception as error:  # A scorer is the user's code.
                assert trial.case.run
                return _crashed(error, "the scorer failed: ").unscored(trial.case.name, trial.case.run, trial.number)
        name, run = trial.case.name, trial.case.run
        if run is None:
            return Result(name, None, "error", trial.case.problem, trial.number)
        known = self._known(trial)
        self._budget.add(Spending(trials=1, reused=1 if known else 0))
        output = TrialOutput(known) if known else self._perform(trial, run)
        if output.run:
            try:
                result = self._judge(trial, original_of(run), output.run, reused=known is not None)
                result = replace(result, afresh=output.afresh)
                # The reason says what kept a replay from being exact.
                return replace(result, class_="same-outcome", reason=output.reason) if output.reason else result
            except Exception as error:  # A scorer is the user's code.
                output = replace(_crashed(error, "the scorer failed: "), paid_for=output.run)
        return output.unscored(name, run, trial.number)

    def _perform(self, trial: Trial, run: Run) -> TrialOutput:
        for pause in (*_PAUSES_SECONDS, None):
            time.sleep(max(0, self._not_before - time.monotonic()))
            with self._budget.share(expected(trial).cost) as share:
                output = self.run_job(perform, run, trial.forks, replace(self.options, max_cost=share))
                self._budget.add(spent_on(output.paid_for))
            if not (output.busy and pause):
                break
            self._not_before = max(self._not_before, time.monotonic() + pause)  # Every worker waits.
        is_cut_short = self._templates.is_interrupted or (output.run and output.run.status == "interrupted")
        if output.run and output.run != run and not is_cut_short:
            output.run.remember(self._key(trial, run))
        return output

    def _key(self, trial: Trial, run: Run) -> str:
        options = self.options
        given = [option or None for option in (options.command, options.stubs, options.read_only, options.volatile)]
        given += [options.simulate_tools] if options.simulate_tools else []
        packages = environment.installed(run.manifest)
        return json.dumps(["trial", run.id, run.binding, packages, trial.forks, trial.number, given], default=repr)

    def _known(self, trial: Trial) -> Run | None:
        """Return an earlier rerun of the trial, if its code, files, variables and packages are unchanged."""
        run = trial.case.run
        if run is None or self._fresh:
            return None
        earlier = run.recall(self._key(trial, run))
        if earlier is None or earlier.changed():
            return None
        # A variable that is unset now would get the original's value, which need not be the one that the trial had.
        had, restored = earlier.manifest.variables, run.manifest.variables
        unset = [name for name in had.keys() - os.environ.keys() if PLACEHOLDER not in (had[name] or "")]
        return earlier if all(had[name] == restored.get(name) for name in unset) else None

    def _compare(self, originals: Sequence[Run], reruns: Sequence[Run]) -> tuple[Mark, list[Difference]]:
        return self.scorecard.mark_conversation(originals, reruns), self._changes(originals, reruns)

    def _changes(self, originals: Sequence[Run], reruns: Sequence[Run], decided_at: int = 0) -> list[Difference]:
        if decided_at:
            return marked(decision_changes(originals[0], reruns[0], decided_at), self.may_vary)
        found = changes_between(originals, reruns, self.options.volatile_for(originals[0]))
        found += outcome_changes(originals, reruns) if self.scorecard.scorers else []
        return marked(found, self.may_vary, originals, reruns)

    def _judge(self, trial: Trial, original: Run, rerun: Run, *, reused: bool) -> Result:
        if original._record.is_blank:
            return judged(trial, rerun, self.scorecard, reused=reused)
        at = len(rerun) if original.manifest.imported else 0
        mark = self.scorecard.mark(original, rerun, at)
        new = sorted(set(effects(rerun)) - set(effects(original)))
        comparison = diff(original, rerun)
        is_same = canonical(mark.now) == canonical(mark.was) and mark.direction != "regressed"
        by_outcome: ResultClass = "same-outcome" if is_same else "outcome-flip"
        reason = f"attempts {', '.join(new)}" if new else "only one step was rerun" if at else ""
        # No model answered otherwise, so it is the code that makes the run end in another way.
        if is_same and not (self.scorecard.scorers or at or comparison.same or comparison.first_difference):
            ending = {part: (getattr(original.outcome, part), getattr(rerun.outcome, part)) for part in _PARTS}
            found = other_ending(original, {k: v for k, v in ending.items() if canonical(v[0]) != canonical(v[1])})
            by_outcome, reason = found.class_, found.reason
            if by_outcome != "same-outcome":
                mark = Mark(found.expected, found.outcome, 0.0)
        return Result(
            trial.case.name,
            original.id,
            class_="identical" if comparison.same else "new-effect" if new else by_outcome,
            reason=reason,
            trial=trial.number,
            rerun=rerun,
            first_difference=comparison.first_difference,
            reused=reused,
            changes=[] if comparison.same else self._changes([original], [rerun], at),
            made_up=0 if rerun == original else sum(step.made_up for step in rerun.steps),
            **mark.fields(),
        )


def _crashed(error: Exception, prefix: str = "") -> TrialOutput:
    hint = error.hint if isinstance(error, TineError) else ""
    exit_code = error.exit_code if isinstance(error, RefusedError) else 0
    return TrialOutput(reason=f"{prefix}{type(error).__name__}: {error}", hint=hint, exit_code=exit_code)
