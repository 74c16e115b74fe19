"""The files as a replay or a rerun sees them: its own changes, kept in a scratch folder, over the real ones.

The overlay owns a path once the program changes it. From then on its copy alone says what is there, and below it.
"""

import errno
import os
import shutil
import stat
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import IO

from msgspec import to_builtins

from tine import sandbox
from tine.engine import frames, lanes
from tine.engine.engine import Engine
from tine.engine.events import Drew
from tine.engine.exchange import Live, Served
from tine.engine.files import view
from tine.engine.files.base import (
    MAX_CONTENT_BYTES,
    TEMPORARY,
    Database,
    FileChange,
    FileSystem,
    content_of,
    is_within,
    lineage,
)
from tine.errors import RefusedError
from tine.objects.ids import blob_id
from tine.objects.model import FIRST_RULES, Before
from tine.privacy.credentials import PLACEHOLDER
from tine.privacy.files import with_credentials_of

_HAS_DATABASE = "it has opened an SQLite database"
_PACKAGE_FINDERS = ("importlib", "importlib_metadata")
_getcwd = os.getcwd  # taken now, before any interceptor replaces it


class OverlayFiles(FileSystem):
    """It begins with each file that the recording changed, as the recording first found it."""

    def __init__(self, engine: Engine) -> None:
        super().__init__(engine)
        self._root = engine.plan.overlay
        self._known_as_owned: dict[str, set[str]] = defaultdict(set)
        self._real_folders: dict[str, str] = {}
        self._before_the_fork: Counter[str] = Counter()
        self._restored: dict[str, bytes] = {}
        self._emptied: set[str] = set()  # The view showed today's files at these paths.
        self._databases: set[str] = set()
        self._native = [name for name in engine.recorded.native if not name.startswith(TEMPORARY)]
        self._view = self._root + engine.folder if self._native else ""
        self._is_mounted = bool(self._view) and self._make_view()
        self._absent: set[str] = set()
        # The runs of a template begin with other content here, so it is put in place only in each copy.
        alike = engine.plan.template and engine.plan.template.alike
        self._undecided = {self._topmost_missing(self._place_of(name)) for name in (alike.other_files if alike else ())}
        if not (engine.plan.worker or engine.plan.handover):
            self._restore_all(lambda path: not self._is_undecided(path))

    def move(self) -> None:
        super().move()
        self._root = self._engine.plan.overlay
        if self._undecided:
            self._restore_all(self._is_undecided)

    def _place_of(self, name: str) -> str:
        return self._resolved(self.carried.path(name))

    def _topmost_missing(self, path: str) -> str:
        return [path, *(folder for folder in lineage(os.path.dirname(path)) if not os.path.lexists(folder))][-1]

    def _is_undecided(self, path: str) -> bool:
        return bool(self._undecided) and not self._undecided.isdisjoint(lineage(self._resolved(path)))

    def _before_seeing(self, path: str, *, and_below: bool = False) -> None:
        if self.on_undecided is None:
            return
        if self._is_undecided(path) or (and_below and any(is_within(each, path) for each in self._undecided)):
            self.on_undecided()

    @property
    def _owned(self) -> dict[str, set[str]]:
        """The names in each folder. All processes of a run share one overlay."""
        for folder, name in self._engine.siblings.news("owned"):
            self._known_as_owned[folder].add(name)
        return self._known_as_owned

    def _make_view(self) -> bool:
        """Give the overlay the whole working folder, since native code may write anywhere in it."""
        folder = self._engine.folder
        if not sandbox.can_confine_files():
            reason = (
                "native code wrote files in this run, and without the kernel's help nothing would keep it from that"
            )
            raise RefusedError(reason, "replay it on Linux 5.19 or later, and leave TINE_KERNEL unset")
        if os.path.exists(self._view):  # An earlier process of the run has made it.
            is_mounted = os.path.ismount(self._view)
        else:
            os.makedirs(self._view)
            is_mounted = view.mount(folder, self._view, self.scratch_folder)
            if not is_mounted:
                view.copy(folder, self._view)
        self._own(folder)
        return is_mounted

    def show_to_native_code(self) -> list[str]:
        engine = self._engine
        if not self._view:
            return []
        os.putenv("SQLITE_TMPDIR", self.scratch_folder)
        for name in (name for name, is_kept in engine.recorded.native.items() if not is_kept):
            engine.recorder.note(f"native code finds {name} as it is now, since the recording could not keep it")
        tops = sorted({name.partition("/")[0] for name in self._native})
        names = ", ".join(tops[:5]) + (f" and {len(tops) - 5} more" if tops[5:] else "")
        if os.path.samefile(engine.folder, self._view):  # The program before an `exec` has put it there.
            return [self._view]
        if self._is_mounted and view.put_in_place(engine.folder, self._view, engine.plan.store):
            engine.recorder.note(f"native code finds {names} in an overlay mount of the working folder")
            sandbox.keep_broker_in(lambda: self.as_seen(_getcwd()))
        else:
            if engine.plan.allow_effects:
                reason = "this machine allows no mount, so an allowed effect would reach only a copy of the folder"
                engine.refuse(reason, "leave out --allow-effects, or rerun where user namespaces are allowed")
            engine.recorder.note(f"native code finds {names} in a copy of the working folder, by relative paths only")
            os.chdir(self._view)
        return [self._view]

    def _restore_all(self, is_wanted: Callable[[str], bool]) -> None:
        engine = self._engine
        self._absent = {self.path(name) for name, before in engine.recorded.before.items() if before.kind == "absent"}
        for name, before in sorted(engine.recorded.before.items()):
            path, content = self.path(name), None
            if not is_wanted(path):
                continue
            if before.content:
                content = self._restored[path] = engine.playback.source.blob(before.content)
                if PLACEHOLDER.encode() in content and not engine.is_strict:
                    now = content_of(path)
                    is_unchanged = engine.credentials.file(path, now) == content
                    content = now if is_unchanged else with_credentials_of(now, content)
            self._restore_folders_above(path)
            self._restore(path, before, content)
        for path, content in self.carried.missing():
            if path not in self._restored and is_wanted(path):
                self._restore_folders_above(path)
                self._restore(path, Before("file"), content)
                self.carried.standing_in.add(path)
        self.restore_made(0, is_wanted)
        if background := engine.background:
            for name, id_ in background.files().items():
                path = self.path(name)
                if not os.path.lexists(self.for_reading(path)):
                    self._restore(path, Before("file"), background.source.blob(id_))
                    engine.recorder.append(Drew(f"{name}, which is missing here"))

    def _restore_folders_above(self, path: str) -> None:
        """The recording found them, or it would have kept one of them as absent."""
        missing = [folder for folder in lineage(os.path.dirname(path)) if not os.path.lexists(folder)]
        is_known = self._engine.rules != FIRST_RULES and self._engine.plan.mode != "resume"
        if missing and is_known and self._absent.isdisjoint(lineage(os.path.dirname(path))):
            self._restore(missing[0], Before("folder"), None)
            self._own(self._resolved(missing[-1]))

    def add_scratch(self, path: str, is_new: bool = False) -> None:
        if is_new:  # Its name is drawn as it was recorded, and the recording may have left it behind.
            self._restore(path, Before("absent"), None)
        super().add_scratch(path)

    def for_reading(self, path: str) -> str:
        if self._owns(path):
            return self._root + self._resolved(path)
        if self.looked_at is not None:
            self.looked_at.setdefault(path, False)
        return path

    def for_writing(self, path: str) -> str:
        return self._claim(path, keep_content=True)

    def for_opening(self, path: str, *, truncates: bool, appends: bool) -> str:
        if os.path.isdir(self.for_reading(path)):
            raise OSError(errno.EISDIR, os.strerror(errno.EISDIR), path)
        return self._claim(path, keep_content=not (truncates or self.is_scratch(path)))

    def for_removing(self, path: str, *, is_folder: bool) -> str:
        if self.holds_something(path):  # It is refused here, so that the folder is not copied only to fail.
            code = errno.ENOTEMPTY if is_folder else errno.EISDIR
            raise OSError(code, os.strerror(code), self.name(path))
        return self._claim(path, keep_content=False)

    def for_metadata(self, path: str, *, makes_folder: bool) -> str | None:
        if self._owns(path) or not os.path.isdir(path):
            return self.for_writing(path)
        if makes_folder:
            raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), path)
        return None

    def for_unnamed_file(self, folder: str) -> str:
        return self.scratch_folder

    def for_link(self, path: str) -> str | None:
        return None

    def for_database(self, path: str, *, is_recorded: bool) -> Database:
        is_gone = self._owns(path) and not os.path.lexists(self.for_reading(path))
        if not self._engine.is_strict:
            self.immovable = _HAS_DATABASE
        self._connected(path)
        is_needed, plan = is_recorded and not self._engine.is_strict, self._engine.plan
        is_available = is_needed and not self.is_scratch(path) and os.path.exists(path)
        database = Database(is_available=is_available, is_dry=True, changes_threads=True)
        if not is_needed or plan.allow_effects or not os.path.isdir(plan.scratch):  # An allowed write needs the file.
            return database
        return self._with_copy(database, self._resolved(path), is_gone=is_gone)

    def _with_copy(self, database: Database, path: str, *, is_gone: bool) -> Database:
        """The names tell other processes of the run that there is a copy, and how it began."""
        copied, begun = (
            os.path.join(self.scratch_folder, f"{blob_id(os.fsencode(path))}.{end}") for end in ("db", "new")
        )
        if is_gone and path in self._databases:  # The program has deleted it.
            for place in (copied, begun, f"{begun}-wal", f"{begun}-shm"):
                _remove(place)
        self._databases.add(path)
        os.putenv("SQLITE_TMPDIR", self.scratch_folder)
        original, name = self.for_reading(path), f" {self.name(path)}"
        has_content = os.path.isfile(original) and os.path.getsize(original) > 0
        steps = self._engine.playback.steps
        # A tool or a child process may have filled it, and a served one does not do that again.
        has_helpers = any(
            step.effect and step.kind in ("tool", "mcp", "process") and not step.boundary for step in steps
        )
        if os.path.exists(begun) or (is_gone and not (has_content and has_helpers)):
            return replace(database, copy=begun)
        if has_content:
            return replace(database, copy=copied, original=original)
        # If the recording had it and this machine does not, an empty one would give wrong answers.
        was_used = any(step.boundary == "sqlite3" and step.name.endswith(name) for step in steps)
        return database if was_used and not self.is_scratch(path) else replace(database, copy=begun)

    def for_own_database(self, path: str) -> str:
        place = self._claim(path, keep_content=False)
        self.immovable = _HAS_DATABASE
        return place

    def for_native_store(self, path: str) -> str:
        place = self._claim(path, keep_content=True)
        os.putenv("SQLITE_TMPDIR", self.scratch_folder)  # The sandbox denies it the usual folder.
        self.immovable = "native code writes its files"
        return place

    def as_seen(self, place: str) -> str:
        return place.removeprefix(self._root) or os.sep

    def listing(self, folder: str) -> list[str] | None:
        folder = self._real_folder(folder)
        # A search for installed packages lists the program's folder too, and heeds no other names.
        if self.looked_at is not None and frames.caller() not in _PACKAGE_FINDERS:
            self.looked_at[folder] = True
            self._before_seeing(folder, and_below=True)
        return self._names(folder) if folder in self._owned or self._owns(folder) else None

    def restore_made(self, count: int, is_wanted: Callable[[str], bool] = bool) -> None:
        for name, content in self._engine.recorded.made.items():
            after, _, path = name.partition(" ")
            if after == str(count) and is_wanted(self.path(path)):
                self._restore(self.path(path), Before("file"), self._engine.playback.source.blob(content))
                self._engine.recorder.describe("made", content, name)
        for name, found in self._engine.recorded.found.items():
            after, _, path = name.partition(" ")
            if after == str(count) and is_wanted(self.path(path)):
                if not os.path.lexists(self.for_reading(self.path(path))):
                    self._restore(self.path(path), found, None)
                self._engine.recorder.describe("found", to_builtins(found), name)

    def append(self, path: str, data: memoryview, write: Callable[[memoryview], int | None], is_recorded: bool) -> int:
        written, matcher = super().append(path, data, write, is_recorded), self._engine.matcher
        if not (matcher.forks_at_first_difference or matcher.prefix_is_served()):
            self._before_the_fork[path] += written
        return written

    def apply(self, change: FileChange, begin: Callable[[], Live | Served]) -> None:
        copy = self.for_reading(change.path)  # A resume may leave the overlay as the step begins.
        exchange = begin()
        if change.verb == "append":  # The recording has really appended these bytes.
            change = replace(change, body=change.body[self._before_the_fork.pop(change.path, 0) :])
        if isinstance(exchange, Served):
            return exchange.drop()
        if change.verb == "write" and self._would_undo_a_change(change.path):
            exchange.withdraw()
            reason = f"{self.name(change.path)} has changed since the recording, and this write would undo that"
            self._engine.refuse(reason, "record again")
        with exchange.sending():
            sandbox.unconfined(partial(self._perform, change, copy))
        exchange.deliver(b"")

    def _perform(self, change: FileChange, copy: str) -> None:
        path = change.path
        match change.verb:
            case "write" if os.path.isdir(copy):
                shutil.copytree(copy, path, dirs_exist_ok=True)
            case "write":
                with open(copy, "rb") as source, self._real_file(path, "wb") as file:
                    shutil.copyfileobj(source, file)
                self._restored.pop(path, None)
            case "append":
                with self._real_file(path, "ab") as file:
                    file.write(change.body)
            case "delete":
                os.unlink(path)
            case "rmdir":
                os.rmdir(path)
            case "rename":
                os.replace(path, change.destination)
            case "chmod":
                os.chmod(path, int(change.body, 8))
            case "chown":
                os.chown(path, *map(int, change.body.split(b":")))
            case "touch":
                os.utime(path, (float(change.body),) * 2 if change.body else None)
            case "truncate":
                with self._real_file(path, "ab") as file:
                    file.truncate(int(change.body))
            case "mkdir":
                os.makedirs(path, exist_ok=True)
                shutil.copymode(copy, path)

    def _real_file(self, path: str, mode: str) -> IO[bytes]:
        os.makedirs(os.path.dirname(path), exist_ok=True)
        permissions = stat.S_IMODE(os.stat(self.for_reading(path)).st_mode)
        return open(path, mode, opener=lambda name, flags: os.open(name, flags, permissions))

    def _would_undo_a_change(self, path: str) -> bool:
        """The program read the file as it was recorded. It may overwrite only that, or what the recording left."""
        if path not in self._restored:
            return False
        with self._engine.locked():
            real = self._engine.credentials.file(path, sandbox.unconfined(partial(content_of, path)))
        return real != self._restored[path] and blob_id(real) not in {
            step.input for step in self._engine.playback.steps
        }

    def _connected(self, path: str) -> None:
        """Connecting makes the file. The real one shows from then on, or else an empty one."""
        folder, name = os.path.split(self._resolved(path))
        if self._owns(path) and not os.path.lexists(self.for_reading(path)):
            self._owned[folder].discard(name)
            if self._owns(path) or not os.path.exists(path):
                self._restore(path, Before("file"), b"")

    def _resolved(self, path: str) -> str:
        """Follow the links above a path, so that a file has one copy by whatever way it is reached."""
        folder, name = os.path.split(path)
        return os.path.join(self._real_folder(folder), name)

    def _real_folder(self, folder: str) -> str:
        if folder not in self._real_folders:
            with lanes.suppress_capture():
                self._real_folders[folder] = os.path.realpath(folder)
        return self._real_folders[folder]

    def _owns(self, path: str) -> bool:
        self._before_seeing(path)
        parts, owned = map(os.path.split, lineage(self._resolved(path))), self._owned
        return any(name in owned.get(folder, ()) for folder, name in parts)

    def _claim(self, path: str, keep_content: bool) -> str:
        path = self._resolved(path)
        self._before_seeing(path, and_below=True)
        copy = self._root + path
        if not self._owns(path):
            os.makedirs(os.path.dirname(copy), exist_ok=True)
            if os.path.isdir(path) and not os.path.islink(path):
                os.makedirs(copy, exist_ok=True)
                for name in os.listdir(path):
                    self._claim(os.path.join(path, name), keep_content=True)
            elif os.path.isfile(path) and keep_content:
                shutil.copyfile(path, copy)
            elif os.path.lexists(path):
                open(copy, "wb").close()
            self._own(path)
        return copy

    def _restore(self, path: str, before: Before, content: bytes | None) -> None:
        path = self._resolved(path)
        copy = self._root + path
        with suppress(OSError):
            if self._view and copy.startswith(self._view + os.sep):
                if os.path.realpath(os.path.dirname(copy)) != os.path.dirname(copy):  # It leads to the real files.
                    return
                if path not in self._emptied:
                    self._emptied.add(path)
                    _remove(copy)
            if before.kind != "absent" or not self._owns(path):
                os.makedirs(copy if before.kind == "folder" else os.path.dirname(copy), exist_ok=True)
            if before.kind == "file":
                with open(copy, "wb") as file:
                    if content is not None:
                        file.write(content)
                    else:  # The recording never read it. Changed code might, and the real file is the best guess.
                        file.write(
                            content_of(path, min(before.size, MAX_CONTENT_BYTES)) if os.path.isfile(path) else b""
                        )
                        file.truncate(before.size)
        self._own(path)

    def _own(self, path: str) -> None:
        folder, name = os.path.split(path)
        self._owned[folder].add(name)
        self._engine.siblings.tell("owned", [folder, name])

    def _names(self, folder: str) -> list[str]:
        if self._owns(folder):
            return os.listdir(self._root + folder)
        owned = self._owned.get(folder, set())
        real = os.listdir(folder) if os.path.isdir(folder) or not owned else []
        names = dict.fromkeys([*real, *sorted(owned)])
        return [name for name in names if name not in owned or os.path.lexists(f"{self._root}{folder}/{name}")]


def _remove(place: str) -> None:
    if os.path.isdir(place) and not os.path.islink(place):
        shutil.rmtree(place)
    elif os.path.lexists(place):
        os.unlink(place)
