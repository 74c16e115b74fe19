"""The writes of one transaction, the indexes that they keep up, and how a run from elsewhere is added."""

import re
from collections.abc import Iterable, Sequence
from contextlib import suppress

import msgspec

from tine.errors import InputError, IntegrityError, RefusedError
from tine.objects.codec import Value, decode, encode
from tine.objects.ids import Id, ObjectType, digest, object_id, short
from tine.objects.model import BACKGROUND, EXPERIMENT, SET_UP, Identity, Note, RunRecord, Step, is_lasting
from tine.objects.owners import quoting
from tine.store.database import Transaction
from tine.store.journal import now
from tine.store.records import Records
from tine.store.source import ERASURE, NO_PAYLOAD, ObjectSource, erased_by

_REF = re.compile(r"\w[\w.+@-]*(/\w[\w.+@-]*)*", re.ASCII)
TRUSTED = b"t"
UNPURGED = "unpurged/"  # the facts that name something erased whose bytes are still in the file
PIN_SLACK = 2_000_000  # a pin is renewed when it is this many microseconds old


class Summary(msgspec.Struct, array_like=True, gc=False):
    """What the timeline holds of a run, so that filtering reads no object. It holds no payload."""

    app: str | None
    status: str
    outcome: str | None  # the id of the blob
    models: list[str]
    background: str = ""  # how it begins, if it is only the background of other runs, or an experiment on them
    start_up: str | None = None
    identity: Identity | None = None


class RefMove(Value, frozen=True):
    """An entry of the reflog says when and why a ref moved. `old` is None for a new ref."""

    ref: str
    old: Id | None
    new: Id
    time: int
    reason: str


def is_ref(name: str) -> bool:
    looks_otherwise = name.endswith(".tine") or re.fullmatch("[0-9a-f]{12,}", name)
    return len(name) <= 200 and bool(_REF.fullmatch(name)) and not looks_otherwise


def is_given(ref: str) -> bool:
    """Return whether a user chose the name. Only such a ref protects its run from gc."""
    return ref != "HEAD" and not ref.startswith("trace/")


def check_ref(name: str) -> None:
    if not is_ref(name):
        hint = "use up to 200 letters, digits and . _ - /, in a name that looks like no id and no .tine file"
        raise InputError(f"{name[:80]!r} cannot be the name of a run", hint)


def summarise(source: ObjectSource, run: RunRecord) -> Summary:
    steps = map(source.step, (source.run(run.base) if run.base else run).steps)
    models = {step.call.model for step in steps if step.call and step.call.model}
    return _summary(run, sorted(models))


def _summary(run: RunRecord, models: list[str]) -> Summary:
    background = run.manifest.begins if run.manifest.begins in (SET_UP, BACKGROUND) else ""
    background = EXPERIMENT if run.experiment else background
    start_up = run.manifest.warm.start_up if run.manifest.warm else None
    return Summary(run.app, run.status, run.outcome.label, models, background, start_up, run.identity)


def timeline_key(id_: Id, run: RunRecord) -> bytes:
    return run.created.to_bytes(8) + bytes.fromhex(id_)


def seen_key(start_up: Id, key: Id) -> bytes:
    """Return how the rows begin that say where a process has made a call. Each goes on with a time and a step."""
    return bytes.fromhex(start_up[:32] + key[:32])


def payload_marks(step: Step) -> tuple[bytes, bytes]:
    """Return the keys that identify an erased step in another run: its request, and its request with its answer."""
    return bytes.fromhex(step.key), bytes.fromhex(step.key + step.output)


class Batch(ObjectSource):
    """An object goes in after all that it names. Reads see the transaction's own writes."""

    def __init__(self, txn: Transaction, records: Records) -> None:
        self._txn = txn
        self._records = records

    def read(self, type_: ObjectType, id_: Id) -> bytes:
        return self._records.get(self._txn, type_, id_)

    def step(self, id_: Id) -> Step:
        return self._records.at_hand.get(id_) or super().step(id_)

    def note_ids(self, run: Id) -> list[Id]:
        return [key[32:].hex() for key, _ in self._txn.scan("notes", bytes.fromhex(run))]

    def has(self, id_: Id) -> bool:
        return self._txn.get("ids", bytes.fromhex(id_)) is not None

    def put(self, type_: ObjectType, data: bytes, id_: Id | None = None) -> Id:
        id_ = id_ or object_id(type_, data)
        if not self._records.put(self._txn, type_, id_, data):
            if type_ == "blob":
                self.pin(id_)
        elif type_ == "run":
            self._index_run(id_, decode(data, RunRecord))
        elif type_ == "note":
            self._index_note(id_, decode(data, Note))
        return id_

    def pin(self, id_: Id) -> None:
        """Tell gc that a run in progress may be relying on an object that it did not write."""
        key, time = bytes.fromhex(id_), now()
        if int.from_bytes(self._txn.get("pins", key) or b"") < time - PIN_SLACK:
            self._txn.put("pins", key, time.to_bytes(8))

    def put_part(self, data: bytes) -> bytes:
        """Store a piece of a blob that is too large to hold in memory, and return its serial number."""
        return self._records.put_part(self._txn, data)

    def join_parts(self, id_: Id, parts: Sequence[bytes]) -> None:
        if not self._records.join_parts(self._txn, id_, parts):
            self.pin(id_)

    def trust(self, run: Id) -> None:
        """Let the run's command be launched without asking."""
        self._txn.put("runs", bytes.fromhex(run), TRUSTED)

    def offer_answers(self, run: Id, steps: Iterable[tuple[int, Step]]) -> None:
        """Enter steps in the semantic cache. A failure, an effect or an invented answer serves no other run."""
        for n, step in steps:
            if step.origin == "live" and step.kind != "state" and not (step.failed or step.effect):
                self._txn.put("cache", bytes.fromhex(step.key + run) + n.to_bytes(4))

    def withdraw_answers(self, run: Id, steps: Iterable[tuple[int, Step]]) -> None:
        for n, step in steps:
            self._txn.delete("cache", bytes.fromhex(step.key + run) + n.to_bytes(4))

    def set_deleted(self, run: Id, deleted: bool) -> None:
        """A deleted run is out of the log, and stays in the store until gc."""
        self._txn.set("deleted", bytes.fromhex(run), b"" if deleted else None)

    def was_erased(self, step: Step) -> bool:
        return any(self._txn.get("erased", mark) is not None for mark in payload_marks(step))

    def experiments_on(self, subject: Id) -> list[Id]:
        """Return the experiments that quote a run, a session or a user, oldest first, deleted ones too."""
        return [id_.hex() for _, id_ in self._txn.scan("memo", bytes.fromhex(quoting(subject))) if self.has(id_.hex())]

    def has_erased_from(self, run: RunRecord) -> bool:
        """Return whether this is an experiment that quotes a run which has lost a payload since."""
        quoted = run.experiment.runs if run.experiment else {}
        news = (note for id_, known in quoted.items() for note in self.note_ids(id_) if note not in known)
        return any(erased_by(self.note(note)) for note in news)

    def erase_experiments(self, subject: Id, until: int | None = None) -> None:
        """Delete the experiments that quote a run, or an owner's runs up to a time. The next purge takes them."""
        for id_ in self.experiments_on(subject):
            experiment = self.run(id_).experiment
            if until is None or (experiment and experiment.owners.get(subject, 0) <= until):
                self._erase_experiment(id_)

    def _erase_experiment(self, id_: Id) -> None:
        self.set_deleted(id_, True)
        self.set_fact(UNPURGED + id_, "")
        for name in [name for name, run in self.refs().items() if run == id_]:
            self.drop_ref(name)

    def set_fact(self, key: str, value: str | None) -> None:
        """Store a small fact, such as a remote's address. None deletes it."""
        self._txn.set("meta", key.encode(), None if value is None else value.encode())

    def remember(self, key: str, run: Id) -> None:
        """Note the run that some work made, so that the work need not be done again. gc may still remove it."""
        self._txn.put("memo", digest("key", key.encode()), bytes.fromhex(run))

    def ref(self, name: str) -> Id | None:
        value = self._txn.get("refs", name.encode())
        return value.hex() if value else None

    def move_ref(self, name: str, old: Id | None, new: Id, reason: str) -> None:
        """Move a ref, provided that it is still at `old`."""
        check_ref(name)
        if self.ref(name) != old:
            raise RefusedError(f"{name} has moved since it was read", "look at `tine reflog`, and try again")
        self.require(new)
        self.set_deleted(new, False)
        self._txn.put("refs", name.encode(), bytes.fromhex(new))
        self._txn.append("reflog", encode(RefMove(name, old, new, now(), reason)))

    def point(self, names: Iterable[str | None], run: Id, reason: str) -> None:
        for name in filter(None, names):
            if (old := self.ref(name)) != run:
                self.move_ref(name, old, run, reason)

    def drop_ref(self, name: str) -> None:
        self._txn.delete("refs", name.encode())

    def refs(self) -> dict[str, Id]:
        return {key.decode(errors="replace"): value.hex() for key, value in self._txn.scan("refs")}

    def require(self, run: Id) -> None:
        if self._txn.get("runs", bytes.fromhex(run)) is None:
            raise InputError(f"run {short(run)} is not in the store", "gc may have just removed it")

    def _index_run(self, id_: Id, run: RunRecord) -> None:
        summary = _summary(run, [])
        with suppress(IntegrityError):  # fsck names what is damaged
            if run.base:  # so that a fork costs the same, however long its parent is
                inherited = self._txn.get("timeline", timeline_key(run.base, self.run(run.base)))
                summary.models = decode(inherited or b"", Summary).models
            else:
                summary = summarise(self, run)
            if not run.lineage:
                self._index_background(id_, run)
        self._txn.put("runs", bytes.fromhex(id_))
        self._txn.put("timeline", timeline_key(id_, run), encode(summary))
        for subject in (*run.experiment.runs, *run.experiment.owners) if run.experiment else ():
            self._txn.put("memo", bytes.fromhex(quoting(subject)) + timeline_key(id_, run), bytes.fromhex(id_))

    def _index_background(self, id_: Id, run: RunRecord) -> None:
        if start_up := run.manifest.warm and run.manifest.warm.start_up:
            for n, step in enumerate(self.steps(run), 1):
                if is_lasting(step) or run.manifest.begins == SET_UP:
                    row = seen_key(start_up, step.key) + step.started.to_bytes(8) + n.to_bytes(4)
                    self._txn.put("memo", row, bytes.fromhex(id_))

    def _index_note(self, id_: Id, note: Note) -> None:
        self.require(note.run)
        self._txn.put("notes", bytes.fromhex(note.run + id_))
        if note.kind != ERASURE:
            return
        for experiment in self.experiments_on(note.run):
            if self.has_erased_from(self.run(experiment)):
                self._erase_experiment(experiment)
        gone = set(erased_by(note))
        for n, step in enumerate(self.steps(self.run(note.run)), 1):
            if any(blob in gone for _, blob in step.blobs()):
                self.withdraw_answers(note.run, [(n, step)])
                if n == note.body.get("step"):
                    prompt, exchange = payload_marks(step)
                    self._txn.put("erased", prompt if step.call and step.input in gone else exchange)


def admit(batch: Batch, source: ObjectSource, id_: Id) -> None:
    """Add a run from elsewhere, without what was erased here, and without erasing anything here."""
    run, notes = source.run(id_), source.note_ids(id_)
    if batch.has_erased_from(run):
        return
    if run.base:
        admit(batch, source, run.base)
    withheld: list[Id] = []
    is_new = not batch.has(id_)
    if not is_new:
        erasures = source.erasures(id_)
        notes, unwanted = [note for note in notes if note not in erasures], batch.erased(id_)
    elif run.base:
        unwanted = batch.erased(run.base)
    else:
        withheld = _inherited(batch, source, id_, run)
        unwanted = frozenset(withheld)
    for type_, each in source.own_objects(id_, notes):
        if each not in unwanted and not batch.has(each):
            batch.put(type_, source.read(type_, each), each)
        elif type_ == "blob" and is_new and not run.base:
            batch.pin(each)  # a run in progress may have written it
    if withheld:
        batch.put("note", encode(Note(id_, ERASURE, now(), {"blobs": withheld, "inherited": True})))
    batch.set_deleted(id_, False)


def _inherited(batch: Batch, source: ObjectSource, id_: Id, run: RunRecord) -> list[Id]:
    """Return the blobs to withhold. An erased payload cannot be searched for, so all new blobs after it count."""
    steps, gone = source.steps(run), source.erased(id_, run)
    starts = [n for n, step in enumerate(steps) if batch.was_erased(step) and not gone & {step.input, step.output}]
    if (lineage := run.lineage) and batch.has(lineage.parent) and not source.erasures(id_):
        erased = batch.erased(lineage.parent)
        starts += [n for n, step in enumerate(steps) if erased and (n >= lineage.at - 1 or step.output in erased)]
        starts += [n for n, step in enumerate(steps) if step.input in erased]
    if not starts:
        return []
    later = [(step, role, blob) for step in steps[min(starts) :] for role, blob in step.blobs()]
    blobs = {blob for step, role, blob in later if not (step.call and role in ("request", "response"))}
    blobs |= {blob for role, blob in run.blobs() if role not in ("order", "reads")}
    return sorted(blob for blob in blobs - NO_PAYLOAD if not batch.has(blob))
