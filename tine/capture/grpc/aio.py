"""gRPC's calls under asyncio. The real call is made with bytes, and a task reads it into a call of tine's."""

import sys
import weakref
from collections.abc import AsyncIterable, AsyncIterator, Callable, Generator, Iterator
from contextlib import suppress
from functools import cache, partial
from time import time
from typing import Any

from tine.capture.boundary import Function, Patch, require
from tine.capture.grpc.blocking import start_core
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
from tine.capture.work import adrive
from tine.engine import lanes
from tine.engine.session import Session, current_unless_first_rules

_KINDS = ("UnaryUnaryCall", "UnaryStreamCall", "StreamUnaryCall", "StreamStreamCall")
_targets: dict[int, str] = {}  # The key is the id of a channel's compiled part, which is all that a call is given.


def _aio() -> Any:
    return sys.modules["grpc.aio"]


class _Call:
    def __init__(self, rpc: Rpc, deadline: float | None, channel: Any, events: AsyncIterator[Any], loop: Any) -> None:
        import asyncio

        self._rpc, self._status, self._deadline, self._channel = rpc, rpc.status, deadline, channel
        self._messages: asyncio.Queue[Any] = asyncio.Queue()
        self._has_headers, self._is_over = asyncio.Event(), asyncio.Event()
        self._is_cancelled, self._answer = False, None
        self._has_begun = asyncio.Event()
        self._conversation: Conversation | None = None
        self._sending: Any = None  # This task takes the requests from the program's iterator.
        self._has_sent_all = False
        self._task = loop.create_task(self._read_all(events))
        self._task.add_done_callback(self._ended)

    def converse(self, conversation: Conversation, requests: Any) -> None:
        """Without `requests`, the program is to `write` them."""
        self._conversation = conversation
        if requests is not None:
            self._sending = self._task.get_loop().create_task(self._send_requests(requests))

    async def _send_requests(self, requests: Any) -> None:
        import asyncio

        with suppress(asyncio.InvalidStateError, ConnectionError):
            async for said in _said_by(requests):
                await self._say(*said)

    async def _say(self, verb: str, *request: Any) -> None:
        assert self._conversation
        await self._has_begun.wait()
        await adrive(self._conversation.say(verb, *request))

    async def _read_all(self, events: AsyncIterator[Any]) -> None:
        try:
            async for event in events:
                self._has_begun.set()
                for message in self._rpc.take(event):
                    self._answer = message
                    self._messages.put_nowait(message)
                if self._status.headers is not None:
                    self._has_headers.set()
                await self._rpc.until_asked()
            self._status.code = self._status.code or "OK"
        except (StatusError, ConnectionError) as error:
            self._rpc.fail(error)

    def _ended(self, task: Any) -> None:
        if not self._status.code:
            self._rpc.cancel()
        self._messages.put_nowait(_aio().EOF)
        for event in (self._has_begun, self._has_headers, self._is_over):
            event.set()

    async def _finished(self) -> Any:
        await self._is_over.wait()
        return self._status

    def _raise_for_status(self) -> None:
        self._task.result()  # It raises if the call was cancelled.
        if (status := self._status).code != "OK":
            code, headers, trailers = sys.modules["grpc"].StatusCode[status.code], status.headers, status.trailers
            raise _aio().AioRpcError(code, _metadata(headers), _metadata(trailers), status.details, status.debug)

    async def _unless_cancelled(self, waiting: Any) -> Any:
        try:
            return await waiting
        except BaseException:
            self.cancel()
            raise

    async def _result(self) -> Any:
        await self._unless_cancelled(self._finished())
        self._raise_for_status()
        return self._answer

    def __await__(self) -> Generator[Any, None, Any]:
        return self._result().__await__()

    async def read(self) -> Any:
        message = await self._unless_cancelled(self._messages.get())
        if message is _aio().EOF:
            self._messages.put_nowait(message)
            self._raise_for_status()
        return message

    async def __aiter__(self) -> AsyncIterator[Any]:
        while (message := await self.read()) is not _aio().EOF:
            yield message

    async def write(self, request: Any) -> None:
        import asyncio

        self._check_is_written_to()
        if self._has_sent_all:
            raise asyncio.InvalidStateError('RPC is half closed after calling "done_writing".')
        await self._say(SEND, request)

    async def done_writing(self) -> None:
        self._check_is_written_to()
        if not self._has_sent_all:
            self._has_sent_all = True
            await self._say(END)

    def _check_is_written_to(self) -> None:
        if self._sending or not self._conversation:
            raise _aio().UsageError("this call was given its requests as an iterator")

    async def wait_for_connection(self) -> None:
        await self._has_headers.wait()
        if self.done() and self._answer is None:
            self._raise_for_status()

    async def initial_metadata(self) -> Any:
        await self._has_headers.wait()
        return _metadata(self._status.headers)

    async def trailing_metadata(self) -> Any:
        return _metadata((await self._finished()).trailers)

    async def code(self) -> Any:
        return sys.modules["grpc"].StatusCode[(await self._finished()).code]

    async def details(self) -> Any:
        return (await self._finished()).details

    async def debug_error_string(self) -> Any:
        return (await self._finished()).debug

    def time_remaining(self) -> float | None:
        return None if self._deadline is None else max(self._deadline - time(), 0)

    def done(self) -> bool:
        return self._is_cancelled or self._is_over.is_set()

    def cancelled(self) -> bool:
        return self._is_cancelled

    def cancel(self) -> bool:
        if self.done() or not self._task.cancel():
            return False
        self._is_cancelled = True
        if self._sending:
            self._sending.cancel()
        return True

    def add_done_callback(self, callback: Callable[[Any], object]) -> None:
        self._task.add_done_callback(lambda _: callback(self))


@cache
def _as_grpcs(kind: str) -> Any:
    return type(kind, (_Call, getattr(_aio(), kind)), {})


def _metadata(stored: Any) -> Any:
    return _aio().Metadata(*map(tuple, stored or ()))


async def _live(rpc: Rpc, start: Callable[[], Any], streams: bool) -> AsyncIterator[Any]:
    real, debug = start(), None
    try:
        yield SENT
        yield {META: {"headers": pairs(await real.initial_metadata())}}
        try:
            if streams:
                async for data in real:
                    for event in rpc.paced(rpc.event(data)):
                        yield event
            else:
                for event in rpc.paced(rpc.event(await real)):
                    yield event
        except _aio().AioRpcError as error:
            debug = error.debug_error_string()
        for event in rpc.paced(ending(await real.code(), await real.details(), debug, await real.trailing_metadata())):
            yield event
    finally:
        real.cancel()


async def _said_by(requests: Any) -> AsyncIterator[tuple[Any, ...]]:
    try:
        if isinstance(requests, AsyncIterable):
            async for request in requests:
                yield SEND, request
        else:
            for request in requests:
                yield SEND, request
    except Exception:
        sys.modules["logging"].getLogger("grpc.aio._call").warning("The iterator of requests raised", exc_info=True)
        yield (ABORT,)
    else:
        yield (END,)


def _with_bytes(arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    """Return a call's arguments without its ways to write and read a message."""
    return (*arguments[:6], None, None, *arguments[8:])


def _calling(kind: str, original: Function) -> Function:
    sends_many, streams = kind.startswith("Stream"), kind.endswith("StreamCall")

    def converse(session: Session, rpc: Rpc, requests: Any, arguments: tuple[Any, ...]) -> Any:
        import asyncio

        deadline, metadata, _, _, channel, _, _, _, loop, *_ = arguments
        outgoing: asyncio.Queue[bytes | str] = asyncio.Queue()
        conversation = Conversation(session, rpc, metadata, outgoing.put_nowait)

        async def passed_on() -> AsyncIterator[Any]:
            while not is_last(message := await outgoing.get()):
                yield message

        def go_live() -> Any:
            conversation.has_real_call = True
            return original(passed_on(), *_with_bytes(arguments))

        async def events() -> AsyncIterator[Any]:
            step = rpc.step(current_unless_first_rules() or session, None, metadata)
            try:
                async for event in step.aiterate(partial(_live, rpc, go_live, streams)):
                    yield event
            finally:
                outgoing.put_nowait(END)  # The real call is over, and its task still waits for a request.

        call = _as_grpcs(kind)(rpc, deadline, channel, events(), loop)
        call.converse(conversation, requests)
        return call

    def call(request: Any, *arguments: Any) -> Any:
        if (session := current_unless_first_rules()) is None:
            return original(request, *arguments)
        deadline, metadata, _, _, channel, method, serialize, deserialize, loop, *_ = arguments
        rpc = Rpc(_targets.get(id(channel), ""), method.decode(), serialize, deserialize)
        if not rpc.target:
            session.guard("a gRPC channel that is older than tine's patches", gap=VIA)
            return original(request, *arguments)
        if sends_many and (request is None or (streams and not can_be_held(request))):
            return converse(session, rpc, request, arguments)
        single = [] if sends_many else rpc.written([request])  # The program may change it before the task runs.

        async def events() -> AsyncIterator[Any]:
            if isinstance(request, AsyncIterable):
                requests = [data async for each in request for data in rpc.written([each])]
            else:
                requests = single or rpc.written(request)
            start = partial(original, iter(requests) if sends_many else requests[0], *_with_bytes(arguments))
            step = rpc.step(current_unless_first_rules() or session, requests, metadata)
            async for event in step.aiterate(partial(_live, rpc, start, streams)):
                yield event

        return _as_grpcs(kind)(rpc, deadline, channel, events(), loop)

    return call


def _new_channel(original: Function) -> Function:
    def __init__(channel: Any, target: str, *arguments: Any, **options: Any) -> None:
        start_core(target)
        with lanes.suppress_capture(lanes.suppression() or lanes.LIVE_CALL):  # It may start the thread that polls.
            original(channel, target, *arguments, **options)
        _targets[id(channel._channel)] = target
        weakref.finalize(channel, _targets.pop, id(channel._channel), None)

    return __init__


def _is_served(session: Session | None) -> bool:
    return session is not None and session.set_up().is_deferred


def _get_state(original: Function) -> Function:
    def get_state(channel: Any, try_to_connect: bool = False) -> Any:
        return (
            sys.modules["grpc"].ChannelConnectivity.READY
            if _is_served(current_unless_first_rules())
            else original(channel, try_to_connect)
        )

    return get_state


def patches(aio: Any) -> Iterator[Patch]:
    require(aio, "_channel.Channel._channel", "_call.UnaryUnaryCall(response_deserializer)")
    # Interceptors make their calls by these names too, so what they add to a request is compared.
    for module in (aio._channel, aio._interceptor):
        yield from (Patch(module, kind, partial(_calling, kind)) for kind in _KINDS)
    yield Patch(aio._channel.Channel, "__init__", _new_channel)
    yield Patch(aio._channel.Channel, "get_state", _get_state)
