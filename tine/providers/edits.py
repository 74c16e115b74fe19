"""A fork's edits, applied to a model request."""

import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from tine.errors import InputError
from tine.objects.ids import blob_id, short
from tine.objects.model import Edit
from tine.providers.base import Answer, Message, Provider, Rewrite, ToolCall, tool_call_of
from tine.providers.earlier_turns import rewrite_turns
from tine.providers.translation import moves, split_target
from tine.providers.wire import Json, as_text, mapping, objects

_WHOLE_RESPONSE_FIELDS = ("choices", "output", "content", "candidates")


def apply_edit(
    provider: Provider, url: str, request: Json, edit: Edit, value: Any, calls: Sequence[ToolCall]
) -> str | None:
    """Change the request in place. Return the URL to send it to, or None if the edit found nothing to change."""
    targets: list[Rewrite] = []
    if edit.op == "model":
        return provider.set_model(url, request, value if moves(provider, value) else split_target(value)[1])
    if edit.op == "system":
        with suppress(NotImplementedError):
            provider.set_system(request, value)
            return url
    if edit.op == "set":
        _set_field(request, provider.field_path(re.findall(r"[^.\[\]]+", edit.name) or [""]), value, edit.name)
        return url
    if edit.op == "earlier-turns":
        return url if rewrite_turns(provider, request, value) else None
    if edit.op == "prompt":
        targets = [rewrite for name, rewrite in prompts(provider, request) if name == edit.name]
    elif edit.op == "tool-result":
        turns = provider.turns(request, calls)
        places = results_named([message for message, _ in turns], edit.name, calls)
        targets = [rewrite for at in places if (rewrite := turns[at][1])]
    for rewrite in targets:
        rewrite(value)
    return url if targets else None


def split_tool(name: str) -> tuple[str, int | None]:
    """Return the tool and the K of NAME#K."""
    found = re.fullmatch(r"(.+)#([0-9]{1,9})", name)
    return (found[1], int(found[2])) if found else (name, None)


def result_numbers(messages: Sequence[Message], tool: str, calls: Sequence[ToolCall]) -> dict[int, int | None]:
    """Return the place of each result of a tool, with its K.

    The Kth result answers the run's Kth call, wherever the history begins. Without ids, the messages are counted.
    """
    found = {at: m.call_id for at, m in enumerate(messages) if m.role == "tool" and m.name == tool}
    ids = [call.id for call in calls if call.name == tool]
    numbers = {id_: k for k, id_ in enumerate(ids, 1) if id_}
    if ids and len(numbers) == len(ids) and all(found.values()):
        return {at: numbers.get(id_) for at, id_ in found.items()}
    return {at: k for k, at in enumerate(found, 1)}


def results_named(messages: Sequence[Message], name: str, calls: Sequence[ToolCall] = ()) -> list[int]:
    """Return the places of the results that NAME or NAME#K stands for."""
    tool, k = split_tool(name)
    return [at for at, number in result_numbers(messages, tool, calls).items() if k in (None, number)]


def prompts(provider: Provider, request: Json) -> list[tuple[str, Rewrite]]:
    """Name each user message by its hash and occurrence, which stay the same as the history grows."""
    named: list[tuple[str, Rewrite]] = []
    seen: dict[str, int] = {}
    for message, rewrite in provider.turns(request):
        if rewrite and message.role == "user":
            hash_ = short(blob_id(message.text.encode()))
            seen[hash_] = seen.get(hash_, 0) + 1
            named.append((f"{hash_}#{seen[hash_]}", rewrite))
    return named


def answer_from(provider: Provider, value: Any, step: int) -> Answer:
    """Read the `--result` of a model step: text, `{"text", "tool_calls"}`, or a whole response of the provider."""
    fields = mapping(value)
    if fields and fields.keys() <= {"text", "tool_calls"}:
        calls = objects(fields.get("tool_calls"))
        named = [tool_call_of(mapping(call.get("function", call)) | {"id": call.get("id")}) for call in calls]
        answer = Answer(as_text(fields.get("text") or ""), named)
        if not all(call.name for call in named) or len(named) != len(fields.get("tool_calls") or ()):
            raise InputError("a tool call has no name", 'write {"tool_calls": [{"name": "...", "arguments": {...}}]}')
    elif any(isinstance(fields.get(name), list) for name in _WHOLE_RESPONSE_FIELDS):
        read = provider.read_answer(as_text(value).encode())
        answer = Answer(read.text, read.tool_calls) if read.text or read.tool_calls else Answer(as_text(value))
    else:
        answer = Answer(as_text(value))
    for n, call in enumerate(answer.tool_calls):
        call.id = call.id or f"call_tine_{step}_{n}"
    return answer


def _set_field(holder: Any, path: list[str], value: Any, written: str) -> None:
    for depth, name in enumerate(path, 1):
        key: int | str = name
        if isinstance(holder, list) and re.fullmatch("-?[0-9]+", name) and -len(holder) <= int(name) < len(holder):
            key = int(name)
        elif not name or not isinstance(holder, dict):
            hint = "write a path such as temperature or messages.0.content; `tine show --step N` prints the request"
            raise InputError(f"cannot set {written!r}: the request has no place named {name!r} there", hint)
        if depth == len(path):
            holder[key] = value
        else:
            if isinstance(holder, dict) and holder.get(key) is None:
                holder[key] = {}
            holder = holder[key]
