"""Claude Code's session logs, and what it prints with `--output-format stream-json`.

One answer takes a line for each of its blocks, and each line repeats the usage so far.
A sidechain or a branched session may open with a copy of the conversation that it came from.
"""

from collections.abc import Iterator
from typing import Any

from tine.interop.builder import ImportBuilder
from tine.interop.chat import Chat
from tine.interop.forms import answer_of, flat, messages_of, microseconds, unknown_shape
from tine.interop.readers import Importer, NewRun
from tine.objects.model import Usage
from tine.providers.wire import Json, as_text, mapping, objects, string

# A side question and a compaction are each one prompt, after a copy of the conversation so far.
_ASIDES = ("main/aside_question-", "main/acompact-")


class _Session:
    def __init__(self, run: ImportBuilder) -> None:
        self.run = run
        self.chats: dict[str, Chat] = {}
        self._answer_ids: dict[str, str] = {}  # the latest of each lane
        self._answers_before: dict[tuple[str, str], int] = {}  # for a lane and a uuid, which answer that line follows
        self._first_lanes: dict[int, str] = {}  # for the hash of each message, where it first stood
        self._held: dict[str, list[Json]] = {}  # each aside's lines since its latest prompt
        self._is_linked = False

    def add(self, line: Json) -> None:
        lane = self._chat(line).lane
        if not lane.startswith(_ASIDES):
            return self._add(line, is_copy=bool(line.get("forkedFrom")))
        if line.get("type") == "user" and not line.get("isMeta") and not _results(mapping(line.get("message"))):
            for earlier in self._held.pop(lane, []):
                self._add(earlier, is_copy=True)
        self._held.setdefault(lane, []).append(line)

    def finish(self) -> None:
        for lines in self._held.values():
            for line in lines:
                self._add(line, is_copy=False)
        for chat in self.chats.values():
            chat.finish()

    def _add(self, line: Json, is_copy: bool) -> None:
        kind, message, uuid = string(line.get("type")), mapping(line.get("message")), string(line.get("uuid"))
        chat, at = self._chat(line), microseconds(line.get("timestamp"))
        if (chat.lane, uuid) in self._answers_before:
            return self.run.skip("line that repeats an earlier one")
        follows = self._answers_before.get((chat.lane, string(line.get("parentUuid"))))
        attachment = mapping(line.get("attachment"))
        if kind == "assistant" and message.get("model") == "<synthetic>":
            self.run.skip("notice that Claude Code wrote in the model's place")
        elif shape := unknown_shape(message):
            self.run.skip(shape)
        elif kind in ("user", "assistant") and message and (is_copy or self._is_from_elsewhere(chat, line)):
            chat.inherit(messages_of({"role": kind} | message))
        elif kind == "assistant" and message:
            self._answer(chat, message, at)
            follows = None
        elif kind == "user" and message:
            said = messages_of({"role": "user"} | message)
            if not any(each.role == "tool" for each in said):
                self._follow(chat, line, follows)
            errors = [block.get("tool_use_id") for block in _results(message) if block.get("is_error")]
            for each in said:
                chat.hear([each], at, each.call_id in errors)
        elif attachment.get("type") == "queued_command":  # It came while the agent was at work.
            chat.hear(messages_of({"role": "user", "content": attachment.get("prompt")}), at)
        elif line.get("subtype") == "compact_boundary":
            chat.start_over()
        else:
            self.run.skip(f"line of the type {kind!r}")
        self._is_linked |= bool(line.get("parentUuid"))
        if uuid:
            self._answers_before[chat.lane, uuid] = _answers(chat) if follows is None else follows

    def _is_from_elsewhere(self, chat: Chat, line: Json) -> bool:
        """A copy keeps the id and the content of its message, and may have another uuid."""
        id_ = line["message"].get("id") or line.get("uuid")
        part = hash(as_text([id_, line["message"].get("content")]))
        return bool(id_) and self._first_lanes.setdefault(part, chat.lane) != chat.lane

    def _chat(self, line: Json) -> Chat:
        agent = string(line.get("parent_tool_use_id"))
        if line.get("isSidechain"):
            agent = string(line.get("agentId")) or "subagent"
        lane = f"main/{agent}" if agent else "main"
        return self.chats.setdefault(lane, Chat(self.run, lane=lane))

    def _answer(self, chat: Chat, message: Json, at: int) -> None:
        answer, id_ = answer_of(message), string(message.get("id"))
        is_same = id_ and id_ == self._answer_ids.get(chat.lane)
        if is_same and chat.turn:
            chat.extend(answer)
            chat.turn.answer.finish = answer.finish or chat.turn.answer.finish
            if (answer.usage.output_tokens or 0) >= (chat.turn.answer.usage.output_tokens or 0):
                chat.turn.answer.usage = answer.usage
        else:
            answer.usage = Usage(0, 0) if is_same else answer.usage
            chat.answer(answer, at)
        self._answer_ids[chat.lane] = id_

    def _follow(self, chat: Chat, line: Json, follows: int | None) -> None:
        """A prompt that follows an earlier answer than the last is where the user went back."""
        if follows is not None and follows < _answers(chat):
            chat.close()
            chat.start_over(chat.answers[follows - 1] if follows else None)
        elif self._is_linked and line.get("parentUuid", "") is None:
            chat.start_over()


def _results(message: Json) -> list[Json]:
    return [block for block in objects(message.get("content")) if block.get("type") == "tool_result"]


def _answers(chat: Chat) -> int:
    return len(chat.answers) + bool(chat.turn)


def _read(records: Iterator[Any], new_run: NewRun) -> Iterator[ImportBuilder]:
    session = _Session(new_run())
    for line in flat(records):
        session.run.identify(line.get("sessionId", line.get("session_id")))
        session.add(line)
    session.finish()
    yield session.run


def _is_message(record: Json) -> bool:
    return record.get("type") in ("user", "assistant") and bool(mapping(record.get("message")))


CLAUDE_CODE = Importer("claude-code", _is_message, _read)
