"""The index's table of what each run took and cost, which sorts and counts many runs without reading one."""

import json
import sqlite3
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import median
from typing import NamedTuple

from tine.history import index
from tine.history.search import Query, terms_of
from tine.objects.ids import digest
from tine.store.batch import Summary
from tine.store.store import Store

SORTABLE = ("created", "duration", "cost", "errors", "steps")


class Measures(NamedTuple):
    """What is known of one run. Its `duration` is in microseconds."""

    created: int
    duration: int | None = None
    cost: float | None = None
    errors: int | None = None
    steps: int | None = None
    is_counted: bool = True  # A fork or a rerun is an experiment, and is not.
    has_failed: bool = False
    spent: float | None = None  # This is its cost, without what the run that it resumed has paid.
    figures: bytes | None = None  # `stats` keeps here what it groups by.


@dataclass(frozen=True)
class Totals:
    runs: int
    failed: int
    median_seconds: float
    known_cost: float
    unpriced: int


class MeasuresTable:
    """Each version of tine and of the price tables has a table of its own."""

    def __init__(self, connection: sqlite3.Connection, version: str) -> None:
        self._connection = connection
        self._name = f"measures_{digest('key', f'{version} {Measures._fields}'.encode()).hex()[:12]}"
        columns = f"key blob primary key, terms, {', '.join(Measures._fields)}"
        connection.execute(f"create table if not exists {self._name}({columns}) without rowid")
        # The rows are counted at each use, which is quicker in a narrow index.
        connection.execute(f"create index if not exists narrow_{self._name} on {self._name}(steps)")

    def add(self, key: bytes, summary: Summary | None, measures: Measures) -> None:
        """A run that is listed nowhere gets a row too, with no terms, so that the table knows when it is complete."""
        terms = None if summary and summary.background else "".join(terms_of(summary) if summary else ())
        marks = ", ".join("?" * (2 + len(measures)))
        self._connection.execute(f"replace into {self._name} values ({marks})", (key, terms, *measures))

    def catch_up(self, store: Store, measure: Callable[[bytes], Measures], deadline: float) -> float:
        """Add the runs that are new, until the deadline. Return the share of the store's runs that it then has."""

        def add(key: bytes, summary: Summary) -> None:
            self.add(key, summary, Measures(0) if summary.background else measure(key))

        return index.catch_up(store, self._connection, self._name, add, deadline)

    def figures(self, first: bytes, last: bytes) -> dict[bytes, bytes | None]:
        query = f"select key, figures from {self._name} where key between ? and ?"
        return dict(self._connection.execute(query, (first, last)))

    def sorted(self, query: Query, hidden: Iterable[str], order: str, after: bytes, limit: int) -> list[bytes]:
        """Return keys by a measure, or with `-` before it from the highest down. What is unknown comes last."""
        assert order.removeprefix("-") in SORTABLE
        where, values = _condition(query, hidden)
        rank = f"coalesce({order}, 9e999)"
        if after:
            last = f"(select {rank} from {self._name} where key = ?)"
            where, values = f"{where} and ({rank}, ?) > ({last}, key)", [*values, after, after]
        select = f"select key from {self._name} where {where} order by {rank}, key desc limit ?"
        return [key for (key,) in self._connection.execute(select, (*values, limit))]

    def totals(self, query: Query, hidden: Iterable[str], edges: Sequence[int]) -> dict[int, Totals]:
        """Return the totals between each two of these times, by the number of each span that has any run."""
        where, values = _condition(query, hidden)
        select = f"""
            select count(*), sum(has_failed), group_concat(duration), total(spent), count(spent)
            from {self._name} where key >= ? and key < ? and is_counted and {where}
        """
        found = {}
        for n, span in enumerate(pairwise(edge.to_bytes(8) for edge in edges)):
            [(runs, failed, durations, cost, priced)] = self._connection.execute(select, (*span, *values))
            if runs:
                found[n] = Totals(runs, failed, median(json.loads(f"[{durations or 0}]")) / 1e6, cost, runs - priced)
        return found


def _condition(query: Query, hidden: Iterable[str]) -> tuple[str, list[object]]:
    """Return a query in SQL, with its values. The runs whose ids are `hidden` match none."""
    parts, values = ["terms not null"], list[object]()
    if query.since or query.until is not None:
        parts.append("created >= ? and created < coalesce(?, 9e999)")
        values += query.since, query.until
    for choices in query.terms():
        parts.append(f"({' or '.join(['instr(terms, ?)'] * len(choices))})")
        values += choices
    if ids := [id_.upper() for id_ in hidden]:
        parts.append("hex(substr(key, 9)) not in (select value from json_each(?))")
        values.append(json.dumps(ids))
    if query.text:
        select, pattern = index.mentions(query.text)
        parts.append(f"+key in ({select})")
        values.append(pattern)
    return " and ".join(parts), values
