"""Pull: each run is verified and stored as it arrives, and the refs move last, all or none."""

import re
from collections.abc import Sequence

from tine.errors import InputError, IntegrityError
from tine.objects.ids import Id, only_match, short
from tine.objects.model import BACKGROUND
from tine.objects.owners import NAME_TAG, owner
from tine.remotes.base import AgreedRefs, Progress, Remote, Transfer, conflict
from tine.remotes.bundles import RunBundle, accept, open_pack
from tine.store.batch import is_ref
from tine.store.notes import notes_of
from tine.store.retention import HELD, purge_if_due
from tine.store.source import ObjectSource
from tine.store.store import Batch, Store


def pull(
    store: Store,
    remote: Remote,
    names: Sequence[str],
    force: bool,
    progress: Progress | None,
    owners: Sequence[Id] = (),
) -> Transfer:
    remote.check_exists()
    if owners:
        names = [*names, *sorted(set.intersection(*(set(remote.owned_by(each)) for each in owners)))]
        if not names:
            raise InputError(f"{remote.url} has no run of that session, user or tag", "check how it is spelled")
    survey = remote.survey([], [*filter(is_ref, names)]) if names else remote.survey(None, None)
    refs = {name: run for name, run in survey.refs.items() if name in names or not (names or name.startswith(HELD))}
    if bad := [name for name in refs if not is_ref(name) or name == "HEAD"]:
        raise IntegrityError(f"the remote has a ref named {bad[0][:80]!r}, which no run can have", "remove it there")
    named = [run for name in names for run in ([refs[name]] if name in refs else _find(remote, name))]
    runs = list(dict.fromkeys(named or [*survey.runs, *refs.values()]))
    seen, here = AgreedRefs(store, remote), store.refs()
    differing = {name: run for name, run in refs.items() if here.get(name, run) != run and not force}
    ahead = [name for name, run in differing.items() if seen.refs.get(name) == run]
    for name, run in differing.items():
        if seen.refs.get(name) not in (run, here[name]):
            raise conflict(name, here[name], run)
    fetcher = Fetcher(store, remote, progress, survey.runs)
    fetcher.fetch(runs)
    runs, refs = [*filter(store.has_run, runs)], {name: run for name, run in refs.items() if store.has_run(run)}
    experiments = {run: record for run in runs if (record := store.run(run).experiment)}
    if names and (quoted := sorted({run for record in experiments.values() for run in record.runs})):
        fetcher.fetch(quoted := [*remote.survey(quoted, []).runs])
        runs = list(dict.fromkeys([*runs, *filter(store.has_run, quoted)]))
    runs = [run for run in runs if run not in experiments]
    warm = {
        warm.start_up for run in runs if (warm := store.run(run).manifest.warm) and not notes_of(store, run, BACKGROUND)
    }
    if start_ups := sorted(run for run in warm if run and not store.has_run(run)):
        fetcher.fetch([*remote.survey(start_ups, []).runs])
    moves = {name: run for name, run in refs.items() if here.get(name) != run and name not in ahead}

    def move(batch: Batch) -> None:
        for name, run in moves.items():
            batch.move_ref(name, here.get(name), run, f"pull from {remote.url}")
        for run in (*runs, *filter(batch.has, experiments)):
            batch.set_deleted(run, False)
        seen.note(batch, refs.items())

    if runs or experiments:
        store.write(move)
    moved = fetcher.moved
    moved.runs, moved.refs, moved.ahead = runs, moves, ahead
    moved.experiments = [run for run in moved.new_runs if run in experiments and store.has_run(run)]
    moved.new_runs = [run for run in moved.new_runs if run not in experiments and store.has_run(run)]
    return moved


def _find(remote: Remote, name: str) -> list[Id]:
    """Return the one run whose id starts so, or else the experiments of that name."""
    found = remote.find(name.lower()) if re.fullmatch("[0-9a-f]{4,64}", name.lower()) else []
    named = remote.owned_by(owner(f"tag {NAME_TAG}", name)) if is_ref(name) and not found else []
    return named or [only_match(found, name, f"on {remote.url}", hint="`tine remote show REMOTE` lists its names")]


class _NeedsBase(Exception):
    pass


class Fetcher:
    """Downloads runs into a store, with the parents that they build on."""

    def __init__(
        self, store: Store, remote: Remote, progress: Progress | None, notes: dict[Id, dict[Id, bool]]
    ) -> None:
        self._store, self._remote, self._progress, self._notes = store, remote, progress, dict(notes)
        self._done: set[Id] = set()
        self._whole: dict[Id, ObjectSource] = {}  # Runs as they arrived, if the store has erased a part of them.
        self.moved = Transfer()

    def fetch(self, runs: Sequence[Id]) -> None:
        bases = (self._store.run(run).base for run in runs if self._store.has_run(run))
        runs = list(dict.fromkeys([*filter(None, bases), *runs]))
        self._survey(runs)
        try:
            for n, (run, data) in enumerate(zip(runs, self._remote.each(self._download, runs), strict=True), 1):
                self._take_with_ancestors(run, data)
                if self._progress:
                    self._progress(n, len(runs), self.moved.bytes)
        finally:
            purge_if_due(self._store)

    def _survey(self, runs: Sequence[Id]) -> None:
        if unknown := [run for run in runs if run not in self._notes]:
            self._notes |= {run: {} for run in unknown} | self._remote.survey(unknown, []).runs

    def _download(self, run: Id) -> bytes | None:
        return None if self._store.has_run(run) else self._remote.fetch_run(run)

    def _take_with_ancestors(self, run: Id, data: bytes | None) -> None:
        pending = [(run, data)] if run not in self._done else []
        while pending:
            try:
                self._take(*pending[-1])
                pending.pop()
            except _NeedsBase as needs:
                [base] = needs.args
                if any(base == waiting for waiting, _ in pending):
                    raise IntegrityError(f"the pack of run {short(base)} builds on itself", "push it again") from None
                self._survey([base])
                pending.append((base, self._remote.fetch_run(base)))

    def _base(self, run: Id) -> ObjectSource:
        if run in self._whole:
            return self._whole[run]
        if self._store.has_run(run) and not self._store.erased(run):
            return self._store
        raise _NeedsBase(run)

    def _take(self, run: Id, data: bytes | None) -> None:
        store, is_new = self._store, not self._store.has_run(run)
        source = store if data is None else open_pack(run, data, self._base)
        if (base := source.run(run).base) and base not in self._done:
            self._survey([base])
            self._take_with_ancestors(base, self._download(base))
        known = {*source.note_ids(run), *store.note_ids(run)}
        missing = [note for note in self._notes[run] if note not in known]
        packs = {note: self._remote.fetch_note(run, note, self._notes[run][note]) for note in missing}
        if data is not None or packs:
            notes = {note: open_pack(run, pack) for note, pack in packs.items()}
            accept(store, RunBundle(source, run, notes), run)
        is_kept = store.has_run(run)
        if data is not None and (not is_kept or store.erased(run)):
            self._whole[run] = source
        self._done.add(run)
        self.moved.new_runs += [run] if is_new and is_kept else []
        self.moved.new_notes += len(packs)
        self.moved.bytes += len(data or b"") + sum(map(len, packs.values()))
