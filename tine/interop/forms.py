"""Reads messages, answers, tools and times in any form that a file has, and writes the chat form that a run keeps."""

import json
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from email.utils import parsedate_to_datetime
from typing import Any

from msgspec.structs import replace

from tine.history.contents import decode_json
from tine.objects.model import Usage, usage_fields
from tine.providers import providers_by_api
from tine.providers.base import Answer, Message, tool_call_of
from tine.providers.openai_chat import BILLING, chat_message
from tine.providers.question import declarations, schema_of
from tine.providers.wire import Json, as_text, content_text, count, mapping, objects, string

EPOCH = datetime.fromtimestamp(0, UTC)
_ROLES = {"developer": "system", "human": "user", "ai": "assistant", "model": "assistant", "function": "tool"}
_ROLES |= {"tool-call": "assistant", "tool-response": "user"}  # smolagents writes both as text
_SETTINGS = ("temperature", "top_p", "seed", "max_tokens", "max_completion_tokens")
_BODIES = ("content", "parts", "tool_calls", "function_call", "refusal", "reasoning_content")
_OTHER_BODIES = ("text", "message", "value", "body")
_LABELS = ("role", "type", "id", "name", "tool_call_id", "timestamp", "model", "usage", "finish_reason", "extra")
_RESPONSE_FIELDS = {
    "choices": "openai-chat",
    "output": "openai-responses",
    "candidates": "gemini",
    "content": "anthropic-messages",
}


def json_bytes(value: Any) -> bytes:
    """Encode any value as valid JSON. Half of a surrogate pair becomes `?`, and NaN or bytes become text."""
    try:
        text = json.dumps(value, ensure_ascii=False, allow_nan=False, default=str)
    except ValueError:
        return json_bytes(json.loads(json.dumps(value, default=str), parse_constant=str))
    return text.encode(errors="replace")


def structured(value: Any) -> Any:
    """Parse a value that is a JSON object or array as text, as attributes and cells are."""
    return decode_json(value) if isinstance(value, str) and value.lstrip()[:1] in ("{", "[") else value


def json_list(value: Any) -> list[Any]:
    value = structured(value)
    return value if isinstance(value, list) else []


def number(value: Any) -> int | None:
    """Read a count, also where it is written as text or as a float."""
    if isinstance(value, str) and (digits := re.fullmatch(r"\s*([0-9]{1,15})(\.0*)?\s*", value)):
        return int(digits[1])
    return count(value)


def microseconds(when: Any) -> int:
    """Read ISO 8601, an HTTP date, or a Unix time in any unit from seconds to nanoseconds. Return 0 if unknown."""
    with suppress(ValueError, OverflowError, TypeError):
        if isinstance(when, str) and when.replace(".", "", 1).isdigit():
            when = float(when) if "." in when else int(when)
        elif isinstance(when, str):
            when = datetime.fromisoformat(when) if when[:4].isdigit() else parsedate_to_datetime(when)
        if isinstance(when, datetime):
            found = (when.replace(tzinfo=when.tzinfo or UTC) - EPOCH) // timedelta(microseconds=1)
        else:
            found = int(when // 1000 if when > 1e17 else when * (1 if when > 1e14 else 10**3 if when > 1e11 else 10**6))
        return found if 0 < found < 2**56 else 0
    return 0


def flat(records: Iterable[Any]) -> Iterator[Json]:
    """Yield the objects of a file, whether it has one, an array of them, or one on each line."""
    for record in records:
        if isinstance(record, list):
            yield from flat(record)
        elif isinstance(record, dict):
            yield record


def messages_of(item: Json) -> list[Message]:
    """Read a message in the form of a provider, of GenAI or of Vercel's SDK. Each tool result becomes a message."""
    item = item | {name: [*map(_block, item[name])] for name in ("content", "parts") if type(item.get(name)) is list}
    role = string(item.get("role")).lower()
    role, parts = _ROLES.get(role, role), objects(item.get("parts"))
    if any("type" in part for part in parts):
        return _typed_parts(role, parts)
    if parts:
        return providers_by_api()["gemini"].messages(
            {"contents": [item | {"role": role.replace("assistant", "model")}]}
        )
    if string(item.get("type")).endswith(("_call", "_call_output")):
        return providers_by_api()["openai-responses"].messages({"input": [item]})
    kinds = [block.get("type") for block in objects(item.get("content"))]
    anthropic = any(kind in ("tool_use", "tool_result", "thinking", "redacted_thinking") for kind in kinds)
    calls = [*map(_nested, objects(item.get("tool_calls")))]
    provider = providers_by_api()["anthropic-messages" if anthropic and not calls else "openai-chat"]
    return provider.messages({"messages": [item | {"role": role, "tool_calls": calls}]}) if role else []


def unknown_shape(item: Json) -> str | None:
    """Describe a message that would be read as empty, although it says something in fields that tine does not know."""
    if "role" not in item or any(item.get(name) for name in _BODIES):
        return None
    if item.get("content") in ("", []):
        keys = [name for name in _OTHER_BODIES if item.get(name)]
    else:
        keys = [name for name, value in item.items() if value and name not in _LABELS]
    return f"message in an unknown shape, with the keys {', '.join(map(str, keys))}" if keys else None


def _block(block: Any) -> Any:
    """Give a bare string, or a block of Bedrock or of Vercel's SDK, the form that Anthropic has for it."""
    if not isinstance(block, dict):
        return {"text": block} if isinstance(block, str) else block
    if use := mapping(block.get("toolUse")):
        return use | {"type": "tool_use", "id": use.get("toolUseId")}
    if result := mapping(block.get("toolResult")):
        return result | {"type": "tool_result", "tool_use_id": result.get("toolUseId")}
    if block.get("type") == "tool-call":
        arguments = structured(block.get("input", block.get("args")))
        return {"type": "tool_use", "id": block.get("toolCallId"), "name": block.get("toolName"), "input": arguments}
    if block.get("type") == "tool-result":
        output = mapping(block.get("output")).get("value", block.get("output", block.get("result")))
        return {"type": "tool_result", "tool_use_id": block.get("toolCallId"), "content": as_text(output)}
    return block


def _nested(call: Json) -> Json:
    is_nested = "function" in call or "custom" in call
    return call if is_nested else {"id": call.get("id"), "function": {"arguments": call.get("args")} | call}


def _typed_parts(role: str, parts: list[Json]) -> list[Message]:
    results, calls, texts = [], [], []
    for part in parts:
        kind, id_, name = string(part.get("type")), string(part.get("id")), string(part.get("name"))
        if kind == "tool_call":
            calls.append(tool_call_of(part))
        elif kind == "tool_call_response":
            result = as_text(part.get("response", part.get("result", "")))
            results.append(Message("tool", result, call_id=id_, name=name))
        elif kind not in ("reasoning", "thinking"):
            texts.append(as_text(part.get("content", part.get("text", ""))) if kind == "text" else f"[{kind}]")
    return results + ([Message(role, "\n".join(texts), calls)] if texts or calls or not results else [])


def answer_of(message: Json, response: Any = None) -> Answer:
    """Read an assistant's message. The model and the usage come from its response, or from the message itself."""
    facts = read_response(response or message)
    said = [found for found in messages_of({"role": "assistant"} | message) if found.role != "tool"]
    parts = objects(message.get("parts")) + objects(message.get("content"))
    thoughts = [part for part in parts if part.get("type") in ("thinking", "reasoning")]
    thinking = "".join(string(part.get("thinking", part.get("content"))) for part in thoughts)
    return Answer(
        "\n".join(found.text for found in said),
        [call for found in said for call in found.tool_calls],
        string(message.get("reasoning_content")) or thinking,
        model=facts.model,
        finish=facts.finish or string(message.get("finish_reason")) or None,
        usage=facts.usage,
    )


def read_response(response: Any) -> Answer:
    """Read a whole response, whose fields show which provider sent it."""
    fields = mapping(response)
    api = next((api for name, api in _RESPONSE_FIELDS.items() if name in fields), "openai-chat")
    api = "openai-chat" if "prompt_tokens" in mapping(fields.get("usage")) else api
    return providers_by_api()[api].read_answer(json_bytes(fields))


def reconciled(counted: Usage, total: int | None, sent: Usage) -> Usage:
    """Return a call's usage from a framework's counts and total, and what the provider `sent`, if that was kept.

    Frameworks differ, also by version, in whether cached and reasoning tokens are counted apart. The total tells.
    """
    if counted.input_tokens is None or counted.output_tokens is None:
        return counted if sent.input_tokens is None else sent
    input_, output = counted.input_tokens, counted.output_tokens
    cached, reasoning = (counted.cache_read_tokens or 0) + (counted.cache_write_tokens or 0), counted.reasoning_tokens
    rest = (total or 0) - input_ - output
    if reasoning and rest in (reasoning, reasoning + cached):
        output, rest = output + reasoning, rest - reasoning
    if rest == cached or input_ < cached:
        input_ += cached
    # The provider's counts tell more of the price. They are of one request, and a call may have taken several.
    if sent.output_tokens == output and (sent.input_tokens or 0) >= input_:
        return sent
    return replace(counted, input_tokens=input_, output_tokens=output)


def settings_of(given: Json, tools: Any = None) -> Json:
    """Return the fields of a request that mean the same to every provider, with its tools in the chat form."""
    settings = {name: given[name] for name in _SETTINGS if type(given.get(name)) in (int, float)}
    tools = tools or given.get("tools") or mapping(given.get("toolConfig")).get("tools")
    listed = declarations([*map(structured, json_list(tools))])
    functions = [_function(tool) for tool in listed if string(tool.get("name"))]
    return settings | ({"tools": [{"type": "function", "function": each} for each in functions]} if functions else {})


def _function(tool: Json) -> Json:
    schema = structured(schema_of(tool))
    fields = {"name": tool["name"], "description": string(tool.get("description")), "parameters": mapping(schema)}
    return {name: value for name, value in fields.items() if value}


def system_message(given: Any) -> list[Message]:
    text = content_text(given)
    return [Message("system", text)] if text else []


def chat_response(answer: Answer) -> Json:
    """Write an answer in the chat form. Unlike a provider's own writer, this leaves out what is unknown."""
    message = chat_message(Message("assistant", answer.text, answer.tool_calls))
    choice = known(message=message | known(reasoning_content=answer.reasoning or None), finish_reason=answer.finish)
    usage = answer.usage
    cached = known(cached_tokens=usage.cache_read_tokens, cache_write_tokens=usage.cache_write_tokens)
    counts = known(prompt_tokens=usage.input_tokens, completion_tokens=usage.output_tokens)
    reasoning = known(reasoning_tokens=usage.reasoning_tokens)
    counts |= known(prompt_tokens_details=cached, completion_tokens_details=reasoning)
    counts |= known(**{BILLING: usage_fields(usage).get("billing")})
    return known(model=answer.model, choices=[choice], usage=counts)


def known(**fields: Any) -> Json:
    return {name: value for name, value in fields.items() if value is not None and value != {}}


def tags_of(listed: Any) -> dict[str, str]:
    """Read a list of labels as tags. "plan:pro" and "plan=pro" have a value, and a bare word is "true"."""
    labels = structured(listed)
    split = (
        re.split("[:=]", label, maxsplit=1) for label in (labels if isinstance(labels, list) else ()) if string(label)
    )
    return {parts[0]: parts[-1] if len(parts) > 1 else "true" for parts in split}
