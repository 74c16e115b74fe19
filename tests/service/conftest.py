import os
import shutil
import socket
import subprocess
import time
from contextlib import contextmanager, suppress

import httpx
import pytest


@pytest.fixture
def serve(project):
    """Runs a real server on a socket of the test's, and gives a client of it."""

    @contextmanager
    def serving(server, app="agent:app", *options):
        with socket.create_server(("127.0.0.1", 0)) as listener:
            number, port = listener.fileno(), listener.getsockname()[1]
            address = ["--fd", str(number)] if server == "uvicorn" else ["--bind", f"fd://{number}"]
            process = subprocess.Popen([server, app, *address, *options], pass_fds=[number])
        try:
            limits = httpx.Limits(max_keepalive_connections=0)  # After an exception, uvicorn hangs up without notice.
            with httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=120, limits=limits) as client:
                yield client
        finally:
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(60)
            process.kill()
        project.recorded_hits, project.stage.hits = project.stage.hits, []

    return serving


@pytest.fixture
def laptop(project, monkeypatch):
    """Goes to a machine that has the given files and nothing else."""

    def move(*files):
        folder = project.folder.with_name("laptop")
        (folder / ".tine").mkdir(parents=True)
        for file in [
            *project.folder.glob("*.py"),
            *project.folder.glob("*.tine"),
            *map(project.folder.joinpath, files),
        ]:
            if file.is_file():
                shutil.copy(file, folder)
        for name in os.environ.keys() - {"PATH", "LANG", "PYTEST_CURRENT_TEST"}:
            monkeypatch.delenv(name)
        monkeypatch.setenv("HOME", str(folder))
        monkeypatch.chdir(folder)
        project.folder = folder

    return move


@pytest.fixture
def runs(project):
    """Waits until this many runs are sealed, and returns them with the oldest first."""

    def sealed(count):
        deadline = time.monotonic() + 60
        while len(found := project.repo.log()) < count and time.monotonic() < deadline:
            time.sleep(0.05)
        assert len(found) == count
        return found[::-1]

    return sealed
