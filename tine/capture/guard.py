"""What no interceptor serves. A recording notes it as a gap, and a replay is stopped before it happens.

Audit events see only what goes through Python. The kernel's confinement, where there is one, stops the rest.
"""

import os
import sys
from contextlib import suppress
from functools import partial
from typing import Any

from tine import entry_points
from tine.capture import hooks
from tine.capture.boundary import Boundary, Function, Patch, unpatched
from tine.capture.files.patches import WRITING, is_device
from tine.capture.processes import DESCRIBING_THE_MACHINE, is_child
from tine.capture.wire.link import listeners
from tine.engine import frames, lanes
from tine.engine.session import WRAP_IT, Part, Session, current

_LOOK_THROUGH = ("subprocess", "os")
_SOCKET_PLUMBING = ("socket", "asyncio", "ssl")
ONLY_IN_TOOLS = "import and use it only inside a @tine.tool"
# These reach the network or the disk below every Python hook.
NATIVE_CLIENTS = (
    *("psycopg", "psycopg2", "MySQLdb", "pyodbc", "pymssql", "oracledb", "duckdb", "apsw"),
    *("grpc", "pycurl", "curl_cffi", "primp", "zmq", "confluent_kafka", "uvloop"),
)
# These have a boundary of the same name, which the first release lacked.
CAPTURED_CLIENTS = ("psycopg", "psycopg2", "grpc", "uvloop")

_loaded_in_tools: set[str] = set()


class Libraries(Part):
    """Reports the libraries that were loaded and not captured."""

    def close(self) -> None:
        # No hook sees a native client at work, so silence proves nothing: that it is loaded is the gap.
        loaded = [name for name in NATIVE_CLIENTS if name in sys.modules and name not in _loaded_in_tools]
        if names := [name for name in loaded if not is_captured(name, self.session)]:
            self.session.gap("native", f"the native client {', '.join(names)}", ONLY_IN_TOOLS)
        for detail, boundary in unpatched.items():
            self.session.gap_of_machine(boundary, detail, "install a version that docs/capture.md or the plugin lists")
        for name, error in entry_points.failures.items():
            detail = f"what the plugin {name} would capture, which failed to load ({error})"
            self.session.gap_of_machine("plugin", detail, "mend it, or uninstall it")


def is_captured(client: str, session: Session) -> bool:
    """Return whether a native client's work makes steps. A version that cannot be patched is known once it loads."""
    return client in CAPTURED_CLIENTS and client not in unpatched.values() and not session.has_first_rules


def watch_audit_events() -> None:
    hooks.on_audit("socket.getaddrinfo", _looked_up)
    hooks.on_audit("socket.bind", _bound)
    for event in ("socket.connect", "socket.sendto", "socket.sendmsg"):
        hooks.on_audit(event, _connected)
    for event in ("subprocess.Popen", "os.exec", "os.posix_spawn", "os.system", "os.fork", "os.forkpty"):
        hooks.on_audit(event, partial(_started_process, event))
    hooks.on_audit("open", _opened)
    for event in ("remove", "rename", "rmdir", "mkdir", "link", "symlink", "truncate", "chmod", "chown"):
        hooks.on_audit(f"os.{event}", partial(_changed, event))
    hooks.on_audit("sqlite3.connect", _database)
    hooks.on_audit("os.kill", _signalled)
    hooks.on_audit("os.killpg", _signalled)
    hooks.on_audit("ctypes.dlopen", _native)
    for name in NATIVE_CLIENTS:
        hooks.before_import(name, partial(_loading, name))


def _loading(name: str) -> None:
    if lanes.is_live_call():
        _loaded_in_tools.add(name)


def _signalled(session: Session, process: int, number: int) -> None:
    own_child = frames.caller() in ("subprocess", "asyncio", "anyio")
    if number and abs(process) != os.getpid() and not own_child and not is_child(abs(process)):
        session.guard(f"a signal to process {process}", gap="process")


def _looked_up(session: Session, host: Any, port: Any, *_: Any) -> None:
    if host and port:  # The name alone would leave the machine. In a recording, the connection is the gap.
        session.guard(f"a connection to {host}:{port}")


def _bound(session: Session, socket: Any, address: Any) -> None:
    with suppress(TypeError):  # A bare `_socket.socket` cannot be referred to weakly.
        listeners.add(socket)


def _connected(session: Session, socket: Any, address: Any) -> None:
    if address is not None:
        boundary = "websocket" if frames.caller(*_SOCKET_PLUMBING).startswith("websocket") else "socket"
        where = f"{address[0]}:{address[1]}" if isinstance(address, tuple) and len(address) > 1 else str(address)
        session.guard(f"a connection to {where}", gap=boundary)


def _started_process(event: str, session: Session, program: Any = "a copy of itself", *_: Any) -> None:
    if frames.caller(*_LOOK_THROUGH) not in DESCRIBING_THE_MACHINE:
        name = os.fsdecode(program) if isinstance(program, str | bytes | os.PathLike) else event
        session.guard(f"a child process ({name})", gap="process")


def _start(original: Function) -> Function:
    def start(process: Any) -> Any:
        if session := current():
            _started_process("multiprocessing", session, "multiprocessing")
        return original(process)

    return start


def _opened(session: Session, path: Any, mode: Any, flags: int) -> None:
    if flags & WRITING:
        _changed("write", session, path)


def _changed(verb: str, session: Session, path: Any, *_: Any) -> None:
    is_bytecode = frames.caller("os").startswith(("importlib", "_frozen_importlib"))
    if not (isinstance(path, int) or is_bytecode or is_device(name := os.fsdecode(path)) or "__pycache__" in name):
        session.guard(f"a change to {name} ({verb})", gap="file")


def _database(session: Session, database: Any) -> None:
    name = os.fsdecode(database)
    if name not in ("", ":memory:") and "mode=ro" not in name and "mode=memory" not in name:
        session.guard(f"the database {name}", gap="sqlite3")


def _native(session: Session, library: Any) -> None:
    if frames.caller("ctypes") == frames.OWN:
        session.gap("native", f"native code ({library or 'libc'})", WRAP_IT)


BOUNDARIES = [
    Boundary("process", "multiprocessing.process", lambda module: [Patch(module.BaseProcess, "start", _start)])
]
