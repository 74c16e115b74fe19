"""Replays a run as CI would: in a copy of the project, with another home folder and no keys."""

import os
import re
import shutil
import site
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from pathspec import GitIgnoreSpec

from tine.engine.divergence import MISSING, Divergence, volatile_rules
from tine.engine.host import is_restorable
from tine.errors import InputError
from tine.objects.model import Manifest, RunRecord
from tine.runtime.program import PythonProgram
from tine.store.source import ObjectSource

_NEVER_COPIED = (".git", ".tine", "__pycache__", ".env", "node_modules")
_FILE_STEP = re.compile(r"(?:write|append|delete|rename|mkdir|rmdir) (.*)")


@contextmanager
def elsewhere(source: ObjectSource, manifest: Manifest, project: Path, trusted: bool) -> Iterator[PythonProgram]:
    program = PythonProgram(source, manifest, project, None, trusted)
    root = project if program.folder.is_relative_to(project) and project != Path.home() else program.folder
    if Path.home().is_relative_to(root):
        raise InputError(
            f"a check copies the project, and {root} is far more than that", "record in the project's folder"
        )
    with TemporaryDirectory(prefix="tine-check-") as scratch:
        copy, home = Path(scratch, "checkout"), Path(scratch, "home")
        home.mkdir()
        _copy_project(root, copy)
        program.move(copy / program.folder.relative_to(root), of_any_machine(os.environ) | {"HOME": str(home)})
        yield program


def _copy_project(root: Path, copy: Path) -> None:
    """Copy what a checkout would hold. What is installed stays where it is."""
    rules = root / ".gitignore"
    lines = rules.read_text("utf-8-sig", "replace").splitlines() if rules.exists() else []
    ignored = GitIgnoreSpec.from_lines([*lines, *_NEVER_COPIED])

    def left_out(folder: str, names: list[str]) -> list[str]:
        paths = {name: Path(folder, name) for name in names}
        return [
            name
            for name, path in paths.items()
            if ignored.match_file(f"{path.relative_to(root)}{'/' * path.is_dir()}")
            or os.path.exists(path / "pyvenv.cfg")
            or not (path.is_dir() or path.is_file())
        ]

    shutil.copytree(root, copy, symlinks=True, ignore=left_out)


def of_any_machine(variables: Mapping[str, str]) -> dict[str, str]:
    """Leave out every variable that the recording must bring itself, and those that lead to the real home folder."""
    kept = {name: value for name, value in variables.items() if not (is_restorable(name) or name.startswith("XDG_"))}
    return kept | {"PYTHONUSERBASE": site.getuserbase()}


def proposed_settings(run: RunRecord, divergence: Divergence | None) -> dict[str, list[str]]:
    """Return the settings that would close a gap, or leave a difference of unchanged code aside."""
    proposed = {"tools": sorted({gap.function for gap in run.gaps if gap.function})}
    edited = (change.what for change in divergence.changed if change.detail != MISSING) if divergence else ()
    if divergence and {"code", "file"}.isdisjoint(edited):
        if written := _FILE_STEP.fullmatch(divergence.effect or ""):
            proposed["ignore"] = [_pattern_for(written[1], divergence)]
        elif run.manifest.harness:
            proposed["volatile"] = volatile_rules(divergence.diff)
    return {name: values for name, values in proposed.items() if values}


def _pattern_for(name: str, divergence: Divergence) -> str:
    """A file whose name is made up anew is known only by its folder and its ending."""
    is_renamed = any(change.path == "target" for change in divergence.diff)
    folder, ending = os.path.dirname(name), os.path.splitext(name)[1]
    return os.path.join(folder, f"*{ending}") if is_renamed and (folder or ending) else name
