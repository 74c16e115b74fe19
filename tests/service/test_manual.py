import shutil
from pathlib import Path

from tests import manual
from tests.project import needs


def test_the_worked_example(project, serve, runs, laptop, monkeypatch):
    needs(shutil.which("curl"), "curl is not installed")
    source = shutil.copy(manual.DOCS / "examples/support_service.py", ".")
    assert manual.blocks("production.md", "python")[0] in Path(source).read_text()
    requests, on_the_server, on_a_laptop = manual.blocks("production.md", "console")
    with manual.set_up():
        with serve("uvicorn", "support_service:app", "--workers", "2") as client:
            monkeypatch.setenv("SERVICE", str(client.base_url))
            client.get("/health")
            manual.type_in(requests)
            runs(2)
        manual.type_in(on_the_server)
    laptop()
    manual.type_in(on_a_laptop)
    assert not (project / "chat.db").exists()
