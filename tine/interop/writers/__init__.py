"""One module for each format that tine exports, and the view of a run's steps that they share."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from datetime import timedelta
from typing import Any

from tine.history.contents import contents, decode_json
from tine.history.context import as_said, continues, earlier_messages, previous_model_step
from tine.history.request_reader import RequestReader
from tine.interop.builder import CALL_ID
from tine.interop.forms import EPOCH, settings_of
from tine.objects.exchange import header
from tine.objects.ids import Id
from tine.objects.model import Step
from tine.providers.base import Answer, Message
from tine.providers.wire import Json
from tine.store.source import ObjectSource

Runs = Sequence[tuple[ObjectSource, Id]]


@dataclass(frozen=True)
class ExportedStep:
    """A step with its bodies read."""

    n: int
    id: Id
    step: Step
    target: str
    failure: str = ""  # the message of what went wrong
    input: Any = None  # these three are of a step that is no model call
    output: Any = None
    call_id: str = ""
    messages: Sequence[Message] = ()  # all that the model saw
    known: int = 0  # how many of them are the lane's previous model step and its answer
    settings: Json = field(default_factory=dict)
    answer: Answer = field(default_factory=Answer)


def exported_steps(source: ObjectSource, run: Id) -> Iterator[ExportedStep]:
    latest: dict[str, tuple[Step, list[Message]]] = {}
    reader = RequestReader()
    for n, id_ in enumerate(source.run(run).steps, 1):
        step = source.step(id_)
        found = contents(source, step, reader)
        failure = found.response.failure.message if found.response.failure else ""
        exported = ExportedStep(n, id_, step, target=found.request.target, failure=failure)
        if not step.call:
            given, returned = (decode_json(body.decode(errors="replace")) for body in (found.input, found.output))
            call_id = header(found.response.headers, CALL_ID)
            yield replace(exported, input=given, output=returned, call_id=call_id)
            continue
        before, history = latest.get(step.lane, (None, []))
        messages, answer = found.messages, found.answer or Answer()
        if continues(found.request):
            follows = previous_model_step(source, step) == before
            messages = [*(history if follows else earlier_messages(source, step)), *messages]
        is_longer = len(messages) >= len(history) and all(map(_alike, history, messages))
        latest[step.lane] = step, [*messages, *as_said(answer)]
        exported = replace(exported, failure=failure or answer.error or "", messages=messages, answer=answer)
        yield replace(exported, known=len(history) if is_longer else 0, settings=settings_of(found.settings))


def _alike(a: Message, b: Message) -> bool:
    return a is b or (a.role, a.text, list(a.tool_calls)) == (b.role, b.text, list(b.tool_calls))


def iso_time(microseconds: int) -> str | None:
    return (EPOCH + timedelta(microseconds=microseconds)).isoformat() if microseconds else None
