"""Running the code that made a run, or that of a commit."""

import base64
import json
import os
import shutil
import subprocess
import sys

import pytest
from msgspec.structs import replace

import tine
from tine.objects.codec import encode
from tine.objects.model import Layout

AGENT = "import prices\npost('/refund', {'cents': prices.CENTS, 'prompt': open('prompt.txt').read()})\n"
KEY = "Zx81kLq0Pw7Rt5Yv3Nm2"


def git(*words):
    who = ["-c", "user.name=A", "-c", "user.email=a@example.com"]
    return subprocess.run(["git", *who, *words], check=True, capture_output=True, text=True).stdout.strip()


def commit():
    git("init", "-q")
    git("add", "--", ".", ":!*.pyc")
    git("commit", "-qm", "A change")
    return git("rev-parse", "HEAD")


@pytest.fixture
def shop(project):
    project.write(AGENT)
    (project / "prices.py").write_text("CENTS = 10\n")
    (project / "prompt.txt").write_text("Be polite")
    return project


def move_on(project):
    (project / "prices.py").write_text("CENTS = 2000\n")
    (project / "prompt.txt").write_text("Be brief")


def on(project, run, code, **options):
    before = project.files()
    replay = run.replay(code=code, **options)
    assert project.files() == before and project.stage.hits == []
    return replay


def forged(project, run, **fields):
    record = replace(run._record, manifest=replace(run.manifest, **fields))
    return project.repo.get(project.repo._store.write(lambda batch: batch.put("run", encode(record))))


def test_a_run_notes_its_commit_and_whether_the_tree_was_dirty(shop, monkeypatch):
    outside = shop.record("import prices\nprint(prices.CENTS)")
    head = commit()
    outside.save("run.tine")
    clean = shop.record()
    (shop / "new.py").touch()
    dirty = shop.record()
    kept = shop.record(keep_code=True)
    monkeypatch.setenv("PATH", "/nowhere")
    without_git = shop.record()
    assert outside.manifest.checkout is None and without_git.manifest.checkout is None
    assert [(run.manifest.checkout.commit, run.manifest.checkout.dirty) for run in (clean, dirty)] == [
        (head, False),
        (head, True),
    ]
    assert len({run.root for run in (outside, clean, dirty, kept, without_git)}) == 1


def test_git_gives_the_recorded_code_or_any_other(shop):
    first = commit()
    run = shop.record()
    move_on(shop)
    commit()
    (shop / "prices.py").write_text("CENTS = 30000\n")
    assert on(shop, run, "recorded").verdict == on(shop, run, "HEAD~1").verdict == "exact"
    assert on(shop, run, "recorded").commit == first
    assert on(shop, run, "HEAD").divergence.changed[0].lines[1:] == ["-CENTS = 10", "+CENTS = 2000"]
    assert "    -CENTS = 10\n    +CENTS = 30000\n" in shop.tine("replay", code=1).stdout
    assert shop.json("replay", code=1)["divergence"]["changed"][0]["lines"][-1] == "+CENTS = 30000"
    for wrong in ("nothing", "--all", ""):
        with pytest.raises(tine.InputError, match="git knows no commit"):
            run.replay(code=wrong)


def test_the_debugger_shows_the_recorded_code(shop):
    shop.record(keep_code=True)
    move_on(shop)
    shown = shop.tine("debug", "--code", "recorded", input="p f'{prices.CENTS} cents'\ncontinue\n").stdout
    assert "'10 cents'" in shown and "exact" in shown


def test_a_dirty_run_names_what_git_cannot_give(shop):
    head = commit()
    move_on(shop)
    run = shop.record()
    still_there = on(shop, run, "recorded")
    assert still_there.verdict == "exact" and "git cannot give prices.py, prompt.txt" in str(still_there.notes)
    git("checkout", "prices.py")
    refusal = on(shop, run, "recorded").refusal
    assert "the recorded prices.py: the tree was dirty" in refusal.message and head[:12] in refusal.hint
    with pytest.raises(tine.RefusedError, match=r"prices\.py"):
        run.rerun(code="recorded")


def test_kept_code_travels_and_needs_consent(shop, tmp_path, monkeypatch):
    run, again = shop.record(keep_code=True), shop.record(keep_code=True)
    assert run._record.kept_code == again._record.kept_code
    assert sorted(run._record.kept_code) == ["agent.py", "prices.py", "prompt.txt"]
    shop.tine("push", tmp_path / "remote", run.id)
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path / "elsewhere")
    shop.tine("pull", tmp_path / "remote")
    shop.tine("gc")
    pulled = tine.open().get(run.id)
    assert pulled.verify().ok
    assert pulled.replay(code="recorded").verdict == "refused"
    assert pulled.replay([sys.executable, "agent.py"], code="recorded").verdict == "refused"
    assert pulled.replay(code="recorded", trust=True).verdict == "exact"
    assert os.listdir() == [".tine"]


def test_kept_code_is_scrubbed_and_says_so(shop):
    secrets = f"""
        api_key = "{KEY}a"
        secret: str = "{KEY}b"
        password = __import__("os").getenv("DB_PASSWORD", "{KEY}c")
        database = "postgres://shop:pw12345@db/shop"
        bland = "{KEY}d"
        owner = "ada@example.com"
        CENTS = 10
    """
    (shop / "prices.py").write_text(secrets.replace("        ", ""))
    code = "import prices\npost('/refund', [prices.CENTS, prices.owner], authorization=prices.bland)"
    run = shop.record(code, keep_code=True, redact=["email"])
    assert [word for word in (KEY, "pw12345", "ada@") if word.encode() in shop.stored()] == []
    shop.edit("CENTS = 10", "CENTS = 200", "prices.py")
    replay = on(shop, run, "recorded")
    assert replay.verdict == "exact" and "scrubbed from prices.py" in str(replay.notes)
    assert [line for line in run.replay().divergence.changed[0].lines if line[0] in "+-"] == [
        "-CENTS = 10",
        "+CENTS = 200",
    ]
    assert "prices.py: scrubbed" in shop.tine("audit").stdout
    with pytest.raises(tine.RefusedError, match="placeholder"):
        run.rerun(code="recorded", allow_effects=["*"])


def test_an_erasure_takes_the_kept_file_too(shop):
    (shop / "prompt.txt").write_text("Ada lives at 12 Elm Street")
    run = shop.record(keep_code=True)
    shop.tine("erase", run.id, "--step", 1)
    assert b"Elm Street" not in shop.stored() and shop.json("verify", run.id)["ok"]
    assert on(shop, shop.repo.get(run.id), "recorded").verdict == "refused"


def test_a_rerun_on_the_recorded_code_keeps_it(shop):
    run = shop.record("import prices\nprint(ask(str(prices.CENTS)))", keep_code=True)
    move_on(shop)
    rerun = run.fork(1, model="other").rerun(code="recorded")
    shop.stage.hits = []
    assert rerun.manifest.code == run.manifest.code and rerun._record.kept_code == run._record.kept_code
    assert on(shop, rerun, "recorded").verdict == "exact" and rerun.replay().verdict == "diverged"


@pytest.mark.parametrize("in_git", [True, False])
def test_modules_outside_the_working_folder_are_the_recorded_ones(shop, monkeypatch, in_git):
    for name, folder in (("agent.py", "app"), ("prompt.txt", "app"), ("prices.py", "lib")):
        (shop / folder).mkdir(exist_ok=True)
        shutil.move(name, folder)
    if in_git:
        commit()
    monkeypatch.chdir("app")
    monkeypatch.setenv("PYTHONPATH", str(shop / "lib"))
    run = shop.repo.record([sys.executable, shop / "app/agent.py"], keep_code=not in_git)
    shop.stage.hits = []
    for name in ("app/agent.py", "lib/prices.py"):
        (shop / name).write_text("raise SystemExit(3)")
    replay = on(shop, run, "recorded")
    assert replay.verdict == "exact" and replay.code == run.manifest.code


def test_the_projects_own_command_need_not_be_installed(shop, tmp_path, monkeypatch):
    (script := tmp_path / "env/bin/shop").parent.mkdir(parents=True)
    script.write_text(f"#!{sys.executable}\nimport agent\n")
    script.chmod(0o755)
    with monkeypatch.context() as installed:
        installed.setenv("PYTHONPATH", str(shop.folder))
        run, shop.stage.hits = shop.repo.record([script], keep_code=True), []
    script.unlink()
    move_on(shop)
    assert on(shop, run, "recorded").verdict == "exact"


def test_todays_module_never_passes_for_the_recorded_one(shop):
    run = shop.record(f"sys.path.insert(0, {str(shop.folder)!r})\n{AGENT}", keep_code=True)
    (shop / "prices.py").write_text("CENTS = 5 + 5\n")
    assert "prices.py as it is today" in on(shop, run, "recorded").refusal.message


def test_no_path_leads_out_of_the_scratch_folder(shop, tmp_path):
    (tmp_path / "outside").mkdir()
    (shop / "link").symlink_to(tmp_path / "outside")
    commit()
    run = shop.record(keep_code=True)
    blob, up = run.manifest.code["prices.py"], "../" * 20 + str(tmp_path / "outside")

    def replayed(name, **fields):
        kept = replace(run._record, links=run._record.links | {f"code {name}": blob})
        made = replace(kept, manifest=replace(run.manifest, code=run.manifest.code | {name: blob}, **fields))
        id_ = shop.repo._store.write(lambda batch: batch.put("run", encode(made)))
        return on(shop, shop.repo.get(id_), "recorded", trust=True).verdict

    assert replayed(f"{up}/a.py") == replayed("a.py", layout=Layout(folder=up)) == "refused"
    assert replayed("link/a.py") == replayed(f"{tmp_path}/outside/a.py") == "exact"
    assert os.listdir(tmp_path / "outside") == []


def test_other_packages_are_named_with_a_remedy(shop):
    run = shop.record("import yaml\n" + AGENT, keep_code=True)
    assert "pyyaml" in run.manifest.packages and "not as recorded" not in str(on(shop, run, "recorded").notes)
    older = forged(shop, run, packages={"pyyaml": "5.1", "gone": "2.0", "prices": "1", "--index-url": "1"})
    notes = "\n".join(on(shop, older, "recorded", trust=True).notes)
    assert "gone 2.0 → not installed, pyyaml 5.1 → " in notes
    assert "uv pip install --python recorded-env gone==2.0 pyyaml==5.1`" in notes


def test_the_audit_and_the_attestation_name_the_code(shop):
    head = commit()
    run = shop.record()
    assert head in shop.tine("audit").stdout
    (shop / "prices.py").write_text("CENTS = 5 + 5\n")
    shop.tine("keygen", "-o", "key")
    for flags, is_recorded in ((["--code", "recorded"], True), ([], False)):
        shop.tine("replay", *flags, "--attest", "said.json", "--key", "key")
        claims = json.loads(base64.b64decode(json.loads((shop / "said.json").read_text())["payload"]))["predicate"]
        assert (claims["commit"], claims["dirty"], claims["recorded_code"]) == (head, not is_recorded, is_recorded)
        assert (claims["modules"] == run.manifest.code) == is_recorded
    assert f"{head}, with changes" in shop.tine("verify", "said.json").stdout


@pytest.mark.parametrize(
    "code",
    [
        "tine.record(keep_code=True)\nhandle()",
        "handle = tine.entry(handle)\nif __name__ == '__main__':\n    move_on()\n    handle()",
        "app = tine.WSGIMiddleware(handle, keep_code=True)\nif __name__ == '__main__':\n    serve()",
    ],
    ids=["record", "entry", "middleware"],
)
def test_a_program_that_records_itself_keeps_the_code_that_it_loaded(shop, code):
    shop.write(f"""
import tine, prices, wsgiref.util
def move_on():
    os.system("echo CENTS = 500 > prices.py")
def handle(environ=None, start=None):
    start and start("200 OK", [])
    return [post('/refund', [prices.CENTS, open('prompt.txt').read()]).encode()]
def serve():
    wsgiref.util.setup_testing_defaults(environ := {{}})
    list(answer := app(environ, lambda *_: None))
    answer.close()
{code}""")
    (shop / "tine.toml").write_text("" if "keep_code" in code else "keep_code = true")
    head = commit()
    subprocess.run([sys.executable, "agent.py"], check=True, env=os.environ | {"PYTHONHASHSEED": "1"})
    run, shop.stage.hits = shop.repo.get("HEAD"), []
    shutil.rmtree(".git")
    move_on(shop)
    assert run.manifest.checkout.commit == head
    assert on(shop, run, "recorded").verdict == "exact" and run.replay().verdict == "diverged"


def test_every_document_of_a_run_with_a_commit_and_kept_code_is_json(shop):
    head = commit()
    shop.tine("record", "--keep-code", "--", "python", "agent.py")
    manifest = shop.json("show")["manifest"]
    assert manifest["checkout"]["commit"] == head and manifest["layout"]["imports"]
    assert all(shop.json(verb) for verb in ("log", "audit", "verify", "replay"))
