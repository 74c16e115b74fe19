import select
import socket
import socketserver
import ssl
import threading
from contextlib import suppress

import pytest
import trustme

import tine
from tests.stage import Stage, closed_port

# Each client has `talk(port, *messages)`, which returns the answer to each message. An answer ends as `until` says.
BLOCKING = """
import socket, ssl
def talk(port, *messages, until=b"\\n", tls=False):
    line = socket.create_connection(("localhost", port), timeout=20)
    if tls:
        line = ssl.create_default_context().wrap_socket(line, server_hostname="localhost")
    answers = []
    with line:
        for message in messages:
            line.sendall(message)
            answers.append(b"")
            while not answers[-1].endswith(until) and (more := line.recv(50)):
                answers[-1] += more
    return answers
"""
ASYNCIO = """
import asyncio
def talk(port, *messages, until=b"\\n", tls=False):
    async def main():
        reader, writer = await asyncio.open_connection("localhost", port, ssl=tls or None)
        answers = []
        for message in messages:
            writer.write(message)
            await writer.drain()
            answers.append(b"")
            while not answers[-1].endswith(until) and (more := await reader.read(50)):
                answers[-1] += more
        writer.close()
        await writer.wait_closed()
        return answers
    return asyncio.run(main())
"""
POLLED = """
import select, selectors, socket, ssl
def ready(line, event):
    with selectors.DefaultSelector() as selector:
        selector.register(line, event)
        assert selector.select(20)
def talk(port, *messages, until=b"\\n", tls=False):
    line = socket.socket()
    line.setblocking(False)
    line.connect_ex(("localhost", port))
    select.select([], [line], [])
    if error := line.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
        raise OSError(error, "no")
    if tls:
        line = ssl.create_default_context().wrap_socket(line, server_hostname="localhost", do_handshake_on_connect=False)
        line.do_handshake(block=True)
    answers = []
    for message in messages:
        ready(line, selectors.EVENT_WRITE), line.send(message), answers.append(b"")
        while not answers[-1].endswith(until):
            try: more = line.recv(50)
            except (BlockingIOError, ssl.SSLWantReadError): ready(line, selectors.EVENT_READ); continue
            if not more: break
            answers[-1] += more
    line.close()
    return answers
"""
AWAITED = """
def talk(port, *messages, until=b"\\n", tls=False):
    async def main():
        send, receive, close = await connect(port, tls)
        answers = []
        for message in messages:
            await send(message)
            answers.append(b"")
            while not answers[-1].endswith(until) and (more := await receive()):
                answers[-1] += more
        await close()
        return answers
    return run(main)
"""
PROTOCOL = """
import asyncio, socket, ssl
run = lambda main: asyncio.run(main())
async def connect(port, tls):
    loop, heard, line = asyncio.get_running_loop(), asyncio.Queue(), socket.socket()
    class Protocol(asyncio.Protocol):
        data_received = heard.put_nowait
        def connection_lost(self, error): heard.put_nowait(b"")
    line.setblocking(False)
    await loop.sock_connect(line, ("localhost", port))
    transport, protocol = await loop.create_connection(Protocol, sock=line)
    if tls:
        transport = await loop.start_tls(transport, protocol, ssl.create_default_context(), server_hostname="localhost")
    async def send(data): transport.write(data)
    async def close(): transport.close()
    return send, heard.get, close
"""
SOCK_METHODS = """
import asyncio, socket
run = lambda main: asyncio.run(main())
async def connect(port, tls):
    loop, line = asyncio.get_running_loop(), socket.socket()
    line.setblocking(False)
    await loop.sock_connect(line, ("localhost", port))
    async def close(): line.close()
    return lambda data: loop.sock_sendall(line, data), lambda: loop.sock_recv(line, 50), close
"""
ANYIO = """
import anyio
run = lambda main: anyio.run(main)
async def connect(port, tls):
    stream = await anyio.connect_tcp("localhost", port, tls=tls, tls_standard_compatible=False)
    async def receive():
        try: return await stream.receive(50)
        except anyio.EndOfStream: return b""
    return stream.send, receive, stream.aclose
"""
TRIO = """
import trio
run = trio.run
async def connect(port, tls):
    stream = await (trio.open_ssl_over_tcp_stream if tls else trio.open_tcp_stream)("localhost", port)
    return stream.send_all, lambda: stream.receive_some(50), stream.aclose
"""
ON_UVLOOP = "import uvloop; run = lambda main: uvloop.run(main())\n"
WITH_TLS = {
    "blocking": BLOCKING,
    "asyncio": ASYNCIO,
    "polled": POLLED,
    "protocol": AWAITED + PROTOCOL,
    "anyio on uvloop": AWAITED + ANYIO + ON_UVLOOP,
    "trio": AWAITED + TRIO,
}
PLAIN = WITH_TLS | {"sock methods": AWAITED + SOCK_METHODS}
HTTP = """
PORT, TLS = int(STAGE.rpartition(":")[2]), STAGE.startswith("https")
def request(path, body, *headers):
    body = json.dumps(body).encode()
    lines = [f"POST {path} HTTP/1.1", "Host: shop", "Content-Type: application/json", *headers]
    return "\\r\\n".join([*lines, f"Content-Length: {len(body)}", "", ""]).encode() + body
def chat(text, *headers, **fields):
    body = {"model": "kind", "messages": [{"role": "user", "content": text}], **fields}
    return request("/v1/chat/completions", body, "Authorization: Bearer " + os.environ["OPENAI_API_KEY"], *headers)
"""
CLIENTS = pytest.mark.parametrize("client", PLAIN.values(), ids=PLAIN)
TLS_CLIENTS = pytest.mark.parametrize("client", WITH_TLS.values(), ids=WITH_TLS)


@pytest.fixture
def till(monkeypatch):
    """A server that greets, and then counts the lines that it hears."""

    class Handler(socketserver.StreamRequestHandler):
        def handle(self):
            self.wfile.write(server.greeting)
            for line in self.rfile:
                server.heard.append(line)
                self.wfile.write(b"" if line == b"hush\n" else b"ok %d\n" % len(server.heard))

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler) as server:
        server.heard, server.daemon_threads, server.greeting = [], True, b"ready\n"
        server.place = f"localhost:{server.server_address[1]}"
        monkeypatch.setenv("TILL", str(server.server_address[1]))
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def secure(project, monkeypatch):
    authority, context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("localhost").configure_cert(context)
    authority.cert_pem.write_to_path("../ca.pem")
    project.stage = secure = Stage(context)
    monkeypatch.setenv("STAGE", secure.url)
    monkeypatch.setenv("SSL_CERT_FILE", "../ca.pem")
    yield secure
    secure.close()


def talk_of(run):
    """Leaves out look-ups, and a try of an address that has no server."""
    return [step for step in run.steps if not step.name.startswith(("look up", "connect"))]


@TLS_CLIENTS
def test_http_above_tls_is_ordinary_steps_that_fork(project, client, secure):
    code = """
print(talk(PORT, request("/pay", {"cents": 5}), until=b"}", tls=True))
print(talk(PORT, chat("Hi", stream=True), chat("Bye", stream=True), until=b"\\r\\n0\\r\\n\\r\\n", tls=True))
"""
    run = project.record(client + HTTP + code)
    pay, _, bye = steps = talk_of(run)
    assert [step.kind for step in steps] == ["http", "model", "model"] and run.coverage.complete
    assert pay.contents().request.target == f"https://localhost:{secure.server_port}/pay"
    assert secure.env["OPENAI_API_KEY"].encode() not in project.stored()
    project.exact(run)
    run.fork(bye.n, model="other").rerun()
    assert [(hit.kind, hit.json["model"]) for hit in secure.hits] == [("model", "other")]
    project.edit('"cents": 5', '"cents": 6')
    assert project.diverged(run).step == pay.n


@CLIENTS
def test_an_answer_that_ends_with_the_connection(project, client):
    project.stage.routes["/cut"] = lambda handler, _: handler.stream([b"half"], end=False)
    code = (
        'print(talk(PORT, chat("Hi", "Connection: close"), until=b"?!"), talk(PORT, request("/cut", 1), until=b"?!"))'
    )
    run = project.record(client + HTTP + code)
    assert [(step.kind, step.status) for step in talk_of(run)] == [("model", 200), ("http", 200)]
    project.exact(run)


def test_a_program_that_reads_once_sees_the_same_bytes(project):
    answer = b"HTTP/1.1 200 OK\r\nContent-Length: 4\r\n\r\npaid"
    project.stage.routes["/pay"] = lambda handler, _: handler.wfile.write(answer)
    code = """
import socket
for size in (12, 4096):
    line = socket.socket()
    line.connect(socket.getaddrinfo("localhost", PORT, socket.AF_INET, socket.SOCK_STREAM)[0][4])
    line.sendall(request("/pay", size))
    print(line.recv(size))
    line.close()
"""
    run = project.record(HTTP + code)
    assert run.outcome.stdout == f"{answer[:12]}\n{answer}\n"
    assert run.step(2).name == f"POST localhost:{project.stage.server_port}/pay"
    project.exact(run)


@CLIENTS
def test_turns_of_bytes_are_effects(project, client, till):
    run = project.record(client + 'ask("Go?"); print(talk(int(os.environ["TILL"]), b"", b"pay 5\\n")); ask("Done?")')
    assert run.outcome.stdout == "[b'ready\\n', b'ok 1\\n']\n" and run.coverage.complete
    assert [step.name for step in talk_of(run)[1:4]] == [
        f"{verb} {till.place}" for verb in ("receive", "send", "receive")
    ]
    project.exact(run)
    project.edit("pay 5", "pay 6")
    assert project.diverged(run).effect == f"send {till.place}"
    run.rerun()
    assert till.heard == [b"pay 5\n"]
    with pytest.raises(tine.TineError, match="was served"):
        run.rerun(allow_effects=[till.place])
    assert till.heard == [b"pay 5\n"]
    run.fork(1, model="other").rerun(allow_effects=[till.place])
    assert till.heard == [b"pay 5\n", b"pay 6\n"]


@CLIENTS
def test_a_failure_to_connect_is_replayed(project, client):
    run = project.record(client + f"try: talk({closed_port()})\nexcept OSError as error: print(repr(error))")
    assert "Error" in run.outcome.stdout and run.coverage.complete
    assert client == POLLED or run.steps[-1].name.startswith("connect localhost")
    project.exact(run)


def test_a_time_out_is_replayed(project, till):
    run = project.record("""
        import socket
        with socket.create_connection(("localhost", int(os.environ["TILL"]))) as line:
            print(line.makefile().readline())
            line.sendall(b"hush\\n")
            line.settimeout(0.05)
            try: line.recv(9)
            except TimeoutError as error: print(error)
    """)
    assert run.outcome.stdout == "ready\n\ntimed out\n"
    project.exact(run)


def test_a_new_connection_that_says_nothing_is_not_exact(project, till):
    run = project.record("import socket")
    project.write(f"import socket; socket.create_connection(('localhost', {till.server_address[1]})).close()")
    assert run.replay().verdict == "equivalent"


def test_credentials_in_a_handshake_are_not_stored(project, till, monkeypatch):
    monkeypatch.setenv("TILL_PASSWORD", "from-the-environment-1")
    code = """
word, known = "2retnuh"[::-1].encode(), os.environ["TILL_PASSWORD"].encode()
messages = [b"\\0\\1" + word + b"\\n", b"PASS " + word + b"\\n", b"a1 LOGIN ann " + word + b"\\n", b"AUTH LOGIN\\n"]
messages += [word + b"=\\n", b"I am " + known + b"\\n"]
print(talk(int(os.environ["TILL"]), b"", *messages))
"""
    run = project.record(BLOCKING + code)
    assert len(till.heard) == 6 and till.heard[1] == b"PASS hunter2\n"
    assert b"hunter2" not in project.stored() and b"from-the-environment-1" not in project.stored()
    monkeypatch.delenv("TILL_PASSWORD")
    project.exact(run)


@pytest.mark.parametrize("message", [r"AUTH 500\n", r"\0\1 500\n"])
def test_a_change_in_what_may_be_a_credential_still_shows(project, till, message):
    run = project.record(BLOCKING + f'talk(int(os.environ["TILL"]), b"", b"{message}")')
    project.edit(" 500", " 600")
    assert project.diverged(run).step == 2


SIGN_INS = {
    "MySQL": (
        b"\x08\0\0\0\x0a9.6.0\0\n",
        r"""
body = b"\x08\x82\0\0" + bytes(28) + b"ann\0" + bytes([len(word)]) + word + b"shop\0pid %d\n" % id(word)
messages = [len(body).to_bytes(3, "little") + b"\1" + body]""",
    ),
    "AMQP": (
        b"",
        r"""
body = b"\0\x0a\0\x0b" + bytes(4) + b"\x05PLAIN" + (5 + len(word)).to_bytes(4) + b"\0ann\0" + word + b"\x05en_US"
messages = [b"AMQP\0\0\x09\x01", b"\1\0\0" + len(body).to_bytes(4) + body + b"\xce"]""",
    ),
}


@pytest.mark.parametrize("protocol", SIGN_INS)
def test_a_binary_sign_in_replays_without_the_password(project, till, monkeypatch, protocol):
    till.greeting, messages = SIGN_INS[protocol]
    monkeypatch.setenv("TILL_PASSWORD", "from-the-environment-1")
    run = project.record(f"""
import socket
line, word = socket.create_connection(("localhost", int(os.environ["TILL"]))), os.environ["TILL_PASSWORD"].encode()
{"line.recv(50)" if till.greeting else ""}{messages}
for message in messages: line.sendall(message)
line.sendall(b"\\6\\0\\0\\0\\3pay 5")
""")
    assert run.coverage.complete and b"from-the-environment-1" not in project.stored()
    monkeypatch.delenv("TILL_PASSWORD")
    project.exact(run)
    for old, new, step in [("pay 5", "pay 6", 3), ("ann", "bob", 2)]:
        project.edit(old, new)
        assert project.diverged(run).step == step


def test_tasks_with_connections_of_their_own_keep_their_order(project):
    code = """
import asyncio
async def fetch(n):
    reader, writer = await asyncio.open_connection("127.0.0.1", PORT)
    for page in range(2):
        writer.write(b"GET /%d/%d HTTP/1.1\\r\\nHost: shop\\r\\n\\r\\n" % (n, page))
        print(await reader.readuntil(b"}"))
    writer.close()
async def main():
    await asyncio.gather(*map(fetch, range(5)))
asyncio.run(main())
"""
    run = project.record(HTTP + code)
    assert [step.status for step in run.steps] == [200] * 10
    project.exact(run)


NOT_SERVED = {
    "descriptor": "os.read(line.fileno(), 9)",
    "descriptor later": "line.recv(9); os.write(line.fileno(), b'hush\\n')",
    "file": "line.recv(9); open(line.fileno(), closefd=False)",
    "add_reader": "import asyncio; line.recv(9); asyncio.new_event_loop().add_reader(line, print)",
    "add_reader on uvloop": "import uvloop; line.recv(9); uvloop.new_event_loop().add_reader(line, print)",
    "nonce": "line.sendall(b'SCRAM-SHA-256 r=abc\\n')",
    "MongoDB": r"line.sendall(b'.' * 8 + bytes(4) + b'\xd4\x07\0\0admin.$cmd\x10ismaster\0')",
    "own server": "own = socket.create_server(('127.0.0.1', 0)); socket.create_connection(own.getsockname())",
}


@pytest.mark.parametrize("use", NOT_SERVED)
def test_what_cannot_be_served_is_a_gap(project, till, use):
    opening = "import socket; line = socket.create_connection(('localhost', int(os.environ['TILL'])))\n"
    run = project.record(opening + NOT_SERVED[use])
    assert {gap.boundary for gap in run.coverage.gaps} == {"socket"}
    assert run.replay().verdict == "refused"


def test_select_sees_what_the_program_has_not_read_yet(project, till):
    run = project.record(
        """
import select, socket
line = socket.create_connection(("localhost", int(os.environ["TILL"])))
print(line.recv(2), len(select.select([line], [], [], 5)[0]), line.recv(50), len(select.select([line], [], [], 0)[0]))
line.sendall(b"pay\\n")
print(line.recv(50))
"""
    )
    assert run.outcome.stdout == "b're' 1 b'ady\\n' 0\nb'ok 1\\n'\n"
    assert run.coverage.complete
    project.exact(run)


@pytest.fixture
def proxy(monkeypatch):
    """Opens a tunnel to a port of this machine, for those who sign in."""

    class Handler(socketserver.StreamRequestHandler):
        def handle(self):
            head = b"".join(iter(self.rfile.readline, b"\r\n"))
            if b"hunter2" not in head:
                self.wfile.write(b"HTTP/1.1 407 Who?\r\nContent-Length: 2\r\n\r\nno")
                return
            with socket.create_connection(("127.0.0.1", int(head.split()[1].split(b":")[1]))) as far:
                self.wfile.write(b"HTTP/1.1 200 Open\r\n\r\n")
                other = {far: self.request, self.request: far}
                with suppress(OSError):
                    while data := (ready := select.select(other, [], [])[0][0]).recv(1 << 16):
                        other[ready].sendall(data)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler) as server:
        server.daemon_threads = True
        monkeypatch.setenv("PROXY", str(server.server_address[1]))
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield
        server.shutdown()


THROUGH_A_PROXY = {
    "blocking": "send = lambda word: httpcore.HTTPProxy(**options(word)).request(**CALL)",
    "anyio": "send = lambda word: anyio.run(lambda: httpcore.AsyncHTTPProxy(**options(word)).request(**CALL))",
    "trio": "send = lambda word: trio.run(lambda: httpcore.AsyncHTTPProxy(**options(word)).request(**CALL))",
}


@pytest.mark.parametrize("style", THROUGH_A_PROXY)
def test_a_call_through_a_tunnel_is_an_ordinary_step(project, secure, proxy, style):
    code = f"""
import anyio, httpcore, ssl, trio
def options(word):
    url, headers = "http://127.0.0.1:" + os.environ["PROXY"], [("Proxy-Authorization", word)]
    return dict(proxy_url=url, proxy_headers=headers, ssl_context=ssl.create_default_context())
body = json.dumps({{"model": "kind", "messages": [{{"role": "user", "content": "Hi"}}]}}).encode()
CALL = dict(method="POST", url=STAGE.replace("127.0.0.1", "localhost") + "/v1/chat/completions", content=body)
{THROUGH_A_PROXY[style]}
try: send("guess")
except httpcore.ProxyError as error: print(error)
print(send("2retnuh"[::-1]).status)
"""
    run = project.record(code)
    assert run.outcome.stdout == "407 Who?\n200\n" and run.coverage.complete and b"hunter2" not in project.stored()
    assert [step.name.split()[0] for step in run.steps] == ["tunnel", "tunnel", "kind"]
    assert run.step(3).contents().request.target == f"https://localhost:{secure.server_port}/v1/chat/completions"
    project.exact(run)
    run.fork(3, model="other").rerun()
    assert [hit.json["model"] for hit in secure.hits] == ["other"]


@pytest.mark.parametrize("client", ["protocol", "anyio on uvloop", "trio", "polled"])
def test_a_certificate_is_still_checked(project, secure, monkeypatch, client):
    monkeypatch.delenv("SSL_CERT_FILE")
    code = 'try: talk(PORT, request("/pay", 5), tls=True)\nexcept Exception as error: print(repr(error.__cause__ or error))'
    run = project.record(WITH_TLS[client] + HTTP + code)
    assert "CERTIFICATE_VERIFY_FAILED" in run.outcome.stdout and project.recorded_hits == []
    project.exact(run)


def test_polls_of_several_sockets_find_what_they_found(project, till):
    run = project.record("""
        import select, socket
        lines = [socket.create_connection(("localhost", int(os.environ["TILL"]))) for _ in range(2)]
        poller = select.poll()
        for line in lines:
            poller.register(line, select.POLLIN), line.recv(50)
        for n, message in [(1, b"pay\\n"), (0, b"hush\\n"), (0, b"pay\\n")]:
            lines[n].sendall(message)
            ready = dict(poller.poll(50 if message == b"hush\\n" else None))
            print([line.fileno() in ready and line.recv(50) for line in lines])
    """)
    assert run.outcome.stdout == "[False, b'ok 1\\n']\n[False, False]\n[b'ok 3\\n', False]\n" and run.coverage.complete
    project.exact(run)
    project.edit("lines[n].sendall(message)", "lines[0].sendall(message)")
    assert project.diverged(run).step == 3


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_a_receive_that_was_given_up_is_replayed(project, till, backend):
    run = project.record(f"""
        import anyio
        async def main():
            async with await anyio.connect_tcp("127.0.0.1", int(os.environ["TILL"])) as line:
                print(await line.receive())
                await line.send(b"hush\\n")
                with anyio.move_on_after(0.05) as scope:
                    await line.receive()
                await line.send(b"pay\\n")
                print(scope.cancelled_caught, await line.receive())
        anyio.run(main, backend="{backend}")
    """)
    assert run.outcome.stdout == "b'ready\\n'\nTrue b'ok 2\\n'\n" and run.coverage.complete
    project.exact(run)
