"""Learns what the kernel denies a harness. Its tools only get an error, and would go on as if the world had failed.

The sandbox's filter hands the calls in question to this process first (seccomp_unotify(2)). A call fails here or goes
on to Landlock, but for the sockets with which a nested sandbox sets up its network. What is read from the caller's
memory serves only to name the call.
"""

import ctypes
import errno
import fcntl
import os
import re
import select
import socket
import struct
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from tine.runtime.harness.nesting import TMP
from tine.sandbox import Line


class _Calls(NamedTuple):
    seccomp: int
    socket: int
    connect: int
    mount: int
    opens: dict[int, int]  # By call, which argument has its flags. The path is the one before.
    changes: dict[int, tuple[int, ...]]  # By call, which arguments are paths.
    in_folder: tuple[int, ...]  # These calls have a folder's descriptor before each path.
    makes_folder: tuple[int, ...]


_CALLS = {
    "x86_64": _Calls(
        *(317, 41, 42, 165, {2: 1, 257: 2}),
        {82: (0, 1), 83: (0,), 84: (0,), 85: (0,), 87: (0,), 258: (1,), 263: (1,), 264: (1, 3), 316: (1, 3)},
        *((257, 258, 263, 264, 316), (83, 258)),
    ),
    "aarch64": _Calls(
        277, 198, 203, 40, {56: 2}, {34: (1,), 35: (1,), 38: (1, 3), 276: (1, 3)}, (34, 35, 38, 56, 276), (34,)
    ),
}
_LOAD, _IF_EQUAL, _IF_ANY_BIT, _RETURN, _NOTIFY = 0x20, 0x15, 0x45, 0x06, 0x7FC00000
_SET_FILTER, _NEW_LISTENER, _WAIT_KILLABLE, _CONTINUE = 1, 1 << 3, 1 << 5, 1
_RECEIVE, _SEND, _ADD_DESCRIPTOR, _AS_RESULT = 0xC0502100, 0xC0182101, 0x40182103, 2
_NOTICE, _ANSWER = struct.Struct("=QIIiIQ6Q"), struct.Struct("=QqiI")
_WRITING, _CURRENT_FOLDER = os.O_WRONLY | os.O_RDWR | os.O_CREAT, -100
_IP_ADDRESS_BYTES = (16, 28)
_IP = (socket.AF_INET, socket.AF_INET6)
_ROUTING = [16, 0]  # AF_NETLINK and NETLINK_ROUTE
_SANDBOX_FILE = re.compile(rf"({TMP}|/newroot|/oldroot)(/.*)?|/bindfile\w+")
_OWN_SANDBOX = "a mount or a sandbox of its own"
# Programs try these as a matter of course, and do as well without.
_ROUTINE_SOCKET = re.compile(r"/dev/log|(/var)?/run/(nscd|systemd|dbus|user/\d+/bus).*")
_ROUTINE_FILE = re.compile(
    r"/(dev|proc|sys)/.*|.*/(__pycache__|\.cache|\.npm|\.vite[\w-]*)(/.*)?|.*/\.git/.*index\.lock"
)

_libc = ctypes.CDLL(None, use_errno=True)


class Watch:
    """Watches one harness, which may connect to `port` and change what is in `scratch`. One that `nests` may mount."""

    def __init__(self, port: int, scratch: Path, nests: bool) -> None:
        self._port, self._scratch, self._nests = port, scratch, nests
        self._ours, self._theirs = socket.socketpair()

    def install(self, sandbox: list[Line]) -> bool:
        """In the child, install the sandbox's filter behind the lines that report. A container may forbid that."""
        calls = _CALLS[os.uname().machine]
        # The sandbox's first two lines turn other architectures away, by a jump over all the others.
        reporting = _reporting(calls)
        load, (test, if_true, if_false, architecture), *rest = sandbox
        lines = [load, (test, if_true, if_false + len(reporting), architecture), *reporting, *rest]
        code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *line) for line in lines))
        program = struct.pack("HP", len(lines), ctypes.addressof(code))
        numbers = map(ctypes.c_long, (calls.seccomp, _SET_FILTER, _NEW_LISTENER | _WAIT_KILLABLE))
        listener = int(_libc.syscall(*numbers, program))
        if listener >= 0:
            socket.send_fds(self._theirs, [b"."], [listener])
        return listener >= 0

    def listener(self) -> int | None:
        """Once the child has started, return the descriptor from which to `serve`, if it has sent one."""
        self._theirs.close()
        with self._ours:
            return next(iter(socket.recv_fds(self._ours, 1, 1)[1]), None)

    def serve(self, listener: int, blocked: Callable[[str], None]) -> None:
        """Answer until the last confined process has ended. `blocked` hears of a denial before its caller does."""
        calls, poll = _CALLS[os.uname().machine], select.poll()
        poll.register(listener, select.POLLIN)
        try:
            while poll.poll()[0][1] & select.POLLIN:
                with suppress(OSError):  # The caller may have been killed.
                    notice = bytearray(_NOTICE.size)
                    fcntl.ioctl(listener, _RECEIVE, notice)
                    id_, process, _, call, _, _, *arguments = _NOTICE.unpack(notice)
                    with suppress(OSError, ValueError, OverflowError, struct.error):
                        if what := self._denied(calls, process, call, arguments):
                            blocked(what)
                    if call == calls.socket and _int(arguments[0]) == socket.AF_UNIX and self._nests:
                        _give_idle_socket(listener, id_)
                        continue
                    is_to_ip = call == calls.connect and _int(arguments[2]) in _IP_ADDRESS_BYTES
                    # A sandbox sets up its own network this way. It has no rights over the machine's.
                    is_to_kernel = call == calls.socket and [*map(_int, arguments[0:3:2])] == _ROUTING and self._nests
                    fails = call in (calls.socket, calls.connect) and not (is_to_ip or is_to_kernel)
                    answer = (-errno.EACCES, 0) if fails else (0, _CONTINUE)
                    fcntl.ioctl(listener, _SEND, _ANSWER.pack(id_, 0, *answer))
        finally:
            os.close(listener)

    def _denied(self, calls: _Calls, process: int, call: int, arguments: Sequence[int]) -> str | None:
        if call == calls.socket:
            return "a look-up of a host's name, or other UDP" if _int(arguments[0]) in _IP else None
        if call == calls.mount:
            return None if self._nests else _OWN_SANDBOX
        if call == calls.connect:
            return self._connection(_memory(process, arguments[1], min(_int(arguments[2]), 128)))
        for n in calls.changes.get(call) or [calls.opens[call] - 1]:
            folder = _int(arguments[n - 1]) if call in calls.in_folder else _CURRENT_FOLDER
            name = os.fsdecode(_memory(process, arguments[n], 4096).partition(b"\0")[0])
            start = f"/proc/{process}/" + ("cwd" if folder == _CURRENT_FOLDER else f"fd/{folder}")
            if os.path.basename(name) == "uid_map":
                return None if self._nests else _OWN_SANDBOX
            if _ROUTINE_FILE.fullmatch(name):
                continue
            given = Path(name) if os.path.isabs(name) else Path(os.readlink(start), name)
            # Only `open` follows a link at the end of the path.
            path = (
                Path(os.path.realpath(given))
                if call in calls.opens
                else Path(os.path.realpath(given.parent), given.name)
            )
            fails_anyway = not path.parent.is_dir() or (call in calls.makes_folder and path.exists())
            is_free = path.is_relative_to(self._scratch) or (self._nests and _SANDBOX_FILE.fullmatch(str(path)))
            if not (fails_anyway or is_free or _ROUTINE_FILE.fullmatch(str(path))):
                return f"a change to {path}"
        return None

    def _connection(self, address: bytes) -> str | None:
        (family,), (port,) = struct.unpack_from("H", address), struct.unpack_from("!H", address, 2)
        if family in _IP:
            host = socket.inet_ntop(family, address[4:8] if family == socket.AF_INET else address[8:24])
            return None if port == self._port else f"a connection to {host}, port {port}"
        path = os.fsdecode(address[2:].partition(b"\0")[0])
        is_own = Path(path).is_relative_to(self._scratch)
        is_routine = is_own or not os.path.exists(path) or _ROUTINE_SOCKET.fullmatch(path)
        return None if family != socket.AF_UNIX or is_routine else f"a connection to {path}"


def _give_idle_socket(listener: int, id_: int) -> None:
    """libc asks a datagram socket for the number of an interface. A stream socket knows it too, and sends nothing."""
    with socket.socket(socket.AF_UNIX) as idle:
        fcntl.ioctl(listener, _ADD_DESCRIPTOR, struct.pack("=Q4I", id_, _AS_RESULT, idle.fileno(), 0, os.O_CLOEXEC))


def _reporting(calls: _Calls) -> list[Line]:
    """Return classic BPF that reports `connect`, `mount`, datagram sockets and changes to files, and else goes on."""
    number, notify = (_LOAD, 0, 0, 0), (_RETURN, 0, 0, _NOTIFY)
    lines = [
        line
        for call in (calls.connect, calls.mount, *calls.changes)
        for line in (number, (_IF_EQUAL, 0, 1, call), notify)
    ]
    flagged = [(calls.socket, 1, int(socket.SOCK_DGRAM)), *((call, n, _WRITING) for call, n in calls.opens.items())]
    for call, n, bits in flagged:
        lines += [number, (_IF_EQUAL, 0, 3, call), (_LOAD, 0, 0, 16 + 8 * n), (_IF_ANY_BIT, 0, 1, bits), notify]
    return lines


def _memory(process: int, address: int, size: int) -> bytes:
    with open(f"/proc/{process}/mem", "rb", buffering=0) as memory:
        return os.pread(memory.fileno(), size, address)


def _int(argument: int) -> int:
    return ctypes.c_int(argument).value
