"""`select`, `poll`, `epoll` and `selectors`, on a recorded socket. Other uses of its descriptor are gaps."""

import select
from collections.abc import Callable
from functools import partial
from time import monotonic, sleep
from typing import Any

from tine.capture.boundary import Boundary, Function, Patch, where_present
from tine.capture.wire.socket_link import SocketLink, link_of
from tine.engine import frames
from tine.engine.session import current

Events = dict[int, int]  # For each descriptor, a mask. poll and epoll agree on these bits.

_IN, _URGENT, _OUT, _BROKEN = 0x1, 0x2, 0x4, 0x8 | 0x10
_ONCE = 0b11 << 30  # epoll then reports only a change.
_SLICE_SECONDS = 0.001


def _descriptor(file: Any) -> int:
    return file if isinstance(file, int) else int(file.fileno())


def _wait(asked: Events, real: Callable[[float | None], Events], timeout: float | None) -> Events:
    """Wait as `real` does. The descriptor of a deferred connection tells nothing, so its link is asked in turns."""
    links = {descriptor: link for descriptor in asked if (link := link_of(descriptor))}
    deferred = {descriptor for descriptor, link in links.items() if link.is_deferred}
    deadline = monotonic() + (timeout or 0)
    while True:
        ours = {descriptor: _events(link, asked[descriptor], timeout) for descriptor, link in links.items()}
        found = real(0 if deferred or any(ours.values()) else timeout)
        for descriptor, events in ours.items():
            found[descriptor] = events | (0 if descriptor in deferred else found.get(descriptor, 0))
        found = {descriptor: events for descriptor, events in sorted(found.items()) if events}
        if found or not deferred or (timeout is not None and monotonic() >= deadline):
            break
        sleep(_SLICE_SECONDS)
    for descriptor, link in links.items():
        is_readable = bool(found.get(descriptor, 0) & (_IN | _BROKEN))
        if asked[descriptor] & _IN and (is_readable or not found):
            link.looked(is_readable, timeout)
    return found


def _events(link: SocketLink, asked: int, timeout: float | None) -> int:
    link.is_watched = True
    is_readable = asked & _IN and link.is_readable(link.opened_is_readable, timeout)
    return (_IN if is_readable else 0) | (asked & _OUT if link.is_deferred else 0)


def _select(original: Function) -> Function:
    def select(readers: Any, writers: Any, others: Any, timeout: Any = None, /) -> Any:
        if current() is None:
            return original(readers, writers, others, timeout)
        groups = {_IN: list(readers), _OUT: list(writers), _URGENT: list(others)}

        def as_events(*files: Any) -> Events:
            events: Events = {}
            for bit, group in zip(groups, files, strict=True):
                events |= {number: events.get(number, 0) | bit for number in map(_descriptor, group)}
            return events

        try:
            asked = as_events(*groups.values())
        except (AttributeError, TypeError):
            asked = {}
        if not any(map(link_of, asked)) or (timeout or 0) < 0:
            return original(*groups.values(), timeout)
        found = _wait(asked, lambda seconds: as_events(*original(*groups.values(), seconds)), timeout)
        return tuple([file for file in files if found.get(_descriptor(file), 0) & bit] for bit, files in groups.items())

    return select


class _Poller:
    """A poll or an epoll object, which remembers what it watches. The first counts milliseconds."""

    def __init__(self, real: Any, per_second: int) -> None:
        self._real, self._per_second = real, per_second
        self._asked: Events = {}

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)

    def __enter__(self) -> "_Poller":
        return self

    def __exit__(self, *_: object) -> None:
        self._real.close()

    def register(self, fd: Any, eventmask: int = _IN | _URGENT | _OUT) -> None:
        self._real.register(fd, eventmask)
        self._watch(_descriptor(fd), eventmask)

    def modify(self, fd: Any, eventmask: int) -> None:
        self._real.modify(fd, eventmask)
        self._watch(_descriptor(fd), eventmask)

    def unregister(self, fd: Any) -> None:
        self._real.unregister(fd)
        self._asked.pop(_descriptor(fd), None)

    def poll(self, timeout: Any = None, *arguments: Any, **options: Any) -> Any:
        if not self._asked:
            return self._real.poll(timeout, *arguments, **options)

        def real(seconds: float | None) -> Events:
            return dict(self._real.poll(seconds and seconds * self._per_second, *arguments, **options))

        seconds = None if timeout is None or timeout < 0 else timeout / self._per_second
        return list(_wait(self._asked.copy(), real, seconds).items())

    def _watch(self, descriptor: int, events: int) -> None:
        self._asked.pop(descriptor, None)
        if link_of(descriptor) and not events & _ONCE:
            self._asked[descriptor] = events
        elif events & (_IN | _OUT):
            escapes(descriptor, "an event loop's watch on its descriptor")


def escapes(file: Any, what: str) -> None:
    """Report a gap if this is a recorded socket, or its descriptor."""
    link = link_of(file)
    if link and current():
        link.give_up(what)


def _poller(per_second: int, original: Function) -> Function:
    def poller(*arguments: Any, **options: Any) -> Any:
        real = original(*arguments, **options)
        return _Poller(real, per_second) if current() and frames.caller("selectors") != "asyncio" else real

    return poller


def _register(original: Function) -> Function:
    def register(selector: Any, fileobj: Any, *arguments: Any, **options: Any) -> Any:
        if not (hasattr(selector, "_select") or isinstance(getattr(selector, "_selector", None), _Poller)):
            escapes(fileobj, "an event loop's watch on its descriptor")
        return original(selector, fileobj, *arguments, **options)

    return register


def _on_descriptor(original: Function) -> Function:
    def function(*arguments: Any, **options: Any) -> Any:
        if arguments:
            escapes(arguments[0], "the use of its descriptor")
        return original(*arguments, **options)

    return function


def _select_patches(module: Any) -> list[Patch]:
    return [
        Patch(module, "select", _select),
        *where_present(module, partial(_poller, 1000), "poll"),
        *where_present(module, partial(_poller, 1), "epoll"),
    ]


def _selector_patches(selectors: Any) -> list[Patch]:
    """The classes may have taken their functions from `select` before it was patched."""
    patches = [Patch(selectors._BaseSelectorImpl, "register", _register)]
    for cls, attribute, name in (
        ("SelectSelector", "_select", "select"),
        ("PollSelector", "_selector_cls", "poll"),
        ("EpollSelector", "_selector_cls", "epoll"),
    ):
        if hasattr(selectors, cls):
            patches.append(Patch(getattr(selectors, cls), attribute, partial(_patched, name)))
    return patches


def _patched(name: str, _: Any) -> Any:
    return getattr(select, name)


_ON_DESCRIPTORS = ("read", "readv", "write", "writev", "sendfile", "dup", "dup2")
BOUNDARIES = [
    Boundary("socket", "select", _select_patches),
    Boundary("socket", "selectors", _selector_patches),
    Boundary("socket", "os", lambda os: where_present(os, _on_descriptor, *_ON_DESCRIPTORS)),
    Boundary("socket", "socket", lambda socket: [Patch(socket, "fromfd", _on_descriptor)]),
]
