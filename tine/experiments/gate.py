"""Promote and gate. They work on a suite: a folder of `.tine` files that today's code must still replay."""

import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Unpack

from tine.api import Repo, Run, open
from tine.errors import InputError, RefusedError, TimedOutError, TineError
from tine.experiments.scheduler import ExperimentOptions, Scheduler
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
    """The result of `gate`: one `Result` for each run, and the classes that count as failures."""

    results: Sequence[Result]
    forbid: frozenset[str]

    @property
    def failures(self) -> list[Result]:
        """The results that are in a forbidden class."""
        return [result for result in self.results if result.class_ in self.forbid]

    @property
    def ok(self) -> bool:
        """Whether nothing failed."""
        return not self.failures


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


def gate(runs: Runs, *, forbid: Iterable[str] = FAILING, **options: Unpack[ExperimentOptions]) -> Gate:
    """Replay each run against today's code, offline. The gate fails if a result is in a class of `forbid`."""
    forbidden = checked_classes(forbid)

    def row(case: Case) -> Result:
        if case.run is None:
            return Result(case.name, None, "error", case.problem)
        return scheduler.run_job(_replay, case.run, scheduler.options).unscored(case.name, case.run)

    with Scheduler(**options) as scheduler:
        suite = cases(runs, scheduler.repo)
        scheduler.stop_if_estimating([Trial(Case(case.name, None)) for case in suite])
        return Gate(scheduler.map(row, suite), forbidden)


def _replay(run: Run, options: TrialOptions) -> TrialOutput:
    try:
        replay = options.replay(run)
    except TineError as error:
        return TrialOutput(reason=str(error))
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
