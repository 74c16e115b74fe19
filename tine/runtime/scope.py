"""`tine.record()`: the rest of the process, or a block, as one run."""

import atexit
import sys
from itertools import count
from types import TracebackType
from typing import Self

from tine.capture import stdio
from tine.engine import lanes
from tine.engine.engine import Engine
from tine.engine.events import Named
from tine.objects.ids import Id
from tine.runtime import child, embedded, warm
from tine.runtime.embedded import Options, Recording

process_options: Options | None = None  # While the whole process is recorded, its entries start from these.
_calls = count(1)


class Scope:
    def __init__(self, options: Options) -> None:
        global process_options
        self.run_id: Id | None = None
        self.recording: Recording | None = None
        self._engine: Engine | None = None
        warm.process().stop_watching()
        begins, outer = f"record {next(_calls)}", Engine.current()
        if outer and outer.recorded.begins == begins:
            self._engine = outer
        elif outer is None and not lanes.suppression():  # Under a launcher or in a tool, that one's run holds this.
            process_options = options
            is_interactive = not sys.argv[0] or "ipykernel" in sys.modules
            self.recording = Recording.start(options, begins, [] if is_interactive else sys.orig_argv[1:])
            self._engine = self.recording.engine if self.recording else None
        elif outer and options.app:
            outer.recorder.append(Named(options.app))
        if self._engine:
            stdio.uncaught.clear()
            lanes.cover_process(self._engine.main)
            child.at_exit(self._engine, self._at_exit)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, type_: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        global process_options
        if self._engine:
            self._finish(self._engine, embedded.exit_code_of(self._engine, error))
        process_options = None

    def _at_exit(self, status: int | None = None) -> None:
        if engine := self._engine:
            error = next(iter(stdio.uncaught), None)
            self._finish(engine, embedded.exit_code_of(engine, error) if status is None else status)

    def _finish(self, engine: Engine, exit_code: int) -> None:
        self._engine = None
        if self.recording is None:
            embedded.finish_replay(engine, exit_code)
        self.run_id = self.recording.finish(exit_code)
        lanes.cover_process(None)
        atexit.unregister(self._at_exit)
