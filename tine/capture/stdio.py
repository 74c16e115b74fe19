"""Standard input and output, and the uncaught exception.

The streams are watched inside the process and not piped, so a terminal stays a terminal and buffering is as it was.
"""

import builtins
import os
import sys
import threading
import zlib
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from types import TracebackType
from typing import Any, Literal, NoReturn

from tine.capture import hooks
from tine.capture.boundary import Boundary, Function, Patch
from tine.capture.reads import read
from tine.engine import frames
from tine.engine.session import Part, Session, current, current_recorded
from tine.engine.waiting import Waiting, until

_STREAMS = ("stdin", "stdout")
_EXIT_CODE = vars(SystemExit)["code"]
uncaught: list[BaseException] = []  # This holds the exception that ends the process, once there is one.


def watch_streams() -> None:
    with suppress(AttributeError):  # A stream may be closed, or replaced by one that has no buffer.
        sys.stdout.reconfigure(write_through=True)  # type: ignore[union-attr]
        watch_output(sys.stdout.buffer)
    with suppress(AttributeError):
        watch_input(sys.stdin.buffer.raw, descriptors[0])  # type: ignore[union-attr]
    hooks.on_audit("sys.excepthook", _uncaught)


def describe_terminals(session: Session) -> None:
    """A program that colours its output on a terminal must do so again in a replay."""
    real = [name for descriptor, name in enumerate(_STREAMS) if os.isatty(descriptor)]
    terminals = list(session.input("terminals", real))
    for name in set(terminals) ^ set(real):
        with suppress(AttributeError):
            getattr(sys, name).isatty = (name in terminals).__bool__
    session.describe("terminals", terminals)


def tee(name: Literal["stdin", "stdout"], data: Any) -> None:
    if session := current_recorded():
        if data:
            session.observe(name, bytes(data))
            if name == "stdout":
                session.part(_Printing).printed(session, data)
        elif name == "stdin":
            session.describe("stdin_ended", True)


# These are told of what passes through os.read and os.write.
_STANDARD: dict[int, Callable[[bytes], None]] = {0: partial(tee, "stdin"), 1: partial(tee, "stdout")}
descriptors = dict(_STANDARD)


def print_elsewhere(text: str) -> None:
    """Report output that does not pass through `sys.stdout`'s buffer, as a notebook's does not."""
    if text and (session := current_recorded()):
        with session.part(_Printing).in_turn(session):
            tee("stdout", text.encode(errors="backslashreplace"))


class _Printing(Part):
    """Threads race to print. Each write's place among all writes is recorded, and a replay waits for it."""

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self._lock = threading.RLock()
        self._writes = 0
        self._relaxed = False
        self._checksum = 0
        self._checksums: Counter[str] = Counter()  # Of each lane in which only a library runs, and of all else.
        self._of_each_lane: Counter[str] = Counter()

    def printed(self, session: Session, data: Any) -> None:
        writer = "" if session.lane.parent is None or frames.site(session.folder) else session.lane.name
        self._checksum = zlib.crc32(data, self._checksum)
        self._checksums[writer] = zlib.crc32(data, self._checksums[writer])
        lane = session.lane.name
        self._of_each_lane[lane] = zlib.crc32(data, self._of_each_lane.get(lane, zlib.crc32(lane.encode())))

    def close(self) -> None:
        """A thread under a library's lock cannot wait for its turn to print, and nor can a task for its own loop."""
        if self.session.has_first_rules:
            return
        if self._checksums.keys() - {""} and self._differs_only_in_order("stdout by lane", self._checksums):
            self.session.interleaved(of_library=True)
        if len(self._of_each_lane) > 1 and self._differs_only_in_order("stdout of each lane", self._of_each_lane):
            self.session.interleaved(of_library=False)

    def _differs_only_in_order(self, name: str, checksums: Counter[str]) -> bool:
        order = self.session.order(name)
        is_same_by_lane = order.expected() == checksums.total()
        order.happened(checksums.total())
        is_in_order = order.expected() == self._checksum
        order.happened(self._checksum)
        return is_same_by_lane and not is_in_order

    @contextmanager
    def in_turn(self, session: Session) -> Iterator[None]:
        order = session.order("stdout")
        place = order.expected() or 0
        if place > self._writes and not self._relaxed:
            self._relaxed = not Waiting(until(lambda: self._writes >= place)).block()
        with self._lock:
            order.happened(self._writes)
            try:
                yield
            finally:
                self._writes += 1


def watch_output(stream: Any) -> None:
    write = stream.write

    def watched(data: Any) -> Any:
        if not (data and (session := current_recorded())):
            return write(data)
        with session.part(_Printing).in_turn(session):
            written = write(data)
            tee("stdout", memoryview(data).cast("B")[:written] if written else b"")
        return written

    stream.write = watched


def watch_input(raw: Any, saw: Callable[[bytes], None]) -> None:
    """Pass all that is read to `saw`, and b"" at the end."""
    read, readinto, readall = raw.read, raw.readinto, raw.readall

    def watched_readinto(buffer: Any) -> Any:
        if (size := readinto(buffer)) is not None:
            saw(bytes(buffer[:size]))
        return size

    def watched_readall() -> Any:
        if data := readall():
            saw(data)
        saw(b"")
        return data

    def watched_read(size: int | None = -1) -> Any:
        if size is None or size < 0:
            return watched_readall()
        if (data := read(size)) is not None and size:
            saw(data)
        return data

    raw.read, raw.readinto, raw.readall = watched_read, watched_readinto, watched_readall


def watch_pipe(pipe: Any, saw: Callable[[bytes], None]) -> None:
    """Watch a pipe to or from a child process. The program may use the file, or only its descriptor."""
    raw = getattr(binary := getattr(pipe, "buffer", pipe), "raw", binary)
    descriptor, real_write, real_close = raw.fileno(), raw.write, raw.close

    def write(data: Any) -> Any:
        if written := real_write(data):
            saw(bytes(data[:written]))
        return written

    def close() -> None:
        if not raw.closed:
            del descriptors[descriptor]
            descriptors.update(_STANDARD | descriptors)  # A pipe gets such a number if the program has closed it.
            real_close()
            saw(b"")

    descriptors[descriptor], raw.write, raw.close = saw, write, close
    watch_input(raw, saw)


def _input(original: Function) -> Function:
    def input_(prompt: object = "", /) -> Any:
        """On a terminal, `input` uses readline, which bypasses both streams."""
        if not (sys.stdin is sys.__stdin__ and sys.stdout is sys.__stdout__ and os.isatty(0) and os.isatty(1)):
            return original(prompt)
        tee("stdout", str(prompt).encode(errors="surrogateescape"))
        line = original(prompt)
        tee("stdin", f"{line}\n".encode(errors="surrogateescape"))
        return line

    return input_


def _getpass(original: Function) -> Function:
    def getpass(*arguments: Any, **options: Any) -> Any:
        ask, session = partial(original, *arguments, **options), current()
        return session.secret(ask) if session else ask()

    return getpass


def _terminal_size(original: Function) -> Function:
    def get_terminal_size(*descriptor: int) -> Any:
        def real() -> int:
            with suppress(OSError):
                return int(original(*descriptor).columns << 16 | original(*descriptor).lines)
            return -1

        if (packed := read("terminal size", real)) is None:
            return original(*descriptor)
        if packed < 0:
            raise OSError(25, os.strerror(25))
        return os.terminal_size(divmod(packed, 1 << 16))

    return get_terminal_size


def _uncaught(
    session: Session, hook: object, type_: type, error: BaseException, traceback_: TracebackType | None
) -> None:
    uncaught[:] = [error]
    session.raised(error)


def ends_well() -> bool:
    """At the exit, flush the streams, and return whether the exit code is sure to be 0."""
    kinds: list[type] = [SystemExit]
    for kind in kinds:
        kinds += kind.__subclasses__()
    if any("code" in vars(kind) for kind in kinds[1:]):  # Such an exit passes unseen.
        return False
    with suppress(Exception):
        sys.stdout.flush()
        sys.stderr.flush()
        codes = [_EXIT_CODE.__get__(error) if isinstance(error, SystemExit) else 1 for error in uncaught]
        return all(code is None or (isinstance(code, int) and code == 0) for code in codes)
    return False


def _exit(status: Any = None, /) -> NoReturn:
    """Replace `sys.exit`, which may never make the exception object whose code is watched."""
    raise SystemExit(*status if isinstance(status, tuple) else () if status is None else (status,))


def _exit_code(error: SystemExit) -> Any:
    """No hook tells of an uncaught SystemExit. But Python reads its code, when no frame is left."""
    code = _EXIT_CODE.__get__(error)
    if sys._getframe().f_back is None and (session := current()):
        uncaught[:] = [error]
        if not isinstance(code, int | None):
            session.raised(error)
    return code


def _read(original: Function) -> Function:
    def read(fd: int, size: int, /) -> Any:
        data = original(fd, size)
        if size and fd in descriptors:
            descriptors[fd](data)
        return data

    return read


def _patches(sys: Any) -> list[Patch]:
    return [
        Patch(builtins, "input", _input),
        Patch(os, "get_terminal_size", _terminal_size),
        Patch(os, "read", _read),
        Patch(sys, "exit", lambda _: _exit),
        Patch(SystemExit, "code", lambda original: property(_exit_code, original.__set__)),
    ]


BOUNDARIES = [
    Boundary("stdout", "sys", _patches),
    Boundary("stdin", "getpass", lambda getpass: [Patch(getpass, "getpass", _getpass)]),
]
