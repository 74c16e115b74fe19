"""The LMDB environment: one handle for each store in a process, short transactions, and a map that grows."""

import ctypes
import errno
import fcntl
import gc
import os
import struct
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from itertools import takewhile
from pathlib import Path
from typing import Any, ClassVar, TypeVar

import lmdb

from tine import descriptors
from tine.errors import IntegrityError, StoreError
from tine.store.lock_file import READERS, LockFile

T = TypeVar("T")

TABLES = (
    "objects",
    "ids",
    "runs",
    "timeline",
    "notes",
    "cache",
    "memo",
    "refs",
    "reflog",
    "meta",
    "pins",
    "deleted",
    "erased",
)
SUCCESSOR = "compacted"  # the folder in which the next data file is built

# While a compaction copies the tables, every write lists its keys in one more. Then the file is retired.
CHANGES, STATE, COPYING, RETIRED = "changes", b"\0", b"copying", b"retired"

_FIRST_ROOM = 64 << 20  # what is mapped beyond the end of the file
_CHUNK_BYTES = 16 << 20
_fstat, _getpid = os.fstat, os.getpid  # taken now, before any interceptor replaces them
_DAMAGE = (lmdb.CorruptedError, lmdb.InvalidError, lmdb.PageNotFoundError, lmdb.NotFoundError, lmdb.IncompatibleError)

# The layout of LMDB 0.9 on 64 bits.
_HEAD = struct.Struct("=10xHH2x")  # flags, and where the offsets of the nodes end
_META = struct.Struct("=40xI36xQ48xQQ")  # page size, root of the free list, last page, transaction
_NODE = struct.Struct("=IHH")  # size of the data or a child's page, flags, size of the key
_BRANCH, _LEAF, _OVERFLOWS, _NO_PAGE = 1, 2, 1, 2**64 - 1


class Transaction:
    def __init__(self, tables: dict[str, Any]) -> None:
        self._txn: Any = None
        self._tables = tables
        self.state: bytes | None = None

    def run(self, env: Any, work: Callable[["Transaction"], T], write: bool) -> T:
        """LMDB frees a reader's slot only with the last reference to it, so no traceback may hold one."""
        try:
            with env.begin(write=write) as self._txn:
                self.state = self.get(CHANGES, STATE)
                return work(self)
        finally:
            self._txn = None

    def get(self, table: str, key: bytes) -> bytes | None:
        value: bytes | None = self._txn.get(key, db=self._tables[table])
        return value

    def put(self, table: str, key: bytes, value: bytes = b"") -> None:
        self._txn.put(key, value, db=self._tables[table])
        self._changed(table, key)

    def delete(self, table: str, key: bytes) -> None:
        self._txn.delete(key, db=self._tables[table])
        self._changed(table, key)

    def set(self, table: str, key: bytes, value: bytes | None) -> None:
        """Put a value, or delete the key if the value is None."""
        if value is None:
            self.delete(table, key)
        else:
            self.put(table, key, value)

    def append(self, table: str, value: bytes) -> bytes:
        """Add a value under the next serial number. Pages filled in order stay full."""
        cursor = self._txn.cursor(self._tables[table])
        key = (int.from_bytes(cursor.key()) + 1 if cursor.last() else 0).to_bytes(8)
        cursor.put(key, value, append=True)
        self._changed(table, key)
        return key

    def extend(self, table: str, rows: list[tuple[bytes, bytes]]) -> None:
        """Append rows that sort after all that the table has."""
        self._txn.cursor(self._tables[table]).putmulti(rows, append=True)

    def count(self, table: str) -> int:
        return int(self._txn.stat(self._tables[table])["entries"])

    def clear(self, table: str) -> None:
        self._txn.drop(self._tables[table], delete=False)

    def scan(self, table: str, prefix: bytes = b"", after: bytes = b"") -> Iterator[tuple[bytes, bytes]]:
        cursor, start = self._txn.cursor(self._tables[table]), after + b"\0" if after else prefix
        is_placed = cursor.set_range(start) if start else cursor.first()
        if is_placed:
            yield from takewhile(lambda row: row[0].startswith(prefix), cursor)

    def scan_backwards(self, table: str, before: bytes = b"") -> Iterator[tuple[bytes, bytes]]:
        cursor = self._txn.cursor(self._tables[table])
        is_placed = cursor.prev() if before and cursor.set_range(before) else cursor.last()
        if is_placed:
            yield from cursor.iterprev()

    def _changed(self, table: str, key: bytes) -> None:
        if self.state and table != CHANGES:
            self.append(CHANGES, bytes([TABLES.index(table)]) + key)


@contextmanager
def locked(path: Path, how: int) -> Iterator[None]:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, how)
        yield
    finally:
        with suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_UN)  # a child that was forked meanwhile must not keep it
        os.close(descriptor)


def sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    with suppress(OSError):  # some file systems cannot
        os.fsync(descriptor)
    os.close(descriptor)


def _identity(folder: Path) -> tuple[int, int]:
    found = (folder / "data.mdb").stat()
    return found.st_dev, found.st_ino


class _Replaced(Exception):
    """A compaction has put another file in the place of the one that is open."""


class _Reopen(Exception):
    """The environment has to be closed before the work is tried again."""


class _Handle:
    """An open environment. It is read-only until the first write, because opening to write waits for other writers."""

    def __init__(self, folder: Path, identity: tuple[int, int]) -> None:
        self.folder, self.identity = folder, identity
        self.env: Any = None
        self._lock_file: LockFile
        self._writable = False
        self._tables: dict[str, Any] = {}
        self._room = _FIRST_ROOM
        self._kept: set[int] = set()
        self._descriptor = self._size = -1  # of the data file, and its size when it was last found whole

    def transact(self, work: Callable[[Transaction], T], write: bool) -> T:
        def unless_retired(txn: Transaction) -> T:
            if txn.state == RETIRED and (write or _identity(self.folder) != self.identity):
                self._step_aside()
                txn.clear(CHANGES)
                txn.state = None
            return work(txn)

        def attempt() -> T:
            if (size := _fstat(self._descriptor).st_size) != self._size:
                self._check(size)
                if write:
                    self._clear_dead_readers()
            return Transaction(self._tables).run(self.env, unless_retired, write)

        while True:
            try:
                if self.env is None or (write and not self._writable):
                    self._open(write)
                return self._lock_file.in_turn(attempt, write=write)
            except lmdb.MapFullError:
                self._room *= 2
                self.close()
            except (lmdb.MapResizedError, _Reopen):
                self.close()

    def _check(self, size: int) -> None:
        """Check that the file is whole. This runs whenever its size has changed."""
        with self.env.begin() if size >= self._size else nullcontext():
            is_cut_short = _is_cut_short(self._descriptor)
        if is_cut_short:
            raise IntegrityError(f"the store at {self.folder} is damaged: data.mdb is cut short")
        self._size = size

    def _clear_dead_readers(self) -> None:
        """A killed reader pins old pages, and the file grows without end."""
        self.env.reader_check()
        # That passes over a reader which had this process's id, as in a restarted container. Closing clears it.
        if str(_getpid()) in (line.split()[0] for line in self.env.readers().splitlines()):
            raise _Reopen

    def _step_aside(self) -> None:
        """Whoever finds the file retired puts its successor in place, so a killed compaction is finished by others.

        It returns only if there is no successor.
        """
        with locked(self.folder, fcntl.LOCK_EX):
            if _identity(self.folder) == self.identity:
                if not (successor := self.folder / SUCCESSOR / "data.mdb").exists():
                    return
                (self.folder / "lock.mdb").unlink(missing_ok=True)
                successor.replace(self.folder / "data.mdb")
                sync_folder(self.folder)
        raise _Replaced

    def _open(self, write: bool) -> None:
        self.close()
        read_only = not write and not os.access(self.folder, os.W_OK)
        with descriptors.keeping([self.folder / "data.mdb", self.folder / "lock.mdb"]) as self._kept:
            self._lock_file = LockFile(self.folder, read_only=read_only)
            try:
                self._lock_file.in_turn(partial(self._open_environment, write, lock=not read_only), write=write)
            except BaseException:
                self.close()
                self._lock_file.close()
                raise

    def _open_environment(self, write: bool, lock: bool) -> None:
        options: dict[str, Any] = {"max_dbs": 32, "mode": 0o600, "create": False, "lib_version": 0, "metasync": False}
        options |= {"max_readers": READERS, "max_spare_txns": 0}  # A spare reader would keep its slot between turns.
        data = self.folder / "data.mdb"
        with locked(self.folder, fcntl.LOCK_SH):  # so that the data file and the lock file belong together
            if _identity(self.folder) != self.identity or not self._lock_file.is_in_place():
                raise _Replaced
            self._lock_file.reserve_space()
            self._descriptor, self._size, self._writable = os.open(data, os.O_RDONLY), -1, write
            map_size = (data.stat().st_size + self._room) >> 20 << 20
            self.env = env = lmdb.open(str(self.folder), map_size, readonly=not write, lock=lock, **options)
            # The interpreter would close it at exit, out of turn. This reference leaves that to the kernel.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(env))
        self._check(_fstat(self._descriptor).st_size)
        if write:
            self._clear_dead_readers()
        # Without a transaction of ours, open_db would wait for other writers while holding the GIL.
        with env.begin(write=True) if write else nullcontext() as txn:
            self._tables = {name: env.open_db(name.encode(), txn, create=write) for name in (*TABLES, CHANGES)}

    def close(self) -> None:
        env, self.env = self.env, None
        descriptors.release(self._kept)
        if env is not None:
            try:
                with suppress(OSError, StoreError):
                    self._lock_file.in_turn(env.close, write=False)
            finally:
                env.close()
                ctypes.pythonapi.Py_DecRef(ctypes.py_object(env))
                self._lock_file.close()
        if self._descriptor >= 0:
            os.close(self._descriptor)
            self._descriptor = -1


class Database:
    # LMDB forbids a second handle on the same files, whatever path leads to them.
    _handles: ClassVar[dict[tuple[int, int], _Handle]] = {}
    # Remapping invalidates open transactions, so no two threads are ever inside one together.
    _lock = threading.RLock()

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        if not (data := folder / "data.mdb").exists():
            os.close(os.open(data, os.O_CREAT | os.O_WRONLY, 0o600))
        self._handle = self._find_handle()

    def read(self, work: Callable[[Transaction], T]) -> T:
        return self._transact(work, write=False)

    def write(self, work: Callable[[Transaction], T]) -> T:
        """Commit all of `work` or none of it. It runs again if the map had to grow."""
        return self._transact(work, write=True)

    def chunks(self, table: str) -> Iterator[list[tuple[bytes, bytes]]]:
        """Yield all rows of a table, some megabytes at a time. No transaction stays open in between."""
        last = b""

        def chunk(txn: Transaction) -> list[tuple[bytes, bytes]]:
            rows, size = [], 0
            for row in txn.scan(table, after=last):
                rows.append(row)
                size += len(row[1]) + 256
                if size > _CHUNK_BYTES:
                    break
            return rows

        while rows := self.read(chunk):
            yield rows
            last = rows[-1][0]

    def close(self) -> None:
        """Flush the last commit to disk and close the files. The next transaction opens the files again."""
        with self._lock:
            if self._handle.env is not None and not self._handle.env.flags()["readonly"]:
                self._handle.env.sync(True)
            self._handle.close()

    def _find_handle(self) -> _Handle:
        with self._lock:
            identity = _identity(self.folder)
            for other in self._handles.values():
                if other.folder == self.folder and other.identity != identity:
                    other.close()
            handle = self._handles.setdefault(identity, _Handle(self.folder, identity))
            handle.folder = self.folder
            return handle

    def _transact(self, work: Callable[[Transaction], T], write: bool) -> T:
        with self._lock:
            # A finalizer may close a recorded file, and its commit would wait for ever on this transaction.
            collecting = gc.isenabled()
            gc.disable()
            try:
                while True:
                    try:
                        # The inode of a file that was replaced may be another store's by now.
                        if self._handle.env is None or self._handle.folder is not self.folder:
                            self._handle = self._find_handle()
                        return self._handle.transact(work, write)
                    except _Replaced:
                        self._handle.close()
            except _DAMAGE as error:
                raise IntegrityError(f"the store at {self.folder} is damaged: {error}") from None
            except (lmdb.Error, OSError) as error:
                verb = "write to" if write else "read"
                hint = "check its permissions and the free disk space, or name another with --store"
                if isinstance(error, lmdb.MemoryError) or getattr(error, "errno", None) == errno.ENOMEM:
                    hint = "the whole store is mapped into memory, so raise `ulimit -v` above its size"
                raise StoreError(f"cannot {verb} the store at {self.folder}: {error}", hint) from None
            finally:
                if collecting:
                    gc.enable()

    @classmethod
    def _before_fork(cls) -> None:
        cls._lock.acquire(timeout=5)  # a writer may be waiting on another process, which must not hang a fork

    @classmethod
    def _after_fork_in_parent(cls) -> None:
        with suppress(RuntimeError):
            cls._lock.release()

    @classmethod
    def _after_fork(cls) -> None:
        cls._lock = threading.RLock()
        cls.close_all()

    @classmethod
    def close_all(cls) -> None:
        """LMDB's files must not stay open across a fork. The next transaction opens them again."""
        for handle in cls._handles.values():
            handle.close()


os.register_at_fork(
    before=Database._before_fork,
    after_in_parent=Database._after_fork_in_parent,
    after_in_child=Database._after_fork,
)


def _is_cut_short(descriptor: int) -> bool:
    """Return whether the data file is cut short. The caller must be in a transaction, so that no page is reused.

    It is read without the map, where touching a page past the end is SIGBUS. A whole file too can end early, since
    LMDB does not write pages that one transaction takes and frees. So missing pages are sought in its free list.
    """
    try:
        first = _META.unpack(os.pread(descriptor, _META.size, 0))
        second = _META.unpack(os.pread(descriptor, _META.size, first[0]))
        size, root, last, _ = max(first, second, key=lambda meta: meta[3])
        present = os.fstat(descriptor).st_size // size
        missing: int = last + 1 - present
        return missing > 0 and len({n for n in _free_pages(descriptor, size, root) if n >= present}) < missing
    except (struct.error, ArithmeticError, RecursionError):
        return True


def _free_pages(descriptor: int, size: int, number: int) -> Iterator[int]:
    if number == _NO_PAGE:
        return
    page = os.pread(descriptor, size, number * size)
    kind, end = _HEAD.unpack_from(page)
    for (at,) in struct.iter_unpack("=H", page[_HEAD.size : end]):
        value, flags, key_size = _NODE.unpack_from(page, at)
        start = at + _NODE.size + key_size
        if kind & _BRANCH:
            yield from _free_pages(descriptor, size, value | flags << 32)
        elif kind & _LEAF:
            data = page[start : start + value]
            if flags & _OVERFLOWS:
                data = os.pread(descriptor, value, struct.unpack_from("=Q", page, start)[0] * size + _HEAD.size)
            yield from struct.unpack_from(f"=8x{struct.unpack_from('=Q', data)[0]}Q", data)
