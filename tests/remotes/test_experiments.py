"""Experiments travel on each kind of remote, and an erasure follows them."""

import json

import pytest

import tine

QUOTES = """
import tine
tine.identify(user=sys.argv[1], session="chat-" + sys.argv[1])
ask(address := sys.argv[1] + "@example.org")
tine.outcome(address)
"""


def fresh(project, name):
    return tine.open(project.folder.parent / name)


def test_an_experiment_travels_by_name_with_its_runs(project, remote, other):
    run, apart = project.record(QUOTES, "ann"), project.record(None, "bob")
    _, evaluated = tine.keep(tine.evaluate, run, 1, {"model": "other"}, name="stricter")
    _, both = tine.keep(tine.gate, [run, apart])
    _, alone = tine.keep(tine.gate, run)
    assert project.repo.push(remote, run).experiments == [alone.id]
    pushed = project.repo.push(remote, "stricter")
    assert pushed.experiments == [evaluated.id] and set(pushed.runs) == set(evaluated.runs)

    pulled = other.pull(remote, ["stricter"])
    assert pulled.experiments == [evaluated.id] and set(pulled.new_runs) == set(evaluated.runs)
    assert other.experiment("stricter").results == evaluated.results and other.get(run.id).experiments == [evaluated]
    assert fresh(project, "support").pull(remote, user="ann").experiments == []

    assert project.repo.push(remote, None).experiments == [both.id]
    assert project.repo.push(remote, None).bytes == 0
    assert set(other.pull(remote).experiments) == {both.id, alone.id}
    assert other.experiments() == project.repo.experiments() and other.log() == project.repo.log() and other.fsck().ok


@pytest.mark.parametrize("what", ["step", "user", "session"])
def test_an_erasure_reaches_an_experiment_that_only_ci_has_pushed(project, remote, other, what):
    runs = [project.record(QUOTES, name) for name in ("ann", "bob")]
    ci, files = fresh(project, "ci"), [tine.promote(run, "golden") for run in runs]
    quoting, spared = (tine.keep(tine.evaluate, file, repo=ci, trust=True)[1] for file in files)
    assert "ann@example.org" in json.dumps(quoting.results)
    ci.push(remote, None)
    assert len(other.pull(remote).experiments) == 2

    given = {"step": {"run": runs[0], "step": 1}, "user": {"user": "ann"}, "session": {"session": "chat-ann"}}
    project.repo.erase(**given[what])
    project.repo.push(remote, None)
    for reader in (fresh(project, "later"), project.repo):
        reader.pull(remote)
        assert reader.experiments() == [spared]
    assert quoting.id not in project.repo.survey(remote).runs and b"ann@example.org" not in project.stored()
    if what == "step":
        ci.push(remote, None)
        assert quoting.id not in project.repo.survey(remote).runs
        other.pull(remote)
        assert other.experiments() == [spared] and not other._store.has_run(quoting.id) and other.fsck().ok


def test_an_experiment_that_came_after_an_erasure_travels(project, remote, other):
    erased, whole = project.record(QUOTES, "ann"), project.record(None, "bob")
    project.repo.erase(erased, 1)
    _, experiment = tine.keep(tine.gate, [erased.id, whole.id])
    project.repo.gc()
    project.repo.push(remote, None)
    assert other.pull(remote).experiments == [experiment.id]
