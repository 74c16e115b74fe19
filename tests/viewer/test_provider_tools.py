"""Each provider's own tools, in the fields that its SDK declares."""

import json

import pytest

from tine.providers.streaming import sse
from tine.report.viewer.provider_tools import ProviderCall, provider_calls

QUERY, FOUND = {"query": "tax rate"}, [{"title": "Rates of 2026"}]
PIECES = ('{"query": "ta', 'x rate"}')
SEARCHED = [ProviderCall("web_search", QUERY, FOUND)]

ANTHROPIC = [
    {"index": 0, "content_block": {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {}}},
    *({"index": 0, "delta": {"type": "input_json_delta", "partial_json": piece}} for piece in PIECES),
    {"index": 1, "content_block": {"type": "web_search_tool_result", "tool_use_id": "s", "content": FOUND}},
    {"index": 2, "content_block": {"type": "tool_use", "id": "t", "name": "edit", "input": {}}},
    {"index": 2, "delta": {"type": "input_json_delta", "partial_json": "{}"}},
]
OUTPUT = [
    {"type": "web_search_call", "id": "w", "status": "completed", "action": QUERY, "results": FOUND},
    {"type": "code_interpreter_call", "id": "c", "code": "1 + 1", "outputs": [{"type": "logs", "logs": "2"}]},
    {"type": "function_call", "id": "f", "call_id": "t", "name": "edit", "arguments": "{}"},
]
RESPONSES = [
    {"type": "response.output_item.added", "output_index": 0, "item": {"type": "web_search_call", "id": "w"}},
    {"type": "response.completed", "response": {"output": OUTPUT}},
]
RAN = [*SEARCHED, ProviderCall("code_interpreter", "1 + 1", [{"logs": "2"}])]
CODE, RESULT = {"language": "PYTHON", "code": "1 + 1"}, {"outcome": "OUTCOME_OK", "output": "2"}
GEMINI = [
    {"candidates": [{"content": {"parts": [{"executableCode": CODE}]}}]},
    {"candidates": [{"content": {"parts": [{"codeExecutionResult": RESULT}, {"text": "Two"}]}}]},
    {"candidates": [{"groundingMetadata": {"webSearchQueries": ["tax rate"], "groundingChunks": FOUND}}]},
]
GROUNDED = [ProviderCall("code_execution", CODE, RESULT), ProviderCall("google_search", ["tax rate"], FOUND)]
INTERACTION = [
    {"event_type": "step.start", "index": 0, "step": {"type": "google_search_call", "id": "s"}},
    {"event_type": "step.delta", "index": 0, "delta": {"type": "google_search_call", "arguments": QUERY}},
    {"event_type": "step.start", "index": 1, "step": {"type": "google_search_result", "call_id": "s"}},
    {"event_type": "step.delta", "index": 1, "delta": {"type": "google_search_result", "result": FOUND}},
    {"event_type": "step.start", "index": 2, "step": {"type": "model_output", "content": [{"text": "Two"}]}},
]
CONVERSE = [
    {"toolUse": {"toolUseId": "s", "name": "web_search", "type": "server_tool_use", "input": QUERY}},
    {"toolResult": {"toolUseId": "s", "content": FOUND}},
]
CASES = {
    "/v1/messages": (sse(ANTHROPIC), SEARCHED),
    "/v1/responses": (json.dumps({"output": OUTPUT}).encode(), RAN),
    "/streamed/responses": (sse(RESPONSES), RAN),
    "/v1beta/models/m:streamGenerateContent": (sse(GEMINI), GROUNDED),
    "/v1beta/interactions": (sse(INTERACTION), [ProviderCall("google_search", QUERY, FOUND)]),
    "/model/m/converse": (json.dumps({"output": {"message": {"content": CONVERSE}}}).encode(), SEARCHED),
}


@pytest.mark.parametrize("path", CASES)
def test_a_provider_s_tool_has_its_input_and_output(project, path):
    body, expected = CASES[path]
    project.stage.routes[path] = lambda handler, hit: handler.reply(body)
    run = project.record("post(sys.argv[1], dict(model='m', messages=[], contents=[], input='Go'))", path)
    assert provider_calls(run.step(1)) == expected
