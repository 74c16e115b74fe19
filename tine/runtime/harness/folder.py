"""A harness's working folder: kept as blobs, laid out again in a scratch folder, and compared afterwards."""

import os
import shutil
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path, PurePosixPath

from pathspec import GitIgnoreSpec

from tine.engine.files.base import MAX_CONTENT_BYTES, identified
from tine.errors import InputError, IntegrityError
from tine.objects.codec import escape_surrogates, unescape_surrogates
from tine.objects.ids import Id, blob_id
from tine.objects.model import Harness
from tine.store.source import ObjectSource

MAX_FILES, MAX_BYTES = 50_000, 512 << 20
_MAX_COPIED_BYTES = 64 << 20
_INSTALLED = ("node_modules", ".venv", "venv")
_ALWAYS_IGNORED = GitIgnoreSpec.from_lines([*_INSTALLED, ".git", ".tine", "*.tine", "__pycache__"])

Rules = list[tuple[str, str, GitIgnoreSpec]]  # A path loses the first text and gains the second, and is then matched.


@dataclass
class Listing:
    files: dict[str, Id] = field(default_factory=dict)
    links: dict[str, str] = field(default_factory=dict)
    executable: set[str] = field(default_factory=set)
    ignored: list[str] = field(default_factory=list)


def outer_rules(folder: Path) -> Rules:
    """Return the enclosing repository's ignore rules from above this folder."""
    top = next((parent for parent in (folder, *folder.parents) if (parent / ".git").exists()), folder)
    above = [parent for parent in reversed(folder.parents) if parent.is_relative_to(top)]
    files = [(top, top / ".git/info/exclude"), *((parent, parent / ".gitignore") for parent in above)]
    return [("", f"{folder.relative_to(at)}/".removeprefix("./"), _spec(file)) for at, file in files]


def _spec(file: Path) -> GitIgnoreSpec:
    with suppress(OSError, ValueError):
        return GitIgnoreSpec.from_lines(file.read_text("utf-8-sig", errors="replace").splitlines())
    return GitIgnoreSpec.from_lines([])


def listing(folder: Path, rules: Rules) -> Listing:
    found, size = Listing(), 0
    own_output = {(stat.st_dev, stat.st_ino) for stat in _streams()}  # Output may go to a file in the folder.
    pending = [("", rules)]
    while pending:
        prefix, rules = pending.pop()
        rules = [*rules, (prefix, "", _spec(folder / prefix / ".gitignore"))]
        with suppress(OSError):
            for entry in list(os.scandir(folder / prefix)):
                name, stat = prefix + entry.name, entry.stat(follow_symlinks=False)
                is_folder = entry.is_dir(follow_symlinks=False)
                if _is_ignored(f"{name}/" if is_folder else name, rules) or (
                    is_folder and (folder / name / "tine-format").exists()
                ):
                    found.ignored.append(name)
                elif is_folder:
                    pending.append((f"{name}/", rules))
                elif entry.is_symlink():
                    found.links[name] = os.readlink(entry)
                elif stat.st_size > MAX_CONTENT_BYTES:
                    found.ignored.append(name)
                elif entry.is_file() and (stat.st_dev, stat.st_ino) not in own_output and os.access(entry, os.R_OK):
                    found.files[name], size = blob_id(identified(entry.path)), size + stat.st_size
                    found.executable.update([name] if stat.st_mode & 0o100 else ())
        if len(found.files) > MAX_FILES or size > MAX_BYTES:
            message = f"{folder} holds over {MAX_FILES:,} files or {MAX_BYTES >> 20} MB, which is too much to keep"
            raise InputError(message, "run it in a smaller folder, or list what it does not need in .gitignore")
    return found


def changes(before: Listing, after: Listing, folder: Path) -> Iterator[tuple[str, str, bytes]]:
    """Yield each change as a verb, a name and a body."""
    for name in sorted({*before.files, *before.links, *after.files, *after.links} - {*after.ignored, *before.ignored}):
        if name in after.links:
            if after.links[name] != before.links.get(name):
                yield "link", name, os.fsencode(after.links[name])
        elif name not in after.files:
            yield "delete", name, b""
        else:
            if after.files[name] != before.files.get(name):
                yield "write", name, (folder / name).read_bytes()
            if (name in after.executable) != (name in before.executable):
                yield "chmod", name, b"755" if name in after.executable else b"644"


def make_change(verb: str, path: Path, body: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    if verb in ("delete", "link"):
        path.unlink(missing_ok=True)
    if verb == "link":
        path.symlink_to(os.fsdecode(body))
    elif verb == "write":
        path.write_bytes(body)
    elif verb == "chmod":
        path.chmod(int(body, 8))


def _streams() -> Iterator[os.stat_result]:
    for descriptor in (1, 2):
        with suppress(OSError):
            yield os.fstat(descriptor)


def _is_ignored(name: str, rules: Rules) -> bool:
    verdicts = (spec.check_file(gained + name.removeprefix(lost)).include for lost, gained, spec in reversed(rules))
    return _ALWAYS_IGNORED.match_file(name) or next((verdict for verdict in verdicts if verdict is not None), False)


def lay_out(source: ObjectSource, harness: Harness, copy: Path) -> None:
    """Make the folder as it was. Links come last and one at a time, so that nothing is written through one."""
    copy.mkdir(parents=True)
    for name, blob in harness.files.items():
        (path := place_in(copy, name)).write_bytes(source.blob(blob))
        path.chmod(0o755 if name in harness.executable else 0o644)
    for name, target in harness.links.items():
        place_in(copy, name).symlink_to(unescape_surrogates(target))


def place_in(copy: Path, name: str) -> Path:
    path = copy / unescape_surrogates(name)
    if ".." in PurePosixPath(name).parts or "\0" in str(path) or not path.parent.resolve().is_relative_to(copy):
        raise IntegrityError(f"the run names a file outside its folder: {name}", "do not trust this run")
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def is_in_ci(name: str) -> bool:
    """Return whether CI would have something that is ignored, from its checkout or by installing it."""
    return PurePosixPath(name).name in (*_INSTALLED, ".git")


def lend_ignored(folder: Path, ignored: list[str], copy: Path) -> None:
    """Add what was not kept, as it is now. Packages and large things are linked, and the rest is copied."""
    left = _MAX_COPIED_BYTES
    for name in ignored:
        real = folder / name
        if real.name in (".tine", "__pycache__") or real.suffix == ".tine" or (real / "tine-format").exists():
            continue
        with suppress(OSError):
            place = place_in(copy, escape_surrogates(name))
            if real.name in _INSTALLED or (size := _size(real, left)) > left:
                place.symlink_to(real)
            elif not os.path.lexists(place):
                left -= size
                copy_to = partial(shutil.copytree, symlinks=True) if real.is_dir() else shutil.copy
                copy_to(real, place)
    # Node also looks for packages above the folder.
    if packages := next((found for parent in folder.parents if (found := parent / "node_modules").is_dir()), None):
        with suppress(OSError):
            (copy.parent / "node_modules").symlink_to(packages)


def _size(path: Path, enough: int) -> int:
    size = path.lstat().st_size
    for inner in path.rglob("*"):
        if (size := size + inner.lstat().st_size) > enough:
            break
    return size
