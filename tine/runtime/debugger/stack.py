"""The frames that a person would call the program's stack, across the tasks and threads that libraries start."""

import gc
import sys
import threading
from collections.abc import Iterator
from traceback import walk_stack, walk_tb
from types import FrameType, GeneratorType
from typing import Any

from tine.engine import frames, lanes
from tine.engine.lanes import Lane

Stack = list[tuple[FrameType, int]]  # Each frame has its line, and the outermost comes first.

_PLUMBING = ("tine.capture", "tine.engine", "tine.runtime")


def running(innermost: FrameType) -> Stack:
    return [*walk_stack(innermost)][::-1]


def of_lane(lane: Lane | None, innermost: FrameType) -> Stack:
    """Return the running frames. The tasks and threads that started this one stand in as its callers."""
    stack = running(innermost)
    task, thread = lanes.running_task(), threading.get_ident()
    first = getattr(task and task.get_coro(), "cr_frame", None)
    cut = next((n for n, (frame, _) in enumerate(stack) if frame is first), 0)
    around_loop, stack = stack[:cut], stack[cut:]
    while lane:
        if (waiting := lane.weak_task and lane.weak_task()) and waiting is not task:
            stack = [*_awaiting(waiting.get_coro()), *stack]
        if lane.started_in != thread and (top := sys._current_frames().get(thread := lane.started_in)):
            around_loop = running(top)
        lane = lane.parent
    return shown([*dict.fromkeys([*around_loop, *stack])])


def of_error(error: BaseException) -> Stack:
    return shown([*walk_tb(error.__traceback__)])


def is_own(frame: FrameType) -> bool:
    return frames.package_of(frame) == frames.OWN


def is_plumbing(frame: FrameType) -> bool:
    name = str(frame.f_globals.get("__name__"))
    return name.startswith(_PLUMBING) or (name == "__main__" and not is_own(frame))


def serves_tine(frame: FrameType) -> bool:
    """Return whether the running frame is tine's, or is of Python's own library and was called by tine."""
    while frames.package_of(frame) in sys.stdlib_module_names and frame.f_back:
        frame = frame.f_back
    return bool(lanes.suppression()) or frames.package_of(frame) == "tine"


def focus(stack: Stack) -> int:
    """Return the place of the program's innermost frame. A native agent may have none, and then its loop is shown."""
    return max((n for n, (frame, _) in enumerate(stack) if is_own(frame)), default=len(stack) - 1)


def shown(stack: Stack) -> Stack:
    """Keep the program's own frames, and those of the libraries that the innermost of them has called."""
    last = max((n for n, (frame, _) in enumerate(stack) if is_own(frame)), default=-1)
    return [each for n, each in enumerate(stack) if is_own(each[0]) or (n > last and not is_plumbing(each[0]))] or stack


def _awaiting(awaited: Any) -> Iterator[tuple[FrameType, int]]:
    while awaited is not None:
        if type(awaited).__name__ in ("async_generator_asend", "coroutine_wrapper"):  # No attribute leads on.
            awaited = gc.get_referents(awaited)[0]
        kind = "gi" if isinstance(awaited, GeneratorType) else "ag" if hasattr(awaited, "ag_frame") else "cr"
        if frame := getattr(awaited, f"{kind}_frame", None):
            yield frame, frame.f_lineno
        awaited = getattr(awaited, "gi_yieldfrom" if kind == "gi" else f"{kind}_await", None)
