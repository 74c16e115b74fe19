"""Replays that stop on the way, for the command line and for coding assistants."""

import os
import socket
from collections.abc import Sequence
from contextlib import suppress
from importlib.util import find_spec
from typing import Any

from msgspec.structs import replace

from tine.api.results import Replay
from tine.api.run import Run
from tine.engine import lanes
from tine.engine.plan import Debugging
from tine.errors import InputError, RefusedError, missing_extra
from tine.objects.ids import short
from tine.runtime.debugger.channel import LOOPBACK, Frame
from tine.runtime.debugger.host import Console, Host


def variables_at(run: Run, n: int | None, *, trust: bool = False, timeout: float | None = 300) -> Sequence[Frame]:
    """Replay to just before step `n`, and return the program's own frames there, the innermost first.

    Without `n`, it stops at the uncaught exception or the first divergence.
    """
    _check(run, n)
    host = Host()
    replay = _replay(run, host, Debugging("variables", n, at_failure=n is None), trust=trust, timeout=timeout)
    if host.frames is None:
        if n is None:
            raise replay.refusal or RefusedError("no exception or divergence stops the program", "choose a step")
        if replay.divergence and replay.divergence.step == n:  # The program may ask for something else in its place.
            with suppress(RefusedError):
                return variables_at(run, None, trust=trust, timeout=timeout)
        why = replay.divergence.reason if replay.divergence else "the program did not ask for it"
        raise replay.refusal or RefusedError(f"the replay did not reach step {n}: {why}", "choose an earlier step")
    return host.frames


def debug(run: Run, console: Console, at: int | None = None, port: int | None = None, **options: Any) -> Replay | None:
    """Replay under pdb, or with `port` for an editor. Return None if the user has left before the end.

    `options` are those of `Run.replay`.
    """
    _check(run, at)
    wish = Debugging("prompt", at, at_failure=True)
    if port is not None:
        wish = replace(wish, viewer="editor", port=_free(port), debugpy=_debugpy_folder())
    if at is None:
        host, quiet = Host(), options | {"output": None}
        trial = _replay(run, host, Debugging("variables", at_failure=True), **quiet)
        if host.frames is None:
            wish = replace(wish, at=_without_failure(trial, console))
    return _session(run, console, wish, options)


def replay_with_breakpoints(run: Run, console: Console, **options: Any) -> Replay | None:
    """As `debug`, but it stops only where the program calls `breakpoint()`."""
    return _session(run, console, Debugging("prompt"), options)


def can_stop(run: Run) -> bool:
    """Return whether a run's replay is a Python program with an engine in it."""
    return not (run.manifest.harness or run.manifest.imported)


def _check(run: Run, n: int | None) -> None:
    if not can_stop(run):
        what = "was imported" if run.manifest.imported else "is of a harness behind the proxy"
        raise RefusedError(f"run {short(run.id)} {what}, so it has no frames to stop in", "`tine show` reads its steps")
    if n is not None and lanes.job_of(run.step(n).lane):
        raise RefusedError(f"step {n} is made by a worker process, where no debugger stops", "choose another step")


def _without_failure(trial: Replay, console: Console) -> int | None:
    """Return the step at which to stop a replay that nothing ends early."""
    steps = [step.n for step in trial.steps if not lanes.job_of(step.lane)]
    if trial.divergence and steps:
        console.say("the difference shows only when the program has ended, so this is its last step")
        return steps[-1]
    return steps[0] if steps else None


def _session(run: Run, console: Console, wish: Debugging, options: dict[str, Any]) -> Replay | None:
    while True:
        replay = _replay(run, host := Host(console), wish, **options)
        if host.left is None:
            if wish.at and not (host.has_reached or replay.refusal):
                console.say(f"the replay did not reach step {wish.at}")
            return replay
        if host.left.at is None:
            return None
        wish = replace(wish, at=host.left.at, breakpoints=host.left.breakpoints)


def _free(port: int) -> int:
    try:
        socket.create_server((LOOPBACK, port)).close()
    except OSError as error:
        raise InputError(f"cannot listen on port {port}: {os.strerror(error.errno or 0)}", "choose another") from None
    return port


def _debugpy_folder() -> str:
    spec = find_spec("debugpy")
    if not (spec and spec.origin):
        raise missing_extra("--listen", "debug")
    return os.path.dirname(os.path.dirname(spec.origin))


def _replay(run: Run, host: Host, wish: Debugging, **options: Any) -> Replay:
    with host.serving(wish) as debugging:
        return run._under(debugging).replay(**options)
