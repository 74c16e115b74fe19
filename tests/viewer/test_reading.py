import re

import pytest
from playwright.sync_api import expect

import tine
from tests.project import CORPUS, needs
from tine.providers.streaming import sse
from tine.report.viewer.steps import StepReader
from tine.report.viewer.tools import failed_calls
from tine.report.viewer.transcript import passages

PIXEL = "data:image/png;base64,iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mP8z8DwHwAFBQIAX8jx0gAAAABJRU5ErkJggg=="
PATCH = "--- a/tax.py\r\n+++ b/tax.py\r\n@@ -1 +1 @@\r\n-rate = 1\r\n+rate = 2\r\n"
ANSWER = """## Done

| File | Lines |
| :-- | --: |
| `tax.py` | **1** |

```python
def rate(): return "<b>2</b>"
```
<script>alert(1)</script> ![x](http://127.0.0.1:1/x.png) [y](javascript:alert(1)) &#x202e;
"""
SEARCH = {"type": "server_tool_use", "id": "s1", "name": "web_search", "input": {"query": "tax rate"}}
FOUND = {"type": "web_search_tool_result", "tool_use_id": "s1", "content": [{"title": "Rates of 2026"}]}
CALLS = [
    {"type": "tool_use", "id": "t1", "name": "edit", "input": {"old": "  x", "new": "      x"}},
    {"type": "tool_use", "id": "t2", "name": "apply", "input": {"patch": PATCH}},
]
CODER = f"""
image = {{"type": "image", "source": {{"type": "base64", "media_type": "image/png", "data": {PIXEL[22:]!r}}}}}
messages = [{{"role": "user", "content": [{{"type": "text", "text": "Mend the tax"}}, image]}}]
def turn():
    body = {{"model": "claude-sonnet-4-5", "max_tokens": 9, "messages": messages}}
    messages.append({{"role": "assistant", "content": json.loads(post("/v1/messages", body))["content"]}})
turn()
messages.append({{"role": "user", "content": [
    {{"type": "tool_result", "tool_use_id": "t1", "content": "No such line", "is_error": True}},
    {{"type": "tool_result", "tool_use_id": "t2", "content": {PATCH!r}}},
]}})
get("/status")
turn()
"""


@pytest.fixture
def coder(project):
    def answer(handler, hit):
        content = [SEARCH, FOUND, *CALLS] if len(hit.json["messages"]) == 1 else [{"type": "text", "text": ANSWER}]
        usage = {"input_tokens": 10, "output_tokens": 5, "cache_read_input_tokens": 1200}
        handler.reply({"type": "message", "role": "assistant", "content": content, "usage": usage})

    project.stage.routes["/v1/messages"] = answer
    return project.record(CODER)


@pytest.mark.parametrize("served", [True, False])
def test_a_transcript_is_rendered_exact_and_inert(project, coder, view, page, served):
    (project / "run.html").write_text(tine.html(coder))
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    page.goto(view().url.replace("/?", "/runs/HEAD?") if served else (project / "run.html").as_uri())
    assert [" ".join(text.split()) for text in page.locator(".aside").all_inner_texts()] == [
        "↳ web_search run by the provider",
        "↳ edit undeclared tool error",
        "↳ apply undeclared tool",
    ]
    page.keyboard.press("a")
    told = page.locator(".transcript")
    assert told.locator(".rendered td strong").inner_text() == "1" and told.locator(".hl-k").first.inner_text() == "def"
    roles = told.locator(".message").evaluate_all("all => all.map(each => each.dataset.role)")
    assert roles == ["user", "assistant", "tool", "tool", "assistant"]
    text = told.inner_text()
    for part in ('"new": "      x"', "tax rate", "1,200 cached", "Routine: http", "<script>", "&#x202e;"):
        assert part in text
    assert "\\r" not in text and told.locator(".hl-gi").all_inner_texts() == ["+++ b/tax.py", "+rate = 2"] * 2
    assert "No such line" in told.locator(".message.failed").inner_text()
    assert told.locator(".rendered :is(a, img, script, b)").count() == 0
    assert told.locator("img").evaluate("image => image.naturalWidth") == 1
    for message, exact in [(3, PATCH), (4, ANSWER)]:
        told.locator(".message").nth(message).get_by_text("Copy").click()
        told.locator(".message").nth(message).get_by_text("Copied").wait_for()
        assert page.evaluate("navigator.clipboard.readText()") == exact


def test_a_tapped_step_comes_into_view_on_a_phone(coder, view, page):
    page.set_viewport_size({"width": 390, "height": 700})
    page.goto(view().url.replace("/?", "/runs/HEAD?"))
    page.locator('.step[data-at="3"]').click()
    assert page.locator("#pane").bounding_box()["y"] < 350
    assert page.evaluate("document.documentElement.scrollWidth") == 390


def test_a_session_tells_each_message_once(project, view, page):
    project.write("""
        turns = []
        for n in range(int(sys.argv[1])):
            turns += [{"role": "user", "content": f"question {n}"}, {"role": "assistant", "content": f"reply {n}"}]
        ask("", messages=turns[:-1])
    """)
    project.stage.routes["/v1/chat/completions"] = lambda handler, hit: handler.reply(
        {"choices": [{"message": {"role": "assistant", "content": f"reply {len(hit.json['messages']) // 2}"}}]}
    )
    for n in "12":
        project.record(None, n, session="chat/17")
    project.record(None, "3", session="other")
    page.goto(view().url.replace("/?", f"/runs/{project.repo.log()[1].id}?"))
    expect(page.locator(".heading p .tag")).to_contain_text(["session chat/17"])
    page.get_by_role("link", name="Session", exact=True).click()
    project.tine("show", "--session", "chat/17", "--html", "chat.html")
    for url in (page.url, (project / "chat.html").as_uri()):
        page.goto(url)
        expect(page.locator(".text")).to_have_text(["question 0", "reply 0", "question 1", "reply 1"])
        expect(page.locator(".step small")).to_have_text(["model reply 0", "model reply 1"])


def test_a_long_transcript_loads_in_parts_and_folds_other_agents(project, view):
    project.record("""
        import threading
        turns = []
        for n in range(32):
            turns.append({"role": "user", "content": f"question {n}"})
            turns.append({"role": "assistant", "content": ask("", messages=turns)})
        helper = threading.Thread(target=ask, args=["look it up"])
        helper.start(); helper.join()
    """)
    viewer = view()
    first = viewer.get("/runs/HEAD/steps/transcript")
    rest = viewer.get(re.search(r'data-load="([^"]*start=31)"', first)[1])
    assert re.findall(r'data-role="(\w+)', first + rest) == ["user", "assistant"] * 33
    assert "look it up" in rest.partition("Another agent")[2] and "data-load" not in rest


@pytest.mark.parametrize("window", [0, -14])
def test_long_requests_tell_each_message_once_though_only_their_ends_are_read(project, window):
    code = """
        turns = []
        for n in range(24):
            turns.append({"role": "user", "content": f"question {n} " + "x" * 60_000})
            system = {"role": "system", "content": f"time {n}"}
            turns.append({"role": "assistant", "content": ask("", messages=[system, *turns[int(sys.argv[1]):]])})
    """
    run = project.record(code, str(window))
    told = [detail.new for passage in passages(run) for _, detail in passage.entries]
    assert [[message.text.strip("x ") for message in new] for new in told] == [
        [f"time {n}", f"question {n}"] for n in range(24)
    ]
    assert window or len(StepReader(run).detail(24).contents.messages) < 10


def test_a_step_on_one_side_of_a_diff_opens_in_full(project, view, page):
    project.write("ask('hello')\nif sys.argv[1:]: ask('word ' * 100 + 'the very end')")
    a, b = project.record(), project.record(None, "more")
    (project / "diff.html").write_text(tine.html(tine.diff(a, b)))
    for url in ((project / "diff.html").as_uri(), view().url.replace("/?", f"/compare?a={a.id}&b={b.id}&")):
        page.goto(url)
        page.get_by_text("The step in full").click()
        assert page.locator('.added [data-role="user"] .text').inner_text().endswith("the very end")


def test_errors_and_the_provider_s_tools_are_marked_all_through_a_long_run(project, view, page):
    def answer(handler, hit):
        n = len(hit.json["messages"]) // 2 + 1
        calls = [{"type": "tool_use", "id": f"{name}{n % 150}", "name": name, "input": {}} for name in ("cat", "ls")]
        handler.reply({"content": [SEARCH, FOUND] * (n == 205) + calls})

    project.stage.routes["/v1/messages"] = answer
    run = project.record("""
        turns = [{"role": "user", "content": "Go"}]
        for n in range(1, 211):
            said = json.loads(post("/v1/messages", {"model": "m", "messages": turns}))["content"]
            results = [{"type": "tool_result", "tool_use_id": call["id"], "content": "x", "is_error": call["name"] == "ls" and n in (70, 204)} for call in said[-2:]]
            turns += [{"role": "assistant", "content": said}, {"role": "user", "content": results}]
    """)
    assert sorted(failed_calls(run, run.steps)) == [(70, 1), (204, 1)]
    page.goto(view().url.replace("/?", "/runs/HEAD/steps/204?"))
    expect(page.locator(".aside:has(.bad)")).to_have_text(re.compile("ls undeclared.*error"))
    expect(page.locator(".aside:has(.bad)")).to_have_attribute("data-at", "204")
    expect(page.locator(".aside", has_text="web_search")).to_have_attribute("data-at", "205")


def test_an_answer_streamed_in_pieces_of_words_reads_as_one(project, view, page):
    def answer(handler, hit):
        deltas = [{"reasoning_content": "Let me th"}, {"reasoning_content": "ink."}]
        deltas += [{"content": ANSWER[at : at + 3]} for at in range(0, len(ANSWER), 3)]
        usage = {"prompt_tokens": 9, "completion_tokens": 900, "completion_tokens_details": {"reasoning_tokens": 850}}
        events = [*({"choices": [{"delta": delta}]} for delta in deltas), {"choices": [], "usage": usage}]
        handler.stream(sse([event]) for event in events)

    project.stage.routes["/v1/chat/completions"] = answer
    project.record("""
        text = "Read " + "all of this. " * 20_000 + "The end."
        post("/v1/chat/completions", {"model": "m", "stream": True, "messages": [{"role": "user", "content": text}]})
    """)
    page.goto(view().url.replace("/?", "/runs/HEAD?"))
    for where in (".tiles", "#pane .dots"):
        expect(page.locator(where)).to_contain_text("850 reasoning")
    expect(page.locator(".rendered td")).to_have_text(["tax.py", "1"])
    page.get_by_text("Reasoning", exact=True).click()
    expect(page.get_by_text("Let me think.")).to_be_visible()
    prompt = page.locator('[data-role="user"]')
    expect(prompt.locator("pre:visible")).to_have_text(re.compile(r"^Read all.*….*The end\.$", re.S))
    prompt.get_by_text("All 260,013 characters").click()
    assert len(prompt.locator("[data-exact]:visible").text_content()) == 260_013


def test_half_a_character_in_a_prompt_leaves_the_title(project):
    assert project.record(r"ask('Smile \ud83d')").title == "Smile \ufffd"


def test_public_files_are_read_in_a_browser(project, view, page):
    needs(CORPUS.exists(), "there is no corpus")
    viewer, samples = view(), CORPUS.with_name("samples")
    page.goto(viewer.url)
    page.set_viewport_size({"width": 390, "height": 700})
    for file, where, text in [
        (CORPUS / "trajectories/swe-agent/marshmallow-1867-function-calling.traj", ".hl-gi", "round"),
        (CORPUS / "cassettes/pydantic-ai/anthropic_code_execution_files.yaml", ".call", "import csv"),
        (CORPUS / "cassettes/pydantic-ai/anthropic_advisor_tool_stream.yaml", ".dots", "47 reasoning"),
        (CORPUS / "cassettes/otel-contrib/async_chat_completion_404.yaml", "h1 .bad", "failed"),
        (samples / "cohere-tools.yaml", ".aside", "undeclared tool"),
        (samples / "gemini-cli-session.json", ".step .bad", "failed"),
    ]:
        [run] = project.repo.import_files(file).runs
        page.goto(f"{viewer.origin}/runs/{run.id}/steps/transcript")
        expect(page.locator(where, has_text=text).first).to_be_visible()
        assert "\\r" not in page.locator("#pane").inner_text(), file
        assert page.evaluate(
            "[...document.querySelectorAll('html, .top nav')].every(e => e.scrollWidth <= e.clientWidth)"
        )


def test_a_comparison_shows_both_images(project):
    project.write("ask([{'type': 'image_url', 'image_url': {'url': sys.argv[1]}}])")
    urls = [PIXEL, PIXEL.replace("z8Dw", "z8Ew")]
    html = tine.html(tine.diff(*(project.record(None, url) for url in urls)))
    assert re.findall('<img src="(.*?)"', html) == urls and "messages[0].images[0]" in html


def test_deeply_nested_content_has_a_page(project):
    run = project.record(r"""
        for text in ("> " * 3000 + "x", "- " * 3000 + "x", "[" * 800 + '"a\\nb"' + "]" * 800):
            ask(text)
    """)
    assert tine.html(run).count('<div class="message" data-role="user"') == 2 * 3  # in the transcript and at each step


@pytest.mark.parametrize("framework", ["pydantic-ai", "openai-agents", "langgraph"])
def test_one_agent_of_a_framework_is_one_conversation_with_each_call_once(project, framework):
    """Pydantic AI asks in a new task each time, and the Responses API takes each tool call back as a message."""
    run = project.record_agent("frameworks.py", framework)
    transcript = tine.html(run).partition('class="transcript"')[2].partition('id="step-start"')[0]
    assert re.findall('class="call"><b>(.*?)<', transcript) == ["find_order", "read_policy", "pay_back"]
    assert "Another agent" not in transcript
    assert "agent" not in [passage.kind for passage in passages(run, start=len(run))]


def test_an_agent_that_changes_threads_is_one_fold_with_its_prompt_as_the_title(project):
    run = project.record("""
        import threading
        turns = [{"role": "system", "content": "You are the clerk."}]
        def turn():
            turns.append({"role": "user", "content": "go on"})
            turns.append({"role": "assistant", "content": ask("", messages=turns)})
        ask("hello")
        for _ in range(2):
            helper = threading.Thread(target=turn)
            helper.start(); helper.join()
    """)
    found = [(each.kind, each.opening, len(each.entries)) for each in passages(run)]
    assert found == [("told", "hello", 1), ("agent", "You are the clerk.", 2)]
