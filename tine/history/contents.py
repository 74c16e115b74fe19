"""A step's bodies, read back into messages and answers."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from tine.history.abridger import Abridger
from tine.history.request_reader import RequestReader, read_whole
from tine.objects.exchange import Request, Response, decoded
from tine.objects.ids import Id, blob_id, short
from tine.objects.model import Outcome, Step
from tine.providers import provider_of
from tine.providers.base import Answer, Message
from tine.providers.wire import decode_json as decode_json
from tine.providers.wire import mapping
from tine.store.source import ERASED, ObjectSource


@dataclass(frozen=True)
class Contents:
    """The contents of a step are its request and response. A model call also has messages, settings and an answer."""

    request: Request
    input: bytes
    response: Response
    output: bytes  # without its content encoding
    messages: list[Message] = field(default_factory=list)
    settings: dict[str, Any] = field(default_factory=dict)  # a model request's other fields
    answer: Answer | None = None


def contents(source: ObjectSource, step: Step, reader: RequestReader | Abridger | None = None) -> Contents:
    """Read a step. To read many of one run, give them one `reader`."""
    request, body, response = source.request(step), source.blob(step.input), source.response(step)
    output = decoded(response.headers, source.blob(step.output))
    provider = provider_of(step.call.api) if step.call else None
    asked = provider and (reader.read if reader else read_whole)(provider, body)
    if not (provider and asked):
        return Contents(request, body, response, output)
    document, messages = asked
    settings = {name: value for name, value in document.items() if name not in provider.conversation_fields}
    settings["model"] = provider.model(request.target, document)
    answer = provider.read_answer(output)
    if source.is_erased(step.output):
        answer = Answer(ERASED.decode())
    return Contents(request, body, response, output, messages, settings, answer)


def documents(output: bytes) -> list[dict[str, Any]]:
    """List the id and version of each document that a retrieval returned. The default version is a hash."""
    found = decode_json(output.decode(errors="replace"))
    listed = []
    for n, stored in enumerate(found if isinstance(found, list) else [found], 1):
        fields = stored if isinstance(stored, dict) else {}
        while "$" in fields or "fields" in fields:  # a dataclass or a pydantic model
            fields = mapping(fields.get("value", fields.get("fields")))
        fields = mapping(fields.get("metadata")) | {name: value for name, value in fields.items() if value is not None}
        version = fields.get("version", short(blob_id(json.dumps(stored, sort_keys=True).encode())))
        listed.append({"id": fields.get("id", fields.get("source", n)), "version": version})
    return listed


def plain_json(body: bytes) -> Any:
    """Return the JSON object or array in a body, or else the body as text."""
    value = decode_json(body)
    return value if isinstance(value, dict | list) else body.decode(errors="backslashreplace")


def readable_outcome(outcome: Outcome, blob: Callable[[Id], bytes]) -> dict[str, Any]:
    def text(id_: Id | None) -> str | None:
        return blob(id_).decode(errors="backslashreplace") if id_ else None

    declared = {part: decode_json(text(getattr(outcome, part)) or "null") for part in ("label", "result")}
    stdout = text(outcome.stdout) or ""
    return {"exit_code": outcome.exit_code, "exception": text(outcome.exception), "stdout": stdout} | declared
