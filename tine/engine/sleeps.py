"""Keeps the program's own sleeps in their place among the answers.

A served answer is there at once, so it would overtake a sleep that ended while the real call was under way. For such
a step the run holds how many sleeps had ended by its end. Its answer waits for those, and they are cut short for it.
A sleep in turn waits for the answers and the sleeps that came before its end, in case this machine is slower.
"""

from collections.abc import Callable
from time import monotonic

from tine.engine import frames
from tine.engine.reads import Order, RecordedReads
from tine.engine.waiting import STALL_SECONDS, Wait, until
from tine.objects.ids import Id

_NAME = "main", frames.OWN, "order sleeps"


def _number(step: Id) -> int:
    return int(step[:12], 16)


class Sleeps:
    def __init__(
        self, reads: RecordedReads, arrivals: Callable[[], int], may_skip: Callable[[], bool], *, keeps_order: bool
    ) -> None:
        """`arrivals` counts the beginnings, heads, chunks and ends of steps so far."""
        self._reads, self.arrivals, self.may_skip, self._keeps_order = reads, arrivals, may_skip, keeps_order
        self.ended = 0
        self._awaited = 0
        recorded = reads.take_all(_NAME)
        self._ended_by = dict(zip(recorded[::2], recorded[1::2], strict=False))

    def is_due(self, place: int) -> bool:
        """Return whether the sleep that ended at this place among all sleeps is next, and an answer waits for it."""
        return self.ended == place < self._awaited

    def is_early(self, place: int, arrivals: int, since: float) -> bool:
        """Return whether a sleep must go on. After one stall none does, since changed code may never get that far."""
        is_early = self._keeps_order and (self.ended < place or self.arrivals() < arrivals)
        if is_early and monotonic() > since + STALL_SECONDS:
            self._keeps_order = False
        return is_early

    def before_answer(self, step: Id, seconds: float) -> Wait[None]:
        if count := self._ended_by.pop(_number(step), 0):
            self.keep(step, count)
            self._awaited = max(self._awaited, count)
            if not (yield from until(lambda: self.ended >= count, seconds)):  # Changed code may sleep less often.
                self._ended_by.clear()

    def keep(self, step: Id, count: int) -> None:
        """Record that this many sleeps had ended by the end of a step."""
        order = Order(self._reads, _NAME)
        order.happened(_number(step))
        order.happened(count)
