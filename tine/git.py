"""The one way in which tine asks git. A question that git cannot answer, as when it is absent, gets an empty answer."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

LINK, EXECUTABLE = "120000", "100755"

_PATIENCE_SECONDS = 2.0  # A recording waits no longer than this for the state of a huge tree.
_NO_CODE = ("**/.tine/**", "**/*.tine", "**/__pycache__/**")


class Entry(NamedTuple):
    mode: str
    id: str
    path: str  # It is counted from the top of the repository.


def ask(folder: Path, *words: str, fed: bytes = b"", timeout: float | None = None) -> bytes | None:
    """Return what a command prints, or None if it fails. It runs no hook, fetches nothing and refreshes no index."""
    from subprocess import DEVNULL, PIPE, Popen, TimeoutExpired  # Most programs that load this ask git nothing.

    environ = {name: value for name, value in os.environ.items() if not re.match("GIT_(?!CONFIG_|CEILING_)", name)}
    environ |= {"GIT_OPTIONAL_LOCKS": "0", "GIT_NO_LAZY_FETCH": "1"}
    command = ["git", "-c", f"core.hooksPath={os.devnull}", "-c", "core.fsmonitor=", *words]
    stdin = PIPE if fed else DEVNULL
    with suppress(OSError), Popen(command, cwd=folder, env=environ, stdin=stdin, stdout=PIPE, stderr=DEVNULL) as child:
        try:
            output = child.communicate(fed or None, timeout)[0]
            return None if child.returncode else output
        except TimeoutExpired:
            child.kill()
    return None


def top(folder: Path) -> Path | None:
    """Return the top of the working tree that holds a folder. This starts no process."""
    return next((each for each in (folder, *folder.parents) if os.path.lexists(each / ".git")), None)


def commit(folder: Path, revision: str = "HEAD") -> str:
    """Return the whole id of a commit that the repository has."""
    if not top(folder) or revision.startswith("-") or "\0" in revision:
        return ""
    found = (ask(folder, "rev-parse", "--verify", "--quiet", f"{revision}^{{commit}}") or b"").decode().strip()
    return found if is_id(found) else ""


def is_id(text: str) -> bool:
    return bool(re.fullmatch(r"[0-9a-f]{40,64}", text))


def is_dirty(folder: Path) -> bool | None:
    """Return whether any file is changed or new, or None if git did not say. Recordings and bytecode do not count."""
    left_out = (f":(top,exclude,glob){pattern}" for pattern in _NO_CODE)
    changes = ask(folder, "status", "--porcelain", "-unormal", "--", ":/", *left_out, timeout=_PATIENCE_SECONDS)
    return None if changes is None else bool(changes)


def entries(folder: Path, commit: str) -> list[Entry]:
    """List the files and links of a commit. A submodule has none."""
    listing = ask(folder, "ls-tree", "-r", "-z", "--full-tree", commit) if is_id(commit) else None
    rows = (re.split("[ \t]", os.fsdecode(row), maxsplit=3) for row in (listing or b"").split(b"\0")[:-1])
    return [Entry(mode, id_, path) for mode, kind, id_, path in rows if kind == "blob"]


def contents(folder: Path, wanted: Sequence[Entry]) -> Iterator[tuple[Entry, bytes]]:
    """Yield each file as it is stored, so no filter runs. One that the repository lacks is left out."""
    for start in range(0, len(wanted), 200):  # A large tree is never in memory as a whole.
        batch, at = wanted[start : start + 200], 0
        output = ask(folder, "cat-file", "--batch", fed="".join(f"{entry.id}\n" for entry in batch).encode())
        for entry in batch if output else ():
            assert output
            end = output.index(b"\n", at) + 1
            size, at = output[at:end].split()[-1], end
            if size.isdigit():
                yield entry, output[end : end + int(size)]
                at += int(size) + 1
