"""The text form of a `.tine` file, for `git diff`. What the agent was told and did is there, each thing once.

Ids, times, tokens, step numbers and line numbers are left out, since they would change where nothing else has.
"""

import json
import os
import re
import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from tine.api import Run, Step
from tine.api.bodies import failure_text, is_binary
from tine.api.resolve import resolve_many
from tine.errors import TineError
from tine.history.contents import Contents, plain_json
from tine.objects.ids import blob_id, short
from tine.objects.keys import canonical_headers, without_boundary
from tine.providers.base import Message, beside_text
from tine.report.passing_values import PassingValues
from tine.report.text import counted, one_line, safe
from tine.store.store import Store, locate_store

_WIDTH = 100
_INDENT = "    "
_SENTENCE_END = re.compile(r"(?<=[.!?;] )|(?<=[。\uff01\uff1f])")
_PLAIN_HEADERS = ("host", "accept", "content-type")


def textconv(path: str | os.PathLike[str]) -> str:
    """Return a stable text form of a `.tine` file. A damaged one gives a line that says so, as git needs some text."""
    file, store = Path(path), Store(locate_store(None))
    try:
        runs = [Run(store, *found) for found in resolve_many(store, file)]
        return "\n".join("".join(f"{line}\n" for line in _RunText(run).lines()) for run in runs)
    except (TineError, RecursionError):
        if not file.is_file():
            raise
        return f"not a .tine file that this tine can read: {_digest(file.read_bytes())}\n"


class _RunText:
    def __init__(self, run: Run) -> None:
        self._run, self._passing = run, PassingValues(run)
        self._said: dict[tuple[int, str, str, str, str], int] = {}  # This is the tree of all conversations so far.
        self._settings: dict[str, Any] = {}

    def lines(self) -> Iterator[str]:
        run, ending = self._run, self._run.outcome
        program, *arguments = run.manifest.command or [""]
        command = self._passing.replaced(shlex.join([os.path.basename(program), *arguments]) if program else "")
        yield one_line(f"run {command or run.manifest.imported}".strip())
        facts = {"app": run.app, "user": run.user, "tags": run.tags, "labels": run.labels, "arguments": run.arguments}
        facts |= {"input": run._objects.text(run.manifest.stdin), "gaps": [gap.detail for gap in run.coverage.gaps]}
        facts |= {f"edit {edit.op} {edit.name}".strip(): edit.value for edit in run.edits}
        yield from self._fields({name: fact for name, fact in facts.items() if fact})
        for step in _in_stable_order(run.steps):
            marks = [mark for mark, holds in (("effect", step.effect), ("made up", step.made_up)) if holds]
            yield ""
            yield one_line(self._passing.replaced(f"{step.kind} {step.name}{''.join(f' ({m})' for m in marks)}"))
            contents = step.contents()
            yield from self._model_call(contents) if contents.answer else self._call(step, contents)
            yield from self._fields({"failure": failure_text(contents) or step.error})
        yield ""
        yield f"end {run.status}"
        told = {"exit code": ending.exit_code, "outcome": ending.label, "result": ending.result}
        yield from self._fields(told | {"exception": ending.exception, "output": ending.stdout or None})

    def _model_call(self, contents: Contents) -> Iterator[str]:
        """Give the settings that differ from the last call's, and the messages that no earlier call began with."""
        settings, answer = contents.settings, contents.answer
        assert answer
        for name in sorted((settings.keys() | self._settings.keys()) - {"model"}):
            if settings.get(name) != self._settings.get(name):
                yield from self._value(f"{name}:", settings.get(name), 1)
        said = Message("assistant", answer.text, answer.tool_calls)
        said.reasoning, said.server_tools = answer.reasoning, answer.server_tools
        self._settings, at = settings, 0
        for message in (*contents.messages, said):
            calls = [(call.name, call.arguments) for call in message.tool_calls]
            branch = at, message.role, message.name, message.text, repr([calls, beside_text(message)])
            if branch not in self._said or message is said:
                yield from self._message(message)
            at = self._said.setdefault(branch, len(self._said) + 1)
        refusal = _body(contents.output) if contents.response.status >= 400 else answer.error
        yield from self._fields({"error": refusal})

    def _message(self, message: Message) -> Iterator[str]:
        who = f"{message.role} {message.name}".strip()
        if message.text:
            text = _body(message.text.encode(errors="replace")) if message.role == "tool" else message.text
            yield from self._value(f"{who}:", text, 1, is_prose=True)
        for call in message.tool_calls:
            yield from self._value(f"{who} calls {call.name}:", call.arguments, 1)
        yield from self._fields({f"{who} {name}": held for name, held in beside_text(message).items()})

    def _call(self, step: Step, contents: Contents) -> Iterator[str]:
        request, is_http = contents.request, step.kind in ("http", "model")
        headers = {name: text for name, text in canonical_headers(request) if name not in _PLAIN_HEADERS}
        target = request.target.partition("://")[2] or request.target
        asked = {"target": None if target in step.name else target, "headers": headers or None}
        asked |= {"sent": _body(without_boundary(request, contents.input))}
        yield from self._fields(asked | {"status": step.status if is_http else None, "got": _body(contents.output)})

    def _fields(self, fields: dict[str, Any]) -> Iterator[str]:
        return (line for name, held in fields.items() if held is not None for line in self._value(f"{name}:", held, 1))

    def _value(self, label: str, held: Any, depth: int, *, is_prose: bool = False) -> Iterator[str]:
        """Give each part of a value a line. A string on the line of its label has quotes, so "1" is told from 1."""
        head = _INDENT * depth + one_line(self._passing.replaced(label))
        text = self._passing.replaced(held) if isinstance(held, str) else ""
        if held and isinstance(held, dict | list):
            yield head
            items = [(f"{k}:", held[k]) for k in sorted(held)] if isinstance(held, dict) else [("-", v) for v in held]
            yield from (line for name, item in items for line in self._value(name, item, depth + 1))
        elif "\n" in text or len(text) > _WIDTH or (text and is_prose):
            yield head
            yield from (line and _INDENT * (depth + 1) + line for line in _short_lines(safe(text)))
        else:
            yield f"{head} {safe(self._passing.replaced(json.dumps(text or held, ensure_ascii=False)))}"


def _short_lines(text: str) -> Iterator[str]:
    """Cut a long line after each sentence. Cutting it at a width would move every later word."""
    for line in text.removesuffix("\n").split("\n"):
        yield from (part.rstrip(" ") for part in _SENTENCE_END.split(line) if part) if len(line) > _WIDTH else [line]


def _body(data: bytes) -> Any:
    return f"binary, {_digest(data)}" if is_binary(data) else plain_json(data) if data else None


def _digest(data: bytes) -> str:
    return f"{counted(len(data), 'byte')} with the hash {short(blob_id(data))}"


def _in_stable_order(steps: Sequence[Step]) -> list[Step]:
    """Order steps by how many they had to wait for, and then by task, so that the winner of a race does not show."""
    depths: dict[str, int] = {}
    keyed = []
    for step in steps:
        depth = 1 + max(depths.get(earlier, 0) for earlier in (step.lane, *step.parents))
        depths[step.id] = depths[step.lane] = depth
        keyed.append((depth, step.lane, step.n))
    return [steps[n - 1] for _, _, n in sorted(keyed)]
