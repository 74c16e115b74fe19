"""`breakpoint()` in a replay. pdb's own would read the recorded input, and print into the compared output."""

import importlib
import os
import sys
from functools import partial
from typing import Any

from tine.capture import hooks
from tine.engine import frames
from tine.engine.engine import Engine


def take_over() -> None:
    sys.breakpointhook = partial(_breakpoint, True)
    hooks.after_import("pdb", lambda pdb: setattr(pdb, "set_trace", partial(_breakpoint, False)))


def _breakpoint(is_built_in: bool, /, *arguments: Any, **options: Any) -> None:
    if (engine := Engine.current()) is None:
        return
    with engine.locked():
        if is_built_in and os.environ.get("PYTHONBREAKPOINT") == "0":
            return
        was_used = b"(Pdb) " in engine.playback.source.blob(engine.playback.base.outcome.stdout)
        if not (was_used or engine.debugger):
            engine.recorder.note(f"passed over breakpoint() at {frames.site(engine.folder)}, with no prompt to open")
    if was_used:  # What was typed then is part of the record, so it is typed again.
        importlib.import_module("pdb").Pdb().set_trace(sys._getframe(1))
    elif engine.debugger:
        engine.debugger.breakpoint(sys._getframe(1))
