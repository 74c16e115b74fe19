"""One numbered step of a run."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

from tine.history.contents import Contents, contents, documents
from tine.history.context import earlier_messages
from tine.objects.model import UNKNOWN_MODEL, Origin, Source, Usage
from tine.objects.model import Step as StepRecord
from tine.providers import provider_of
from tine.providers.base import Answer, Message
from tine.providers.prices import SERVICE, price, service_cost, step_cost
from tine.store.source import ERASED, ObjectSource


@dataclass(frozen=True)
class Step:
    """Step `n` of a run: one call that the program made, such as to a model, a tool or a file, and its answer.

    `origin` says how this run came by the answer, and `source` names the run and the step that gave a cached or
    simulated one. `made_up` is true if the answer was not given to this very request: it is another request's, or that
    of the model `simulated_by`. If `erased` is true, a part of its payload is gone and reads as "[erased]".
    """

    n: int
    id: str
    kind: str
    name: str
    lane: str
    parents: Sequence[str]
    effect: bool
    origin: Origin
    source: Source | None
    made_up: bool
    simulated_by: str | None
    status: int | None
    error: str | None
    site: str | None
    seconds: float
    model: str | None
    tool_calls: Sequence[str]
    usage: Usage | None
    erased: bool
    _record: StepRecord = field(repr=False)
    _objects: ObjectSource = field(repr=False, compare=False)

    @property
    def key(self) -> str:
        """The hash of the request in canonical form. Steps that asked the same have the same key."""
        return self._record.key

    @property
    def target(self) -> str:
        """The URL or the path that the request went to."""
        return self._objects.request(self._record).target

    @property
    def failed(self) -> bool:
        """Whether the call raised an exception or was answered with an error."""
        return self._record.failed

    @property
    def _is_paid_here(self) -> bool:
        """Whether this run asked for the answer itself, live or from a simulator."""
        return self.origin == "live" or bool(self.simulated_by and not self.source)

    @property
    def started(self) -> float | None:
        """When the call began, in seconds since 1970. An import may not know it."""
        return self._record.started / 1e6 or None

    @cached_property
    def cost(self) -> float | None:
        """The US dollars that the step cost when it was live, or None if the price is unknown."""
        if self._record.simulator:
            return price(self._record.simulator, "", self._record.started)
        if self.kind == "http" and SERVICE.fullmatch(self.name):
            return service_cost(self._record, self.target, lambda: self._objects.readable_output(self._record))
        return step_cost(self._record, self.target) if self.usage or self._record.boundary == UNKNOWN_MODEL else 0.0

    @cached_property
    def answer(self) -> Answer | None:
        """What the model said, or None if this is no model step. The request is not read for this."""
        provider = self._record.call and provider_of(self._record.call.api)
        if provider and self._objects.is_erased(self._record.output):
            return Answer(ERASED.decode())
        return provider.read_answer(self._objects.readable_output(self._record)) if provider else None

    @cached_property
    def documents(self) -> list[dict[str, Any]]:
        """The `id` and `version` of each document that a retrieval returned."""
        has_any = self.kind == "retrieval" and not self.error and not self._objects.is_erased(self._record.output)
        return documents(self._objects.blob(self._record.output)) if has_any else []

    def contents(self) -> Contents:
        """Read the request and the response, and for a model step also its messages, settings and answer."""
        return contents(self._objects, self._record)

    def messages(self) -> list[Message]:
        """Read all that the model saw. An imported log may keep the older messages in earlier steps."""
        return [*earlier_messages(self._objects, self._record), *self.contents().messages]

    def body_id(self, part: Literal["input", "output"]) -> str:
        """Return the hash of the request's or the response's body, as it is stored."""
        return self._record.input if part == "input" else self._record.output

    def body(self, part: Literal["input", "output"]) -> bytes | None:
        """Read that body as it is stored, with any content encoding, or return None if it is erased."""
        id_ = self.body_id(part)
        return None if self._objects.is_erased(id_) else self._objects.blob(id_)


def numbered(objects: ObjectSource, n: int, id_: str, step: StepRecord, kept_from: Source | None = None) -> Step:
    """Return the handle on a stored step. A live step that was kept from a parent run counts as cached here."""
    call = step.call
    return Step(
        n=n,
        id=id_,
        kind=step.kind,
        name=step.name,
        lane=step.lane,
        parents=step.parents,
        effect=step.effect,
        origin="cached" if kept_from and step.origin == "live" else step.origin,
        source=kept_from or step.source,
        made_up=step.made_up,
        simulated_by=step.simulator.model if step.simulator else None,
        status=step.status or None if step.kind in ("model", "http") else None,
        error=step.error,
        site=step.site,
        seconds=step.duration / 1e6,
        model=call.model if call else None,
        tool_calls=list(call.tool_calls) if call else [],
        usage=call.usage if call else None,
        erased=any(objects.is_erased(blob) for _, blob in step.blobs()),
        _record=step,
        _objects=objects,
    )


def model_calls_of(steps: Iterable[Step]) -> set[tuple[str, str]]:
    """Return the API and the URL of each model call."""
    return {(step._record.call.api, step.target) for step in steps if step._record.call}


def total_cost(steps: Iterable[Step]) -> float | None:
    costs = [step.cost for step in steps]
    return None if None in costs else sum(filter(None, costs), 0.0)
