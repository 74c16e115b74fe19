"""The environment variables that the program reads. Of a secret, only the name is kept."""

import os
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

from tine.capture import hooks, sources
from tine.capture.boundary import Boundary, Function, Patch
from tine.capture.reads import is_loading
from tine.engine import frames
from tine.engine.host import environment, is_restorable
from tine.engine.session import Part, Session, current
from tine.objects.codec import escape_surrogates, unescape_surrogates
from tine.providers import known_endpoints

_LOOK_THROUGH = ("os", "_collections_abc", "collections")


class Variables(Part):
    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self._at_start = environment()
        self._seen: set[tuple[str, str | None]] = set()
        self.listed: dict[int, str] = {}  # These are the very name objects that the last iteration handed out.
        self._assigned: dict[str, str | None] = {}
        self._assigned_earlier: dict[str, str | None] = {}  # A replay also runs the code before the recording began.
        self._loaded: dict[str, str | None] = {}
        self.from_dotenv: set[str] = set()
        self.recorded_dotenv: dict[str, str] = session.input("dotenv", {})

    def assigned(self, session: Session, name: str, value: str | None) -> None:
        """What a library sets as it is imported is its own business, and an entry's recording would not see it."""
        who = frames.caller(*_LOOK_THROUGH)
        if who == "dotenv":
            if session.lane.is_recorded:
                self._loaded[name] = value
        elif who == frames.OWN or (is_restorable(name) and not is_loading()):
            (self._assigned if session.lane.is_recorded else self._assigned_earlier)[name] = value

    def of_child(
        self, session: Session, child: str, given: dict[str, str] | None, expanded: list[str]
    ) -> dict[str, str | None]:
        """Return the variables of a child process that the program has a hand in. The rest belong to the machine."""
        inherited = dict(os.environ) | self._assigned
        passed: Mapping[str, str | None] = inherited if given is None else given
        chosen = {name for name, value in passed.items() if value != inherited.get(name)}
        chosen |= {name for name, value in self._assigned.items() if value != self._at_start.get(name)}
        is_picked = given is not None and not given.keys() >= os.environ.keys()
        for name in {*expanded, *self._assigned, *(passed if is_picked else ())} - chosen:
            if passed.get(name) is not None and is_restorable(name) and sources.mentions(name):
                self.was_read(name, passed[name], frames.OWN)
                chosen.add(name)
        withheld = os.environ.keys() - passed.keys()
        for name in withheld if len(withheld) < len(passed) else ():  # It gets all but a few.
            if is_restorable(name) and sources.mentions(name):
                self.was_read(name, inherited[name], frames.OWN)
                chosen.add(name)
        if not is_picked:
            chosen |= self._changed_before_the_run(child)
            self._compare_dotenv(session, child)
        return {name: self._without_the_machines(name, passed.get(name)) for name in chosen}

    def _without_the_machines(self, name: str, value: str | None) -> str | None:
        """A search path is mostly extended, and what it was before differs between machines."""
        at_start = self._at_start.get(name)
        if value is None or is_restorable(name):
            return value
        stand_in = "$PATH" if name == "PATH" else ""  # Any other may be unset on one machine.
        value = value.replace(at_start, stand_in) if at_start else value
        return os.pathsep.join(filter(None, value.split(os.pathsep)))

    def _changed_before_the_run(self, child: str) -> set[str]:
        recorded: dict[str, str | None] = self.session.input("variables", {})
        changed = set()
        for name, value in self._assigned_earlier.items():
            if name not in recorded:
                self.session.uncompared(f"{name}, which {child} inherits, and which was set before the run began")
            elif recorded[name] != (
                value and escape_surrogates(self.session.credentials.variable_to_restore(name, value))
            ):
                changed.add(name)
        return changed

    def _compare_dotenv(self, session: Session, child: str) -> None:
        """A .env file is seldom committed, so another one, or none, is no divergence."""
        loaded = [
            pair for pair in sorted(self._loaded.items()) if not session.credentials.is_secret(pair[0], pair[1] or "")
        ]
        checksum = zlib.crc32(ascii(loaded).encode())
        if session.read("file dotenv", lambda: checksum) != checksum:
            session.uncompared(f"what {child} inherits from .env, which is not what it inherited when recorded")

    def assume_read_earlier(self) -> None:
        """A recording that begins late has missed the reads so far. The program's own names and the SDKs' stand in."""
        prefixes = tuple(prefix for endpoint in known_endpoints() for prefix in endpoint.variable_prefixes)
        for name, value in self._at_start.items():
            if is_restorable(name) and (name.startswith(prefixes) or sources.mentions(name)):
                self.was_read(name, value, frames.OWN)

    def was_read(self, name: str, value: str | None, reader: str) -> None:
        session = self.session
        if (name, value) in self._seen:
            return
        with session.locked():
            # Copying the whole environment is no reason to store it. Only what the program's source names is kept.
            if id(name) in self.listed:
                secret = session.credentials.is_secret(name, value or "")
                settings = reader == "pydantic_settings" and (secret or sources.mentions(name.lower()))
                if not (settings or (reader == frames.OWN and is_restorable(name) and sources.mentions(name))):
                    return
            self._seen.add((name, value))

            def scrubbed() -> str | None:
                return value and escape_surrogates(session.credentials.variable_to_restore(name, value))

            if name in self.from_dotenv and value is not None:
                session.describe("dotenv", scrubbed, name)
            elif value == self._at_start.get(name) and (is_restorable(name) or reader == frames.OWN):
                session.describe("variables", scrubbed, name)


def watch_assignments() -> None:
    def assigned(session: Session, name: bytes, value: bytes | None = None) -> None:
        session.part(Variables).assigned(session, os.fsdecode(name), None if value is None else os.fsdecode(value))

    for event in ("os.putenv", "os.unsetenv"):
        hooks.on_audit(event, assigned)


def _getitem(original: Function) -> Function:
    def getitem(self: Any, key: Any) -> Any:
        if self is not os.environ or (session := current()) is None:
            return original(self, key)
        variables, reader = session.part(Variables), frames.caller(*_LOOK_THROUGH)
        try:
            value = original(self, key)
        except KeyError:
            # A .env file is seldom committed. What it does not give is unset, and so gets its recorded value.
            if reader == "dotenv" or key not in variables.recorded_dotenv or not is_restorable(key):
                variables.was_read(key, None, reader)
                raise
            value = unescape_surrogates(variables.recorded_dotenv[key])
            variables.from_dotenv.add(key)
        variables.was_read(key, value, reader)
        return value

    return getitem


def _setitem(original: Function) -> Function:
    def setitem(self: Any, key: Any, value: Any) -> None:
        if self is not os.environ or (session := current()) is None:
            return original(self, key, value)  # type: ignore[no-any-return]
        variables = session.part(Variables)  # It must see the environment as it was before this.
        original(self, key, value)
        if frames.caller(*_LOOK_THROUGH) == "dotenv":
            variables.from_dotenv.add(key)
        with session.locked():
            session.credentials.variable(key, value)

    return setitem


def _iter(original: Function) -> Function:
    def iterate(self: Any) -> Iterator[Any]:
        names = list(original(self))
        if self is os.environ and (session := current()):
            session.part(Variables).listed = {id(name): name for name in names if len(name) > 1}
        return iter(names)

    return iterate


def _patches(os: Any) -> list[Patch]:
    wraps = {"__getitem__": _getitem, "__setitem__": _setitem, "__iter__": _iter}
    return [Patch(type(os.environ), name, wrap) for name, wrap in wraps.items()]


BOUNDARIES = [Boundary("variables", "os", _patches)]
