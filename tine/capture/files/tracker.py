"""What a run found in its files, and what it did to them.

A file that is only read is hashed, and a replay reads it live. One that the program or its children change is kept as
it first was, so that a replay finds the same. Each write, rename and delete is an effect.
"""

import os
import stat
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from typing import Any

import msgspec

from tine.capture.files.temporary import TemporaryFiles
from tine.engine import frames, lanes
from tine.engine.files.base import (
    MAX_CONTENT_BYTES,
    SMALL_FILE_BYTES,
    FileChange,
    OpenFile,
    content_of,
    identified,
    is_within,
    lineage,
)
from tine.engine.session import Part, Session, current_recorded
from tine.objects.exchange import Headers, Request
from tine.objects.ids import blob_id
from tine.objects.model import Before, Manifest

_MAX_WATCHED = 64
MAX_STORE_BYTES = 128 << 20
_CLOCK_SLACK = 0.02  # File times come from a coarser clock.
SYSTEM_FOLDERS = ("/etc/", "/usr/", "/sys/", "/System/")  # These differ between machines, and explain nothing.


@dataclass(eq=False)
class Write(OpenFile):
    """A file that is open for writing. It becomes a step of its session when it is closed."""

    session: Session
    site: str | None
    permissions: Headers
    foreign_bytes: int | None = None  # If this changes, something has appended unseen.
    is_shared: bool = False  # A child process has it too.
    file: Callable[[], Any] = lambda: None


class FileTracker(Part):
    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self._files = session.files
        self.writes: dict[int, Write] = {}
        self._files.open_files = self.writes
        self._read: set[str] = set()
        self._before: dict[str, Before] = {}
        self._only_appended: set[str] = set()
        self._found: set[str] = set()
        self._housekeeping: set[str] = set()
        self.temporary = TemporaryFiles(self._files)
        self._mapped: list[Write] = []
        self._idle_folders: dict[str, Headers] = {}  # The program made these, and no step shows that yet.
        self._umasks: tuple[int, int] | None = None  # The umask that the program found, and the one that it set.
        self._is_closing = False
        self._first_read: dict[str, bytes] = {}
        self._unseen = 0  # This many child processes and tools have run, whose writes no interceptor sees.
        self._read_since_unseen: set[str] = set()
        self._sizes_since_unseen: dict[str, int] = {}  # Of the files that the program has appended to since.
        self.changed_by_python: set[str] = set()
        self._kept_whole: set[str] = set()
        # `NativeWrites` sets these, to learn of a native change before Python meets its result.
        self.catch_up: Callable[[], None] = lambda: None
        self.on_new_folder: Callable[[str], None] = lambda path: None
        self._started = time.clock_gettime(time.CLOCK_REALTIME) - _CLOCK_SLACK  # freezegun leaves it alone.

    # What the program finds.

    def ran_unseen(self, served: bool) -> None:
        """Note that a child process or a tool has run. A replay puts back what that wrote and the program then read."""
        with self.session.locked():
            self._unseen += 1
            self._read_since_unseen.clear()
            self._sizes_since_unseen.clear()
            if served:
                self._files.restore_made(self._unseen)

    @property
    def has_run_unseen(self) -> bool:
        return self._unseen > 0

    @property
    def unseen(self) -> int:
        return self._unseen

    def take_over(self, so_far: Manifest, unseen: int) -> None:
        """Go on from what the program before an `exec` had found."""
        self._before.update({self._files.path(name): before for name, before in so_far.before.items()})
        self._read.update(map(self._files.path, so_far.files))
        self._unseen = unseen

    def before_reading(self, path: str) -> None:
        if lanes.is_onlooker():
            return
        self.catch_up()
        if path in self._only_appended:
            self._only_appended.remove(path)
            self._keep_before(path, self._before[path], with_content=True)
        is_system = path.startswith(SYSTEM_FOLDERS) and not path.startswith(self.session.folder)
        if frames.is_own_file(path) and not is_system:
            with suppress(OSError):
                is_made = self._keep_if_made(path)
                if not (is_made or path in self._read or path in self._before or self._files.is_scratch(path)):
                    self._note_first_read(path)
        self._read.add(path)

    def looked_at(self, path: str) -> None:
        """Note a path that a child process or a tool may have made, since a replay must find it there too."""
        if self._unseen and path not in self._read_since_unseen and not self.session.has_first_rules:
            with self.session.locked(), suppress(OSError):
                if self._files.for_reading(path) == path and os.stat(path).st_ctime >= self._started:
                    self._keep_found(path)

    def before_connecting(self, path: str) -> None:
        """A program may set a database up only if its file is missing."""
        self.changed_by_python.add(os.path.realpath(path))
        if not (self.session.has_first_rules or self._files.is_scratch(path)):
            if not os.path.exists(self._files.for_reading(path)):
                self.before_changing(path)
            elif not (path in self._before or self.is_new(path)):
                self._keep_found(path, unseen=0)

    def keep_whole(self, path: str) -> bool:
        """Keep a file or a folder that will change unseen. Return False if it is too large for that."""
        place = self._files.for_reading(path)
        self._kept_whole.add(path)
        if path in self._before or self.is_new(path) or not os.path.exists(place):
            self.before_changing(path)
            return True
        below = [os.path.join(folder, name) for folder, *names in os.walk(place) for name in chain(*names)]
        files = set(filter(os.path.isfile, [place, *below]))
        if sum(map(os.path.getsize, files)) > MAX_STORE_BYTES:
            return False
        for each in (place, *below):
            seen, before = path + each.removeprefix(place), Before("folder")
            if each in files:
                content = content_of(each, MAX_STORE_BYTES)
                before = Before("file", len(content), self._files.snapshot(seen, content))
            if seen not in self._before:
                self._keep_before(seen, before, with_content=False)
        return True

    def is_kept_whole(self, path: str) -> bool:
        return not self._kept_whole.isdisjoint(lineage(path))

    def keep(self, path: str, before: Before) -> None:
        """Keep what a path was before native code changed it, unless more is known of that already."""
        kept = self._before.get(path)
        if not self.is_new(path) and kept in (None, Before("file", before.size)):
            self._keep_before(path, before, with_content=False)

    def used_files(self) -> list[str]:
        """Return the files that the program has read or changed from Python."""
        return list(filter(os.path.isfile, self._read | self.changed_by_python))

    def _keep_found(self, path: str, unseen: int | None = None) -> None:
        place = self._files.for_reading(path)
        found = Before("folder") if os.path.isdir(place) else Before("file", os.path.getsize(place))
        key = f"{self._unseen if unseen is None else unseen} {self._files.name(path)}"
        if key not in self._found:
            self._found.add(key)
            self.session.describe("found", msgspec.to_builtins(found), key)

    def before_changing(
        self, path: str, *, shows_content: bool = False, appends: bool = False, removes: bool = False
    ) -> None:
        """Call this before each attempt, since a replay must find what the recording found even where that failed."""
        if lanes.is_onlooker():
            lanes.block(f"a change to {path}")
        self.catch_up()
        self.changed_by_python.update((path, os.path.realpath(path)))
        if not self._files.is_scratch(path):
            (self._housekeeping.add if self._files.housekeeping.covers(path) else self._housekeeping.discard)(path)
        if not appends:
            if shows_content:
                self.before_reading(path)
            self._only_appended.discard(path)
        if self._unseen:
            self._tell_from_made(path, appends)
        if path in self._before or self.is_new(path) or self._files.is_scratch(path):
            return None
        try:
            found = os.stat(self._files.for_reading(path))
        except OSError:
            missing = (part for part in lineage(path) if not os.path.lexists(self._files.for_reading(part)))
            topmost = path if self.session.has_first_rules else [path, *missing][-1]
            return self._keep_before(topmost, Before("absent"), with_content=False)
        if not stat.S_ISDIR(found.st_mode):
            is_seen = shows_content or path in self._read
            self._keep_before(path, Before("file", found.st_size), with_content=is_seen)
            if appends and not is_seen:
                self._only_appended.add(path)
        elif removes:
            self._keep_before(path, Before("folder"), with_content=False)

    def is_new(self, path: str) -> bool:
        """Return whether the run itself made this path, or a folder above it."""
        return any(part in self._before and self._before[part].kind == "absent" for part in lineage(path))

    def _note_first_read(self, path: str) -> None:
        place = self._files.for_reading(path)
        if os.path.isfile(place):
            content = identified(place)
            if path not in self._files.carried.standing_in:
                self.session.describe("files", blob_id(content), self._files.name(path))
            if len(content) < SMALL_FILE_BYTES and len(self._first_read) < _MAX_WATCHED and place == path:
                self._first_read[path] = content
            if len(content) < SMALL_FILE_BYTES:
                self.session.credentials.learn_from_file(path, content)
            if os.path.getsize(place) == len(content):
                self._files.carried.was_read(path, content)

    def _tell_from_made(self, path: str, appends: bool) -> None:
        """A replay makes the program's own changes again, so they must be no part of what it puts back."""
        if appends and os.path.isfile(path):
            self._sizes_since_unseen.setdefault(path, os.path.getsize(path))
        else:
            self._read_since_unseen.add(path)

    def _keep_if_made(self, path: str) -> bool:
        if not self._unseen or self._files.for_reading(path) != path:
            return False
        found = os.stat(path)
        is_made = stat.S_ISREG(found.st_mode) and found.st_ctime >= self._started and found.st_size <= MAX_CONTENT_BYTES
        if is_made and path not in self._read_since_unseen:
            self._read_since_unseen.add(path)
            size = self._sizes_since_unseen.get(path, MAX_CONTENT_BYTES)
            content = self._files.snapshot(path, content_of(path, size))
            self.session.describe("made", content, f"{self._unseen} {self._files.name(path)}")
        return is_made

    def _keep_before(self, path: str, before: Before, with_content: bool) -> None:
        if with_content and before.size <= MAX_CONTENT_BYTES:
            with suppress(OSError), open(self._files.for_reading(path), "rb") as file:
                before = Before("file", before.size, self._files.snapshot(path, file.read(before.size)))
        self._before[path] = before
        # It is on disk before the change, which a resume must not find already made.
        self.session.describe("before", msgspec.to_builtins(before), self._files.name(path), at_once=True)

    # What the program changes.

    def set_umask(self, old: int, new: int) -> None:
        self._umasks = self._umasks[0] if self._umasks else old, new

    def _permissions(self, mode: int | None, usual: int) -> Headers:
        """Describe how a new file's mode differs from the usual. The machine's own umask is no part of that."""
        if mode is None or self.session.has_first_rules:
            return ()
        return [*([] if mode == usual else [("mode", f"{mode:o}")]), *self._own_umask()]

    def _own_umask(self) -> Headers:
        if self._umasks and self._umasks[0] != self._umasks[1]:
            return [("umask", f"{self._umasks[1]:o}")]
        return []

    def made_folder(self, path: str, mode: int) -> None:
        self._idle_folders[path] = self._permissions(mode, 0o777)
        self._note_use(os.path.dirname(path))

    def opened(self, session: Session, descriptor: int, path: str, *, appends: bool, mode: int | None) -> None:
        appended = bytearray() if appends and not self._files.is_scratch(path) else None
        with session.locked():
            write = Write(path, appended, session, session.lane.site(), self._permissions(mode, 0o666))
            write.foreign_bytes = None if appended is None else self._foreign_bytes(path)
            self.writes[descriptor] = write
            self.temporary.opened(session, path, write.permissions)

    def write(self, descriptor: int, real_write: Callable[[Any], Any], data: Any) -> Any:
        write = self.writes.get(descriptor)
        if write:
            self._before_writing(write)
        if not write or write.appended is None:
            return real_write(data)
        view = memoryview(data).cast("B")
        with self.session.locked():
            written = self._files.append(write.path, view, real_write, write.session.lane.is_recorded)
            write.appended += view[:written]
        return written

    def truncate(self, descriptor: int, real_truncate: Callable[[Any], Any], size: int | None = None) -> Any:
        if write := self.writes.get(descriptor):
            self._before_writing(write)
            if write.appended is not None:
                with self.session.locked():
                    self.before_changing(write.path, shows_content=size != 0)
        result = real_truncate(size)
        self.truncated(descriptor, result if size is None else size)
        return result

    def truncated(self, descriptor: int, size: int) -> None:
        """Any other file is compared whole when it is closed, so this is a step only for one that is appended to."""
        write = self.writes.get(descriptor)
        if write and write.appended is not None and not self.session.has_first_rules:
            earlier, write.appended = bytes(write.appended), bytearray()
            if earlier:
                self.changed(write.session, FileChange("append", write.path, earlier), write.site)
            self.changed(write.session, FileChange("truncate", write.path, b"%d" % size))
            write.foreign_bytes = self._foreign_bytes(write.path)

    def mapped(self, descriptor: int) -> None:
        """No hook sees a write to a map, so the file is compared once more when the run ends."""
        write = self.writes.get(descriptor)
        if write and not (self.session.has_first_rules or self._files.is_scratch(write.path)):
            self._mapped.append(write)
            write.foreign_bytes = None
            self.session.describe("unsettled", True, f"{self._files.name(write.path)} was mapped", at_once=True)

    def seen_by_child(self, session: Session) -> dict[str, Any]:
        """Describe what a child finds that is no step: the umask, and how much of the lane's open files is on disk."""
        sizes = {}
        for write in self.writes.values():
            is_compared = not (self._files.is_scratch(write.path) or write.path in self._housekeeping)
            if is_compared and write.session.lane is session.lane and session.lane.is_recorded and not write.is_shared:
                with suppress(OSError):
                    on_disk = os.path.getsize(self._files.for_reading(write.path))
                    sizes[self._files.name(write.path)] = on_disk if write.appended is None else len(write.appended)
        return dict(self._own_umask()) | ({"open files": sizes} if sizes else {})

    def given_to_child(self, descriptor: int) -> str | None:
        """Return the name of the file, if it is one that the program has opened for writing."""
        if (write := self.writes.get(descriptor)) is None:
            return None
        write.foreign_bytes, write.is_shared = None, True
        return "(temporary)" if self._files.is_scratch(write.path) else self._files.name(write.path)

    def duplicated(self, descriptor: int, copy: int) -> None:
        if not self.session.has_first_rules:
            self.closed(copy)
            if descriptor in self.writes:
                self.writes[copy] = self.writes[descriptor]

    def closed(self, descriptor: int) -> None:
        write = self.writes.pop(descriptor, None)
        if write is None or self._files.is_scratch(write.path) or write in self.writes.values():
            return None
        if write.appended is None:
            return self.written(write.session, write.path, write.permissions, write.site)
        if write.foreign_bytes is not None and self._foreign_bytes(write.path) not in (None, write.foreign_bytes):
            self.session.uncompared(f"bytes that reached {self._files.name(write.path)} by another way than `write`")
        change = FileChange("append", write.path, bytes(write.appended), permissions=write.permissions)
        return self.changed(write.session, change, write.site)

    def renamed(self, session: Session, old: str, new: str) -> None:
        with session.locked():
            for write in [*self.writes.values(), *self._mapped]:
                write.path = new + write.path.removeprefix(old) if is_within(write.path, old) else write.path
            moved = self.temporary.moved(old, new)
        if self._files.is_scratch(old):  # This is the usual way to write a file or a folder atomically.
            self._housekeeping.update(moved if new in self._housekeeping else ())
            for path, permissions in ({new: ()} | moved).items():
                self.written(session, path, permissions)
        else:
            self.changed(session, FileChange("rename", old, self._files.name(new).encode(), destination=new))

    def written(
        self, session: Session, path: str, permissions: Headers = (), site: str | None = None, shown_as: str = ""
    ) -> None:
        content = b""
        if shown_as or not self._files.is_scratch(path):
            with session.locked(), suppress(OSError):
                content = identified(self._files.for_reading(path))
        self.changed(session, FileChange("write", path, content, permissions=permissions), site, shown_as)

    def changed(self, session: Session, change: FileChange, site: str | None = None, shown_as: str = "") -> None:
        """Make a change a step, unless it is to a scratch file that is not `shown_as` another."""
        is_observed = session.lane.is_recorded and not session.lane.owner.closed
        if is_observed and self._housekeeping.issuperset(filter(None, (change.path, change.destination))):
            self._files.housekeeping.did(change.verb.encode(), change.body)
        elif is_observed and (shown_as or not self._files.is_scratch(change.path)):
            self._note_use(change.path, change.destination)
            verb, name = change.verb, self._files.name(shown_as or change.path)
            request = Request(verb, name, change.permissions)
            step = session.begin("file", f"{verb} {name}", request, change.body, effect=True, site=site)
            self._files.apply(change, step.block)
            if verb in ("delete", "rmdir"):  # Native code may make it anew.
                self.changed_by_python.discard(change.path)

    def close(self) -> None:
        self._is_closing = True
        with self.session.locked():
            for path, content in self._first_read.items():
                if self._unseen and not self.is_new(path) and content_of(path) != content:
                    before = Before("file", len(content), self._files.snapshot(path, content))
                    self._keep_before(path, before, with_content=False)
        mapped = {
            write.path for write in self._mapped if write.appended is not None or write not in self.writes.values()
        }
        for descriptor, write in list(self.writes.items()):
            if file := write.file():
                with suppress(OSError, ValueError):
                    file.flush()
            self.closed(descriptor)
        for path in sorted(mapped):
            self.written(self.session, path)
        for path, shown_as in self.temporary.left_behind():
            self.written(self.session, path, shown_as=shown_as)
        for path, permissions in sorted(self._idle_folders.items()):
            self.changed(self.session, FileChange("mkdir", path, permissions=permissions))
        self._files.housekeeping.compare()

    def _before_writing(self, write: Write) -> None:
        if lanes.is_onlooker():
            lanes.block(f"a change to {write.path}")
        if self._files.is_scratch(write.path):
            self.temporary.changed(write.path)
        elif lanes.around_tool():
            self.session.describe(
                "unsettled", True, f"a tool wrote to {self._files.name(write.path)}, opened outside it"
            )
        elif not write.session.lane.is_recorded and (self._is_closing or current_recorded()):
            name = self._files.name(write.path)
            self.session.uncompared(f"what is written to {name}, which was opened before the run began")

    def _foreign_bytes(self, path: str) -> int | None:
        """Return how many bytes of a file the run has not been seen to append."""
        with self.session.locked(), suppress(OSError):
            return os.stat(self._files.for_reading(path)).st_size - self._files.appended(path)
        return None

    def _note_use(self, *paths: str) -> None:
        """A step below a new folder shows that it was made. Only an unusual mode is still to be told."""
        for folder in [part for path in paths for part in lineage(path)] if self._idle_folders else ():
            if not self._idle_folders.get(folder, True):
                del self._idle_folders[folder]
