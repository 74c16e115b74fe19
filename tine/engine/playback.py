"""The recorded run that a program is held against: all that the matcher's decisions need from the store."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace as with_fields
from functools import cached_property
from typing import Any

from msgspec.structs import replace

from tine.engine import stubs
from tine.engine.call import Call, Reply, statement_of
from tine.engine.carrying import carried
from tine.engine.client_ids import ClientIds
from tine.engine.edits import EVERY_STEP, Editor
from tine.engine.events import Asked, Loosened, Stopped
from tine.engine.loose_keys import Volatile, as_text, cassette_key
from tine.engine.matcher import Action, Keys, Matcher, Mode, Query, Reuse, Script, Stop, Supply
from tine.engine.plan import Plan
from tine.objects.exchange import Request
from tine.objects.ids import Id
from tine.objects.model import CANCELLED, INTERRUPTED, Edit, Manifest, Origin, RunRecord, Source, Step
from tine.privacy.credentials import PLACEHOLDER
from tine.providers import provider_of
from tine.providers.base import Answer
from tine.store.source import ObjectSource
from tine.store.store import Store

_NO_RUN = RunRecord("complete", 0, Manifest())
_REASONS = {
    "mismatch": "the code makes a request that is not the recorded one",
    "out of order": "the code asks for step {matched} before this one",
    "past the end": "the code goes on to {name} after the last recorded step",
    "unfinished": "the recording was {status} before this step",
    "no answer": "no recorded run holds the answer to this request",
    "no credential": "{name} must go live, and its credential is not in the record",
    "unknown API": "{name} looks like a model call in a format that tine does not know, and the record has no answer",
}


class Playback:
    """`base` is the run that holds the steps: for a fork that is its parent, and for a recording it is empty."""

    def __init__(
        self, plan: Plan, source: ObjectSource, store: Store, make_call: Callable[[Request, bytes], Call]
    ) -> None:
        run = source.run(plan.run) if plan.run else _NO_RUN
        self.source, self._store = source, store
        self.base_id = run.base or plan.run or ""
        self.base = source.run(run.base) if run.base else run
        self.steps = source.steps(self.base) if plan.run else []
        self.editor = Editor(source, run.edits, make_call)
        self.editor.hears_all = bool(plan.template)
        self.at_fork_point: Callable[[], None] = lambda: None  # It is called before any edit can make a difference.
        self._recorded_editor = Editor(source, self.base.edits, make_call)
        self._rules, self._volatile = plan.volatile, Volatile(plan.volatile)
        self._make_call, self._is_harness = make_call, bool(self.base.manifest.harness)
        self.client_ids = ClientIds(source, self.steps, lambda *request: self._volatile.without(*request))
        self._is_cassette = bool(run.manifest.imported)
        self._cache_hits: Counter[Id] = Counter()
        self._cached_run: Id | None = None  # The cache last answered from this run.
        mode: Mode = "cassette" if self._is_cassette else plan.mode
        if self._is_cassette:
            keys = (cassette_key(source.request(step), source.blob(step.input)) for step in self.steps)
            self.steps = [replace(step, key=key) for step, key in zip(self.steps, keys, strict=True)]
        self.matcher = Matcher(mode, plan, self._script(mode, plan, run), self._apply_edits)

    def map_surroundings(self, known: Mapping[str, str]) -> None:
        self._volatile = Volatile(self._rules, known, of_harness=self._is_harness)

    def take_edits(self, edits: Sequence[Edit]) -> None:
        """At the fork point, go on with the edits of another fork that is made there."""
        self.editor.take(edits)
        self.matcher.take_edits(self.editor.edits)

    def edits_in_force(self) -> list[tuple[Edit, Any]]:
        """Return those that hold for the program's next step, each with its value."""
        if self.matcher.prefix_is_served():
            self.at_fork_point()
        return [(edit, value) for edit, value in self.editor.edits if edit.at <= self.matcher.next_step()]

    def exact_keys(self, call: Call) -> Keys:
        if self._is_cassette:
            return [(cassette_key(call.request, call.body), EVERY_STEP)]
        return [(edited.key, numbers) for edited, numbers in self._as_recorded(call)]

    def loose_keys(self, call: Call) -> Keys:
        """Return the keys of the steps that differ from the call only in volatile text and in surroundings."""
        return [
            (key, numbers)
            for edited, numbers in (self._as_recorded(call) if self._volatile else ())
            for key, step in self._by_loose_key[self._volatile.key(edited.kind, edited.request, edited.body)].items()
            if not self._is_harness or self.client_ids.fits(step, edited)
        ]

    def as_sent(self, call: Call, n: int) -> Call:
        """Return a call with the edits that were in force when step `n` was recorded."""
        return self._recorded_editor.apply(call, n, self.editor.tool_calls)

    def rules_needed(self, call: Call, n: int) -> list[Loosened]:
        """Return the volatile rules by which a call matched step `n`."""
        step, edited = self.steps[n - 1], self.as_sent(call, n)
        recorded = as_text(self.source.request(step), self.source.blob(step.input))
        rules = self._volatile.needed(recorded, as_text(edited.request, edited.body))
        rules += self.client_ids.needed(step, edited) if self._is_harness else ()
        return [Loosened(n, rule) for rule in rules or ["volatile text"]]

    def kept(self, call: Call, n: int) -> None:
        """Hold the ids of a call to those of its step from now on."""
        if self._is_harness:
            self.client_ids.pair(self.steps[n - 1], self.as_sent(call, n))

    def recorded_reply(self, n: int, origin: Origin) -> Reply:
        return stored_reply(self.source, Source(self.base_id, n), self.steps[n - 1], origin)

    def new_reply(self, decision: Reuse | Supply | Action, query: Query) -> Reply | None:
        """Return the answer of a new step that is not live, or None if the cache does not have it."""
        match decision:
            case Reuse(n, origin):
                step, reply = self.steps[n - 1], self.recorded_reply(n, origin)
                if origin != "simulated" or step.key == query.call.key:
                    return reply
                recorded = self.source.request(step), self.source.blob(step.input)
                return with_fields(carried(reply, recorded, query.call), made_up=True)
            case Supply(value, origin, edits):
                self.editor.applied.update(edits)
                return stubs.from_value(query.call, value, query.position, origin)
            case Action.SKIP:
                return stubs.not_performed(query.call)
            case Action.SUCCEED:
                return stubs.empty(query.call)
        return self._cached(query.call.key)

    def stopped(self, stop: Stop, query: Query, site: str | None) -> Stopped:
        """Put a stop into words, with the request in the form that is best compared with the nearest step's."""
        call = query.call
        if stop.kind not in ("no answer", "no credential"):
            call = self.as_sent(call, stop.step)
        request = call.request
        if self._is_cassette and stop.nearest:
            request = replace(request, headers=self.source.request(self.steps[stop.nearest - 1]).headers)
        reason = _REASONS[stop.kind].format(matched=query.matched, name=call.name, status=self.base.status)
        asked = Asked(call.kind, call.name, request, call.body, call.effect)
        return Stopped(stop.verdict, reason, stop.step, site, asked, stop.nearest)

    def _script(self, mode: Mode, plan: Plan, run: RunRecord) -> Script:
        reads = (
            (n, step) for n, step in enumerate(self.steps, 1) if mode == "rerun" and not (step.effect or step.call)
        )
        return Script(
            self.base.steps,
            self.steps,
            unfinished=self.base.unfinished,
            is_blank=self.base.is_blank,
            fork_point=len(run.steps) + 1 if run.base else None,
            edits=self.editor.edits,
            inherited_edits=sum(edit.op != "result" for edit in self.base.edits),
            partly_read={n for n, step in reads if self.source.response(step).partial},
            signs_in=self._sign_ins() if mode == "rerun" and plan.read_only else (),
            unanswered=unanswered(self.source, self.base) if mode == "resume" else (),
            not_models=self._not_models() if mode == "rerun" or run.base else (),
            statements=self._statements() if mode == "rerun" or run.base else {},
        )

    def _statements(self) -> dict[int, bytes]:
        writes = ((n, step) for n, step in enumerate(self.steps, 1) if step.effect and step.boundary == "sqlite3")
        return {n: sql for n, step in writes if (sql := statement_of(self.source.blob(step.input)))}

    def _sign_ins(self) -> set[int]:
        def answer(step: Step) -> bytes:
            return self.source.blob(step.response) + self.source.readable_output(step)

        numbered = enumerate(self.steps, 1)
        return {n for n, step in numbered if step.kind == "http" and PLACEHOLDER.encode() in answer(step)}

    def _not_models(self) -> set[str]:
        """A shop's `/responses` can be asked just as a model is. What it answered in the record tells them apart."""
        verdicts: dict[str, bool] = {}
        for step in self.steps:
            is_silent = step.call and not (step.failed or step.call.answered_by or step.call.usage.input_tokens)
            provider = provider_of(step.call.api) if step.call and is_silent else None
            if provider and step.origin == "live" and (target := self.source.request(step).target) not in verdicts:
                body = self.source.readable_output(step)
                verdicts[target] = body.lstrip()[:1] == b"{" and provider.read_answer(body) == Answer()
        return {target for target, is_no_model in verdicts.items() if is_no_model}

    def _apply_edits(self, call: Call, n: int) -> Call:
        self.at_fork_point()
        if self._is_harness and call.provider:  # A branch goes on in the session that its kept steps began.
            call = self._make_call(*self.client_ids.as_recorded(*call.outgoing))
        return self.editor.apply(call, n, self.editor.tool_calls)

    def _as_recorded(self, call: Call) -> Iterator[tuple[Call, range]]:
        """A rerun's steps hold its requests as they were sent, so the code's request is edited likewise first."""
        for numbers in self._recorded_editor.epochs(call):
            yield self.as_sent(call, numbers.start), numbers

    @cached_property
    def _by_loose_key(self) -> dict[Id, dict[Id, Step]]:
        steps: dict[Id, dict[Id, Step]] = defaultdict(dict)
        for step in self.steps:
            loose_key = self._volatile.key(step.kind, self.source.request(step), self.source.blob(step.input))
            steps[loose_key][step.key] = step
        return steps

    def _cached(self, key: Id) -> Reply | None:
        """Identical requests get their answers in turn, and from one run for as long as it has them."""
        found = [hit for hit in self._store.answers(key) if hit.run != self.base_id] if self._store.exists else []
        if not found:
            return None
        runs = {hit.run: self._store.run(hit.run) for hit in found}
        if self._cached_run not in runs:
            edits = [edit for edit, _ in self.editor.edits]
            self._cached_run = max(runs, key=lambda run: (list(runs[run].edits) == edits, runs[run].created))
        unused = [hit for hit in found if hit.run == self._cached_run][self._cache_hits[key] :]
        self._cache_hits[key] += 1
        if not unused:
            return None
        step = self._store.step(runs[unused[0].run].steps[unused[0].step - 1])
        return stored_reply(self._store, unused[0], step, "cached") if step.key == key else None


def unanswered(source: ObjectSource, run: RunRecord) -> dict[int, Step]:
    """Return the steps that began and have no result. Ctrl-C also leaves cancelled tasks and closed streams."""
    steps = source.steps(run)
    followed = {parent for step in steps for parent in step.parents}

    def was_dropped(step: Step) -> bool:
        return step.error == CANCELLED or (not step.effect and source.response(step).partial)

    numbered = enumerate(zip(run.steps, steps, strict=True), 1)
    return {n: s for n, (id_, s) in numbered if s.error == INTERRUPTED or (id_ not in followed and was_dropped(s))}


def stored_reply(source: ObjectSource, where: Source, step: Step, origin: Origin) -> Reply:
    return Reply(
        source.response(step), source.blob(step.output), origin, where, made_up=step.made_up, simulator=step.simulator
    )
