"""Fork and rerun: the prefix is served, the suffix is live, and no effect happens unasked."""

import json

import pytest

import tine


def origins(run):
    return [step.origin for step in run.steps]


def test_rerun_pays_for_the_suffix_and_simulates_its_effects(project, support):
    before = project.files()
    branch = support.fork(4, model="gpt-4o-mini").rerun()
    assert [(hit.kind, hit.json["model"]) for hit in project.stage.hits] == [("model", "gpt-4o-mini")] * 2
    assert project.files() == before
    assert origins(branch) == ["cached"] * 3 + ["live", "simulated", "simulated", "live"]
    assert [step.id for step in branch.steps[:3]] == [step.id for step in support.steps[:3]]
    assert [(step.source.run, step.source.step) for step in branch.steps[:3]] == [(support.id, n) for n in (1, 2, 3)]
    assert [step.n for step in branch.steps if step.made_up] == [5]  # The model chose another amount.
    receipt = branch.receipt
    assert (receipt.cached, receipt.live, receipt.simulated) == (3, 2, 2)
    # List prices a million tokens: gpt-4o $2.50 in and $10 out, gpt-4o-mini $0.15 and $0.60.
    assert (receipt.saved, receipt.spent) == (pytest.approx(0.0035), pytest.approx(2 * 0.00021))
    assert branch.cost == pytest.approx(receipt.saved + receipt.spent)


def test_result_of_a_rerun_replays_and_forks_again(project, support, move_elsewhere):
    branch = support.fork(4, model="second").rerun()
    project.exact(branch)
    again = branch.fork(7, system="Be brief.").rerun()
    [hit] = project.stage.hits
    assert (hit.json["model"], hit.json["messages"][0]["content"]) == ("second", "Be brief.")
    assert again.verify().ok
    project.exact(again)
    again.save("again.tine")
    move_elsewhere()
    assert tine.open().get("again.tine").replay(trust=True).verdict == "exact"


def test_fork_after_the_payment_does_not_pay_again_even_if_allowed(project, support):
    before = project.files()
    branch = support.fork(7).rerun(allow_effects=["*"])
    assert [hit.kind for hit in project.stage.hits] == ["model"] and project.files() == before
    assert "matched no effect" in branch.receipt.notes[0]


@pytest.mark.parametrize(
    ("pattern", "payments", "lines"), [("POST /payments", 1, 1), ("ledger.txt", 0, 2), ("*", 1, 2), ("pay", 0, 1)]
)
def test_only_allowed_effects_are_performed(project, support, pattern, payments, lines):
    support.fork(4).rerun(allow_effects=pattern)
    assert len(project.stage.seen("effect")) == payments
    assert len((project / "ledger.txt").read_text().splitlines()) == lines


def test_model_swap_holds_for_every_later_call(project):
    run = project.record("for n in range(9): print(ask(str(n)))")
    branch = run.fork(4, model="other").rerun()
    assert [hit.json["model"] for hit in project.stage.hits] == ["other"] * 6
    assert [step.model for step in branch.steps] == ["kind"] * 3 + ["other"] * 6


def test_fork_inside_a_parallel_batch_starts_at_exactly_that_step(project, support):
    branch = support.fork(3, result={"rule": "No returns"}).rerun()
    assert origins(branch) == ["cached", "cached", "edited", "live"]
    assert branch.step(3).name == support.step(3).name and "cannot take" in branch.outcome.stdout
    assert tine.diff(support, branch).first_difference == 3
    project.exact(branch)


def test_fork_does_not_see_the_future(project):
    run = project.record('print(ask("same")); print(ask("same"))')
    first, second = run.fork(2).rerun().outcome.stdout.splitlines()
    assert first in run.outcome.stdout and second not in run.outcome.stdout


def test_reads_in_the_suffix_come_from_the_record_if_they_match(project, support):
    branch = support.fork(1).rerun()
    assert origins(branch)[:3] == ["live", "cached", "cached"] and project.stage.seen("read") == []
    assert branch.step(2).source.run == support.id
    messages = [run.step(1).contents().messages for run in (support, branch)]
    assert messages[0] == messages[1]  # the same clock and UUID, so that only the edit differs


def test_run_that_is_no_fork_goes_live_at_its_first_difference(project, support):
    unchanged = support.rerun()
    assert (unchanged.receipt.cached, unchanged.receipt.live, unchanged.root) == (7, 0, support.root)
    project.edit("return receipt", 'return receipt | {"note": "thanks"}')
    branch = support.rerun()
    assert (branch.forked_at, origins(branch)) == (7, ["cached"] * 6 + ["live"])
    assert [hit.kind for hit in project.stage.hits] == ["model"]
    project.exact(branch)


def test_difference_before_the_fork_point_stops_the_rerun_unpaid(project, support):
    fork = support.fork(4, model="other")
    project.edit("Be courteous", "Be curt")
    with pytest.raises(tine.RerunError) as stopped:
        fork.rerun()
    assert (stopped.value.divergence.step, stopped.value.exit_code, stopped.value.run) == (1, 1, None)
    assert project.stage.hits == [] and project.repo.get() == fork


def test_stand_in_is_the_stub_then_the_nearest_answer_then_an_error(project):
    run = project.record('ask("go"); print(post("/orders/17/refund", {}))')
    project.edit("/orders/17/", "/orders/18/")
    fork = run.fork(2)
    assert fork.rerun(stubs={"*/refund": {"ok": True}}).outcome.stdout == '{"ok": true}\n'
    nearest = fork.rerun()
    assert nearest.outcome.stdout == run.outcome.stdout and nearest.step(2).source.step == 2
    assert nearest.step(2).made_up and nearest.fork(1).rerun().step(2).made_up
    assert not fork.rerun(stubs={"*/refund": 1}).step(2).made_up
    project.edit("/orders/18/refund", "/mail")
    failed = fork.rerun()
    assert "did not perform POST" in failed.outcome.exception and failed.step(2).origin == "simulated"
    project.exact(failed)


def test_post_that_only_looks_like_a_model_call_is_an_effect(project):
    run = project.record(
        'post("/v3/shop/messages", {"to": "jo", "messages": ["hi"]}); post("/forms/responses", {"input": 1})'
    )
    assert [(step.kind, step.effect) for step in run.steps] == [("http", True)] * 2
    run.fork(1).rerun()
    assert project.stage.hits == []


def test_post_that_is_asked_like_a_model_and_answers_otherwise_is_not_sent_again(project):
    project.stage.routes["/tickets/responses"] = lambda handler, hit: handler.reply({"ok": True})
    run = project.record('post("/tickets/responses", {"model": "kettle 2000", "input": "It leaks"})')
    assert origins(run.fork(1).rerun()) == ["simulated"] and project.stage.hits == []


def test_post_can_be_declared_read_only(project):
    run = project.record('post("/search", {"q": sys.argv[1]})', "tea", read_only=["/search"])
    assert not run.step(1).effect
    assert origins(run.rerun(["python", "agent.py", "coffee"])) == ["live"]


def test_recorded_failure_replays_in_its_own_run_and_serves_no_other(project):
    project.stage.routes["/flaky"] = lambda handler, hit: handler.reply({}, 429)
    run = project.record("""
        ask("go")
        try: print(get("/flaky"))
        except OSError as error: print(error)
    """)
    project.exact(run)
    del project.stage.routes["/flaky"]
    assert origins(run.fork(2).rerun()) == ["cached", "live"]
    store = project.repo._store
    assert run.id not in [hit.run for hit in store.answers(run.step(2)._record.key)]
    assert [hit.run for hit in store.answers(run.step(1)._record.key)] == [run.id]


def test_replay_of_a_fork_needs_a_rerun_and_is_then_served_by_the_cache(project, support):
    assert support.fork(7).replay().root == support.root
    fork = support.fork(4, model="other")
    waiting = fork.replay()
    assert (waiting.verdict, waiting.divergence.step, project.stage.hits) == ("needs-rerun", 4, [])
    branch = fork.rerun()
    project.stage.hits.clear()
    served = fork.replay()
    assert (served.verdict, served.root, project.stage.hits) == ("exact", branch.root, [])
    assert [step.source.run for step in served.steps if step.kind == "model"] == [support.id, branch.id, branch.id]


def test_fork_whose_edit_changes_only_the_ending_is_not_exact(project, support):
    assert support.fork(7, result="Something else.").replay().verdict == "needs-rerun"


def test_budget_stops_before_the_call_that_would_pass_it(project):
    run = project.record('for n in range(5): ask(str(n), "gpt-4o")')  # $0.0035 each
    with pytest.raises(tine.RerunError, match="over budget") as stopped:
        run.fork(2).rerun(max_cost=0.008)
    partial = stopped.value.run
    assert (stopped.value.exit_code, len(project.stage.hits), partial.status) == (4, 2, "interrupted")
    assert origins(partial.rerun()) == ["cached"] * 3 + ["live"] * 2  # what was paid for is not lost


def test_unknown_price_is_not_free(project):
    run = project.record('ask("hi", "home-made")')
    assert run.cost is None and run.step(1).cost is None
    with pytest.raises(tine.RerunError, match="price of home-made is unknown"):
        run.fork(1).rerun(max_cost=100)
    assert project.stage.hits == []


def test_rerun_without_the_key_sends_no_placeholder(project, support, monkeypatch):
    monkeypatch.delenv("OPENAI_API_KEY")
    with pytest.raises(tine.RerunError, match="set OPENAI_API_KEY"):
        support.fork(4).rerun()
    assert project.stage.hits == []


def test_edit_that_finds_nothing_is_reported(project, support):
    branch = support.fork(4, model="stern", tool_results={"pay_back": "declined"}).rerun()
    assert branch.receipt.notes == ["the --tool-result edit changed nothing: no request from step 4 on had its target"]


def test_prompt_edit_stays_on_its_own_message_as_the_history_grows(project):
    run = project.record("""
        messages = []
        for text in ("one", "go on", "go on", "four"):
            messages.append({"role": "user", "content": text})
            post("/v1/chat/completions", {"model": "kind", "messages": messages})
    """)
    run.fork(3, prompt="stop").rerun()
    assert [message["content"] for message in project.stage.hits[-1].json["messages"]] == [
        "one",
        "go on",
        "stop",
        "four",
    ]


def test_tool_result_is_found_where_the_provider_keeps_the_history(project):
    run = project.record("""
        tools = [{"type": "function", "name": "read_policy"}]
        first = json.loads(post("/v1/responses", {"model": "kind", "input": "hi", "tools": tools}))
        results = [{"type": "function_call_output", "call_id": c["call_id"], "output": "fine"} for c in first["output"]]
        post("/v1/responses", {"model": "kind", "previous_response_id": first["id"], "input": results})
    """)
    branch = run.fork(2, tool_results={"read_policy": "closed"}).rerun()
    assert [item["output"] for item in project.stage.hits[0].json["input"]] == ["fine", "closed"]
    project.exact(branch)


@pytest.mark.parametrize(("path", "field"), [("chat/completions", "messages"), ("responses", "input")])
def test_a_rerun_does_not_hold_each_request_of_a_long_conversation(project, path, field):
    """The requests add up to 60 MB, and another conversation comes between them."""
    run = project.record(f"""
        import tracemalloc
        tracemalloc.start()
        history = [{{"role": "user", "content": "".join(map(str, range(220_000)))}}]
        for n in range(50):
            history.append({{"role": "user", "content": f"And {{n}}?"}})
            for messages in (history, history[-1:]):
                post("/v1/{path}", {{"model": "kind", "{field}": messages}})
        assert tracemalloc.get_traced_memory()[1] < 40 << 20
    """)
    branch = run.fork(99, model="other").rerun()
    assert (origins(branch)[-2:], branch.outcome.exit_code) == (["live", "live"], 0)


SENT = {
    "openai-chat": lambda hit: (hit.json["model"], hit.json["messages"][0]["content"], hit.json["temperature"]),
    "openai-responses": lambda hit: (hit.json["model"], hit.json["instructions"], hit.json["temperature"]),
    "anthropic-messages": lambda hit: (hit.json["model"], hit.json["system"], hit.json["temperature"]),
    "gemini": lambda hit: (
        hit.path.split("/")[-1].split(":")[0],
        hit.json["systemInstruction"]["parts"][0]["text"],
        hit.json["generationConfig"]["temperature"],
    ),
}


@pytest.mark.parametrize("mode", ["whole", "stream"])
@pytest.mark.parametrize("api", SENT)
def test_every_edit_through_the_real_sdk(project, api, mode):
    run = project.record_agent("sdks.py", api, mode)
    assert [step.tool_calls for step in run.steps] == [["find_order", "read_policy"], ["pay_back"], [], []]
    assert run.coverage.complete and run.usage.input_tokens == 3000
    project.exact(run)
    calls = [{"name": "read_policy", "arguments": {"topic": "édited"}}]
    edits = {"model": "other", "system": "Be brief.", "prompt": "The lid is bent.", "fields": {"temperature": 0.25}}
    branch = run.fork(1, result={"tool_calls": calls}, tool_results={"read_policy": "No returns"}, **edits).rerun()
    [hit] = project.stage.hits
    assert SENT[api](hit) == ("other", "Be brief.", 0.25)
    sent = json.dumps(hit.json, ensure_ascii=False)
    assert all(text in sent for text in ("The lid is bent.", "No returns", "dited"))
    assert not any(text in sent for text in ("kettle", "courteous", "all is well"))
    assert origins(branch) == ["edited", "live"] and "cannot take" in branch.outcome.stdout


def test_a_rerun_fork_with_another_state_replays(project):
    fork = project.record("import tine; tine.state('said', ask('x')); print(ask('y'))").fork(1, model="other")
    assert fork.rerun().root == fork.replay().root and fork.replay().verdict == "exact"
