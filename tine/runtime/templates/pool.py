"""The templates of one experiment, or of one `tine.warm()` block."""

import os
import threading
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from copy import copy
from dataclasses import dataclass, field
from functools import cached_property

from msgspec.structs import replace

from tine.engine.builder import RunBuilder
from tine.engine.plan import Alike, Plan
from tine.errors import RefusedError
from tine.objects.codec import encode
from tine.objects.ids import Id
from tine.objects.model import RunRecord, Step
from tine.runtime.launcher import Launch
from tine.runtime.templates import alike
from tine.runtime.templates.template import NoCopyError, Template, can_copy
from tine.store.journal import JournalFile
from tine.store.source import ObjectSource
from tine.store.store import Store

_MOST_IDLE = 6  # Each holds all the memory of its program.
_MOST_ATTEMPTS = 2  # After so many obstacles in a row, a program is not run again only to meet another.
_MOST_STEPS = 50_000

CURRENT: "ContextVar[Templates | None]" = ContextVar("templates", default=None)


@dataclass(eq=False)
class _Group:
    """Runs whose replays begin in the same way."""

    runs: list[tuple[ObjectSource, RunRecord]] = field(default_factory=list)
    name: bytes = field(default_factory=lambda: os.urandom(16))

    @cached_property
    def alike(self) -> Alike:
        return alike.in_common(self.runs)


@dataclass
class _Slot:
    lock: threading.Lock = field(default_factory=threading.Lock)  # Whoever starts the template holds this.
    template: Template | None = None
    failure: NoCopyError | RefusedError | None = None
    users: int = 0


class Templates:
    """A template costs one more process, so only the runs that are expected get one, unless `for_any_rerun`."""

    def __init__(self, *, for_any_rerun: bool = False) -> None:
        self._for_any_rerun = for_any_rerun
        self.is_interrupted = False  # Ctrl-C has ended the programs, and no other must take their place.
        self._lock = threading.Lock()
        self._reruns: Counter[Id] = Counter()
        self._groups: dict[Id, _Group] = {}
        self._slots: dict[bytes, _Slot] = {}  # The one that was used last comes last.
        self._obstacles: dict[tuple[str, ...], list[NoCopyError]] = defaultdict(list)  # By the program that met them.
        self._checked: set[tuple[Store, Id]] = set()

    def expect_reruns(self, runs: Iterable[Id]) -> None:
        """Note a run once for each time that it, or a fork of it, is going to be rerun."""
        self._reruns.update(runs)

    def expect_replays(self, runs: Iterable[tuple[ObjectSource, Id, RunRecord]]) -> None:
        groups: dict[bytes, _Group] = defaultdict(_Group)
        launched = [each for each in runs if not each[2].base and (each[2].manifest.launch or each[2].manifest.harness)]
        for source, id_, run in launched if len(launched) > 1 else ():
            self._groups[id_] = groups[alike.start_of(run.manifest)]
            self._groups[id_].runs.append((source, run))

    def is_expected(self, plan: Plan, run: Id, base: Id) -> bool:
        if plan.mode == "replay":
            return run in self._groups
        return self._for_any_rerun or self._reruns[base] > 1

    def is_checked(self, store: Store, run: Id) -> bool:
        return (store, run) in self._checked

    def keep_at_hand(self, store: Store, run: Id, steps: Mapping[Id, Step]) -> None:
        """Note that all bytes of a run have been checked. Each of its trials has its steps, and need not read them."""
        if len(store.steps_at_hand) > _MOST_STEPS:
            store.steps_at_hand.clear()
        store.steps_at_hand.update(steps)
        self._checked.add((store, run))

    @contextmanager
    def in_use(self) -> Iterator[None]:
        token = CURRENT.set(self)
        try:
            yield
        finally:
            CURRENT.reset(token)

    def execute(self, plan: Plan, launch: Launch, source: ObjectSource, journal: JournalFile) -> RunBuilder:
        """Run a program from a copy of its template, or raise `NoCopyError`."""
        assert plan.run
        run = source.run(plan.run)
        group = self._groups[plan.run] if plan.mode == "replay" else None
        if why := _obstacle(plan, run, group):
            raise NoCopyError(why)
        plan = replace(plan, hash_seed=launch.environ.get("PYTHONHASHSEED"))
        common, command = group.alike if group else None, launch.command
        if common and common.words:
            if list(command[1:]) == list(run.manifest.launch[1:]):
                command = command[: common.words]
            else:  # All runs were given one command.
                common = replace(common, words=0)
        point = group.name if group else [run.base or plan.run, len(run.steps) if run.base else None]
        shared = replace(plan, run=None, file=None, scratch="", max_cost=None, timeout=None)
        key = ascii([point, encode(shared), command, launch.folder, sorted(launch.environ.items())]).encode()
        with self._slot(key) as slot:
            with slot.lock:
                if slot.template and slot.template.is_out_of_date():
                    raise NoCopyError("its code or its files have changed since its process was held")
                if not (slot.template or slot.failure):
                    self._start(slot, plan, launch, source.blob(run.manifest.stdin), common)
            if slot.failure:
                raise copy(slot.failure)
            assert slot.template
            return slot.template.execute(plan, launch, journal)

    def close(self) -> None:
        self._trim(0)
        for store, _ in self._checked:
            store.steps_at_hand.clear()

    def _start(self, slot: _Slot, plan: Plan, launch: Launch, stdin: bytes, common: Alike | None) -> None:
        met = self._obstacles[plan.mode, *alike.program_of(launch.command)]
        if len(met) >= _MOST_ATTEMPTS:
            slot.failure = met[-1]
            return
        try:
            slot.template = Template(plan, launch, stdin, common)
            met.clear()
        except (NoCopyError, RefusedError) as error:
            slot.failure = error
            if isinstance(error, NoCopyError) and error.is_of_program:
                met.append(error)

    @contextmanager
    def _slot(self, key: bytes) -> Iterator[_Slot]:
        with self._lock:
            slot = self._slots[key] = self._slots.pop(key, _Slot())
            slot.users += 1
        try:
            yield slot
        finally:
            with self._lock:
                slot.users -= 1
            self._trim(_MOST_IDLE)

    def _trim(self, most: int) -> None:
        with self._lock:
            idle = [key for key, slot in self._slots.items() if slot.template and not slot.users]
            templates = [self._slots.pop(key).template for key in idle[: max(0, len(idle) - most)]]
        for template in filter(None, templates):
            template.close()


def _obstacle(plan: Plan, run: RunRecord, group: _Group | None) -> str:
    if not can_copy():
        return "a process can be copied only on Linux 5.3 or later"
    if plan.allow_effects:
        return "it may perform effects"
    if why := alike.obstacle(run.manifest, among_runs=group is not None):
        return why
    if group and len(group.runs) == 1:
        return "no other run has its program, variables, input and settings"
    return ""
