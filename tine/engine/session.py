"""All that an interceptor may use of a run in progress. Nothing here tells its mode, or leads to its store."""

from collections.abc import Callable, Collection
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any, Literal, NoReturn, TypeVar

from tine.engine import frames, lanes
from tine.engine.background import START_UP_LANE
from tine.engine.call import Call, CopyState, first_match, local_call
from tine.engine.comparison import comparing
from tine.engine.engine import WRAP_IT, Engine
from tine.engine.events import INTERLEAVED, RACED, Ended, Identified, Loosened
from tine.engine.exchange import Live, Served
from tine.engine.files import file_system
from tine.engine.files.base import FileSystem
from tine.engine.lanes import Lane
from tine.engine.reads import IN_FUNCTION, Order, RecordedReads
from tine.engine.recorder import Field
from tine.engine.sleeps import Sleeps
from tine.engine.values import Encoder
from tine.engine.waiting import Waiting
from tine.objects.exchange import Request
from tine.objects.model import FIRST_RULES, Declared, Gap, Identity
from tine.privacy.credentials import PLACEHOLDER
from tine.privacy.identities import storable

__all__ = ["WRAP_IT", "Part", "Session", "SetUp", "current", "current_answered", "current_recorded"]

T = TypeVar("T")
P = TypeVar("P", bound="Part")


def current() -> "Session | None":
    """Return the session of the calling code. There is none outside a run, or while capture is suppressed."""
    lane = lanes.current()
    return Session(lane) if lane else None


def current_recorded() -> "Session | None":
    """As `current`, but also None in the code that a replay runs before the point at which the recording began."""
    lane = lanes.current()
    return Session(lane) if lane and lane.is_recorded else None


def current_answered() -> "Session | None":
    """As `current_recorded`, but also in the code before a warm run, which its background answers."""
    lane = lanes.current()
    return Session(lane) if lane and lane.is_answered else None


def current_unless_first_rules() -> "Session | None":
    """As `current`, for a boundary that the first release lacked. Its runs must replay as they were recorded."""
    session = current()
    return None if session is None or session.has_first_rules else session


class Session:
    """The run in progress, as one lane sees it."""

    __slots__ = ("_engine", "credentials", "folder", "lane")

    def __init__(self, lane: Lane) -> None:
        self.lane, self._engine = lane, Engine.of(lane)
        self.folder, self.credentials = self._engine.folder, self._engine.credentials

    # What an interceptor may ask.

    def begin_http(self, request: Request, body: bytes) -> Waiting[Live | Served]:
        """Begin a step for an HTTP request. The result says to send it and report back, or holds the answer."""
        return self._engine.begin_http(request, body, self.lane)

    def begin(
        self,
        kind: str,
        name: str,
        request: Request,
        body: bytes,
        *,
        effect: bool,
        site: str | None = None,
        really_sent: str | None = None,
        copy: CopyState | None = None,
    ) -> Waiting[Live | Served]:
        """Begin a step for any other call. `really_sent` is what goes out, if the request is scrubbed already."""

        def make_call() -> Call:
            call = local_call(kind, name, request, body, effect, self.credentials)
            return replace(call, really_sent=really_sent, copy=copy)

        return self._engine.begin(make_call, self.lane, site or self.lane.site())

    def read(self, kind: str, real: Callable[[], int], reader: str = frames.OWN) -> int:
        """Return the next recorded value of this kind, such as a time. If there is none, record the real one."""
        engine = self._engine
        if engine.debugger and lanes.is_onlooker():
            return real()
        if engine.background and not self.lane.is_recorded:
            return engine.start_up_reads.read((START_UP_LANE, reader, kind), real)
        if engine.is_warm and not (reader or engine.is_background or kind.startswith("file ")):
            # A replay also runs the code that fills a cache, and that must not take the values of other functions.
            name = self.lane.name, reader, f"{kind}{IN_FUNCTION}{frames.function()}"
            engine.reads.queue(name, may_have_moved=not (engine.background and engine.background.has_drawn))
            return engine.reads.read(name, real)
        return engine.reads.read((self.lane.name, reader, kind), real)

    def order(self, kind: str) -> Order:
        """Return the recorded results of one kind of race in this lane."""
        reads = RecordedReads({}, lambda name: None, lambda: None) if lanes.is_onlooker() else self._engine.reads
        return Order(reads, (self.lane.name, frames.OWN, f"order {kind}"))

    def input(self, field: Field, real: T) -> T:
        """Return a field of the recorded manifest, or `real` if there is no recording yet."""
        value: T = getattr(self._engine.recorded, field) if self._engine.plan.run else real
        return value

    def secret(self, ask: Callable[[], str]) -> str:
        """Return what a person types, and keep it out of the run. Nobody is asked if no live call can follow."""
        if self._engine.is_strict:
            return PLACEHOLDER
        with lanes.suppress_capture():
            secret = ask()
        self.credentials.hide(secret)
        return secret

    def before_unshared(self, what: str) -> None:
        """Say that the program is about to do something that each copy of its process would have to do for itself."""
        self._engine.before_unshared(what)

    def is_read_only(self, name: str, request: Request) -> bool:
        """Return whether the user has said, with `--read-only`, that a call is no effect."""
        return first_match(self._engine.plan.read_only, name, request) is not None

    def set_up(self) -> "SetUp":
        """Return the set-up of a new connection, which is deferred while calls are being served."""
        return SetUp(is_deferred=not self._engine.is_live)

    def setting_up(self) -> AbstractContextManager[None]:
        """Keep a block out of the run, if that is one request of many. Its calls are background."""
        return self._engine.setting_up()

    @property
    def is_background(self) -> bool:
        """Whether the calling code is around a run, and not in it."""
        return self._engine.is_background or not self.lane.is_recorded

    @property
    def is_warm(self) -> bool:
        """Whether the run is one request of a process that serves many."""
        return self._engine.is_warm

    @property
    def has_first_rules(self) -> bool:
        """Whether the run is of the first release. Its requests held less, and must be described as they were then."""
        return self._engine.rules == FIRST_RULES

    @property
    def sleeps(self) -> Sleeps:
        return self._engine.sleeps

    @property
    def declared(self) -> Declared:
        return self._engine.declared

    @property
    def files(self) -> FileSystem:
        return self._engine.part(FileSystem, lambda: file_system(self._engine))

    # What an interceptor may report.

    def describe(self, field: Field, value: Any, key: str = "", *, at_once: bool = False) -> None:
        """Set a field of the manifest, or with a key one entry of it. With `at_once` it survives a kill from now on.

        A value that may hold a credential is given as a function, which is called again whenever one is learned.
        """
        with self.locked():
            self._engine.recorder.describe(field, value, key)
            if at_once:
                self._engine.recorder.flush()

    def observe(self, what: Literal["stdin", "stdout", "label"], data: bytes) -> None:
        """Record what the program read or printed, or the outcome that it declared."""
        if lanes.is_onlooker():
            return
        with self.locked():
            if what == "label":
                self._engine.recorder.append(Ended(what, self.credentials.scrub(data)))
            else:
                self._engine.surroundings.look_in(data.replace(b"\n", b""))  # A path may be wrapped.
                self._engine.recorder.stream(what, data)

    def identify(self, identity: Identity) -> None:
        """Say whose run it is. A value that must not be stored gets a pseudonym, by which it is still found."""
        with self.locked():
            self._engine.recorder.append(Identified(storable(identity, self.credentials)))

    def asked_for(self, kind: str) -> None:
        """Report that the program has asked for one of its `surroundings`, so that it may show in what follows."""
        with self.locked():
            self._engine.surroundings.was_asked_for(kind)

    def raised(self, error: BaseException) -> None:
        """Record an exception that nobody caught."""
        self._engine.raised(error)

    def gap(
        self, boundary: str, detail: str, remedy: str, *, needs_world: bool = False, hides_changes: bool = True
    ) -> None:
        """Record that the program did something that is not captured. No replay of the run is then exact.

        With `needs_world` the run cannot be replayed at all. Without `hides_changes` a replay can still be exact, as
        when the program only took in a value, and any difference that this makes will show.
        """
        self._engine.gap(boundary, detail, remedy, needs_world=needs_world, hides_changes=hides_changes)

    def uncompared(self, what: str) -> None:
        """Keep this replay from being exact, because of something that the recording cannot have seen."""
        self._engine.uncompared(what)

    def interleaved(self, *, of_library: bool) -> None:
        """Report that all that was printed is as recorded, but for the order among a library's lanes or among all."""
        with self.locked():
            self._engine.recorder.append(Loosened(None, INTERLEAVED if of_library else RACED))

    def gap_of_machine(self, boundary: str, detail: str, remedy: str) -> None:
        """Record that something which is installed cannot be captured, whether or not the program used it."""
        with self.locked():
            self._engine.recorder.gap(Gap(boundary, detail, remedy), of_machine=True)

    def guard(self, detail: str, remedy: str = WRAP_IT, *, gap: str | None = None) -> None:
        """Stop the program before it does what tine cannot serve, unless it acts on the world anyway.

        If it goes on, and `gap` names a boundary, the run gets a gap there that needs the world.
        """
        self._engine.guard(detail, remedy)
        if gap:
            self.gap(gap, detail, remedy, needs_world=True)

    def refuse(self, reason: str, hint: str) -> NoReturn:
        """Stop a program that is being served, because it cannot be given what it asks for."""
        self._engine.refuse(reason, hint)

    # An interceptor's own work.

    def part(self, cls: type[P]) -> P:
        """Return the run's one instance of a class, which is made on first use and closed with the run."""

        def make() -> P:
            part = cls(Session(self._engine.main))
            self._engine.on_close.append(part.close)
            return part

        return self._engine.part(cls, make)

    def before_next_step(self, callback: Callable[[], None]) -> None:
        """Call back once, under the lock, before any lane begins a step or the run ends."""
        self._engine.before_next_step.append(callback)

    def around_steps(self, callback: Callable[[], None]) -> None:
        """Call back, under the lock, before each step begins and as each live one ends."""
        self._engine.around_steps.append(callback)

    @property
    def is_in_local_call(self) -> bool:
        """Whether a step is doing its work in this process, as a tool or an SQLite statement does."""
        return self._engine.is_in_local_call

    def comparing(self, left_out: Collection[str] = ()) -> Encoder:
        """Return an encoder for one value that is only compared, such as a call's arguments."""
        return comparing(self._engine.rules, left_out)

    def locked(self) -> AbstractContextManager[None]:
        """Hold the run's lock, and suppress capture."""
        return self._engine.locked()


class Part:
    """An interceptor's own state for one run. See `Session.part`."""

    def __init__(self, session: Session) -> None:
        self.session = session

    def close(self) -> None:
        """Report what is left when the run ends. The part that was made last is closed first."""


class SetUp:
    """What a connection has put off, such as connecting or signing in, and must do before its first live call.

    A served call needs no server, so a replay opens no connection, and a rerun opens one only when it needs it.
    """

    def __init__(self, is_deferred: bool = False) -> None:
        self.is_deferred = is_deferred
        self.actions: list[Callable[[], Any]] = []

    def defer(self, action: Callable[[], Any]) -> None:
        self.actions.append(action)
        self.is_deferred = True

    def catch_up(self) -> None:
        actions, self.actions, self.is_deferred = self.actions, [], False
        for action in actions:
            action()

    async def acatch_up(self) -> None:
        """As `catch_up`, for coroutines. One may defer more while it runs."""
        while self.actions:
            await self.actions.pop(0)()
        self.is_deferred = False
