"""A boundary is one library's patches. It gets all of them, or none and a gap.

Many patches need a library's private names, which any version may change. A library that is patched in part, or whose
patch fails at its first call, would break the user's program. So every name is checked, and every replacement is
built, before anything is set.
"""

import ctypes
import functools
import gc
import inspect
import os
import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from operator import attrgetter
from types import ModuleType
from typing import Any

from tine.capture import hooks

Function = Callable[..., Any]

_IMMUTABLE_TYPE = 1 << 8
_FLAGS_OFFSET = object.__basicsize__ + 19 * ctypes.sizeof(ctypes.c_void_p)  # That of `tp_flags` in a type.
_FEATURES = (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks, os.supports_effective_ids)

unpatched: dict[str, str] = {}  # For each library that could not be patched, what went wrong and the boundary's name.
_replaced: dict[int, tuple[Function, Function]] = {}  # Each function and its replacement, by the id of the first.


@dataclass(frozen=True)
class Patch:
    """Replaces the attribute `name` of `owner`, which is a module or a class, by `wrap(original)`.

    `tine.tool(...)` is such a `wrap`: it makes each call a step.
    """

    owner: Any
    name: str
    wrap: Callable[[Any], Any]


@dataclass(frozen=True)
class Boundary:
    """The patches by which tine captures one library. They are applied when the program imports `module`.

    `name` stands in a run's coverage if that fails. `patches` is given the module, and returns its `Patch`es.
    `requires` lists the other names that the patches use when they are called, as seen from the module:
    "Client._socket" is an attribute of a class or of its instances, and "Client.send(timeout)" a parameter.
    If one is missing, or `patches` raises, the library is left as it is and the run gets a gap.
    """

    name: str
    module: str
    patches: Callable[[Any], Iterable[Patch]]
    requires: Sequence[str] = ()


def install(boundaries: Iterable[Boundary]) -> None:
    """Patch the libraries that are loaded now, and each of the others when it is imported."""
    later = []
    for boundary in boundaries:
        if boundary.module in sys.modules:
            _patch(boundary, sys.modules[boundary.module])
        else:
            later.append(boundary)
    _rebind(sys.modules)
    for boundary in later:
        hooks.after_import(boundary.module, functools.partial(_patch_on_import, boundary))


def apply(patches: Iterable[Patch]) -> None:
    """Apply all of the patches, or raise and leave none of them applied."""
    changes = [(patch, *_replacement(patch)) for patch in patches]
    done = []
    try:
        for patch, original, replacement in changes:
            set_attribute(patch.owner, patch.name, replacement)
            done.append((patch, original))
    except Exception:
        for patch, original in done:
            set_attribute(patch.owner, patch.name, original)
        raise
    for _, original, replacement in changes:
        if isinstance(replacement, _ModuleFunction):
            _replaced[id(original)] = original, replacement
            for functions in _FEATURES:
                if original in functions:
                    functions.add(replacement)


def require(module: ModuleType, *requirements: str) -> None:
    """Raise unless the module has these names, which are written as in `Boundary.requires`."""
    for requirement in requirements:
        _check(module, requirement)


def where_present(owner: Any, wrap: Callable[[Any], Any], *names: str) -> list[Patch]:
    """Return a patch for each of these functions that the platform and the version have."""
    return [Patch(owner, name, wrap) for name in names if hasattr(owner, name)]


def set_attribute(owner: Any, name: str, value: Any) -> None:
    """As `setattr`, which a built-in type such as `datetime` refuses."""
    if not (isinstance(owner, type) and owner.__flags__ & _IMMUTABLE_TYPE):
        setattr(owner, name, value)
    elif name == "__init__":  # C code calls a slot of the type, which only `setattr` brings up to date.
        flags = ctypes.c_ulong.from_address(id(owner) + _FLAGS_OFFSET)
        if flags.value != owner.__flags__:
            raise AttributeError(f"this Python keeps the flags of {owner.__name__} elsewhere")
        flags.value &= ~_IMMUTABLE_TYPE
        try:
            setattr(owner, name, value)
        finally:
            flags.value |= _IMMUTABLE_TYPE
    else:
        gc.get_referents(vars(owner))[0][name] = value
        ctypes.pythonapi.PyType_Modified(ctypes.py_object(owner))


def _patch(boundary: Boundary, module: ModuleType) -> None:
    try:
        require(module, *boundary.requires)
        apply(boundary.patches(module))
    except Exception as error:
        unpatched[f"this version of {boundary.module.partition('.')[0]}, which tine cannot patch ({error})"] = (
            boundary.name
        )


def _patch_on_import(boundary: Boundary, module: ModuleType) -> None:
    _patch(boundary, module)
    package = boundary.module.partition(".")[0]
    _rebind(name for name in list(sys.modules) if name == package or name.startswith(f"{package}."))


def _check(module: ModuleType, requirement: str) -> None:
    path, _, parameter = requirement.removesuffix(")").partition("(")
    if parameter:
        is_there = parameter in inspect.signature(attrgetter(path)(module)).parameters
    else:
        owner_path, _, name = path.rpartition(".")
        owner = attrgetter(owner_path)(module) if owner_path else module
        constructors = (inspect.unwrap(cls.__init__) for cls in getattr(owner, "__mro__", ()))
        is_there = hasattr(owner, name) or any(
            name in f.__code__.co_names for f in constructors if inspect.isfunction(f)
        )
    if not is_there:
        raise AttributeError(f"it has no {requirement}")


def _replacement(patch: Patch) -> tuple[Any, Any]:
    """Return the attribute as it is now, and what is to replace it."""
    replacement: Any
    if isinstance(patch.owner, ModuleType):
        original = getattr(patch.owner, patch.name)
        replacement = functools.update_wrapper(_ModuleFunction(patch.wrap(original)), original)
        replacement.__module__ = patch.owner.__name__
        return original, replacement
    if not hasattr(patch.owner, patch.name):
        raise AttributeError(f"it has no {patch.owner.__name__}.{patch.name}")
    original = (inspect.getattr_static if isinstance(patch.owner, type) else getattr)(patch.owner, patch.name)
    if isinstance(original, staticmethod | classmethod):
        return original, type(original)(_like(original.__func__, patch.wrap(original.__func__)))
    return original, _like(original, patch.wrap(original))


def _like(original: Any, replacement: Any) -> Any:
    return functools.wraps(original)(replacement) if inspect.isfunction(replacement) else replacement


def _rebind(module_names: Iterable[str]) -> None:
    """Reach `from time import time` in modules that ran before the patch."""
    for name in list(module_names):
        module = sys.modules.get(name)
        if type(module) is ModuleType and name not in sys.builtin_module_names and name.partition(".")[0] != "tine":
            names = vars(module)
            names.update({key: _replaced[id(value)][1] for key, value in list(names.items()) if id(value) in _replaced})


class _ModuleFunction(functools.partial[Any]):
    """Like a C function that it may replace, it pickles by name and does not become a method in a class."""

    __name__: str

    def __get__(self, instance: object, owner: type | None = None) -> "_ModuleFunction":
        return self

    def __reduce__(self) -> str:
        return self.__name__
