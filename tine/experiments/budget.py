"""What an experiment spends, and the limit that all its model calls share."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from tine.api import Step
from tine.api.run import check_budget


@dataclass(frozen=True)
class Spending:
    """What an experiment spent. Of its `trials`, earlier experiments had paid for `reused`."""

    trials: int = 0
    reused: int = 0
    model_calls: int = 0
    tokens: int = 0
    cost: float | None = 0.0  # It is in US dollars, and None if a price is unknown.

    def __add__(self, other: "Spending") -> "Spending":
        cost = None if self.cost is None or other.cost is None else self.cost + other.cost
        trials, reused = self.trials + other.trials, self.reused + other.reused
        return Spending(trials, reused, self.model_calls + other.model_calls, self.tokens + other.tokens, cost)


def one_call(step: Step, cost: float | None) -> Spending:
    usage = step._record.simulator.usage if step._record.simulator else step.usage
    tokens = (usage.input_tokens or 0) + (usage.output_tokens or 0) if usage else 0
    return Spending(model_calls=1, tokens=tokens, cost=cost)


class SharedBudget:
    """Each trial in flight holds a share of what is left, and may spend no more than that."""

    def __init__(self, limit: float | None, workers: int) -> None:
        check_budget(limit)
        self.spent = Spending()
        self.limit, self._workers, self._held = limit, workers, list[float]()
        self._changed = threading.Condition()

    @contextmanager
    def share(self, expected_cost: float | None) -> Iterator[float | None]:
        if self.limit is None:
            yield None
            return
        ample = 3 * (expected_cost or 0)
        with self._changed:
            self._changed.wait_for(lambda: not self._held or self._left() >= ample)
            share = min(self._left(), max(ample, self._left() / self._workers))
            self._held.append(share)
        try:
            yield share
        finally:
            with self._changed:
                self._held.remove(share)
                self._changed.notify_all()

    def add(self, spending: Spending) -> None:
        with self._changed:
            self.spent += spending

    def _left(self) -> float:
        return 0 if self.spent.cost is None else max(0, (self.limit or 0) - self.spent.cost - sum(self._held))
