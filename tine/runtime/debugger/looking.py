"""Keeps what is typed at a debugger's prompt apart from the program, the record and the world."""

import ast
import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from tine.capture.files.patches import WRITING, is_device
from tine.engine import lanes
from tine.engine.engine import Engine
from tine.runtime.debugger import clock

_ACTS = {
    *(f"os.{name}" for name in ("mkdir", "remove", "rename", "rmdir", "link", "symlink", "truncate")),
    *(f"os.{name}" for name in ("chmod", "chown", "utime")),
    *("socket.connect", "socket.sendto", "socket.getaddrinfo", "socket.gethostbyname"),
}


@contextmanager
def looking(engine: Engine) -> Iterator[None]:
    """Run a block as an onlooker, while the program's time stands still."""
    shared = vars(random)["_inst"]
    chance = random.Random.getstate(shared)  # Once it is seeded, its numbers come from this and not from the record.
    try:
        with clock.paused(), lanes.entered(lanes.Onlooker(engine)):
            yield
    finally:
        random.Random.setstate(shared, chance)


def block_acts() -> None:
    """The engine blocks an onlooker's steps. This blocks what is no step, or is done with capture suppressed."""

    def audit(event: str, arguments: tuple[Any, ...]) -> None:
        if event in _ACTS and lanes.is_onlooker():
            lanes.block(event)
        if event == "builtins.input" and lanes.is_onlooker() and not isinstance(sys.stdin, Switch):
            lanes.block("a read of the recorded input")
        if event == "open" and lanes.is_onlooker():
            path, _, flags = arguments
            if flags & WRITING and not (isinstance(path, int) or is_device(str(path))):
                lanes.block(f"a change to {path}")

    sys.addaudithook(audit)


def assigned(source: str) -> list[str]:
    """Return the names, attributes and items that a typed line assigns, defines or deletes."""
    try:
        nodes = list(ast.walk(ast.parse(source.strip())))
    except (SyntaxError, ValueError):
        return []
    of_loops = {id(part) for node in nodes if isinstance(node, ast.comprehension) for part in ast.walk(node.target)}
    targets = (node for node in nodes if isinstance(node, ast.Name | ast.Attribute | ast.Subscript))
    stored = [ast.unparse(node) for node in targets if not (isinstance(node.ctx, ast.Load) or id(node) in of_loops)]
    defined = [node.name for node in nodes if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef)]
    return stored + defined


class Switch:
    """Stands for a standard stream. An onlooker gets another one, and the program's threads keep their own."""

    def __init__(self, of_program: Any, of_onlooker: Any) -> None:
        self._streams = of_program, of_onlooker

    def __getattr__(self, name: str) -> Any:
        return getattr(self._streams[lanes.is_onlooker()], name)


_switches: dict[tuple[int, int], Switch] = {}


def _switch(of_program: Any, of_onlooker: Any) -> Switch:
    """Keep it for good. `print` holds no reference to `sys.stdout`, and another thread may be waiting inside it."""
    return _switches.setdefault((id(of_program), id(of_onlooker)), Switch(of_program, of_onlooker))


@contextmanager
def streams(stdin: Any, stdout: Any) -> Iterator[None]:
    """Give an onlooker these streams."""
    before = sys.stdin, sys.stdout
    sys.stdin, sys.stdout = switches = _switch(sys.stdin, stdin), _switch(sys.stdout, stdout)
    try:
        yield
    finally:
        for name, switch, stream in zip(("stdin", "stdout"), switches, before, strict=True):
            if getattr(sys, name) is switch:
                setattr(sys, name, stream)
