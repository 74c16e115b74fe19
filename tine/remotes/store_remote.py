"""A store as a remote: the server's side of push and pull."""

from collections.abc import Sequence

from tine.errors import InputError, RefusedError
from tine.history.forget import Forgetting
from tine.objects.ids import Id, short
from tine.objects.owners import owners_of
from tine.remotes.base import Remote, Survey, conflict
from tine.remotes.bundles import RunBundle, accept, note_pack, open_pack, run_pack, travelling_notes
from tine.store.retention import HELD, purge_if_due
from tine.store.source import ObjectSource
from tine.store.store import Batch, Store, check_ref


class StoreRemote(Remote):
    def __init__(self, store: Store, limit: int) -> None:
        """`limit` is the most that a pack may expand to."""
        self._store, self._limit, self.url = store, limit, str(store.path)

    def survey(self, runs: Sequence[Id] | None, refs: Sequence[str] | None) -> Survey:
        store, deleted = self._store, self._store.deleted()
        held = store.runs_starting("") if runs is None else filter(store.has_run, runs)
        named = store.refs() if refs is None else {name: run for name in refs if (run := store.ref(name))}
        named.pop("HEAD", None)
        return Survey({run: travelling_notes(store, run) for run in held if run not in deleted}, named)

    def find(self, prefix: str) -> list[Id]:
        return sorted(set(self._store.runs_starting(prefix)) - self._store.deleted())

    def fetch_run(self, run: Id) -> bytes:
        return run_pack(self._holder(run), run, lambda parent: bool(self.find(parent)))

    def fetch_note(self, run: Id, note: Id, erases: bool) -> bytes:
        if note not in self._holder(run).note_ids(run):
            raise InputError(f"run {short(run)} has no note {short(note)}", "pull again")
        return note_pack(self._store, run, note)

    def send_run(self, run: Id, parent: Id | None, pack: bytes) -> None:
        self._accept(open_pack(run, pack, self._holder, self._limit), run)

    def send_note(self, run: Id, note: Id, erases: bool, pack: bytes) -> None:
        self._accept(RunBundle(self._holder(run), run, {note: open_pack(run, pack, None, self._limit)}), run)

    def move_ref(self, name: str, old: Id | None, new: Id) -> None:
        if name == "HEAD" or name.startswith(HELD):
            raise InputError("HEAD and holds belong to each store, and do not travel", "give the run a name")

        def move(batch: Batch) -> None:
            if (there := batch.ref(name)) not in (old, new):
                raise conflict(name, new, there)
            batch.point([name], new, "push")

        check_ref(name)
        self._store.write(move)

    def owned_by(self, owner: Id) -> list[Id]:
        owned = (key[8:].hex() for key, summary in self._store.timeline() if owner in owners_of(summary.identity))
        return sorted(set(owned) - self._store.deleted())

    def forget(self, owner: Id, until: int) -> None:
        Forgetting(self._store, owner, until).carry_out()

    def _accept(self, source: ObjectSource, run: Id) -> None:
        accept(self._store, source, run)
        purge_if_due(self._store)

    def _holder(self, run: Id) -> Store:
        if not self._store.has_run(run):
            raise RefusedError(f"the server has no run {short(run)}", "its gc may have just removed it; try again")
        return self._store
