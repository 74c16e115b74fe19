"""Holds each test to its time-out.

pytest-timeout raises once, and stops its timer when a test fails. After that, the end of a `with Popen` block or a
fixture's teardown could wait for ever. So a time-out kills what the test started, and repeats until the test is over.
"""

import os
import signal
import time
from contextlib import suppress
from pathlib import Path

import pytest

AGAIN_SECONDS = 10
SETTINGS = pytest.StashKey()
BEGAN = pytest.StashKey()


def ticks_since_boot():
    clock = getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC)
    return int(time.clock_gettime(clock) * os.sysconf("SC_CLK_TCK"))


def descendants(since):
    """Older ones belong to fixtures that other tests share. Without /proc, none is found."""
    children = {}
    for file in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):
            fields = file.read_bytes().rpartition(b")")[2].split()
            if int(fields[19]) >= since:
                children.setdefault(int(fields[1]), []).append(int(file.parent.name))
    found = [os.getpid()]
    for parent in found:
        found += children.get(parent, [])
    return found[1:]


@pytest.hookimpl(wrapper=True)
def pytest_timeout_set_timer(item, settings):
    is_set = yield
    fail = signal.getsignal(signal.SIGALRM)
    item.stash[SETTINGS] = settings
    began = item.stash.setdefault(BEGAN, ticks_since_boot())

    def expire(number, frame):
        try:
            fail(number, frame)  # It returns while a debugger is in use.
        except pytest.fail.Exception:
            signal.setitimer(signal.ITIMER_REAL, min(AGAIN_SECONDS, settings.timeout))
            for process in descendants(began):
                with suppress(OSError):
                    os.kill(process, signal.SIGKILL)
            raise

    if settings.method == "signal":
        signal.signal(signal.SIGALRM, expire)
    return is_set


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(item, call):
    if call.excinfo and SETTINGS in item.stash:  # A time-out must not interrupt pytest's own report of a failure.
        item.config.hook.pytest_timeout_cancel_timer(item=item)
    return (yield)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_teardown(item):
    settings = item.stash.get(SETTINGS, None)
    if settings and settings.method == "signal" and not signal.getitimer(signal.ITIMER_REAL)[0]:
        item.config.hook.pytest_timeout_set_timer(item=item, settings=settings)
    return (yield)
