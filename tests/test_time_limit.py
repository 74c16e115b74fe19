"""No test can hang the suite."""

from pathlib import Path

HANGING = """
import subprocess, threading, pytest

@pytest.fixture
def endless():
    yield
    threading.Event().wait()

def test_child():
    with subprocess.Popen(["sh", "-c", "sleep 600; true"]) as child:
        child.wait()

def test_clean_up():
    try:
        threading.Event().wait()
    finally:
        threading.Event().wait()

def test_teardown_after_a_failure(endless):
    assert False
"""


def test_waits_that_follow_a_time_out_or_a_failure_end_too(project, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[1]))
    (project / "test_hanging.py").write_text(HANGING)
    # The children share pytest's output, so this returns only if they were killed.
    assert "3 failed, 1 error" in project.pytest("-p", "tests.time_limit", "--timeout=2", "-s", code=1)
