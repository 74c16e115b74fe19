"""Replays that stop on the way, for the command line and for coding assistants."""

from collections.abc import Sequence
from typing import Any

from tine.api.results import Replay
from tine.api.run import Run
from tine.engine import lanes
from tine.engine.plan import Debugging
from tine.errors import RefusedError
from tine.objects.ids import short
from tine.runtime.debugger.channel import Frame
from tine.runtime.debugger.host import Host


def variables_at(run: Run, n: int, *, trust: bool = False, timeout: float | None = 300) -> Sequence[Frame]:
    """Replay to just before step `n`, and return the program's own frames there, the innermost first."""
    _check(run, n)
    host = Host()
    replay = _replay(run, host, Debugging("variables", n), trust=trust, timeout=timeout)
    if host.frames is None:
        why = replay.divergence.reason if replay.divergence else "the program did not ask for it"
        raise replay.refusal or RefusedError(f"the replay did not reach step {n}: {why}", "choose an earlier step")
    return host.frames


def can_stop(run: Run) -> bool:
    """Return whether a run's replay is a Python program with an engine in it."""
    return not (run.manifest.harness or run.manifest.imported)


def _check(run: Run, n: int | None) -> None:
    if not can_stop(run):
        what = "was imported" if run.manifest.imported else "is of a harness behind the proxy"
        raise RefusedError(f"run {short(run.id)} {what}, so it has no frames to stop in", "`tine show` reads its steps")
    if n is not None and lanes.job_of(run.step(n).lane):
        raise RefusedError(f"step {n} is made by a worker process, where no debugger stops", "choose another step")


def _replay(run: Run, host: Host, wish: Debugging, **options: Any) -> Replay:
    with host.serving(wish) as debugging:
        return run._under(debugging).replay(**options)
