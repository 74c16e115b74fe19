"""Promote and gate. They work on a suite: a folder of `.tine` files that today's code must still replay."""

import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Unpack

from tine.api import Replay, Repo, Run, open
from tine.engine.effect_changes import ENDING, Difference
from tine.errors import InputError, RefusedError, TimedOutError, TineError
from tine.experiments.changes import OUTCOME, marked
from tine.experiments.scheduler import ExperimentOptions, Scheduler
from tine.experiments.scorecard import Direction, direction_of_replay
from tine.experiments.scoring import FAILING, ResultClass, checked_classes, effects
from tine.experiments.trials import (
    Case,
    Given,
    Result,
    Runs,
    Trial,
    TrialOptions,
    TrialOutput,
    cases,
    other_ending,
    single,
)
from tine.objects.ids import short


@dataclass(frozen=True)
class Gate:
    """The result of `gate`: one `Result` for each run, and the classes that count as failures.

    If it is `strict`, a changed effect or result is a failure too.
    """

    results: Sequence[Result]
    forbid: frozenset[str]
    strict: bool = field(default=False, kw_only=True)

    @property
    def failures(self) -> list[Result]:
        """The results that are in a forbidden class and no improvement, miss an assertion, or change too much."""
        return [result for result in self.results if self._fails(result)]

    @property
    def ok(self) -> bool:
        """Whether nothing failed."""
        return not self.failures

    def _fails(self, result: Result) -> bool:
        if result.unmet or (result.class_ in self.forbid and not result._is_excused):
            return True
        return self.strict and any(_is_unexplained(change, result) for change in result.changes)


def _is_unexplained(change: Difference, result: Result) -> bool:
    """An improvement explains another result and other effects, but no crash, nor another argument of one effect."""
    turn = result.turns[change.turn - 1] if change.turn else result
    is_crash = change.where in ("exit code", "exception") and bool(change.new)
    is_explicable = change.kind != "changed" or (change.where in (*ENDING, OUTCOME) and not is_crash)
    return not (change.may_vary or (turn.direction == "improved" and turn._explains and is_explicable))


def promote(run: Given, to: str | os.PathLike[str], *, name: str | None = None, repo: Repo | None = None) -> Path:
    """Write a run into the suite `to`, keep it from gc, and return the path of its file."""
    _, found = single(run, repo or open())
    if found.status not in ("complete", "failed"):
        raise RefusedError(f"run {short(found.id)} is {found.status}", "promote a run that has ended")
    if name is not None and not re.fullmatch(r"\w[\w.-]{0,199}", name):
        raise InputError(f"{name!r} cannot be the name of a file", "use letters, digits and . _ -")
    path = Path(to, f"{(name or short(found.id)).removesuffix('.tine')}.tine")
    if path.exists() and found not in Repo(found.store_path).runs(path):
        raise RefusedError(f"{path} holds another run", "choose another name, or delete the file")
    path.parent.mkdir(parents=True, exist_ok=True)
    found.save(path, promote=True)
    return path


def gate(
    runs: Runs, *, forbid: Iterable[str] = FAILING, strict: bool = False, **options: Unpack[ExperimentOptions]
) -> Gate:
    """Replay each run against today's code, offline. The gate fails if a result is in a class of `forbid`."""
    forbidden = checked_classes(forbid)

    def row(case: Case) -> Result:
        if case.run is None:
            return Result(case.name, None, "error", case.problem)
        result = scheduler.run_job(_replay, case.run, scheduler.options).unscored(case.name, case.run)
        changes = marked(result.divergence.changes, scheduler.may_vary) if result.divergence else []
        direction = _direction(case.run, result)
        is_flip = direction == "regressed" and result.class_ == "same-outcome"  # The outcome is what it prints.
        class_ = "outcome-flip" if is_flip else result.class_
        return replace(result, class_=class_, changes=changes, direction=direction)

    with Scheduler(**options) as scheduler:
        suite = cases(runs, scheduler.repo)
        scheduler.stop_if_estimating([Trial(Case(case.name, None)) for case in suite])
        scheduler.expect_replays(case.run for case in suite if case.run)
        return Gate(scheduler.map(row, suite), forbidden, strict=strict)


def _direction(run: Run, result: Result) -> Direction | None:
    """A replay shows an outcome only if every step matched."""
    ending = result.divergence.ending if result.divergence else {}
    return direction_of_replay(run, ending) if ending or result.class_ in ("identical", "same-outcome") else None


def _replay(run: Run, options: TrialOptions) -> TrialOutput:
    try:
        replay = options.replay(run)
    except TineError as error:
        return TrialOutput(reason=str(error))
    return replace(_classified(run, replay), afresh=replay.afresh)


def _classified(run: Run, replay: Replay) -> TrialOutput:
    if refusal := replay.refusal:
        class_: ResultClass = "error" if isinstance(refusal, TimedOutError) else "ineligible"
        return TrialOutput(class_=class_, reason=str(refusal), exit_code=refusal.exit_code)
    if found := replay.divergence:
        if found.ending:
            return other_ending(run, found.ending, replay.findings, found)
        is_new = found.effect and found.effect not in effects(run)
        class_ = "ineligible" if replay.verdict == "needs-rerun" else "new-effect" if is_new else "diverged"
        return TrialOutput(class_=class_, reason=found.reason, divergence=found)
    if replay.verdict == "exact":
        return TrialOutput(class_="identical")
    return TrialOutput(class_="same-outcome", reason="; ".join(replay.findings))
