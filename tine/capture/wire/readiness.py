"""When a connection became readable, for a program that looks before it reads, or that an event loop calls back.

How often a program looks depends on timing. So a look is recorded only if it found something or timed out, along with
how far the program had come. A served connection becomes readable when the program has come as far again, or is long
overdue. This only steers: what is then read is a step like any other.
"""

import struct
from time import monotonic
from typing import NamedTuple

from tine.engine.reads import Order
from tine.engine.session import Session
from tine.engine.waiting import STALL_SECONDS

_READABLE, _TIMED_OUT, _MISSED, _CLOSED = 1, 2, 3, 4  # A look that does not wait can only miss.
_LAYOUT = struct.Struct("<BQQQQQ")


class _Look(NamedTuple):
    result: int = _CLOSED
    milliseconds: int = 0  # This long after the look before it.
    sends: int = 0
    answered: int = 0
    receives: int = 0  # On any connection, in the lane that looked.
    sleeps: int = 0

    def is_in_vain_at(self, sends: int, answered: int) -> bool:
        return self.result in (_TIMED_OUT, _MISSED) and (self.sends, self.answered) == (sends, answered)


class Readiness:
    """The looks at one connection. `receives` has the number of receives of each lane."""

    def __init__(self, name: str, receives: dict[str, int]) -> None:
        self.sends = 0
        self.answered = 0  # The bytes that have come of an HTTP answer. Its head counts as one.
        self.is_owed = False  # Something was sent that the recording does not have, so an answer is likely.
        self._name, self._receives = name, receives
        self._since = monotonic()
        self._order: Order | None = None

    def sent(self) -> None:
        self.sends, self.answered = self.sends + 1, 0

    def is_due(self, session: Session, timeout: float | None, answer_is_due: bool | None) -> bool:
        """Return whether a served connection is readable. An HTTP answer knows that itself."""
        look = self._expected(session, timeout)
        if look and look.is_in_vain_at(self.sends, self.answered) and timeout is not None:
            return False
        if answer_is_due or (self.is_owed and not (look and look.result != _CLOSED)):
            return True
        if answer_is_due is None and look and look.result == _READABLE:
            now = self._now(session, _READABLE)
            if now.sends >= look.sends and now.receives >= look.receives and now.sleeps >= look.sleeps:
                return True
        elif answer_is_due is None and look and timeout is not None:
            return False
        return monotonic() > self._since + (look or _Look()).milliseconds / 1000 + STALL_SECONDS

    def found(self, session: Session, is_readable: bool, timeout: float | None, is_served: bool) -> None:
        """Record a look. A served connection may be looked at in vain more often, and that uses nothing up."""
        look = self._expected(session, timeout)
        now = self._now(session, _READABLE if is_readable else _MISSED if timeout == 0 else _TIMED_OUT)
        is_expected = look and look.result == now.result and look.is_in_vain_at(self.sends, self.answered)
        if is_readable or is_expected or not is_served:
            self._record(now)

    def watched(self, session: Session) -> Order:
        self._order = session.order(self._name)
        return self._order

    def close(self) -> None:
        """Record for how long nothing more came."""
        self._record(_Look(_CLOSED, self._milliseconds()))
        self._order = None

    def _expected(self, session: Session, timeout: float | None) -> _Look | None:
        """Return the next recorded look that the program has not gone past."""
        order = self.watched(session)
        while (number := order.expected()) is not None:
            look = _Look(*_LAYOUT.unpack(number.to_bytes(_LAYOUT.size, "little")))
            is_past = (look.sends, look.answered) < (self.sends, self.answered)
            if not (look.result in (_TIMED_OUT, _MISSED) and is_past) and (look.result != _MISSED or timeout == 0):
                return look
            order.happened(number)
        return None

    def _now(self, session: Session, result: int) -> _Look:
        receives = self._receives.get(session.lane.name, 0)
        return _Look(result, self._milliseconds(), self.sends, self.answered, receives, session.sleeps.ended)

    def _milliseconds(self) -> int:
        return int((monotonic() - self._since) * 1000)

    def _record(self, look: _Look) -> None:
        self._since = monotonic()
        if self._order:
            self._order.happened(int.from_bytes(_LAYOUT.pack(*look), "little"))
