"""What a client and its server say to each other, in any version of the SDK.

Requests are taken above JSON-RPC, so ids, progress tokens, session ids and trace context are never part of one.
"""

from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from typing import Any

from tine.capture.boundary import Function
from tine.capture.function_call import FunctionCall
from tine.capture.mcp.connections import REMEDY, Server, label, server_of
from tine.engine import lanes
from tine.engine.session import Session, current
from tine.objects.exchange import Request, without
from tine.providers.wire import as_text

Send = Callable[[], Awaitable[Any]]

# These keys of `_meta` say how a request travels. Any other is the program's, and reaches the tool.
_OF_THE_PROTOCOL = (
    *("progressToken", "traceparent", "tracestate", "baggage"),
    *(
        f"io.modelcontextprotocol/{name}"
        for name in ("protocolVersion", "clientInfo", "clientCapabilities", "logLevel")
    ),
)


async def request(server: Server, method: str, params: Any, send: Send, *, wants_progress: bool) -> Any:
    """Return the result of a request, as JSON. `send` really makes it."""
    session = current()
    if session is None and not server.set_up.is_deferred:
        return _noting_hints(server, method, await send())
    server.used = True
    if session is None:  # This is inside a tool that a rerun runs.
        return _noting_hints(server, method, await server.live(send))
    call = call_of(session, server, method, params)
    if wants_progress:
        session.gap("mcp", f"the progress of {call.request.target}", "do not act on it")

    async def go_live() -> Any:
        if call.effect and server.served_subscriptions:
            reason = f"a subscription to the server was served, so it would not hear what {call.name} does"
            session.refuse(reason, "fork before the subscription begins")
        return await server.live(send)

    result = await call.await_(go_live)
    if server.set_up.is_deferred and method == "initialize":
        server.set_up.defer(send)
    return _as_tool_result(result) if method == "tools/call" else _noting_hints(server, method, result)


def call_of(session: Session, server: Server, method: str, params: Mapping[str, Any] | None) -> FunctionCall:
    given = dict(params or {})
    tool = given.get("name") if method == "tools/call" else None
    meta = {key: value for key, value in (given.pop("_meta", None) or {}).items() if key not in _OF_THE_PROTOCOL}
    if meta and not session.has_first_rules:
        given["_meta"] = meta
    with session.locked():
        headers = [("server", label(server.address, session.credentials))]
    return FunctionCall(
        session,
        "mcp",
        f"{method} {tool}" if tool else method,
        Request(method, tool or method, headers + ([] if session.has_first_rules else server.headers)),
        given,
        effect=bool(tool) and tool not in server.read_only,
        really_sent=str([server.address, without(server.headers, "started"), given]),
    )


def _noting_hints(server: Server, method: str, result: Any) -> Any:
    if method == "tools/list":
        hinted = (
            tool for tool in result.get("tools", ()) if (tool.get("annotations") or {}).get("readOnlyHint") is True
        )
        server.read_only.update(tool["name"] for tool in hinted)
    return result


def _as_tool_result(result: Any) -> Any:
    """Wrap the bare value that an edit or a stub gives."""
    if isinstance(result, dict) and result.keys() & {"content", "resultType"}:
        return result
    structured = result if isinstance(result, dict) else {"result": result}
    return {
        "resultType": "complete",
        "content": [{"type": "text", "text": as_text(result)}],
        "structuredContent": structured,
    }


def notifying(original: Function) -> Function:
    async def notify(client: Any, *arguments: Any, **options: Any) -> None:
        send, server = partial(original, client, *arguments, **options), server_of(client._read_stream)
        if server and server.set_up.is_deferred:
            server.set_up.defer(send)
        elif server:
            with lanes.suppress_capture(lanes.LIVE_CALL):  # The transport sends it in this context.
                await send()
        else:
            await send()

    return notify


def noting_log_callback(original: Function) -> Function:
    def __init__(client: Any, *arguments: Any, **options: Any) -> None:
        original(client, *arguments, **options)
        if server := server_of(arguments[0] if arguments else options.get("read_stream")):
            server.hears_logs = options.get("logging_callback") is not None

    return __init__


def asked_by_server(server: Server | None, method: str) -> None:
    if server and (session := current()) and method != "ping":
        session.gap("mcp", f"the server's own request {method}", REMEDY)


def told_by_server(server: Server | None, method: str) -> None:
    """Report a notification that no subscription asked for. A replay lacks it, and shows whatever that changes."""
    session, what = current(), method.removeprefix("notifications/")
    if not (server and session) or session.has_first_rules or what in ("progress", "cancelled"):
        return
    if what != "message" or server.hears_logs:
        session.gap("mcp", f"the server's notification {what}", "do not act on it", hides_changes=False)
