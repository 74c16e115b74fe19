"""What a program declares: tools, retrievals, state and its outcome. Outside a recording each does nothing."""

import functools
import inspect
from collections.abc import AsyncGenerator, Callable, Generator, Sequence
from contextlib import aclosing, suppress
from operator import attrgetter
from typing import Any, TypeVar, overload

from tine.capture.boundary import Boundary, Patch, install
from tine.capture.function_call import FunctionCall
from tine.engine import lanes, values
from tine.engine.comparison import Receiver, is_own
from tine.engine.session import Session, current, current_recorded
from tine.errors import InputError
from tine.objects.exchange import Request
from tine.objects.model import DECLARED_TOOL, Identity

F = TypeVar("F", bound=Callable[..., Any])

DECLARED = "_tine_name"  # A function that makes its own steps has this attribute.


@overload
def tool(function: F, /) -> F: ...
@overload
def tool(*, read_only: bool = False, name: str | None = None, ignore: Sequence[str] = ()) -> Callable[[F], F]: ...
def tool(
    function: Any = None, /, *, read_only: bool = False, name: str | None = None, ignore: Sequence[str] = ()
) -> Any:
    """Make each call of a function one step. A replay returns its recorded result, and does not run the body.

    The call is an effect unless `read_only` is set. `name` replaces the function's own.
    `ignore` names parameters that are not compared, such as a connection.
    """
    declare = functools.partial(_declared, "tool", not read_only, name, ignore)
    return declare if function is None else declare(function)


@overload
def retrieval(function: F, /) -> F: ...
@overload
def retrieval(*, name: str | None = None, ignore: Sequence[str] = ()) -> Callable[[F], F]: ...
def retrieval(function: Any = None, /, *, name: str | None = None, ignore: Sequence[str] = ()) -> Any:
    """Declare a read-only tool that takes a query and returns documents. `tine show` lists their ids and versions."""
    declare = functools.partial(_declared, "retrieval", False, name, ignore)
    return declare if function is None else declare(function)


@functools.cache
def declare(name: str, *, read_only: bool) -> None:
    """Make a tool of a function that the settings name, once its module is imported."""
    if found := DECLARED_TOOL.fullmatch(name):
        module, path, ignored = found.groups("")
        owner, _, attribute = path.rpartition(".")
        wrap = tool(read_only=read_only, name=path, ignore=ignored.split(","))

        def patches(module: Any) -> list[Patch]:
            return [Patch(attrgetter(owner)(module) if owner else module, attribute, wrap)]

        install([Boundary("tool", module, patches)])


def state(name: str, value: Any) -> None:
    """Record a named value as a step. A replay diverges here if the program has another value."""
    if session := current_recorded():
        FunctionCall(session, "state", name, Request("state", name), value, effect=False).call(lambda: None)


def outcome(value: Any) -> None:
    """Declare what the run came to, such as "refunded". The last call counts."""
    if session := current_recorded():
        with session.locked():
            encoder = session.comparing()
            session.observe("label", encoder.dumps(value))
        if encoder.unstorable and not session.has_first_rules:
            session.gap("outcome", f"a {encoder.unstorable[0]} in the outcome", "tine.register its type")


def identify(*, session: object = None, user: object = None, **tags: object) -> None:
    """Say which conversation and which user the run in progress belongs to. Any other keyword is a tag."""
    with lanes.suppress_capture(lanes.LIFTED if lanes.is_live_call() else lanes.suppression()):  # A tool may know it.
        recording = current_recorded()
    if recording:
        session, user = (None if value is None else str(value) for value in (session, user))
        recording.identify(Identity(session, user, {name: str(tag) for name, tag in tags.items() if tag is not None}))


def _plain_attributes(receiver: Any) -> Any:
    """Return what the first rules compared of a method's object."""

    def is_plain(value: Any) -> bool:
        (encoder := values.Encoder(compared=True)).plain(value)
        return not encoder.unstorable

    if is_plain(receiver):
        return receiver
    attributes = {} if isinstance(receiver, type) else getattr(receiver, "__dict__", {})
    return {name: value for name, value in attributes.items() if is_plain(value)}


def _already_bound(function: Any) -> dict[str, Any]:
    """Return the arguments that a bound method or a partial brings, which its signature no longer shows."""
    if isinstance(function, functools.partial):
        with suppress(TypeError, ValueError):
            positional = inspect.signature(function.func).bind_partial(*function.args).arguments
            return _already_bound(function.func) | positional
    return {"self": function.__self__} if inspect.ismethod(function) and is_own(type(function.__self__)) else {}


def _declared(kind: str, effect: bool, name: str | None, ignore: Sequence[str], function: Any) -> Any:
    if not callable(function):
        raise InputError(f"@tine.{kind} needs a function", f"write @tine.{kind}, or @tine.{kind}(name=...)")
    label = name or getattr(function, "__name__", type(function).__name__)
    signature, request = inspect.signature(function), Request("call", label)
    ignored = {ignore} if isinstance(ignore, str) else set(ignore)

    def as_step(arguments: tuple[Any, ...], options: dict[str, Any]) -> FunctionCall | None:
        if (session := current()) is None:
            if effect and (why := lanes.suppression()) and why.read_only_tool:
                outer, session = why.read_only_tool[0], Session(why.read_only_tool[1])
                detail, remedy = f"the effect {label} inside the read-only {outer}", f"declare {outer} as an effect"
                session.guard(detail, remedy)
                session.gap("tool", detail, remedy)
            return None
        try:
            bound = signature.bind(*arguments, **options)
        except TypeError:  # The function raises this in its own words, and runs nothing.
            return None
        bound.apply_defaults()
        given = bound.arguments if session.has_first_rules else _already_bound(function) | bound.arguments
        given = {key: value for key, value in given.items() if key not in ignored}
        for receiver in given.keys() & {"self", "cls"}:
            given[receiver] = (_plain_attributes if session.has_first_rules else Receiver)(given[receiver])
        return FunctionCall(session, kind, label, request, given, effect=effect)

    def plain(*arguments: Any, **options: Any) -> Any:
        perform = functools.partial(function, *arguments, **options)
        return step.call(perform) if (step := as_step(arguments, options)) else perform()

    async def coroutine(*arguments: Any, **options: Any) -> Any:
        perform = functools.partial(function, *arguments, **options)
        return await (step.await_(perform) if (step := as_step(arguments, options)) else perform())

    def generator(*arguments: Any, **options: Any) -> Generator[Any, None, Any]:
        start = functools.partial(function, *arguments, **options)
        return (yield from step.iterate(start) if (step := as_step(arguments, options)) else start())

    async def async_generator(*arguments: Any, **options: Any) -> AsyncGenerator[Any, Any]:
        start = functools.partial(function, *arguments, **options)
        source: Any = step.aiterate(start) if (step := as_step(arguments, options)) else start()
        resume = functools.partial(source.asend, None)
        async with aclosing(source):
            while True:  # This is what `yield from` does, which an async generator lacks.
                try:
                    item = await resume()
                except StopAsyncIteration:
                    return
                try:
                    resume = functools.partial(source.asend, (yield item))
                except Exception as thrown:
                    resume = functools.partial(source.athrow, thrown)

    forms: list[tuple[Callable[[Any], bool], Callable[..., Any]]] = [
        (inspect.iscoroutinefunction, coroutine),
        (inspect.isgeneratorfunction, generator),
        (inspect.isasyncgenfunction, async_generator),
    ]
    declared = functools.wraps(function)(next((form for fits, form in forms if fits(function)), plain))
    setattr(declared, DECLARED, label)
    return declared
