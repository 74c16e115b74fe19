"""Cached replay: exact when the code does the same, and never otherwise."""

import os

import pytest

from tests.project import FIRST_LINE


def shown(divergence):
    return "\n".join(f"{change.path}: {change}" for change in divergence.diff)


def test_replay_runs_the_code_with_no_key_and_repeats_no_effect(project, support, monkeypatch):
    for name in project.stage.env:
        monkeypatch.delenv(name)
    replay = project.exact(support)
    assert [step.kind for step in support.steps] == ["model", "http", "http", "model", "http", "file", "model"]
    assert [step.n for step in replay.effects] == [5, 6]
    assert {(step.origin, step.source.run) for step in replay.steps} == {("cached", support.id)}
    assert support.coverage.complete and (support.usage.input_tokens, support.usage.output_tokens) == (3000, 300)


def test_replay_of_deleted_code_is_not_exact(project, support):
    (project / "agent.py").unlink()
    assert project.diverged(support).step == 1


def test_changed_prompt_is_found_although_the_prompt_holds_a_clock(project, support):
    project.edit("Be courteous", "Be curt")
    found = project.diverged(support)
    assert (found.step, found.cause, found.site) == (1, "code", "agent.py:19")
    assert [change.name for change in found.changed] == ["agent.py"]
    assert shown(found).startswith("messages[0].content: Be [-courteous-]{+curt+}. Case") and len(found.diff) == 1


def test_changed_model_is_the_cause(project, support):
    project.edit('"gpt-4o"', '"gpt-5"')
    assert project.diverged(support).cause == "model"


def test_changed_effect_is_found_at_its_step(project, support):
    project.edit('"cents": cents', '"cents": cents + 1')
    assert project.diverged(support).step == 5


def test_changed_file_write_is_found_at_its_step(project, support):
    project.edit("{order} {cents} ", "{order};{cents};")
    found = project.diverged(support)
    assert found.step == 6 and "{+;+}" in shown(found)


def test_refactor_stays_exact(project, support):
    project.edit("def use(", "def dispatch(")
    project.edit("pool.map(use,", "pool.map(dispatch,")
    project.edit(
        '{"model": MODEL, "messages": messages, "tools": tools}',
        '{"tools": tools, "messages": messages, "model": MODEL}',
    )
    project.edit("json.dumps(body).encode()", "json.dumps(body, indent=4).encode()")
    project.edit('"authorization"', '"AUTHORIZATION"')
    project.edit("case = uuid4()", "from cases import new_case\n\ncase = new_case()")
    (project / "cases.py").write_text("import uuid\ndef new_case():\n    return uuid.uuid4()\n")
    project.exact(support)


def test_timing_that_shows_nowhere_stays_exact(project):
    run = project.record('ask("hi")')
    project.edit('ask("hi")', 'import time; start = time.perf_counter(), time.time(); ask("hi")')
    assert "does not hold" in project.exact(run).notes[0]


def test_renamed_task_keeps_its_random_numbers(project):
    run = project.record("""
        import asyncio, random
        async def roll(n):
            return n, random.random()
        async def main():
            print(await asyncio.gather(*map(roll, range(4))))
        asyncio.run(main())
    """)
    project.edit("roll", "throw")
    project.exact(run)


@pytest.mark.parametrize(
    ("old", "new", "says"),
    [
        ('print("bye")', 'print("farewell")', "stdout: [-bye-]{+farewell+}"),
        ('print("bye")', 'print("bye"); sys.exit(3)', "exit_code: [-0-]{+3+}"),
        ('print("bye")', 'print("bye"); sys.exit("fatal")', "SystemExit: fatal"),
        ('print("bye")', 'print("bye"); import threading; threading.Thread(target=lambda: {}[0]).start()', "KeyError"),
        ('print("bye")', 'print("bye"); 1 / 0', "ZeroDivisionError"),
        ('print("bye")', 'print("bye"); sys.stdout.flush(); os.write(1, b"more")', "{+more+}"),
    ],
)
def test_other_ending_diverges(project, old, new, says):
    run = project.record('ask("hi"); print("bye")')
    project.edit(old, new)
    found = project.diverged(run)
    assert found.step is None and says in shown(found)


def test_unused_step_diverges(project):
    run = project.record('ask("one"); ask("two")')
    project.edit('; ask("two")', "")
    found = project.diverged(run)
    assert found.step == 2 and "ended without" in found.reason


def test_extra_step_diverges(project):
    run = project.record('ask("one")')
    project.edit('ask("one")', 'ask("one"); post("/payments", {})')
    assert project.diverged(run).step == 2


def test_same_calls_in_another_order_diverge(project):
    run = project.record('get("/check"); post("/payments", {})')
    project.edit('get("/check"); post("/payments", {})', 'post("/payments", {}); get("/check")')
    found = project.diverged(run)
    assert (found.step, found.reason) == (1, "the code asks for step 2 before this one")


def test_agent_cannot_swallow_a_divergence(project):
    run = project.record("""
        while True:
            try:
                ask("first wording")
                break
            except BaseException:
                pass
            finally:
                print("done")
    """)
    project.edit("first wording", "second wording")
    assert project.diverged(run).step == 1


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ('"seed": 1}', '"seed": 1, "field_from_next_year": true}'.replace("true", "True")),
        ('"seed": 1}', '"seed": 1.0}'),
        ('"seed": 1}', '"seed": 1}, **{"anthropic-beta": "x"}'),
        ("STAGE + path, json", 'STAGE.replace("127.0.0.1", "localhost") + path, json'),
        ('completions", {"model', 'completions?v=2", {"model'),
    ],
)
def test_nearly_the_same_request_is_a_miss(project, old, new):
    run = project.record('post("/v1/chat/completions", {"model": "m", "messages": [], "seed": 1})')
    project.edit(old, new)
    found = project.diverged(run)
    assert found.step == 1 and found.diff


def test_identical_requests_keep_their_own_answers(project):
    run = project.record('for _ in range(5): print(ask("again"))')
    assert len(set(run.outcome.stdout.splitlines())) == 5
    project.exact(run)


def test_one_word_deep_in_a_megabyte_is_shown(project):
    run = project.record('ask("lorem ipsum " * 40_000 + "needle " + "dolor sit " * 50_000)')
    project.edit("needle", "haystack")
    text = shown(project.diverged(run))
    assert "ipsum [-needle-]{+haystack+} dolor" in text and len(text) < 300


def test_changed_variable_wins_and_is_named(project, monkeypatch):
    monkeypatch.setenv("TONE", "warm")
    run = project.record('ask("Be " + os.environ["TONE"])')
    monkeypatch.delenv("TONE")
    project.exact(run)
    monkeypatch.setenv("TONE", "cold")
    project.edit('ask("Be', 'pass  # the code changed too, and is not the cause\nask("Be')
    found = project.diverged(run)
    assert (found.cause, found.changed[0].name, found.changed[0].detail) == ("data", "TONE", "'warm' → 'cold'")


def test_edited_prompt_file_is_read_live_and_named(project):
    (project / "prompt.txt").write_text("Answer in French.")
    run = project.record('ask(open("prompt.txt").read())')
    (project / "prompt.txt").write_text("Answer in Welsh.")
    found = project.diverged(run)
    assert (found.cause, [change.name for change in found.changed]) == ("data", ["prompt.txt"])
    assert found.site == "agent.py:6"


def test_other_arguments_are_named(project):
    run = project.record("ask(sys.argv[1])", "tea")
    found = run.replay(["python", "agent.py", "coffee"]).divergence
    assert (found.cause, found.changed[0].what) == ("data", "arguments")


def test_failed_run_replays_its_exception(project):
    run = project.record('ask("hi")\nraise KeyError(object())', exit_code=1)
    assert run.status == "failed" and run.outcome.exception == "KeyError: <object object at 0x…>"
    assert f'"agent.py", line {FIRST_LINE + 1}' in run.outcome.traceback
    project.exact(run)
    project.edit("KeyError", "ValueError")
    assert "ValueError" in shown(project.diverged(run))


def test_interrupted_run_is_never_exact(project):
    run = project.record(
        'ask("one")\nif os.path.exists("../stdout"): os.kill(os.getpid(), 9)\nask("two")', exit_code=-9
    )
    assert (run.status, len(run)) == ("interrupted", 1)
    assert run.replay().verdict == "needs-rerun"
    (project.folder.parent / "stdout").unlink()
    assert run.replay().verdict == "needs-rerun" and project.stage.hits == []


def test_read_of_chance_that_the_record_lacks_is_a_difference(project):
    run = project.record('ask("hi")')
    project.edit('ask("hi")', 'import random\nif random.random() < 1e-9: post("/payments", {})\nask("hi")')
    assert "random" in project.diverged(run).reason


def test_empty_run_says_so_at_record_and_at_replay(project):
    project.write("print(6 * 7)")
    assert "Nothing was captured" in project.tine("record", "--", "python", "agent.py").stderr
    assert "no step was captured" in project.tine("replay").stdout


def test_program_that_is_not_python_is_refused(project):
    assert "nothing was captured" in project.tine("record", "--", "sh", "-c", "echo paid >> ledger.txt").stderr
    assert project.json("replay", code=4)["verdict"] == "refused"
    assert (project / "ledger.txt").read_text() == "paid\n"


def test_an_edit_that_python_would_miss_in_its_bytecode_is_seen(project, monkeypatch):
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
    prompts = project / "prompts.py"
    prompts.write_text('GREETING = "Hi"')
    run, was = project.record("import prompts; ask(prompts.GREETING)"), prompts.stat()
    assert list(project.folder.glob("__pycache__/prompts.*.pyc"))
    project.exact(run)
    prompts.write_text('GREETING = "Ho"')
    os.utime(prompts, ns=(was.st_atime_ns, was.st_mtime_ns))
    assert project.diverged(run).step == 1
