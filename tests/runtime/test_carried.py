"""What a replay needs of the recording's machine travels with the run, and no secret does."""

import base64
import json
import os
import shutil

import pytest
from cryptography.hazmat.primitives.asymmetric import rsa
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

import tine

SECRET, BLAND_SECRET = "wJq8rXUtnF3MI7K7MDzNG9bPxRfiCY0a", "Zk3Lq9Vb27XcN5tRw81YhGd4"
VOCABULARY = "".join(f"word{n} {n}\n" for n in range(5000))
TOKENIZER = """
import os, urllib.request
def size(path):
    path = os.path.expandvars(os.path.expanduser(path))
    if os.path.isdir(os.path.dirname(path)) and os.path.exists(path):
        return len(open(path).read().split())
    return len(urllib.request.urlopen(os.environ["STAGE"]).read().split())
"""


@pytest.fixture(autouse=True)
def home(project, monkeypatch):
    """Returns a function that writes a file in the home folder."""
    (library := project.folder.with_name("site-packages")).mkdir()
    for name in ("tokenizer", "tiktoken"):
        (library / f"{name}.py").write_text(TOKENIZER)
    folder = project.folder.with_name("home")
    (folder / "tmp").mkdir(parents=True)
    variables = {"PYTHONPATH": library, "HOME": folder, "TMPDIR": folder / "tmp", "AWS_EC2_METADATA_DISABLED": "true"}
    for name, value in variables.items():
        monkeypatch.setenv(name, str(value))

    def write(name, text):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
        return folder / name

    return write


@pytest.fixture
def move(project, move_elsewhere, monkeypatch):
    def move(run):
        run.save("run.tine")
        move_elsewhere()
        shutil.rmtree(os.environ["HOME"])
        for name in ("HOME", "TMPDIR"):
            (folder := project.folder.with_name(f"other-{name}")).mkdir()
            monkeypatch.setenv(name, str(folder))
        return tine.open().get("run.tine")

    return move


def stood_in(project, run):
    replay = run.replay(trust=True)
    assert (replay.verdict, replay.divergence) == ("equivalent", None)
    assert not os.listdir(os.environ["HOME"]) and project.stage.hits == []
    return " ".join(finding for finding in replay.findings if "stood in" in finding)


def jwt(**claims):
    parts = (base64.urlsafe_b64encode(json.dumps(part).encode()).decode() for part in ({"alg": "HS256"}, claims))
    return ".".join([*(part.rstrip("=") for part in parts), SECRET])


@pytest.mark.parametrize(
    ("library", "file", "path"),
    [
        ("tokenizer", ".cache/acme/words", "~/.cache/acme/words"),
        ("tiktoken", "tmp/data-gym-cache/a", "$TMPDIR/data-gym-cache/a"),
    ],
)
def test_a_download_travels_and_hides_no_change(project, home, move, library, file, path):
    home(file, VOCABULARY)
    run = project.record(f"import {library}; ask(str({library}.size('{path}'))), ask('More?')")
    project.exact(run)
    home(file, VOCABULARY + "another")
    project.diverged(run)
    run = move(run)
    assert os.path.basename(file) in stood_in(project, run)
    branch = run.fork(2, model="stern").rerun(trust=True)
    assert branch.replay().verdict == "equivalent"


def test_the_users_own_files_do_not_travel(project, home):
    for name in ("notes.txt", ".cache/mine", "prompts.json"):
        home(name, f'{{"text": "private words in {name}"}}')
    run = project.record("""
        import tokenizer
        tokenizer.size("~/notes.txt"), tokenizer.size("~/prompts.json"), open(os.path.expanduser("~/.cache/mine"))
    """)
    assert len(run.manifest.files) == 3 and b"private words" not in project.stored()


def test_aws_settings_travel_without_their_secrets(project, home, move):
    keys = f"aws_access_key_id = AKIAQ3W7E9R2T5Y8U1I4\naws_secret_access_key = {SECRET}\n"
    home(".aws/credentials", f"[shop]\n{keys}\n[other]\nseed = {BLAND_SECRET}\n")
    home(".aws/config", "[profile shop]\nregion = eu-west-1\n")
    run = project.record("""
        import boto3
        client = boto3.Session(profile_name="shop").client("bedrock-runtime", endpoint_url=STAGE)
        print(client.converse(modelId="kind", messages=[{"role": "user", "content": [{"text": "Hi"}]}])["output"])
    """)
    assert not [secret for secret in (SECRET, BLAND_SECRET, "AKIAQ3W7") if secret.encode() in project.stored()]
    run = move(run)
    assert "~/.aws/credentials" in stood_in(project, run)
    assert "ProfileNotFound" in run.fork(1).rerun(trust=True).outcome.exception  # It gets no made-up settings.
    project.edit('"Hi"', '"Bye"')
    divergence = run.replay(trust=True).divergence
    assert [change.name for change in divergence.changed] == ["agent.py"] and "Bye" in str(divergence.diff)


def test_a_service_account_signs_with_another_key(project, home, move, monkeypatch):
    key = rsa.generate_private_key(65537, 2048).private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
    account = {"type": "service_account", "private_key": key.decode(), "private_key_id": os.urandom(20).hex()}
    account |= {"client_email": "agent@shop.example", "token_uri": f"{project.stage.url}/token"}
    monkeypatch.setenv("ACCOUNT_FILE", str(home("keys/shop.json", json.dumps(account))))
    project.stage.routes["/token"] = lambda handler, _: handler.reply({"access_token": SECRET, "expires_in": 3600})
    run = project.record("""
        from google.auth.transport.requests import Request
        from google.oauth2.service_account import Credentials
        account = Credentials.from_service_account_file(os.environ["ACCOUNT_FILE"], scopes=["read"])
        account.refresh(Request())
        get("/orders", authorization=f"Bearer {account.token}")
    """)
    assert key.splitlines()[5] not in project.stored() and SECRET.encode() not in project.stored()
    monkeypatch.delenv("ACCOUNT_FILE")
    run = move(run)
    assert "shop.json" in stood_in(project, run)


@pytest.mark.parametrize(
    "token",
    ["os.environ['SHOP_TOKEN']", "json.load(open(os.path.expanduser('~/.shop/login.json')))['access_token']"],
    ids=["variable", "file"],
)
def test_the_claims_of_a_jwt_travel(project, home, move, monkeypatch, token):
    monkeypatch.setenv("SHOP_TOKEN", jwt(tenant="kettles"))
    home(".shop/login.json", json.dumps({"access_token": jwt(tenant="pans")}))
    run = project.record(f"""
        import base64
        token = {token}
        claims = json.loads(base64.urlsafe_b64decode(token.split(".")[1] + "=="))
        post("/" + claims["tenant"], {{"note": token}}, authorization="Bearer " + token)
    """)
    assert SECRET.encode() not in project.stored()
    project.exact(run)
    monkeypatch.delenv("SHOP_TOKEN")
    replay = move(run).replay(trust=True)
    assert replay.divergence is None and replay.verdict in ("exact", "equivalent")
