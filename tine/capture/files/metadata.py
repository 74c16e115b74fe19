"""The functions through which a program makes folders, and sets modes, owners and times."""

import os
import stat
from contextlib import suppress
from typing import Any

from tine.capture.boundary import Boundary, Function, Patch, where_present
from tine.capture.files.patches import PathCall, as_named, intercepting, is_device, mark_scratch
from tine.capture.files.tracker import FileTracker
from tine.engine import frames
from tine.engine.files.base import FileChange
from tine.engine.session import Session, current_recorded

_LOOK_THROUGH = ("os", "pathlib")


def _change(session: Session, call: PathCall) -> None:
    """Make the change, and no step."""
    mark_scratch(session, call.path)
    with session.locked(), as_named(call.given):
        session.part(FileTracker).before_changing(call.path, appends=True)
        place = session.files.for_metadata(call.path, makes_folder=call.function.__name__ == "mkdir")
    if place:
        call.at(place)


def _of_files(handle: Function) -> Function:
    def for_files(session: Session, call: PathCall) -> None:
        if is_device(call.path) or not os.path.isabs(call.path):  # It is the descriptor of a pipe or a socket.
            call.at(call.path)
        else:
            handle(session, call)

    return intercepting(for_files, takes_descriptor=True)


def _is_a_step(session: Session, *look_through: str) -> bool:
    is_own = frames.caller(*_LOOK_THROUGH, *look_through) == frames.OWN
    return is_own and session.lane.is_recorded and not session.has_first_rules


def _mode_now(session: Session, path: str) -> int | None:
    with session.locked(), suppress(OSError):
        return stat.S_IMODE(os.stat(session.files.for_reading(path)).st_mode)
    return None


def _mkdir(session: Session, call: PathCall) -> None:
    """Whether a folder has to be made depends on the checkout, so it counts only if the recording had to make it."""
    is_new = _is_a_step(session, "shutil") and not session.read(
        f"file folder {session.files.name(call.path)}", lambda: int(_mode_now(session, call.path) is not None)
    )
    _change(session, call)
    session.part(FileTracker).temporary.opened(session, call.path, ())
    if call.path.startswith(session.folder + os.sep) or session.files.is_scratch(call.path):
        session.part(FileTracker).on_new_folder(call.path)
    if is_new:
        session.part(FileTracker).made_folder(call.path, call.argument("mode", 0o777))


def _chmod(session: Session, call: PathCall) -> None:
    mode, old = call.argument("mode"), _mode_now(session, call.path)
    _change(session, call)
    if frames.caller(*_LOOK_THROUGH) != frames.OWN:
        if session.has_first_rules or not session.lane.is_recorded:
            return
        # A library mostly copies another file's mode, which differs between checkouts.
        name = "" if session.files.is_scratch(call.path) else session.files.name(call.path)
        mode = session.read(f"file mode {name}", lambda: -1 if mode == old else mode)
    if mode >= 0:
        tracker = session.part(FileTracker)
        tracker.temporary.changed(call.path, [("mode", f"{mode:o}")])
        tracker.changed(session, FileChange("chmod", call.path, b"%o" % mode))


def _chown(session: Session, call: PathCall) -> None:
    _change(session, call)
    if _is_a_step(session, "shutil"):
        owners = b"%d:%d" % (call.argument("uid"), call.argument("gid", position=1))
        session.part(FileTracker).changed(session, FileChange("chown", call.path, owners))


def _utime(session: Session, call: PathCall) -> None:
    _change(session, call)
    if _is_a_step(session):
        times, nanoseconds = call.argument("times", None), call.options.get("ns")
        modified = str(times[1] if times else nanoseconds[1] / 1e9 if nanoseconds else "")
        session.part(FileTracker).changed(session, FileChange("touch", call.path, modified.encode()))


def _umask(original: Function) -> Function:
    def umask(mask: int, /) -> Any:
        real = original(mask)
        if (session := current_recorded()) is None or not _is_a_step(session):
            return real
        old = session.read("file umask", lambda: real)
        session.part(FileTracker).set_umask(old, mask)
        return old

    return umask


def _patches(os: Any) -> list[Patch]:
    return [
        Patch(os, "mkdir", _of_files(_mkdir)),
        Patch(os, "utime", _of_files(_utime)),
        Patch(os, "umask", _umask),
        *where_present(os, _of_files(_chmod), "chmod", "fchmod"),
        *where_present(os, _of_files(_chown), "chown", "fchown"),
        *where_present(os, _of_files(_change), "setxattr"),
    ]


BOUNDARIES = [Boundary("file", "os", _patches)]
