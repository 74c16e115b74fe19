"""python -m tests.store.golden.make FOLDER: records FOLDER/programs, and writes the files and the store beside it."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import tine
from tests.interop import samples
from tests.stage import Stage

WORK = Path("/tmp/tine-golden")  # a harness run names its folder, so this one says nothing of the machine


def make(folder: Path) -> None:
    stage, path = Stage(), f"{Path(sys.executable).parent}:/usr/bin:/bin"
    os.environ.clear()
    os.environ.update(stage.env, PATH=path, HOME=str(WORK), LANG="C.UTF-8", TZ="UTC", PYTHONDONTWRITEBYTECODE="1")
    os.chdir(shutil.copytree(folder / "programs", WORK / "project"))
    repo, runs = tine.open(".tine"), {}
    runs["harness"] = repo.record(["python", "harness.py"], proxy=True, name="harness")
    runs["recording"] = repo.record(["python", "support.py"], name="recording", app="support")
    runs["recording"].label(resolved=True)
    runs["fork"] = runs["recording"].fork(4, model="stern", name="fork")
    runs["rerun"] = runs["fork"].rerun(name="rerun")
    runs["signed"] = repo.record(["python", "support.py", "The lid is cracked."], name="signed")
    tine.keygen(WORK / "key")
    runs["signed"].sign(WORK / "key")
    repo.record(["python", "support.py", "It was a gift."], name="erased")
    repo.erase("erased", 2, reason="asked for")
    runs["erased"] = repo.get("erased")
    (WORK / "crash").touch()
    crashed = repo.record(["python", "crashing.py"])
    (WORK / "crash").unlink()
    runs["resumed"] = crashed.resume(name="resumed")
    runs["redacted"] = repo.record(["python", "crashing.py"], redact=["email"], name="redacted")
    runs["governed"] = repo.record(["python", "governed_refund.py"], name="governed")
    (WORK / "log.jsonl").write_text(samples.lines(samples.claude_code()))
    [runs["import"]] = repo.import_files(WORK / "log.jsonl", name="import").runs
    runs["workers"] = repo.record(["python", "pool.py"], name="workers")
    subprocess.run(["python", "desk.py"], check=True, env=os.environ | {"PYTHONHASHSEED": "1"})
    runs["request"] = repo.log(app="desk")[0]
    repo._store.write(lambda batch: batch.point(["request"], runs["request"].id, "named"))
    for name, run in runs.items():
        run.save(folder / f"{name}.tine")
    repo.gc()
    (folder / "store").mkdir()
    for name in ("data.mdb", "tine-format"):
        shutil.copyfile(repo.path / name, folder / "store" / name)
    shutil.copyfile(WORK / "key.pub", folder / "key.pub")
    facts = {
        name: {"run": run.id, "root": run.root, "status": run.status, "steps": len(run)} for name, run in runs.items()
    }
    (folder / "runs.json").write_text(json.dumps(facts, indent=1) + "\n")
    stage.close()
    shutil.rmtree(WORK)


if __name__ == "__main__":
    make(Path(sys.argv[1]).absolute())
