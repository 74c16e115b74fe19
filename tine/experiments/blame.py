"""Blame: it swaps a good run's observations into a bad run, to find which of them mend it."""

import glob
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, product
from typing import Any, Unpack

from tine.api import Run
from tine.errors import InputError
from tine.experiments.budget import Spending
from tine.experiments.observations import Observation, answer_of, observed_at
from tine.experiments.scheduler import ExperimentOptions, Scheduler
from tine.experiments.scoring import canonical
from tine.experiments.statistics import ALPHA, Interval, fisher_greater, wilson
from tine.experiments.trials import Given, Result, Trial, check_any_ran, check_trials, single

Swaps = tuple[int, ...]  # The candidates to swap, by their places in the order of the run.
# Whether the nth trial mends the run, with these swaps and forked at that candidate. None if it could not be run.
Attempt = Callable[[Swaps, int, int], bool | None]

_SURE = 0.9
_SIGNIFICANT = 0.02  # Each look at the test is a chance of a false claim, so each is strict.
_WITH_CAUSE, _WITHOUT = (0.6, 0.8, 0.97), (0.02, 0.12, 0.3)  # How often a trial may mend the run.


@dataclass(frozen=True)
class Cause:
    """A step that is to blame. `mended` is how often the run ends well with its swap, and `control` without.

    With `sampling`, no observation is to blame: asked again at this step, the model mostly answers otherwise.
    """

    step: int
    name: str
    mended: Interval | None
    control: Interval | None
    p_value: float | None
    confirmed: bool  # It is false if too few trials ran.
    together: Sequence[int]  # The other steps that must be swapped too.
    sampling: bool = False


@dataclass(frozen=True)
class Blame:
    """The result of `blame`. The strongest cause comes first, and the earliest among equals."""

    bad: str
    good: str
    causes: Sequence[Cause]
    candidates: Sequence[tuple[int, str]]  # The step and the name of each observation in which the runs differ.
    results: Sequence[Result]
    spent: Spending
    judged_by: str | None


@dataclass(frozen=True)
class Finding:
    candidate: int
    together: Swaps  # All the candidates that were swapped, including this one.
    mended: Sequence[bool]
    control: Sequence[bool]  # The trials of the same fork without this swap.
    p_value: float

    @property
    def confirmed(self) -> bool:
        return self.p_value <= _SIGNIFICANT


def blame(bad: Given, good: Given, *, trials: int = 10, **options: Unpack[ExperimentOptions]) -> Blame:
    """Find the steps that make `bad` end otherwise than `good`. No swap is tried more than `trials` times."""
    check_trials(trials)
    with Scheduler(**options) as scheduler:
        case, bad_run = single(bad, scheduler.repo)
        _, good_run = single(good, scheduler.repo)
        results: list[Result] = []
        # The bad run may never have come to the good one's effects, and so has no answers for them.
        answers = {glob.escape(s.name): answer_of(s) for s in good_run.steps if s.effect and s.kind != "file"}
        own = {glob.escape(step.name) for step in bad_run.steps if step.effect}
        stubs = {name: answer for name, answer in answers.items() if name not in own}
        given = dict(scheduler.options.stubs or {})  # The user's patterns are tried first, and win.
        scheduler.options = replace(scheduler.options, stubs=given | stubs | given)
        candidates = [swap for swap, _, _ in differences(bad_run, good_run)]
        first = next((step.n for step in bad_run.steps if step.kind == "model"), 1)
        starts = [seen.step for seen in candidates] or [first]

        def trial(swaps: Swaps, start: int, number: int) -> Trial:
            forks = [(seen.step, seen.edit(seen.value)) for seen in map(candidates.__getitem__, swaps)]
            return Trial(case, forks if start in swaps else [(starts[start], {}), *forks], number)

        def attempt(swaps: Swaps, start: int, number: int) -> bool | None:
            results.extend(scheduler.results([trial(swaps, start, number)]))
            check_any_ran(results)
            return None if results[-1].score is None else canonical(results[-1].outcome) == wanted

        scheduler.stop_if_estimating([trial((), 0, -1)] * most_trials(len(candidates), trials))
        wanted = canonical(scheduler.outcome(good_run))
        if wanted == canonical(scheduler.outcome(bad_run)):
            raise InputError(f"both runs have the outcome {wanted}", "give a --scorer that tells them apart")
        findings = Search(len(candidates), attempt, trials).findings()
        if not candidates:
            control = [mended for k in range(trials) if (mended := attempt((), 0, k)) is not None]
            findings = [Finding(candidate=0, together=(), mended=[], control=control, p_value=1)]
    named = [(seen.step, seen.name) for seen in candidates]
    causes = [cause for finding in _ranked(findings) if (cause := _cause(finding, bad_run, starts, named))]
    return Blame(bad_run.id, good_run.id, causes, named, results, scheduler.spent, scheduler.judged_by)


def differences(bad: Run, good: Run) -> Iterator[tuple[Observation, Any, Any]]:
    """Yield each swap, with what the bad and the good run saw. Calls pair by request, or else by name and turn."""
    theirs = dict(_labelled(good))
    ours: dict[Observation, list[Any]] = {}
    for label, seen in _labelled(bad):
        ours.setdefault(Observation(seen.step, seen.name, seen.target, None), []).append((label, seen.value))
    for place, labels in ours.items():
        match, value = next(((theirs[label], value) for label, value in labels if label in theirs), (None, None))
        if match and place.target == "result":
            mine, other = bad.step(place.step), good.step(match.step)
            if (match.value, other.status, other.error) != (value, mine.status, mine.error):
                swap = Observation(place.step, place.name, "result", answer_of(other))
                if (other.status, other.error) == (mine.status, mine.error):
                    yield swap, value, match.value
                else:
                    yield swap, [mine.error or mine.status, value], [other.error or other.status, match.value]
        elif match and match.value != value:
            yield Observation(place.step, place.name, place.target, match.value), value, match.value


def _labelled(run: Run) -> Iterator[tuple[Any, Observation]]:
    """Yield each observation under every label that could pair it with one of another run, the best label first."""
    counts: Counter[Any] = Counter()
    for step in run.steps:
        if step.answer and not step.error:  # A model's answer to the very same request is an observation too.
            said = step.answer.text, [(call.name, call.arguments) for call in step.answer.tool_calls]
            counts[step.key] += 1
            yield (step.key, counts[step.key]), Observation(step.n, step.name, "result", said)
        for seen in observed_at(run, step):
            by_name = seen.target, seen.name
            for kind in [step.key, by_name] if seen.target == "result" else [by_name]:
                counts[kind] += 1
                yield (kind, counts[kind]), seen


def _ranked(findings: Sequence[Finding]) -> Iterator[Finding]:
    """Yield the strongest finding first. Two are equal unless the trials show that one mends the run more often."""

    def beats(a: Finding, b: Finding) -> bool:
        if a.confirmed != b.confirmed:
            return a.confirmed
        return fisher_greater(sum(a.mended), len(a.mended), sum(b.mended), len(b.mended)) <= ALPHA

    left = sorted(findings, key=lambda finding: finding.candidate)
    while left:
        best = next((b for b in left if not any(beats(a, b) for a in left)), left[0])
        left.remove(best)
        yield best


def _cause(finding: Finding, bad: Run, starts: Sequence[int], named: Sequence[tuple[int, str]]) -> Cause | None:
    mended, control = (wilson(sum(seen), len(seen)) for seen in (finding.mended, finding.control))
    step = starts[finding.candidate]
    if not finding.confirmed and control and control.value > 0.5 and len(finding.together) < 2:
        model = next((s for s in bad.steps[step - 1 :] if s.kind == "model"), bad.step(step))
        sure = (control.low or 0) > 0.5
        return Cause(model.n, model.name, control, None, p_value=None, confirmed=sure, together=(), sampling=True)
    if not mended or mended.value <= (control.value if control else 0):
        return None
    together = [starts[other] for other in finding.together if other != finding.candidate]
    return Cause(step, named[finding.candidate][1], mended, control, finding.p_value, finding.confirmed, together)


class Search:
    """Finds which of many swaps mend a run, from few and noisy trials. It does no I/O.

    Swapping every candidate from some place on mends the run if a cause lies at or after that place. So the place is
    found by probabilistic bisection (Horstein, 1963), and only what that finds is tried alone and against a control.
    """

    def __init__(self, size: int, attempt: Attempt, trials: int) -> None:
        self._size, self._attempt, self._trials = size, attempt, trials
        self._seen: dict[tuple[Swaps, int], list[bool]] = defaultdict(list)
        self._left = most_trials(size, trials)

    def findings(self) -> list[Finding]:
        pool, found = tuple(range(self._size)), list[Finding]()
        while pool and self._left and (together := self._enough(pool, ())):
            found += [self._finding(candidate, together) for candidate in together]
            pool = tuple(candidate for candidate in pool if candidate not in together)
            is_noise = _share(found[-1].control) > 0.5  # A fork with no swap mends the run too.
            if is_noise or not (pool and self._mends(pool)):
                break
        return found

    def _enough(self, pool: Swaps, held: Swaps) -> Swaps | None:
        """Return a small set of candidates that mend the run when swapped together with `held`."""
        place = self._locate(pool, held)
        if place is None:
            return None
        held = (*held, pool[place])
        return held if self._mends(held) else self._enough(pool[place + 1 :], held) or held

    def _locate(self, pool: Swaps, held: Swaps) -> int | None:
        """Return the last place from which swapping all mends the run."""
        rates = list(product(_WITH_CAUSE, _WITHOUT))
        for _ in range(self._trials + 3 * len(pool).bit_length()):
            weights = [[1.0] * len(rates) for _ in range(len(pool) + 1)]  # Row 0 stands for no place.
            for start in range(len(pool)):
                seen = self._seen.get(_key(held + pool[start:]), [])
                for place, row in enumerate(weights if seen else (), -1):
                    for n, (with_cause, without) in enumerate(rates):
                        rate = without if place < start else with_cause
                        row[n] *= rate ** sum(seen) * (1 - rate) ** (len(seen) - sum(seen))
            belief = [sum(row) / sum(map(sum, weights)) for row in weights]
            if max(belief) >= _SURE or not self._left:
                break
            before = list(accumulate(belief))
            self._sample(*_key(held + pool[min(range(len(pool)), key=lambda start: abs(before[start] - 0.5)) :]))
        best = belief.index(max(belief))
        return best - 1 if best else None

    def _mends(self, swaps: Swaps) -> bool:
        """Decide by Wald's sequential test whether the swaps mend three runs in four, or one in five."""
        seen = self._seen[_key(swaps)]
        while abs(seen.count(True) - seen.count(False)) < 2 and len(seen) < self._trials and self._left:
            self._sample(*_key(swaps))
        return seen.count(True) > seen.count(False)

    def _finding(self, candidate: int, together: Swaps) -> Finding:
        swaps, start = _key(together)
        others = tuple(other for other in swaps if other != candidate)
        mended, control = self._seen[swaps, start], self._seen[others, start]
        while True:
            p = fisher_greater(sum(mended), len(mended), sum(control), len(control))
            hopeless = len(control) >= 4 and len(mended) >= 4 and _share(mended) <= _share(control)
            if p <= _SIGNIFICANT or hopeless or min(len(mended), len(control)) >= self._trials or not self._left:
                return Finding(candidate, swaps, mended, control, p)
            self._sample(swaps if len(mended) <= len(control) else others, start)

    def _sample(self, swaps: Swaps, start: int) -> None:
        self._left -= 1
        mended = self._attempt(swaps, start, len(self._seen[swaps, start]))
        if mended is not None:
            self._seen[swaps, start].append(mended)


def most_trials(size: int, trials: int) -> int:
    return 8 * trials + 8 * math.ceil(math.log2(size + 1))


def _key(swaps: Swaps) -> tuple[Swaps, int]:
    return tuple(sorted(swaps)), min(swaps)


def _share(seen: Sequence[bool]) -> float:
    return sum(seen) / len(seen) if seen else 0
