"""Answers that no provider gave: an edited result, and a stub for an effect that is not performed."""

import errno
from dataclasses import replace
from typing import Any

from msgspec import ValidationError, convert

from tine.engine import values
from tine.engine.call import Call, Reply
from tine.engine.failures import failure_of
from tine.errors import InputError
from tine.objects.codec import Value, parse_exact
from tine.objects.exchange import Failure, Headers, Response
from tine.objects.model import NOT_PERFORMED, Origin
from tine.providers.edits import answer_from
from tine.providers.wire import as_text

SUCCEEDED = Reply(Response(200), b"", "simulated")
DROPPED = Reply(
    Response(200, "OK", "HTTP/1.1", [("content-type", "application/json"), ("content-length", "2")]), b"{}", "simulated"
)
_EMPTY: dict[str, Any] = {"http": {}, "tool": None, "mcp": {"content": []}}


def from_value(call: Call, value: Any, n: int, origin: Origin) -> Reply:
    """Return the user's value in the form of an answer to this call, which is step `n`."""
    if isinstance(value, dict) and value.keys() == {"$answer"}:
        return _whole_answer(value["$answer"], origin)
    if call.kind not in ("model", "http"):
        return Reply(Response(200), values.Encoder().dumps(value), origin)
    if call.provider:
        answer = answer_from(call.provider, value, n)
        answer.model = call.model
        content_type, body = call.provider.write_answer(answer, call.request.target, parse_exact(call.body))
    else:
        content_type = "text/plain; charset=utf-8" if isinstance(value, str) else "application/json"
        body = as_text(value).encode()
    headers = [("content-type", content_type), ("content-length", str(len(body)))]
    return Reply(Response(200, "OK", "HTTP/1.1", headers), body, origin)


class _Answer(Value, frozen=True, forbid_unknown_fields=True):
    status: int = 200
    headers: Headers = ()
    body: str = ""
    base64: bytes = b""
    failure: Failure | None = None


def _whole_answer(given: Any, origin: Origin) -> Reply:
    """`{"$answer": {...}}` gives the status or the exception too, and the body as it is stored."""
    try:
        answer = convert(given, _Answer)
    except ValidationError as error:
        raise InputError(f"the $answer is malformed: {error}", "give status, headers, body or failure") from None
    body = answer.base64 or answer.body.encode()
    headers = (
        [*answer.headers, ("content-length", str(len(body)))]
        if answer.status and not answer.failure
        else answer.headers
    )
    return Reply(Response(answer.status, "", "HTTP/1.1", headers, failure=answer.failure), body, origin)


def not_performed(call: Call) -> Reply:
    if call.kind == "file":  # A change to a file or a database has no answer that could be missed.
        return SUCCEEDED
    message = f"tine did not perform {call.name}: this is a dry run, and no recorded answer or stub stands in for it"
    return Reply(Response(failure=Failure(NOT_PERFORMED, message)), b"", "simulated")


def empty(call: Call) -> Reply:
    """Return a success that says nothing, where a call's answer has such a form."""
    if call.boundary or call.kind not in _EMPTY:
        return not_performed(call)
    return replace(from_value(call, _EMPTY[call.kind], 0, "simulated"), made_up=True)


def not_installed() -> Reply:
    error = FileNotFoundError(errno.ENOENT, "a cassette's replay starts no process")
    return Reply(Response(failure=failure_of(error, str)), b"", "simulated")
