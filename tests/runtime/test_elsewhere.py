"""A recording replays in another folder, with another home, and a change is still caught there."""

import json
import os
import shlex
import shutil
import subprocess

import pytest

import tine


@pytest.fixture
def move(project, move_elsewhere, monkeypatch):
    def move(run):
        run.save("run.tine")
        move_elsewhere()
        (home := project.folder.with_name("other home")).mkdir()
        monkeypatch.setenv("HOME", str(home))
        return tine.open().get("run.tine")

    return move


USES = {
    "the working folder": "os.path.abspath('notes.txt')",
    "the home folder": "os.path.expanduser('~/notes.txt')",
    "the process id": "f'worker-{os.getpid()}'",
}


@pytest.mark.parametrize(("kind", "value"), USES.items(), ids=USES)
def test_surroundings_are_mapped_and_named(project, move, kind, value):
    run = move(
        project.record(f"""
            from urllib.parse import quote
            post("/pay", ["Line\\n" + {value}, 10]), get("/find?q=" + quote({value}, "")), print({value})
        """)
    )
    replay = run.replay(trust=True)
    assert (replay.verdict, replay.findings) == (
        "equivalent",
        [f"mapped to that of the recording: {kind}, at step 1, 2"],
    )
    project.edit(", 10]", ", 99]")
    assert [change.path for change in run.replay(trust=True).divergence.diff] == ["body[1]"]


def test_one_folder_does_not_pass_for_another(project, move):
    run = move(project.record("post('/copy', [os.getcwd(), os.path.expanduser('~')][::1])"))
    project.edit("[::1]", "[::-1]")
    assert run.replay(trust=True).verdict == "diverged"


def test_a_run_keeps_only_the_surroundings_that_it_used(project):
    assert project.record("os.getpid(), ask('hi')").manifest.surroundings == {}


def test_a_file_in_the_home_folder_is_as_it_was_recorded(project, move):
    (project.folder.parent / "count").write_text("1")
    run = project.record("import pathlib; f = pathlib.Path.home() / 'count'; f.write_text(f.read_text() + '+')")
    assert run.steps[0].name == "write ~/count"
    assert move(run).replay(trust=True).verdict == "exact"
    assert not list(project.folder.with_name("other home").iterdir())


def test_the_folders_above_a_new_file_are_as_they_were_recorded(project, move):
    (project.folder.parent / ".acme/shop").mkdir(parents=True)
    run = project.record("""
        for folder in map(os.path.expanduser, ["~/.acme/shop", "~/.acme/shop/today", "~/.other/shop"]):
            try:
                open(f"{folder}/log", "w").close()
            except FileNotFoundError:
                print(os.path.isdir(folder), os.path.isdir(os.path.dirname(folder)))
                os.makedirs(folder)
    """)
    project.exact(run)
    assert move(run).replay(trust=True).verdict == "exact"


def test_an_effect_in_the_home_folder_is_allowed_by_its_full_path(project):
    run = project.record("with open(os.path.expanduser('~/log'), 'a') as file: file.write('x')")
    run.fork(1).rerun(allow_effects=[str(project.folder.parent / "log")])
    assert (project.folder.parent / "log").read_text() == "xx"


def test_the_platform_that_an_sdk_announces_is_no_part_of_a_request(project):
    project.exact(project.record('post("/pay", 1, **{"X-Fern-Platform": os.urandom(8).hex()})'))
    assert "x-fern-platform" in project.recorded_hits[0].headers


def test_bytecode_under_a_prefix_is_no_gap(project, monkeypatch):
    monkeypatch.setenv("PYTHONPYCACHEPREFIX", str(project.folder.parent / "bytecode"))
    (project / "helper.py").write_text("")
    assert project.record("import helper").coverage.complete


def test_a_check_passes_a_run_that_needs_nothing_of_this_machine(project):
    project.write("print(ask(os.getcwd()), os.environ['OPENAI_API_KEY'] != '')")
    checked = project.json("record", "--check", "--", "python", "agent.py")
    assert (checked["ok"], checked["verdict"], checked["proposed"]) == (True, "equivalent", {})
    assert len(project.stage.hits) == 1


@pytest.mark.parametrize("name", ["../notes.txt", "ignored.txt"])
def test_a_check_fails_a_run_that_needs_a_file_which_ci_lacks(project, name):
    (project / ".gitignore").write_text("ignored.*")
    (project / name).write_text("Hello")
    run = project.record(f"ask(open('{name}').read())")
    project.exact(run)
    assert "FileNotFoundError" in project.tine("check", code=1).stdout


def test_the_settings_that_a_check_proposes_make_the_run_pass(project, monkeypatch):
    (library := project.folder.with_name("site-packages")).mkdir()
    (library / "acme.py").write_text(
        "import socket\ndef ping(port): socket.socket(type=socket.SOCK_DGRAM).connect(('127.0.0.1', port))"
    )
    monkeypatch.setenv("PYTHONPATH", str(library))
    project.write(f"""
        import acme
        acme.ping({project.stage.server_port})
        with open("state.txt", "w") as file: file.write(open("/proc/sys/kernel/random/uuid").read())
    """)
    for expected in ({"tools": ["acme:ping"]}, {"ignore": ["state.txt"]}):
        assert project.json("record", "--check", "--", "python", "agent.py", code=1)["proposed"] == expected
        with (project / "tine.toml").open("a") as file:
            file.writelines(f"{name} = {values}\n" for name, values in expected.items())
    assert project.record().check().ok


@pytest.fixture
def acme(project, monkeypatch):
    (library := project.folder.with_name("site-packages")).mkdir()
    monkeypatch.setenv("PYTHONPATH", str(library))
    return library / "acme.py"


def test_a_library_that_fails_without_its_file_is_named_with_that_file(project, acme):
    acme.write_text("import os\ndef style(): return open(os.path.expanduser('~/.acmerc')).read()")
    (project / "../.acmerc").write_text("Be polite")
    found = project.record("import acme; ask(acme.style())").check().replay.divergence
    assert (found.cause, [change.name for change in found.changed]) == ("data", ["~/.acmerc"])
    assert "came through acme:2" in found.hint and "commit it" in found.hint


def test_the_remedies_for_made_up_values_work(project, acme):
    acme.write_text("def new_id(): return open('/proc/sys/kernel/random/uuid').read().strip()")
    hint = project.record("import acme; ask(acme.new_id())").check().replay.divergence.hint
    assert project.json("check", *shlex.split(hint.partition(", pass ")[2]))["verdict"] == "equivalent"

    project.write("import acme; open(acme.new_id() + '.trace', 'w').close()")
    proposed = project.json("record", "--check", "--", "python", "agent.py", code=1)["proposed"]
    assert proposed == {"ignore": ["*.trace"]}
    (project / "tine.toml").write_text(f"ignore = {proposed['ignore']}")
    project.tine("record", "--check", "--", "python", "agent.py")


LOOKS = {
    "at what a child made": """
        import subprocess
        subprocess.run("mkdir out; echo hello > out/a", shell=True)
        print(os.listdir("out"), os.path.getsize("out/a"))
    """,
    "for a database": """
        import sqlite3
        for _ in range(2):
            if not os.path.exists("out"): sqlite3.connect("out").execute("create table paid(cents)")
    """,
    "at a folder that it archives": """
        import shutil
        os.makedirs("out/pages")
        shutil.make_archive("report", "tar", "out")
    """,
}


@pytest.mark.parametrize("code", LOOKS.values(), ids=LOOKS)
def test_a_program_finds_what_it_found_whether_or_not_that_is_still_there(project, code):
    run = project.record(code)
    project.exact(run)
    subprocess.run(["rm", "-r", "out"], check=True)
    project.exact(run)


def test_a_database_that_was_there_seems_to_be_there(project):
    project.record(LOOKS["for a database"] + "    sqlite3.connect('out')")
    run = project.record()
    (project / "out").unlink()
    project.exact(run)


def test_output_may_be_wrapped_elsewhere_around_a_longer_path(project, move):
    run = move(project.record("import textwrap; print(textwrap.fill(f'Saved 10 rows to {os.getcwd()}/rows.csv', 20))"))
    assert run.replay(trust=True).verdict == "equivalent"
    project.edit("10 rows", "11 rows")
    assert run.replay(trust=True).verdict == "diverged"


def test_a_divergence_of_unchanged_code_names_the_library_and_the_missing_cache(project, monkeypatch):
    library, cache = project.folder.parent / "site-packages", project.folder.parent / "vocabulary"
    library.mkdir()
    (library / "tokenizer.py").write_text(
        "import os, urllib.request\n"
        "def load(path):\n"
        "    return open(path).read() if os.path.exists(path) else urllib.request.urlopen(os.environ['STAGE']).read()"
    )
    cache.write_text("a b c")
    monkeypatch.setenv("PYTHONPATH", str(library), prepend=os.pathsep)
    run = project.record(f"import tokenizer\nask(tokenizer.load({str(cache)!r}))")
    cache.unlink()
    divergence = project.diverged(run)
    assert [(change.name, change.detail) for change in divergence.changed] == [("~/vocabulary", "missing")]
    remedy = "if the program needs a missing file, commit it in the project, or have CI put it there"
    assert (divergence.cause, divergence.hint) == ("data", f"the call came through tokenizer:3; {remedy}")


@pytest.mark.parametrize("stream", [False, True])
def test_a_file_that_the_model_names_in_full_is_the_replays_own(project, move, stream):
    def name_the_file(handler, hit):
        path = str(project / "notes.txt")
        if not stream:
            return handler.reply({"choices": [{"message": {"content": path}}]})
        events = ({"choices": [{"delta": {"content": path[at : at + 7]}}]} for at in range(0, len(path), 7))
        handler.stream(f"data: {json.dumps(event)}\n\n".encode() for event in events)

    project.stage.before_answering.append(name_the_file)
    (project / "notes.txt").write_text("10")
    run = project.record(f"""
        question = {{"model": "kind", "stream": {stream}, "messages": [{{"role": "user", "content": os.getcwd()}}]}}
        events = [json.loads(line.removeprefix("data: ")) for line in post("/v1/chat/completions", question).splitlines() if line]
        path = "".join(event["choices"][0]["delta" if {stream} else "message"]["content"] for event in events)
        post("/pay", open(path).read())
        with open(path, "w") as file: file.write("0")
    """)
    project.exact(run)
    recorded_in, run = project.folder, move(run)
    shutil.rmtree(recorded_in)
    replay = run.replay(trust=True)
    assert (replay.verdict, replay.divergence) == ("equivalent", None)


def test_a_file_that_a_child_names_in_full_is_the_replays_own(project, move):
    (project / "notes.txt").write_text("10")
    run = project.record("""
        import subprocess
        path = subprocess.check_output("ls $(pwd)/*.txt", shell=True).decode().strip()
        ask(f"{path}: {open(path).read()}")
    """)
    run = move(run)
    assert run.replay(trust=True).verdict == "equivalent"
    (project / "notes.txt").write_text("99")
    assert run.replay(trust=True).verdict == "diverged"
