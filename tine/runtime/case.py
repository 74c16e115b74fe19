"""A case of a dataset. It is a blank run, which says how to start the program and holds no step, so a rerun of it is
live from the start and performs no effect.

As a program, this module calls a function with a case's columns. Stored runs name it, so it must keep its path.
"""

import asyncio
import importlib
import inspect
import json
import os
import re
import shutil
import sys
import typing
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import suppress
from operator import attrgetter
from typing import Any

import msgspec

from tine import entry_points
from tine.engine import values
from tine.engine.engine import Engine
from tine.engine.events import refusal
from tine.errors import InputError
from tine.objects.codec import encode, escape_surrogates
from tine.objects.ids import Id, blob_id
from tine.objects.model import CURRENT_RULES, DECLARED_TOOL, Manifest, RunRecord
from tine.privacy.credentials import Credentials
from tine.providers.wire import decode_json
from tine.runtime.entry import EntryCall
from tine.runtime.launcher import check_program
from tine.runtime.planting import check_command
from tine.settings import Settings
from tine.store.store import Batch, Store

_RUNNERS = ("uv", "poetry", "pipenv", "pdm", "hatch")


def entry_command(entry: str) -> list[str]:
    module, _, function = entry.rpartition(":")
    entry = f"{module.removesuffix('.py').removeprefix('./').replace('/', '.')}:{function}"
    if not DECLARED_TOOL.fullmatch(entry):
        raise InputError(f"{entry.lstrip(':')!r} names no function", "write --entry MODULE:FUNCTION")
    return [sys.executable, "-m", "tine.runtime.case", entry]


def check_python(command: Sequence[str]) -> None:
    """Only a Python program gets an engine. Any other would perform its effects."""
    check_command(command)
    check_program(command[0])
    is_wrapped = os.path.basename(command[0]) in _RUNNERS and list(command[1:2]) == ["run"] and len(command) > 2
    name, *arguments = command[2:] if is_wrapped else command
    check_command([name, *arguments])
    if re.fullmatch(r"(python|pypy)[\d.]*", os.path.basename(name)) or (is_wrapped and name.endswith(".py")):
        return
    with suppress(OSError), open(shutil.which(name) or name, "rb") as script:
        if not is_wrapped and re.fullmatch(rb"#!(\S*/env +)?\S*python[\d.]*\s*", script.readline(500)):
            return
    message = f"{name} is no Python program, so nothing would keep it from performing its effects"
    raise InputError(message, "give a command such as: python agent.py {question}")


def store_cases(
    store: Store, cases: Sequence[tuple[Sequence[str], Mapping[str, Any] | None]], settings: Settings
) -> list[Id]:
    """Store a blank run for each command and its arguments. The same case always gets the same id."""
    seed, plugins = store.hash_seed(), sorted(entry_points.usable())
    blobs, runs, seen = [], [], dict[bytes, int]()
    for command, arguments in cases:
        credentials = Credentials(os.environ, settings.secrets)
        if settings.redact:
            from tine.privacy.redaction import Redactor

            credentials.redactor = Redactor(settings.redact)
        words = [escape_surrogates(word) for word in credentials.command(command)]
        if arguments is not None:
            blobs.append(credentials.body((), values.Encoder().dumps(arguments), search_fields=True))
        manifest = Manifest(
            words,
            launch=words,
            arguments=None if arguments is None else blob_id(blobs[-1]),
            declared=settings.declared,
            plugins=plugins,
            rules=CURRENT_RULES,
            hash_seed=seed,
            secrets=settings.secrets,
            redact=credentials.redactor.rules if credentials.redactor else (),
            redacted=dict(credentials.redactor.counts) if credentials.redactor else {},
        )
        # A row that is there twice is two samples, which their time tells apart.
        repeats = seen[encode(manifest)] = seen.get(encode(manifest), -1) + 1
        runs.append(RunRecord("interrupted", repeats, manifest, app=settings.app))

    def write(batch: Batch) -> list[Id]:
        for blob in blobs:
            batch.put("blob", blob)
        ids = [batch.put("run", encode(run)) for run in runs]
        for id_ in ids:
            batch.trust(id_)
            batch.set_deleted(id_, True)  # It is nothing to list.
        return ids

    return store.write(write)


def column_name(name: str) -> str:
    """Return the form in which names are compared, so that "Order ID" is `order_id`."""
    return re.sub(r"[\s_-]+", "_", name.strip().lower())


def call(entry: str) -> None:
    engine = Engine.current()
    assert engine, "only a rerun or a replay starts this"
    with engine.locked():
        engine.recorder.describe("arguments", engine.recorded.arguments)
        columns = values.loads(engine.playback.source.blob(engine.recorded.arguments))
    try:
        function = _function(entry)
        bound = _bound(function, columns, entry)
    except InputError as error:
        engine.stop(refusal(error))
    result = function(*bound.args, **bound.kwargs)
    if inspect.iscoroutine(result) or inspect.isasyncgen(result):
        result = asyncio.run(result if inspect.iscoroutine(result) else _listed(result))
    ending = EntryCall(function, (), {})
    ending.engine = engine
    ending.returned(list(result) if inspect.isgenerator(result) else result)


def _function(entry: str) -> Callable[..., Any]:
    module, _, name = entry.partition(":")
    try:
        loaded = importlib.import_module(module)
    except ModuleNotFoundError as error:
        if not f"{module}.".startswith(f"{error.name}."):
            raise
        raise InputError(
            f"there is no module {module}", "write MODULE:FUNCTION, for a module that imports from here"
        ) from None
    try:
        found = attrgetter(name)(loaded)
    except AttributeError:
        found = None
    if hasattr(found, "bind") and hasattr(found, "run"):  # It is a tine.Agent.
        return lambda prompt: found.run(prompt).text
    if not callable(found):
        raise InputError(f"{module} has no function {name}", "write --entry MODULE:FUNCTION")
    return typing.cast(Callable[..., Any], found)


def _bound(function: Callable[..., Any], columns: dict[str, Any], entry: str) -> inspect.BoundArguments:
    """A column that is no parameter, such as an id or a comment, is left alone."""
    signature, hints = inspect.signature(function), {}
    with suppress(Exception):  # An annotation may name what only a type checker imports.
        hints = typing.get_type_hints(function)
    named, given = {column_name(name): name for name in columns}, {}
    parameters = signature.parameters.values()
    for each in (each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)):
        column, is_needed = named.pop(column_name(each.name), None), each.default is each.empty
        if column is None and is_needed:
            message = f"{entry} needs {each.name}, and the case has only {', '.join(columns) or 'an expected outcome'}"
            raise InputError(message, f"name a column {each.name}")
        if column is not None and (is_needed or columns[column] != ""):
            default_type = type(each.default) if type(each.default) in (bool, int, float) else Any
            given[each.name] = _converted(columns[column], hints.get(each.name, default_type), column)
    if rest := next((each.name for each in parameters if each.kind is each.VAR_KEYWORD), None):
        given[rest] = {column: columns[column] for column in named.values()}
    bound = inspect.BoundArguments(signature, given)
    bound.apply_defaults()
    return bound


def _converted(value: Any, hint: Any, column: str) -> Any:
    """A table holds only text, so a parameter's type says what a cell is."""
    forms = [value, json.dumps(value)] if isinstance(value, int | float) else [value]
    forms += [value.strip() or None, decode_json(value)] if isinstance(value, str) else []
    for form in forms:
        with suppress(msgspec.ValidationError, ValueError):
            if hasattr(hint, "model_validate"):
                return hint.model_validate(form)
            try:
                return msgspec.convert(form, hint, strict=False)
            except TypeError:  # It is a type that msgspec does not know.
                return value
    wanted = getattr(hint, "__name__", hint)
    raise InputError(
        f"{value!r:.60} in the column {column} is no {wanted}",
        "write it as in JSON: a number has no unit and no separator of thousands",
    )


async def _listed(items: AsyncIterator[Any]) -> list[Any]:
    return [item async for item in items]


if __name__ == "__main__":
    call(sys.argv[1])
