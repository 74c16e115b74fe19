"""`tine ui`: the viewer for one person, on loopback, behind a token that lasts as long as the process."""

import secrets
import socket
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any

from fastapi import FastAPI, Request, Response

from tine.api import Repo
from tine.api.browse import Catalogue
from tine.api.repo import Name
from tine.api.run import Run
from tine.errors import TineError
from tine.web.guard import SAFETY, is_local
from tine.web.responses import HttpError
from tine.web.server import explain_errors, run_app
from tine.web.viewer import forks, pages
from tine.web.viewer.sign_in import check_origin, cookie_of, explained, remember

_HOST, _PORT = "127.0.0.1", 7411
_OPEN_THE_URL = "open the URL that `tine ui` printed"


def ui(
    repo: Repo,
    *runs: Name | Run,
    port: int | None = None,
    max_cost: float | None = None,
    stubs: Mapping[str, Any] | None = None,
    read_only: Sequence[str] = (),
    ready: Callable[[str], None] = lambda url: None,
) -> None:
    """Serve the viewer until SIGINT or SIGTERM. It shows the store, or only the runs of files and handles.

    `ready` is called with the URL, which holds the token. `max_cost`, `stubs` and `read_only` apply to its reruns.
    """
    named, token = repo._find(runs), secrets.token_urlsafe(32)
    are_chosen = any(isinstance(run, Run) for run in runs)
    catalogue = Catalogue(repo, named, only_named=are_chosen)
    catalogue.recover()
    place = ", ".join(map(str, runs)) if catalogue.is_of_files and not are_chosen else str(repo.path)
    viewer = pages.Viewer(catalogue, place, local=True)
    app = FastAPI(openapi_url=None)
    app.include_router(pages.routes(viewer))
    app.include_router(forks.routes(viewer, {"max_cost": max_cost, "stubs": stubs, "read_only": read_only}))
    explain_errors(app, local=True)

    @app.middleware("http")
    async def guard(request: Request, answer: Callable[[Request], Awaitable[Response]]) -> Response:
        try:
            _admit(request, token)
        except TineError as error:
            response = explained(request, error, local=True)
        else:
            response = await answer(request)
            if request.query_params.get("token") == token:
                remember(request, response, token)
        response.headers.update({name: value for name, value in SAFETY.items() if name not in response.headers})
        return response

    path = f"/runs/{named[0].id}" if len(named) == 1 else "/"
    run_app(app, _HOST, _usual_port() if port is None else port, lambda url: ready(f"{url}{path}?token={token}"))


def _admit(request: Request, token: str) -> None:
    if not is_local(request.client.host if request.client else "", request.headers):
        raise HttpError(403, "the viewer answers only its own pages, on loopback", _OPEN_THE_URL)
    shown = request.query_params.get("token", ""), cookie_of(request)
    if not any(secrets.compare_digest(each.encode(), token.encode()) for each in shown):
        raise HttpError(401, "this browser has not shown the viewer's token", _OPEN_THE_URL)
    if request.method not in ("GET", "HEAD"):
        check_origin(request)


def _usual_port() -> int:
    """Prefer the same port each time, so that old links work. A second viewer takes any free one."""
    try:
        socket.create_server((_HOST, _PORT)).close()
    except OSError:
        return 0
    return _PORT
