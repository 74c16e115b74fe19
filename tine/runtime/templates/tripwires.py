"""Holds the template of several runs at the first thing that it could observe and that they do not have in common.

Its engine plays back one of those runs. Any look at that record holds the process first, unless all the runs would
give the same answer. So does a look at arguments or at a file that differs between them. The plan is not watched, so
`plan.run` names the right run only after such a look.

There is one exception. Some well-known libraries read times, ids and random numbers for their own logs and traces while
they are imported. Those differ in every recording, and all copies have the ones of one run.
"""

import dis
import os
import re
import sys
import threading
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from itertools import islice
from types import FrameType
from typing import Any, NoReturn

from tine.capture.boundary import Function, Patch, apply
from tine.capture.reads import LOADING
from tine.engine.engine import Engine
from tine.engine.plan import Alike
from tine.engine.reads import RecordedReads
from tine.engine.session import Session
from tine.objects.reads import QueueName

_OF_THE_RECORD = ("playback", "matcher", "sleeps", "recorded", "reads")
_ARGUMENTS = ("argv", "orig_argv")
_THREAD_STARTERS = ("_start_new_thread", "_start_joinable_thread")
_TEST = re.compile(r"POP_JUMP_\w*IF_(TRUE|FALSE)|TO_BOOL|UNARY_NOT")
_WELL_KNOWN = ("logging", "tempfile", "aiohttp", "dateutil", "langsmith", "litellm", "opentelemetry", "rich")


def is_housekeeping(name: QueueName) -> bool:
    """What any other library reads as it is imported may decide what the program does."""
    return name[1].endswith(LOADING) and name[1].removesuffix(LOADING) in _WELL_KNOWN


class Tripwires:
    """`refuse` ends the template or its copy, for the reason that it is given."""

    def __init__(
        self,
        engine: Engine,
        alike: Alike,
        command: Sequence[str],
        hold: Callable[[], None],
        refuse: Callable[[str], NoReturn],
    ) -> None:
        self._engine, self._hold, self._refuse = engine, hold, refuse
        self._real = {name: getattr(engine, name) for name in _OF_THE_RECORD}
        self._reads: RecordedReads = engine.reads
        self._same_reads = Counter(dict(alike.reads))
        self._taken: Counter[QueueName] = Counter()
        self._shared_words = alike.words
        self._own_words = len(command) - alike.words if alike.words else 0
        if self._own_words and sys.argv[1:][-self._own_words :] != command[alike.words :]:
            refuse("the commands of the runs differ in more than the program's arguments")
        shared = {name: getattr(engine.recorded, name) for name in alike.fields}
        known: dict[str, dict[str, Any]] = {"recorded": shared, "reads": {"read": self._read}}
        for name in _OF_THE_RECORD:
            setattr(engine, name, _Tripwire(self._tripping(name), known.get(name, {})))
        Session(engine.main).files.on_undecided = hold
        self._starters = {name: vars(threading)[name] for name in _THREAD_STARTERS if name in vars(threading)}
        for name in self._starters:
            setattr(threading, name, partial(self._start_thread, name))
        # Giving `sys` another class would not do: each module that is imported gets the class of that one.
        self._arguments: dict[str, list[str]] = {name: vars(sys).pop(name) for name in _ARGUMENTS if alike.words}
        if self._arguments:
            vars(sys)["__getattr__"] = self._missing_in_sys
            apply([Patch(os, "open", self._unless_of_the_command)])

    def remove(self) -> None:
        if self._arguments:
            del vars(sys)["__getattr__"]
        for name, words in self._arguments.items():
            vars(sys).setdefault(name, words)  # The program may have put another list there.
        vars(threading).update(self._starters)
        vars(self._engine).update(self._real)
        Session(self._engine.main).files.on_undecided = None

    def catch_up(self, command: Sequence[str]) -> None:
        """In a copy, whose engine now plays back its own run, pass over what the template has observed for it."""
        for name, count in self._taken.items():
            self._engine.reads.pass_over(name, count)
        for words in self._arguments.values():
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
        if not (is_housekeeping(name) or self._taken[name] < self._same_reads[name]):
            self._hold()
            return self._engine.reads.read(name, real)
        self._taken[name] += 1
        return self._reads.read(name, real)

    def _unless_of_the_command(self, original: Function) -> Function:
        """The kernel tells every copy the command of the template."""

        def open_(path: Any, *arguments: Any, **options: Any) -> Any:
            if isinstance(path, str | bytes | os.PathLike) and os.fsdecode(path).endswith("/cmdline"):
                self._refuse("it reads its command from /proc")
            return original(path, *arguments, **options)

        return open_

    def _missing_in_sys(self, name: str) -> list[str]:
        if name not in self._arguments:
            raise AttributeError(f"module 'sys' has no attribute {name!r}", name=name, obj=sys)
        if not _uses_only_first_word(sys._getframe(1), name):
            self._hold()
        return self._arguments[name]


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
