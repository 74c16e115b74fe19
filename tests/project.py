"""A user's folder, which is also the test's working folder."""

import json
import os
import shutil
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import pytest

import tine

EVERYTHING = bool(os.environ.get("TINE_TEST_EVERYTHING"))
AGENTS = Path(__file__).with_name("agents")
CORPUS = Path(__file__).resolve().parents[2] / "shared" / "corpus"
NODE_MODULES = os.environ.get("TINE_TEST_NODE_MODULES")

PRELUDE = """\
import json, os, sys, urllib.request
STAGE = os.environ["STAGE"]
def get(path, **headers):
    return urllib.request.urlopen(urllib.request.Request(STAGE + path, headers=headers)).read().decode()
def post(path, body, **headers):
    return urllib.request.urlopen(urllib.request.Request(STAGE + path, json.dumps(body).encode(), headers)).read().decode()
def ask(text, model="kind", **fields):
    body = {"model": model, "messages": [{"role": "user", "content": text}]} | fields
    return json.loads(post("/v1/chat/completions", body))["choices"][0]["message"]["content"]
"""
FIRST_LINE = PRELUDE.count("\n") + 1


class Project:
    def __init__(self, folder, stage):
        self.folder, self.stage = folder, stage

    def __truediv__(self, name):
        return self.folder / name

    @property
    def repo(self):
        return tine.open()

    def write(self, code, name="agent.py"):
        (self / name).write_text(PRELUDE + textwrap.dedent(code).lstrip("\n"))

    def edit(self, old, new, name="agent.py"):
        text = (self / name).read_text()
        assert old in text
        (self / name).write_text(text.replace(old, new))

    def record(self, code=None, *arguments, exit_code=0, **options):
        """Records `code`, or the agent that is there, and then forgets the requests that it made."""
        if code:
            self.write(code)
        with (self.folder.parent / "stdout").open("w") as output:
            run = self.repo.record([sys.executable, "agent.py", *arguments], output=output, **options)
        assert run.outcome.exit_code == exit_code, run.outcome.traceback
        self.recorded_hits, self.stage.hits = self.stage.hits, []
        return run

    def record_agent(self, name, *arguments):
        shutil.copyfile(AGENTS / name, self / "agent.py")
        return self.record(None, *arguments)

    def exact(self, run):
        """The standard check: the same root, with nothing sent and nothing changed."""
        before, self.stage.hits = self.files(), []
        replay = run.replay()
        assert (replay.verdict, replay.divergence, replay.refusal) == ("exact", None, None), str(
            replay.divergence or replay.refusal
        )
        assert replay.root == run.root
        assert self.stage.hits == [] and self.files() == before
        return replay

    def diverged(self, run):
        before, self.stage.hits = self.files(), []
        replay = run.replay()
        assert replay.verdict == "diverged", replay
        assert self.stage.hits == [] and self.files() == before
        return replay.divergence

    def left_by_a_kill(self):
        """A dying program may close its output before it lets go of its run."""
        deadline = time.monotonic() + 30
        while not (runs := self.repo.log()) and time.monotonic() < deadline:
            time.sleep(0.02)
        return runs

    def files(self):
        paths = (path for path in self.folder.rglob("*") if not {".tine", "__pycache__"} & set(path.parts))
        return {path: path.read_bytes() if path.is_file() else None for path in paths}

    def stored(self):
        """Every stored byte, as it is after decompression, and whatever else lies in the store's folder."""
        store = self.repo._store
        objects = [store.read(*found) for found in store.objects()]
        return b"\n".join(
            [
                *objects,
                *(file.read_bytes() for file in store.path.rglob("*") if file.is_file() and file.name != "lock.mdb"),
            ]
        )

    def tine(self, *words, code=0, **options):
        options = options if "input" in options else {"stdin": subprocess.DEVNULL} | options
        done = subprocess.run(["tine", *map(str, words)], capture_output=True, text=True, timeout=120, **options)
        assert done.returncode == code, done.stdout + done.stderr
        return done

    def pytest(self, *flags, code=0, **options):
        """Runs the project's own tests, and returns what pytest printed."""
        unwanted = [f"-pno:{name}" for name in ("cacheprovider", "langsmith_plugin", "huggingface_hub")]
        command = [sys.executable, "-m", "pytest", "-q", *unwanted, *flags]
        done = subprocess.run(command, capture_output=True, text=True, timeout=120, **options)
        assert done.returncode == code, done.stdout + done.stderr
        return done.stdout

    def json(self, verb, *words, code=0):
        return json.loads(self.tine(verb, "--json", *words, code=code).stdout)


def allows_mounts():
    return shutil.which("unshare") and not subprocess.call(["unshare", "-Urm", "true"])


def needs(available, reason):
    """Skips where something is absent, except in CI, which must provide it."""
    if not available:
        (pytest.fail if EVERYTHING else pytest.skip)(reason)
