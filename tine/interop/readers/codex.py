"""Codex's rollout logs: the items of the Responses API, with events between them.

A count of tokens comes before or after its answer, by version, and is repeated when only the rate limits changed.
A forked or spawned rollout opens with a copy of its parent's lines.
"""

import re
from collections.abc import Iterator
from typing import Any

from tine.interop.builder import ImportBuilder
from tine.interop.chat import Chat
from tine.interop.forms import flat, messages_of, microseconds, number, system_message
from tine.interop.readers import Importer, NewRun
from tine.objects.model import Usage
from tine.providers.base import Answer, Message, ToolCall
from tine.providers.wire import Json, arguments_of, as_text, content_text, mapping, objects, string

_COUNTS = (
    "input_tokens",
    "output_tokens",
    "cached_input_tokens",
    "cache_write_input_tokens",
    "reasoning_output_tokens",
)
_LINES = ("session_meta", "response_item", "turn_context", "event_msg")
_UUID7 = re.compile(r"([0-9a-f]{8})-([0-9a-f]{4})-7[0-9a-f]{3}-")
_SECOND = 1_000_000


def _minted(id_: Any) -> int:
    """Return the time in a version 7 UUID, or 0."""
    found = _UUID7.match(string(id_))
    return int(found[1] + found[2], 16) * 1000 if found else 0


class _Copy:
    """Finds the end of a parent's lines. They may bear the time of the fork, but a turn's id keeps its true time."""

    def __init__(self, meta: Json, at: int) -> None:
        spawn = mapping(mapping(mapping(meta.get("source")).get("subagent")).get("thread_spawn"))
        self._end = number(meta.get("subagent_history_start_ordinal"))
        self._forked = _minted(meta.get("id")) or microseconds(meta.get("timestamp")) or at
        has_parent = meta.get("forked_from_id") or spawn.get("parent_thread_id")
        self._is_open = bool(self._end or (has_parent and self._forked))
        self._latest = max(at, self._forked)
        self._turn_began = 0

    def holds(self, line: Json, payload: Json, at: int) -> bool:
        if not self._is_open:
            return False
        if line.get("type") == "turn_context" or payload.get("type") == "task_started":
            self._turn_began = _minted(payload.get("turn_id"))
        if self._end is not None and (ordinal := number(line.get("ordinal"))) is not None:
            self._is_open = ordinal < self._end
        elif self._turn_began:
            self._is_open = self._turn_began < self._forked
        else:  # The copy is written in one go, and a model takes time to answer.
            self._is_open = at - self._latest < _SECOND
        self._latest = max(at, self._latest)
        return self._is_open


class _Rollout:
    def __init__(self, run: ImportBuilder) -> None:
        self.chat = Chat(run)
        self._copy: _Copy | None = None
        self._total: Json = {}
        self._early: Usage | None = None  # counted before its answer
        self._is_counted = False  # the open answer was counted after its items, so it has no more

    def add(self, line: Json) -> None:
        chat, kind, at = self.chat, string(line.get("type")), microseconds(line.get("timestamp"))
        payload = mapping(line.get("payload", line))  # the first versions wrote bare items
        is_copy = self._copy and self._copy.holds(line, payload, at)
        if kind == "session_meta" and is_copy:
            chat.run.skip("header of the parent's rollout")
        elif kind == "session_meta":
            chat.run.identify(payload.get("id"))
            self._copy = self._copy or _Copy(payload, at)
            chat.remember(system_message(mapping(payload.get("base_instructions")).get("text")))
        elif kind == "turn_context":
            chat.model = string(payload.get("model")) or chat.model
        elif is_copy and payload.get("type") == "token_count":
            self._total = mapping(mapping(payload.get("info")).get("total_token_usage")) or self._total
        elif kind == "event_msg" and payload.get("type") == "token_count":
            self._count(mapping(payload.get("info")), at)
        elif kind == "event_msg":
            chat.run.skip("event for the screen")
        elif kind == "compacted":
            self.settle(at)
            chat.start_over()
            summary = {"role": "user", "content": payload.get("message")}
            history = objects(payload.get("replacement_history")) or [summary]
            chat.remember(message for item in history for message in messages_of(item))
        elif is_copy:
            chat.inherit(messages_of(payload))
        else:
            self._item(payload, at)

    def settle(self, at: int) -> None:
        """A call that left no answer in the log was paid for all the same."""
        if self._early:
            self._open(Answer(), at)

    def _item(self, item: Json, at: int) -> None:
        kind, call_id = string(item.get("type")), string(item.get("call_id"))
        if kind == "reasoning":
            self._part(Answer(reasoning=content_text(item.get("summary"))), at)
        elif kind.endswith("_call"):
            arguments = arguments_of(item.get("arguments", item.get("input", item.get("action"))))
            self._part(Answer(tool_calls=[ToolCall(string(item.get("name")) or kind, arguments, call_id)]), at)
        elif kind.endswith("_output"):
            text = content_text(item["output"]) if "output" in item else as_text(item.get("tools", ""))
            self.chat.hear([Message("tool", text, call_id=call_id)], at)
        elif item.get("role") == "assistant":
            self._part(Answer(content_text(item.get("content"))), at)
        elif said := messages_of(item):
            self.chat.hear(said, at)
        else:
            self.chat.run.skip(f"line of the type {kind!r}")

    def _part(self, part: Answer, at: int) -> None:
        if self.chat.turn and not (self.chat.turn.results or self._early or self._is_counted):
            self.chat.extend(part)
        else:
            self._open(part, at)

    def _open(self, answer: Answer, at: int) -> None:
        answer.usage, self._early, self._is_counted = self._early or Usage(), None, False
        self.chat.answer(answer, at)

    def _count(self, info: Json, at: int) -> None:
        total, last = mapping(info.get("total_token_usage")), mapping(info.get("last_token_usage"))
        if not (total or last) or (total and total == self._total):
            return
        grown = {name: (number(n) or 0) - (number(self._total.get(name)) or 0) for name, n in total.items()}
        usage, self._total = Usage(*(number((last or grown).get(name)) for name in _COUNTS)), total
        if self.chat.turn and self.chat.turn.answer.usage == Usage():
            self.chat.turn.answer.usage, self._is_counted = usage, True
        elif usage.input_tokens or usage.output_tokens:
            self.settle(at)
            self._early = usage


def _read(records: Iterator[Any], new_run: NewRun) -> Iterator[ImportBuilder]:
    rollout = _Rollout(new_run())
    for line in flat(records):
        rollout.add(line)
    rollout.settle(0)
    rollout.chat.finish()
    yield rollout.chat.run


CODEX = Importer(
    "codex", lambda line: (line.get("type") in _LINES and "payload" in line) or "record_type" in line, _read
)
