import re
import shutil
import subprocess
from pathlib import Path

import pytest

import tine
from tests import manual
from tests.project import needs
from tine.cli import tine as command_line

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]
JOBS = [
    *("tutorial.md", "replay.md", "diverged.md", "testing.md", "experiments.md", "audit.md"),
    *("actions.md", "sharing.md", "customers.md", "agents.md", "import.md"),
]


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


@pytest.mark.parametrize("page", JOBS)
def test_a_page_shows_what_its_commands_print(project, page):
    needs(shutil.which("curl") or page != "agents.md", "curl is not installed")
    with manual.set_up():
        manual.follow(page)
    ledger = project / "ledger.txt"
    assert not ledger.exists() or ledger.read_text() in ("T7 2900\n", "A1\nB2\n")  # Nothing was paid twice.


def test_the_readme_shows_what_its_commands_print(project):
    shutil.copy(ROOT / "docs/examples/support_agent.py", "agent.py")
    with manual.set_up():
        manual.follow("../README.md")
    assert (project / "ledger.txt").read_text() == "T7 2900\n"


def test_every_session_is_run():
    """The pages on debugging and on production have tests of their own."""
    with_sessions = {page.name for page in PAGES if "```console" in page.read_text()}
    assert with_sessions - {"viewer.md"} == {*JOBS, "README.md", "debug.md", "production.md"}


def test_the_experiments_in_python(project):
    agent, experiments = (manual.blocks(page, "python")[0] for page in ("agents.md", "experiments.md"))
    project.write(agent + 'runs = [run := result.run]; tine.promote(run, "golden")\n' + experiments)
    with manual.set_up():
        subprocess.run(["python", "agent.py"], check=True)


def test_every_column_has_a_heading():
    for page in PAGES:
        headings = re.findall(r"(?m)^ *(\|.*\|)\n *\| *:?-{3}", page.read_text())
        assert [row for row in headings if re.search(r"\|\s*\|", row)] == [], page.name


def test_links_lead_somewhere():
    for page in [*PAGES, ROOT / "CHANGELOG.md"]:
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            text = (page.parent / target if target else page).read_text()
            titles = [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in re.findall("#+ (.*)", text)]
            assert not anchor or anchor in titles, f"{page.name} links to {target}#{anchor}"


def test_every_command_and_public_name_is_documented():
    commands, library = ((ROOT / "docs" / name).read_text() for name in ("commands.md", "library.md"))
    assert [name for name in command_line.commands if f"`{name}" not in commands] == []
    assert [name for name in tine.__all__ if name not in library + "__version__" or not getattr(tine, name)] == []
