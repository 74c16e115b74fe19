"""One call into a program that makes a run of each: of an entry, of an agent, or of a service's app."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tine.engine import frames, lanes
from tine.engine.engine import Engine
from tine.objects.ids import Id
from tine.runtime import embedded, scope, warm
from tine.runtime.embedded import Options, Recording


class Invocation:
    """It is recorded, or replayed, or only observed for the background of later ones, or part of an outer run.

    It has an `engine` in the first two cases.
    """

    def __init__(self) -> None:
        self.engine: Engine | None = None
        self.recording: Recording | None = None
        self.run_id: Id | None = None
        self._unrecorded: warm.Unrecorded | None = None

    def begin(
        self, options: Options, begins: str, launch: Callable[[], list[str]], *, is_warm: bool, is_chosen: bool = True
    ) -> None:
        """`launch` gives the arguments with which Python makes this call again."""
        lane, outer = lanes.current(), Engine.current()
        if lane and outer and outer.plan.run:
            is_awaited = not (lane.is_recorded or lanes.is_onlooker()) and outer.recorded.begins == begins
            self.engine = outer if is_awaited else None
            return
        if lanes.suppression() or (outer and (outer.main is not lanes.process_lane() or not scope.process_options)):
            return  # Within a tool, another entry or a launched run, this call is part of that.
        if outer:
            detail = f"each call of {begins.partition(' ')[2] or 'the app'}, which is a run of its own"
            outer.gap("entry", detail, "replay those runs", needs_world=True)
        is_warm = is_warm and options.switched_on and options.sample > 0 and warm.process().begin_request()
        if not (options.switched_on and options.sample):
            warm.process().stop_watching()
        if is_chosen:
            self.recording = (warm.WarmRecording if is_warm else Recording).start(options, begins, launch())
        if self.recording:
            self.engine = self.recording.engine
        elif is_warm:
            self._unrecorded = warm.Unrecorded.start(options)

    @property
    def is_replay(self) -> bool:
        return self.engine is not None and self.recording is None

    @property
    def watcher(self) -> Engine | None:
        """The engine that sees what the call does, whether or not it makes a run."""
        return self._unrecorded.engine if self._unrecorded else self.engine

    @contextmanager
    def inside(self) -> Iterator[None]:
        """Make what a block does part of the call."""
        if (engine := self.watcher) is None:
            yield
            return
        with lanes.entered(engine.main):
            engine.main.adopt_running_task()
            yield

    def finish(self, error: BaseException | None, *, has_failed: bool = False) -> None:
        """End the run. A replay ends its process with it."""
        if self._unrecorded:
            self._unrecorded.finish()
        elif self.engine:
            code = embedded.exit_code_of(self.engine, error) or int(has_failed)
            self.run_id = self.recording.finish(code) if self.recording else embedded.finish_replay(self.engine, code)


def importing(module_name: str) -> list[str]:
    """Return the folder and the name by which a replay imports a module. So a script's main is not run."""
    module = sys.modules.get(module_name)
    if not getattr(module, "__file__", None):
        return []
    path = os.path.abspath(vars(module)["__file__"])
    name = getattr(getattr(module, "__spec__", None), "name", None) or os.path.splitext(os.path.basename(path))[0]
    for _ in range(name.count(".") + 1 + path.endswith("__init__.py")):
        path = os.path.dirname(path)
    return [frames.relative(path + os.sep, os.getcwd()) or ".", name]
