"""What the program is made of: its code and packages. They only ever name the cause of a difference."""

import os
import re
import sys
from contextlib import suppress
from functools import cache, lru_cache
from types import ModuleType
from typing import Any

from tine.capture import hooks
from tine.engine import frames
from tine.engine.session import Part, Session
from tine.objects.ids import Id, blob_id

# numpy reads the clock in C, for a constant that it is given. No patch can reach that, so the source has to tell.
_NUMPY_NOW = re.compile(rb"""^(?=[^#\n]*(datetime64|\bM8\b))[^#\n]*["'](now|today)["']""", re.MULTILINE)

_native_clocks: dict[str, int] = {}  # The first such line of each file.
_words: set[str] = set()  # These are the words of all the program's source.


class Sources(Part):
    def close(self) -> None:
        with self.session.locked():
            self.session.describe("packages", _loaded(len(sys.modules))[1])


def watch_code() -> None:
    hooks.on_audit("exec", _executed)


def describe_loaded(session: Session) -> None:
    """Note the code that was loaded before the run began."""
    for path in _loaded(len(sys.modules))[0]:
        _note_code(session, path)


def mentions(word: str) -> bool:
    return word in _words


def _executed(session: Session, code: Any) -> None:
    if getattr(code, "co_name", "") == "<module>" and frames.is_own_file(code.co_filename):
        _note_code(session, code.co_filename)


def _note_code(session: Session, path: str) -> None:
    with session.locked():
        if hash_ := _hash(os.path.abspath(path)):
            name = frames.relative(session.files.as_seen(os.path.abspath(path)), session.folder)
            session.describe("code", hash_, name)
            if (line := _native_clocks.get(os.path.abspath(path))) and not session.has_first_rules:
                remedy = "give it `datetime.now()`, which is replayed"
                session.gap("clock", f"numpy's own clock, at {name}:{line}", remedy, hides_changes=False)


@cache
def _hash(path: str) -> Id | None:
    """Hash a file only once, so that the hash is of the code that runs, whatever is deployed over it."""
    with suppress(OSError, ValueError), open(path, "rb") as file:
        source = file.read()
        _words.update(word.decode() for word in re.findall(rb"[A-Za-z]\w{2,}", source))
        if (b"datetime64" in source or b"M8" in source) and (found := _NUMPY_NOW.search(source)):
            _native_clocks[path] = source.count(b"\n", 0, found.start()) + 1
        return blob_id(source)
    return None


@lru_cache(maxsize=1)
def _loaded(module_count: int) -> tuple[list[str], dict[str, str]]:
    """Return the program's files, and its packages' versions. importlib.metadata would take longer than a recording."""
    modules = dict(sys.modules)
    paths = [vars(module).get("__file__") for module in modules.values() if type(module) is ModuleType]
    imported = {name.replace(".", "_").lower() for name in modules if name.count(".") < 2}
    packages = {}
    for folder in reversed(sys.path):
        with suppress(OSError, TypeError):
            for entry in os.listdir(folder) if folder.endswith("-packages") else ():
                name, _, version = entry.removesuffix(".dist-info").partition("-")
                if entry.endswith(".dist-info") and name.lower() in imported:
                    packages[name.lower()] = version
    return [
        path for path in paths if isinstance(path, str) and path.endswith(".py") and frames.is_own_file(path)
    ], packages
