"""`tine init`, the text form that git diffs, and the recipes for CI and for bisecting."""

import os
import re
import shutil
import subprocess
import tomllib
from pathlib import Path

import pytest
import yaml

import tine
from tests.project import needs

DOCS = Path(__file__).parents[2] / "docs"
AGENT = """
import datetime, time, uuid
from concurrent.futures import ThreadPoolExecutor
RULES = "You work for a shop that sells kettles and teapots. Be courteous to all who write. Never promise a date of delivery."
case = f"Case {uuid.uuid4()}, opened {datetime.datetime.now()} in {os.getcwd()}, at {time.time()}."
messages = [{"role": "system", "content": RULES}, {"role": "user", "content": case}]
for question in ("Is order 7d9f3c1e-52ab-4c0d-9e11-0a6b8f24d357 late?", "Come at 2019-05-04T15:00."):
    messages.append({"role": "user", "content": question})
    answer = json.loads(post("/v1/chat/completions", {"model": "kind", "messages": messages}))
    messages.append(answer["choices"][0]["message"])
def fetch(n):
    time.sleep(0.2 * (str(n) == os.environ.get("LATE")))
    for m in range(2): get(f"/order?n={n}&m={m}")
with ThreadPoolExecutor(2) as pool: list(pool.map(fetch, range(2)))
post("/pay", {"cents": 1998, "key": uuid.uuid4().hex})
"""


def git(*words):
    return subprocess.run(["git", *words], check=True, capture_output=True, text=True).stdout


def commit(message="Change"):
    git("add", "-A")
    git("commit", "-qm", message)
    return git("rev-parse", "HEAD").strip()


def changed_lines(diff):
    """The stage says something else each time, on purpose. Those lines are true changes, and are left out here."""
    lines = (line for line in diff.splitlines() if not re.search(r"Noted \(kind \d+\)$|nonce: ", line))
    return [line[0] + line[1:].strip() for line in lines if re.match(r"[+-](?![+-]{2} )", line)]


@pytest.fixture
def repository(project, monkeypatch):
    needs(shutil.which("git"), "needs git")
    (config := project.folder.parent / "gitconfig").write_text("[user]\nname = Dana\nemail = dana@example.org\n")
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", str(config))
    git("init", "-q", "-b", "main")
    return project


def test_init_is_safe_to_run_twice_and_outside_git(project, request):
    done = project.json("init")
    assert done["written"] == ["tine.toml", ".gitignore", ".gitattributes"] and "after `git init`" in done["notes"][0]
    assert tomllib.loads((project / "tine.toml").read_text()) == {"strict": True}
    request.getfixturevalue("repository")
    assert project.json("init") == {"written": [".git/config"], "notes": []}
    files = project.files()
    assert project.json("init")["written"] == [] and project.files() == files
    tine.promote(project.record("pass"), "golden", name="one")
    commit()
    assert git("ls-files").split() == [".gitattributes", ".gitignore", "agent.py", "golden/one.tine", "tine.toml"]


@pytest.mark.parametrize(
    ("name", "before", "after"),
    [
        (".gitignore", "# ours\r\nbuild", "# ours\r\nbuild\r\n.tine/\r\n"),
        (".gitignore", "/.tine\n", "/.tine\n"),
        (".gitignore", "caf\udce9\n", "caf\udce9\n.tine/\n"),
        (".gitattributes", "* text=auto", "* text=auto\n*.tine -text diff=tine\n"),
        ("tine.toml", "# Ours\r\n\r\n[stubs]\r\nx = 1", "# Ours\r\n\r\nstrict = true\r\n[stubs]\r\nx = 1"),
        ("tine.toml", '\ufeff# The name\napp = "a"', '\ufeffstrict = true\n# The name\napp = "a"'),
        ("tine.toml", "strict = false # not yet", "strict = false # not yet"),
        ("tine.toml", "[tool.tine]", "[tool.tine]\nstrict = true\n"),
        ("pyproject.toml", "[a]\r\n[tool.tine] # x\r\n[b]", "[a]\r\n[tool.tine] # x\r\nstrict = true\r\n[b]"),
        (
            "pyproject.toml",
            'a = """\n[tool.tine]\n"""\n[tool.tine]\n',
            'a = """\n[tool.tine]\n"""\n[tool.tine]\nstrict = true\n',
        ),
        ("pyproject.toml", '[tool]\ntine.app = "a"\n', '[tool]\ntine.strict = true\ntine.app = "a"\n'),
        ("pyproject.toml", '[tool]\ntine = { app = "a" }', '[tool]\ntine = { strict = true, app = "a" }'),
        ("pyproject.toml", "[tool.mypy]\nstrict = true\n", "[tool.mypy]\nstrict = true\n"),
    ],
)
def test_init_keeps_what_a_file_holds(project, name, before, after):
    (project / name).write_bytes(before.encode(errors="surrogateescape"))
    for _ in range(2):
        tine.init()
        assert (project / name).read_bytes().decode(errors="surrogateescape") == after
    assert (project / "tine.toml").exists() == (name != "pyproject.toml" or before == after)


def test_init_finds_the_settings_above_and_in_a_subtable(project, monkeypatch):
    (project / "pyproject.toml").write_text("[tool.tine.stubs]\nx = 1\n")
    (project / "inner").mkdir()
    monkeypatch.chdir("inner")
    assert tine.init().written[0] == Path("../pyproject.toml")
    assert tomllib.loads((project / "pyproject.toml").read_text())["tool"]["tine"] == {
        "strict": True,
        "stubs": {"x": 1},
    }


def test_init_writes_nothing_beside_broken_settings_and_leaves_a_users_driver(repository):
    (repository / "tine.toml").write_text("[")
    assert "not valid TOML" in repository.tine("init", code=2).stderr and not (repository / ".gitignore").exists()
    (repository / "tine.toml").unlink()
    git("config", "diff.tine.textconv", "uv run tine textconv")
    assert "stays as it is" in repository.tine("init").stdout
    assert git("config", "diff.tine.textconv") == "uv run tine textconv\n"


def test_git_shows_only_what_changed(repository, monkeypatch):
    def diff():
        repository.record().save("run.tine")
        return changed_lines(git("diff", "run.tine"))

    tine.init()
    monkeypatch.setenv("LATE", "0")
    repository.record(AGENT).save("run.tine")
    commit()
    monkeypatch.setenv("LATE", "1")
    assert diff() == []
    repository.edit("RULES =", "\n\nRULES =")
    repository.edit("courteous", "curt")
    assert diff() == ["-Be courteous to all who write.", "+Be curt to all who write."]
    commit()
    for old, new in (("0a6b8f24d357", "0a6b8f24d358"), ("T15:00", "T16:00"), ("1998", "19989")):
        repository.edit(old, new)
    added = "\n".join(line for line in diff() if line.startswith("+"))
    assert all(new in added for new in ("d358 late?", "T16:00", "cents: 19989"))
    (repository / "run.tine").write_text("<<<<<<< ours")
    (repository / "click.py").write_text("raise SystemExit('git diff ran the checkout')")
    assert "+not a .tine file that this tine can read: 12 bytes" in git("diff", "run.tine")


def test_an_accepted_change_is_a_small_diff(repository):
    tine.init()
    tine.promote(repository.record(AGENT), "golden")
    commit()
    repository.edit("courteous", "polite")
    repository.tine("accept", "golden")
    assert changed_lines(git("diff", "golden")) == ["-Be courteous to all who write.", "+Be polite to all who write."]


def test_every_stored_recording_has_a_text():
    files = [*Path(__file__).parents[1].rglob("*.tine")]
    assert files and [file for file in files if file.is_file() and "\nend " not in tine.textconv(file)] == []


def test_the_workflow_for_github(repository, monkeypatch):
    """Each step that is a script runs as GitHub runs it, in a fresh clone. The packages are installed already."""
    [job] = yaml.safe_load((DOCS / "examples/github-actions.yml").read_text())["jobs"].values()
    steps = [step for step in job["steps"] if "run" in step and not step["run"].startswith("pip ")]

    def pull_request(name):
        clone, temporary = (repository.folder.parent / f"{name}-{part}" for part in ("clone", "temporary"))
        git("clone", "-q", ".", clone)
        temporary.mkdir()
        given = {"RUNNER_TEMP": temporary, "GITHUB_STEP_SUMMARY": temporary / "summary", "GITHUB_BASE_REF": "main"}
        codes = []
        for step in steps:
            if not any(codes) or step.get("if") == "always()":
                codes.append(subprocess.run(["bash", "-ec", step["run"]], cwd=clone, env=os.environ | given).returncode)
        return any(codes), (temporary / "summary").read_text()

    tine.init()
    tine.promote(repository.record('ask("Be warm")'), "golden", name="kettle")
    commit()
    git("checkout", "-qb", "change")
    repository.edit("warm", "brief")
    commit()
    failed, summary = pull_request("broken")
    assert failed and "golden/kettle.tine" in summary and "brief" in summary
    repository.tine("accept", "golden")
    commit()
    failed, summary = pull_request("accepted")
    assert not failed and {"-Be warm", "+Be brief"} <= set(changed_lines(summary))


def test_the_recipe_for_bisecting(repository):
    tine.init()
    tine.promote(repository.record('ask("Be warm")'), "golden")
    commit()
    git("tag", "v1.0")
    commits = []
    for n in range(6):
        (repository / "tine.toml").write_text("unknown = 1" if n == 2 else f"strict = true # {n}")
        if n == 4:
            repository.edit("warm", "cold")
        commits.append(commit())
    [recipe] = re.findall("```sh\n([^`]*git bisect run[^`]*)```", (DOCS / "testing.md").read_text())
    printed = subprocess.run(["bash", "-ec", recipe], check=True, capture_output=True, text=True).stdout
    assert re.search(f"{commits[4]} is the first '?bad'? commit", printed) and repository.stage.hits == []
    assert git("rev-parse", "HEAD").strip() == commits[-1]
