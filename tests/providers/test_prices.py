"""A cost is the list price or unknown. The dollars here are worked out from each provider's rates."""

import json
from datetime import UTC, datetime

import pytest

from tine.interop.forms import chat_response
from tine.objects.codec import encode
from tine.objects.model import ModelCall, Usage
from tine.providers import provider_of
from tine.providers.prices import price
from tine.providers.streaming import sse

DAY = int(datetime(2026, 11, 1, tzinfo=UTC).timestamp() * 1e6)
HOUR = {"cache_creation_input_tokens": 3000, "cache_creation": {"ephemeral_1h_input_tokens": 2000}}
COMPACTED = [{"type": "compaction", "input_tokens": 150_000, "output_tokens": 400}, {"type": "message"}]


def claude(model="claude-opus-5", content=(), **usage):
    usage = {"input_tokens": 100, "output_tokens": 20} | usage
    return "anthropic-messages", {"model": model, "content": content, "usage": usage}


def chat(model, tier="default", **usage):
    usage = {"prompt_tokens": 100, "completion_tokens": 20} | usage
    return "openai-chat", {"model": model, "service_tier": tier, "usage": usage}


def responses(*output, **fields):
    usage = {"input_tokens": 100, "output_tokens": 20}
    return "openai-responses", {"model": "gpt-5", "output": output, "usage": usage} | fields


def gemini(candidate=(), **usage):
    usage = {"promptTokenCount": 100, "candidatesTokenCount": 20} | usage
    return "gemini", {"modelVersion": "gemini-2.5-flash", "candidates": [dict(candidate)], "usageMetadata": usage}


def web(action):
    return {"type": "web_search_call", "action": {"type": action}}


def audio(tokens):
    return [{"modality": "AUDIO", "tokenCount": tokens}]


SPOKEN = {"prompt_tokens_details": {"audio_tokens": 60}, "completion_tokens_details": {"audio_tokens": 15}}
KEPT = {"cache_write_tokens": 90, "cache_write_tokens_details": {"ttl_12h_tokens": 90, "ttl_30m_tokens": 0}}
BILLS = {  # in millionths of a dollar
    "standard": (claude(service_tier="standard", speed="standard", inference_geo="global"), 1000),
    "one hour": (claude(**HOUR), 1000 + 2000 * 10 + 1000 * 6.25),
    "searches": (claude(server_tool_use={"web_search_requests": 5}), 1000 + 50_000),
    "fast": (claude(speed="fast", **HOUR), 2000 + 2000 * 20 + 1000 * 12.5),
    "fast without a rate": (claude("claude-sonnet-4-5", speed="fast"), None),
    "batch": (claude(service_tier="batch"), 500),
    "committed capacity": (claude(service_tier="priority"), None),
    "region": (claude(inference_geo="us"), None),
    "compaction": (claude(iterations=COMPACTED), 1000 + 150_000 * 5 + 400 * 25),
    "compaction across a threshold": (claude("claude-sonnet-4-5", iterations=COMPACTED, input_tokens=60_000), None),
    "advisor": (claude(iterations=[{"type": "advisor_message", "input_tokens": 9}]), None),
    "container": (claude(content=[{"type": "server_tool_use", "name": "bash_code_execution"}]), None),
    "priority": (chat("gpt-5", "priority"), 100 * 2.5 + 20 * 20),
    "unheard-of tier": (chat("gpt-5", "scale"), None),
    "audio": (chat("gpt-audio", **SPOKEN), 40 * 2.5 + 60 * 32 + 5 * 10 + 15 * 64),
    "audio without a rate": (chat("gpt-4o-audio-preview", **SPOKEN), None),
    "search without a rate": (chat("gpt-4o-search-preview"), None),
    "flex": (responses(service_tier="flex"), 100 * 0.625 + 20 * 5),
    "tools": (responses(web("search"), web("open_page"), {"type": "file_search_call"}), 325 + 10_000 + 2500),
    "twelve hours": (responses(usage={"input_tokens": 100, "output_tokens": 20, "input_tokens_details": KEPT}), None),
    "interpreter": (responses({"type": "code_interpreter_call"}), None),
    "heard": (gemini(promptTokensDetails=audio(60), trafficType="ON_DEMAND"), 40 * 0.3 + 60 + 50),
    "heard from the cache": (
        gemini(promptTokensDetails=audio(60), cachedContentTokenCount=50, cacheTokensDetails=audio(40)),
        30 * 0.3 + 10 * 0.03 + 20 + 40 * 0.1 + 50,
    ),
    "grounded": (gemini({"groundingMetadata": {"webSearchQueries": ["a", "b"]}}), 80 + 35_000),
    "provisioned": (gemini(trafficType="PROVISIONED_THROUGHPUT"), None),
}


def cost(api, body):
    answer = provider_of(api).read_answer(body)
    return answer, price(ModelCall(api, answer.model, usage=answer.usage), "", DAY)


@pytest.mark.parametrize("case", BILLS)
def test_cost_is_the_list_price_or_unknown(case):
    (api, response), millionths = BILLS[case]
    answer, dollars = cost(api, json.dumps(response).encode())
    assert dollars == (millionths and pytest.approx(millionths / 1e6))
    assert cost("openai-chat", json.dumps(chat_response(answer)).encode())[0].usage == answer.usage


def test_a_stream_keeps_what_only_its_first_event_says():
    _, start = claude(speed="fast", **HOUR, output_tokens=1)
    end = {"usage": {"output_tokens": 20, "cache_creation_input_tokens": 3000, "input_tokens": None}}
    body = sse([{"type": "message_start", "message": start}, {"type": "message_delta"} | end])
    assert cost("anthropic-messages", body)[1] == pytest.approx(BILLS["fast"][1] / 1e6)


def test_plain_usage_is_stored_as_its_counts_alone():
    api, response = BILLS["standard"][0]
    assert encode(cost(api, json.dumps(response).encode())[0].usage) == b'{"input_tokens":100,"output_tokens":20}'


def test_a_table_of_steps_keeps_the_cost(project):
    project.stage.before_answering.append(lambda handler, _: handler.reply(BILLS["one hour"][0][1]))
    run = project.record('post("/v1/messages", {"model": "claude-opus-5", "messages": []})')
    assert project.json("show")["steps"][0]["usage"]["billing"] == {"cache_write_1h_tokens": 2000}
    project.tine("export", "--format", "csv", "-o", "steps.csv")
    project.tine("import", "steps.csv")
    again = project.repo.get()
    assert again != run and again.cost == run.cost == pytest.approx(0.02725)


@pytest.mark.parametrize("polls", [1, 3])
def test_a_background_response_counts_once_it_is_fetched(project, polls):
    done = responses(id="resp_1", status="completed", background=True)[1]
    queued = done | {"status": "queued", "usage": None}
    later = [queued, done, done]
    project.stage.before_answering.append(lambda handler, _: handler.reply(queued))
    project.stage.routes["/v1/responses/resp_1"] = lambda handler, _: handler.reply(later.pop(0))
    run = project.record(
        'post("/v1/responses", {"model": "gpt-5", "input": "Hi", "background": True})\n'
        f'for _ in range({polls}): get("/v1/responses/resp_1")'
    )
    assert (run.usage, run.cost) == ((Usage(100, 20), pytest.approx(0.000325)) if polls == 3 else (Usage(), None))
    project.exact(run)


def test_a_background_stream_counts_once_the_sdk_has_taken_it_up_again(project):
    done = responses(id="resp_1", status="completed", background=True)[1]
    begun = sse([{"type": "response.created", "response": done | {"status": "queued", "usage": None}}])
    ended = sse([{"type": "response.completed", "response": done}])
    project.stage.before_answering.append(lambda handler, _: handler.stream([begun]))
    project.stage.routes["/v1/responses/resp_1"] = lambda handler, _: handler.stream([ended])
    run = project.record("""
        from openai import OpenAI
        responses = OpenAI().responses
        [first] = responses.create(model="gpt-5", input="Hi", background=True, stream=True)
        list(responses.retrieve(first.response.id, stream=True, starting_after=0))
    """)
    assert run.cost == pytest.approx(0.000325)


def test_a_stream_that_the_program_left_has_no_cost(project):
    start = sse([{"type": "message_start", "message": claude(output_tokens=1)[1]}])
    project.stage.before_answering.append(lambda handler, _: handler.stream([start, b": ping\n\n"]))
    run = project.record("""
import httpx
with httpx.stream("POST", STAGE + "/v1/messages", json={"model": "claude-opus-5", "messages": []}) as response:
    next(response.iter_raw())
""")
    assert (run.usage.input_tokens, run.cost) == (100, None)


def test_counts_that_are_not_the_billed_ones_do_not_set_the_price(project):
    usage = {
        "tokens": {"input_tokens": 900, "output_tokens": 90},
        "billed_units": {"input_tokens": 50, "output_tokens": 9},
    }
    read = provider_of("cohere-chat").read_answer(json.dumps({"usage": usage}).encode()).usage
    prices = [price(ModelCall("", "gpt-5", usage=each), "", DAY) for each in (read, Usage(50, 9))]
    assert (read.input_tokens, read.output_tokens) == (900, 90) and prices[0] == prices[1] > 0

    tokens = {"input": 1000, "output": 100, "thoughts": 400, "tool": 50}
    said = [
        {"type": "user", "content": "Hi"},
        {"type": "gemini", "model": "gpt-5", "content": "Hello", "tokens": tokens},
    ]
    (project / "session.json").write_text(json.dumps({"sessionId": "s", "projectHash": "p", "messages": said}))
    [run] = project.repo.import_files("session.json").runs
    assert (run.usage.input_tokens, run.usage.output_tokens) == (1000, 100)
    assert run.cost == pytest.approx(price(ModelCall("", "gpt-5", usage=Usage(1050, 500)), "", DAY))


@pytest.mark.parametrize(
    ("path", "answer", "cost"),
    [
        ("/v1/embeddings", {"model": "mistral-embed", "usage": {"prompt_tokens": 1_000_000}}, 0.1),
        ("/v1/embeddings", {"model": "our-own", "usage": {"prompt_tokens": 5}}, None),
        ("/v1/audio/transcriptions", {"text": "Hi"}, None),
        ("/v1/messages/batches", {"id": "msgbatch_1"}, None),
        ("/orders", {"model": "mistral-embed", "usage": {"prompt_tokens": 5}}, 0),
    ],
)
def test_what_a_provider_bills_beside_conversations_is_never_free(project, path, answer, cost):
    project.stage.routes[path] = lambda handler, hit: handler.reply(answer)
    run = project.record(f'post("{path}", {{"model": "any", "requests": []}})')
    assert run.cost == (cost and pytest.approx(cost))
