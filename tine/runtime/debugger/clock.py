"""Stops the program's timers while someone looks at it, so that no time-out and none of tine's patience runs out.

The recorded clock needs none of this. It is for the real timers, by which asyncio, threads and the engine wait.
"""

import _thread
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from tine.capture import boundary
from tine.capture.boundary import Boundary, Function, Patch
from tine.engine import lanes

OF_DEBUGGER = lanes.Suppression()  # A debugger's own threads run under this, and their time goes on.

_GLANCE_SECONDS = 0.02
_monotonic_ns = time.monotonic_ns
_lock = _thread.allocate_lock()
_holders = 0
_alarm = 0.0, 0.0
_state: tuple[int, int | None] = 0, None  # The nanoseconds of all earlier pauses, and when this one began.


@contextmanager
def paused() -> Iterator[None]:
    global _holders, _state, _alarm
    with _lock:
        _holders += 1
        if _holders == 1:
            _state, _alarm = (_state[0], _monotonic_ns()), signal.setitimer(signal.ITIMER_REAL, 0)
    try:
        yield
    finally:
        with _lock:
            _holders -= 1
            if not _holders:
                _state = _lost(), None
                signal.setitimer(signal.ITIMER_REAL, *_alarm)


def _lost() -> int:
    """Return the nanoseconds that have not passed for the program."""
    earlier, since = _state
    return earlier if since is None else earlier + _monotonic_ns() - since


def _timer(per_unit: float, original: Function) -> Function:
    def timer() -> Any:
        lost = 0 if lanes.suppression() is OF_DEBUGGER else _state[0] if lanes.is_onlooker() else _lost()
        return original() - (lost / per_unit if per_unit > 1 else lost)

    return timer


def _patiently(wait: Callable[[float], bool], seconds: float) -> bool:
    """Wait until `wait` succeeds, or until that much time has passed for the program."""
    began, left = _monotonic_ns() - _lost(), seconds
    while not wait(left):
        left = float(seconds) - (_monotonic_ns() - _lost() - began) / 1e9
        if left <= 0 or lanes.is_onlooker() or lanes.suppression() is OF_DEBUGGER:
            return False
        left = left if _state[1] is None else _GLANCE_SECONDS
    return True


class _Waiter:
    """The lock on which a `Condition` waits, and so an `Event`, a `Queue` and a `Future`."""

    def __init__(self) -> None:
        self._lock = _thread.allocate_lock()
        self.release = self._lock.release

    def acquire(self, blocking: bool = True, timeout: float = -1) -> bool:
        if timeout > 0:
            return _patiently(partial(self._lock.acquire, blocking), timeout)
        return self._lock.acquire(blocking, timeout)


def _allocate_lock() -> Any:
    return _Waiter() if sys._getframe(1).f_code.co_name == "wait" else _thread.allocate_lock()


def _sleep(original: Function) -> Function:
    def sleep(seconds: float, /) -> None:
        _patiently(original, seconds)

    return sleep


def _join(original: Function) -> Function:
    def join(thread: threading.Thread, timeout: float | None = None) -> None:
        if timeout is None or timeout <= 0:
            original(thread, timeout)
        else:
            _patiently(lambda seconds: original(thread, seconds) or not thread.is_alive(), timeout)

    return join


def _patches(time: Any) -> list[Patch]:
    timers = ("monotonic", "perf_counter")
    return [
        *(Patch(time, name, partial(_timer, 1e9)) for name in timers),
        *(Patch(time, f"{name}_ns", partial(_timer, 1)) for name in timers),
        Patch(time, "sleep", _sleep),
        Patch(threading.Thread, "join", _join),
    ]


def install() -> None:
    real = time.monotonic
    boundary.install([Boundary("clock", "time", _patches)])
    vars(threading)["_allocate_lock"] = _allocate_lock
    for name, module in list(sys.modules.items()):  # Patches pass over tine's own modules.
        if name.startswith("tine.") and vars(module).get("monotonic") is real:
            vars(module)["monotonic"] = time.monotonic
