"""asyncio's streams. The reader takes bytes only when it runs dry, so that the record holds what the program read."""

import weakref
from contextlib import suppress
from functools import partial
from typing import Any

from tine.capture.boundary import Boundary, Function, Patch
from tine.capture.wire.link import READ_BYTES, session_for
from tine.capture.wire.transports import StreamLink, Transport

_DEFAULT_LIMIT = 1 << 16
_links: "weakref.WeakKeyDictionary[Any, StreamLink]" = weakref.WeakKeyDictionary()  # By the program's reader.


def _patches(streams: Any) -> list[Patch]:
    class StreamReader(streams.StreamReader):  # type: ignore[misc]
        async def _wait_for_data(self, _: str) -> None:
            data = await _links[self].receive(READ_BYTES)
            if not data:
                self.feed_eof()
            elif not self._eof:
                self.feed_data(data)

        def at_eof(self) -> bool:
            link = _links[self]  # A pool asks this, to learn whether the server has closed an idle connection.
            is_stale = link.is_between_requests and link.reader and link.reader.at_eof() and not self._buffer
            return bool(super().at_eof() or is_stale)

    class StreamWriter(streams.StreamWriter):  # type: ignore[misc]
        async def drain(self) -> None:
            await _links[self._reader].on_writer("drain")

        async def wait_closed(self) -> None:
            with suppress(ConnectionError):  # A replay could not raise it.
                await _links[self._reader].on_writer("wait_closed")

        async def start_tls(self, *arguments: Any, **options: Any) -> None:
            await _links[self._reader].start_tls(*arguments, **options)

    def opener(address_of: Function, original: Function) -> Function:
        async def open_connection(*arguments: Any, **options: Any) -> Any:
            address, connect = address_of(*arguments, **options), partial(original, *arguments, **options)
            if options.get("sock") or (session := session_for(address)) is None:
                return await connect()
            link = StreamLink(session, address, bool(options.get("ssl")), connect)
            await link.set_up(session, "connect", link.open)
            reader = StreamReader(options.get("limit", _DEFAULT_LIMIT))
            _links[reader] = link
            return reader, StreamWriter(Transport(link, reader.feed_eof), None, reader, reader._loop)

        return open_connection

    addresses: dict[str, Function] = {
        "open_connection": lambda host=None, port=None, **_: (host, port),
        "open_unix_connection": lambda path=None, **_: str(path),
    }
    return [Patch(streams, name, partial(opener, found)) for name, found in addresses.items() if hasattr(streams, name)]


_REQUIRES = [f"StreamReader.{name}" for name in ("_wait_for_data", "_eof", "_buffer", "_loop")]
BOUNDARIES = [Boundary("socket", "asyncio.streams", _patches, [*_REQUIRES, "StreamWriter._reader"])]
