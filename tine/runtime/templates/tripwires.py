"""Holds the template of several runs at the first thing that it could observe and that they do not have in common.

Its engine plays back one of those runs. Any look at that record holds the process first, unless all the runs would
give the same answer. So does a look at arguments or at a file that differs between them.

There is one exception. The times, ids and random numbers that a library reads while it is imported differ in every
recording, and are housekeeping: all copies have those of the one run.
"""

import dis
import random
import re
import sys
import threading
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from functools import partial
from itertools import islice
from types import FrameType, ModuleType
from typing import Any

from tine.capture.reads import LOADING
from tine.engine.engine import Engine
from tine.engine.plan import Alike
from tine.engine.reads import RecordedReads
from tine.engine.session import Session
from tine.objects.reads import QueueName
from tine.runtime.templates.process import ObstacleError

_OF_THE_RECORD = ("playback", "matcher", "sleeps", "recorded", "reads")
_ARGUMENTS = ("argv", "orig_argv")
_THREAD_STARTERS = ("_start_new_thread", "_start_joinable_thread")
_TEST = re.compile(r"POP_JUMP_\w*IF_(TRUE|FALSE)|TO_BOOL|UNARY_NOT")


class Tripwires:
    def __init__(self, engine: Engine, alike: Alike, command: Sequence[str], hold: Callable[[], None]) -> None:
        self._engine, self._hold = engine, hold
        self._real = {name: getattr(engine, name) for name in _OF_THE_RECORD}
        self._reads: RecordedReads = engine.reads
        self._same_reads = Counter(dict(alike.reads))
        self._taken: Counter[QueueName] = Counter()
        self._seeds: dict[tuple[QueueName, int], int] = {}
        self._seeded: dict[tuple[QueueName, int], random.Random] = {}
        self._shared_words = alike.words
        self._own_words = len(command) - alike.words if alike.words else 0
        if self._own_words and sys.argv[1:][-self._own_words :] != command[alike.words :]:
            raise ObstacleError("the commands of the runs differ in more than the program's arguments")
        shared = {name: getattr(engine.recorded, name) for name in alike.fields}
        known: dict[str, dict[str, Any]] = {"recorded": shared, "reads": {"read": self._read}}
        for name in _OF_THE_RECORD:
            setattr(engine, name, _Tripwire(self._tripping(name), known.get(name, {})))
        Session(engine.main).files.on_undecided = hold
        self._starters = {name: vars(threading)[name] for name in _THREAD_STARTERS if name in vars(threading)}
        for name in self._starters:
            setattr(threading, name, partial(self._start_thread, name))
        if alike.words:
            sys.__class__ = type("module", (ModuleType,), {name: self._argument_list(name) for name in _ARGUMENTS})

    def remove(self) -> None:
        sys.__class__ = ModuleType
        vars(threading).update(self._starters)
        vars(self._engine).update(self._real)
        Session(self._engine.main).files.on_undecided = None

    def find_seeded(self, generators: Collection[random.Random]) -> None:
        """A generator that a library has made and not yet used can still get each run's own seed."""
        places = {random.Random(seed).getstate(): place for place, seed in self._seeds.items()}
        for generator in generators if places else ():
            if place := places.get(random.Random.getstate(generator)):
                self._seeded[place] = generator

    def catch_up(self, command: Sequence[str]) -> None:
        """In a copy, whose engine now plays back its own run, pass over what the template has observed for it."""
        for name, count in self._taken.items():
            for n, value in enumerate(self._engine.reads.pass_over(name, count)):
                if generator := self._seeded.get((name, n)):
                    random.Random.seed(generator, value)
        for words in (sys.argv, sys.orig_argv) if self._shared_words else ():
            words[len(words) - self._own_words :] = command[self._shared_words :]

    def _tripping(self, name: str) -> Callable[[], Any]:
        def real() -> Any:
            self._hold()
            return getattr(self._engine, name)

        return real

    def _start_thread(self, name: str, *arguments: Any, **options: Any) -> Any:
        """Afterwards it would be too late for a copy."""
        self._hold()
        return self._starters[name](*arguments, **options)

    def _read(self, name: QueueName, real: Callable[[], int]) -> int:
        _, reader, kind = name
        is_housekeeping = reader.endswith(LOADING) and not kind.startswith("seed ")  # numpy's is for the program.
        if not (is_housekeeping or self._taken[name] < self._same_reads[name]):
            self._hold()
            return self._engine.reads.read(name, real)
        value = self._reads.read(name, real)
        if kind == "seed":
            self._seeds[name, self._taken[name]] = value
        self._taken[name] += 1
        return value

    def _argument_list(self, name: str) -> property:
        def get(module: ModuleType) -> Any:
            if not _uses_only_first_word(sys._getframe(1), name):
                self._hold()
            return vars(module)[name]

        def set_(module: ModuleType, value: Any) -> None:
            self._hold()
            vars(module)[name] = value

        return property(get, set_)


def _uses_only_first_word(frame: FrameType, name: str) -> bool:
    """Return whether the expression is `sys.argv[0]`, or a test that there is one. Many libraries have those."""
    ahead = (each for each in dis.get_instructions(frame.f_code) if each.offset >= frame.f_lasti)
    match [(each.argrepr if each.opname == "BINARY_OP" else each.opname, each.argval) for each in islice(ahead, 3)]:
        case [("LOAD_ATTR", attribute), ("LOAD_CONST" | "LOAD_SMALL_INT", 0), (use, _)]:
            return attribute == name and use in ("BINARY_SUBSCR", "STORE_SUBSCR", "[]")
        case [("LOAD_ATTR", attribute), (test, _), _]:
            return attribute == name and bool(_TEST.fullmatch(test))
    return False


class _Tripwire:
    """Stands for a part of the engine. For any attribute but the `known` ones, it asks `real` for that part."""

    def __init__(self, real: Callable[[], Any], known: dict[str, Any]) -> None:
        self.__real = real
        vars(self).update(known)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__real(), name)
