"""pdb in a replay, with commands that move between steps. Its input and output go through the launcher."""

import bdb
import ctypes
import io
import pdb
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from types import CodeType, FrameType
from typing import IO, Any, NoReturn, cast

from tine.engine import lanes
from tine.engine.frames import absolute, relative
from tine.runtime.debugger import stack
from tine.runtime.debugger.base import NEXT, Debugger
from tine.runtime.debugger.channel import Ask, Channel, Left, Say, Typed
from tine.runtime.debugger.looking import assigned, looking, streams
from tine.runtime.debugger.stack import Stack

_libc = ctypes.CDLL(None)


class Prompt(Debugger):
    def at_step(self, n: int, name: str, frames: Stack) -> None:
        self._shell().open(f"before step {n} of {len(self.engine.playback.steps)}: {name}", frames, step=n)

    def at_failed(self, why: str, frames: Stack, error: BaseException | None) -> None:
        self._shell().open(why, frames, has_failed=True)

    def at_breakpoint(self, frame: FrameType) -> None:
        self._shell().open("breakpoint()", stack.of_lane(lanes.current(), frame))

    @cached_property
    def _threads(self) -> threading.local:
        return threading.local()

    def _shell(self) -> "Shell":
        """Python traces each thread on its own, so each has its own pdb."""
        if not hasattr(self._threads, "shell"):
            with self.engine.lock, looking(self.engine):
                self._threads.shell = Shell(self)
        shell: Shell = self._threads.shell
        return shell


class Shell(pdb.Pdb):
    def __init__(self, debugger: Prompt) -> None:
        self._debugger, self._engine = debugger, debugger.engine
        self._console = cast(IO[str], _Console(debugger.channel))
        # A project's .pdbrc could be a stranger's.
        super().__init__(stdin=self._console, stdout=self._console, nosigint=True, readrc=False)
        self._frames: Stack = []  # These three describe a stop that the engine has made, and no trace function.
        self._step: int | None = None
        self._has_failed = False
        self._scratch: set[tuple[CodeType, str]] = set()  # These variables were made at the prompt.
        self.reset()
        for name, line, condition in debugger.wish.breakpoints:
            if not self.get_break(file := absolute(name, self._engine.folder), line):
                self.set_break(file, line, cond=condition)

    def open(self, why: str, frames: Stack, step: int | None = None, has_failed: bool = False) -> None:
        """Show the prompt. Afterwards trace the program, if a command or a breakpoint needs that."""
        sys.settrace(None)
        running = [frame for frame, _ in stack.running(sys._getframe())]
        self.botframe, self._frames, self._step, self._has_failed = running[0], frames, step, has_failed
        try:
            self._console.write(f"{why}\n")
            self.interaction(frames[stack.focus(frames)][0], None)
        finally:
            self._frames, self._step, self._has_failed = [], None, False
        if not has_failed and (self.breaks or self.stoplineno != -1):
            shown = [frame for frame, _ in frames]
            # As in pdb, `next` does not trace the calls that it steps over.
            inner = shown[shown.index(self.stopframe) + 1 :] if self.stopframe in shown else []
            for frame in (*running, *shown):
                if not (frame in inner or stack.is_plumbing(frame)) or self.break_anywhere(frame):
                    frame.f_trace = self.trace_dispatch
            sys.settrace(self.trace_dispatch)

    # Moving between steps

    def do_forward(self, arg: str) -> bool:
        """forward
        Go on to just before the next step."""
        if self._has_failed or {*self._steps()} <= {*self._debugger.begun, self._step}:
            self.error("there is no later step; `continue` runs to the end")
            return False
        self._debugger.at = NEXT
        return bool(self.do_continue(""))

    def do_back(self, arg: str) -> bool:
        """back
        Execute again from the record, up to just before the previous step."""
        earlier = [n for n in self._steps() if n < self._step] if self._step else self._debugger.begun
        if not earlier:
            self.error("there is no earlier step")
            return False
        self._leave(earlier[-1])

    def do_goto(self, arg: str) -> bool:
        """goto N
        Go to just before step N. If that has passed, execute again from the record."""
        if not (arg.isdecimal() and (n := int(arg)) in self._steps()):
            self.error(f"give a step from 1 to {len(self._engine.playback.steps)} that no worker process makes")
            return False
        if self._has_failed or n == self._step or n in self._debugger.begun:
            self._leave(n)
        self._debugger.at = n
        return bool(self.do_continue(""))

    def do_run(self, arg: str) -> bool:
        """run, restart
        Execute again from the record, up to just before the first step."""
        return self.do_goto("1")

    def do_quit(self, arg: str) -> bool:
        """q(uit), exit
        End the replay. After a failure it runs out, and gives its verdict."""
        if not self._has_failed:
            self._leave(None)
        self._debugger.at = None
        self._debugger.at_failure = False
        return bool(self.do_continue(""))

    do_restart = do_run
    do_q = do_exit = do_EOF = do_quit

    def _steps(self) -> list[int]:
        return [n for n, step in enumerate(self._engine.playback.steps, 1) if not lanes.job_of(step.lane)]

    def _leave(self, at: int | None) -> NoReturn:
        kept = [each for each in bdb.Breakpoint.bpbynumber if each and each.enabled and not each.temporary]
        folder = self._engine.folder  # Earlier code gets a new one each time.
        self._debugger.channel.send(Left(at, [(relative(each.file, folder), each.line, each.cond) for each in kept]))
        self._debugger.halt()

    # Where pdb runs what a person has typed

    def interaction(self, *arguments: Any) -> None:
        with self._held():
            super().interaction(*arguments)

    def bp_commands(self, frame: FrameType) -> Any:
        with self._held():
            return super().bp_commands(frame)

    def break_here(self, frame: FrameType) -> bool:
        if self._debugger.is_on_its_way:
            return False
        if not any(each.cond for each in self.get_breaks(frame.f_code.co_filename, frame.f_lineno)):
            return super().break_here(frame)
        with self._held():
            return super().break_here(frame)

    @contextmanager
    def _held(self) -> Iterator[None]:
        """The lock keeps other threads from their next step."""
        with self._engine.lock:
            with suppress(Exception):
                sys.stdout.flush()
            try:
                with looking(self._engine), streams(self._console, self._console):
                    self.stdin, self.stdout = sys.stdin, sys.stdout  # pdb puts these in place for all threads.
                    yield
            finally:
                self.stdin = self.stdout = self._console
                self._debugger.report_changes()

    def default(self, line: str) -> None:
        with self._noting_changes(line.removeprefix("!")):
            super().default(line)

    def _getval(self, arg: str) -> Any:
        """`p` and its like take an expression, which can assign too."""
        with self._noting_changes(arg):
            return super()._getval(arg)

    @contextmanager
    def _noting_changes(self, source: str) -> Iterator[None]:
        assert self.curframe
        frame, targets = self.curframe, assigned(source)
        variables = vars(self).get("curframe_locals", None) or frame.f_locals
        before, globals_before = dict(variables), dict(frame.f_globals)
        try:
            yield
        finally:
            self._scratch |= {(frame.f_code, name) for name in variables.keys() - before.keys()}
            own = {name for name in before if (frame.f_code, name) not in self._scratch}
            if variables is not frame.f_globals:  # The line may have a `global` statement.
                own |= {name for name, value in globals_before.items() if frame.f_globals.get(name) is not value}
            self._debugger.changes += [each for each in targets if not each.isidentifier() or each in own]
            if targets and sys.version_info < (3, 13):  # Python does this only as a trace function returns.
                ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), 0)

    def do_jump(self, arg: str) -> Any:
        self._debugger.changes.append("the next line")
        return super().do_jump(arg)

    do_jump.__doc__ = pdb.Pdb.do_jump.__doc__
    do_j = do_jump

    # tine's own frames stay out of sight

    def get_stack(self, f: FrameType | None, t: Any) -> tuple[Stack, int]:
        frames = self._frames or stack.shown(super().get_stack(f, t)[0])
        return frames, next((n for n, (frame, _) in enumerate(frames) if frame is f), len(frames) - 1)

    def stop_here(self, frame: FrameType) -> bool:
        return super().stop_here(frame) and not stack.serves_tine(frame)


class _Console(io.TextIOBase):
    """The launcher's terminal. A line that has not ended when input is needed is the prompt."""

    def __init__(self, channel: Channel) -> None:
        self._channel, self._line = channel, ""

    def write(self, text: str) -> int:
        whole, end, self._line = (self._line + text.encode(errors="backslashreplace").decode()).rpartition("\n")
        if end:
            self._channel.send(Say(whole))
        return len(text)

    def readline(self, size: int = -1) -> str:  # type: ignore[override]
        prompt, self._line = self._line, ""
        with _deaf_to_ctrl_c(), suppress(OSError):
            self._channel.send(Ask(prompt))
            if isinstance(typed := self._channel.receive(), Typed) and typed.line is not None:
                return typed.line + "\n"
        return ""


@contextmanager
def _deaf_to_ctrl_c() -> Iterator[None]:
    """Only the main thread may use the `signal` module, and the prompt can be in any."""
    before = ctypes.create_string_buffer(256)  # It holds a `struct sigaction`.
    _libc.sigaction(signal.SIGINT, None, before)
    _libc.signal(signal.SIGINT, ctypes.c_void_p(signal.SIG_IGN))
    try:
        yield
    finally:
        _libc.sigaction(signal.SIGINT, before, None)
