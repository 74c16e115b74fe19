"""Clock, random and UUID reads: a queue for each lane, reader and kind.

Values are real while recording. One seed and a frozen clock would change the program, and a single queue would shift
whenever a library read the clock once more.
"""

from collections import deque
from collections.abc import Callable
from typing import Any

from tine.objects.reads import QueueName, Reads

MAX_QUEUE = 1_000_000
IN_FUNCTION = " in "  # In a warm run, a kind goes on with this and the name of the function that read.


class RecordedReads:
    def __init__(self, recorded: Reads, ran_out: Callable[[QueueName], None], overflowed: Callable[[], None]) -> None:
        self._unclaimed = {name: deque(values) for name, values in recorded.items()}
        self._queues: dict[QueueName, _Queue] = {}
        self._ran_out, self._overflowed = ran_out, overflowed

    def read(self, name: QueueName, real: Callable[[], int]) -> int:
        queue = self._queues.get(name) or self.queue(name)
        if queue.recorded:
            value = queue.last = queue.recorded.popleft()
        else:
            value = real()
            if not queue.dry:
                queue.dry = True
                self._ran_out(name)
                if name[2].startswith("timer") and queue.last is not None:
                    queue.offset = queue.last - value  # A timer goes on from where the recording left it.
            value += queue.offset
        queue.count += 1
        if queue.count <= MAX_QUEUE:
            queue.fresh.append(value)
        elif queue.count == MAX_QUEUE + 1:
            self._overflowed()
        return value

    def drain(self) -> Reads:
        """Return the reads since the last call."""
        drained = {}
        for name, queue in list(self._queues.items()):
            if values := queue.fresh[:]:
                drained[name] = values
                del queue.fresh[: len(values)]
        return drained

    def skip(self, taken: Reads) -> None:
        """Leave out as many values as the program before an `exec` has read."""
        for name in taken.keys() & self._unclaimed.keys():
            self._unclaimed[name] = deque(list(self._unclaimed[name])[len(taken[name]) :])

    def pass_over(self, name: QueueName, count: int) -> None:
        """Take as many values as were read before this run was taken up."""
        queue = self.queue(name)
        for _ in range(min(count, len(queue.recorded))):
            queue.last = queue.recorded.popleft()

    def run_dry(self) -> list[QueueName]:
        """Return the queues that have begun to give real values."""
        return [name for name, queue in self._queues.items() if queue.dry]

    def take_all(self, name: QueueName) -> list[int]:
        """Return a whole recorded queue, which is then empty."""
        return list(self._unclaimed.pop(name, ()))

    def queue(self, name: QueueName, *, may_have_moved: bool = False) -> "_Queue":
        """With `may_have_moved`, a function that has no queue takes one that another function has left."""
        return self._queues.get(name) or self._queues.setdefault(name, _Queue(self._claim(name, may_have_moved)))

    def _claim(self, name: QueueName, may_have_moved: bool) -> deque[int]:
        """A lane is named after its function, so after a rename it takes the first queue of its kind that is left."""
        if name not in self._unclaimed:
            name = next((other for other in list(self._unclaimed) if other[1:] == name[1:]), name)
        if name not in self._unclaimed and may_have_moved:
            kind = name[2].partition(IN_FUNCTION)[0] + IN_FUNCTION
            name = next((other for other in list(self._unclaimed) if other[2].startswith(kind)), name)
        return self._unclaimed.pop(name, deque())


class Order:
    """The recorded results of one kind of race. They steer a replay, and a missing one is no difference."""

    def __init__(self, reads: RecordedReads, name: QueueName) -> None:
        self._queue = reads.queue(name)

    def expected(self) -> int | None:
        """Return the next recorded result."""
        return self._queue.recorded[0] if self._queue.recorded else None

    def happened(self, value: int) -> None:
        """Record the real result, in place of the expected one."""
        self._take(1)
        self._queue.fresh.append(value)

    def includes(self, value: int) -> bool:
        """Record one of a set of values, and return whether the recorded set has it or is empty."""
        self._queue.fresh.append(value)
        return not self._queue.recorded or value in self._queue.recorded

    def sort(self, items: list[Any], identify: Callable[[Any], int]) -> None:
        """Put items into their recorded order, with new ones last, and record that order as a count and their ids."""
        recorded = self._take(next(iter(self._take(1)), 0))
        places = {id_: place for place, id_ in enumerate(recorded)}
        items.sort(key=lambda item: places.get(identify(item), len(places)))
        self._queue.fresh += [len(items), *map(identify, items)]

    def _take(self, count: int) -> list[int]:
        recorded = self._queue.recorded
        return [recorded.popleft() for _ in range(min(count, len(recorded)))]


class _Queue:
    __slots__ = ("count", "dry", "fresh", "last", "offset", "recorded")

    def __init__(self, recorded: deque[int]) -> None:
        self.recorded = recorded
        self.fresh: list[int] = []
        self.last: int | None = None
        self.count = self.offset = 0
        self.dry = False
