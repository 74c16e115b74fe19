"""Erasure: a note lists the blobs that a run gives up, and its id, root and signatures stay as they are."""

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from urllib.parse import parse_qsl, unquote_plus

from tine.errors import InputError, RefusedError
from tine.history.contents import contents
from tine.history.said import texts_in
from tine.objects.codec import decode, encode
from tine.objects.ids import Id, short
from tine.objects.model import Note, RunRecord, Step
from tine.providers import provider_of
from tine.store.batch import UNPURGED
from tine.store.retention import HELD, purge
from tine.store.source import ERASED, ERASURE, NO_PAYLOAD, ObjectSource, erased_by
from tine.store.store import Batch, Store, now

_SHORTEST_PART = 8  # a shorter text counts only where it stands alone
# Addresses, numbers and ids are what a later text most often quotes by itself.
_WORD = re.compile(r"[\w@][\w.@+-]{4,}\w")
_IDENTIFYING = re.compile(r"@|\d.*\d")


@dataclass(frozen=True)
class Erasure:
    """An erasure says which steps lost a payload, how many payloads went, and where their text remains."""

    steps: dict[Id, list[int]]  # by run, the steps that lose a payload
    payloads: int
    remains: Sequence[str]  # where the same text is still to be found
    dry_run: bool
    experiments: Sequence[Id] = ()  # those that quote it, and go whole


def erase(store: Store, run: Id, n: int, reason: str | None = None, dry_run: bool = False) -> Erasure:
    plan = ErasurePlan(store, run, n)
    plan.check_holds()
    experiments = store.experiments_on(*(id_ for id_, found in plan.blobs.items() if found))
    if not dry_run:
        store.write(lambda batch: plan.write(batch, reason))
        purge(store)
    blobs = {blob for found in plan.blobs.values() for blob in found}
    remains = [*plan.remains]
    if not dry_run and (left := store.write(lambda batch: sum(map(batch.has, blobs - plan.common)))):
        remains.append(f"{left} payloads that a run in progress may be using: run `tine gc` when it has ended")
    steps = {id_: plan.steps[id_] for id_, found in plan.blobs.items() if found}
    return Erasure(steps, len(blobs), remains, dry_run, experiments)


def take_erasure(store: Store, data: bytes) -> None:
    """Carry out an erasure note from elsewhere, also on the relatives that only this store has."""
    note = decode(data, Note)
    _check_holds(store, {note.run} if erased_by(note) else set())
    n, reason = note.body.get("step"), note.body.get("reason")
    plan = ErasurePlan(store, note.run, n) if isinstance(n, int) and 1 <= n <= len(store.run(note.run).steps) else None
    if plan:
        plan.check_holds()

    def write(batch: Batch) -> None:
        batch.set_fact(UNPURGED + batch.put("note", data), "")
        if plan:
            plan.write(batch, reason if isinstance(reason, str) else None, leave=note.run)

    store.write(write)


def _check_holds(store: Store, losers: set[Id]) -> None:
    for name, run in store.refs().items():
        if name.startswith(HELD) and not losers.isdisjoint((run, store.run(run).base)):
            hint = f"if it may go, run `tine hold --release {short(run)}` where it is held"
            raise RefusedError(f"run {short(run)} is held, and the erasure would take a payload from it", hint)


class ErasurePlan:
    """What an erasure takes from each run. One that holds the step loses it and all that repeats it later.

    A relative of such a run loses what repeats the texts that were new in the step. Any other run loses nothing.
    """

    def __init__(self, store: Store, run: Id, n: int) -> None:
        self._store = store
        self.blobs: dict[Id, set[Id]] = {}
        self.steps: dict[Id, list[int]] = defaultdict(list)
        self.remains: list[str] = []
        self.common: set[Id] = set()  # blobs that other runs keep
        self._first: dict[Id, int] = {}
        self._verdicts: dict[tuple[int, Id], bool] = {}
        record = store.run(run)
        if not 1 <= n <= len(record.steps):
            raise InputError(f"run {short(run)} has no step {n}", "`tine show` numbers the steps")
        source, earlier = store.readable(run), store.steps(record)[: n - 1]
        self._step = store.step(record.steps[n - 1])
        said, system = payload_texts(source, self._step)
        self._all = PayloadSearch([*said, *system])
        self._new = PayloadSearch(said, [*system, *_history(source, earlier)])
        runs = {id_: store.run(id_) for id_ in store.newest_runs()}
        places = {id_: self._place(each) for id_, each in runs.items()} | {run: n}
        family = _relatives(runs, {id_ for id_, place in places.items() if place})
        for id_ in filter(family.__contains__, reversed(runs)):
            self._search(id_, runs[id_], places[id_], {*record.steps[: n - 1]})
        self._find_remains(runs)

    def check_holds(self) -> None:
        _check_holds(self._store, {run for run, blobs in self.blobs.items() if blobs})

    def write(self, batch: Batch, reason: str | None, leave: Id | None = None) -> None:
        """A relative that loses nothing gets a note too, which tells another store that it was searched."""
        for run, blobs in self.blobs.items():
            if run != leave and any(self.blobs.values()) and (blobs or not batch.erasures(run)):
                body = {"blobs": sorted(blobs), "step": self._first.get(run), "reason": reason}
                batch.put("note", encode(Note(run, ERASURE, now(), {k: v for k, v in body.items() if v is not None})))

    def _place(self, run: RunRecord) -> int | None:
        """Return the first step that is the same prompt, or the same request with the same answer."""
        for n, step in enumerate(self._store.steps(run), 1):
            if step.key == self._step.key and (step.call or step.output == self._step.output):
                return n
        return None

    def _search(self, id_: Id, run: RunRecord, place: int | None, untouched: set[Id]) -> None:
        source, steps = self._store.readable(id_), self._store.steps(run)
        search, found = self._all if place else self._new, set()
        before = {n for n, step in enumerate(run.steps, 1) if (n < place if place else step in untouched)}
        spared = {blob for n in before for _, blob in steps[n - 1].blobs()} | NO_PAYLOAD
        for n, step in enumerate(steps, 1):
            repeats = set() if n in before else set(self._repeats(source, step, search, whole=n == place))
            if blobs := {blob for blob in repeats - spared if not source.is_erased(blob)}:
                found |= blobs
                self.steps[id_].append(n)
        others = [*run.blobs(), *(link for note in source.note_ids(id_) for link in source.note(note).blobs())]
        for role, blob in others:
            if role not in ("order", "reads") and blob not in spared and search.are_in(texts_in(source.blob(blob))):
                found.add(blob)
        self.blobs[id_] = found
        if place:
            self._first[id_] = place

    def _repeats(self, source: ObjectSource, step: Step, search: "PayloadSearch", whole: bool) -> Iterator[Id]:
        """Yield a step's blobs that repeat the payload. A model call keeps its heads, which hold no message."""
        for blob in (step.input, *step.links.values()):
            if (id(search), blob) not in self._verdicts and not whole:
                self._verdicts[id(search), blob] = search.are_in(texts_in(source.blob(blob)))
            if whole or self._verdicts[id(search), blob]:
                yield blob
        if whole or search.are_in(answer_texts(source, step)):
            yield step.output
        if not step.call:
            target = source.request(step).target
            if (whole and "?" in target) or search.are_in([unquote_plus(target.split("/", 3)[-1])]):
                yield step.request
            if (failure := source.response(step).failure) and (whole or search.are_in([failure.message])):
                yield step.response

    def _find_remains(self, runs: dict[Id, RunRecord]) -> None:
        gone = {blob for found in self.blobs.values() for blob in found}
        keepers: dict[Id, int] = {}
        for id_, run in runs.items():
            given_up = self._store.erased(id_, run) | self.blobs.get(id_, set()) | self.blobs.get(run.base or "", set())
            self.common |= {blob for _, blob in run.blobs() if blob in gone} - given_up
            for n, step in enumerate(self._store.steps(run), 1):
                kept = {blob for _, blob in step.blobs() if blob in gone} - given_up
                self.common |= kept
                if kept and not run.base:
                    keepers.setdefault(id_, n)
        for id_, n in keepers.items():
            self.remains.append(f"the same bytes, recorded apart in step {n} of run {short(id_)}")
        for id_ in [id_ for id_, found in self.blobs.items() if found and not runs[id_].base]:
            self.remains += [f"{place} of run {short(id_)}" for place in self._sealed_places(id_, runs[id_])]

    def _sealed_places(self, id_: Id, run: RunRecord) -> Iterator[str]:
        """Yield the places that keep the text: those that the run's id covers, and steps before the erased one."""
        manifest, source, steps = run.manifest, self._store.readable(id_), self._store.steps(run)
        prompt = manifest.harness and manifest.harness.prompt
        if self._all.are_in([*manifest.command, *manifest.launch, prompt or ""]):
            yield "the command line"
        for name, value in (manifest.variables | manifest.dotenv).items():
            if value and self._all.are_in([value]):
                yield f"the variable {name}"
        if self._all.are_in(edit.name for edit in run.edits):
            yield "an edit"
        for note in map(source.note, source.note_ids(id_)):
            if note.kind in ("label", "approval") and self._all.are_in(texts_in(encode(note.body))):
                yield f"the {note.kind} note"
        if named := [n for n, step in enumerate(steps, 1) if not step.call and self._all.are_in([step.name])]:
            yield f"the name of step {named[0]}"
        for n, step in enumerate(steps[: self._first.get(id_, 1) - 1], 1):
            if self._all.are_in(payload_texts(source, step)[0]):
                yield f"a part of it, in the earlier step {n}"
                return


def _history(source: ObjectSource, steps: Sequence[Step]) -> Iterator[str]:
    last_prompt = next((step for step in reversed(steps) if step.call), None)
    for step in steps:
        yield from answer_texts(source, step)
        if step is last_prompt or not step.call:
            yield from texts_in(source.blob(step.input))


def _relatives(runs: dict[Id, RunRecord], start: set[Id]) -> set[Id]:
    """Return all runs that are joined to these by forks and reruns."""
    neighbours: dict[Id, list[Id]] = defaultdict(list)
    for id_, run in runs.items():
        if run.lineage:
            neighbours[id_].append(run.lineage.parent)
            neighbours[run.lineage.parent].append(id_)
    found, pending = set(start), list(start)
    while pending:
        new = set(neighbours[pending.pop()]) - found
        pending += new
        found |= new
    return found & runs.keys()


def answer_texts(source: ObjectSource, step: Step) -> list[str]:
    """Return the texts of a response. A model's answer is assembled first, because a stream cuts it anywhere."""
    provider = provider_of(step.call.api) if step.call else None
    output = source.readable_output(step)
    if not provider:
        return list(texts_in(output))
    answer = provider.read_answer(output)
    said = [answer.text, answer.reasoning, answer.error or "", *(json.dumps(c.arguments) for c in answer.tool_calls)]
    return [text for each in said for text in texts_in(each)]


def payload_texts(source: ObjectSource, step: Step) -> tuple[list[str], list[str]]:
    """Return a step's texts, and apart from them those of its system prompt, which says little about one run."""
    found = contents(source, step)
    said, system = answer_texts(source, step), list[str]()
    for message in found.messages:
        parts = [message.text, message.reasoning, *(json.dumps(call.arguments) for call in message.tool_calls)]
        (system if message.role == "system" else said).extend(text for part in parts for text in texts_in(part))
    if not found.messages:
        said += [*texts_in(found.input), *(value for _, value in parse_qsl(found.request.target.partition("?")[2]))]
    return said + [text for id_ in step.links.values() for text in texts_in(source.blob(id_))], system


class PayloadSearch:
    def __init__(self, texts: Iterable[str], known: Iterable[str] = ()) -> None:
        """Search for a payload's texts, whole or in part, but not for what the `known` texts also say."""
        texts, old = set(texts) - {ERASED.decode(), "null"}, "\0".join(known)
        lines = {line.strip() for text in texts for line in text.splitlines() if len(line) >= 4 * _SHORTEST_PART}
        words = {word for text in texts for word in _WORD.findall(text) if _IDENTIFYING.search(word)}
        parts = {text for text in texts | lines if len(text) >= _SHORTEST_PART} | words
        self._parts = sorted(part for part in parts if part and part not in old)
        self._alone = {text for text in texts if len(text) > 1 and not text.isdigit() and text not in old}

    def are_in(self, texts: Iterable[str]) -> bool:
        listed = list(texts)
        joined = "\0".join(listed)
        return not self._alone.isdisjoint(listed) or any(part in joined for part in self._parts)
