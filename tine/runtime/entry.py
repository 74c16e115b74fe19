"""`@tine.entry`: each call is a run of its own. As a program, this module makes one such call again."""

import functools
import importlib
import inspect
import os
import sys
from collections.abc import AsyncGenerator, Callable, Generator, Iterator
from contextlib import contextmanager
from dataclasses import replace
from operator import attrgetter
from typing import Any

from tine.capture import boundaries
from tine.engine import lanes, values
from tine.engine.comparison import comparing
from tine.engine.engine import Engine
from tine.engine.events import Ended
from tine.engine.session import Session
from tine.errors import InputError
from tine.runtime import receivers, scope, warm
from tine.runtime.code.keep import note_start
from tine.runtime.embedded import Options
from tine.runtime.invocation import Invocation, importing

_RECEIVER = "$receiver"  # The stored arguments of a method have its object's plain attributes under this name.

_entries: dict[tuple[str, str], Callable[..., Any]] = {}


def make_entry(function: Callable[..., Any], given: dict[str, Any]) -> Callable[..., Any]:
    if not inspect.isfunction(function):
        raise InputError("@tine.entry needs a function", "put it directly on a def or an async def")
    if Options(**given).switched_on and not lanes.process_lane():
        boundaries.install()  # It is done now, so that what the module goes on to import and open is seen.
        note_start()
    elif not Options(**given).switched_on:
        warm.process().stop_watching()

    def begin(arguments: tuple[Any, ...], options: dict[str, Any]) -> EntryCall:
        call = EntryCall(function, arguments, options)
        launch = functools.partial(loader_arguments, function.__module__, function.__qualname__)
        recording_options = replace(scope.process_options or Options(), **given)
        call.begin(recording_options, f"entry {function.__qualname__}", launch, is_warm=True)
        return call

    def plain(*arguments: Any, **options: Any) -> Any:
        call = begin(arguments, options)
        with call.to_its_end(), call.inside():
            return call.returned(function(*call.arguments, **call.options))

    async def coroutine(*arguments: Any, **options: Any) -> Any:
        call = begin(arguments, options)
        with call.to_its_end(), call.inside():
            return call.returned(await function(*call.arguments, **call.options))

    def generator(*arguments: Any, **options: Any) -> Generator[Any, Any, Any]:
        call = begin(arguments, options)
        items, sent = function(*call.arguments, **call.options), None
        with call.to_its_end(), call.yielding():
            try:
                while True:
                    with call.inside():
                        item = call.yielded(items.send(sent))
                    sent = call.sent((yield item))
            except StopIteration as end:
                return end.value
            finally:
                with call.inside():
                    items.close()

    async def async_generator(*arguments: Any, **options: Any) -> AsyncGenerator[Any, Any]:
        call = begin(arguments, options)
        items, sent = function(*call.arguments, **call.options), None
        with call.to_its_end(), call.yielding():
            try:
                while True:
                    with call.inside():
                        item = call.yielded(await items.asend(sent))
                    sent = call.sent((yield item))
            except StopAsyncIteration:
                return
            finally:
                with call.inside():
                    await items.aclose()

    forms: list[tuple[Callable[[Any], bool], Callable[..., Any]]] = [
        (inspect.iscoroutinefunction, coroutine),
        (inspect.isgeneratorfunction, generator),
        (inspect.isasyncgenfunction, async_generator),
    ]
    wrapper = functools.wraps(function)(next((form for fits, form in forms if fits(function)), plain))
    _entries[function.__qualname__, function.__module__] = wrapper
    return wrapper


class EntryCall(Invocation):
    """One call of an entry. In a replay, its arguments are replaced by the recorded ones."""

    def __init__(self, function: Callable[..., Any], arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
        super().__init__()
        self._function, self.arguments, self.options = function, arguments, options
        self._items: list[Any] = []

    def begin(
        self, options: Options, begins: str, launch: Callable[[], list[str]], *, is_warm: bool, is_chosen: bool = True
    ) -> None:
        super().begin(options, begins, launch, is_warm=is_warm, is_chosen=is_chosen)
        if self.engine:
            (self.take_recorded_arguments if self.is_replay else self._store_arguments)(self.engine)

    @contextmanager
    def to_its_end(self) -> Iterator[None]:
        error = None
        try:
            yield
        except BaseException as raised:
            error = None if isinstance(raised, GeneratorExit) else raised
            raise
        finally:
            self.finish(error)

    @contextmanager
    def yielding(self) -> Iterator[None]:
        """A generator's result is the list of its items. If its caller stops early, a replay stops there too."""
        try:
            yield
        except GeneratorExit:
            if self.engine:
                Session(self.engine.main).order("items").happened(len(self._items))
            raise
        finally:
            self.returned(self._items)

    def yielded(self, item: Any) -> Any:
        if engine := self.engine:
            with engine.locked():  # It is encoded at once, since the caller may change it.
                self._items.append(values.Encoded((encoder := comparing(engine.rules)).plain(item)))
            self._check_result(engine, encoder)
        return item

    def sent(self, value: Any) -> Any:
        if self.engine and value is not None:
            self.engine.gap("entry", "what is sent into the entry", "pass it as an argument", needs_world=True)
        return value

    def returned(self, value: Any) -> Any:
        if engine := self.engine:
            with engine.locked():
                data = (encoder := comparing(engine.rules)).dumps(value)
                engine.recorder.append(Ended("result", engine.credentials.body((), data, search_fields=True)))
            self._check_result(engine, encoder)
        return value

    def _check_result(self, engine: Engine, encoder: values.Encoder) -> None:
        for name in encoder.unstorable[:1]:
            engine.gap("entry", f"a {name} in the result", "tine.register its type")

    def _store_arguments(self, engine: Engine) -> None:
        with engine.locked():
            signature, encoder = inspect.signature(self._function, follow_wrapped=False), values.Encoder()
            try:  # They are stored by name, so that a parameter's name can give a credential away.
                data = encoder.dumps(
                    self._with_receiver(dict(signature.bind(*self.arguments, **self.options).arguments))
                )
            except TypeError:
                data = b"{}"
            engine.recorder.describe(
                "arguments", engine.recorder.blob(engine.credentials.body((), data, search_fields=True))
            )
        for name in encoder.unstorable[:1]:
            remedy = "tine.register its type, or make the entry a function of plain data"
            engine.gap("entry", f"a {name} among the arguments", remedy, needs_world=True)

    def _with_receiver(self, arguments: dict[str, Any]) -> dict[str, Any]:
        name, receiver = next(iter(arguments.items()), ("", None))
        is_method = "." in self._function.__qualname__ and "<" not in self._function.__qualname__
        if not (is_method and name in ("self", "cls")):
            return arguments
        (encoder := values.Encoder()).plain(receiver)
        if not encoder.unstorable or (attributes := receivers.described(receiver)) is None:
            return arguments
        return {_RECEIVER: attributes} | {key: value for key, value in arguments.items() if key != name}

    def take_recorded_arguments(self, engine: Engine) -> None:
        self.engine, stored = engine, engine.recorded.arguments
        engine.recorder.describe("arguments", stored)
        signature = inspect.signature(self._function, follow_wrapped=False)
        with engine.locked():
            try:
                arguments = values.loads(engine.playback.source.blob(stored))
            except values.UnknownTypeError as error:
                engine.refuse(
                    f"an argument is a {error.args[0]}, a type that is not loaded", "import it in that module"
                )
        if _RECEIVER in arguments:
            name, owner = next(iter(signature.parameters)), self._function.__qualname__.rpartition(".")[0]
            cls = attrgetter(owner)(sys.modules[self._function.__module__])
            arguments[name] = receivers.made_again(cls, arguments.pop(_RECEIVER), wants_class=name == "cls")
        bound = inspect.BoundArguments(signature, arguments)
        self.arguments, self.options = bound.args, bound.kwargs


def loader_arguments(module_name: str, entry: str) -> list[str]:
    """Return the arguments with which Python calls an entry again.

    They name this module, and recorded runs hold them. So this module must keep its path.
    """
    place = importing(module_name)
    return ["-m", __name__, *place, entry] if place else []


def call_again(folder: str, module: str, name: str) -> None:
    sys.path.insert(0, os.path.abspath(folder))
    loaded = importlib.import_module(module)  # If it calls the entry as it loads, that call is the replay.
    if (name, module) in _entries:
        result = _entries[name, module]()
    elif hasattr(agent := getattr(loaded, name, None), "bind"):
        result = agent.run("")  # type: ignore[union-attr]
    else:
        raise SystemExit(f"{module} has no @tine.entry or tine.Agent named {name}")
    if inspect.isgenerator(result):
        most = _items_taken()
        next((n for n, _ in enumerate(result, 1) if n == most), None)
        result.close()
    elif inspect.iscoroutine(result) or inspect.isasyncgen(result):
        import asyncio

        asyncio.run(result if inspect.iscoroutine(result) else _take(result, _items_taken()))


def _items_taken() -> int | None:
    """Return after how many items the caller stopped. A fork may yield others, and is read to its end."""
    engine = Engine.current()
    is_unchanged = engine and engine.is_strict and engine.playback.base_id == engine.plan.run
    return Session(engine.main).order("items").expected() if engine and is_unchanged else None


async def _take(items: AsyncGenerator[Any, Any], most: int | None) -> None:
    count = 0
    async for _ in items:
        count += 1
        if count == most:
            break
    await items.aclose()


if __name__ == "__main__":
    importlib.import_module("tine.runtime.entry").call_again(*sys.argv[1:])
