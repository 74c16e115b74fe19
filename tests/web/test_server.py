import json
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from msgspec.structs import replace

import tine
from tests.servers import Served
from tine.objects.codec import encode
from tine.objects.keys import input_key
from tine.objects.root import execution_root

EXAMPLE = Path(__file__).parents[2] / "docs/examples/governed_refund.py"


def test_api_answers_as_the_commands_do(project, support):
    fork = support.fork(4, model="stern", name="team/retry")
    support.save("run.tine")
    with Served(".tine") as served:
        assert served.get(f"/api/runs/{support.id[:8]}") == project.json("show", support.id)
        assert served.get("/api/runs/team/retry/steps/1") == project.json("show", "team/retry", "--step", 1)
        assert served.get(f"/api/diff?a={support.id}&b=team/retry") == project.json("diff", support.id, code=1)
        assert served.get("/api/runs/team/retry/verify") == project.json("verify")
        assert served.get(f"/api/runs/{support.id}/audit") == project.json("audit", support.id)
        assert b"pay_back" in served.get(f"/api/runs/{support.id}/audit?format=html")
        first = served.get("/api/runs?limit=1")
        second = served.get(f"/api/runs?limit=1&cursor={first['next']}")
        assert first["runs"] + second["runs"] == project.json("log")["runs"] and second["next"] is None
        for query, runs in [
            ("status=forked", [fork]),
            ("text=money+is&model=gpt-4o", [support]),
            ("until=2020-01-01", []),
        ]:
            assert [entry["run"] for entry in served.get(f"/api/runs?{query}")["runs"]] == [run.id for run in runs]
        bad = {"runs/run.tine": 404, f"runs/{project / 'run.tine'}": 404, "runs/HEAD/steps/9": 400, "diff?a=HEAD": 400}
        bad |= {
            "runs?status=odd": 400,
            "runs?cursor=zz": 400,
            "runs?since=0001-01-01": 400,
            "nonesuch": 404,
            "runs/%00%ff": 404,
        }
        for path, status in bad.items():
            answer = served.request("GET", f"/api/{path}")
            assert answer[0] == status and answer[1].keys() == {"error", "hint"}, path
        described = served.get("/openapi.json")["paths"]
        assert {"/api/runs", "/api/runs/{run}/replay", "/api/runs/{run}/verify", "/v1/traces"} <= described.keys()


def test_replay_route_decides_again_where_verify_only_reads(project):
    (project / "agent.py").write_text(EXAMPLE.read_text())
    shutil.copy(EXAMPLE.with_name("refund_policy.toml"), project.folder)
    run = project.record()
    (project / "agent.py").write_text("open('ran', 'w')")
    step = next(step for step in run.steps if step.name == "deny refund")
    request, claim = step.contents().request, encode(json.loads(step.contents().input) | {"decision": "escalate"})

    def forge(batch):  # a run that is intact, and claims a decision which its policy does not give
        ids, steps = {}, []
        for each in run.steps:
            record = replace(each._record, parents=[ids[parent] for parent in each.parents])
            if each.n == step.n:
                record = replace(record, input=batch.put("blob", claim), key=input_key("policy", request, claim, None))
            ids[each.id] = batch.put("step", encode(record))
            steps.append(record)
        root = execution_root(steps, run._record.outcome)
        return batch.put("run", encode(replace(run._record, steps=list(ids.values()), root=root)))

    forged, plain = project.repo._store.write(forge), project.repo.record([sys.executable, "-c", "pass"])
    with Served(".tine") as served:
        replay = served.request("POST", f"/api/runs/{run.id}/replay")[1]
        assert replay["verdict"] == "exact" and len(replay["decisions"]) >= 3
        assert served.get(f"/api/runs/{forged}/verify")["ok"]
        assert served.request("POST", f"/api/runs/{forged}/replay")[1]["verdict"] == "diverged"
        what_if = served.request("POST", f"/api/runs/{run.id}/replay", {"policy": 'default = "deny"'})[1]
        assert {decision["replayed"] for decision in what_if["decisions"]} == {"deny"}
        assert served.request("POST", f"/api/runs/{plain.id}/replay")[0] == 409
    assert not (project / "ran").exists()


def test_tokens_and_scopes(project, support, monkeypatch):
    hub = tine.open(project / "hub")
    reader = project.tine("token", "add", "dana", "--store", "hub").stdout.strip()
    writer = hub.add_token("prod", ["write"])
    assert reader.encode() not in (project / "hub/data.mdb").read_bytes()
    with Served("hub") as served:
        assert served.get("/health") == {"ok": True} and served.request("GET", "/openapi.json")[0] == 401
        for token, says in [("", "is missing"), ("tine_guess", "is wrong"), (reader, "may not write")]:
            monkeypatch.setenv("TINE_TOKEN", token)
            assert says in project.tine("push", served.url, code=4).stderr
        assert hub.log() == [] and project.repo.push(served.url, token=writer).new_runs == [support.id]
        other = tine.open(project / "other")
        for names in ([], [support.id]):
            with pytest.raises(tine.RefusedError, match="may not read"):
                other.pull(served.url, names, token=writer)
        assert other.pull(served.url, token=reader).runs == [support.id]
        hub.revoke_token("dana")
        hub.revoke_token("prod")
        assert [served.request("GET", "/api/runs", token=token)[0] for token in (reader, None)] == [401, 401]
    hub.gc()
    with Served("hub") as served:
        for token, says in [(reader, "the token has been revoked"), (None, "the token is missing")]:
            status, answer = served.request("GET", "/api/runs", token=token)
            assert (status, answer["error"]) == (401, says)
        assert served.get("/api/runs", token=hub.add_token("dana"))["runs"]


def test_without_tokens_only_this_machine_is_served(project):
    assert "has no token" in project.tine("serve", "--host", "0.0.0.0", "--port", 0, code=4).stderr
    with Served("hub") as served:
        assert served.url.startswith("http://127.0.0.1:")
        for headers in ({"host": "rebound.example"}, {"origin": "http://page.example"}, {"origin": "null"}):
            assert served.request("GET", "/api/runs", **headers)[0] == 403
        assert "cannot listen" in project.tine("serve", "--port", served.port, code=2).stderr
        tine.open("hub").add_token("first")
        assert served.request("GET", "/api/runs")[0] == 401


def test_limits(project, support):
    large = project.record("ask(os.urandom(300_000).hex())")
    bomb = project.record('ask("a" * 2_000_000)')
    with Served("hub", "--max-size", "100kB", "--rate", 2) as served:
        assert "over the limit" in project.tine("push", served.url, large.id, code=2).stderr
        assert "expands past" in project.tine("push", served.url, bomb.id, code=3).stderr
        assert 429 in (served.request("GET", "/api/refs")[0] for _ in range(50))
        assert project.repo.push(served.url, support).new_runs == [support.id]
    with Served("hub", "--max-size", "100kB") as served:
        assert served.request("PUT", f"/api/sync/runs/{large.id}", iter([bytes(60_000)] * 2))[0] == 413


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_shutdown_finishes_the_request_in_progress_and_keeps_open_traces(project, number):
    span = {"traceId": "ab" * 16, "spanId": "cd" * 8, "parentSpanId": "ef" * 8, "name": "execute_tool find"}
    span["attributes"] = [{"key": "gen_ai.operation.name", "value": {"stringValue": "execute_tool"}}]
    body = json.dumps({"resourceSpans": [{"scopeSpans": [{"spans": [span]}]}]}).encode()
    with Served("hub") as served, socket.create_connection(("127.0.0.1", served.port)) as client:
        client.sendall(
            b"POST /v1/traces HTTP/1.1\r\nhost: localhost\r\nexpect: 100-continue\r\ncontent-length: %d\r\n\r\n"
            % len(body)
        )
        assert b" 100 " in client.recv(4096)
        served.process.send_signal(number)
        with pytest.raises(subprocess.TimeoutExpired):
            served.process.wait(0.5)
        client.sendall(body)
        assert b" 200 " in client.recv(4096) and served.process.wait(30) == 0
    assert len(tine.open("hub").get(f"trace/{'ab' * 16}")) == 1


def test_gc_while_the_server_runs(project, support):
    with Served("hub") as served:
        project.repo.push(served.url)
        project.tine("gc", "--store", "hub", "--max-size", 0)
        assert served.get("/api/runs")["runs"] == [] and project.repo.push(served.url).new_runs == [support.id]
    assert tine.open("hub").fsck().ok
