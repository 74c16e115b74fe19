"""Tells the program's own code from libraries, and finds the line that made a call."""

import os
import sys
from collections.abc import Iterable
from functools import cache
from traceback import walk_stack
from types import FrameType
from typing import cast

from tine.objects.codec import escape_surrogates, unescape_surrogates

OWN = ""  # This stands for the program's own code, in place of a package's name.

_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
_TINE = os.path.dirname(os.path.dirname(os.path.abspath(__file__))) + os.sep
_packages: dict[str | None, str] = {}


@cache
def is_own_file(path: str) -> bool:
    installed = f"{os.sep}site-packages{os.sep}" in path or f"{os.sep}dist-packages{os.sep}" in path
    return not (installed or path.startswith(("<", _STANDARD_LIBRARY, _TINE)))


def package_of(frame: FrameType) -> str:
    """Return a frame's top-level package, or OWN. Generated code counts with the module that holds it."""
    name = frame.f_globals.get("__name__")
    if (package := _packages.get(name)) is None:
        top, file = str(name).partition(".")[0], frame.f_globals.get("__file__")
        own = is_own_file(file) if isinstance(file, str) else top not in sys.stdlib_module_names
        is_main = name == "__main__"
        is_loader = is_main and isinstance(file, str) and file.startswith(_TINE + "runtime")  # It starts a replay.
        package = _packages[name] = "tine" if is_loader else OWN if own or is_main else top
    return package


def caller(*look_through: str) -> str:
    """Return the package that called into tine. The named packages only pass calls on, and are looked through."""
    frame = sys._getframe(1)
    while ((package := package_of(frame)) == "tine" or package in look_through) and frame.f_back:
        frame = frame.f_back
    return package


def libraries_at_work() -> dict[str, str]:
    """Return the packages between tine and the program's own code, but for Python's, with the innermost first.

    Each comes with the module and the line at which it passed the call on.
    """
    return libraries_in(walk_stack(sys._getframe(1)))


def libraries_in(stack: Iterable[tuple[FrameType, int]]) -> dict[str, str]:
    """As `libraries_at_work`, for any frames and their lines, from the innermost outwards."""
    found: dict[str, str] = {}
    for frame, line in stack:
        if (package := package_of(frame)) == OWN:
            break
        if package != "tine" and package not in sys.stdlib_module_names:
            found.setdefault(package, f"{frame.f_globals.get('__name__')}:{line}")
    return found


def called_function() -> str | None:
    """Return the function of a library that the program's own code has called, as the settings would name it."""
    found, frame = None, cast(FrameType | None, sys._getframe(1))
    while frame and (package := package_of(frame)) != OWN:
        name = f"{frame.f_globals.get('__name__')}:{frame.f_code.co_qualname}"
        is_of_library = package != "tine" and package not in sys.stdlib_module_names
        # What a constructor returns cannot be served, and nor can a function that has no name in its module.
        found = name if is_of_library and not ("<" in name or "__" in name) else found
        frame = frame.f_back
    return found


def site(folder: str) -> str | None:
    """Return the file and line of the innermost frame that is the program's own."""
    frame = _innermost_own()
    return frame and f"{relative(frame.f_code.co_filename, folder)}:{frame.f_lineno}"


def function() -> str:
    """Return the name of the innermost function that is the program's own."""
    frame = _innermost_own()
    return escape_surrogates(frame.f_code.co_name) if frame else ""


def _innermost_own() -> FrameType | None:
    frame: FrameType | None = sys._getframe(2)
    while frame and package_of(frame) != OWN:
        frame = frame.f_back
    return frame


def relative(path: str, folder: str) -> str:
    """Name a path inside the run's folder from there, so that the run replays in another checkout."""
    return escape_surrogates(path.removeprefix(folder.rstrip(os.sep) + os.sep))


def absolute(name: str, folder: str) -> str:
    """Return the path on this machine of a file that a run names."""
    path = unescape_surrogates(name)
    return os.path.abspath(os.path.join(folder, os.path.expanduser(path) if path.startswith("~/") else path))
