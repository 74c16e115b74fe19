"""Python values and exceptions as JSON, and back. A type that JSON lacks is an object with a "$" key.

Nothing is pickled. A class is looked up among those that the program has loaded, and is never imported.
"""

import dataclasses
import json
import math
import re
import sys
from base64 import b64decode, b64encode
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Iterator
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from pathlib import PosixPath, PurePosixPath
from typing import Any
from uuid import UUID

Convert = Callable[[Any], Any]

_MAX_DEPTH = 100


def _zoned(moment: datetime) -> Any:
    return [moment.isoformat(), zone] if (zone := getattr(moment.tzinfo, "key", None)) else moment.isoformat()


def _unzoned(stored: Any) -> datetime:
    if isinstance(stored, str):
        return datetime.fromisoformat(stored)
    from zoneinfo import ZoneInfo

    return datetime.fromisoformat(stored[0]).astimezone(ZoneInfo(stored[1]))


def _readable(data: bytes | bytearray) -> Any:
    """Store bytes as text where they are text, so that they can be read, compared and scrubbed."""
    try:
        return data.decode()
    except UnicodeDecodeError:
        return {"base64": b64encode(data).decode()}


def _raw(stored: Any) -> bytes:
    return stored.encode() if isinstance(stored, str) else b64decode(stored["base64"])


def _pairs(mapping: dict[Any, Any]) -> list[list[Any]]:
    return [[*pair] for pair in mapping.items()]


_CODECS: dict[type, tuple[Convert, Convert]] = {
    bytes: (_readable, _raw),
    bytearray: (_readable, lambda stored: bytearray(_raw(stored))),
    float: (str, float),
    complex: (str, complex),
    dict: (_pairs, dict),
    OrderedDict: (_pairs, OrderedDict),
    Counter: (_pairs, lambda pairs: Counter(dict(pairs))),
    datetime: (_zoned, _unzoned),
    date: (date.isoformat, date.fromisoformat),
    time: (time.isoformat, time.fromisoformat),
    timedelta: (lambda span: [span.days, span.seconds, span.microseconds], lambda parts: timedelta(*parts)),
    **{cls: (list, cls) for cls in (tuple, set, frozenset, deque)},
    **{cls: (str, cls) for cls in (Decimal, UUID, PosixPath, PurePosixPath)},
}
_BY_NAME = {cls.__qualname__: cls for cls in _CODECS}


def register(cls: type, encode: Convert, decode: Convert) -> None:
    """Teach tine to store a type that tools take or return.

    `encode` turns an instance into a value that tine can already store, and `decode` turns that back.
    """
    _CODECS[cls] = encode, decode
    _BY_NAME[cls.__qualname__] = cls


class UnknownTypeError(LookupError):
    pass


class Opaque:
    """Stands in for an argument of an exception that could not be stored, and prints as that did."""

    def __init__(self, text: str, representation: str) -> None:
        self._text, self._representation = text, representation

    def __str__(self) -> str:
        return self._text

    def __repr__(self) -> str:
        return self._representation


@dataclasses.dataclass(frozen=True)
class Encoded:
    """A value that has been through an encoder already."""

    plain: Any


class Encoder:
    """With `compared`, the value is only ever matched, so all that could differ between equal values is left out."""

    def __init__(self, compared: bool = False) -> None:
        self.unstorable: list[str] = []
        self._compared = compared
        self._within: set[int] = set()

    def dumps(self, value: Any) -> bytes:
        return json.dumps(self.plain(value), sort_keys=self._compared).encode()

    def plain(self, value: Any) -> Any:
        cls = type(value)
        if value is None or cls in (str, bool) or (cls is int and value.bit_length() < 10_000):
            return value
        if cls is Encoded:
            return value.plain
        if cls is float and math.isfinite(value):
            return value
        if id(value) in self._within or len(self._within) > _MAX_DEPTH:
            return self._opaque(value)
        self._within.add(id(value))
        try:
            return self._composite(value, cls)
        except Exception:  # A user's encoder or property failed, and the program must not crash for it.
            return self._opaque(value)
        finally:
            self._within.remove(id(value))

    def _composite(self, value: Any, cls: type) -> Any:
        if cls is list:
            return [self.plain(item) for item in value]
        if cls is dict and "$" not in value and all(type(key) is str for key in value):
            return {key: self.plain(item) for key, item in value.items()}
        if known := next((base for base in cls.__mro__ if base in _CODECS and (base is cls or _is_users(base))), None):
            stored = self.plain(_CODECS[known][0](value))
            ordered = sorted(stored, key=json.dumps) if self._compared and known in (set, frozenset) else stored
            return {"$": known.__qualname__, "value": ordered}
        kind, state = _state_of(value)
        where = {} if self._compared else {"module": cls.__module__}
        return {"$": kind, "class": cls.__qualname__, "value": self.plain(state)} | where

    def _opaque(self, value: Any) -> dict[str, Any]:
        self.unstorable.append(name := type(value).__qualname__)
        return {"$": "opaque", "class": name} | ({} if self._compared else {"value": _printed(value)})


def _is_users(cls: type) -> bool:
    """A registered class stands for its subclasses too. A built-in one does not: a named tuple is no tuple."""
    return cls.__module__.partition(".")[0] not in sys.stdlib_module_names


def _printed(value: Any) -> list[str]:
    try:
        return [str(value)[:2000], repr(value)[:2000]]
    except Exception:
        return ["?", "?"]


def _state_of(value: Any) -> tuple[str, Any]:
    if isinstance(value, Enum):
        return "enum", value.value
    if isinstance(value, BaseException):
        attributes = dict(vars(value))
        if isinstance(value, OSError) and value.filename is not None:
            attributes["filename"] = value.filename
        bases = [[base.__module__, base.__qualname__] for base in type(value).__mro__[1:]]
        return "exception", {
            "args": list(value.args),
            "attributes": attributes,
            "bases": bases,
            "cause": value.__cause__,
            "text": _printed(value)[0],
        }
    if hasattr(type(value), "__pydantic_fields__") and hasattr(value, "model_fields_set"):
        fields = dict(vars(value)) | (value.model_extra or {})
        return "pydantic", {
            "fields": fields,
            "set": sorted(value.model_fields_set),
            "private": value.__pydantic_private__,
        }
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return "dataclass", getattr(value, "__dict__", {}) | {
            field.name: getattr(value, field.name) for field in dataclasses.fields(value)
        }
    if type(value).__module__ == "numpy" and value.dtype.kind in "biuf":
        return "numpy", [value.dtype.str, value.tolist()]
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return "namedtuple", list(value)
    raise TypeError(type(value))


def loads(data: bytes) -> Any:
    return restored(json.loads(data))


def restored(stored: Any) -> Any:
    if isinstance(stored, list):
        return [restored(item) for item in stored]
    if not isinstance(stored, dict):
        return stored
    if "$" not in stored:
        return {key: restored(item) for key, item in stored.items()}
    kind, state = stored["$"], restored(stored.get("value"))
    if "class" not in stored:
        if kind not in _BY_NAME:
            raise UnknownTypeError(kind)
        return _CODECS[_BY_NAME[kind]][1](state)
    if kind == "opaque":
        return Opaque(*state)
    if kind == "exception":
        return _exception(stored["module"], stored["class"], state)
    fits, build = _KINDS[kind]
    if (cls := _loaded(stored["module"], stored["class"], fits)) is None:
        raise UnknownTypeError(f"{stored['module']}.{stored['class']}")
    return build(cls, state)


def _dataclass(cls: Any, fields: dict[str, Any]) -> Any:
    """Make the instance without its constructor, whose work is in the fields already."""
    value = object.__new__(cls)
    for name, field in fields.items():
        object.__setattr__(value, name, field)
    return value


def _pydantic(cls: Any, state: dict[str, Any]) -> Any:
    value = cls.model_construct(_fields_set=set(state["set"]), **state["fields"])
    object.__setattr__(value, "__pydantic_private__", state["private"])
    return value


def _numpy(cls: Any, state: list[Any]) -> Any:
    return sys.modules["numpy"].array(state[1], state[0]) if cls.__name__ == "ndarray" else cls(state[1])


_KINDS: dict[str, tuple[Callable[[type], bool], Callable[[Any, Any], Any]]] = {
    "enum": (lambda cls: issubclass(cls, Enum), lambda cls, value: cls(value)),
    "dataclass": (dataclasses.is_dataclass, _dataclass),
    "pydantic": (lambda cls: hasattr(cls, "model_construct"), _pydantic),
    "numpy": (lambda cls: cls.__module__ == "numpy", _numpy),
    "namedtuple": (lambda cls: issubclass(cls, tuple), tuple.__new__),
}


def _loaded(module: str, name: str, fits: Callable[[type], bool]) -> Any:
    """Find a class where it was, or else by its name alone: it may be local to a function, or have moved."""
    found: Any = sys.modules.get(module)
    for part in name.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    if isinstance(found, type) and fits(found):
        return found
    namesakes = [cls for cls in _subclasses(object) if cls.__qualname__ == name and fits(cls)]
    return max(reversed(namesakes), key=lambda cls: cls.__module__ == module, default=None)


def _subclasses(cls: type) -> Iterator[type]:
    direct: list[type] = type.__subclasses__(cls)
    for subclass in direct:
        yield subclass
        yield from _subclasses(subclass)


def _exception(module: str, name: str, state: dict[str, Any]) -> BaseException:
    def is_exception(cls: type) -> bool:
        return issubclass(cls, Exception | SystemExit)

    cls = _loaded(module, name, is_exception)
    if cls is None or not (cls.__module__ == module or _is_users(cls)):
        # Only the tool's body imported it, so the program can have named nothing but a base.
        base = next(
            (found for named in state["bases"] if (found := _loaded(named[0], named[1], is_exception))), Exception
        )
        cls = type(name.rpartition(".")[2], (base,), {"__module__": module, "__str__": lambda _: state["text"]})
    error: BaseException = cls.__new__(cls, *state["args"])
    # The built-in constructor sets errno and the like. The class's own may want other arguments.
    builtin = next(base for base in cls.__mro__ if base.__module__ == "builtins")
    try:
        builtin.__init__(error, *state["args"])
    except TypeError:
        BaseException.__init__(error, *state["args"])
    error.args = tuple(state["args"])
    error.__cause__ = state["cause"] if isinstance(state["cause"], Exception) else None
    for attribute, value in state["attributes"].items():
        object.__setattr__(error, attribute, value)
    return error


def without_addresses(text: str) -> str:
    """An object's address differs in every process."""
    return re.sub(r"(?<= at )0x[0-9a-fA-F]+", "0x…", text)
