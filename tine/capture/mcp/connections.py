"""The connection to an MCP server, which is opened only when a live call needs it."""

import os
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from typing import Any

from tine.capture.boundary import Function
from tine.capture.environ import Variables
from tine.engine import frames, lanes
from tine.engine.session import Session, SetUp, current
from tine.objects.keys import VOLATILE_HEADERS
from tine.privacy.credentials import Credentials

REMEDY = "call the server inside a @tine.tool"


class Server:
    """One connection. It may outlive a run, as in a service that records each request."""

    def __init__(self, address: Any, headers: list[tuple[str, str]], set_up: SetUp) -> None:
        self.address, self.headers, self.set_up = address, headers, set_up
        self.read_only: set[str] = set()
        self.used = False
        self.starting: Any = None
        self.hears_logs = False
        self.served_subscriptions = 0  # This many are open, and the server knows nothing of them.
        self.on_notify: Any = None  # The client's handler of notifications.
        self.subscriptions: dict[Any, Callable[[Any], None]] = {}  # Records a notification, by its request's id.

    async def live(self, send: Callable[[], Awaitable[Any]]) -> Any:
        if self.set_up.is_deferred:
            import anyio

            self.starting = self.starting or anyio.Lock()
            async with self.starting:
                await self.set_up.acatch_up()
        return await send()


_servers: dict[int, Server] = {}  # The key is the id of the stream that the client reads.


def server_of(read_stream: Any) -> Server | None:
    return _servers.get(id(read_stream))


def label(address: Any, credentials: Credentials) -> str:
    """Name the server for each request: by its URL, or by its command and the variables that it is given."""
    if not hasattr(address, "command"):
        return credentials.command([str(address)])[0]
    program = os.path.basename(address.command)
    words = [os.path.basename(word) if word.startswith(os.getcwd()) else word for word in address.args]
    own = {name: value for name, value in (address.env or {}).items() if os.environ.get(name) != value}
    variables = [f"{name}={credentials.variable(name, value)}" for name, value in sorted(own.items())]
    return " ".join([*variables, "python" if program.startswith("python") else program, *credentials.command(words)])


def _own_headers(headers: Any = None, http_client: Any = None, **_: Any) -> list[tuple[str, str]]:
    """Return the headers that the program has a transport send, such as a tenant's id."""
    given = getattr(http_client, "headers", headers)
    pairs = given.items() if isinstance(given, Mapping) else ()
    return [(name, str(value)) for name, value in pairs if name.lower() not in (*VOLATILE_HEADERS, "accept")]


def _how_started(session: Session, address: Any) -> list[tuple[str, str]]:
    """Return what the label leaves out of a server's command: whole paths, its folder and inherited variables."""
    if session.has_first_rules or not hasattr(address, "command"):
        return []
    with session.locked():
        paths = [word for word in address.args if word.startswith(session.folder)]
        paths += [os.path.abspath(address.cwd)] if address.cwd else []
        found = [frames.relative(path + os.sep, session.folder) for path in paths]
        variables = session.part(Variables).of_child(session, "the MCP server", dict(address.env or {}), [])
        given = sorted((name, value) for name, value in variables.items() if value and name in (address.env or ()))
        found += [f"{name}={session.credentials.variable(name, value)}" for name, value in given]
    return [("started", " ".join(found))] if found else []


def transport(original: Function, beside_streams: tuple[Any, ...] = ()) -> Function:
    """Wrap a transport. `beside_streams` stands in for what else it yields, while there is no connection."""

    @asynccontextmanager
    async def connected(*arguments: Any, **options: Any) -> AsyncIterator[Any]:
        session, connect = current(), partial(original, *arguments, **options)
        address = arguments[0] if arguments else options.get("server", options.get("url"))
        headers = _own_headers(*arguments[1:2], **options) + (_how_started(session, address) if session else [])
        server = Server(address, headers, session.set_up() if session else SetUp())
        async with AsyncExitStack() as stack:
            if session and server.set_up.is_deferred:
                streams = *await stack.enter_async_context(_on_demand(session, server, connect)), *beside_streams
            else:
                with lanes.suppress_capture():  # Its tasks inherit this.
                    streams = await stack.enter_async_context(connect())
                stack.push_async_callback(_close_suppressed, stack.pop_all())
            _servers[id(streams[0])] = server
            stack.callback(_servers.pop, id(streams[0]))
            yield streams
        if session and not server.used:
            session.gap("mcp", "an MCP server that no client session used", REMEDY)

    return connected


async def _close_suppressed(stack: AsyncExitStack[Any]) -> None:
    with lanes.suppress_capture():
        await stack.aclose()


@asynccontextmanager
async def _on_demand(session: Session, server: Server, connect: Function) -> AsyncIterator[Any]:
    """Give streams that reach the real server only once there is a live call for it."""
    import anyio

    async def pass_on(source: Any, sink: Any) -> None:
        async for message in source:
            await sink.send(message)

    async def bridge() -> None:
        async for first in written:
            if server.starting is None:
                with lanes.entered(session.lane):
                    session.guard("a message to an MCP server", REMEDY, gap="mcp")
            with lanes.suppress_capture(lanes.LIVE_CALL):
                async with to_client, connect() as (read, write, *_), anyio.create_task_group() as both_ways:
                    both_ways.start_soon(pass_on, read, to_client)
                    await write.send(first)
                    await pass_on(written, write)
                    both_ways.cancel_scope.cancel()

    to_client, for_client = anyio.create_memory_object_stream[Any]()
    from_client, written = anyio.create_memory_object_stream[Any]()
    async with to_client, for_client, written, AsyncExitStack() as stack:
        with lanes.suppress_capture():
            (await stack.enter_async_context(anyio.create_task_group())).start_soon(bridge)
        async with from_client:
            yield for_client, from_client
