"""Sorting and counting through the index give what reading each run gives."""

import sqlite3
from contextlib import closing
from datetime import date, timedelta

import pytest
from msgspec.structs import replace

from tine.api.browse import Catalogue, CatchingUpError
from tine.api.filters import query_of
from tine.api.stats import errors_of, seconds_of
from tine.objects.codec import encode

DAY = 86_400 * 10**6
AGENT = """
import tine
for _ in range(int(sys.argv[1])): ask(sys.argv[3], model=sys.argv[2])
tine.outcome(sys.argv[3])
sys.exit(sys.argv[3] == "lost")
"""


@pytest.fixture
def runs(project):
    return [
        project.record(AGENT, "2", "gpt-4o", "won", app="shop", user="ann", tags={"plan": "pro"}),
        project.record(None, "1", "gpt-4o", "lost", app="shop-2", session="s1", exit_code=1),
        project.record(None, "3", "unpriced", "won", app="shop", user="anna", tags={"plan": "free"}),
    ]


def copies(project, run, days):
    records = [encode(replace(run._record, created=run._record.created - n * DAY)) for n in days]
    return project.repo._store.write(lambda batch: [batch.put("run", record) for record in records])


def every_page(catalogue, order, **filters):
    found, cursor = [], ""
    while cursor is not None:
        page, cursor = catalogue.sorted(query_of(**filters), order, cursor=cursor, limit=2, seconds=60)
        found += page
    return found


def test_all_that_match_are_sorted_both_ways(project, runs):
    repo = project.repo
    repo.remove(copies(project, runs[0], range(1, 5))[0])
    runs[0].fork(1)
    project.tine("gate", runs[0].id)
    repo.pack(repo.log(), "all.tine")
    measures = {"created": lambda run: run.created.timestamp(), "cost": lambda run: run.cost, "steps": len}
    measures |= {"errors": errors_of, "duration": lambda run: round(seconds_of(run), 6)}
    cases = [{}, {"app": "shop"}, {"user": "ann"}, {"session": "s1"}, {"tags": {"plan": "free"}}, {"outcome": "won"}]
    cases += [{"status": "failed"}, {"model": "gpt-4o", "text": "WON"}, {"until": runs[1].created}, {"app": ""}]
    for catalogue in (Catalogue(repo), Catalogue(repo, repo.runs("all.tine"))):
        for filters in cases:
            assert every_page(catalogue, "-created", **filters) == repo.log(**filters), filters
        for name, measure in measures.items():
            known = [run for run in repo.log() if measure(run) is not None]
            unknown = [run for run in repo.log() if run not in known]
            assert every_page(catalogue, name) == sorted(known, key=measure) + unknown, name
            assert every_page(catalogue, f"-{name}") == sorted(known, key=measure, reverse=True) + unknown, name


def test_days_are_counted_as_stats_counts_them(project, runs):
    copies(project, runs[1], [2, 3, 40])
    runs[0].fork(1)
    days = [date.today() - timedelta(n) for n in range(9, -1, -1)]
    found = Catalogue(project.repo).daily(query_of(), days, seconds=60)
    groups = project.repo.stats(by="day", limit=100)[1:]
    assert project.repo.stats(by="day")[1:] == groups
    assert [(str(day), each.runs, each.failed, each.known_cost, not each.unpriced) for day, each in found.items()] == [
        (group.key, group.runs, group.errors, pytest.approx(group.known_cost), bool(group.cost)) for group in groups
    ]
    assert found[min(found)].median_seconds == pytest.approx(seconds_of(runs[1]), abs=1e-5)


def test_catching_up_goes_on_where_it_stopped_and_misses_no_late_arrival(project, runs):
    catalogue, shares = Catalogue(project.repo), []
    copies(project, runs[0], range(1, 6))
    for _ in range(100):
        try:
            found, _ = catalogue.sorted(query_of(text="won"), "-created", cursor="", limit=99, seconds=-1)
            break
        except CatchingUpError as error:
            shares.append(error.share)
            if len(shares) == 4:
                copies(project, runs[0], [-1, 99])
    assert len(shares) > 8 and max(shares) < 1 and found == project.repo.log(outcome="won")


def test_a_busy_index_is_not_waited_for_and_one_that_cannot_be_opened_is_done_without(project, runs):
    catalogue, index = Catalogue(project.repo), project / ".tine/index.sqlite"
    expected = every_page(catalogue, "steps")
    [late] = copies(project, runs[2], [1])
    with closing(sqlite3.connect(index)) as writer, pytest.raises(CatchingUpError) as behind:
        writer.execute("begin immediate")
        every_page(catalogue, "steps")
    assert behind.value.share == 3 / 4
    index.unlink()
    index.mkdir()
    assert every_page(catalogue, "steps") == [*expected, project.repo.get(late)]
