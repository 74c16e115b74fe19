"""A view of the working folder that native code can write to, while the real files stay as they are.

It lies in the replay's overlay, so Python and native code see the same files. Where the kernel allows it, the view is
an overlay mount, which then also takes the folder's place. Elsewhere it is a copy, which only relative paths reach.
Either way the sandbox still denies a write to the real folder.
"""

import os
import shutil
import sys
from contextlib import suppress
from pathlib import Path

from tine import mounts

_MAX_COPIED_BYTES = 1 << 30

_exit = os._exit  # taken now, before any interceptor replaces it


def is_installed(path: str) -> bool:
    """Return whether a folder holds packages, history or tine's store, and so none of the program's data."""
    has_mark = any(os.path.exists(os.path.join(path, mark)) for mark in ("pyvenv.cfg", "tine-format"))
    return has_mark or os.path.basename(path) in (".git", "node_modules", "__pycache__")


def mount(folder: str, view: str, scratch: str) -> bool:
    """Try an overlay mount. The process must have one thread. A failure cannot be undone, so a child goes first."""
    if sys.platform != "linux":
        return False
    if (child := os.fork()) == 0:
        with suppress(BaseException):
            _mount_overlay(folder, view, Path(scratch, "trial"))
            _exit(0)
        _exit(1)
    with suppress(OSError):
        if os.waitpid(child, 0)[1] == 0:
            _mount_overlay(folder, view, Path(scratch, "layers"))
            return True
    return False


def copy(folder: str, view: str) -> None:
    """Copy the folder. What is installed, and what there is no room for, is linked, and so cannot be written."""
    pending, room = [folder], _MAX_COPIED_BYTES
    for real in pending:
        with suppress(OSError):
            for entry in list(os.scandir(real)):
                place, size = view + entry.path.removeprefix(folder), entry.stat(follow_symlinks=False).st_size
                if entry.is_dir(follow_symlinks=False) and not (
                    is_installed(entry.path) or view.startswith(entry.path)
                ):
                    os.mkdir(place)
                    pending.append(entry.path)
                elif entry.is_file(follow_symlinks=False) and size <= room and os.access(entry, os.R_OK):
                    room -= size
                    shutil.copy2(entry.path, place)
                else:
                    os.symlink(entry.path, place)


def put_in_place(folder: str, view: str, store: str) -> bool:
    """Show the view at the folder's path, to this thread and those that it starts. tine's store stays the real one."""
    try:
        mounts.separate()
    except OSError:
        return False
    store = os.path.realpath(store)
    if store.startswith(folder + os.sep) and os.path.isdir(store):
        mounts.bind(store, view + store.removeprefix(folder))
    mounts.bind(view, folder)
    os.chdir(folder)
    return True


def _mount_overlay(folder: str, view: str, layers: Path) -> None:
    try:
        mounts.separate()
    except PermissionError:
        mounts.enter_user_namespace()
    mounts.overlay(folder, view, layers)
