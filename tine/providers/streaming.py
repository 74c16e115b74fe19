"""The base of the built-in providers, whose answers come whole or as server-sent events."""

import json
import re
from abc import abstractmethod
from collections.abc import Iterable, Iterator
from typing import Any

from tine.providers.base import Answer, Provider, ToolCall
from tine.providers.wire import Json, arguments_of, error_of, events

_BLANK_LINE = re.compile(rb"\n\r?\n")


class StreamingProvider(Provider):
    @abstractmethod
    def read_event(self, event: Json, answer: Answer, open_calls: dict[Any, ToolCall]) -> None:
        """Add one event, or one whole response, to the answer. A tool call's arguments may stay JSON text."""

    @abstractmethod
    def write_events(self, answer: Answer) -> Iterator[Json | str]:
        """Yield the events of a stream that carries the answer."""

    def events_in(self, body: bytes) -> Iterator[Json]:
        """Yield the events of a stream, or the whole response."""
        return events(body)

    def read_response(self, response: Json) -> Answer:
        return self.read_answer(json.dumps(response).encode())

    def read_answer(self, body: bytes) -> Answer:
        return AnswerReader(self).end(body)

    def write_answer(self, answer: Answer, url: str, request: Json) -> tuple[str, bytes]:
        if request.get("stream"):
            return "text/event-stream", sse(self.write_events(answer))
        return super().write_answer(answer, url, request)


class AnswerReader:
    """Reads one answer. A stream of server-sent events may be given in parts, which can end anywhere."""

    def __init__(self, provider: StreamingProvider) -> None:
        self._provider, self._answer, self._unread = provider, Answer(), b""
        self._open_calls: dict[Any, ToolCall] = {}

    def feed(self, part: bytes) -> None:
        *whole, self._unread = _BLANK_LINE.split(self._unread + part)
        self._read(b"\n\n".join(whole))

    def end(self, part: bytes) -> Answer:
        self._read(self._unread + part)
        for call in self._answer.tool_calls:
            call.arguments = arguments_of(call.arguments)
        return self._answer

    def _read(self, body: bytes) -> None:
        for event in self._provider.events_in(body):
            self._answer.error = error_of(event) or self._answer.error
            self._provider.read_event(event, self._answer, self._open_calls)


def sse(items: Iterable[Json | str]) -> bytes:
    def event(item: Json | str) -> str:
        if isinstance(item, str):
            return f"data: {item}\n\n"
        name = f"event: {item['type']}\n" if "type" in item else ""
        return f"{name}data: {json.dumps(item)}\n\n"

    return "".join(map(event, items)).encode()
