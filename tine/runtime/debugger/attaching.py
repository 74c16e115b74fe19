"""Puts a debugger into a replay's process."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NoReturn

from tine import descriptors
from tine.engine import frames, lanes
from tine.engine.engine import Engine
from tine.engine.plan import Debugging
from tine.runtime.debugger import clock, looking

_POPULAR_NAMES = ("cmd", "code", "pdb")  # Debuggers import these, and a program may have its own.


def attach(engine: Engine, wish: Debugging, halt: Callable[[], NoReturn]) -> None:
    descriptors.kept.add(wish.channel)
    looking.block_acts()
    with lanes.suppress_capture(clock.OF_DEBUGGER), _importing_from(wish.debugpy):
        if wish.viewer == "prompt":
            from tine.runtime.debugger.prompt import Prompt

            engine.debugger = Prompt(engine, wish, halt)
        elif wish.viewer == "editor":
            from tine.runtime.debugger.editor import Editor

            engine.debugger = Editor(engine, wish, halt)
        else:
            from tine.runtime.debugger.variables import Reader

            engine.debugger = Reader(engine, wish, halt)


@contextmanager
def _importing_from(folder: str) -> Iterator[None]:
    """Import past the program's own folders, and leave the program to find its modules as it did."""
    path, absent = sys.path[:], [name for name in _POPULAR_NAMES if name not in sys.modules]
    sys.path[:] = [entry for entry in path if not frames.is_own_file(entry + "/")] + [folder] * bool(folder)
    try:
        yield
    finally:
        sys.path[:] = path
        for name in absent:
            sys.modules.pop(name, None)
