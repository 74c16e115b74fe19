"""Cheap reads for the viewer and the server, which show many runs at once. None of this is public."""

import re
import sqlite3
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, nullcontext, suppress
from datetime import date, datetime, timedelta
from itertools import product
from pathlib import Path
from statistics import fmean
from typing import TypeVar

from tine.api import stats
from tine.api.audit.account import StepDescriber
from tine.api.experiments import trials_in
from tine.api.filters import microseconds
from tine.api.repo import Repo
from tine.api.run import Run
from tine.api.step import Step
from tine.errors import IntegrityError, TineError
from tine.history import index
from tine.history.abridger import Abridger
from tine.history.contents import Contents, contents
from tine.history.measures import Measures, MeasuresTable, Totals
from tine.history.search import Query, search
from tine.objects.exchange import decoded
from tine.objects.ids import short
from tine.providers import provider_of
from tine.providers.streaming import StreamingProvider
from tine.providers.wire import Json, events
from tine.store.batch import timeline_key

T = TypeVar("T")


class CatchingUpError(Exception):
    """The index has only this share of the runs so far. Whoever asks again carries it on."""

    def __init__(self, share: float) -> None:
        self.share = share


class Catalogue:
    """The runs of a store. If any of `named` is in a file, it lists only those runs and the ones that are added."""

    def __init__(self, repo: Repo, named: Sequence[Run] = (), *, only_named: bool = False) -> None:
        self.repo, self._store = repo, repo._store
        self.is_of_files = only_named or any(run._objects.plain is not self._store for run in named)
        self._listed = {run.id: run for run in named} if self.is_of_files else {}
        self._of_suites: dict[str, Run] = {}

    def recover(self) -> None:
        """Seal the runs that killed processes left unfinished, so that they are listed."""
        self.repo._recovered()

    def add(self, run: Run) -> None:
        if self.is_of_files:
            self._listed = self._listed | {run.id: run}  # Another thread may be reading the old dictionary.

    def open_suite(self, results: Json) -> None:
        """Find the runs that an experiment took from files. They can be shown from then on, but are not listed."""
        names = {trial["run"]: trial["name"] for trial in trials_in(results) if trial["run"]}
        for (id_, name), folder in product(names.items(), (Path.cwd(), self.repo.path.parent)):
            file = folder / name.removesuffix(f":{short(id_)}")
            with suppress(TineError, OSError):
                if file.suffix == ".tine" and not self.find(id_) and file.is_file():
                    self._of_suites |= {run.id: run for run in self.repo.runs(file) if run.id in names}

    def get(self, id_: str) -> Run:
        is_only_in_a_suite = id_ in self._of_suites and not self._store.has_run(id_)
        known = self._of_suites if is_only_in_a_suite else self._listed
        return known.get(id_) or Run(self._store, self._store, id_)

    def find(self, id_: str) -> Run | None:
        return self.get(id_) if id_ in self._listed or id_ in self._of_suites or self._store.has_run(id_) else None

    def ids_named(self, name: str) -> list[str]:
        """Return the runs that a ref or the start of an id names. Unlike `Repo.get`, this never opens a file."""
        if name in self._of_suites:
            return [name]
        listed = [id_ for id_ in self._listed if len(name) >= 4 and id_.startswith(name)]
        if len(listed) == 1:
            return listed
        if named := self._store.ref(name):
            return [named]
        return self._store.runs_starting(name) if re.fullmatch("[0-9a-f]{4,64}", name) else []

    def names(self) -> dict[str, list[str]]:
        """Return the refs of each run that has any."""
        names: dict[str, list[str]] = {}
        for name, id_ in self._store.refs().items():
            names.setdefault(id_, []).append(name)
        return names

    def search(self, query: Query, *, cursor: str, limit: int, seconds: float) -> tuple[list[Run], str | None]:
        """Return a page of runs and the cursor of the next. A search of the store ends the page after `seconds`."""
        if self.is_of_files:
            keyed = {timeline_key(id_, run._record).hex(): run for id_, run in self._listed.items()}
            keys = sorted((key for key in keyed if not cursor or key < cursor), reverse=True)
            keys = [key for key in keys if _matches(keyed[key], query)]
            return [keyed[key] for key in keys[:limit]], keys[limit - 1] if len(keys) > limit else None
        runs, last, deadline = list[Run](), b"", time.monotonic() + seconds
        for key, matches in search(self._store, query, bytes.fromhex(cursor), deadline - seconds / 2):
            if len(runs) == limit or (last and time.monotonic() > deadline):
                return runs, last.hex()
            if not last:  # The index may have taken all the time, and the runs that it found are quick to list.
                deadline = max(deadline, time.monotonic() + seconds / 10)
            last = key
            if matches:
                runs.append(Run(self._store, self._store, key[8:].hex()))
        return runs, None

    def sorted(
        self, query: Query, order: str, *, cursor: str, limit: int, seconds: float
    ) -> tuple[list[Run], str | None]:
        """Return a page of runs and the cursor of the next, in an order such as "cost" or "-cost"."""
        after, deleted = bytes.fromhex(cursor), self._deleted()
        keys = self._measured(
            query, seconds, lambda table, query: table.sorted(query, deleted, order, after, limit + 1)
        )
        return [self.get(key[8:].hex()) for key in keys[:limit]], keys[limit - 1].hex() if keys[limit:] else None

    def daily(self, query: Query, days: Sequence[date], *, seconds: float) -> dict[date, Totals]:
        """Return the totals of each of these days, which follow one another, if it has any run."""
        starts = (datetime(day.year, day.month, day.day) for day in [*days, days[-1] + timedelta(1)])
        edges, deleted = [microseconds(start) or 0 for start in starts], self._deleted()
        totals = self._measured(query, seconds, lambda table, query: table.totals(query, deleted, edges))
        return {days[n]: found for n, found in totals.items()}

    def _deleted(self) -> set[str]:
        return set() if self.is_of_files else self._store.deleted()

    def _measured(self, query: Query, seconds: float, ask: Callable[[MeasuresTable, Query], T]) -> T:
        """Ask the index, unless it takes over `seconds` to catch up. With no index, read each run that matches."""
        deadline, store = time.monotonic() + seconds, self._store
        with nullcontext() if self.is_of_files else index.opened(store) as connection:
            if connection:
                table = MeasuresTable(connection, stats.measures_version())
                shares = [table.catch_up(store, self._measures, deadline)]
                shares += [index.catch_up_texts(store, connection, deadline)] if query.text else []
                if min(shares) < 1:
                    raise CatchingUpError(fmean(shares))
                return ask(table, query)
        if self.is_of_files:
            keys = [timeline_key(id_, run._record) for id_, run in self._listed.items() if _matches(run, query)]
        else:
            keys = [key for key, matches in search(store, query) if matches]
        with closing(sqlite3.connect(":memory:")) as connection:
            table = MeasuresTable(connection, "")
            for key in keys:
                table.add(key, None, self._measures(key))
            return ask(table, Query())

    def _measures(self, key: bytes) -> Measures:
        try:
            return stats.measures_of(self.get(key[8:].hex()))
        except IntegrityError:
            return Measures(int.from_bytes(key[:8]))


def outcome_label(run: Run) -> str:
    """Return what `tine.outcome` was given, as JSON text. Unlike `Run.outcome`, this does not read the output."""
    return run._objects.text(run._record.outcome.label)


def output_of(step: Step) -> bytes:
    """Return a step's response without its content encoding. Unlike `Step.contents`, this does not read the request."""
    body = step._objects.blob(step._record.output)
    is_plain = body.startswith((b'{"', b"{\n", b"data:", b"event:"))  # That spares reading the head.
    return body if is_plain else decoded(step._objects.response(step._record).headers, body)


def abridged(step: Step, abridger: Abridger) -> tuple[Contents, bytes]:
    """Return a model step's contents, and the old turns that its messages lack."""
    return contents(step._objects, step._record, abridger), abridger.cut


def answer_events(step: Step) -> Iterator[Json]:
    """Yield the events of a model's stream, or its whole response."""
    provider = provider_of(step._record.call.api) if step._record.call else None
    return (provider.events_in if isinstance(provider, StreamingProvider) else events)(output_of(step))


def turns(runs: Sequence[Run]) -> list[Run]:
    """Return the runs that make up a conversation: no fork, rerun or judge, and a resume in place of its parent."""
    found = [run for run in runs if (run.resumed or not run.parent) and run.app != "judge"]
    resumed = {run.parent for run in found}
    return [run for run in found if run.id not in resumed]


def step_describer(run: Run) -> StepDescriber:
    """Return what describes single steps as an audit does, without verifying the run."""
    return StepDescriber(run._objects, run._record)


def _matches(run: Run, query: Query) -> bool:
    return query.admits_run(run._objects, run.id, run._record)
