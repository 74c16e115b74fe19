"""Replays a request: it imports the service, finds its app, and sends that the recorded request."""

import asyncio
import importlib
import inspect
import os
import re
import sys
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from tine.engine import frames
from tine.engine.engine import Engine
from tine.privacy.callers import with_known_credentials
from tine.runtime.service.asgi import AsgiRecorder
from tine.runtime.service.request import StoredRequest, by_name
from tine.runtime.service.servers import AsgiServer, WsgiServer
from tine.runtime.service.wsgi import WsgiRecorder

_MIDDLEWARE = {"ASGIMiddleware", "WSGIMiddleware"}


def main(folder: str, module: str) -> None:
    engine = Engine.current()
    if engine is None:
        raise SystemExit("this is a part of `tine replay`")
    sys.path.insert(0, os.path.abspath(folder))
    importlib.import_module(module)
    app = _app(engine.recorded.begins)
    if app is None:
        hint = "keep the app in a global of its module, or make it in a function that needs no arguments"
        engine.refuse(f"importing {module} gives no app with the middleware that recorded this request", hint)
    with engine.locked():
        request = _request(engine)
    if isinstance(app, WsgiRecorder):
        WsgiServer(engine, request).serve(app)
    else:
        asyncio.run(AsgiServer(engine, request).serve(app))
    engine.refuse("the request did not reach the middleware that recorded it", "put that middleware first")


def _app(begins: str) -> Any:
    """Look among the program's globals, and then at what its factories make."""
    values = [value for module in _own_modules() for value in vars(module).values()]
    factories = dict.fromkeys(value for value in values if inspect.isfunction(value) and _is_factory(value))
    found = next((value for value in values if _will_build(value, begins)), None) or by_name.get(begins)
    for factory in () if found else factories:
        made = factory()
        if found := made if _will_build(made, begins) else by_name.get(begins):
            break
    return found


def _will_build(value: Any, begins: str) -> bool:
    """Starlette builds its middleware when it is first called."""
    added = inspect.getattr_static(value, "user_middleware", None)
    return isinstance(added, list) and any(
        isinstance(each.cls, type)
        and issubclass(each.cls, AsgiRecorder)
        and f"request {each.kwargs.get('name') or ''}".strip() == begins
        for each in added
    )


def _is_factory(function: Any) -> bool:
    names, parameters = set(function.__code__.co_names), inspect.signature(function).parameters.values()
    needs_nothing = all(each.default is not each.empty for each in parameters)
    return needs_nothing and bool(names & _MIDDLEWARE) and not names & {"run", "serve", "serve_forever"}


def _own_modules() -> Iterator[Any]:
    for module in list(sys.modules.values()):
        file = getattr(module, "__dict__", {}).get("__file__")
        if isinstance(file, str) and file.endswith(".py") and frames.is_own_file(file):
            yield module


def _request(engine: Engine) -> StoredRequest:
    request = StoredRequest.loads(engine.playback.source.blob(engine.recorded.arguments))

    def restored(text: str) -> str:
        return with_known_credentials(text, os.environ.get(request.variable or ""), _known_words())

    headers = [(name, restored(value)) for name, value in request.headers]
    if request.is_whole:  # Scrubbing may have changed its length.
        headers = [(name, str(len(request.body)) if name == "content-length" else value) for name, value in headers]
    stays = not engine.is_strict or engine.plan.run != engine.playback.base_id  # A fork is answered to its end.
    return replace(request, url=restored(request.url), headers=headers, hung_up=[] if stays else request.hung_up)


def _known_words() -> Iterator[str]:
    """Yield what could be a key that the service itself lists, in a variable or in its code."""
    for value in os.environ.values():
        yield from re.findall(r"[^\s,;:\"']{8,}", value)
    for module in _own_modules():
        with open(module.__file__, errors="replace") as source:
            yield from re.findall(r"""[^\s"']+(?=["'])""", source.read())


if __name__ == "__main__":
    main(*sys.argv[1:])
