"""Finds a version of a run's file by its hash, so that no other version can pass for it."""

import difflib
import os
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from tine import git
from tine.engine import frames
from tine.engine.divergence import Changed, Divergence
from tine.engine.files.base import content_of
from tine.objects.codec import unescape_surrogates
from tine.objects.ids import Id, blob_id
from tine.objects.model import KEPT, Manifest, RunRecord
from tine.privacy import placeholders
from tine.privacy.credentials import PLACEHOLDER, Credentials
from tine.privacy.files import without_credentials
from tine.store.source import ObjectSource

_MAX_MODULES, _MAX_LINES, _MAX_BYTES = 10, 60, 1 << 20
_HIDDEN = re.compile(f"(?:{PLACEHOLDER}(?:-[a-p]{{8}})?)+|{placeholders.PLACEHOLDER.pattern}")


def in_commit(folder: Path, commit: str, within: str, names: Iterable[str]) -> dict[str, bytes]:
    """Return those of the named files that a commit has. The names are counted from its folder `within`."""
    top = git.top(folder)
    if not top:
        return {}
    paths = {os.path.relpath(frames.absolute(name, str(top / within)), top): name for name in names}
    wanted = [entry for entry in git.entries(folder, commit) if entry.path in paths]
    return {paths[entry.path]: content for entry, content in git.contents(folder, wanted)}


def commit_of(code: Mapping[str, Id], folder: Path, revision: str) -> dict[str, str | bool]:
    """Return a commit, and whether any of these modules is not as that has it."""
    top, commit = git.top(folder), git.commit(folder, revision)
    if not (top and commit):
        return {}
    found = in_commit(folder, commit, os.path.relpath(folder, top), code)
    return {"commit": commit, "dirty": {name: blob_id(content) for name, content in found.items()} != code}


def with_changed_lines(
    found: Divergence, source: ObjectSource, run: RunRecord, now: Manifest, folder: Path, working_folder: Path
) -> Divergence:
    """Add the lines to each changed module of which both versions are at hand. The replay ran in `folder`."""
    names = [change.name for change in found.changed if change.what == "code" and not change.detail][:_MAX_MODULES]
    checkout, committed = run.manifest.checkout, {}
    if names and checkout:
        committed = in_commit(working_folder, checkout.commit, unescape_surrogates(checkout.folder), names)

    def explained(change: Changed) -> Changed:
        if change.what != "code" or change.name not in names:
            return change
        name, new = change.name, _on_disk(change.name, folder)
        versions = committed.get(name, b""), _on_disk(name, working_folder)
        old = next((each for each in versions if blob_id(each) == run.manifest.code[name]), None)
        if (kept := run.links.get(KEPT + name)) and not source.is_erased(kept):
            old = source.blob(kept)
        if old is None or blob_id(new) != now.code[name]:
            return change
        credentials = Credentials(os.environ, run.manifest.secrets)
        old, new = (without_credentials(name, credentials.scrub(each)) for each in (old, new))
        return replace(change, lines=_changed_lines(old, new))

    return replace(found, changed=[*map(explained, found.changed)])


def _on_disk(name: str, folder: Path) -> bytes:
    with suppress(ValueError):
        path = frames.absolute(name, str(folder))
        return content_of(path, _MAX_BYTES) if os.path.isfile(path) else b""
    return b""


def _changed_lines(old: bytes, new: bytes) -> list[str]:
    before, after = (each.decode(errors="backslashreplace").splitlines() for each in (old, new))
    for line in filter(_HIDDEN.search, before):  # What the recording hid is no change, and must not be shown now.
        start, *_, end = _HIDDEN.split(line)
        after = [line if each.startswith(start) and each.endswith(end) and start + end else each for each in after]
    lines = list(difflib.unified_diff(before, after, n=1, lineterm=""))[2:]
    more = len(lines) - _MAX_LINES
    return lines[:_MAX_LINES] + ([f"@@ and {more} more lines @@"] if more > 0 else [])
