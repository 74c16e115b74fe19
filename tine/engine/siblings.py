"""What the processes of one run tell each other.

Each worker process has an engine of its own, and all write to one journal. They must still agree on which recorded
steps are taken, what came before a new step, what is spent, and which files the overlay holds. Each appends its news to
one file, and reads the others' before it acts. Until a second process starts, there is no file.
"""

import fcntl
import json
import os
import time
from _thread import RLock
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal

from tine import descriptors
from tine.engine.lanes import Lane
from tine.engine.matcher import Decision, Matcher, Progress, Query, WaitFor
from tine.engine.plan import Plan

Kind = Literal["progress", "finished", "owned", "stopped", "cost"]

PATIENCE_SECONDS = 30  # Another process may have yet to import its libraries.
# These are taken now, before any interceptor replaces them.
_open, _write, _getpid, _monotonic_ns = os.open, os.write, os.getpid, time.monotonic_ns


class Siblings:
    def __init__(self, plan: Plan, matcher: Matcher) -> None:
        self._plan, self._matcher, self._lock = plan, matcher, RLock()
        self._descriptor: int | None = None
        self._position = 0
        self._unsent: list[tuple[Kind, Any]] = []
        self._unread: dict[Kind, list[Any]] = defaultdict(list)
        self._starters: dict[str, Lane] = {}  # These lanes of ours have handed work to another process.
        self._name = f"{_getpid()} {_monotonic_ns()}"  # A process keeps its id through `exec`.
        if plan.worker or plan.handover:
            self._join()
        if plan.handover and not plan.worker:
            self.catch_up()

    @property
    def exist(self) -> bool:
        return self._descriptor is not None

    def started_by(self, lane: Lane) -> None:
        """Note that a lane hands work to another process."""
        self._starters[lane.name] = lane
        self.share()

    @property
    def has_workers(self) -> bool:
        return bool(self._starters)

    def share(self) -> None:
        """Begin to tell other processes, with all that has happened so far."""
        if not self.exist:
            self._join()
            for kind, value in self._unsent:
                self.tell(kind, value)
            self.tell("progress", self._matcher.progress())
        self.catch_up()

    def take_over(self, earlier: "Siblings") -> None:
        """In a copy of a process, keep the news that it has yet to tell."""
        self._unsent = earlier._unsent

    def tell(self, kind: Kind, value: Any) -> None:
        if self._descriptor is None:
            self._unsent.append((kind, value))
        else:
            _write(self._descriptor, json.dumps([self._name, kind, value]).encode() + b"\n")

    def news(self, kind: Kind) -> list[Any]:
        """Return what the others have told of this kind since the last call."""
        if self._descriptor is None:
            return []
        with self._lock:
            data = os.pread(self._descriptor, os.fstat(self._descriptor).st_size - self._position, self._position)
            *lines, unfinished = data.split(b"\n")
            self._position += len(data) - len(unfinished)
            for process, told, value in map(json.loads, lines):
                if process != self._name:
                    self._unread[told].append(value)
            return self._unread.pop(kind, [])

    def catch_up(self) -> None:
        for progress in self.news("progress"):
            self._matcher.catch_up(Progress(*progress))
        for name, step, parents in self.news("finished"):
            ancestors = [other for other in self._starters if name.startswith(f"{other}/")]
            if ancestors:
                self._starters[max(ancestors, key=len)].add_tip(step, frozenset(parents))

    def decide(self, query: Query) -> Decision:
        """Ask the matcher, while no other process does."""
        if self._descriptor is None or not self._plan.run:
            return self._matcher.decide(query)
        with self.alone():
            self.catch_up()
            decision = self._matcher.decide(query)
            self.tell("progress", self._matcher.progress())
        return decision

    def is_over(self, wait: WaitFor) -> bool:
        self.catch_up()
        return self._matcher.is_over(wait)

    def _join(self) -> None:
        path = os.path.join(self._plan.scratch, "siblings")
        self._descriptor = descriptors.keep(_open(path, os.O_RDWR | os.O_APPEND | os.O_CREAT, 0o600))

    @contextmanager
    def alone(self) -> Iterator[None]:
        """Keep the other processes out of such a block."""
        if (descriptor := self._descriptor) is None:
            yield
            return
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        try:
            yield
        finally:
            fcntl.flock(descriptor, fcntl.LOCK_UN)
