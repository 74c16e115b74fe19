"""The five commands against a real model: llama-server at TINE_TEST_MODEL_URL, which .ci/run starts."""

import os
import re

import pytest

import tine
from tests.project import needs

URL = os.environ.get("TINE_TEST_MODEL_URL")
SAY = {
    "openai-chat": """
from openai import OpenAI
def say(messages):
    stream = OpenAI().chat.completions.create(
        model="smol", messages=messages, max_tokens=12, temperature=1.5, stream=True, stream_options={"include_usage": True}
    )
    return "".join(choice.delta.content or "" for chunk in stream for choice in chunk.choices)
""",
    "openai-responses": """
from openai import OpenAI
def say(messages):
    ascii_only = {"grammar": "root ::= [ -~]+"}  # The server answers 500 if the model draws half a character.
    return OpenAI().responses.create(
        model="smol", input=messages, max_output_tokens=16, temperature=1.5, extra_body=ascii_only
    ).output_text
""",
    "anthropic-messages": """
from anthropic import Anthropic
def say(messages):
    with Anthropic().messages.stream(model="smol", messages=messages, max_tokens=12) as stream:
        return "".join(stream.text_stream)
""",
}
CHAT = """
messages = []
for text in ("Name an animal.", "Describe it."):
    messages.append({"role": "user", "content": text})
    print(reply := say(messages))
    messages.append({"type": "message", "role": "assistant", "content": reply})
"""


@pytest.fixture(autouse=True)
def real_model(project, monkeypatch):
    needs(URL, "set TINE_TEST_MODEL_URL to a llama-server")
    monkeypatch.setenv("OPENAI_BASE_URL", f"{URL}/v1")
    monkeypatch.setenv("ANTHROPIC_BASE_URL", URL)


@pytest.mark.parametrize("api", SAY)
def test_record_replay_fork_rerun_diff(project, api):
    run = project.record(SAY[api] + CHAT)
    assert run.outcome.stdout == "".join(f"{step.answer.text}\n" for step in run.steps)
    assert run.usage.input_tokens > 20 and run.usage.output_tokens > 1 and run.cost is None
    project.exact(run)
    branch = run.fork(2, model="other", prompt="Count to three.").rerun()
    assert (branch.receipt.cached, branch.receipt.live, tine.diff(run, branch).first_difference) == (1, 1, 2)
    project.exact(branch)


@pytest.mark.parametrize(("api", "model"), [("openai-chat", "anthropic:smol"), ("anthropic-messages", "openai:smol")])
def test_a_program_is_answered_in_translation(project, api, model):
    run = project.record(SAY[api] + CHAT)
    branch = run.fork(2, model=model).rerun()
    assert branch.outcome.stdout == "".join(f"{step.answer.text}\n" for step in branch.steps)
    assert branch.steps[1].origin == "live" and branch.steps[1].answer.text
    assert branch.steps[1].usage.input_tokens == run.steps[1].usage.input_tokens  # The model saw the same prompt.
    project.exact(branch)


def test_a_judge_gives_the_verdict_that_the_model_said_and_is_paid_once(project):
    run = tine.Agent("openai:smol", fields={"temperature": 0, "max_tokens": 12}).run("Name an animal.").run
    for attempt in range(20):  # So small a model now and then says neither yes nor no.
        judge = tine.Judge("openai:smol", "Is it polite? Start with Yes or No." + " " * attempt)
        result = tine.evaluate(run, scorer=judge)
        if result.score:
            break
        assert not result.ok and result.results[0].class_ == "error"
    [asked] = project.repo.log(app="judge", limit=1)
    said = [word for word in re.findall(r"[a-z]+", asked.result.lower()) if word != "answer"]
    assert (said[0], result.score.value) in [("yes", 1), ("no", 0)] and result.judged_by == "openai:smol"
    assert "Name an animal." in asked.step(1).messages()[-1].text and result.spent.tokens > 50
    again = tine.evaluate(run, scorer=judge)
    assert (again.score, again.spent.model_calls) == (result.score, 0)


def test_demo(project):
    assert not project.json("demo", "--base-url", f"{URL}/v1", "--model", "smol")["scripted"]


@pytest.mark.parametrize(("first", "second"), [("openai", "anthropic"), ("anthropic", "openai")])
@pytest.mark.parametrize("streams", [False, True])
def test_the_native_agent_calls_a_tool_and_moves_to_the_other_format(project, first, second, streams):
    cities = []

    def weather(city: str):
        cities.append(city)
        return "Sunny"

    agent = tine.Agent(f"{first}:smol", tools=[weather], max_steps=2, fields={"temperature": 0, "max_tokens": 40})
    prompt = 'Repeat exactly: <tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'

    def ended(make):
        try:
            return make()
        except tine.AgentError as error:  # so small a model may well call the tool again
            assert "after 2 model calls" in error.message
            return error.run

    run = ended(lambda: agent.run(prompt, on_text=print if streams else None).run)
    assert [step.kind for step in run.steps] == ["model", "tool", "model"] and run.usage.output_tokens > 10
    project.exact(run)
    branch = run.fork(3, model=f"{second}:smol").rerun()
    assert (branch.step(3).status, branch.step(3)._record.call.api.partition("-")[0], cities) == (200, second, ["Oslo"])
    project.exact(branch)
