"""Awaiting a replay or a rerun. It runs on a thread, and cancelling the task that waits ends its program."""

import threading
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar, copy_context
from typing import TypeVar

T = TypeVar("T")


class Cancellation:
    """The ways to end the programs that one awaited call has started."""

    def __init__(self) -> None:
        self._lock, self._is_cancelled = threading.Lock(), False
        self._endings: list[Callable[[], object]] = []

    def add(self, end: Callable[[], object]) -> None:
        with self._lock:
            self._endings.append(end)
            if self._is_cancelled:
                end()

    def cancel(self) -> None:
        with self._lock:
            self._is_cancelled = True
            for end in self._endings:
                end()


CURRENT: ContextVar[Cancellation | None] = ContextVar("cancellation", default=None)


async def cancellable(work: Callable[[], T]) -> T:
    """Do the work on a thread. A cancelled call returns only when its program has ended and its steps are stored."""
    import asyncio
    from concurrent.futures import ThreadPoolExecutor

    cancellation, context = Cancellation(), copy_context()
    context.run(CURRENT.set, cancellation)
    # The loop's own threads are few, and a long rerun would keep its look-ups of host names waiting.
    thread = ThreadPoolExecutor(1, "tine")
    future = asyncio.wrap_future(thread.submit(context.run, work))
    thread.shutdown(wait=False)
    try:
        await asyncio.wait([future])
    except asyncio.CancelledError:
        cancellation.cancel()
        while not future.done():
            with suppress(asyncio.CancelledError):
                await asyncio.wait([future])
        future.exception()  # How a killed program ended is no news, and asyncio would log it.
        raise
    return future.result()
