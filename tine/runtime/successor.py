"""Follows `exec` into the Python program that takes this one's place.

The new program starts an engine of its own, on the same journal. It learns what the first has matched and changed as
a worker does, through `Siblings`.
"""

import os
import sys
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from msgspec.structs import replace

from tine import sandbox
from tine.capture.boundary import Boundary, Function, Patch, install
from tine.capture.files.tracker import FileTracker
from tine.engine import lanes
from tine.engine.engine import Engine
from tine.engine.events import Stopped
from tine.engine.files.base import content_of
from tine.engine.plan import Handover
from tine.engine.session import Session
from tine.errors import InputError
from tine.objects.model import Gap, Manifest
from tine.runtime.planting import check_command, plant

_REMEDY = "start it with subprocess.run, or record the second program itself"


def follow_exec(engine: Engine, hash_seed: int | None) -> None:
    def following(original: Function) -> Function:
        def exec_(path: Any, arguments: Any, *env: Any, **options: Any) -> Any:
            lane = lanes.current()
            if not (lane and lane.is_recorded and lane.owner is engine) or isinstance(path, int):
                return original(path, arguments, *env, **options)
            engine.before_unshared("it calls exec")
            with lanes.suppress_capture():
                os.stat(path)  # `execvp` tries each folder of PATH, and to miss is no attempt.
                is_followed = _can_hand_over(engine) and _starts_this_python(os.fsdecode(path), arguments)
            if not is_followed:
                return original(path, arguments, *env, **options)
            given = env[0] if env else options.get("env", os.environ)
            return _hand_over(engine, partial(execve, path, arguments), given, hash_seed)

        return exec_

    execve = os.execve
    install([Boundary("process", "os", lambda os: [Patch(os, name, following) for name in ("execv", "execve")])])


def take_over(engine: Engine, handover: Handover, so_far: Manifest) -> None:
    import pickle

    with engine.locked(), open(handover.secrets, "rb") as file:
        engine.credentials.known.learn_from(pickle.load(file))
        engine.main.tips = frozenset(handover.tips)
        Session(engine.main).part(FileTracker).take_over(so_far, handover.unseen)


def _can_hand_over(engine: Engine) -> bool:
    """Placeholders are numbered within one process, and a resume changes its files in mid-run."""
    if engine.siblings.has_workers:
        return False
    return not (engine.recorder.has_steps and (engine.credentials.redactor or engine.plan.mode == "resume"))


def _starts_this_python(path: str, arguments: Sequence[Any]) -> bool:
    """tine might fail to start in any other, and would then end a program that it only records."""
    words = list(map(os.fsdecode, arguments))
    if (start := content_of(path, 256)).startswith(b"#!"):
        words = os.fsdecode(start[2:].partition(b"\n")[0]).split() or [""]
    try:
        check_command(["python", *words[1:]])
    except InputError:
        return False
    program = words[0] if start.startswith(b"#!") else path
    return os.access(path, os.X_OK) and os.path.realpath(program) == os.path.realpath(sys.executable)


def _hand_over(engine: Engine, execve: Function, given: Mapping[Any, Any], hash_seed: int | None) -> Any:
    environ = {os.fsdecode(name): os.fsdecode(value) for name, value in given.items()}
    engine.close()
    with lanes.suppress_capture():
        if not _can_hand_over(engine):  # A file that was still open has become a step.
            return _unfollowed(engine, partial(execve, environ))
        plan = replace(engine.plan, hash_seed=environ.get("PYTHONHASHSEED"), is_successor=True)
        if engine.recorder.has_steps or plan.handover:
            plan = replace(plan, handover=_handover(engine))
        environ = plant(plan, [], environ, None if (plan.hash_seed or "").isdigit() else hash_seed)
        try:
            # The new program keeps the sandbox of the thread that starts it, and a rerun needs one that is free.
            return sandbox.unconfined(partial(execve, environ))
        finally:
            engine.recorder.gap(Gap("process", "an exec that failed", _REMEDY, needs_world=True))


def _handover(engine: Engine) -> Handover:
    import pickle
    from tempfile import TemporaryFile

    engine.siblings.share()
    engine.recorder.describe("unsettled", True, "it called exec")
    engine.recorder.flush()
    with TemporaryFile(dir=engine.plan.scratch) as file:
        pickle.dump(engine.credentials.known, file)
        file.seek(0)
        os.set_inheritable(secrets := os.dup(file.fileno()), True)
    return Handover(sorted(engine.main.tips), Session(engine.main).part(FileTracker).unseen, secrets)


def _unfollowed(engine: Engine, execve: Function) -> Any:
    detail = "an exec after a change to a file"
    if not engine.is_live:
        engine.stop(Stopped("diverged", f"blocked {detail}, which tine does not capture", hint=_REMEDY))
    engine.recorder.gap(Gap("process", detail, _REMEDY, needs_world=True))
    return execve()
