"""OTLP JSON with the GenAI conventions: a trace for each run, and a span for each step."""

import os
import time
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any
from urllib.parse import unquote, urlsplit

from tine import http
from tine.errors import InputError
from tine.history.contents import plain_json
from tine.history.context import REBUILT
from tine.interop.forms import json_bytes, known, number
from tine.interop.writers import ExportedStep, Runs, exported_steps
from tine.objects.exchange import Request, Response
from tine.objects.ids import Id, blob_id
from tine.providers.base import Message
from tine.providers.wire import Json, as_text, mapping
from tine.store.source import ObjectSource
from tine.version import __version__

_INTERNAL, _CLIENT, _ERROR = 1, 3, 2
_MAX_ANSWER_BYTES = 1 << 20
_RETRYABLE = (429, 502, 503, 504)  # The protocol forbids retrying any other status.
_RETRIES, _LONGEST_WAIT_SECONDS = 4, 120
_PROVIDERS = {"openai": "openai", "anthropic": "anthropic", "gemini": "gcp.gen_ai"}


def otlp(runs: Runs) -> Iterator[bytes]:
    """Yield a span at a time. Each holds the whole history, so the file grows with the square of the run."""
    yield b'{"resourceSpans": ['
    for n, (source, id_) in enumerate(runs):
        run = source.run(id_)
        resource = json_bytes({"attributes": _attributes({"service.name": run.app or "unknown_service"})})
        scope = json_bytes({"name": "tine", "version": __version__})
        yield (b", " if n else b"") + b'{"resource": %b, "scopeSpans": [{"scope": %b, "spans": [' % (resource, scope)
        yield from ((b", " if k else b"") + json_bytes(span) for k, span in enumerate(_spans(source, id_)))
        yield b"]}]}"
    yield b"]}\n"


def _spans(source: ObjectSource, id_: Id) -> Iterator[Json]:
    run = source.run(id_)
    app, root = run.app or "agent", id_[32:48]
    start = end = run.created * 1000 or 1000  # a time of 0 is invalid, and an import may have none
    for each in exported_steps(source, id_):
        step = each.step
        name, attributes = _model(each) if step.call else _other(each)
        error = step.error or (str(step.status) if step.failed else None)
        attributes |= {"error.type": error, "tine.step.id": each.id, "tine.step.n": each.n, "tine.step.lane": step.lane}
        attributes["http.response.status_code"] = step.status or None if step.kind == "http" or error else None
        began = step.started * 1000 or end
        start, end = min(start, began), max(end, began + step.duration * 1000)
        ids = {"traceId": id_[:32], "spanId": blob_id(f"{id_} {each.n}".encode())[:16], "parentSpanId": root}
        kind = _CLIENT if step.kind in ("model", "http") else _INTERNAL
        yield ids | _span(name, kind, began, began + step.duration * 1000, attributes, error and each.failure)
    facts: Json = {"gen_ai.operation.name": "invoke_agent", "gen_ai.agent.name": app, "tine.run.id": id_}
    if run.identity:
        facts |= {"gen_ai.conversation.id": run.identity.session, "user.id": run.identity.user}
        facts |= {f"tine.tag.{name}": value for name, value in run.identity.tags.items()}
    whole = _span(f"invoke_agent {app}", _INTERNAL, start, end, facts, "" if run.status == "failed" else None)
    yield {"traceId": id_[:32], "spanId": root} | whole


def _span(name: str, kind: int, start: int, end: int, attributes: Json, error: str | None) -> Json:
    times = {"startTimeUnixNano": str(start), "endTimeUnixNano": str(end)}
    status = {} if error is None else {"code": _ERROR, "message": error}
    return {"name": name, "kind": kind, **times, "attributes": _attributes(attributes), "status": status}


def _model(each: ExportedStep) -> tuple[str, Json]:
    call, answer = each.step.call, each.answer
    assert call
    operation = "generate_content" if call.api == "gemini" else "chat"
    said = _message(Message("assistant", answer.text, answer.tool_calls))
    said["parts"][:0] = [{"type": "reasoning", "content": answer.reasoning}] if answer.reasoning else []
    finish = answer.finish or ("error" if each.step.failed else "tool_call" if answer.tool_calls else "stop")
    tools = [{"type": "function"} | tool["function"] for tool in each.settings.get("tools", ())]
    attributes = {
        "operation.name": operation,
        "provider.name": "unknown" if each.target == REBUILT else _PROVIDERS.get(call.api.partition("-")[0]),
        "request.model": call.model,
        **{f"request.{name}": value for name, value in each.settings.items() if name != "tools"},
        "response.model": call.answered_by,
        "usage.input_tokens": call.usage.input_tokens,
        "usage.output_tokens": call.usage.output_tokens,
        "usage.cache_read.input_tokens": call.usage.cache_read_tokens,
        "usage.cache_creation.input_tokens": call.usage.cache_write_tokens,
        "usage.reasoning.output_tokens": call.usage.reasoning_tokens,
        "input.messages": [*map(_message, each.messages)],
        "output.messages": [said | {"finish_reason": finish}],
        "tool.definitions": tools or None,
    }
    named = {f"gen_ai.{name}": value for name, value in attributes.items()}
    return f"{operation} {call.model or ''}".strip(), named | {"server.address": _host(each.target)}


def _host(target: str) -> str | None:
    try:
        return urlsplit(target).hostname
    except ValueError:
        return None


def _other(each: ExportedStep) -> tuple[str, Json]:
    step = each.step
    own = {"tine.step.kind": step.kind, "tine.step.name": step.name, "tine.step.effect": step.effect}
    if step.kind not in ("tool", "mcp"):
        return step.name, own | {"input.value": each.input, "output.value": each.output}
    return f"execute_tool {step.name}", own | {
        "gen_ai.operation.name": "execute_tool",
        "gen_ai.tool.name": step.name,
        "gen_ai.tool.call.id": each.call_id or None,
        "gen_ai.tool.call.arguments": each.input,
        "gen_ai.tool.call.result": each.output,
    }


def _message(message: Message) -> Json:
    if message.role == "tool":
        parts = [known(type="tool_call_response", id=message.call_id or None, response=message.text)]
    else:
        parts = [{"type": "text", "content": message.text}] if message.text else []
    parts += [{"type": "tool_call", "id": c.id, "name": c.name, "arguments": c.arguments} for c in message.tool_calls]
    return {"role": message.role, "parts": parts}


def _attributes(attributes: Json) -> list[Json]:
    return [{"key": key, "value": _value(value)} for key, value in attributes.items() if value is not None]


def _value(value: Any) -> Json:
    if isinstance(value, bool | float):
        return {"boolValue" if isinstance(value, bool) else "doubleValue": value}
    is_int = isinstance(value, int) and abs(value) < 2**63
    return {"intValue": str(value)} if is_int else {"stringValue": as_text(value)}


def send(data: bytes, url: str) -> None:
    """Post traces to an OTLP/HTTP endpoint, with the headers that OpenTelemetry exporters take from the environment."""
    given = os.environ.get("OTEL_EXPORTER_OTLP_TRACES_HEADERS") or os.environ.get("OTEL_EXPORTER_OTLP_HEADERS", "")
    pairs = (pair.partition("=") for pair in given.split(",") if "=" in pair)
    headers = {name.strip().lower(): unquote(value).strip() for name, _, value in pairs}
    headers = {"user-agent": f"tine/{__version__}", **headers, "content-type": "application/json"}
    hint = "check the URL, and put credentials in OTEL_EXPORTER_OTLP_HEADERS"
    try:
        parts = urlsplit(url)
        host = parts.netloc
        if "@" in host:
            raise InputError("the endpoint's URL holds a password", hint)
        target = parts._replace(path=parts.path if parts.path.strip("/") else "/v1/traces").geturl()
        response, answer = _post(Request("POST", target, [*headers.items()]), data)
    except OSError as error:
        raise InputError(f"cannot send the traces to {host}: {error}", hint) from None
    except ValueError:  # Its message would show the header's value.
        raise InputError("the endpoint's URL or one of its headers is malformed", hint) from None
    if response.status >= 300:
        hint = "it is busy or down: try again later" if response.status in _RETRYABLE else hint
        raise InputError(f"{host} refused the traces: {response.status} {response.reason}", hint)
    partial = mapping(mapping(plain_json(answer)).get("partialSuccess"))
    if rejected := number(partial.get("rejectedSpans")):
        raise InputError(f"{host} rejected {rejected} spans: {partial.get('errorMessage')}", "see its limits")


def _post(request: Request, data: bytes) -> tuple[Response, bytes]:
    """Send a request, and again if the server gave no answer or a retryable one. Return its last answer."""
    attempt = 0
    while True:
        response, wait = None, None
        try:
            with http.stream(request, data, timeout=60) as (response, chunks):
                if response.status < 300:
                    return response, bytes(islice(chain.from_iterable(chunks), _MAX_ANSWER_BYTES))
        except (ConnectionError, TimeoutError):
            if response or attempt == _RETRIES:  # A server that began to answer has taken the traces.
                raise
        else:
            wait = http.retry_after(response)
            if response.status not in _RETRYABLE or attempt == _RETRIES or (wait or 0) > _LONGEST_WAIT_SECONDS:
                return response, b""
        time.sleep(http.backoff(attempt) if wait is None else wait)
        attempt += 1
