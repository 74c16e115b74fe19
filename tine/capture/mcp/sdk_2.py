"""Version 2 of the SDK, where a dispatcher stands between the client and its streams."""

import json
from functools import partial
from typing import Any

from tine.capture.boundary import Function, Patch, require
from tine.capture.function_call import FunctionCall
from tine.capture.mcp import messages
from tine.capture.mcp.connections import Server, server_of, transport
from tine.engine.exchange import RETURNED, Live, Served
from tine.engine.failures import raise_if
from tine.engine.session import current
from tine.providers.wire import mapping

_TRANSPORTS = {"stdio": "stdio_client", "streamable_http": "streamable_http_client", "sse": "sse_client"}
_SUBSCRIPTION = "io.modelcontextprotocol/subscriptionId"


def _request(original: Function) -> Function:
    async def send_raw_request(dispatcher: Any, method: str, params: Any, opts: Any = None, **options: Any) -> Any:
        send = partial(original, dispatcher, method, params, opts, **options)
        server, session, settings = server_of(dispatcher._read_stream), current(), opts or {}
        if server is None:
            return await send()
        if session and method == "subscriptions/listen" and "request_id" in settings:
            call = messages.call_of(session, server, method, params)
            return await _Subscription(dispatcher, server, settings["request_id"]).listen(call, send)
        return await messages.request(server, method, params, send, wants_progress=bool(settings.get("on_progress")))

    return send_raw_request


class _Subscription:
    """One step that lasts until the program leaves it. Each notification is a line of its answer."""

    def __init__(self, dispatcher: Any, server: Server, request_id: Any) -> None:
        self._dispatcher, self._server, self._id = dispatcher, server, request_id

    async def listen(self, call: FunctionCall, send: messages.Send) -> Any:
        self._server.used = True
        exchange = await call.begin()
        return await (self._serve(exchange) if isinstance(exchange, Served) else self._record(exchange, send))

    async def _record(self, exchange: Live, send: messages.Send) -> Any:
        def write(line: Any) -> None:
            exchange.feed(json.dumps(line).encode() + b"\n")

        exchange.respond(RETURNED)
        self._server.subscriptions[self._id] = write
        try:
            with exchange.sending():
                result = await self._server.live(send)
        finally:
            del self._server.subscriptions[self._id]
        write({"result": result})
        exchange.end()
        return result

    async def _serve(self, exchange: Served) -> Any:
        import anyio
        from mcp.types import JSONRPCNotification

        result, rest = {}, b""
        self._server.served_subscriptions += 1
        try:
            raise_if(await exchange.head())
            while chunk := raise_if(await exchange.chunk()):
                *lines, rest = (rest + chunk).split(b"\n")
                for line in map(json.loads, lines):
                    if "result" in line:
                        result = line["result"]
                        continue
                    line["params"]["_meta"][_SUBSCRIPTION] = self._id
                    notification = JSONRPCNotification(jsonrpc="2.0", **line)
                    self._dispatcher._dispatch_notification(notification, None, self._server.on_notify, None)
                    await anyio.sleep(0)  # Whoever waits for it goes first, as when the next came over the wire.
        finally:
            self._server.served_subscriptions -= 1
            exchange.drop()
        return result


def _running(original: Function) -> Function:
    def run(dispatcher: Any, on_request: Any, on_notify: Any, *arguments: Any, **options: Any) -> Any:
        if server := server_of(dispatcher._read_stream):
            server.on_notify = on_notify
        return original(dispatcher, on_request, on_notify, *arguments, **options)

    return run


def _asked(original: Function) -> Function:
    def dispatch(dispatcher: Any, message: Any, *arguments: Any, **options: Any) -> Any:
        messages.asked_by_server(server_of(dispatcher._read_stream), message.method)
        return original(dispatcher, message, *arguments, **options)

    return dispatch


def _told(original: Function) -> Function:
    def dispatch(dispatcher: Any, message: Any, metadata: Any, on_notify: Any, sender_ctx: Any) -> Any:
        server, params = server_of(dispatcher._read_stream), message.params or {}
        subscription = mapping(params.get("_meta")).get(_SUBSCRIPTION)
        if server is None or not isinstance(subscription, str | int):
            messages.told_by_server(server, message.method)
        elif write := server.subscriptions.get(subscription):
            write({"method": message.method, "params": params})
            sender_ctx = None  # The transport's context would hide what the program's handler does.
        return original(dispatcher, message, metadata, on_notify, sender_ctx)

    return dispatch


def patches(mcp: Any) -> list[Patch]:
    module = mcp.shared.jsonrpc_dispatcher
    needed = ("_read_stream", "send_raw_request(opts)", "run(on_notify)", "_dispatch_notification(sender_ctx)")
    require(module, *(f"JSONRPCDispatcher.{name}" for name in needed))
    dispatcher = module.JSONRPCDispatcher
    return [
        *(Patch(getattr(mcp.client, module), name, transport) for module, name in _TRANSPORTS.items()),
        Patch(mcp.ClientSession, "__init__", messages.noting_log_callback),
        Patch(dispatcher, "send_raw_request", _request),
        Patch(dispatcher, "notify", messages.notifying),
        Patch(dispatcher, "run", _running),
        Patch(dispatcher, "_dispatch_request", _asked),
        Patch(dispatcher, "_dispatch_notification", _told),
    ]
