"""gRPC's blocking calls. The real call is made with bytes, and the program holds a call of tine's."""

import copy
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache, partial
from queue import SimpleQueue
from time import monotonic
from typing import Any

from tine import sandbox
from tine.capture.boundary import Function, Patch, require
from tine.capture.grpc.conversation import ABORT, END, SEND, Conversation, is_last
from tine.capture.grpc.rpc import (
    META,
    SENT,
    VIA,
    Rpc,
    StatusError,
    can_be_held,
    ending,
    pairs,
)
from tine.capture.work import drive
from tine.engine import lanes
from tine.engine.session import Session, current_unless_first_rules

_OPTIONS = ("timeout", "metadata", "credentials", "wait_for_ready", "compression")
_first_channel: list[Any] = []  # It is never used, and keeps gRPC's threads alive.


def _grpc() -> Any:
    return sys.modules["grpc"]


def _live(rpc: Rpc, start: Callable[[], Any], streams: bool, started: list[Any]) -> Iterator[Any]:
    """It does not refer to its `_Call`, so that a call which the program drops is cancelled at once."""
    started.append(real := start())
    try:
        yield SENT
        yield {META: {"headers": pairs(real.initial_metadata())}}
        debug = None
        try:
            for data in real if streams else [real.result()]:
                yield from rpc.paced(rpc.event(data))
        except (_grpc().RpcError, _grpc().FutureCancelledError):
            debug = real.debug_error_string()
        yield from rpc.paced(ending(real.code(), real.details(), debug, real.trailing_metadata()))
    finally:
        real.cancel()


class _Call:
    """A call in progress. Its events are read only when the program asks for something that they tell."""

    def __init__(self, rpc: Rpc, timeout: float | None) -> None:
        self._rpc, self._status = rpc, rpc.status
        self._deadline = None if timeout is None else monotonic() + timeout
        self._messages: deque[Any] = deque()
        self._callbacks: list[Callable[[], object]] = []
        self._lock = threading.RLock()
        self._started: list[Any] = []  # It holds the real call, if there is one.
        self._is_over = self._is_cancelled = False

    def send(
        self, session: Session, requests: list[bytes] | None, metadata: Any, start: Callable[[], Any], streams: bool
    ) -> None:
        self._events = self._rpc.step(session, requests, metadata).iterate(
            partial(_live, self._rpc, start, streams, self._started)
        )
        self._read_until(lambda: False, most=1)

    def _read_until(self, is_enough: Callable[[], object], most: int = sys.maxsize) -> None:
        with self._lock:
            for _ in range(most):
                # The step must end with its last event, since the program need not ask again.
                if self._is_over or (is_enough() and not self._status.code):
                    break
                try:
                    self._messages += self._rpc.take(next(self._events))
                    self._rpc.until_asked().block()
                except StopIteration:
                    self._status.code = self._status.code or "OK"
                    self._end()
                except (StatusError, ConnectionError) as error:
                    self._rpc.fail(error)
                    self._end()

    def _end(self) -> None:
        self._is_over = True
        while self._callbacks:
            self._callbacks.pop(0)()

    def _finished(self) -> Any:
        self._read_until(lambda: False)
        return self._status

    def __iter__(self) -> "_Call":
        return self

    def __next__(self) -> Any:
        self._read_until(lambda: self._messages)
        if self._messages:
            return self._messages.popleft()
        raise self.exception() or StopIteration

    next = __next__

    def initial_metadata(self) -> Any:
        self._read_until(lambda: self._status.headers is not None)
        return _metadata(self._status.headers)

    def trailing_metadata(self) -> Any:
        return _metadata(self._finished().trailers)

    def code(self) -> Any:
        return _grpc().StatusCode[self._finished().code]

    def details(self) -> Any:
        return self._finished().details

    def debug_error_string(self) -> Any:
        return self._finished().debug

    def time_remaining(self) -> float | None:
        return None if self._deadline is None else max(self._deadline - monotonic(), 0)

    def is_active(self) -> bool:
        return not self._is_over

    running = is_active

    def done(self) -> bool:
        return self._is_over

    def cancelled(self) -> bool:
        return self._is_cancelled

    def cancel(self) -> bool:
        if self._is_over:
            return False
        self._is_cancelled = True
        for real in self._started:
            real.cancel()  # Another thread may be waiting for it.
        with self._lock:
            self._events.close()
            self._messages.clear()
            self._rpc.cancel()
            self._end()
        return True

    def add_callback(self, callback: Callable[[], object]) -> bool:
        self._callbacks += [] if self._is_over else [callback]
        return not self._is_over

    def add_done_callback(self, fn: Callable[[Any], object]) -> None:
        if not self.add_callback(partial(fn, self)):
            fn(self)

    def exception(self, timeout: float | None = None) -> Any:
        status, channel = self._finished(), _grpc()._channel
        if status.code == "OK":
            return None
        state = channel._RPCState((), self.initial_metadata(), self.trailing_metadata(), self.code(), status.details)
        state.debug_error_string = status.debug
        return channel._InactiveRpcError(state)

    def traceback(self, timeout: float | None = None) -> None:
        """The error has not been raised yet, and so has none."""

    def result(self, timeout: float | None = None) -> Any:
        if error := self.exception():
            raise error
        return self._messages[0] if self._messages else None


class _Future(_Call):
    """A call whose one answer is read by a thread, so that it ends without being asked for."""

    def read_in_background(self) -> None:
        import concurrent.futures

        self._reading: concurrent.futures.Future[Any] = concurrent.futures.Future()

        def read() -> None:
            try:
                self._finished()
            finally:
                self._reading.set_result(None)

        threading.Thread(target=read, daemon=True).start()

    def exception(self, timeout: float | None = None) -> Any:
        if timeout is not None:
            try:
                self._reading.result(timeout)
            except TimeoutError:
                raise _grpc().FutureTimeoutError from None
        if self._is_cancelled:
            raise _grpc().FutureCancelledError
        return super().exception()

    def result(self, timeout: float | None = None) -> Any:
        self.exception(timeout)
        return super().result()


@cache
def _as_grpcs(cls: type) -> Any:
    return type(cls.__name__, (cls, _grpc().Call, _grpc().Future), {})


def _metadata(stored: Any) -> tuple[Any, ...]:
    return tuple(_grpc()._cython.cygrpc._Metadatum(*pair) for pair in stored or ())


def _invoking(form: str, sends_many: bool, start: Function, original: Function) -> Function:
    """`form` is the method's name, or "stream" for a call with many answers. `start` begins one without waiting."""

    def invoke(method: Any, *arguments: Any, **named: Any) -> Any:
        if (session := current_unless_first_rules()) is None:
            return original(method, *arguments, **named)
        options = (
            dict(zip(("request_iterator" if sends_many else "request", *_OPTIONS), arguments, strict=False)) | named
        )
        request = options.pop("request_iterator" if sends_many else "request")
        rpc = Rpc(
            method._target.decode(), method._method.decode(), method._request_serializer, method._response_deserializer
        )
        if rpc.is_telemetry and form == "__call__":
            return _export(session, rpc, partial(original, method, *arguments, **named))
        raw = copy.copy(method)
        raw._request_serializer = raw._response_deserializer = None
        call = _as_grpcs(_Future if form == "future" else _Call)(rpc, options.get("timeout"))
        if form == "stream" and sends_many and not can_be_held(request):
            return _converse(session, call, rpc, request, partial(start, raw, **options), options.get("metadata"))
        requests = rpc.written(request if sends_many else [request])
        sending = partial(start, raw, iter(requests) if sends_many else requests[0], **options)
        call.send(session, requests, options.get("metadata"), sending, form == "stream")
        if form == "future":
            call.read_in_background()
        return call.result() if form == "__call__" else (call.result(), call) if form == "with_call" else call

    return invoke


def _converse(session: Session, call: _Call, rpc: Rpc, requests: Any, start: Function, metadata: Any) -> _Call:
    """As in gRPC, a thread takes the requests from the program's iterator."""
    outgoing: SimpleQueue[bytes | str] = SimpleQueue()
    conversation = Conversation(session, rpc, metadata, outgoing.put)

    def passed_on() -> Iterator[Any]:
        while not is_last(message := outgoing.get()):
            yield message

    def go_live() -> Any:
        conversation.has_real_call = True
        return start(passed_on())

    def send_requests() -> None:
        verb = SEND
        with suppress(sys.modules["asyncio"].InvalidStateError, ConnectionError):
            while verb == SEND:
                verb, *request = _next_of(requests)
                drive(conversation.say(verb, *request))
        outgoing.put(ABORT)  # The real call has ended, or has had its last request. This frees gRPC's own thread.

    call.send(session, None, metadata, go_live, streams=True)
    threading.Thread(target=send_requests, daemon=True).start()
    return call


def _next_of(requests: Iterator[Any]) -> tuple[Any, ...]:
    try:
        return SEND, next(requests)
    except StopIteration:
        return (END,)
    except Exception:
        sys.modules["logging"].getLogger("grpc._channel").exception("Exception iterating requests!")
        return (ABORT,)


def _export(session: Session, rpc: Rpc, real: Callable[[], Any]) -> Any:
    """As over HTTP, traces go out in a recording, are dropped in a replay, and are no step."""
    session.describe("housekeeping", "telemetry", f"{VIA} {rpc.target}{rpc.method}")
    if session.set_up().is_deferred:
        return rpc.take(b"")[0]
    with lanes.suppress_capture(lanes.LIVE_CALL):
        return real()


def _subscribe(original: Function) -> Function:
    def subscribe(channel: Any, callback: Any, try_to_connect: Any = None) -> None:
        if (session := current_unless_first_rules()) and session.set_up().is_deferred:
            callback(_grpc().ChannelConnectivity.READY)
        else:
            with lanes.suppress_capture(lanes.LIVE_CALL if session else lanes.suppression()):
                original(channel, callback, try_to_connect)

    return subscribe


def start_core(target: str) -> None:
    """gRPC connects from threads that its first channel starts. In a rerun, those must not be confined."""
    if sandbox.has_broker() and current_unless_first_rules() and not _first_channel:
        _first_channel.append(sandbox.unconfined(partial(_grpc()._cython.cygrpc.Channel, target.encode(), (), None)))


def _new_channel(original: Function) -> Function:
    def __init__(channel: Any, target: str, *arguments: Any, **options: Any) -> None:
        start_core(target)
        original(channel, target, *arguments, **options)

    return __init__


def patches(channel: Any) -> Iterator[Patch]:
    used = ("_target", "_method", "_request_serializer", "_response_deserializer")
    require(channel, "_RPCState", "_InactiveRpcError", "cygrpc._Metadatum")
    require(channel, *(f"_UnaryUnaryMultiCallable.{name}" for name in used))
    for cls, sends_many in ((channel._UnaryUnaryMultiCallable, False), (channel._StreamUnaryMultiCallable, True)):
        for form in ("__call__", "with_call", "future"):
            yield Patch(cls, form, partial(_invoking, form, sends_many, cls.future))
    for name in ("_UnaryStreamMultiCallable", "_SingleThreadedUnaryStreamMultiCallable", "_StreamStreamMultiCallable"):
        cls = getattr(channel, name)
        yield Patch(cls, "__call__", partial(_invoking, "stream", name.startswith("_Stream"), cls.__call__))
    yield Patch(channel.Channel, "__init__", _new_channel)
    yield Patch(channel.Channel, "subscribe", _subscribe)
