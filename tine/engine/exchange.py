"""A call in progress, as an interceptor sees it. It reports on a `Live` one, and hands a `Served` one over."""

import re
from _thread import RLock
from collections.abc import Callable
from dataclasses import replace as with_fields
from typing import NoReturn

from msgspec.structs import replace

from tine.engine import lanes
from tine.engine.call import Reply
from tine.engine.events import Arrived, Verdict
from tine.engine.failures import failure_of
from tine.engine.ordering import Sequencer
from tine.engine.recorder import Pending, Recorder
from tine.engine.waiting import Wait, Waiting, until
from tine.objects.exchange import Failure, Headers, Request, Response, header, split
from tine.objects.model import CANCELLED, INTERRUPTED, NOT_PERFORMED, Origin, Step
from tine.privacy.credentials import StreamScrubber

_SMALL_BODY = 1 << 16
_STREAMED = re.compile("event-stream|ndjson|jsonl")
RETURNED = Response(200)  # The head of a result that is no HTTP response.


class Live:
    """A call that is really made. Send `request` and `body`, which a fork may have edited, inside `sending()`.

    Each report is on disk before the program sees what it reports.
    """

    def __init__(
        self,
        lock: RLock,
        recorder: Recorder,
        pending: Pending,
        done: Callable[[Reply, Step], None],
        *,
        needs_answer: bool,
    ) -> None:
        call = pending.call
        self._needs_answer = needs_answer  # `done` must get a model's answer whole, however long it is.
        self.request, self.body = call.outgoing
        self.kind = call.kind
        self._lock, self._recorder, self._pending, self._done = lock, recorder, pending, done
        self._is_open, self._is_handed_over = True, False
        self._response = Response()
        self._body = recorder.body()
        self._missing: int | None = None  # The bytes that content-length still promises.
        self._scrubber: StreamScrubber | None = None
        self._suppression = lanes.LIVE_CALL
        if call.kind in ("tool", "retrieval") and not call.boundary:
            read_only_tool = None if call.effect else (call.name, pending.lane)
            self._suppression = lanes.Suppression(live=True, read_only_tool=read_only_tool)
        if call.effect:
            recorder.checkpoint(pending, self._response)

    def respond(self, response: Response) -> None:
        """Report the head of the response."""
        with lanes.locked(self._lock):
            self._response = response
            self._missing = response.length(self.request.method)
            is_model = self._pending.call.provider is not None
            if not (is_model and self._needs_answer):
                self._body.may_spill(response, self._pending.call.provider)
            if self._missing is None or self._missing > _SMALL_BODY:
                self._recorder.checkpoint(self._pending, response)
                # A sign-in's answer is scrubbed by field, and a compressed one after decoding, and personal data
                # may be split between events. All three need the body whole, so its chunks stay out of the journal.
                credentials = self._recorder.credentials
                is_stream = _STREAMED.search(header(response.headers, "content-type")) or is_model
                if is_stream and not (header(response.headers, "content-encoding") or credentials.redactor):
                    self._scrubber = StreamScrubber(credentials, search_fields=not is_model)
            self._arrived(b"")

    def feed(self, chunk: bytes) -> None:
        """Report a chunk of the body."""
        with lanes.locked(self._lock):
            self._body.add(chunk)
            if self._missing is not None:
                self._missing -= len(chunk)
            self._arrived(chunk)

    def relay(self, chunk: bytes) -> bytes:
        """Report a chunk, or with b"" the end, and return it."""
        if chunk:
            self.feed(chunk)
        else:
            self.end()
        return chunk

    def deliver(self, body: bytes) -> None:
        """Report the whole of a result that is no HTTP response."""
        with lanes.locked(self._lock):
            self._body.add(body)
            self._finish(replace(RETURNED, headers=self._response.headers))

    def annotate(self, headers: Headers) -> None:
        """Add headers to the result or the failure of such a call."""
        self._response = replace(self._response, headers=[*self._response.headers, *headers])

    def hand_over(self) -> None:
        """Report that the program has the start of such a result. It takes its turn now, and `deliver` comes later."""
        with lanes.locked(self._lock):
            self._recorder.append(Arrived(self._pending.slot))
            self._is_handed_over = True

    def withdraw(self) -> None:
        """Report that the call was not made after all."""
        self._finish(Response(failure=Failure(NOT_PERFORMED, "tine did not perform it")), "simulated")

    def end(self) -> None:
        """Report the end of the body."""
        self._finish(self._response)

    def close(self) -> None:
        """Report that the program will read no further."""
        if self._response.status:
            self._finish(replace(self._response, partial=self._missing != 0))
        else:
            self._finish(Response(failure=Failure(CANCELLED)))

    def sending(self, head: Response | None = None) -> lanes.suppress_capture:
        """Wrap the real call and each real read. It reports a failure, and keeps lower layers from recording again."""

        def report(error: BaseException) -> None:
            if self._is_open:
                with lanes.locked(self._lock):
                    failure = failure_of(error, self._recorder.credentials.text)
                    self._finish(replace(head or self._response, failure=failure))

        return lanes.suppress_capture(self._suppression, report)

    def _arrived(self, chunk: bytes) -> None:
        if self._is_open:
            self._recorder.append(Arrived(self._pending.slot, self._scrubber.feed(chunk) if self._scrubber else b""))
            if self._missing == 0:
                self.end()

    def _finish(self, response: Response, origin: Origin = "live") -> None:
        with lanes.locked(self._lock):
            if self._is_open:
                self._is_open = False
                self._suppression.over = self._suppression is not lanes.LIVE_CALL
                if not self._is_handed_over:
                    self._recorder.append(Arrived(self._pending.slot))
                reply = self._reply(response, origin)
                self._done(reply, self._recorder.commit(self._pending, reply))

    def _reply(self, response: Response, origin: Origin) -> Reply:
        return self._body.take(response, origin)


class Rehearsal(Live):
    """A call that is made on a scratch copy of its database."""

    nearest: Reply | None = None  # The answer of the most similar recorded call.
    takes_nearest = False  # The interceptor sets this if it reports that answer, and not the copy's.
    replaced: tuple[bytes, bytes] | None = None  # The arguments and the result of the recorded call that it replaces.

    def _reply(self, response: Response, origin: Origin) -> Reply:
        reply = super()._reply(response, "simulated")
        if self.nearest and self.takes_nearest:
            return with_fields(reply, source=self.nearest.source, made_up=self.nearest.made_up)
        return reply


class Unrecorded(Live):
    """Telemetry in a live run. It goes out, and is no part of the run."""

    def __init__(self, request: Request, body: bytes) -> None:
        self.request, self.body = request, body
        self._lock, self._is_open, self._response, self._suppression = RLock(), False, Response(), lanes.LIVE_CALL

    def respond(self, response: Response) -> None:
        pass

    def feed(self, chunk: bytes) -> None:
        pass


class Served:
    """A call whose answer is at hand. The head and each chunk wait for their recorded turn.

    `kept` is its number in the recorded run, if it is that run's own step. `stop` ends the program at a step.
    `is_busy` tells whether a live call is under way.
    """

    def __init__(
        self,
        lock: RLock,
        recorder: Recorder,
        sequencer: Sequencer,
        reply: Reply,
        *,
        slot: int,
        kept: int | None,
        done: Callable[[], None],
        stop: Callable[[int | None, Verdict, str, str], NoReturn],
        is_busy: Callable[[], bool],
    ) -> None:
        self.response, self.is_kept = reply.response, kept is not None
        self._lock, self._recorder, self._sequencer = lock, recorder, sequencer
        self._slot, self._kept, self._done, self._stop, self._is_busy = slot, kept, done, stop, is_busy
        self._unread = split(reply.body, self.response.chunks)[::-1]
        self._is_open = True

    def head(self) -> Waiting[Failure | None]:
        """Wait for the head. Give what to raise in place of a response, if anything."""
        return Waiting(self._head(), self._lock)

    def chunk(self) -> Waiting[bytes | Failure]:
        """Give the next chunk, b"" at the end, or what to raise."""
        return Waiting(self._chunk(), self._lock)

    def whole(self) -> Waiting[bytes | Failure]:
        """Give what `Live.deliver` was given, in one turn, or what to raise."""
        return Waiting(self._whole(), self._lock)

    def close(self) -> Waiting[None]:
        """Say that the program will read no further."""
        return Waiting(self._close(), self._lock)

    @property
    def is_due(self) -> bool:
        """Whether the head or the next chunk would be given at once."""
        return self._sequencer.is_due(self._kept)

    def peek(self) -> bytes | Failure:
        """Return the whole answer, ahead of its turn."""
        failure = self.response.failure
        return failure if failure and not self.response.status else b"".join(reversed(self._unread))

    def drop(self) -> None:
        """Close without waiting, as a finalizer or a cancelled task must."""
        with lanes.locked(self._lock):
            if self._is_open:
                self._is_open = False
                self._sequencer.skip_to_end(self._kept)
                self._pass_turn()
                self._done()

    def refuse(self, reason: str, hint: str) -> NoReturn:
        """Stop the program, because it cannot be given this answer."""
        self._stop(self._kept, "refused", reason, hint)

    def _head(self) -> Wait[Failure | None]:
        if not self.response.status:
            return (yield from self._ending())
        yield from self._take_turn()
        yield from self._close_if_whole()
        return None

    def _chunk(self) -> Wait[bytes | Failure]:
        if not self._unread:
            return (yield from self._ending()) or b""
        yield from self._take_turn()
        chunk = self._unread.pop()
        yield from self._close_if_whole()
        return chunk

    def _whole(self) -> Wait[bytes | Failure]:
        body, self._unread = b"".join(reversed(self._unread)), []
        return (yield from self._ending()) or body

    def _close(self) -> Wait[None]:
        if self._is_open:
            yield from self._wait(self._sequencer.wait_for_end(self._kept))
            self.drop()

    def _wait(self, wait: Wait[object]) -> Wait[None]:
        try:
            yield from wait
        except GeneratorExit:  # The task was cancelled.
            self.drop()
            raise

    def _take_turn(self) -> Wait[None]:
        yield from self._wait(self._sequencer.wait_for_turn(self._kept))
        self._pass_turn()

    def _pass_turn(self) -> None:
        self._sequencer.pass_turn(self._kept)
        self._recorder.append(Arrived(self._slot))

    def _close_if_whole(self) -> Wait[None]:
        """A live call with a known length ends with its last byte, and the program need never close it."""
        has_length = self.response.length("GET") is not None
        if has_length and not (self._unread or self.response.partial or self.response.failure):
            yield from self._close()

    def _until_idle(self) -> Wait[None]:
        """A program may hold a stream open around its other calls, and live ones take longer than the recording did."""
        while (yield from until(self._is_busy, self._sequencer.seconds(self._kept), even_alone=True)):
            yield

    def _ending(self) -> Wait[Failure | None]:
        failure = self.response.failure
        if failure and failure.type == CANCELLED:
            yield from self._wait(self._until_idle())
            self._stop(self._kept, "diverged", "the recording cancelled this call, and the code now waits for it", "")
        if failure and failure.type == INTERRUPTED:
            self._stop(self._kept, "needs-rerun", "the recording was interrupted during this step", "")
        if self.response.partial:
            self._stop(self._kept, "diverged", "the code reads more of this answer than it did when recorded", "")
        yield from self._close()
        return failure
