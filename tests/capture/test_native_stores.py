"""Stores that write from native code run on a copy of their files, as the recording found them."""

import os
import shutil
import subprocess

import pytest

from tests.project import allows_mounts, needs
from tine.capture.files.fanotify import OwnChanges
from tine.errors import RefusedError

# Each adds a row, and counts the rows.
STORES = {
    "chromadb": """
        import chromadb
        client = chromadb.PersistentClient("data/store", chromadb.Settings(anonymized_telemetry=False))
        notes = client.get_or_create_collection("notes", embedding_function=None)
        notes.add(ids=[str(notes.count())], embeddings=[[0.5, 1.0]])
        count = notes.count()
    """,
    "lancedb": """
        import lancedb
        is_new = not os.path.exists("data/store")
        store = lancedb.connect("data/store")
        notes = store.create_table("notes", [{"n": 0}]) if is_new else store.open_table("notes")
        notes.add([{"n": 1}])
        count = notes.count_rows() - 1
    """,
    "duckdb": """
        import duckdb
        store = duckdb.connect(database="data/store")
        store.execute("create table if not exists notes(n int); insert into notes values (1)")
        [count] = store.execute("select count(*) from notes").fetchone()
    """,
}


@pytest.mark.parametrize("library", STORES)
def test_a_replay_finds_the_store_as_it_was_and_leaves_the_real_one(project, library):
    (project / "data").mkdir()
    first = project.record(STORES[library] + '    print(count, ask(f"There are {count}"))')
    second = project.record()
    assert [run.outcome.stdout[0] for run in (first, second)] == ["1", "2"]
    before = project.files()
    replay = first.replay()
    assert (replay.verdict, replay.root) == ("equivalent", first.root), replay.divergence
    assert f"not compared: what {library} writes to data/store" in replay.notes
    assert project.files() == before
    shutil.rmtree(project / "data")
    branch = second.fork(1, model="other").rerun()
    assert branch.outcome.stdout[0] == "2" and not (project / "data").exists()


def test_a_run_that_had_a_store_open_is_not_resumed(project):
    (project / "data").mkdir()
    run = project.record(STORES["duckdb"] + '    ask("Hi"); os.kill(os.getpid(), 9)', exit_code=-9)
    with pytest.raises(RefusedError, match="duckdb"):
        run.resume()


@pytest.fixture
def watched(project):
    try:
        OwnChanges()
    except OSError as error:
        pytest.skip(str(error))
    return project


# tine has no preset for any of these.
LMDB = """
    import lmdb
    with lmdb.open(PATH) as store, store.begin(write=True) as notes:
        count = notes.stat()["entries"] + 1
        notes.put(str(count).encode(), b"note")
    print(count, ask(f"There are {count}"))
"""
PARQUET = """
    import pyarrow, pyarrow.parquet
    pyarrow.parquet.write_table(pyarrow.table({"cents": [5]}), "refunds.parquet")
"""
WITHOUT_MOUNTS = ["unshare", "--user", "--map-root-user", "setpriv", "--bounding-set=-all", "--inh-caps=-all", "--"]


@pytest.mark.parametrize("path", ['"data/store"', 'os.path.abspath("store")', '__import__("tempfile").mkdtemp()'])
def test_an_unknown_store_replays_on_its_files_as_they_were(watched, path):
    needs(allows_mounts(), "user namespaces are forbidden")
    code = '    os.makedirs("data", exist_ok=True)' + LMDB.replace("PATH", path)
    runs = [watched.record(code) for _ in range(2)]
    before = watched.files()
    for run in runs:
        replay = run.replay()
        assert (replay.verdict, replay.root) == ("equivalent", run.root), replay.divergence
        assert "not compared: what native code writes to files" in replay.notes
    branch = runs[1].fork(1, model="other").rerun()
    assert branch.outcome.stdout[0] == runs[1].outcome.stdout[0] and watched.files() == before
    assert branch.replay().verdict == "equivalent"
    for name in ("data", "store"):
        shutil.rmtree(watched / name, ignore_errors=True)
    assert runs[1].check().ok


def test_without_mounts_the_store_is_in_a_copy(watched):
    needs(allows_mounts() and shutil.which("setpriv"), "unshare or setpriv is missing")
    for _ in range(2):
        watched.record(LMDB.replace("PATH", '"store"'))
    before = watched.files()
    done = subprocess.run([*WITHOUT_MOUNTS, "tine", "replay"], capture_output=True, text=True)
    assert done.returncode == 0 and "in a copy of the working folder" in done.stdout, done.stdout + done.stderr
    assert watched.files() == before
    refused = watched.tine("replay", env=os.environ | {"TINE_KERNEL": "0"}, code=4)
    assert "native code wrote files" in refused.stderr and watched.files() == before


@pytest.mark.parametrize("launcher", [[], WITHOUT_MOUNTS], ids=["mount", "copy"])
def test_the_view_lasts_through_a_worker_and_an_exec(watched, launcher):
    needs(allows_mounts() and shutil.which("setpriv"), "unshare or setpriv is missing")
    code = """
    import multiprocessing, sqlite3
    sqlite3.connect("own.db", isolation_level=None).execute("create table if not exists notes(n)")
    sys.stdout.flush()
    if not sys.argv[1:]: os.execv(sys.executable, [sys.executable, "agent.py", "again"])
    worker = multiprocessing.get_context("fork").Process(target=lambda: open("out.txt", "w").close())
    worker.start(); worker.join()
    """
    watched.record(LMDB.replace("PATH", '"store"') + code)
    before = watched.files()
    done = subprocess.run([*launcher, "tine", "replay"], capture_output=True, text=True)
    assert done.returncode == 0 and watched.files() == before, done.stdout + done.stderr


def test_an_allowed_effect_reaches_the_real_folder_and_the_store_does_not(watched):
    needs(allows_mounts(), "user namespaces are forbidden")
    (watched / "out").mkdir()
    code = (
        LMDB.replace("PATH", '"store"')
        + """
    import subprocess
    os.chdir("out")
    with open("answer.txt", "w") as file: file.write(ask("Once more"))
    subprocess.run(["touch", "by-child"])
    """
    )
    run = watched.record(code)
    store = (watched / "store/data.mdb").read_bytes()
    for name in ("answer.txt", "by-child"):
        (watched / "out" / name).unlink()
    run.fork(1, model="other").rerun(allow_effects=["*"])
    assert sorted(os.listdir(watched / "out")) == ["answer.txt", "by-child"]
    assert (watched / "store/data.mdb").read_bytes() == store


def test_a_table_that_native_code_exports_is_a_step(watched):
    for _ in range(2):
        run = watched.record(PARQUET)
    assert [step.name for step in run.steps] == ["write refunds.parquet"]
    assert run.replay().verdict == "equivalent"
    watched.edit("[5]", "[9000]")
    assert watched.diverged(run).effect == "write refunds.parquet"
    watched.edit("pyarrow.parquet.write_table", "(lambda *_: None)")
    assert "without asking for write refunds.parquet" in watched.diverged(run).reason


def test_what_tools_and_other_processes_write_is_not_taken_for_native_code(watched):
    (watched / "theirs.db").write_bytes(b"private\0")
    run = watched.record("""
        import lmdb, sqlite3, subprocess, tine
        @tine.tool
        def remember():
            global store
            store = lmdb.open("store")
        remember()
        subprocess.run("echo more >> theirs.db", shell=True)
        with sqlite3.connect("own.db") as db: db.execute("create table notes(n)")
    """)
    watched.exact(run)
    assert b"private\0" not in watched.stored()


def test_a_run_in_which_an_unknown_store_wrote_is_not_resumed(watched):
    run = watched.record(LMDB.replace("PATH", '"store"') + "    os.kill(os.getpid(), 9)", exit_code=-9)
    with pytest.raises(RefusedError, match="native code wrote files"):
        run.resume()
