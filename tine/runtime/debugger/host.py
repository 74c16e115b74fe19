"""The launcher's end of a debugger: it carries the prompt to the user, and keeps what a replay tells it."""

import os
import socket
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Protocol

from msgspec.structs import replace

from tine import descriptors
from tine.engine.plan import Debugging
from tine.runtime.debugger.channel import Ask, Channel, Frame, Left, Reached, Say, Seen, Typed


class Console(Protocol):
    def say(self, text: str) -> None: ...

    def ask(self, prompt: str) -> str | None:
        """Return a line, or None at the end of the input."""


class Host:
    """It serves one execution."""

    def __init__(self, console: Console | None = None) -> None:
        self._console = console
        self.frames: Sequence[Frame] | None = None
        self.left: Left | None = None
        self.has_reached = self._is_asking = False

    @contextmanager
    def serving(self, wish: Debugging) -> Iterator[Debugging]:
        """Give the wish, with the descriptor that the replay is to inherit."""
        ours, other = socket.socketpair()
        theirs = descriptors.keep(other.detach())
        thread = threading.Thread(target=self._serve, args=[ours], daemon=True)
        thread.start()
        try:
            yield replace(wish, channel=theirs)
        finally:
            with socket.socket(fileno=os.dup(theirs)) as end, suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)  # A process that the program has left behind may hold it too.
            descriptors.close(theirs)
            while thread.is_alive() and not self._is_asking:  # A program can be killed at the prompt.
                thread.join(0.05)

    def _serve(self, end: socket.socket) -> None:
        channel = Channel(end.fileno())
        with end, suppress(OSError):
            while (message := channel.receive()) is not None:
                match message:
                    case Say(text) if self._console:
                        self._console.say(text)
                    case Ask(prompt):
                        self._is_asking = True
                        line = self._console.ask(prompt) if self._console else None
                        self._is_asking = False
                        channel.send(Typed(line))
                    case Seen(frames):
                        self.frames = frames
                    case Left():
                        self.left = message
                    case Reached():
                        self.has_reached = True
