"""What earlier releases wrote opens, verifies and replays. golden/README.md says how it was made."""

import json
import shutil
from pathlib import Path

import pytest

import tine

RELEASES = sorted(Path(__file__).with_name("golden").glob("release-*"))
RUNS = {
    f"{folder.name}-{name}": (folder, name, facts)
    for folder in RELEASES
    for name, facts in json.loads((folder / "runs.json").read_text()).items()
}


def arrive(project, monkeypatch, folder, with_store):
    shutil.copytree(folder / "programs", project.folder, dirs_exist_ok=True)
    if with_store:
        shutil.copytree(folder / "store", project / ".tine", dirs_exist_ok=True)
    for name in project.stage.env:
        monkeypatch.delenv(name)


@pytest.mark.parametrize("source", ["file", "store"])
@pytest.mark.parametrize(("folder", "name", "facts"), RUNS.values(), ids=RUNS)
def test_run(project, monkeypatch, folder, name, facts, source):
    arrive(project, monkeypatch, folder, source == "store")
    run = project.repo.get(folder / f"{name}.tine" if source == "file" else name)
    assert {"run": run.id, "root": run.root, "status": run.status, "steps": len(run)} == facts
    checked = run.verify(folder / "key.pub")
    assert (checked.intact, checked.trusted, bool(checked.erased)) == (True, name == "signed", name == "erased")
    assert run.audit().entries and all(step.contents() for step in run.steps)
    assert run.labels == ({"resolved": True} if name == "recording" else {})

    before = project.files()
    replay = run.replay(["python", "harness.py"] if name == "harness" else None, trust=source == "file")
    if name in ("erased", "import"):
        assert replay.verdict == "refused" and name in str(replay.refusal)
    elif name == "fork":  # only the store has the answers of its rerun
        assert replay.verdict == ("exact" if source == "store" else "needs-rerun")
    else:  # Workers' prints are not compared, and a request draws on what its process did before.
        verdict = "equivalent" if name in ("workers", "request") else "exact"
        assert (replay.verdict, replay.root) == (verdict, facts["root"]), replay
    if name == "governed":
        assert run.replay_actions(trust=True).verdict == "exact"
    assert project.files() == before


@pytest.mark.parametrize("folder", RELEASES, ids=lambda folder: folder.name)
def test_store_is_whole_and_can_still_be_written(project, monkeypatch, folder):
    arrive(project, monkeypatch, folder, with_store=True)
    repo, runs = project.repo, project.repo.log()
    assert repo.fsck().problems == [] and repo.log(app="support", status="forked") == [repo.get("fork")]
    with pytest.raises(tine.RefusedError, match="resumed"):
        repo.get(repo.get("resumed").parent).resume()
    for file in folder.glob("*.tine"):
        repo.unpack(file)
    fork = repo.get("recording").fork(2)
    assert repo.gc().removed == [] and set(repo.log()) == {*runs, fork} and repo.fsck().problems == []
    assert not [start for start in (b"/home/", b"/root/", b"/Users/", b"site-packages") if start in project.stored()]
