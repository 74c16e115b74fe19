"""The launcher's hold on one template, and on its copies."""

import ctypes
import errno
import json
import os
import select
import shutil
import signal
import socket
import stat
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, suppress
from contextvars import Context
from functools import cache
from pathlib import Path

from msgspec.structs import replace

from tine.engine import frames
from tine.engine.builder import RunBuilder
from tine.engine.events import condensed
from tine.engine.plan import LOOKED_AT, Alike, Holding, Plan
from tine.errors import RefusedError
from tine.objects.model import Manifest
from tine.runtime import cancellation, environment, launcher
from tine.runtime.launcher import Launch
from tine.runtime.planting import plant
from tine.store.journal import JournalFile
from tine.store.store import Store

_PIDFD_OPEN = 434  # This is the same on every architecture.
_ENDING_SECONDS = 10
_CHUNK_BYTES = 1 << 20
_INTERRUPTED = (-signal.SIGINT, 128 + signal.SIGINT)


class NoCopyError(Exception):
    """The program must start afresh, and nothing has happened that it would repeat. The message says why."""

    def __init__(self, why: str, *, is_of_program: bool = False) -> None:
        super().__init__(why)
        self.is_of_program = is_of_program  # Its other runs are likely to meet the same obstacle.


class Template:
    """Making one runs the program until it is held. `stdin` is its recorded input."""

    def __init__(self, plan: Plan, launch: Launch, stdin: bytes, alike: Alike | None) -> None:
        self._lock = threading.Lock()
        with ExitStack() as stack:
            self._scratch = stack.enter_context(launcher.scratch_folder())
            if plan.mode == "rerun":  # It writes objects that the runs of its copies will name.
                stack.enter_context(Store(Path(plan.store)).in_progress())
            journal = JournalFile.create(Path(self._scratch))
            stack.callback(journal.close)
            self._channel, theirs = map(stack.enter_context, socket.socketpair())
            self._answers = stack.enter_context(self._channel.makefile("rb"))
            holding = Holding(theirs.fileno(), os.getpid(), alike)
            plan = replace(plan, scratch=self._scratch, journal=str(journal.path), template=holding)
            Path(self._scratch, "stdin").write_bytes(stdin)
            began = time.monotonic()
            with theirs, open(Path(self._scratch, "stdin"), "rb") as file:
                # Other tasks may come to use it, so it is in no process group that the first one's cancellation ends.
                process = Context().run(launcher.start_planted, plan, replace(launch, stdin=file))
            stack.callback(process.wait)
            stack.callback(process.kill)
            self._is_held = False
            _on_cancellation(lambda: None if self._is_held else process.kill())
            self._await_holding(process, plan.timeout, journal)
            self._seconds = time.monotonic() - began
            self._frames, self._manifest = condensed(journal), RunBuilder(journal).manifest
            self._paths = self._take_paths(str(launch.folder))
            self._inputs = _inputs(self._manifest, self._paths)
            self.close = stack.pop_all().close

    def is_out_of_date(self) -> bool:
        """Return whether the code, a path that it has looked at, or the installed packages have changed since."""
        return _inputs(self._manifest, self._paths) != self._inputs

    def execute(self, plan: Plan, launch: Launch, journal: JournalFile) -> RunBuilder:
        """Run a copy to its end."""
        plan, failed = replace(plan, journal=str(journal.path)), Path(plan.scratch, "failed")
        try:
            self._copy_scratch_to(plan.scratch)
            plant(plan, launch.command, {}, None)
            journal.extend(self._frames)
            copy = _Copy(self, plan.scratch)
        except OSError as error:
            raise NoCopyError(f"its process could not be copied: {error}") from None
        try:
            _on_cancellation(copy.kill)
            code, signalled = launcher.supervise(copy, plan.timeout and max(0, plan.timeout - self._seconds))
        finally:
            copy.close()
        if failed.exists():
            raise NoCopyError(f"its process could not be copied: {failed.read_text()}")
        return launcher.ended(journal, code, signalled, plan.timeout)

    def ask(self, request: str) -> int:
        with self._lock:
            self._channel.sendall(os.fsencode(request) + b"\n", socket.MSG_NOSIGNAL)
            if not (answer := self._answers.readline()):
                raise ConnectionError("the template has ended")
        return int(answer)

    def _await_holding(self, process: launcher.Child, timeout: float | None, journal: JournalFile) -> None:
        self._channel.settimeout(timeout)
        try:
            self._is_held = bool(self._answers.readline())
        except TimeoutError:
            raise NoCopyError("it timed out before the point at which it would be copied") from None
        self._channel.settimeout(None)
        if not self._is_held:
            with suppress(subprocess.TimeoutExpired):
                if process.wait(_ENDING_SECONDS) in _INTERRUPTED:  # No fresh process must follow a Ctrl-C.
                    raise RefusedError("the program was interrupted", "run it again")
            stop = RunBuilder(journal).stopped
            if stop and stop.verdict == "refused":
                raise NoCopyError(stop.reason, is_of_program=True)
            raise NoCopyError(f"it {'diverges' if stop else 'ends'} before the point at which it would be copied")

    def _take_paths(self, folder: str) -> dict[str, bool]:
        """Return each path that the program has used so far, and whether it has listed it."""
        file = Path(self._scratch, LOOKED_AT)
        looked_at = {path: listed for path, listed in json.loads(file.read_text()).items() if _is_input(path)}
        file.unlink()
        read = (frames.absolute(name, folder) for name in self._manifest.code | self._manifest.files)
        return dict.fromkeys(read, False) | looked_at

    def _copy_scratch_to(self, other: str) -> None:
        def own_files(folder: str, names: list[str]) -> list[str]:
            return [name for name in names if name.endswith(".journal")] if folder == self._scratch else []

        shutil.copytree(
            self._scratch, other, symlinks=True, ignore=own_files, copy_function=_copy_with_holes, dirs_exist_ok=True
        )


class _Copy:
    """A process that its template must reap. Until the template is asked to, no other process can get its id."""

    def __init__(self, template: Template, scratch: str) -> None:
        self._template, self._leads = template, bool(cancellation.CURRENT.get())  # Its children are cancelled too.
        self.pid = template.ask(f"{'lead' if self._leads else 'copy'} {scratch}")
        self._descriptor: int | None = None
        self._code: int | None = None

    def wait(self, timeout: float | None = None) -> int:
        if self._code is None:
            with suppress(ProcessLookupError):  # It was killed together with its template.
                self._descriptor = self._descriptor or _descriptor_of(self.pid)
                poller = select.poll()
                poller.register(self._descriptor, select.POLLIN)
                if not poller.poll(None if timeout is None else timeout * 1000):
                    raise subprocess.TimeoutExpired("", timeout or 0)
            self._code = -signal.SIGKILL
            with suppress(OSError):
                self._code = self._template.ask(f"reap {self.pid}")
        return self._code

    def send_signal(self, number: int, /) -> None:
        if self._code is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def kill(self) -> None:
        if self._code is None:
            with suppress(ProcessLookupError):
                (os.killpg if self._leads else os.kill)(self.pid, signal.SIGKILL)

    def close(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)


@cache
def can_copy() -> bool:
    if sys.platform != "linux" or not os.path.isdir("/proc/self/fdinfo"):
        return False
    with suppress(OSError):
        os.close(_descriptor_of(os.getpid()))
        return True
    return False


def _descriptor_of(pid: int) -> int:
    """Return one that is readable once the process has ended. Portable builds of Python lack `os.pidfd_open`."""
    libc = ctypes.CDLL(None, use_errno=True)
    if (descriptor := libc.syscall(*map(ctypes.c_long, (_PIDFD_OPEN, pid, 0)))) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return int(descriptor)


def _on_cancellation(end: Callable[[], object]) -> None:
    if awaited := cancellation.CURRENT.get():
        awaited.add(end)


def _copy_with_holes(path: str, other: str) -> None:
    """A large file that the program only appends to is mostly a hole in the overlay."""
    found = os.stat(path)
    if found.st_blocks * 512 >= found.st_size:
        shutil.copyfile(path, other)
    else:
        with open(path, "rb") as source, open(other, "wb") as target:
            target.truncate(found.st_size)
            for start, end in _parts_with_data(source.fileno()):
                target.seek(start)
                for at in range(start, end, _CHUNK_BYTES):
                    target.write(os.pread(source.fileno(), min(_CHUNK_BYTES, end - at), at))
    shutil.copystat(path, other)


def _parts_with_data(descriptor: int) -> Iterator[tuple[int, int]]:
    end = 0
    while True:
        try:
            start = os.lseek(descriptor, end, os.SEEK_DATA)
        except OSError as error:
            if error.errno == errno.ENXIO:
                return
            raise
        end = os.lseek(descriptor, start, os.SEEK_HOLE)
        yield start, end


def _is_input(path: str) -> bool:
    return frames.is_own_file(path) and not path.startswith(("/proc/", "/sys/", "/dev/"))


def _inputs(manifest: Manifest, paths: Mapping[str, bool]) -> list[object]:
    def state(path: str, is_listed: bool) -> object:
        with suppress(OSError, ValueError):
            found = os.stat(path)
            if stat.S_ISDIR(found.st_mode) and not is_listed:
                return found.st_ino
            return found.st_ino, found.st_size, found.st_ctime_ns
        return None

    return [*map(state, paths, paths.values()), environment.installed(manifest)]
