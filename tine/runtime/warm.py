"""Keeps what a long-lived process sees outside its runs, as the background that their replays draw on.

That is its start-up, the set-up of its connections, and the look-ups of the requests that are not recorded. All of it
waits in memory, and is stored only with a run that is kept.
"""

import os
import sys
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, partial
from importlib.machinery import ModuleSpec
from typing import Any, Self, cast

from msgspec import to_builtins
from msgspec.structs import replace

from tine.capture import boundaries
from tine.engine import frames, lanes
from tine.engine.background import FILE, START_UP_LANE
from tine.engine.builder import RunBuilder
from tine.engine.engine import Engine
from tine.engine.files.base import SMALL_FILE_BYTES, content_of
from tine.engine.plan import Plan
from tine.engine.recorder import Field
from tine.engine.session import Session
from tine.errors import TineError
from tine.objects.codec import encode, unescape_surrogates
from tine.objects.ids import Id, object_id
from tine.objects.model import (
    BACKGROUND,
    SET_UP,
    Manifest,
    RunRecord,
    Step,
    Warm,
    may_be_remembered,
)
from tine.objects.reads import Reads, encode_reads
from tine.privacy.credentials import PLACEHOLDER, Credentials
from tine.runtime.code.keep import note_start
from tine.runtime.embedded import Options, Recording, settings_in, with_settings
from tine.runtime.seen import Seen, places_of
from tine.store.journal import MemoryJournal
from tine.store.store import Batch, now

_MAX_BYTES = 16 << 20  # An observation that has seen this much looks no further.
_MAX_READS = 1000
_MAX_WAITING, _MAX_WAITING_BYTES = 1000, 64 << 20
_MAX_KNOWN_ANSWERS = 10_000
_OF_EVERY_RUN: tuple[Field, ...] = ("variables", "dotenv", "files", "found")


class Observation:
    """Watches a stretch of the program as a recording would, and holds what it sees in memory."""

    def __init__(self, begins: str, options: Options) -> None:
        self.seen, self._journal = Seen(begins), MemoryJournal()
        self._has_ended = False
        plan = Plan("record", os.devnull, read_only=options.read_only, secrets=options.secrets)
        self.engine = Engine(
            replace(plan, declared=settings_in(os.getcwd()).declared), self._journal, None, self._write
        )
        self.engine.is_background = self.engine.is_warm = True

    def end(self) -> RunBuilder:
        self.engine.close()
        self.engine.recorder.broken = self._has_ended = True
        with lanes.suppress_capture():
            builder = RunBuilder(self._journal)
        self.seen.take_steps(builder)
        self._journal.close()
        return builder

    def _write(self, work: Callable[[Batch], None]) -> None:
        if not self._has_ended:  # A connection that was opened here may go on reporting to the engine.
            work(cast(Batch, self.seen))
            self.engine.detached |= self.seen.size > _MAX_BYTES


class WarmProcess:
    """The background of this process. Its start-up lasts until its first request."""

    def __init__(self) -> None:
        self.module = ""  # Importing this module starts the program up.
        self.requests = 0
        self._start_up: Observation | None = None
        self._is_starting = True
        self._start_up_run: RunRecord | None = None
        self._facts = Manifest()
        self._known = Credentials({}).known
        self._waiting: list[Seen] = []
        self._answers: OrderedDict[Id, Id] = OrderedDict()  # By its key, what a call was last seen to give.
        self._lock = threading.RLock()

    def watch_start_up(self, module: str, *, until_imported: bool) -> None:
        """Begin to observe the whole process, unless something else does."""
        self.module = module
        if not self._is_starting or lanes.current() or lanes.suppression() or not Options().switched_on:
            return
        with suppress(TineError, OSError):
            lanes.cover_process(self._observer().engine.main)
            spec = getattr(sys.modules.get(module), "__spec__", None)
            # A test runner that has imported a factory must not be observed until some test calls it.
            if (
                (until_imported or "pytest" in sys.modules)
                and type(spec) is ModuleSpec
                and getattr(spec, "_initializing", False)
            ):
                spec.__class__ = _Importing

    def start_up_lane(self) -> lanes.Lane | None:
        """Return the lane in which more of the start-up is observed, unless that is over."""
        with suppress(TineError, OSError):
            return self._observer().engine.main if self._is_starting else None
        return None

    def stop_watching(self) -> None:
        """Leave alone all code that has no lane of its own."""
        if (lane := lanes.process_lane()) and Engine.of(lane).is_background:
            lanes.cover_process(None)
            lane.owner.covers_process = False

    def begin_request(self) -> bool:
        """End the start-up, if this is the first. Return False if that could not be observed, as with bad settings."""
        with lanes.locked(self._lock):
            self.requests += 1
            if self._is_starting:
                self._is_starting = False
                self.stop_watching()
                with suppress(TineError, OSError):
                    self._end_start_up(self._observer())
            return self._start_up is not None

    def prepare(self, engine: Engine, options: Options) -> None:
        """Give the engine of a request what the process has learned so far."""
        engine.is_warm, engine.setting_up = True, partial(self._setting_up, options)
        with lanes.locked(self._lock):
            engine.credentials.known.learn_from(self._known)

    def describe(self, engine: Engine) -> None:
        """Tell a run what its start-up read, which a replay of it reads again."""
        for field in _OF_EVERY_RUN:
            for name, value in to_builtins(getattr(self._facts, field)).items():
                is_text = field in ("variables", "dotenv") and value and PLACEHOLDER not in value
                engine.recorder.describe(field, engine.credentials.variable(name, value) if is_text else value, name)

    def observe(self, begins: str, options: Options) -> Observation:
        with lanes.suppress_capture():
            observation = Observation(begins, options)
            if begins != SET_UP:
                self.prepare(observation.engine, options)
        return observation

    def finish(self, observation: Observation) -> None:
        observation.end()
        self.hold(observation.seen, observation.engine)

    def hold(self, seen: Seen, engine: Engine) -> None:
        """Keep what is new in it for the runs to come."""
        with lanes.locked(self._lock):
            self.learn(engine, seen.steps)
            seen.keep(step for step in seen.steps if self._answers.get(step.key) != step.output)
            if not seen.steps:
                return
            self._waiting.append(seen)
            size = sum(each.size for each in self._waiting)
            while len(self._waiting) > _MAX_WAITING or size > _MAX_WAITING_BYTES:
                # The first requests have filled most caches, and the last ones the rest.
                size -= self._waiting.pop(len(self._waiting) // 2).size

    def learn(self, engine: Engine, steps: list[Step]) -> None:
        """A later request may use the token of a sign-in, and must know it for a credential."""
        if any(step.effect and step.kind == "http" and may_be_remembered(step.kind, step.name, True) for step in steps):
            with lanes.locked(self._lock):
                self._known.learn_from(engine.credentials.known)

    def start_up_id(self, credentials: Credentials) -> Id:
        with lanes.locked(self._lock):
            assert self._start_up
            if self._start_up_run is None:
                self._start_up.seen.keep_clean(credentials)
                self._start_up_run = self._start_up.seen.as_a_run(None)
            return object_id("run", encode(self._start_up_run))

    def take_for(self, steps: list[Step], credentials: Credentials) -> Callable[[Batch], list[Id]]:
        """Return the work that stores the background of a run with these steps, and gives the ids of the new runs."""
        start_up, places = self.start_up_id(credentials), places_of(steps)
        with lanes.locked(self._lock):
            # What this request has asked for itself came from no cache. Such calls wait for a request that skips them.
            taken = [seen for seen in self._waiting if seen.begins == SET_UP or not seen.places <= places]
            self._waiting = [seen for seen in self._waiting if seen not in taken]
            for seen in taken:
                seen.keep_clean(credentials)
            for step in (*(step for seen in taken for step in seen.steps), *steps):
                self._answers[step.key] = step.output
                self._answers.move_to_end(step.key)
            while len(self._answers) > _MAX_KNOWN_ANSWERS:
                self._answers.popitem(last=False)

        def store(batch: Batch) -> list[Id]:
            assert self._start_up and self._start_up_run
            new = [] if batch.has(start_up) else [self._start_up.seen.store(batch, self._start_up_run)]
            return new + [seen.store(batch, seen.as_a_run(start_up)) for seen in taken if seen.steps]

        return store

    def _observer(self) -> Observation:
        if self._start_up is None:
            with lanes.suppress_capture():
                note_start()
                self._start_up = Observation(SET_UP, with_settings(Options()))
                self._start_up.engine.setting_up = partial(self._setting_up, with_settings(Options()))
                boundaries.start(Session(self._start_up.engine.main), self._start_up.engine.plugins)
        return self._start_up

    def _end_start_up(self, start_up: Observation) -> None:
        engine, seen, builder = start_up.engine, start_up.seen, start_up.end()
        self._facts = builder.manifest
        self._known.learn_from(engine.credentials.known)
        self._known.keep_for_good()
        reads: Reads = {}
        for (lane, reader, kind), values in builder.reads.items():
            if "/" not in lane or reader == frames.OWN:  # A replay runs all of its start-up in one lane.
                reads.setdefault((START_UP_LANE, reader, kind), []).extend(values[:_MAX_READS])
        if seen.steps or any(reader == frames.OWN for _, reader, _ in reads):
            seen.link("reads", encode_reads(reads))
        for name in self._facts.files.keys() - self._facts.before.keys():
            path = frames.absolute(name, engine.folder)
            content = content_of(path, SMALL_FILE_BYTES)
            if not unescape_surrogates(name).startswith((os.sep, "~/")) and len(content) < SMALL_FILE_BYTES:
                seen.link(FILE + name, engine.credentials.file(path, content))

    @contextmanager
    def _setting_up(self, options: Options) -> Iterator[None]:
        observation = self.observe(SET_UP, options)
        try:
            with lanes.entered(observation.engine.main):
                observation.engine.main.adopt_running_task()
                yield
        finally:
            self.finish(observation)


class _Importing(ModuleSpec):
    """importlib says in no other way that a module has been executed."""

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "_initializing" and not value:
            super().__setattr__("__class__", ModuleSpec)
            process().stop_watching()


process = cache(WarmProcess)


class WarmRecording(Recording):
    """The recording of one request of a process that serves many."""

    def __init__(self, options: Options, begins: str) -> None:
        super().__init__(options, begins)
        if self._held is None:
            self.engine.recorder.commit_at_the_end()
        self._warm = Warm(None, now(), process().requests - 1)
        process().prepare(self.engine, options)
        process().describe(self.engine)
        if not options.redact:  # Otherwise the check of the start-up would use up this run's placeholders.
            self._name_start_up()

    def _name_start_up(self) -> None:
        self._warm = replace(self._warm, start_up=process().start_up_id(self.engine.credentials))
        self.engine.recorder.describe("warm", to_builtins(self._warm))

    def _build(self) -> RunBuilder:
        if self._warm.start_up is None:
            self._name_start_up()
            self.engine.recorder.flush()
        builder = super()._build()
        steps = [entry.step for entry in builder.entries]
        process().learn(self.engine, steps)
        builder.first = partial(self._store_background, process().take_for(steps, self.engine.credentials))
        return builder

    def _store_background(self, work: Callable[[Batch], list[Id]], batch: Batch) -> None:
        self._companions = work(batch)

    def _drop(self, held: list[Callable[[Batch], None]]) -> None:
        """It may have filled a cache that a later request finds, and fails."""
        seen = Seen(BACKGROUND)
        for work in held:
            work(cast(Batch, seen))
        seen.take_steps(RunBuilder(self._journal))
        process().hold(seen, self.engine)


class Unrecorded:
    """A request that is no run. What it looks up may still be what a later run finds in a cache."""

    def __init__(self, options: Options) -> None:
        self._observation = process().observe(BACKGROUND, with_settings(options))
        self.engine = self._observation.engine

    @classmethod
    def start(cls, options: Options) -> Self | None:
        with suppress(TineError, OSError), lanes.suppress_capture():
            return cls(options)
        return None

    def finish(self) -> None:
        process().finish(self._observation)
