"""CPython's own tests of the modules that tine patches. What passes without the recorder must pass under it."""

import importlib.util
import json
import subprocess
import sys

import pytest

from tests.project import needs

MODULES = ("sqlite3", "subprocess", "datetime", "random", "pathlib", "shutil", "tempfile", "httplib", "urllib")

RUNNER = """
    import unittest
    from test import support
    support.use_resources, support.verbose = [], 0
    suite = unittest.defaultTestLoader.loadTestsFromName("test.test_" + sys.argv[1])
    result = unittest.TestResult()
    suite.run(result)
    failed = {getattr(test, "test_case", test).id(): trace for test, trace in result.failures + result.errors}
    with open(sys.argv[2], "w") as file: json.dump({"ran": result.testsRun - len(result.skipped), "failed": failed}, file)
"""

# docs/limits.md names each of these differences.
KNOWN = {
    "test_database_keyword": "A connection's type is a subclass of sqlite3.Connection.",
    "test_blocksize_request": "A request is sent in one piece.",
    "test_manual_content_length": "A request that is never finished is never sent.",
    "test_explicit_headers": "A request that is never finished is never sent.",
}


def outcome(project, module, *command):
    report = project.folder.parent / "report.json"
    done = subprocess.run(
        [*command, sys.executable, "agent.py", module, report], capture_output=True, stdin=subprocess.DEVNULL
    )
    assert done.returncode == 0, done.stderr[-3000:]
    return json.loads(report.read_text())


@pytest.mark.timeout(900)
@pytest.mark.parametrize("module", MODULES)
def test_cpythons_tests_pass_under_the_recorder(project, module, record_property):
    needs(importlib.util.find_spec("test.test_pathlib"), "this Python has no test package")
    project.write(RUNNER)
    plain, recorded = outcome(project, module), outcome(project, module, "tine", "record", "--")
    only_recorded = {name: trace for name, trace in recorded["failed"].items() if name not in plain["failed"]}
    record_property("counts", [plain["ran"], len(plain["failed"]), len(only_recorded)])
    assert recorded["ran"] == plain["ran"] > len(plain["failed"]) * 10
    assert not {name: trace for name, trace in only_recorded.items() if name.rpartition(".")[2] not in KNOWN}
