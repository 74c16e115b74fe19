"""The store: a `.tine/` folder of objects, refs and the indexes over them."""

import fcntl
import mmap
import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import islice, takewhile
from pathlib import Path
from typing import TypeVar

from tine.errors import IntegrityError, StoreError
from tine.objects.codec import decode
from tine.objects.ids import Id, ObjectType, digest, short
from tine.objects.model import Source, Step
from tine.store.batch import TRUSTED, Batch, RefMove, Summary, admit, check_ref, is_ref, seen_key
from tine.store.database import SUCCESSOR, Database, Transaction, locked
from tine.store.journal import JournalFile, now
from tine.store.pack_frame import NewerFormatError
from tine.store.records import Records
from tine.store.source import ObjectSource

__all__ = ["Batch", "RefMove", "Store", "check_ref", "locate_store", "now"]

T = TypeVar("T")

FORMAT = 1
_MARKER = "tine-format"
_OUR_FILES = ("data.mdb", "lock.mdb", "live", "outbox", "index.sqlite", SUCCESSOR, ".gitignore", _MARKER)


def locate_store(path: str | os.PathLike[str] | None) -> Path:
    if named := path or os.environ.get("TINE_STORE"):
        folder = Path(os.path.abspath(os.path.expanduser(named)))
        return folder / ".tine" if os.path.isdir(folder / ".tine") else folder
    here = Path.cwd()
    candidates = (parent / ".tine" for parent in (here, *here.parents))
    return next(filter(os.path.isdir, candidates), here / ".tine")


class Store(ObjectSource):
    """A store on disk. It reads as empty until the first write creates it."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.journals = path / "live"
        self.outbox = path / "outbox"
        self.index = path / "index.sqlite"
        self._database: Database | None = None
        self._records = Records()
        self.steps_at_hand = self._records.at_hand

    @property
    def exists(self) -> bool:
        return self._database is not None or (self.path / _MARKER).exists()

    def write(self, work: Callable[[Batch], T]) -> T:
        return self._open(create=True).write(lambda txn: work(Batch(txn, self._records)))

    def read(self, type_: ObjectType, id_: Id) -> bytes:
        data = self._read(lambda txn: self._records.get(txn, type_, id_), None)
        if data is None:
            raise IntegrityError(f"{type_} {short(id_)} cannot be read: it is missing")
        return data

    def step(self, id_: Id) -> Step:
        return self.steps_at_hand.get(id_) or super().step(id_)

    def copy_from(self, source: ObjectSource, runs: Sequence[Id], then: Callable[[Batch], T]) -> T:
        """Add runs with all that they reach, and do `then` in the same transaction. It undoes no erasure."""

        def copy(batch: Batch) -> T:
            for run in runs:
                if source.plain is self:
                    batch.require(run)
                else:
                    admit(batch, source.plain, run)
            return then(batch)

        return self.write(copy)

    @contextmanager
    def in_progress(self) -> Iterator[None]:
        """Make gc spare new objects, while a run that has no journal is written in several transactions."""
        self._open(create=True)
        journal = JournalFile.create(self.journals)
        try:
            yield
        finally:
            journal.discard()

    def has_run(self, run: Id) -> bool:
        return self._read(lambda txn: txn.get("runs", bytes.fromhex(run)) is not None, False)

    def note_ids(self, run: Id) -> list[Id]:
        return [key[32:].hex() for key, _ in self._rows("notes", bytes.fromhex(run))]

    def runs_starting(self, prefix: str) -> list[Id]:
        whole_bytes = bytes.fromhex(prefix[: len(prefix) // 2 * 2])
        return [key.hex() for key, _ in self._rows("runs", whole_bytes) if key.hex().startswith(prefix)]

    def newest_runs(self) -> list[Id]:
        return [key[8:].hex() for key, _ in self.timeline()]

    def run_count(self) -> int:
        return self._read(lambda txn: txn.count("timeline"), 0)

    def drop_index(self) -> None:
        for path in self.path.glob(f"{self.index.name}*"):
            path.unlink(missing_ok=True)

    def summaries(self, keys: Sequence[bytes]) -> Iterator[tuple[bytes, Summary]]:
        """Yield what the timeline holds under these keys."""

        def page(at: int, txn: Transaction) -> list[tuple[bytes, bytes | None]]:
            return [(key, txn.get("timeline", key)) for key in keys[at : at + 500]]

        for at in range(0, len(keys), 500):
            rows = self._open(create=False).read(partial(page, at))
            yield from ((key, decode(value, Summary)) for key, value in rows if value)

    def timeline(self, before: bytes = b"", holding: Sequence[bytes] = ()) -> Iterator[tuple[bytes, Summary]]:
        """Yield all runs, newest first, each under its time of creation and id. No transaction is held open.

        With `holding`, a run whose summary holds none of those bytes is passed over, which is quicker than reading it.
        """
        is_wanted = re.compile(b"|".join(map(re.escape, holding))).search

        def page(before: bytes, txn: Transaction) -> list[tuple[bytes, bytes]]:
            return list(islice(txn.scan_backwards("timeline", before), 500))

        none: list[tuple[bytes, bytes]] = []
        while rows := self._read(partial(page, before), none):
            yield from ((key, decode(value, Summary)) for key, value in rows if is_wanted(value))
            before = rows[-1][0]

    def runs_created(self, time: int) -> list[Id]:
        return [key[8:].hex() for key, _ in self._rows("timeline", time.to_bytes(8))]

    def deleted(self) -> set[Id]:
        return {key.hex() for key, _ in self._rows("deleted")}

    def is_deleted(self, run: Id) -> bool:
        return self._read(lambda txn: txn.get("deleted", bytes.fromhex(run)) is not None, False)

    def facts(self, prefix: str) -> dict[str, str]:
        """Return the facts whose keys start with a prefix, by the rest of their keys."""
        return {key.decode()[len(prefix) :]: value.decode() for key, value in self._rows("meta", prefix.encode())}

    def refs(self) -> dict[str, Id]:
        return self._read(lambda txn: Batch(txn, self._records).refs(), {})

    def ref(self, name: str) -> Id | None:
        return self._read(lambda txn: Batch(txn, self._records).ref(name), None) if is_ref(name) else None

    def reflog(self) -> list[RefMove]:
        return [decode(value, RefMove) for _, value in reversed(self._rows("reflog"))]

    def is_trusted(self, run: Id) -> bool:
        return self.exists and self._read(lambda txn: txn.get("runs", bytes.fromhex(run)) == TRUSTED, False)

    def answers(self, key: Id) -> list[Source]:
        """Return the steps in the semantic cache that answered this request."""
        return [source for _, source in self.cache_entries(key)]

    def cache_entries(self, key: Id = "") -> list[tuple[Id, Source]]:
        rows = self._rows("cache", bytes.fromhex(key))
        return [(row[:32].hex(), Source(row[32:64].hex(), int.from_bytes(row[64:]))) for row, _ in rows]

    def seen_before(self, start_up: Id, key: Id, time: int) -> Iterator[Source]:
        """Yield the steps in which a process made a call before a time, the latest first."""
        prefix = seen_key(start_up, key)

        def latest(before: bytes, txn: Transaction) -> tuple[bytes, bytes] | None:
            return next(takewhile(lambda row: row[0].startswith(prefix), txn.scan_backwards("memo", before)), None)

        before = prefix + time.to_bytes(8)
        while row := self._read(partial(latest, before), None):
            before = row[0]
            yield Source(row[1].hex(), int.from_bytes(before[-4:]))

    def has_background(self, start_up: Id) -> bool:
        """Return whether any call of a process is here for a replay to draw on."""
        return self._read(lambda txn: any(txn.scan("memo", seen_key(start_up, ""))), False)

    def experiments_on(self, *subjects: Id) -> list[Id]:
        """Return the experiments that quote any of these runs, sessions or users, and are not deleted."""

        def listing(txn: Transaction) -> list[Id]:
            found = {id_: None for each in subjects for id_ in Batch(txn, self._records).experiments_on(each)}
            return [id_ for id_ in found if txn.get("deleted", bytes.fromhex(id_)) is None]

        return self._read(listing, [])

    def remembered(self, key: str) -> Id | None:
        run = self._read(lambda txn: txn.get("memo", digest("key", key.encode())), None)
        return run.hex() if run else None

    def hash_seed(self) -> int:
        """Return the one hash seed of this store's runs, so that their replays can share a process."""

        def pick(txn: Transaction) -> int:
            if txn.get("meta", b"hash-seed") is None:
                txn.put("meta", b"hash-seed", os.urandom(4))
            return int.from_bytes(txn.get("meta", b"hash-seed") or b"")

        return self._open(create=True).write(pick)

    def objects(self) -> list[tuple[ObjectType, Id]]:
        """List every stored object, in the order of writing."""

        def listing(txn: Transaction) -> list[tuple[ObjectType, Id]]:
            ids = [key.hex() for key, _ in sorted(txn.scan("ids"), key=lambda row: row[1])]
            return [(self._records.type_of(txn, id_), id_) for id_ in ids]

        return self._read(listing, [])

    def _rows(self, table: str, prefix: bytes = b"") -> list[tuple[bytes, bytes]]:
        return self._read(lambda txn: list(txn.scan(table, prefix)), [])

    def _read(self, work: Callable[[Transaction], T], when_empty: T) -> T:
        if not self.exists:
            self._refuse_foreign_folder()
            return when_empty
        return self._open(create=False).read(work)

    def _open(self, create: bool) -> Database:
        if self._database is None:
            try:
                if create and not self.exists:
                    self._create()
                self._check_format()
                self._database = Database(self.path)
            except OSError as error:
                hint = "check its permissions, or name another with --store"
                raise StoreError(f"cannot open the store at {self.path}: {error.strerror}", hint) from None
        return self._database

    def _check_format(self) -> None:
        version = (self.path / _MARKER).read_bytes().strip()
        if version.isdigit() and int(version) > FORMAT:
            raise NewerFormatError(f"the store at {self.path} has format {int(version)}, newer than this tine")
        data = self.path / "data.mdb"
        if version != b"%d" % FORMAT or not data.exists() or not data.stat().st_size:
            raise IntegrityError(f"the store at {self.path} is damaged: {_MARKER} or data.mdb is lost")

    def _refuse_foreign_folder(self) -> None:
        if self.path.is_file() or any(not entry.name.startswith(_OUR_FILES) for entry in self.path.glob("*")):
            hint = "it may belong to opentine; name a folder for tine with --store or TINE_STORE"
            raise StoreError(f"{self.path} is not a tine store", hint)

    def _create(self) -> None:
        """Create the store. The marker file appears last and whole, so a race or a kill does no harm."""
        self._refuse_foreign_folder()
        self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
        (self.path / ".gitignore").write_text("*\n")
        with locked(self.path / ".gitignore", fcntl.LOCK_EX):
            if self.exists:
                return
            data, draft = self.path / "data.mdb", self.path / f"{_MARKER}.new"
            if data.exists() and 0 < data.stat().st_size < 2 * min(mmap.PAGESIZE, 1 << 15):
                os.truncate(data, 0)  # LMDB's first write, of two pages, was cut short
            Database(self.path).write(lambda txn: None)
            draft.write_text(f"{FORMAT}\n")
            draft.replace(self.path / _MARKER)
