"""Writes the steps of one action. It has a lane of its own, which tells its handler's effects and clock reads apart.

The flow is written once, as coroutines. For a caller that is not async none of them suspends, and `finish` runs one.
"""

import inspect
import threading
from collections import Counter
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import asynccontextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, NoReturn, TypeVar

from tine import sandbox
from tine.actions import approvals
from tine.actions.approvals import Answer, Approval
from tine.actions.bodies import APPROVE, ActionBody, Escalated, dumps, loads
from tine.actions.handlers import Handler
from tine.engine import frames, lanes
from tine.engine.call import Call, local_call
from tine.engine.engine import Engine
from tine.engine.exchange import Live, Served
from tine.engine.failures import raise_if
from tine.engine.lanes import Lane
from tine.engine.session import Part, Session
from tine.engine.waiting import Waiting, until
from tine.errors import InputError, IntegrityError
from tine.objects.exchange import Failure, Request
from tine.objects.ids import blob_id

T = TypeVar("T")
Approver = Callable[[Escalated], Any]


def finish(flow: Coroutine[Any, Any, T]) -> T:
    try:
        flow.send(None)
    except StopIteration as done:
        result: T = done.value
        return result
    flow.close()
    raise InputError("an async handler or approver cannot be awaited here", "use `await actions.apropose(...)`")


def action() -> None:
    """This only gives its name to the lanes of actions."""


class Trail:
    """The steps of one action. Outside a recording it has no lane, and writes nothing."""

    def __init__(self, name: str, lane: Lane | None, is_async: bool) -> None:
        self._name, self._lane, self._is_async = name, lane, is_async

    @classmethod
    def begin(cls, name: str, is_async: bool) -> "Trail":
        if outer := lanes.in_a_run():
            return cls(name, outer.spawn(action) or outer, is_async)
        with lanes.suppress_capture(lanes.LIFTED):
            if around := lanes.current():
                detail, remedy = f"the action {name}, inside a declared tool", "declare the tool inside the handler"
                Session(around).gap("action", detail, remedy, hides_changes=False)
        return cls(name, None, is_async)

    @asynccontextmanager
    async def alone(self, lock: threading.Lock) -> AsyncIterator[None]:
        """Hold a state's lock, so that one action at a time decides on it. In a replay they take recorded turns."""
        if lane := self._lane:
            session = Session(lane)
            turns, order = session.part(_Turns).taken, session.order("of actions")
            due = order.expected() or 0
            await self._wait(Waiting(until(lambda: turns[lock] >= due)))
        while not lock.acquire(blocking=not self._is_async):
            import asyncio

            with lanes.suppress_capture():
                await asyncio.sleep(0.001)
        try:
            if lane:
                with session.locked():
                    order.happened(turns[lock])
                    turns[lock] += 1
                lane.adopt_running_task()
            with lanes.entered(lane) if lane else nullcontext():
                yield
        finally:
            lock.release()
            if lane:
                lane.ended = True

    async def write(self, body: ActionBody, label: str = "", of: Handler | None = None) -> None:
        """Write one step. With `of`, its site is where that handler was declared."""
        if lane := self._lane:
            site = f"{frames.relative(of.file, lane.owner.folder)}:{of.line}" if of else None
            exchange = await self._begin(body, body.verb, label or body.verb, site)
            if isinstance(exchange, Served):
                await self._wait(exchange.whole())
            else:
                exchange.deliver(b"null")

    async def ask(self, escalated: Escalated, approver: Approver | None) -> Answer | None:
        """Ask for an approval. Return the answer, if it counts for this very action."""
        await self.write(escalated)
        if self._lane is None:
            approval, action = await self._approval(approver, escalated), blob_id(dumps(escalated))
            found = approval and approvals.answer(approval, "", action)
        else:
            engine, label = Engine.of(self._lane), f"{APPROVE} of"
            with engine.locked():
                asking = f"{label} {self._name}", Request(APPROVE, self._name), dumps(escalated)
                call = local_call(escalated.kind, *asking, False, engine.credentials)
                binding = min(self._lane.tips, default=""), (action := blob_id(call.body))
                found = approvals.noted_answer(engine.notes(approvals.NOTE), *binding, escalated.approvers)
            if engine.plan.mode == "resume" and not (found or approver or _was_answered(engine, call)):
                self._pause(engine)  # The resume has not gone live, so the paused run can still be approved.
            exchange = await self._begin(escalated, APPROVE, label, None)
            if isinstance(exchange, Served):
                found = _served(await self._wait(exchange.whole()))
            else:
                # Asking a person is an effect, which a dry run must not have.
                may_ask = engine.is_live or call.matches(engine.plan.allow_effects)
                with exchange.sending():
                    found = found or await self._asked(engine, approver if may_ask else None, escalated, binding)
                exchange.deliver(dumps(found))
        return found if found and not approvals.objection(found, action, escalated.approvers) else None

    async def _asked(
        self, engine: Engine, approver: Approver | None, escalated: Escalated, binding: tuple[str, str]
    ) -> Answer:
        if not (approval := await self._approval(approver, escalated)):
            self._pause(engine)
        with engine.locked():  # It is scrubbed first, so that the signature is of what is stored.
            by, reason = map(engine.credentials.text, (approval.by, approval.reason))
        return approvals.answer(replace(approval, by=by, reason=reason), *binding)

    def _pause(self, engine: Engine) -> NoReturn:
        engine.pause(f"{self._name} waits for an approval: give it with `tine approve`, then `tine resume`")

    async def _approval(self, approver: Approver | None, escalated: Escalated) -> Approval | None:
        if approver is None:
            return None
        given = sandbox.unconfined(partial(approver, loads(dumps(escalated), Escalated)))
        given = await given if inspect.isawaitable(given) else given
        if not isinstance(given, Approval | None):
            raise InputError(f"the approver returned a {type(given).__name__}", "return a tine.Approval, or None")
        return given

    async def _begin(self, body: ActionBody, verb: str, label: str, site: str | None) -> Live | Served:
        assert self._lane
        name, request = f"{label} {self._name}", Request(verb, self._name)
        return await self._wait(
            Session(self._lane).begin(body.kind, name, request, dumps(body), effect=False, site=site)
        )

    async def _wait(self, waiting: Waiting[T]) -> T:
        return await waiting if self._is_async else waiting.block()


class _Turns(Part):
    def __init__(self, session: Session) -> None:
        self.taken: Counter[threading.Lock] = Counter()


def _was_answered(engine: Engine, call: Call) -> bool:
    index = engine.matcher.index
    return any(index.steps[n].key == call.key for n in index.unused)


def _served(result: bytes | Failure) -> Answer | None:
    body = raise_if(result)
    try:
        return loads(body, Answer)
    except IntegrityError:  # It is a fork's --result, which approves nothing.
        return None
