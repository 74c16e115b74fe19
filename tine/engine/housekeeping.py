"""What a library does for itself: its caches, its key files and the set-up of its schema. None of it is a step.

Only a stated rule makes something housekeeping: the user's `ignore`, or a library's write to one of the folders below.
A replay does it in scratch space. If it does something else than the recording did, the replay is only equivalent.
"""

import os
import sys
import zlib
from collections import Counter
from collections.abc import Callable, Iterator
from fnmatch import fnmatchcase
from typing import Any

from tine.engine import frames, values
from tine.engine.engine import Engine
from tine.engine.events import HOUSEKEEPING_DIFFERS, Doubted, Stopped
from tine.engine.reads import Order
from tine.objects.ids import blob_id
from tine.objects.model import FIRST_RULES

_CACHES = ("~/.cache", "$XDG_CACHE_HOME", "~/Library/Caches")
_FOLDERS = {"a library's cache": _CACHES, "a library's settings": ("~/.config", "$XDG_CONFIG_HOME")}
# These keep no database of their own, so one that only they have opened is the program's.
_DATABASE_TOOLKITS = {"aiosqlite", "dataset", "django", "peewee", "pony", "sqlalchemy", "sqlite_utils", "sqlmodel"}
# These libraries keep their own files elsewhere.
_PRESETS = {
    "crewai": ("~/.local/share", "$XDG_DATA_HOME", "~/Library/Application Support", "~/.crewai"),
    "dspy": ("~/.dspy_cache",),
}
# These keep what they download elsewhere.
_DOWNLOADS = {
    "aider": ("~/.aider/caches",),
    "tiktoken": ("$TMPDIR/data-gym-cache", "$TIKTOKEN_CACHE_DIR", "$DATA_GYM_CACHE_DIR"),
}


class Housekeeping:
    def __init__(self, engine: Engine, name: Callable[[str], str]) -> None:
        self._engine, self._name = engine, name
        self._checksum = self._index_checksum = 0
        self._look_ups: Counter[str] = Counter()
        for key, id_ in engine.recorded.looked_up.items():  # A rerun's own replay needs them too.
            engine.recorder.describe("looked_up", id_, key)

    def covers(self, path: str) -> bool:
        """Return whether a change that the calling code makes to this path is housekeeping, and list it if so."""
        if self._engine.rules == FIRST_RULES:
            return False
        for pattern in self._engine.declared.ignore:
            place = frames.absolute(pattern, self._engine.folder)
            if fnmatchcase(path, place) or fnmatchcase(path, f"{place}/*"):
                return self.listed(pattern, "ignored in the settings")
        if not path.startswith(self._engine.folder + os.sep) or self._engine.folder == os.path.expanduser("~"):
            libraries = list(frames.libraries_at_work())
            if libraries and path.endswith(".lock") and os.path.dirname(path) == _temporary_folder():
                return self.listed("*.lock in the temporary folder", "a library's locks")
            for folder, why in _folders(libraries):
                if path.startswith(folder + os.sep):
                    top = path.removeprefix(folder + os.sep).partition(os.sep)[0]
                    return self.listed(self._name(os.path.join(folder, top)), why)
        return False

    def listed(self, what: str, why: str) -> bool:
        self._engine.recorder.describe("housekeeping", why, what)
        return True

    def did(self, *description: bytes) -> None:
        """Count in something that was done. The order makes no difference."""
        self._checksum += zlib.crc32(b" ".join(description))

    def made_index(self, sql: bytes) -> None:
        """An index is part of the user's database, so only the order in which they are made may differ."""
        self._index_checksum += zlib.crc32(sql)

    def compare(self) -> None:
        engine = self._engine
        with engine.locked():
            if self._differs("housekeeping", self._checksum):
                engine.uncompared(HOUSEKEEPING_DIFFERS)
            if self._differs("indexes", self._index_checksum) and engine.is_strict:
                engine.recorder.append(Doubted(Stopped("diverged", "the code makes other indexes than the recording")))

    def _differs(self, kind: str, checksum: int) -> bool:
        """Record a checksum, and return whether the run that is played back has another. It holds none for 0."""
        order = Order(self._engine.reads, (self._engine.main.name, frames.OWN, f"order {kind}"))
        recorded = order.expected() or 0
        if checksum:
            order.happened(checksum)
        return checksum != recorded

    def look_up(
        self, question: Any, real: Callable[[], Any], *, keep: Callable[[Any], bool], is_constant: bool = False
    ) -> Any:
        """Return the recorded answer to a question, or else the real one. That is recorded if `keep` says so.

        With `is_constant` one answer serves, however often the question is asked.
        """
        with self._engine.locked():
            asked = blob_id(values.Encoder(compared=True).dumps(question))[:32]
            self._look_ups[asked] += 1
            key = f"{asked} {1 if is_constant else self._look_ups[asked]}"
            if key in self._engine.recorded.looked_up:
                return values.loads(self._engine.playback.source.blob(self._engine.recorded.looked_up[key]))
        answer = real()
        with self._engine.locked():
            data = (encoder := values.Encoder()).dumps(answer)
            if keep(answer) and not encoder.unstorable:
                scrubbed = self._engine.credentials.body((), data, search_fields=True)
                self._engine.recorder.describe("looked_up", self._engine.recorder.blob(scrubbed), key)
        return answer


def _temporary_folder() -> str:
    """`tempfile.gettempdir` would write a file to find it, and change what the program later finds."""
    return getattr(sys.modules.get("tempfile"), "tempdir", None) or os.environ.get("TMPDIR", "/tmp")


def movable_folders() -> dict[str, str]:
    """Return the folders that each machine may put elsewhere, by the variable that does so."""
    usual = {"XDG_CACHE_HOME": "~/.cache", "XDG_CONFIG_HOME": "~/.config"}
    found = {f"${name}": os.environ.get(name) or os.path.expanduser(place) for name, place in usual.items()}
    return {name: os.path.normpath(place) for name, place in (found | {"$TMPDIR": _temporary_folder()}).items()}


def is_in_a_cache(path: str, libraries: list[str]) -> bool:
    places = [*_CACHES, *(place for name in libraries for place in _DOWNLOADS.get(name, ()))]
    return bool(libraries) and any(path.startswith(_expanded(place) + os.sep) for place in places)


def is_in_a_preset(path: str, libraries: list[str]) -> bool:
    return any(path.startswith(_expanded(place) + os.sep) for name in libraries for place in _PRESETS.get(name, ()))


def _expanded(place: str) -> str:
    return os.path.normpath(os.path.expandvars(os.path.expanduser(place.replace("$TMPDIR", _temporary_folder()))))


def _folders(libraries: list[str]) -> Iterator[tuple[str, str]]:
    places = [(place, why) for why, each in _FOLDERS.items() for place in each]
    if _DATABASE_TOOLKITS.issuperset(libraries):
        places = []
    places += [(place, f"{name}'s own files") for name in libraries for place in _PRESETS.get(name, ())]
    places += [(place, f"{name}'s downloads") for name in libraries for place in _DOWNLOADS.get(name, ())]
    for place, why in places:
        yield _expanded(place), why
    for name in libraries:
        for place in getattr(sys.modules.get(name), "__path__", ()):
            yield place, f"{name}'s own files"
