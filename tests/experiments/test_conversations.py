"""Eval and A/B take a session as one case."""

import subprocess

import pytest

import tine
from tine.providers import provider_of
from tine.providers.base import Answer
from tine.providers.earlier_turns import rewrite_turns

CHAT = """
    import tine
    @tine.entry
    def turn(session, history, text):
        tine.identify(session=session)
        messages = [*history, {"role": "user", "content": text}]
        said = json.loads(post("/v1/chat/completions", {"model": "kind", "messages": messages}))["choices"][0]["message"]
        return [*messages, {"role": "assistant", "content": said["content"]}]
    if __name__ == "__main__":
        for session in sys.argv[1:]:
            history = []
            for text in ("My kettle leaks", "It is order A1", "Thanks"):
                history = turn(session, history, text)
"""


@pytest.fixture
def chat(project):
    project.write(CHAT)
    subprocess.run(["python", "agent.py", "s1", "s2"], check=True)
    project.stage.hits.clear()
    return project.repo.log(session="s1")


def test_each_turn_sees_the_new_answers_and_the_row_says_that_they_changed(project, chat):
    [row] = tine.evaluate(chat, edits={"model": "other"}).results
    answers = [turn.rerun.steps[0].answer.text for turn in row.turns]
    said = [message["content"] for message in project.stage.hits[2].json["messages"]]
    assert said == ["My kettle leaks", answers[0], "It is order A1", answers[1], "Thanks"] and "other" in answers[0]
    assert row.name == "session s1" and "changed under the user's recorded message in turn 2, 3" in row.reason
    project.exact(row.turns[2].rerun)
    assert tine.evaluate(chat, edits={"model": "other"}).results[0].reused and project.stage.hits == []


def test_unchanged_code_asks_nobody(project, chat):
    [row] = tine.evaluate(chat).results
    assert (row.class_, row.reason, row.score, project.stage.hits) == ("identical", "", 1, [])


def test_a_session_counts_once_and_fails_with_any_turn(project, chat):
    result = tine.ab(
        project.repo.log(), a="kind", b="other", scorer=lambda run: "other" not in str(run.steps[0].messages())
    )
    assert (result.losses, result.a.score.n, result.spent.model_calls) == (2, 2, 12)


def test_tool_calls_quotes_and_held_histories_are_replaced():
    old, new = ([{"type": "function_call", "call_id": "a", "name": "pay", "arguments": str(n)}] for n in (5, 50))
    turn = {"assistant": ["Five cents are paid.", "Fifty are paid."], "items": [old, new], "response_id": ["r1", "r2"]}
    quote = {"role": "user", "content": "You said: Five cents are paid. Is that so?"}
    request = {"input": [{"role": "user", "content": "Pay"}, *old, quote], "previous_response_id": "r1"}
    assert rewrite_turns(provider_of("openai-responses"), request, [turn])
    assert request["input"][1:] == [*new, {"role": "user", "content": "You said: Fifty are paid. Is that so?"}]
    assert request["previous_response_id"] == "r2"


def play(project, *messages):
    """The model `user` says these in turn, and every other model answers as usual."""
    said, usual = list(messages), project.stage.next_move
    project.stage.next_move = lambda model, *rest: Answer(said.pop(0)) if model == "user" else usual(model, *rest)


def test_a_model_plays_the_user_and_may_go_on_for_longer(project, chat):
    play(project, "Which one?", "A1", "The blue one", "END")
    result = tine.evaluate(chat, edits={"model": "other"}, simulate_user="user")
    [row] = result.results
    a, b, c, _ = (turn.rerun.steps[0].answer.text for turn in row.turns)
    heard = [message["content"] for message in project.stage.hits[-2].json["messages"]]
    assert heard == ["My kettle leaks", a, "Which one?", b, "A1", c, "The blue one"]
    assert "It is order A1" in project.stage.hits[1].json["messages"][-1]["content"]
    assert (row.played, row.class_, result.user_played_by, result.spent.model_calls) == (3, "same-outcome", "user", 8)
    project.exact(row.turns[3].rerun)
    shown = project.tine("eval", "--session", "s1", "--model", "other", "--simulate-user", "user").stdout
    assert "the user is a model, user" in shown and project.stage.hits == []


def test_a_simulated_user_stops_at_the_limit_and_is_not_asked_while_nothing_changes(project, chat):
    play(project, "Go on")
    assert tine.evaluate(chat, simulate_user="user").ok and project.stage.hits == []
    [row] = tine.evaluate(chat, edits={"model": "other"}, simulate_user="user", max_turns=2).results
    assert len(row.turns) == 2 and "the limit of turns ended it" in row.reason


def test_a_simulated_user_needs_an_address_or_a_key(project, chat, monkeypatch):
    monkeypatch.delenv("ANTHROPIC_BASE_URL"), monkeypatch.delenv("ANTHROPIC_API_KEY")
    done = project.tine("eval", "--session", "s1", "--model", "other", "--simulate-user", "anthropic:user", code=4)
    assert "ANTHROPIC_API_KEY" in done.stderr and project.stage.hits == []


@pytest.mark.parametrize(
    ("api", "document"),
    [
        ("openai-responses", {"input": "Now"}),
        ("anthropic-messages", {"messages": [{"role": "user", "content": [{"type": "text", "text": "Now"}]}]}),
        ("gemini", {"contents": [{"role": "user", "parts": [{"text": "Now"}]}]}),
        ("bedrock-converse", {"messages": [{"role": "user", "content": [{"text": "Now"}]}]}),
    ],
)
def test_an_extra_turn_goes_before_the_last_question(api, document):
    provider = provider_of(api)
    assert rewrite_turns(provider, document, [{"added": ["Then", "Yes"]}])
    said = [(message.role, message.text) for message in provider.messages(document)]
    assert said == [("user", "Then"), ("assistant", "Yes"), ("user", "Now")]


def test_a_middle_turn_with_a_simulated_user_may_not_crash_or_break_what_always_held(project, chat):
    options = {"edits": {"model": "other"}, "simulate_user": "user"}
    play(project, "Which one?", "A1", "END")
    always = tine.Assertion("true")
    assert tine.evaluate(chat, scorer=always, **options).ok
    for scorer in (never_asked, {"asked": never_asked, "always": always}):
        result = tine.evaluate(chat, scorer=scorer, **options)
        assert (result.results[0].direction, result.ok) == ("regressed", False)
    play(project, "Which one?", "A1", "END")
    project.edit("    return [", "    assert 'order' not in text or 'other' not in said['content']\n    return [")
    for scorer in (None, always):
        result = tine.evaluate(chat, scorer=scorer, **options)
        assert "turn 2 fails: AssertionError" in result.results[0].reason and not result.ok


def never_asked(run):
    return run.steps[0].messages()[-1].text != "Which one?"
