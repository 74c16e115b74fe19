"""Bedrock, Ollama, Cohere, text completions, Azure and Vertex through their own SDKs, and formats that are unknown."""

import calendar
import json
import time
from base64 import b64encode

import pytest
from botocore.auth import S3SigV4Auth, SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials
from botocore.eventstream import EventStreamBuffer

import tine
from tests.aws import KEY_ID, SECRET, is_signed, point_at
from tine.objects.exchange import Request, header
from tine.objects.model import FIRST_RULES, Edit, ModelCall, Usage
from tine.providers import aws_events, providers_by_api, recognise
from tine.providers.aws_signature import signed, signer_of
from tine.providers.base import Answer, ToolCall
from tine.providers.edits import apply_edit, prompts
from tine.providers.prices import price
from tine.providers.unknown import looks_like_a_model_call

CONVERSE, OLLAMA, COHERE = (providers_by_api()[api] for api in ("bedrock-converse", "ollama-chat", "cohere-chat"))
HI = [{"role": "user", "content": "Hi"}]

# Each program defines `calls`, whose functions give the text of an answer and the names of the tools that it calls.
BEDROCK = """
    import anthropic, boto3
    client = boto3.client("bedrock-runtime", endpoint_url=STAGE)
    claude = anthropic.AnthropicBedrock(base_url=STAGE)
    nova = {"modelId": "amazon.nova-pro-v1:0", "messages": [{"role": "user", "content": [{"text": "Hi"}]}]}
    hi = {"model": "us.anthropic.claude-sonnet-4-6", "max_tokens": 9, "messages": [{"role": "user", "content": "Hi"}]}
    def converse():
        blocks = client.converse(**nova)["output"]["message"]["content"]
        return blocks[0]["text"], [block["toolUse"]["name"] for block in blocks[1:]]
    def deltas(events):
        text = "".join(e["contentBlockDelta"]["delta"].get("text", "") for e in events if "contentBlockDelta" in e)
        return text, [e["contentBlockStart"]["start"]["toolUse"]["name"] for e in events if "contentBlockStart" in e]
    def invoke():
        body = json.dumps({"messages": nova["messages"]})
        events = client.invoke_model_with_response_stream(modelId=nova["modelId"], body=body)["body"]
        return deltas([json.loads(event["chunk"]["bytes"]) for event in events])
    def blocks(message):
        return message.content[0].text, [block.name for block in message.content[1:]]
    def claude_stream():
        with claude.messages.stream(**hi) as stream:
            return blocks(stream.get_final_message())
    calls = [converse, lambda: deltas([*client.converse_stream(**nova)["stream"]]), invoke]
    calls += [lambda: blocks(claude.messages.create(**hi)), claude_stream]
"""
OTHERS = """
    import cohere, ollama
    local, co = ollama.Client(STAGE), cohere.ClientV2(os.environ["OPENAI_API_KEY"], base_url=STAGE)
    hi = {"model": "kind", "messages": [{"role": "user", "content": "Hi"}]}
    def joined(parts):
        messages = [part.message for part in parts]
        return "".join(m.content for m in messages), [c.function.name for m in messages for c in m.tool_calls or ()]
    def whole():
        message = co.chat(**hi).message
        return message.content[0].text, [call.function.name for call in message.tool_calls or ()]
    def streamed():
        events = list(co.chat_stream(**hi))
        text = "".join(e.delta.message.content.text for e in events if e.type == "content-delta")
        return text, [e.delta.message.tool_calls.function.name for e in events if e.type == "tool-call-start"]
    calls = [lambda: joined([local.chat(**hi)]), lambda: joined(local.chat(**hi, stream=True)), whole, streamed]
"""
TEXT_ONLY = """
    import ollama, openai
    local, client = ollama.Client(STAGE), openai.OpenAI()
    azure = openai.AzureOpenAI(azure_endpoint=STAGE, api_key=os.environ["OPENAI_API_KEY"], api_version="2024-10-21")
    calls = [
        lambda: (local.generate("kind", "Hi").response, []),
        lambda: ("".join(part.response for part in local.generate("kind", "Hi", stream=True)), []),
        lambda: (azure.completions.create(model="kind", prompt=["Hi"]).choices[0].text, []),
        lambda: ("".join(p.choices[0].text for p in client.completions.create(model="kind", prompt="Hi", stream=True)), []),
    ]
"""
CALL_EACH = """
    for call in calls * 2:
        print(*call())
"""


@pytest.fixture
def aws(project, monkeypatch):
    point_at(project.stage, monkeypatch)


def all_signed(stage):
    return stage.hits and all(is_signed(h.method, stage.url + h.path, h.headers, h.body) for h in stage.hits)


@pytest.mark.parametrize(("program", "n"), [(BEDROCK, 5), (OTHERS, 4), (TEXT_ONLY, 4)], ids=["aws", "chat", "text"])
def test_each_call_is_read_answered_by_a_fork_and_edited(project, aws, program, n):
    """The program makes each call twice. The fork gives its own answer to the first, and edits the second."""
    fork = run = project.record(program + CALL_EACH)
    read = [(step.kind, step.usage, step.messages()[0].text) for step in run.steps]
    assert read == [("model", Usage(1000, 100), "Hi")] * 2 * n and run.coverage.complete
    assert run.outcome.stdout == "".join(f"{step.answer.text} []\n" for step in run.steps)

    tools = [] if program == TEXT_ONLY else ["look"]
    for at in range(1, n + 1):
        fork = fork.fork(at, result={"text": "Mine", "tool_calls": [{"name": t, "arguments": {"a": 1}} for t in tools]})
    rerun = fork.fork(n + 1, model="other/v1:0", prompt="Bye").rerun()
    assert rerun.outcome.stdout.startswith(f"Mine {tools}\n" * n)
    assert rerun.outcome.stdout.count("Noted (other/v1:0 ") == n
    assert [b"Bye" in hit.body and b'"Hi"' not in hit.body for hit in project.stage.hits] == [True] * n
    assert program != BEDROCK or all_signed(project.stage)
    project.exact(rerun)


def test_azure_and_vertex_addresses_fork_onto_another_model(project):
    run = project.record("""
        hi = [{"role": "user", "content": "Hi"}]
        post("/openai/deployments/kind/chat/completions?api-version=2024-10-21", {"messages": hi})
        post("/openai/responses?api-version=2025-04-01-preview", {"model": "kind", "input": "Hi"})
        post("/anthropic/v1/messages", {"model": "kind", "messages": hi})
        vertex = "/v1/projects/p/locations/global/publishers"
        post(vertex + "/anthropic/models/kind:rawPredict", {"anthropic_version": "vertex-2023-10-16", "messages": hi})
        post(vertex + "/google/models/kind:generateContent", {"contents": [{"parts": [{"text": "Hi"}]}]})
    """)
    assert [step.model for step in run.steps] == ["kind"] * 5
    assert [step.model for step in run.fork(1, model="other").rerun().steps] == ["other"] * 5
    assert ["kind" in hit.path or b"kind" in hit.body for hit in project.stage.hits] == [False] * 5


def test_geminis_interactions_are_read_and_never_go_on_from_an_edited_one(project):
    run = project.record("""
        from google import genai
        client = genai.Client()
        first = client.interactions.create(model="gemini-2.5-pro", input="Hi", tools=[{"type": "function", "name": "a"}])
        calls = [step for step in first.steps if step.type == "function_call"]
        results = [{"type": "function_result", "call_id": call.id, "result": "fine"} for call in calls]
        events = client.interactions.create(
            model="gemini-2.5-pro", input=results, previous_interaction_id=first.id.replace("tine", "real"), stream=True
        )
        print(*(call.name for call in calls), *(e.delta.text for e in events if e.event_type == "step.delta"))
    """)
    assert run.outcome.stdout == f"find_order read_policy {run.steps[1].answer.text}\n"
    assert [step.usage for step in run.steps] == [Usage(1000, 100)] * 2 and run.cost > 0
    run.fork(2, model="other", tool_results={"find_order": "lost"}).rerun()
    [hit] = project.stage.hits
    assert (hit.json["model"], [step["result"] for step in hit.json["input"]]) == ("other", ["lost", "fine"])

    run = project.record("""
        first = json.loads(post("/v1beta/interactions", {"model": "kind", "input": "Hi"}))
        post("/v1beta/interactions", {"model": "kind", "input": "Why?", "previous_interaction_id": first["id"]})
    """)
    with pytest.raises(tine.RerunError, match="Gemini interaction"):
        run.fork(1, result="Red").rerun()
    assert project.stage.hits == []


def test_an_interaction_is_billed_for_thoughts_audio_and_searches_once_it_is_over():
    usage = {"total_input_tokens": 9, "total_output_tokens": 2, "total_thought_tokens": 5}
    usage["input_tokens_by_modality"] = [{"modality": "audio", "tokens": 4}]
    usage["grounding_tool_count"] = [{"type": "google_search", "count": 3}, {"type": "google_maps", "count": 1}]
    over, running = (
        providers_by_api()["gemini-interactions"].read_response({"status": status, "usage": usage}).usage
        for status in ("completed", "in_progress")
    )
    assert (over.output_tokens, over.billing.input_audio_tokens, over.billing.web_searches) == (7, 4, 3)
    assert (over.billing.unpriced, running) == ("google_maps", Usage())


SENDS = {
    "urllib": "urllib.request.urlopen(urllib.request.Request(url, body, headers)).read()",
    "aiohttp": """
        import aiohttp, asyncio
        async def main():
            async with aiohttp.request("POST", url, data=body, headers=headers) as response:
                await response.read()
        asyncio.run(main())
    """.strip(),
}


@pytest.mark.parametrize("client", SENDS)
def test_a_live_call_is_signed_now_with_the_key_that_the_program_used(project, client):
    """The key is in no variable, and the program signs by a clock that is long past."""
    run = project.record(f"""
        import datetime
        from botocore import auth, awsrequest, credentials
        auth.get_current_datetime = lambda: datetime.datetime(2020, 1, 1)
        url, body = STAGE + "/model/a%3A0/converse", b'{{"messages": [{{"role": "user", "content": [{{"text": "Hi"}}]}}]}}'
        request = awsrequest.AWSRequest("POST", url, {{"content-type": "application/json"}}, body)
        auth.SigV4Auth(credentials.Credentials({KEY_ID!r}, {SECRET!r}), "bedrock", "eu-west-1").add_auth(request)
        headers = dict(request.headers)
        {SENDS[client]}
    """)
    before = int(time.time())
    rerun = run.fork(1, system="Be brief").rerun()
    [hit] = project.stage.hits
    assert all_signed(project.stage) and hit.json["system"] == [{"text": "Be brief"}]
    assert calendar.timegm(time.strptime(hit.headers["x-amz-date"], "%Y%m%dT%H%M%SZ")) >= before
    project.exact(rerun)


def test_an_edit_that_cannot_be_signed_is_refused(project):
    run = project.record("""
        signature = "AWS4-HMAC-SHA256 Credential=K/20200101/r/bedrock/aws4_request, SignedHeaders=host, Signature=0"
        post("/model/a/converse", {"messages": []}, Authorization=signature)
    """)
    with pytest.raises(tine.RerunError, match="new AWS signature"):
        run.fork(1, model="b").rerun()
    assert project.stage.hits == []


@pytest.mark.parametrize(
    ("service", "url"),
    [
        ("bedrock", "https://b.example/model/arn%3Aaws%2Fa%3A0/invoke"),
        ("bedrock", "https://b.example:8443/model/arn:aws/a:0/invoke?b=2&a-b=%20&a=&c"),
        ("s3", "https://b.example/a%20b//c?list-type=2"),
    ],
)
def test_signature_is_botocores(service, url):
    request = AWSRequest("PUT", url, {"x-two": "a   b"}, b"old")
    (S3SigV4Auth if service == "s3" else SigV4Auth)(Credentials(KEY_ID, SECRET, "token"), service, "r").add_auth(
        request
    )
    asked = Request("PUT", url, list(request.headers.items()))
    again = signed(asked, b"new", signer_of(asked), SECRET, 86400)
    headers = {name.lower(): value for name, value in again.headers}
    assert is_signed("PUT", url, headers, b"new") and headers["x-amz-date"] == "19700102T000000Z"
    assert signer_of(again) == signer_of(asked)
    assert service != "s3" or headers["x-amz-content-sha256"] != header(asked.headers, "x-amz-content-sha256")


def test_a_call_in_an_unknown_format_is_a_gap_and_gets_no_other_prompts_answer(project):
    run = project.record('print(post("/v1/answer", {"model": "m", "prompt": "Old"}))')
    [gap] = run.coverage.gaps
    assert "/v1/answer" in gap.detail and (run.cost, run.usage.input_tokens, run.steps[0].effect) == (None, None, True)
    project.exact(run)
    with pytest.raises(tine.InputError, match="--model has nothing to change") as refused:
        run.fork(1, model="other")
    assert "/v1/answer" in refused.value.hint
    project.edit("Old", "New")
    with pytest.raises(tine.RerunError, match="format that tine does not know"):
        run.rerun()
    with pytest.raises(tine.RerunError, match="max-cost cannot be kept"):
        run.rerun(read_only=["answer"], max_cost=1)
    assert project.stage.hits == []
    assert run.rerun(read_only=["answer"]).cost is None and len(project.stage.hits) == 1


def test_an_edit_that_no_request_would_get_is_refused(project):
    run = project.record('post("/v1/completions", {"model": "kind", "prompt": "Hi"}); get("/order")')
    for at, edit in [(1, {"system": "Be brief"}), (2, {"model": "other"}), (2, {"fields": {"temperature": 0}})]:
        with pytest.raises(tine.InputError, match=f"has nothing to change from step {at} on"):
            run.fork(at, **edit)
    assert run.fork(2, result="lost", model="other").status == "forked"  # That answer may lead to a model call.


@pytest.mark.parametrize(
    ("path", "request_", "expected"),
    [
        ("/model/meta.llama3/invoke", {"prompt": "Hi"}, True),
        ("/generate", {"inputs": "Hi", "parameters": {"max_new_tokens": 9}}, True),
        ("/v1/chat", {"model": "command-r", "message": "Hi"}, True),
        ("/v1/images/generations", {"model": "gpt-image-1", "prompt": "A cat"}, True),
        ("/v1/embeddings", {"model": "e", "input": "Hi"}, False),
        ("/v1/messages/batches", {"requests": [{"custom_id": "a", "params": {}}]}, True),
        ("/v1/batches", {"input_file_id": "file-1", "endpoint": "/v1/responses"}, True),
        ("/v1beta/models/gemini-3-pro:batchGenerateContent", {"batch": {}}, True),
        ("/payouts/batches", {"requests": []}, False),
        ("/v1/messages/count_tokens", {"model": "m", "messages": HI}, False),
        ("/cars", {"model": "Civic", "message": "Is it sold?"}, False),
        ("/send", {"messages": [{"to": "a@example.com"}]}, False),
    ],
)
def test_what_looks_like_a_model_call(path, request_, expected):
    assert looks_like_a_model_call(path, request_) is expected


@pytest.mark.parametrize(
    ("path", "request_", "api"),
    [
        (
            "/model/arn:aws:bedrock:r:1:profile/a/invoke",
            {"anthropic_version": "v", "messages": HI},
            "bedrock-anthropic",
        ),
        ("/model/openai.gpt-oss-20b-1%3A0/invoke", {"messages": HI}, "bedrock-openai"),
        ("/model/a/converse-stream", {"messages": HI}, "bedrock-converse"),
        ("/api/chat", {"model": "m", "messages": HI}, "ollama-chat"),
        ("/v1/completions", {"model": "m", "prompt": "Hi"}, "openai-completions"),
    ],
)
def test_the_first_rules_know_none_of_these(path, request_, api):
    assert recognise(Request("POST", path), request_).api == api
    assert recognise(Request("POST", path), request_, rules=FIRST_RULES) is None


def test_a_stream_that_fails_or_is_cut_short_gives_what_came():
    answer = Answer("so far", [ToolCall("look", {"a": 1}, "t1")], usage=Usage(7, 3))
    _, body = CONVERSE.write_answer(answer, "/model/m/converse-stream", {})
    buffer = EventStreamBuffer()
    buffer.add_data(body)
    assert [(message.headers, message.payload) for message in buffer] == list(aws_events.frames(body))
    cut = [CONVERSE.read_answer(body[:end]) for end in range(len(body))]
    assert {(read.text, read.usage) for read in cut} == {("", Usage()), ("so far", Usage())}
    failure = aws_events.frame({":message-type": "exception", ":exception-type": "throttlingException"}, b"{}")
    assert CONVERSE.read_answer(body + failure).error == "throttlingException"


def test_frames_stay_whole_when_a_key_and_personal_data_are_taken_out(project, aws):
    def answer(handler, hit):
        pieces = [f"Key {SECRET}, mail jo.d", "oe@example.com now"]
        events = [{"contentBlockDelta": {"contentBlockIndex": 0, "delta": {"text": text}}} for text in pieces]
        if "invoke" in hit.path:
            events = [{"chunk": {"bytes": b64encode(json.dumps(event).encode()).decode()}} for event in events]
        pairs = [pair for event in events for pair in event.items()]
        frames = (
            aws_events.frame({":event-type": k, ":message-type": "event"}, json.dumps(v).encode()) for k, v in pairs
        )
        handler.stream(frames, content_type=aws_events.CONTENT_TYPE)

    project.stage.before_answering += [answer, answer]
    run = project.record(
        """
        import boto3
        client, hi = boto3.client("bedrock-runtime"), [{"role": "user", "content": [{"text": "I am jo.doe@example.com"}]}]
        events = [*client.converse_stream(modelId="m", messages=hi)["stream"]]
        chunks = client.invoke_model_with_response_stream(modelId="m", body=json.dumps({"messages": hi}))["body"]
        events += [json.loads(chunk["chunk"]["bytes"]) for chunk in chunks]
        print("".join(event["contentBlockDelta"]["delta"]["text"] for event in events).count("jo.doe@example.com"))
        """,
        redact=["email"],
    )
    told = "Key tine-secret, mail redacted-email-1@redacted.example now"
    assert ([step.answer.text for step in run.steps], run.outcome.stdout) == ([told, told], "2\n")
    project.exact(run)


def test_a_frame_that_was_cut_short_keeps_no_text():
    first, second = (aws_events.frame({}, b'{"text": "%b"}' % text) for text in (b"one", b"private"))
    assert aws_events.with_text_changed(first + second, bytes) == first + second
    changed = aws_events.with_text_changed(first + second[:-1], bytes)
    assert changed.startswith(first) and b"private" not in changed and len(changed) == len(first + second) - 1


def test_bedrock_counts_cached_tokens_apart_and_bills_by_tier():
    usage = {"inputTokens": 5, "outputTokens": 2, "cacheReadInputTokens": 30, "cacheWriteInputTokens": 100}
    usage["cacheDetails"] = [{"ttl": "1h", "inputTokens": 60}, {"ttl": "5m", "inputTokens": 40}]
    read = CONVERSE.read_answer(json.dumps({"usage": usage, "serviceTier": {"type": "priority"}}).encode()).usage
    assert (read.input_tokens, read.cache_read_tokens, read.cache_write_tokens) == (135, 30, 100)
    assert (read.billing.cache_write_1h_tokens, read.billing.service_tier) == (60, "priority")


def edited(provider, request, op, name, value):
    assert apply_edit(provider, "/", request, Edit(op, 1, "0" * 64, name), value, ())
    return request


def test_converse_edits_keep_the_other_blocks():
    use, point = {"toolUse": {"toolUseId": "1", "name": "look", "input": {}}}, {"cachePoint": {"type": "default"}}
    result = {"toolUseId": "1", "content": [{"json": {"a": 1}}], "status": "error"}
    turns = [[{"guardContent": {"text": {"text": "Hi"}}}, point], [use], [{"toolResult": result}]]
    roles = ("user", "assistant", "user")
    request = {"system": [point], "messages": [{"role": r, "content": c} for r, c in zip(roles, turns, strict=True)]}
    assert [message.text for message in CONVERSE.messages(request)] == ["Hi", "", '{"a": 1}']
    edited(CONVERSE, request, "tool-result", "look", "gone")
    edited(CONVERSE, request, "prompt", prompts(CONVERSE, request)[0][0], "Bye")
    assert result == {"toolUseId": "1", "content": [{"text": "gone"}]}
    assert request["messages"][0]["content"] == [{"guardContent": {"text": {"text": "Bye"}}}, point]
    assert edited(CONVERSE, request, "system", "", "Be brief")["system"] == [{"text": "Be brief"}, point]
    assert edited(CONVERSE, request, "set", "max_tokens", 9)["inferenceConfig"] == {"maxTokens": 9}


def test_an_ollama_result_without_a_name_belongs_to_the_call_in_its_place():
    calls = [{"function": {"name": name, "arguments": {}}} for name in ("a", "b")]
    results = [{"role": "tool", "content": "1"}, {"role": "tool", "content": "2"}]
    request = {"messages": [{"role": "assistant", "tool_calls": calls}, *results]}
    edited(OLLAMA, request, "tool-result", "b", "new")
    assert [result["content"] for result in results] == ["1", "new"]
    assert edited(OLLAMA, request, "set", "max_tokens", 9)["options"] == {"num_predict": 9}


def test_a_cohere_result_shows_its_documents():
    content = [{"type": "document", "document": {"data": {"a": 1}}}, {"type": "text", "text": "b"}]
    assert COHERE.messages({"messages": [{"role": "tool", "content": content}]})[0].text == '{"a": 1}\nb'


def test_cohere_counts_every_token_and_charges_for_the_billed_ones():
    usage = {
        "billed_units": {"input_tokens": 40, "output_tokens": 10},
        "tokens": {"input_tokens": 900, "output_tokens": 60},
    }
    read = COHERE.read_response({"usage": usage}).usage
    costs = [
        price(ModelCall("", "command-r", usage=each), "https://api.cohere.com", 0) for each in (read, Usage(40, 10))
    ]
    assert (read.input_tokens, read.output_tokens) == (900, 60) and costs[0] == costs[1] > 0
