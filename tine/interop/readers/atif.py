"""The Agent Trajectory Interchange Format, versions 1.0 to 1.8."""

import re
from collections.abc import Iterator
from typing import Any

from tine.interop.builder import ImportBuilder, Place, failed
from tine.interop.chat import Chat
from tine.interop.forms import flat, microseconds, number, settings_of
from tine.interop.readers import Importer, NewRun
from tine.objects.model import Usage
from tine.providers.base import Answer, Message, tool_call_of
from tine.providers.wire import Json, content_text, mapping, objects, string


def _read(records: Iterator[Any], new_run: NewRun) -> Iterator[ImportBuilder]:
    for trajectory in flat(records):
        run = new_run()
        run.app = string(mapping(trajectory.get("agent")).get("name"))
        if not re.fullmatch("[0-9a-f]{64}", session := string(trajectory.get("session_id"))):  # That is a run's id.
            run.identify(session)
        _trajectory(run, trajectory, "main")
        yield run


def _trajectory(run: ImportBuilder, trajectory: Json, lane: str) -> None:
    agent = mapping(trajectory.get("agent"))
    chat = Chat(run, string(agent.get("model_name")) or None, settings_of({}, agent.get("tool_definitions")), lane)
    embedded = objects(trajectory.get("subagent_trajectories"))
    waiting = {string(each.get("trajectory_id")) or str(n): each for n, each in enumerate(embedded, 1)}
    for step in objects(trajectory.get("steps")):
        results = objects(mapping(step.get("observation")).get("results"))
        _step(chat, step, [result for result in results if result.get("content") is not None])
        for ref in (ref for result in results for ref in objects(result.get("subagent_trajectory_ref"))):
            if (id_ := string(ref.get("trajectory_id"))) in waiting:
                chat.close()
                _trajectory(run, waiting.pop(id_), f"{lane}/{id_}")
            else:
                run.skip("reference to a subagent's own file")
    chat.finish()
    for id_, unreferenced in waiting.items():
        _trajectory(run, unreferenced, f"{lane}/{id_}")


def _step(chat: Chat, step: Json, results: list[Json]) -> None:
    source, text, at = step.get("source"), content_text(step.get("message")), microseconds(step.get("timestamp"))
    extra = mapping(step.get("extra"))
    listed = objects(step.get("tool_calls"))
    calls = [
        tool_call_of(call | {"name": call.get("function_name"), "id": call.get("tool_call_id")}) for call in listed
    ]
    observed = [_observed(result, len(calls) == len(results)) for result in results]
    if mapping(extra.get("context_management")).get("boundary") == "replace":
        chat.start_over()
        chat.remember(observed)
    elif source in ("user", "system"):
        chat.remember([Message(source, text), *observed])
    elif source != "agent":
        chat.run.skip("step of an unknown source")
    elif step.get("is_copied_context"):
        chat.remember([Message("assistant", text, calls), *observed])
    elif step.get("llm_call_count") == 0:
        chat.close()
        for call in calls:
            result = next((message.text for message in observed if message.call_id in ("", call.id)), None)
            kind, effect = string(extra.get("tine_kind")) or "tool", extra.get("tine_effect")
            is_effect = None if effect is None else bool(effect)
            chat.run.tool(call.name, call.arguments, result, Place(chat.lane, at), kind=kind, effect=is_effect)
        chat.run.skip("agent step with neither a model call nor a tool call", 0 if calls else 1)
    else:
        answer = Answer(text, calls, string(step.get("reasoning_content")), usage=_usage(mapping(step.get("metrics"))))
        turn = chat.answer(answer, at, string(step.get("model_name")) or None)
        turn.head = failed(string(extra.get("tine_error")), status=number(extra.get("tine_status")) or 0)
        chat.hear(observed, at)


def _observed(result: Json, one_for_each_call: bool) -> Message:
    """What answers no call, such as a terminal's screen, reached the model as a user's message."""
    call_id = string(result.get("source_call_id"))
    return Message("tool" if call_id or one_for_each_call else "user", content_text(result["content"]), call_id=call_id)


def _usage(metrics: Json) -> Usage:
    extra = mapping(metrics.get("extra"))
    counts = [metrics.get(name) for name in ("prompt_tokens", "completion_tokens", "cached_tokens")]
    return Usage(*map(number, [*counts, extra.get("cache_creation_input_tokens"), extra.get("reasoning_tokens")]))


ATIF = Importer("atif", lambda record: string(record.get("schema_version")).upper().startswith("ATIF"), _read)
