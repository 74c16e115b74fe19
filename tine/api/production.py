"""Recording from inside a program: `tine.record`, `@tine.entry` and the middleware."""

import os
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal, TypedDict, TypeVar, Unpack, overload

from tine.api.run import Run
from tine.runtime.embedded import Options
from tine.runtime.entry import make_entry
from tine.runtime.scope import Scope
from tine.runtime.service import asgi, wsgi

F = TypeVar("F", bound=Callable[..., Any])


class _Options(TypedDict, total=False):
    store: str | os.PathLike[str] | None
    sample: float  # This share of the runs is recorded.
    keep: Literal["all", "failures"]
    enabled: bool  # TINE_DISABLE=1 turns it off too.
    read_only: Sequence[str]
    secrets: Sequence[str]
    redact: Sequence[str]
    keep_code: bool  # Each run stores the modules and the files that it used.
    sign: str | os.PathLike[str] | None  # A private key. TINE_SIGN gives one too.
    push: str | os.PathLike[str] | None  # A remote, which gets each run in the background.


class RecordOptions(_Options, total=False):
    """The keywords of `tine.record`, `tine.entry` and `tine.Agent`. docs/production.md explains each."""

    app: str | None


class RecordingScope(Scope):
    """A recording that `tine.record` has begun."""

    @property
    def run(self) -> Run | None:
        """The run, once the block has ended. It is None if nothing was kept."""
        return Run(self.recording.store, self.recording.store, self.run_id) if self.recording and self.run_id else None


def record(**options: Unpack[RecordOptions]) -> RecordingScope:
    """Record the whole process from here on, or as a context manager until the end of the block."""
    return RecordingScope(Options(**options))


@overload
def entry(function: F, /) -> F: ...
@overload
def entry(**options: Unpack[RecordOptions]) -> Callable[[F], F]: ...
def entry(function: Any = None, /, **options: Any) -> Any:
    """Make each call of a function a run of its own, which replays from its arguments. It takes `record`'s keywords."""
    declare = partial(make_entry, given=options)
    return declare if function is None else declare(function)


class ASGIMiddleware(asgi.AsgiRecorder):
    """Make each HTTP request to an ASGI app a run of its own. `name` is the `app` of its runs.

    `include` and `exclude` are globs over the path, with or without the method before it, such as "GET /health".
    """

    def __init__(
        self,
        app: Any,
        name: str | None = None,
        *,
        include: Sequence[str] = ("*",),
        exclude: Sequence[str] = (),
        **options: Unpack[_Options],
    ) -> None:
        super().__init__(app, name, include, exclude, options)


class WSGIMiddleware(wsgi.WsgiRecorder):
    """Make each request to a WSGI app a run of its own. It takes the arguments of `ASGIMiddleware`."""

    def __init__(
        self,
        app: Any,
        name: str | None = None,
        *,
        include: Sequence[str] = ("*",),
        exclude: Sequence[str] = (),
        **options: Unpack[_Options],
    ) -> None:
        super().__init__(app, name, include, exclude, options)
