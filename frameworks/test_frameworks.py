"""Each program in programs/ is recorded as a user would record it, and then replayed, changed and forked.

A program's header names its packages. Under `[tool.trial]` it may give the `answers` that the model is to make in
place of the usual refund. Its prompt says "patient", and it refunds once.
"""

import json
import os
import re
import shutil
import socket
import tomllib
from pathlib import Path
from uuid import uuid4

import pytest

from tests.stage import KEY
from tine.providers.base import Answer, ToolCall

HERE = Path(__file__).parent
PROGRAMS = sorted(HERE.glob("programs/*.py"))
REPLAYS = int(os.environ.get("TINE_TEST_REPLAYS", 3))
PASSING = {"exact", "equivalent"}
OFFLINE = {
    "AGNO_TELEMETRY": "false",
    "ANONYMIZED_TELEMETRY": "False",
    "AWS_EC2_METADATA_DISABLED": "true",
    "CREWAI_DISABLE_TELEMETRY": "true",
    "CREWAI_DISABLE_VERSION_CHECK": "true",
    "CREWAI_TRACING_ENABLED": "false",
    "HAYSTACK_TELEMETRY_ENABLED": "False",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "MEM0_TELEMETRY": "False",
}


def header_of(program):
    block = re.search(r"(?s)# /// script\n(.*?)# ///\n", program.read_text())[1]
    return tomllib.loads(re.sub(r"(?m)^# ?", "", block))


def documented():
    """Return the packages in each row of the manual's table, by program."""
    manual = (HERE.parent / "docs/frameworks.md").read_text()
    rows = re.findall(r"(?m)^\| \[.*\]\(\.\./frameworks/programs/(\w+)\.py\) \| (.*) \| .* \|$", manual)
    return dict(rows)


def following(answers):
    """Return a model that gives these answers in turn. Each is a text, or a tool's name and its arguments."""

    def next_move(model, messages, tools):
        answer = answers[min(next(turns), len(answers) - 1)]
        if isinstance(answer, str):
            return Answer(answer.replace("NONCE", uuid4().hex[:8]))
        name = re.search(rf"[\w-]*{answer[0]}[\w-]*", f"{tools} {answer[0]}")[0]  # A framework may add to the name.
        return Answer(tool_calls=[ToolCall(name, answer[1], f"call_{uuid4().hex[:10]}")])

    turns = iter(range(100))
    return next_move


def embed(handler, hit):
    texts = hit.json["input"] if isinstance(hit.json["input"], list) else [hit.json["input"]]
    vectors = [{"object": "embedding", "index": n, "embedding": [0.5] * 1536} for n in range(len(texts))]
    handler.reply({"data": vectors, "model": hit.json["model"], "usage": {"prompt_tokens": 9, "total_tokens": 9}})


@pytest.fixture
def installed():
    folder = os.environ.get("TINE_TEST_FRAMEWORKS")
    if not folder:
        pytest.skip("run .ci/frameworks")
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "these programs must not reach a network"
    return Path(folder)


def settle_in(project, monkeypatch, name):
    """Give the programs a home and a temporary folder that are empty."""
    for variable in ("HOME", "TMPDIR"):
        (folder := project.folder.with_name(f"{name}-{variable.lower()}")).mkdir()
        monkeypatch.setenv(variable, str(folder))


def test_the_manual_lists_each_program_with_its_versions():
    pins = {program.stem: ", ".join(header_of(program)["dependencies"]).replace("==", " ") for program in PROGRAMS}
    assert documented() == pins


@pytest.mark.parametrize("program", PROGRAMS, ids=lambda program: program.stem)
def test_program(program, installed, project, monkeypatch):
    trial, stage = header_of(program).get("tool", {}).get("trial", {}), project.stage
    stage.routes["/v1/embeddings"] = embed
    keys = dict.fromkeys(("GROQ_API_KEY", "MISTRAL_API_KEY"), KEY)
    for name, value in (OFFLINE | keys | {"OPENAI_API_BASE": f"{stage.url}/v1", "GROQ_BASE_URL": stage.url}).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("PATH", str(installed / program.stem / "bin"), prepend=os.pathsep)
    settle_in(project, monkeypatch, "first")
    shutil.copytree(installed / "tiktoken", Path(os.environ["TMPDIR"], "data-gym-cache"))
    shutil.copyfile(program, project / "agent.py")
    shutil.copyfile(HERE / "shop.py", project / "shop.py")

    def replay(*words, code=0):
        before, stage.hits = project.files(), []
        report = project.json("replay", *words, code=code)
        assert stage.hits == [] and project.files() == before
        return report

    def is_caught(old, new, file):
        project.edit(old, new, file)
        report = replay(run, code=1)
        project.edit(new, old, file)
        return report["verdict"] == "diverged" and new in json.dumps(report["divergence"]["diff"])

    def record():
        stage.hits = []
        if "answers" in trial:
            stage.next_move = following(trial["answers"])
        return project.json("record", "-o", "../run.tine", "--", "python", "agent.py")["run"]

    # A library's first run makes its folders and keys, and its next one finds them.
    record()
    assert replay()["verdict"] in PASSING
    for made in {*project.folder.iterdir()} - {project / name for name in (".tine", "agent.py", "shop.py")}:
        shutil.rmtree(made) if made.is_dir() else made.unlink()
    run = record()
    models = [step for step in project.json("show")["steps"] if step["kind"] == "model"]
    assert len(models) == len(stage.seen("model")) > 1 and all(step["usage"]["input_tokens"] for step in models)
    assert [hit.path for hit in stage.hits].count("/payments") == 1

    assert {replay()["verdict"] for _ in range(REPLAYS)} <= PASSING
    assert is_caught("patient", "brusque", "agent.py")
    assert is_caught("EUR", "GBP", "shop.py")

    if "answers" in trial:
        stage.next_move = following(trial["answers"][1:])
    before = project.files()
    project.tine("fork", run, "--at", models[1]["n"], "--model", "other")
    assert project.json("rerun")["status"] == "complete"
    assert [hit.json["model"] for hit in stage.seen("model")] == ["other"] * (len(models) - 1)
    assert "/payments" not in [hit.path for hit in stage.hits] and project.files() == before

    (checkout := project.folder.with_name("checkout")).mkdir()
    for name in ("agent.py", "shop.py"):
        shutil.copyfile(project / name, checkout / name)
    project.folder = checkout
    monkeypatch.chdir(checkout)
    settle_in(project, monkeypatch, "second")
    for name in [name for name in os.environ if name.endswith("_API_KEY")]:
        monkeypatch.delenv(name)
    assert replay("../run.tine", "--trust")["verdict"] in PASSING
