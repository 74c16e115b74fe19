"""Erasing a session or a user: all of their runs go, and the store remembers not to take them back."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from urllib.parse import unquote_plus

from msgspec import convert
from msgspec.structs import replace

from tine.errors import IntegrityError, RefusedError
from tine.history.erase import Erasure
from tine.history.said import texts_in
from tine.objects.codec import encode
from tine.objects.ids import Id, short
from tine.objects.model import (
    BACKGROUND,
    CURRENT_RULES,
    EARLIER,
    SET_UP,
    Identity,
    Manifest,
    Note,
    Outcome,
    RunRecord,
    Step,
    Warm,
    is_lasting,
)
from tine.objects.owners import owners_of
from tine.objects.root import execution_root
from tine.store import outbox
from tine.store.notes import notes_of
from tine.store.retention import HELD, PROMOTED, remove_for_good
from tine.store.source import ERASURE, NO_PAYLOAD, ObjectSource
from tine.store.store import Batch, Store, now

FORGOTTEN = "forgotten/"  # the facts that give, for an owner, the time up to which their runs are erased
KEPT = "kept-background/"  # the facts that name the runs which took over what others need of the erased ones
UNOWNED = "unowned/"  # the facts that give, for an owner, the times of their erased runs that have no identity
STRIPPED = "stripped/"  # the facts that name the runs of others which have lost a copy
_MOST_REPLAYS = 50

# It replays a run, and gives the steps that this drew from the background, or None if it does not replay here.
Draws = Callable[[Id], Sequence[Step] | None]


def is_forgotten(store: Store, run: RunRecord) -> bool:
    owners = run.experiment.owners if run.experiment else dict.fromkeys(owners_of(run.identity), run.created)
    return any(owners[each] <= int(time) for each in owners for time in store.facts(FORGOTTEN + each).values())


class _Names:
    """Finds the names of a user and their sessions, as whole words.

    A short number, such as the user 7, is also a price or a status. So it counts only in what a call asks for.
    """

    def __init__(self, names: Collection[str]) -> None:
        self._in_question = _any_of(names)
        self._in_answer = _any_of([name for name in names if not re.fullmatch(r"\d{1,5}", name)])

    def are_in(self, data: bytes) -> bool:
        return any(map(self._in_answer.search, texts_in(data)))

    def are_in_step(self, source: ObjectSource, step: Step) -> bool:
        with suppress(IntegrityError):
            path = re.sub(r"^\w+://[^/]*", "", source.request(step).target)
            asked = [path, *texts_in(source.blob(step.input))]
            is_asked_for = any(self._in_question.search(form) for text in asked for form in (text, unquote_plus(text)))
            return is_asked_for or self.are_in(source.readable_output(step))
        return False


def _any_of(names: Collection[str]) -> re.Pattern[str]:
    words = "|".join(map(re.escape, names)) or "(?!)"
    return re.compile(rf"(?<![^\W_])(?<!\d\.)(?:{words})(?![^\W_]|\.\d)")


class Forgetting:
    """What goes with an owner's runs up to a time. Without `draws`, nothing is kept for the sake of other runs.

    The owner's `name` finds them even if none of their requests was recorded. A remote is not told it.
    """

    def __init__(
        self, store: Store, owner: Id, until: int, name: str | None = None, draws: Draws | None = None
    ) -> None:
        self._store, self._until, self._owner, self.owners = store, until, owner, {owner}
        self._summaries = {key[8:].hex(): summary for key, summary in store.timeline((until + 1).to_bytes(8))}
        self.remains: list[str] = []
        self._choose(name)
        self._notes = dict(self._copies())
        self._kept: dict[Id, list[Step]] = {}
        for start_up in {self._summaries[run].start_up for run in self.runs} if draws else ():
            if start_up and draws and (shared := self._shared(start_up, draws)):
                self._kept[start_up] = shared
        for move in store.reflog():
            if move.new in self.runs and move.ref.startswith(PROMOTED):
                self.remains.append(f"the file {move.reason.removeprefix('promoted to ')}, in a suite")

    def carry_out(self, reason: str | None = None, *, dry_run: bool = False) -> Erasure:
        store, refs = self._store, self._store.refs()
        for name, run in refs.items():
            if name.startswith(HELD) and (run in self.runs or run in self._notes):
                raise RefusedError(f"run {short(run)} is held", f"if it may go, run `tine hold --release {short(run)}`")
        steps = {id_: list(range(1, len(run.steps) + 1)) for id_, run in self.runs.items()}
        blobs = {blob for id_ in self.runs for type_, blob in store.own_objects(id_, ()) if type_ == "blob"}
        experiments = store.experiments_on(*self.owners, *self.runs, *self._notes)
        if not dry_run:
            store.write(lambda batch: self._write(batch, reason))
            for run in self.runs:
                outbox.forget(store, run)
            for run in sorted(self.runs.keys() - remove_for_good(store, [*self.runs])):
                self.remains.append(f"run {short(run)}, which is being rerun: erase again when that has ended")
        listed = {run: numbers for run, numbers in steps.items() if not self._summaries[run].background}
        return Erasure(listed, len(blobs - NO_PAYLOAD), self.remains, dry_run, experiments)

    def _write(self, batch: Batch, reason: str | None) -> None:
        for owner in self.owners:
            batch.set_fact(FORGOTTEN + owner, str(self._until))
            batch.erase_experiments(owner, self._until)
        for start_up, steps in self._kept.items():
            batch.set_fact(KEPT + _keep(batch, start_up, steps), "")
        for id_, run in self.runs.items():
            if not run.identity:
                batch.set_fact(f"{UNOWNED}{self._owner}/{id_}", str(run.created))
        for id_, blobs in self._notes.items():
            batch.set_fact(STRIPPED + id_, "")
            body = {"blobs": sorted(blobs)} | ({"reason": reason} if reason else {})
            batch.put("note", encode(Note(id_, ERASURE, now(), body)))
        for name, id_ in batch.refs().items():
            if id_ in self.runs:
                batch.drop_ref(name)
        for id_ in self.runs:
            batch.set_deleted(id_, True)
            batch.erase_experiments(id_)

    def _choose(self, given: str | None) -> None:
        """Take the owner's runs, the rest of their conversations, and unrecorded requests that name them."""
        store, summaries = self._store, self._summaries
        own = [s.identity for s in summaries.values() if s.identity and self.owners.intersection(owners_of(s.identity))]
        sessions = {identity.session for identity in own} - {None}
        is_user = any(self.owners.intersection(owners_of(Identity(user=identity.user))) for identity in own)
        names = {name for identity in own for name in (identity.session, is_user and identity.user) if name}
        self._names = _Names(names | {given} if given else names)
        self.runs: dict[Id, RunRecord] = {}
        for id_, summary in summaries.items():
            identity = summary.identity or Identity()
            is_theirs = self.owners.intersection(owners_of(identity)) or (
                identity.session in sessions and not identity.user
            )
            is_nobodys = summary.background in (SET_UP, BACKGROUND) and not summary.identity
            is_unnamed = is_nobodys and self._is_named_in(store.run(id_))
            if is_theirs or (is_unnamed and summary.background == BACKGROUND):
                self.runs[id_] = store.run(id_)
            elif is_unnamed:
                self.remains.append(f"what a service read as it started, in run {short(id_)}")
        # A remote finds the runs that have no user by their session.
        others = {s.identity.session for id_, s in summaries.items() if s.identity and id_ not in self.runs}
        self.owners.update(owner for session in sessions - others for owner in owners_of(Identity(session)))

    def _is_named_in(self, run: RunRecord) -> bool:
        files = (self._store.blob(blob) for role, blob in run.links.items() if role != "reads")
        in_steps = (self._names.are_in_step(self._store, step) for step in self._store.steps(run))
        return any(in_steps) or any(map(self._names.are_in, files))

    def _copies(self) -> Iterator[tuple[Id, set[Id]]]:
        """Yield the other runs that carry an earlier call which names the owner, with the blobs of that call."""
        for id_, summary in self._summaries.items():
            notes = notes_of(self._store, id_, BACKGROUND) if summary.start_up and id_ not in self.runs else ()
            source = self._store.readable(id_) if notes else self._store
            blobs = {
                blob
                for note in notes
                for n, step in enumerate(convert(note.body.get("earlier", []), list[Step]), 1)
                if self._names.are_in_step(source, step)
                for role, blob in note.links.items()
                if role.startswith(f"{EARLIER}{n} ")
            }
            if blobs := blobs - NO_PAYLOAD:
                self.remains.append(
                    f"run {short(id_)} of another user stays, and can no longer replay: it drew on theirs"
                )
                yield id_, blobs

    def _shared(self, start_up: Id, draws: Draws) -> list[Step]:
        """Return what the erased runs fetched into a cache of their process, and other users' runs draw on.

        Only a replay can tell. Runs that made like calls at the same lines are taken to have drawn on the same, unless
        a line is known to fill a cache: each may then have drawn on another entry of it.
        """
        store = self._store
        own = (run for id_, run in self.runs.items() if self._summaries[id_].start_up == start_up and not run.lineage)
        lasting = (s for run in own for s in store.steps(run) if is_lasting(s))
        open_steps = [step for step in lasting if not self._names.are_in_step(store, step)]
        others = [id_ for id_, s in self._summaries.items() if s.start_up == start_up and not s.background]
        shared, caching, tried, unknown = list[Step](), set[object](), list[object](), 0
        for id_ in reversed(others):
            run = store.run(id_)
            if not open_steps or id_ in self.runs or run.lineage:
                continue
            steps = store.steps(run)
            keys, shape = {step.key for step in steps}, Counter(map(_place, steps))
            lacking = {_place(step) for step in open_steps if step.key not in keys}
            if not lacking or (shape in tried and not lacking & caching):
                continue
            drawn = draws(id_) if len(tried) < _MOST_REPLAYS else None
            tried.append(shape)
            unknown += drawn is None
            caching.update(map(_place, drawn or ()))
            answers = {(step.key, step.output) for step in drawn or ()}
            shared += [step for step in open_steps if (step.key, step.output) in answers]
            open_steps = [step for step in open_steps if step not in shared]
        if unknown:
            self.remains.append(f"{unknown} other runs were not replayed, and may have drawn on what is erased")
        return shared


def _place(step: Step) -> tuple[str | None, str]:
    """Return a call's line, and its name without the last part of a longer path, which mostly names a record."""
    return step.site, step.name.rpartition("/")[0] if step.name.count("/") > 1 else step.name


def _keep(batch: Batch, start_up: Id, steps: list[Step]) -> Id:
    """Store steps as a run that is nobody's."""
    steps = [replace(step, parents=()) for step in steps]
    manifest = Manifest(begins=SET_UP, rules=CURRENT_RULES, warm=Warm(start_up, now()))
    ids = [batch.put("step", encode(step)) for step in steps]
    batch.trust(
        id_ := batch.put(
            "run", encode(RunRecord("complete", now(), manifest, ids, root=execution_root(steps, Outcome())))
        )
    )
    return id_
