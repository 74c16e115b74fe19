"""Runs inside a template. It holds the program, makes copies when the launcher asks, and sends each on its way.

The launcher writes a line: the scratch folder of a new copy, or the id of one that has ended. The answer is a number:
the id of the copy, or its exit code.
"""

import atexit
import gc
import os
import signal
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

import msgspec

from tine import descriptors, sandbox
from tine.capture import clock, randomness, stdio
from tine.engine import waiting
from tine.engine.engine import Engine
from tine.engine.events import Stopped, append_event
from tine.engine.plan import Plan
from tine.engine.session import Session
from tine.runtime.templates.process import ObstacleError, Process, fork
from tine.runtime.templates.stand_in import StandIn
from tine.runtime.templates.tripwires import Tripwires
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
        if not self._alike:
            self._engine.playback.at_fork_point = self._hold
            self._engine.before_second_process = self._refuse_second_process
            return
        self._engine.before_second_process = self._hold
        try:
            self._tripwires = Tripwires(self._engine, self._alike, command, self._hold)
        except ObstacleError as obstacle:
            give_up(self._journal, str(obstacle))

    def _refuse_second_process(self) -> None:
        """Nothing would hold that one, and it could go live."""
        if not self._has_held:
            with self._engine.locked():
                give_up(self._journal, "it starts a worker process or calls exec")

    def _hold(self) -> None:
        """Only a copy returns from this. Nothing of the program runs meanwhile: no handler, and no finalizer."""
        if self._has_held:
            return
        with self._engine.locked():
            self._has_held, since, collects = True, _monotonic(), gc.isenabled()
            gc.disable()
            try:
                process = self._come_to_rest()
                mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
                self._stand_in.leave()
                scratch = self._serve()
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
        if why := Session(engine.main).files.immovable:
            raise ObstacleError(why)
        if engine.reads.has_run_out_of_timers():
            raise ObstacleError("it reads a timer more often than the recording did")
        engine.recorder.flush()
        sandbox.stop_broker()
        Database.close_all()
        process = Process(engine.plan.scratch)
        if self._tripwires:
            self._tripwires.find_seeded(process.generators)
        return process

    def _serve(self) -> str:
        """Answer the launcher until it hangs up. In a copy, return its scratch folder."""
        _write(self._channel, b"0\n")
        with open(self._channel, "rb", closefd=False) as requests:
            for request in map(os.fsdecode, requests):
                if request.strip().isdecimal():
                    answer = os.waitstatus_to_exitcode(os.waitpid(int(request), 0)[1])
                elif (answer := fork()) == 0:
                    return request.removesuffix("\n")
                _write(self._channel, b"%d\n" % answer)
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


def give_up(journal: JournalFile, why: str) -> NoReturn:
    with suppress(OSError):
        append_event(journal, Stopped("refused", why))
    _exit(1)
