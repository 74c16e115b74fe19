"""Finding runs. All but `text` is answered from the timeline alone."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from tine.objects.ids import Id, blob_id
from tine.objects.model import RunRecord
from tine.providers import provider_of
from tine.providers.base import arguments_text
from tine.store.batch import Summary, summarise
from tine.store.source import ObjectSource
from tine.store.store import Store


@dataclass(frozen=True)
class Query:
    app: str | None = None
    since: int = 0
    until: int | None = None
    status: str | None = None
    outcome: str | None = None  # what `tine.outcome` was given: the text, or JSON
    model: str | None = None
    text: str | None = None

    def admits(self, summary: Summary) -> bool:
        return (
            not summary.background
            and self.app in (None, summary.app)
            and self.status in (None, summary.status)
            and (self.model is None or self.model in summary.models)
            and (self.outcome is None or summary.outcome in self._outcomes)
        )

    def admits_run(self, source: ObjectSource, run: RunRecord) -> bool:
        in_time = self.since <= run.created and (self.until is None or run.created < self.until)
        return in_time and self.admits(summarise(source, run))

    def is_mentioned(self, source: ObjectSource, id_: Id) -> bool:
        """Return whether the text is in the command, a step's name, a body or the output, in any ASCII case."""
        if not self.text:
            return True
        forms = {form.encode(errors="replace").lower() for form in _escapings(self.text)}
        return any(form in lowered for lowered in map(bytes.lower, _searchable(source, id_)) for form in forms)

    @cached_property
    def _outcomes(self) -> set[Id]:
        forms = [form for text in _escapings(self.outcome or "") for form in (text, f'"{text}"')]
        return {blob_id(form.encode(errors="replace")) for form in forms}


def candidates(store: Store, query: Query, before: bytes = b"") -> Iterator[bytes]:
    """Yield the timeline keys that match all but the query's text, newest first, starting `before` a key."""
    deleted, since = store.deleted(), max(0, query.since).to_bytes(8)
    limits = filter(None, [before, b"" if query.until is None else max(0, query.until).to_bytes(8)])
    for key, summary in store.timeline(min(limits, default=b"")):
        if key < since:
            return
        if query.admits(summary) and key[8:].hex() not in deleted:
            yield key


def _escapings(text: str) -> set[str]:
    return {text, json.dumps(text)[1:-1], json.dumps(text, ensure_ascii=False)[1:-1]}


def _searchable(source: ObjectSource, id_: Id) -> Iterator[bytes]:
    run = source.run(id_)
    source, outcome = source.readable(id_, run), run.outcome
    yield " ".join([id_, run.app or "", *run.manifest.command]).encode()
    yield from map(source.blob, (outcome.stdout, outcome.exception, outcome.label, outcome.result))
    for step in source.steps(run):
        yield step.name.encode()
        yield source.blob(step.input)
        yield (output := source.readable_output(step))
        if step.call and (provider := provider_of(step.call.api)):  # A stream cuts its text anywhere.
            answer = provider.read_answer(output)
            said = (answer.text, answer.reasoning, *map(arguments_text, answer.tool_calls))
            yield "\n".join(said).encode(errors="replace")
