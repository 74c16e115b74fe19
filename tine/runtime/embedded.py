"""Records a run from inside the program. Whatever goes wrong with the recorder, the program goes on."""

import os
import sys
from _thread import start_new_thread
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from functools import cache
from queue import Empty, SimpleQueue
from typing import Any, Literal, NoReturn, Self, TypeVar

from msgspec import structs

from tine import settings
from tine.capture import boundaries, environ, randomness, sources
from tine.engine import frames, lanes
from tine.engine.builder import RunBuilder
from tine.engine.engine import Engine
from tine.engine.events import Attached, Begun, Exited
from tine.engine.plan import Plan
from tine.engine.recorder import warn
from tine.engine.session import Session
from tine.errors import InputError, StoreError, TineError
from tine.objects.ids import Id
from tine.objects.model import CURRENT_RULES, Identity, Manifest, RunRecord
from tine.runtime import child
from tine.runtime.code.keep import checkout_of_process, close_and_keep
from tine.store.journal import Journal, JournalFile, MemoryJournal
from tine.store.store import Batch, Store, locate_store, now

T = TypeVar("T")

_PATIENCE_SECONDS = 3.0


@dataclass(frozen=True)
class Options:
    """The arguments of `tine.record`, `tine.entry` and `tine.Agent` that say how to record."""

    app: str | None = None
    store: str | os.PathLike[str] | None = None
    sample: float = 1.0
    keep: Literal["all", "failures"] = "all"
    enabled: bool = True
    read_only: Sequence[str] = ()
    secrets: Sequence[str] = ()
    redact: Sequence[str] = ()
    sign: str | os.PathLike[str] | None = None
    push: str | os.PathLike[str] | None = None
    keep_code: bool | None = None  # Without it, the settings decide.
    moves_head: bool = True
    identity: Identity | None = None

    def __post_init__(self) -> None:
        if not 0 <= self.sample <= 1:
            raise InputError(f"sample={self.sample} is no share", "give a number from 0 to 1")
        if self.keep not in ("all", "failures"):
            raise InputError(f"keep={self.keep!r} is unknown", 'write "all" or "failures"')
        if isinstance(self.read_only, str) or isinstance(self.secrets, str):
            raise InputError("read_only and secrets are lists", 'write read_only=["/search"]')
        if self.redact:
            from tine.privacy.detectors import checked_rules

            object.__setattr__(self, "redact", checked_rules(self.redact))

    @property
    def switched_on(self) -> bool:
        return self.enabled and os.environ.get("TINE_DISABLE", "") in ("", "0")

    def wants_a_run(self) -> bool:
        return self.switched_on and (self.sample == 1 or randomness.fresh_bits(4) < self.sample * 2**32)


def with_settings(options: Options) -> Options:
    """Add the project's rules for what stays out of its records."""
    found = settings_in(os.getcwd())
    if not (found.redact or found.secrets):
        return options
    return replace(options, redact=[*found.redact, *options.redact], secrets=[*found.secrets, *options.secrets])


@cache
def settings_in(folder: str) -> settings.Settings:
    return settings.load()


class _Writer:
    """All writes go through one thread, so that the program can stop waiting for a store that another holds locked."""

    def __init__(self) -> None:
        self._jobs: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._stuck = False
        # It is bound as early as the queue, so that gevent has replaced both or neither.
        start_new_thread(self._serve, ())

    def _serve(self) -> None:
        with lanes.entered(None, lanes.OWN_WORK):
            while True:
                self._jobs.get()()
                self._stuck = False

    def run(self, work: Callable[[], T]) -> T:
        results: SimpleQueue[tuple[Any, Exception | None]] = SimpleQueue()

        def job() -> None:
            try:
                results.put((work(), None))
            except Exception as error:
                results.put((None, error))

        with suppress(Empty):
            if not self._stuck:
                self._jobs.put(job)
                result, error = results.get(timeout=_PATIENCE_SECONDS)
                if error:
                    raise error
                return result  # type: ignore[no-any-return]
        self._stuck = True
        raise StoreError("the store is locked by another process", "find the process that holds it")


_writer = cache(_Writer)
_store = cache(Store)  # All runs share it, so that each finds the last one's requests as delta bases.
os.register_at_fork(after_in_child=_writer.cache_clear)


class Recording:
    """One run, recorded by this process and sealed by it."""

    def __init__(self, options: Options, begins: str) -> None:
        self._options = options
        store = self.store = _store(locate_store(options.store))
        self._held: list[Callable[[Batch], None]] | None = [] if options.keep == "failures" else None
        if not store.exists:
            _writer().run(lambda: store.write(lambda batch: None))
        self._journal: Journal = JournalFile.create(store.journals) if self._held is None else MemoryJournal()
        plan = Plan(
            "record", str(store.path), read_only=options.read_only, secrets=options.secrets, redact=options.redact
        )
        found = settings_in(os.getcwd())
        keep_code = found.keep_code if options.keep_code is None else options.keep_code
        plan = structs.replace(plan, declared=found.declared, keep_code=keep_code)
        write = self._write if self._held is None else self._held.append
        engine = self.engine = Engine(plan, self._journal, None, write)
        manifest = Manifest(
            begins=begins, rules=CURRENT_RULES, read_only=list(options.read_only), secrets=list(options.secrets)
        )
        manifest = structs.replace(manifest, checkout=checkout_of_process(engine.folder))
        header = RunRecord("interrupted", now(), manifest, app=options.app, identity=options.identity)
        self._pusher = self._expected = None
        self._companions: list[Id] = []  # These were stored for its sake, and are pushed with it.
        if options.push:
            from tine.runtime.auto_push import pusher

            self._pusher = pusher(store, os.fspath(options.push))
            if isinstance(self._journal, JournalFile):
                self._expected = self._pusher.outbox.expect(header.created, self._journal.path)
        engine.recorder.append(Begun(header, "record", moves_head=options.moves_head))
        engine.recorder.append(Attached(""))
        session = Session(engine.main)
        boundaries.start(session, engine.plugins)
        sources.describe_loaded(session)
        session.part(environ.Variables).assume_read_earlier()
        seed = os.environ.get("PYTHONHASHSEED", "")
        engine.recorder.describe("hash_seed", int(seed) if seed.isdigit() else None)
        if not seed.isdigit():
            remedy = "the order of a set may differ in a replay; set PYTHONHASHSEED"
            engine.gap("hash seed", "the hash seed, which is not pinned", remedy, hides_changes=False)

    @classmethod
    def start(cls, options: Options, begins: str, arguments: Sequence[str]) -> Self | None:
        """Begin a run, unless it is not sampled or cannot be. With `arguments`, Python starts the program again."""
        if not options.wants_a_run():
            return None
        try:
            with lanes.suppress_capture():
                recording = cls(with_settings(options), begins)
                engine = recording.engine
                launch = [frames.relative(sys.executable, engine.folder), *arguments] if arguments else []
                child.describe_launch(engine, launch, launch)
                engine.recorder.flush()
        except (TineError, OSError) as error:
            warn(getattr(error, "message", str(error)))
            return None
        return recording

    def finish(self, exit_code: int) -> Id | None:
        """Seal the run. If the store cannot take it now, its journal stays, and the next command seals it."""
        engine = self.engine
        if engine.closed:  # This is a forked child, and the run is its parent's.
            return None
        if self._held is not None and exit_code == 0:  # The run is dropped, so its code is not wanted.
            engine.close()
        close_and_keep(engine, self._journal)
        with lanes.suppress_capture():
            engine.recorder.append(Exited(exit_code))
            try:
                if self._held is not None and exit_code == 0:
                    self._drop(self._held)
                    return None
                run = _writer().run(self._seal)
                if run:
                    self._pass_on(run)
                self._journal.discard()
            except (TineError, OSError) as error:
                warn(getattr(error, "message", str(error)))
                return None
            finally:
                self._journal.close()
        return run

    def _drop(self, held: list[Callable[[Batch], None]]) -> None:
        """Let go of a run that is not kept, and of the work that would have stored it."""

    def _pass_on(self, run: Id) -> None:
        if key := self._options.sign or os.environ.get("TINE_SIGN"):
            from tine.signing.signatures import sign_in_passing

            sign_in_passing(self.store, run, key)
        if self._pusher:
            for each in (*self._companions, run):
                self._pusher.outbox.add(each)
            self._pusher.wake()
        if self._expected:
            self._expected.unlink(missing_ok=True)

    def _seal(self) -> Id | None:
        with ExitStack() as stack:
            if held := self._held:
                stack.enter_context(self.store.in_progress())
                self.store.write(lambda batch: [work(batch) for work in held])
            builder = self._build()
            return builder.seal(self.store) if builder.begun else None

    def _build(self) -> RunBuilder:
        return RunBuilder(self._journal)

    def _write(self, work: Callable[[Batch], None]) -> None:
        _writer().run(lambda: self.store.write(work))


def exit_code_of(engine: Engine, error: BaseException | None) -> int:
    """Return the code with which Python would exit after this exception, and record the exception."""
    if error is None:
        return 0
    if isinstance(error, SystemExit):
        if not isinstance(error.code, int | None):
            engine.raised(error)
        return error.code & 0xFF if isinstance(error.code, int) else int(error.code is not None)
    engine.raised(error)
    return 1 if isinstance(error, Exception) else -2


def finish_replay(engine: Engine, exit_code: int) -> NoReturn:
    """End a replay where its recording ended. The rest of the program is not run."""
    child.close(engine)
    engine.recorder.append(Exited(exit_code))
    child.halt()
