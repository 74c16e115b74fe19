import re
import signal
import subprocess
import time

import pytest
from msgspec.structs import replace

import tine
from tests.project import CORPUS, needs
from tine.objects.codec import encode


def listed(viewer, query=""):
    return re.findall(r'name="run" value="(\w+)"', viewer.get(f"/?{query}"))


def stored(project):
    """LMDB notes each reader in its lock file, so that is left out."""
    files = (file for file in (project / ".tine").rglob("*") if file.is_file() and file.name != "lock.mdb")
    return {file: file.read_bytes() for file in files}


def crawled(viewer, *paths):
    pages, pending = {}, set(paths)
    while pending:
        path = pending.pop()
        pages[path] = viewer.get(path)
        pending |= {url.replace("&amp;", "&") for url in re.findall('(?:href|data-load)="(/[^"]*)"', pages[path])}
        pending -= pages.keys()
    return pages


def finished(viewer, started):
    while (response := viewer.request(started.getheader("location"))).status == 202:
        time.sleep(0.05)
    return response


def test_an_empty_store_says_what_to_do_and_stays_empty(project, view):
    viewer = view()
    for path, advice in [("/", "tine record"), ("/experiments", "tine gate"), ("/monitor", "tine monitor")]:
        assert advice in viewer.get(path)
    assert "list of runs" in viewer.request("/runs/abcdef").text
    assert "Clear the filters" in viewer.get("/?app=none")
    assert list((project / ".tine").iterdir()) == []


def test_the_guard(project, support, view):
    viewer, fork = view(), f"/runs/{support.id}/fork/4"
    for status, path, form, headers in [
        (401, "/", None, {"cookie": None}),
        (401, "/?token=%C3%A9", None, {"cookie": f"tine-{viewer.port}=wrong"}),
        (403, "/", None, {"host": f"rebound.example:{viewer.port}"}),
        (403, "/", None, {"host": "["}),
        (401, fork, {}, {"cookie": None}),
        (403, fork, {}, {"origin": None}),
        (403, fork, {}, {"origin": "null"}),
        (403, fork, {}, {"origin": "http://127.0.0.1:1"}),
        (404, "/runs/agent.py", None, {}),
        (400, f"/runs/{support.id}/steps/8", None, {}),
        (400, f"/runs/{support.id}/rerun", {}, {}),
        (400, "/?until=soon", None, {}),
        (400, "/compare?a=HEAD", None, {}),
        (404, "/experiments/..%2Fdata", None, {}),
    ]:
        response = viewer.request(path, form, **headers)
        assert (response.status, 'role="alert"' in response.text) == (status, True), (path, headers)
        assert viewer.token.encode() not in response.data
    assert project.repo.log() == [support]
    first = viewer.request(f"/?token={viewer.token}", cookie=None)
    assert first.status == 200 and "HttpOnly" in first.getheader("set-cookie")
    assert "unsafe" not in first.getheader("content-security-policy")


def test_no_get_changes_anything(project, support, view):
    fork, viewer = support.fork(4, model="stern"), view()
    project.write("get('/one'); os.kill(os.getppid(), 9)", "killed.py")  # which leaves a journal to be recovered
    assert subprocess.run(["tine", "record", "python", "killed.py"]).returncode == -signal.SIGKILL
    time.sleep(0.5)
    project.stage.hits, before, files = [], stored(project), project.files()
    indexed = "/?sort=-cost&text=kettle"
    starts = "/", indexed, f"/runs/{fork.id}/replay"
    pages, index = crawled(viewer, *starts), project / ".tine/index.sqlite"
    caught_up = stored(project)
    assert len(pages) > 50 and caught_up == before | {index: caught_up[index]}
    crawled(viewer, *starts)
    assert stored(project) == caught_up  # The index is written only to catch up.
    index.unlink()
    assert support.id in pages[indexed] and viewer.get(indexed) == pages[indexed]  # It holds nothing of its own.
    assert project.files() == files and project.stage.hits == []


def test_filters_and_paging(project, shop, view):
    run = shop.record()
    rerun = run.fork(5, model="gpt-4o-mini").rerun()
    old = [encode(replace(run._record, created=n + 10**15, app="old")) for n in range(70)]
    old = project.repo._store.write(lambda batch: [batch.put("run", record) for record in old])[::-1]
    viewer = view()
    for query in ("outcome=declined", "model=gpt-4o-mini", "text=COVERS+A+REPAIR&within=hour", "app=support"):
        assert listed(viewer, query) == [run.id, rerun.id], query
    assert 'class="context"' in viewer.get("/?outcome=declined") and 'class="context"' not in viewer.get("/?within=day")
    assert listed(viewer, "status=forked") == [run.id, rerun.rerun_of]
    assert listed(viewer, "until=2001-09-01") == listed(viewer, "status=failed") == []
    cursor = re.search(r"cursor=(\w+)", viewer.get("/?until=2001-09-20"))[1]
    assert listed(viewer, "until=2001-09-20") + listed(viewer, f"until=2001-09-20&cursor={cursor}") == old


def test_each_origin_has_its_look(project, shop, view):
    run = shop.record()
    rerun = run.fork(3, result={"days_since_delivery": 3}).rerun()
    viewer = view()
    looks = re.findall(r'class="step (\w+)', viewer.get(f"/runs/{rerun.id}"))
    assert (looks[1], looks[2], looks[4], looks[11]) == ("cached", "edited", "live", "simulated")
    assert viewer.request(f"/runs/{run.id}/steps/5/input").data == run.step(5).contents().input
    (project / "proof.json").write_bytes(viewer.request(f"/runs/{run.id}/steps/12/proof").data)
    assert project.json("verify", "proof.json")["disclosure"]["step"] == 12
    project.repo.erase(run, 4, reason="asked")
    page = viewer.get(f"/runs/{run.id}/steps/4")
    assert 'class="step erased' in page and "returns.md" not in page + tine.html(project.repo.get(run.id))
    assert viewer.request(f"/runs/{run.id}/steps/4/output").status == 410


def test_what_is_new_survives_a_clock_and_a_window(project, view):
    project.record("""
        for n in range(1, 5):
            turns = [{"role": "user", "content": f"question {k}"} for k in range(n)][-3:]
            ask("", messages=[{"role": "system", "content": f"time {n}"}, *turns])
    """)
    page = view().get("/runs/HEAD/steps/4/parts/pane")
    assert re.findall(r"(?:time|question) \d", page) == ["time 4", "question 3"] and "2 earlier messages" in page


def test_only_what_was_changed_becomes_an_edit(project, support, view):
    viewer = view()
    for n, form, edits in [
        (2, {"result": '{"lost": true}', "model": "gpt-4o"}, [("result", {"lost": True})]),
        (4, {"prompt": "@agent.py\r\nplease", "result": ""}, [("prompt", "@agent.py\nplease")]),
        (4, {"tool:read_policy#1": '"No returns"', "model": "x"}, [("tool-result", '"No returns"'), ("model", "x")]),
        (4, {"result": "No."}, [("result", "No.")]),
    ]:
        assert viewer.get(viewer.request(f"/runs/{support.id}/fork/{n}", form).getheader("location"))
        assert [(edit.op, edit.value) for edit in project.repo.get().edits] == edits


def test_a_refused_fork_or_rerun_says_why(project, support, view):
    viewer = view()
    refused = viewer.request(f"/runs/{support.id}/fork/4", {"model": " ", "prompt": "kept for me"})
    assert refused.status == 400 and "name is empty" in refused.text and "kept for me" in refused.text
    rerun = f"/runs/{support.fork(4).id}/rerun"
    assert viewer.request(rerun, {"max_cost": "a lot"}).status == 400
    first, second = (viewer.request(rerun, {"max_cost": "0"}) for _ in range(2))
    assert first.getheader("location") == second.getheader("location")
    advice = finished(viewer, first).text
    assert "Try again with a budget above $0" in advice and "--" not in advice and project.stage.hits == []


@pytest.mark.parametrize("file", ["run.tine", "trace.json"])
def test_a_file_or_an_import_is_rerun_only_with_consent(project, support, move_elsewhere, view, file):
    support.save("run.tine")
    project.repo.export([support], "trace.json", format="otlp")
    move_elsewhere()
    (project / ".tine").mkdir()
    [run] = project.repo.runs(file) if file == "run.tine" else project.repo.import_files(file).runs
    viewer, n = view(*[file] * (file == "run.tine")), [step.n for step in run.steps if step.model][1]
    confirm = viewer.request(f"/runs/{run.id}/fork/{n}", {"model": "stern"}).getheader("location")
    assert "not recorded here" in viewer.get(confirm) and viewer.request(confirm, {}).status == 409
    ended = finished(viewer, viewer.request(confirm, {"trust": "on"}))
    assert ended.status == 303 and "<ins>stern</ins>" in viewer.get(ended.getheader("location")), ended.text
    assert listed(viewer) == [run.id, project.repo.get().id] and [hit.kind for hit in project.stage.hits] == ["model"]


def test_a_long_run_loads_its_bodies_on_demand(project, view):
    project.record("import tine\nfor n in range(300): tine.state('count', [sys.argv[1], n])", "one")
    other, viewer = project.record(None, "two"), view()
    page = viewer.get("/runs/HEAD/steps/start")
    assert page.count('class="step ') == 300 and "299]" not in page and "read every byte" in page
    assert "299]" in viewer.get("/runs/HEAD/steps/300/parts/pane")
    compare = f"/compare?a={project.repo.log()[1].id}&b={other.id}"
    assert [viewer.get(compare + more).count('class="differs') for more in ("", "&limit=640")] == [40, 300]


def test_a_damaged_run_is_shown_as_damaged(project, support, view):
    store, blob = project.repo._store, bytes.fromhex(support.step(7)._record.output)
    store._open(create=False).write(lambda txn: txn.delete("ids", blob))
    viewer = view()
    assert "cannot be read" in viewer.get("/runs/HEAD/steps/7")
    assert "Damaged" in viewer.get("/runs/HEAD/parts/verification")


def test_every_import_of_the_corpus_has_a_page(project):
    needs(CORPUS.exists(), "there is no corpus")
    found = project.repo.import_files(*(CORPUS / kind for kind in ("cassettes", "trajectories", "otlp", "opentine")))
    samples = project.repo.import_files(*CORPUS.with_name("samples").glob("*-*"))
    assert len(found.runs) > 10 and len(samples.runs) > 8
    for run in (*found.runs, *samples.runs):
        assert tine.html(run).count('class="sheet') == len(run) + 3
        assert run.status == "failed" or not all(step.failed for step in run.steps)
