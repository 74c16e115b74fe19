"""Experiments as objects in a store."""

import json
import shutil
import subprocess
from datetime import timedelta

import pytest

import tine
from tests.servers import Served
from tine.objects.ids import blob_id


def paid(run):
    return any(step.effect for step in run.steps)


def test_an_experiment_holds_its_settings_and_links_to_its_runs_and_back(project, shopkeeper):
    run = shopkeeper()
    subprocess.run("git init -q && git -c user.name=a -c user.email=a@b.c commit -qm one --allow-empty", shell=True)
    condition = "steps > 4"
    flags = "--at", 3, "--model", "stern", "--assert", condition, "--name", "stricter"
    printed = project.json("eval", run.id, *flags, code=1)
    [listed] = project.json("experiments")["experiments"]
    rerun, settings = printed["results"][0]["rerun"], listed["settings"]
    assert (listed["name"], listed["kind"], listed["id"]) == ("stricter", "eval", printed.pop("id"))
    assert (settings["runs"], settings["at"], settings["edits"]["model"]) == ([run.id], 3, "stern")
    assert condition in json.dumps(settings["scorers"])
    commit = subprocess.check_output(["git", "rev-parse", "HEAD"], text=True).strip()
    assert settings["code"] == {"commit": commit, "files": {"agent.py": blob_id((project / "agent.py").read_bytes())}}
    assert listed["summary"].items() >= {"ok": False, "trials": 1, "score": 0}.items()
    assert project.json("experiments", listed["id"][:6])["results"] == printed
    assert rerun[:12] in project.tine("experiments", "stricter").stdout

    experiment = project.repo.experiment("stricter")
    assert set(experiment.runs) == {run.id, rerun} and project.repo.fsck().ok
    assert run.experiments == project.repo.get(rerun).experiments == [experiment]
    assert "eval stricter" in project.tine("show", run.id).stdout
    assert [each.id for each in project.repo.log()] == [rerun, run.id] and project.repo.get() == run
    assert "is an experiment, not a run" in project.tine("hold", experiment.id, code=2).stderr


def test_a_fresh_checkout_keeps_its_gate(project, golden):
    shutil.rmtree(project / ".tine")
    project.tine("gate", "golden", "--trust")
    [experiment] = project.repo.experiments()
    assert experiment.name == experiment.id[:12] and experiment.summary["classes"] == {"identical": 3}
    assert project.repo.log() == [] and project.repo.get(golden[0]).experiments == [experiment]


def test_two_experiments_are_compared_case_by_case(project, golden):
    tine.keep(tine.evaluate, golden[:2], 3, {"model": "kind"}, scorer=paid, name="before")
    result, after = tine.keep(tine.evaluate, iter(golden[1:]), 3, {"model": "stern"}, scorer=paid, name="after")
    assert len(result.results) == 2 and f"{__name__}:paid" in json.dumps(after.settings["scorers"])
    compared = project.json("experiments", "before", "after", code=1)
    assert [(row["name"], row["direction"]) for row in compared["rows"]] == [
        ("golden/case-0.tine", "removed"),
        ("golden/case-1.tine", "regressed"),
        ("golden/case-2.tine", "added"),
    ]
    assert "settings.edits.model: [-kind-]{+stern+}" in project.tine("experiments", "before", "after", code=1).stdout
    assert after.compare(project.repo.experiment("before")).rows[0].direction == "improved"
    assert "2 unchanged" in project.tine("experiments", "after", "after").stdout


def test_no_credential_is_among_the_settings(project, shopkeeper, monkeypatch):
    monkeypatch.setenv("SHOP_TOKEN", token := "heron-81726354-quill")
    _, experiment = tine.keep(tine.gate, shopkeeper(), stubs={"POST *": token})
    assert "POST *" in experiment.settings["stubs"] and token.encode() not in project.stored()


def test_a_store_that_cannot_be_used_loses_no_result(project, golden):
    shutil.rmtree(project / ".tine")
    (project / ".tine").mkdir()
    (project / ".tine/other-tools-file").touch()
    done = project.tine("gate", "golden", "--trust")
    assert "3 identical" in done.stdout and "the experiment is not kept" in done.stderr
    assert project.json("show", golden[0])["experiments"] == []


def test_bad_names_cost_nothing(project, shopkeeper):
    shopkeeper()
    assert "cannot be the name" in project.tine("eval", "HEAD", "--fresh", "--name", "a b", code=2).stderr
    assert "no experiment 'nope'" in project.tine("experiments", "nope", code=2).stderr
    assert project.stage.hits == [] and project.json("experiments") == {"experiments": []}


def test_a_result_that_the_release_wrote_still_opens(project, shopkeeper):
    _, new = tine.keep(tine.gate, run := shopkeeper())
    (folder := project / ".tine/experiments").mkdir()
    row = {"name": "HEAD", "run": run.id, "class": "diverged", "reason": "another prompt", "rerun": None}
    old = {"experiment": "gate", "ok": False, "results": [row | {"outcome": None, "score": None}]}
    (folder / "20260101T000000000000-gate.json").write_text(json.dumps(old))
    (folder / "20250101T000000000000-ab.json").write_text("{")
    _, listed, broken = project.json("experiments")["experiments"]
    assert listed["summary"]["classes"] == {"diverged": 1} and "cannot be read" in broken["error"]
    assert "another prompt" in project.tine("experiments", listed["name"]).stdout
    assert "diverged → identical" in project.tine("experiments", listed["name"], new.id, code=1).stdout
    project.tine("experiments", "--delete", broken["name"])
    assert len(project.repo.experiments()) == 2


def test_gc_spares_the_newest_of_each_name_and_none_of_its_runs(project, shopkeeper):
    run = shopkeeper()
    older, unnamed, newest = (tine.keep(tine.gate, run, name=name)[1] for name in ("nightly", None, "nightly"))
    assert project.repo.gc().experiments == [] and project.repo.experiments("nightly") == [newest, older]
    collected = project.repo.gc(older_than=timedelta(0))
    assert (collected.removed, set(collected.experiments)) == ([run.id], {older.id, unnamed.id})
    assert project.repo.experiment("nightly").summary["ok"] and project.repo.fsck().ok
    project.tine("experiments", "--delete", "nightly")
    assert project.repo.experiments() == [] and project.repo.gc().experiments == [newest.id]


@pytest.mark.parametrize("whom", ["step", "user"])
def test_an_erasure_reaches_a_deleted_experiment_and_a_file_brings_nothing_back(project, whom):
    run = project.record(
        'import tine; tine.identify(user="ann"); tine.outcome(ask("ann@example.org") + "ann@example.org")'
    )
    file = tine.promote(run, "golden")
    assert "ann@example.org" in json.dumps(tine.keep(tine.evaluate, file, name="one")[1].results)
    flags = [run.id, "--step", 1] if whom == "step" else ["--user", "ann"]
    assert project.json("erase", *flags, "--dry-run")["experiments"] == [project.repo.experiment("one").id]
    project.repo.remove_experiments("one")
    project.tine("erase", *flags)
    assert b"ann@example.org" not in project.stored()
    with pytest.warns(UserWarning, match="has been erased here"):
        result, experiment = tine.keep(tine.gate, file, trust=True)
    assert result.ok and experiment is None and project.repo.experiments() == []


def test_a_server_lists_and_opens_what_was_pushed(project, shopkeeper):
    run = shopkeeper()
    _, experiment = tine.keep(tine.evaluate, run, 3, {"model": "stern"}, name="team/stricter")
    with Served(project.folder.parent / "server") as served:
        project.repo.push(served.url, "team/stricter")
        link = f'href="/experiments/{experiment.id}"'
        assert link in served.get("/experiments").decode() and link in served.get(f"/runs/{run.id}").decode()
        assert f"/compare?a={run.id}" in served.get("/experiments/team/stricter").decode()
