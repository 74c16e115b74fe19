"""Runs inside the launched program, before its first line, and starts the engine that the launcher planned."""

import atexit
import builtins
import os
import re
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from importlib.machinery import SourceFileLoader
from pathlib import Path
from typing import Any, NoReturn

import msgspec

from tine import sandbox
from tine.capture import boundaries, hooks
from tine.capture.boundary import Boundary, Function, Patch, apply, install, where_present
from tine.capture.files.native_writes import NativeWrites
from tine.capture.guard import CAPTURED_CLIENTS, NATIVE_CLIENTS, ONLY_IN_TOOLS, is_captured
from tine.engine import frames, lanes
from tine.engine.background import START_UP_LANE
from tine.engine.builder import RunBuilder
from tine.engine.engine import WRAP_IT, Engine
from tine.engine.events import Attached, Missed, Stopped, append_event, refusal
from tine.engine.lanes import Lane
from tine.engine.plan import Plan
from tine.engine.session import Session
from tine.errors import TineError
from tine.objects.codec import escape_surrogates
from tine.objects.model import Gap
from tine.runtime import kernel
from tine.runtime.code.keep import close_and_keep
from tine.runtime.debugger import breakpoints
from tine.runtime.successor import follow_exec, take_over
from tine.runtime.workers import end_with_parent, follow_workers
from tine.store.journal import JournalFile

# These only find an interpreter and start it.
_PLAIN_LAUNCHERS = re.compile("uv|env|poetry|pipenv|pdm|hatch|conda|pyenv|dotenv|timeout|nice|time")
_exit, _stat = os._exit, os.stat
_covering: list[tuple[Engine, Callable[..., None]]] = []  # The engine of the whole process, and how it ends.


def attach(scratch: str, boot_folder: str) -> None:
    plan = msgspec.json.decode(Path(scratch, "plan").read_bytes(), type=Plan)
    if plan.mode == "record" and kernel.is_started_by(sys.orig_argv):
        return None
    journal = JournalFile.join(Path(plan.journal))
    seed = os.environ.get("PYTHONHASHSEED", "")
    hash_seed = int(seed) if seed.isdigit() else None
    _restore_environment(plan, boot_folder)
    if (command := _claim(Path(scratch, "command"))) is None:
        return _decline(plan, journal)
    if plan.worker:
        _cover_worker(plan, journal)
        return follow_workers(_cover_worker, hash_seed)
    if plan.debugging:
        from tine.runtime.debugger import attaching, clock

        clock.install()  # It goes beneath the clock's boundary.
    if plan.template:
        from tine.runtime.templates.holding import Holder
    if plan.run:
        _ignore_stale_bytecode()
    engine = _start_engine(plan, journal, halt)
    engine.recorder.describe("hash_seed", hash_seed)
    holder = Holder(engine, journal, partial(_set_out, engine)) if plan.template else None
    engine.recorder.append(Attached(_confine(engine) if plan.mode in ("replay", "rerun") else ""))
    if plan.debugging:  # A debugger's threads must inherit the sandbox.
        attaching.attach(engine, plan.debugging, halt)
    if plan.mode == "replay":
        breakpoints.take_over()
    native_writes = Session(engine.main).part(NativeWrites)
    if plan.mode == "record":
        native_writes.watch()
    if plan.mode == "resume":
        _refuse_native_clients(engine)
    is_kernel = plan.mode == "record" and kernel.is_kernel(sys.orig_argv)
    # This may run the user's redaction hook, so it comes after the sandbox.
    if is_kernel:
        describe_launch(engine, command, kernel.launch_of(engine, command))
    elif not plan.is_successor:
        _describe_command(engine, command)
    engine.recorder.flush()
    at_exit(engine, lambda status=None: close_and_keep(engine, journal))
    begins = kernel.CELLS if is_kernel else engine.recorded.begins
    engine.recorder.describe("begins", begins)
    follow_exec(engine, hash_seed)
    follow_workers(_cover_worker, hash_seed)
    if begins == kernel.CELLS:
        kernel.follow_cells(engine)
    if not is_kernel:
        lanes.cover_process(Lane(engine, START_UP_LANE, is_recorded=False) if begins else engine.main)
    return holder.watch(command) if holder else None


def _set_out(engine: Engine, command: list[str]) -> None:
    """Start a copy of a template on its own way. Nothing of the template's sandbox is left in it."""
    engine.recorder.append(Attached(_confine(engine)))
    if engine.is_strict:  # It is of another run than the template.
        _describe_command(engine, command)
        engine.recorder.flush()


def _start_engine(plan: Plan, journal: JournalFile, stop: Callable[[], NoReturn]) -> Engine:
    try:
        engine = Engine(plan, journal, stop)
        so_far = RunBuilder(journal) if plan.is_successor else None
        if so_far:
            engine.reads.skip(so_far.reads)
        boundaries.start(Session(engine.main), engine.plugins)
        if so_far and plan.handover:
            take_over(engine, plan.handover, so_far.manifest)
    except TineError as error:
        append_event(journal, refusal(error))
        stop()
    return engine


def _cover_worker(plan: Plan, journal: JournalFile | None = None) -> None:
    def halt_all() -> NoReturn:
        assert plan.worker
        with suppress(OSError), lanes.suppress_capture():
            sandbox.unconfined(partial(os.kill, plan.worker.first_process, signal.SIGKILL))
        halt()

    engine = _start_engine(plan, journal or JournalFile.join(Path(plan.journal)), halt_all)
    if plan.run:
        end_with_parent(halt)
    if plan.mode == "replay":
        breakpoints.take_over()
    if plan.mode == "rerun":  # A replay's worker has inherited the sandbox.
        _confine(engine)
    at_exit(engine, lambda status=None: engine.close())
    lanes.cover_process(engine.main)


def at_exit(engine: Engine, finish: Callable[..., None]) -> None:
    """Call `finish` at the exit, after the program's own exit handlers. `os._exit` passes it the status."""
    _watch_exits()
    atexit.register(finish)
    _covering[:] = [(engine, finish)]


def close(engine: Engine) -> None:
    """Close the run of a launched program before its exit, and as that would."""
    for finish in [finish for each, finish in _covering if each is engine]:
        finish()
    engine.close()


@cache
def _watch_exits() -> None:
    def finishing_first(original: Function) -> Function:
        def exit_(status: int) -> None:
            for _, finish in _covering:
                finish(status)
            original(status)

        return exit_

    def leave_to_parent() -> None:
        for engine, _ in _covering:
            engine.closed = engine.detached = True
            engine.on_close.clear()
            engine.recorder.abandon()

    apply([Patch(os, "_exit", finishing_first)])
    os.register_at_fork(after_in_child=leave_to_parent)


def _ignore_stale_bytecode() -> None:
    """Python misses an edit that keeps a file's size and is made in the same second. The old code would then pass."""

    def checking(original: Function) -> Function:
        def get_data(loader: SourceFileLoader, path: str) -> Any:
            is_own_bytecode = str(path).endswith(".pyc") and frames.is_own_file(loader.path)
            if is_own_bytecode and _stat(path).st_mtime_ns <= _stat(loader.path).st_ctime_ns:
                raise FileNotFoundError(path)
            return original(loader, path)

        return get_data

    apply([Patch(SourceFileLoader, "get_data", checking)])


def _restore_environment(plan: Plan, boot_folder: str) -> None:
    del os.environ["TINE_SESSION"]
    path = os.pathsep.join(
        entry for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if entry != boot_folder
    )
    for name, value in (("PYTHONPATH", path), ("PYTHONHASHSEED", plan.hash_seed)):
        os.environ.pop(name, None)
        if value:
            os.environ[name] = value


def _claim(path: Path) -> list[str] | None:
    """A shell script may start several Python programs. The first gets the engine."""
    try:
        mine = path.rename(path.with_suffix(".claimed"))
    except FileNotFoundError:
        return None
    command = [os.fsdecode(word) for word in mine.read_bytes().split(b"\0")]
    mine.unlink()
    return command


def _decline(plan: Plan, journal: JournalFile) -> None:
    detail = f"a second Python program ({escape_surrogates(os.path.basename(sys.argv[0]))})"
    remedy = "record each program on its own"
    if plan.run:
        append_event(journal, Stopped("diverged", f"blocked {detail}, which tine does not capture", hint=remedy))
        halt()
    append_event(journal, Missed(Gap("process", detail, remedy, needs_world=True)))
    journal.close()


def _describe_command(engine: Engine, command: list[str]) -> None:
    """A replay starts the Python program alone: what a wrapper script does would really happen again."""
    _, *arguments = sys.orig_argv
    name = os.path.basename(command[0])
    is_script = bool(arguments) and os.path.basename(arguments[0]) == name and arguments[1:] == command[1:]
    direct = is_script or (name.startswith(("python", "pypy")) and arguments == command[1:])
    launch = command if direct else [frames.relative(sys.executable, engine.folder), *arguments]
    if not direct and not _PLAIN_LAUNCHERS.fullmatch(name):
        remedy = "a replay starts only the Python program; record that directly"
        engine.gap("process", f"what {name} does around the Python program", remedy)
    describe_launch(engine, command, launch)


def describe_launch(engine: Engine, command: list[str], launch: list[str]) -> None:
    engine.recorder.describe("command", partial(_scrubbed, engine, command))
    engine.recorder.describe("launch", partial(_scrubbed, engine, launch))
    folder = os.path.relpath(engine.folder, os.path.realpath(os.path.dirname(engine.plan.store)))
    engine.recorder.describe("folder", "." if folder.startswith("..") else escape_surrogates(folder))


def _scrubbed(engine: Engine, words: list[str]) -> list[str]:
    return [escape_surrogates(word) for word in engine.credentials.command(words)]


def _confine(engine: Engine) -> str:
    """Enter the sandbox, and return how far it is enforced."""
    plan = engine.plan
    sys.dont_write_bytecode = True
    if plan.mode == "rerun":
        sandbox.start_broker()
        _let_live_calls_out()
    views = [] if plan.worker else Session(engine.main).files.show_to_native_code()
    held = sandbox.confine([plan.scratch, *views, *sandbox.DEVICES, plan.store]) if sandbox.is_wanted() else []
    if len(held) < 2 and any(gap.boundary == "native" for gap in engine.playback.base.gaps):
        engine.recorder.append(Attached("in-process"))
        reason = "the run uses native code, and without the kernel's help nothing would stop its effects"
        engine.refuse(reason, WRAP_IT)
    return sandbox.level(held)


def _refuse_native_clients(engine: Engine) -> None:
    """A resume has no sandbox, so nothing would keep a native client from repeating its effects."""

    session = Session(engine.main)

    def refuse(name: str, _: object = None) -> None:
        if (lanes.current() or name in CAPTURED_CLIENTS) and not (engine.is_live or is_captured(name, session)):
            engine.refuse(f"the program loads the native client {name}, whose effects could be repeated", ONLY_IN_TOOLS)

    for name in NATIVE_CLIENTS:
        (hooks.after_import if name in CAPTURED_CLIENTS else hooks.before_import)(name, partial(refuse, name))


@cache
def _let_live_calls_out() -> None:
    """A live call that is a coroutine, or part of one, runs on a confined thread. Let out what it may need."""

    def outside(original: Function) -> Function:
        def call(*arguments: Any, **options: Any) -> Any:
            work = partial(original, *arguments, **options)
            return sandbox.unconfined(work) if lanes.is_live_call() else work()

        return call

    def for_sockets(socket: Any) -> list[Patch]:
        return [Patch(socket, "getaddrinfo", outside), *where_present(socket.socket, outside, "connect", "connect_ex")]

    def for_files(os: Any) -> list[Patch]:
        names = ("open", "mkdir", "remove", "unlink", "rmdir", "rename", "replace", "system")
        return [Patch(builtins, "open", outside), *where_present(os, outside, *names)]

    def for_children(subprocess: Any) -> list[Patch]:
        return [Patch(subprocess.Popen, "_execute_child", outside)]

    install(
        [
            Boundary("socket", "socket", for_sockets),
            Boundary("file", "os", for_files),
            Boundary("process", "subprocess", for_children),
        ]
    )


def halt() -> NoReturn:
    """End the process at once, so that no `except` or `finally` of the program runs after a divergence."""
    for stream in (sys.stdout, sys.stderr):
        with suppress(Exception):
            stream.flush()
    _exit(1)
