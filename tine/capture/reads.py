"""A read of the clock or of chance, which is real in a recording and recorded in a replay."""

import sys
from collections.abc import Callable

from tine.engine import frames
from tine.engine.session import current_answered

LOADING = " loading"
NEW_VALUE = "it draws a time or a random value that the recording does not hold"

# These read on behalf of whoever called them, as in `Field(default_factory=uuid4)`.
_LOOK_THROUGH = ("uuid", "random", "secrets", "pydantic", "pydantic_core", "dataclasses", "timeit")
# These time their own waiting, which differs in every run and shows in no request.
_PLUMBING = frozenset(
    {"asyncio", "threading", "concurrent", "queue", "selectors", "anyio", "trio", "httpcore", "httpcore2"}
)
# This only saves a look at the stack, so a Python that lacks it is taken to be always importing.
_imports_under_way = getattr(sys.modules.get("_frozen_importlib"), "_module_locks", True)


def reader() -> str:
    """Return the library that is reading, or `frames.OWN`."""
    return frames.caller(*_LOOK_THROUGH)


def is_read_by_plumbing() -> bool:
    """Tell at one look the reads that an event loop makes at every turn. They are never recorded."""
    frame = sys._getframe(1).f_back
    return frame is not None and frames.package_of(frame) in ("asyncio", "threading", "selectors")


def read(kind: str, real: Callable[[], int], own_code_only: bool = False) -> int | None:
    """Return the value to use, or None if this read is not recorded."""
    if (session := current_answered()) is None:
        return None
    who = frames.caller(*_LOOK_THROUGH)
    if who and (own_code_only or who in _PLUMBING or (kind.startswith("timer") and session.has_first_rules)):
        return None
    return session.read(kind, real, who + LOADING if who and is_loading() else who)


def is_loading() -> bool:
    """Return whether a library is being imported. Stored runs hold such reads in queues of their own."""
    frame = sys._getframe(1) if _imports_under_way else None
    while frame and frames.package_of(frame) != frames.OWN:
        if frame.f_code.co_name == "<module>":
            return True
        frame = frame.f_back
    return False
