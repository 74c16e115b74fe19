"""`Experiment`, a handle on one that a store keeps, and the `Comparison` of two.

An experiment is stored as a run with no steps, whose links hold its settings, its summary and its results. The first
release wrote the results alone, as files in the store's folder. Those are read too.
"""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cached_property
from statistics import fmean
from typing import Any, Literal

from tine.errors import InputError, IntegrityError
from tine.history.changes import Change, changes
from tine.objects.ids import short
from tine.objects.model import EXPERIMENT
from tine.objects.owners import NAME_TAG
from tine.store.store import Store

Json = dict[str, Any]

TRIAL_KEYS = ("results", "result", "a", "b", "cells", "control", "variants")
_FILE_NAME = re.compile(r"(\d{8}T\d{12})-([a-z]+)")


class Experiment:
    """A gate, an eval or another experiment, as a store keeps it. `Repo.experiment` returns one.

    `id` is the hash of all that it holds. `name` is the one that it was given, or else the start of its id. `kind` is
    the command that ran it, and `runs` has the ids of the runs that it was given and of those that it made.
    """

    def __init__(self, store: Store, id_: str) -> None:
        self._store, self.id = store, id_
        self.name: str = id_
        self.runs: list[str] = []
        self._links: dict[str, str] | None = None
        if file := _FILE_NAME.fullmatch(id_):
            self.kind: str = file[2]
            self.created = datetime.strptime(file[1], "%Y%m%dT%H%M%S%f").replace(tzinfo=UTC)
            return
        record = store.run(id_)
        assert record.experiment
        self.name = record.identity.tags.get(NAME_TAG, short(id_)) if record.identity else short(id_)
        self.kind, self.runs, self._links = record.experiment.kind, [*record.experiment.runs], record.links
        self.created = datetime.fromtimestamp(record.created / 1e6, UTC)

    def __repr__(self) -> str:
        return f"<Experiment {self.name}, {self.kind}>"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Experiment) and other.id == self.id

    def __hash__(self) -> int:
        return hash(self.id)

    @cached_property
    def settings(self) -> Json:
        """What it was run with: its `runs`, `edits`, `scorers`, `code` and other arguments."""
        return {} if self._links is None else self._read("settings")

    @cached_property
    def summary(self) -> Json:
        """Whether it was `ok`, the counts of its `trials`, `classes` and `directions`, its mean `score` and `cost`."""
        if self._links is not None:
            return self._read("summary")
        try:
            return summarised(self.results)
        except (LookupError, TypeError, AttributeError):
            raise self._unreadable("results") from None

    @cached_property
    def results(self) -> Json:
        """The document that its command printed with `--json`."""
        return self._read("results")

    def compare(self, other: "Experiment") -> "Comparison":
        """Return how another experiment differs from this one, in its settings and case by case."""
        try:
            rows = [*_paired(_cases(self.results), _cases(other.results))]
        except (LookupError, TypeError, AttributeError):
            raise IntegrityError(f"the results of {self.name} or {other.name} are damaged", "run it again") from None
        are_known = self.settings and other.settings
        return Comparison(self, other, [*changes("settings", self.settings, other.settings)] if are_known else [], rows)

    def _read(self, part: str) -> Json:
        with suppress(OSError, ValueError, RecursionError):
            file = self._store.path / "experiments" / f"{self.id}.json"
            found = json.loads(file.read_bytes() if self._links is None else self._store.blob(self._links.get(part)))
            if isinstance(found, dict):
                return found
        raise self._unreadable(part)

    def _unreadable(self, part: str) -> IntegrityError:
        return IntegrityError(f"the {part} of experiment {self.name} cannot be read", "run it again")


@dataclass(frozen=True)
class Side:
    """How one case fared in one experiment: the distinct classes and outcomes of its trials, and their mean score."""

    classes: Sequence[str]
    outcomes: Sequence[Any]
    score: float | None
    changes: Sequence[Any]  # These are the distinct changes in its effects' arguments and in its result.


@dataclass(frozen=True)
class Row:
    """One case in two experiments. `group` is its side, cell or variant. `a` or `b` is None if that one lacks it."""

    name: str
    group: str
    a: Side | None
    b: Side | None

    @property
    def direction(self) -> Literal["improved", "regressed", "changed", "unchanged", "added", "removed"]:
        """Only scores can say that a case has improved or regressed."""
        if not (self.a and self.b):
            return "removed" if self.a else "added"
        if self.a.score is not None and self.b.score is not None and self.a.score != self.b.score:
            return "improved" if self.b.score > self.a.score else "regressed"
        return "unchanged" if self.a == self.b else "changed"


@dataclass(frozen=True)
class Comparison:
    """How experiment `b` differs from experiment `a`."""

    a: Experiment
    b: Experiment
    settings: Sequence[Change]
    rows: Sequence[Row]

    @property
    def same(self) -> bool:
        """Whether both tried the same cases, and each fared the same."""
        return all(row.direction == "unchanged" for row in self.rows)


def kept(store: Store, name: str | None = None) -> list[Experiment]:
    """List the experiments, newest first. With a name, list those that have it, or whose id starts with it."""
    deleted, ids = store.deleted(), list[str]()
    for key, summary in store.timeline(holding=[EXPERIMENT.encode()]):
        if summary.background == EXPERIMENT and key[8:].hex() not in deleted:
            ids.append(key[8:].hex())
    found = [Experiment(store, id_) for id_ in ids]
    for path in store.path.glob("experiments/*.json"):
        with suppress(ValueError):
            found += [Experiment(store, path.stem)] if _FILE_NAME.fullmatch(path.stem) else []
    found.sort(key=lambda each: each.created, reverse=True)
    if name is None:
        return found
    named = [each for each in found if each.name == name]
    by_id = [each for each in found if len(name) >= 4 and each.id.startswith(name)]
    if not named and len(by_id) > 1:
        raise InputError(f"{len(by_id)} experiments have an id that starts with {name}", "give more of it")
    return named or by_id


def trials_in(found: Any, keys: Sequence[str] = TRIAL_KEYS, group: str = "") -> Iterator[Json]:
    """Yield each trial under these keys of a document, with the side, cell or variant that is its `group`."""
    if isinstance(found, list):
        for item in found:
            yield from trials_in(item, keys, group)
    elif isinstance(found, dict) and "class" in found:
        yield found | {"group": group}
    elif isinstance(found, dict):
        label = next((found[key] for key in ("edits", "levels", "value") if key in found), None)
        group = group if label is None else json.dumps(label, ensure_ascii=False)
        yield from trials_in([found.get(key) for key in keys], keys, group)


def summarised(results: Json) -> Json:
    trials = [*trials_in(results)]
    return {
        "ok": results.get("ok"),
        "verdict": results.get("verdict"),
        "trials": len(trials),
        "classes": dict(Counter(trial["class"] for trial in trials).most_common()),
        "directions": dict(Counter(filter(None, (trial.get("direction") for trial in trials))).most_common()),
        "score": _mean_score(trials),
        "cost": results.get("spent", {"cost": 0.0})["cost"],
    }


def _mean_score(trials: Sequence[Json]) -> float | None:
    scores = [trial["score"] for trial in trials if trial["score"] is not None]
    return fmean(scores) if scores else None


def _cases(results: Json) -> dict[tuple[str, str | None, str], Side]:
    """Gather the trials of each case, by its group, its run and its name."""
    by_case = defaultdict(list)
    for trial in trials_in(results):
        by_case[trial["group"], trial["run"], trial["name"]].append(trial)
    return {case: _side(trials) for case, trials in by_case.items()}


def _side(trials: Sequence[Json]) -> Side:
    def distinct(values: Iterator[Any]) -> list[Any]:
        return [json.loads(text) for text in sorted({json.dumps(value, sort_keys=True) for value in values})]

    classes, outcomes = (distinct(trial[key] for trial in trials) for key in ("class", "outcome"))
    changed = distinct(change for trial in trials for change in trial.get("changes", ()))
    return Side(classes, outcomes, _mean_score(trials), changed)


def _paired(a: dict[tuple[str, str | None, str], Side], b: dict[tuple[str, str | None, str], Side]) -> Iterator[Row]:
    """Pair cases by their run, or else by their name, which a suite's file keeps when it is recorded again."""
    runs_of_a = {(group, run) for group, run, _ in a if run}
    by_run = {(group, run): (group, run, name) for group, run, name in b if run}
    by_name = {(group, name): (group, run, name) for group, run, name in b if (group, run) not in runs_of_a}
    left = dict(b)
    for case, side in a.items():
        group, run, name = case
        match = case if case in left else by_run.get((group, run or "")) or by_name.get((group, name))
        yield Row(name, group, side, left.pop(match, None) if match else None)
    yield from (Row(name, group, None, side) for (group, _, name), side in left.items())
