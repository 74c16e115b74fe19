"""Finding runs. All but `text` is answered from the timeline alone."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property

from tine.history.said import folded, said_in
from tine.objects.ids import Id, blob_id
from tine.objects.model import Identity, RunRecord
from tine.objects.owners import stored_forms
from tine.store.batch import Summary, summarise
from tine.store.source import ObjectSource
from tine.store.store import Store

_NOBODY = Identity()


@dataclass(frozen=True)
class Query:
    app: str | None = None
    since: int = 0
    until: int | None = None
    status: str | None = None
    outcome: str | None = None  # what `tine.outcome` was given: the text, or JSON
    model: str | None = None
    text: str | None = None
    session: str | None = None
    user: str | None = None
    tags: Mapping[str, str] = field(default_factory=dict)

    def admits(self, summary: Summary) -> bool:
        identity = summary.identity or _NOBODY
        return (
            not summary.background
            and self.app in (None, summary.app)
            and self.status in (None, summary.status)
            and (self.model is None or self.model in summary.models)
            and (self.outcome is None or summary.outcome in self._outcomes)
            and (self.session is None or identity.session in stored_forms(self.session))
            and (self.user is None or identity.user in stored_forms(self.user))
            and all(identity.tags.get(name) in stored_forms(value) for name, value in self.tags.items())
        )

    def admits_run(self, source: ObjectSource, id_: Id, run: RunRecord) -> bool:
        in_time = self.since <= run.created and (self.until is None or run.created < self.until)
        return in_time and self.admits(summarise(source, run)) and self.is_mentioned(source, id_)

    def is_mentioned(self, source: ObjectSource, id_: Id) -> bool:
        """Return whether the text is in what was said in a run, in any case."""
        wanted = folded(self.text or "")
        return not wanted or any(wanted in folded(text) for text in said_in(source, id_))

    @cached_property
    def _outcomes(self) -> set[Id]:
        forms = [form for text in _escapings(self.outcome or "") for form in (text, f'"{text}"')]
        return {blob_id(form.encode(errors="replace")) for form in forms}


def search(
    store: Store, query: Query, before: bytes = b"", deadline: float | None = None
) -> Iterator[tuple[bytes, bool]]:
    """Yield timeline keys, newest first, starting `before` a key. Each comes with whether its run matches.

    A run that does not is yielded only if it took time to find that out. The index is not built after the `deadline`.
    """
    deleted, since = store.deleted(), max(0, query.since).to_bytes(8)
    limits = filter(None, [before, b"" if query.until is None else max(0, query.until).to_bytes(8)])
    before, indexed = min(limits, default=b""), None
    if query.text:
        from tine.history import index

        indexed = index.mentioning(store, query.text, since, before, deadline)
    owner = query.session or query.user
    holding = [json.dumps(form, ensure_ascii=False).encode() for form in stored_forms(owner)] if owner else []
    for key, summary in store.timeline(before, holding) if indexed is None else store.summaries(indexed):
        if key < since:
            return
        if query.admits(summary) and (id_ := key[8:].hex()) not in deleted:
            yield key, indexed is not None or query.is_mentioned(store, id_)


def _escapings(text: str) -> set[str]:
    return {text, json.dumps(text)[1:-1], json.dumps(text, ensure_ascii=False)[1:-1]}
