"""What passes between a server and an app."""

import hashlib
import hmac
import re
import socket
import subprocess
import textwrap
import time

import httpx
import jwt
import pytest
from cryptography.hazmat.primitives.asymmetric import rsa

import tine

FASTAPI = """
import asyncio, hashlib, hmac, time, httpx, tine
from fastapi import FastAPI, Header, HTTPException, Request, UploadFile
from fastapi.responses import StreamingResponse
app = FastAPI()
app.add_middleware(tine.ASGIMiddleware, name="shop", exclude=["GET /health"])
"""
FLASK = """
import time, flask, tine
app = flask.Flask(__name__)
app.wsgi_app = tine.WSGIMiddleware(app.wsgi_app, name="shop", include="/chat*")
"""
TOKEN = "Hq7Lm2Zx9Wc4Vb6Nn1Rk8Tj3"


def write(project, start, code):
    project.write(start + textwrap.dedent(code))


def passes(project, run):
    replay = run.replay(trust=True)
    assert replay.verdict in ("exact", "equivalent"), replay.divergence or replay.refusal
    assert project.stage.hits == []
    return replay


def test_the_response_is_compared_and_other_routes_stay_out(project, serve, runs):
    write(project, FASTAPI, """
        @app.middleware("http")
        async def stamp(request, proceed):
            response = await proceed(request)
            response.headers["x-served-at"] = str(time.time())
            return response
        @app.get("/health")
        def health(): return get("/health")
        @app.post("/notes", status_code=201)
        async def notes(file: UploadFile, tone: str = ""):
            return {"said": ask(hashlib.md5(await file.read()).hexdigest() + tone), "name": file.filename}
        @app.get("/broken")
        def broken(): raise ValueError(ask("Why?"))
    """)  # fmt: skip
    with serve("uvicorn") as client:
        client.get("/health")
        answer = client.post("/notes?tone=kind", files={"file": ("scan.png", bytes(range(256)) * 8000)})
        assert client.get("/broken").status_code == 500
    upload, broken = runs(2)
    assert (upload.app, upload.arguments["url"], upload.result["status"]) == ("shop", "/notes?tone=kind", 201)
    assert (
        upload.result["body"] == answer.text
        and ["x-served-at", answer.headers["x-served-at"]] in upload.result["headers"]
    )
    assert (broken.status, broken.result["status"], broken.outcome.exception[:10]) == ("failed", 500, "ValueError")
    project.exact(upload)
    project.exact(broken)
    project.exact(upload.fork(1, model="other").rerun())
    project.edit("201", "202")
    assert "202" in str(project.diverged(upload).diff)


def test_a_task_that_outlasts_the_response_is_part_of_the_run(project, serve, runs):
    write(project, FASTAPI, """
        async def pay():
            await asyncio.sleep(0.3)
            await httpx.AsyncClient().post(STAGE + "/pay", json={"cents": 5})
        @app.post("/refund")
        async def refund():
            app.state.task = asyncio.create_task(pay())
    """)  # fmt: skip
    with serve("uvicorn") as client:
        client.post("/refund")
        [run] = runs(1)
    assert [step.name.rpartition("/")[2] for step in run.steps] == ["pay"]
    project.exact(run)
    project.edit('"cents": 5', '"cents": 50')
    assert project.diverged(run).step == 1


HANG_UPS = {
    "async": ("uvicorn", FASTAPI, """
        @app.get("/chat")
        async def chat():
            async def lines():
                try:
                    async with httpx.AsyncClient() as client, client.stream("GET", STAGE + "/slow") as answer:
                        async for line in answer.aiter_lines():
                            yield line + "\\n"
                finally:
                    post("/bill", {})
            return StreamingResponse(lines())
    """),
    "threads": ("uvicorn", FASTAPI, """
        @app.get("/chat")
        def chat():
            return StreamingResponse(line for line in urllib.request.urlopen(STAGE + "/slow"))
    """),
    "wsgi": ("gunicorn", FLASK, """
        @app.get("/chat")
        def chat():
            try:
                yield from urllib.request.urlopen(STAGE + "/slow")
            finally:
                post("/bill", {})
    """),
}  # fmt: skip


@pytest.mark.parametrize("kind", HANG_UPS)
def test_a_client_hangs_up_at_the_same_place(project, serve, runs, kind):
    server, start, code = HANG_UPS[kind]
    write(project, start, code)
    lines = (time.sleep(0.05) or b"line %d\n" % n for n in range(200))
    project.stage.routes["/slow"] = lambda handler, hit: handler.stream(lines)
    with serve(server) as client:
        with socket.create_connection((client.base_url.host, client.base_url.port)) as connection:
            connection.sendall(b"GET /chat HTTP/1.1\r\nhost: shop\r\n\r\n")
            assert any(b"line 2" in line for line in connection.makefile("rb"))
        [run] = runs(1)
    assert "line 2" in run.result["body"] and "line 199" not in run.result["body"]
    for _ in range(3):
        project.exact(run)


@pytest.mark.parametrize(("server", "start"), [("uvicorn", FASTAPI), ("gunicorn", FLASK)])
def test_a_body_that_was_not_read_cannot_pass_for_an_empty_one(project, serve, runs, server, start):
    is_asgi = server == "uvicorn"
    write(
        project,
        start,
        "@app.post('/chat')\n" + ("async def chat(request: Request):" if is_asgi else "def chat():") + " return 'no'",
    )
    with serve(server) as client:
        client.post("/chat", content=b"Hello")
    [run] = runs(1)
    project.exact(run)
    project.edit("return 'no'", f"{'await request.body()' if is_asgi else 'flask.request.get_data()'}; return 'no'")
    assert "more of the request's body" in project.diverged(run).reason


def slack(body=b"{}"):
    return "v0=" + hmac.new(TOKEN.encode(), body, hashlib.sha256).hexdigest()


SIGN_INS = {  # How the route knows its caller, and the header of a caller who is let in.
    "variable": ('request.headers["x-api-key"] == os.environ["SHOP_API_KEY"]', {"x-api-key": TOKEN}),
    "listed": (f'request.headers["authorization"][7:] in {{"{TOKEN}x": "ann"}}', {"authorization": f"Bearer {TOKEN}x"}),
    "hashed": ('"yes" in get("/keys/" + hashlib.sha256(request.cookies["sid"].encode()).hexdigest())', {"cookie": f"lang=de; sid={TOKEN}x"}),
    "basic": ('hmac.compare_digest((await fastapi.security.HTTPBasic()(request)).password, os.environ["SHOP_API_KEY"])', {"authorization": httpx.BasicAuth("ann", TOKEN)._auth_header}),
    "webhook": ('hmac.compare_digest(request.headers["x-slack-signature"], "v0=" + hmac.new(os.environ["SHOP_API_KEY"].encode(), await request.body(), "sha256").hexdigest())', {"x-slack-signature": slack()}),
}  # fmt: skip


@pytest.mark.parametrize("kind", SIGN_INS)
def test_a_route_behind_a_sign_in_replays_without_the_credential(project, serve, runs, laptop, monkeypatch, kind):
    check, headers = SIGN_INS[kind]
    monkeypatch.setenv("SHOP_API_KEY", TOKEN)
    project.stage.routes[f"/keys/{hashlib.sha256(f'{TOKEN}x'.encode()).hexdigest()}"] = lambda handler, hit: (
        handler.reply(b"yes")
    )
    write(project, FASTAPI, f"""
        import fastapi.security
        @app.post("/chat")
        async def chat(request: Request):
            if not ({check}):
                raise HTTPException(401)
            return ask("Hi")
    """)  # fmt: skip
    [(name, value)] = headers.items()
    with serve("uvicorn") as client:
        assert client.post("/chat", content=b"{}", headers=headers).status_code == 200
        assert client.post("/chat", content=b"{}", headers={name: value[:-8] + "0000" + value[-4:]}).status_code == 401
    assert TOKEN.encode() not in project.stored() and value[-20:].encode() not in project.stored()
    for run in runs(2):
        passes(project, run)
    project.repo.pack(runs(2), "both.tine")
    laptop()
    assert {passes(project, run) and run.result["status"] for run in project.repo.runs("both.tine")} == {200, 401}


def test_a_token_of_an_identity_provider_replays_and_its_claims_still_count(project, serve, runs):
    key = rsa.generate_private_key(65537, 2048)
    public = jwt.algorithms.RSAAlgorithm.to_jwk(key.public_key(), as_dict=True) | {"kid": "one"}
    project.stage.routes["/jwks"] = lambda handler, hit: handler.reply({"keys": [public]})
    write(project, FASTAPI, """
        import jwt
        keys = jwt.PyJWKClient(STAGE + "/jwks")
        @app.get("/me")
        def me(authorization: str = Header()):
            token = authorization.split()[1]
            return jwt.decode(token, keys.get_signing_key_from_jwt(token), ["RS256"], audience="shop")["sub"]
    """)  # fmt: skip
    token = jwt.encode({"sub": "ann", "aud": "shop", "exp": int(time.time()) + 100}, key, "RS256", {"kid": "one"})
    with serve("uvicorn") as client:
        assert [client.get("/me", headers={"authorization": f"Bearer {token}"}).json() for _ in "12"] == ["ann", "ann"]
    assert token[-40:].encode() not in project.stored()
    run = runs(2)[1]
    replay = passes(project, run)
    assert replay.verdict == "equivalent" and any("credential by jwt" in note for note in replay.notes)
    project.edit('audience="shop"', 'audience="bank"')
    project.diverged(run)


def test_options_are_checked_when_the_middleware_is_made():
    with pytest.raises(tine.InputError, match="names no routes"):
        tine.ASGIMiddleware(None, exclude=["health"])


def test_a_changed_comparison_is_not_given_its_recorded_result(project, serve, runs, monkeypatch):
    monkeypatch.setenv("SHOP_API_KEY", TOKEN)
    monkeypatch.setenv("ADMIN_API_KEY", TOKEN[::-1])
    write(project, FASTAPI, """
        KEY, ADMIN = os.environ["SHOP_API_KEY"], os.environ["ADMIN_API_KEY"]
        @app.get("/chat")
        def chat(x_api_key: str = Header(), user: str = "ann"):
            return hmac.compare_digest(x_api_key, KEY) and hmac.compare_digest(user, "ann") and ask("Hi")
    """)  # fmt: skip
    with serve("uvicorn") as client:
        client.get("/chat", headers={"x-api-key": TOKEN}), client.get("/chat", headers={"x-api-key": TOKEN.lower()})
    let_in, turned_away = runs(2)
    for run, old, new in (
        (let_in, "x_api_key, KEY", "x_api_key, ADMIN"),
        (let_in, 'user, "ann"', 'user, "bob"'),
        (turned_away, "x_api_key, KEY", "x_api_key, x_api_key"),
    ):
        project.edit(old, new)
        project.diverged(run)
        project.edit(new, old)
    project.exact(let_in), project.exact(turned_away)


def test_a_token_that_is_saved_before_it_is_issued_is_not_stored(project, serve, runs):
    write(project, FASTAPI, """
        import secrets
        @app.post("/sign-in")
        def sign_in():
            post("/save", ["ann", token := secrets.token_urlsafe()])
            return token
    """)  # fmt: skip
    with serve("uvicorn") as client:
        token = client.post("/sign-in").json()
    [run] = runs(1)
    assert token.encode() not in project.stored()
    passes(project, run)


def test_django_s_own_sign_in_form(project, serve, runs, monkeypatch):
    monkeypatch.setenv("DJANGO_SUPERUSER_PASSWORD", TOKEN)
    for command in (
        "django-admin startproject shop .",
        "python manage.py migrate",
        "python manage.py createsuperuser --noinput --username ann --email ann@example.com",
    ):
        subprocess.run(command.split(), check=True, capture_output=True)
    monkeypatch.delenv("DJANGO_SUPERUSER_PASSWORD")
    project.edit("import os", "import os, tine", "shop/wsgi.py")
    project.edit("= get_wsgi_application()", "= tine.WSGIMiddleware(get_wsgi_application())", "shop/wsgi.py")
    with serve("gunicorn", "shop.wsgi") as client:
        [csrf] = re.findall(r'value="(\w{64})"', client.get("/admin/login/").text)
        form = {"username": "ann", "password": TOKEN, "csrfmiddlewaretoken": csrf}
        assert client.post("/admin/login/", data=form).status_code == 302
    recorded, stored = runs(2), project.stored()
    assert [secret for secret in (TOKEN, csrf, *client.cookies.values()) if secret.encode() in stored] == []
    for run in recorded:
        passes(project, run)


def test_a_long_body_does_not_keep_the_search_for_tokens_busy(project, serve):
    write(project, FASTAPI, "@app.post('/chat')\nasync def chat(request: Request): return len(await request.body())")
    with serve("uvicorn") as client:
        assert client.post("/chat", content=b"csrf" * 500_000).json() == 2_000_000


def test_the_code_of_an_oauth_sign_in_is_not_stored(project, serve, runs):
    write(project, FASTAPI, """
        @app.get("/callback")
        def callback(code: str, state: str = ""):
            return httpx.post(STAGE + "/token", data={"code": code}).status_code
    """)  # fmt: skip
    with serve("uvicorn") as client:
        client.get("/callback", params={"code": f"4/{TOKEN}", "state": "f3Kd81LmQz"})
        client.get("/callback", params={"code": "SUMMER-SALE-2027"})
        assert TOKEN.encode() in project.stage.hits[0].body
    found = runs(2)
    assert TOKEN.encode() not in project.stored()
    assert any("SUMMER-SALE-2027" in run.arguments["url"] for run in found)
    for run in found:
        passes(project, run)
