"""The sandbox of a replay. The Linux kernel enforces it, so it also holds for native code and child processes.

Landlock denies changes to files. A seccomp filter denies `connect` and every socket that can send without it.
A connection to an IP address ends the process with SIGSYS, so that native code cannot ignore the denial and pass as
exact. A Unix socket is only denied, because libc tries one whenever it looks up a user.

The kernel confines threads, and a thread inherits from the one that starts it. So a rerun starts one broker thread
before it is confined, and the broker starts another for each call that the rerun allows. There is no other way out.
"""

import _thread
import ctypes
import errno
import os
import resource
import struct
import sys
from collections.abc import Callable, Sequence
from contextvars import copy_context
from queue import SimpleQueue
from typing import Any, TypeVar

T = TypeVar("T")

DEVICES = ("/dev/null", "/dev/tty", "/dev/pts", "/dev/zero", "/dev/shm")

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446  # These are the same on every architecture.
_PR_SET_NO_NEW_PRIVS, _PR_SET_SECCOMP, _SECCOMP_FILTER = 38, 22, 2
_WRITE_FILE, _REFER, _TRUNCATE = 1 << 1, 1 << 13, 1 << 14
_REMOVE_AND_MAKE = 0b1_1111_1111 << 4
_SCOPE_SIGNAL = _CONNECT_TCP = 1 << 1
_SCOPE_ABSTRACT_UNIX, _RESOLVE_UNIX = 1 << 0, 1 << 16

# Each architecture has its audit number, and the numbers of socket, connect, sendto, sendmsg and sendmmsg.
_ARCHITECTURES = {"x86_64": (0xC000003E, 41, 42, 44, 46, 307), "aarch64": (0xC00000B7, 198, 203, 206, 211, 269)}
_IO_URING_SETUP, _X32_CALLS = 425, 0x40000000
_AF_UNIX, _AF_INET, _AF_INET6 = 1, 2, 10
_DEFAULT_PROTOCOL, _TCP, _MPTCP = 0, 6, 262
_SOCK_STREAM, _SOCK_TYPE_MASK, _MSG_FASTOPEN = 1, 0xF, 0x20000000
_LOAD, _AND, _IF_EQUAL, _IF_AT_LEAST, _IF_ANY_BIT, _RETURN = 0x20, 0x54, 0x15, 0x35, 0x45, 0x06
_ALLOW, _DENY, _KILL, _TRAP = 0x7FFF0000, 0x00050000 | errno.EACCES, 0x80000000, 0x00030000
_IPV4_ADDRESS_BYTES, _IPV6_ADDRESS_BYTES = 16, 28

Line = tuple[int, int, int, int]  # The operation, the lines to skip if true and if false, and the operand.

_libc = ctypes.CDLL(None, use_errno=True)
_broker_jobs: "SimpleQueue[Callable[[], None] | None] | None" = None
_unconfined_threads: set[int] = set()
_real_folder: Callable[[], str] | None = None


def start_broker() -> None:
    """Call this before `confine`. The broker's threads are unknown to `threading`, and so to the program."""
    global _broker_jobs
    jobs = _broker_jobs = SimpleQueue()
    _unconfined_threads.clear()  # A worker process is forked from one of those.

    def serve() -> None:
        while job := jobs.get():
            _thread.start_new_thread(job, ())

    _thread.start_new_thread(serve, ())


def stop_broker() -> None:
    global _broker_jobs
    if _broker_jobs:
        _broker_jobs.put(None)
    _broker_jobs = None


def keep_broker_in(real_folder: Callable[[], str]) -> None:
    """A thread with mounts of its own has its own working folder too, so the broker must follow it there."""
    global _real_folder
    _real_folder = real_folder


def has_broker() -> bool:
    return _broker_jobs is not None


def unconfined(work: Callable[[], T]) -> T:
    """Run `work` outside the sandbox if there is a broker, and otherwise right here."""
    if _broker_jobs is None or _thread.get_ident() in _unconfined_threads:
        return work()
    results: SimpleQueue[tuple[Any, BaseException | None]] = SimpleQueue()
    context, folder = copy_context(), _real_folder and _real_folder()

    def job() -> None:
        _unconfined_threads.add(_thread.get_ident())
        try:
            if folder:
                _libc.chdir(os.fsencode(folder))
            results.put((context.run(work), None))
        except BaseException as error:
            results.put((None, error))
        finally:
            _unconfined_threads.remove(_thread.get_ident())

    _broker_jobs.put(job)
    result, error = results.get()
    if error:
        raise error
    return result  # type: ignore[no-any-return]


def is_wanted() -> bool:
    return os.environ.get("TINE_KERNEL") != "0"


def can_confine_files() -> bool:
    return is_wanted() and _landlock_version() >= 2


def confine(writable: Sequence[str], survives: bool = False) -> list[str]:
    """Confine this thread and all that it starts. Return what the kernel now enforces.

    With `survives`, the process may handle the SIGSYS of a connection, which is then not made.
    """
    held = {"files": _confine_files(writable), "network": confine_network(survives=survives)}
    return [what for what in held if held[what]]


def level(held: Sequence[str]) -> str:
    return "kernel" if len(held) == 2 else f"kernel ({held[0]} only)" if held else "in-process"


def confine_to_port(
    writable: Sequence[str] | None, port: int, watch: Callable[[list[Line]], bool] | None = None
) -> None:
    """Confine a program that must reach one TCP port. `level_with_port` tells what this enforces.

    Without `writable`, files are left to the caller.
    `watch` installs the filter in a way that reports what it denies, and returns whether it could.
    """
    version = _landlock_version()
    guards_port = version >= 4 and _has_filter()
    if version >= 2 and not _confine_files(writable, port if guards_port else None):
        raise OSError("Landlock refused")
    if guards_port and watch and watch(_filter(True, _KILL, *_ARCHITECTURES[os.uname().machine])):
        return
    if guards_port and not confine_network(ip_is_guarded=True):
        raise OSError("seccomp refused")


def level_with_port() -> str:
    version = _landlock_version() if is_wanted() else 0
    if version >= 4 and _has_filter():
        return "kernel"
    return "kernel (files only)" if version >= 2 else "scratch copy only"


def confine_network(ip_is_guarded: bool = False, survives: bool = False) -> bool:
    if not _no_new_privileges() or not _has_filter():
        return False
    if not survives:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    rules = _filter(ip_is_guarded, _TRAP if survives else _KILL, *_ARCHITECTURES[os.uname().machine])
    code = b"".join(struct.pack("HBBI", *line) for line in rules)
    lines = ctypes.create_string_buffer(code, len(code))
    program = struct.pack("HP", len(code) // 8, ctypes.addressof(lines))
    return bool(_libc.prctl(_PR_SET_SECCOMP, ctypes.c_ulong(_SECCOMP_FILTER), program, 0, 0) == 0)


def _has_filter() -> bool:
    return os.uname().machine in _ARCHITECTURES and struct.calcsize("P") == 8


def _filter(
    ip_is_guarded: bool,
    stop: int,
    architecture: int,
    socket: int,
    connect: int,
    sendto: int,
    sendmsg: int,
    sendmmsg: int,
) -> list[Line]:
    """Return classic BPF. The call's number is at offset 0, the architecture at 4, and the arguments from 16 on."""
    deny, allow, kill = ((_RETURN, 0, 0, action) for action in (_DENY, _ALLOW, stop))

    def when(test: int, operand: int, *then: Line) -> list[Line]:
        return [(test, 0, len(then), operand), *then]

    def argument(n: int) -> Line:
        return _LOAD, 0, 0, 16 + 8 * n

    def deny_unless(*allowed: int) -> list[Line]:
        return [*((_IF_EQUAL, len(allowed) - n, 0, value) for n, value in enumerate(allowed)), deny]

    to_ip = allow if ip_is_guarded else kill
    to_ip_address = [*when(_IF_EQUAL, _IPV4_ADDRESS_BYTES, to_ip), *when(_IF_EQUAL, _IPV6_ADDRESS_BYTES, to_ip)]
    # Landlock's port rule holds only for plain TCP, and SCTP can connect through `setsockopt`.
    protocols = (_DEFAULT_PROTOCOL, _TCP) if ip_is_guarded else (_DEFAULT_PROTOCOL, _TCP, _MPTCP)
    known_streams_only = [
        *(argument(0), *deny_unless(_AF_UNIX, _AF_INET, _AF_INET6)),
        *(argument(1), (_AND, 0, 0, _SOCK_TYPE_MASK), *deny_unless(_SOCK_STREAM)),
        *(argument(2), *deny_unless(*protocols)),
        allow,
    ]
    no_fast_open = [*when(_IF_ANY_BIT, _MSG_FASTOPEN, kill), allow]
    calls = [
        *when(_IF_AT_LEAST, _X32_CALLS, deny),
        *when(_IF_EQUAL, _IO_URING_SETUP, deny),
        *when(_IF_EQUAL, connect, argument(2), *to_ip_address, deny),
        *when(_IF_EQUAL, socket, *known_streams_only),
        *when(_IF_EQUAL, sendto, argument(3), *no_fast_open),
        *when(_IF_EQUAL, sendmsg, argument(2), *no_fast_open),
        *when(_IF_EQUAL, sendmmsg, argument(3), *no_fast_open),
    ]
    return [(_LOAD, 0, 0, 4), *when(_IF_EQUAL, architecture, (_LOAD, 0, 0, 0), *calls, allow), deny]


def _landlock_version() -> int:
    return _syscall(_CREATE_RULESET, None, 0, 1) if sys.platform == "linux" else 0


def _confine_files(writable: Sequence[str] | None, port: int | None = None) -> bool:
    if not _no_new_privileges() or (abi := _landlock_version()) < 2:
        return False
    changes = _WRITE_FILE | _REMOVE_AND_MAKE | _REFER | (_TRUNCATE if abi >= 3 else 0)
    # Where it lets IP through, the filter also lets through a Unix address that is as long as an IP address.
    handled = 0 if writable is None else changes | (_RESOLVE_UNIX if port and abi >= 9 else 0)
    scopes = _SCOPE_SIGNAL | (_SCOPE_ABSTRACT_UNIX if port else 0)
    attributes = struct.pack("QQQ", handled, _CONNECT_TCP if port else 0, scopes if abi >= 6 else 0)
    if (ruleset := _syscall(_CREATE_RULESET, attributes, len(attributes), 0)) < 0:
        return False
    for path in filter(os.path.exists, writable or ()):
        allowed = changes if os.path.isdir(path) else changes & (_WRITE_FILE | _TRUNCATE)
        descriptor = os.open(path, os.O_PATH)
        _syscall(_ADD_RULE, ruleset, 1, struct.pack("=Qi", allowed, descriptor), 0)
        os.close(descriptor)
    if port:
        _syscall(_ADD_RULE, ruleset, 2, struct.pack("QQ", _CONNECT_TCP, port), 0)
    held = _syscall(_RESTRICT_SELF, ruleset, 0) == 0
    os.close(ruleset)
    return held


def _no_new_privileges() -> bool:
    return sys.platform == "linux" and not _libc.prctl(_PR_SET_NO_NEW_PRIVS, *map(ctypes.c_ulong, (1, 0, 0, 0)))


def _syscall(*arguments: int | bytes | None) -> int:
    return int(_libc.syscall(*(ctypes.c_long(value) if isinstance(value, int) else value for value in arguments)))
