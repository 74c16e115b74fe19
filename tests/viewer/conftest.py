import http.client
import shutil
import subprocess
from contextlib import ExitStack
from urllib.parse import urlencode, urlsplit

import pytest

from tests.project import needs
from tests.viewer.shop import Shop

OFFLINE = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


class Viewer:
    """A real `tine ui`."""

    def __init__(self, *words):
        command = ["tine", "ui", "--port", "0", "--no-open", *map(str, words)]
        self.process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
        self.url = self.process.stdout.readline().strip()
        assert self.url, self.process.stderr.read()
        self.port, self.token = urlsplit(self.url).port, self.url.partition("token=")[2]
        self.origin = f"http://127.0.0.1:{self.port}"

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.terminate()
        errors = self.process.communicate(timeout=60)[1]
        assert "Traceback" not in errors and self.process.returncode == 0, errors

    def request(self, path, form=None, **headers):
        """As the viewer's own page would, but for the headers given. One of None is left out."""
        headers = {"cookie": f"tine-{self.port}={self.token}", "accept": "text/html"} | headers
        headers = headers if form is None else {"origin": self.origin} | headers
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)
        method, body = ("GET", None) if form is None else ("POST", urlencode(form))
        connection.request(method, path, body, {name: value for name, value in headers.items() if value})
        response = connection.getresponse()
        response.data = response.read()
        response.text = response.data.decode(errors="replace").rpartition("</head>")[2]
        connection.close()
        return response

    def get(self, path):
        while (response := self.request(path)).status == 202:  # The index is catching up.
            pass
        assert response.status == 200, (path, response.text)
        return response.text


@pytest.fixture
def shop(project):
    return Shop(project)


@pytest.fixture
def view(project):
    with ExitStack() as stack:
        yield lambda *words: stack.enter_context(Viewer(*words))


@pytest.fixture(scope="module")
def browser():
    """Not for the session: while Playwright runs, its event loop is this thread's."""
    needs(program := shutil.which("chromium") or shutil.which("chromium-browser"), "chromium is not on PATH")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=OFFLINE)


@pytest.fixture
def page(browser):
    """It fails the test for an error in a script, a breach of the policy, a dialog, or a request to elsewhere."""
    context, faults = browser.new_context(viewport={"width": 1360, "height": 850}), []
    page = context.new_page()
    page.on("pageerror", faults.append)
    page.on("dialog", lambda dialog: (faults.append(dialog.message), dialog.dismiss()))
    page.on("console", lambda line: "Content Security Policy" in line.text and faults.append(line.text))
    page.on("request", lambda r: r.url.startswith(("http://127.0.0.1:", "file:", "data:")) or faults.append(r.url))
    yield page
    context.close()
    assert faults == []
