"""Tool calls that are no steps, because the program did not declare their tools."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice

from tine.api import Run, Step
from tine.errors import IntegrityError
from tine.providers.base import Message


def declared(run: Run) -> set[str]:
    return {step.name.rpartition(" ")[2] for step in run.steps if step.kind != "model"}


def failed_calls(run: Run, steps: Sequence[Step]) -> Iterator[tuple[int, int]]:
    """Yield the step and the place in its answer of each undeclared call whose result is flagged as an error.

    A late request holds the earlier results too, so the steps are taken backwards, and few requests are read.
    """
    own, known = declared(run), dict[tuple[str, str], Message]()
    for step in reversed([step for step in steps if set(step.tool_calls) - own]):
        with suppress(IntegrityError, RecursionError):
            calls = step.answer.tool_calls if step.answer else []
            if not all((step.lane, call.id) in known for call in calls):
                messages = asked.contents().messages if (asked := next_request(run, step)) else []
                ids = Counter(message.call_id for message in messages)
                known |= {(step.lane, m.call_id): m for m in messages if m.call_id and ids[m.call_id] == 1}
                told = results_in(messages, step)
            else:
                told = [known[step.lane, call.id] for call in calls]
            for place, call in enumerate(calls):
                known.pop((step.lane, call.id), None)  # An earlier call may have had the same id.
                if result := next((m for m in told if (m.call_id, m.name or call.name) == (call.id, call.name)), None):
                    told = [other for other in told if other is not result]
                    yield from [(step.n, place)] if result.is_error and call.name not in own else []


def next_request(run: Run, step: Step) -> Step | None:
    return next((s for s in islice(run.steps, step.n, None) if s.kind == "model" and s.lane == step.lane), None)


def results_in(messages: Sequence[Message], step: Step) -> list[Message]:
    """Return what the next request gave as the results of a step's tool calls."""
    last = max((n for n, message in enumerate(messages, 1) if message.role == "assistant"), default=0)
    ids = {call.id for call in step.answer.tool_calls} if step.answer else set()
    return [m for m in messages[last:] if m.role == "tool" and (m.call_id in ids or m.name in step.tool_calls)]
