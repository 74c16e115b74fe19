"""The host name and the process id. A program may act on them, so a replay gets its real ones, and maps them."""

import os
import sys
from typing import Any

from tine.capture import hooks
from tine.capture.boundary import Boundary, Function, Patch
from tine.engine import frames, surroundings
from tine.engine.session import current

_UNUSUAL = 1000  # Nearly every program has a library that asks, and a lower number is too likely by chance.
# Any other module that asks may keep the id, and later take a copy of the process for a child.
_INDIFFERENT = ("logging", "tempfile", "psutil._pslinux")


def watch_host_name() -> None:
    hooks.on_audit("socket.gethostname", lambda session: session.asked_for(surroundings.HOST))


def _uname(original: Function) -> Function:
    def uname() -> Any:
        if session := current():
            session.asked_for(surroundings.HOST)
        return original()

    return uname


def _getpid(original: Function) -> Function:
    def getpid() -> Any:
        who, module = frames.package_of(sys._getframe(1)), sys._getframe(1).f_globals.get("__name__")
        if who != "tine" and module not in _INDIFFERENT and (session := current()):
            session.before_unshared(f"{who or 'it'} asks for its process id")
        pid = original()
        is_of_library = who != "tine" and who not in sys.stdlib_module_names
        if (who == frames.OWN or (is_of_library and pid >= _UNUSUAL)) and (session := current()):
            session.asked_for(surroundings.PROCESS)
        return pid

    return getpid


BOUNDARIES = [Boundary("variables", os.__name__, lambda os: [Patch(os, "uname", _uname), Patch(os, "getpid", _getpid)])]
