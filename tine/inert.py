"""What a program's declarations do on Windows, where tine cannot record: nothing, so that the program still runs."""

import warnings
from typing import Any, Self


def tool(function: Any = None, /, **options: Any) -> Any:
    return tool if function is None else function


def state(name: str, value: Any) -> None:
    pass


def outcome(value: Any) -> None:
    pass


def identify(**identity: Any) -> None:
    pass


def ASGIMiddleware(app: Any, **options: Any) -> Any:
    _warn()
    return app


def register(*arguments: Any, **options: Any) -> None:
    pass


def entry(function: Any = None, /, **options: Any) -> Any:
    _warn()
    return tool(function)


class record:
    run = None

    def __init__(self, **options: Any) -> None:
        _warn()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        pass


def _warn() -> None:
    warnings.warn("tine does not record on Windows: use WSL", RuntimeWarning, stacklevel=3)


retrieval = tool
WSGIMiddleware = ASGIMiddleware
