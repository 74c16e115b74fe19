"""Follows a page of the manual as a reader would, and holds what the page shows against what is printed."""

import re
import runpy
import subprocess
import threading
from contextlib import contextmanager
from http.server import ThreadingHTTPServer
from pathlib import Path

import pytest

DOCS = Path(__file__).parents[1] / "docs"

_BLOCK = re.compile(r"(?:as\s`([\w.]+)`:\n\n)?```(\w+)\n(.*?)```", re.DOTALL)
# These differ between runs or machines: times, ids, durations, sizes, prices, ports, the sandbox and SDKs' lines.
_VARYING = re.compile(
    r"\d{4}-\d\d-\d\d[ T][\d:.+]+|(?<![0-9a-f])[0-9a-f]{8,}(-[0-9a-f]{4,})*|[-+]?[\d.,]+ (ms|s|kB|bytes)\b"
    r"|\$[\d.]+|127\.0\.0\.1:\d+|confined.*|in [\d.]+s|came through[^;]*|spent .*"
)


@contextmanager
def set_up():
    """Does what the tutorial's set-up does, on a free port."""
    model = runpy.run_path(DOCS / "examples/scripted_model.py")["ScriptedModel"]
    with ThreadingHTTPServer(("127.0.0.1", 0), model) as server, pytest.MonkeyPatch.context() as patch:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        patch.setenv("EXAMPLES", str(DOCS / "examples"))
        patch.setenv("OPENAI_BASE_URL", f"http://127.0.0.1:{server.server_port}/v1")
        try:
            yield
        finally:
            server.shutdown()


def blocks(page, language):
    return [text for _, kind, text in _BLOCK.findall((DOCS / page).read_text()) if kind == language]


def follow(page):
    """Saves each block that the page names as a file, and types each session."""
    for name, kind, text in _BLOCK.findall((DOCS / page).read_text()):
        if name:
            Path(name).write_text(text)
        elif kind == "console":
            type_in(text)


def type_in(session):
    """A page may leave lines out, and marks that with an ellipsis. Each line that it shows must be printed."""
    for entry in re.split(r"(?m)^\$ ", session)[1:]:
        command, *shown = entry.splitlines()
        streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        done = subprocess.run(command, shell=True, text=True, timeout=120, **streams)
        code = re.search(r"# exits with (\d+)$", command)
        assert done.returncode == (int(code[1]) if code else 0), f"{command}\n{done.stdout}"
        printed = {"", "…", *map(_steady, done.stdout.splitlines())}
        assert [line for line in shown if _steady(line) not in printed] == [], f"{command}\n{done.stdout}"


def _steady(line):
    """Of two workers' runs, either may be stored last and so become HEAD."""
    return " ".join(_VARYING.sub("_", line.replace("(HEAD)", "")).split())
