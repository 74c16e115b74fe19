"""Gemini CLI's sessions: one object with `messages`, or lines, in which a message is written again as it grows."""

from collections.abc import Iterator
from typing import Any

from tine.interop.builder import ImportBuilder
from tine.interop.chat import Chat
from tine.interop.forms import flat, messages_of, microseconds, number, read_response
from tine.interop.readers import Importer, NewRun
from tine.objects.model import Usage
from tine.providers.base import Answer, Message, ToolCall
from tine.providers.billing import paid_as
from tine.providers.wire import Json, as_text, count, mapping, objects, string

_COUNTS = {
    "input": "promptTokenCount",
    "output": "candidatesTokenCount",
    "cached": "cachedContentTokenCount",
    "thoughts": "thoughtsTokenCount",
    "tool": "toolUsePromptTokenCount",
}


def _sessions(records: Iterator[Any]) -> Iterator[tuple[Any, list[Json]]]:
    """Yield each session's id and entries, with the last version of a message in the place of its first."""
    entries: dict[object, Json] = {}
    session = None
    for line in flat(records):
        if session and line.get("sessionId", session) != session:
            yield session, list(entries.values())
            entries = {}
        session = line.get("sessionId", session)
        holder = mapping(line.get("$set")) or line
        listed = objects(holder.get("messages"))
        ids = {string(message.get("id")) for message in listed}
        if listed and any(isinstance(key, str) and key not in ids for key in entries):
            entries[object()] = {"$history": listed}  # It was compressed or cut.
            continue
        for entry in listed or ([] if "$set" in line or "sessionId" in line else [line]):
            key = string(entry.get("id")) or object()
            entries[key] = entries.get(key, {}) | {name: value for name, value in entry.items() if value is not None}
    yield session, list(entries.values())


def _said(role: str, content: Any) -> list[Message]:
    parts = [part for part in (content if isinstance(content, list) else [content]) if part]
    return messages_of({"role": role, "parts": parts}) if parts else []


def _answer(entry: Json) -> Answer:
    tokens = mapping(entry.get("tokens"))
    counts = {theirs: number(tokens.get(name)) for name, theirs in _COUNTS.items()}
    answer = read_response({"candidates": [], "usageMetadata": counts})
    shown = Usage(
        count(counts["promptTokenCount"]), count(counts["candidatesTokenCount"]), answer.usage.cache_read_tokens
    )
    answer.usage = paid_as(shown, answer.usage)  # Thoughts and tool prompts are listed apart, and are paid for.
    said, listed = _said("model", entry.get("content")), objects(entry.get("toolCalls"))
    answer.text = "\n".join(message.text for message in said)
    calls = [ToolCall(string(call.get("name")), call.get("args") or {}, string(call.get("id"))) for call in listed]
    answer.tool_calls = calls or [call for message in said for call in message.tool_calls]
    thoughts = [
        (string(each.get("subject")), string(each.get("description"))) for each in objects(entry.get("thoughts"))
    ]
    answer.reasoning = "\n".join(": ".join(filter(None, thought)) for thought in thoughts)
    return answer


def _results(entry: Json) -> Iterator[tuple[Message, Json]]:
    for call in objects(entry.get("toolCalls")):
        if call.get("result") is not None:
            # A later version of a message gives each call the results of all that ran beside it.
            own = [part for part in objects(call["result"]) if _call_id(part) in (call.get("id"), None)]
            said = _said("user", own or call["result"])
            text = "\n".join(message.text for message in said) if said else as_text(call["result"])
            yield Message("tool", text, call_id=string(call.get("id")), name=string(call.get("name"))), call


def _call_id(part: Json) -> Any:
    return mapping(part.get("functionResponse")).get("id")


def _is_made_up(entry: Json) -> bool:
    """The CLI writes turns in the model's place, as when it compresses the history. They have parts, and no model."""
    return isinstance(entry.get("content"), list) and not (entry.get("model") or entry.get("tokens"))


def _history(entries: list[Json]) -> Iterator[Message]:
    answered: list[Message] = []
    for entry in entries:
        if entry.get("type") == "gemini":
            answer, answered = _answer(entry), [result for result, _ in _results(entry)]
            yield from (Message("assistant", answer.text, answer.tool_calls), *answered)
        elif entry.get("type") == "user":
            yield from _prompt(entry, bool(answered))


def _prompt(entry: Json, is_answered: bool) -> list[Message]:
    """Newer versions repeat the results of an answer's calls in the user's next message."""
    return [each for each in _said("user", entry.get("content")) if not (is_answered and each.role == "tool")]


def _run_of(entries: list[Json], chat: Chat) -> ImportBuilder:
    follows: dict[str, int] = {}  # For each message's id, the number of the answer before it.
    latest, is_answered = 0, False
    for entry in entries:
        kind, at = string(entry.get("type")), microseconds(entry.get("timestamp"))
        follows[string(entry.get("id"))] = latest
        if kind == "user":
            chat.hear(_prompt(entry, is_answered), at)
        elif kind == "gemini" and _is_made_up(entry):
            chat.inherit(_said("model", entry["content"]))
            is_answered = False
        elif kind == "gemini":
            chat.answer(_answer(entry), at, string(entry.get("model")) or None)
            results = list(_results(entry))
            latest, is_answered = len(chat.answers) + 1, bool(results)
            for result, call in results:
                chat.hear([result], microseconds(call.get("timestamp")), call.get("status") in ("error", "cancelled"))
        elif "$rewindTo" in entry:  # What the user took back was paid for, so its steps stay.
            chat.close()
            latest = follows.get(string(entry["$rewindTo"]), 0)
            chat.start_over(chat.answers[latest - 1] if latest else None)
        elif "$history" in entry:
            chat.start_over()
            chat.remember(_history(objects(entry["$history"])))
        else:
            chat.run.skip(f"entry of the kind {kind or next(iter(entry), '')!r}")
    chat.finish()
    return chat.run


def _read(records: Iterator[Any], new_run: NewRun) -> Iterator[ImportBuilder]:
    for session, entries in _sessions(records):
        run = new_run()
        run.identify(session)
        yield _run_of(entries, Chat(run))


def _is_session(record: Json) -> bool:
    return record.keys() >= {"sessionId", "projectHash"} or any(
        entry.get("type") == "gemini" and "content" in entry for entry in (record, *objects(record.get("messages")))
    )


GEMINI_CLI = Importer("gemini-cli", _is_session, _read)
