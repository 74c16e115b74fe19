"""The functions through which a program opens, renames and deletes files."""

import builtins
import os
import stat
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial, partialmethod
from typing import Any

from tine.capture import stdio
from tine.capture.boundary import Boundary, Function, Patch, where_present
from tine.capture.files import open_files
from tine.capture.files.tracker import FileTracker
from tine.capture.wire.polling import escapes
from tine.descriptors import place_of
from tine.engine import frames, lanes
from tine.engine.files.base import FileChange
from tine.engine.session import Session, current

WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC

_LOOK_THROUGH = ("os", "io", "pathlib", "codecs", "shutil")
_UNNAMED = getattr(os, "O_TMPFILE", -1)
_BINARY_WRITES = ("wb", "ab", "xb", *(f"{letter}{rest}" for letter in "rwax" for rest in ("b+", "+b")))
_getcwd = os.getcwd


@dataclass
class PathCall:
    """A call of a function of `os` whose first argument is a path. `path` is that argument, made absolute."""

    function: Function
    given: Any
    arguments: tuple[Any, ...]
    options: dict[str, Any]
    path: str

    def at(self, place: str) -> Any:
        """Make the real call, on the place that the file system has chosen."""
        function, name = self.function, self.function.__name__
        if place != self.path and name in ("fchmod", "fchown"):
            function = getattr(os, name.removeprefix("f"))
        with as_named(self.given):
            return function(self.given if place == self.path else place, *self.arguments, **self.options)

    def argument(self, name: str, default: Any = 0, position: int = 0) -> Any:
        """Return one of the arguments that follow the path."""
        return self.arguments[position] if position < len(self.arguments) else self.options.get(name, default)


def intercepting(handle: Function, takes_descriptor: bool = False) -> Function:
    """Return a patch's `wrap` that calls `handle(session, call)` with a `PathCall`."""

    def wrap(original: Function) -> Function:
        def intercepted(path: Any, *arguments: Any, **options: Any) -> Any:
            session = current()
            is_path = isinstance(path, str | bytes | os.PathLike) and os.fspath(path)
            if session is None or not (is_path or (takes_descriptor and isinstance(path, int))):
                return original(path, *arguments, **options)
            with as_named(path):
                absolute = absolute_path(session, path, options.get("dir_fd"))
            return handle(session, PathCall(original, path, arguments, options, absolute))

        return intercepted

    return wrap


def is_device(path: str) -> bool:
    return path.startswith(("/dev/", "/proc/")) and not path.startswith("/dev/shm/")


def absolute_path(session: Session, path: Any, folder: int | None = None) -> str:
    """Return a path as the program knows it. `folder` is a descriptor, as in `dir_fd`."""
    if isinstance(path, int):
        path, folder = "", path
    if folder is None:
        start = "" if os.path.isabs(path) else _getcwd()
    else:
        start = place_of(folder)
        start = start if sys.platform == "darwin" else os.readlink(start)
    return session.files.as_seen(os.path.normpath(os.path.join(start, os.fsdecode(path))))


def as_named(*paths: Any) -> lanes.suppress_capture:
    """Suppress capture, and make an error name the program's own paths and not their places in the overlay."""

    def rename(error: BaseException) -> None:
        if isinstance(error, OSError) and error.filename is not None:
            for attribute, path in zip(("filename", "filename2"), paths, strict=False):
                setattr(error, attribute, path if isinstance(path, int) else os.fspath(path))

    return lanes.suppress_capture(failed=rename)


def mark_scratch(session: Session, path: str) -> None:
    who = frames.caller(*_LOOK_THROUGH)
    if who == "tempfile":
        with session.locked():
            session.part(FileTracker).temporary.add(path)
    elif who in ("logging", "_pytest"):
        session.files.add_scratch(path)


def _open(original: Function) -> Function:
    def open_(
        file: Any,
        mode: str = "r",
        buffering: int = -1,
        encoding: str | None = None,
        errors: str | None = None,
        newline: str | None = None,
        closefd: bool = True,
        opener: Function | None = None,
    ) -> Any:
        if (session := current()) is None:
            return original(file, mode, buffering, encoding, errors, newline, closefd, opener)
        escapes(file, "the use of its descriptor")

        def observed_opener(path: Any, flags: int) -> Any:
            with lanes.entered(session.lane):
                return opener(path, flags) if opener else os.open(path, flags, 0o666)

        is_unbuffered = buffering == 0 and mode in _BINARY_WRITES and (encoding, errors, newline) == (None,) * 3
        with lanes.suppress_capture():
            if is_unbuffered and not session.has_first_rules:
                path = os.fspath(file) if isinstance(file, os.PathLike) else file
                opened: Any = open_files.FileIO(path, mode, closefd, observed_opener)
            else:
                opened = original(file, mode, buffering, encoding, errors, newline, closefd, observed_opener)
        tracker, binary = session.part(FileTracker), getattr(opened, "buffer", opened)
        if opened.fileno() in tracker.writes:
            open_files.watch(tracker, opened)
        elif file in (1, "/dev/stdout") and opened.writable():
            stdio.watch_output(getattr(binary, "raw", binary))
        elif file in (0, "/dev/stdin"):
            stdio.watch_input(getattr(binary, "raw", binary), stdio.descriptors[0])
        return opened

    return open_


def _open_descriptor(session: Session, call: PathCall) -> Any:
    path, flags, files, tracker = call.path, call.argument("flags"), session.files, session.part(FileTracker)
    if is_device(path):
        return call.at(path)
    if not flags & WRITING:
        with session.locked():
            tracker.before_reading(path)
        return call.at(files.for_reading(path))
    if flags & _UNNAMED == _UNNAMED:
        return call.at(files.for_unnamed_file(path))
    mark_scratch(session, path)
    appends, truncates = bool(flags & os.O_APPEND), bool(flags & os.O_TRUNC)
    with session.locked():
        is_special = _is_special(files.for_reading(path))
        if not is_special:
            shows_content = not truncates and not (appends and flags & os.O_WRONLY)
            tracker.before_changing(path, shows_content=shows_content, appends=appends)
    if is_special:
        session.guard(f"a write to the pipe {path}", "write to a regular file", gap="file")
        return call.at(path)

    def attempt() -> Any:
        with session.locked(), as_named(call.given):
            place = files.for_opening(path, truncates=truncates, appends=appends)
        return call.at(place)

    how = "" if session.has_first_rules else "new " if flags & os.O_EXCL else "" if flags & os.O_CREAT else "old "
    kind = None if files.is_scratch(path) else f"file open {how}{files.name(path)}"
    descriptor = _as_recorded(session, kind, attempt, call.given)
    mode = call.argument("mode", 0o777, position=1) if flags & os.O_CREAT else None
    tracker.opened(session, descriptor, path, appends=appends, mode=mode)
    if truncates:
        tracker.truncated(descriptor, 0)
    return descriptor


def _is_special(path: str) -> bool:
    with suppress(OSError):
        mode = os.stat(path).st_mode
        return not (stat.S_ISREG(mode) or stat.S_ISDIR(mode))
    return False


def _as_recorded(session: Session, kind: str | None, attempt: Callable[[], Any], *paths: Any) -> Any:
    """Return what `attempt` gives. If it failed in the recording, as for lack of a permission, it fails again."""
    results: list[Any] = []

    def error_number() -> int:
        try:
            results.append(attempt())
        except OSError as error:
            if not error.errno:  # A signal handler has raised it.
                raise
            results.append(error)
            return error.errno
        return 0

    failure = session.read(kind, error_number) if kind and session.lane.is_recorded else 0
    if not failure:
        return results[0] if results else attempt()
    names = [os.fspath(path) for path in paths]
    raise results[0] if results else OSError(failure, os.strerror(failure), names[0], None, *names[1:])


def _link(original: Function) -> Function:
    """pytest links to its latest temporary folder, and never follows the link. Any other link is a gap."""

    def symlink(src: Any, dst: Any, *arguments: Any, **options: Any) -> None:
        if (session := current()) is None or frames.caller(*_LOOK_THROUGH) != "_pytest":
            original(src, dst, *arguments, **options)
        elif place := session.files.for_link(dst):
            with lanes.suppress_capture():
                original(src, place, *arguments, **options)

    return symlink


def _working_folder(original: Function) -> Function:
    def getcwd() -> Any:
        session = current()
        return session.files.as_seen(original()) if session else original()

    return getcwd


def _remove(session: Session, call: PathCall) -> None:
    path, files, tracker = call.path, session.files, session.part(FileTracker)
    is_folder = call.function.__name__ == "rmdir"
    if frames.caller(*_LOOK_THROUGH) == "_pytest":
        files.add_scratch(path)
    with session.locked():
        if not files.holds_something(path):
            tracker.before_changing(path, removes=True)
        place = files.for_removing(path, is_folder=is_folder)
    call.at(place)
    tracker.temporary.removed(path)
    tracker.changed(session, FileChange("rmdir" if is_folder else "delete", path))


def _rename(original: Function) -> Function:
    def rename(src: Any, dst: Any, *, src_dir_fd: int | None = None, dst_dir_fd: int | None = None) -> None:
        as_given = partial(original, src, dst, src_dir_fd=src_dir_fd, dst_dir_fd=dst_dir_fd)
        if (session := current()) is None:
            return as_given()  # type: ignore[no-any-return]
        files, tracker = session.files, session.part(FileTracker)
        with session.locked(), as_named(src, dst):
            old, new = absolute_path(session, src, src_dir_fd), absolute_path(session, dst, dst_dir_fd)
            if frames.caller(*_LOOK_THROUGH) == "logging":  # A log is being rotated.
                files.add_scratch(old)
                files.add_scratch(new)
            tracker.before_changing(old, shows_content=True, removes=True)
            tracker.before_changing(new)

            def attempt() -> None:
                places = files.for_writing(old), files.for_writing(new)
                if places == (old, new):
                    as_given()
                else:
                    original(*places)

            # The temporary folder may be on another disk, which the overlay is not.
            may_fail = files.is_scratch(old) and not (files.is_scratch(new) or session.has_first_rules)
            _as_recorded(session, f"file rename {files.name(new)}" if may_fail else None, attempt, src, dst)
        return tracker.renamed(session, old, new)

    return rename


def _temporary_folder(original: Function) -> Function:
    def mkdtemp(*arguments: Any, **options: Any) -> Any:
        path, session = original(*arguments, **options), current()
        return session.files.for_temporary_folder(path) if session and isinstance(path, str) else path

    return mkdtemp


def _patches(os: Any) -> list[Patch]:
    return [
        Patch(builtins, "open", _open),
        Patch(os, "open", intercepting(_open_descriptor)),
        Patch(os, "symlink", _link),
        Patch(os, "getcwd", _working_folder),
        *where_present(os, intercepting(_remove), "remove", "unlink", "rmdir"),
        *where_present(os, _rename, "rename", "replace"),
    ]


def _tempfile_patches(tempfile: Any) -> list[Patch]:
    """If it was imported before `os` was patched, it holds the real `unlink` as the default of an argument."""
    closer = tempfile._TemporaryFileCloser
    name = "cleanup" if hasattr(closer, "cleanup") else "close"
    return [
        Patch(closer, name, partial(partialmethod, unlink=os.unlink)),
        Patch(tempfile, "mkdtemp", _temporary_folder),
    ]


BOUNDARIES = [Boundary("file", "os", _patches), Boundary("file", "tempfile", _tempfile_patches)]
