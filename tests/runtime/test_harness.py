import json
import os
import shutil
import ssl
import subprocess
import tempfile
import threading
import time
import urllib.error
import urllib.request

import pytest
import trustme

import tine
from tests.project import NODE_MODULES, allows_mounts, needs
from tests.stage import KEY, Stage, closed_port
from tine import sandbox
from tine.runtime.harness import family

FETCH = """
import fs from "node:fs";
const BASE = process.env.OPENAI_BASE_URL;
const send = (content, extra = {}, options = {}) => fetch(`${BASE}/chat/completions`, {
  method: "POST",
  headers: { "content-type": "application/json", authorization: `Bearer ${process.env.OPENAI_API_KEY}` },
  body: JSON.stringify({ model: "kind", messages: [{ role: "user", content }], ...extra }),
  ...options,
});
const ask = async (content) => (await (await send(content)).json()).choices[0].message.content;
"""
EDITOR = """
const answer = await ask(fs.readFileSync("src/notes.txt", "utf8"));
fs.appendFileSync("src/notes.txt", answer);
fs.rmSync("old.txt");
console.log(await ask(answer));
"""


@pytest.fixture
def record(project):
    needs(shutil.which("node"), "install Node 18 or later")

    def record(code, *flags, prelude=FETCH):
        (project / "harness.mjs").write_text(prelude + code)
        run = project.repo.get(project.json("record", "--proxy", *flags, "--", "node", "harness.mjs")["run"])
        project.recorded_hits, project.stage.hits = project.stage.hits, []
        return run

    return record


@pytest.fixture
def edited(project, record):
    (project / "src").mkdir()
    for name, text in {
        "src/notes.txt": "Tidy this.",
        "old.txt": "old",
        ".gitignore": "*.log",
        "src/big.log": "unkept",
    }.items():
        (project / name).write_text(text)
    return record(EDITOR)


def replayed(project, run, *words, **options):
    before = project.files()
    replay = run.replay(["node", "harness.mjs", *words], **options)
    assert project.stage.hits == [] and project.files() == before
    return replay


def test_it_replays_in_its_folder_as_it_was(project, edited, monkeypatch):
    assert [step.name for step in edited.steps] == ["kind", "kind", "delete old.txt", "write src/notes.txt"]
    assert project.recorded_hits[0].headers["authorization"] == f"Bearer {KEY}"
    assert KEY.encode() not in project.stored() and b"unkept" not in project.stored()
    assert [gap.boundary for gap in edited.coverage.gaps] == ["harness"]
    monkeypatch.delenv("OPENAI_API_KEY")
    monkeypatch.delenv("OPENAI_BASE_URL")
    replay = replayed(project, edited)
    assert (replay.verdict, replay.root) == ("exact", edited.root)


def test_the_harness_must_be_given(project, edited):
    for verb in ("replay", "rerun"):
        assert "-- node harness.mjs" in project.tine(verb, "--trust", code=4).stderr
    assert "harness run" in project.tine("resume", code=4).stderr


@pytest.mark.parametrize(
    ("old", "new", "step"), [("ask(answer)", "ask('other')", 2), ('txt", answer', 'txt", "other"', 4)]
)
def test_a_changed_script_diverges(project, edited, old, new, step):
    project.edit(old, new, "harness.mjs")
    divergence = replayed(project, edited).divergence
    assert divergence.step == step and "other" in str(divergence.diff[0])


def test_a_rerun_shows_its_changes_and_makes_none(project, edited):
    before = project.files()
    branch = edited.fork(1, model="other").rerun(["node", "harness.mjs"])
    assert [hit.json["model"] for hit in project.stage.hits] == ["other"] * 2 and project.files() == before
    assert [(step.name, step.origin) for step in branch.receipt.effects] == [
        ("delete old.txt", "simulated"),
        ("write src/notes.txt", "simulated"),
    ]
    assert b"Tidy this.Noted (other" in branch.step(4).contents().input
    project.stage.hits.clear()
    assert replayed(project, branch).verdict == "exact"


def test_a_rerun_moves_to_another_provider(project, edited):
    branch = edited.fork(2, model="anthropic:claude").rerun(["node", "harness.mjs"])
    assert [(hit.path, hit.json["model"]) for hit in project.stage.hits] == [("/v1/messages", "claude")]
    assert "Noted (claude" in branch.outcome.stdout
    project.stage.hits.clear()
    assert replayed(project, branch).verdict == "exact"


def test_from_a_file_on_another_machine(project, edited, move_elsewhere):
    edited.save("run.tine")
    move_elsewhere()
    shutil.rmtree("src")
    assert project.json("replay", "run.tine", "--", "node", "harness.mjs")["verdict"] == "exact"


def test_the_kernel_keeps_its_tools_from_the_world(project, record):
    needs(sandbox.level_with_port() == "kernel", "needs Landlock's network rules")
    run = record(f"""
await ask("hello");
await fetch(process.env.STAGE + "/pay", {{ method: "POST" }}).catch(() => {{}});
try {{ fs.appendFileSync({json.dumps(str(project.folder.parent / "outside"))}, "once"); }} catch {{}}
""")
    assert replayed(project, run).enforcement == "kernel"
    assert (project.folder.parent / "outside").read_text() == "once"


def test_volatile_text_is_reported_as_that(project, record):
    run = record("const now = `at ${Date.now()}`; await ask(now); console.log(now);")
    assert replayed(project, run).verdict == "diverged"
    replay = replayed(project, run, volatile=[r"at \d+"])
    assert (replay.verdict, replay.root) == ("equivalent", None) and r"at \d+, at step 1" in replay.notes[-1]
    project.edit("`at", "`not at", "harness.mjs")
    assert replayed(project, run, volatile=[r"at \d+"]).verdict == "diverged"
    assert (
        "malformed" in project.tine("record", "--proxy", "--volatile", "(", "--", "node", "harness.mjs", code=2).stderr
    )


def test_the_folders_path_is_volatile(project, record):
    replay = replayed(project, record("await ask(process.cwd());"))
    assert replay.verdict == "equivalent" and "working folder" in replay.notes[-1]


def test_a_named_harness_and_its_input(project, record):
    (project / "tine.toml").write_text('[harnesses]\nmine = ["node", "harness.mjs", "--ask={prompt}"]')
    (project / "harness.mjs").write_text(FETCH + 'await ask(process.argv[2] + fs.readFileSync(0, "utf8"));')
    project.tine("record", "--harness", "mine", "--prompt", "Hi", input=" there")
    assert project.stage.hits[0].json["messages"][0]["content"] == "--ask=Hi there"
    assert project.json("replay", "--harness", "mine")["verdict"] == "exact"
    assert project.json("rerun", "--harness", "mine", "--prompt", "Bye")["live"] == 1
    assert "they have mine" in project.tine("replay", "--harness", "yours", code=2).stderr


def test_the_official_package_streams_and_runs_in_parallel(project, record):
    needs(NODE_MODULES, "set TINE_TEST_NODE_MODULES to a node_modules that has openai")
    (project / "node_modules").symlink_to(NODE_MODULES)
    code = """
import OpenAI from "openai";
const client = new OpenAI();
async function say(content) {
  let text = "";
  for await (const chunk of await client.chat.completions.create({ model: "kind", stream: true, messages: [{ role: "user", content }] }))
    text += chunk.choices[0].delta.content ?? "";
  return text;
}
console.log(await Promise.all(["a", "b", "c"].map(say)), await say("last"));
"""
    run = record(code, prelude="")
    assert len(run) == 4 and run.outcome.stdout.count("Noted") == 4
    assert [replayed(project, run).verdict for _ in range(3)] == ["exact"] * 3
    assert run.fork(4, model="other").rerun(["node", "harness.mjs"]).outcome.stdout.count("(other") == 1


def test_a_stream_is_not_buffered_and_may_be_left(project, record):
    def endless():
        yield b"data: {}\n\n"
        project.stage.released.wait(30)

    project.stage.before_answering.append(lambda handler, _: handler.stream(endless()))
    run = record("""
const reader = (await send("go", { stream: true })).body.getReader();
console.log((await reader.read()).value.length);
await reader.cancel();
console.log(await ask("next"));
""")
    assert run.outcome.stdout.startswith("10\nNoted") and replayed(project, run).verdict == "exact"


def test_a_provider_that_is_down(project, record, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", f"http://127.0.0.1:{closed_port()}/v1")
    run = record('const answer = await send("hi"); console.log(answer.status, await answer.text());')
    assert run.outcome.stdout.startswith("502") and replayed(project, run).verdict == "exact"


def test_it_serves_only_its_own_process_and_upstreams(project, record):
    told, statuses = project.folder.parent / "url", []

    def intrude():
        while not (told.exists() and told.read_text()):
            time.sleep(0.02)
        try:
            urllib.request.urlopen(told.read_text() + "/models")
        except urllib.error.HTTPError as error:
            statuses.append(error.code)
        told.unlink()

    threading.Thread(target=intrude, daemon=True).start()
    run = record("""
import http from "node:http";
fs.writeFileSync("../url", BASE);
while (fs.existsSync("../url")) await new Promise((go) => setTimeout(go, 20));
const { port, pathname } = new URL(BASE);
for (const path of ["/wrong/openai/models", pathname + "x/models", pathname + "/../pay", process.env.STAGE + "/pay"])
  console.log(await new Promise((go) => http.get({ host: "127.0.0.1", port, path }, (answer) => go(answer.resume().statusCode))));
""")
    assert (statuses, run.outcome.stdout.split(), project.recorded_hits) == ([403], ["403", "403", "403", "407"], [])


def test_its_imports_are_todays_code_too(project, record):
    (project / "package.json").write_text('{"scripts": {"start": "node ./harness.mjs"}}')
    (project / "words.mjs").write_text('export default "hello";')
    (project / "unused.js").write_text("1")
    run = record('import words from "./words.mjs"; await ask(words);')
    project.edit("1", "2", "unused.js")
    assert replayed(project, run).verdict == "equivalent"
    assert "unused.js" in tine.gate(run, command=["node", "harness.mjs"]).results[0].reason
    first = tine.evaluate(run, 1, command=["node", "harness.mjs"])
    project.stage.hits.clear()
    project.edit('"hello"', "process.exit(3)", "words.mjs")
    assert [
        run.replay(command).verdict
        for command in (["node", "harness.mjs"], ["npm", "start", "--silent", "--no-update-notifier"])
    ] == ["diverged"] * 2
    assert first.ok and not tine.evaluate(run, 1, command=["node", "harness.mjs"]).ok


def test_modes_and_links_are_changes(project, record):
    run = record('await ask("hi"); fs.writeFileSync("go", "", { mode: 0o755 }); fs.symlinkSync("go", "latest");')
    assert [step.name for step in run.steps[1:]] == ["write go", "chmod go", "link latest"]
    assert replayed(project, run).verdict == "exact"
    project.edit("0o755", "0o644", "harness.mjs")
    assert replayed(project, run).divergence.step == 3


def test_the_prompt_and_the_names_of_files_are_scrubbed(project, record):
    (project / "ada@example.com.txt").write_text("Tidy this.")
    (project / "latest").symlink_to("ada@example.com.txt")
    (project / "harness.mjs").write_text(FETCH + 'await ask(process.argv[2] + fs.readFileSync("latest", "utf8"));')
    (project / "tine.toml").write_text('[harnesses]\ncoder = ["node", "harness.mjs", "{prompt}"]')
    project.tine("record", "--redact", "email", "--harness", "coder", "--prompt", f"Mail bo@example.com with {KEY}")
    assert b"@example.com" not in project.stored() and KEY.encode() not in project.stored()
    assert project.json("replay", "--harness", "coder")["verdict"] == "exact"


ORDER, OTHER_ORDER = "5f0c1a52-9d1e-4c57-8a44-0e6f3b7d21aa", "77d3e0b9-12f4-4b6a-9c01-5a8e2f4c9d10"
IN_A_SESSION = """
import { randomUUID } from "node:crypto";
const session = randomUUID();
console.log("session", session);
const say = (text, id) => send(text, { metadata: { session_id: id, turn: randomUUID(), at: `${Date.now()}` } });
await say(`My notes are in ${session}.md`, session);
await say("second", session);
await say("third", session);
"""


def test_ids_that_it_makes_up_are_mapped_one_to_one(project, record):
    run = record(IN_A_SESSION)
    replay = replayed(project, run)
    assert replay.verdict == "equivalent"
    assert "mapped one to one: ids that the client makes up, at step 1, 2, 3" in replay.notes

    branch = run.fork(2, model="other").rerun(["node", "harness.mjs"])
    session = run.outcome.stdout.split()[1]
    assert [hit.json["metadata"]["session_id"] for hit in project.stage.hits] == [session] * 2
    project.stage.hits.clear()
    assert replayed(project, branch).verdict == "equivalent"

    project.edit('"third"', '"other"', "harness.mjs")
    assert [str(change) for change in replayed(project, run).divergence.diff] == ["[-third-]{+other+}"]
    project.edit('"second", session', '"second", randomUUID()', "harness.mjs")
    divergence = replayed(project, run).divergence
    assert divergence.step == 2 and "metadata.session_id" in [change.path for change in divergence.diff]


@pytest.mark.parametrize(
    "use",
    [
        "await ask(`Refund ${outside}`)",
        "await send(`Refund ${outside}`, { metadata: { order: outside } })",
        'await send("hi", { metadata: { session_id: outside } }); await pay({ body: outside })',
        'await pay({ headers: { "x-account-id": outside } })',
        f'await send("hi", {{ metadata: {{ session_id: "{ORDER}" }} }})',
    ],
)
def test_an_id_that_means_something_is_compared(project, record, use):
    (project / "../order").write_text(ORDER)
    run = record(f"""
const outside = fs.readFileSync(process.env.HOME + "/order", "utf8");
const pay = (options) => fetch(process.env.STAGE + "/pay", {{ method: "POST", ...options }});
{use};""")
    for file in (project / "../order", project / "harness.mjs"):
        file.write_text(file.read_text().replace(ORDER, OTHER_ORDER))
    assert OTHER_ORDER[:8] in str(replayed(project, run).divergence.diff[0])


def test_an_id_from_an_answer_is_not_made_up(project, record):
    project.stage.routes["/session"] = lambda handler, _: handler.reply({"id": ORDER})
    run = record("""
import { randomUUID } from "node:crypto";
const { id } = await (await fetch(process.env.STAGE + "/session")).json();
await send("hi", { metadata: { session_id: id } });""")
    project.edit("session_id: id", "session_id: randomUUID()", "harness.mjs")
    assert replayed(project, run).divergence.step == 2


def test_the_timing_before_a_tools_output_is_left_aside(project, record):
    run = record("""
import { randomUUID } from "node:crypto";
const output = `Chunk ID: ${randomUUID().slice(0, 6)}\\nWall time: ${Math.random()} seconds\\nOutput:\\nWall time: 1 seconds`;
const input = [{ type: "function_call_output", id: `fco_${randomUUID()}`, call_id: "call_1", output }];
await fetch(`${BASE}/responses`, { method: "POST", body: JSON.stringify({ model: "kind", input }) });""")
    assert replayed(project, run).verdict == "equivalent"
    project.edit("1 seconds", "2 seconds", "harness.mjs")
    assert replayed(project, run).verdict == "diverged"


def test_it_gets_a_home_of_its_own(project, record, move_elsewhere, monkeypatch):
    home = project.folder.parent
    (home / ".coder").mkdir()
    (home / ".coder/settings").write_text("be brief")
    run = record("""
const state = `${process.env.HOME}/.coder/${process.cwd().replace(/[^a-zA-Z0-9]/g, "-")}`;
fs.mkdirSync(state, { recursive: true });
fs.appendFileSync(`${state}/log`, "ran");
await ask(`${state} ${fs.readFileSync(`${state}/../settings`)}`);""")
    replay = replayed(project, run)
    assert replay.verdict == "equivalent" and "mapped to that of the recording: the home folder" in replay.notes
    assert [log.read_text() for log in home.glob(".coder/*/log")] == ["ran"]
    assert list(run.coverage.housekeeping) == ["~/.coder"]

    run.save("run.tine")
    move_elsewhere()
    shutil.copytree(home / ".coder", home / "other/.coder")
    monkeypatch.setenv("HOME", str(home / "other"))
    assert project.json("replay", "run.tine", "--", "node", "harness.mjs")["verdict"] == "equivalent"
    (home / "other/.coder/settings").write_text("be rude")
    assert project.json("replay", "run.tine", "--", "node", "harness.mjs", code=1)["verdict"] == "diverged"


def test_a_new_file_in_its_home_is_named(project, record):
    run = record('await ask("hi");')
    project.edit('ask("hi");', 'ask("hi"); fs.writeFileSync(process.env.HOME + "/report", "");', "harness.mjs")
    replay = replayed(project, run)
    assert (replay.verdict, replay.notes[-1]) == ("equivalent", "not compared: a change to ~/report")
    assert not (project / "../report").exists()


def test_a_path_that_is_streamed_in_pieces_leads_to_the_copy(project, record):
    path = str(project / "notes.txt")
    events = [{"choices": [{"delta": {"content": path[n : n + 5]}}]} for n in range(0, len(path), 5)]
    stream = "".join(f"data: {json.dumps(event)}\n\n" for event in events).encode()
    chunks = [stream[n : n + 40] for n in range(0, len(stream), 40)]
    project.stage.before_answering.append(lambda handler, _: handler.stream(chunks))
    run = record("""
const events = (await (await send("Where?", { stream: true })).text()).trim().split("\\n\\n");
fs.appendFileSync(events.map((event) => JSON.parse(event.slice(6)).choices[0].delta.content).join(""), "once");""")
    assert run.step(2).name == "write notes.txt" and replayed(project, run).verdict == "exact"


def git(*words):
    who = ["-c", "user.name=Ada", "-c", "user.email=ada@example.com"]
    subprocess.run(["git", *who, *words], check=True, capture_output=True)


def test_the_repository_and_the_date_are_those_of_the_recording(project, record, monkeypatch):
    def set_zone(zone):
        monkeypatch.setenv("TZ", zone)  # The two zones are more than a day apart.

    git("init")
    git("commit", "--allow-empty", "-m", "Start")
    set_zone("WEST12")
    run = record("""
import { execSync } from "node:child_process";
await ask(`${execSync("date +%F; git log --oneline; git status --short harness.mjs")}`);""")
    git("add", "harness.mjs")
    git("commit", "-m", "Go on")
    set_zone("EAST-14")
    replay = project.json("replay", "--", "node", "harness.mjs")
    assert replay["verdict"] == "equivalent" and replay["notes"][-1].endswith("recording: the date")
    assert subprocess.check_output(["git", "rev-list", "--count", "HEAD"]) == b"2\n"

    set_zone("WEST12")
    shutil.rmtree(".git")
    git("init")
    git("commit", "--allow-empty", "-m", "Start", "--date", "2001-02-03T04:05:06")
    assert project.json("replay", run.id, "--", "node", "harness.mjs")["notes"][-1].endswith("recording: the commit")


@pytest.fixture
def secure(project, monkeypatch):
    """A shop that speaks HTTPS, under an authority whose certificate is in the home folder."""
    authority, context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path(project.folder.parent / "authority.pem")
    shop = Stage(context)
    monkeypatch.setenv("SHOP_URL", shop.url)
    yield shop
    shop.close()


SHOPPING = """
import { execFileSync } from "node:child_process";
import { randomUUID } from "node:crypto";
import https from "node:https";
const SHOP = process.env.SHOP_URL;
await ask("Begin");
const order = await fetch(`${SHOP}/moved`);
const paid = await fetch(`${SHOP}/pay`, { method: "POST", body: "5", headers: { "idempotency-key": randomUUID() } });
const stock = await new Promise((go) => https.get(`${SHOP}/stock`, (answer) => answer.on("data", go)));
const tools = [`${SHOP}/mail`, `${process.env.STAGE}/log`].map((url) => execFileSync("curl", ["-sS", "-d", "hi", url]));
await ask([order.url, await order.text(), await paid.text(), stock, ...tools].join());
"""


def test_its_other_http_is_recorded(project, record, secure, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", str(project.folder.parent / "authority.pem"))
    monkeypatch.setenv("NO_PROXY", "localhost,127.0.0.1")
    secure.routes["/moved"] = lambda handler, _: handler.reply({}, 302, location="/order")
    run = record(SHOPPING)
    calls = [(step.name.rpartition("/")[2], step.effect) for step in run.steps[1:-1]]
    assert calls == [("moved", False), ("order", False), ("pay", True), ("stock", False), ("mail", True), ("log", True)]
    assert f"{secure.url}/order," in project.recorded_hits[-1].json["messages"][0]["content"]
    assert not any("proxy-authorization" in hit.headers for hit in project.recorded_hits)

    secure.hits.clear()
    monkeypatch.delenv("SHOP_URL")
    assert replayed(project, run).verdict == "equivalent"
    branch = run.fork(1, model="other").rerun(["node", "harness.mjs"])
    assert (branch.status, secure.hits) == ("complete", [])
    assert [hit.kind for hit in project.stage.hits] == ["model"] * 2
    project.stage.hits.clear()
    project.edit('body: "5"', 'body: "500"', "harness.mjs")
    assert replayed(project, run).divergence.step == 4


def test_what_it_cannot_read_is_passed_on_and_is_a_gap(project, record, secure):
    run = record("""
import { execSync } from "node:child_process";
execSync("curl -s --cacert ~/authority.pem -d hi $SHOP_URL/pay || true");""")
    assert run.coverage.gaps[-1].detail == f"a connection to {secure.url.removeprefix('https://')}"
    assert replayed(project, run).verdict == "equivalent"
    assert [hit.path for hit in secure.hits] == ["/pay"]


def test_a_websocket_is_passed_on_only_in_a_recording(project, record):
    def echo(handler, _):
        handler.head(101, {"upgrade": "websocket", "connection": "upgrade"})
        handler.wfile.write(handler.rfile.read(4))
        handler.close_connection = True

    project.stage.routes["/live"] = echo
    run = record("""
import http from "node:http";
http.get(process.env.STAGE + "/live", { headers: { connection: "upgrade", upgrade: "websocket" } })
  .on("upgrade", (_, socket) => socket.on("data", (data) => console.error(`${data}`)).write("ping"))
  .on("error", () => {});""")
    replay = replayed(project, run)
    assert len(project.recorded_hits) == 1 and replay.verdict == "equivalent"
    assert replay.notes[-1] == f"not compared: a websocket to {project.stage.url[7:]}, which was blocked"


@pytest.mark.parametrize(
    ("tool", "named"),
    [
        (
            'net.connect(new URL(process.env.STAGE).port, "127.0.0.1", go).on("error", go).unref()',
            "a connection to 127",
        ),
        ('fs.appendFile(process.env.HOME + "/ledger", "paid", go)', "a change to"),
        ('dgram.createSocket("udp4").on("error", go).bind(0, "127.0.0.1", go).unref()', "other UDP"),
        ('fs.open("/proc/self/uid_map", "r+", go)', "a sandbox of its own"),
    ],
)
def test_a_rerun_whose_tool_was_blocked_is_not_complete(project, record, tool, named):
    needs(sandbox.level_with_port() == "kernel", "needs Landlock's network rules")
    (project / "../ledger").write_text("")
    run = record(f"""
import dgram from "node:dgram";
import net from "node:net";
await ask("first");
await new Promise((go) => {tool});
await ask("second");
await ask("third");""")
    replay = replayed(project, run)
    assert replay.verdict == "equivalent" and named in replay.notes[-1]
    with pytest.raises(tine.RerunError, match=named) as stopped:
        run.fork(1, model="other").rerun(["node", "harness.mjs"])
    assert len(project.stage.hits) == 1 and stopped.value.run.status == "interrupted"
    # Where the next request is the recorded one, the denial has changed nothing.
    assert run.fork(3, model="other").rerun(["node", "harness.mjs"]).status == "complete"


def test_ps_tells_a_parent_where_proc_is_absent():
    needs(shutil.which("ps"), "install ps")
    assert (os.getpid(), os.getppid()) in family.parents_by_ps()


def test_a_check_gives_it_no_home_no_variables_and_no_ignored_files(project, record, monkeypatch):
    monkeypatch.setenv("TEAM", "payments")
    (project / ".gitignore").write_text("local.txt")
    for path in ("local.txt", "../style.txt"):
        (project / path).write_text("")
    record('await ask("Hi")', "--check")
    assert project.json("check", "--", "node", "harness.mjs")["ok"]
    assert "-- node harness.mjs" in project.tine("check", code=1).stdout
    for found in ('fs.existsSync("local.txt")', 'fs.existsSync(process.env.HOME + "/style.txt")', "process.env.TEAM"):
        run = record(f"await ask(String({found}))")
        assert replayed(project, run).divergence is None
        assert run.check(["node", "harness.mjs"]).verdict == "diverged"


def test_a_check_proposes_a_rule_that_works(project):
    needs(shutil.which("node"), "install Node 18 or later")
    (project / "harness.mjs").write_text(FETCH + 'await ask("Ticket " + (await import("node:crypto")).randomUUID())')
    checked = project.json("record", "--check", "--proxy", "--", "node", "harness.mjs", code=1)
    (project / "tine.toml").write_text(f"volatile = {json.dumps(checked['proposed']['volatile'])}")
    assert project.json("check", "--", "node", "harness.mjs")["verdict"] == "equivalent"


def test_the_replay_of_a_rerun_has_a_copy_of_its_state(project, record):
    (project / "../.coder").mkdir()
    run = record('fs.writeFileSync(process.env.HOME + "/.coder/session", ""); await ask("Hi")')
    branch = run.fork(1, model="other").rerun(["node", "harness.mjs"])
    project.stage.hits = []
    assert replayed(project, branch).divergence is None


def test_a_harness_may_have_a_sandbox_of_its_own_and_still_changes_nothing(project, record, tmp_path):
    needs(sandbox.level_with_port() == "kernel" and allows_mounts(), "needs Landlock and user namespaces")
    code = """
import { spawnSync } from "node:child_process";
const run = (script) => spawnSync("sh", ["-c", script]).status;
await ask("`sandbox_mode` is `workspace-write`");
await ask("It ended with " + run("unshare -Urm mount -t tmpfs none /tmp && echo done > out.txt"));
"""
    run = record(code)
    assert [step.name for step in run.steps][-1] == "write out.txt"
    assert replayed(project, run).divergence is None
    with tempfile.TemporaryDirectory(dir="/var/tmp") as outside:
        script = f"mount -o remount,bind,rw /; touch {tmp_path}/ledger {outside}/ledger"
        (project / "harness.mjs").write_text(FETCH + code + f"run({script!r})")
        assert f"a change to {outside}/ledger, which was blocked" in replayed(project, run).notes[-1]
        assert not os.listdir(outside) and not (tmp_path / "ledger").exists()
