"""The client is debugpy's own implementation of the protocol, with the launch configuration of the docs."""

import json
import queue
import re
import socket
import subprocess
from contextlib import contextmanager
from pathlib import Path

import pytest
from debugpy.common import messaging

from tests.project import FIRST_LINE

PAGE = Path(__file__).parents[2] / "docs/debug.md"
CONFIGURATION = json.loads(re.search("```json\n(.*?)```", PAGE.read_text(), re.DOTALL)[1])["configurations"][0]


class Client:
    def __init__(self, address):
        self.events = queue.Queue()
        self.channel = messaging.JsonMessageChannel(
            messaging.JsonIOStream.from_socket(socket.create_connection(address)), self
        )
        self.channel.start()

    def event(self, event):
        self.events.put(event)

    def ask(self, command, **arguments):
        return self.channel.request(command, arguments)

    def wait_for(self, name):
        while (event := self.events.get(timeout=60)).event != name:
            pass
        return event.body

    def stopped(self):
        self.thread = self.wait_for("stopped")["threadId"]
        self.frames = self.ask("stackTrace", threadId=self.thread)["stackFrames"]
        return self.frames[0]["name"], self.frames[0]["line"]

    def evaluate(self, expression):
        try:
            return self.ask("evaluate", expression=expression, frameId=self.frames[0]["id"], context="repl")["result"]
        except messaging.MessageHandlingError as error:
            return str(error)

    def resume(self, how="continue"):
        self.channel.send_request(how, {"threadId": self.thread})


@contextmanager
def attached(project, *flags, breakpoints=()):
    with subprocess.Popen(["tine", "debug", "--listen", "0", *flags], stdout=subprocess.PIPE, text=True) as tine:
        try:
            host, port = tine.stdout.readline().split()[-1].split(":")
            assert host == CONFIGURATION["connect"]["host"]
            client = Client((host, int(port)))
            client.ask("initialize", adapterID="debugpy", pathFormat="path", linesStartAt1=True)
            attaching = client.channel.send_request("attach", CONFIGURATION | {"redirectOutput": True})
            client.wait_for("initialized")
            client.ask("setBreakpoints", source={"path": str(project / "agent.py")}, breakpoints=list(breakpoints))
            client.ask("configurationDone")
            attaching.wait_for_response()
            yield client
            client.printed = tine.communicate(timeout=60)[0]
        finally:
            tine.terminate()
    assert project.stage.hits == []


def test_an_editor_looks_around_and_steps(project):
    project.record("""
        import random, time, urllib.request as web
        total = 0
        for cents in (10, 20, 30):
            web.urlopen(STAGE + "/refund", b"%d" % cents).read()
            total += cents
        print(total, time.time(), random.random())
    """)
    later = {"line": FIRST_LINE + 5, "condition": "time.time() and random.random() < 2"}
    with attached(project, "--at", "2", breakpoints=[later]) as client:
        assert client.stopped() == ("<module>", FIRST_LINE + 3)
        scope = client.ask("scopes", frameId=client.frames[0]["id"])["scopes"][0]
        found = client.ask("variables", variablesReference=scope["variablesReference"])["variables"]
        assert {each["name"]: each["value"] for each in found}["total"] == "10"
        assert float(client.evaluate("time.time() + random.random()")) > 0
        client.evaluate("print('aside')")
        assert "tine blocked POST" in client.evaluate("web.urlopen(STAGE + '/refund', b'20')")
        with pytest.raises(messaging.MessageHandlingError, match="tine blocked GET"):
            client.ask("evaluate", expression="__import__('__main__').get('/a')", context="repl")
        native = "__import__('ctypes').CDLL(None).creat(b'../outside', 0o600)"
        assert int(client.evaluate(native)) and not (project.folder.parent / "outside").exists()
        client.resume("next")
        assert client.stopped() == ("<module>", FIRST_LINE + 4)
        client.resume()
        assert client.stopped() == ("<module>", FIRST_LINE + 5) and client.evaluate("total") == "60"
        client.resume()
    assert "exact" in client.printed and "kernel" in client.printed


def test_an_editor_stops_at_the_failure_of_a_task_and_its_time_stands_still(project):
    program = """
        import asyncio, httpx, time
        async def main(order):
            async with httpx.AsyncClient() as client, asyncio.timeout(2):
                breakpoint()
                await asyncio.gather(client.get(STAGE + "/a"))
                await asyncio.sleep(0.01)
            raise KeyError(order)
        asyncio.run(main("A7"))
    """
    project.record(program.replace("breakpoint()", "pass"), exit_code=1)
    project.write(program)
    with attached(project) as client:
        assert client.stopped() == ("main", FIRST_LINE + 3)
        client.evaluate("time.sleep(2.1)")
        client.evaluate("client.mark = 1")
        client.resume()
        assert client.stopped() == ("main", FIRST_LINE + 6) and client.evaluate("order") == "'A7'"
        client.resume()
    assert "equivalent" in client.printed and "client.mark was changed" in client.printed


@pytest.mark.parametrize(("ends_it", "printed"), [(False, "diverged at step 1"), (True, "no verdict")])
def test_an_editor_stops_at_a_divergence_in_a_thread_and_leaves(project, ends_it, printed):
    project.record("import threading\n(t := threading.Thread(target=get, args=['/a'])).start()\nt.join()")
    project.edit("/a", "/b")
    with attached(project) as client:
        assert client.stopped()[0] == "get" and client.evaluate("path") == "'/b'"
        client.channel.send_request("disconnect", {"terminateDebuggee": ends_it})
    assert printed in client.printed.partition("\n")[2]


def test_a_port_that_is_taken(project):
    project.record("get('/a')")
    port = project.stage.env["STAGE"].rpartition(":")[2]
    assert f"cannot listen on port {port}" in project.tine("debug", "--listen", port, code=2).stderr
