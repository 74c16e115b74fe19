import json
import os
import pty
import re
import select
import subprocess

import pytest

from tests.project import FIRST_LINE

COUNTS = """
    total = 0
    for cents in (10, 20, 30):
        post("/refund", {"cents": cents})
        total += cents
    print("sum", total)
"""


def debug(project, commands, *flags, code=0):
    """Types the commands, and checks that nothing was sent or changed."""
    before = project.files()
    done = project.tine("debug", *flags, input="".join(f"{line}\n" for line in commands), code=code)
    assert project.stage.hits == [] and project.files() == before
    return done.stdout


def answers(shown):
    return re.findall(r"\(Pdb\) p .*\n(.*)", shown)


def test_it_moves_between_steps(project):
    project.record(COUNTS)
    commands = ["forward", "p total", "goto 3", "p total", "forward", "back", "p total", "goto 1", "p total"]
    shown = debug(project, [*commands, "back", "goto 9", "goto x", "continue"])
    assert re.findall(r"before step (\d) of 3: POST", shown) == ["1", "2", "3", "2", "1"]
    assert answers(shown) == ["10", "30", "10", "0"] and "exact" in shown
    assert "no later step" in shown and "no earlier step" in shown and shown.count("give a step from 1 to 3") == 2


def test_it_is_pdb(project):
    project.record(COUNTS)
    stop = f"break {FIRST_LINE + 3}, cents == 30 and get('/x')"
    commands = ["up", "next", "p total", "next", "p total", stop, "back", "continue", "p cents", "where", "clear 1"]
    shown = debug(project, [*commands, "continue"], "--at", 2)
    assert answers(shown) == ["10", "30", "30"] and "exact" in shown and "tine/" not in shown


def test_stepping_through_a_whole_call_passes_over_tine(project):
    project.record("import time\nget('/a')\nprint(time.time())")
    shown = debug(project, ["up", "next", *["step"] * 30, "continue"])
    assert "exact" in shown and not re.search(r"/tine/\w+/\w+\.py", shown)


def test_it_stops_at_the_uncaught_exception(project):
    project.record("def share(n):\n    get('/a')\n    return json.loads(n)\nshare('{')", exit_code=1)
    shown = debug(project, ["p n", "back", "continue", "quit"])
    assert shown.count("uncaught json.decoder.JSONDecodeError") == 2 and "before step 1" in shown
    assert answers(shown) == ["'{'"] and "exact" in shown


def test_it_stops_at_the_first_divergence(project):
    project.record(COUNTS)
    project.edit("30)", "31)")
    shown = debug(project, ["p body", "back", "p body", "continue", "continue"], code=1)
    assert shown.startswith("diverged at step 3") and answers(shown) == ["{'cents': 31}", "{'cents': 20}"]
    assert "did not reach" not in shown
    project.edit("(10, 20, 31)", "(10, 20)")
    assert "before step 2" in debug(project, ["continue"], code=1)
    assert "did not reach step 3" in debug(project, [], "--at", 3, code=1)


def test_leaving_gives_no_verdict(project):
    project.record(COUNTS)
    assert "no verdict" in debug(project, ["quit"]) and "sum" not in debug(project, [])
    assert json.loads(debug(project, ["p total", "continue"], "--json"))["verdict"] == "exact"
    assert "no step 4" in project.tine("debug", "--at", 4, code=2).stderr


def test_looking_around_uses_nothing_up(project):
    project.write("""
        import datetime, random, secrets, time, uuid
        def draw(): return time.time(), datetime.datetime.now(), random.random(), uuid.uuid4(), os.stat("agent.py")[8]
        open("notes.txt", "w").write("written")
        get("/a")
        print(draw(), input())
        random.seed(1)
        get("/b")
        print(draw(), input())
    """)
    project.tine("record", "--", "python", "agent.py", input="one\ntwo\n")
    project.stage.hits = []
    (project / "notes.txt").unlink()
    looks = ["p draw()", "p secrets.token_hex()", "print('aside')", "p input('?')", "typed", "x = 1", "x = 2"]
    shown = debug(project, [*looks, "p open('notes.txt').read()", "forward", *looks, "continue"], "--at", 2)
    assert "exact" in shown and "***" not in shown and shown.count("'typed'") == 2 and "'written'" in shown


@pytest.mark.parametrize("kernel", ["1", "0"])
def test_what_is_typed_never_acts(project, monkeypatch, kernel):
    project.record("""
        import asyncio, httpx, openai, socket, sqlite3, subprocess, threading, tine
        @tine.tool
        def pay(cents): return post("/refund", cents)
        db, log = sqlite3.connect("shop.db"), open("log.txt", "ab", buffering=0)
        get("/a"), get("/a"), pay(5), db.execute("create table t (n)")
    """)
    monkeypatch.setenv("TINE_KERNEL", kernel)
    calls = [
        *("get('/a')", "pay(5)", "db.execute('create table t (n)')", "asyncio.run(httpx.AsyncClient().get(STAGE))"),
        "openai.OpenAI().chat.completions.create(model='kind', messages=[])",
        "socket.create_connection(('127.0.0.1', int(STAGE.rpartition(':')[2])))",
        *(
            "open('new.txt', 'w')",
            "log.write(b'x')",
            "os.remove('agent.py')",
            "os.mkdir('new')",
            "os.system('touch new.txt')",
        ),
        *("subprocess.run(['touch', 'new.txt'])", "threading.Thread(target=get, args=['/a']).start()"),
    ]
    shown = debug(project, [*(f"p {call}" for call in calls), "continue"])
    assert ["tine blocked" in answer for answer in answers(shown)] == [True] * len(calls), shown
    assert "exact" in shown


def test_a_replay_that_was_steered_is_not_exact(project):
    project.record("def main(n):\n    get('/a')\n    post('/b', n)\nmain(1)")
    project.edit("main(1)", "main(2)")
    shown = debug(project, ["up", "!n = 1", "continue"], "--at", 1)
    assert "equivalent" in shown and "n was changed in the debugger" in shown


@pytest.mark.parametrize(
    "commands",
    [
        ["global ORDER; ORDER = 'A1'"],
        ["up", "p (ORDER := 'A1')"],
        ["up", "def order(): return 'A1'"],
        ["ORDER = None", "up", "ORDER = 'A1'"],
    ],
)
def test_changed_code_that_is_steered_back_is_not_exact(project, commands):
    project.record("""
        import urllib.request as web
        ORDER = "A1"
        def order():
            return ORDER
        def main():
            web.urlopen(STAGE + "/a").read()
            web.urlopen(STAGE + "/refund", order().encode()).read()
        main()
    """)
    project.edit('"A1"', '"B2"')
    shown = debug(project, [*commands, "continue"], "--at", 1)
    assert "equivalent" in shown and "was changed in the debugger" in shown


def test_time_stands_still_for_the_programs_threads_and_tasks(project):
    """The pause is longer than each of these time-outs, and than the engine's own patience."""
    project.record("""
        import asyncio, httpx, queue, signal, threading, time
        from concurrent.futures import ThreadPoolExecutor
        done = queue.Queue()
        def watch(): print(done.get(timeout=6))
        def guard(): time.sleep(6); os._exit(9)
        async def main():
            async with httpx.AsyncClient() as client, asyncio.timeout(6):
                await asyncio.gather(client.get(STAGE + "/a"), client.get(STAGE + "/b"))
                await asyncio.sleep(0.01)
            done.put("in time")
        with ThreadPoolExecutor() as pool:
            signal.alarm(6)
            threading.Thread(target=guard, daemon=True).start()
            (watcher := threading.Thread(target=watch)).start()
            job = pool.submit(lambda: asyncio.run(main()))
            watcher.join(6)
            print(watcher.is_alive(), job.result(6))
    """)
    shown = debug(project, ["time.sleep(8.2)", "p client.is_closed", "continue"], "--at", 2)
    assert answers(shown) == ["False"] and "exact" in shown and "relaxed" not in shown


def test_stepping_in_a_coroutine(project):
    project.record("""
        import asyncio, httpx
        async def main():
            async with httpx.AsyncClient() as client:
                [answer] = await asyncio.gather(client.get(STAGE + "/a"))
                print(answer.status_code)
        asyncio.run(main())
    """)
    shown = debug(project, [f"until {FIRST_LINE + 4}", "p answer.url.path", "continue"])
    assert answers(shown) == ["'/a'"] and "exact" in shown


def test_an_entry(project):
    project.write("""
        import tine
        @tine.entry
        def handle(order):
            get("/a")
            raise KeyError(order)
        if __name__ == "__main__":
            handle("A7")
    """)
    subprocess.run(["python", "agent.py"], capture_output=True)
    project.stage.hits = []
    shown = debug(project, ["p order", "back", "up", "p handle('B8')", "p order", "continue", "continue"])
    assert answers(shown)[::2] == ["'A7'"] * 2 and "uncaught KeyError" in shown and "exact" in shown


@pytest.mark.parametrize("define", ["def", "async def"])
def test_a_request_to_a_service(project, define):
    project.write(f"""
        import fastapi, tine
        app = fastapi.FastAPI()
        app.add_middleware(tine.ASGIMiddleware)
        @app.get("/orders/{{order}}")
        {define} show(order: str):
            get("/a")
            raise KeyError(order)
    """)
    client = "import agent, fastapi.testclient as t\nwith t.TestClient(agent.app) as c: c.get('/orders/A7')"
    subprocess.run(["python", "-c", client], capture_output=True)
    project.stage.hits = []
    shown = debug(project, ["p order", "back", "p get('/a')", "up", "p order", "continue", "continue"])
    assert answers(shown)[::2] == ["'A7'"] * 2 and "tine blocked" in shown and "exact" in shown


def test_a_program_keeps_its_own_modules(project):
    for name in ("cmd", "code", "pdb"):
        (project / f"{name}.py").write_text("OWN = 1")
    project.record("import cmd, code, pdb\nget('/a')\nprint(cmd.OWN, code.OWN, pdb.OWN)")
    assert "exact" in debug(project, ["continue"])


def on_a_terminal(words, keys):
    """Types each key when a new prompt has been shown, and returns the exit code and the screen."""
    screen, terminal = pty.openpty()
    in_charge = f"import os, sys; os.login_tty({terminal}); os.execvp('tine', sys.argv[1:])"
    with subprocess.Popen(["python", "-c", in_charge, "tine", *words], pass_fds=[terminal]) as process:
        os.close(terminal)
        shown, typed = b"", 0
        while select.select([screen], [], [], 60)[0]:
            try:
                shown += os.read(screen, 4096)
            except OSError:
                break
            while typed < len(keys) and shown.count(b"(Pdb) ") > sum(key.endswith("\n") for key in keys[:typed]):
                os.write(screen, keys[typed].encode())
                typed += 1
        os.close(screen)
    return process.returncode, shown.decode().replace("\r", "")


@pytest.mark.parametrize("call", ["breakpoint()", "import pdb; pdb.set_trace()"])
def test_breakpoint_in_a_replay(project, call):
    project.write("get('/a')\nname = input()\nprint('hello', name, input())")
    project.tine("record", "--", "python", "agent.py", input="Ada\nL\n")
    project.edit("print(", f"{call}\nprint(")
    code, shown = on_a_terminal(["replay"], ["\x03", "p name\n", "back\n", "continue\n", "continue\n"])
    assert code == 0 and "'Ada'" in shown and "before step 1" in shown and "hello Ada L" in shown and "exact" in shown
    code, shown = on_a_terminal(["replay"], ["\x04"])
    assert code == 4 and "no verdict" in shown
    shown = project.tine("replay").stdout
    assert "exact" in shown and f"passed over breakpoint() at agent.py:{FIRST_LINE + 2}" in shown


def test_a_session_of_pdb_that_was_recorded_is_replayed(project):
    project.write("n = 1\nbreakpoint()\npost('/a', n)")
    project.tine("record", "--", "python", "agent.py", input="!n = 2\ncontinue\n")
    project.exact(project.repo.get("HEAD"))


def test_the_recorded_code_is_debugged(project):
    project.write(COUNTS)
    project.tine("record", "--keep-code", "--", "python", "agent.py")
    project.stage.hits = []
    project.edit("(10, 20, 30)", "()")
    commands = [f"break {FIRST_LINE + 4}", "back", "continue", "p total", "continue"]
    shown = debug(project, commands, "--code", "recorded", "--at", 2)
    assert answers(shown) == ["60"] and "exact" in shown


def test_each_step_of_threads_that_print(project):
    project.record("""
        from concurrent.futures import ThreadPoolExecutor, as_completed
        with ThreadPoolExecutor(4) as pool:
            for future in as_completed([pool.submit(post, "/pay", n) for n in range(12)]):
                print(future.result())
    """)
    shown = debug(project, ["where", "print('aside')", "forward"] * 12 + ["continue"], "--at", 1)
    assert len(set(re.findall(r"before step (\d+)", shown))) > 8 and "exact" in shown
