import re
import shutil
import subprocess
from pathlib import Path

DOCS = Path(__file__).parents[2] / "docs"


def test_the_worked_example(project):
    """Runs each `sh` line, and types each `console` session. The page shows some of the lines, in their order."""
    shutil.copy(DOCS / "examples/split_refund.py", "agent.py")
    blocks = re.findall("```(sh|console)\n(.*?)```", (DOCS / "debug.md").read_text(), re.DOTALL)
    assert {kind for kind, _ in blocks} == {"sh", "console"}
    for kind, block in blocks:
        lines = block.splitlines()
        for line in lines if kind == "sh" else ():
            done = subprocess.run(line, shell=True, capture_output=True, text=True, stdin=subprocess.DEVNULL)
            assert done.returncode == line.endswith("exits with 1"), line + done.stdout + done.stderr
        if kind == "console":
            typed = "".join(re.findall(r"\(Pdb\) (.*\n)", block))
            done = subprocess.run(lines[0].removeprefix("$ "), shell=True, input=typed, capture_output=True, text=True)
            shown = iter(done.stdout.replace(f"{project.folder}/", "").splitlines())
            assert [line for line in lines[1:] if line not in shown] == [], done.stdout + done.stderr
    assert (project / "ledger.txt").read_text() == "visa 1900\n"
