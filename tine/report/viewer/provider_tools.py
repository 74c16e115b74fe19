"""The tools that a provider ran itself, with their input and output as far as its response tells them."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from tine.api import Step
from tine.api.browse import answer_events, output_of
from tine.history.contents import decode_json
from tine.providers import aws_events
from tine.providers.parts import server_tools
from tine.providers.wire import Json, mapping, objects, string

_BOOKKEEPING = (
    *("type", "id", "name", "tool_use_id", "toolUseId", "call_id"),
    *("status", "signature", "thoughtSignature", "encrypted_content"),
)
_RESULTS = ("content", "result", "results", "output", "outputs", "error", "codeExecutionResult")
_GROUNDING = "groundingMetadata"  # Gemini tells of its searches beside the answer.
_SIGNS = (b"server_tool_use", b"mcp_tool_use", b"executableCode", _GROUNDING.encode())
_CALL = re.compile(rb'_call"(?<!function_call")(?<!tool_call")')


@dataclass
class ProviderCall:
    name: str
    given: Any = None
    result: Any = None


def may_have_calls(step: Step) -> bool:
    """Look at the bytes of an answer, which is much quicker than reading its events."""
    body = output_of(step)
    return any(sign in body for sign in _SIGNS) or bool(_CALL.search(body)) or aws_events.is_framed(body)


def provider_calls(step: Step) -> list[ProviderCall]:
    names = step.answer.server_tools if step.answer else []
    calls: dict[str, ProviderCall] = {}
    latest = None
    for n, part in enumerate(_parts(step) if may_have_calls(step) else ()):
        id_, answers = string(part.get("id")), string(part.get("tool_use_id") or part.get("call_id"))
        if (name := next(server_tools([part]), None)) in names:
            # A delta has no id, and goes on with the call that was begun.
            if not (latest and latest.name == name and not id_ and "type" in part):
                latest = calls.setdefault(id_ or str(n), ProviderCall(str(name)))
            _take(latest, part)
        elif searched := mapping(part.get(_GROUNDING)).get("webSearchQueries"):
            calls[_GROUNDING] = ProviderCall("google_search", searched, part[_GROUNDING].get("groundingChunks"))
        elif latest and "partial_json" in part:
            latest.given = string(latest.given) + string(part["partial_json"])
        elif latest := calls.get(answers) or (latest if _is_result(part) and not answers else None):
            latest.result = _result(part) or latest.result
    for call in calls.values():
        call.given = decode_json(call.given) if isinstance(call.given, str) else call.given
    return list(calls.values()) or [ProviderCall(name) for name in names]


def _take(call: ProviderCall, part: Json) -> None:
    given = {name: value for name, value in part.items() if name not in (*_BOOKKEEPING, *_RESULTS)}
    call.given = (next(iter(given.values())) if len(given) == 1 else given) or call.given
    call.result = _result(part) or call.result


def _is_result(part: Json) -> bool:
    return string(part.get("type")).endswith("result") or "codeExecutionResult" in part


def _result(part: Json) -> Any:
    found = next(filter(None, map(part.get, _RESULTS)), None)
    return [{k: v for k, v in each.items() if k not in _BOOKKEEPING} for each in objects(found)] or found


def _parts(step: Step) -> Iterator[Json]:
    for event in answer_events(step):
        whole = mapping(event.get("response") or event.get("interaction") or event)
        yield from objects([event.get("content_block"), event.get("step"), event.get("delta")])
        yield from objects(whole.get("content") or whole.get("output") or whole.get("steps"))
        for candidate in objects(event.get("candidates"))[:1]:
            yield from objects(mapping(candidate.get("content")).get("parts"))
            yield from [{_GROUNDING: candidate[_GROUNDING]}] if _GROUNDING in candidate else []
        yield from _of_bedrock(event)


def _of_bedrock(event: Json) -> Iterator[Json]:
    """Yield Converse's blocks under the names that Anthropic has for them."""
    blocks = objects(mapping(mapping(event.get("output")).get("message")).get("content"))
    for block in [*blocks, mapping(mapping(event.get("contentBlockStart")).get("start"))]:
        use, result = mapping(block.get("toolUse")), mapping(block.get("toolResult"))
        yield from [use | {"id": use.get("toolUseId")}] if use else []
        yield from [result | {"tool_use_id": result.get("toolUseId")}] if result else []
    delta = mapping(mapping(event.get("contentBlockDelta")).get("delta"))
    yield from [{"partial_json": mapping(delta["toolUse"]).get("input")}] if "toolUse" in delta else []
    yield from [{"type": "result", "content": delta["toolResult"]}] if "toolResult" in delta else []
