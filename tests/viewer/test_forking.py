"""Fork here, the confirmation, and a rerun that hangs or fails."""

import re
import threading

import pytest
from playwright.sync_api import expect

from tests.interop import samples
from tests.viewer.test_pages import finished

LONG = "Answer with care. " * 300
WEATHER = """
import threading
def converse(*cities):
    calls = [{"id": city, "type": "function", "function": {"name": "weather", "arguments": json.dumps({"city": city})}} for city in cities]
    turns = [{"role": "system", "content": sys.argv[1]}, {"role": "user", "content": " ".join(cities)}]
    ask("", messages=turns)
    turns += [{"role": "assistant", "tool_calls": calls}, {"role": "system", "content": "A reminder."}]
    turns += [{"role": "tool", "tool_call_id": city, "content": json.dumps({"sky": "clear over " + city})} for city in cities]
    ask("", messages=turns)
"""


@pytest.fixture
def weather(project):
    """The model calls one undeclared tool for each city that it is asked about."""

    def answer(handler, hit):
        cities = hit.json["messages"][1]["content"].split() if len(hit.json["messages"]) == 2 else []
        calls = [{"id": c, "type": "function", "function": {"name": "weather", "arguments": "{}"}} for c in cities]
        if cities == ["Slow"]:
            project.stage.released.wait(0.2)
        handler.reply({"choices": [{"message": {"role": "assistant", "content": "Fine.", "tool_calls": calls}}]})

    project.stage.routes["/v1/chat/completions"] = answer
    return lambda code="converse('Oslo', 'Rome')": project.record(WEATHER + code, LONG + "Be brief.")


def results_sent(project):
    return [m["content"] for hit in project.stage.hits for m in hit.json["messages"] if m["role"] == "tool"]


def rerun_after(viewer, path, form, **consent):
    forked = viewer.request(path, form)
    assert forked.status == 303, forked.text
    confirmation = viewer.get(forked.getheader("location"))
    ended = finished(viewer, viewer.request(forked.getheader("location"), consent))
    assert ended.status == 303, ended.text
    return confirmation


def test_one_result_is_edited_checked_and_shown_as_a_diff(project, weather, view, page):
    weather()
    page.goto(view().url.replace("/?", "/runs/HEAD/fork/2?"))
    second, fork = page.get_by_label("Result 2 of weather"), page.get_by_role("button", name="Fork")
    expect(page.get_by_label("Result 1 of weather")).to_have_value('{"sky": "clear over Oslo"}')
    second.fill('{"sky": "storm over Rome"')
    expect(page.locator("output:visible")).to_contain_text("This is not JSON")
    assert page.evaluate("document.querySelector('main form').checkValidity()") is False
    second.press_sequentially("}")
    expect(page.locator("output:visible")).to_have_count(0)
    page.get_by_label("System prompt").fill(LONG + "Be terse.")
    fork.click()
    expect(page.locator("del, ins")).to_have_text(["clear", "storm", "brief", "terse"])
    page.get_by_text("Before and after").last.click()
    expect(page.locator("[data-exact]:visible")).to_have_text([LONG + "Be brief.", LONG + "Be terse."])
    page.get_by_role("button", name="Rerun").click()
    expect(page.locator("a.edit").last).to_have_text("system …with care. Be terse.", timeout=60_000)
    assert results_sent(project) == ['{"sky": "clear over Oslo"}', '{"sky": "storm over Rome"}']


def test_all_results_are_replaced_only_when_asked_and_each_is_shown(project, weather, view):
    path, viewer = f"/runs/{weather().id}/fork/2", view()
    form = {"tool:weather#1": "fog", "all:tool:weather#1": "on"}
    refused = viewer.request(path, form)
    assert refused.status == 400 and "is not JSON" in refused.text and "\nfog</textarea>" in refused.text
    form["text:tool:weather#1"] = "on"
    assert "tick only one" in viewer.request(path, form | {"all:tool:weather#2": "on"}).text.lower()
    confirmation = rerun_after(viewer, path, form)
    assert re.findall(r"<del>.*?(Oslo|Rome)", confirmation) == ["Oslo", "Rome"] and results_sent(project) == ["fog"] * 2


def test_the_result_that_was_shown_is_the_one_replaced_among_threads(project, weather, view):
    run = weather("""
slow = threading.Thread(target=converse, args=["Slow"]); slow.start()
converse("Quick"); slow.join()""")
    viewer = view()
    path = f"/runs/{run.id}/fork/{len(run)}"
    [(target, shown)] = re.findall(r'name="(tool:[^"]*)"[^>]*>\n.*over (\w+)', viewer.get(path))
    rerun_after(viewer, path, {target: "{}"})
    told = project.repo.get().step(len(run)).messages()[-1]
    assert (told.call_id, told.text, results_sent(project)) == (shown, "{}", ["{}"])


def test_results_from_before_the_run_are_replaced_together_and_it_says_so(project, view):
    run = project.record("""
        results = [{"role": "tool", "tool_call_id": id_, "name": "weather", "content": id_} for id_ in ("rain", "snow")]
        ask("", messages=results)
    """)
    viewer, path = view(), f"/runs/{run.id}/fork/1"
    assert "Every result of weather" in viewer.get(path)
    assert re.findall("<del>(.*?)<", rerun_after(viewer, path, {"tool:weather": "sun"})) == ["rain", "snow"]


def test_a_declared_tool_keeps_its_other_results_and_its_line_ends(project, view):
    run = project.record(r"""
        import tine
        @tine.tool
        def read(name): return f"\x1b[1m{name}\r\nend\r\n"
        print([read("a"), read("b"), read("c")])
    """)
    viewer, typed = view(), "\\x1b[1mB\nend\n"
    assert "\n\\x1b[1mb\nend\n</textarea>" in viewer.get(path := f"/runs/{run.id}/fork/2")
    for more, names, shown in [({}, "aBc", ["b"]), ({"all:result": "on"}, "aBB", ["b", "c"])]:
        assert re.findall("<del>1m(.)", rerun_after(viewer, path, {"result": typed} | more)) == shown
        assert project.repo.get().outcome.stdout.strip() == str([f"\x1b[1m{name}\r\nend\r\n" for name in names])


def test_a_run_is_moved_to_another_provider(project, view):
    run, viewer = project.record("print(ask('hello'))"), view()
    assert "key for anthropic" in rerun_after(viewer, f"/runs/{run.id}/fork/1", {"model": "anthropic:claude-x"})
    assert [(hit.path, hit.json["model"]) for hit in project.stage.hits] == [("/v1/messages", "claude-x")]


@pytest.mark.parametrize("n", [2, 4])
def test_an_import_with_no_model_has_its_prompts_and_results_edited(project, view, n):
    again = [{**message, "content": "Later"} for message in samples.openai()[2:]]
    path, viewer = f"/runs/{samples.only_run(samples.openai() + again).id}/fork/{n}", view()
    shown = re.findall(r'<textarea name="(.*?)".*\n(.*?)</', viewer.get(path))
    old = {"tool:weather#1": "-3", "tool:weather#2": "9", "prompt": samples.QUESTION, "system": samples.SYSTEM}
    assert dict(shown) == old and "Fill in Model" in viewer.request(path, {}).text
    form = {"model": "kind", "tool:weather#2": "30", "prompt": "Is it hot?", "system": "Be kind."}
    assert "<del>9</del>" in rerun_after(viewer, path, form, trust="on")
    [hit] = project.stage.hits
    assert [message["content"] for message in hit.json["messages"]] == ["Be kind.", "Is it hot?", "", "-3", "30"]


def hang(project):
    """Makes the next model call wait for ever, and returns the event of its arrival."""
    arrived = threading.Event()
    project.stage.before_answering.append(lambda *_: (arrived.set(), project.stage.released.wait(120)))
    return arrived


def test_a_rerun_is_stopped_fails_and_is_tried_again(project, view, page):
    fork = project.record("print(ask('hello', 'gpt-4o'))").fork(1, prompt="bye")
    arrived = hang(project)
    project.stage.before_answering.append(lambda handler, hit: handler.reply({}, 500))
    page.goto(view().url.replace("/?", f"/runs/{fork.id}/rerun?"))
    page.get_by_label("Budget").fill("5")
    page.get_by_role("button", name="Rerun").click()
    assert arrived.wait(60)
    page.get_by_role("button", name="Stop").click()
    for then in ("Stopped.*See|See.*Stopped", "The rerun failed.*500"):
        expect(page.locator("main")).to_contain_text(re.compile(then, re.S), timeout=60_000)
        page.get_by_text("Try again").click()
        expect(page.get_by_label("Budget")).to_have_value("5.0")
        page.get_by_role("button", name="Rerun").click()
    expect(page.locator(".pair.head .tag.good")).to_have_count(2, timeout=60_000)
    assert len(project.stage.hits) == 3


def test_a_rerun_that_hangs_ends_with_the_viewer(project, view):
    fork, arrived, viewer = project.record("ask('hello')").fork(1, prompt="bye"), hang(project), view()
    viewer.request(f"/runs/{fork.id}/rerun", {})
    assert arrived.wait(60)
    viewer.process.terminate()
    assert viewer.process.wait(60) == 0 and project.repo.get().rerun_of == fork.id


def test_the_confirmation_shows_each_agent_that_an_edit_reaches(project, view):
    project.record("""
        for model, role in [("large", "lead"), ("small", "clerk"), ("large", "lead")]:
            ask("", model, messages=[{"role": "system", "content": f"You are the {role}."}])
    """)
    confirmation = rerun_after(view(), "/runs/HEAD/fork/1", {"system": "You are the chief.", "model": "other"})
    assert sorted(re.findall("<del>(.*?)</del>", confirmation)) == ["clerk", "large", "lead", "small"]
    assert "System prompt of step 2" in confirmation and "whichever agent" in confirmation
    sent = [(hit.json["model"], hit.json["messages"][0]["content"]) for hit in project.stage.hits]
    assert sent == [("other", "You are the chief.")] * 3
