"""Puts a debugger into a replay's process."""

import sys
from collections.abc import Callable
from typing import NoReturn

from tine import descriptors
from tine.engine import lanes
from tine.engine.engine import Engine
from tine.engine.plan import Debugging
from tine.runtime.debugger import looking
from tine.runtime.debugger.variables import Reader


def attach(engine: Engine, wish: Debugging, halt: Callable[[], NoReturn]) -> None:
    descriptors.kept.add(wish.channel)
    looking.block_acts()
    with lanes.suppress_capture():
        engine.debugger = Reader(engine, wish, halt)
    sys.breakpointhook = lambda *_, **__: None
