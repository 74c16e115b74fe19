"""What a debugger inside a replay and its launcher say to each other. The program's own streams carry none of it."""

import os
from collections.abc import Sequence

import msgspec

from tine.objects.codec import Value

LOOPBACK = "127.0.0.1"  # An editor reaches a replay only here.

_read, _write = os.read, os.write  # They are taken before any interceptor replaces them.


class Frame(Value, frozen=True):
    """One of the program's own frames. Each variable has its `repr`, shortened and without credentials."""

    file: str
    line: int
    function: str
    variables: dict[str, str]


class Say(Value, frozen=True, tag=True):
    text: str


class Ask(Value, frozen=True, tag=True):
    prompt: str


class Typed(Value, frozen=True, tag=True):
    line: str | None  # It is None at the end of the input.


class Seen(Value, frozen=True, tag=True):
    frames: Sequence[Frame]


class Left(Value, frozen=True, tag=True):
    """The replay ends here. With `at` it is to be made again, up to that step."""

    at: int | None = None
    breakpoints: Sequence[tuple[str, int, str | None]] = ()


class Reached(Value, frozen=True, tag=True):
    """The replay has come to the step at which it was to stop."""


Message = Say | Ask | Typed | Seen | Left | Reached


class Channel:
    """One end of a socket, with a message on each line."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor, self._unread = descriptor, b""

    def send(self, message: Message) -> None:
        data = msgspec.json.encode(message) + b"\n"
        while data:
            data = data[_write(self._descriptor, data) :]

    def receive(self) -> Message | None:
        """Return None once the other end is gone."""
        while b"\n" not in self._unread:
            if not (data := _read(self._descriptor, 1 << 16)):
                return None
            self._unread += data
        line, _, self._unread = self._unread.partition(b"\n")
        message: Message = msgspec.json.decode(line, type=Message)
        return message
