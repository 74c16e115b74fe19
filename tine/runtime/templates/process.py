"""What `fork` does not copy. Each such thing is made anew in a copy, or else is a reason to make no copy.

Python's own fork handlers are not run. The program has asked for no fork, and they would reseed its generators and
forget its event loop.
"""

import _socket
import ctypes
import gc
import os
import select
import signal
import stat
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from tine import descriptors
from tine.engine.files.base import is_within
from tine.runtime.templates.stand_in import note_task

_SETTLING_SECONDS = 2  # A thread that has done its last work gets this long to come to rest.
_AT_WORK, _HAVE_STATE = "other threads are at work", "the threads of a pool have state of their own"
_SHARED_DEVICES = ("/dev/null", "/dev/zero", "/dev/random", "/dev/urandom")

_libc = ctypes.PyDLL(None, use_errno=True)
_exit, _monotonic, _sleep = os._exit, time.monotonic, time.sleep  # taken now, before any interceptor replaces them


class ObstacleError(Exception):
    """A copy of this process might not behave as a fresh one. The message says why."""


@dataclass(frozen=True)
class _File:
    descriptor: int
    path: str
    flags: int
    position: int


def fork() -> int:
    if (child := _libc.fork()) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return int(child)


class Process:
    """This process, at rest. Making one ends its idle threads, and raises `ObstacleError` if it cannot be copied."""

    def __init__(self, scratch: str) -> None:
        self._scratch = os.path.realpath(scratch)
        _check_program()
        threads, pools, thread_locals, loops = _instances(
            (threading.__name__, "Thread"),
            ("concurrent.futures.thread", "ThreadPoolExecutor"),
            ("_thread", "_local"),
            ("asyncio.selector_events", "BaseSelectorEventLoop"),
        )
        _end_idle_workers(pools, thread_locals)
        _check_alone(threads)
        self._running_loop = sys.modules["asyncio"]._get_running_loop() if loops else None
        self._loops = [loop for loop in loops if getattr(loop, "_ssock", None)]
        self._files = list(self._open_files())
        self._check_shared_memory()

    def renew(self, scratch: str) -> None:
        """In a copy, let go of all that is shared with the template. `scratch` holds a copy of its scratch files."""

        def moved(path: str) -> str:
            return scratch + path.removeprefix(self._scratch) if is_within(path, self._scratch) else path

        note_task()
        os.chdir(moved(os.getcwd()))
        for file in self._files:
            opened = os.open(moved(file.path), file.flags)
            os.lseek(opened, file.position, os.SEEK_SET)
            _replace(file.descriptor, opened)
        for loop in self._loops:
            _renew_loop(loop)
        if self._running_loop:  # Python 3.11 keeps it under the id of the process.
            sys.modules["asyncio"]._set_running_loop(self._running_loop)

    def _open_files(self) -> Iterator[_File]:
        known = {*descriptors.kept, *(each for loop in self._loops for each in _descriptors_of(loop))}
        seen = set()
        for descriptor in map(int, os.listdir("/proc/self/fd")):
            place = f"/proc/self/fd/{descriptor}"
            if descriptor in known or not os.path.lexists(place) or (path := os.readlink(place)) in _SHARED_DEVICES:
                continue
            found, facts = os.stat(place), _facts_of(descriptor)
            flags, identity = int(facts["flags"], 8), (found.st_dev, found.st_ino)
            is_own = flags & os.O_ACCMODE == os.O_RDONLY or is_within(path, self._scratch)
            is_plain = stat.S_ISREG(found.st_mode) and found.st_nlink and not path.startswith("/proc/")
            # Two descriptors of one file may share their position.
            if not (is_own and is_plain) or "lock" in facts or identity in seen:
                raise ObstacleError(f"it has {_described(path, found.st_mode, self._scratch)} open")
            seen.add(identity)
            yield _File(descriptor, path, flags, int(facts["pos"]))

    def _check_shared_memory(self) -> None:
        with open("/proc/self/maps", errors="replace") as maps:
            for _, access, *rest in map(str.split, maps):
                if access.endswith("s") and ("w" in access or is_within(rest[-1], self._scratch)):
                    raise ObstacleError("it has shared memory")


def _check_program() -> None:
    if threading.current_thread() is not threading.main_thread():
        raise ObstacleError(_AT_WORK)
    if sys.gettrace() or sys.getprofile():
        raise ObstacleError("a debugger or a profiler watches it")
    if "gevent" in sys.modules or "eventlet" in sys.modules:
        raise ObstacleError("it has green threads")
    if any(signal.getitimer(timer)[0] for timer in (signal.ITIMER_REAL, signal.ITIMER_VIRTUAL, signal.ITIMER_PROF)):
        raise ObstacleError("it has set an alarm")
    with suppress(ChildProcessError):
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        raise ObstacleError("it has a child process")


def _instances(*names: tuple[str, str]) -> list[list[Any]]:
    """Find the objects of some classes, each named with its module. None of the program's code runs for this."""
    objects = gc.get_objects()
    types = {id(type(each)): type(each) for each in objects}
    found: list[list[Any]] = []
    places: dict[int, list[Any]] = {}
    for module, name in names:
        found.append([])
        base = getattr(sys.modules.get(module), name, None)
        places |= {key: found[-1] for key, each in types.items() if base and type.__subclasscheck__(base, each)}
    for each in objects:
        if id(type(each)) in places:
            places[id(type(each))].append(each)
    return found


def _end_idle_workers(pools: list[Any], thread_locals: list[Any]) -> None:
    """A pool starts new workers when it needs them. They are as good as the old, unless those had state."""
    before = _thread_local_values(thread_locals)
    for pool in pools:
        workers = [thread for thread in pool._threads if thread.is_alive()]
        if not workers or pool._shutdown:
            continue
        if _has_initializer(pool):
            raise ObstacleError(_HAVE_STATE)
        _end_workers(pool, workers)
    if _thread_local_values(thread_locals) != before:
        raise ObstacleError(_HAVE_STATE)


def _has_initializer(pool: Any) -> bool:
    if hasattr(pool, "_create_worker_context"):  # Python 3.14 has moved it there.
        return bool(getattr(pool._create_worker_context(), "initializer", True))
    return bool(getattr(pool, "_initializer", True))


def _end_workers(pool: Any, workers: list[threading.Thread]) -> None:
    def is_idle() -> bool:
        frames = sys._current_frames()
        places = [frames.get(worker.ident or 0) for worker in workers]
        waits = (place and place.f_code.co_name == "_worker" and "work_item" not in place.f_locals for place in places)
        return bool(pool._work_queue.empty()) and all(waits)

    if not _soon(is_idle):
        raise ObstacleError(_AT_WORK)
    pool._shutdown = True
    pool._work_queue.put(None)  # Each worker passes this on to the next, and ends.
    if not _soon(lambda: not any(worker.is_alive() for worker in workers)):
        raise ObstacleError(_AT_WORK)
    while not pool._work_queue.empty():
        pool._work_queue.get()
    pool._shutdown, pool._threads, pool._idle_semaphore = False, set(), threading.Semaphore(0)


def _thread_local_values(thread_locals: list[Any]) -> int:
    """A `threading.local` refers to a table that holds the attributes of each thread."""
    others = (each for each in thread_locals if not type(each).__module__.startswith("tine."))
    tables = (table for each in others for table in gc.get_referents(each) if type(table) is dict)
    return sum(len(values) for table in tables for values in table.values() if type(values) is dict)


def _check_alone(threads: list[threading.Thread]) -> None:
    for thread in threads:
        if thread.ident and type(thread).__name__ not in ("_MainThread", "_DummyThread"):
            if thread.is_alive():
                raise ObstacleError(_AT_WORK)
            # A copy's libc gives the id of an ended thread to a new one, and Python 3.13 would then wait for that.
            threading.Thread.join(thread)
    # OpenBLAS ends its threads before any fork, and starts them again when it needs them.
    if (child := fork()) == 0:
        _exit(0)
    os.waitpid(child, 0)
    # The real main thread sleeps beside its stand-in.
    if not _soon(lambda: len(os.listdir("/proc/self/task")) == 2):
        raise ObstacleError(_AT_WORK)


def _soon(holds: Callable[[], bool]) -> bool:
    deadline = _monotonic() + _SETTLING_SECONDS
    while not holds():
        if _monotonic() > deadline:
            return holds()
        _sleep(0.001)
    return True


def _facts_of(descriptor: int) -> dict[str, str]:
    with open(f"/proc/self/fdinfo/{descriptor}") as file:
        return {name: value for name, _, value in (line.partition(":") for line in file)}


def _described(path: str, mode: int, scratch: str) -> str:
    if path.startswith(os.sep):
        return "a temporary file" if is_within(path, scratch) and path.endswith("(deleted)") else os.path.basename(path)
    return "a socket" if stat.S_ISSOCK(mode) else "a pipe" if stat.S_ISFIFO(mode) else "an event loop of another kind"


def _descriptors_of(loop: Any) -> list[int]:
    """Return those of an asyncio loop that watches nothing but the pair of sockets by which it is woken."""
    if type(loop._selector).__name__ != "EpollSelector" or len(loop._selector.get_map()) != 1:
        raise ObstacleError("its event loop watches a socket or a pipe")
    return [loop._selector.fileno(), loop._ssock.fileno(), loop._csock.fileno()]


def _renew_loop(loop: Any) -> None:
    poller, *ends = _descriptors_of(loop)
    for descriptor, end in zip(ends, _socket.socketpair(), strict=True):
        end.setblocking(False)
        _replace(descriptor, end.detach())
    with select.epoll() as new:
        new.register(ends[0], select.EPOLLIN)
        _replace(poller, os.dup(new.fileno()))


def _replace(descriptor: int, new: int) -> None:
    """Put another open file under a number. The interceptors must not take that for the program's doing."""
    is_inherited = os.get_inheritable(descriptor)
    if _libc.dup2(new, descriptor) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    os.set_inheritable(descriptor, is_inherited)
    _libc.close(new)
