"""An answer that is too large to hold is scrubbed and read as a small one is."""

import gzip
import json
from dataclasses import replace

import pytest

from tine.objects.model import Usage
from tine.privacy.credentials import Credentials, StreamScrubber
from tine.providers import provider_of
from tine.providers.base import Answer, ToolCall
from tine.providers.streaming import AnswerReader

SECRET = "Xk29fLq07PzmWv51RbTn"
FILLER = "x" * (5 << 20)
BODIES = {
    "first": json.dumps({"access_token": SECRET, "rows": FILLER}),
    "last": json.dumps({"rows": FILLER, "access_token": SECRET}),
    "xml": f"<R><Rows>{FILLER}</Rows><SessionToken>{SECRET}</SessionToken></R>",
}


@pytest.mark.parametrize("coding", ["identity", "gzip"])
@pytest.mark.parametrize("body", BODIES)
def test_credential_is_scrubbed_by_its_field(project, body, coding):
    sent = gzip.compress(BODIES[body].encode(), 0) if coding == "gzip" else BODIES[body].encode()
    project.stage.routes["/export"] = lambda handler, hit: handler.reply(sent, content_encoding=coding)
    run = project.record('import httpx; print(httpx.get(STAGE + "/export").text.count("xxxx"))')
    assert project.repo._store.readable_output(project.repo._store.steps(run._record)[0]).decode() == BODIES[
        body
    ].replace(SECRET, "tine-secret")
    assert SECRET.encode() not in project.stored()
    project.exact(run)


def test_compressed_answer_that_is_too_large_to_search_is_a_gap(project):
    sent = gzip.compress(bytes(33 << 20), 0)
    project.stage.routes["/export"] = lambda handler, hit: handler.reply(sent, content_encoding="gzip")
    run = project.record('print(len(urllib.request.urlopen(STAGE + "/export").read()))')
    assert [gap.boundary for gap in run._record.gaps] == ["credentials"]
    project.exact(run)


@pytest.mark.parametrize("form", ['{{"rows": "{}", "password": "{}", "more": "{}"}}', "{}\nDB_PASSWORD={}\n{}"])
def test_field_is_found_wherever_a_part_ends(form):
    body = form.format("x" * 200_000, SECRET, "y" * 200_000).encode()
    for shift in (0, 1 << 15, 1 << 16):
        for end in range(200_000 + shift, 200_060 + shift):
            scrubber = StreamScrubber(Credentials({}), search_fields=True)
            told = scrubber.feed(body[:end]) + scrubber.feed(body[end:]) + scrubber.flush()
            assert told == body.replace(SECRET.encode(), b"tine-secret"), end


def test_long_model_stream_keeps_what_it_says_of_itself(project):
    call = {"index": 0, "id": "call_1", "function": {"name": "pay_back", "arguments": "{}"}}
    events = [{"model": "kind-0125", "choices": [{"delta": {"content": "word " * 10_000}}]}] * 100
    events += [{"choices": [{"delta": {"tool_calls": [call]}}], "usage": {"prompt_tokens": 7, "completion_tokens": 9}}]
    events += [{"error": {"message": "overloaded"}}]
    chunks = [b"data: %b\n\n" % json.dumps(event).encode() for event in events]
    project.stage.before_answering.append(lambda handler, hit: handler.stream(chunks))
    run = project.record('print(len(post("/v1/chat/completions", {"model": "kind", "messages": [], "stream": True})))')
    [step] = project.repo._store.steps(run._record)
    assert (step.call.answered_by, step.call.tool_calls, step.call.usage) == ("kind-0125", ["pay_back"], Usage(7, 9))
    assert step.error == "provider error"
    project.exact(run)


def test_long_model_stream_is_not_held_in_memory(project):
    event = b"data: %b\n\n" % json.dumps({"id": "x" * 100_000, "choices": [{"delta": {"content": "a"}}]}).encode()
    last = b'data: {"usage": {"prompt_tokens": 7, "completion_tokens": 9}}\n\n'
    project.stage.before_answering.append(lambda handler, hit: handler.stream([*[event] * 600, last]))
    run = project.record("""
        import tracemalloc
        tracemalloc.start()
        body = json.dumps({"model": "kind", "messages": [], "stream": True}).encode()
        with urllib.request.urlopen(STAGE + "/v1/chat/completions", body) as answer:
            while answer.read(1 << 16):
                pass
        assert tracemalloc.get_traced_memory()[1] < 45 << 20
    """)
    assert (run.steps[0].usage, run.steps[0].answer.text) == (Usage(7, 9), "a" * 600)


@pytest.mark.parametrize("blank", [b"\n\n", b"\r\n\r\n"])
def test_answer_reads_the_same_wherever_a_part_ends(blank):
    provider = provider_of("anthropic-messages")
    answer = Answer("Écran", [ToolCall("pay", {"cents": 5}, "a")], model="claude", usage=Usage(7, 9))
    body = (
        provider.write_answer(answer, "", {"stream": True})[1].replace(b"\\u00c9", "É".encode()).replace(b"\n\n", blank)
    )
    for end in range(len(body)):
        reader = AnswerReader(provider)
        reader.feed(body[:end])
        reader.feed(body[end:])
        assert reader.end(b"") == replace(answer, finish="tool_use")
