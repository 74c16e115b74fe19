"""Finding runs. All but `text` is answered from the timeline alone."""

import json
import time
from collections.abc import Iterable, Iterator, Mapping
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
_FIRST_MENTIONS = 1000  # Most callers want only the newest few, so the index is asked for the others later.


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

    def terms(self) -> Iterator[list[str]]:
        """Yield what `admits` asks, for the index: a run must have one term of each list."""
        choices: dict[str, Iterable[str]] = {"outcome": () if self.outcome is None else self._outcomes}
        plain = {"app": self.app, "status": self.status, "model": self.model}
        choices |= {name: [value] for name, value in plain.items() if value is not None}
        owners = _owners(self.session, self.user, self.tags)
        choices |= {name: stored_forms(value) for name, value in owners.items() if value is not None}
        return ([_term(name, value) for value in values] for name, values in choices.items() if values)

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

    A run that does not is yielded only if it took time to find that out, or after the `deadline`. From then on, the
    index is not built either.
    """
    deleted, since = store.deleted(), max(0, query.since).to_bytes(8)
    limits = filter(None, [before, b"" if query.until is None else max(0, query.until).to_bytes(8)])
    for key, summary, is_mentioned in _candidates(store, query, since, min(limits, default=b""), deadline):
        if key < since:
            return
        if query.admits(summary) and (id_ := key[8:].hex()) not in deleted:
            yield key, is_mentioned or query.is_mentioned(store, id_)
        elif deadline and time.monotonic() > deadline:
            yield key, False


def _candidates(
    store: Store, query: Query, since: bytes, before: bytes, deadline: float | None
) -> Iterator[tuple[bytes, Summary, bool]]:
    """Yield the runs that may match, each with whether it is known to mention the text."""
    limit = _FIRST_MENTIONS
    while query.text:
        from tine.history import index

        if (keys := index.mentioning(store, query.text, since, before, limit, deadline)) is None:
            break
        yield from ((key, summary, True) for key, summary in store.summaries(keys))
        if len(keys) < limit:
            return
        before, limit = keys[-1], 1000 * limit
    owner = next(filter(None, [query.session, query.user, *query.tags.values()]), None)
    forms = stored_forms(owner) if owner else [*filter(None, [query.app or query.status])]
    holding = [json.dumps(form, ensure_ascii=False).encode(errors="replace") for form in forms]
    yield from ((key, summary, False) for key, summary in store.timeline(before, holding))


def terms_of(summary: Summary) -> Iterator[str]:
    identity = summary.identity or _NOBODY
    fields = {"app": summary.app, "status": summary.status, "outcome": summary.outcome}
    fields |= _owners(identity.session, identity.user, identity.tags)
    yield from (_term(name, value) for name, value in fields.items() if value is not None)
    yield from (_term("model", model) for model in summary.models)


def _owners(session: str | None, user: str | None, tags: Mapping[str, str]) -> dict[str, str | None]:
    return {"session": session, "user": user} | {f"tag:{name}": value for name, value in tags.items()}


def _term(name: str, value: str) -> str:
    """JSON escapes each line break, so one term is never found inside another."""
    return f"\n{json.dumps(name)}{json.dumps(value)}"


def _escapings(text: str) -> set[str]:
    return {text, json.dumps(text)[1:-1], json.dumps(text, ensure_ascii=False)[1:-1]}
