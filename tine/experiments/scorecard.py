"""Scores a trial against its run, and says whether it is better or worse where something says what was wanted."""

import asyncio
import inspect
import threading
from collections.abc import Awaitable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import Any, Literal

from tine.api import Run
from tine.errors import InputError
from tine.experiments.budget import SharedBudget
from tine.experiments.scoring import (
    Assertion,
    Judge,
    Scorer,
    canonical,
    decision,
    default_outcome,
    effects,
    score,
    undeclared_outcome,
)
from tine.store.notes import notes_of

Direction = Literal["improved", "regressed", "unchanged"]
WANTED = "outcome"  # The label of this name says what a run should have come to.


@dataclass(frozen=True)
class Mark:
    was: Any
    now: Any
    score: float
    direction: Direction | None = None
    scores: Mapping[str, float] = field(default_factory=dict)
    unmet: Sequence[str] = ()  # The assertions that do not hold, by name.
    explains: bool = True  # Whether an improvement is a reason for other effects and another result.

    def fields(self) -> dict[str, Any]:
        """Return it as the fields of a `Result`."""
        rest = {name: getattr(self, name) for name in ("score", "direction", "scores", "unmet")}
        return {"expected": self.was, "outcome": self.now, "_explains": self.explains, **rest}


def labels_of(run: Run) -> dict[str, Any]:
    """Return the labels of a run, with those that its copy in the store got after it was promoted."""
    sources = [run._objects, *([run._store] if run._store.exists and run._store.has_run(run.id) else [])]
    notes = sorted((note for each in sources for note in notes_of(each, run.id, "label")), key=lambda n: n.created)
    return {key: value for note in notes for key, value in note.body.items()}


def direction_of(was_right: bool, is_right: bool) -> Direction:
    return "unchanged" if was_right == is_right else "improved" if is_right else "regressed"


def worst(directions: Iterable[Direction | None]) -> Direction | None:
    """One regression outweighs any number of improvements."""
    found = set(directions)
    order: tuple[Direction, ...] = "regressed", "improved", "unchanged"
    return next((each for each in order if each in found), None)


def combined(scores: Sequence[float]) -> float:
    """Passes and failures pass only together. Other scores are averaged."""
    return min(scores) if set(scores) <= {0, 1} else fmean(scores)


class Scorecard:
    """The scorers of one experiment. One that stands alone has the empty name."""

    def __init__(self, scorer: Scorer | Mapping[str, Scorer] | None, budget: SharedBudget) -> None:
        self.scorers = dict(scorer) if isinstance(scorer, Mapping) else {"": scorer} if scorer else {}
        if not all(map(callable, self.scorers.values())):
            raise InputError("a scorer is a function of a run", "give one, or a dict of them by name")
        self.judges = [each for each in self.scorers.values() if isinstance(each, Judge)]
        self.asserts = any(isinstance(each, Assertion) for each in self.scorers.values())
        self._budget, self._lock = budget, threading.Lock()
        self._of_originals: dict[tuple[str, int], Any] = {}
        self._loop: asyncio.AbstractEventLoop | None = None

    def close(self) -> None:
        if self._loop:
            self._loop.call_soon_threadsafe(self._loop.stop)

    def outcome(self, run: Run, decided_at: int = 0) -> Any:
        if not self.scorers:
            return decision(run, decided_at) if decided_at else default_outcome(run)
        outcomes = {name: self._scored(scorer, run) for name, scorer in self.scorers.items()}
        return outcomes.get("", outcomes)

    def mark(self, original: Run, rerun: Run, decided_at: int = 0) -> Mark:
        if (original.id, decided_at) not in self._of_originals:
            self._of_originals[original.id, decided_at] = self.outcome(original, decided_at)
        was = self._of_originals[original.id, decided_at]
        now = was if rerun == original else self.outcome(rerun, decided_at)
        labels = labels_of(original)
        if not self.scorers:
            return _by_label(original, rerun, labels, Mark(was, now, score(now, was)), decided_at)
        by_label = _by_label(original, rerun, labels, Mark(*_own(original, rerun, decided_at), 1), decided_at)
        return _with_label(self._by_scorers(was, now, labels), by_label)

    def mark_conversation(self, originals: Sequence[Run], reruns: Sequence[Run]) -> Mark:
        """Score conversations whose turns do not line up: by all that each came to, or else by the scorers.

        They are given the last turn. One that was true of every recorded turn must be true of every new one.
        """
        plain = _of_conversation(originals, reruns)
        if not self.scorers:
            return plain
        was, now = {}, {}
        for name, scorer in self.scorers.items():
            was[name], now[name] = (self._scored(scorer, side[-1]) for side in (originals, reruns))
            if was[name] is True and now[name] is True and self._always(scorer, originals[:-1]):
                now[name] = self._always(scorer, reruns[:-1])
        return _with_label(self._by_scorers(was.get("", was), now.get("", now), labels_of(originals[-1])), plain)

    def _always(self, scorer: Scorer, turns: Sequence[Run]) -> bool:
        return all(self._scored(scorer, turn) is True for turn in turns)

    def _by_scorers(self, was: Any, now: Any, labels: Mapping[str, Any]) -> Mark:
        if "" in self.scorers:
            return _by_scorer("", self.scorers[""], was, now, labels)
        marks = {name: _by_scorer(name, each, was[name], now[name], labels) for name, each in self.scorers.items()}
        scores = {name: each.score for name, each in marks.items()}
        direction, unmet = worst(m.direction for m in marks.values()), [n for m in marks.values() for n in m.unmet]
        explains = any(each.explains and each.direction == "improved" for each in marks.values())
        return Mark(was, now, combined([*scores.values()]), direction, scores, unmet, explains)

    def _scored(self, scorer: Scorer, run: Run) -> Any:
        outcome = scorer._verdict(run, self._budget) if isinstance(scorer, Judge) else scorer(run)
        return self._awaited(outcome) if inspect.isawaitable(outcome) else outcome

    def _awaited(self, outcome: Awaitable[Any]) -> Any:
        """All scorers share one loop, since an async client belongs to the loop on which it was first used."""

        async def wait() -> Any:
            return await outcome

        def serve(loop: asyncio.AbstractEventLoop) -> None:
            with asyncio.Runner(loop_factory=lambda: loop):
                loop.run_forever()

        with self._lock:
            if self._loop is None:
                self._loop = asyncio.new_event_loop()
                threading.Thread(target=serve, args=(self._loop,), daemon=True).start()
        return asyncio.run_coroutine_threadsafe(wait(), self._loop).result()


def _own(original: Run, rerun: Run, decided_at: int) -> tuple[Any, Any]:
    """Return the outcomes that two runs have without scorers."""
    if decided_at:
        return decision(original, decided_at), decision(rerun, decided_at)
    return default_outcome(original), default_outcome(rerun)


def _with_label(mark: Mark, by_label: Mark) -> Mark:
    """What a run should have come to still counts when scorers are asked about something else."""
    if by_label.direction == "regressed":
        return replace(mark, score=0.0, direction="regressed")
    if by_label.direction == "improved" and (
        mark.direction == "improved" or canonical(mark.was) == canonical(mark.now)
    ):
        return replace(mark, direction="improved", explains=True)
    return mark


def _of_conversation(originals: Sequence[Run], reruns: Sequence[Run]) -> Mark:
    was, now = (_summary(side) for side in (originals, reruns))
    wanted = [canonical(labels[WANTED]) for labels in map(labels_of, originals) if WANTED in labels]
    was_right, is_right = ({canonical(run.outcome.label) for run in side} >= {*wanted} for side in (originals, reruns))
    if wanted and was_right != is_right:
        told = ([run.outcome.label for run in side] for side in (originals, reruns))
        return Mark(next(told), next(told), float(is_right), direction_of(was_right, is_right))
    return Mark(was, now, float(is_right and was == now), "unchanged" if wanted else None)


def _summary(turns: Sequence[Run]) -> str:
    """Return the outcome that was declared last, or else the exit status, and the effects of all turns."""
    declared = [str(run.outcome.label) for run in turns if run.outcome.label is not None]
    ending = declared[-1:] or [f"exit {max(run.outcome.exit_code or 0 for run in turns)}"]
    return ", ".join([*ending, *(effects(*turns) or ["no effect"])])


def _by_label(original: Run, rerun: Run, labels: Mapping[str, Any], plain: Mark, decided_at: int) -> Mark:
    if WANTED not in labels:
        return plain
    is_declared = not decided_at and (original.outcome.label, rerun.outcome.label) != (None, None)
    crashes = is_declared and bool(rerun.outcome.exit_code and not original.outcome.exit_code)
    pairs: Iterable[tuple[Any, Any]] = [(plain.was, plain.now)]
    if not (is_declared or decided_at):
        pairs = zip(_signs(original, {}), _signs(rerun, {}), strict=True)
    return _held_to(labels[WANTED], pairs, is_declared=is_declared, crashes=crashes) or plain


def direction_of_replay(run: Run, ending: Mapping[str, tuple[Any, Any]]) -> Direction | None:
    """Hold a replay to the run's label. Every step has matched, and `ending` has the parts that then differed."""
    labels, now = labels_of(run), {part: new for part, (_, new) in ending.items()}
    if WANTED not in labels:
        return None
    declared = run.outcome.label, now.get("label", run.outcome.label)
    is_declared, crashes = declared != (None, None), bool(now.get("exit_code") or now.get("exception"))
    pairs = [declared] if is_declared else zip(_signs(run, {}), _signs(run, now), strict=True)
    mark = _held_to(labels[WANTED], pairs, is_declared=is_declared, crashes=crashes)
    return mark.direction if mark else None


def _signs(run: Run, instead: Mapping[str, Any]) -> Iterator[Any]:
    """A run that declares no outcome may show the wanted one in any of these. `instead` replaces parts of its end."""
    yield undeclared_outcome(run, instead.get("exit_code", run.outcome.exit_code))
    yield instead.get("result", run.result)
    yield instead.get("stdout", run.outcome.stdout).strip()


def _held_to(wanted: Any, pairs: Iterable[tuple[Any, Any]], *, is_declared: bool, crashes: bool) -> Mark | None:
    """Mark the declared outcomes, or else the first pair of which one side is what was wanted."""
    for was, now in pairs:
        was_right, is_right = (canonical(each) == canonical(wanted) for each in (was, now))
        if is_declared or was_right or is_right:
            is_right = is_right and not crashes
            return Mark(was, now, float(is_right), direction_of(was_right, is_right))
    return None


def _by_scorer(name: str, scorer: Scorer, was: Any, now: Any, labels: Mapping[str, Any]) -> Mark:
    """A named scorer is held to the label of its name. A truth value needs no label: true is what is wanted."""
    key, are_verdicts = name or WANTED, isinstance(was, bool) and isinstance(now, bool)
    is_comparable = key in labels and not isinstance(scorer, Assertion | Judge)
    if is_comparable and _sort_of(labels[key]) == _sort_of(now):
        was_right, is_right = (canonical(each) == canonical(labels[key]) for each in (was, now))
        return Mark(was, now, float(is_right), direction_of(was_right, is_right))
    unmet = [name or scorer._text] if isinstance(scorer, Assertion) and not now else []
    # That a run has become cheap, or polite in a judge's eyes, is no reason for it to pay a refund.
    explains = scorer._is_about_conduct if isinstance(scorer, Assertion) else not isinstance(scorer, Judge)
    direction = direction_of(was, now) if are_verdicts else None
    return Mark(was, now, score(now, was), direction, unmet=unmet, explains=explains)


def _sort_of(value: Any) -> str:
    return "verdict" if isinstance(value, bool) else "number" if isinstance(value, int | float) else "other"
