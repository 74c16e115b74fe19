"""Tells which installed packages differ from those of a recording, and how to get the recorded ones."""

import os
import re
import shlex
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

from tine.objects.model import Manifest


def differences(manifest: Manifest, program: str) -> list[str]:
    """Compare with what a program would find: its own environment, and after that tine's."""
    beside = Path(shutil.which(program) or program).parent.parent.glob("lib/python*/site-packages")
    paths = [*os.environ.get("PYTHONPATH", "").split(os.pathsep), *map(str, beside), *sys.path]
    installed = {}
    for folder in (Path(path) for path in reversed(paths) if path.endswith("-packages")):
        for entry in folder.glob("*.dist-info"):
            name, _, version = entry.name.removesuffix(".dist-info").partition("-")
            installed[name.lower()] = version
    differing = ((name, version) for name, version in _pins(manifest) if installed.get(name) != version)
    return [f"{name} {version} → {installed.get(name, 'not installed')}" for name, version in differing]


def remedy(manifest: Manifest) -> str:
    python = ["--python", manifest.python] if re.fullmatch(r"\d[\w.]*", manifest.python) else []
    pins = [f"{name}=={version}" for name, version in _pins(manifest)]
    commands = [["uv", "venv", *python, "recorded-env"], ["uv", "pip", "install", "--python", "recorded-env", *pins]]
    command = " && ".join(map(shlex.join, commands if pins else commands[:1]))
    return f"for a matching environment run `{command}`, and then install and run tine there"


def _pins(manifest: Manifest) -> Iterator[tuple[str, str]]:
    """A run from elsewhere must not put an option or an address into a command that the user is told to run.

    The project itself is left out, since a registry may have a stranger's package of that name.
    """
    own = {"tine", "tine_replay"} | {_module_name(path) for path in manifest.code if path.endswith(".py")}
    for name, version in sorted(manifest.packages.items()):
        if name not in own and re.fullmatch(r"\w[\w.]*", name) and re.fullmatch(r"\d[\w.+!]*", version):
            yield name, version


def _module_name(path: str) -> str:
    return os.path.basename(path.removesuffix("/__init__.py").removesuffix(".py")).lower()
