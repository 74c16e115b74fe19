"""Mounts that only this process and its children see. Linux allows them to anyone, but many containers do not."""

import ctypes
import os
import struct
from pathlib import Path

READ_ONLY, NO_DEVICES = 0x1, 0x4

_NEW_MOUNTS, _NEW_USERS = 0x20000, 0x10000000
_BIND, _RECURSIVE, _PRIVATE = 1 << 12, 1 << 14, 1 << 18
_MOUNT_SETATTR, _CURRENT_FOLDER, _AT_RECURSIVE = 442, -100, 0x8000  # These are the same on every architecture.

_libc = ctypes.CDLL(None, use_errno=True)


def separate() -> None:
    """Give this thread mounts of its own, and so its own working folder. It must have the right to mount."""
    _check(_libc.unshare(_NEW_MOUNTS))
    _mount("none", os.sep, flags=_RECURSIVE | _PRIVATE)


def enter_user_namespace() -> None:
    """Gain the right to mount, as the same user, but not to undo earlier mounts. The process must have one thread."""
    user, group = os.geteuid(), os.getegid()
    _check(_libc.unshare(_NEW_USERS))
    for name, text in (("setgroups", "deny"), ("uid_map", f"{user} {user} 1"), ("gid_map", f"{group} {group} 1")):
        Path("/proc/self", name).write_text(text)
    separate()


def bind(source: str, target: str) -> None:
    _mount(source, target, flags=_BIND | _RECURSIVE)


def in_memory(target: Path) -> None:
    _mount("tmpfs", str(target), "tmpfs")


def overlay(folder: str, target: str, layers: Path) -> None:
    """Show a folder at `target`, where all changes go to `layers`."""
    for name in ("upper", "work"):
        (layers / name).mkdir(parents=True)
    (layers / "lower").symlink_to(folder)  # A comma or a colon in its name would be read as a separator.
    options = f"userxattr,lowerdir={layers}/lower,upperdir={layers}/upper,workdir={layers}/work"
    _mount("overlay", target, "overlay", options=options)


def restrict(target: str, add: int = 0, lift: int = 0, below: bool = False) -> None:
    """Change what a mount forbids, and with `below` what all mounts under it do."""
    attributes = struct.pack("QQQQ", add, lift, 0, 0)
    call, folder, flags, size = map(ctypes.c_long, (_MOUNT_SETATTR, _CURRENT_FOLDER, _AT_RECURSIVE * below, 32))
    _check(_libc.syscall(call, folder, os.fsencode(target), flags, attributes, size))


def _mount(source: str, target: str, kind: str = "", flags: int = 0, options: str = "") -> None:
    _check(_libc.mount(*map(os.fsencode, (source, target, kind)), ctypes.c_ulong(flags), os.fsencode(options)))


def _check(result: int) -> None:
    if result:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
