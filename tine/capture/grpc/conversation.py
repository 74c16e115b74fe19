"""Requests that are made while a call is under way. Each is a step, beside the one that holds the answers."""

from collections.abc import Callable
from typing import Any

from tine.capture.grpc.rpc import VIA, Rpc
from tine.capture.work import Work
from tine.engine.exchange import Served
from tine.engine.failures import raise_if
from tine.engine.session import WRAP_IT, Session, current

SEND, END, ABORT = "send", "end", "abort"  # The last says that the program has failed to make a request.


class Conversation:
    """`put` hands the real call a request's bytes, `END` or `ABORT`."""

    def __init__(self, session: Session, rpc: Rpc, metadata: Any, put: Callable[[bytes | str], None]) -> None:
        self._rpc, self._metadata, self._put, self._run = rpc, metadata, put, session.lane.owner
        self.has_real_call = False

    def say(self, verb: str, *request: Any) -> Work[None]:
        """`SEND` a request, or say `END` or `ABORT`."""
        written, session = self._rpc.written(request), current()
        if session is None or session.lane.owner is not self._run:
            return self._say_unrecorded(session, written[0] if written else verb)
        step = self._rpc.step(session, written, self._metadata, verb)
        exchange = yield step.begin()
        if isinstance(exchange, Served):
            if self.has_real_call and step.effect:
                reason = f"the call of {self._rpc.method} went live, and its requests may not"
                exchange.refuse(reason, f"allow both, with --allow-effects {self._rpc.method!r}")
            self._rpc.requests += 1
            answer = yield exchange.whole()
            if self.has_real_call:
                self._send(written[0] if written else verb)
            elif exchange.is_kept:
                raise_if(answer)
            return None
        if not self.has_real_call:
            exchange.withdraw()
            reason = f"the start of the call of {self._rpc.method} was served, so the server cannot go on with it"
            session.refuse(reason, f"fork before the call begins and allow {self._rpc.method!r}, or {WRAP_IT}")
        self._rpc.requests += 1
        with exchange.sending():
            self._send(written[0] if written else verb)
        exchange.deliver(b"")
        return None

    def _say_unrecorded(self, session: Session | None, message: bytes | str) -> None:
        if session:
            session.guard(f"a call of {self._rpc.method} that is older than the run", gap=VIA)
        if not self.has_real_call:
            raise ConnectionError(f"tine has served the call of {self._rpc.method}, so no server is behind it")
        self._send(message)

    def _send(self, message: bytes | str) -> None:
        """A request that comes too late is a step that fails, so that a replay stops at the same one."""
        import asyncio

        if self._rpc.status.code and isinstance(message, bytes):
            raise asyncio.InvalidStateError("RPC already finished.")
        self._put(message)


def is_last(message: bytes | str) -> bool:
    """Return whether the real call's iterator is to end at this."""
    if message is ABORT:
        raise RuntimeError("the program's iterator of requests has failed")
    return isinstance(message, str)
