"""The files that a run carries, because another machine will lack them: downloads, and the shapes of settings.

A file that is only read is read live. The run's copy stands in only where that file is missing, so it hides no edit.
"""

import os
from collections.abc import Callable, Iterator

from tine.engine import frames
from tine.engine.engine import Engine
from tine.engine.housekeeping import is_in_a_cache, is_in_a_preset, movable_folders
from tine.objects.model import FIRST_RULES
from tine.privacy.credentials import Credentials
from tine.privacy.files import MAX_KEY_BYTES, may_hold_credentials, with_throwaway_key

_MAX_BYTES_OF_A_RUN = 16 << 20


class CarriedFiles:
    def __init__(self, engine: Engine, name: Callable[[str], str]) -> None:
        self._engine, self._name = engine, name
        self._room = _MAX_BYTES_OF_A_RUN
        self.standing_in: set[str] = set()

    def was_read(self, path: str, content: bytes) -> None:
        """Keep a file that the calling code reads, if it is of a kind that travels."""
        engine = self._engine
        if path in self.standing_in:
            engine.uncompared(f"{self._name(path)}, which is missing here, so the run's copy stood in")
        is_wanted = engine.rules != FIRST_RULES and not engine.is_strict and len(content) <= self._room
        if is_wanted and (copy := self._copy(path, content)):
            self._room -= len(copy)
            id_ = engine.recorder.blob(copy)
            for name in self._names(path):
                engine.recorder.describe("carried", id_, name)

    def missing(self) -> Iterator[tuple[str, bytes]]:
        """Yield the path and the content of each that this machine lacks. Live calls get no made-up settings."""
        engine = self._engine
        for name, id_ in engine.recorded.carried.items() if engine.plan.mode != "resume" else ():
            if not os.path.lexists(path := self.path(name)):
                content = engine.playback.source.blob(id_)
                if len(content) > MAX_KEY_BYTES:
                    yield path, content
                elif engine.is_strict:
                    yield path, with_throwaway_key(content)

    def path(self, name: str) -> str:
        """Return the path on this machine of a recorded name, which may begin with a variable."""
        folders, (top, _, rest) = movable_folders(), name.partition(os.sep)
        return os.path.join(folders[top], rest) if top in folders else frames.absolute(name, self._engine.folder)

    def _copy(self, path: str, content: bytes) -> bytes | None:
        credentials, libraries = self._engine.credentials, list(frames.libraries_at_work())
        name = self._name(path)
        is_of_project = not name.startswith(("~/", os.sep))
        is_cached = not is_of_project and is_in_a_cache(path, libraries)
        if len(content) > MAX_KEY_BYTES:
            # The run must learn nothing from this search, which a replay does not make.
            is_clean = is_cached and Credentials({}).file(path, content) == content == credentials.scrub(content)
            return content if is_clean else None
        if not (is_cached or may_hold_credentials(path)) or os.path.basename(path).startswith(".env"):
            return None
        if libraries and (is_in_a_preset(path, libraries) or _is_own_key(path, content)):
            return None
        is_of_library = is_cached or (libraries and name.startswith("~/."))
        # Any other file that is missing may be a change to the program, unless it is missing because it is secret.
        is_secret = (libraries or not is_of_project) and credentials.search_file(path, content) != content
        return credentials.shape(path, content) if is_of_library or is_secret else None

    def _names(self, path: str) -> set[str]:
        """A variable that a replay restores may hold the whole path, and a library may find it anew from a folder."""
        name = self._name(path)
        names = {path, name}
        for variable, folder in movable_folders().items():
            if path.startswith(folder + os.sep) and len(rest := path.removeprefix(folder)) <= len(name):
                names.add(variable + rest)
        return names


def _is_own_key(path: str, content: bytes) -> bool:
    """A library makes a key or an id of its own again, and could not use a placeholder for it."""
    return len(content.split()) == 1 and not (content.startswith(b"{") or path.endswith("token"))
