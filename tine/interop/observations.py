"""Builds runs from the trees that Langfuse and LangSmith keep, whose inputs and outputs are as the program had them."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from tine.errors import InputError
from tine.interop.builder import ImportBuilder, Place, failed
from tine.interop.forms import (
    answer_of,
    flat,
    messages_of,
    microseconds,
    number,
    read_response,
    reconciled,
    settings_of,
    structured,
    system_message,
)
from tine.interop.readers import NewRun
from tine.objects.model import Billing, Usage
from tine.providers.base import Answer, Message
from tine.providers.wire import Json, as_text, mapping, objects, plus, string

TIERS = ("priority", "flex")  # LangChain repeats a call's counts under the name of its tier.
_LANGCHAIN_TYPES = ("system", "human", "ai", "tool", "function")
_CALL_BLOCKS = ("tool_use", "tool_call", "function_call")  # LangChain keeps these beside `tool_calls`.
_MAX_ANCESTORS = 200


@dataclass(eq=False)
class Observation:
    trace: str
    id: str
    parent: str
    kind: str  # "model", "tool", "retrieval", or "" if it is no step
    name: str
    started: int
    ended: int
    input: Any
    output: Any
    error: str | None = None
    model: str | None = None
    settings: Json = field(default_factory=dict)
    usage: Usage = field(default_factory=Usage)  # as the service counted it
    session: Any = None
    user: Any = None
    tags: dict[str, str] = field(default_factory=dict)


def start_time(given: Any) -> int:
    """The starts put the steps in order, so one that a spreadsheet has rewritten must not pass as unknown."""
    if string(given) and not microseconds(given):
        raise InputError(f"the start time {given[:40]!r} is not ISO 8601", "import the file as it was exported")
    return microseconds(given)


def runs_of(observations: Iterable[Observation], new_run: NewRun) -> Iterator[ImportBuilder]:
    """Yield a run for each trace. Of two observations with one id, the later counts."""
    traces: dict[str, dict[str, Observation]] = defaultdict(dict)
    for each in observations:
        traces[each.trace][each.id] = each
    for trace in traces.values():
        yield _run_of(trace, new_run())


def _run_of(trace: dict[str, Observation], run: ImportBuilder) -> ImportBuilder:
    steps = sorted((each for each in trace.values() if each.kind), key=lambda each: (each.started, each.ended, each.id))
    run.skip("observation that is no model call or tool", len(trace) - len(steps))
    for each in sorted(trace.values(), key=lambda each: (each.parent in trace, each.started, each.id)):
        run.identify(each.session, each.user, each.tags)
    answers = {step: _answer(step) for step in steps if step.kind == "model"}
    _count_once(trace, answers)
    latest: dict[str, Observation] = {}
    for step in steps:
        lane = "/".join(["main", *reversed([above.name for above in _ancestors(trace, step) if above.kind == "tool"])])
        before, latest[lane] = latest.get(lane), step
        beside = before is not None and before.kind == step.kind and step.started < before.ended
        place = Place(lane, step.started, step.ended, beside)
        head = None if step.error is None else failed("error", step.error)
        if step.kind == "model":
            messages, sent = _request(step.input)
            settings = settings_of(sent | step.settings, sent.get("tools"))
            run.model(step.model or string(sent.get("model")), messages, settings, answers[step], place, head=head)
        else:
            said = _plain(mapping(step.output))
            result, id_ = (
                (said.get("content"), string(said["tool_call_id"])) if "tool_call_id" in said else (step.output, "")
            )
            run.tool(step.name, step.input, result, place, kind=step.kind, call_id=id_, head=head)
    if any(each.error is not None and not each.parent for each in trace.values()):
        run.status = "failed"
    return run


def _ancestors(trace: dict[str, Observation], step: Observation) -> list[Observation]:
    """Return what encloses a step, nearest first. A parent may be missing, and damaged ids may form a cycle."""
    chain = [step]
    while (above := trace.get(chain[-1].parent)) and above not in chain and len(chain) < _MAX_ANCESTORS:
        chain.append(above)
    return chain[1:]


def _count_once(trace: dict[str, Observation], answers: dict[Observation, Answer]) -> None:
    """A framework's generation encloses those of its SDK. If it repeats their tokens or has none, it used none."""
    inside: dict[Observation, list[Observation]] = defaultdict(list)
    for step in answers:
        for above in _ancestors(trace, step):
            if above.kind == "tool":
                break
            if above in answers:
                inside[above].append(step)
    for outer, inner in sorted(inside.items(), key=lambda pair: len(pair[1])):
        own, usages = answers[outer].usage, [answers[step].usage for step in inner]
        total = plus(*(each.input_tokens for each in usages)), plus(*(each.output_tokens for each in usages))
        if own.input_tokens is None or (own.input_tokens, own.output_tokens) == total:
            answers[outer].usage = Usage(0, 0)
            outer.model = outer.model or answers[outer].model or inner[-1].model or answers[inner[-1]].model


def _plain(item: Json) -> Json:
    """Give a message of LangChain, however it was serialised, a role beside its content."""
    if "lc" in item and isinstance(path := item.get("id"), list) and path:
        item = mapping(item.get("kwargs")) | {"type": string(path[-1]).partition("Message")[0].lower()}
    elif item.get("type") in _LANGCHAIN_TYPES and "content" in mapping(item.get("data")):
        item = item["data"] | {"type": item["type"]}
    kind = string(item.get("type")).partition("Message")[0].lower()
    item = {"role": kind} | item if kind in _LANGCHAIN_TYPES and "content" in item else item
    if calls := item.get("tool_calls") or mapping(item.get("additional_kwargs")).get("tool_calls"):
        blocks = [block for block in objects(item.get("content")) if block.get("type") not in _CALL_BLOCKS]
        return item | {"tool_calls": calls} | ({"content": blocks} if objects(item.get("content")) else {})
    return item


def _request(given: Any) -> tuple[list[Message], Json]:
    """Return the messages in an input, and its other fields. What is in no known form is one message, as text."""
    sent = mapping(given)
    listed = next(
        (sent[name] for name in ("messages", "contents", "input", "prompts", "prompt") if sent.get(name)), given
    )
    items = [*map(_plain, flat([listed]))]
    # Langfuse's handler for LangChain lists the tools' definitions as messages.
    tools = [item["content"] for item in items if item.get("role") == "tool" and _defines_a_tool(item.get("content"))]
    messages = [message for item in items if item.get("content") not in tools for message in messages_of(item)]
    if listed and not messages:
        is_text = isinstance(listed, list) and all(isinstance(each, str) for each in listed)
        messages = [Message("user", "\n".join(listed) if is_text else as_text(listed))]
    return system_message(sent.get("system", sent.get("instructions"))) + messages, {"tools": tools} | sent


def _defines_a_tool(content: Any) -> bool:
    return mapping(content).get("type") == "function" or "input_schema" in mapping(content)


def _answer(step: Observation) -> Answer:
    output = structured(step.output)
    fields = mapping(output)
    generation = next(flat([fields.get("generations")]), {})
    message = _plain(mapping(generation.get("message") or fields.get("message")) or fields)
    if "choices" in message or "candidates" in message or objects(message.get("output")):
        answer = read_response(message)
    elif message.keys() & {"role", "content", "tool_calls"}:
        answer = answer_of(message)
    elif said := [item for item in map(_plain, objects(output)) if "role" in item or "call_id" in item]:
        answer = read_response({"output": said}) if all("type" in item for item in said) else answer_of(said[-1])
    else:
        answer = Answer(as_text(generation.get("text", step.output) or ""))
    facts = mapping(fields.get("llm_output")) | mapping(message.get("response_metadata"))
    answer.model = answer.model or string(facts.get("model_name", facts.get("model"))) or None
    answer.finish = answer.finish or string(facts.get("finish_reason", facts.get("stop_reason"))) or None
    if answer.usage.input_tokens is None:
        answer.usage = read_response({"content": [], "usage": facts.get("token_usage") or facts.get("usage")}).usage
    counted = usage_metadata(mapping(message.get("usage_metadata") or fields.get("usage_metadata")))
    counted = step.usage if counted.input_tokens is None else counted
    answer.usage = reconciled(counted, None, answer.usage)
    return answer


def usage_metadata(counts: Json) -> Usage:
    """LangChain's counts include cached and reasoning tokens, as tine's do."""
    cached, written = mapping(counts.get("input_token_details")), mapping(counts.get("output_token_details"))
    lasting = [number(cached.get(f"ephemeral_{life}_input_tokens")) for life in ("5m", "1h")]
    tier = next((name for name in TIERS if name in cached), "")
    prefix = f"{tier}_" if tier else ""
    billing = Billing(
        cache_write_1h_tokens=lasting[1] or 0,
        input_audio_tokens=number(cached.get("audio")) or 0,
        output_audio_tokens=number(written.get("audio")) or 0,
        service_tier=tier,
    )
    return Usage(
        number(counts.get("input_tokens")),
        number(counts.get("output_tokens")),
        number(cached.get(f"{prefix}cache_read")),
        number(cached.get(f"{prefix}cache_creation")) or plus(*lasting),
        number(written.get(f"{prefix}reasoning")),
        billing=billing,
    )
