import json
import subprocess

import pytest

import tine
from tine.history.erase import PayloadSearch, texts_in

ADDRESS = "jo.kestrel@example.com"
DESK = """
history = [{"role": "system", "content": "You work at the support desk. " * 60}]
def say(text):
    history.append({"role": "user", "content": text})
    history.append({"role": "assistant", "content": ask("", messages=history)})
say("Hello there, a question.")
found = json.loads(get("/customers/" + sys.argv[1]))
say(json.dumps(found))
get("/weather")
post("/mail", {"to": found["email"]})
say("Anything else?")
print("wrote to", found["email"])
"""


@pytest.fixture
def run(project):
    """1 model, 2 the customer's record, 3 model, 4 a read, 5 an effect, 6 model."""
    for name, email in (("1", ADDRESS), ("2", "sam.heron@example.com")):
        customer = {"email": email, "note": f'Said "ça suffit" {name} times'}
        project.stage.routes[f"/customers/{name}"] = lambda handler, hit, customer=customer: handler.reply(customer)
    return project.record(DESK, "1")


def test_a_label_that_repeats_it_is_reported(project, run):
    assert project.repo.erase(run, 2, dry_run=True).remains == []
    project.tine("label", run.id, f"customer={ADDRESS}")
    assert project.repo.erase(run, 2).remains == [f"the label note of run {run.id[:12]}"]


def test_payload_and_its_repeats_go_and_the_signature_holds(project, run):
    unrelated = project.record(DESK, "2")
    tine.keygen("key")
    run.sign("key")
    fork = run.fork(6, model="other")
    rerun, early = fork.rerun(), run.fork(1, model="other").rerun()
    planned = project.json("erase", run.id, "--step", 2, "--dry-run")
    assert ADDRESS.encode() in project.stored()
    result = project.json("erase", run.id, "--step", 2, "--reason", "request 7")
    assert result == planned | {"dry_run": False} and result["remains"] == []
    lost = {entry["run"]: entry["steps"] for entry in result["runs"]}
    assert lost == {run.id: [2, 3, 5, 6], rerun.id: [2, 3, 5, 6], early.id: [2, 3, 5, 6], fork.id: [2, 3, 5]}
    assert b"kestrel" not in project.stored() and project.repo.fsck().ok and project.repo.log(text="kestrel") == []

    erased = project.repo.get(run.id)
    assert [step["erased"] for step in project.json("show", run.id)["steps"]] == [False, True, True, False, True, True]
    assert "[erased]" in project.tine("show", run.id, "--step", 2).stdout and erased.outcome.stdout == "[erased]"
    assert erased.verify("key.pub").trusted and erased.verify().erased and erased.usage == run.usage
    assert {source.step for _, source in project.repo._store.cache_entries() if source.run == run.id} == {1, 4}
    for command in (["replay", run.id], ["rerun", fork.id], ["fork", run.id, "--at", 2]):
        assert "step 2 of run" in project.tine(*command, code=4).stderr
    for command in (["diff", run.id, early.id], ["diff", unrelated.id, run.id]):
        project.tine(*command, code=1)
    for command in (
        ["audit", run.id],
        ["show", run.id, "--step", 3],
        ["show", fork.id],
        ["sign", run.id, "--key", "key"],
    ):
        project.tine(*command)
    project.exact(project.repo.get(unrelated.id))
    assert project.repo.erase(run, 2).payloads == 0


def test_file_of_an_erased_run_verifies_and_an_older_file_brings_nothing_back(project, run):
    rerun = run.fork(6, model="other").rerun()
    project.repo.pack([run], "before.tine")
    rerun.save("rerun.tine")
    project.repo.remove([rerun, rerun.rerun_of])
    project.repo.gc()
    project.repo.erase(run, 2)
    project.repo.get(run.id).save("after.tine")
    assert project.repo.verify("after.tine").ok and project.repo.get("after.tine").step(2).erased
    project.repo.unpack("before.tine")
    project.repo.unpack("rerun.tine")
    assert b"kestrel" not in project.stored() and project.repo.fsck().ok

    other = tine.open(project / "other")
    other.unpack("before.tine")
    other.unpack("after.tine")
    assert ADDRESS in other.get(run.id).outcome.stdout


def test_same_bytes_can_be_recorded_again(project, run):
    project.repo.erase(run, 2)
    again = project.record(DESK, "1")
    project.repo.gc()
    project.exact(again)
    assert project.repo.get(run.id).step(2).contents().output == b"[erased]" and project.repo.fsck().ok


def test_prompt_of_a_fork_goes_without_harm_to_its_parent(project, run):
    rerun = run.fork(1, prompt="My card ends in 4242-9911.").rerun()
    assert run.id not in project.repo.erase(rerun, 1).steps
    assert b"4242-9911" not in project.stored() and project.repo.fsck().ok
    project.exact(project.repo.get(run.id))


def test_answer_that_a_stream_cut_in_pieces(project):
    events = [{"choices": [{"delta": {"content": piece}}]} for piece in ("Write to jo.kes", "trel@example.com")]
    stream = [b"data: %b\n\n" % json.dumps(event).encode() for event in events]
    project.stage.before_answering += [lambda handler, hit: handler.stream(stream)] * 2
    asking = 'post("/v1/chat/completions", {"model": "m", "messages": [{"role": "user", "content": %r}]})\n'
    run = project.record(asking % "Who is it?" + asking % "Again?" + f'post("/mail", {{"to": {ADDRESS!r}}})')
    assert project.repo.erase(run, 1).steps == {run.id: [1, 2, 3]} and b"jo.kes" not in project.stored()


def test_report_says_what_remains(project):
    project.stage.routes["/mail"] = lambda handler, hit: handler.reply({"status": "accepted"})
    code = 'get("/people/" + sys.argv[1])\npost("/mail", {"to": sys.argv[1]})'
    run, unrelated = project.record(code, ADDRESS), project.record(code, "somebody")
    remains = "\n".join(project.repo.erase(run, 2).remains)
    assert all(part in remains for part in ("the command line", "name of step 1", f"step 2 of run {unrelated.id[:12]}"))
    assert project.repo.get(run.id).step(2).contents().output == b"[erased]"
    project.exact(project.repo.get(unrelated.id))


def test_held_run_a_file_and_a_wrong_step_are_refused(project, run):
    run.save("run.tine")
    project.repo.hold(run.fork(4))
    assert "is held" in project.tine("erase", run.id, "--step", 2, code=4).stderr
    assert "is a file" in project.tine("erase", "run.tine", "--step", 2, code=2).stderr
    assert "no step 7" in project.tine("erase", run.id, "--step", 7, code=2).stderr
    project.exact(run)


def test_erasure_beside_a_live_recorder(project, run):
    project.write('print(ask("one"), flush=True)\ninput()\nask("two")', "live.py")
    with subprocess.Popen(
        ["tine", "record", "python", "live.py"], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as live:
        live.stdout.readline()
        assert project.repo.erase(run, 2).remains == [] and b"kestrel" not in project.stored()
        live.communicate(b"\n")
    assert len(project.repo.get()) == 2 and project.repo.fsck().ok


@pytest.mark.parametrize(
    ("payload", "later", "repeats"),
    [
        (
            '{"note": "ça suffit \\"now\\""}',
            '{"content": "{\\"note\\": \\"\\\\u00e7a suffit \\\\\\"now\\\\\\"\\"}"}',
            True,
        ),
        ("Call me on 555-0142, please", "dialled 555-0142", True),
        ('{"card": 4111111111111111}', '{"text": "card 4111111111111111"}', True),
        ('{"name": "Jo"}', '{"to": "Jo"}', True),
        ('{"name": "Jo"}', "Job done", False),
        ('{"ok": true, "n": 3}', '{"ok": true, "n": 3, "more": null}', False),
    ],
)
def test_what_counts_as_a_repetition(payload, later, repeats):
    assert PayloadSearch(texts_in(payload)).are_in(texts_in(later)) == repeats


def test_the_results_of_experiments_lose_it_too(project, run):
    project.edit('print("wrote to", found["email"])', 'import tine; tine.outcome(found["email"])')
    runs = [project.record(None, name) for name in "12"]
    for each in runs:
        project.tine("eval", each.id, "--at", 6, "--model", "other")
        project.tine("monitor", each.id, "--once")
    (released := project.repo.path / "experiments").mkdir()
    for n, each in enumerate(project.repo.experiments()):
        (released / f"20260101T00000000000{n}-eval.json").write_text(json.dumps(each.results))
    kept = [*released.iterdir(), project.repo.path / "monitor.jsonl"]
    assert sum(ADDRESS in path.read_text() for path in kept) == 2
    project.repo.erase(runs[0], 2)
    assert ADDRESS.encode() not in project.stored()
    assert sum("sam.heron" in path.read_text() for path in kept if path.exists()) == 2
    assert ["sam.heron" in json.dumps(each.results) for each in project.repo.experiments()] == [True, True]
    assert len([*map(json.loads, kept[-1].read_text().splitlines())]) == 2


def test_pushing_a_sequel_tells_the_remote_that_its_parent_was_resumed(project):
    project.write('get("/a"); os.path.exists("../go") or os.kill(os.getpid(), 9); post("/pay", {})')
    killed = project.record(exit_code=-9)
    project.repo.push("../remote", killed)
    (project / "../go").touch()
    project.repo.push("../remote", killed.resume())
    (other := tine.open(project / "../other")).pull("../remote", [killed.id])
    with pytest.raises(tine.RefusedError, match="already resumed"):
        other.get(killed.id).resume(trust=True)
