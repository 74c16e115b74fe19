"""Waiting, written once for threads and tasks: the engine yields, and `Waiting` sleeps in its caller's way."""

import sys
import threading
from _thread import RLock
from collections.abc import Callable, Generator
from contextlib import suppress
from time import monotonic, sleep
from typing import Any, Generic, TypeVar

from tine.engine import lanes

T = TypeVar("T")
Wait = Generator[None, bool, T]  # It is sent whether another task or thread could make progress meanwhile.

STALL_SECONDS = 2.0
_OF_TRIO = 3  # The waiting task, and the two that trio always runs.
_held = 0.0


def turn_back(seconds: float) -> None:
    """Take a time for which the whole process stood still out of every wait."""
    global _held
    _held += seconds


def until(ready: Callable[[], bool], seconds: float = 0, even_alone: bool = False) -> Wait[bool]:
    """Wait for a condition. Return False after a stall, so that changed code never deadlocks a replay."""
    deadline = monotonic() - _held + seconds + STALL_SECONDS
    while not ready():
        has_company = yield
        if monotonic() - _held > deadline or not (has_company or even_alone):
            return ready()
    return True


def _running_trio() -> Any:
    with suppress(AttributeError, RuntimeError):
        trio: Any = sys.modules.get("trio")
        return trio.lowlevel.current_task() and trio
    return None


class Waiting(Generic[T]):
    """A result that may have to wait for its turn. A thread calls `block()`, and a task awaits it."""

    def __init__(self, wait: Wait[T], lock: RLock | None = None) -> None:
        self._wait, self._lock = wait, lock or RLock()

    def block(self) -> T:
        has_company: Any = None
        while self._advance(has_company):
            has_company = threading.active_count() > 1  # Inside a task, this holds up all other tasks.
            sleep(0.0002)
        return self._result

    def __await__(self) -> Generator[Any, None, T]:
        import asyncio

        has_company: Any = None
        polls = 0
        while self._advance(has_company):
            has_company, polls = False, polls + 1
            seconds, pause = 0 if polls < 50 else 0.001, None
            if lanes.running_task() is not None:
                has_company = threading.active_count() > 1 or len(asyncio.all_tasks()) > 1
                pause = asyncio.sleep(seconds)
            elif trio := _running_trio():
                has_company = threading.active_count() > 1 or trio.lowlevel.current_statistics().tasks_living > _OF_TRIO
                pause = trio.sleep(seconds)
            try:
                yield from pause.__await__() if pause else ()
            except BaseException:
                self._wait.close()
                raise
        return self._result

    def _advance(self, has_company: bool) -> bool:
        try:
            with lanes.locked(self._lock):
                self._wait.send(has_company)
        except StopIteration as done:
            self._result: T = done.value
            return False
        return True
