"""The file system that interceptors use. The base class is that of a recording, in which every path is itself."""

import os
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal

from tine.engine import frames
from tine.engine.engine import Engine
from tine.engine.exchange import Live, Served
from tine.engine.files.carried import CarriedFiles
from tine.engine.housekeeping import Housekeeping
from tine.engine.surroundings import FOLDER, HOME
from tine.objects.codec import escape_surrogates
from tine.objects.exchange import Headers
from tine.objects.ids import Id, blob_id, streamed_blob_id
from tine.objects.model import FIRST_RULES

MAX_CONTENT_BYTES = 16 << 20
SMALL_FILE_BYTES = 1 << 18
TEMPORARY = "(temporary)/"  # In the manifest's `native`, this precedes the name of a temporary folder.


@dataclass(frozen=True)
class FileChange:
    """A change that has been made to the files as the program sees them."""

    verb: Literal["write", "append", "delete", "rmdir", "rename", "chmod", "chown", "touch", "truncate", "mkdir"]
    path: str
    body: bytes = b""
    destination: str = ""
    permissions: Headers = ()  # The mode and the umask of a new file, if they are not the usual ones.


@dataclass(eq=False)
class OpenFile:
    """A file that is open for writing. Others may append to it too, so an append is known by its own bytes."""

    path: str
    appended: bytearray | None


@dataclass(frozen=True)
class Database:
    """How to open a database that keeps its own file."""

    is_available: bool = True  # If not, an empty one in memory takes its place.
    is_dry: bool = False  # A statement that looks like a read must be kept from writing.
    changes_threads: bool = False  # A live statement may run on another thread than the one that connected.
    copy: str | None = None  # A dry run works on a scratch copy here, which may have yet to be made.
    original: str | None = None  # The copy is made from this file, or else begins empty.


class FileSystem:
    """All paths are absolute. A method that returns a path says where the real operation is to be done."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self.scratch_folder = engine.plan.scratch  # tine's own files for this run go here.
        self.open_files: Mapping[int, OpenFile] = {}  # The interceptor keeps this up, by descriptor.
        self.housekeeping = Housekeeping(engine, self.name)
        self.carried = CarriedFiles(engine, self.name)
        self.immovable = ""  # Why the scratch folder must stay where it is, once something else knows a path in it.
        self.on_undecided: Callable[[], None] | None = None  # It comes before a look at what differs between runs.
        self.looked_at: dict[str, bool] | None = None  # A template notes each real path here, and if it was listed.
        self._scratch: set[str] = set()
        self._appended: Counter[str] = Counter()  # The bytes so far, by name.

    def name(self, path: str) -> str:
        """Return the name under which a path is recorded: from the working folder, from "~", or in full."""
        name = frames.relative(path, self._engine.folder)
        if self._engine.rules == FIRST_RULES:
            return name
        if not os.path.isabs(name):
            return f"./{name}" if name.startswith("~/") else name
        for home in self._engine.surroundings.homes():
            if home != os.sep and is_within(path, home):
                self._engine.surroundings.use(HOME)
                return "~" + escape_surrogates(path.removeprefix(home))
        return name

    def path(self, name: str) -> str:
        """Return the path on this machine of a recorded name."""
        return frames.absolute(name, self._engine.folder)

    def show_to_native_code(self) -> list[str]:
        """Let native code on this thread find the files as the program does. Return where it then writes."""
        return []

    def move(self) -> None:
        """In a copy of a template, go on with the copy of its scratch folder."""
        self.scratch_folder, self.looked_at = self._engine.plan.scratch, None

    def add_scratch(self, path: str, is_new: bool = False) -> None:
        """Mark a temporary file or a log, whose changes are no steps. With `is_new` it must not exist yet."""
        self._scratch.add(path)

    def is_scratch(self, path: str) -> bool:
        return not self._scratch.isdisjoint(lineage(path))

    def snapshot(self, path: str, content: bytes) -> Id:
        """Keep a file's content with the run, so that a replay can put it back."""
        return self._engine.recorder.blob(self._engine.credentials.file(path, content))

    def fingerprint(self, path: str, content: bytes) -> Id:
        """Identify a file's content without its credentials, which a replay may not have."""
        return blob_id(self._engine.credentials.file(path, content))

    def without_folders(self, content: bytes) -> bytes:
        """Take the working and home folders out of what the program wrote, since a hash cannot be mapped."""
        for folder, kind in ((self._engine.folder, FOLDER), (next(self._engine.surroundings.homes()), HOME)):
            content = content.replace(os.fsencode(folder), kind.encode()) if folder != os.sep else content
        return content

    def appended(self, path: str) -> int:
        return self._appended[self.name(path)]

    def for_reading(self, path: str) -> str:
        return path

    def for_writing(self, path: str) -> str:
        return path

    def for_opening(self, path: str, *, truncates: bool, appends: bool) -> str:
        return path

    def for_removing(self, path: str, *, is_folder: bool) -> str:
        return path

    def for_metadata(self, path: str, *, makes_folder: bool) -> str | None:
        """Return where to make a folder or to change a mode, an owner or a time. None means to leave it undone."""
        return path

    def for_unnamed_file(self, folder: str) -> str:
        return folder

    def for_link(self, path: str) -> str | None:
        """Return where to make a link that nothing follows. None means to leave it undone."""
        return path

    def for_database(self, path: str, *, is_recorded: bool) -> Database:
        return Database()

    def for_own_database(self, path: str) -> str:
        """Return where to open a database that is housekeeping."""
        return path

    def for_native_store(self, path: str) -> str:
        """Return where native code is to keep a file or a folder."""
        return path

    def for_temporary_folder(self, path: str) -> str:
        """Return the path by which the program is to know a new temporary folder, in which native code may write."""
        is_native = TEMPORARY + os.path.basename(path) in self._engine.recorded.native
        return self.for_reading(path) if is_native else path

    def redoes_transactions(self) -> bool:
        """Return whether a served statement must be executed after all, if its transaction is left open."""
        return False

    def as_seen(self, place: str) -> str:
        """Return the path by which the program knows a place."""
        return place

    def listing(self, folder: str) -> list[str] | None:
        """Return the names in a folder, or None if the real folder has just those."""
        return None

    def holds_something(self, path: str) -> bool:
        """Return whether a path is a folder that is not empty."""
        with suppress(OSError):
            names = self.listing(path)
            return bool(os.listdir(path) if names is None else names)
        return False

    def restore_made(self, count: int) -> None:
        """Put back the files that the recording found after this many child processes and tools."""

    def append(self, path: str, data: memoryview, write: Callable[[memoryview], int | None], is_recorded: bool) -> int:
        """Append through `write`. The bytes are counted beforehand, so that a resume never appends them twice."""
        name = self.name(path)
        if is_recorded and data and not self._engine.closed:
            self._count(name, len(data))
        written = write(data) or 0
        self._appended[name] += written
        return written

    def apply(self, change: FileChange, begin: Callable[[], Live | Served]) -> None:
        """Make a change a step, through `begin`. If that is live, the real files get the change too."""
        exchange = begin()
        if isinstance(exchange, Served):
            exchange.drop()
        else:
            exchange.deliver(b"")

    def _count(self, name: str, size: int) -> None:
        self._engine.recorder.describe("appended", self._appended[name] + size, name)
        self._engine.recorder.flush()


def lineage(path: str) -> Iterator[str]:
    """Yield a path and each folder above it."""
    while path != os.sep and path:
        yield path
        path = path.rpartition(os.sep)[0]


def is_within(path: str, folder: str) -> bool:
    return path == folder or path.startswith(folder.rstrip(os.sep) + os.sep)


def identified(path: str) -> bytes:
    """Return a file's bytes, or for a large file a line that identifies them."""
    with open(path, "rb") as file:
        if (size := os.fstat(file.fileno()).st_size) <= MAX_CONTENT_BYTES:
            return file.read()
        return f"{size} bytes, blob {streamed_blob_id(iter(lambda: file.read(1 << 20), b''))}".encode()


def content_of(path: str, limit: int = MAX_CONTENT_BYTES) -> bytes:
    """Return the start of a file, or nothing if it cannot be read."""
    with suppress(OSError), open(path, "rb") as file:
        return file.read(limit)
    return b""
