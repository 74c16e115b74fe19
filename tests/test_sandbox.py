"""What the kernel lets a confined process reach. Each test listens on a socket of its own."""

import errno
import select
import signal
import socket
import subprocess
import sys
from uuid import uuid4

import pytest

from tests.project import needs
from tine import sandbox

PROGRAM = """
import ctypes, sys
from socket import *
from tine import sandbox
sandbox.{confine}
try:
    {attempt}
except OSError as error:
    sys.exit(error.errno)
"""


@pytest.fixture
def listener():
    needs(sandbox.level_with_port() == "kernel", "needs Landlock's network rules")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield listener


@pytest.fixture
def to_port(listener):
    """Confines to the port of another listener."""
    with socket.create_server(("127.0.0.1", 0)) as allowed:
        yield f"confine_to_port([], {allowed.getsockname()[1]})"


def outcome(confine, attempt, listener):
    """Return the error number or the signal that ended the attempt, and whether it reached the listener."""
    source = PROGRAM.format(confine=confine, attempt=attempt.replace("ADDRESS", repr(listener.getsockname())))
    done = subprocess.run([sys.executable, "-c", source], capture_output=True, text=True)
    assert "Traceback" not in done.stderr, done.stderr  # Its exit code would pass for EPERM.
    return done.returncode, bool(select.select([listener], [], [], 0)[0])


@pytest.mark.parametrize("protocol", ["0", "IPPROTO_TCP"])
def test_tcp_reaches_only_the_one_port(listener, to_port, protocol):
    attempt = f"socket(AF_INET, SOCK_STREAM, {protocol}).connect(ADDRESS)"
    assert outcome(to_port, attempt, listener) == (errno.EACCES, False)
    assert outcome(f"confine_to_port([], {listener.getsockname()[1]})", attempt, listener) == (0, True)


def test_mptcp_is_no_way_out(listener, to_port):
    attempt = "socket(AF_INET, SOCK_STREAM, 262).connect(ADDRESS)"  # Not every build of Python has IPPROTO_MPTCP.
    assert outcome(to_port, attempt, listener) == (errno.EACCES, False)
    # A kernel without MPTCP gives one of the two errors.
    ended, reached = outcome("confine_network()", attempt, listener)
    assert ended in (-signal.SIGSYS, errno.EPROTONOSUPPORT, errno.ENOPROTOOPT) and not reached


@pytest.mark.parametrize(
    "kind",
    [
        "AF_INET, SOCK_STREAM, IPPROTO_SCTP",
        "AF_INET6, SOCK_STREAM, IPPROTO_SCTP",
        "AF_INET, SOCK_DGRAM",
        "AF_VSOCK",
        "AF_TIPC",
    ],
)
def test_no_socket_of_another_protocol_can_be_made(listener, to_port, kind):
    for confine in (to_port, "confine_network()"):
        assert outcome(confine, f"socket({kind})", listener) == (errno.EACCES, False)


@pytest.mark.parametrize(
    "attempt",
    [
        "socket().sendto(b'x', MSG_FASTOPEN, ADDRESS)",
        "socket().sendmsg([b'x'], [], MSG_FASTOPEN, ADDRESS)",
        "ctypes.CDLL(None).sendmmsg(socket().detach(), None, 0, int(MSG_FASTOPEN))",
    ],
)
def test_a_send_that_would_connect_ends_the_process(listener, to_port, attempt):
    assert outcome(to_port, attempt, listener) == (-signal.SIGSYS, False)


@pytest.mark.parametrize(("is_abstract", "landlock", "error"), [(True, 6, errno.EPERM), (False, 9, errno.EACCES)])
def test_a_unix_address_as_long_as_an_ip_address(to_port, tmp_path, monkeypatch, is_abstract, landlock, error):
    if sandbox._landlock_version() < landlock:
        pytest.skip(f"needs version {landlock} of Landlock")
    monkeypatch.chdir(tmp_path)
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind("\0" * is_abstract + uuid4().hex[:13])
        listener.listen()
        assert outcome(to_port, "socket(AF_UNIX).connect(ADDRESS)", listener) == (error, False)
