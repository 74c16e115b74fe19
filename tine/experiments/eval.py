"""Eval and A/B. Each serves many runs up to their fork points, and scores what happens from there on."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import Literal, Unpack

from tine.api import Run
from tine.api.step import total_cost
from tine.errors import InputError
from tine.experiments import statistics
from tine.experiments.budget import Spending
from tine.experiments.conversations import by_session
from tine.experiments.gate import Gate
from tine.experiments.scheduler import ExperimentOptions, Scheduler, spent_on
from tine.experiments.scoring import FAILING, checked_classes
from tine.experiments.statistics import ALPHA, Interval
from tine.experiments.trials import ForkArguments, Result, Runs, Trial, cases, check_trials, distinct, live_calls

Verdict = Literal["a", "b", "no difference shown", "not enough trials"]
_MEASURES: dict[str, Callable[[Result], float | None]] = {
    "score": lambda result: result.score,
    "cost": lambda result: sum(map(spent_on, _reruns(result)), Spending()).cost if result.rerun else None,
    "seconds": lambda result: sum(step.seconds for rerun in _reruns(result) for step in live_calls(rerun)),
    "whole_cost": lambda result: total_cost(step for rerun in _reruns(result) if rerun for step in rerun.steps),
}


@dataclass(frozen=True)
class Evaluation(Gate):
    """The result of `evaluate`. `score` is taken over runs, each of which counts with the mean of its trials."""

    score: Interval | None
    pass_all: float | None  # The chance that all trials of a run pass, known as pass^k.
    trials: int
    spent: Spending
    judged_by: str | None  # The model, if the scorer was a `Judge`.
    asserted: bool  # Whether a scorer was an `Assertion`.
    scores: Mapping[str, Interval | None] = field(default_factory=dict)  # Each named scorer has one.
    user_played_by: str | None = None
    tools_played_by: str | None = None


@dataclass(frozen=True)
class Arm:
    """One side of an A/B test. `cost`, in US dollars, and `seconds` are those of one run's live model calls.

    `whole_cost` also has the steps before the fork, at what they cost when they were recorded.
    """

    edits: ForkArguments
    results: Sequence[Result]
    score: Interval | None
    cost: Interval | None
    seconds: Interval | None
    scores: Mapping[str, Interval | None] = field(default_factory=dict)  # Each named scorer has one.
    whole_cost: Interval | None = None


@dataclass(frozen=True)
class AbTest:
    """The result of `ab`. `wins` counts the runs on which B scored higher, and `differences` are B minus A."""

    a: Arm
    b: Arm
    wins: int
    losses: int
    ties: int
    win_share: Interval | None  # The share of wins among the runs that were no tie.
    differences: dict[str, Interval | None]
    p_value: float | None
    verdict: Verdict
    spent: Spending
    judged_by: str | None
    user_played_by: str | None = None
    tools_played_by: str | None = None


def evaluate(
    runs: Runs,
    at: int | None = None,
    edits: ForkArguments | None = None,
    *,
    trials: int = 1,
    forbid: Iterable[str] = FAILING,
    strict: bool = False,
    simulate_user: str | None = None,
    max_turns: int | None = None,
    **options: Unpack[ExperimentOptions],
) -> Evaluation:
    """Rerun and score each run. `edits`, the arguments of `Run.fork`, hold from `at` or the first model step on."""
    forbidden = checked_classes(forbid)
    check_trials(trials)
    if edits and "result" in edits and at is None:
        raise InputError("--result needs the step that it replaces", "add --at N")
    forks = [(at, dict(edits or {}))] if at is not None or edits or trials > 1 or options.get("fresh") else []
    with Scheduler(**options, simulate_user=simulate_user, max_turns=max_turns) as scheduler:
        suite = by_session(distinct(cases(runs, scheduler.repo)), even_alone=bool(simulate_user))
        results = scheduler.results([Trial(case, forks, k) for case in suite for k in range(trials)])
    by_run = [[r.score for r in group if r.score is not None] for group in _grouped(results, trials)]
    whole = [scores for scores in by_run if len(scores) == trials and set(scores) <= {0, 1}]
    return Evaluation(
        results,
        forbidden,
        score=_score([fmean(scores) for scores in by_run if scores]),
        pass_all=fmean(statistics.pass_all(scores.count(1), trials, trials) for scores in whole) if whole else None,
        trials=trials,
        spent=scheduler.spent,
        judged_by=scheduler.judged_by,
        asserted=scheduler.scorecard.asserts,
        scores=_named_scores(results, trials),
        user_played_by=simulate_user,
        tools_played_by=scheduler.options.simulate_tools,
        strict=strict,
    )


def ab(
    runs: Runs,
    at: int | None = None,
    *,
    a: str | ForkArguments,
    b: str | ForkArguments,
    trials: int = 1,
    simulate_user: str | None = None,
    max_turns: int | None = None,
    **options: Unpack[ExperimentOptions],
) -> AbTest:
    """Compare two sides, each a model or the arguments of `Run.fork`. All trials of a run count as one pair."""
    check_trials(trials)
    sides: list[ForkArguments] = [{"model": side} if isinstance(side, str) else dict(side) for side in (a, b)]
    offsets = 0, trials if sides[0] == sides[1] else 0  # Equal sides must still be sampled separately.
    with Scheduler(**options, simulate_user=simulate_user, max_turns=max_turns) as scheduler:
        # The sides take turns, so that a slow minute at the provider costs them alike.
        planned = [
            Trial(case, [(at, edits)], offset + k)
            for case in by_session(distinct(cases(runs, scheduler.repo)), even_alone=bool(simulate_user))
            for k in range(trials)
            for edits, offset in zip(sides, offsets, strict=True)
        ]
        results = scheduler.results(planned)
    by_side = results[::2], results[1::2]
    pairs = {name: _pairs(by_side, trials, measure) for name, measure in _MEASURES.items()}
    wins, losses = sum(y > x for x, y in pairs["score"]), sum(y < x for x, y in pairs["score"])
    p_value = statistics.sign_test(wins, losses) if pairs["score"] else None
    verdict: Verdict = "no difference shown"
    if p_value is not None and p_value <= ALPHA:
        verdict = "b" if wins > losses else "a"
    elif statistics.sign_test(len(pairs["score"]), 0) > ALPHA:
        verdict = "not enough trials"

    def arm(n: int) -> Arm:
        scores, costs, seconds, whole = ([pair[n] for pair in pairs[name]] for name in _MEASURES)
        named = _named_scores(by_side[n], trials)
        live = statistics.mean(costs), statistics.mean(seconds)
        return Arm(sides[n], by_side[n], _score(scores), *live, named, statistics.mean(whole))

    return AbTest(
        a=arm(0),
        b=arm(1),
        wins=wins,
        losses=losses,
        ties=len(pairs["score"]) - wins - losses,
        win_share=statistics.wilson(wins, wins + losses),
        differences={name: _difference(found, of_scores=name == "score") for name, found in pairs.items()},
        p_value=p_value,
        verdict=verdict,
        spent=scheduler.spent,
        judged_by=scheduler.judged_by,
        user_played_by=simulate_user,
        tools_played_by=scheduler.options.simulate_tools,
    )


def _reruns(result: Result) -> list[Run | None]:
    return [turn.rerun for turn in result.turns or [result]]


def _grouped(results: Sequence[Result], size: int) -> list[Sequence[Result]]:
    return [results[start : start + size] for start in range(0, len(results), size)]


def _pairs(
    sides: Sequence[Sequence[Result]], trials: int, measure: Callable[[Result], float | None]
) -> list[tuple[float, float]]:
    """Return each run's mean on both sides, where both are known."""

    def mean(group: Sequence[Result]) -> float | None:
        known = [value for result in group if result.score is not None and (value := measure(result)) is not None]
        return fmean(known) if known else None

    means = zip(*(map(mean, _grouped(side, trials)) for side in sides), strict=True)
    return [(x, y) for x, y in means if x is not None and y is not None]


def _difference(pairs: Sequence[tuple[float, float]], *, of_scores: bool) -> Interval | None:
    """Student's t knows no bounds, and two shares differ by 1 at most."""
    found = statistics.mean([y - x for x, y in pairs])
    are_shares = of_scores and all(0 <= score <= 1 for pair in pairs for score in pair)
    if not (are_shares and found) or found.low is None or found.high is None:
        return found
    return replace(found, low=max(-1.0, found.low), high=min(1.0, found.high))


def _named_scores(results: Sequence[Result], trials: int) -> dict[str, Interval | None]:
    def by_run(name: str) -> list[float]:
        groups = ([r.scores[name] for r in group if name in r.scores] for group in _grouped(results, trials))
        return [fmean(scores) for scores in groups if scores]

    return {name: _score(by_run(name)) for name in dict.fromkeys(name for r in results for name in r.scores)}


def _score(means: Sequence[float]) -> Interval | None:
    """Count each run once, with the mean of its trials. This assumes the worst: that its trials are alike."""
    are_shares = all(0 <= mean <= 1 for mean in means)
    return statistics.wilson(sum(means), len(means)) if are_shares else statistics.mean(means)
