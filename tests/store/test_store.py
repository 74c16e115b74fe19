import os
import random
import signal
import subprocess
import sys

import pytest

import tine
from tine.objects.codec import encode
from tine.objects.model import Note
from tine.store.store import Store
from tine.store.text_files import write_whole


def overwrite(project, table, key, change):
    """Plants one defect."""
    project.repo._store._open(create=False).write(lambda txn: txn.put(table, key, change(txn.get(table, key))))


def flip_a_byte_of(project, id_):
    serial = project.repo._store._open(create=False).read(lambda txn: txn.get("ids", bytes.fromhex(id_)))
    overwrite(project, "objects", serial, lambda record: record[:-3] + bytes([record[-3] ^ 1]) + record[-2:])


def test_altered_answer_is_named_and_refused_by_every_reader(project, support):
    flip_a_byte_of(project, support.step(4)._record.output)
    for command in (["verify"], ["fsck"]):
        assert "step 4, output" in project.tine(*command, code=3).stderr
    for command in (["show", "--step", 4], ["replay"], ["rerun"], ["pack", "-o", "copy.tine"]):
        assert "damaged" in project.tine(*command, code=3).stderr
    assert not (project / "copy.tine").exists() and project.stage.hits == []
    assert project.repo.log() == [support]


@pytest.mark.parametrize(
    ("victim", "named"),
    [
        (lambda run: run.id, "run "),
        (lambda run: run.step(2).id, "step 2: step"),
        (lambda run: run.step(7)._record.input, "step 7, input"),
        (lambda run: run._record.reads, "reads"),
        (lambda run: run._record.outcome.stdout, "stdout"),
    ],
)
def test_each_damaged_object_is_named_and_nothing_is_exact(project, support, victim, named):
    assert project.repo.fsck().ok
    flip_a_byte_of(project, victim(support))
    assert named in project.repo.fsck().problems[0]
    assert named in project.repo.verify().problems[0]
    with pytest.raises(tine.IntegrityError):
        project.repo.get().replay()


def test_fsck_checks_refs_and_indexes(project, support):
    overwrite(project, "refs", b"lost", lambda _: bytes(32))
    overwrite(project, "cache", bytes(32) + bytes.fromhex(support.id) + (1).to_bytes(4), lambda _: b"")
    assert [problem.split()[:2] for problem in project.repo.fsck().problems] == [["ref", "lost"], ["the", "cache"]]


@pytest.mark.parametrize("keep", [0, 100, 8192, 30_000])
def test_truncated_data_file_is_an_error_and_no_crash(project, keep):
    project.write('ask("hi")')
    project.tine("record", "--", "python", "agent.py")
    os.truncate(project / ".tine/data.mdb", keep)
    assert "damaged" in project.tine("log", code=3).stderr


def test_refs_move_by_compare_and_swap_and_leave_a_log(project):
    first, second = (project.record('ask("hi")', name="latest") for _ in range(2))
    with pytest.raises(tine.RefusedError):
        project.repo._store.write(lambda batch: batch.move_ref("latest", first.id, first.id, "stale"))
    assert project.repo.get("latest") == second
    moves = [(move.old, move.new) for move in project.repo.reflog() if move.ref == "latest"]
    assert moves == [(first.id, second.id), (None, first.id)]


def test_note_travels_with_its_run_and_leaves_the_id_alone(project, support):
    def add(batch):
        return batch.put("note", encode(Note(support.id, "label", 1, {"ok": True}, {"proof": batch.put("blob", b"p")})))

    note = project.repo._store.write(add)
    support.save("run.tine")
    other = tine.open(project / "other")
    assert other.unpack("run.tine") == [support] and other._store.note_ids(support.id) == [note]
    assert other.fsck().ok


def test_store_is_private_and_ignored_by_git(project, support):
    assert (project / ".tine/data.mdb").stat().st_mode & 0o077 == 0
    assert (project / ".tine/.gitignore").read_text() == "*\n"


def test_map_grows_under_a_reader_in_another_process(project, support):
    reader = project.repo
    assert reader.get() == support
    grow = "import os, tine; tine.open()._store.write(lambda batch: batch.put('blob', os.urandom(80 << 20)))"
    subprocess.run(["python", "-c", grow], check=True)
    assert reader.fsck().ok


def test_store_is_opened_anew_after_fork(tmp_path):
    script = """if True:
        import os, pathlib, sys
        from tine.store.store import Store
        store = Store(pathlib.Path(sys.argv[1]))
        store.write(lambda batch: batch.put("blob", b"first"))
        child = os.fork()
        for n in range(50):
            store.write(lambda batch: batch.put("blob", b"%d %d" % (child, n)))
        os.wait() if child else os._exit(0)
    """
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True)
    assert len(Store(tmp_path).objects()) == 101 and tine.open(tmp_path).fsck().ok


def test_many_recorders_create_and_share_one_store(project):
    project.write("for n in range(5): ask(str(n))")
    recorders = [subprocess.Popen(["tine", "record", "--", "python", "agent.py"]) for _ in range(6)]
    assert [recorder.wait() for recorder in recorders] == [0] * 6
    assert [len(run) for run in project.repo.log()] == [5] * 6 and project.repo.fsck().ok


@pytest.mark.parametrize("seed", range(3))
def test_kill_loses_no_step_that_the_agent_saw(project, seed):
    project.write("while True: print(ask('again'), flush=True)")
    with subprocess.Popen(
        ["tine", "record", "--", "python", "agent.py"], stdout=subprocess.PIPE, process_group=0
    ) as recorder:
        seen = [recorder.stdout.readline() for _ in range(random.Random(seed).randint(1, 40))]
        os.killpg(recorder.pid, signal.SIGKILL)
        seen += recorder.stdout.readlines()
    [run] = project.left_by_a_kill()
    assert run.status == "interrupted" and project.repo.fsck().ok
    assert [step.answer.text for step in run.steps[: len(seen)]] == [line.decode().strip() for line in seen]


@pytest.mark.parametrize("victim", ["run.tine", "link", ".tine/data.mdb", ".tine/lock.mdb", ".tine/tine-format"])
def test_output_replaces_no_recording_and_no_store(project, victim):
    run = project.record('ask("hi")')
    run.save("run.tine")
    (project / "link").symlink_to(".tine/data.mdb")
    with pytest.raises(tine.InputError, match=r"recording|store|tine file"):
        project.repo.export([run], victim, format="jsonl")
    with pytest.raises(tine.InputError, match=r"is a recording|part of a store"):
        write_whole(victim, b"a report")
    assert project.repo.get("run.tine") == run and project.json("fsck")["ok"]
