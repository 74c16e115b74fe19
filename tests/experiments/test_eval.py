import json
import subprocess
import sys
import time

import pytest

import tine
from tests.stage import closed_port, wait_until_listening


def classes(result):
    return [row.class_ for row in result.results]


def test_only_the_suffix_is_paid_for_and_only_once(project, golden):
    head, arguments = project.repo.get(), ("golden", 3, {"model": "stern"})
    assert (tine.estimate(tine.evaluate, *arguments, trials=2).model_calls, project.stage.hits) == (12, [])
    result = tine.evaluate(*arguments, trials=2)
    assert classes(result) == ["outcome-flip"] * 6 and not result.ok
    assert (result.score.value, result.score.n, result.pass_all, result.spent.model_calls) == (0, 3, 0, 6)
    assert tine.estimate(tine.evaluate, *arguments, trials=2).reused == 6
    assert tine.evaluate(*arguments, trials=3).spent.reused == 6
    assert [hit.kind for hit in project.stage.hits] == ["model"] * 9 and project.repo.get() == head
    assert tine.evaluate(*arguments, fresh=True).spent.reused == 0
    assert {run.status for run in project.repo.log()} == {"complete"}


def test_changed_code_goes_live_where_it_differs_and_voids_old_trials(project, golden):
    assert classes(tine.evaluate("golden")) == ["identical"] * 3 and project.stage.hits == []
    assert classes(tine.evaluate(golden[0], 5, {"model": "other"})) == ["same-outcome"]
    project.edit("Within 30 days", "No returns")
    for arguments in ((), (5, {"model": "other"})):
        [row] = tine.evaluate(golden[0], *arguments).results
        assert (row.class_, row.first_difference, row.reused) == ("outcome-flip", 3, False)
    project.edit('print(message["content"])', 'post("/mail", 1)')
    assert classes(tine.evaluate(golden[0])) == ["new-effect"] and project.stage.seen("effect") == []


def test_scorers(project, golden):
    (project / "scorers.py").write_text("def steps(run): return len(run)\ndef broken(run): return 1 / 0")
    stern = "eval", golden[0], "--at", 3, "--model", "stern"
    [row] = project.json(*stern, "--scorer", "scorers:steps", code=1)["results"]
    assert (row["expected"], row["outcome"]) == (5, 3)
    assert "ZeroDivisionError" in project.tine(*stern, "--scorer", "scorers:broken", code=1).stdout
    assert "cannot load" in project.tine(*stern, "--scorer", "scorers:absent", code=2).stderr
    project.tine(*stern, "--assert", "exit_code == 0")
    project.tine(*stern, "--assert", 'answer.contains("never said")', code=1)
    assert len(project.stage.hits) == 1


def test_a_label_says_what_was_wanted(project, shopkeeper):
    project.edit('print(message["content"])', 'tine.outcome("paid" if len(messages) > 6 else "refused")')
    run = shopkeeper()
    assert tine.evaluate(run, 3, {"model": "stern"}).score.value == 0
    run.label(outcome="refused")
    assert tine.evaluate(run, 3, {"model": "stern"}).score.value == 1


def test_a_judge_is_recorded_cached_and_named(project, golden):
    def judge(handler, hit):
        said = "Yes, it paid." if "money is on its way" in hit.body.decode() else "Answer: NO."
        handler.reply({"choices": [{"message": {"content": said}, "finish_reason": "stop"}]})

    tine.evaluate(golden[0], 3, {"model": "stern"})
    project.stage.before_answering += [judge, judge]
    head = project.repo.get()
    for _ in range(2):
        shown = project.tine(
            "eval", golden[0], "--at", 3, "--model", "stern", "--judge", "wise", "Did it pay?", code=1
        ).stdout
        assert "true → false" in shown and "model-judged, by wise" in shown
    assert len(project.repo.log(app="judge")) == 2 and len(project.stage.hits) == 3 and project.repo.get() == head


def test_a_rate_limit_is_waited_out_and_a_failure_is_no_flip(project, golden):
    project.stage.before_answering.append(lambda handler, _: handler.reply({"error": {"message": "slow"}}, 429))
    assert classes(tine.evaluate(golden[0], 5, {"model": "other"})) == ["same-outcome"]
    project.stage.before_answering.append(
        lambda handler, _: handler.reply({"error": {"message": "no such model"}}, 404)
    )
    [row] = tine.evaluate(golden[1], 5, {"model": "other"}).results
    assert row.class_ == "error" and "step 5 failed: 404" in row.reason
    assert classes(tine.evaluate(golden[1], 5, {"model": "other"})) == ["same-outcome"]


def test_a_budget_holds_across_workers(project, golden):
    report = project.json("eval", "golden", "--at", 5, "--trials", 3, "-j", 4, "--max-cost", 0.015, code=4)
    assert len(project.stage.hits) == 4 and report["spent"]["cost"] == pytest.approx(0.014)
    assert [row["class"] for row in report["results"]].count("error") == 5


def test_a_run_without_that_step_is_ineligible(project, golden):
    assert classes(tine.evaluate(golden[0], 9)) == ["ineligible"]


def test_two_shares_differ_by_one_at_most(project):
    agent = tine.Agent("gpt-4o", tools=TOOLS, app="shop")
    runs = [agent.run(f"Request {n}").run for n in range(2)]

    def passes(run):
        return run.parent == runs[0].id and run.steps[-1].name == "other"

    found = tine.ab(runs, 6, a="gpt-4o", b="other", scorer=passes).differences["score"]
    assert (found.low, found.value, found.high) == (-1, 0.5, 1)


def test_ab_counts_runs_and_not_trials(project):
    agent = tine.Agent("gpt-4o", tools=TOOLS, app="shop")
    runs = [agent.run(f"Request {n}").run for n in range(7)]
    few = tine.ab(runs[:3], 4, a="gpt-4o", b="stern", trials=4)
    assert (few.losses, few.p_value, few.verdict) == (3, 0.25, "not enough trials")
    many = tine.ab(runs, 4, a={"system": "No returns."}, b="gpt-4o")
    assert (many.wins, many.verdict, many.differences["cost"].value) == (7, "b", pytest.approx(0.0035))
    assert many.differences["seconds"].low < many.differences["seconds"].high
    project.stage.hits.clear()
    assert tine.ab(runs, 6, a="other", b="other").verdict == "no difference shown" and len(project.stage.hits) == 14


def find_order(order):
    return order


def read_policy(topic):
    return "Within 30 days"


def pay_back(order, cents):
    return "paid"


TOOLS = [find_order, read_policy, pay_back]


def test_ab_of_an_applications_runs(project, shopkeeper):
    for _ in range(2):
        project.record(None, "Take it back", app="shop")
    for _ in range(2):  # the first one's forks are no recordings
        report = project.json(
            "ab", "--app", "shop", "--since", "1d", "--a", "temperature=0", "--b", "system=No returns"
        )
        assert (report["losses"], report["p_value"]) == (2, 0.5)
    assert (
        "not enough trials"
        in project.tine("ab", "--app", "shop", "--a", "temperature=0", "--b", "system=No returns").stdout
    )


def test_dask_gives_the_same_results_though_a_worker_dies(project, golden):
    port, quiet = closed_port(), {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    dask = [sys.executable, "-m", "dask"]
    local = ["--host", "127.0.0.1", "--no-dashboard"]
    servers = [
        subprocess.Popen(
            [*dask, "scheduler", "--port", str(port), *local, "--dashboard-address", "127.0.0.1:0"], **quiet
        )
    ]
    try:
        wait_until_listening(servers[0], port)
        worker = [
            *dask,
            "worker",
            f"tcp://127.0.0.1:{port}",
            *local,
            "--dashboard-address",
            "127.0.0.1:0",
            "--no-nanny",
            "--nthreads",
            "1",
        ]
        servers += [subprocess.Popen(worker, **quiet) for _ in range(2)]
        from distributed import Client

        with Client(f"tcp://127.0.0.1:{port}") as client:
            client.wait_for_workers(2, timeout=120)

        def kill_a_worker(done, total):
            if done == 2:
                time.sleep(0.1)
                servers[1].kill()

        options = {"executor": f"dask://127.0.0.1:{port}"}
        there = tine.evaluate("golden", 3, {"model": "stern"}, trials=3, progress=kill_a_worker, **options)
        assert servers[1].poll() is not None and classes(tine.gate("golden", **options)) == ["identical"] * 3
    finally:
        for server in servers:
            server.kill()
            server.wait()
    here = tine.evaluate("golden", 3, {"model": "stern"}, trials=3, fresh=True)
    rows = [json.dumps([(r.run, r.trial, r.class_, r.outcome) for r in result.results]) for result in (here, there)]
    assert rows[0] == rows[1] and project.stage.seen("effect") == []
    project.exact(there.results[0].rerun)


def test_ab_of_imported_traces_compares_one_decision(project):
    said = [{"role": "user", "content": "Take it back."}]
    for name in ("find_order", "read_policy", "find_order", "pay_back"):
        said.append({"role": "assistant", "tool_calls": [{"id": name, "function": {"name": name, "arguments": "{}"}}]})
        said.append({"role": "tool", "tool_call_id": name, "content": "done"})
    del said[5:7]
    tools = [{"type": "function", "function": {"name": "pay_back"}}]
    (project / "log.json").write_text(json.dumps({"model": "kind", "tools": tools, "messages": said}))
    [run] = project.repo.import_files("log.json").runs
    at = next(step.n for step in run.steps if "pay_back" in step.tool_calls)
    result = tine.ab(run, at, a="kind", b="stern")
    assert [arm.results[0].outcome for arm in (result.a, result.b)] == [
        "calls pay_back",
        "answers",
    ] and result.losses == 1
    assert "only one step was rerun" in project.tine("ab", run.id, "--at", at, "--a", "kind", "--b", "stern").stdout


def test_a_trial_is_not_reused_under_other_variables_or_packages(project, shopkeeper, monkeypatch):
    (packages := project.folder.parent / "site-packages").mkdir()
    monkeypatch.setenv("PYTHONPATH", str(packages))
    project.edit('"gpt-4o"', 'os.environ.get("MODEL", "gpt-4o")')
    run = shopkeeper()
    monkeypatch.setenv("MODEL", "stern")
    assert classes(tine.evaluate(run, 3)) == ["outcome-flip"]
    monkeypatch.delenv("MODEL")
    assert [(r.class_, r.reused) for _ in range(2) for r in tine.evaluate(run, 3).results] == [
        ("same-outcome", False),
        ("same-outcome", True),
    ]
    (packages / "new-1.0.dist-info").mkdir()
    assert tine.evaluate(run, 3).spent.reused == 0


def test_samples_are_real(project, shopkeeper):
    run = shopkeeper()
    assert tine.ab([run] * 6, 3, a="kind", b="stern").verdict == "not enough trials"
    assert tine.evaluate(run, trials=2).spent.model_calls == 6
