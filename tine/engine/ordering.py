"""Releases recorded answers in their recorded order, and gives that order up rather than deadlock."""

from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from functools import partial
from threading import get_ident
from time import monotonic

from tine.engine.lanes import Lane
from tine.engine.waiting import Wait, until
from tine.objects.model import Step

_HEAD_START_SECONDS = 0.02
_MOST_FREED = 6  # Each costs a stall, so after this many lanes the whole order is given up.


class Sequencer:
    """`order` has a step's number once for its beginning, and once each for its head, its chunks and its end.

    Each of those is a turn. `n` is None for an answer that is not the recorded run's own, and so has no turns.
    """

    def __init__(
        self,
        order: Sequence[int],
        steps: Sequence[Step],
        note: Callable[[str], None],
        wait_for_sleeps: Callable[[int], Wait[None]],
    ) -> None:
        self._steps, self._note, self._wait_for_sleeps = steps, note, wait_for_sleeps
        self._turns: dict[int | None, deque[int]] = defaultdict(deque)
        for turn, n in enumerate(order):
            self._turns[n].append(turn)
        self._taken_early: set[int] = set()
        self._next = 0
        self._relaxed = False
        self._freed: set[str] = set()  # These lanes were stuck, and no longer wait for their turns.
        self._held: list[int | None] = []  # The answers of these steps await their turn.
        self._looks = 0  # How often a held answer has looked whether its turn has come.
        self._lanes: dict[int | None, Lane] = {}
        self._busy: dict[int, tuple[Lane, float]] = {}  # By thread, the lane that just got an answer, and until when.

    def begin(self, n: int, lane: Lane) -> None:
        """A beginning waits for nothing, but the answers that came after it wait for it."""
        self._take(n)
        self._lanes[n] = lane

    def relax(self) -> None:
        self._relaxed = True

    def wait_for_turn(self, n: int | None) -> Wait[None]:
        if self._is_free(n):
            return
        self._busy.pop(get_ident(), None)
        self._held.append(n)
        try:
            freed = len(self._freed)
            while not (yield from until(partial(self.is_due, n), self.seconds(n))):
                if freed == len(self._freed):  # Otherwise the lane that was just freed may be all that it needs.
                    self._give_up(n)
                freed = len(self._freed)
        finally:
            self._held.remove(n)
        # Another thread may still be acting on its own answer, as it had time to do when answers were slow.
        yield from until(lambda: all(lane.ended or monotonic() > end for lane, end in self._busy.values()))

    def wait_for_end(self, n: int | None) -> Wait[None]:
        self.skip_to_end(n)
        yield from self.wait_for_turn(n)
        if n:
            yield from self._wait_for_sleeps(n)

    def wait_for_others(self, wait: Callable[[], Wait[bool]]) -> Wait[None]:
        """Wait for other lanes. A held answer may be what stalls them, so the order gives way before this wait does.

        That is no use to a task whose loop this very wait has blocked, and which so has not looked for its turn.
        """
        while True:
            before, looks = (self._relaxed, len(self._freed)), self._looks
            if (yield from wait()) or before[0]:
                return
            stuck = [n for n in self._held if not self._is_free(n)]
            if before == (self._relaxed, len(self._freed)):
                if not (stuck and self._looks > looks):
                    return
                self._give_up(stuck[0])

    def pass_turn(self, n: int | None) -> None:
        if self._turns[n] and not self._relaxed:
            self._busy[get_ident()] = self._lanes[n], monotonic() + _HEAD_START_SECONDS
        self._take(n)

    def skip_to_end(self, n: int | None) -> None:
        while len(self._turns[n]) > 1:
            self._take(n)

    def seconds(self, n: int | None) -> float:
        """Return how long the step took when it was recorded."""
        return self._steps[n - 1].duration / 1e6 if n else 0

    def _give_up(self, n: int | None) -> None:
        """Free one lane, as when it took a lock out of turn. The others still need the order, to keep from racing."""
        assert n
        if not self._freed:
            self._note(f"order relaxed: step {n} was answered before its recorded turn")
        self._freed.add(self._steps[n - 1].lane)
        self._relaxed |= len(self._freed) > _MOST_FREED

    def _is_free(self, n: int | None) -> bool:
        return self._relaxed or not (n and self._turns[n]) or self._steps[n - 1].lane in self._freed

    def is_due(self, n: int | None) -> bool:
        self._looks += 1
        return self._is_free(n) or self._turns[n][0] == self._next

    def _take(self, n: int | None) -> None:
        if self._turns[n]:
            self._taken_early.add(self._turns[n].popleft())
        while self._next in self._taken_early:
            self._taken_early.remove(self._next)
            self._next += 1
