import re
import shutil
import subprocess
from pathlib import Path

from tests.project import needs

DOCS = Path(__file__).parents[2] / "docs"


def follow(block):
    for line in block.splitlines():
        done = subprocess.run(line, shell=True, capture_output=True, text=True)
        assert done.returncode == line.endswith("exits with 1"), line + done.stdout + done.stderr


def blocks(page, language):
    return re.findall(f"```{language}\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)


def test_the_worked_example(project, serve, runs, laptop, monkeypatch):
    needs(shutil.which("curl"), "curl is not installed")
    source = shutil.copy(DOCS / "examples/support_service.py", ".")
    assert blocks("production.md", "python")[0] in Path(source).read_text()
    on_the_server, on_a_laptop = blocks("production.md", "sh")
    requests, commands = on_the_server.split("tine ", 1)
    with serve("uvicorn", "support_service:app", "--workers", "2") as client:
        monkeypatch.setenv("SERVICE", str(client.base_url))
        client.get("/health")
        follow(requests)
        runs(2)
    follow("tine " + commands)
    follow(*blocks("customers.md", "sh"))
    laptop()
    follow(on_a_laptop)
    assert project.stage.hits == [] and not (project / "chat.db").exists()
