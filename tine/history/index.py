"""An SQLite file beside the store, which makes searching and counting many runs quick.

It holds nothing that the store does not, and may be deleted at any time. The recorder never touches it: whoever asks
adds the runs that are new. Whatever removes a run or a payload deletes the file, so no erased word lingers in it.
"""

import sqlite3
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from itertools import chain, islice, takewhile

from tine.errors import IntegrityError
from tine.history.said import folded, said_in
from tine.objects.ids import digest
from tine.store.batch import Summary
from tine.store.store import Store

_VERSION = 2
_RUNS_A_TRANSACTION = 500
_WAIT_SECONDS = 5
# Each text is indexed once, however many runs repeat it. Trigrams find any part of a word, in any script.
_SCHEMA = f"""
create table if not exists runs(number integer primary key, key blob unique);
create table if not exists hashes(hash blob primary key, text integer) without rowid;
create virtual table if not exists texts using fts5(text, tokenize='trigram case_sensitive 1', columnsize=0);
create table if not exists mentions(text integer, run integer, primary key(text, run)) without rowid;
create table if not exists places(name text primary key, key blob);
pragma user_version = {_VERSION};
"""
# The plus sign makes SQLite walk the runs in their order, and stop at the limit, however common the text is.
_MENTIONS = """
select key from runs where +number in
(select run from texts cross join mentions on mentions.text = texts.rowid where {})
"""


def mentioning(
    store: Store, text: str, since: bytes, before: bytes, limit: int, deadline: float | None
) -> list[bytes] | None:
    """Return the timeline keys of the runs that mention a text, newest first, or None if the index cannot tell yet."""
    select, pattern = mentions(text)
    select += " and key >= ? and key < ? order by key desc limit ?"
    with opened(store) as index:
        if index and catch_up_texts(store, index, deadline) == 1:
            return [key for (key,) in index.execute(select, (pattern, since, before or b"\xff", limit))]
    return None


def mentions(text: str) -> tuple[str, str]:
    """Return the SQL that selects the keys of the runs which mention a text, and its one value."""
    wanted = folded(text)
    if len(wanted) < 3:
        return _MENTIONS.format("instr(texts.text, ?)"), wanted
    return _MENTIONS.format("texts match ?"), '"{}"'.format(wanted.replace('"', '""'))


@contextmanager
def opened(store: Store) -> Iterator[sqlite3.Connection | None]:
    """Give the index, or None. A block that fails for the index's sake ends early, and its caller does without."""
    index = None
    with suppress(sqlite3.OperationalError):  # The store is read-only, or SQLite is older than 3.34.
        index = sqlite3.connect(store.index, timeout=_WAIT_SECONDS) if store.exists else None
    if index is None:
        yield None
        return
    with closing(index):
        try:
            if index.execute("pragma user_version").fetchone() != (_VERSION,):
                index.executescript(_SCHEMA)
            is_usable = True
        except sqlite3.DatabaseError as error:
            is_usable = _give_up(store, error)
        try:
            yield index if is_usable else None
        except sqlite3.DatabaseError as error:
            _give_up(store, error)


def _give_up(store: Store, error: sqlite3.DatabaseError) -> bool:
    if not isinstance(error, sqlite3.OperationalError | sqlite3.IntegrityError):  # It is damaged, and not just busy.
        store.drop_index()
    return False


def catch_up_texts(store: Store, index: sqlite3.Connection, deadline: float | None) -> float:
    return catch_up(store, index, "runs", lambda key, _: _add(store, index, key), deadline)


def catch_up(
    store: Store, index: sqlite3.Connection, table: str, add: Callable[[bytes, Summary], None], deadline: float | None
) -> float:
    """Add the runs that a table lacks, until the deadline. Return the share of the store's runs that it then has.

    Runs are only ever added between two deletions of the index, so their number tells whether any is new. The search
    for them goes on from the place where the last deadline stopped it.
    """
    known: int = index.execute(f"select count(*) from {table}").fetchone()[0]
    total = store.run_count()
    if known > total:  # An earlier release has removed runs.
        store.drop_index()
        raise sqlite3.OperationalError("the index is out of date")
    [place] = index.execute("select key from places where name = ?", (table,)).fetchone() or [b""]
    rows = chain(store.timeline(place), takewhile(lambda row: row[0] >= place, store.timeline() if place else ()))
    while known < total and (some := dict(islice(rows, _RUNS_A_TRANSACTION))):
        if not _begin(index, deadline):
            return known / total
        with index:
            has = {*index.execute(f"select key from {table} where key between ? and ?", (min(some), max(some)))}
            for key, summary in some.items():
                if (key,) not in has:
                    add(key, summary)
                    known += 1
                is_late = deadline is not None and time.monotonic() > deadline
                if known == total or is_late:
                    break
            if known == total or is_late:
                index.execute("replace into places values (?, ?)", (table, b"" if known == total else key))
                return known / total
    return 1


def _begin(index: sqlite3.Connection, deadline: float | None) -> bool:
    """Begin to write. Whoever has a deadline does not wait for another writer, who does the same work."""
    index.execute(f"pragma busy_timeout = {0 if deadline else _WAIT_SECONDS * 1000}")
    try:
        index.execute("begin immediate")
    except sqlite3.OperationalError as error:
        if deadline and error.sqlite_errorcode == sqlite3.SQLITE_BUSY:
            return False
        raise
    finally:
        index.execute(f"pragma busy_timeout = {_WAIT_SECONDS * 1000}")
    return True


def _add(store: Store, index: sqlite3.Connection, key: bytes) -> None:
    run = index.execute("insert into runs(key) values (?)", (key,)).lastrowid
    texts: set[str] = set()
    with suppress(IntegrityError):  # fsck names what is damaged.
        texts.update(said_in(store, key[8:].hex()))
    for text in set(map(folded, texts)) - {""}:
        hash_ = digest("key", text.encode())[:16]
        [number] = index.execute("select text from hashes where hash = ?", (hash_,)).fetchone() or [None]
        if number is None:
            number = index.execute("insert into texts values (?)", (text,)).lastrowid
            index.execute("insert into hashes values (?, ?)", (hash_, number))
        index.execute("insert into mentions values (?, ?)", (number, run))
