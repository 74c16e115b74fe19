"""`tine serve` as a team runs it: with TLS of its own, and behind a real nginx that ends TLS."""

import os
import shutil
import subprocess
from contextlib import contextmanager

import pytest
import trustme
from playwright.sync_api import expect

import tine
from tests.project import needs
from tests.servers import Served
from tests.stage import closed_port, wait_until_listening

NGINX = os.environ.get("TINE_TEST_NGINX") or shutil.which("nginx")
CONFIGURATION = """
user root; daemon off; master_process off; pid nginx.pid; events {}
http {
    access_log off;
    client_body_temp_path .; proxy_temp_path .; fastcgi_temp_path .; scgi_temp_path .; uwsgi_temp_path .;
    server {
        listen 127.0.0.1:%d ssl;
        ssl_certificate chain.pem; ssl_certificate_key key.pem;
        location / { proxy_pass %s; %s }
    }
}
"""
AS_DOCUMENTED = """
proxy_set_header Host $http_host;
proxy_set_header X-Forwarded-Proto $scheme;
proxy_set_header X-Forwarded-For $remote_addr;
client_max_body_size 256m;
"""


@pytest.fixture
def folder(tmp_path):
    authority = trustme.CA()
    certificate = authority.issue_cert("127.0.0.1")
    authority.cert_pem.write_to_path(tmp_path / "authority.pem")
    certificate.cert_chain_pems[0].write_to_path(tmp_path / "chain.pem")
    certificate.private_key_pem.write_to_path(tmp_path / "key.pem")
    return tmp_path


@contextmanager
def own_tls(folder):
    with Served("hub", "--tls-cert", folder / "chain.pem", "--tls-key", folder / "key.pem") as served:
        yield served.url


@contextmanager
def nginx(folder, directives=AS_DOCUMENTED):
    needs(NGINX, "needs nginx on PATH, or in TINE_TEST_NGINX")
    with Served("hub") as served:
        port = closed_port()
        (folder / "nginx.conf").write_text(CONFIGURATION % (port, served.url, directives))
        with subprocess.Popen([NGINX, "-p", folder, "-c", "nginx.conf", "-e", "stderr"]) as process:
            try:
                wait_until_listening(process, port)
                yield f"https://127.0.0.1:{port}"
            finally:
                process.terminate()


def bare_nginx(folder):
    """It puts the server's own address in Host, and says nothing of the client or of TLS."""
    return nginx(folder, "")


@pytest.mark.parametrize("front", [own_tls, nginx, bare_nginx])
def test_push_sign_in_label_and_pull(project, folder, browser, monkeypatch, front):
    run = project.record("ask('A kettle')")
    project.tine("gate", run.id, "--name", "nightly")
    token = tine.open("hub").add_token("dana", ["read", "write"])
    monkeypatch.setenv("TINE_TOKEN", token)
    with front(folder) as url, browser.new_context(ignore_https_errors=True) as context:
        with pytest.raises(tine.TineError) as refused:
            project.repo.push(url, "nightly")
        assert "SSL_CERT_FILE" in refused.value.hint
        monkeypatch.setenv("SSL_CERT_FILE", str(folder / "authority.pem"))
        project.tine("push", url, "nightly")
        page = context.new_page()
        page.goto(f"{url}/experiments")
        page.get_by_label("Token").fill(token)
        page.keyboard.press("Enter")
        page.get_by_role("link", name="nightly").click()
        expect(page.locator(".cases .preview").first).to_have_text("A kettle")
        page.locator("#settings a").click()
        page.get_by_label("Value of a label").fill("refunded")
        page.keyboard.press("Enter")
        expect(page.locator(".labels .tag")).to_have_text("outcome: refunded")
        expect(page).to_have_url(f"{url}/runs/{run.id}")
        assert [(cookie["secure"], cookie["httpOnly"]) for cookie in context.cookies()] == [(True, True)]
        project.tine("pull", url, "--store", "laptop")
        assert tine.open("laptop").get(run.id).labels == {"outcome": "refunded"}
        page.get_by_role("button", name="Sign out").click()
        expect(page.get_by_label("Token")).to_be_visible()


def test_a_large_run_passes_a_proxy_or_is_told_why_not(project, folder, monkeypatch):
    run = project.record("ask(os.urandom(1_500_000).hex())")
    monkeypatch.setenv("TINE_TOKEN", tine.open("hub").add_token("prod", ["write"]))
    monkeypatch.setenv("SSL_CERT_FILE", str(folder / "authority.pem"))
    with bare_nginx(folder) as url, pytest.raises(tine.TineError) as refused:
        project.repo.push(url)
    assert "client_max_body_size" in refused.value.hint, refused.value
    with nginx(folder) as url:
        assert project.repo.push(url).new_runs == [run.id]
