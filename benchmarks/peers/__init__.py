"""The workload under each peer. Each module is a program, whose first argument is the folder for its files."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from benchmarks.measuring import Cost, TooSlow, disk_bytes, run

OPENTINE = "opentine[zstd]==0.12.1"
RETRACE = "retracesoftware==0.2.30"
LIMIT = 20  # seconds for a peer to take the workload once


class Result(NamedTuple):
    cost: Cost
    disk: int
    told: dict  # the seconds that the program timed by itself


def programs_of(peer, *others):
    """Installs a peer in an environment of its own: opentine's command is also `tine`, and Retrace hooks Python."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    name = re.sub(r"[^\w.]+", "-", peer)
    home = cache / "tine-benchmarks" / f"{name}-{sys.implementation.cache_tag}"
    if not (home / "ready").exists():
        subprocess.run([sys.executable, "-m", "venv", "--clear", home], check=True)
        subprocess.run([home / "bin/pip", "install", "--quiet", peer, *others], check=True)
        (home / "ready").touch()
    return home / "bin"


def command(name, folder, *arguments, python=sys.executable):
    root = Path(__file__).parents[2]
    return ["env", f"PYTHONPATH={root}", python, "-m", f"benchmarks.peers.{name}", folder, *map(str, arguments)]


def attempt(name, folder, *arguments, python=sys.executable):
    """None if it is over the limit."""
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    try:
        cost, output = run(command(name, folder, *arguments, python=python), LIMIT)
    except TooSlow:
        shutil.rmtree(folder)
        return None
    last = output.splitlines()[-1] if output else b""
    return Result(cost, disk_bytes(folder), json.loads(last) if last.startswith(b"{") else {})
