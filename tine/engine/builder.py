"""Folds a journal into a run. The same code seals a run that ended well and one whose process was killed."""

import signal
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import msgspec
from msgspec.structs import replace

from tine.engine import events as e
from tine.engine.recorder import answered
from tine.errors import TineError
from tine.objects.codec import encode
from tine.objects.ids import Id, ObjectType, blob_id, object_id
from tine.objects.model import KEPT, RESUMED, Gap, Identity, Manifest, Note, Outcome, RunRecord, Status, Step
from tine.objects.reads import Reads, decode_reads, encode_reads
from tine.objects.root import execution_root
from tine.store.journal import Journal, JournalFile
from tine.store.store import Batch, Store


@dataclass(frozen=True)
class BuiltStep:
    id: Id
    step: Step
    kept: int | None  # Its number in the recorded run, if it is that run's own step.


class RunBuilder:
    def __init__(self, journal: Journal) -> None:
        self.begun: e.Begun | None = None
        self.enforcement: str | None = None  # It stays None if no program attached.
        self.stopped: e.Stopped | None = None
        self.doubt: e.Stopped | None = None
        self.raised: e.Raised | None = None
        self.exit_code: int | None = None
        self.paused: str | None = None
        self.continued = False
        self.loosened: list[e.Loosened] = []
        self.drawn: list[e.Drew] = []
        self.identity: Identity | None = None
        self.uncompared: list[str] = []
        self.gaps: list[Gap] = []
        self.gaps_of_machine: list[Gap] = []  # Those of `gaps` that come from what is installed.
        self.notes: list[str] = []
        self.applied_edits: set[int] = set()
        self.blobs: dict[Id, bytes] = {}  # The store does not have these yet.
        self.first: Callable[[Batch], None] = lambda batch: None  # It is committed with the run.
        self._held: list[tuple[ObjectType, Id, bytes]] = []
        self._facts: dict[str, Any] = {}
        self._told_by: dict[tuple[str, str], int] = {}
        self.reads: Reads = defaultdict(list)
        self._streams = {"stdin": bytearray(), "stdout": bytearray()}
        self._done: dict[int, e.Done] = {}
        self._open: dict[int, e.Opened] = {}
        self._chunks: dict[int, list[bytes]] = defaultdict(list)
        self._arrivals: list[int] = []
        self._endings: dict[str, bytes] = {}
        self._app: str | None = None
        for event in e.events(journal):
            self._fold(event)
        if journal.lost_a_frame and not any(gap.boundary == "recorder" for gap in self.gaps):
            self.gaps.append(Gap("recorder", "recording stopped: a write failed", "record it again", needs_world=True))
        self._new_steps = [self._interrupt(opened) for opened in self._open.values()]
        # Kept steps stay in their recorded order, and new ones follow in the order in which they began.
        began = [slot for slot in dict.fromkeys([*self._arrivals, *sorted(self._done)]) if slot in self._done]
        self._slots = sorted(began, key=lambda slot: (self._done[slot].kept is None, self._done[slot].kept or 0))
        self.entries = [BuiltStep(done.id, done.step, done.kept) for done in map(self._done.__getitem__, self._slots)]
        if self.paused is not None:
            self.exit_code, self.raised = None, e.Raised(f"paused: {self.paused}", "")
        self.outcome = Outcome(
            self.exit_code,
            self._blob(bytes(self._streams["stdout"])),
            self.raised and self._blob(self.raised.exception.encode()),
            self.raised and self._blob(self.raised.traceback.encode()),
            *(self._blob(self._endings.get(part, b"")) for part in ("label", "result")),
        )
        self.root = execution_root((entry.step for entry in self.entries), self.outcome)

    @property
    def status(self) -> Status:
        if self.paused is not None:
            return "paused"
        killed = self.exit_code is None or self.exit_code < 0 or self.exit_code == 128 + signal.SIGINT
        if killed or self.stopped:
            return "interrupted"
        return "complete" if self.exit_code == 0 else "failed"

    @property
    def went_live(self) -> bool:
        new = (entry.step for entry in self.entries if not entry.kept)
        return self.continued or any(step.origin == "live" or (step.simulator and not step.source) for step in new)

    @property
    def is_a_run(self) -> bool:
        """A resume that stopped within the record is none: it knows of fewer effects, and could repeat the rest."""
        lineage = self.begun and self.begun.header.lineage
        return self.begun is not None and (self.continued or not (lineage and lineage.resumed))

    @property
    def manifest(self) -> Manifest:
        return msgspec.convert(self._facts | {"stdin": self._blob(bytes(self._streams["stdin"]))}, Manifest)

    def amend(self, facts: dict[str, Any]) -> None:
        """Replace fields of the manifest with what the launcher knows better than the program."""
        self._facts |= facts

    def seal(self, store: Store, move_head: bool = True) -> Id:
        """Store the run. Sealing the same journal again gives the same run."""
        begun = self.begun
        assert begun
        run = self._record(begun.header)

        def write(batch: Batch) -> Id:
            self.first(batch)
            for type_, id_, data in self._held:
                batch.put(type_, data, id_)
            for id_, data in self.blobs.items():
                batch.put("blob", data, id_)
            for step in self._new_steps:
                batch.put("step", step)
            id_ = batch.put("run", encode(run))
            batch.trust(id_)
            if run.lineage and run.lineage.resumed:
                batch.put("note", encode(Note(run.lineage.parent, RESUMED, run.created, {"as": id_})))
            batch.offer_answers(id_, [(n, entry.step) for n, entry in enumerate(self.entries, 1) if not entry.kept])
            batch.point(["HEAD" if move_head and begun.moves_head else None, begun.name], id_, begun.reason)
            return id_

        return store.write(write)

    def _record(self, header: RunRecord) -> RunRecord:
        numbers = {slot: n for n, slot in enumerate(self._slots, 1)}
        order = [numbers[slot] for slot in self._arrivals if slot in numbers]
        kept = [entry.kept for entry in self.entries if entry.kept]
        renumbered = kept if kept and kept[-1] != len(kept) else ()
        gaps = list(self.gaps)
        if self.enforcement is None:
            remedy = "record a Python 3.11+ program, or any other with --proxy"
            gaps.append(Gap("process", "no Python program was seen, so nothing was captured", remedy, needs_world=True))
        return replace(
            header,
            status=self.status,
            manifest=self.manifest,
            steps=[entry.id for entry in self.entries],
            order=None if order == sorted(order) else self._blob(encode(order)),
            reads=self._blob(encode_reads(self.reads)) if self.reads else None,
            outcome=self.outcome,
            root=self.root,
            gaps=gaps,
            links=header.links | {KEPT + name: id_ for name, id_ in self._facts.get("kept", {}).items()},
            app=header.app or self._app,
            identity=self.identity | header.identity if self.identity else header.identity,
            lineage=header.lineage and replace(header.lineage, at=len(kept) + 1, kept=renumbered),
        )

    def _blob(self, data: bytes) -> Id | None:
        return self._keep(data) if data else None

    def _keep(self, data: bytes) -> Id:
        self.blobs[id_ := blob_id(data)] = data
        return id_

    def _interrupt(self, opened: e.Opened) -> bytes:
        chunks = self._chunks[opened.slot]
        response = replace(opened.response, chunks=[len(chunk) for chunk in chunks[:-1]])
        for blob in (*opened.blobs, encode(response)):
            self._keep(blob)
        step = answered(opened.step, response, self.blobs[self._keep(b"".join(chunks))])
        self._done[opened.slot] = e.Done(opened.slot, object_id("step", encode(step)), step)
        return encode(step)

    def _describe(self, name: str, value: Any, process: int) -> None:
        """A replay must find what the run first found, and a later process finds what the run has changed."""

        def is_first(key: str) -> bool:
            return self._told_by.setdefault((name, key), process) == process

        if isinstance(value, dict):
            self._facts[name] = self._facts.get(name, {}) | {key: value[key] for key in filter(is_first, value)}
        elif is_first(""):
            self._facts[name] = value

    def _fold(self, event: e.Event) -> None:
        match event:
            case e.Begun():
                self.begun = event
                self._facts = msgspec.to_builtins(event.header.manifest)
            case e.Attached(enforcement):
                self.enforcement = enforcement
            case e.Facts(fields, process):
                for name, value in fields.items():
                    self._describe(name, value, process)
            case e.Read(encoded):
                for queue, values in decode_reads(encoded).items():
                    self.reads[queue] += values
            case e.Streamed(stream, data, from_start):
                self._streams[stream][0 if from_start else len(self._streams[stream]) :] = data
            case e.Opened(slot):
                self._open[slot] = event
            case e.Held(objects):
                self._held += objects
            case e.Arrived(slot, chunk):
                self._arrivals.append(slot)
                self._chunks[slot] += [chunk] if chunk else []
            case e.Done(slot):
                self._done[slot] = event
                self._open.pop(slot, None)
                self._chunks.pop(slot, None)
            case e.Missed(gap, of_machine):
                self.gaps.append(gap)
                if of_machine:
                    self.gaps_of_machine.append(gap)
            case e.Noted(text):
                self.notes.append(text)
            case e.Stopped():
                self.stopped = self.stopped or event
            case e.Doubted(stop):
                self.doubt = self.doubt or stop
            case e.Raised():
                self.raised = event
            case e.Edited(edits):
                self.applied_edits.update(edits)
            case e.Ended(part, data):
                self._endings[part] = data
            case e.Named(app):
                self._app = app
            case e.Identified(identity):
                self.identity = (self.identity or Identity()) | identity
            case e.Drew():
                self.drawn.append(event)
            case e.Loosened():
                self.loosened.append(event)
            case e.Uncompared(what):
                self.uncompared.append(what)
            case e.Suspended(reason):
                self.paused = reason
            case e.Continued():
                self.continued = True
            case e.Exited(code) if self.exit_code is None:  # A run that ends before its process reports that itself.
                self.exit_code = code
                if code == -signal.SIGSYS and self.enforcement:
                    reason = "blocked a connection that native code made, which tine does not capture"
                    self.stopped = self.stopped or e.Stopped("diverged", reason, len(self._done) + 1)


def recover(store: Store) -> None:
    """Seal the runs whose processes all died. A store that cannot be written is left as it is."""
    for journal in JournalFile.abandoned(store.journals):
        try:
            builder = RunBuilder(journal)
            if builder.begun and builder.is_a_run:
                head = store.ref("HEAD")
                builder.seal(store, move_head=head is None or store.run(head).created < builder.begun.header.created)
            journal.discard()
        except TineError:
            journal.close()
