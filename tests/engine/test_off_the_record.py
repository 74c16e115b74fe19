"""What a dry run answers once the program asks for something that the record does not hold."""

import json

import pytest

import tine
from tests.stage import closed_port
from tine.engine.call import Call, Reply
from tine.engine.carrying import carried
from tine.objects.exchange import Request, Response
from tine.providers.base import Answer, ToolCall

FORM = [("content-type", "application/x-www-form-urlencoded")]


def carry(old, new, answer, urls=("http://shop/refund",) * 2, headers=(), kind="http", boundary=None):
    old, new, answer = (
        text.encode() if isinstance(text, str) else json.dumps(text).encode() for text in (old, new, answer)
    )
    requests = [Request("POST", url, headers) for url in urls]
    call = Call(kind, "", True, "", requests[1], new, (requests[1], new), boundary=boundary)
    return carried(Reply(Response(200), answer, "simulated"), (requests[0], old), call).body.decode()


@pytest.mark.parametrize(
    ("old", "new", "answer", "wanted"),
    [
        ({"cents": 1998}, {"cents": 19989}, {"paid": 1998, "left": 8002}, {"paid": 19989, "left": 8002}),
        (
            {"cents": 1998},
            {"cents": 5},
            {"text": "Paid 1998. Id 19985, re-1998"},
            {"text": "Paid 5. Id 19985, re-1998"},
        ),
        ({"n": 1}, {"n": 2}, {"n": 1, "version": 1}, {"n": 2, "version": 1}),
        ({"rush": True}, {"rush": False}, {"rush": True, "ok": True}, {"rush": False, "ok": True}),
        ({"cents": 200}, {"cents": 900}, {"status": 200, "total": 200}, {"status": 200, "total": 900}),
        ({"a": 500, "b": 500}, {"a": 700, "b": 500}, {"a": 500, "b": 500, "c": 500}, {"a": 700, "b": 500, "c": 500}),
        ({"from": "A1", "to": "B2"}, {"from": "B2", "to": "A1"}, ["A1 to B2"], ["B2 to A1"]),
        ({"skus": ["x"]}, {"skus": ["x", "y"]}, {"skus": ["x"]}, {"skus": ["x", "y"]}),
        ({"order": "A1"}, {"order": 'B"2'}, {"text": '{"id": "A1"}'}, {"text": '{"id": "B\\"2"}'}),
    ],
)
def test_a_changed_value_is_carried_only_where_that_is_plain(old, new, answer, wanted):
    assert json.loads(carry(old, new, answer)) == wanted


def test_values_are_carried_from_the_path_the_query_and_a_form():
    urls = "http://shop/orders/1017/refund?why=broken", "http://shop/orders/1018/refund?why=late"
    answer = {"order": 1017, "why": "broken", "cents": 1998}
    assert json.loads(carry("cents=1998", "cents=7", answer, urls, FORM)) == {"order": 1018, "why": "late", "cents": 7}
    assert carry({"cents": 1998}, {"cents": 7}, "Paid 1998 cents") == "Paid 7 cents"
    assert carry({"cents": 1998}, {"cents": 7}, "\x041998") == "\x041998"  # A length comes before it.


def test_of_a_databases_answer_only_the_rows_are_changed():
    old, new = (
        [{"sql": f"insert into paid values ('{order}', {n}) returning *"}] for order, n in (("A1", 1043), ("B2", 7))
    )
    answer = {"columns": [{"type": 1043}], "rows": [["A1", "1043"]]}
    assert json.loads(carry(old, new, answer, kind="tool", boundary="postgres")) == answer | {"rows": [["B2", "7"]]}


PAYS = """
    import dataclasses, decimal, tine
    @dataclasses.dataclass
    class Receipt:
        amount: decimal.Decimal
    @tine.tool
    def book(amount):
        return Receipt(amount)
    cents = 1998
    print(post("/refund", {"order": "A1", "cents": cents}))
    print(book(decimal.Decimal(cents) / 100).amount)
"""


@pytest.fixture
def changed(project):
    """A recorded refund, and code that now asks for ten times as much."""
    project.stage.routes["/refund"] = lambda handler, hit: handler.reply({"paid": hit.json["cents"]})
    run = project.record(PAYS)
    project.edit("1998", "19989")
    return run


def simulator_says(project, *texts):
    answers = iter(texts)
    project.stage.next_move = lambda *_: Answer(next(answers))


def test_a_changed_effect_is_told_its_own_values_and_marked(project, changed):
    rerun = changed.rerun()
    assert rerun.outcome.stdout == '{"paid": 19989}\n199.89\n' and project.stage.hits == []
    assert [step.made_up for step in rerun.steps] == [True, True]
    assert "made up" in project.tine("show", rerun.id).stdout
    project.exact(rerun)


RECEIPT = {"$": "dataclass", "class": "Receipt", "module": "__main__", "value": {"amount": 5}}


def test_a_model_answers_from_the_examples_once_and_the_result_replays(project, changed):
    simulator_says(project, '```json\n{"status": 201, "body": {"held": 19989}}\n```', json.dumps({"body": RECEIPT}))
    rerun = changed.rerun(simulate_tools="gpt-4o-mini", max_cost=1)
    assert rerun.outcome.stdout == '{"held": 19989}\n5\n' and rerun.step(1).status == 201
    first, _ = project.stage.hits
    shown = json.loads(first.json["messages"][-1]["content"])
    assert shown["examples"][0]["answer"]["body"] == {"paid": 1998} and shown["request"]["with"]["cents"] == 19989
    assert [(step.made_up, step.simulated_by) for step in rerun.steps] == [(True, "gpt-4o-mini")] * 2
    assert rerun.receipt.spent == pytest.approx(2 * 0.00021) and rerun.verify().ok
    project.exact(rerun)
    said = project.tine("rerun", changed.id, "--simulate-tools", "gpt-4o-mini").stdout
    assert "made up by the model gpt-4o-mini" in said and project.stage.hits == []
    assert project.repo.get().receipt.spent == 0 and project.repo.get().root == rerun.root


def test_a_simulator_keeps_to_the_budget(project, changed):
    simulator_says(project, "{}")
    with pytest.raises(tine.RerunError, match="over budget") as stopped:
        changed.rerun(simulate_tools="gpt-4o-mini", max_cost=0.0002)
    assert len(project.stage.hits) == 1 and stopped.value.run.receipt.spent == pytest.approx(0.00021)


def test_a_simulators_unusable_answer_stops_the_run_and_is_counted(project, changed):
    simulator_says(project, "I would rather not.")
    with pytest.raises(tine.RerunError, match="no usable answer") as stopped:
        changed.rerun(simulate_tools="gpt-4o-mini")
    assert "--stub" in stopped.value.hint and stopped.value.run.receipt.spent == pytest.approx(0.00021)


def test_a_simulator_needs_an_address_or_a_key(project, changed, monkeypatch):
    simulator_says(project, "{}", json.dumps(RECEIPT))
    monkeypatch.delenv("ANTHROPIC_API_KEY")
    assert changed.rerun(simulate_tools="claude-haiku-4-5").status == "complete"
    assert {hit.path for hit in project.stage.hits} == {"/v1/messages"}
    monkeypatch.setenv("ANTHROPIC_BASE_URL", nobody := f"http://127.0.0.1:{closed_port()}")
    with pytest.raises(tine.RefusedError, match="cannot be reached"):
        changed.rerun(simulate_tools="claude-haiku-4-5")
    monkeypatch.delenv("ANTHROPIC_BASE_URL")
    monkeypatch.setenv("https_proxy", nobody)  # So nothing could leave if the check were missing.
    with pytest.raises(tine.RefusedError, match="no key"):
        changed.rerun(simulate_tools="claude-haiku-4-5")


def test_only_the_kth_result_of_a_declared_tool_is_replaced(project):
    run = project.record("""
        import tine
        @tine.tool(read_only=True)
        def stock(n):
            return n
        print([stock(n) for n in range(3)])
    """)
    assert run.fork(2, tool_results={"stock#3": 9}).rerun().outcome.stdout == "[0, 1, 9]\n"
    project.tine("fork", run.id, "--at", 1, "--tool-result", "stock#2=7", "--tool-result", "stock=5")
    rerun = project.repo.get().rerun()
    assert rerun.outcome.stdout == "[5, 7, 5]\n"
    project.exact(rerun)
    for name, message in (("stock#1", "the fork keeps"), ("stock#0", "no result number"), ("stok#1", "no tool named")):
        with pytest.raises(tine.InputError, match=message):
            run.fork(2, tool_results={name: 1})


def test_only_the_kth_result_is_rewritten_for_the_model(project):
    def next_move(model, messages, has_tools):
        n = sum(message.role == "tool" for message in messages)
        return Answer("Done") if n == 3 else Answer(tool_calls=[ToolCall("find_order", {"order": n}, f"call_{n}")])

    project.stage.next_move = next_move
    rerun = project.record_agent("support.py").fork(3, tool_results={"find_order#2": "lost"}).rerun()
    results = [m["content"] for m in project.stage.seen("model")[-1].json["messages"] if m["role"] == "tool"]
    assert [text == "lost" for text in results] == [False, True, False]
    project.exact(rerun)
