import re
import shutil
import subprocess
from pathlib import Path

import pytest

import tine
from tine.cli import tine as command_line

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]


def test_compare_models(project, support):
    example = ["python", ROOT / "docs/examples/compare_models.py", "HEAD", "other"]
    printed = subprocess.run(example, capture_output=True, text=True, check=True).stdout
    assert printed.startswith("recorded: exact\nother: 6 cached, 1 live\n  stdout: ")


def test_the_librarys_first_example_and_the_settings(project, support):
    first = re.search("```python\n(.*?)```", (ROOT / "docs/library.md").read_text(), re.DOTALL)[1]
    subprocess.run(["python", "-c", first.replace("candidate", "gpt-4o-mini")], check=True)
    (project / "tine.toml").write_text(
        re.search("```toml\n(.*?)```", (ROOT / "docs/settings.md").read_text(), re.DOTALL)[1]
    )
    assert project.json("record", "python", "-c", "pass")["app"] == "support"


@pytest.mark.parametrize(("page", "steps"), [("capture.md", ["cart"]), ("production.md", [])])
def test_examples_in_the_text_run(project, page, steps):
    blocks = re.findall("```python\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)
    run = project.record("\n".join(block for block in blocks if "add_middleware" not in block))
    assert [step.name for step in run.steps] == steps
    project.exact(run)


def test_the_tutorial(project):
    shutil.copy(ROOT / "docs/examples/support_agent.py", "agent.py")
    for line in "".join(re.findall("```sh\n(.*?)```", (ROOT / "docs/tutorial.md").read_text(), re.DOTALL)).splitlines():
        done = subprocess.run(line, shell=True, capture_output=True, text=True)
        assert done.returncode == line.endswith("exits with 1"), line + done.stdout + done.stderr
    assert len((project / "ledger.txt").read_text().splitlines()) == 1


def test_the_native_agents_example_and_the_experiments(project):
    agent, experiments = (
        re.search("```python\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)[1]
        for page in ("agents.md", "experiments.md")
    )
    code = agent + 'runs = [run := result.run]; tine.promote(run, "golden")\n' + experiments
    project.write(code)
    subprocess.run(["python", "agent.py"], check=True)
    assert project.stage.seen("model")[3].path == "/v1/messages"


def test_links_lead_somewhere():
    for page in PAGES:
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            text = (page.parent / target if target else page).read_text()
            assert not anchor or anchor in [title.lower().replace(" ", "-") for title in re.findall("#+ (.*)", text)]


def test_every_command_and_public_name_is_documented():
    commands, library = ((ROOT / "docs" / name).read_text() for name in ("commands.md", "library.md"))
    assert [name for name in command_line.commands if f"`{name}" not in commands] == []
    assert [name for name in tine.__all__ if name not in library + "__version__" or not getattr(tine, name)] == []
