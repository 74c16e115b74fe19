"""Garbage collection: chooses the runs to remove, and sweeps them and their objects away while others go on writing.

Every transaction leaves a whole store. Runs go first; then objects, from the newest to the oldest, so that a delta goes
or is stored whole before its base goes. A run in progress names objects that no sealed run needs yet. Those that it
wrote belong to no run, and those that it found there it has pinned.
"""

import fcntl
import json
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from itertools import chain
from typing import Any

from tine.errors import IntegrityError
from tine.objects.ids import OBJECT_TYPES, Id
from tine.objects.model import EXPERIMENT, SET_UP
from tine.objects.owners import NAME_TAG
from tine.store.batch import PIN_SLACK, UNPURGED, Batch, is_given, timeline_key
from tine.store.compaction import compact
from tine.store.database import Transaction, locked
from tine.store.journal import now, oldest_start, runs_in_use
from tine.store.outbox import waiting_runs
from tine.store.records import base_of, parts_of
from tine.store.source import ERASED, erased_by
from tine.store.store import Store

HELD, PROMOTED = "held/", "promoted/"  # the refs that keep a run from being deleted

# What a compacted file spends beyond its records. Each is a little high, so that the estimate is.
_PAGE = 4096
_EMPTY_STORE = 32 * _PAGE
_ROWS_OF = {"blob": 120, "step": 280, "run": 480, "note": 240}
_OBJECTS_A_TRANSACTION = 1000
_RUNS_A_TRANSACTION = 50
_RUN, _NOTE = (bytes([OBJECT_TYPES.index(type_)]) for type_ in ("run", "note"))


@dataclass(frozen=True)
class Collection:
    """A collection says which runs gc removed or spared, and how large the store was before and after."""

    removed: Sequence[Id]  # in a dry run, those that would be
    spared: dict[Id, str]  # runs that were asked for and stay, with the reason
    bytes_before: int
    bytes_after: int  # in a dry run, an estimate
    dry_run: bool
    experiments: Sequence[Id] = ()  # those that were removed, or would be


def collect(store: Store, before: int = 0, max_size: int | None = None, dry_run: bool = False) -> Collection:
    """Remove the runs that are deleted, were created before a time, or are the oldest beyond a size."""
    if not store.exists:
        return Collection([], {}, bytes_before=0, bytes_after=0, dry_run=dry_run)
    size = _size(store)
    if dry_run:
        choice = _Selection(store, before, max_size, weigh=True)
        return Collection(
            choice.listed(choice.chosen), choice.spared, size, min(size, choice.size), True, choice.experiments
        )
    with locked(store.path / "tine-format", fcntl.LOCK_EX):
        sweep = Sweep(store)
        choice = _Selection(store, before, max_size, weigh=max_size is not None)
        removed, experiments = sweep.remove_runs(choice.chosen), sweep.remove_runs(choice.experiments)
        _give_back(store, sweep, [*removed, *experiments])
    removed = choice.listed(removed)
    late = dict.fromkeys(set(choice.listed(choice.chosen)) - set(removed), "in use")
    return Collection(removed, choice.spared | late, size, _size(store), dry_run=False, experiments=experiments)


def purge(store: Store) -> None:
    """Take the bytes of erased payloads out of the store's files. It removes no run."""
    with locked(store.path / "tine-format", fcntl.LOCK_EX):
        _give_back(store, Sweep(store))
        store.drop_index()


def remove_for_good(store: Store, runs: Sequence[Id]) -> list[Id]:
    """Remove runs with their bytes, and with the results of experiments on them. Return those that are gone."""
    with locked(store.path / "tine-format", fcntl.LOCK_EX):
        sweep = Sweep(store)
        removed = sweep.remove_runs(sorted(runs, key=lambda run: not store.run(run).base))
        _forget_results(store, set(runs).__contains__)
        _give_back(store, sweep, runs)
    return removed


def purge_if_due(store: Store) -> None:
    """An erasure is due until a purge has ended, so one that a kill cut short is not forgotten."""
    if store.facts(UNPURGED):
        purge(store)


def _give_back(store: Store, sweep: "Sweep", removed: Sequence[Id] = ()) -> None:
    due = store.facts(UNPURGED)
    sweep.remove_runs([id_ for id_ in due if store.is_deleted(id_)])  # These are experiments that an erasure reached.
    if due or removed:
        store.drop_index()
    _forget_results(store, cache(lambda run: store.has_run(run) and bool(store.erased(run))))
    sweep.remove_objects()
    compact(store._open(create=False))
    for note in due:
        store.write(partial(Batch.set_fact, key=UNPURGED + note, value=None))


def _forget_results(store: Store, has_lost: Callable[[Id], bool]) -> None:
    """Delete each of the first release's results that names an erased run, and blank the monitor's quotes."""

    def names_one(text: str) -> bool:
        return any(map(has_lost, re.findall("[0-9a-f]{64}", text)))

    for path in store.path.glob("experiments/*.json"):
        with suppress(FileNotFoundError):
            if names_one(path.read_text("latin-1")):
                path.unlink()
    with suppress(FileNotFoundError), (store.path / "monitor.jsonl").open("r+b") as file:
        fcntl.flock(file, fcntl.LOCK_EX)  # as the monitor does, which is why the file is changed in place
        old = file.readlines()
        if (new := [_blanked(line, names_one) for line in old]) != old:
            file.seek(0)
            file.writelines(new)
            file.truncate()


def _blanked(line: bytes, names_one: Callable[[str], bool]) -> bytes:
    def blank(found: dict[str, Any]) -> dict[str, Any]:
        quoting = found.keys() & {"outcome", "message"}
        return found | dict.fromkeys(quoting, ERASED.decode()) if quoting and names_one(json.dumps(found)) else found

    if not names_one(line.decode("latin-1")):
        return line
    try:
        return json.dumps(json.loads(line, object_hook=blank)).encode() + b"\n"
    except ValueError:  # a kill cut it short
        return b""


def _size(store: Store) -> int:
    return (store.path / "data.mdb").stat().st_size


class _Selection:
    def __init__(self, store: Store, before: int, max_size: int | None, weigh: bool) -> None:
        self._store, self._weigh = store, weigh
        self._counted: set[Id] = set()
        self.size = _EMPTY_STORE + 256 * len(store.reflog()) if weigh else 0
        timeline = list(store.timeline())
        runs = {key[8:].hex(): (int.from_bytes(key[:8]), summary.status) for key, summary in timeline}
        summaries = {key[8:].hex(): summary for key, summary in timeline}
        reasons = dict.fromkeys(waiting_runs(store), "not pushed yet")
        reasons |= {run: f"named {name}" for name, run in store.refs().items() if is_given(name)}
        deleted = store.deleted()
        experiments = {run: summary for run, summary in summaries.items() if summary.background == EXPERIMENT}
        # Only the newest experiment of a name is spared, as only one run has a name.
        named = ((s.identity.tags.get(NAME_TAG), run) for run, s in reversed(experiments.items()) if s.identity)
        newest = {name: run for name, run in named if run not in deleted}
        reasons |= {run: f"the experiment {name}" for name, run in newest.items()}
        kept, asked = reasons.keys() & runs.keys(), []
        for run in kept:
            self._keep(run)
        full = max_size is not None and self.size > max_size
        for run, (created, _) in runs.items():
            if run in deleted or created < before or full:
                asked.append(run)
            elif run in kept or self._keep(run, max_size):
                kept.add(run)
            else:
                asked.append(run)
                full = True
        for run in kept:
            if runs[run][1] == "forked" and (base := store.run(run).base):
                reasons.setdefault(base, f"the parent of fork {run[:12]}")
        in_use = {summaries[run].start_up for run in kept if not summaries[run].background}
        for run, summary in summaries.items():
            if summary.background == SET_UP and (summary.start_up or run) in in_use:
                reasons.setdefault(run, "the set-up of a service whose runs stay")
        self._hidden = {run for run, summary in summaries.items() if summary.background} - experiments.keys()
        self.spared = {run: reasons[run] for run in self.listed(asked) if run in reasons}
        going = sorted((run for run in asked if run not in reasons), key=lambda run: runs[run][1] != "forked")
        self.chosen = [run for run in going if run not in experiments]
        self.experiments = [run for run in going if run in experiments]

    def listed(self, runs: Sequence[Id]) -> list[Id]:
        """Leave out the background of a service, which no log shows."""
        return [run for run in runs if run not in self._hidden]

    def _keep(self, run: Id, max_size: int | None = None) -> bool:
        """Add a run's size to the total if it fits, and return whether it does."""
        if not self._weigh:
            return True
        added = [(type_, id_) for type_, id_ in self._store.reach(run) if id_ not in self._counted]
        size = self.size + self._store._read(partial(_weight, added), 0)
        if max_size is not None and size > max_size:
            return False
        self.size = size
        self._counted.update(id_ for _, id_ in added)
        return True


def _weight(objects: Sequence[tuple[str, Id]], txn: Transaction) -> int:
    total = 0
    for type_, id_ in objects:
        record = txn.get("objects", txn.get("ids", bytes.fromhex(id_)) or b"\0") or b""
        sizes = [len(record), *(len(txn.get("objects", part) or b"") for part in parts_of(record))]
        # A record of over half a page has pages of its own.
        taken = (n + n // 4 if n < _PAGE // 2 - 32 else (n + 16) // _PAGE * _PAGE + _PAGE for n in sizes)
        total += _ROWS_OF[type_] + sum(taken)
    return total


class Sweep:
    """Removes runs, and then the objects that no run needs. The caller makes sure that no other sweep runs."""

    def __init__(self, store: Store) -> None:
        self._store, self._records, self._database = store, store._records, store._open(create=False)
        # Rows after this one are new. It also keeps the serial numbers before it from being used again.
        self._seen = self._fence = self._database.write(lambda txn: txn.append("objects", b""))
        self._live_since = oldest_start(store.journals)
        self._parents: set[Id | None] = set()  # The parents of the forks that stay after all.
        self._released: set[Id] = set()  # objects that a run has given up
        self._dead: set[Id] = set()

    def remove_runs(self, runs: Sequence[Id]) -> list[Id]:
        """Forks come before their parents. A run that was named, forked or rerun meanwhile stays."""
        removed: list[Id] = []
        for at in range(0, len(runs), _RUNS_A_TRANSACTION):
            some = runs[at : at + _RUNS_A_TRANSACTION]
            for run in some:
                with suppress(IntegrityError):
                    self._released.update(id_ for _, id_ in self._store.own_objects(run, self._store.note_ids(run)))
            removed += self._database.write(partial(self._drop_runs, some))
        return removed

    def remove_objects(self) -> None:
        needed: set[Id] = set()
        self._seen = self._fence
        erased_runs = set()
        for run in self._store.runs_starting(""):
            needed.update(id_ for _, id_ in self._store.own_objects(run, self._store.note_ids(run)))
            for note in self._store.erasures(run):
                self._released |= self._database.read(partial(self._given_up_by, note))
                erased_runs.add(run)
        rows = sorted(((serial, key.hex()) for key, serial in self._rows("ids") if serial < self._fence), reverse=True)
        self._dead = {id_ for _, id_ in rows} - needed
        if self._live_since is not None:
            self._dead &= self._released | {key.hex() for key, _ in self._rows("pins")}
        if self._dead:
            for at in range(0, len(rows), _OBJECTS_A_TRANSACTION):
                self._database.write(partial(self._drop_objects, rows[at : at + _OBJECTS_A_TRANSACTION]))
        memos = [(key, run.hex()) for key, run in self._rows("memo")]
        self._drop_rows("memo", [key for key, run in memos if run in erased_runs or not self._store.has_run(run)])
        if self._live_since is None:
            self._drop_loose_parts()
        self._drop_stale_pins()

    def _given_up_by(self, note: Id, txn: Transaction) -> set[Id]:
        """Return the blobs that an erasure note releases. One that is younger than the note was recorded again."""
        serials = {id_: txn.get("ids", bytes.fromhex(id_)) for id_ in erased_by(Batch(txn, self._records).note(note))}
        erased_at = txn.get("ids", bytes.fromhex(note)) or b""
        return {id_ for id_, serial in serials.items() if serial and serial < erased_at}

    def _drop_runs(self, runs: Sequence[Id], txn: Transaction) -> list[Id]:
        batch, removed = Batch(txn, self._records), []
        refs = batch.refs()
        for serial, record in txn.scan("objects", after=self._seen):
            self._seen = serial
            if record.startswith(_RUN):
                self._parents.add(batch.run(self._records.identify(txn, record)).base)
        needed = {run for name, run in refs.items() if is_given(name)} | runs_in_use(self._store.journals)
        for id_ in runs:
            run, key = batch.run(id_), bytes.fromhex(id_)
            if id_ in needed or id_ in self._parents:
                self._parents.add(run.base)
                continue
            with suppress(IntegrityError):
                batch.withdraw_answers(id_, enumerate(batch.steps(run), 1))
            for note in batch.note_ids(id_):
                txn.delete("notes", key + bytes.fromhex(note))
                _delete(txn, note)
            txn.delete("timeline", timeline_key(id_, run))
            txn.delete("runs", key)
            batch.set_deleted(id_, False)
            _delete(txn, id_)
            removed.append(id_)
        for name in [name for name, run in refs.items() if run in removed]:
            batch.drop_ref(name)
        return removed

    def _drop_objects(self, rows: list[tuple[bytes, Id]], txn: Transaction) -> None:
        self._catch_up(txn)
        since = oldest_start(self._store.journals)
        for serial, id_ in rows:
            if id_ in self._dead and not _is_pinned(txn, id_, since):
                _delete(txn, id_)
            elif base_of(txn.get("objects", serial) or b"") in self._dead:
                self._records.store_whole(txn, id_)

    def _catch_up(self, txn: Transaction) -> None:
        """Spare whatever the objects that were written since the last transaction need."""
        batch = Batch(txn, self._records)
        for serial, record in list(txn.scan("objects", after=self._seen)):
            self._seen = serial
            if base_of(record) in self._dead:
                self._records.store_whole(txn, self._records.identify(txn, record))
            elif record.startswith((_RUN, _NOTE)):
                id_ = self._records.identify(txn, record)
                run = id_ if record.startswith(_RUN) else batch.note(id_).run
                self._dead.difference_update(each for _, each in batch.own_objects(run, batch.note_ids(run)))

    def _drop_loose_parts(self) -> None:
        """Delete the pieces of large blobs that a kill left unfinished, and the marker rows of earlier sweeps."""
        loose, used = [], {serial for _, serial in self._rows("ids")}
        for serial, record in self._rows("objects"):
            if serial in used:
                used.update(parts_of(record))
            elif serial < self._fence:
                loose.append(serial)
        self._drop_rows("objects", [serial for serial in loose if serial not in used])

    def _drop_stale_pins(self) -> None:
        since = min(now(), oldest_start(self._store.journals) or now())
        pins = [key for key, _ in self._rows("pins")]
        self._drop_rows("pins", pins, unless=lambda txn, key: _is_pinned(txn, key.hex(), since))

    def _drop_rows(
        self, table: str, keys: list[bytes], unless: Callable[[Transaction, bytes], bool] = lambda *_: False
    ) -> None:
        def drop(some: list[bytes], txn: Transaction) -> None:
            for key in some:
                if not unless(txn, key):
                    txn.delete(table, key)

        for at in range(0, len(keys), _OBJECTS_A_TRANSACTION):
            self._database.write(partial(drop, keys[at : at + _OBJECTS_A_TRANSACTION]))

    def _rows(self, table: str) -> Iterator[tuple[bytes, bytes]]:
        return chain.from_iterable(self._database.chunks(table))


def _is_pinned(txn: Transaction, id_: Id, since: int | None) -> bool:
    return since is not None and int.from_bytes(txn.get("pins", bytes.fromhex(id_)) or b"") >= since - PIN_SLACK


def _delete(txn: Transaction, id_: Id) -> None:
    if serial := txn.get("ids", bytes.fromhex(id_)):
        for row in (serial, *parts_of(txn.get("objects", serial) or b"")):
            txn.delete("objects", row)
        txn.delete("ids", bytes.fromhex(id_))
        txn.delete("pins", bytes.fromhex(id_))
