"""tine's own boundaries, and putting them and those of plugins in place."""

import sys
from functools import cache

from tine import entry_points
from tine.capture import (
    aws,
    boundary,
    clock,
    completion,
    concurrency,
    environ,
    guard,
    identity,
    pools,
    processes,
    randomness,
    redis,
    sign_in,
    signals,
    sleeping,
    smtp,
    sources,
    stdio,
    tools,
    uvloop,
)
from tine.capture.boundary import Boundary
from tine.capture.files import listing, metadata, native_stores, open_files, patches
from tine.capture.files.tracker import FileTracker
from tine.capture.grpc import patches as grpc
from tine.capture.http import aiohttp, http_client, httpx, urllib
from tine.capture.mcp import versions as mcp
from tine.capture.postgres import asyncpg, psycopg, psycopg2
from tine.capture.sqlite import connections, tracing
from tine.capture.websocket import aiohttp_client, websockets
from tine.capture.wire import loops, memory_tls, polling, sockets, streams
from tine.engine import lanes
from tine.engine.session import Session

_INPUTS = (clock, randomness, environ, identity, stdio)
_CALLS = (httpx, urllib, http_client, aiohttp, aws, mcp, smtp, connections, psycopg, psycopg2, asyncpg, processes)
_WIRE = (grpc, redis, websockets, aiohttp_client, uvloop, sockets, memory_tls, polling, streams, loops)
_FILES = (patches, open_files, metadata, listing, native_stores)
_MODULES = (*_INPUTS, *_CALLS, *_WIRE, *_FILES, concurrency, completion, sleeping, signals, pools, sign_in, guard)
BUILT_IN = [each for module in _MODULES for each in module.BOUNDARIES]

_installed: set[int] = set()


def install(plugins: frozenset[str] | None = None) -> None:
    """Patch for the rest of the process. `plugins` names those to use, if not all that are installed."""
    with lanes.suppress_capture():
        _install(plugins)
        _watch()


def start(session: Session, plugins: frozenset[str]) -> None:
    """Patch, and note what a run begins with."""
    install(plugins)
    with lanes.suppress_capture():
        for name in (*session.declared.tools, *session.declared.read_only_tools):
            tools.declare(name, read_only=name not in session.declared.tools)
        session.describe("python", sys.version.split()[0])
        session.describe("timezone", clock.timezone())
        stdio.describe_terminals(session)
        for part in (environ.Variables, sources.Sources, guard.Libraries, FileTracker):
            session.part(part)


@cache
def _install(plugins: frozenset[str] | None) -> None:
    # A plugin's patch goes on last, so that it is the outermost.
    found = entry_points.load(entry_points.BOUNDARIES, Boundary, plugins)
    new = sorted((each for each in found if id(each) not in _installed), key=lambda each: each not in BUILT_IN)
    _installed.update(map(id, new))
    if new:
        boundary.install(new)


@cache
def _watch() -> None:
    """Add what only looks on, and replaces nothing."""
    clock.make_way_for_time_machine()
    clock.make_way_for_freezegun()
    stdio.watch_streams()
    sources.watch_code()
    environ.watch_assignments()
    identity.watch_host_name()
    open_files.watch_maps()
    tracing.watch_open_connections()
    guard.watch_audit_events()
