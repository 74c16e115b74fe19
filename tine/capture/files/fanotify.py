"""Asks Linux which files this very process has changed, by whatever means. See fanotify(7).

It needs no privilege from Linux 5.13 on, and holds no call up. So it tells of a change only afterwards.
"""

import ctypes
import os
import struct
import sys
from collections.abc import Iterator
from contextlib import suppress

from tine import descriptors

_CLOSE_ON_EXEC, _NON_BLOCKING, _REPORT_FOLDER_AND_NAME = 0x1, 0x2, 0xC00
_MODIFY, _CLOSE_WRITE, _MOVE, _CREATE, _DELETE, _ON_CHILD, _ON_FOLDER = 0x2, 0x8, 0xC0, 0x100, 0x200, 1 << 27, 1 << 30
_CHANGES = _MODIFY | _CLOSE_WRITE | _MOVE | _CREATE | _DELETE | _ON_CHILD | _ON_FOLDER
_ADD_MARK, _CURRENT_FOLDER, _FOLLOW_LINKS, _MAX_HANDLE_BYTES = 1, -100, 0x400, 128
_EVENT = struct.Struct("=IBBHQii")
_HANDLE_AT = 12  # In what follows an event, a header and the file system's id precede the folder's handle.

_libc = ctypes.CDLL(None, use_errno=True)
_read, _getpid = os.read, os.getpid  # taken now, before any interceptor replaces them


class OwnChanges:
    def __init__(self) -> None:
        """Raise `OSError` on another system, and where a container forbids it."""
        flags = _CLOSE_ON_EXEC | _NON_BLOCKING | _REPORT_FOLDER_AND_NAME
        descriptor = _libc.fanotify_init(flags, os.O_RDONLY) if sys.platform == "linux" else -1
        if descriptor < 0:
            raise OSError("fanotify is not available")
        self._descriptor, self._process = descriptors.keep(descriptor), _getpid()
        self._folders: dict[bytes, str] = {}  # By their handles.

    def watch(self, folder: str) -> None:
        """Report changes to the entries of a folder, but not to what lies deeper."""
        path, mount = os.fsencode(folder), ctypes.c_int()
        handle = ctypes.create_string_buffer(struct.pack("=I", _MAX_HANDLE_BYTES), 8 + _MAX_HANDLE_BYTES)
        if _libc.name_to_handle_at(_CURRENT_FOLDER, path, handle, ctypes.byref(mount), _FOLLOW_LINKS) == 0:
            self._folders[_handle(handle.raw)] = folder
            _libc.fanotify_mark(self._descriptor, _ADD_MARK, ctypes.c_uint64(_CHANGES), _CURRENT_FOLDER, path)

    def since_last_time(self) -> Iterator[str]:
        with suppress(OSError):  # Reading fails once there is nothing more.
            while self._process == _getpid():  # A forked child must not take its parent's events.
                events = _read(self._descriptor, 1 << 14)
                start = 0
                while start < len(events):
                    size, _, _, header_size, _, _, process = _EVENT.unpack_from(events, start)
                    about, start = events[start + header_size + _HANDLE_AT : start + size], start + size
                    if process == self._process and about and (handle := _handle(about)) in self._folders:
                        name = os.fsdecode(about[len(handle) :].partition(b"\0")[0])
                        yield os.path.normpath(os.path.join(self._folders[handle], name))


def _handle(data: bytes) -> bytes:
    """Return the `struct file_handle` with which the data begins."""
    return data[: 8 + struct.unpack_from("=I", data)[0]]
