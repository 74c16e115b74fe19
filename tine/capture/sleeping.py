"""The sleeps of the program's own code, under `time`, asyncio, anyio and trio. A library's sleeps only pass time."""

import sys
from collections.abc import Generator
from contextlib import closing
from time import monotonic
from typing import Any

from tine.capture.boundary import Boundary, Function, Patch
from tine.engine import frames
from tine.engine.session import Session, current_recorded

_SLICE_SECONDS = 0.005
_CUT_OFF = -1


def _sleeper(seconds: Any) -> Session | None:
    if not (isinstance(seconds, int | float) and seconds > 0 and (session := current_recorded())):
        return None
    frame: Any = sys._getframe(2)
    while frames.package_of(frame) == "anyio" and frame.f_code.co_name == "sleep":
        frame = frame.f_back
    return session if frames.package_of(frame) == frames.OWN else None


def _slices(session: Session, seconds: float) -> Generator[float, None, None]:
    """Yield the times to sleep. If the generator is dropped before its end, the sleep was cancelled."""
    order, place = session.order("sleep"), _CUT_OFF
    expected, deadline = order.expected(), monotonic() + seconds
    seen = session.order("sleep arrivals")
    try:
        if expected in (None, _CUT_OFF):
            yield seconds
        else:
            while (left := deadline - monotonic()) > 0:
                yield min(left, _SLICE_SECONDS)
                if session.sleeps.is_due(expected or 0):
                    break
            while session.sleeps.is_early(expected or 0, seen.expected() or 0, deadline):
                yield _SLICE_SECONDS
        with session.locked():
            place = session.sleeps.ended
            session.sleeps.ended += 1
    finally:
        order.happened(place)
        seen.happened(session.sleeps.arrivals())


def _blocking(original: Function) -> Function:
    def sleep(*arguments: Any, **options: Any) -> None:  # gevent's takes other arguments.
        session = _sleeper(arguments[0]) if arguments else None
        if session is None:
            original(*arguments, **options)
            return
        for part in _slices(session, arguments[0]):
            original(part, *arguments[1:], **options)

    return sleep


def _awaited(original: Function) -> Function:
    async def sleep(*arguments: Any, **options: Any) -> Any:
        session = _sleeper(arguments[0]) if arguments else None
        if session is None:
            return await original(*arguments, **options)
        result = None
        with closing(_slices(session, arguments[0])) as slices:
            for part in slices:
                result = await original(part, *arguments[1:], **options)
        return result

    return sleep


BOUNDARIES = [
    Boundary("order", "time", lambda module: [Patch(module, "sleep", _blocking)]),
    *(Boundary("order", name, lambda module: [Patch(module, "sleep", _awaited)]) for name in ("asyncio.tasks", "trio")),
]
