"""What native code that tine has never heard of writes in the working folder, or in a temporary one.

No hook sees such a write coming. So a recording sets the folder's binary files aside before the program starts, and
the kernel tells it afterwards which files the process has changed. Those that no interceptor and no tool accounts for
were changed by native code. The run keeps them as they were, and a replay gets a view of the folder to write to.
"""

import os
import re
import shutil
import stat
import sys
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import Any

from tine.capture import hooks
from tine.capture.files.fanotify import OwnChanges
from tine.capture.files.patches import WRITING
from tine.capture.files.tracker import MAX_STORE_BYTES, FileTracker
from tine.engine.files.base import TEMPORARY, content_of, is_within, lineage
from tine.engine.files.view import is_installed
from tine.engine.session import Part, Session
from tine.objects.model import Before

_MAX_ENTRIES = 5000
# Equal data gives equal bytes in these formats. A table that is a folder gives its parts made-up names.
_EXPORT = re.compile(r"(?!.*[0-9a-f-]{16}).*\.(parquet|arrow|feather|csv|tsv|jsonl|ndjson|npy)")
_MEDIA = re.compile(r".*\.(png|jpe?g|gif|webp|ico|pdf|mp[34]|wav|woff2?|ttf|zip|gz|whl|so|py|tine)", re.IGNORECASE)
_SQLITE = b"SQLite format 3\0"
_SQLITE_COMPANION = re.compile(r"-(journal|wal|shm|mj\w+)$")
_REMEDY = "to have its writes compared, open and use it only inside a @tine.tool"


class NativeWrites(Part):
    """Only a launched program has this part. One that records itself must not pay for a scan in each run."""

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self._files, self._tracker = session.files, session.part(FileTracker)
        self._changed: set[str] = set()
        self._sizes: dict[str, dict[str, int | None]] = {}  # What each folder first held. A folder has no size.
        self._copies: dict[str, str] = {}
        self._exports: dict[str, int | None] = {}  # The time of each when the run began.
        self._accounted_for: set[str] = set()
        self._has_gap = False
        self._kernel: OwnChanges | None = None
        for name, is_kept in session.input("native", dict[str, bool]()).items():
            self._report(name, is_kept)
            if is_within(path := self._files.path(name), session.folder):
                self._note_export(path, self._modified(path))

    def watch(self) -> None:
        """Begin to look for native writes, if this machine can tell of them."""
        with self.session.locked(), suppress(OSError):
            self._kernel = OwnChanges()
            self._accounted_for.update(_open_for_writing())
            self._scan(self._kernel)
            self._set_aside()
            self._tracker.catch_up, self._tracker.on_new_folder = self._catch_up, self._kernel.watch
            self.session.around_steps(self._catch_up)
            hooks.on_audit("open", self._opened_by_python)

    def close(self) -> None:
        with self.session.locked():
            if self._kernel:
                self._catch_up()
                for path in _open_for_writing():  # A store may change its file through a map.
                    if self._sizes.get(os.path.dirname(path), {}).get(os.path.basename(path)) is not None:
                        self._note(path)
                self._keep_stores()
                for path in self._copies.keys() & self._tracker.changed_by_python:  # It may have been read unseen.
                    if any(os.path.dirname(path) == os.path.dirname(other) for other in self._changed):
                        self._keep(path)
        for path, modified in sorted(self._exports.items()):
            if self._modified(path) not in (None, modified):
                self._tracker.written(self.session, path)

    def _scan(self, kernel: OwnChanges) -> None:
        pending, room = [self.session.folder], _MAX_ENTRIES
        for folder in pending:
            kernel.watch(folder)
            with suppress(OSError), os.scandir(folder) as listing:
                entries = list(islice(listing, room + 1))
                if len(entries) <= room:
                    room -= len(entries) or 1
                    self._sizes[folder] = {entry.name: _size(entry) for entry in entries}
                    folders = (entry.path for entry in entries if entry.is_dir(follow_symlinks=False))
                    pending += (path for path in folders if room > 0 and not is_installed(path))

    def _set_aside(self) -> None:
        """Copy the binary files, and the others beside them, such as a store's list of its parts."""
        wanted: list[tuple[int, str]] = []
        for folder, sizes in self._sizes.items():
            named = ((size, os.path.join(folder, name)) for name, size in sizes.items() if size)
            files = [(size, path) for size, path in named if not _MEDIA.fullmatch(path)]
            binary = (file for file in files if b"\0" in content_of(file[1], 1024))
            wanted += binary if folder == self.session.folder else files if any(binary) else ()
        room = MAX_STORE_BYTES
        for n, (size, path) in enumerate(sorted(wanted)):
            if (room := room - size) >= 0:
                with suppress(OSError):
                    self._copies[path] = shutil.copyfile(path, os.path.join(self._files.scratch_folder, f"found-{n}"))

    def _catch_up(self) -> None:
        assert self._kernel
        with self.session.locked():
            paths = dict.fromkeys(self._kernel.since_last_time())
            if paths and self.session.is_in_local_call:
                self._accounted_for.update(paths)
            for path in paths:
                self._note(path)

    def _note(self, path: str) -> None:
        tracker = self._tracker
        is_known = path in self._changed or path in self._accounted_for or path in tracker.changed_by_python
        if is_known or is_installed(path) or tracker.is_kept_whole(path) or self._may_be_of_sqlite3(path):
            return
        if temporary := tracker.temporary.root_of(path):
            self._report(TEMPORARY + os.path.basename(temporary), is_kept=True)
        elif is_within(path, self.session.folder):
            self._changed.add(path)
            self._report(self._files.name(path), self._keep(path))
            self._note_export(path, None)

    def _may_be_of_sqlite3(self, path: str) -> bool:
        """That module has a boundary, and writes to whatever database a statement names."""
        if "_sqlite3" not in sys.modules:
            return False
        database = _SQLITE_COMPANION.sub("", path)
        is_one = os.path.isfile(database) and content_of(database, len(_SQLITE)) in (b"", _SQLITE)
        return is_one or database in self._tracker.changed_by_python

    def _opened_by_python(self, session: Session, path: Any, mode: Any, flags: int) -> None:
        if flags & WRITING and not isinstance(path, int):
            with session.locked():
                self._accounted_for.add(os.path.realpath(os.fsdecode(path)))

    def _report(self, name: str, is_kept: bool) -> None:
        if not self._has_gap:
            self._has_gap = True
            self.session.gap("store", "what native code writes to files", _REMEDY)
        self.session.describe("native", is_kept, name)
        self.session.describe("unsettled", True, "native code wrote files", at_once=True)

    def _keep(self, path: str) -> bool:
        """Keep a path as the run found it, and return whether that is known."""
        folder, name = os.path.split(path)
        if folder not in self._sizes:
            return self._tracker.is_new(path)
        size = self._sizes[folder].get(name, -1)
        if size is None:
            self._tracker.keep(path, Before("folder"))
            are_kept = [self._keep(os.path.join(path, name)) for name in self._sizes.get(path, ())]
            return path in self._sizes and all(are_kept)
        if size < 0:
            self._tracker.keep(path, Before("absent"))
        elif size == 0 or path in self._copies:
            content = content_of(self._copies.get(path, os.devnull), MAX_STORE_BYTES)
            self._tracker.keep(path, Before("file", len(content), self._files.snapshot(path, content)))
        return size <= 0 or path in self._copies

    def _keep_stores(self) -> None:
        """A folder in which only native code has been at work, on several files, is a store. Its parts go together."""
        used = {part for path in self._tracker.used_files() for part in lineage(path)}
        stores: dict[str, int] = {}
        for path in self._changed - self._exports.keys():
            above = (part for part in lineage(os.path.dirname(path)) if part in self._sizes and part not in used)
            for folder in set(above) - {self.session.folder}:
                stores[folder] = stores.get(folder, 0) + 1
        for folder, count in stores.items():
            is_innermost = all(n < count for other, n in stores.items() if other != folder and is_within(other, folder))
            if count > 1 and is_innermost and all(self._is_set_aside(folder)):
                self._keep(folder)

    def _is_set_aside(self, folder: str) -> Iterator[bool]:
        yield folder in self._sizes
        for name, size in self._sizes.get(folder, {}).items():
            path = os.path.join(folder, name)
            yield from self._is_set_aside(path) if size is None else [not size or path in self._copies]

    def _note_export(self, path: str, modified: int | None) -> None:
        if _EXPORT.fullmatch(self._files.name(path)) and not self._files.housekeeping.covers(path):
            self._exports[path] = modified

    def _modified(self, path: str) -> int | None:
        with self.session.locked(), suppress(OSError):
            found = os.stat(self._files.for_reading(path))
            return found.st_mtime_ns if stat.S_ISREG(found.st_mode) else None
        return None


def _size(entry: os.DirEntry[str]) -> int | None:
    return entry.stat().st_size if entry.is_file(follow_symlinks=False) else None


def _open_for_writing() -> Iterator[str]:
    with suppress(OSError):
        for entry in list(os.scandir("/proc/self/fd")):
            with suppress(OSError):
                if entry.stat(follow_symlinks=False).st_mode & stat.S_IWUSR:
                    yield os.readlink(entry)
