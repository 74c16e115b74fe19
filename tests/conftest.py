import os
import shutil
import signal
import sys
from pathlib import Path

import pytest

pytest.register_assert_rewrite("tests.manual", "tests.project")

from tests import time_limit  # noqa: E402
from tests.project import Project  # noqa: E402
from tests.stage import Stage  # noqa: E402


def pytest_addoption(parser):
    parser.addoption("--long", action="store_true", help="Run tests/reliability at full length.")


def pytest_configure(config):
    config.pluginmanager.register(time_limit)
    # A shell starts a background job with SIGINT ignored, which each program that a test interrupts would inherit.
    if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture
def stage():
    stage = Stage()
    yield stage
    stage.close()


@pytest.fixture
def project(tmp_path, stage, monkeypatch):
    """The environment is emptied, so that no real key or proxy can reach an agent."""
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    for name in [name for name in os.environ if not name.startswith("PYTEST")]:
        monkeypatch.delenv(name)
    for name, value in (stage.env | {"PATH": path, "HOME": str(tmp_path), "LANG": "C.UTF-8"}).items():
        monkeypatch.setenv(name, value)
    folder = tmp_path / "project"
    (folder / ".tine").mkdir(parents=True)  # so that no store above the temporary folder is found
    monkeypatch.chdir(folder)
    return Project(folder, stage)


@pytest.fixture
def support(project):
    """A recorded run: 1 model, 2 and 3 parallel reads, 4 model, 5 a payment, 6 a file write, 7 model."""
    return project.record_agent("support.py")


@pytest.fixture
def move_elsewhere(project, monkeypatch):
    """Goes to another machine: the same files, and no store."""

    def move():
        folder = project.folder.with_name("elsewhere")
        shutil.copytree(project.folder, folder, ignore=shutil.ignore_patterns(".tine"))
        project.folder = folder
        monkeypatch.chdir(folder)

    return move
