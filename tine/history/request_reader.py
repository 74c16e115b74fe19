"""Reads the model requests of a run. Each repeats the history, and parsing that again would take the square of the run.

The turns that an earlier request had are cut out of the body, and their messages are put back after the rest is read.
A cut lies between two turns, where no built-in provider carries anything over but the names of the tool calls.
"""

import os
from bisect import bisect_right
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

import msgspec

from tine.objects.common_bytes import common_run
from tine.providers.base import Message, Provider, ToolCall
from tine.providers.streaming import StreamingProvider
from tine.providers.wire import Json, decode_json

Cut = tuple[int, int]  # An offset in a body, and how many messages come before it.

_MIN_BYTES = 16_384
_CONVERSATIONS = 4
_PROBE_BYTES = 256
_STAND_IN = os.urandom(16).hex()
_fields = msgspec.json.Decoder(dict[str, msgspec.Raw])
_items = msgspec.json.Decoder(list[msgspec.Raw])


@dataclass(eq=False)
class _Known:
    provider: Provider
    body: bytes
    messages: list[Message]
    cuts: list[Cut]


def read_whole(provider: Provider, body: bytes) -> tuple[Json, list[Message]] | None:
    """Return a request and its messages, or None if it is no JSON object."""
    request = decode_json(body)
    return (request, provider.messages(request)) if isinstance(request, dict) else None


class RequestReader:
    """Equal messages are one and the same object, so callers can compare them by identity, and must not change them."""

    def __init__(self) -> None:
        self._known: deque[_Known] = deque(maxlen=_CONVERSATIONS)
        self._messages: dict[str, Message] = {}

    def read(self, provider: Provider, body: bytes) -> tuple[Json, list[Message]] | None:
        """Do as `read_whole` does. The request may lack some of its turns, and the messages are all there."""
        for known in [*reversed(self._known)]:
            if known.provider is provider and (found := self._continuing(known, body)):
                return found
        if not (whole := read_whole(provider, body)):
            return None
        request, messages = whole[0], self._shared(whole[1])
        if len(body) >= _MIN_BYTES and isinstance(provider, StreamingProvider):
            self._remember(_Known(provider, body, messages, []), body, request, first=1)
        return request, messages

    def _continuing(self, known: _Known, body: bytes) -> tuple[Json, list[Message]] | None:
        provider, (begins, skipped) = known.provider, known.cuts[0]
        start = body.find(known.body[begins : min(begins + _PROBE_BYTES, known.cuts[1][0])])
        if start < 0:
            return None
        same = common_run(known.body, begins, body, start, limit=min(len(known.body) - begins, len(body) - start))
        cuts = known.cuts[: bisect_right(known.cuts, (begins + same + 1,))]
        rest = b'%b"%b",%b' % (body[:start], _STAND_IN.encode(), body[start + cuts[-1][0] - begins :])
        request, field = decode_json(rest), provider.conversation_fields[0]
        items = request.get(field) if isinstance(request, dict) else None
        if not (isinstance(items, list) and _STAND_IN in items[1:-1]):
            return None
        at = items.index(_STAND_IN)
        head = self._shared(provider.messages(request | {field: items[:at]}))
        is_apart = _ends_turn(provider, items[at - 1]) and _begins_turn(provider, items[at + 1])
        if not is_apart or _calls(head) != _calls(known.messages[:skipped]):
            return None
        messages = head + known.messages[skipped : cuts[-1][1]]
        messages += self._shared(m for m, _ in provider.turns({field: items[at + 1 :]}, _calls(messages)))
        moved = [(offset + start - begins, count + len(head) - skipped) for offset, count in cuts]
        if len(cuts) == len(known.cuts):
            self._known.remove(known)
        self._remember(_Known(provider, body, messages, moved), rest, request, first=at + 2)
        return request, messages

    def _remember(self, known: _Known, text: bytes, request: Json, first: int) -> None:
        """Find the cuts from item `first` on, in a text that ends as the body does."""
        provider, field = known.provider, known.provider.conversation_fields[0]
        try:
            array = bytes(_fields.decode(text)[field])
            raw_items = _items.decode(array)
        except (msgspec.DecodeError, KeyError, ValueError, RecursionError):
            return
        items, origin = request[field], text.rindex(array) + len(known.body) - len(text)
        offset, count, cuts = len(array), len(known.messages), []
        for n in range(len(items) - 1, first - 1, -1):
            offset, count = array.rindex(raw_items[n], 0, offset), count - len(_alone(provider, items[n]))
            if _ends_turn(provider, items[n - 1]) and _begins_turn(provider, items[n]):
                cuts.append((origin + offset, count))
        known.cuts += reversed(cuts)
        if len(known.cuts) > 1:
            self._known.append(known)

    def _shared(self, messages: Iterable[Message]) -> list[Message]:
        return [self._messages.setdefault(repr(vars(message)), message) for message in messages]


def _alone(provider: Provider, item: Any) -> list[Message]:
    return provider.messages({provider.conversation_fields[0]: [item]})


def _ends_turn(provider: Provider, item: Any) -> bool:
    return any(message.role in ("assistant", "tool") for message in _alone(provider, item))


def _begins_turn(provider: Provider, item: Any) -> bool:
    return all(message.role != "tool" for message in _alone(provider, item))


def _calls(messages: Sequence[Message]) -> list[ToolCall]:
    return [*chain.from_iterable(message.tool_calls for message in messages)]
