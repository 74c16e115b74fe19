"""The packs in which a run and a note travel, and taking them into a store."""

from collections.abc import Callable
from pathlib import Path

from tine.errors import InputError, IntegrityError
from tine.history.erase import take_erasure
from tine.history.forget import is_forgotten
from tine.objects.ids import Id, ObjectType, short
from tine.signing.verify import verify_runs
from tine.store.pack import Pack, thin_pack
from tine.store.pack_frame import MAX_CONTENT_BYTES, NewerFormatError
from tine.store.source import ObjectSource
from tine.store.store import Store

_PUSH_AGAIN = "nothing of it was kept; remove the run from the remote, and push it again from a good copy"


def run_pack(source: ObjectSource, run: Id, parent_is_there: Callable[[Id], bool]) -> bytes:
    """Pack a run. The pack holds no notes but the erasures, without which it would not be whole."""
    record = source.run(run)
    parent = record.lineage.parent if record.lineage else None
    base = parent if parent and (record.base or (parent_is_there(parent) and not source.erased(parent))) else None
    return thin_pack(source, run, source.own_objects(run, source.erasures(run)), base)


def note_pack(source: ObjectSource, run: Id, note: Id) -> bytes:
    erased = source.erased(run)
    objects: list[tuple[ObjectType, Id]] = [("blob", id_) for _, id_ in source.note(note).blobs() if id_ not in erased]
    return thin_pack(source, run, [*objects, ("note", note)], None)


def travelling_notes(source: ObjectSource, run: Id) -> dict[Id, bool]:
    """Return the notes to send, and whether each is an erasure. An erasure that a store only inferred stays here."""
    erasures = source.erasures(run)
    guessed = {id_ for id_ in erasures if source.note(id_).body.get("inherited")}
    return {id_: id_ in erasures for id_ in source.note_ids(run) if id_ not in guessed}


def open_pack(
    run: Id, data: bytes, find_base: Callable[[Id], ObjectSource] | None = None, limit: int = MAX_CONTENT_BYTES
) -> Pack:
    name = Path(f"the pack of run {short(run)}")
    try:
        pack = Pack(name, data, find_base, limit)
    except IntegrityError as error:
        raise IntegrityError(error.message, _PUSH_AGAIN) from None
    except NewerFormatError:
        raise
    except InputError as error:
        raise IntegrityError(f"{name} is damaged: {error.message}", _PUSH_AGAIN) from None
    if list(pack.runs) != [run]:
        raise IntegrityError(f"{name} holds another run", _PUSH_AGAIN)
    return pack


class RunBundle(ObjectSource):
    """A run from one source, with more notes from packs of their own."""

    def __init__(self, source: ObjectSource, run: Id, notes: dict[Id, Pack]) -> None:
        self.path, self._source, self._run, self._notes = source.path, source, run, notes
        self._homes = {id_: pack for pack in notes.values() for _, id_ in pack.objects()}
        for note, pack in notes.items():
            if pack.note_ids(run) != [note]:
                raise IntegrityError(f"note {short(note)} of run {short(run)} is altered", _PUSH_AGAIN)

    def read(self, type_: ObjectType, id_: Id) -> bytes:
        return self._homes.get(id_, self._source).read(type_, id_)

    def note_ids(self, run: Id) -> list[Id]:
        return sorted({*self._source.note_ids(run), *(self._notes if run == self._run else ())})


def accept(store: Store, source: ObjectSource, run: Id) -> None:
    """Verify a run, and add it as untrusted. If it brings an erasure, a purge becomes due.

    A run whose session or user has been erased here is dropped.
    """
    if is_forgotten(store, source.run(run)):
        return
    if problems := verify_runs(source, [run]).problems:
        raise IntegrityError(f"what arrived is damaged: {problems[0]}", _PUSH_AGAIN)
    store.copy_from(source, [run], lambda batch: None)
    if not store.has_run(run):  # It is an experiment that quotes what has been erased here.
        return
    known = store.note_ids(run)
    erasures = [note for note, erases in travelling_notes(source, run).items() if erases and note not in known]
    for note in erasures:
        take_erasure(store, source.read("note", note))
