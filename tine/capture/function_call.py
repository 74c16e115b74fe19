"""A Python call as a step: arguments in, and a value or an exception out."""

import json
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator, Iterator
from contextlib import contextmanager
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Any

from tine import sandbox
from tine.capture.files.tracker import FileTracker
from tine.engine import values
from tine.engine.call import CopyState
from tine.engine.comparison import changed_attributes
from tine.engine.exchange import RETURNED, Live, Rehearsal, Served
from tine.engine.failures import raise_if
from tine.engine.session import Part, Session
from tine.engine.waiting import Waiting
from tine.objects.exchange import Failure, Headers, Request

_RETURN = b"return "  # This starts the line of a generator's return value.
_CHANGED = "changed"


class _ChangedByTools(Part):
    """The attributes that a tool has changed. A replay does not run its body, so later calls cannot compare them."""

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self.attributes: set[str] = set()


@dataclass
class FunctionCall:
    """One call of a function. Each method takes the real call, and makes it only if the step is live."""

    session: Session
    kind: str
    name: str
    request: Request
    arguments: Any
    _: KW_ONLY
    effect: bool
    really_sent: str | None = None  # What goes out, if the request or the arguments are scrubbed already.
    copy: CopyState | None = None

    def __post_init__(self) -> None:
        self._compared = b""
        self._left_out: frozenset[str] = frozenset()
        self._partial_line = b""
        self._returned_value: Any = None

    def call(self, perform: Callable[[], Any]) -> Any:
        value, exchange = self.start(perform)
        return self.finish(exchange, value) if exchange else value

    def start(
        self, perform: Callable[[], Any], rehearse: Callable[[Rehearsal], Any] | None = None
    ) -> tuple[Any, Live | None]:
        """Return the value. If the call was live, also return its exchange, which awaits `finish`.

        A call on a scratch copy is made by `rehearse`, which stays in the sandbox.
        """
        exchange = self.begin().block()
        if isinstance(exchange, Served):
            self._learn(exchange.response.headers)
            return self._served_value(exchange, exchange.whole().block()), None
        with self._running(exchange):
            if rehearse and isinstance(exchange, Rehearsal):
                return rehearse(exchange), exchange
            return sandbox.unconfined(perform), exchange

    async def await_(self, perform: Callable[[], Awaitable[Any]]) -> Any:
        exchange = await self.begin()
        if isinstance(exchange, Served):
            self._learn(exchange.response.headers)
            return self._served_value(exchange, await exchange.whole())
        with self._running(exchange):
            value = await perform()
        return self.finish(exchange, value)

    def iterate(self, start: Callable[[], Any]) -> Generator[Any, Any, Any]:
        exchange = self.begin().block()
        if isinstance(exchange, Served):
            self._learn(exchange.response.headers)
            try:
                raise_if(exchange.head().block())
                while (served := self._served_items(exchange, exchange.chunk().block())) is not None:
                    for item in served:
                        self._sent((yield item))
            finally:
                exchange.drop()
            return self._returned_value
        items = start()
        resume = partial(items.send, None)
        exchange.respond(RETURNED)
        try:
            while True:
                with self._running(exchange):
                    item = sandbox.unconfined(partial(_resumed, resume))
                if isinstance(item, StopIteration):
                    exchange.feed(_RETURN + self._stored(item.value) + b"\n")
                    exchange.end()
                    return item.value
                exchange.feed(self._stored(item) + b"\n")
                try:
                    resume = partial(items.send, self._sent((yield item)))
                except Exception as thrown:
                    resume = partial(items.throw, self._sent(thrown))
        finally:
            with exchange.sending():
                items.close()
            exchange.close()

    async def aiterate(self, start: Callable[[], Any]) -> AsyncGenerator[Any, Any]:
        exchange = await self.begin()
        if isinstance(exchange, Served):
            self._learn(exchange.response.headers)
            try:
                raise_if(await exchange.head())
                while (served := self._served_items(exchange, await exchange.chunk())) is not None:
                    for item in served:
                        self._sent((yield item))
            finally:
                exchange.drop()
            return
        items = start()
        resume = partial(items.asend, None)
        exchange.respond(RETURNED)
        try:
            while True:
                with self._running(exchange):
                    try:
                        item = await resume()
                    except StopAsyncIteration:
                        break
                exchange.feed(self._stored(item) + b"\n")
                try:
                    resume = partial(items.asend, self._sent((yield item)))
                except Exception as thrown:
                    resume = partial(items.athrow, self._sent(thrown))
            exchange.end()
        finally:
            with exchange.sending():
                await items.aclose()
            exchange.close()

    def _sent(self, value: Any) -> Any:
        if value is not None:
            detail = f"what is sent or thrown into {self.name}"
            self.session.guard(detail, "pass it as an argument", gap=self.kind)
        return value

    def begin(self) -> Waiting[Live | Served]:
        """Begin the step, for a caller that carries it out itself."""
        session = self.session
        with session.locked():
            self._left_out = frozenset(session.part(_ChangedByTools).attributes)
            encoder = session.comparing(self._left_out)
            self._compared = encoder.dumps(self.arguments)
        for name in encoder.unstorable[:1]:
            remedy = "a change in it is not noticed; tine.register its type, or ignore the parameter"
            session.gap(self.kind, f"a {name} given to {self.name}", remedy)
        request = session.part(FileTracker).temporary.handed_on(session, self.request, self._compared)
        return session.begin(
            self.kind,
            self.name,
            request,
            self._compared,
            effect=self.effect,
            really_sent=self.really_sent,
            copy=self.copy,
        )

    def _stored(self, value: Any) -> bytes:
        """Encode a value at once, since the caller may change it afterwards."""
        encoder = values.Encoder()
        with self.session.locked():
            data = encoder.dumps(value)
        for name in encoder.unstorable[:1]:
            detail, remedy = f"a {name} from {self.name}", "tine.register its type, or return plain data"
            remedy = "put @tine.tool directly on the async def" if name == "coroutine" else remedy
            self.session.gap(self.kind, detail, remedy, needs_world=True)
        return data

    @contextmanager
    def _running(self, exchange: Live) -> Iterator[None]:
        """Wrap the real call, or one turn of a generator, and report what it changes in the arguments."""
        with exchange.sending():
            try:
                yield
            finally:
                if self.kind in ("tool", "retrieval") and (changed := self._changed_attributes()):
                    exchange.annotate(changed)
                    self._learn(changed)

    def _changed_attributes(self) -> Headers:
        session = self.session
        with session.locked():
            after = session.comparing(self._left_out).dumps(self.arguments)
        if after == self._compared:
            return ()
        detail, remedy = f"the change that {self.name} makes to an argument", "return it, or ignore the parameter"
        session.gap("tool", detail, remedy)
        if not session.has_first_rules:  # A resume would go on from the argument as it was before.
            session.describe("unsettled", True, f"{self.name} changed one of its arguments", at_once=True)
        changed = set(changed_attributes(json.loads(self._compared), json.loads(after))) - {""}
        self._compared = after
        return [(_CHANGED, attribute) for attribute in sorted(changed)]

    def _learn(self, headers: Headers) -> None:
        with self.session.locked():
            self.session.part(_ChangedByTools).attributes.update(value for name, value in headers if name == _CHANGED)

    def finish(self, exchange: Live, value: Any) -> Any:
        """Report the value of a live call."""
        exchange.deliver(self._stored(value))
        self._may_have_written(served=False)
        return value

    def _may_have_written(self, served: bool) -> None:
        if self.effect and self.kind != "file":
            self.session.part(FileTracker).ran_unseen(served)

    def _served_value(self, exchange: Served, whole: bytes | Failure) -> Any:
        value = self._loaded(exchange, raise_if(whole) or b"null")
        self._may_have_written(served=True)
        return value

    def _served_items(self, exchange: Served, chunk: bytes | Failure) -> list[Any] | None:
        """Return a chunk's items, or None at the end. Each is a line, which scrubbing may have moved across chunks."""
        *lines, self._partial_line = (self._partial_line + (raise_if(chunk) or b"\n")).split(b"\n")
        if lines and lines[-1].startswith(_RETURN):
            self._returned_value = self._loaded(exchange, lines.pop().removeprefix(_RETURN))
        items = [self._loaded(exchange, line) for line in lines if line]
        return items if chunk or items else None

    def _loaded(self, exchange: Served, data: bytes) -> Any:
        try:
            with self.session.locked():
                return values.loads(data)
        except values.UnknownTypeError as error:
            reason = f"{self.name} returned a {error.args[0]}, and the program has not loaded that type"
            exchange.refuse(reason, "import or register it outside the tool")


def _resumed(resume: Callable[[], Any]) -> Any:
    try:
        return resume()
    except StopIteration as end:
        return end
