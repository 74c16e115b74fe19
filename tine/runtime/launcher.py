"""Starts a command with an engine planted in it, passes signals through, and reads its journal when it has ended."""

import os
import re
import shutil
import signal
import subprocess
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from types import FrameType
from typing import IO, Any, Protocol

from msgspec.structs import replace

from tine.engine.builder import RunBuilder
from tine.engine.events import Begun, Exited, Missed, Stopped, append_event
from tine.engine.plan import Plan
from tine.errors import InputError, StoreError
from tine.objects.codec import Value
from tine.objects.model import Gap
from tine.runtime import cancellation
from tine.runtime.planting import plant
from tine.store.journal import JournalFile

Stream = IO[Any] | int | None

_PASSED_ON = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
_SHARES_SIGNALS = ContextVar("shares signals", default=False)


class Child(Protocol):
    pid: int

    def wait(self, timeout: float | None = None) -> int: ...

    def send_signal(self, number: int, /) -> None: ...

    def kill(self) -> None: ...


class Launch(Value, frozen=True):
    command: Sequence[str]
    folder: Path
    environ: Mapping[str, str]
    hash_seed: int | None
    stdin: Stream = None
    stdout: Stream = None
    stderr: Stream = None
    descriptors: Sequence[int] = ()  # The command inherits these too.


def check_program(name: str) -> None:
    if not shutil.which(name):
        raise _cannot_run(name, "it is not executable" if os.path.exists(name) else "no such command")


def _cannot_run(name: str, why: object) -> InputError:
    hint = f"start it with its interpreter: -- python {name}" if name.endswith(".py") else "check the command and PATH"
    return InputError(f"cannot run {name}: {why}", hint)


def start_planted(plan: Plan, launch: Launch) -> subprocess.Popen[bytes]:
    environ = plant(plan, launch.command, launch.environ, launch.hash_seed)
    channels = [each.channel for each in (plan.debugging, plan.template) if each]
    return start(replace(launch, environ=environ, descriptors=channels), _outer_sandbox(plan), close_fds=bool(plan.run))


def _run(plan: Plan, launch: Launch) -> tuple[int | None, bool]:
    """Return the exit code, which is negative for a signal and None for a time-out, and whether we got a signal."""
    scratch = Path(plan.scratch)
    code, signalled = supervise(start_planted(plan, launch), plan.timeout)
    signalled = signalled and not plan.debugging  # Ctrl-C at a debugger's prompt does not reach the program.
    if (scratch / "failed").exists():
        _, python, why = (scratch / "failed").read_text().split("\n", 2)
        raise InputError(f"tine cannot start in {python}: {why}", "install tine for that Python, 3.11 or later")
    return code, signalled


def _outer_sandbox(plan: Plan) -> Callable[[], object] | None:
    """Return what confines a replay before it starts, in case its command is no Python program."""
    if plan.mode != "replay":
        return None
    from tine import sandbox

    return sandbox.confine_network if sandbox.is_wanted() else None


def start(launch: Launch, confine: Callable[[], object] | None, close_fds: bool = True) -> subprocess.Popen[bytes]:
    streams: dict[str, Any] = {"stdin": launch.stdin, "stdout": launch.stdout, "stderr": launch.stderr}
    streams["pass_fds"] = launch.descriptors
    awaited = cancellation.CURRENT.get()
    streams |= {"process_group": 0} if awaited else {}  # The command may be a shell, with the program as its child.
    try:
        child = subprocess.Popen(
            launch.command, preexec_fn=confine, close_fds=close_fds, cwd=launch.folder, env=launch.environ, **streams
        )
    except (OSError, ValueError, subprocess.SubprocessError) as error:
        raise _cannot_run(launch.command[0], getattr(error, "strerror", error)) from None
    if awaited:
        awaited.add(partial(_kill_group, child))
    return child


def _kill_group(child: subprocess.Popen[bytes]) -> None:
    if child.returncode is None:  # Once it has been waited for, its id may be another's.
        with suppress(ProcessLookupError):
            os.killpg(child.pid, signal.SIGKILL)


def supervise(child: Child, timeout: float | None) -> tuple[int | None, bool]:
    with _passing_signals_to(child) as signals:
        try:
            code = child.wait(timeout)
        except subprocess.TimeoutExpired:
            child.kill()
            child.wait()
            code = None
    if signals and _SHARES_SIGNALS.get():
        signal.raise_signal(signals[0])
    return code, bool(signals) and code is not None


@contextmanager
def sharing_signals() -> Iterator[None]:
    """Within the block, a signal is meant for more than the one program. We take it too, once that has ended."""
    token = _SHARES_SIGNALS.set(True)
    try:
        yield
    finally:
        _SHARES_SIGNALS.reset(token)


@contextmanager
def _passing_signals_to(child: Child) -> Iterator[list[int]]:
    """Ctrl-C reaches the whole process group, and `kill` only us. The child must get each signal exactly once.

    A handler cannot tell the two apart, so an idle process in the group stands witness: if it dies, the child has it.
    A signal that we were started to ignore is passed on too. The child inherited that, but may have set a handler.
    """
    received: list[int] = []
    if threading.current_thread() is not threading.main_thread():
        yield received
        return
    handlers = {number: signal.getsignal(number) for number in _PASSED_ON if signal.getsignal(number) is not None}
    witnesses: list[subprocess.Popen[bytes] | None] = [None]

    def pass_on(number: int, frame: FrameType | None) -> None:
        if handlers[signal.Signals(number)] != signal.SIG_IGN or not _ignores(child, number):
            received.append(number)
        try:
            if witness := witnesses[-1]:
                witness.wait(0.1)
                witnesses.append(_witness())
                return
        except subprocess.TimeoutExpired:
            pass
        child.send_signal(number)

    for number in handlers:
        signal.signal(number, pass_on)
    try:
        witnesses.append(_witness())  # Started any earlier, it would ignore what we did.
        yield received
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        for witness in filter(None, witnesses):
            witness.communicate()


def _ignores(child: Child, number: int) -> bool:
    with suppress(OSError):
        ignored = re.search(rb"^SigIgn:\s+(\w+)", Path(f"/proc/{child.pid}/status").read_bytes(), re.MULTILINE)
        return bool(ignored and int(ignored[1], 16) & (1 << (number - 1)))
    return False


def _witness() -> subprocess.Popen[bytes] | None:
    with suppress(OSError):
        quiet = subprocess.DEVNULL
        return subprocess.Popen(
            ["/bin/sh", "-c", "ulimit -c 0; read _"], stdin=subprocess.PIPE, stdout=quiet, stderr=quiet
        )
    return None


def scratch_folder() -> TemporaryDirectory[str]:
    return TemporaryDirectory(prefix="tine-", ignore_cleanup_errors=True)


@contextmanager
def journalled(folder: Path, begun: Begun) -> Iterator[JournalFile]:
    """Open a journal. If sealing fails, it stays, and the next command that opens the store tries again."""
    journal = JournalFile.create(folder)
    try:
        try:
            append_event(journal, begun)
        except OSError as error:
            raise StoreError(f"cannot write to {folder}: {error}", "free some disk space") from None
        yield journal
    except BaseException:
        if not RunBuilder(journal).went_live:
            journal.discard()
        raise
    else:
        journal.discard()
    finally:
        journal.close()


def run_to_end(plan: Plan, launch: Launch, journal: JournalFile) -> RunBuilder:
    plan = replace(plan, journal=str(journal.path), hash_seed=launch.environ.get("PYTHONHASHSEED"))
    return ended(journal, *_run(plan, launch), plan.timeout)


def ended(journal: JournalFile, code: int | None, signalled: bool, timeout: float | None) -> RunBuilder:
    try:
        if code is None:
            append_event(
                journal,
                Stopped("refused", f"timed out after {timeout:g} seconds", hint="raise --timeout", cause="time-out"),
            )
        elif signalled and code >= 0:
            append_event(
                journal, Missed(Gap("signal", "a signal that the program handled", "a replay does not send it"))
            )
        append_event(journal, Exited(code))
    except OSError as error:
        raise StoreError(f"cannot write to {journal.path.parent}: {error}", "free some disk space") from None
    return RunBuilder(journal)
