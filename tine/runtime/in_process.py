"""Runs a function again in this process: the loop of a native agent, or a test."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from tine.capture import sources
from tine.engine import lanes
from tine.engine.builder import RunBuilder
from tine.engine.engine import Engine, Halted
from tine.engine.events import Attached, Exited
from tine.engine.plan import Plan
from tine.engine.recorder import Field
from tine.engine.session import Session
from tine.objects.model import Checkout
from tine.runtime import cancellation
from tine.runtime.code.keep import checkout_of_process
from tine.runtime.embedded import exit_code_of
from tine.runtime.launcher import Stream
from tine.runtime.program import Program
from tine.store.journal import JournalFile
from tine.store.store import Store

_AS_RECORDED: tuple[Field, ...] = (
    "command",
    "launch",
    "begins",
    "folder",
    "variables",
    "python",
    "packages",
    "hash_seed",
    "timezone",
)


def _halt() -> NoReturn:
    raise Halted


class InProcessProgram(Program):
    is_launched = False

    def __init__(self, store: Store, body: Callable[[Session], None], enforcement: str) -> None:
        self.folder, self._store, self._body, self._enforcement = Path.cwd(), store, body, enforcement

    def checkout(self) -> Checkout | None:
        return checkout_of_process(str(self.folder))

    def execute(self, plan: Plan, journal: JournalFile, output: Stream) -> RunBuilder:
        with lanes.suppress_capture():
            engine = Engine(plan, journal, _halt, store=self._store)
            for name in _AS_RECORDED:
                engine.recorder.describe(name, getattr(engine.recorded, name))
            sources.describe_loaded(Session(engine.main))
            engine.recorder.append(Attached("" if plan.mode == "resume" else self._enforcement))
            if awaited := cancellation.CURRENT.get():
                awaited.add(lambda: setattr(engine, "is_cancelled", True))
        error = None
        with lanes.entered(engine.main):
            engine.main.adopt_running_task()
            try:
                self._body(Session(engine.main))
            except BaseException as raised:
                error = raised
            if not (engine.closed or isinstance(error, Halted)):
                with suppress(Halted):  # Closing a file is a step, and so may diverge.
                    code = exit_code_of(engine, error)
                    engine.close()
                    engine.recorder.append(Exited(code))
        with lanes.suppress_capture():
            if isinstance(error, KeyboardInterrupt):
                raise error
            return RunBuilder(journal)
