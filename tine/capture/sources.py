"""What the program is made of: its code and packages. They only ever name the cause of a difference."""

import os
import re
import sys
from contextlib import suppress
from functools import cache, lru_cache
from itertools import islice
from pathlib import Path
from types import ModuleType
from typing import Any

from tine import git
from tine.capture import hooks
from tine.engine import frames
from tine.engine.session import Part, Session
from tine.objects.codec import escape_surrogates
from tine.objects.ids import Id, blob_id

# numpy reads the clock in C, for a constant that it is given. No patch can reach that, so the source has to tell.
_NUMPY_NOW = re.compile(rb"""^(?=[^#\n]*(datetime64|\bM8\b))[^#\n]*["'](now|today)["']""", re.MULTILINE)

_native_clocks: dict[str, int] = {}  # The first such line of each file.
_texts: dict[str, bytes] = {}  # Each module as it was loaded.
_words: set[str] = set()  # These are the words of all the program's source.


class _Modules:
    """What is known of the modules that have been loaded."""

    def __init__(self) -> None:
        self.names: set[str] = set()
        self.imported: set[str] = set()  # These are spelled as the names of packages are.
        self.own_files: dict[str, str] = {}

    def add(self, name: str) -> None:
        if name.count(".") < 2:
            self.imported.add(name.replace(".", "_").lower())
        module = sys.modules.get(name)
        path = vars(module).get("__file__") if type(module) is ModuleType else None
        if isinstance(path, str) and frames.is_own_file(path):
            self.own_files[name] = path
        else:
            self.own_files.pop(name, None)
        self.names.add(name)  # This comes last, since another thread may be looking too.


_modules = _Modules()


class Sources(Part):
    def close(self) -> None:
        with self.session.locked():
            self.session.describe("packages", _loaded(len(sys.modules))[1])
            if layout := _layout(len(sys.modules), self.session.folder):
                self.session.describe("layout", layout)


def watch_code() -> None:
    hooks.on_audit("exec", _executed)


def describe_loaded(session: Session) -> None:
    """Note the code that was loaded before the run began."""
    for path in _loaded(len(sys.modules))[0]:
        _note_code(session, path)


def hash_loaded() -> None:
    for path in _loaded(len(sys.modules))[0]:
        _hash(os.path.abspath(path))


def source_of(path: str) -> bytes | None:
    return _texts.get(path)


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
        source = _texts[path] = file.read()
        _words.update(word.decode() for word in re.findall(rb"[A-Za-z]\w{2,}", source))
        if (b"datetime64" in source or b"M8" in source) and (found := _NUMPY_NOW.search(source)):
            _native_clocks[path] = source.count(b"\n", 0, found.start()) + 1
        return blob_id(source)
    return None


def survey_modules() -> _Modules:
    """Look only at those that are new. A copy of a process has to copy each page of memory that it touches."""
    global _modules
    known, count = _modules, len(sys.modules) - len(_modules.names)
    names = list(islice(reversed(sys.modules), max(0, count) + 1))[::-1]
    if not (count >= 0 and names[0] in known.names and known.names.isdisjoint(names[1:])):
        known, names = _Modules(), list(sys.modules)  # Some have gone, or have changed their places.
    for name in ("__main__", *names):  # That one has a file only while its script runs.
        known.add(name)
    _modules = known
    return known


@lru_cache(maxsize=1)
def _loaded(module_count: int) -> tuple[list[str], dict[str, str]]:
    """Return the program's files, and its packages' versions. importlib.metadata would take longer than a recording."""
    modules, packages = survey_modules(), {}
    for folder in reversed(sys.path):
        with suppress(OSError, TypeError):
            for entry in os.listdir(folder) if folder.endswith("-packages") else ():
                name, _, version = entry.removesuffix(".dist-info").partition("-")
                if entry.endswith(".dist-info") and name.lower() in modules.imported:
                    packages[name.lower()] = version
    return [path for path in list(modules.own_files.values()) if path.endswith(".py")], packages


@lru_cache(maxsize=1)
def _layout(module_count: int, folder: str) -> dict[str, Any]:
    """Return the manifest's `layout`. Most programs lie in their working folder, and need none."""
    imports = set()
    for name, path in list(survey_modules().own_files.items()):
        stem = os.path.abspath(path).removesuffix(".py").removesuffix("/__init__")
        if stem.endswith(tail := os.sep + name.replace(".", os.sep)):
            imports.add(stem.removesuffix(tail))
    names = sorted("." if path == folder else frames.relative(path, folder) for path in imports)
    script = getattr(sys.modules.get("__main__"), "__file__", None) or "."
    is_plain = imports <= {folder} and os.path.dirname(os.path.abspath(script)) == folder
    layout: dict[str, Any] = {"imports": names} if names and not is_plain else {}
    top = git.top(Path(folder))
    is_named_in_full = any(word.startswith(folder + os.sep) for word in sys.orig_argv[1:])
    has_outer_parts = any(not os.path.abspath(path).startswith(folder + os.sep) for path in _loaded(module_count)[0])
    if is_named_in_full or has_outer_parts or (top and str(top) != folder):
        layout |= {"folder": escape_surrogates(folder), "home": escape_surrogates(os.path.expanduser("~"))}
    return layout
