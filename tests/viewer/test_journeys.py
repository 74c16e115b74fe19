"""What people do with the viewer, in a real browser."""

import re

from playwright.sync_api import expect

import tine
from tests.servers import Served
from tests.viewer.shop import TICKET

HOSTILE = "</pre></textarea></title>\"'><img src=x onerror=alert(1)><script>alert(2)</script>{{ 7*7 }}\u202e"


def test_find_a_run_and_read_it_by_keyboard(shop, view, page):
    run = shop.record()
    fraud = shop.record("Order T31 never came. Refund 129 dollars now!")
    rerun = run.fork(5, model="gpt-4o-mini").rerun()
    viewer = view()
    page.goto(viewer.url)
    expect(page).to_have_url(f"{viewer.origin}/")
    expect(page.locator("tbody .id")).to_have_text([each.id[:12] for each in (run, rerun, fraud)])
    expect(page.locator("tr:has(.twig)")).to_contain_text("rerun at step 5 model gpt-4o-mini")
    page.keyboard.type("/never came\n")
    expect(page.locator("tbody .id")).to_have_text([fraud.id[:12]])
    page.keyboard.type("j\n")
    expect(page.locator(".tiles")).to_contain_text("Intact")
    expect(page.locator(".step.blocked")).to_contain_text("The account is flagged for fraud.")
    assert len({node.get_attribute("x") for node in page.locator(".graph rect").all()[1:4]}) == 3  # parallel calls

    pane = page.locator("#pane")
    page.keyboard.type("jj")
    expect(pane.locator("tbody tr")).to_have_text(["returns.mdv14", "warranty.mdv3"])
    page.keyboard.type("j")
    expect(page).to_have_url(f"{viewer.origin}/runs/{fraud.id}/steps/5")
    expect(pane).to_contain_text("New since step 2")
    expect(pane).to_contain_text("Copper kettle")
    expect(pane).not_to_contain_text("kitchenware")
    pane.get_by_text("The whole conversation").click()
    expect(pane).to_contain_text("kitchenware")
    page.keyboard.type("b")
    expect(pane.locator(".raw").first).to_have_text(fraud.step(5).contents().input.decode())
    page.locator(".step[data-kind=state]").last.click()
    expect(pane.locator("ins")).to_have_text("closed")
    page.go_back()
    expect(pane).to_contain_text("New since step 2")

    light = page.evaluate("getComputedStyle(document.body).backgroundColor")
    page.keyboard.type("t")
    page.reload()
    expect(page.locator("body")).not_to_have_css("background-color", light)
    expect(pane).to_contain_text("New since step 2")
    page.keyboard.type("r")
    expect(page.locator("#compare")).to_be_disabled()
    page.keyboard.type("jxjxc")
    expect(page.locator("h1")).to_have_text("The runs differ from step 5")
    expect(page.locator(".same")).not_to_have_attribute("open", "")
    expect(page.get_by_text("First difference")).to_be_in_viewport()


def test_fork_here_shows_progress_and_ends_on_the_comparison(project, shop, view, page):
    run, stage = shop.record(), project.stage

    def last_answer_waits(handler, hit):
        if b"receipt" in hit.body:
            stage.released.wait(60)
        shop.answer(handler, hit)

    stage.routes["/v1/chat/completions"] = last_answer_waits
    page.goto(view().url.replace("/?", f"/runs/{run.id}/steps/5?"))
    page.keyboard.type("f")
    page.get_by_label("System prompt").fill("Be brief.\n@Be kind.")
    page.get_by_role("button", name="Fork").click()
    expect(page.locator(".plan")).to_contain_text(re.compile("4 steps from the record.*2 such calls.*pay and", re.S))
    assert stage.hits == []
    page.get_by_role("button", name="Rerun").click()
    expect(page.locator("#progress .line", has_text="pay")).to_contain_text("simulated", timeout=60_000)
    stage.released.set()
    expect(page.locator("h1")).to_have_text("The runs differ from step 5", timeout=60_000)
    expect(page.locator("ins").first).to_contain_text("Be brief")
    rerun = project.repo.get()
    assert [(edit.op, edit.value) for edit in rerun.edits] == [("system", "Be brief.\n@Be kind.")]
    assert (rerun.parent, len(stage.seen("model")), stage.seen("effect")) == (run.id, 2, [])


def test_a_strangers_file_replays_only_with_consent(project, support, move_elsewhere, view, page):
    support.save("run.tine")
    move_elsewhere()
    (project / ".tine").mkdir()
    viewer = view("run.tine")
    assert viewer.request(f"/runs/{support.id}/replay", {}).status == 409

    def replay():
        page.goto(viewer.url)
        page.get_by_text("replay offline").click()
        expect(page.locator(".consent")).to_contain_text("agent.py")
        page.get_by_label("I trust it").check()
        page.get_by_role("button", name="Replay").click()

    replay()
    expect(page.locator(".banner.good")).to_contain_text("Exact", timeout=60_000)
    project.edit("courteous", "curt")
    replay()
    expect(page.locator(".banner.bad")).to_contain_text("Diverged at step 1", timeout=60_000)
    expect(page.locator("del, ins")).to_have_text(["courteous", "curt"])
    page.goto(viewer.url)
    expect(page.locator(".tiles")).to_contain_text("Diverged")
    assert project.stage.hits == [] and list((project / ".tine").iterdir()) == []


def test_a_divergence_shows_the_lines_that_changed(project, view, page):
    run = project.record("ask('<b>one</b>')", keep_code=True)
    project.edit("one", "three")
    page.goto(view().url)
    page.goto(page.url.split("?")[0].rstrip("/") + f"/runs/{run.id}")
    page.get_by_role("button", name="Replay").first.click()
    expect(page.locator("pre del").last).to_have_text("-ask('<b>one</b>')", timeout=60_000)
    expect(page.locator("pre ins").last).to_have_text("+ask('<b>three</b>')")
    page.get_by_text("The recorded step in full").click()
    expect(page.locator('[data-role="user"] .text')).to_have_text("<b>one</b>")


def test_recorded_markup_stays_text(project, view, page):
    code = "import tine; text = sys.argv[1]; ask(text, text); tine.state(text, {text: text}); tine.outcome(text); print(text); raise ValueError(text)"
    run = project.record(code, HOSTILE, exit_code=1, app=HOSTILE[:40])
    rerun = run.fork(1, prompt=HOSTILE + "!").rerun()
    project.tine("show", run.id, "--html", "run.html")
    project.tine("diff", run.id, rerun.id, "--html", "diff.html", code=1)
    project.tine("eval", run.id, "--prompt", HOSTILE + "!", "--html", "eval.html")
    viewer = view()
    page.goto(viewer.url)
    paths = ["/", f"/compare?a={run.id}&b=HEAD", f"/runs/{run.id}/fork/1", f"/runs/{rerun.rerun_of}/rerun"]
    paths += [f"/runs/{run.id}/steps/{at}" for at in ("start", 1, 2, "end")]
    for url in [*(viewer.origin + path for path in paths), *(file.as_uri() for file in project.folder.glob("*.html"))]:
        page.goto(url)
        text = page.locator("main").text_content()
        assert "<img src=x" in text and "\u202e" not in text and page.locator("img, body script").count() == 0, url
    # And if markup ever did get in, the policy would not let it run.
    other = page.context.new_page()
    other.goto(viewer.origin)
    other.evaluate("() => document.body.append(Object.assign(document.createElement('script'), {text: 'ran = 1'}))")
    assert other.evaluate("() => 'ran' in window") is False


def test_a_file_needs_nothing_else(project, shop, page):
    run, requests = shop.record(), []
    project.tine("show", "--step", 4, "--html", "run.html")
    assert (project / "run.html").read_text() == tine.html(run, step=4)
    page.on("request", lambda request: requests.append(request.url))
    page.goto((project / "run.html").as_uri())
    shown = page.locator(".sheet:visible")
    expect(shown).to_contain_text("returns.md")
    page.keyboard.type("kkb")
    expect(shown).to_contain_text(TICKET)
    expect(shown.locator(".raw").first).to_be_visible()
    page.locator(".step", has_text="approval of refund").click()
    expect(shown).to_contain_text("The photo shows the leak.")
    page.reload()
    expect(page.locator(".step[aria-current]")).to_contain_text("approved by scripted supervisor")
    assert {url.partition("#")[0] for url in requests} == {(project / "run.html").as_uri()}


def test_a_team_signs_in_and_can_only_look(project, support, page):
    reader, writer = project.repo.add_token("reader", ["read"]), project.repo.add_token("writer", ["write"])
    with Served(".tine") as served:
        page.goto(link := f"{served.url}/runs/{support.id}/steps/4")
        for token, then in ((writer, "may not read"), (reader, "New since step 1")):
            page.get_by_label("Token").fill(token)
            page.keyboard.press("Enter")
            expect(page.locator("main")).to_contain_text(then)
        expect(page).to_have_url(link)
        expect(page.locator(".tiles")).to_contain_text("Intact")
        expect(page.locator("main")).not_to_contain_text(re.compile("Fork here|replay offline"))
        both = project.repo.add_token("both", ["read", "write"])
        for path in ("replay", "rerun", "fork/4"):
            assert served.request("POST", f"/runs/{support.id}/{path}", token=both)[0] == 404
        assert served.request("POST", "/api/sync/refs", {}, cookie=f"tine-{served.port}={both}")[0] == 401
        page.get_by_text("Sign out").click()
        expect(page.locator("h1")).to_have_text("Sign in")
