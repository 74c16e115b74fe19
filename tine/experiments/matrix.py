"""Matrix: it tries every combination of some factors, and finds which of them the outcome depends on."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any, Unpack

from tine.errors import InputError
from tine.experiments import statistics
from tine.experiments.budget import Spending
from tine.experiments.observations import edit_of
from tine.experiments.scheduler import ExperimentOptions, Scheduler
from tine.experiments.scoring import canonical
from tine.experiments.statistics import ALPHA, Interval
from tine.experiments.trials import (
    Fork,
    Given,
    Result,
    Tally,
    Trial,
    check_any_ran,
    check_trials,
    forked,
    single,
    tallies,
)
from tine.providers.wire import as_text


@dataclass(frozen=True)
class Cell:
    """The trials of one combination of levels. The control has no levels, and changes nothing."""

    levels: dict[str, Any]
    outcomes: Sequence[Tally]
    flipped: Interval | None  # The share of trials that did not end as the original did.
    results: Sequence[Result]


@dataclass(frozen=True)
class Factor:
    """Whether the outcome depends on a factor. `causal` is None if too few trials ran to show any effect."""

    name: str
    causal: bool | None
    p_value: float  # It is corrected for the number of factors.
    levels: Sequence[Cell]


@dataclass(frozen=True)
class Matrix:
    """The result of `matrix`."""

    run: str
    at: int
    factors: Sequence[Factor]
    cells: Sequence[Cell]
    control: Cell
    spent: Spending
    judged_by: str | None


def matrix(
    run: Given, at: int, vary: Mapping[str, Sequence[Any]], *, trials: int = 5, **options: Unpack[ExperimentOptions]
) -> Matrix:
    """Cross the factors in `vary`. Each is model, system, prompt, tool:NAME, step:N or a field of the request."""
    check_trials(trials)
    if not vary:
        raise InputError("there is no factor to vary", "write --vary FACTOR=V1,V2")
    for name, values in vary.items():
        if isinstance(values, str) or len({*map(canonical, values)}) < max(2, len(values)):
            raise InputError(f"the factor {name} needs two or more different values", f"write --vary {name}=V1,V2")
    combinations = [dict(zip(vary, values, strict=True)) for values in product(*vary.values())]
    with Scheduler(**options) as scheduler:
        case, original = single(run, scheduler.repo)
        forks = [_forks(at, levels) for levels in combinations]
        if not scheduler.estimating:  # A misspelt factor fails here, before anything is paid for.
            with forked(original, forks[0]):
                pass
        start = min(n or at for n, _ in forks[0])
        # The cells take turns, so that a change at the provider midway is not blamed on a factor.
        every: list[list[Fork]] = [*forks, [(start, {})]]
        results = scheduler.results([Trial(case, chain, k) for k in range(trials) for chain in every])
    *cells, control = (_cell(levels, results[n :: len(every)]) for n, levels in enumerate([*combinations, {}]))
    check_any_ran([result for cell in cells for result in cell.results])
    strata = [_strata(name, cells) for name in vary]
    p_values = statistics.holm([*map(statistics.permutation_test, strata)])
    factors = []
    for name, found, p_value in zip(vary, strata, p_values, strict=True):
        could_show = statistics.smallest_p(found) * len(vary) <= ALPHA
        causal = True if p_value <= ALPHA else False if could_show else None
        factors.append(Factor(name, causal, p_value, [_level(name, value, cells) for value in vary[name]]))
    return Matrix(original.id, at, factors, cells, control, scheduler.spent, scheduler.judged_by)


def _level(name: str, value: Any, cells: Sequence[Cell]) -> Cell:
    having = (cell for cell in cells if canonical(cell.levels[name]) == canonical(value))
    return _cell({name: value}, [result for cell in having for result in cell.results])


def _forks(at: int, levels: dict[str, Any]) -> list[Fork]:
    forks: list[Fork] = []
    for name, value in levels.items():
        if name.startswith("step:"):
            if not name[5:].isdecimal():
                raise InputError(f"{name} names no step", "write step:N")
            forks.append((int(name[5:]), {"result": value}))
        else:
            forks.append((at, edit_of(name, as_text(value) if name in ("model", "system", "prompt") else value)))
    return forks if any(n == at for n, _ in forks) else [(at, {}), *forks]


def _cell(levels: dict[str, Any], results: Sequence[Result]) -> Cell:
    ran = [result for result in results if result.score is not None]
    return Cell(levels, tallies(results), statistics.wilson(sum(result.flipped for result in ran), len(ran)), results)


def _strata(name: str, cells: Sequence[Cell]) -> list[list[list[Any]]]:
    strata = defaultdict(list)
    for cell in cells:
        others = canonical([value for other, value in cell.levels.items() if other != name])
        outcomes = (result.outcome for result in cell.results if result.score is not None)
        strata[others].append([each if statistics.is_number(each) else canonical(each) for each in outcomes])
    return list(strata.values())
