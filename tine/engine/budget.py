"""`--max-cost`: a live model call is sent only if it is expected to fit. A cost that is unknown does not fit."""

from collections.abc import Sequence
from contextlib import nullcontext

from tine.engine.call import Call
from tine.engine.siblings import Siblings
from tine.errors import RefusedError
from tine.objects.model import ModelCall, Step, Usage
from tine.providers.prices import price, step_cost
from tine.store.store import now

_BYTES_A_TOKEN = 4


class Budget:
    """All processes of a run share it."""

    def __init__(self, limit: float, siblings: Siblings | None = None) -> None:
        self._limit, self._siblings = limit, siblings
        self._set_aside = 0.0  # For the calls in flight, of all processes.
        self._spent = 0.0
        self._unknown = False
        self._reserved: dict[int, float] = {}  # Our own calls in flight.

    def reserve(self, call: Call, like: Usage) -> None:
        """Set the call's expected cost aside, or refuse it. `like` is the usage of a similar call."""
        with self._siblings.alone() if self._siblings else nullcontext():
            for news in self._siblings.news("cost") if self._siblings else ():
                self._count(*news)
            self._reserve(call, like)

    def _reserve(self, call: Call, like: Usage) -> None:
        if self._unknown:
            hint = "ask for usage in the stream (stream_options.include_usage), or leave out --max-cost"
            raise RefusedError("the cost of an earlier call is unknown, so --max-cost cannot be kept", hint)
        usage = Usage(like.input_tokens or len(call.body) // _BYTES_A_TOKEN, like.output_tokens or 0)
        expected = price(ModelCall("", call.model, usage=usage), call.request.target, now())
        if expected is None:
            reason = f"the price of {call.name} is unknown, so --max-cost cannot be kept"
            raise RefusedError(reason, "leave out --max-cost")
        if self._spent + self._set_aside + expected > self._limit:
            reason = f"over budget: ${self._spent:.6f} is spent, and the next call would cost about ${expected:.6f}"
            raise RefusedError(reason, f"raise --max-cost above {self._limit:g}")
        self._reserved[id(call)] = expected
        self._report(expected, 0)

    def charge(self, call: Call, step: Step) -> None:
        cost = step_cost(step, call.request.target) if step.status else 0.0  # Without a status, no answer came.
        self._report(-self._reserved.pop(id(call), 0), cost)

    def charge_for(self, call: Call, answered: ModelCall) -> None:
        """Count a call that is no step."""
        self._report(-self._reserved.pop(id(call), 0), price(answered, "", now()))

    def _report(self, set_aside: float, cost: float | None) -> None:
        self._count(set_aside, cost)
        if self._siblings:
            self._siblings.tell("cost", [set_aside, cost])

    def _count(self, set_aside: float, cost: float | None) -> None:
        self._set_aside += set_aside
        self._unknown |= cost is None
        self._spent += cost or 0


def usage_near(steps: Sequence[Step], n: int) -> Usage:
    """Return the usage of the recorded model call that is nearest to step `n`."""
    known = [(abs(m - n), m, step.call.usage) for m, step in enumerate(steps, 1) if step.call and not step.failed]
    return min(known)[2] if known else Usage()
