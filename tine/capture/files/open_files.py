"""What a program does to a file that it has open: writing, truncating, mapping, duplicating and closing it."""

import errno
import io
import os
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

from tine import descriptors
from tine.capture import hooks, stdio
from tine.capture.boundary import Boundary, Function, Patch, where_present
from tine.capture.files.tracker import FileTracker
from tine.engine import lanes
from tine.engine.session import Session, current

_READ_ONLY_MAPS = (1, 3)  # These are ACCESS_READ and ACCESS_COPY.


class FileIO(io.FileIO):
    """An unbuffered file. Methods set on its instance would form a cycle, and keep it open after it is dropped."""

    hooks: dict[str, Function] | None = None

    def write(self, data: Any, /) -> Any:
        return self._call("write", data)

    def truncate(self, size: int | None = None, /) -> Any:
        return self._call("truncate", size)

    @lanes.uninterrupted
    def close(self) -> None:
        self._call("close")

    def _call(self, name: str, *arguments: Any) -> Any:
        real = getattr(super(), name)
        return self.hooks[name](real, *arguments) if self.hooks else real(*arguments)


def watch(tracker: FileTracker, file: Any) -> None:
    """Tell the tracker what is done through a file object."""
    raw = getattr(binary := getattr(file, "buffer", file), "raw", binary)
    descriptor, owns_descriptor = raw.fileno(), raw.closefd
    write = tracker.writes[descriptor]
    write.file = weakref.ref(file)

    @lanes.uninterrupted  # Or else the file would stay open, or its step be lost.
    def close(real: Callable[[], None]) -> None:
        real()
        if owns_descriptor and tracker.writes.get(descriptor) is write:
            tracker.closed(descriptor)

    found: dict[str, Function] = {
        "close": close,
        "write": partial(tracker.write, descriptor),
        "truncate": partial(tracker.truncate, descriptor),
    }
    if isinstance(raw, FileIO):
        raw.hooks = found
    else:
        vars(raw).update({name: partial(hook, getattr(raw, name)) for name, hook in found.items()})


def watch_maps() -> None:
    hooks.on_audit("mmap.__new__", _mapped)


def _mapped(session: Session, descriptor: int, length: int, access: int, offset: int) -> None:
    if access not in _READ_ONLY_MAPS:
        session.part(FileTracker).mapped(descriptor)


def _write(original: Function) -> Function:
    def write(fd: int, data: Any, /) -> Any:
        session = current()
        written = session.part(FileTracker).write(fd, partial(original, fd), data) if session else original(fd, data)
        if fd in stdio.descriptors and fd and written:
            stdio.descriptors[fd](bytes(memoryview(data).cast("B")[:written]))
        return written

    return write


def _writev(original: Function) -> Function:
    def writev(fd: int, buffers: Any, /) -> Any:
        session = current()
        if session and not session.has_first_rules and (fd in stdio.descriptors or fd in session.files.open_files):
            return os.write(fd, b"".join(buffers))
        return original(fd, buffers)

    return writev


def _pwrite(original: Function) -> Function:
    def pwrite(fd: int, *arguments: Any) -> Any:
        if (session := current()) and fd in session.files.open_files:
            session.part(FileTracker).temporary.changed(session.files.open_files[fd].path)
        return original(fd, *arguments)

    return pwrite


def _truncate(original: Function) -> Function:
    def truncate(path: Any, length: int) -> None:
        if (session := current()) is None:
            original(path, length)
        elif isinstance(path, int):
            session.part(FileTracker).truncate(path, partial(original, path), length)
        else:
            with open(os.open(path, os.O_WRONLY), "wb", buffering=0) as file:
                file.truncate(length)

    return truncate


def _close(original: Function) -> Function:
    def close(fd: int) -> None:
        if fd in descriptors.kept:
            raise OSError(errno.EBADF, os.strerror(errno.EBADF))
        original(fd)
        if session := current():
            session.part(FileTracker).closed(fd)

    return close


def _closerange(original: Function) -> Function:
    def closerange(low: int, high: int, /) -> None:
        start = low
        for spared in sorted(fd for fd in list(descriptors.kept) if low <= fd < high):
            original(start, spared)
            start = spared + 1
        original(start, high)
        if (session := current()) and not session.has_first_rules:
            for fd in [fd for fd in session.files.open_files if low <= fd < high]:
                session.part(FileTracker).closed(fd)

    return closerange


def _dup(original: Function) -> Function:
    def dup(fd: int, /) -> Any:
        copy = original(fd)
        if session := current():
            session.part(FileTracker).duplicated(fd, copy)
        return copy

    return dup


def _dup2(original: Function) -> Function:
    def dup2(fd: int, fd2: int, inheritable: bool = True) -> Any:
        if fd2 in descriptors.kept:
            raise OSError(errno.EBUSY, f"tine records through descriptor {fd2}")
        copy = original(fd, fd2, inheritable)
        if fd != fd2 and (session := current()):
            session.part(FileTracker).duplicated(fd, fd2)
        return copy

    return dup2


def _patches(os: Any) -> list[Patch]:
    wraps = {"write": _write, "writev": _writev, "close": _close, "closerange": _closerange, "dup": _dup, "dup2": _dup2}
    return [
        *(Patch(os, name, wrap) for name, wrap in wraps.items()),
        *where_present(os, _pwrite, "pwrite", "pwritev"),
        *where_present(os, _truncate, "ftruncate", "truncate"),
    ]


BOUNDARIES = [Boundary("file", "os", _patches)]
