"""When a replay stops. A subclass says what happens then."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable
from types import FrameType
from typing import NoReturn

from tine.engine import lanes
from tine.engine.engine import Engine
from tine.engine.events import Stopped
from tine.engine.lanes import Lane
from tine.engine.plan import Debugging
from tine.runtime.debugger import stack
from tine.runtime.debugger.channel import Channel, Reached
from tine.runtime.debugger.stack import Stack

NEXT = 0  # This stands for the step that any lane asks for next.


class Debugger(ABC):
    """The engine tells it of each step and of a failure."""

    def __init__(self, engine: Engine, wish: Debugging, halt: Callable[[], NoReturn]) -> None:
        self.engine, self.wish, self.halt = engine, wish, halt
        self.channel = Channel(wish.channel)
        self.at, self.at_failure = wish.at, wish.at_failure
        self.begun: list[int] = []  # The program has asked for these steps, in this order.
        self.changes: list[str] = []  # Someone has assigned to these, and the run does not know yet.
        self._shown: BaseException | None = None
        self._has_reached = self.at is None

    @property
    def is_on_its_way(self) -> bool:
        """Whether it has yet to reach the step for which it was started. No breakpoint holds it up meanwhile."""
        return not self._has_reached

    def before_step(self, n: int, name: str, lane: Lane) -> None:
        if self.at in (n, NEXT):
            self.at, self._has_reached = None, True
            self.channel.send(Reached())
            self.at_step(n, name, stack.of_lane(lane, sys._getframe()))
        self.begun.append(n)

    def raised(self, error: BaseException, summary: str) -> None:
        if self.at_failure and error.__traceback__ and error is not self._shown:
            self._shown = error
            self.at_failed(f"uncaught {summary}", stack.of_error(error), error)

    def stopped(self, stopped: Stopped) -> None:
        if self.at_failure and stopped.verdict != "refused":
            with lanes.suppress_capture(None):
                lane = lanes.current()
            where = f" at step {stopped.step}" if stopped.step else ""
            self.at_failed(f"{stopped.verdict}{where}: {stopped.reason}", stack.of_lane(lane, sys._getframe()), None)

    def breakpoint(self, frame: FrameType) -> None:
        if not (self.is_on_its_way or lanes.is_onlooker()):
            self.at_breakpoint(frame)

    def report_changes(self) -> None:
        """A replay that a person has steered says nothing of the code alone, so it cannot be exact."""
        while self.changes and not lanes.is_onlooker():
            self.engine.uncompared(f"the code alone, since {self.changes.pop(0)} was changed in the debugger")

    @abstractmethod
    def at_step(self, n: int, name: str, frames: Stack) -> None: ...

    @abstractmethod
    def at_failed(self, why: str, frames: Stack, error: BaseException | None) -> None: ...

    @abstractmethod
    def at_breakpoint(self, frame: FrameType) -> None: ...
