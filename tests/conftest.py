import os
import shutil
import signal
import sys
from pathlib import Path

import pytest

pytest.register_assert_rewrite("tests.manual", "tests.project")

from tests import time_limit  # noqa: E402
from tests.project import EVERYTHING, Project  # noqa: E402
from tests.stage import Stage  # noqa: E402

# These take four fifths of the time. They run in CI, and whenever a path is given, as in `pytest tests`.
SLOW = """
    assistant debugger pytest_plugin reliability remotes service viewer web test_docs.py test_plugins.py test_release.py
    test_structure.py test_time_limit.py capture/test_changes.py capture/test_cpython.py capture/test_frameworks.py
    capture/test_grpc.py capture/test_http.py capture/test_mcp.py capture/test_native_stores.py capture/test_postgres.py
    capture/test_sleeping.py capture/test_uvloop.py capture/test_websockets.py capture/test_wire.py engine/test_order.py
    engine/test_translation.py experiments/test_changes.py experiments/test_datasets.py experiments/test_kept.py
    privacy/test_credentials.py providers/test_more_apis.py runtime/test_code.py runtime/test_elsewhere.py
    runtime/test_following.py runtime/test_harness.py runtime/test_production.py runtime/test_real_model.py
    runtime/test_resume.py runtime/test_templates.py runtime/test_workers.py store/test_gc.py
""".split()  # noqa: SIM905


def is_quick(config):
    return config.args_source == config.ArgsSource.TESTPATHS and not EVERYTHING


def pytest_ignore_collect(collection_path, config):
    return True if is_quick(config) and collection_path in [Path(__file__).parent / name for name in SLOW] else None


def pytest_terminal_summary(terminalreporter, config):
    if is_quick(config):
        terminalreporter.line("The slow tests were left out. `pytest tests` runs them too.")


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
