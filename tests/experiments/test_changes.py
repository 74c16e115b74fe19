"""An eval shows what a trial changed, and whether that is better or worse."""

import csv
import json
import subprocess

import pytest

import tine
from tests.stage import closed_port
from tine.engine.effect_changes import Difference, Effect, effect_changes, ending_changes
from tine.errors import RefusedError
from tine.experiments.changes import marked
from tine.objects.exchange import Request
from tine.providers.base import Answer, ToolCall

CASHIER = """
    import tine
    @tine.entry
    def handle(question):
        body = {"model": "gpt-4o", "messages": [{"role": "user", "content": question}]}
        said = json.loads(post("/v1/chat/completions", body))["choices"][0]["message"]
        for call in said.get("tool_calls", ()):
            post("/" + call["function"]["name"], json.loads(call["function"]["arguments"]))
        tine.outcome("refunded" if said.get("tool_calls") else "refused")
        return {"reply": said["content"]}
    if __name__ == "__main__":
        for question in sys.argv[1:]:
            handle(question)
"""
REFUND = {"order": "A1", "cents": 1998, "note": "Broken"}


def refund(text="It is on its way.", **changed):
    return Answer(text, [ToolCall("refund", REFUND | changed, "call_1")])


MOVES = {
    "gpt-4o": refund(),
    "tenfold": refund(cents=19989),
    "wordy": refund("We have sent the money.", note="It broke"),
    "stern": Answer("We cannot do that."),
    "gpt-4o-mini": Answer("YES, it did."),
}


@pytest.fixture
def cashier(project):
    project.stage.next_move = lambda model, *_: MOVES[model]
    project.write(CASHIER)

    def record(*questions):
        subprocess.run(["python", "agent.py", *questions], check=True)
        project.stage.hits.clear()
        return project.repo.log()

    return record


@pytest.fixture
def run(cashier):
    return cashier("Refund A1")[0]


def test_a_tenfold_refund_is_in_every_format_and_fails_only_a_strict_eval(project, run):
    files = ["--junit", "r.xml", "--markdown", "r.md", "--csv", "r.csv", "--html", "r.html"]
    shown = project.tine("eval", run.id, "--model", "tenfold", *files).stdout
    for text in (shown, *((project / name).read_text() for name in files[1::2])):
        assert "/refund cents: 1998 → 19989" in text
    for text in (shown, (project / "r.md").read_text(), (project / "r.html").read_text()):
        assert "assed with changed effects or results in 1 of 1 and made-up answers in 1 of 1" in text
    [row] = csv.DictReader((project / "r.csv").read_text("utf-8-sig").splitlines())
    assert row["made_up"] == "1"
    [row] = project.json("eval", run.id, "--model", "tenfold", "--strict", code=1)["results"]
    assert [(change["field"], change["old"], change["new"]) for change in row["changes"]] == [("cents", 1998, 19989)]
    (project / "tine.toml").write_text("strict = true")
    project.tine("eval", run.id, "--model", "tenfold", code=1)
    project.tine("eval", run.id, "--model", "tenfold", "--no-strict")
    assert "1998 → 19989" in project.tine("ab", run.id, "--a", "gpt-4o", "--b", "tenfold").stdout
    assert "cost       -$0.00" in project.tine("ab", run.id, "--a", "gpt-4o", "--b", "gpt-4o-mini").stdout
    assert project.stage.seen("effect") == []


def test_named_fields_and_the_models_words_may_vary(project, run):
    def passes(model, *may_vary):
        return tine.evaluate(run, edits={"model": model}, strict=True, may_vary=may_vary).ok

    assert passes("wordy", "note", "reply") and passes("wordy", "note", "model-text")
    assert not (passes("wordy", "note") or passes("wordy", "model-text") or passes("tenfold", "note", "model-text"))
    (project / "tine.toml").write_text('strict = true\nmay_vary = ["note"]')
    shown = project.tine("eval", run.id, "--model", "wordy", "--may-vary", "result").stdout
    assert "passed with changes that may vary" in shown and '"Broken" → "It broke" (may vary)' in shown


def test_a_gate_lists_a_changed_argument_and_a_changed_result(project, run):
    project.edit('{"reply": said', '{"reply": "Hello. " + said')
    [row] = tine.gate(run).results
    assert row.changes == [Difference("result", "reply", "It is on its way.", "Hello. It is on its way.")]
    assert tine.gate(run).ok and not tine.gate(run, strict=True).ok
    project.edit('["arguments"]))', '["arguments"]) | {"order": "B2"})')
    assert [(c.field, c.old, c.new) for c in tine.gate(run).results[0].changes] == [("order", "A1", "B2")]


def test_one_edit_that_breaks_many_runs_is_reported_once(project, cashier):
    runs = [run.id for run in cashier("One", "Two, please", "Three")]
    project.edit('"content": question', '"content": question + " Hurry."')
    shown = project.tine("gate", *runs, "--markdown", "r.md", code=1).stdout
    assert shown.count("Hurry") == (project / "r.md").read_text().count("Hurry") == 1
    assert "and 2 more in the same way" in shown


def test_a_label_after_promotion_makes_a_fix_an_improvement(project, run):
    tine.promote(run, "golden")
    assert [row["direction"] for row in project.json("eval", "golden", "--model", "stern", code=1)["results"]] == [None]
    assert "promote the run again" in project.tine("label", run.id, "outcome=refused").stdout
    [row] = project.json("eval", "golden", "--model", "stern", "--strict")["results"]
    assert (row["direction"], row["score"], row["changes"][0]["kind"]) == ("improved", 1, "dropped")
    assert "1 unchanged (1 still not as wanted)" in project.tine("eval", "golden", "--model", "wordy").stdout
    run.label(outcome="refunded")
    assert project.json("eval", "golden", "--model", "stern", code=1)["results"][0]["direction"] == "regressed"


def test_a_fix_in_the_code_passes_a_gate_unless_it_crashes(project, run):
    run.label(outcome="paid")
    project.edit('"refunded"', '"paid"')
    assert tine.gate(run).ok and tine.gate(run).results[0].direction == "improved"
    project.edit("    return {", "    1 / 0\n    return {")
    assert not tine.gate(run).ok and not tine.evaluate(run).ok


def test_a_gate_and_an_eval_find_the_wanted_outcome_in_what_is_printed(project):
    run = project.record("ask('May I return it?')\nprint('refused')")
    for wanted, direction in (("refunded", "improved"), ("refused", "regressed"), ("sold", None)):
        project.write("ask('May I return it?')\nprint('refunded')")
        run.label(outcome=wanted)
        assert [each(run).results[0].direction for each in (tine.gate, tine.evaluate)] == [direction] * 2
        assert tine.gate(run).ok == tine.evaluate(run).ok == (direction != "regressed")


def test_an_improvement_excuses_no_other_amount(run):
    scorer = tine.Assertion('"tenfold" in models')
    assert tine.evaluate(run, edits={"model": "tenfold"}, scorer=scorer).results[0].direction == "improved"
    assert not tine.evaluate(run, edits={"model": "tenfold"}, scorer=scorer, strict=True).ok


def test_several_scorers_have_names_and_one_regression_outweighs(project, run):
    (project / "marks.py").write_text("async def brief(run):\n    return len(run) < 2\n")
    scorers = [
        "--scorer",
        "marks:brief",
        "--assert",
        'paid=outcome == "refunded"',
        "--judge",
        "ok=gpt-4o-mini",
        "Fine?",
    ]
    report = project.json("eval", run.id, "--model", "stern", *scorers, code=1)
    [row] = report["results"]
    assert row["scores"] == {"brief": 1, "paid": 0, "ok": 1} and report["scores"]["paid"]["value"] == 0
    assert (row["direction"], row["unmet"], report["judged_by"]) == ("regressed", ["paid"], "gpt-4o-mini")
    assert report["spent"]["model_calls"] == len(project.stage.hits) == 3


@pytest.mark.parametrize("fault", ["neither", "closed", "key", "budget"])
def test_a_judge_that_cannot_be_asked_is_refused_before_a_trial_is_paid_for(project, run, fault, monkeypatch):
    url = f"http://127.0.0.1:{closed_port()}" if fault == "closed" else None
    if fault == "neither":
        monkeypatch.delenv("ANTHROPIC_BASE_URL"), monkeypatch.delenv("ANTHROPIC_API_KEY")
    project.stage.routes["/v1/messages"] = lambda handler, _: handler.reply({"error": {"message": "Bad key"}}, 401)
    judge = tine.Judge("anthropic:claude-sonnet-4-5", "Fine?", base_url=url)
    with pytest.raises(RefusedError, match="judge"):
        tine.evaluate(run, edits={"model": "gpt-4o"}, scorer=judge, max_cost=1e-6 if fault == "budget" else None)
    assert [hit.path for hit in project.stage.hits] == ["/v1/messages"] * (fault == "key")


def test_an_estimate_counts_the_judge(run):
    judge = tine.Judge("gpt-4o-mini", "Fine?")
    assert tine.estimate(tine.evaluate, run, edits={"model": "gpt-4o"}, scorer=judge).model_calls == 3


def post(body, path="/pay", lane="", **headers):
    request = Request("POST", f"http://shop{path}", [(k.replace("_", "-"), v) for k, v in headers.items()])
    return Effect("http", f"POST shop{path.partition('?')[0]}", request, body.encode(), lane)


FORM = {"content_type": "application/x-www-form-urlencoded"}


@pytest.mark.parametrize(
    ("old", "new", "found"),
    [
        ([post('{"a": 1, "b": 2}')], [post('{"b":2,"a":1}', user_agent="new")], []),
        ([post('{"a": [{"b": 1}]}')], [post('{"a": [{"b": true}]}')], [("changed", "a[0].b")]),
        ([post('{"a": null}')], [post("{}")], [("changed", "")]),
        ([post('{"a": 0.10000000000000000001}')], [post('{"a": 0.10000000000000000002}')], [("changed", "")]),
        ([post("cents=5&to=A", **FORM)], [post("cents=50&to=A", **FORM)], [("changed", "cents")]),
        ([post("", "/orders/A1?n=1")], [post("", "/orders/B2?n=2")], [("changed", "target"), ("changed", "query.n")]),
        ([post("", account="a")], [post("", account="b")], [("changed", "header.account")]),
        ([post("1")], [post("1"), post("1")], [("added", "")]),
        ([post("1"), post("2")], [post("2")], [("dropped", "")]),
        ([post("1"), post("2")], [post("2"), post("1")], [("changed", "")]),
        ([post("1", lane="a"), post("2", lane="b")], [post("2", lane="b"), post("1", lane="a")], []),
    ],
)
def test_effects_are_compared_field_by_field(old, new, found):
    assert [(change.kind, change.field) for change in effect_changes(old, new)] == found


def test_a_response_is_compared_by_the_fields_of_its_body():
    def ending(reply):
        body = json.dumps({"reply": reply})
        result = {"status": 200, "headers": [["content-length", str(len(body))]], "body": body}
        return {"result": result, "exit_code": 0, "exception": None}

    assert ending_changes(ending("Yes"), ending("No")) == [Difference("result", "body.reply", "Yes", "No")]


@pytest.mark.parametrize("pattern", ["note", "items", "items[0]", "items[*].note", "*/pay", "*/pay items", "no*"])
def test_a_pattern_names_a_field_and_never_a_whole_missing_effect(pattern):
    changes = [Difference("POST shop/pay", "items[0].note", 1, 2), Difference("POST shop/pay", "", 1, None, "dropped")]
    others = [Difference("POST shop/ship", "footnote", 1, 2)]
    assert [change.may_vary for change in marked(changes + others, [pattern])] == [True, False, False]


def test_becoming_cheap_or_polite_explains_no_effect_and_no_crash(project, cashier):
    project.edit('"gpt-4o"', '"stern"')
    [run] = cashier("Refund A1")
    paying = {"edits": {"model": "tenfold"}, "stubs": {"POST /refund": {}}}
    quick = tine.Assertion('!("stern" in models)')
    for scorer in (quick, {"quick": quick, "paid": lambda run: True}):
        result = tine.evaluate(run, **paying, scorer=scorer)
        assert (result.results[0].direction, result.results[0].class_, result.ok) == ("improved", "new-effect", False)
    assert tine.evaluate(run, **paying, scorer=tine.Assertion('"refund" in tools'), strict=True).ok
    project.stage.next_move = lambda model, said, _: Answer("NO" if "cannot" in said[-1].text else "YES")
    result = tine.evaluate(run, **paying, scorer=tine.Judge("gpt-4o-mini", "Is it kind?"))
    assert (result.results[0].direction, result.ok) == ("improved", False)
    project.stage.next_move = lambda model, *_: MOVES[model]
    project.edit("    return {", "    1 / 0\n    return {")
    assert not tine.evaluate(run, **paying, scorer=tine.Assertion('"refund" in tools'), strict=True).ok


def test_a_scorer_hides_neither_the_declared_outcome_nor_its_label(project, run):
    project.edit('"refunded"', '"escalated"')
    options = {"scorer": tine.Assertion("exit_code == 0"), "may_vary": ["model-text"]}
    result = tine.evaluate(run, strict=True, **options)
    assert result.results[0].changes == [Difference("outcome", "", "refunded", "escalated")] and not result.ok
    assert tine.evaluate(run, **options).ok
    run.label(outcome="refunded")
    result = tine.evaluate(run, **options)
    assert (result.results[0].direction, result.results[0].score, result.ok) == ("regressed", 0, False)
    run.label(outcome="escalated")
    assert tine.evaluate(run, strict=True, **options).ok


def test_the_ids_of_tool_calls_vary_with_the_models_text_unless_the_model_chose_them(project, cashier):
    def move(model, *_):
        target = {"id": "call_" + ("other" if model == "wrong" else "first") * 2}
        return Answer("It is on its way.", [ToolCall("refund", target, f"call_{model}_12345678")])

    project.stage.next_move = move
    project.edit("    tine.outcome", '    post("/history", {"item": json.dumps(said)})\n    tine.outcome')
    [run] = cashier("Refund A1")
    assert not tine.evaluate(run, edits={"model": "same"}, strict=True).ok
    assert tine.evaluate(run, edits={"model": "same"}, strict=True, may_vary=["model-text"]).ok
    assert not tine.evaluate(run, edits={"model": "wrong"}, strict=True, may_vary=["model-text"]).ok


def test_the_models_text_stands_only_for_the_same_answer(project):
    project.stage.next_move = lambda model, said, _: Answer(f"The {said[-1].text} text of {model}.")
    run = project.record("""
        draft, final = ask("rough"), ask("polished")
        post("/send", {"text": final})
    """)
    options = {"edits": {"model": "other"}, "strict": True, "may_vary": ["model-text"]}
    assert tine.evaluate(run, **options).ok
    project.edit('"text": final', '"text":  draft')
    assert not tine.evaluate(run, **options).ok


def test_the_result_that_may_vary_is_no_field_of_an_effect():
    changes = [Difference("result", "reply", 1, 2), Difference("POST shop/review", "result", "pass", "fail")]
    assert [change.may_vary for change in marked(changes, ["result"])] == [True, False]
    assert [change.may_vary for change in marked(changes, ["*/review result"])] == [False, True]
