"""An SQLite file beside the store, which makes searching and counting many runs quick.

It holds nothing that the store does not, and may be deleted at any time. The recorder never touches it: whoever asks
adds the runs that are new. Whatever removes a run or a payload deletes the file, so no erased word lingers in it.
"""

import sqlite3
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, nullcontext, suppress
from itertools import islice

from tine.errors import IntegrityError
from tine.history.said import folded, said_in
from tine.objects.ids import digest
from tine.store.store import Store

_VERSION = 1
_RUNS_A_TRANSACTION = 500
# Each text is indexed once, however many runs repeat it. Trigrams find any part of a word, in any script.
_SCHEMA = f"""
create table if not exists runs(number integer primary key, key blob unique);
create table if not exists hashes(hash blob primary key, text integer) without rowid;
create virtual table if not exists texts using fts5(text, tokenize='trigram case_sensitive 1', columnsize=0);
create table if not exists mentions(text integer, run integer, primary key(text, run)) without rowid;
create table if not exists figures(prices text, key blob, figures blob, primary key(prices, key)) without rowid;
pragma user_version = {_VERSION};
"""
_MENTIONING = """
select key from runs where number in (select run from mentions where text in (select rowid from texts where {}))
and key >= ? and key < ? order by key desc
"""


def mentioning(store: Store, text: str, since: bytes, before: bytes, deadline: float | None) -> list[bytes] | None:
    """Return the timeline keys of the runs that mention a text, newest first, or None if the index cannot tell yet."""
    wanted = folded(text)
    is_short = len(wanted) < 3
    query = _MENTIONING.format("instr(text, ?)" if is_short else "texts match ?")
    pattern = wanted if is_short else '"{}"'.format(wanted.replace('"', '""'))
    with _opened(store) as index:
        if index and _catch_up(store, index, deadline):
            return [key for (key,) in index.execute(query, (pattern, since, before or b"\xff"))]
    return None


def figures(
    store: Store, keys: Sequence[bytes], prices: str, compute: Callable[[bytes], bytes], *, keep: bool = True
) -> list[bytes]:
    """Return the figures of runs. With `keep`, each is computed once for a version of the price tables."""
    known: dict[bytes, bytes] = {}
    with _opened(store) if keep or store.index.exists() else nullcontext() as index:
        if index and keys:
            query = "select key, figures from figures where prices = ? and key between ? and ?"
            known = dict(index.execute(query, (prices, min(keys), max(keys))))
            missing = (key for key in keys if key not in known)
            while keep and (some := {key: compute(key) for key in islice(missing, _RUNS_A_TRANSACTION)}):
                known |= some
                with index:
                    index.executemany("replace into figures values (?, ?, ?)", ((prices, *row) for row in some.items()))
    return [known.get(key) or compute(key) for key in keys]


@contextmanager
def _opened(store: Store) -> Iterator[sqlite3.Connection | None]:
    """Give the index, or None. A block that fails for the index's sake ends early, and its caller does without."""
    index = None
    with suppress(sqlite3.OperationalError):  # The store is read-only, or SQLite is older than 3.34.
        index = sqlite3.connect(store.index, timeout=5) if store.exists else None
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


def _catch_up(store: Store, index: sqlite3.Connection, deadline: float | None) -> bool:
    """Runs are only ever added between two deletions of the index, so their number tells whether any is new."""
    [(indexed,)] = index.execute("select coalesce(max(number), 0) from runs")
    wanted = store.run_count() - indexed
    if wanted < 0:  # An earlier release has removed runs.
        store.drop_index()
        return False
    is_known = "select 1 from runs where key = ?"
    new = islice((key for key, _ in store.timeline() if not index.execute(is_known, (key,)).fetchone()), wanted)
    while some := list(islice(new, _RUNS_A_TRANSACTION)):
        with index:
            index.execute("begin immediate")
            for key in some:
                if deadline and time.monotonic() > deadline:
                    return False
                _add(store, index, key)
    return True


def _add(store: Store, index: sqlite3.Connection, key: bytes) -> None:
    added = index.execute("insert or ignore into runs(key) values (?)", (key,))
    texts: set[str] = set()
    with suppress(IntegrityError):  # fsck names what is damaged.
        texts.update(said_in(store, key[8:].hex()) if added.rowcount else ())
    run = added.lastrowid
    for text in set(map(folded, texts)) - {""}:
        hash_ = digest("key", text.encode())[:16]
        [number] = index.execute("select text from hashes where hash = ?", (hash_,)).fetchone() or [None]
        if number is None:
            number = index.execute("insert into texts values (?)", (text,)).lastrowid
            index.execute("insert into hashes values (?, ?)", (hash_, number))
        index.execute("insert into mentions values (?, ?)", (number, run))
