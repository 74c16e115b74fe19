"""Tells how long nothing can happen in this process but the end of a sleep. In doubt, that is no time at all."""

import os
import signal
import sys
import threading
from collections.abc import Collection
from types import FrameType
from typing import Any

FOREVER = float("inf")
_getpid = os.getpid

# A thread that stands in one of these, with no time-out, goes on only if another thread wakes it.
_WAITS = {
    ("threading", "wait"),
    ("threading", "join"),
    ("threading", "_wait_for_tstate_lock"),
    ("threading", "_shutdown"),
    ("selectors", "select"),
    ("concurrent.futures.thread", "_worker"),
    ("tine.sandbox", "serve"),
}


def threads_are_idle(sleeping: Collection[threading.Thread]) -> bool:
    """Return whether all threads but the sleeping ones wait for another, with no alarm set."""
    if signal.getitimer(signal.ITIMER_REAL)[0] or not _all_wait(sleeping):
        return False
    try:  # Only the kernel knows of native threads, and of a thread that was woken and has yet to run.
        others = set(os.listdir("/proc/self/task")) - {str(thread.native_id) for thread in sleeping}
        if threading.main_thread().native_id != _getpid():  # The real main thread sleeps while another stands in.
            others.discard(str(_getpid()))
        return all(map(_is_asleep, others)) and _all_wait(sleeping)
    except OSError:
        return threading.active_count() == 1


def next_timer(loop: Any, sleeps: int) -> float:
    """Return when an asyncio loop has something to do, on its clock. Its first `sleeps` timers do not count."""
    try:
        if loop._ready or loop._selector.select(0):
            return 0
        timers: list[float] = sorted(timer.when() for timer in loop._scheduled if not timer.cancelled())
    except AttributeError:
        return 0
    return timers[sleeps] if sleeps < len(timers) else FOREVER


def _all_wait(sleeping: Collection[threading.Thread]) -> bool:
    known = {thread.ident for thread in sleeping}
    return all(_waits(frame) for ident, frame in sys._current_frames().items() if ident not in known)


def _waits(frame: FrameType) -> bool:
    place = frame.f_globals.get("__name__"), frame.f_code.co_name
    return place in _WAITS and frame.f_locals.get("timeout") in (None, -1)


def _is_asleep(task: str) -> bool:
    with open(f"/proc/self/task/{task}/stat", "rb") as file:
        return file.read().rpartition(b") ")[2].startswith(b"S")
