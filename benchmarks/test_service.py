"""What the middleware costs a service under uvicorn. The load comes from wrk, which must be installed."""

import json
import os
import re
import shutil
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from statistics import median

import httpx
import pytest

import tine

pytestmark = pytest.mark.timeout(1200)
MINUTES = 10


class Model(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        self.rfile.read(int(self.headers["content-length"]))
        time.sleep(self.server.seconds)
        id_ = os.urandom(12).hex()
        choice = {"index": 0, "message": {"role": "assistant", "content": f"We are sorry. Case {id_}. " * 5}}
        answer = {"id": f"chatcmpl-{id_}", "object": "chat.completion", "model": "gpt-4o", "created": 1}
        usage = {"prompt_tokens": 300, "completion_tokens": 60, "total_tokens": 360}
        body = json.dumps(answer | {"choices": [choice | {"finish_reason": "stop"}], "usage": usage}).encode()
        self.wfile.write(
            b"HTTP/1.1 200 OK\r\ncontent-type: application/json\r\ncontent-length: %d\r\n\r\n%b" % (len(body), body)
        )

    def log_message(self, *_):
        pass


@contextmanager
def services(model_seconds=0.0):
    """Yields the process and the address of the bare service, and those of the recorded one."""
    model = ThreadingHTTPServer(("127.0.0.1", 0), Model)
    model.seconds = model_seconds
    threading.Thread(target=model.serve_forever, daemon=True).start()
    shutil.copy(Path(__file__).with_name("service.py"), ".")
    provider = {"OPENAI_BASE_URL": f"http://127.0.0.1:{model.server_port}/v1", "OPENAI_API_KEY": "sk-bench-0123456789"}
    with ExitStack() as stack:
        stack.callback(model.shutdown)
        started = []
        for recorded in ("", "1"):
            listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
            listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            command = [sys.executable, "-m", "uvicorn", "service:app", "--fd", str(listener.fileno())]
            env = os.environ | provider | {"RECORDED": recorded}
            process = subprocess.Popen([*command, "--log-level", "error"], pass_fds=[listener.fileno()], env=env)
            stack.enter_context(process), stack.callback(process.terminate)
            started.append((process, f"http://127.0.0.1:{listener.getsockname()[1]}"))
        yield started


def cpu_seconds(process):
    threads = Path(f"/proc/{process.pid}/task").glob("*/schedstat")
    return sum(int(each.read_text().split()[0]) for each in threads) / 1e9


def private_bytes(process):
    """The store's file is mapped into memory, and the kernel can drop those pages at any time."""
    return int(re.search(r"RssAnon:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1]) * 1024


@pytest.mark.parametrize("route", ["async", "sync"])
def test_cpu_of_a_request(row, route):
    def cost(process, url):
        before = cpu_seconds(process)
        for _ in range(100):
            client.get(f"{url}/{route}").raise_for_status()
        return (cpu_seconds(process) - before) / 100

    with services() as both, httpx.Client(timeout=120) as client:
        rounds = [[cost(*service) for service in both] for _ in range(6)]
    bare, recorded = map(median, zip(*rounds[1:], strict=True))
    assert len(tine.open().log(limit=1000)) == 600
    row(f"a request of three model calls, {route}: CPU", recorded, "bare", bare, 1.3)


def load(url, seconds):
    """Returns the requests a second, and the median and the 99th percentile of their seconds."""
    command = ["wrk", "--threads", "1", "--connections", "16", "--duration", f"{seconds}s", "--timeout", "30s"]
    said = subprocess.run([*command, "--latency", f"{url}/async"], capture_output=True, text=True, check=True).stdout
    assert "Non-2xx" not in said and "Socket errors" not in said, said
    units = {"us": 1e-6, "ms": 1e-3, "s": 1}
    times = [float(n) * units[unit] for n, unit in re.findall(r" (?:50|99)%\s+([\d.]+)(\w+)", said)]
    return float(re.search(r"Requests/sec:\s*([\d.]+)", said)[1]), *times


@pytest.mark.skipif(not shutil.which("wrk"), reason="needs wrk")
def test_under_load(row, figure):
    """Both services take their load at the same time, from 16 clients each. A model call takes a tenth of a second."""
    with services(0.1) as both, ThreadPoolExecutor() as pool:
        [*pool.map(lambda service: load(service[1], 10), both)]
        loads, memory = [pool.submit(load, url, 60 * MINUTES) for _, url in both], []
        for _ in range(MINUTES):
            time.sleep(59.9)
            memory.append([private_bytes(process) for process, _ in both])
        bare, recorded = (each.result() for each in loads)
    figure("under load: requests a second, bare", bare[0]), figure("under load: requests a second", recorded[0])
    row("under load: p50", recorded[1], "bare", bare[1])
    row("under load: p99", recorded[2], "bare", bare[2])
    for name, n in (("bare", 0), ("recorded", 1)):
        row(f"{name}: memory after {MINUTES} minutes", memory[-1][n], "after the first", memory[0][n], unit="MB")
