"""A scripted provider in four wire formats, and a shop, on one loopback port. It remembers every request.

Ids, wording and amounts are random, so a second live run can never pass for a replay.
"""

import json
import random
import socket
import threading
import time
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from uuid import uuid4

from tine.objects.exchange import Request
from tine.objects.model import Usage
from tine.providers import recognise
from tine.providers.base import Answer, ToolCall

KEY = "sk-stage-Zq81LmNw04PxRt77VbCd"


@dataclass
class Hit:
    method: str
    path: str
    headers: dict
    body: bytes
    kind: str  # model, read or effect

    @property
    def json(self):
        return json.loads(self.body)


class Stage(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, tls=None):
        super().__init__(("127.0.0.1", 0), Handler)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.server_port}"
        self.hits = []
        self.routes = {}  # path: a function of the handler and the hit
        self.before_answering = []  # such functions, which take the next model calls in turn
        self.next_move = next_move
        self.released = threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    @property
    def env(self):
        addresses = {"OPENAI_BASE_URL": f"{self.url}/v1", "ANTHROPIC_BASE_URL": self.url, "STAGE": self.url}
        keys = dict.fromkeys(("OPENAI_API_KEY", "ANTHROPIC_API_KEY", "GEMINI_API_KEY"), KEY)
        offline = {"OPENAI_AGENTS_DISABLE_TRACING": "1", "HF_HUB_OFFLINE": "1"}
        return addresses | keys | offline | {"GOOGLE_GEMINI_BASE_URL": self.url}

    def seen(self, kind):
        return [hit for hit in self.hits if hit.kind == kind]

    def close(self):
        self.released.set()
        self.shutdown()
        self.server_close()

    def handle_error(self, request, client_address):
        pass  # agents hang up on purpose


def closed_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_until_listening(server, port):
    while server.poll() is None:
        with socket.socket() as probe:
            if not probe.connect_ex(("127.0.0.1", port)):
                return
        time.sleep(0.05)


def next_move(model, messages, has_tools):
    """Looks up an order and the policy, then refunds unless the model, the policy or the prompt forbids it."""
    results = [message.text for message in messages if message.role == "tool"]
    tag = f"({model} {random.randrange(10**9)})"

    def call(name, **arguments):
        return ToolCall(name, arguments, f"call_{uuid4().hex[:10]}")

    if not has_tools:
        return Answer(f"Noted {tag}")
    if not results:
        return Answer(tool_calls=[call("find_order", order="T7"), call("read_policy", topic="returns")])
    if len(results) > 2:
        return Answer(f"The money is on its way {tag}")
    if model == "stern" or any("no returns" in message.text.lower() for message in messages):
        return Answer(f"We cannot take that back {tag}")
    return Answer(tool_calls=[call("pay_back", order="T7", cents=random.randrange(10**6))])


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle_any(self):
        stage, body = self.server, self.read_body()
        document = json.loads(body) if body.startswith(b"{") else None
        provider = recognise(Request(self.command, self.path), document)
        kind = "model" if provider else "read" if self.command in ("GET", "HEAD") else "effect"
        hit = Hit(self.command, self.path, {name.lower(): value for name, value in self.headers.items()}, body, kind)
        stage.hits.append(hit)
        if route := stage.routes.get(self.path.partition("?")[0]):
            return route(self, hit)
        if provider and stage.before_answering:
            return stage.before_answering.pop(0)(self, hit)
        if provider:
            model = provider.model(self.path, document)
            answer = stage.next_move(model, provider.messages(document), provider.tools(document))
            answer.model, answer.usage = model, Usage(1000, 100)
            content_type, body = provider.write_answer(answer, self.path, document)
            body = body.replace(b"resp_tine", b"resp_real")  # A provider holds its responses, unlike made-up ones.
            if "event-stream" in content_type:
                return self.stream(event + b"\n\n" for event in body.split(b"\n\n") if event)
            if content_type != "application/json":  # The pieces end in the middle of frames and lines.
                return self.stream((body[at : at + 200] for at in range(0, len(body), 200)), content_type=content_type)
            return self.reply(body)
        time.sleep(random.uniform(0, 0.03) if kind == "read" else 0)
        return self.reply({"path": self.path, "nonce": uuid4().hex[:8]})

    do_GET = do_HEAD = do_POST = do_PUT = do_DELETE = handle_any

    def read_body(self):
        if "chunked" not in self.headers.get("transfer-encoding", ""):
            return self.rfile.read(int(self.headers.get("content-length", 0)))
        body = b""
        while size := int(self.rfile.readline(), 16):
            body += self.rfile.read(size + 2)[:-2]
        self.rfile.readline()
        return body

    def head(self, status, headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()

    def reply(self, body, status=200, **headers):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.head(status, {"content_type": "application/json", "content_length": len(body)} | headers)
        self.wfile.write(b"" if self.command == "HEAD" else body)

    def stream(self, chunks, end=True, **headers):
        self.head(200, {"content_type": "text/event-stream", "transfer_encoding": "chunked"} | headers)
        for chunk in chunks:
            self.wfile.write(b"%x\r\n%b\r\n" % (len(chunk), chunk))
            time.sleep(0.002)
        self.wfile.write(b"0\r\n\r\n" if end else b"")
        self.close_connection = not end

    def log_message(self, *_):
        pass
