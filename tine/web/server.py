"""The server of `tine serve`: its ASGI application, and how that or the viewer runs on uvicorn."""

import signal
import socket
import threading
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import Any

import uvicorn
from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.security import HTTPBearer
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp

from tine.api import Repo
from tine.api.browse import Catalogue, CatchingUpError
from tine.api.run import File
from tine.errors import InputError, RefusedError, TineError
from tine.interop.otlp_receiver import Receiver
from tine.remotes.store_remote import StoreRemote
from tine.store.store import Store
from tine.version import __version__
from tine.web import runs, sync
from tine.web.guard import Guard, Limits, is_loopback
from tine.web.responses import HttpError, JsonResponse, Page
from tine.web.viewer import pages, sign_in

Ready = Callable[[str], None]

_PROTOBUF = "application/x-protobuf"
_TAKES_SPANS = {"requestBody": {"required": True, "content": {_PROTOBUF: {}, "application/json": {}}}}
_SHUTDOWN_SECONDS = 30
_EXPANSION = 8  # A pack may decompress to this many times the limit on a request.
_SEE_THE_API = "/openapi.json describes the routes"


def asgi_app(repo: Repo, *, max_size: int = Limits.size, rate: float = Limits.rate) -> FastAPI:
    """Return the server as an ASGI application. Until the store has had a token, it answers only loopback."""
    limits, store, catalogue = Limits(max_size, rate), Store(repo.path), Catalogue(repo)
    repo.create()
    app = FastAPI(
        title="tine",
        version=__version__,
        description="A team's hub for agent runs. An error is `{error, hint}`.",
        docs_url=None,  # These pages would load scripts from another site.
        redoc_url=None,
        default_response_class=JsonResponse,
    )
    described = [Depends(HTTPBearer(auto_error=False))]  # This only describes the token. `Guard` checks it.
    app.include_router(sync.routes(StoreRemote(store, _EXPANSION * max_size)), dependencies=described)
    app.include_router(runs.routes(catalogue), dependencies=described)
    app.include_router(_trace_routes(store), dependencies=described)
    app.include_router(pages.routes(pages.Viewer(catalogue)))
    app.include_router(sign_in.routes(store))

    @app.get("/health")
    def health() -> JsonResponse:
        """200 if the store can be read. It needs no token."""
        store.ref("HEAD")
        return JsonResponse({"ok": True})

    explain_errors(app)
    app.add_middleware(Guard, store=store, limits=limits)
    return app


def _trace_routes(store: Store) -> APIRouter:
    receiver = Receiver(store)

    @asynccontextmanager
    async def storing_the_rest(app: FastAPI) -> AsyncIterator[None]:
        yield
        await run_in_threadpool(receiver.close)

    router = APIRouter(tags=["OpenTelemetry"], lifespan=storing_the_rest)

    @router.post("/v1/traces", openapi_extra=_TAKES_SPANS)
    async def traces(request: Request) -> Response:
        """Each trace becomes an imported run, under the ref `trace/ID`."""
        await run_in_threadpool(receiver.receive, await request.body())
        if "protobuf" in request.headers.get("content-type", ""):
            return Response(media_type=_PROTOBUF)
        return Response(b"{}", media_type="application/json")

    return router


def explain_errors(app: FastAPI, *, local: bool = False) -> None:
    for kind in (TineError, RequestValidationError, HTTPException, ClientDisconnect):
        app.add_exception_handler(kind, partial(_explain, local))
    app.add_exception_handler(CatchingUpError, partial(_show_progress, local))


async def _show_progress(local: bool, request: Request, error: Any) -> Response:
    return Page(sign_in.site_of(request, local).page("catching_up", share=error.share), 202)


async def _explain(local: bool, request: Request, error: Any) -> Response:
    hint = _SEE_THE_API if not local and "text/html" not in request.headers.get("accept", "") else "check the link"
    if isinstance(error, RequestValidationError):
        first = error.errors()[0]
        error = HttpError(400, f"{'.'.join(map(str, first['loc']))}: {first['msg']}", hint)
    elif isinstance(error, HTTPException):
        cause = error.__cause__
        error = cause if isinstance(cause, TineError) else HttpError(error.status_code, error.detail, hint)
    elif isinstance(error, ClientDisconnect):
        error = HttpError(400, "the request was cut short", "send it again")
    return sign_in.explained(request, error, local)


def serve(
    repo: Repo,
    host: str = "127.0.0.1",
    port: int = 7410,
    *,
    certificate: File | None = None,
    key: File | None = None,
    max_size: int = Limits.size,
    rate: float = Limits.rate,
    ready: Ready = lambda url: None,
) -> None:
    """Serve the store until SIGINT or SIGTERM. Port 0 takes a free one, and `ready` is called with the URL."""
    if not is_loopback(host) and not repo.tokens():
        hint = "first run `tine token add NAME --scope read,write`"
        raise RefusedError(f"{host or 'every address'} is open to other machines, and the store has no token", hint)
    run_app(asgi_app(repo, max_size=max_size, rate=rate), host, port, ready, certificate=certificate, key=key)


def run_app(
    app: ASGIApp, host: str, port: int, ready: Ready, *, certificate: File | None = None, key: File | None = None
) -> None:
    if key and not certificate:
        raise InputError("a TLS key needs its certificate", "add --tls-cert FILE")
    config = uvicorn.Config(
        app,
        ssl_certfile=certificate,
        ssl_keyfile=key,
        log_level="warning",
        server_header=False,
        ws="none",
        timeout_graceful_shutdown=_SHUTDOWN_SECONDS,
    )
    try:
        config.load()
    except OSError as error:
        hint = "give --tls-cert a PEM certificate chain, and --tls-key its private key"
        raise InputError(f"cannot use {certificate} for TLS: {error.strerror}", hint) from None
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=2048)
    except (OSError, OverflowError) as error:
        raise InputError(f"cannot listen on {host}, port {port}: {error}", "choose another --host or --port") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    server, handlers = uvicorn.Server(config), {}
    if threading.current_thread() is threading.main_thread():
        # uvicorn raises the signal again when it has shut down, which would make a clean end look like a kill.
        handlers = {number: signal.signal(number, server.handle_exit) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        with listener:
            address = f"[{host}]" if ":" in host else host
            ready(f"{'https' if certificate else 'http'}://{address}:{listener.getsockname()[1]}")
            server.run([listener])
    finally:
        for number, handler in handlers.items():
            with suppress(TypeError):  # A handler that Python did not install cannot be put back.
                signal.signal(number, handler)
