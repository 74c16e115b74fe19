"""Serves a replay to a client of the Debug Adapter Protocol.

debugpy runs without its adapter process. That would be outside the sandbox, and the replay could not connect to it.
"""

import importlib
import os
import socket
import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any, NoReturn

from tine.capture.boundary import Function, Patch, apply
from tine.engine import lanes
from tine.engine.engine import Engine
from tine.engine.plan import Debugging
from tine.runtime.debugger import clock, stack
from tine.runtime.debugger.base import Debugger
from tine.runtime.debugger.channel import LOOPBACK, Left, Say
from tine.runtime.debugger.looking import assigned, looking
from tine.runtime.debugger.stack import Stack

_EVALUATING = ("do_wait_suspend", "handle_breakpoint_condition", "handle_breakpoint_expression")
_CHANGING = {"setVariable": "name", "setExpression": "expression", "goto": ""}
_SET_BREAK = 111  # This is the reason for a stop that pydevd calls CMD_SET_BREAK.


class Editor(Debugger):
    def __init__(self, engine: Engine, wish: Debugging, halt: Callable[[], NoReturn]) -> None:
        super().__init__(engine, wish, halt)
        environ = dict(os.environ)
        os.environ["PYDEVD_DISABLE_FILE_VALIDATION"] = "1"
        debugpy = importlib.import_module("debugpy")
        debugpy.configure(subProcess=False)
        pydevd = sys.modules["pydevd"]
        apply([Patch(pydevd.PyDBDaemonThread, "start", _as_debugger)])
        apply(Patch(pydevd.PyDB, name, self._looking) for name in _EVALUATING)
        # An expression that names no frame is evaluated by a thread that has not stopped.
        variables = sys.modules["_pydevd_bundle.pydevd_vars"]
        apply([Patch(variables, "evaluate_expression", lambda original: self._looking(_answering(original)))])
        # A replay that the client ends must not be taken for a program that ended early.
        apply([Patch(pydevd.PyDevdAPI, "request_terminate_process", lambda _: lambda *_: self._leave())])
        server = socket.create_server((LOOPBACK, wish.port))  # It listens already when its port is told.
        apply([Patch(pydevd, "create_server_socket", lambda _: lambda **_: server)])
        debugpy.listen(address := server.getsockname(), in_process_debug_adapter=True)
        self._pydb = pydevd.get_global_debugger()
        self._pydb.add_dap_messages_listener(_Listener(self.changes))
        hidden = tuple(os.path.dirname(module.__file__ or "") + os.sep for module in (sys.modules["tine"], debugpy))
        pydevd.PyDevdAPI().set_dont_trace_start_end_patterns(self._pydb, hidden, ())
        for name in os.environ.keys() - environ.keys():  # A child process would inherit it.
            del os.environ[name]
        try:
            self.channel.send(Say(f"waiting for a debugger to attach to {LOOPBACK}:{address[1]}"))
            debugpy.wait_for_client()
        except KeyboardInterrupt:
            self._leave()

    def at_step(self, n: int, name: str, frames: Stack) -> None:
        self._stop(f"before step {n}: {name}", frames[stack.focus(frames)][0])

    def at_failed(self, why: str, frames: Stack, error: BaseException | None) -> None:
        self._stop(why, frames[stack.focus(frames)][0], error)

    def at_breakpoint(self, frame: FrameType) -> None:
        self._stop("breakpoint()", frame)

    def _stop(self, why: str, frame: FrameType, error: BaseException | None = None) -> None:
        pydb, thread = self._pydb, threading.current_thread()
        if not pydb.is_attached():
            return
        self.channel.send(Say(why))
        state = pydb.set_additional_thread_info(thread)
        state.is_tracing += 1  # What the client evaluates must not stop at a breakpoint.
        try:
            with lanes.suppress_capture(clock.OF_DEBUGGER):
                if error:
                    pydb.do_stop_on_unhandled_exception(thread, frame, None, (type(error), error, error.__traceback__))
                else:
                    pydb.set_suspend(thread, _SET_BREAK)
                    pydb.do_wait_suspend(thread, frame, "line", None)
        finally:
            state.is_tracing -= 1

    def _leave(self) -> NoReturn:
        self.channel.send(Left())
        self.halt()

    def _looking(self, original: Function) -> Function:
        def evaluate(*arguments: Any, **options: Any) -> Any:
            try:
                with looking(self.engine):
                    return original(*arguments, **options)
            finally:
                self.report_changes()

        return evaluate


def _as_debugger(original: Function) -> Function:
    def start(thread: threading.Thread) -> None:
        with lanes.entered(None, clock.OF_DEBUGGER):
            original(thread)

    return start


def _answering(original: Function) -> Function:
    def evaluate(pydb: Any, frame: FrameType, expression: str, is_exec: bool) -> Any:
        try:
            return original(pydb, frame, expression, is_exec)
        except lanes.Blocked as blocked:  # The client would get no answer to what is no `Exception`.
            error = PermissionError(*blocked.args)
        if is_exec:
            raise error
        return sys.modules["_pydevd_bundle.pydevd_xml"].ExceptionOnEvaluate(error, PermissionError, None)

    return evaluate


class _Listener:
    """Notes what the client changes in the program."""

    def __init__(self, changes: list[str]) -> None:
        self._changes = changes

    def after_receive(self, message: dict[str, Any]) -> None:
        command, arguments = message.get("command"), message.get("arguments") or {}
        if command in _CHANGING:
            self._changes.append(arguments.get(_CHANGING[command], "the next line"))
        elif command == "evaluate":
            self._changes += assigned(arguments.get("expression", ""))

    def before_send(self, message: dict[str, Any]) -> None:
        pass
