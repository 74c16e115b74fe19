"""One model step of an imported run, made ready to be asked again of any provider."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from tine.errors import RefusedError
from tine.history.contents import contents
from tine.history.context import REBUILT, continues, earlier_messages
from tine.interop.builder import ATTACHMENT
from tine.interop.forms import settings_of
from tine.objects.ids import blob_id, short
from tine.objects.model import Edit, Step
from tine.providers import provider_of
from tine.providers.base import Message, ToolCall
from tine.providers.edits import results_named
from tine.providers.wire import Json, as_text, mapping
from tine.store.source import ObjectSource

_KEPT_ELSEWHERE = (
    "previous_response_id",
    "previous_interaction_id",
    "conversation",
    "cachedContent",
    "prompt",
    "context",
)
# Fields that shape the answer, and mean the same only to the same API. No field that lets a provider act is among them.
_OWN_FIELDS = ("tool_choice", "response_format", "parallel_tool_calls", "output_config", "stop", "stop_sequences")
_TYPES = {bool: "boolean", int: "number", float: "number", str: "string", list: "array", dict: "object"}


@dataclass
class RebuiltRequest:
    earlier: list[Message]  # what the steps before it hold
    own: list[Message]
    continues: bool
    tools: list[Json]  # each a name, a description and parameters
    fields: Json
    notes: list[str] = field(default_factory=list)

    def edit(self, edit: Edit, value: Any) -> bool:
        """Apply a system, prompt or tool-result edit, and return whether it changed a message."""
        messages = [*self.earlier, *self.own]
        if edit.op == "system":
            targets = [n for n, message in enumerate(messages) if message.role == "system"][:1]
            if not targets:
                messages, targets = [Message("system"), *messages], [0]
        elif edit.op == "prompt":
            named = (m.role == "user" and edit.name.startswith(short(blob_id(m.text.encode()))) for m in messages)
            targets = [n for n, is_named in enumerate(named) if is_named][-1:]
        else:
            targets = results_named(messages, edit.name)
        for n in targets:
            messages[n] = replace(messages[n], text=as_text(value))
        if targets:
            self.earlier, self.own, self.continues = [], messages, False
        return bool(targets)

    def conversation(self) -> list[Message]:
        """Return the messages as providers require them: each call has its own id, and its result follows it."""
        return list(_paired([*self.earlier, *self.own]))


def decision(source: ObjectSource, steps: Sequence[Step], n: int, api: str) -> RebuiltRequest:
    """Rebuild the request of step `n`, to be sent to `api`."""
    step = steps[n - 1]
    found, earlier = contents(source, step), earlier_messages(source, step)
    hint = "import a file that holds the messages, or record the agent"
    if kept := next((name for name in _KEPT_ELSEWHERE if found.settings.get(name)), None):
        raise RefusedError(f"the request of step {n} cannot be rebuilt: the provider kept its {kept}", hint)
    messages = [*earlier, *found.messages]
    if not any(message.text or message.tool_calls for message in messages if message.role != "system"):
        raise RefusedError(f"the request of step {n} cannot be rebuilt: the file does not hold its messages", hint)
    given = mapping(found.settings.get("generationConfig")) | found.settings
    settings = settings_of(given)
    fields = {name: settings[name] for name in ("temperature",) if name in settings}
    if step.call and step.call.api == api:
        own = (*_OWN_FIELDS, "max_tokens") if api == "anthropic-messages" else _OWN_FIELDS
        fields |= {name: given[name] for name in own if given.get(name) is not None}
    made = RebuiltRequest(earlier, own=found.messages, continues=continues(found.request), tools=[], fields=fields)
    made.tools = [_tool(tool["function"]) for tool in settings.get("tools", ())]
    if not made.tools and found.request.target == REBUILT and (inferred := _inferred_tools(source, steps, step.lane)):
        made.tools = inferred
        made.notes.append("the file has no tool definitions, so they were inferred from the run's calls")
    if any(ATTACHMENT.search(message.text) for message in messages):
        made.notes.append("images and files in the conversation were not sent")
    return made


def _tool(function: Json) -> Json:
    return function | {"parameters": {"type": "object"} | _lowered(function.get("parameters", {"properties": {}}))}


def _lowered(schema: Any) -> Any:
    """Gemini writes its types in capitals."""
    if not isinstance(schema, dict):
        return [*map(_lowered, schema)] if isinstance(schema, list) else schema
    return {k: v.lower() if k == "type" and isinstance(v, str) else _lowered(v) for k, v in schema.items()}


def _inferred_tools(source: ObjectSource, steps: Sequence[Step], lane: str) -> list[Json]:
    parameters: dict[str, Json] = {}
    for step in steps:
        provider = provider_of(step.call.api) if step.call and step.call.tool_calls else None
        if provider and step.lane == lane:
            for call in provider.read_answer(source.readable_output(step)).tool_calls:
                known = parameters.setdefault(call.name, {})
                for name, value in mapping(call.arguments).items():
                    known[name] = known.get(name) or _schema(value)
    # They are sorted by name, since the order of their first calls would give the run's next move away.
    names = sorted(filter(None, parameters))
    return [_tool({"name": name, "parameters": {"properties": parameters[name]}}) for name in names]


def _schema(value: Any) -> Json:
    schema: Json = {"type": _TYPES[type(value)]} if type(value) in _TYPES else {}
    if isinstance(value, list):
        schema["items"] = _schema(next(iter(value), None))
    elif isinstance(value, dict):
        schema["properties"] = {name: _schema(inner) for name, inner in value.items()}
    return schema


def _paired(messages: Sequence[Message]) -> Iterator[Message]:
    used: set[str] = set()
    waiting: list[tuple[ToolCall, str]] = []  # the last answer's calls that have no result yet, with their new ids
    held: list[Message] = []
    for message in (*_joined(messages), None):
        if message and message.role == "tool":
            fitting = (pair for pair in waiting if pair[0].id == message.call_id)
            alike = (pair for pair in waiting if message.name in ("", pair[0].name))
            if pair := next(fitting, None) or next(alike, None):
                waiting.remove(pair)
                yield replace(message, call_id=pair[1])
            else:
                held.append(Message("user", f"Result of {message.name or 'a tool'}: {message.text}"))
        elif message and message.role != "assistant":
            held.append(message if message.role == "system" else replace(message, role="user"))
        else:
            yield from (Message("tool", "(no result was recorded)", call_id=id_) for _, id_ in waiting)
            yield from held
            waiting, held = [], []
            for call in message.tool_calls if message else ():
                id_ = call.id if call.id and call.id not in used else f"call_tine_{len(used)}"
                used.add(id_)
                waiting.append((call, id_))
            if message:
                yield replace(message, tool_calls=[replace(call, id=id_) for call, id_ in waiting])


def _joined(messages: Sequence[Message]) -> list[Message]:
    """The Responses API has each call of one answer as an item of its own."""
    joined: list[Message] = []
    for message in messages:
        if joined and joined[-1].role == message.role == "assistant" and not message.text:
            joined[-1] = replace(joined[-1], tool_calls=[*joined[-1].tool_calls, *message.tool_calls])
        else:
            joined.append(message)
    return joined
