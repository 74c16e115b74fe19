"""Writes a question as a request to each provider that `--model PROVIDER:NAME` can name."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from urllib.parse import quote, urlsplit

from tine.providers.access import Access, FirstSet, by_key, to_bedrock, to_ollama
from tine.providers.base import Message, Provider, arguments_text
from tine.providers.dialects import DIALECTS
from tine.providers.endpoints import ANTHROPIC, BEDROCK, GEMINI, OLLAMA, OPENAI, OTHER_MAKERS_HOSTS, Endpoint
from tine.providers.fitting import fit
from tine.providers.parts import inline
from tine.providers.question import Question
from tine.providers.signed_reasoning import fill_in_reasoning, sign_foreign_calls
from tine.providers.wire import Json, as_text, decode_json, mapping

_NOTHING = "(empty)"  # Bedrock takes no blank text.
# Chat Completions does not serve these models, or not with tools.
_NEEDS_RESPONSES = re.compile(r"^gpt-(5\.[6-9]|[6-9])|^(gpt-5|o\d).*-(pro|codex)")
_FEWEST_TOKENS = 16  # The Responses API takes no lower limit.


@dataclass(frozen=True)
class Target:
    endpoint: Endpoint
    api: str
    access: Callable[[FirstSet], Access]  # It refuses if a credential is missing.
    writer: Callable[[Question, str], tuple[str, Json]]

    def write(self, question: Question, model: str) -> tuple[str, Json]:
        """Return the path and the body that ask a model, and add to the question what they leave out."""
        fit(question, self.endpoint.name, model)
        return self.writer(question, model)


def split_target(model: str) -> tuple[Target | None, str]:
    """Return the provider that a model's name begins with, and the rest. Any other colon is part of the name."""
    prefix, colon, name = model.partition(":")
    return (TARGETS[prefix], name) if colon and prefix in TARGETS else (None, model)


def moves(provider: Provider, model: str) -> bool:
    """Return whether a model's name takes a call of this API to another provider."""
    target, _ = split_target(model)
    if target and target.endpoint is BEDROCK:  # InvokeModel has another format for each maker's models.
        return provider.api != target.api
    return target is not None and not provider.api.startswith(target.endpoint.name)


def leaves_host(url: str, model: str, first_set: FirstSet) -> bool:
    """Return whether a model's name takes a call away from another maker, who only shares the provider's format."""
    target, _ = split_target(model)
    if not target or target.endpoint not in (OPENAI, ANTHROPIC):
        return False
    asked, own = urlsplit(url), urlsplit(first_set(target.endpoint.url_variables) or target.endpoint.url)
    ollama = urlsplit(to_ollama(first_set).url)
    is_foreign = asked.hostname in OTHER_MAKERS_HOSTS or (ollama.port is not None and asked.port == ollama.port)
    return is_foreign and asked.netloc != own.netloc


def _openai(question: Question, model: str) -> tuple[str, Json]:
    if _NEEDS_RESPONSES.search(model):
        return _openai_responses(question, model)
    dialect, forced = DIALECTS["openai"], {"type": "function", "function": {"name": question.forced_tool}}
    schema = {"type": "json_schema", "json_schema": {"name": "answer", "schema": question.schema}}
    body = _given(
        model=model,
        max_completion_tokens=question.max_tokens,
        temperature=question.temperature,
        stop=question.stop,
        tool_choice=_if_chosen(question, forced if question.forced_tool else question.choice),
        response_format=question.schema and schema,
    )
    body |= dialect.body(question.messages, question.tools, False)
    fill_in_reasoning(body, model)
    return dialect.path, body


def _openai_responses(question: Question, model: str) -> tuple[str, Json]:
    def items(message: Message) -> Iterator[Json]:
        if message.role == "tool":
            yield {"type": "function_call_output", "call_id": message.call_id, "output": message.text}
        elif message.images:
            images = [{"type": "input_image", "image_url": url, "detail": "auto"} for url in message.images]
            yield {"role": message.role, "content": images + [{"type": "input_text"} | t for t in _texts([message])]}
        elif message.text:
            yield {"role": message.role, "content": message.text}
        for call in message.tool_calls:
            yield {"type": "function_call", "call_id": call.id, "name": call.name, "arguments": arguments_text(call)}

    forced = {"type": "function", "name": question.forced_tool}
    schema = {"type": "json_schema", "name": "answer", "schema": question.schema, "strict": False}
    return "/responses", _given(
        model=model,
        input=[item for message in question.messages for item in items(message)],
        tools=[{"type": "function", "strict": False} | tool for tool in question.tools],
        tool_choice=_if_chosen(question, forced if question.forced_tool else question.choice),
        max_output_tokens=question.max_tokens and max(question.max_tokens, _FEWEST_TOKENS),
        text=question.schema and {"format": schema},
        store=False,
    )


def _anthropic(question: Question, model: str) -> tuple[str, Json]:
    dialect = DIALECTS["anthropic"]
    choice = {"type": "any" if question.choice == "required" else question.choice}
    body = _given(
        model=model,
        max_tokens=question.max_tokens,
        temperature=question.temperature,
        stop_sequences=question.stop,
        tool_choice=_if_chosen(
            question, {"type": "tool", "name": question.forced_tool} if question.forced_tool else choice
        ),
        output_config=question.schema and {"format": {"type": "json_schema", "schema": question.schema}},
    )
    return dialect.path, dialect.body(question.messages, question.tools, False) | body


def _gemini(question: Question, model: str) -> tuple[str, Json]:
    def parts(message: Message) -> list[Json]:
        if message.role == "tool":
            result = mapping(decode_json(message.text)) or {"result": message.text}
            return [{"functionResponse": {"name": message.name, "response": result}}]
        calls = [{"functionCall": {"name": call.name, "args": mapping(call.arguments)}} for call in message.tool_calls]
        images = [{"inlineData": {"mimeType": kind, "data": data}} for kind, data in _inline_images(message)]
        return images + _texts([message]) + calls

    _note_linked_images(question)
    declared = [_renamed(tool, parameters="parametersJsonSchema") for tool in question.tools]
    choice = _given(
        mode="ANY" if question.choice == "required" else "NONE",
        allowedFunctionNames=question.forced_tool and [question.forced_tool],
    )
    body = _given(
        systemInstruction=_given(parts=_system(question)),
        contents=[{"role": "model" if own else "user", "parts": inner} for own, inner in _turns(question, parts)],
        tools=declared and [{"functionDeclarations": declared}],
        toolConfig=_if_chosen(question, {"functionCallingConfig": choice}),
        generationConfig=_given(
            maxOutputTokens=question.max_tokens,
            temperature=question.temperature,
            stopSequences=question.stop,
            responseMimeType=question.schema and "application/json",
            responseJsonSchema=question.schema,
        ),
    )
    sign_foreign_calls(body, model)
    return f"/v1beta/models/{quote(model.removeprefix('models/'), safe='')}:generateContent", body


def _bedrock(question: Question, model: str) -> tuple[str, Json]:
    # Converse cannot forbid the tools that it is given, and takes no call or result without them.
    has_tools = bool(question.tools) and question.choice != "none"

    def parts(message: Message) -> list[Json]:
        if message.role == "tool" and has_tools:
            content = _texts([message]) or [{"text": _NOTHING}]
            return [{"toolResult": {"toolUseId": message.call_id, "content": content}}]
        if message.role == "tool":
            return [{"text": f"The tool {message.name} returned: {message.text}"}]
        blocks: list[Json] = [
            {"image": {"format": kind.removeprefix("image/"), "source": {"bytes": data}}}
            for kind, data in _inline_images(message)
        ]
        blocks += _texts([message])
        for call in message.tool_calls:
            use = {"toolUseId": call.id, "name": call.name, "input": mapping(call.arguments)}
            told = f"I called the tool {call.name} with {arguments_text(call)}"
            blocks.append({"toolUse": use} if has_tools else {"text": told})
        return blocks

    _note_linked_images(question)
    if not has_tools and any(message.tool_calls for message in question.messages):
        question.left_out.append("the form of earlier tool calls and results, which were sent as text")
    turns = _turns(question, parts)
    specs = [
        {"name": tool["name"], "description": tool["description"], "inputSchema": {"json": tool["parameters"]}}
        for tool in question.tools
    ]
    choice = {"tool": {"name": question.forced_tool}} if question.forced_tool else {"any": {}}
    tools = _given(tools=[{"toolSpec": spec} for spec in specs], toolChoice=_if_chosen(question, choice))
    structure = {"jsonSchema": {"name": "answer", "schema": as_text(question.schema)}}
    body = _given(
        system=_system(question),
        messages=[{"role": "assistant" if own else "user", "content": inner} for own, inner in turns],
        toolConfig=tools if has_tools else None,
        inferenceConfig=_given(
            maxTokens=question.max_tokens, temperature=question.temperature, stopSequences=question.stop
        ),
        outputConfig=question.schema and {"textFormat": {"type": "json_schema", "structure": structure}},
    )
    return f"/model/{quote(model, safe='')}/converse", body


def _ollama(question: Question, model: str) -> tuple[str, Json]:
    def written(message: Message) -> Json:
        calls = [
            {"id": call.id, "function": {"name": call.name, "arguments": mapping(call.arguments)}}
            for call in message.tool_calls
        ]
        images = [data for _, data in _inline_images(message)]
        more = _given(images=images, tool_calls=calls, tool_name=message.name, tool_call_id=message.call_id)
        return {"role": message.role, "content": message.text} | more

    _note_linked_images(question)
    if question.tools and question.choice == "required":
        question.left_out.append("that the model must call a tool")
    offered = [
        tool for tool in question.tools if question.choice != "none" and question.forced_tool in ("", tool["name"])
    ]
    body = _given(
        model=model,
        messages=[*map(written, question.messages)],
        tools=[{"type": "function", "function": tool} for tool in offered],
        format=question.schema,
        options=_given(num_predict=question.max_tokens, temperature=question.temperature, stop=question.stop),
    )
    return "/api/chat", body | {"stream": False}


def _inline_images(message: Message) -> list[tuple[str, str]]:
    return [*filter(None, map(inline, message.images))]


def _note_linked_images(question: Question) -> None:
    if not all(inline(url) for message in question.messages for url in message.images):
        question.left_out.append("images that are given by their address")


def _given(**fields: object) -> Json:
    return {name: value for name, value in fields.items() if value or value == 0}


def _renamed(tool: Json, **names: str) -> Json:
    return {names.get(name, name): value for name, value in tool.items()}


def _if_chosen(question: Question, choice: object) -> object:
    return choice if question.tools and question.choice != "auto" else None


def _texts(messages: Sequence[Message]) -> list[Json]:
    return [{"text": message.text} for message in messages if message.text.strip()]


def _system(question: Question) -> list[Json]:
    return _texts([message for message in question.messages if message.role == "system"])


def _turns(question: Question, parts: Callable[[Message], list[Json]]) -> list[tuple[bool, list[Json]]]:
    """Return the parts of each turn, and whether it is the model's. The results of parallel calls share one."""
    spoken = (message for message in question.messages if message.role != "system" and parts(message))
    turns = groupby(spoken, lambda message: message.role == "assistant")
    return [(is_own, [part for message in turn for part in parts(message)]) for is_own, turn in turns]


TARGETS = {
    "openai": Target(OPENAI, "openai-chat", partial(by_key, OPENAI, DIALECTS["openai"].headers), _openai),
    "anthropic": Target(
        ANTHROPIC, "anthropic-messages", partial(by_key, ANTHROPIC, DIALECTS["anthropic"].headers), _anthropic
    ),
    "gemini": Target(GEMINI, "gemini", partial(by_key, GEMINI, lambda key: [("x-goog-api-key", key)]), _gemini),
    "bedrock": Target(BEDROCK, "bedrock-converse", to_bedrock, _bedrock),
    "ollama": Target(OLLAMA, "ollama-chat", to_ollama, _ollama),
}
