"""Runs inside a template. It holds the program, makes copies when the launcher asks, and sends each on its way.

The launcher writes a line, and is answered with a number. After "copy" and a scratch folder, that is the id of a new
copy. "lead" does the same, and gives the copy a process group. After "reap" and such an id, it is the exit code.
"""

import atexit
import gc
import json
import os
import signal
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

import msgspec

from tine import descriptors, sandbox
from tine.capture import clock, randomness, sources, stdio
from tine.capture.reads import NEW_VALUE
from tine.engine import frames, waiting
from tine.engine.engine import Engine
from tine.engine.events import Stopped, append_event
from tine.engine.plan import LOOKED_AT, Plan
from tine.engine.session import Session
from tine.objects.reads import QueueName
from tine.runtime.templates.process import ObstacleError, Process, fork
from tine.runtime.templates.stand_in import StandIn
from tine.runtime.templates.tripwires import Tripwires, is_housekeeping
from tine.store.database import Database
from tine.store.journal import JournalFile

_exit, _monotonic, _write = os._exit, time.monotonic, os.write  # taken now, before any interceptor replaces them


class Holder:
    """Make it before the process is confined. `set_out` confines a copy, and is given its command."""

    def __init__(self, engine: Engine, journal: JournalFile, set_out: Callable[[list[str]], None]) -> None:
        assert engine.plan.template
        self._engine, self._journal, self._set_out = engine, journal, set_out
        self._alike, self._channel = engine.plan.template.alike, descriptors.keep(engine.plan.template.channel)
        self._tripwires: Tripwires | None = None
        self._has_held = False
        self._stand_in = StandIn()
        atexit.register(self._end_cheaply)  # The first to be registered is the last to run.
        if os.getppid() != engine.plan.template.launcher:
            give_up(journal, "another program starts it")
        if not self._stand_in.enter():
            give_up(journal, "a process can be copied only with glibc, on x86-64 and ARM64")

    def watch(self, command: Sequence[str]) -> None:
        """Hold the program once it gets to where its executions part."""
        Session(self._engine.main).files.looked_at = {}
        self._engine.before_unshared = self._before_unshared
        if self._alike:
            self._tripwires = Tripwires(self._engine, self._alike, command, self._hold, self._refuse)
        else:
            self._engine.playback.at_fork_point = self._hold

    def _before_unshared(self, what: str) -> None:
        """Several runs may part anywhere. Trials would each run the rest of the prefix, and nobody would know why."""
        if self._alike:
            self._hold()
        elif not self._has_held:
            self._refuse(what)

    def _refuse(self, why: str) -> NoReturn:
        with self._engine.locked():
            give_up(self._journal, why)

    def _hold(self) -> None:
        """Only a copy returns from this. Nothing of the program runs meanwhile: no handler, and no finalizer."""
        if self._has_held:
            return
        with self._engine.locked():
            self._has_held, since, collects = True, _monotonic(), gc.isenabled()
            gc.disable()
            mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGCHLD])  # Coming to rest takes a child.
            try:
                process = self._come_to_rest()
                signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
                self._stand_in.leave()
                scratch = self._serve()
            except KeyboardInterrupt:
                _exit(128 + signal.SIGINT)
            except BaseException as error:
                give_up(self._journal, str(error) if isinstance(error, ObstacleError) else repr(error))
            try:
                self._go_on_as_copy(process, scratch)
            except BaseException as error:
                try:
                    Path(scratch, "failed").write_text(repr(error))
                finally:
                    _exit(1)
            # The time for which the process was held must bring no deadline nearer.
            held = _monotonic() - since
            clock.turn_back(held)
            waiting.turn_back(held)
            if collects:
                gc.enable()
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def _come_to_rest(self) -> Process:
        engine = self._engine
        if self._tripwires:
            self._tripwires.remove()
        files = Session(engine.main).files
        if files.immovable:
            raise ObstacleError(files.immovable)
        if any(map(_would_differ, engine.reads.run_dry())):
            raise ObstacleError(NEW_VALUE)
        Path(engine.plan.scratch, LOOKED_AT).write_text(json.dumps(files.looked_at))
        sources.survey_modules()
        engine.recorder.flush()
        sandbox.stop_broker()
        Database.close_all()
        return Process(engine.plan.scratch)

    def _serve(self) -> str:
        """Answer the launcher until it hangs up. In a copy, return its scratch folder."""
        _write(self._channel, b"0\n")
        running: set[int] = set()
        with suppress(ConnectionError), open(self._channel, "rb", closefd=False) as requests:
            for request in map(os.fsdecode, requests):
                verb, _, argument = request.removesuffix("\n").partition(" ")
                if verb == "reap":
                    answer = os.waitstatus_to_exitcode(os.waitpid(int(argument), 0)[1])
                    running.remove(int(argument))
                else:
                    running.add(answer := fork())
                    if verb == "lead":  # Both do this, since either may be the first to go on.
                        with suppress(OSError):
                            os.setpgid(answer, 0)
                    if answer == 0:
                        return argument
                _write(self._channel, b"%d\n" % answer)
        for copy in running:  # Nobody is left to time them out.
            os.kill(copy, signal.SIGKILL)
        _exit(0)

    def _go_on_as_copy(self, process: Process, scratch: str) -> None:
        descriptors.close(self._channel)
        plan = msgspec.json.decode(Path(scratch, "plan").read_bytes(), type=Plan)
        command = [os.fsdecode(word) for word in Path(scratch, "command").read_bytes().split(b"\0")]
        os.unlink(Path(scratch, "command"))
        self._journal.move_to(Path(plan.journal))
        process.renew(os.path.realpath(scratch))
        randomness.draw_anew()
        self._engine.go_on_with(plan)
        Session(self._engine.main).files.move()
        if self._tripwires:
            self._tripwires.catch_up(command)
        self._set_out(command)
        # Each page that the collector visits must be copied. So it starts its count anew.
        gc.freeze()
        gc.unfreeze()

    def _end_cheaply(self) -> None:
        """Taking the modules apart would copy nearly every page. The run is closed by now, but for its exit code.

        A replay's verdict rests on that code, so only a rerun leaves it out, and only if it ends as its recording did.
        """
        gc.freeze()
        if not self._alike and self._engine.playback.base.outcome.exit_code == 0 and stdio.ends_well():
            _exit(0)


def _would_differ(name: QueueName) -> bool:
    """Return whether fresh processes could be told apart by the real values of this queue."""
    _, reader, kind = name
    if kind.startswith(("file ", "terminal")) or is_housekeeping(name):
        return False
    return reader == frames.OWN or not kind.startswith(("clock", "date", "timer"))


def give_up(journal: JournalFile, why: str) -> NoReturn:
    with suppress(OSError):
        append_event(journal, Stopped("refused", why))
    _exit(1)
