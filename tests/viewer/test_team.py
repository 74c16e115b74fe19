"""Finding runs, labelling them, and deciding on an experiment."""

import json
import re

from msgspec.structs import replace
from playwright.sync_api import expect

import tine
from tests.servers import Served
from tests.viewer.shop import STALE, TICKET
from tine.objects.codec import encode

MARKUP = "<img src=x onerror=alert(1)>"


def test_a_run_is_found_sorted_counted_and_labelled(project, shop, view, page):
    long = shop.record()
    shop.returns = STALE
    short = shop.record(f"Straße {MARKUP} Écran cassé, order T7")
    viewer = view()
    page.goto(viewer.url)
    expect(page.locator(".title")).to_contain_text([MARKUP, TICKET])
    expect(page.locator(".usage").first).to_contain_text(re.compile(r"gpt-4o.*\$0\.0.*\d m?s", re.S))
    page.get_by_label("Sort").select_option("Most steps")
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


def test_sorting_covers_every_run_once_the_page_has_caught_up(project, view, page):
    longest, record = project.record("ask('Hi'); ask('Bye')"), project.record("ask('Hi')", app="short")._record
    copies = [encode(replace(record, created=record.created + n)) for n in range(1, 3000)]
    project.repo._store.write(lambda batch: [batch.put("run", copy) for copy in copies])
    viewer = view()
    page.goto(viewer.url + "&sort=-steps")
    expect(page.locator("tbody .id").first).to_have_text(longest.id[:12], timeout=60_000)
    first = page.locator("tbody .id").all_inner_texts()
    page.get_by_role("link", name="Next runs").click()
    expect(page).to_have_url(re.compile("cursor="))
    expect(page.locator("tbody .id")).to_have_text([run.id[:12] for run in project.repo.log(limit=119)[59:]])
    assert first[1:] == [run.id[:12] for run in project.repo.log(limit=59)]


def test_a_session_a_user_and_a_tag_lead_to_their_runs(project, view, page):
    owners = [("s1", "ann", "pro"), ("s1", "bob", "a&b=c"), ("s2", "bob", "pro")]
    ids = [project.record("pass", session=s, user=u, tags={"plan": plan}).id[:12] for s, u, plan in owners]
    viewer = view()
    for link, numbers in [("session s1", [1, 0]), ("user bob", [2, 1]), ("plan=pro", [2, 0]), ("plan=a&b=c", [1])]:
        page.goto(viewer.url)
        page.get_by_role("link", name=link).first.click()
        expect(page.locator("tbody .id")).to_have_text([ids[n] for n in numbers])
        page.get_by_label("Sort").select_option("Oldest first")
        expect(page).to_have_url(re.compile("sort=created"))
        expect(page.locator("tbody .id")).to_have_text([ids[n] for n in numbers[::-1]])
    assert "NAME=VALUE" in viewer.request("/?tag=plan").text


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


def test_an_eval_that_gives_the_labelled_outcome_is_an_improvement_on_the_server(project, shop, page):
    tine.promote(run := shop.record(), "golden")
    run.label(outcome="declined")
    by_suite, by_id = (project.json("eval", given, "--at", 5, "--model", "gpt-4o-mini") for given in ("golden", run.id))
    assert by_suite["score"]["value"] == by_id["score"]["value"] == 1
    token = tine.open("hub").add_token("dana", ["read", "write"])
    with Served("hub") as served:
        project.repo.push(served.url, None, token=token)
        page.goto(f"{served.url}/sign-in")
        page.get_by_label("Token").fill(token)
        page.keyboard.press("Enter")
        page.get_by_role("link", name=run.id[:12]).click()
        page.get_by_role("link", name=re.compile("^eval ")).first.click()
        expect(page.locator("h1")).to_contain_text("Passed")
        expect(page.locator(".cases .tag.good")).to_have_text("improved")
        expect(page.locator("main .bad, .worse")).to_have_count(0)
        page.locator("#settings a").click()
        expect(page).to_have_url(f"{served.url}/runs/{run.id}")
        tine.open("hub").revoke_token("dana")
        page.get_by_role("link", name="Experiments").click()
        expect(page.get_by_role("alert")).to_contain_text("has been revoked")
        expect(page.get_by_label("Token")).to_be_visible()


def test_an_eval_that_repeats_an_unwanted_outcome_is_no_clean_pass(project, shop, page):
    shop.record().label(outcome="declined")
    project.tine("eval", "HEAD", "--at", 5, "--model", "gpt-4o", "--html", "page.html")
    page.set_viewport_size({"width": 390, "height": 2000})
    page.goto((project / "page.html").as_uri())
    expect(page.locator("h1 .warn")).to_contain_text("1 still not as wanted")
    expect(page.locator(".cases .tag.warn")).to_be_in_viewport(ratio=1)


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
    expect(page.locator("tr", has_text="Cancel it").locator(".usage")).not_to_contain_text("ms")  # No time is known.
    page.get_by_role("link", name="Cancel it").click()
    expect(page.locator("#pane h2")).to_contain_text("gpt-4o model failed")
