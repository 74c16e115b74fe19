"""Confines a harness that puts its tools in a sandbox of its own, as Codex does with bubblewrap.

That sandbox mounts, and Landlock forbids every mount once it guards files. So here the files are guarded by mounts
too: all are read-only but the scratch folder, and /tmp is an overlay. Landlock still guards the network.
"""

import os
import re
import subprocess
from contextlib import suppress
from functools import partial
from pathlib import Path

from tine import mounts, sandbox

TMP = "/tmp"

_SAYS_SO = re.compile(rb"`sandbox_mode` is `(read-only|workspace-write)`")
_DEVICES = (*sandbox.DEVICES, "/dev/full", "/dev/random", "/dev/urandom")
# Root could change the machine through these, whatever its capabilities.
_KERNEL_SETTINGS = tuple(f"/proc/{name}" for name in ("sys", "sysrq-trigger", "irq", "bus", "fs", "acpi", "scsi"))


def has_own_sandbox(request_body: bytes) -> bool:
    return _SAYS_SO.search(request_body) is not None


def is_possible(scratch: Path) -> bool:
    with suppress(OSError, subprocess.SubprocessError):
        return subprocess.call(["/bin/sh", "-c", ":"], preexec_fn=partial(guard_files, scratch)) == 0
    return False


def guard_files(scratch: Path) -> None:
    """Call this in the child, before it starts the harness."""
    folder, layers = os.getcwd(), scratch / "layers"
    mounts.enter_user_namespace()
    real_scratch = os.open(scratch, os.O_PATH)
    layers.mkdir(exist_ok=True)
    mounts.in_memory(layers)
    mounts.overlay(TMP, TMP, layers)
    mounts.bind(f"/proc/self/fd/{real_scratch}", str(scratch))
    os.close(real_scratch)
    devices = list(filter(os.path.exists, _DEVICES))
    for path in [*devices, *filter(os.path.exists, _KERNEL_SETTINGS if os.geteuid() == 0 else ())]:
        mounts.bind(path, path)
    mounts.restrict(os.sep, add=mounts.READ_ONLY | mounts.NO_DEVICES, below=True)
    for path in (TMP, str(scratch), "/proc", "/dev/shm"):
        mounts.restrict(path, lift=mounts.READ_ONLY)
    for path in set(devices) - {"/dev/shm"}:
        mounts.restrict(path, lift=mounts.NO_DEVICES)
    mounts.enter_user_namespace()  # From a second one, the harness cannot lift any of this.
    os.chdir(folder)
