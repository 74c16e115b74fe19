"""What differs between machines and shows in requests: the working folder, the home folder, the host and the process.

A run keeps each such value that it was seen to use. A replay has other ones, and maps them one to one onto those.
"""

import json
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from urllib.parse import quote

from tine.objects.codec import escape_surrogates

FOLDER, HOME, HOST, PROCESS = "the working folder", "the home folder", "the host name", "the process id"
KINDS = (FOLDER, HOME, HOST, PROCESS)
# A harness tells its model more of the machine.
TEMPORARY, DATE, ZONE = "the temporary folder", "the date", "the time zone"
KERNEL, COMMIT = "the kernel's release", "the commit"
OF_A_HARNESS = (TEMPORARY, DATE, ZONE, KERNEL, COMMIT)

_getpid, _uname = os.getpid, os.uname
SPELLINGS: tuple[Callable[[str], str], ...] = (str, lambda text: json.dumps(text)[1:-1], lambda text: quote(text, ""))


class Surroundings:
    """The values on this machine. `keep(value, kind)` puts one into the run."""

    def __init__(self, folder: str, recorded: Mapping[str, str], keep: Callable[[str, str], None]) -> None:
        home = os.path.abspath(os.path.expanduser("~"))
        self._here = {FOLDER: folder, HOME: home, HOST: _uname().nodename, PROCESS: str(_getpid())}
        self._keep, self.known = keep, dict(recorded)
        self._unseen: dict[str, set[bytes]] = {}
        for kind in (FOLDER, HOME):
            self.was_asked_for(kind)
        for value, kind in recorded.items():
            keep(value, kind)
        for kind in set(recorded.values()).intersection(KINDS):
            self.use(kind)

    def was_asked_for(self, kind: str) -> None:
        """A host name or a number may stand in a request by chance, so it counts only once the program has asked."""
        value = escape_surrogates(self._here[kind])
        if value != os.sep and value not in self.known:
            self._unseen[kind] = {spell(value).encode() for spell in SPELLINGS}

    def find_process(self) -> None:
        """Learn the id of a process that is a copy of the one in which the run began."""
        self._here[PROCESS] = str(_getpid())
        if self._unseen.pop(PROCESS, None) or PROCESS in self.known.values():
            self.was_asked_for(PROCESS)

    def look_in(self, *texts: bytes) -> None:
        for kind, spellings in list(self._unseen.items()):
            if any(spelling in text for spelling in spellings for text in texts):
                self.use(kind)

    def use(self, kind: str) -> None:
        self._unseen.pop(kind, None)
        value = escape_surrogates(self._here[kind])
        if value != os.sep and value not in self.known:
            self.known[value] = kind
            self._keep(value, kind)

    def moved(self) -> dict[str, tuple[str, str]]:
        """Return, for each recorded folder that is another one here, its kind and that other one."""
        return {
            value: (kind, escape_surrogates(self._here[kind]))
            for value, kind in self.known.items()
            if kind in (FOLDER, HOME) and escape_surrogates(self._here[kind]) not in (value, os.sep)
        }

    def homes(self) -> Iterator[str]:
        """Yield this machine's home folder, and then those of the recording."""
        yield self._here[HOME]
        yield from (value for value, kind in self.known.items() if kind == HOME)


class Mapper:
    """Puts one token in place of all values of a kind. Each kind and each spelling has its own."""

    def __init__(self, known: Mapping[str, str]) -> None:
        values = defaultdict(list)
        for value, kind in known.items():
            values[kind].append(value)
        self._kinds = {
            spell(value): (kind, n)
            for kind in values
            for value in values[kind]
            for n, spell in reversed(list(enumerate(SPELLINGS)))
        }
        self._differs = any(len(each) > 1 for each in values.values())
        longest_first = sorted(self._kinds, key=len, reverse=True)
        self._pattern = re.compile("|".join(map(whole_word, longest_first)))

    def __bool__(self) -> bool:
        return self._differs

    def masked(self, text: str) -> str:
        return self._pattern.sub(self._token, text) if self else text

    def needed(self, old: str, new: str) -> list[str]:
        """Return the kinds of which the two texts hold different values."""
        return [kind for kind in KINDS if self and self._found(kind, old) != self._found(kind, new)]

    def _token(self, match: re.Match[str]) -> str:
        kind, spelling = self._kinds[match[0]]
        return f"({kind}{', encoded' if SPELLINGS[spelling] is SPELLINGS[-1] else ''})"

    def _found(self, kind: str, text: str) -> list[str]:
        return [value for value in self._pattern.findall(text) if self._kinds[value][0] == kind]


def unwrapped(text: str, known: Mapping[str, str]) -> str:
    """Join each folder that was broken across lines to fit a terminal."""
    for folder in (value for value, kind in known.items() if kind in (FOLDER, HOME)):
        text = re.sub("\n?".join(map(re.escape, folder)), lambda match: match[0].replace("\n", ""), text)
    return text


def whole_word(value: str) -> str:
    """Match a value where it is not a part of a longer name or number. In JSON it may follow an escape."""
    not_before = r"(?![.-]?\w)" if value.startswith((os.sep, "%")) else r"(?!\w)"
    return r"(?:(?<!\w)|(?<=\\[nt]))" + re.escape(value) + not_before
