"""Writes what a session sees: steps to the store as they happen, and all else to the journal."""

import os
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from msgspec.structs import replace

from tine.engine import lanes
from tine.engine.call import Call, Reply
from tine.engine.events import (
    INTERLEAVED,
    RACED,
    Arrived,
    Done,
    Event,
    Facts,
    Held,
    Loosened,
    Missed,
    Noted,
    Opened,
    Read,
    Streamed,
    append_event,
)
from tine.engine.lanes import Lane
from tine.engine.reads import RecordedReads
from tine.engine.spill import LiveBody
from tine.errors import TineError
from tine.objects.codec import encode, escape_surrogates
from tine.objects.exchange import Failure, Response, decoded
from tine.objects.ids import Id, ObjectType, blob_id, object_id
from tine.objects.model import INTERRUPTED, Gap, ModelCall, Step, Usage
from tine.objects.reads import QueueName, encode_reads
from tine.privacy.credentials import Credentials, StreamScrubber
from tine.providers import provider_of
from tine.providers.base import Answer
from tine.providers.billing import billed
from tine.store.journal import Journal
from tine.store.store import Batch, now

Write = Callable[[Callable[[Batch], None]], object]  # It commits a transaction.
Field = Literal[
    "appended", "arguments", "before", "begins", "code", "command", "dotenv", "files", "folder", "harness", "hash_seed",
    "carried", "declared", "found", "housekeeping", "kept", "launch", "layout", "looked_up",
    "made", "native", "packages", "plugins", "python", "redact", "redacted", "stdin_ended",
    "surroundings", "terminals", "timezone", "unsettled", "variables", "warm",
]  # fmt: skip

_INLINE_BYTES = 4096
_MAX_HELD_BYTES = 1 << 20
_perf_counter_ns, _getpid = time.perf_counter_ns, os.getpid
_OF_PRINTING = Loosened(None, INTERLEAVED), Loosened(None, RACED)
_warned: set[str] = set()


def warn(why: str) -> None:
    """Log a warning once for each process, however many runs it goes on to lose."""
    import logging

    if not _warned:
        _warned.add(why)
        with lanes.suppress_capture():
            logging.getLogger("tine").warning("tine cannot record, and the program goes on without it: %s", why)


@dataclass
class Pending:
    """A step that has begun."""

    slot: int
    call: Call
    lane: Lane
    step: Step  # It has no answer yet.
    clock: int
    stored: bool = False


def answered(step: Step, response: Response, body: bytes, answer: Answer | None = None) -> Step:
    """Return the step with its answer, and with what a model's answer says of its usage and its tool calls."""
    call = step.call
    if call and (provider := provider_of(call.api)):
        answer = answer or provider.read_answer(decoded(response.headers, body))
        names = [escape_surrogates(tool.name) for tool in answer.tool_calls]
        usage = Usage(0, 0) if step.origin == "edited" else answer.usage
        if usage.output_tokens and not answer.finish and (response.partial or response.failure):
            usage = billed(usage, unpriced="the rest of a stream")
        call = replace(
            call, answered_by=answer.model and escape_surrogates(answer.model), tool_calls=names, usage=usage
        )
        error = "provider error" if answer.error and response.status < 400 else None  # A 200 can carry an error.
    else:
        error = None
    error = response.failure.type if response.failure else error
    ids = {"response": blob_id(encode(response)), "output": blob_id(body)}
    return replace(step, status=response.status, error=error, call=call, **ids)


class Recorder:
    """Without `write`, as in a cached replay, it writes only the journal."""

    def __init__(self, journal: Journal, write: Write | None, credentials: Credentials, reads: RecordedReads) -> None:
        self._journal, self._write, self.credentials, self.reads = journal, write, credentials, reads
        self._slots = self._first_slot = 0
        self._is_worker = False
        self._said: set[object] = set()
        self._facts: dict[str, Any] = {}
        self._sensitive: dict[tuple[Field, str], Callable[[], Any]] = {}
        self._revision = credentials.known.revision
        self._counted: Counter[str] = Counter()
        self._streams: dict[Literal["stdin", "stdout"], tuple[StreamScrubber, bytearray]] = {}
        self._last_kept: Callable[[], bytes] | None = None
        self._held: list[tuple[ObjectType, Id, bytes]] = []
        self._room = 0  # The journal can hold this many more bytes of objects.
        self.broken = False
        self.arrivals = 0  # The program has had this many beginnings, heads, chunks and ends of steps.

    def begin_process(self, *, is_first: bool, is_worker: bool) -> None:
        """A later process numbers its steps apart from the others. What a worker prints is not kept."""
        self._slots = self._first_slot = 0 if is_first else ((_getpid() << 16) + _perf_counter_ns() % (1 << 16)) << 24
        self._is_worker = is_worker

    def commit_at_the_end(self) -> None:
        """Keep a short run's objects in the journal until it is sealed, since each commit waits for the disk."""
        self._room = _MAX_HELD_BYTES

    def append(self, event: Event, durable: bool = False) -> None:
        if self._is_worker and (isinstance(event, Streamed) or event in _OF_PRINTING):
            return
        self.arrivals += isinstance(event, Arrived) and event.slot > 0
        try:
            append_event(self._journal, event, durable)
        except OSError as error:
            self._break(error.strerror or str(error))

    def note(self, text: str) -> None:
        self.append_once(text, Noted(escape_surrogates(self.credentials.text(text))))

    def gap(self, gap: Gap, of_machine: bool = False) -> None:
        gap = replace(gap, detail=escape_surrogates(self.credentials.text(gap.detail)))
        identity = gap if of_machine else (gap.boundary, gap.site, gap.needs_world, gap.hides_changes)
        self.append_once(identity, Missed(gap, of_machine))

    def describe(self, field: Field, value: Any, key: str = "") -> None:
        """Set a field of the manifest, or with a key one entry of it.

        A function is called for the value, and again whenever a credential is learned, since it may have held that.
        """
        if self.broken:  # The value may name a blob that was not stored.
            return
        if callable(value):
            self._sensitive[field, key] = value
            value = value()
        if key and self.credentials.redactor and field not in ("code", "kept", "variables", "dotenv"):
            key = self.credentials.text(key)  # The key is a path.
        if key:
            self._facts.setdefault(field, {})[escape_surrogates(key)] = value
        else:
            self._facts[field] = value

    def stream(self, name: Literal["stdin", "stdout"], data: bytes) -> None:
        if name not in self._streams:
            self._streams[name] = StreamScrubber(self.credentials), bytearray()
        scrubber, recorded = self._streams[name]
        if clean := scrubber.feed(data):
            self.flush()  # What was printed must follow from what is recorded, also after a kill.
            recorded += clean
            self.append(Streamed(name, clean))

    def rewrite(self, name: Literal["stdin", "stdout"], change: Callable[[bytes], bytes]) -> bool:
        """Change all that a stream has held so far. Return whether that made a difference."""
        recorded = self._streams[name][1] if name in self._streams else bytearray()
        changed = change(bytes(recorded))
        if changed == recorded:
            return False
        recorded[:] = changed
        self.append(Streamed(name, changed, from_start=True))
        return True

    def body(self) -> LiveBody:
        return LiveBody(self.credentials, self._transact, self.gap)

    def blob(self, data: bytes) -> Id:
        return self.blobs(data)[0]

    def blobs(self, *contents: bytes) -> list[Id]:
        ids = [*map(blob_id, contents)]
        self._put(*(("blob", id_, data) for id_, data in zip(ids, contents, strict=True)))
        return ids

    def begin(self, call: Call, lane: Lane, site: str | None) -> Pending:
        model_call = ModelCall(call.provider.api, call.model) if call.provider else None
        ids = blob_id(encode(call.request)), blob_id(call.body), blob_id(b""), blob_id(b"")
        step = Step(call.kind, call.name, call.key, *ids, lane=lane.name, parents=sorted(lane.tips), effect=call.effect)
        step = replace(step, site=site, started=now(), call=model_call, boundary=call.boundary)
        return Pending(self.next_slot(), call, lane, step, _perf_counter_ns())

    def set_delta_base(self, read_input: Callable[[], bytes]) -> None:
        """Let the first new request of a rerun be stored as a delta of the last one that it kept."""
        self._last_kept = read_input

    @property
    def has_steps(self) -> bool:
        return self._slots > self._first_slot

    def next_slot(self) -> int:
        self._slots += 1
        self.append(Arrived(self._slots))
        return self._slots

    def checkpoint(self, pending: Pending, response: Response) -> None:
        """Make sure that from here on a kill leaves the step in the run, as interrupted."""
        call = pending.call
        inline = [encode(call.request), call.body] if len(call.body) < _INLINE_BYTES else []
        if self.broken or not (inline or self._put(*self._request_blobs(pending))):
            return
        self.flush()
        head = replace(response, failure=Failure(INTERRUPTED))
        head = self.credentials.response(head, b"", False)[0] if head.headers else head
        self.append(Opened(pending.slot, pending.step, head, inline), durable=call.effect and not response.status)

    def commit(self, pending: Pending, reply: Reply) -> Step:
        response, body = reply.response, reply.body
        is_new = reply.origin == "live" or (pending.call.copy and not reply.source)
        # An approval was scrubbed before it was signed.
        if is_new and (pending.call.kind != "approval" or response.failure):
            response, body = self.credentials.response(response, body, not pending.call.provider, pending.call.name)
        duration = (_perf_counter_ns() - pending.clock) // 1000
        step = answered(
            replace(pending.step, duration=duration, origin=reply.origin, source=reply.source, made_up=reply.made_up),
            response,
            body,
            reply.answer,
        )
        step = replace(step, output=reply.stored or step.output, simulator=reply.simulator)
        if step.call and reply.usage:
            step = replace(step, call=replace(step.call, usage=reply.usage))
        id_ = object_id("step", data := encode(step))
        objects = self._request_blobs(pending)
        objects.append(("blob", step.response, encode(response)))
        objects += [] if reply.stored else [("blob", step.output, body)]
        if self._put(*objects, ("step", id_, data)):
            self.flush()
            self.append(Done(pending.slot, id_, step), durable=step.effect and step.origin == "live")
            pending.lane.finished(id_, frozenset(step.parents))
        return step

    def flush(self) -> None:
        if self._revision != self.credentials.known.revision:
            self._scrub_again()
        if (redactor := self.credentials.redactor) and redactor.counts != self._counted:
            self._counted = redactor.counts.copy()
            self.describe("redacted", dict(self._counted))
        if self._facts:
            facts, self._facts = self._facts, {}
            self.append(Facts(facts, self._first_slot))
        if reads := self.reads.drain():
            self.append(Read(encode_reads({self._without_paths(name): values for name, values in reads.items()})))

    def close(self) -> None:
        rest = [Streamed(name, scrubber.flush()) for name, (scrubber, _) in self._streams.items()]
        self.flush()
        for event in rest:
            self.append(event)
        self._held.clear()  # No step follows, and a service's finished runs stay in memory until a full collection.
        if (redactor := self.credentials.redactor) and redactor.bound:
            self.note("the program's own redacted values were compared as placeholders: a change in one would not show")

    def abandon(self) -> None:
        """Let go of the journal. A forked child does this, since it must not hold its parent's journal locked."""
        self._journal.close()

    def _without_paths(self, name: QueueName) -> QueueName:
        lane, reader, kind = name
        names_a_path = self.credentials.redactor and kind.startswith(("file ", "order listing "))
        return (lane, reader, self.credentials.text(kind)) if names_a_path else name

    def _scrub_again(self) -> None:
        for (field, key), scrubbed in list(self._sensitive.items()):
            self.describe(field, scrubbed, key)
        for name in self._streams:
            self.rewrite(name, self.credentials.scrub)
        self._revision = self.credentials.known.revision

    def _request_blobs(self, pending: Pending) -> list[tuple[ObjectType, Id, bytes]]:
        stored, pending.stored = pending.stored, True
        step, call = pending.step, pending.call
        return [] if stored else [("blob", step.request, encode(call.request)), ("blob", step.input, call.body)]

    def _put(self, *objects: tuple[ObjectType, Id, bytes]) -> bool:
        def put(batch: Batch) -> None:
            for type_, id_, data in objects:
                batch.put(type_, data, id_)

        self._room -= sum(len(data) for _, _, data in objects)
        if objects and self._room > 0 and not self.broken:
            self._held += objects
            self.append(Held(objects))
            return not self.broken
        if objects and self._held:  # An object goes in after all that it names.
            objects, self._held = (*self._held, *objects), []
        if objects and self._write and self._last_kept:
            kept, self._last_kept = self._last_kept(), None
            objects = (("blob", blob_id(kept), kept), *objects)
        return self._transact(put) if objects else not self.broken

    def _transact(self, work: Callable[[Batch], None]) -> bool:
        try:
            if self._write and not self.broken:
                self._write(work)
        except TineError as error:
            self._break(error.message)
        return not self.broken

    def append_once(self, identity: object, event: Event) -> None:
        if identity not in self._said:
            self._said.add(identity)
            self.append(event)

    def _break(self, why: str) -> None:
        """Stop recording. The program goes on, since a recorder must not take down what it records."""
        if not self.broken:
            self.broken = True
            warn(why)
            self.gap(Gap("recorder", f"recording stopped: {why}", "record it again", needs_world=True))
