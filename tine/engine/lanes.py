"""Lanes: the tasks, threads and pool jobs of a program, under names that are the same in every run.

A lane is named `parent/function#n`. The count is for each function, because live I/O starts helpers that a replay
does not. Two context variables say which lane the running code belongs to, and whether capture is suppressed in it.
"""

import re
import sys
import threading
from _thread import RLock
from collections import Counter
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from types import FrameType
from typing import Any, NoReturn, Protocol
from weakref import WeakKeyDictionary, ref

from tine.engine import frames
from tine.objects.codec import escape_surrogates
from tine.objects.ids import Id


class Owner(Protocol):
    """What a lane needs to know of its engine."""

    folder: str
    lock: RLock
    closed: bool
    detached: bool
    covers_process: bool
    is_background: bool
    is_warm: bool
    offspring: list["Lane"]

    def finished_in_worker(self, lane: str, step: Id, parents: frozenset[Id]) -> None: ...


WORKER = "@"  # This ends the name of the first lane of a worker process, or of one of its jobs.
_JOB = re.compile(rf".*#[\d.]+{WORKER}")


def job_of(lane: str) -> str:
    """Return the worker's or the job's lane that a lane is part of, or "" if it is of the first process."""
    found = _JOB.match(lane) if WORKER in lane else None
    return found[0] if found else ""


class Lane:
    """One task, thread or pool job of a run."""

    def __init__(self, owner: Owner, name: str, parent: "Lane | None" = None, is_recorded: bool = True) -> None:
        self.owner, self.name, self.parent = owner, name, parent
        # A replay also runs the code that came before the recording began. That is guarded, and not compared.
        self.is_recorded = is_recorded
        self.tips: frozenset[Id] = parent.tips if parent else frozenset()  # The latest steps that it can have seen.
        self.task: int | None = None
        self.ended = self.is_own = False
        self._started_at: str | None = parent.site() if parent else None
        self._spawned: Counter[str] = Counter()
        # A debugger looks in these two for the code that waits for a call.
        self.started_in = threading.get_ident()
        self.weak_task: Callable[[], Any] | None = None

    @property
    def is_answered(self) -> bool:
        """Whether its calls and reads go to the engine. Those before a warm run get its background."""
        return self.is_recorded or self.owner.is_warm

    def site(self) -> str | None:
        """Return the program's own line that is running, or else the one that started the lane."""
        return frames.site(self.owner.folder) or self._started_at

    def spawn(self, function: Any) -> "Lane | None":
        if not self.is_recorded:
            return None
        function = getattr(function, "func", function)  # It may be a partial.
        label = escape_surrogates(getattr(function, "__name__", None) or type(function).__name__)
        with self.owner.lock:
            self._spawned[label] += 1
            lane = Lane(self.owner, f"{self.name}/{label}#{self._spawned[label]}", self)
            code = getattr(function, "cr_code", None) or getattr(function, "__code__", None)
            lane.is_own = bool(self.owner.is_warm and code and frames.is_own_file(code.co_filename))
            return lane

    def will_tell_its_end(self) -> None:
        """A request's run waits for such a lane, if the program's own code runs in it."""
        if self.is_own:
            self.owner.offspring.append(self)

    def adopt_running_task(self) -> None:
        task = running_task()
        self.task, self.weak_task = id(task), task and ref(task)

    def finished(self, step: Id, parents: frozenset[Id]) -> None:
        self.add_tip(step, parents)
        if job_of(self.name):
            self.owner.finished_in_worker(self.name, step, parents)

    def add_tip(self, step: Id, parents: frozenset[Id]) -> None:
        """Make a step a tip of this lane and of its ancestors, which may join it. Siblings cannot see the step."""
        lane: Lane | None = self
        while lane:
            lane.tips = lane.tips - parents | {step}
            lane = lane.parent


class Blocked(BaseException):
    """What was typed at a debugger's prompt would have acted. An SDK would retry an `Exception`, and then hide it."""


class Onlooker(Lane):
    """The lane of what is typed at a debugger's prompt. It takes nothing from the record, and may not act."""

    def __init__(self, owner: Owner) -> None:
        super().__init__(owner, "prompt", is_recorded=False)
        self.adopt_running_task()

    @property
    def is_answered(self) -> bool:
        return True  # Each call must come to the engine, which blocks it.

    def spawn(self, function: Any) -> Lane:
        if not hasattr(function, "cr_code"):  # It could outlast the prompt.
            block("a new thread")
        return Onlooker(self.owner)


def is_onlooker() -> bool:
    return type(_lane.get()) is Onlooker


def block(what: str) -> NoReturn:
    raise Blocked(f"tine blocked {what}: the debugger only looks")


@dataclass(slots=True, eq=False)
class Suppression:
    """Capture is suppressed in this context. Threads and tasks that start meanwhile inherit that."""

    live: bool = False  # A live call is running, and not tine's own work.
    over: bool = False  # The tool has returned, so what it left running is the program's again.
    read_only_tool: tuple[str, Lane] | None = None


class _PerThread(threading.local):
    locks = 0  # The thread is inside this many `locked` blocks.


OWN_WORK, LIVE_CALL, LIFTED = Suppression(), Suppression(live=True), Suppression(over=True)

_lane: ContextVar[Lane | None] = ContextVar("tine.lane", default=None)
_suppression: ContextVar[Suppression | None] = ContextVar("tine.suppression", default=None)
_new_tasks: WeakKeyDictionary[Any, Lane] = WeakKeyDictionary()
_process_lane: Lane | None = None
_thread = _PerThread()
_postponed: list[Callable[[], object]] = []  # These signal handlers wait for the main thread.


def cover_process(main: Lane | None) -> None:
    """Give this lane to all code of the process that has no other."""
    global _process_lane
    _process_lane = main
    if main:
        main.owner.covers_process = True


def process_lane() -> Lane | None:
    return _process_lane


def current() -> Lane | None:
    """Return the lane of the calling code. There is none outside a run, or while capture is suppressed."""
    lane = _lane.get()
    if lane is None or lane.owner.detached:
        lane = None if lane and not lane.owner.covers_process else _process_lane
    if lane is None or lane.owner.detached or suppression():
        return None
    task = running_task()
    if task is not None and id(task) != lane.task:
        own = _new_tasks.pop(task, None) or lane.spawn(task.get_coro())
        if own:
            own.task = id(task)
            _lane.set(own)
            return own
    return lane


def in_a_run() -> Lane | None:
    """As `current`, but also None where the code is only observed, for the background of other runs."""
    lane = current()
    return lane if lane and not lane.owner.is_background else None


def around_tool() -> Lane | None:
    """Return the lane whose live tool is running here."""
    lane = _lane.get() or _process_lane
    return lane if lane and is_live_call() and not lane.owner.closed else None


def running_task() -> Any:
    asyncio = sys.modules.get("asyncio")
    loop = getattr(asyncio, "_get_running_loop", type(None))()  # It is absent while asyncio is being imported.
    return asyncio.current_task(loop) if asyncio and loop else None


def name_task(task: Any, lane: Lane) -> None:
    _new_tasks[task], lane.weak_task = lane, ref(task)
    if lane.is_own:
        lane.will_tell_its_end()
        task.add_done_callback(lambda _: setattr(lane, "ended", True))


def suppression() -> Suppression | None:
    found = _suppression.get()
    return found if found and not found.over else None


def is_live_call() -> bool:
    found = suppression()
    return found is not None and found.live


class suppress_capture:
    """No interceptor sees what happens in this block. It is for tine's own work, and for a live call on its way out.

    `failed` is told of an exception that leaves the block.
    """

    def __init__(self, why: Suppression | None = OWN_WORK, failed: Callable[[BaseException], None] | None = None):
        self._why, self._failed = why, failed

    def __enter__(self) -> None:
        self._before = _suppression.get()
        try:
            _suppression.set(self._why)
        except BaseException:  # A signal handler has raised, so `__exit__` will not run.
            _suppression.set(self._before)
            raise

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        _suppression.set(self._before)  # reset() would fail if a finalizer left this block in another context.
        if error is not None and self._failed:
            self._failed(error)
        if _postponed:
            _catch_up()


class locked:
    """Holds a run's lock, suppresses capture, and postpones signal handlers."""

    def __init__(self, lock: RLock) -> None:
        self._lock = lock

    def __enter__(self) -> None:
        _thread.locks += 1
        if type(_lane.get()) is Onlooker:  # The holder may be another thread that has stopped for the debugger.
            self._lock = RLock()
        try:
            self._lock.acquire()
        except KeyboardInterrupt:
            _thread.locks -= 1
            raise
        self._before = _suppression.get()
        _suppression.set(OWN_WORK)

    def __exit__(self, *_: object) -> None:
        _suppression.set(self._before)
        self._lock.release()
        _thread.locks -= 1
        if _postponed:
            _catch_up()


def uninterrupted(function: Callable[..., None]) -> Callable[..., None]:
    """Postpone signal handlers for the whole of a call, from its first instruction."""

    def call(*arguments: Any) -> None:
        _thread.locks += 1
        try:
            function(*arguments)
        finally:
            _thread.locks -= 1
            if _postponed:
                _catch_up()

    return call


_CATCHING_UP = (suppress_capture.__exit__.__code__, uninterrupted(print).__code__)


def outside_own_work(handler: Callable[[], object], interrupted: FrameType | None) -> None:
    """Run a signal handler now, or as soon as an exception from it would do no harm. What it does is captured."""
    if _thread.locks or (interrupted and interrupted.f_code in _CATCHING_UP):
        _postponed.append(handler)
    else:
        is_in_a_tool = suppression() not in (None, OWN_WORK, LIVE_CALL)
        with suppress_capture(_suppression.get() if is_in_a_tool else None):
            handler()


def _catch_up() -> None:
    while _postponed and not _thread.locks and threading.current_thread() is threading.main_thread():
        outside_own_work(_postponed.pop(0), None)


class entered:
    """Runs a block in a lane. It is no generator, which a signal handler could leave to restore the lane much later."""

    def __init__(self, lane: Lane | None, suppressed: Suppression | None = None) -> None:
        self._lane, self._suppressed = lane, suppressed

    def __enter__(self) -> None:
        self._before = _lane.get(), _suppression.get()
        try:
            _lane.set(self._lane)
            _suppression.set(self._suppressed)
        except BaseException:  # A signal handler has raised, so `__exit__` will not run.
            self.__exit__()
            raise

    @uninterrupted
    def __exit__(self, *_: object) -> None:
        _lane.set(self._before[0])
        _suppression.set(self._before[1])
