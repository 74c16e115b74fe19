"""One call as a step. Its answer is a series of events: that it was sent, its headers, each message, and its trailers.

A message is stored as JSON if protobuf knows its type, so that it can be read, compared and scrubbed.
"""

import re
import sys
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from tine.capture.function_call import FunctionCall
from tine.engine.session import Session
from tine.engine.waiting import Waiting, until
from tine.objects.exchange import Request
from tine.providers.wire import as_text

VIA = "grpc"
META = "@grpc"  # An event with this key is no message. No field of a message can have it.
SENT: dict[str, Any] = {META: {}}

_PATIENCE_SECONDS = 10
_TELEMETRY = re.compile(r"/opentelemetry\.proto\.collector\.[\w.]+/Export")
_OF_THE_CLIENT = ("user-agent", "x-goog-api-client", "grpc-trace-bin", "grpc-internal-encoding-request")


class StatusError(Exception):
    """Makes a step fail when its status is not OK. The program gets gRPC's own error."""

    status: dict[str, Any]


@dataclass
class Status:
    """What is known of a call beside its messages. `code` is the name of a status, once the call has ended."""

    code: str | None = None
    details: str = ""
    debug: str | None = None
    headers: Any = None
    trailers: Any = ()
    requests: int = 0  # So many steps of a conversation came before the next event.


def ending(code: Any, details: str | None, debug: str | None, trailers: Any) -> dict[str, Any]:
    """Return the last event of a live call, or raise if it has failed."""
    status = {"code": code.name, "details": details or "", "trailers": pairs(trailers)}
    if code.name == "OK":
        return {META: status}
    error = StatusError(f"{code.name}: {details}")
    error.status = status | {"debug": debug}
    raise error


def pairs(metadata: Any) -> list[list[Any]]:
    return [[name, value] for name, value in metadata or ()]


@dataclass
class Rpc:
    """A call of a method such as `/shop.Orders/Refund`, with the program's own ways to write and read a message."""

    target: str
    method: str
    serialize: Any
    deserialize: Any
    status: Status = field(default_factory=Status)

    def __post_init__(self) -> None:
        self.requests = self._told_requests = 0
        self._request_type: Any = None
        self._answer_type = _protobuf_class(getattr(self.deserialize, "__self__", None))

    @property
    def is_telemetry(self) -> bool:
        return _TELEMETRY.fullmatch(self.method) is not None

    def written(self, requests: Iterable[Any]) -> list[bytes]:
        written = []
        for request in requests:  # A generator may change one message and yield it again.
            self._request_type = _protobuf_class(type(request))
            written.append(self.serialize(request) if self.serialize else request)
        return written

    def step(
        self, session: Session, requests: Sequence[bytes] | None, metadata: Any, verb: str = "call"
    ) -> FunctionCall:
        """Without `requests`, they follow as steps of their own, which have another `verb`."""
        headers = [("via", VIA), ("server", self.target), *([("requests", "follow")] if requests is None else [])]
        for name, value in metadata or ():
            if name not in _OF_THE_CLIENT:
                headers.append((name, value if isinstance(value, str) else value.decode(errors="backslashreplace")))
        name, request = f"{VIA} {self.method.lstrip('/')}", Request("call", self.method, headers)
        effect = not (self._has_no_side_effects() or session.is_read_only(name, request))
        if verb != "call":
            name, request = f"{name} {verb}", Request(verb, self.method, headers)
        stored = [_stored(each, self._request_type) for each in requests or ()]
        return FunctionCall(session, "tool", name, request, stored, effect=effect)

    def event(self, data: bytes) -> Any:
        return _stored(data, self._answer_type)

    def paced(self, event: Any) -> list[Any]:
        """Return a live event, after one that tells how far the conversation has come, if that is news."""
        is_news, self._told_requests = self.requests > self._told_requests, self.requests
        return [{META: {"requests": self._told_requests}}, event] if is_news else [event]

    def until_asked(self) -> Waiting[bool]:
        """A dry run has no recorded order, and must not give an answer before the program has made its request."""
        needed, self.status.requests = self.status.requests, 0
        return Waiting(until(lambda: self.requests >= needed, _PATIENCE_SECONDS))

    def take(self, event: Any) -> list[Any]:
        """Return the message that an event holds, if any, and note whatever else it tells."""
        if not (isinstance(event, dict) and META in event):
            data = _bytes(event, self._answer_type)
            return [self.deserialize(data) if self.deserialize else data]
        vars(self.status).update(event[META])
        return []

    def fail(self, error: Exception) -> None:
        """End the call with the error of its step. A `ConnectionError` says that a dry run did not perform it."""
        told = {"code": "FAILED_PRECONDITION", "details": str(error)}
        vars(self.status).update(error.status if isinstance(error, StatusError) else told)

    def cancel(self) -> None:
        self.status.code, self.status.details = "CANCELLED", "Locally cancelled by application!"

    def _has_no_side_effects(self) -> bool:
        service, _, name = self.method.strip("/").partition("/")
        with suppress(KeyError):
            pool = sys.modules["google.protobuf.descriptor_pool"].Default()
            options = pool.FindServiceByName(service).methods_by_name[name].GetOptions()
            return bool(options.idempotency_level == options.NO_SIDE_EFFECTS)
        return False


def _protobuf_class(cls: Any) -> Any:
    """Return protobuf's class for a type of message, if it has one. Google's clients wrap theirs with proto-plus."""
    if isinstance(cls, type) and type(cls).__module__ == "proto.message":
        return cls.pb()  # type: ignore[attr-defined]
    return cls if isinstance(cls, type) and hasattr(cls, "DESCRIPTOR") else None


def _stored(data: bytes, cls: Any) -> Any:
    if cls:
        from google.protobuf import json_format

        with suppress(Exception):  # It may hold an `Any` of an unknown type.
            message = cls.FromString(data)
            fields = json_format.MessageToDict(message, preserving_proto_field_name=True)
            if _bytes(fields, cls) == message.SerializeToString(deterministic=True):  # JSON drops unknown fields.
                return fields
    return data


def _bytes(stored: Any, cls: Any) -> bytes:
    if isinstance(stored, bytes):
        return stored
    if not cls:  # The text is from an edit or a stub.
        return as_text(stored).encode()
    from google.protobuf import json_format

    return bytes(json_format.ParseDict(stored, cls()).SerializeToString(deterministic=True))


def can_be_held(requests: Any) -> bool:
    """Return whether a stream of requests is all there. A generator may wait for the answers that it leads to."""
    return type(requests) in (list, tuple, type(iter([])), type(iter(())))
