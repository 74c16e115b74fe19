"""Signing in. A browser gives its token once, and from then on sends it in a cookie that no script can read."""

import re
from typing import Annotated
from urllib.parse import parse_qsl, quote, unquote

from fastapi import APIRouter, Depends, Request, Response
from fastapi.responses import RedirectResponse
from starlette.requests import HTTPConnection

from tine.errors import TineError
from tine.remotes.tokens import find_token, is_revoked
from tine.report.viewer.site import Site
from tine.store.store import Store
from tine.web.responses import HttpError, Page, complaint

SIGN_IN, SIGN_OUT = "/sign-in", "/sign-out"


async def form_of(request: Request) -> dict[str, str]:
    """Read a form, and undo the CRLF that a browser sends for each line break."""
    fields = parse_qsl((await request.body()).decode(errors="replace"), keep_blank_values=True)
    return {name: text.replace("\r\n", "\n") for name, text in fields}


Form = Annotated[dict[str, str], Depends(form_of)]


def cookie_of(request: HTTPConnection) -> str:
    return unquote(request.cookies.get(_cookie_name(request), ""))


def remember(request: Request, response: Response, token: str) -> None:
    """A proxy that ends TLS may not say so, but the browser does."""
    is_secure = request.scope["scheme"] == "https" or request.headers.get("origin", "").startswith("https:")
    response.set_cookie(_cookie_name(request), quote(token), httponly=True, secure=is_secure)


def routes(store: Store) -> APIRouter:
    """Return the sign-in routes of a team's server, whose tokens last too long to be put in a URL."""
    router = APIRouter(include_in_schema=False)

    @router.get(SIGN_IN)
    def ask(request: Request) -> Response:
        error = HttpError(401, "this server needs a token", "`tine token add NAME` makes one")
        return explained(request, error, back=f"{request.scope.get('root_path', '')}/")

    @router.post(SIGN_IN)
    def sign_in(request: Request, form: Form) -> Response:
        check_origin(request)
        secret, back = form.get("token", "").strip(), form.get("back", "")
        token = find_token(store, secret)
        if not (token and "read" in token.scopes):
            hint = "`tine token add NAME` makes one"
            error = HttpError(401, "the token may not read", hint) if token else refusal(store, secret, hint)
            return explained(request, error, back=back)
        is_ours = re.fullmatch(r"/(\w[!-~]*|\?[!-~]*)", back)
        response = RedirectResponse(back if is_ours else f"{request.scope.get('root_path', '')}/", 303)
        remember(request, response, secret)
        return response

    @router.post(SIGN_OUT)
    def sign_out(request: Request) -> Response:
        check_origin(request)
        response = RedirectResponse(f"{request.scope.get('root_path', '')}/", 303)
        response.delete_cookie(_cookie_name(request))
        return response

    return router


def refusal(store: Store, secret: str, hint: str) -> HttpError:
    """Say why a secret is no token."""
    why = "is missing" if not secret else "has been revoked" if is_revoked(store, secret) else "is wrong"
    return HttpError(401, f"the token {why}", hint)


def check_origin(request: HTTPConnection) -> None:
    """Refuse a form from another site. A proxy may change Host, so Sec-Fetch-Site counts too: no page can set it."""
    is_ours = request.headers.get("origin", "").partition("://")[2] == request.headers.get("host")
    if not (is_ours or request.headers.get("sec-fetch-site") == "same-origin"):
        raise HttpError(403, "the form was not sent from a page of this viewer", "open the viewer, and try again")


def explained(request: HTTPConnection, error: TineError, local: bool = False, back: str = "") -> Response:
    """Return an error as a page if a browser asks, and otherwise as JSON."""
    answer = complaint(error)
    if "text/html" not in request.headers.get("accept", ""):
        return answer
    site, status = site_of(request, local), answer.status_code
    back = back or f"{quote(request.scope['path'])}?{request.scope['query_string'].decode('latin-1')}".removesuffix("?")
    tried = request.scope["method"] == "POST" or bool(cookie_of(request))
    page = Page(site.page("error", error=error, status=status, back=back, tried=tried), status)
    page.headers.update({k: v for k, v in answer.headers.items() if not k.startswith("content-")})
    return page


def site_of(request: HTTPConnection, local: bool) -> Site:
    """Return the frame of a page that shows no run."""
    return Site(request.scope.get("root_path", ""), local=local)


def _cookie_name(request: HTTPConnection) -> str:
    """A browser gives the cookies of a host to all of its ports, so each server needs a name of its own."""
    return f"tine-{(request.scope.get('server') or ('', 0))[1]}"
