"""Which recordings can share a template, and what they have in common."""

import os
from collections.abc import Sequence
from functools import reduce
from typing import Any

from tine.engine.plan import Alike
from tine.engine.surroundings import PROCESS
from tine.objects.codec import encode
from tine.objects.common_bytes import common_items
from tine.objects.model import Manifest, RunRecord
from tine.objects.reads import Reads, decode_reads
from tine.runtime import environment
from tine.store.source import ObjectSource

# An engine takes nothing from these fields before the program asks for it. All others must be equal.
_MAY_DIFFER = {
    *("command", "launch", "arguments", "stdin_ended", "variables", "code", "files", "checkout", "layout", "before"),
    *("carried", "made", "found", "appended", "unsettled", "housekeeping", "packages", "python"),
}


def obstacle(manifest: Manifest, *, among_runs: bool) -> str:
    """Return what the record tells of why its program cannot be copied, if anything."""
    if manifest.native:
        return "native code writes its files"
    if PROCESS in manifest.surroundings.values():
        return "it shows its process id"
    if among_runs and manifest.warm:
        return "it is one of many runs of its process, and has its own background"
    return "it is redacted" if among_runs and manifest.redact else ""


def start_of(manifest: Manifest) -> bytes:
    """Return a value that is equal for the runs whose programs begin in the same way."""
    fields = [getattr(manifest, name) for name in manifest.__struct_fields__ if name not in _MAY_DIFFER]
    restored = environment.restored_environ(manifest).items() - os.environ.items()
    return encode([fields, program_of(manifest.launch), sorted(restored)])


def in_common(runs: Sequence[tuple[ObjectSource, RunRecord]]) -> Alike:
    manifests = [run.manifest for _, run in runs]
    first = manifests[0]
    fields = [n for n in first.__struct_fields__ if all(getattr(m, n) == getattr(first, n) for m in manifests)]
    words = min(common_items(first.launch, each.launch) for each in manifests)
    reads = reduce(_same_reads, (decode_reads(source.blob(run.reads)) for source, run in runs))
    restored = [_restored_files(each) for each in manifests]
    files = {key[1] for each in restored for key, _ in each.items() ^ restored[0].items()}
    return Alike(
        fields,
        0 if "launch" in fields else words,
        [(name, len(values)) for name, values in reads.items() if values],
        sorted(files),
    )


def program_of(launch: Sequence[str]) -> Sequence[str]:
    """Return a command without the arguments of its program. The template checks this guess."""
    if not (launch and os.path.basename(launch[0]).startswith("python")):
        return launch[:1]
    return launch[: next((n for n, word in enumerate(launch[1:], 2) if not word.startswith("-")), len(launch))]


def _same_reads(a: Reads, b: Reads) -> Reads:
    return {name: values[: common_items(values, b.get(name, []))] for name, values in a.items()}


def _restored_files(manifest: Manifest) -> dict[tuple[str, str], Any]:
    """Return what a replay puts in place before the program's first line, by its field and its name."""
    found = {(field, name): each for field in ("before", "carried") for name, each in getattr(manifest, field).items()}
    for field in ("made", "found"):
        found |= {(field, name[2:]): each for name, each in getattr(manifest, field).items() if name.startswith("0 ")}
    return found
