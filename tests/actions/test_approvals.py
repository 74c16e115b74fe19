import subprocess
import sys

import pytest

import tine
from tests.actions.desk import APPROVER, DESK, payments
from tine.objects.model import Note
from tine.store.notes import add_note


def test_a_run_pauses_travels_to_its_approver_and_resumes(project, stage, desk, move_elsewhere):
    sam, _ = tine.keygen("sam"), tine.keygen("eve")
    paused = desk(60, 500, 700, options="approver_keys=['sam.pub']", exit_code=None)
    assert paused.status == "paused" and payments(project.recorded_hits) == [60]
    assert paused.replay_actions().verdict == "exact"
    assert "still paused" in project.tine("resume", code=4).stderr
    paused.save("paused.tine")
    move_elsewhere()
    answer = ["approve", "paused.tine", "--by", "sam", "--reason", "It came back."]
    for key in ([], ["--key", "eve"]):
        assert "would not count" in project.tine(*answer, *key, code=4).stderr
    assert project.json(*answer, "--key", "sam")["args"]["cents"] == 500
    assert "already been approved" in project.tine(*answer, "--key", "sam", code=4).stderr

    again = project.repo.get("paused.tine").resume(trust=True)
    assert again.status == "paused" and payments(stage.hits) == [500]  # one approval is for one action
    again.approve(tine.Approval("sam", "Yes.", key=sam))
    again.approve(tine.Approval("sam", "No, after all.", approved=False, key=sam))
    done = again.resume()
    assert done.outcome.stdout.endswith("False {'paid': 560}\n") and payments(stage.hits) == [500]
    project.exact(done)
    assert done.replay_actions().checked == ["decisions", "events", "state"]
    given = [entry.details for entry in done.audit().entries if entry.name == "approval of pay"]
    assert [(found["approved"], found["by"], found["signed_with"]) for found in given] == [
        (True, "sam", sam.id),
        (False, "sam", sam.id),
    ]
    with pytest.raises(tine.RefusedError, match="waits for no approval"):
        done.approve(tine.Approval("sam", "Again."))


def test_a_note_that_was_altered_or_moved_approves_nothing(project, stage, desk):
    sam = tine.keygen("sam")
    first, second = (desk(500, options="approver_keys=['sam.pub']", exit_code=None) for _ in range(2))
    first.approve(tine.Approval("sam", "No.", approved=False, key=sam))
    [body] = [note["body"] for note in first.audit().notes]
    here = {"escalation": second.steps[-1].id}
    for forged in (body, body | here, body | here | {"approved": True}, body | here | {"signature": None}, {"by": 1}):
        add_note(second._store, Note(second.id, "approval", 0, forged))
    with pytest.raises(tine.RefusedError, match="still paused"):
        second.resume()
    assert stage.hits == []


def test_a_fork_keeps_an_approval_only_for_the_same_action(project, stage, desk):
    run = desk(500, options=APPROVER)
    assert payments(project.recorded_hits) == [500]
    project.exact(run)
    same = run.fork(2, model="other").rerun()
    assert same.status == "complete" and same.outcome.stdout == run.outcome.stdout
    changed = run.fork(1, result=[900]).rerun(allow_effects=["/pay"])
    assert changed.status == "paused" and [hit.path for hit in stage.hits if hit.kind != "model"] == []
    assert tine.evaluate(run, 1, {"result": [900]}).results[0].outcome.startswith("paused, ")
    asked = run.fork(1, result=[900]).rerun(allow_effects=["approval of *"])
    assert asked.outcome.stdout == "True {'paid': 900}\n"
    assert [hit.path for hit in stage.hits if hit.kind != "model"] == ["/ask-sam"]

    [approval] = [step for step in run.steps if step.name == "approval of pay"]
    denied = run.fork(approval.n, result="yes").rerun()
    assert denied.outcome.stdout == "False {'paid': 0}\n"


def test_an_entry_pauses_by_an_exception(project, stage, desk):
    desk()
    project.edit("def main():", "@tine.entry\ndef main():")
    stage.routes["/claims"] = lambda handler, _: handler.reply([500])
    assert "Paused" in subprocess.run([sys.executable, "agent.py"], capture_output=True, text=True).stderr
    (paused := project.repo.get()).approve(tine.Approval("sam", "Fine."))
    done = paused.resume()
    assert done.status == "complete" and payments(stage.hits) == [500]
    assert done.replay_actions().decisions[0].derived


def test_a_redacted_run_keeps_its_signed_approval_and_replays_its_actions(project, desk):
    tine.keygen("sam")
    approver = "approver=lambda asked: tine.Approval('sam@example.com', 'jo@example.com sent it back', key='sam')"
    desk(500, exit_code=None)
    project.write(
        DESK.replace("OPTIONS", approver).replace('{"cents": cents})', '{"cents": cents, "note": "al@example.com"})')
    )
    run = project.record(redact=["email"])
    assert b"example.com" not in project.stored()
    project.exact(run)
    replay = run.replay_actions()
    assert replay.verdict == "exact" and replay.decisions[0].derived


def test_a_paused_rerun_names_the_command_that_goes_on(project, desk):
    paused = desk(30).fork(1, result=[900]).rerun()
    assert "`tine rerun` goes on" in project.tine("approve", paused.id, "--by", "sam", "--reason", "Fine.").stdout
    assert paused.rerun(allow_effects=["/pay"]).outcome.stdout == "True {'paid': 900}\n"
