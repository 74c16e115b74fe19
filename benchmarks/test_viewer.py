"""Whole answers of a real `tine ui`, over loopback. Each is held against a target of 300 ms."""

import os
import time
from pathlib import Path
from statistics import median

import pytest
from msgspec.structs import replace

import tine
from benchmarks.measuring import TINE, recorded
from benchmarks.test_customers import fill
from tests.viewer.conftest import Viewer
from tine.objects.codec import encode

TARGET, ROUNDS = 0.3, 5


@pytest.fixture
def measure(row, monkeypatch):
    monkeypatch.setenv("PATH", f"{Path(TINE).parent}{os.pathsep}{os.environ['PATH']}")

    def cpu(viewer):
        fields = Path(f"/proc/{viewer.process.pid}/stat").read_text().split()
        return (int(fields[13]) + int(fields[14])) / os.sysconf("SC_CLK_TCK")

    def answer(viewer, path, expected):
        start = time.perf_counter()
        assert expected in viewer.request(path).text
        return time.perf_counter() - start

    def pages(**named):
        with Viewer() as viewer:
            for name, asked in named.items():
                first, before = answer(viewer, *asked), cpu(viewer)
                took = median(answer(viewer, *asked) for _ in range(ROUNDS))
                row(f"viewer, {name}", took, "the target", TARGET, most=1)
                row("  the server's CPU", (cpu(viewer) - before) / ROUNDS, "the target", TARGET)
                row("  the first time", first, "the target", TARGET)

    return pages


def test_list_of_many_runs(measure, agent):
    repo, record = tine.open(), recorded(agent(5))._record
    runs = [encode(replace(record, created=record.created + n, app=f"app-{n % 50}")) for n in range(1, 100_000)]
    repo._store.write(lambda batch: [batch.put("run", run) for run in runs])
    pages = {
        "100,000 runs": ("/", "app-49"),
        "one app in 50": ("/?app=app-7", "Search before"),
        "a filter with no match": ("/?status=failed", "No run"),
        "a stretch of text search": ("/?text=nowhere-to-be-found", "Nothing so far"),
    }
    measure(**pages)


def test_sorting_counting_and_searching(measure):
    """Each page has a viewer of its own, so that its first time is the first of the process."""
    repo = tine.open()
    common = fill(repo._store)
    measure(**{"the overview, with no index": ("/overview", "Catching up")})
    assert repo.stats(by="day") and repo.log(text=common, limit=1)
    pages = {
        "the overview": ("/overview", "100,000"),
        "sorted by cost": ("/?sort=-cost", "Next runs"),
        "the commonest word": (f"/?text={common}", "Search before"),
        "that word, by cost": (f"/?text={common}&sort=-cost", "Next runs"),
        "one letter": ("/?text=e", "Search before"),
    }
    for name, asked in pages.items():
        measure(**{name: asked})


def test_long_run(measure, agent):
    run = recorded(agent(1000))
    pages = {
        "1,000 turns": (f"/runs/{run.id}", 'data-at="1000"'),
        "its last turn": (f"/runs/{run.id}/steps/1000/parts/pane", "New since step"),
        "the last turn's bytes": (f"/runs/{run.id}/steps/1000/parts/bytes", "download"),
        "the end of its transcript": (f"/runs/{run.id}/transcript?start=996", "step 1000"),
        "its cost": (f"/runs/{run.id}/parts/cost", "<b>"),
    }
    measure(**pages)
