"""Each experiment, from its command to its page and its file."""

import re

import pytest
from playwright.sync_api import expect

import tine
from tests.viewer.shop import STALE


@pytest.fixture
def visits(project, view, page):
    """Runs an experiment, and visits its page in the viewer and then its file."""

    def run(*words, code=1):
        project.tine(*words, "--html", "page.html", code=code)
        page.goto(view().url)
        page.keyboard.type("m" if words[0] == "monitor" else "e")
        if words[0] != "monitor":
            page.locator("tbody a[href^='/experiments']").first.click()
        yield page
        page.goto((project / "page.html").as_uri())
        assert page.locator("a[href^='/']").count() == 0
        yield page

    return run


def test_gate_and_eval_link_to_their_diffs(project, support, visits):
    tine.promote(support, "golden", name="kettle")
    for page in visits("eval", "golden", "--at", 4, "--model", "stern"):
        expect(page.locator("h1")).to_have_text("Eval Failed: 1 outcome-flip")
        expect(page.locator("#settings dd")).to_contain_text(["model stern", "1 run", "outcome"])
        page.get_by_role("link", name="Diff").click()
        expect(page.locator("ins:visible").first).to_have_text("stern")
    project.edit("courteous", "curt")
    (project / "golden/broken.tine").write_text("no run")
    for page in visits("gate", "golden"):
        expect(page.locator("tbody .tag")).to_have_text(["error", "diverged"])
        page.get_by_role("link", name="Diff").click()
        expect(page.locator("del:visible, ins:visible")).to_have_text(["courteous", "curt"])
    for page in visits("accept", "golden/kettle.tine", "--stub", 'payments={"nonce": "n"}', code=0):
        expect(page.locator("h1")).to_have_text("Accept Replaced 1 file")


def test_ab_has_intervals(project, support, visits):
    other = project.record()
    for page in visits("ab", support.id, other.id, "--at", 4, "--a", "stern", "--b", "gpt-4o", code=0):
        expect(page.locator("h1")).to_have_text("A/B Not enough trials")
        expect(page.locator(".measure").nth(1)).to_contain_text("1.00 (0.34 to 1.00)")
        assert page.locator(".interval.b line").first.get_attribute("x1").startswith("34.2")
        page.get_by_role("link", name="A against B").first.click()
        expect(page.locator("del:visible").first).to_have_text("stern")


def test_ab_has_the_whole_cost_and_shows_where_b_is_worse(shop, visits):
    refunded, shop.returns = shop.record(), STALE
    runs = refunded, shop.record()
    for page in visits("ab", *(run.id for run in runs), "--at", 5, "--a", "gpt-4o", "--b", "gpt-4o-mini", code=0):
        costs = (page.locator(".card", has_text=title).locator("b").first for title in ("a whole run", "Cost from"))
        whole, live = (float(cost.inner_text()) for cost in costs)
        assert whole - live == pytest.approx(refunded.step(2).cost, abs=2e-5) and whole > live
        expect(page.locator(".cases tbody tr:visible")).to_have_count(2)
        page.get_by_label("Only where B is worse").check()
        expect(page.locator(".cases tr:visible .tag")).to_have_text(["1.00", "0.00"])


def test_a_gate_in_a_fresh_checkout_shows_answers_and_links_both_ways(project, move_elsewhere, visits):
    for word in ("tea", "milk"):
        tine.promote(project.record("ask(sys.argv[1]); print('Some', sys.argv[1])", word), "golden", name=word)
    move_elsewhere()
    project.edit("print('Some',", "print('No' if sys.argv[1] == 'tea' else 'Some',")
    for page in visits("gate", "golden", "--trust", "--forbid", "diverged", code=0):
        cells = page.locator(".cases td:nth-child(3)")
        expect(cells).to_contain_text(["the same", "No tea"])
        expect(page.locator(".cases td:nth-child(1) .preview")).to_have_text(["milk", "tea"])
        expect(page.locator(".cases td:nth-child(2) .preview")).to_have_text([re.compile(r"\w")] * 2)
        if page.url.startswith("http"):
            gate = page.url
            page.get_by_role("link", name="golden/tea.tine").click()
            page.get_by_role("link", name=re.compile("^gate ")).click()
            expect(page).to_have_url(gate)


def test_fuzz_has_its_distribution(project, support, visits):
    (project / "prompts.txt").write_text("Hello\nGood day\nThere are no returns\n")
    for page in visits("fuzz", "--at", 1, "--variants", "prompts.txt", "--no-shrink"):
        expect(page.locator("h1")).to_contain_text("1 of 3 variants at step 1")
        expect(page.locator(".shares tr")).to_contain_text([re.compile(r"as recorded\s+2 · 67%"), "1 · 33%"])
        expect(page.locator(".cases tbody tr")).to_have_count(3)
        page.get_by_label("Only flips").check()
        expect(page.locator(".cases tbody tr:visible")).to_contain_text(["There are no returns"])


def test_matrix_is_a_heat_map(support, visits):
    for page in visits("matrix", "--at", 4, "--vary", "seed=1,2", "--vary", "model=kind,stern", "--trials", 1, code=0):
        expect(page.locator(".heat b")).to_have_text(["0%", "100%", "0%", "100%", "0%"])
        colours = [cell.evaluate("e => getComputedStyle(e).backgroundColor") for cell in page.locator(".heat").all()]
        assert colours[0] == colours[2] != colours[1] == colours[3]
        page.get_by_label("Only flips").check()
        expect(page.locator(".cases tbody tr:visible")).to_have_text([re.compile("model stern")] * 2)


def test_blame_marks_the_timeline(shop, visits):
    good, shop.returns = shop.record(), STALE
    bad = shop.record()
    for page in visits("blame", bad.id, "--good", good.id, "--trials", 6, "--assert", '"refund" in tools'):
        expect(page.locator("h1")).to_have_text("Blame The cause is step 4, search_policies")
        expect(page.locator(".step.bad-mark")).to_contain_text("returns.md @ v9")
        expect(page.locator(".seen pre")).to_contain_text(["final sale", "refunded in full"])


def test_the_monitor_has_a_history(project, shop, view, visits):
    check = "monitor", shop.record().id, "--once", "--at", 5, "--repeats", 0
    shop.strict.add("gpt-4o")
    for page in visits(*check):
        expect(page.locator("h1")).to_have_text("Monitor 1 open alert")
    shop.strict.clear()
    for page in visits(*check, code=0):
        expect(page.locator(".trials a")).to_have_class(["bad", "good"])
        expect(page.locator("main")).to_contain_text(re.compile("No open alert.*flip, cleared.*became declined", re.S))


def test_a_broken_document_hides_no_other(project, support, view):
    project.tine("gate", "HEAD")
    (project / ".tine/experiments").mkdir()
    for n, text in enumerate(["{", "[]", '{"experiment": "ab"}']):
        (project / f".tine/experiments/20260101T00000000000{n}-ab.json").write_text(text)
    viewer = view()
    page = viewer.get("/experiments")
    assert page.count("cannot be read") == 3 and "Passed: 1 identical" in page
    assert viewer.request("/experiments/20260101T000000000002-ab").status == 404


def test_a_file_that_cannot_be_written_costs_nothing(project, support):
    assert "cannot write" in project.tine("eval", "HEAD", "--fresh", "--html", "no/page.html", code=2).stderr
    assert project.stage.hits == []


def test_long_prompts_are_told_apart_by_where_they_differ(project, support, visits):
    for tone in ("warm", "curt"):
        (project / tone).write_text("Check each order with care.\n" * 30 + f"Be {tone}.")
    endings = [re.compile(r"…[^…]*Be warm\."), re.compile(r"…[^…]*Be curt\.")]
    ab = "ab", support.id, "--at", 4, "--a", "system=@warm", "--b", "system=@curt"
    matrix = "matrix", support.id, "--at", 4, "--vary", "system=@warm,@curt", "--trials", 1
    for words, named in [(ab, ".tile b"), (matrix, ".map th")]:
        printed = project.tine(*words).stdout
        assert all(ending.search(printed) for ending in endings)
        for page in visits(*words, code=0):
            expect(page.locator(named)).to_contain_text(endings)
            expect(page.locator("#settings :is(del, ins, .tag)")).to_contain_text(["warm", "curt"])
            page.get_by_text("The values in full").click()
            assert page.locator("#settings details").inner_text().count("with care.\n") == 60
