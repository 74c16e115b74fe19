"""Finds out, as tine is imported, whether the program is going to record its requests.

Its start-up is then observed from that line on. Otherwise a connection that it opens before it names the middleware
could never be captured. This module imports nothing, because every program that imports tine runs it.
"""

import sys
from types import FrameType

_MARKS = (b"tine.ASGIMiddleware", b"tine.WSGIMiddleware", b"@tine.entry")
_NAMES = {"ASGIMiddleware", "WSGIMiddleware"}


def recording_module() -> tuple[str, bool] | None:
    """Return the outermost module of a service that is being imported, and whether it makes its app as it loads."""
    found: list[FrameType] = []
    frame = sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] == "tine":
        frame = frame.f_back
    for each in _importers(frame):
        if found or _names_a_recorder(each):
            found.append(each)
    if not found:
        return None
    is_factory = not _NAMES & {*found[0].f_code.co_names} or found[0].f_code.co_name != "<module>"
    return found[-1].f_globals["__name__"], not is_factory or b"@tine.entry" in _source(found[0])


def _importers(frame: FrameType | None) -> list[FrameType]:
    """Return the program's frames from here outward, up to the library that has called or imported it."""
    frames = []
    while frame and not any(part in frame.f_code.co_filename for part in ("site-packages", "dist-packages")):
        if not frame.f_code.co_filename.startswith(("<", sys.base_prefix + "/lib")):
            frames.append(frame)
        frame = frame.f_back
    return frames


def _names_a_recorder(frame: FrameType) -> bool:
    return bool(_NAMES & {*frame.f_code.co_names}) or any(mark in _source(frame) for mark in _MARKS)


def _source(frame: FrameType) -> bytes:
    try:
        with open(frame.f_code.co_filename, "rb") as file:
            return file.read()
    except OSError:
        return b""
