"""Tool calls that are no steps: those that the program did not declare, and those that the provider ran."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

from tine.api import Run, Step
from tine.history.contents import Contents, decode_json
from tine.providers.base import Message
from tine.providers.parts import server_tools
from tine.providers.wire import Json, events, mapping, objects, string

_BOOKKEEPING = ("type", "id", "name", "tool_use_id", "encrypted_content")


@dataclass
class ProviderCall:
    name: str
    given: Any
    result: Any = None


def declared(run: Run) -> set[str]:
    return {step.name.rpartition(" ")[2] for step in run.steps if step.kind != "model"}


def results(run: Run, step: Step) -> list[Message]:
    """Return what the next request of a step's lane gave as the results of its tool calls."""
    if not (step.tool_calls and step.answer):
        return []
    later = (other for other in islice(run.steps, step.n, None) if other.kind == "model" and other.lane == step.lane)
    messages = following.contents().messages if (following := next(later, None)) else []
    last = max((n for n, message in enumerate(messages, 1) if message.role == "assistant"), default=0)
    ids = {call.id for call in step.answer.tool_calls}
    return [m for m in messages[last:] if m.role == "tool" and (m.call_id in ids or m.name in step.tool_calls)]


def provider_calls(contents: Contents) -> list[ProviderCall]:
    """Return the input and output of each tool that the provider ran, as far as its response tells them."""
    names = contents.answer.server_tools if contents.answer else []
    calls: dict[str, ProviderCall] = {}
    latest = None
    for n, part in enumerate(_parts(contents.output) if names else ()):
        told = _told(part)
        if (name := next(server_tools([part]), None)) in names:
            latest = calls[string(part.get("id")) or str(n)] = ProviderCall(str(name), told.get("input", told))
        elif latest and "partial_json" in part:
            latest.given = string(latest.given) + string(part["partial_json"])
        elif call := calls.get(string(part.get("tool_use_id"))) or ("codeExecutionResult" in part and latest):
            call.result = told.get("content", told)
        else:
            latest = None
    for call in calls.values():
        call.given = decode_json(call.given) if isinstance(call.given, str) else call.given
    return list(calls.values()) or [ProviderCall(name, None) for name in names]


def _parts(body: bytes) -> Iterator[Json]:
    for event in events(body):
        yield from objects([event.get("content_block"), event.get("delta")])
        yield from objects(event.get("content") or mapping(event.get("response", event)).get("output"))
        for candidate in objects(event.get("candidates"))[:1]:
            yield from objects(mapping(candidate.get("content")).get("parts"))


def _told(part: Json) -> Json:
    told = {name: value for name, value in part.items() if name not in _BOOKKEEPING}
    if found := objects(told.get("content")):
        told["content"] = [{name: value for name, value in each.items() if name not in _BOOKKEEPING} for each in found]
    return told
