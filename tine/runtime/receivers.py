"""The object of an entry that is a method. It cannot be stored, so a replay finds it or makes it again."""

import inspect
import sys
from contextlib import suppress
from typing import Any

_PLAIN = (str, int, float, bool, type(None))


def described(receiver: Any) -> dict[str, Any] | None:
    """Return an object's plain attributes, or None if it cannot be made again. Others may hold other runs' data."""
    if isinstance(receiver, type):
        return {}
    attributes = {name: value for name, value in getattr(receiver, "__dict__", {}).items() if type(value) in _PLAIN}
    with suppress(TypeError, ValueError):
        if not _global_of(type(receiver)):
            inspect.signature(type(receiver)).bind(**_arguments(type(receiver), attributes))
        return attributes
    return None


def made_again(cls: Any, attributes: dict[str, Any], *, wants_class: bool) -> Any:
    if wants_class:
        return cls
    [receiver] = _global_of(cls) or [cls(**_arguments(cls, attributes))]
    getattr(receiver, "__dict__", {}).update(attributes)
    return receiver


def _global_of(cls: type) -> list[Any]:
    """Return the instance that the class's own module holds, if there is just one."""
    found = {id(value): value for value in [*vars(sys.modules[cls.__module__]).values()] if type(value) is cls}
    return list(found.values()) if len(found) == 1 else []


def _arguments(cls: type, attributes: dict[str, Any]) -> dict[str, Any]:
    """A constructor mostly keeps each argument under the name of its parameter."""
    known = {name.lstrip("_"): value for name, value in attributes.items()}
    return {name: known[name] for name in inspect.signature(cls).parameters if name in known}
