"""Temporary files. Writing one is no step, so its content counts wherever it goes from there.

It may be renamed into place, left behind in the program's folders, or named to a tool or a child process.
"""

import json
import os
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

from msgspec.structs import replace

from tine.engine import frames, lanes
from tine.engine.files.base import FileSystem, identified, is_within, lineage
from tine.engine.session import Session
from tine.objects.exchange import Headers, Request
from tine.objects.ids import Id


@dataclass
class _Written:
    """A temporary file or folder that the program made itself."""

    lane: str
    permissions: Headers
    is_own: bool  # No library made it.
    # It is taken once after each write. A tool may change the file later, and a replay would not see that.
    fingerprint: Id | None = None


class TemporaryFiles:
    def __init__(self, files: FileSystem) -> None:
        self._files = files
        self._roots: set[str] = set()
        self._may_stay: list[str] = []
        self._written: dict[str, _Written] = {}

    def add(self, path: str) -> None:
        """Note a file or a folder that `tempfile` is about to make."""
        is_new = not self._files.is_scratch(path)
        if is_new and os.path.dirname(path) != sys.modules["tempfile"].tempdir:
            self._may_stay.append(path)
        self._roots.add(path)
        self._files.add_scratch(path, is_new=is_new)

    def root_of(self, path: str) -> str | None:
        return min(self._roots.intersection(lineage(path)), key=len, default=None)

    def opened(self, session: Session, path: str, permissions: Headers) -> None:
        if not (session.has_first_rules or self._roots.isdisjoint(lineage(path))):
            is_own = not frames.libraries_at_work()
            self._written[path] = _Written(session.lane.name, self.permissions(path) or permissions, is_own)

    def changed(self, path: str, permissions: Headers = ()) -> None:
        if written := self._written.get(path):
            written.fingerprint = written.fingerprint if permissions else None
            written.permissions = permissions or written.permissions

    def permissions(self, path: str) -> Headers:
        return self._written[path].permissions if path in self._written else ()

    def removed(self, path: str) -> None:
        self._written.pop(path, None)

    def moved(self, old: str, new: str) -> dict[str, Headers]:
        """Return the new path and the permissions of each file that the program wrote at or below `old`."""
        below = sorted(path for path in self._written if is_within(path, old))
        moved = {new + path.removeprefix(old): self._written.pop(path) for path in below}
        if not self._roots.isdisjoint(lineage(new)):
            self._written |= moved
        return {path: written.permissions for path, written in moved.items()}

    def handed_on(self, session: Session, request: Request, body: bytes) -> Request:
        """Add the fingerprint of each file that the body names. Its lane's other files in that folder count too.

        A child process may learn a name in any way, so for it all count that the program's own code wrote in its lane.
        """
        if not self._written:
            return request
        headers = list(request.headers)
        with session.locked():
            text = f"{body.decode(errors='replace')} {self._files.as_seen(os.getcwd())}"
            for path, written in sorted(self._written.items(), key=lambda pair: os.path.basename(pair[0])):
                root = min(self._roots.intersection(lineage(path)), key=len)
                start = len(os.path.dirname(root).rstrip(os.sep)) + 1
                names = [json.dumps(part[start:])[1:-1] for part in lineage(path) if is_within(part, root)]
                is_of_lane = written.lane == session.lane.name
                is_named = names[-1] in text and (is_of_lane or _names_one(text, names))
                if is_named or (is_of_lane and written.is_own and request.method == "run"):
                    written.fingerprint = written.fingerprint or self._fingerprint(path)
                    headers.append(("file", f"{path[start:]} {written.fingerprint}"))
                    headers += [(name, f"{path[start:]} {value}") for name, value in written.permissions]
        return replace(request, headers=sorted(headers))

    def left_behind(self) -> Iterator[tuple[str, str]]:
        """Yield each file that stays outside the temporary folder, and a path for it that has no random part."""
        for root in self._may_stay:
            with lanes.suppress_capture():
                place = self._files.for_reading(root)
                below = (os.path.join(folder, name) for folder, _, names in os.walk(place) for name in names)
                rests = [""] if os.path.isfile(place) else sorted(path.removeprefix(place) for path in below)
            for rest in rests:
                yield root + rest, os.path.join(os.path.dirname(root), "(temporary)") + rest

    def _fingerprint(self, path: str) -> Id | None:
        with suppress(OSError):
            return self._files.fingerprint(path, self._files.without_folders(identified(self._files.for_reading(path))))
        return None


def _names_one(text: str, names: list[str]) -> bool:
    return any(re.search(re.escape(name) + r"/?(?![\w./-])", text) for name in names)
