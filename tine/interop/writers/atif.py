"""The Agent Trajectory Interchange Format, version 1.7. A model step is an agent step, with its tools' results."""

from collections.abc import Sequence
from typing import Any

from tine.errors import InputError
from tine.interop.forms import json_bytes, known
from tine.interop.writers import ExportedStep, Runs, exported_steps, iso_time
from tine.objects.model import Usage, total_usage
from tine.providers.base import Message, ToolCall
from tine.providers.wire import Json, as_text


def atif(runs: Runs) -> bytes:
    if len(runs) != 1:
        raise InputError(f"an ATIF file holds one run, and there are {len(runs)}", "export them one by one")
    [(source, id_)] = runs
    run, trajectory = source.run(id_), _Trajectory()
    for each in exported_steps(source, id_):
        trajectory.add(each)
    if not trajectory.steps:
        raise InputError("an ATIF file needs a step, and this run has none", "`tine show` says why")
    usage = total_usage(source.steps(run))
    totals = {f"total_{name}": n for name, n in _metrics(usage).items() if name != "extra"}
    tools = list(trajectory.tools.values())
    document = {
        "schema_version": "ATIF-v1.7",
        "session_id": (run.identity and run.identity.session) or id_,
        "agent": known(name=run.app or "agent", version="unknown", tool_definitions=tools or None),
        "steps": [{"step_id": n} | step for n, step in enumerate(trajectory.steps, 1)],
        "final_metrics": totals | {"total_steps": len(trajectory.steps)},
    }
    return json_bytes(document) + b"\n"


class _Trajectory:
    def __init__(self) -> None:
        self.steps: list[Json] = []
        self.tools: dict[str, Json] = {}
        self._asking: Json = {}  # the last agent step that a model wrote
        self._lane: str | None = None

    def add(self, each: ExportedStep) -> None:
        step, answer = each.step, each.answer
        if not step.call:
            return self._tool(each)
        seen = each.known if step.lane == self._lane else 0
        if self._lane and not seen:
            replaced = {"context_management": {"type": "compaction", "boundary": "replace"}}
            self.steps.append({"source": "system", "message": "The context was replaced.", "extra": replaced})
            self._asking = {}
        self._context(each.messages[seen:])
        self.tools |= {tool["function"]["name"]: tool for tool in each.settings.get("tools", ())}
        self._lane = step.lane
        self._agent(
            answer.text,
            answer.tool_calls,
            timestamp=iso_time(step.started),
            model_name=step.call.model,
            reasoning_content=answer.reasoning or None,
            metrics=_metrics(step.call.usage),
            extra=known(tine_error=step.error, tine_status=step.status) if step.failed else None,
        )

    def _context(self, messages: Sequence[Message]) -> None:
        if any(message.role == "tool" for message in messages):
            self._asking.pop("observation", None)  # what the model was told takes the place of what the tools returned
        for message in messages:
            if message.role == "assistant":
                self._agent(message.text, message.tool_calls, is_copied_context=True)
            elif message.role != "tool" or not self._observe(message.name, message.call_id, message.text):
                self.steps.append({"source": "system" if message.role == "system" else "user", "message": message.text})

    def _agent(self, text: str, calls: Sequence[ToolCall], **fields: Any) -> None:
        listed = [_call(call, f"call_{len(self.steps) + 1}_{n}") for n, call in enumerate(calls)]
        self._asking = known(source="agent", message=text, tool_calls=listed or None, **fields)
        self.steps.append(self._asking)

    def _tool(self, each: ExportedStep) -> None:
        step, text = each.step, as_text(each.output)
        if step.kind == "tool" and self._observe(step.name, each.call_id, text):
            return
        call = _call(ToolCall(step.name, each.input), f"step_{each.n}")
        observation = {"results": [{"source_call_id": call["tool_call_id"], "content": text}]}
        fields = known(timestamp=iso_time(step.started), tool_calls=[call], observation=observation, llm_call_count=0)
        extra = {"tine_kind": step.kind, "tine_effect": step.effect}
        self.steps.append({"source": "agent", "message": "", "extra": extra} | fields)

    def _observe(self, name: str, call_id: str, text: str) -> bool:
        results = self._asking.get("observation", {}).get("results", [])
        waiting = list(self._asking.get("tool_calls", ()))
        for result in results:
            waiting.remove(next(call for call in waiting if call["tool_call_id"] == result["source_call_id"]))
        fitting = [call for call in waiting if call["tool_call_id"] == call_id]
        if fitting := fitting or [call for call in waiting if call["function_name"] == name]:
            result = {"source_call_id": fitting[0]["tool_call_id"], "content": text}
            self._asking["observation"] = {"results": [*results, result]}
        return bool(fitting)


def _call(call: ToolCall, spare_id: str) -> Json:
    arguments = call.arguments if isinstance(call.arguments, dict) else {"input": call.arguments}
    return {"tool_call_id": call.id or spare_id, "function_name": call.name, "arguments": arguments}


def _metrics(usage: Usage) -> Json:
    return known(
        prompt_tokens=usage.input_tokens,
        completion_tokens=usage.output_tokens,
        cached_tokens=usage.cache_read_tokens,
        extra=known(cache_creation_input_tokens=usage.cache_write_tokens, reasoning_tokens=usage.reasoning_tokens),
    )
