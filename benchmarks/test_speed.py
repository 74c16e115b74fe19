"""tine beside its peers. `-k` picks a row or a length, as in `-k "verify and 200-turns"`. No figure is asserted."""

import os
import shutil
import sys
import time
from functools import cache, partial
from importlib.metadata import version
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import pytest
import zstandard
from msgspec.structs import replace

import tine
from benchmarks import peers, workload
from benchmarks.measuring import TINE, costs, disk_bytes, peak_bytes, recorded, run, timed
from tine.objects.codec import encode
from tine.objects.ids import blob_id

ROUNDS = {20: 3, 200: 5, 1000: 1}
WITHOUT_PRICES = "import sys; sys.modules['genai_prices'] = None; from tine.cli import main; main()"
pytestmark = pytest.mark.timeout(900)
lengths = pytest.mark.parametrize("turns", ROUNDS, ids="{}-turns".format)


class FileRemote:
    """Each recording, ours or a peer's, is made once for all the rows that read it."""

    def __init__(self, folder, agent):
        self.folder, self.url, self._agent = folder, agent(0)[-1], agent
        self.opentine = peers.programs_of(peers.OPENTINE)
        self.run, self.peer = cache(self._run), cache(self._peer)

    def _run(self, turns, variant="plain"):
        """Returns a run, and the size of the store that held nothing else."""
        store = self.folder / f"tine-{turns}-{variant}"
        made = recorded(self._agent(turns, variant), store)
        assert made.status == "complete" and len(made) == turns
        return made.detached(), store, disk_bytes(store)

    def _peer(self, name, turns, *how):
        """Returns the result, which is None if the peer was too slow, and its folder."""
        folder = self.folder / "-".join([name, str(turns), *how])
        python = self.opentine / "python" if name == "opentine" else sys.executable
        arguments = [*how, turns, self.url] if name == "vcrpy" else [*how, turns]
        return peers.attempt(f"with_{name}", folder, *arguments, python=python), folder

    def vcrpy(self, turns, mode, serializer):
        """The command that records again or replays, or None if the first recording was too slow."""
        result, folder = self.peer("vcrpy", turns, "once", serializer)
        if mode == "once":
            folder = self.folder / "again"
            shutil.rmtree(folder, ignore_errors=True)
        return result and peers.command("with_vcrpy", folder, mode, serializer, turns, self.url)


@pytest.fixture(scope="module")
def shelf(tmp_path_factory, agent):
    with TemporaryDirectory(dir=tmp_path_factory.getbasetemp()) as folder:
        yield FileRemote(Path(folder), agent)


def cassettes(shelf, turns, mode):
    """By serializer. YAML is vcrpy's default."""
    return {
        kind: partial(shelf.vcrpy, turns, mode, kind) for kind in ("yaml", "json") if shelf.vcrpy(turns, mode, kind)
    }


def new_recording(command):
    return [TINE, "record", "--store", f"store-{time.time_ns()}", "--", *command]


@lengths
def test_record(row, shelf, agent, turns):
    ours = {"bare": lambda: agent(turns), "tine": lambda: new_recording(agent(turns))}
    took = costs(ROUNDS[turns], **ours, **cassettes(shelf, turns, "once"))
    added = {name: cost.cpu - took["bare"].cpu for name, cost in took.items()}
    report = partial(row, "record: CPU added", added["tine"])
    report("vcrpy", added.get("yaml"), 0.15)
    report("vcrpy, as JSON", added.get("json"))
    bare = shelf.peer("langgraph", turns, "bare")[0]
    for how, name in (("whole", "LangGraph"), ("deltas", "LangGraph, with deltas")):
        saved = shelf.peer("langgraph", turns, how)[0]
        report(name, saved and saved.told["cpu"] - bare.told["cpu"])
    git = shelf.peer("git", turns)[0]
    report("git, all of its CPU", git and git.cost.cpu)
    row("record: whole process", took["tine"].wall, "the bare agent", took["bare"].wall)


@lengths
def test_replay(row, shelf, agent, turns):
    replay = [TINE, "replay", "--store", shelf.run(turns)[1]]
    ours = {"own": lambda: [*agent(turns)[:-1], "memory"], "tine": lambda: replay}
    took = {name: cost.wall for name, cost in costs(ROUNDS[turns], **ours, **cassettes(shelf, turns, "none")).items()}
    row("replay: whole process", took["tine"], "vcrpy", took.get("yaml"), 1 / 2)
    row("replay: whole process", took["tine"], "vcrpy, as JSON", took.get("json"))
    row("replay: all but the agent's own time", took["tine"] - took["own"], "200 ms", 0.2, 1)


@lengths
def test_beside_retrace(row, shelf, agent, turns):
    """Retrace records what a program receives from the system, and keeps none of what it sends."""
    programs = peers.programs_of(peers.RETRACE, f"httpx2=={version('httpx2')}")
    script = agent(turns)[1:]
    took = costs(
        ROUNDS[turns],
        bare=lambda: agent(turns),
        tine=lambda: new_recording(agent(turns)),
        their_bare=lambda: [programs / "python", *script],
        theirs=lambda: [programs / "retracepython", "--recording", "run.retrace", *script],
    )
    added = took["tine"].cpu - took["bare"].cpu, took["theirs"].cpu - took["their_bare"].cpu
    row("record: CPU added", added[0], "Retrace", added[1])
    run([programs / "replay", "--recording", "run.retrace", "--extract"])
    [process] = Path("run.d").glob("*.bin")
    _, store, size = shelf.run(turns)
    theirs = [programs / "replay", process]
    assert len(run(theirs)[1].splitlines()) == turns
    took = costs(ROUNDS[turns], tine=lambda: [TINE, "replay", "--store", store], theirs=lambda: theirs)
    row("replay: whole process", took["tine"].wall, "Retrace", took["theirs"].wall)
    row("store: plain", size, "Retrace", disk_bytes("run.retrace"), unit="KB")


def test_start(row, shelf, agent):
    """The part of those two rows that does not depend on the length."""
    replay = [TINE, "replay", "--store", shelf.run(0)[1]]
    took = costs(9, bare=lambda: agent(0), record=lambda: new_recording(agent(0)), replay=lambda: replay)
    row("record of no turns: CPU added", took["record"].cpu - took["bare"].cpu, "the bare agent", took["bare"].cpu)
    row("replay of no turns: time added", took["replay"].wall - took["bare"].wall, "the bare agent", took["bare"].wall)


@lengths
def test_store_size(row, shelf, turns):
    for variant in workload.VARIANTS:
        size = (shelf.run(turns) if variant == "plain" else shelf.run(turns, variant))[2]
        row(f"store: {variant}", size, "the unique content", workload.unique_bytes(turns), 2, "KB")
    for against, name, *how in (
        ("vcrpy", "vcrpy", "once", "yaml"),
        ("LangGraph", "langgraph", "whole"),
        ("LangGraph, with deltas", "langgraph", "deltas"),
        ("git, after gc", "git"),
    ):
        theirs = shelf.peer(name, turns, *how)[0]
        row("store: plain", shelf.run(turns)[2], against, theirs and theirs.disk, unit="KB")


@lengths
def test_pack(row, shelf, turns):
    made, store, _ = shelf.run(turns)
    [took] = timed(ROUNDS[turns], lambda: tine.open(store).get(made.id).save("run.tine"))
    theirs, folder = shelf.peer("opentine", turns)
    size, least = os.path.getsize("run.tine"), len(zstandard.compress(workload.unique_content(turns), 19))
    row(".tine file", size, "opentine's", theirs and os.path.getsize(folder / "run.tine"), 1, "KB")
    row(".tine file", size, "zstd -19 of the unique content", least, 1.4, "KB")
    row("pack", took, "opentine's save", theirs and theirs.told["save"], 1 / 40)


@lengths
def test_fork_and_diff(row, shelf, turns):
    def calls(turns):
        made, store, _ = shelf.run(turns)
        repo, fork = tine.open(store), partial(made.fork, at=turns * 3 // 4, model="other")
        child = fork()

        def compare():
            found = tine.diff(repo.get(made.id), repo.get(child.id))
            assert found.first_difference == turns * 3 // 4
            return found

        return {"fork": fork, "diff": compare, "diff, listing each step after the fork": lambda: compare().steps}

    theirs, shorter = shelf.peer("opentine", turns)[0], calls(min(turns, 200))
    for name, call in calls(turns).items():
        took, at_200 = timed(101, call, shorter[name])
        row(name, took, "5 ms", 0.005, 1)
        if name in ("fork", "diff"):
            row(name, took, "opentine, with the run loaded", theirs and theirs.told[name])
        if turns > 200 and name in ("fork", "diff"):
            row(name, took, "the same at 200 turns", at_200, 1)


@lengths
def test_verify(row, shelf, turns):
    (made, store, _), (git, folder) = shelf.run(turns), shelf.peer("git", turns)
    fsck = {"git": lambda: ["git", "-C", folder, "fsck"]} if git else {}
    took = costs(2 * ROUNDS[turns] - 1, tine=lambda: [TINE, "verify", "--store", store], **fsck)
    [call] = timed(ROUNDS[turns], lambda: tine.open(store).get(made.id).verify())
    row("verify: the command", took["tine"].wall, "git fsck", git and took["git"].wall, 1 / 3)
    row("verify: the library's call", call, "git fsck", git and took["git"].wall, 1 / 3)


def test_help(row, shelf):
    took = costs(15, tine=lambda: [TINE, "--help"], theirs=lambda: [shelf.opentine / "tine", "--help"])
    row("--help", took["tine"].wall, "opentine", took["theirs"].wall, 1 / 5)


@lengths
def test_show(row, shelf, turns):
    (made, store, _), (saved, folder) = shelf.run(turns), shelf.peer("opentine", turns)
    made.save("run.tine")
    theirs = {"theirs": lambda: [shelf.opentine / "tine", "show", folder / "run.tine"]} if saved else {}
    ours = {
        "show": lambda: [TINE, "show", "--store", store],
        "show, of a file": lambda: [TINE, "show", "run.tine"],
        "show, without the cost extra": lambda: [sys.executable, "-c", WITHOUT_PRICES, "show", "--store", store],
    }
    took = costs(ROUNDS[turns], **ours, **theirs)
    for name in ours:
        row(name, took[name].wall, "opentine", saved and took["theirs"].wall, 1 / 5)


def filled(store, runs, agent):
    """One real run, and copies of it that each have a step, a request and a cache entry of their own."""
    made = recorded(agent(1), store)
    record, step = made._record, made.step(1)._record

    def add(batch):
        for n in range(1, runs):
            own = replace(step, key=blob_id(b"key %d" % n), input=batch.put("blob", b"request %d" % n))
            copy = replace(record, created=record.created - n, steps=[batch.put("step", encode(own))])
            batch.offer_answers(batch.put("run", encode(copy)), [(1, own)])

    made._store.write(add)
    assert made._store.answers(step.key)
    return partial(made._store.answers, step.key)


def test_many_runs(row, agent):
    look_ups = [filled(store, runs, agent) for store, runs in (("large", 100_000), ("small", 100))]
    large, small = timed(1001, *look_ups)
    row("100,000 runs: a cache look-up", large, "100 runs", small, 2, "µs")
    for name, *words in (["log"], ["show"], ["record", "--", *agent(20)]):
        commands = {store: partial(list, [TINE, name, "--store", store, *words]) for store in ("large", "small")}
        took = costs(3, **commands)
        measure = "record 20 turns" if name == "record" else " ".join([name, *words])
        row(f"100,000 runs: {measure}", took["large"].wall, "100 runs", took["small"].wall, 2)


@pytest.mark.parametrize("turns", [1000], ids="{}-turns".format)
def test_memory(row, agent, turns):
    """A command that starts the agent is counted with it, less the peak of the bare agent."""
    own = peak_bytes(agent(turns))
    commands = {
        "record": ["--name", "first", "--", *agent(turns)],
        "replay": [],
        "log": [],
        "show": [],
        "show --step": [str(turns)],
        "verify": [],
        "fsck": [],
        "audit": ["-o", "audit.html"],
        "pack": ["-o", "run.tine"],
        "unpack": ["run.tine", "--store", "other"],
        "push": ["./remote", "first"],
        "pull": ["./remote", "--store", "third"],
        "fork": ["--at", str(turns - 10), "--model", "other"],
        "rerun": [],
        "diff": ["first"],
        "gc": [],
    }
    for name, words in commands.items():
        peak = peak_bytes([TINE, *name.split(), *words], exit_code=int(name == "diff"))
        row(f"memory: {name}", peak - own * (name in ("record", "replay", "rerun")), "200 MB", 200e6, 1, "MB")


def test_memory_of_an_export(row, shelf):
    for kind in ("otlp", "atif", "jsonl"):
        peak = peak_bytes([TINE, "export", "--store", shelf.run(200)[1], "--format", kind, "-o", "exported"])
        row(f"memory: export of 200 turns as {kind}", peak, "200 MB", 200e6, 1, "MB")


def test_diff_of_a_rerun(row, shelf):
    made = shelf.run(200)[0]
    fork = made.fork(at=150, model="other")
    branch = fork.rerun()
    assert len(tine.diff(made, branch).steps) == 51
    took, rerun = timed(3, lambda: tine.diff(made, branch).steps, fork.rerun)
    row("diff of 51 rerun turns of 200, in words", took, "the rerun", rerun)


@pytest.mark.parametrize(("what", "count"), [("read", 3000), ("effect", 3000), ("clock", 200_000)])
def test_small_call(row, what, count):
    command = [sys.executable, str(Path(__file__).with_name("calls.py")), what, str(count)]

    def cpu(*launcher):
        return sum(map(float, run([*launcher, *command])[1].split())) / 1e6

    # In memory, a commit waits for no disk.
    with TemporaryDirectory(dir="/dev/shm" if os.path.isdir("/dev/shm") else None) as place:
        taken = [(cpu(TINE, "record", "--store", f"{place}/{n}", "--"), cpu()) for n in range(3)]
    under_tine, bare = map(median, zip(*taken, strict=True))
    row(f"{'clock read' if what == 'clock' else f'tool call ({what})'}: CPU", under_tine, "unrecorded", bare, unit="µs")
