"""Sleeps, under `time`, asyncio, anyio and trio.

The program's own sleeps keep their recorded order, and a library's only pass time. While all answers come from the
record, a wait during which nothing else could happen is skipped: the timers move on to its end.
"""

import sys
import threading
from collections import defaultdict
from collections.abc import Generator, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from time import monotonic
from typing import Any

from tine.capture import clock, idle
from tine.capture.boundary import Boundary, Function, Patch
from tine.engine import frames, lanes
from tine.engine.reads import Order
from tine.engine.session import Part, Session, current_recorded

Slices = Generator[float, None, None]  # The times to sleep. If it is dropped before its end, the sleep was cancelled.

_SLICE_SECONDS = 0.005
_CUT_OFF = -1
_tallies: ContextVar[tuple[defaultdict[str, float], ...]] = ContextVar("tallies", default=())


@contextmanager
def tally() -> Iterator[Mapping[str, float]]:
    """Add up the seconds that the program's own code sleeps in a block, for each task that the block starts."""
    slept: defaultdict[str, float] = defaultdict(float)
    token = _tallies.set((*_tallies.get(), slept))
    try:
        yield slept
    finally:
        with suppress(ValueError):  # The collector may close an abandoned coroutine in another context.
            _tallies.reset(token)


@dataclass(eq=False)
class _Sleep:
    end: float
    thread: threading.Thread
    loop: Any
    may_be_skipped: bool


class _Sleepers(Part):
    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self.now: set[_Sleep] = set()
        self.unrecorded: dict[_Sleep, tuple[Order, Order]] = {}  # These of the program's own have yet to end.
        self._lengths: set[tuple[str, int]] = set()

    def compare_length(self, session: Session, seconds: float) -> None:
        """Races and time-outs end as they were recorded, which another length of sleep might have changed."""
        microseconds = round(seconds * 1e6)
        if (session.lane.name, microseconds) not in self._lengths:
            self._lengths.add((session.lane.name, microseconds))
            if not session.order("sleep lengths").includes(microseconds):
                session.uncompared("races and time-outs, since the program sleeps for another time than it did")

    def record(self, sleep: _Sleep, place: int) -> None:
        if orders := self.unrecorded.pop(sleep, None):
            orders[0].happened(place)
            orders[1].happened(self.session.sleeps.arrivals())

    def close(self) -> None:
        """A lane without a recorded sleep would take another's, and a watchdog would then wake in its place."""
        for sleep in list(self.unrecorded):
            self.record(sleep, _CUT_OFF)

    def skip_ahead(self, sleep: _Sleep) -> None:
        """Move the timers to the moment at which the next sleep ends or a timer fires."""
        with self.session.locked():
            if not self.session.sleeps.may_skip():
                return
            # A task that sleeps says nothing of the other tasks of its thread.
            blocked = [each for each in self.now if each.loop is None or each.loop is sleep.loop]
            until = min(each.end for each in blocked)
            if sleep.loop:
                until = min(until, idle.next_timer(sleep.loop, sum(each.loop is sleep.loop for each in blocked) - 1))
            if until > clock.timer() and idle.threads_are_idle({each.thread for each in blocked}):
                clock.skip_to(until)


def _slices(seconds: Any, *, is_awaited: bool) -> Slices | None:
    if not (isinstance(seconds, int | float) and 0 < seconds < idle.FOREVER and (session := current_recorded())):
        return None
    frame: Any = sys._getframe(2)
    while frames.package_of(frame) == "anyio" and frame.f_code.co_name == "sleep":
        frame = frame.f_back
    is_own = frames.package_of(frame) == frames.OWN
    if not (is_own or (seconds > _SLICE_SECONDS and session.sleeps.may_skip())):
        return None
    task = lanes.running_task() if is_awaited else None
    loop = task.get_loop() if task else None
    # The timers of trio and gevent cannot be moved.
    may_be_skipped = task is not None if is_awaited else "gevent" not in sys.modules
    sleep = _Sleep(clock.timer() + seconds, threading.current_thread(), loop, may_be_skipped)
    return _in_order(session, sleep, seconds) if is_own else _until_end(session, sleep)


def _until_end(session: Session, sleep: _Sleep, place: int | None = None) -> Slices:
    """Sleep to the end, or until an answer waits for the sleep that has this place."""
    sleepers = session.part(_Sleepers)
    try:
        if sleep.may_be_skipped:
            with session.locked():
                sleepers.now.add(sleep)
        while True:
            yield min(max(sleep.end - clock.timer(), 0), _SLICE_SECONDS)
            if clock.timer() >= sleep.end or (place is not None and session.sleeps.is_due(place)):
                break
            if sleep.may_be_skipped:
                sleepers.skip_ahead(sleep)
    finally:
        with session.locked():
            sleepers.now.discard(sleep)


def _in_order(session: Session, sleep: _Sleep, seconds: float) -> Slices:
    order, place = session.order("sleep"), _CUT_OFF
    expected, real_end = order.expected(), monotonic() + seconds
    seen, sleepers = session.order("sleep arrivals"), session.part(_Sleepers)
    sleepers.unrecorded[sleep] = order, seen
    sleepers.compare_length(session, seconds)
    try:
        if expected is None or expected == _CUT_OFF:
            yield seconds
        else:
            yield from _until_end(session, sleep, expected)
            while session.sleeps.is_early(expected, seen.expected() or 0, real_end):
                yield _SLICE_SECONDS
        with session.locked():
            place = session.sleeps.ended
            session.sleeps.ended += 1
        for slept in _tallies.get():
            slept[session.lane.name] += seconds
    finally:
        sleepers.record(sleep, place)


def _blocking(original: Function) -> Function:
    def sleep(*arguments: Any, **options: Any) -> None:  # gevent's takes other arguments.
        slices = _slices(arguments[0], is_awaited=False) if arguments else None
        if slices is None:
            original(*arguments, **options)
            return
        with closing(slices):
            for part in slices:
                original(part, *arguments[1:], **options)

    return sleep


def _awaited(original: Function) -> Function:
    async def sleep(*arguments: Any, **options: Any) -> Any:
        slices = _slices(arguments[0], is_awaited=True) if arguments else None
        if slices is None:
            return await original(*arguments, **options)
        with closing(slices):
            for part in slices:
                await original(part)
        return arguments[1] if len(arguments) > 1 else options.get("result")

    return sleep


BOUNDARIES = [
    Boundary("order", "time", lambda module: [Patch(module, "sleep", _blocking)]),
    *(Boundary("order", name, lambda module: [Patch(module, "sleep", _awaited)]) for name in ("asyncio.tasks", "trio")),
]
