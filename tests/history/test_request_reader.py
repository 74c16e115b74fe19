"""Reading a run's requests in turn gives what reading each of them whole does."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tine.history.request_reader import RequestReader, read_whole
from tine.providers import provider_of

FILLER = "word " * 700


def chat(n, name):
    call = {"id": f"c{n % 3}", "function": {"name": name, "arguments": "{}"}}
    result = {"role": "tool", "content": f"{n} {FILLER}"}
    return [{"role": "assistant", "tool_calls": [call, call]}, result | {"tool_call_id": "c0"}, result]


def anthropic(n, name):
    use, result = {"type": "tool_use", "id": f"c{n % 3}", "name": name}, {"type": "tool_result", "tool_use_id": "c0"}
    return [{"role": "assistant", "content": [use]}, {"role": "user", "content": [result | {"content": FILLER}]}]


def responses(n, name):
    thought = {"type": "reasoning", "summary": [{"type": "summary_text", "text": f"Thought {n}"}]}
    call = {"type": "function_call", "call_id": f"c{n % 3}", "name": name, "arguments": "{}"}
    return [thought, call, {"type": "function_call_output", "call_id": "c0", "output": FILLER}]


def gemini(n, name):
    result = {"functionResponse": {"name": name, "response": {"n": n, "text": FILLER}}}
    return [{"role": "model", "parts": [{"functionCall": {"name": name}}]}, {"role": "user", "parts": [result]}]


TURNS = {
    "openai-chat": chat,
    "ollama-chat": chat,
    "anthropic-messages": anthropic,
    "openai-responses": responses,
    "gemini": gemini,
}
EDITS = st.tuples(st.sampled_from(["append", "append", "drop", "rename", "clock", "nest"]), st.integers(0, 40))


@pytest.mark.parametrize("api", TURNS)
@settings(max_examples=40, deadline=None)
@given(edits=st.lists(EDITS, min_size=2, max_size=10), indent=st.sampled_from([None, 1]))
def test_any_changing_history_reads_as_it_does_whole(api, edits, indent):
    provider, reader, turn, others = provider_of(api), RequestReader(), TURNS[api], {}
    items = [{"role": "user", "content": "Go"}, *(item for n in range(7) for item in turn(n, f"tool{n}"))]
    for n, (edit, k) in enumerate(edits):
        at = k % len(items)
        if edit == "drop":
            del items[at]
        elif edit == "rename":
            items[at : at + 1] = turn(k, "other")[:2]
        elif edit == "clock":
            items[0] = {"role": "system", "content": f"It is {k}."}
        elif edit == "nest":
            others = {"metadata": {"earlier": [*items]}}
        items += turn(n + 7, "look") if edit == "append" else []
        body = json.dumps(others | {provider.conversation_fields[0]: items}, indent=indent).encode()
        assert [*map(vars, reader.read(provider, body)[1])] == [*map(vars, read_whole(provider, body)[1])]


def test_turns_that_are_known_are_not_parsed_again():
    provider, reader, items = provider_of("openai-chat"), RequestReader(), []
    for n in range(30):
        items += chat(n, "look")
        body = json.dumps({"messages": [{"role": "system", "content": f"It is {n}."}, *items]}).encode()
        request, messages = reader.read(provider, body)
    assert (len(messages), len(request["messages"])) == (91, 11)
