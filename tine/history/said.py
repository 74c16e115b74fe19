"""What was said in a run, as plain text: without the syntax, the field names and the pieces that it travelled in."""

import json
import re
import unicodedata
from collections.abc import Iterator
from typing import Any
from urllib.parse import parse_qsl, unquote_plus

from tine.history.contents import contents
from tine.history.request_reader import RequestReader
from tine.objects.codec import unescape_surrogates
from tine.objects.ids import Id
from tine.objects.model import Identity, RunRecord, Step
from tine.providers import recognise
from tine.providers.base import Message
from tine.providers.wire import decode_json, mapping, string
from tine.store.source import ObjectSource

_TITLE_LENGTH = 200
_EARLY_STEPS = 20


def folded(text: str) -> str:
    """Return the form in which two texts are equal if they differ only in case or in how a letter is composed."""
    text = text.encode(errors="replace").decode().replace("\0", " ")
    if text.isascii():
        return text.lower()
    # Turkish has two letters i, whose capitals other languages pair otherwise.
    text = unicodedata.normalize("NFKC", text).replace("\u0130", "i").replace("\u0131", "i")
    return unicodedata.normalize("NFKC", text.casefold())


def said_in(source: ObjectSource, id_: Id) -> Iterator[str]:
    """Yield a run's texts."""
    run = source.run(id_)
    source, outcome, identity = source.readable(id_, run), run.outcome, run.identity or Identity()
    tags = (f"{name}={value}" for name, value in identity.tags.items())
    yield "\n".join([id_, identity.session or "", identity.user or "", *tags])
    is_request = run.manifest.begins.startswith("request")
    yield unescape_surrogates(" ".join([run.app or "", *(() if is_request else run.manifest.command)]))
    yield from (source.text(blob) for blob in (outcome.stdout, outcome.exception))
    yield _of_body(source.blob(outcome.label))
    for blob in (run.manifest.arguments, outcome.result):
        yield _of_exchange(source.text(blob)) if is_request else _of_body(source.blob(blob))
    reader, told = RequestReader(), set[int]()
    for step in source.steps(run):
        found = contents(source, step, reader)
        yield step.name
        if found.answer:
            yield from (_of_message(message) for message in found.messages if id(message) not in told)
            told.update(map(id, found.messages))
            yield _of_message(Message("assistant", found.answer.text, found.answer.tool_calls))
            yield from (found.answer.reasoning, found.answer.error or "")
        else:
            yield from (unquote_plus(found.request.target.partition("?")[2]), _of_body(found.input))
            yield _of_body(found.output)
        yield found.response.failure.message if found.response.failure else ""


def title_of(source: ObjectSource, run: RunRecord) -> str:
    """Return what the user said last before the first model call, or else the request or the arguments."""
    asked = (_messages(source, step, n) for n, step in enumerate(map(source.step, run.steps)))
    first = next((messages for messages in asked if messages is not None), [])
    title = next((m.text for m in reversed(first) if m.role == "user" and m.text.strip()), "")
    if not title and run.manifest.arguments:
        arguments = mapping(decode_json(source.text(run.manifest.arguments)))
        is_request = run.manifest.begins.startswith("request")
        title = f"{arguments.get('method')} {string(arguments.get('url'))}" if is_request else _of_value(arguments)
    title = re.sub("[\ud800-\udfff]", "\ufffd", " ".join(title[: 4 * _TITLE_LENGTH].split()))
    return title if len(title) <= _TITLE_LENGTH else title[: _TITLE_LENGTH - 1] + "…"


def _messages(source: ObjectSource, step: Step, before: int) -> list[Message] | None:
    """A request with half of a surrogate pair is no valid JSON, so it was recorded as a plain HTTP step."""
    if step.call:
        return contents(source, step).messages
    if before < _EARLY_STEPS and step.name.startswith("POST ") and b"\\ud" in (body := source.blob(step.input)):
        provider = recognise(source.request(step), document := decode_json(body), frozenset())
        return provider.messages(document) if provider else None
    return None


def texts_in(data: bytes | str) -> Iterator[str]:
    """Yield the strings and numbers of a JSON document and of the documents inside it, or any other text whole."""
    return _texts_of(data.decode(errors="backslashreplace") if isinstance(data, bytes) else data)


def _texts_of(top: Any) -> Iterator[str]:
    pending = [top]
    while pending:
        value = pending.pop()
        if isinstance(value, dict | list):
            pending += reversed(value.values() if isinstance(value, dict) else value)
        elif isinstance(value, str) and (document := _document(value)) is not None:
            pending.append(document)
        elif not isinstance(value, bool | None) and (text := str(value).strip()):
            yield text


def _document(text: str) -> Any:
    is_json = text.lstrip().startswith(("{", "[", '"')) or text == "null"
    try:
        return json.loads(text, parse_float=str) if is_json else None
    except (ValueError, RecursionError):
        return None


def _of_value(value: Any) -> str:
    return "\n".join(_texts_of(value))


def _of_body(body: bytes) -> str:
    if b"\0" in body[:8192]:
        return ""
    text = body.decode(errors="backslashreplace")
    if re.fullmatch(r"[\w.%-]++=\S++", text):
        return _of_value([value for _, value in parse_qsl(text)])
    is_stream = text.startswith(("data:", "event:", "id:", ":"))
    return _of_value((is_stream and re.findall(r"(?m)^data:(.*)", text)) or text)


def _of_exchange(stored: str) -> str:
    """Return what a service was asked or has answered, without the headers."""
    fields = mapping(decode_json(stored))
    return f"{unquote_plus(string(fields.get('url')))}\n{_of_body(string(fields.get('body')).encode(errors='replace'))}"


def _of_message(message: Message) -> str:
    text = _of_value(message.text) if message.role == "tool" else message.text
    calls = (f"{call.name}\n{_of_value(call.arguments)}" for call in message.tool_calls)
    return "\n".join([text, *filter(None, [message.reasoning]), *calls])
