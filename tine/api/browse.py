"""Cheap reads for the viewer and the server, which show many runs at once. None of this is public."""

import re
import time
from collections.abc import Iterator, Sequence

from tine.api import stats
from tine.api.audit.account import StepDescriber
from tine.api.repo import Repo
from tine.api.run import Run
from tine.api.step import Step
from tine.history.abridger import Abridger
from tine.history.contents import Contents, contents
from tine.history.search import Query, search
from tine.providers import provider_of
from tine.providers.streaming import StreamingProvider
from tine.providers.wire import Json, events
from tine.store.batch import timeline_key


class Catalogue:
    """The runs of a store. If any of `named` is in a file, it lists only those runs and the ones that are added."""

    def __init__(self, repo: Repo, named: Sequence[Run] = (), *, only_named: bool = False) -> None:
        self.repo, self._store = repo, repo._store
        self.is_of_files = only_named or any(run._objects.plain is not self._store for run in named)
        self._listed = {run.id: run for run in named} if self.is_of_files else {}
        self._figures: dict[bytes, bytes] = {}

    def recover(self) -> None:
        """Seal the runs that killed processes left unfinished, so that they are listed."""
        self.repo._recovered()

    def add(self, run: Run) -> None:
        if self.is_of_files:
            self._listed = self._listed | {run.id: run}  # Another thread may be reading the old dictionary.

    def get(self, id_: str) -> Run:
        return self._listed.get(id_) or Run(self._store, self._store, id_)

    def find(self, id_: str) -> Run | None:
        return self.get(id_) if id_ in self._listed or self._store.has_run(id_) else None

    def ids_named(self, name: str) -> list[str]:
        """Return the runs that a ref or the start of an id names. Unlike `Repo.get`, this never opens a file."""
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
            last = key
            if matches:
                runs.append(Run(self._store, self._store, key[8:].hex()))
        return runs, None

    def daily(self, query: Query) -> list[tuple[stats.Group, float]]:
        keys = [] if self.is_of_files else [key for key, matches in search(self._store, query) if matches]
        listed = (run for run in self._listed.values() if _matches(run, query))
        return stats.daily(self._store, keys, listed, self._figures)


def outcome_label(run: Run) -> str:
    """Return what `tine.outcome` was given, as JSON text. Unlike `Run.outcome`, this does not read the output."""
    return run._objects.text(run._record.outcome.label)


def output_of(step: Step) -> bytes:
    """Return a step's response without its content encoding. Unlike `Step.contents`, this does not read the request."""
    return step._objects.readable_output(step._record)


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
