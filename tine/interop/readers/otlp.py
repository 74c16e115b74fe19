"""OpenTelemetry traces. Each trace is a run, and each model call a step, however many spans describe it.

Spans come as OTLP in JSON or protobuf, as Tempo's and Jaeger's exports, or as plain lists. Their attributes follow the
GenAI conventions, the older indexed and event forms of those, or OpenInference.
"""

import base64
import json
import re
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, field
from tempfile import SpooledTemporaryFile
from typing import Any

from msgspec import Struct
from msgspec.structs import astuple

from tine.interop.builder import ImportBuilder, Place, failed
from tine.interop.forms import (
    answer_of,
    messages_of,
    microseconds,
    number,
    read_response,
    settings_of,
    structured,
    system_message,
    tags_of,
)
from tine.interop.readers import Importer, NewRun
from tine.objects.exchange import Response
from tine.objects.model import Usage
from tine.providers.base import Answer, Message
from tine.providers.wire import Json, content_text, mapping, objects, string

_ENVELOPES = ["resourceSpans", "resource_spans", "batches", "data", "traces", "trace", "result", "spans"]
_ENVELOPES += ["scopeSpans", "scope_spans", "instrumentationLibrarySpans"]
_REMOTE_PARENT = 0x200
_KINDS = {
    **dict.fromkeys(("chat", "generate_content", "text_completion", "completion", "llm"), "model"),
    **dict.fromkeys(("execute_tool", "tool"), "tool"),
    **dict.fromkeys(("retrieval", "retriever"), "retrieval"),
    **dict.fromkeys(("invoke_agent", "create_agent", "invoke_workflow", "agent", "workflow", "chain"), "agent"),
    **dict.fromkeys(("embeddings", "embedding", "rerank", "reranker"), ""),
}
_KIND_NAMES = ("gen_ai.operation.name", "openinference.span.kind", "llm.request.type", "traceloop.span.kind")
_USAGE = (
    ("input_tokens", "prompt_tokens", "prompt"),
    ("output_tokens", "completion_tokens", "completion"),
    ("cache_read.input_tokens", "cache_read_input_tokens", "input_tokens.cached", "prompt_details.cache_read"),
    (
        "cache_creation.input_tokens",
        "cache_write.input_tokens",
        "cache_creation_input_tokens",
        "prompt_details.cache_write",
    ),
    ("reasoning.output_tokens", "reasoning_tokens", "completion_details.reasoning"),
)
_ADK = "gcp.vertex.agent."
_MESSAGE_EVENT = re.compile(r"gen_ai\.\w+\.message")
_MAX_ANCESTORS = 200
_MAX_PARALLEL = 64

_SESSION_NAMES = (
    "gen_ai.conversation.id",
    "session.id",
    "langfuse.session.id",
    "traceloop.association.properties.session_id",
)
_USER_NAMES = ("user.id", "enduser.id", "langfuse.user.id", "traceloop.association.properties.user_id")


class TraceSpan(Struct):
    trace: str
    id: str
    parent: str
    name: str
    started: int
    ended: int
    service: str
    scope: str  # the instrumentation that made it
    error: str | None  # the status message, if the status is an error
    is_root: bool  # no span of this process encloses it
    attributes: Json
    events: list[tuple[str, Json]]


def spans_in(record: Any, service: str = "", scope: str = "", processes: Json | None = None) -> Iterator[TraceSpan]:
    for holder in objects(record if isinstance(record, list) else [record]):
        processes = mapping(holder.get("processes")) or processes or {}
        process = mapping(processes.get(string(holder.get("processID")), holder.get("process")))
        named = _attributes(mapping(holder.get("resource")).get("attributes")).get("service.name")
        own_service = string(named or process.get("serviceName")) or service
        own_scope = string(mapping(holder.get("scope")).get("name")) or scope
        if span := _span(holder, own_service, own_scope):
            yield span
        else:
            for envelope in _ENVELOPES:
                yield from spans_in(holder.get(envelope), own_service, own_scope, processes)


def _span(given: Json, service: str, scope: str) -> TraceSpan | None:
    fields = mapping(given.get("context")) | given

    def field(*names: str) -> Any:
        return next((fields[name] for name in names if fields.get(name) is not None), None)

    id_, trace = field("spanId", "span_id", "spanID"), field("traceId", "trace_id", "traceID")
    if id_ is None or not ("name" in fields or "operationName" in fields or "attributes" in fields):
        return None
    references = [ref.get("spanID") for ref in objects(fields.get("references"))]
    parent = _id(field("parentSpanId", "parent_span_id", "parentSpanID", "parent_id") or next(iter(references), ""), 16)
    attributes, status = _attributes(field("attributes", "tags")), mapping(fields.get("status"))
    started = microseconds(field("startTimeUnixNano", "start_time_unix_nano", "start_time", "startTime"))
    ended = microseconds(field("endTimeUnixNano", "end_time_unix_nano", "end_time", "endTime"))
    code = status.get("code", status.get("status_code", field("status_code") or attributes.get("otel.status_code")))
    has_failed = code == 2 or "ERROR" in string(code).upper() or attributes.get("error") is True
    message = string(status.get("message", status.get("description", attributes.get("otel.status_description"))))
    return TraceSpan(
        trace=_id(trace, 32),
        id=_id(id_, 16),
        parent=parent,
        name=string(field("name", "operationName")),
        started=started,
        ended=ended or started + (number(fields.get("duration")) or 0),
        service=service,
        scope=scope or string(attributes.get("otel.scope.name")),
        error=message if has_failed else None,
        is_root=not parent or bool((number(fields.get("flags")) or 0) & _REMOTE_PARENT),
        attributes=attributes,
        events=[*map(_event, objects(field("events", "span_events", "logs")))],
    )


def _event(event: Json) -> tuple[str, Json]:
    attributes = _attributes(event.get("attributes", event.get("fields")))
    return string(event.get("name", event.get("event_name", attributes.get("event")))), attributes


def _id(given: Any, digits: int) -> str:
    """Return an id in hex, from hex, base64 or an integer. An absent id is the empty string."""
    text = f"{given:x}" if isinstance(given, int) else string(given).removeprefix("0x")
    if re.fullmatch(r"[\w+/-]{11}=|[\w+/-]{22}==", text, re.ASCII):
        text = base64.urlsafe_b64decode(text).hex()
    return text.lower().zfill(digits) if text.strip("0") else ""


def _attributes(given: Any) -> Json:
    if isinstance(given, dict):
        return given
    return {string(pair.get("key")): _value(pair.get("value")) for pair in objects(given)}


def _value(value: Any) -> Any:
    """OTLP wraps each value in its type. Jaeger does not."""
    if not isinstance(value, dict):
        return value
    type_, inner = next(iter(value.items()), ("", None))
    if type_.startswith("array"):
        return [*map(_value, objects(mapping(inner).get("values")))]
    if type_.startswith("kvlist"):
        return _attributes(mapping(inner).get("values"))
    return int(string(inner)) if type_.startswith("int") and re.fullmatch("-?[0-9]{1,20}", string(inner)) else inner


@dataclass
class ModelSpan:
    model: str | None
    messages: list[Message]
    settings: Json
    answer: Answer

    def fill_from(self, other: "ModelSpan") -> None:
        """Another span of the same call may have what this one lacks."""
        self.model, self.messages = self.model or other.model, self.messages or other.messages
        self.settings = other.settings | self.settings
        mine, theirs = self.answer, other.answer
        if not (mine.text or mine.tool_calls):
            mine.text, mine.tool_calls, mine.reasoning = theirs.text, theirs.tool_calls, theirs.reasoning
        mine.model, mine.usage = mine.model or theirs.model, theirs.usage if mine.usage == Usage() else mine.usage


def _first(attributes: Json, *names: str) -> Any:
    return next((attributes[name] for name in names if attributes.get(name) not in (None, "")), None)


def _kind_of(span: TraceSpan) -> str:
    """Return the kind of a span's step, "agent" for a span that encloses steps, or the empty string."""
    attributes = span.attributes
    if own := string(attributes.get("tine.step.kind")):
        return own
    for name in _KIND_NAMES:
        if (kind := _KINDS.get(string(attributes.get(name)).lower())) is not None:
            return kind
    if _first(attributes, "gen_ai.tool.name", "tool.name"):
        return "tool"
    names_model = _first(attributes, "gen_ai.request.model", "gen_ai.response.model", "llm.model_name")
    return "model" if names_model and "embed" not in span.name.lower() else ""


def _usage_of(attributes: Json) -> Usage:
    prefixes = ("gen_ai.usage.", "llm.token_count.", "llm.usage.")
    counts = (_first(attributes, *(prefix + name for prefix in prefixes for name in names)) for names in _USAGE)
    input_, output, read, written, reasoning = map(number, counts)
    if input_ is not None and input_ < (cached := (read or 0) + (written or 0)):
        input_ += cached  # this instrumentation passed on Anthropic's count, which leaves them out
    return Usage(input_, output, read, written, reasoning)


def _model_call(span: TraceSpan) -> ModelSpan:
    attributes = {name: value for _, each in span.events for name, value in each.items() if "." in name}
    attributes |= span.attributes
    adk = mapping(structured(attributes.get(f"{_ADK}llm_request")))
    sent = mapping(structured(attributes.get("input.value")))
    given = sent | mapping(adk.get("config")) | mapping(structured(attributes.get("llm.invocation_parameters")))
    given |= mapping(_tree(attributes, "gen_ai.request"))
    inferred = [mapping(tool.get("tool")).get("json_schema") for tool in objects(_tree(attributes, "llm.tools"))]
    tools = attributes.get("gen_ai.tool.definitions") or inferred or _tree(attributes, "llm.request.functions")
    items = (
        objects(structured(attributes.get("gen_ai.input.messages")))
        or _inference_messages(attributes, "llm.input_messages")
        or _indexed_messages(attributes, "gen_ai.prompt", "user")
        or [_event_message(name.split(".")[1], each) for name, each in span.events if _MESSAGE_EVENT.fullmatch(name)]
        or objects(adk.get("contents") or sent.get("messages"))
    )
    messages = [message for item in items for message in messages_of(item)]
    if not any(message.role == "system" for message in messages):
        system = structured(attributes.get("gen_ai.system_instructions"))
        parts = [{"text": part.get("content", part.get("text"))} for part in objects(system)]
        messages[:0] = system_message(parts or system or given.get("system_instruction") or given.get("system"))
    answer = _answer(span, attributes)
    answer.model = string(_first(attributes, "gen_ai.response.model", "llm.model_name")) or answer.model
    if _usage_of(attributes) != Usage():
        answer.usage = _usage_of(attributes)
    return ModelSpan(string(given.get("model")) or None, messages, settings_of(given, tools), answer)


def _answer(span: TraceSpan, attributes: Json) -> Answer:
    adk = mapping(structured(attributes.get(f"{_ADK}llm_response")))
    choices = objects(structured(attributes.get("gen_ai.output.messages")))
    choices = choices or _indexed_messages(attributes, "gen_ai.completion", "assistant")
    choices = choices or [_event_message("assistant", each) for name, each in span.events if name == "gen_ai.choice"]
    # Several messages are either samples, each with its reason to finish, or the items of one answer.
    items = choices[:1] if all(choice.get("finish_reason") for choice in choices) else choices
    items = items or _inference_messages(attributes, "llm.output_messages") or objects([adk.get("content")])
    if not items:
        output = structured(attributes.get("output.value"))
        return read_response(output) if isinstance(output, dict) else Answer(content_text(output))
    parts = [answer_of(item) for item in items]
    text, reasoning = ("\n".join(filter(None, (getattr(p, name) for p in parts))) for name in ("text", "reasoning"))
    return Answer(text, [call for part in parts for call in part.tool_calls], reasoning, finish=parts[-1].finish)


def _tool_call(span: TraceSpan) -> tuple[str, Any, Any, str]:
    """Return the name, arguments, result and id of a span's tool call."""
    attributes, events = span.attributes, dict(span.events)
    name = _first(attributes, "tine.step.name", "gen_ai.tool.name", "tool.name", "traceloop.entity.name")
    arguments = ("gen_ai.tool.call.arguments", "tool_arguments", f"{_ADK}tool_call_args", "input.value")
    results = ("gen_ai.tool.call.result", "tool_response", f"{_ADK}tool_response", "output.value")
    asked = _first(attributes, *arguments, "traceloop.entity.input", "gen_ai.retrieval.query.text")
    result = _first(attributes, *results, "traceloop.entity.output", "gen_ai.retrieval.documents")
    documents = [each.get("document") for each in objects(_tree(attributes, "retrieval.documents"))]
    return (
        string(name) or span.name.removeprefix("execute_tool "),
        structured(events.get("gen_ai.tool.message", {}).get("content", {}) if asked is None else asked),
        documents or structured(events.get("gen_ai.choice", {}).get("message") if result is None else result),
        string(_first(attributes, "gen_ai.tool.call.id", "tool_call.id", "tool.id")),
    )


def _inference_messages(attributes: Json, prefix: str) -> list[Json]:
    found = []
    for message in objects([each.get("message") for each in objects(_tree(attributes, prefix))]):
        parts = objects([each.get("message_content") for each in objects(message.get("contents"))])
        calls = [each.get("tool_call") for each in objects(message.get("tool_calls"))]
        found.append({"role": "assistant", "content": parts} | message | {"tool_calls": calls})
    return found


def _indexed_messages(attributes: Json, prefix: str, role: str) -> list[Json]:
    if whole := structured(attributes.get(prefix)):
        listed = objects(mapping(whole).get("messages", whole))
        return listed or [{"role": role, "content": whole}]
    indexed = objects(_tree(attributes, prefix))
    return [{"role": role} | each | {"content": _parts(each.get("content"))} for each in indexed]


def _event_message(role: str, event: Json) -> Json:
    message = structured(event.get("message", event.get("gen_ai.event.content", event)))
    message = mapping(message).get("message", message)
    fields = message if isinstance(message, dict) else {"content": message}
    content = _parts(fields.get("content"))
    calls, id_ = structured(fields.get("tool_calls")), fields.get("id")
    return {"role": role, "content": content, "tool_calls": calls, "tool_call_id": id_}


def _parts(content: Any) -> Any:
    """Content may be a list of blocks as JSON, and those may be Bedrock's."""
    blocks = objects(structured(content))
    if not blocks or not all(block.keys() & {"type", "text", "toolUse", "toolResult"} for block in blocks):
        return content
    return blocks


def _tree(attributes: Json, prefix: str) -> Any:
    """Rebuild the value that was flattened under a prefix: `a.0.b` is `[{"b": ...}]` under `a`."""
    root: Json = {}
    for name in [name for name in attributes if name.startswith(f"{prefix}.")]:
        *path, last = name[len(prefix) + 1 :].split(".", 16)
        holder = root
        for key in path:
            holder = mapping(holder.setdefault(key, {}))
        holder[last] = attributes[name]
    return _listed(root)


def _listed(node: Any) -> Any:
    if not isinstance(node, dict):
        return node
    if indexes := [key for key in node if number(key) is not None]:
        return [_listed(node[key]) for key in sorted(indexes, key=float)]
    return {key: _listed(value) for key, value in node.items()}


@dataclass(eq=False, slots=True)
class _Node:
    """What it takes to place a span. The span itself waits in the spool."""

    parent: str
    kind: str
    order: tuple[int, int, int]
    ended: int
    name: str
    maker: tuple[str, bool]  # tells one instrumentation from another
    response: str
    usage: Usage
    offset: int
    same: list["_Node"] = field(default_factory=list)  # other spans of the same call


class Traces:
    """Spans arrive in any order, so they wait in a temporary file until their trace is built."""

    def __init__(self) -> None:
        self._spool = SpooledTemporaryFile(1 << 20)  # noqa: SIM115
        self._traces: dict[str, dict[str, _Node]] = {}

    def __iter__(self) -> Iterator[str]:
        return iter(self._traces)

    def close(self) -> None:
        self._spool.close()

    def add(self, span: TraceSpan) -> bool:
        """Add a span, and return False if it is here already."""
        nodes, attributes = self._traces.setdefault(span.trace, {}), span.attributes
        if span.id in nodes:
            return False
        kind, offset = _kind_of(span), self._spool.seek(0, 2)
        self._spool.write(json.dumps(astuple(span), default=str).encode() + b"\n")
        order = number(attributes.get("tine.step.n")) or 0, span.started, span.ended
        name = _tool_call(span)[0] if kind == "tool" else ""
        maker = span.scope, "openinference.span.kind" in attributes
        facts = maker, string(attributes.get("gen_ai.response.id")), _usage_of(attributes)
        nodes[span.id] = _Node(span.parent, kind, order, span.ended, name, *facts, offset)
        return True

    def build(self, trace: str, run: ImportBuilder) -> ImportBuilder:
        nodes = self._traces[trace]
        steps = sorted(_steps(nodes), key=lambda node: node.order)
        run.skip("span that is no model call or tool", len(nodes) - sum(1 + len(node.same) for node in steps))
        latest: dict[str, _Node] = {}
        for node in steps:
            span = self._span(node)
            tools = [above.name for above in _ancestors(nodes, node) if above.kind == "tool"]
            lane = string(span.attributes.get("tine.step.lane")) or "/".join(["main", *reversed(tools)])
            before, latest[lane] = latest.get(lane), node
            beside = before is not None and before.kind == node.kind and span.started < before.ended
            place, run.app = Place(lane, span.started, span.ended, beside), run.app or _service(span)
            head = _failure(span)
            if node.kind == "model":
                asked = _model_call(span)
                for other in node.same:
                    asked.fill_from(_model_call(self._span(other)))
                run.model(asked.model, asked.messages, asked.settings, asked.answer, place, head=head)
            else:
                name, arguments, result, id_ = _tool_call(span)
                said = span.attributes.get("tine.step.effect")
                effect = said if isinstance(said, bool) else None
                run.tool(name, arguments, result, place, kind=node.kind, call_id=id_, effect=effect, head=head)
        for node in sorted(nodes.values(), key=lambda node: (node.parent in nodes, node.order)):
            _identify(run, self._span(node).attributes)
        if any(self._span(node).error is not None for node in nodes.values() if not node.parent):
            run.status = "failed"
        return run

    def _span(self, node: _Node) -> TraceSpan:
        self._spool.seek(node.offset)
        return TraceSpan(*json.loads(self._spool.readline()))


def _ancestors(nodes: dict[str, _Node], node: _Node) -> Iterator[_Node]:
    """Yield a span's ancestors, nearest first. A parent may be missing, and damaged ids may form a cycle."""
    above: _Node | None = node
    for _ in range(_MAX_ANCESTORS):
        if not above or not (above := nodes.get(above.parent)) or above is node:
            return
        yield above


def _steps(nodes: dict[str, _Node]) -> list[_Node]:
    """A framework, its SDK and an agent each repeat the tokens of the calls inside them. The innermost span counts."""
    inside: dict[_Node, list[_Node]] = {}  # the model spans that a span encloses, with no tool between
    totals: set[_Node] = set()  # spans whose usage is that of others
    for node in nodes.values():
        node.same = []
        is_direct = node.kind == "model"
        for above in _ancestors(nodes, node) if is_direct or (node.kind == "agent" and node.usage != Usage()) else ():
            totals.add(above)
            is_direct &= above.kind not in ("tool", "agent")
            if is_direct and above.kind == "model":
                inside.setdefault(above, []).append(node)
    for outer, inner in inside.items():
        if len(calls := [node for node in inner if node not in inside]) == 1:
            calls[0].same.append(outer)
    steps: list[_Node] = []
    for node in sorted(nodes.values(), key=lambda node: node.order):
        if node.kind == "agent" and node.usage != Usage() and node not in totals:
            node.kind = "model"  # all that the trace tells of the agent's calls
        parent = nodes.get(node.parent)
        if node.kind in ("", "agent") or node in inside or (parent and node.name and parent.name == node.name):
            continue
        if twin := next((step for step in steps[-_MAX_PARALLEL:] if _are_twins(step, node)), None):
            twin.same += [node, *node.same]
        else:
            steps.append(node)
    return steps


def _are_twins(first: _Node, second: _Node) -> bool:
    """Return whether two instrumentations saw one call, where neither span encloses the other."""
    if not (first.kind == second.kind == "model" and second.order[1] <= first.ended):
        return False
    if any(second.maker == each.maker for each in (first, *first.same)):
        return False
    if first.response and second.response:
        return first.response == second.response
    counts = [(node.usage.input_tokens, node.usage.output_tokens) for node in (first, second)]
    return counts[0] == counts[1] and None not in counts[0]


def _identify(run: ImportBuilder, attributes: Json) -> None:
    session, user = (next(filter(None, map(attributes.get, names)), None) for names in (_SESSION_NAMES, _USER_NAMES))
    tags = {name.removeprefix("tine.tag."): value for name, value in attributes.items() if name.startswith("tine.tag.")}
    run.identify(session, user, tags_of(attributes.get("tag.tags") or attributes.get("langfuse.trace.tags")) | tags)


def _service(span: TraceSpan) -> str | None:
    return None if span.service.startswith("unknown_service") else span.service


def _failure(span: TraceSpan) -> Response | None:
    if span.error is None:
        return None
    raised = dict(span.events).get("exception", {})
    type_ = str(span.attributes.get("error.type") or raised.get("exception.type") or "error")
    if (status := number(type_)) and 400 <= status < 600:
        return failed(None, status=status)
    status = number(span.attributes.get("http.response.status_code")) or 0
    return failed(type_, span.error or string(raised.get("exception.message")), status)


def _read(records: Iterator[Any], new_run: NewRun) -> Iterator[ImportBuilder]:
    with closing(Traces()) as traces:
        for record in records:
            found = [traces.add(span) for span in spans_in(record)]
            if not all(found) or not found:  # a run without steps, so that the count is the file's and in no run's id
                left_out = new_run()
                left_out.skip("span that repeats an earlier one", found.count(False))
                left_out.skip("record without spans", 0 if found else 1)
                yield left_out
        for trace in traces:
            yield traces.build(trace, new_run())


OTLP = Importer("otlp", lambda record: "resourceSpans" in record or any(spans_in(record)), _read, ("jaeger", "tempo"))
