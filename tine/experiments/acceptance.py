"""Accept: it brings a suite up to date with a change that was intended."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Unpack

from tine.api import Run
from tine.errors import InputError
from tine.experiments.budget import Spending
from tine.experiments.scheduler import ExperimentOptions, Scheduler
from tine.experiments.trials import Case, Result, Runs, Trial, cases


@dataclass(frozen=True)
class Acceptance:
    """The result of `accept`. `replaced` lists the files that it wrote again."""

    results: Sequence[Result]
    replaced: Sequence[str]
    spent: Spending


def accept(runs: Runs, **options: Unpack[ExperimentOptions]) -> Acceptance:
    """Replace each file that today's code does not replay by a rerun, which goes live at the first difference."""
    with Scheduler(**options) as scheduler:
        suite = cases(runs, scheduler.repo)
        if stray := next((case for case in suite if case.run and not case.file), None):
            raise InputError(f"{stray.name} is not a file of one run", "name a suite, or files in it")
        results = [*map(_unless_it_crashed, suite, scheduler.results([Trial(case) for case in suite]))]
        replaced = []
        for case, result in zip(suite, results, strict=True):
            if case.run and case.file and result.rerun and result.score is not None and _is_new(case.run, result):
                if case.run.labels:
                    result.rerun.label(**case.run.labels)
                result.rerun.save(case.file, promote=True)
                replaced.append(case.name)
        return Acceptance(results, replaced, scheduler.spent)


def _is_new(run: Run, result: Result) -> bool:
    return result.class_ != "identical" and result.rerun != run


def _unless_it_crashed(case: Case, result: Result) -> Result:
    """Turn a new crash into an error, so that a missing package never becomes the behaviour that a suite demands."""
    if case.run and result.rerun and result.rerun.outcome.exception and not case.run.outcome.exception:
        crash = result.rerun.outcome.exception
        reason = f"kept as it was, since the code now raises {crash}; if that is intended, record it and promote it"
        return replace(result, class_="error", reason=reason, score=None)
    return result
