"""The fields of Fork here, and the edits that a filled form makes. A field changes only the value that it shows."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tine.api import Run, Step
from tine.errors import InputError
from tine.experiments.observations import merged_edits
from tine.history.contents import decode_json
from tine.objects.model import DECLARED_KINDS
from tine.providers.base import Message
from tine.report.text import one_line, safe, value
from tine.report.viewer import edits
from tine.report.viewer.markup import unix_lines
from tine.report.viewer.site import pretty


@dataclass(frozen=True)
class Field:
    target: str  # It is result, model, prompt, system, tool:NAME or tool:NAME#K.
    label: str
    help: str
    old: Any
    tool: str | None = None  # A tick gives the value to all results of this tool.
    given: str = ""  # The arguments of the call that it answers.

    @property
    def shown(self) -> str:
        return safe(unix_lines(pretty(self.old)) if self._is_crlf else pretty(self.old))

    @property
    def json_if(self) -> str | None:
        """A pattern, for Python and JavaScript alike. Text that it matches is meant to be JSON."""
        if self.target in ("model", "prompt", "system"):
            return None
        if not isinstance(self.old, str) or isinstance(decode_json(self.old), dict | list):
            return ""
        return None if self.old else r'\s*(\{|\[\s*[{"])'

    def fault_in(self, text: str) -> str:
        """Say why text that is meant to be JSON is not."""
        try:
            if self.json_if is not None and re.match(self.json_if, text):
                json.loads(text)
        except (ValueError, RecursionError) as error:
            return str(error)
        return ""

    def value_of(self, text: str) -> Any:
        """A value keeps its type, and the characters that a page shows as escapes."""
        if not isinstance(self.old, str) or (self.target == "result" and not self.old):
            return decode_json(text)
        for hidden in {each for each in set(self.old) if safe(each) not in self.old}:
            text = text.replace(safe(hidden), hidden)
        return text.replace("\n", "\r\n") if self._is_crlf else text

    @property
    def _is_crlf(self) -> bool:
        return isinstance(self.old, str) and 0 < self.old.count("\r\n") == self.old.count("\n")


def fields_at(run: Run, n: int) -> list[Field]:
    step, asked, fields = run.step(n), edits.asked_from(run, n), []
    if step.kind in (*DECLARED_KINDS, "http", "process") and not run.manifest.imported:
        tool = edits.tool_of(run, step)
        fields += [Field("result", "Result", "what this step observed", edits.result_of(step), tool)]
    if asked:
        messages = asked.messages()
        prompts = edits.prompts_in(messages)
        fields += _told(run, asked, messages) if asked == step or run.manifest.imported else []
        fields += [Field("model", "Model", "a name, or PROVIDER:NAME to ask another provider", asked.model or "")]
        fields += (
            [Field("prompt", "Prompt", "the user's latest message", prompts["prompt"])] if len(prompts) > 1 else []
        )
        fields += [
            Field("system", "System prompt", "of every model call from here on, by any agent", prompts["system"])
        ]
    if step.answer and not run.manifest.imported:
        fields += [Field("result", "Answer", "write one yourself, or leave it empty to ask the model", "")]
    return fields


def _told(run: Run, asked: Step, messages: Sequence[Message]) -> Iterator[Field]:
    """Yield the results that are new in a request, but for those that have a step of their own."""
    first = max((n for n, message in enumerate(messages, 1) if message.role == "assistant"), default=0)
    declared = {edits.tool_of(run, step) for step in run.steps}
    for tool in dict.fromkeys(m.name for m in messages[first:] if m.role == "tool" and m.name not in declared):
        new = {at: k for at, k in edits.told_results(run, asked, messages, tool).items() if tool and at >= first}
        is_counted = run.manifest.imported or any(tool in step.tool_calls for step in run.steps[: asked.n - 1])
        if is_counted and all(new.values()):
            for at, k in new.items():
                given, old = _arguments(messages, at), messages[at].text
                yield Field(f"tool:{tool}#{k}", f"Result {k} of {tool}", "as the model is told it", old, tool, given)
        elif new:  # NAME#K counts the calls of this run, and this result answers one from before it.
            yield Field(f"tool:{tool}", f"Every result of {tool}", "the latest is shown", messages[max(new)].text)


def _arguments(messages: Sequence[Message], at: int) -> str:
    calls = (call for message in reversed(messages[:at]) for call in message.tool_calls if call.id)
    return next((one_line(value(call.arguments), 100) for call in calls if call.id == messages[at].call_id), "")


def edits_of(fields: Sequence[Field], form: Mapping[str, str]) -> dict[str, Any]:
    """Return the arguments of `Run.fork`."""
    values: dict[str, Any] = {}
    for field in fields:
        text, is_for_all = form.get(field.target, field.shown), field.tool and f"all:{field.target}" in form
        if text == field.shown and not is_for_all:
            continue
        if (fault := field.fault_in(text)) and f"text:{field.target}" not in form:
            raise InputError(f"{field.label} is not JSON: {fault}", "mend it, or tick the box to send it as text")
        target = f"tool:{field.tool}" if is_for_all else field.target
        if target in values:
            raise InputError(f"two values are for all results of {field.tool}", "tick only one of them")
        values[target] = field.value_of(text)
    return merged_edits(values.items())
