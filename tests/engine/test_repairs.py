"""A rerun's live calls, against providers that hold a history or check their signatures."""

import hashlib
import json
from uuid import uuid4

import pytest

from tine import RerunError
from tine.providers import provider_of
from tine.providers.base import Answer, ToolCall


class OpenAI:
    """Holds conversations and responses, and rejects an id that it did not make."""

    def __init__(self, stage):
        self.held, self.seen, self.item_ids = {}, [], set()
        stage.routes |= {"/v1/conversations": self.create, "/v1/responses": self.respond}

    def create(self, handler, hit):
        self.held[id_ := f"conv_{uuid4().hex}"] = [item["content"] for item in hit.json["items"]]
        handler.reply({"id": id_, "object": "conversation"})

    def respond(self, handler, hit):
        request = hit.json
        named = request.get("conversation") or request.get("previous_response_id")
        given = request["input"] if isinstance(request["input"], list) else [{"content": request["input"]}]
        if (named and named not in self.held) or {item["id"] for item in given if "id" in item} - self.item_ids:
            return handler.reply({"error": {"message": "Not found."}}, 404)
        texts = [text if isinstance(text := item["content"], str) else text[0]["text"] for item in given]
        self.seen.append(self.held.get(named, []) + texts)
        said, id_ = f"re {texts[-1]}", uuid4().hex
        self.item_ids.add(f"msg_{id_}")
        for name in filter(None, [f"resp_{id_}", request.get("conversation")]):
            self.held[name] = [*self.seen[-1], said]
        content = [{"type": "output_text", "text": said, "annotations": []}]
        output = [{"type": "message", "id": f"msg_{id_}", "role": "assistant", "content": content}]
        return handler.reply({"id": f"resp_{id_}", "model": "gpt-5", "status": "completed", "output": output})


IN_A_CONVERSATION = """
    from openai import OpenAI
    client = OpenAI()
    chat = os.environ.get("CHAT") or client.conversations.create(items=[{"role": "user", "content": "zero"}]).id
    for words in ("one", "two", "three"):
        print(client.responses.create(model="gpt-5", conversation=chat, input=words).output_text)
"""
IN_A_CHAIN = """
    earlier = {}
    for words in ("one", "two", "three"):
        response = json.loads(post("/v1/responses", {"model": "gpt-5", "input": words} | earlier))
        earlier = {"previous_response_id": response["id"]}
"""


def test_a_rerun_neither_joins_the_real_conversation_nor_sees_its_future(project):
    openai = OpenAI(project.stage)
    run = project.record(IN_A_CONVERSATION)
    held = dict(openai.held)
    branch = run.fork(3, prompt="what if").rerun()
    assert openai.seen[3:] == [
        ["zero", "one", "re one", "what if"],
        ["zero", "one", "re one", "what if", "re what if", "three"],
    ]
    assert {name: openai.held[name] for name in held} == held
    project.exact(branch)


def test_a_conversation_from_before_the_run_is_refused(project):
    openai = OpenAI(project.stage)
    openai.held["conv_old"] = ["long ago"]
    run = project.record('post("/v1/responses", {"model": "gpt-5", "input": "one", "conversation": "conv_old"})')
    with pytest.raises(RerunError, match="conv_old, whose history is at the provider"):
        run.fork(1, prompt="what if").rerun()
    assert not project.stage.hits


def test_an_edited_answer_is_sent_as_history_and_not_by_its_id(project):
    openai = OpenAI(project.stage)
    branch = project.record(IN_A_CHAIN).fork(1, result="Red").rerun()
    assert openai.seen[3:] == [["one", "Red", "two"], ["one", "Red", "two", "re two", "three"]]
    assert ["previous_response_id" in hit.json for hit in project.stage.hits] == [False, True]
    project.exact(branch)


def test_another_provider_is_told_the_history_that_openai_holds(project):
    OpenAI(project.stage)
    branch = project.record(IN_A_CHAIN).fork(2, model="anthropic:claude").rerun()
    texts = [message["content"][0]["text"] for message in project.stage.hits[-1].json["messages"]]
    assert texts == ["one", "re one", "two", branch.steps[1].answer.text, "three"]


def claude(handler, hit):
    """Binds each thinking block to the system prompt and the messages before it."""
    request = hit.json

    def signature(n):
        return hashlib.sha256(json.dumps([request["system"], request["messages"][:n]]).encode()).hexdigest()

    if any(block["signature"] != signature(n) for n, block in thinking_in(hit)):
        return handler.reply({"error": {"message": "The block is bound to a different conversation."}}, 400)
    thought = {"type": "thinking", "thinking": "", "signature": signature(len(request["messages"]))}
    return handler.reply({"content": [thought, {"type": "text", "text": "Yes"}], "stop_reason": "end_turn"})


def thinking_in(hit):
    blocks = ((n, block) for n, message in enumerate(hit.json["messages"]) for block in message["content"])
    return [(n, block) for n, block in blocks if block["type"] == "thinking"]


def test_only_the_thinking_that_an_edit_has_unbound_is_left_out(project):
    project.stage.routes["/v1/messages"] = claude
    run = project.record("""
        history = []
        for words in ("one", "two", "three", "four"):
            history.append({"role": "user", "content": [{"type": "text", "text": words}]})
            answer = post("/v1/messages", {"model": "claude-opus-5-5", "system": "Be kind", "messages": history})
            history.append({"role": "assistant", "content": json.loads(answer)["content"]})
    """)

    def kept(fork):
        project.stage.hits.clear()
        branch = fork.rerun()
        assert branch.outcome.exit_code == 0
        return branch, [[n for n, _ in thinking_in(hit)] for hit in project.stage.hits]

    branch, thinking = kept(run.fork(2, system="Be stern"))
    assert thinking == [[], [3], [3, 5]]
    assert kept(branch.fork(4, prompt="five"))[1] == [[3, 5]]
    assert kept(run.fork(3, prompt="five"))[1] == [[1, 3], [1, 3, 5]]
    project.exact(branch)


@pytest.mark.parametrize(("model", "signature"), [("gemini-3-pro", True), ("gemini-2.5-pro", False)])
def test_a_made_up_call_is_marked_for_a_gemini_that_checks_signatures(project, model, signature):
    run = project.record(f"""
        path, contents = "/v1beta/models/{model}:generateContent", [{{"role": "user", "parts": [{{"text": "Hi"}}]}}]
        contents.append(json.loads(post(path, {{"contents": contents}}))["candidates"][0]["content"])
        post(path, {{"contents": contents}})
    """)
    run.fork(1, result={"tool_calls": [{"name": "look", "arguments": {}}]}).rerun()
    [part] = project.stage.hits[0].json["contents"][1]["parts"]
    assert (part.get("thoughtSignature") == "skip_thought_signature_validator") == signature


def test_a_made_up_call_of_a_custom_tool_is_one_to_the_sdk():
    from openai.types.chat import ChatCompletion
    from openai.types.responses import Response

    answer = Answer(tool_calls=[ToolCall("patch", "*** Begin", "a"), ToolCall("look", {}, "b")], model="gpt-5")
    request = {"tools": [{"type": "custom", "name": "patch"}]}
    output = Response.model_validate_json(provider_of("openai-responses").write_answer(answer, "", request)[1]).output
    assert ([item.type for item in output], output[0].input) == (["custom_tool_call", "function_call"], "*** Begin")
    _, stream = provider_of("openai-responses").write_answer(answer, "", request | {"stream": True})
    assert b"response.custom_tool_call_input.done" in stream
    request = {"tools": [{"type": "custom", "custom": {"name": "patch"}}]}
    [choice] = ChatCompletion.model_validate_json(
        provider_of("openai-chat").write_answer(answer, "", request)[1]
    ).choices
    assert [call.type for call in choice.message.tool_calls] == ["custom", "function"]


def test_a_made_up_response_is_not_fetched_from_the_provider(project):
    run = project.record("""
        made = json.loads(post("/v1/responses", {"model": "gpt-5", "input": "one"}))
        get("/v1/responses/" + made["id"] + ("/input_items" if "Red" in str(made) else ""))
    """)
    with pytest.raises(RerunError, match="a response that tine made up"):
        run.fork(1, result="Red").rerun()
    assert not project.stage.hits


def test_another_model_at_the_same_endpoint_gets_only_what_it_takes(project):
    run = project.record('ask("Hi", "gpt-4o", temperature=0, top_p=0.5, max_tokens=9)')
    branch = run.fork(1, model="gpt-5", fields={"top_p": 0.9}).rerun()
    [hit] = project.stage.hits
    assert hit.json.keys() == {"model", "messages", "top_p", "max_completion_tokens"}
    assert "temperature was not sent, because gpt-5 does not take it" in branch.receipt.notes
    project.exact(branch)


@pytest.mark.parametrize(("model", "reasoning"), [("deepseek-v4-pro", ""), ("deepseek-r1-distill-llama-70b", None)])
def test_deepseek_gets_a_reasoning_for_the_turns_that_it_did_not_make(project, model, reasoning):
    run = project.record("""
        call = {"id": "a", "type": "function", "function": {"name": "look", "arguments": "{}"}}
        said = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": None, "tool_calls": [call]}]
        said += [{"role": "tool", "tool_call_id": "a", "content": "Red"}]
        post("/v1/chat/completions", {"model": "kind", "messages": said, "tools": [{"type": "function", "function": {"name": "look"}}]})
    """)
    branch = run.fork(1, model=model).rerun()
    assert project.stage.hits[0].json["messages"][1].get("reasoning_content") == reasoning
    project.exact(branch)
