"""Finding runs, labelling them, and deciding on an experiment."""

import json
import re

from playwright.sync_api import expect

from tests.servers import Served
from tests.viewer.shop import STALE, TICKET

MARKUP = "<img src=x onerror=alert(1)>"


def test_a_run_is_found_sorted_counted_and_labelled(project, shop, view, page):
    long = shop.record()
    shop.returns = STALE
    short = shop.record(f"Straße {MARKUP} Écran cassé, order T7")
    viewer = view()
    page.goto(viewer.url)
    expect(page.locator(".title")).to_contain_text([MARKUP, TICKET])
    expect(page.locator(".usage").first).to_contain_text(re.compile(r"gpt-4o.*\$0\.0.*\d m?s", re.S))
    page.get_by_label("Sort").select_option("steps")
    expect(page.locator("tbody .id")).to_have_text([long.id[:12], short.id[:12]])
    for text, found, step in [("écran", "Écran", 2), ("WARRANTY COVERS", "warranty covers", 5)]:
        page.goto(f"{viewer.origin}/?text={text}")
        expect(page.locator("mark")).to_have_text(found)
        page.locator("mark").click()
        expect(page).to_have_url(f"{viewer.origin}/runs/{short.id}/steps/{step}")
    for key, value in [("outcome", MARKUP), ("disputed", "true")]:
        page.get_by_label("Key of a label").fill(key)
        page.get_by_label("Value of a label").fill(value)
        page.get_by_role("button", name="Label").click()
        expect(page.locator(".labels")).to_contain_text(f"{key}: {value}")
    assert project.repo.get(short.id).labels == {"outcome": MARKUP, "disputed": True}
    page.goto(viewer.origin)
    expect(page.locator(".about").first).to_contain_text("disputed: true")
    page.keyboard.type("o")
    expect(page.locator(".chart.runs title")).to_contain_text([": 2"])
    page.locator(".chart.runs rect").click()
    expect(page.locator("tbody .id")).to_have_count(2)
    assert viewer.request("/?sort=luck").status == viewer.request(f"/runs/{long.id}/labels", {"key": "a"}).status == 400


def test_a_label_on_the_server_needs_a_writer_on_its_own_page(project, support, page):
    reader, both = project.repo.add_token("reader", ["read"]), project.repo.add_token("both", ["read", "write"])
    with Served(".tine") as served:
        path = f"/runs/{support.id}/labels"
        for token, origin, status in [(reader, served.url, 403), (both, "null", 403), ("wrong", served.url, 401)]:
            assert served.request("POST", path, cookie=f"tine-{served.port}={token}", origin=origin)[0] == status
        for token, forms in [(reader, 0), (both, 1)]:
            page.context.clear_cookies()
            page.goto(f"{served.url}/runs/{support.id}")
            page.get_by_label("Token").fill(token)
            page.keyboard.press("Enter")
            expect(page.locator(".tiles")).to_be_visible()
            expect(page.locator("form.labels")).to_have_count(forms)
        page.get_by_label("Value of a label").fill("refunded")
        page.keyboard.press("Enter")
        expect(page.locator(".labels .tag")).to_have_text("outcome: refunded")
    assert project.repo.get(support.id).labels == {"outcome": "refunded"}


def test_an_eval_says_what_it_tested_and_shows_both_answers(project, shop, view, page):
    refunded, shop.returns = shop.record(), STALE
    words = refunded.id, shop.record().id, "--at", 5, "--model", "gpt-4o-mini", "--json"
    results = json.loads(project.tine("eval", *words, code=1).stdout)
    viewer = view()
    page.goto(viewer.url)
    page.goto(f"{viewer.origin}/experiments/{project.repo.experiments()[0].id}")
    expect(page.locator("#settings dd")).to_contain_text(["model gpt-4o-mini", "2 runs", "outcome"])
    expect(page.locator(".cases tbody tr:visible")).to_have_count(2)
    page.get_by_label("Only regressions").check()
    expect(page.locator(".preview:visible")).to_contain_text([TICKET, "on its way", "cannot refund"])
    expect(page.locator(".cases tbody tr:visible")).to_have_count(1)

    for row in results["results"]:  # The first release wrote a file, with no settings and fewer keys.
        for key in ("changes", "direction", "made_up", "scores", "unmet", "turns", "played", "of_dataset"):
            del row[key]
    (project / ".tine/experiments").mkdir()
    (project / ".tine/experiments/20260101T000000000000-eval.json").write_text(json.dumps(results))
    assert viewer.get("/experiments/20260101T000000000000-eval").count('class="worse"') == 1


def test_an_eval_that_gives_the_labelled_outcome_is_an_improvement(project, shop, page):
    run = shop.record()
    run.label(outcome="declined")
    project.tine("eval", run.id, "--at", 5, "--model", "gpt-4o-mini")
    token = project.repo.add_token("reader", ["read"])
    with Served(".tine") as served:
        page.goto(f"{served.url}/sign-in")
        page.get_by_label("Token").fill(token)
        page.keyboard.press("Enter")
        page.get_by_role("link", name=run.id[:12]).click()
        page.get_by_role("link", name=re.compile("^eval ")).click()
        expect(page.locator("h1")).to_contain_text("Passed")
        expect(page.locator(".cases .tag.good")).to_have_text("improved")
        expect(page.locator("main .bad, .worse")).to_have_count(0)
        page.locator("#settings a").click()
        expect(page).to_have_url(f"{served.url}/runs/{run.id}")


def test_undated_imports_can_be_told_apart(project, view, page):
    for question, status in [("Where is my order?", 200), ("Cancel it", 500)]:
        asked = json.dumps({"model": "gpt-4o", "messages": [{"role": "user", "content": question}]})
        said = json.dumps({"choices": [{"message": {"role": "assistant", "content": "Done."}}]})
        request = {"method": "POST", "uri": f"{project.stage.url}/v1/chat/completions", "headers": {}, "body": asked}
        response = {"status": {"code": status, "message": ""}, "headers": {}, "body": {"string": said}}
        cassette = {"version": 1, "interactions": [{"request": request, "response": response}]}
        (project / f"{status}.json").write_text(json.dumps(cassette))
        project.tine("import", f"{status}.json")
    page.goto(view().url)
    expect(page.locator("tr", has_text="Where is my order?")).to_contain_text("undated")
    expect(page.locator("tr", has_text="Cancel it").locator(".usage .bad")).to_have_text("1 error")
