"""A scratch folder that stands for `/`, and holds a project as it once was. Nothing can be put outside it."""

import os
import shutil
from contextlib import suppress
from pathlib import Path

from tine import git
from tine.engine.files.base import identified, is_within
from tine.errors import RefusedError
from tine.objects.codec import unescape_surrogates
from tine.objects.ids import Id, blob_id
from tine.objects.model import Layout


class Tree:
    """The project keeps its whole path below `root`, so its parts find one another as they did."""

    def __init__(self, root: str, layout: Layout, within: str) -> None:
        self.root = os.path.realpath(root)
        self._home = layout.home or "/home"
        self.folder = self._inside(self.root, layout.folder or f"/project/{within}")
        depth = len(Path(within).parts)
        self.top = self._inside(str(self.folder), "../" * depth)

    def place(self, name: str) -> Path:
        """Return where a file belongs, by the name that the run has for it."""
        name = self._home + name[1:] if name.startswith("~/") else name
        return self._inside(self.root if os.path.isabs(name) else str(self.folder), name)

    def fill_from(self, repository: Path, commit: str) -> None:
        """Links are made last, so nothing is written through one. One that leads out of the tree is removed."""
        links = []
        for entry, content in git.contents(repository, git.entries(repository, commit)):
            place = self._inside(str(self.top), entry.path)
            if entry.mode == git.LINK:
                links.append((place, os.fsdecode(content)))
            else:
                self.write(place, content)
                place.chmod(0o755 if entry.mode == git.EXECUTABLE else 0o644)
        for place, target in links:
            with suppress(OSError, ValueError):
                self._make_room(place).symlink_to(target)
        for place in [place for place, _ in links if not is_within(os.path.realpath(place), self.root)]:
            place.unlink(missing_ok=True)

    def write(self, place: Path, content: bytes) -> None:
        self._make_room(place).write_bytes(content)

    def copy(self, original: str, place: Path) -> None:
        shutil.copy(original, self._make_room(place))

    def _make_room(self, place: Path) -> Path:
        if not is_within(os.path.realpath(place), self.root):
            raise _escapes(str(place))
        place.parent.mkdir(parents=True, exist_ok=True)
        return place

    def _inside(self, start: str, name: str) -> Path:
        path = os.path.normpath(f"{start}/{unescape_surrogates(name)}")
        if "\0" in path or not is_within(path, self.root):
            raise _escapes(name)
        return Path(path)


def hash_of(path: str | Path) -> Id | None:
    with suppress(OSError, ValueError):
        return blob_id(identified(str(path))) if os.path.isfile(path) else None
    return None


def _escapes(name: str) -> RefusedError:
    return RefusedError(f"the path {name[:200]!r} leads out of the scratch folder", "tine records no such path")
