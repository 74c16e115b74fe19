"""TLS that the program does in memory, with an `ssl.SSLObject`, as anyio and trio do.

Its bytes differ in every run. So when such an object's first message is sent on a recorded connection, the link does
the handshake and the encryption itself, with the same context. The program's object then passes plain bytes through.
"""

import sys
import weakref
from dataclasses import dataclass
from functools import cache
from typing import Any

from tine.capture.boundary import Boundary, Function, Patch
from tine.engine.session import current

SECURED = b"\0"  # The link gives the program this to read, in place of the server's part of the handshake.

_ABOUT_THE_SERVER = ("getpeercert", "get_channel_binding", "cipher", "version")


@dataclass
class MemoryTls:
    incoming: Any
    outgoing: Any
    context: Any
    host: str | None
    link: Any = None
    failure: Exception | None = None
    is_secured: bool = False


_objects: "weakref.WeakKeyDictionary[Any, MemoryTls]" = weakref.WeakKeyDictionary()
_by_hello: "weakref.WeakValueDictionary[bytes, Any]" = weakref.WeakValueDictionary()


def take_over(hello: bytes, link: Any) -> MemoryTls | None:
    """If an object has begun its handshake with these bytes, make it pass bytes through to the link."""
    tls = _by_hello.pop(hello, None)
    if tls is None:
        return None
    cls: type = type(tls)
    tls.__class__, _objects[tls].link = _passing_class(cls), link
    return _objects[tls]


def _wants_to_read() -> Exception:
    ssl = sys.modules["ssl"]
    return ssl.SSLWantReadError(ssl.SSL_ERROR_WANT_READ, "The operation did not complete (read)")  # type: ignore[no-any-return]


class _Passing:
    def write(self, data: Any) -> Any:
        return _objects[self].outgoing.write(data)

    def read(self, len: int = 1024, buffer: Any = None) -> Any:
        incoming = _objects[self].incoming
        if not (incoming.pending or incoming.eof):
            raise _wants_to_read()
        if buffer is None:
            return incoming.read(len)
        view = memoryview(buffer).cast("B")
        size = min(len or view.nbytes, view.nbytes, incoming.pending)
        view[:size] = incoming.read(size)
        return size

    def pending(self) -> Any:
        return _objects[self].incoming.pending

    def unwrap(self) -> None:
        _objects[self].link.end_tls()

    def selected_alpn_protocol(self) -> Any:
        return _objects[self].link.agreed_protocol()


def _about_the_server(name: str) -> Function:
    def method(tls: Any, *arguments: Any, **options: Any) -> Any:
        link = _objects[tls].link
        if current():
            link.give_up(f"{name}()")
        return getattr(link.tls, name)(*arguments, **options)

    return method


@cache
def _passing_class(cls: type) -> type:
    return type(cls.__name__, (_Passing, cls), {name: _about_the_server(name) for name in _ABOUT_THE_SERVER})


def _wrap_bio(original: Function) -> Function:
    def wrap_bio(context: Any, incoming: Any, outgoing: Any, *arguments: Any, **options: Any) -> Any:
        tls = original(context, incoming, outgoing, *arguments, **options)
        if current() and not tls.server_side:
            _objects[tls] = MemoryTls(incoming, outgoing, context, tls.server_hostname)
        return tls

    return wrap_bio


def _do_handshake(original: Function) -> Function:
    """This is no method of the subclass, since the program has looked it up before the class changes."""

    def do_handshake(tls: Any) -> None:
        state = _objects.get(tls)
        if state is None:
            original(tls)
        elif state.link is None:
            try:
                original(tls)
            finally:
                if hello := state.outgoing.read():
                    state.outgoing.write(hello)
                    _by_hello[hello] = tls
        elif state.failure:
            raise state.failure
        elif not state.is_secured:
            if state.incoming.eof:
                raise ConnectionResetError("the connection was closed during the handshake")
            if not state.incoming.read(len(SECURED)):
                raise _wants_to_read()
            state.is_secured = True

    return do_handshake


def _patches(ssl: Any) -> list[Patch]:
    return [Patch(ssl.SSLContext, "wrap_bio", _wrap_bio), Patch(ssl.SSLObject, "do_handshake", _do_handshake)]


BOUNDARIES = [Boundary("socket", "ssl", _patches)]
