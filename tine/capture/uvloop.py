"""uvloop, whose look-ups, connections, pipes and child processes are native code that no Python hook sees.

The loop stays uvloop's. Within a run, those few methods are asyncio's own, which do their work through `socket`, `os`
and `subprocess`, where the other boundaries find it. So a run is the same on either loop.
"""

import _thread
import os
from contextlib import suppress
from functools import partial
from typing import Any

from tine import sandbox
from tine.capture import concurrency
from tine.capture.boundary import Boundary, Function, Patch, require
from tine.capture.wire.link import listeners
from tine.engine import lanes
from tine.engine.session import current, current_unless_first_rules

_BORROWED = (
    *("getaddrinfo", "getnameinfo", "create_connection", "create_unix_connection"),
    *("subprocess_exec", "subprocess_shell", "connect_read_pipe", "connect_write_pipe"),
)
_DESCRIPTOR_METHODS = ("_add_reader", "_remove_reader", "_add_writer", "_remove_writer")
_OF_ASYNCIO = ("SelectorEventLoop._create_connection_transport", "unix_events._UnixSubprocessTransport._process_exited")


class _AsAsyncio:
    """A uvloop loop, with the private parts that asyncio's methods and transports expect."""

    _debug = False

    def __init__(self, loop: Any) -> None:
        self._loop = loop

    def __getattr__(self, name: str) -> Any:
        import asyncio

        if name in _DESCRIPTOR_METHODS:
            return getattr(self._loop, name[1:])
        if name in _BORROWED or name.startswith("_"):
            return partial(getattr(asyncio.SelectorEventLoop, name), self)
        return getattr(self._loop, name)

    async def _create_connection_transport(
        self, sock: Any, protocol_factory: Any, ssl: Any, server_hostname: Any, **options: Any
    ) -> Any:
        timeouts = {name: value for name, value in options.items() if name.endswith("_timeout")}
        return await self._loop.create_connection(
            protocol_factory, sock=sock, ssl=ssl, server_hostname=server_hostname, **timeouts
        )

    async def _make_subprocess_transport(self, *arguments: Any, **options: Any) -> Any:
        """asyncio's own asks the loop's policy for a child watcher, which uvloop's lacks."""
        import asyncio.unix_events

        started = self._loop.create_future()
        transport = vars(asyncio.unix_events)["_UnixSubprocessTransport"](self, *arguments, waiter=started, **options)
        _thread.start_new_thread(self._report_exit, (transport, transport.get_pid()))
        try:
            await started
        except BaseException:
            transport.close()
            raise
        return transport

    def _report_exit(self, transport: Any, pid: int) -> None:
        try:
            code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        except ChildProcessError:  # A poll has reaped it.
            code = transport.get_extra_info("subprocess").wait()
        with suppress(RuntimeError):  # The loop is closed.
            self._loop.call_soon_threadsafe(transport._process_exited, code)


def _borrowed(name: str, original: Function) -> Function:
    async def method(loop: Any, *arguments: Any, **options: Any) -> Any:
        # A rerun's live call must get out of the sandbox, and only Python's own calls are let out.
        is_watched = current_unless_first_rules() or (lanes.is_live_call() and sandbox.has_broker())
        if is_watched and not options.get("sock"):
            return await getattr(_AsAsyncio(loop), name)(*arguments, **options)
        return await original(loop, *arguments, **options)

    return method


def _create_task(original: Function) -> Function:
    in_new_lane = concurrency.create_task(original)

    def create_task(loop: Any, coro: Any, **options: Any) -> Any:
        return (in_new_lane if current_unless_first_rules() else original)(loop, coro, **options)

    return create_task


def _create_server(original: Function) -> Function:
    async def create_server(loop: Any, *arguments: Any, **options: Any) -> Any:
        server = await original(loop, *arguments, **options)
        listeners.add(server)  # uvloop has detached the sockets that it bound.
        return server

    return create_server


def _create_datagram_endpoint(original: Function) -> Function:
    async def create_datagram_endpoint(loop: Any, *arguments: Any, **options: Any) -> Any:
        if session := current():
            session.guard("a UDP socket of uvloop's", gap="socket")
        return await original(loop, *arguments, **options)

    return create_datagram_endpoint


def _patches(uvloop: Any) -> list[Patch]:
    import asyncio

    require(asyncio, *_OF_ASYNCIO)
    return [
        *(Patch(uvloop.Loop, name, partial(_borrowed, name)) for name in _BORROWED),
        Patch(uvloop.Loop, "create_task", _create_task),
        Patch(uvloop.Loop, "create_server", _create_server),
        Patch(uvloop.Loop, "create_datagram_endpoint", _create_datagram_endpoint),
    ]


BOUNDARIES = [Boundary("uvloop", "uvloop", _patches)]
