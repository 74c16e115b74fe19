"""Sessions, users and tags: finding, counting, sharing and erasing by them."""

import pytest

import tine
from tests.servers import Served
from tests.service.test_requests import FASTAPI, passes, write

SHOP = """
    import functools
    @functools.cache
    def tariff(): return get("/tariff")
    @functools.cache
    def profile(user): return get("/customers/" + user)
    @tine.tool(read_only=True)
    def find(text): return 1 / len(text.partition("order")[1])
    @app.get("/chat/{session}")
    def chat(session: str, user: str, text: str, about: str = ""):
        tine.identify(session=session, user=user, plan="pro" if user == "ann" else "free")
        answer = ask(f"{tariff()} {profile(about or user)} {text}", "gpt-4o")
        return answer, find(text) if "order" in text or "lost" in text else None
"""
TURNS = [("s1", "ann", "My kettle leaks"), ("s2", "bob", "My teapot is lost"), ("s1", "ann", "It is order A1")]


@pytest.fixture
def shop(project, serve, runs):
    write(project, FASTAPI, SHOP)
    with serve("uvicorn") as client:
        for session, user, text in TURNS:
            client.get(f"/chat/{session}", params={"user": user, "text": text})
    return runs(3)


def listed(project, *words):
    return [run["run"] for run in project.json(*words)["runs"]]


def test_commands_choose_by_session_user_and_tag(project, shop):
    kettle, teapot, order = (run.id for run in shop)
    assert listed(project, "log", "--session", "s1") == listed(project, "log", "--tag", "plan=pro") == [order, kettle]
    [row] = project.json("log", "--user", "bob")["runs"]
    assert (row["session"], row["tags"], row["title"][-17:]) == ("s2", {"plan": "free"}, "My teapot is lost")
    assert listed(project, "log", "--where", 'tags.plan == "free" && user == "bob"') == [teapot]
    shop[0].fork(len(shop[0]), model="other").rerun()
    shown = project.tine("show", "--session", "s1").stdout
    assert "2 turns" in shown and shown.index("kettle") < shown.index("order A1") and "teapot" not in shown
    assert listed(project, "audit", "--session", "s1") == [kettle, order]
    project.tine("audit", "--session", "s1", "-o", "s1.html")
    assert (project / "s1.html").read_text().count("<h1>") == 2
    assert listed(project, "promote", "--session", "s1", "--to", "suite", "--name", "leak") == [kettle, order]
    assert sorted(file.name for file in (project / "suite").iterdir()) == ["leak-1.tine", "leak-2.tine"]
    assert listed(project, "pack", "--tag", "plan=free", "-o", "bob.tine") == [teapot]
    assert len(project.json("gate", "--session", "s1")["results"]) == 2
    assert "no run of the user 'eve'" in project.tine("pack", "--user", "eve", "-o", "eve.tine", code=2).stderr
    assert "no tag" in project.tine("log", "--tag", "plan", code=2).stderr


def test_record_takes_an_identity_and_a_redacted_one_is_still_found(project):
    project.write("import tine; tine.identify(user='ann@example.com', turn=2); ask('Hi')")
    project.tine("record", "--session", "s1", "--tag", "plan=pro", "--redact", "email", "--", "python", "agent.py")
    [run] = project.repo.log(user="ann@example.com", session="s1", tags={"turn": 2})
    assert run.tags == {"plan": "pro", "turn": "2"} and b"ann@example" not in project.stored()
    assert list(project.repo.erase(user="ann@example.com").steps) == [run.id]


def test_stats(project, shop):
    def groups(*words):
        return {group.pop("key"): group for group in project.json("stats", *words)["groups"]}

    shop[0].fork(len(shop[0]), model="other").rerun()
    by_user = groups("--by", "user")
    assert {key: (group["runs"], group["errors"]) for key, group in by_user.items()} == {"ann": (2, 0), "bob": (1, 1)}
    assert by_user["ann"]["cost"] == pytest.approx(shop[0].cost + shop[2].cost) and shop[0].cost > 0
    assert by_user["ann"]["usage"]["input_tokens"] == 2000 and groups("--by", "user") == by_user
    assert groups("--by", "tag:plan")["pro"] == by_user["ann"] == groups("--by", "user", "--where", "true")["ann"]
    assert [groups("--by", "tool")["find"][name] for name in ("calls", "errors")] == [2, 1]
    assert list(groups("--by", "model", "--text", "TEAPOT")) == ["gpt-4o"]
    assert list(groups("--by", "day")) == [shop[0].created.astimezone().date().isoformat()]
    assert "choose one of" in project.tine("stats", "--by", "colour", code=2).stderr
    with Served(project / ".tine") as server:
        assert {group.pop("key"): group for group in server.get("/api/stats?by=user")["groups"]} == by_user
        assert [run["run"] for run in server.get("/api/runs?tag=plan%3Dfree&text=teapot")["runs"]] == [shop[1].id]


def test_erasing_a_user_reaches_every_copy_and_spares_what_others_need(project, shop):
    kettle, teapot, order = shop
    fork = kettle.fork(len(kettle), model="other").rerun()
    project.tine("gate", "--user", "ann")
    path = tine.promote(order, "suite")
    assert project.repo.log(text="kettle") == [fork, project.repo.get(fork.rerun_of), kettle]
    project.stage.hits.clear()
    plan = project.json("erase", "--user", "ann", "--dry-run")
    assert project.repo.log(user="ann") and b"kettle" in project.stored()
    done = project.json("erase", "--user", "ann")
    assert done == plan | {"dry_run": False} and len(done["runs"]) == 4
    assert done["remains"] == [f"the file {path}, in a suite"]
    assert [word for word in (b"kettle", b"/customers/ann", b'"ann"') if word in project.stored()] == []
    assert project.repo.experiments() == []
    assert project.repo.log() == [teapot] and project.repo.fsck().ok
    assert any("/tariff" in note for note in passes(project, teapot).findings)


def test_a_run_that_drew_on_the_users_data_loses_it(project, serve, runs):
    write(project, FASTAPI, SHOP)
    with serve("uvicorn") as client:
        client.get("/chat/s1?user=ann&text=Hi"), client.get("/chat/s2?user=clerk&text=Hi&about=ann")
    clerk = runs(2)[1]
    clerk.save("clerk.tine")
    [remains] = project.repo.erase(user="ann").remains
    assert clerk.id[:12] in remains and project.repo.fsck().ok
    assert project.repo.get(clerk.id).replay().verdict == "refused"
    assert not any("/customers/ann" in name for name in project.repo.get(clerk.id).background)


def test_a_held_run_stops_the_erasure(project, shop):
    project.repo.hold(shop[2])
    assert "is held" in project.tine("erase", "--session", "s1", code=4).stderr
    assert len(project.repo.log()) == 3


@pytest.mark.parametrize("kind", ["folder", "server"])
def test_a_remote_gives_a_session_and_forgets_a_user_at_the_next_push(project, shop, tmp_path, kind):
    kettle, teapot, order = shop
    project.repo._store.write(lambda batch: batch.point(["leak"], kettle.id, "named"))
    with Served(tmp_path / "server" / ".tine") as server:
        remote = server.url if kind == "server" else str(tmp_path / "shared")
        project.repo.push(remote, None)
        colleague = tine.open(tmp_path / "colleague")
        assert set(colleague.pull(remote, session="s1").runs) == {kettle.id, order.id}
        assert colleague.pull(remote, tags={"plan": "free"}).runs == [teapot.id]
        project.repo.remove(order), project.repo.gc()  # Only the remote has it now.
        project.repo.erase(user="ann")
        project.repo.push(remote, teapot)
        pulled = tine.open(tmp_path / "fresh")
        pulled.pull(remote)
        assert pulled.log() == [teapot] and pulled.refs() == {} and pulled.fsck().ok
        assert not any(b"kettle" in pulled._store.read(*found) for found in pulled._store.objects())
        passes(project, pulled.get(teapot.id))
        colleague.push(remote, None)
        project.repo.pull(remote)
        assert project.repo.log() == [teapot]


def test_a_user_whose_id_is_a_small_number_is_not_found_in_every_price(project, serve, runs):
    project.stage.routes["/tariff"] = lambda handler, hit: handler.reply({"price": 1})
    write(project, FASTAPI, SHOP)
    with serve("uvicorn") as client:
        for user in "123":
            client.get(f"/chat/s{user}?user={user}&text=Hi")
    _, packed, other = runs(3)
    packed.save("packed.tine")
    assert project.repo.erase(user="1").remains == [] and b"/customers/1" not in project.stored()
    passes(project, project.repo.get(packed.id)), passes(project, other)


def test_a_user_without_a_run_is_erased_from_the_background(project, serve, runs):
    (project / "vip.txt").write_text("carla@example.com")
    write(project, FASTAPI, SHOP + """
    VIP = open("vip.txt").read()
    @app.get("/health")
    def health(): httpx.get(STAGE + "/tariff", params={"for": "carla@example.com"})
    """)  # fmt: skip
    with serve("uvicorn") as client:
        client.get("/health"), client.get("/chat/s1?user=ann&text=Hi")
    [run] = runs(1)
    run.save("ann.tine")
    assert b"carla%40" in project.stored()
    [remains] = project.repo.erase(user="carla@example.com").remains
    assert "as it started" in remains and b"carla%40" not in project.stored()
    passes(project, project.repo.get(run.id))


def test_search_reads_a_request_and_its_response_without_their_wrapping(project, serve, runs):
    write(project, FASTAPI, """
        @app.post("/chat")
        async def chat(request: Request):
            await request.body()
            return StreamingResponse([f"data: {json.dumps({'piece': 'Café'})}\\n\\n"], media_type="text/event-stream")
    """)  # fmt: skip
    with serve("uvicorn") as client:
        client.post("/chat", params={"tone": "sehr höflich"}, data={"text": "Mein Kessel läuft"})
    [run] = runs(1)
    words = ["kessel läuft", "sehr höflich", "café", "/chat", "piece", "content-type", "httpx", "runtime"]
    assert [word for word in words if project.repo.log(text=word) == [run]] == words[:4]


@pytest.mark.parametrize("kind", ["folder", "server"])
def test_a_remote_forgets_the_copies_of_a_user_s_data_too(project, serve, runs, tmp_path, kind):
    write(project, FASTAPI, SHOP + """
    @app.get("/health")
    def health(): get("/invoices/carla")
    """)  # fmt: skip
    with serve("uvicorn") as client:
        for path in (
            "/health",
            "/chat/s1?user=carla&text=Hi",
            "/chat/s2?user=clerk&text=Hi&about=carla",
            "/chat/s3?user=bob&text=Hi",
        ):
            client.get(path)
    _, clerk, bob = runs(3)
    with Served(tmp_path / "server" / ".tine") as server:
        remote = server.url if kind == "server" else str(tmp_path / "shared")
        project.repo.push(remote, clerk), project.repo.push(remote, None)
        project.repo.erase(user="carla")
        project.repo.push(remote, bob)
        pulled = tine.open(tmp_path / "fresh")
        pulled.pull(remote)
    stored = [pulled._store.read(*found) for found in pulled._store.objects()]
    assert not any(b"/invoices/carla" in data or data[:27] == b'{"path": "/customers/carla"' for data in stored)
    assert pulled.get(clerk.id).replay(trust=True).verdict == "refused" and pulled.fsck().ok
