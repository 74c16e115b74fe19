"""What a recording notes and keeps of its code."""

import os
import re
import sys
from contextlib import suppress
from functools import cache, lru_cache
from pathlib import Path

from tine import git
from tine.capture import sources
from tine.engine import frames, lanes
from tine.engine.builder import RunBuilder
from tine.engine.engine import Engine
from tine.engine.files.base import MAX_CONTENT_BYTES, SMALL_FILE_BYTES, content_of, is_within
from tine.objects.ids import Id, blob_id
from tine.objects.model import Checkout
from tine.privacy.files import without_credentials
from tine.runtime.code.checkout import checkout_of, is_dotenv, used_files
from tine.store.journal import Journal

_MAX_BYTES_OF_A_RUN = 64 << 20
_MAX_FIRST_FILES = 128

_first_files: dict[str, bytes] = {}  # A service read these as it started, and a deploy may replace them.


@cache
def checkout_of_process(folder: str) -> Checkout | None:
    """A process goes on running the code that it started with, whatever is checked out later."""
    with lanes.suppress_capture():
        return checkout_of(Path(folder))


def note_start() -> None:
    """Look at a service's code as it starts, since a deploy may have replaced the files by its first run."""
    with suppress(OSError), lanes.suppress_capture():
        checkout_of_process(os.getcwd())
        sources.hash_loaded()


def close_and_keep(engine: Engine, journal: Journal) -> None:
    """Close a run, and then keep its code. By then all its credentials are known, and no step can change."""
    was_closed = engine.closed
    engine.close()
    if was_closed or not engine.plan.keep_code:
        return
    with lanes.suppress_capture():
        manifest = RunBuilder(journal).manifest
        imports = manifest.layout.imports if manifest.layout else ()
        project = [str(git.top(Path(engine.folder)) or engine.folder)]
        project += [frames.absolute(name, engine.folder) for name in imports]
        kept, room = {}, _MAX_BYTES_OF_A_RUN
        for name, hash_ in (manifest.code | used_files(manifest)).items():
            path = frames.absolute(name, engine.folder)
            if name in manifest.code or (any(is_within(path, folder) for folder in project) and not is_dotenv(name)):
                content = _as_it_was_read(path, hash_)
                if content is not None and len(content) <= room:
                    room -= len(content)
                    search = _searched_module if name in manifest.code else without_credentials
                    clean = search(path, engine.credentials.known.replaced(content))
                    kept[name] = engine.credentials.scrub(clean)
        for name, id_ in zip(kept, engine.recorder.blobs(*kept.values()), strict=True):
            engine.recorder.describe("kept", id_, name)
        for name, version in _packages_under_other_names(len(sys.modules)).items():
            engine.recorder.describe("packages", version, name)
        engine.recorder.flush()


_searched_module = lru_cache(maxsize=2048)(without_credentials)  # A service keeps the same ones with each run.


def _as_it_was_read(path: str, hash_: Id) -> bytes | None:
    loaded = sources.source_of(path) or _first_files.get(path)
    content = loaded if loaded is not None and blob_id(loaded) == hash_ else content_of(path, MAX_CONTENT_BYTES)
    if blob_id(content) != hash_:
        return None
    if content is not loaded and len(content) < SMALL_FILE_BYTES and len(_first_files) < _MAX_FIRST_FILES:
        _first_files[path] = content
    return content


@lru_cache(maxsize=1)
def _packages_under_other_names(module_count: int) -> dict[str, str]:
    """Find those such as PyYAML, which a matching environment needs too. It takes too long for every recording."""
    found = {}
    for folder in (Path(entry) for entry in reversed(sys.path) if str(entry).endswith("-packages")):
        for record in folder.glob("*.dist-info/RECORD"):
            name, _, version = record.parent.name.removesuffix(".dist-info").partition("-")
            with suppress(OSError):
                modules = re.findall(r"(?m)^(\w+(?:/\w+)??)(?:/__init__)?\.py,", record.read_text(errors="replace"))
                if any(module.replace("/", ".") in sys.modules for module in modules):
                    found[name.lower()] = version
    return found
