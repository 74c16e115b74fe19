"""Finds and loads plugins: boundaries, providers and importers, tine's own among them.

Only an installed package can name a plugin. A run or an imported file never does.
"""

import os
import re
import sys
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from importlib import import_module
from operator import attrgetter
from typing import TypeVar

T = TypeVar("T")

BOUNDARIES, PROVIDERS, IMPORTERS = "tine.boundaries", "tine.providers", "tine.importers"
_OWN = "tine"
# pyproject.toml declares these too. A recorded program may run a tine whose metadata its interpreter cannot see.
BUILT_IN = {
    BOUNDARIES: "tine.capture.boundaries:BUILT_IN",
    PROVIDERS: "tine.providers:BUILT_IN",
    IMPORTERS: "tine.interop.importer:BUILT_IN",
}

failures: dict[str, str] = {}  # Why a plugin could not be loaded, by its name.


def usable(only: Collection[str] | None = None) -> frozenset[str]:
    """Import other packages' plugins that can change what a run records, and return the names of those that loaded."""
    declared = [pair for group in (BOUNDARIES, PROVIDERS) for pair in _targets(group, only)]
    for name, target in declared:
        with _noting_failure(name):
            _resolve(target, object)
    return frozenset(name for name, _ in declared if name not in failures)


def load(group: str, kind: type[T], only: Collection[str] | None = None) -> list[T]:
    """Return a group's plugins, other packages' first. `only` limits those to the given names.

    An entry point names one plugin or a list of them. One that cannot be loaded is left out, and kept in `failures`.
    """
    plugins: list[T] = []
    for name, target in _targets(group, only) if only is None or only else ():
        with _noting_failure(name):
            plugins += _resolve(target, kind)
    return plugins + _resolve(BUILT_IN[group], kind)


def _targets(group: str, only: Collection[str] | None) -> list[tuple[str, str]]:
    return [(name, target) for name, target in sorted(_declared()[group]) if only is None or name in only]


@contextmanager
def _noting_failure(name: str) -> Iterator[None]:
    try:
        yield
    except (Exception, SystemExit) as error:
        failures[name] = f"{type(error).__name__}: {error}"


def _resolve(target: str, kind: type[T]) -> list[T]:
    module, _, attribute = target.partition(":")
    found = attrgetter(attribute)(import_module(module))
    plugins = list(found) if isinstance(found, list | tuple) else [found]
    if not all(isinstance(plugin, kind) for plugin in plugins):
        raise TypeError(f"{target} is not a {kind.__name__}, or a list of them")
    return plugins


@cache
def _declared() -> dict[str, set[tuple[str, str]]]:
    """Return other packages' entry points by group, each as a name and a target. Two may share a name.

    Every recorded program runs this, and importlib.metadata takes over ten times as long to give the same answer.
    """
    declared: dict[str, set[tuple[str, str]]] = {group: set() for group in BUILT_IN}
    for folder in sys.path:
        with suppress(OSError, TypeError):
            for package in os.listdir(folder or "."):
                if package.endswith((".dist-info", ".egg-info")):
                    _read(os.path.join(folder, package, "entry_points.txt"), declared)
    return declared


def _read(path: str, declared: dict[str, set[tuple[str, str]]]) -> None:
    with suppress(OSError, ValueError), open(path, encoding="utf-8") as file:
        for group, lines in re.findall(r"^\[(tine\.\w+)\]((?:\n(?!\[).*)*)", file.read(), re.MULTILINE):
            for name, target in re.findall(r"^(\w[^=\n]*?) *= *([\w.:]+)", lines, re.MULTILINE):
                if group in declared and name != _OWN:
                    declared[group].add((name, target))
