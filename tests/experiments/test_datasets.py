import json
import sys

import pytest

import tine
from tine.providers.base import Answer

APP = """
    import sqlite3, tine
    POLICY = get("/policy")

    def decide(question, cents: int = 100):
        if "No" in ask(question):
            return "refused"
        post("/refund", {"cents": cents + 1})
        with open("ledger.txt", "a") as ledger, sqlite3.connect("shop.db") as db:
            ledger.write(question)
            db.execute("create table if not exists paid(cents)"), db.execute("insert into paid values (?)", [cents])
            print(db.execute("select * from paid").fetchall())
        return "refunded"

    @tine.entry
    async def handle(question):
        tine.outcome(decide(question))

    def count(items: list[str], rush=False):
        return len(items) * (2 if rush else 1)

    if __name__ == "__main__":
        tine.outcome(decide(sys.argv[1]))
"""
CASES = "id,Question,cents,expected\n1,Refund A1,1998,refunded\n2,Refund B2,,refused\n3,Refund A1,1998,refunded\n"


@pytest.fixture
def app(project):
    project.write(APP)
    project.stage.next_move = lambda model, messages, _: Answer("No" if model == "stern" else "Yes")
    (project / "cases.csv").write_text(CASES)
    return project


def cases(text, name="cases.csv", **program):
    with open(name, "w") as file:
        file.write(text)
    return tine.dataset(name, **program or {"entry": "agent:decide"})


def test_cases_run_live_without_effects_and_can_be_promoted(app, move_elsewhere):
    before = app.files()
    report = app.json("eval", "--dataset", "cases.csv", "--entry", "agent:decide", code=1)
    rows = [(row["name"], row["score"], row["direction"], row["made_up"]) for row in report["results"]]
    assert rows == [
        ("cases.csv:2", 1, "unchanged", 1),
        ("cases.csv:3", 0, "regressed", 1),
        ("cases.csv:4", 1, "unchanged", 1),
    ]
    assert app.stage.seen("effect") == [] and len(app.stage.seen("model")) == 3 and app.files() == before
    assert report["spent"]["model_calls"] == 3 and len(app.repo.log()) == 3
    run = app.repo.get(report["results"][0]["rerun"])
    assert (run.result, run.outcome.stdout, run.labels) == ("refunded", "[(1998,)]\n", {"outcome": "refunded"})
    assert run.arguments["Question"] == "Refund A1" and run.coverage.complete
    app.exact(run)
    again = app.tine(
        "eval", "--dataset", "cases.csv", "--entry", "agent:decide", "--html", "../page.html", code=1
    ).stdout
    assert "refused → refunded" in again.replace('"', "") and run.id[:12] in again and app.stage.hits == []
    app.tine("promote", run.id, "--to", "golden")
    move_elsewhere()
    assert tine.gate("golden", trust=True).results[0].class_ == "identical"


def test_edits_apply_to_a_command_and_to_an_entry(app):
    command = "--", "python", "agent.py", "{question}"
    report = app.json("eval", "--dataset", "cases.csv", "--model", "stern", *command, code=1)
    assert [row["score"] for row in report["results"]] == [0, 1, 0]
    app.exact(app.repo.get(report["results"][0]["rerun"]))
    result = tine.ab(cases("question,expected\nHi,refused", entry="agent.py:handle"), a="kind", b="stern")
    assert (result.wins, result.losses) == (1, 0) and app.stage.seen("effect") == []
    app.exact(result.a.results[0].rerun)


def test_cells_take_the_types_of_the_parameters_and_of_the_outcome(app):
    text = 'items;rush;expected\n"[""a"", ""b""]";TRUE;4\n[];;1\nnone;;0\n'
    right, wrong, bad = tine.evaluate(cases(text, entry="agent:count")).results
    assert (right.score, right.expected, wrong.score) == (1, 4, 0) and "column items is no list" in bad.reason


def test_a_crash_and_an_unmet_assertion_fail_whatever_is_expected(app):
    app.edit('return "refunded"', 'tine.outcome("refunded"); raise KeyError')
    [row] = tine.evaluate(cases("question,expected\nHi,refunded")).failures
    assert (row.score, row.reason) == (0, "KeyError")
    found = cases("question,expected\nHi,refused")
    assert tine.evaluate(found, edits={"model": "stern"}).ok
    assert not tine.evaluate(found, edits={"model": "stern"}, scorer=tine.Assertion("1 == 2")).ok


def test_a_simulator_answers_within_the_budget_and_is_named(app):
    app.stage.next_move = lambda model, *_: Answer('{"paid": 1}' if model == "gpt-4o-mini" else "Yes")
    (app / "cases.csv").write_text("question\nHi\n")
    flags = "eval", "--dataset", "cases.csv", "--entry", "agent:decide", "--model", "gpt-4o"
    assert "cost unknown" in app.tine(*flags, "--dry-run").stdout
    shown = app.tine(*flags, "--simulate-tools", "gpt-4o-mini", "--max-cost", 1).stdout
    assert "by a model, gpt-4o-mini" in shown and "2 model calls, 2,200 tokens, cost $0.0037" in shown
    app.stage.hits = []
    app.tine(*flags, "--fresh", "--simulate-tools", "unpriced", "--max-cost", 1, code=4)
    assert app.stage.hits == []


def test_native_code_is_confined(app):
    app.write("""
        import ctypes
        def write(name):
            return ctypes.CDLL(None).creat(name.encode(), 0o644)
    """)
    [row] = tine.evaluate(cases("name\nmade.txt", entry="agent:write")).results
    if "kernel" not in row.rerun.receipt.enforcement:
        pytest.skip("this kernel confines no files")
    assert row.outcome == -1 and not (app / "made.txt").exists()


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("c.csv", '\ufeffOur cases\n\n Question , Expected,,\r\n"a, ü",yes ,,\r\n,,,\r\n'),
        ("c.csv", "sep=;\nQuestion;expected\na, ü;yes\nQuestion;expected\n"),
        ("c.csv", "Question|expected\na, ü|yes\nTotal|\n"),
        ("c.txt", "Question\texpected\na, ü\tyes"),
        ("c.jsonl", '{\n "Question": "a, ü",\n "expected": "yes"\n}\n'),
        ("c.json", json.dumps([{"Question": "a, ü", "expected": "yes"}])),
    ],
)
def test_files_as_people_save_them(project, name, text):
    [case] = cases(text, name)
    assert (case.run.arguments, case.wanted) == ({"Question": "a, ü"}, "yes")


@pytest.mark.parametrize(
    ("text", "program", "told"),
    [
        ("question,expected\n", {}, "no case"),
        ("question,expected\nHi, there,yes\n", {}, "line 2, has more cells"),
        ("question,expected outcome\nHi,yes\n", {}, "none named expected"),
        ("a,A\n1,2\n", {}, "two columns"),
        (CASES, {"entry": "agent"}, "names no function"),
        (CASES, {"command": [sys.executable, "agent.py", "{qeustion}"]}, "no column for"),
        (CASES, {"command": [sys.executable, "agent.py"]}, "takes nothing"),
        (CASES, {"command": ["sh", "-c", "python agent.py {question}"]}, "no Python program"),
    ],
)
def test_a_bad_dataset_is_refused_before_anything_runs(project, text, program, told):
    with pytest.raises(tine.InputError, match=told):
        cases(text, **program)


@pytest.mark.parametrize(
    ("entry", "told"), [("absent:f", "no module"), ("agent:f", "no function"), ("agent:count", "needs items")]
)
def test_a_wrong_entry_is_a_usage_error(app, entry, told):
    assert told in app.tine("eval", "--dataset", "cases.csv", "--entry", entry, code=2).stdout


def test_the_projects_settings_and_an_agent(project):
    (project / "tine.toml").write_text('redact = ["email"]\ntools = ["shop:charge"]\n')
    project.write("def charge(cents):\n    return post('/charge', cents)", "shop.py")
    project.write("""
        import shop, tine
        agent = tine.Agent("kind")
        def pay(who):
            return [shop.charge(1), shop.charge(2)]
    """)
    found = cases("who\njo@example.com", entry="agent:pay")
    [row] = tine.evaluate(found, edits={"tool_results": {"charge#2": "paid"}}).results
    assert row.outcome == [None, "paid"] and b"jo@example.com" not in project.stored() and project.stage.hits == []
    project.exact(row.rerun)
    [row] = tine.evaluate(cases("prompt\nHello", entry="agent:agent"), edits={"model": "other"}).results
    assert row.outcome.startswith("Noted (other")
    project.exact(row.rerun)


@pytest.mark.parametrize("text", ["question\nRefund A1\n", "question,expected\nRefund A1,refunded\n"])
def test_a_case_fails_if_a_judge_or_a_scorer_says_no(app, text):
    assert tine.evaluate(cases(text), scorer=tine.Judge("kind", "Is it polite?")).ok
    for scorer in (tine.Judge("stern", "Is it polite?"), lambda run: False, {"a": lambda run: False, "b": len}):
        result = tine.evaluate(cases(text), scorer=scorer)
        assert not result.ok and result.results[0].reason.endswith("says no")


def test_a_kept_eval_of_a_dataset_names_its_code(app):
    evaluate = ("eval", "--dataset", "cases.csv", "--entry", "agent:decide", "--name")
    app.tine(*evaluate, "before", code=1)
    app.edit("cents + 1", "cents")
    app.tine(*evaluate, "after", code=1)
    assert list(app.repo.experiment("after").settings["code"]["files"]) == ["agent.py"]
    assert "agent.py" in app.tine("experiments", "before", "after").stdout
