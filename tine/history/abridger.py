"""Reads only the ends of long model requests, for a page that shows what is new in a few of them.

`RequestReader` gives all messages, and so must parse the history once. That alone takes longer than a page may.
"""

import msgspec

from tine.history.request_reader import read_whole
from tine.providers.base import Message, Provider
from tine.providers.wire import Json

_LONG = 256_000  # A request of fewer bytes is read whole.
_LAST_TURNS = 5
_PROBE_BYTES = 256


class Abridger:
    """Cuts the same old turns out of each request that has them. Two that lost the same differ as they did before."""

    def __init__(self) -> None:
        self.cut = b""  # What the latest request lost.

    def read(self, provider: Provider, body: bytes) -> tuple[Json, list[Message]] | None:
        rest = _without(body, self.cut)
        if len(rest) == len(body) or len(rest) > 4 * _LONG:
            self.cut = _old_turns(provider, body) if len(body) > _LONG else b""
            rest = _without(body, self.cut)
            self.cut = self.cut if len(rest) < len(body) else b""
        return read_whole(provider, rest)


def _without(body: bytes, cut: bytes) -> bytes:
    at = body.find(cut[:_PROBE_BYTES])
    return body[:at] + body[at + len(cut) :] if cut and body.startswith(cut, at) else body


def _old_turns(provider: Provider, body: bytes) -> bytes:
    """Return the text of the history from the end of its first item to the end of the last that is old."""
    try:
        array = bytes(msgspec.json.decode(body, type=dict[str, msgspec.Raw])[provider.conversation_fields[0]])
        first, *others = msgspec.json.decode(array, type=list[msgspec.Raw])
    except (LookupError, ValueError, RecursionError):
        return b""
    if len(others) <= _LAST_TURNS:
        return b""
    end = len(array)
    for item in reversed(others[-_LAST_TURNS - 1 :]):
        end = array.rindex(item, 0, end)
    return array[array.index(first) + len(first) : end + len(item)]
