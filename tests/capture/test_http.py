"""httpx2, httpx and urllib against a real server: record, replay, compare."""

import gzip
import os
import signal
import ssl
import subprocess
import time

import pytest
import trustme

from tests.stage import Stage, closed_port

LIBRARIES = ["httpx2", "httpx"]
# For each client: a function `fetch(method, path, body)` that gives the status, a header and the chunks.
CLIENTS = {
    **{
        name: f"""
import {name} as httpx
def fetch(method, url, body=None):
    with httpx.stream(method, url, content=body, follow_redirects=True, timeout=1) as response:
        yield response.status_code, response.reason_phrase, response.headers.get("content-encoding")
        yield from response.iter_bytes()
"""
        for name in LIBRARIES
    },
    **{
        f"{name} async": f"""
import asyncio, {name} as httpx
def fetch(method, url, body=None):
    async def parts():
        async with httpx.AsyncClient(follow_redirects=True, timeout=1) as client:
            async with client.stream(method, url, content=body) as response:
                yield response.status_code, response.reason_phrase, response.headers.get("content-encoding")
                async for chunk in response.aiter_bytes():
                    yield chunk
    with asyncio.Runner() as runner:
        stream = parts()
        async def step():
            return await anext(stream, None)
        while (part := runner.run(step())) is not None:
            yield part
"""
        for name in LIBRARIES
    },
    "requests": """
import requests
session = requests.Session()
def fetch(method, url, body=None):
    with session.request(method, url, data=body, stream=True, timeout=1) as response:
        yield response.status_code, response.reason, response.headers.get("content-encoding")
        yield from response.iter_content(None)
""",
    "urllib3": """
import urllib3
pool = urllib3.PoolManager(retries=urllib3.Retry(connect=0, read=0, other=0, redirect=3), timeout=1)
def fetch(method, url, body=None):
    with pool.request(method, url, body=body, preload_content=False) as response:
        yield response.status, response.reason, response.headers.get("content-encoding")
        yield from response.stream()
""",
    "http.client": """
import gzip, http.client, urllib.parse
def fetch(method, url, body=None):
    parts = urllib.parse.urlsplit(url)
    connection = (http.client.HTTPSConnection if parts.scheme == "https" else http.client.HTTPConnection)(parts.netloc, timeout=1)
    connection.request(method, parts.path, body)
    if (response := connection.getresponse()).status == 302:
        response.read()
        connection.request(method, response.headers["location"])
        response = connection.getresponse()
    with response:
        yield response.status, response.reason, response.headers["content-encoding"]
        if response.headers["content-encoding"]:
            yield gzip.decompress(response.read())
        yield from iter(response.read1, b"")
""",
    "aiohttp": """
import asyncio, aiohttp
def fetch(method, url, body=None):
    async def parts():
        async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(sock_read=1)) as client:
            async with client.request(method, url, data=body) as response:
                yield response.status, response.reason, response.headers.get("content-encoding")
                async for chunk in response.content.iter_any():
                    yield chunk
    with asyncio.Runner() as runner:
        stream = parts()
        async def step():
            return await anext(stream, None)
        while (part := runner.run(step())) is not None:
            yield part
""",
    "urllib": """
import gzip
def fetch(method, url, body=None):
    try:
        response = urllib.request.urlopen(urllib.request.Request(url, body, method=method), timeout=1)
    except urllib.error.HTTPError as error:
        response = error
    with response:
        yield response.status, response.reason, response.headers["content-encoding"]
        if response.headers["content-encoding"]:
            yield gzip.decompress(response.read())
        yield from iter(response.read1, b"")
""",
}
every_client = pytest.mark.parametrize("client", CLIENTS.values(), ids=CLIENTS)


@every_client
def test_answers_of_every_kind(project, client):
    project.stage.routes |= {
        "/zipped": lambda handler, hit: handler.reply(gzip.compress(b'{"unzipped": 1}'), content_encoding="gzip"),
        "/binary": lambda handler, hit: handler.reply(bytes(range(256)) * 1000),
        "/moved": lambda handler, hit: handler.reply(b"", 302, location="/there"),
        "/broken": lambda handler, hit: handler.reply({"error": "down"}, 503),
        "/empty": lambda handler, hit: handler.head(204, {}),
        "/events": lambda handler, hit: handler.stream([b"a", b"bb", b"ccc"]),
    }
    run = project.record(
        client
        + """
for path in ("/zipped", "/binary", "/moved", "/broken", "/empty", "/events"):
    print(list(fetch("GET", STAGE + path)))
print(list(fetch("HEAD", STAGE + "/plain")), list(fetch("PUT", STAGE + "/plain", b"\\xff\\x00")))
"""
    )
    assert [step.status for step in run.steps] == [200, 200, 302, 200, 503, 204, 200, 200, 200]
    assert [step.effect for step in run.steps] == [False] * 8 + [True]
    assert """[(200, 'OK', 'gzip'), b'{"unzipped": 1}']""" in run.outcome.stdout
    assert run.step(1).contents().output == b'{"unzipped": 1}' and project.recorded_hits[-1].body == b"\xff\x00"
    project.exact(run)


@every_client
def test_errors_come_back_with_their_types(project, client):
    project.stage.routes["/silent"] = lambda handler, hit: project.stage.released.wait(30)
    project.stage.routes["/cut"] = lambda handler, hit: (handler.stream([b"half"], end=False), time.sleep(0.3))
    run = project.record(
        client
        + f"""
for url in ("http://127.0.0.1:{closed_port()}/", STAGE + "/silent", STAGE + "/cut"):
    try:
        for part in fetch("GET", url):
            print(part)
    except Exception as error:
        print(type(error), error, type(error.__cause__), type(getattr(error, "reason", None)))
"""
    )
    assert all(step.error for step in run.steps) and len(run) == 3 and "b'half'" in run.outcome.stdout
    project.exact(run)


@every_client
def test_endless_stream_arrives_as_it_comes_and_the_part_read_replays(project, client):
    def endless(handler, hit):
        def chunks():
            yield b"first"
            project.stage.released.wait(30)

        handler.stream(chunks())

    project.stage.routes["/endless"] = endless
    run = project.record(
        client + 'parts = fetch("GET", STAGE + "/endless")\nprint(next(parts), next(parts))\nparts.close()'
    )
    assert run.step(1).contents().output == b"first" and run.step(1).contents().response.partial
    project.exact(run)
    project.edit("parts.close()", "next(parts)")
    assert "reads more" in project.diverged(run).reason


@every_client
def test_tls(project, client, monkeypatch):
    authority, context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path("../ca.pem")
    secure = Stage(context)
    monkeypatch.setenv("STAGE", secure.url)
    code = client + 'try: print(list(fetch("GET", STAGE + "/a")))\nexcept Exception as error: print(type(error))'
    untrusted = project.record(code)
    for name in ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE"):
        monkeypatch.setenv(name, "../ca.pem")
    run = project.record()
    assert (bool(untrusted.step(1).error), run.step(1).status) == (True, 200)
    assert run.step(1).contents().request.target == f"{secure.url}/a"
    project.exact(run)
    project.exact(untrusted)
    assert len(secure.hits) == 1
    secure.close()


@every_client
def test_edit_goes_out_and_an_effect_does_not(project, client):
    run = project.record(
        client
        + """
for path, body in (("/v1/models/kind:generateContent", b'{"contents": []}'), ("/payments", b"{}")):
    list(fetch("POST", STAGE + path, body))
"""
    )
    project.edit("/payments", "/mail")
    branch = run.fork(1, model="other", system="Be brief.").rerun()
    [hit] = project.stage.hits
    assert hit.path == "/v1/models/other:generateContent" and "Be brief." in str(hit.json)
    assert "did not perform" in branch.outcome.traceback and branch.step(1).status == 200


SESSIONS = {
    "requests": 'import requests; s = requests.Session(); s.get(STAGE + "/login"); print(s.post(STAGE + "/up", files={"f": b"contents"}).text, s.cookies.keys())',
    "aiohttp": """
        import aiohttp, asyncio, io
        async def main():
            async with aiohttp.ClientSession(cookie_jar=aiohttp.CookieJar(unsafe=True)) as s:
                await s.get(STAGE + "/login")
                print(await (await s.post(STAGE + "/up", data={"f": io.BytesIO(b"contents")})).json(), len(s.cookie_jar))
        asyncio.run(main())
    """,
}


@pytest.mark.parametrize("code", SESSIONS.values(), ids=SESSIONS)
def test_cookies_and_multipart(project, code):
    project.stage.routes["/login"] = lambda handler, hit: handler.reply(b"", 302, location="/home", set_cookie="sid=1")
    run = project.record(code)
    upload = project.recorded_hits[-1]
    assert upload.headers["cookie"] == "sid=1" and b"contents" in upload.body and run.coverage.complete
    project.exact(run)
    project.edit("contents", "other")
    assert project.diverged(run).step == 3


def test_large_download_records_in_bounded_memory(project):
    piece = os.urandom(1 << 20)
    project.stage.routes["/big"] = lambda handler, hit: handler.stream(
        (b"%d" % n + piece for n in range(100)), content_type="application/octet-stream"
    )
    run = project.record("""
        import re, zlib
        def peak():
            return int(re.search(r"VmHWM:\\s+(\\d+)", open("/proc/self/status").read())[1]) >> 10
        response, before, checksum = urllib.request.urlopen(STAGE + "/big"), peak(), 0
        while chunk := response.read(1 << 16):
            checksum = zlib.crc32(chunk, checksum)
        print(checksum)
        print(peak() - before, file=sys.stderr)
    """)
    assert run.verify().ok and len(run.step(1).contents().output) > 100 << 20
    project.exact(run)
    assert int(project.tine("record", "python", "agent.py").stderr.split()[0]) < 50


def test_kill_in_the_middle_of_a_stream_keeps_what_the_agent_saw(project):
    def endless(handler, hit):
        handler.stream([b"one ", b"two "], end=False)
        project.stage.released.wait(30)

    project.stage.routes["/endless"] = endless
    project.write("""
        get("/before")
        response = urllib.request.urlopen(STAGE + "/endless")
        print(response.read(8).decode(), flush=True)
        response.read()
    """)
    with subprocess.Popen(
        ["tine", "record", "--", "python", "agent.py"], stdout=subprocess.PIPE, process_group=0
    ) as tine:
        assert tine.stdout.readline() == b"one two \n"
        assert project.repo.log() == []  # a run that is still going is left alone
        os.killpg(tine.pid, signal.SIGKILL)
        tine.stdout.read()
    [run] = project.left_by_a_kill()
    assert (run.status, run.outcome.stdout) == ("interrupted", "one two \n")
    assert (run.step(2).error, run.step(2).contents().output) == ("interrupted", b"one two ")
    assert project.repo.fsck().ok and list((project / ".tine/live").iterdir()) == []


def test_effect_that_a_kill_cuts_short_is_in_the_run(project):
    project.stage.routes["/payments"] = lambda handler, hit: os.kill(hit.json["pid"], signal.SIGKILL)
    run = project.record('post("/payments", {"pid": os.getpid()})', exit_code=-9)
    assert (run.step(1).effect, run.step(1).error) == (True, "interrupted") and run.verify().ok


@pytest.mark.parametrize("library", LIBRARIES)
def test_multipart_and_streamed_uploads(project, library):
    run = project.record(f"""
        import {library} as httpx
        httpx.post(STAGE + "/files", files={{"upload": ("a.txt", b"contents")}})
        httpx.post(STAGE + "/files", content=iter([b"in ", b"pieces"]))
        urllib.request.urlopen(STAGE + "/files", open("agent.py", "rb").read(6))
        urllib.request.urlopen(STAGE + "/files", iter([b"more ", b"pieces"]))
    """)
    assert [hit.body for hit in project.recorded_hits[1:]] == [b"in pieces", b"import", b"more pieces"]
    assert run.coverage.complete
    project.exact(run)
    project.edit('b"contents"', 'b"other"')
    assert project.diverged(run).step == 1


def test_aliased_httpx_is_recorded_once(project):
    run = project.record("import httpx2; httpx2.alias_httpx()\nimport httpx\nprint(httpx.get(STAGE).text)")
    assert len(run) == 1
    project.exact(run)


@pytest.mark.parametrize("api", ["openai-chat", "anthropic-messages"])
def test_retries_of_an_sdk_are_steps(project, api):
    refuse = lambda handler, hit: handler.reply({"error": {"message": "slow down"}}, 429, retry_after_ms=1)  # noqa: E731
    project.stage.before_answering += [refuse, refuse]
    run = project.record_agent("sdks.py", api)
    assert [step.status for step in run.steps[:3]] == [429, 429, 200]
    assert run.usage.input_tokens == 3000
    project.exact(run)


def test_caller_that_mutates_a_result_does_not_change_the_record(project):
    run = project.record("""
        import httpx2
        response = httpx2.get(STAGE + "/order")
        response.headers["content-type"] = "changed"
        response.json().clear()
    """)
    contents = run.step(1).contents()
    assert b"nonce" in contents.output and ("content-type", "application/json") in contents.response.headers
