"""The append-only file of a run in progress. Each process of the run holds a shared lock, which a kill releases."""

import fcntl
import os
import re
import stat
import struct
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from tine import descriptors
from tine.errors import StoreError

_LENGTH = struct.Struct("<I")
_LOST_A_FRAME = 0o601  # a mode that no file system gives by itself
_write, _fchmod = os.write, os.fchmod  # taken now, before any interceptor replaces them


def now() -> int:
    return time.time_ns() // 1000


def oldest_start(folder: Path) -> int | None:
    """Return when the oldest run that is not sealed yet began."""
    return min((int(path.name[:16], 16) for path in folder.glob("[0-9a-f]" * 32 + ".journal")), default=None)


def runs_in_use(folder: Path) -> set[str]:
    """Return the parents of the runs in progress. A journal's first frame names them, as MessagePack strings."""
    ids = set()
    for path in folder.glob("*.journal"):
        with suppress(OSError, struct.error), path.open("rb") as file:
            ids.update(re.findall(b"\xd9@([0-9a-f]{64})", file.read(_LENGTH.unpack(file.read(_LENGTH.size))[0])))
    return {id_.decode() for id_ in ids}


class MemoryJournal:
    """The journal of a run that is kept only if it fails."""

    lost_a_frame = False

    def __init__(self) -> None:
        self._frames: list[bytes] = []

    def append(self, payload: bytes, durable: bool = False) -> None:
        self._frames.append(payload)

    def frames(self) -> Iterator[bytes]:
        return iter(self._frames)

    def close(self) -> None:
        self._frames = []

    discard = close


class JournalFile:
    def __init__(self, path: Path, descriptor: int) -> None:
        self.path = path
        self._descriptor = descriptor

    @classmethod
    def create(cls, folder: Path) -> "JournalFile":
        """Create a journal. It is locked before it gets its name, so that nobody takes it for an abandoned one."""
        draft = folder / f"{now():016x}{os.urandom(8).hex()}"
        try:
            folder.mkdir(exist_ok=True)
            journal = cls._locked(draft, fcntl.LOCK_SH, os.O_CREAT)
            journal.path = draft.rename(draft.with_suffix(".journal"))
        except OSError as error:
            hint = "check its permissions and the free disk space, or name another store with --store"
            raise StoreError(f"cannot write to {folder}: {error.strerror}", hint) from None
        return journal

    @classmethod
    def join(cls, path: Path) -> "JournalFile":
        return cls._locked(path, fcntl.LOCK_SH)

    @classmethod
    def abandoned(cls, folder: Path) -> Iterator["JournalFile"]:
        for path in sorted(folder.glob("*.journal")):
            with suppress(OSError):
                yield cls._locked(path, fcntl.LOCK_EX | fcntl.LOCK_NB)

    @classmethod
    def _locked(cls, path: Path, lock: int, flags: int = 0) -> "JournalFile":
        descriptor = descriptors.keep(os.open(path, os.O_RDWR | os.O_APPEND | flags, 0o600))
        try:
            fcntl.flock(descriptor, lock)
        except OSError:
            descriptors.close(descriptor)
            raise
        return cls(path, descriptor)

    def move_to(self, path: Path) -> None:
        """Append to another journal from now on."""
        self.close()
        self.path, self._descriptor = path, self.join(path)._descriptor

    def append(self, payload: bytes, durable: bool = False) -> None:
        self._write(_LENGTH.pack(len(payload)) + payload, durable)

    def extend(self, payloads: Iterable[bytes]) -> None:
        self._write(b"".join(_LENGTH.pack(len(payload)) + payload for payload in payloads), durable=False)

    def _write(self, frame: bytes, durable: bool) -> None:
        try:
            if (written := _write(self._descriptor, frame)) != len(frame):
                os.ftruncate(self._descriptor, os.fstat(self._descriptor).st_size - written)
                raise OSError("the disk is full")
            if durable:
                os.fsync(self._descriptor)
        except OSError:
            with suppress(OSError):
                _fchmod(self._descriptor, _LOST_A_FRAME)
            raise

    @property
    def lost_a_frame(self) -> bool:
        """Whether a write failed. The file's mode records that, because changing it takes no space on a full disk."""
        return stat.S_IMODE(os.fstat(self._descriptor).st_mode) == _LOST_A_FRAME

    def frames(self) -> Iterator[bytes]:
        """A last frame that a kill cut short is left out."""
        left = os.fstat(self._descriptor).st_size
        with open(self._descriptor, "rb", closefd=False) as file:
            file.seek(0)  # writes append, wherever the offset is
            while left >= _LENGTH.size:
                [length] = _LENGTH.unpack(file.read(_LENGTH.size))
                left -= _LENGTH.size + length
                if left >= 0:
                    yield file.read(length)

    def close(self) -> None:
        if self._descriptor >= 0:
            descriptors.close(self._descriptor)
            self._descriptor = -1

    def discard(self) -> None:
        self.path.unlink(missing_ok=True)
        self.close()


Journal = JournalFile | MemoryJournal
