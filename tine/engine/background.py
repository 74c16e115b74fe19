"""What a run's process had seen before the run began, for a replay that starts cold.

A request in a warm process does not ask for what its start-up, its connection pool or a cache already holds. Its replay
does ask. Those calls are answered from here, and are no steps of the run.

A store holds all that the process saw, among which is other customers' data. A run that leaves the store takes along
only what a replay has drawn, as a note.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice

from msgspec import ValidationError, convert, to_builtins
from msgspec.structs import replace

from tine.engine.call import Call, Reply
from tine.engine.events import Drew
from tine.errors import IntegrityError
from tine.objects.codec import Value, encode
from tine.objects.ids import Id, blob_id
from tine.objects.model import BACKGROUND, EARLIER, Note, RunRecord, Source, Step, may_be_remembered
from tine.objects.reads import Reads, decode_reads
from tine.privacy.credentials import PLACEHOLDER
from tine.privacy.placeholders import placeholders_in
from tine.privacy.secret_patterns import is_suggestive
from tine.store.notes import notes_of
from tine.store.source import ObjectSource
from tine.store.store import Batch, Store, now

FILE = "file "  # This begins the role of a link to a file that the start-up read.
NAME = " name"  # This ends the role of a link to the name of an earlier call. Erasure cannot reach a note's body.
START_UP_LANE = "before"
_ANY_TIME = 2**57  # A pool may still be opening connections while it serves.
_MOST_CANDIDATES = 1000
_ONCE = ("http", "tool", "process")


class Carried(Value, frozen=True):
    """The body of a background note."""

    set_up: Sequence[Step] = ()
    earlier: Sequence[Step] = ()
    is_whole: bool = False  # The replay that drew it passed.


class Background:
    def __init__(self, source: ObjectSource, store: Store, run_id: Id, run: RunRecord, end: int) -> None:
        """`end` is when the run's last step began."""
        assert run.manifest.warm
        self._store, self._warm, self._end = store, run.manifest.warm, end
        self._run, self._objects = run, source
        self._is_trusted, self._start_up = store.is_trusted(run_id), self._warm.start_up or ""
        self._set_up: dict[Id, list[Step]] = defaultdict(list)
        self._earlier: dict[Id, Step] = {}
        self._asked: Counter[Id] = Counter()
        self.links: dict[str, Id] = {}
        self.has_drawn = False  # The run itself has drawn on it, so it has gone a way that the recording did not.
        note, has_start_up = note_of(source, run_id), bool(self._start_up and store.has_run(self._start_up))
        self.source: ObjectSource = store
        self._is_all_here = has_start_up
        if note and (carried_by(note).is_whole or not has_start_up):
            self.source, self._is_all_here = source, carried_by(note).is_whole
            carried, self.links = carried_by(note), note.links
            set_up, self._earlier = carried.set_up, {step.key: step for step in carried.earlier}
        elif has_start_up:
            start_up = store.run(self._start_up)
            set_up, self.links = store.steps(start_up), start_up.links
        else:
            set_up = []
        for step in set_up:
            self._set_up[step.key].append(step)

    def reads(self) -> Reads:
        """Return the values of the clock and of chance that the start-up read."""
        return decode_reads(self.source.blob(self.links.get("reads")))

    def files(self) -> dict[str, Id]:
        """Return the content of the files that the start-up read, by name."""
        return {role.removeprefix(FILE): id_ for role, id_ in self.links.items() if role.startswith(FILE)}

    def draw(self, call: Call, *, is_set_up: bool, comes_later: bool) -> tuple[Drew, Reply] | None:
        """Answer a call. Within the run that may only be one whose answer a program can remember in place of asking.

        With `comes_later`, the run has yet to make the same call itself, as when a token expires.
        """
        if not (is_set_up or may_be_remembered(call.kind, call.name, call.effect)):
            return None
        if is_set_up:
            found = self._of_set_up(call) or self._of_earlier(call, _ANY_TIME)
        else:
            found = self._of_earlier(call, self._end) or self._of_set_up(call)
        if not found:
            return None
        objects, step = found
        try:
            response, body = objects.response(step), objects.blob(step.output)
        except IntegrityError:  # It has been erased.
            return None
        if call.effect and call.kind == "http" and not is_set_up:
            is_sign_in = PLACEHOLDER.encode() in encode(response) + objects.readable_output(step)
            if not is_sign_in or (self._has_made(call) and not comes_later):  # A repeat is not for a cache.
                return None
        # Each run numbers its redacted values anew, so the same placeholder may stand for another person.
        if placeholders_in(encode(call.request) + call.body + body):
            return None
        self.has_drawn |= not is_set_up
        return Drew(call.name, replace(step, name=call.name), is_set_up), Reply(response, body, "cached")

    def advice(self) -> str:
        """Say why a call may be missing."""
        if not self._is_all_here:
            return "the background is not here: pack or push the run where its store and its code are, or pull all runs"
        return "if the code has not changed, put `import tine` above that call, and record again"

    def _has_made(self, call: Call) -> bool:
        return any(step.key == call.key for step in self._objects.steps(self._run))

    def _of_set_up(self, call: Call) -> tuple[ObjectSource, Step] | None:
        """The last answer serves again, since a pool may open more connections. An effect elsewhere does not."""
        steps, asked = self._set_up.get(call.key, []), self._asked[call.key]
        may_repeat = call.kind not in _ONCE or may_be_remembered(call.kind, call.name, call.effect)
        if not steps or (asked >= len(steps) and not may_repeat):
            return None
        self._asked[call.key] += 1
        return self.source, steps[min(asked, len(steps) - 1)]

    def _of_earlier(self, call: Call, end: int) -> tuple[ObjectSource, Step] | None:
        if call.key in self._earlier:
            return self.source, self._earlier[call.key]
        if not (self._start_up and self._store.exists):
            return None
        candidates = self._candidates(call.key, end)
        if not (found := next(candidates, None)):
            return None
        # A key leaves credentials out, so `GET /me` is the same call for each customer.
        if any(is_suggestive(name) or name.lower() == "cookie" for name, _ in call.request.headers):
            caller = _caller_of(self._objects, self._run)
            own = (
                each
                for each in (found, *islice(candidates, _MOST_CANDIDATES))
                if _caller_of(self._store, self._store.run(each.run)) == caller
            )
            found = next(own, found)
        return self._store, self._store.step(self._store.run(found.run).steps[found.step - 1])

    def _candidates(self, key: Id, end: int) -> Iterator[Source]:
        """A request that ran at the same time may have filled a cache after this one began."""
        for time in (self._warm.began, end):
            yield from filter(self._may_answer, self._store.seen_before(self._start_up, key, time))

    def _may_answer(self, found: Source) -> bool:
        return not self._store.is_deleted(found.run) and (self._store.is_trusted(found.run) or not self._is_trusted)


def _caller_of(source: ObjectSource, run: RunRecord) -> str | set[bytes]:
    """Return a run's user or session, or else what stands for the credentials in its request."""
    if run.identity and (name := run.identity.user or run.identity.session):
        return name
    with suppress(IntegrityError):
        words = re.findall(rb"[\w.-]+", source.blob(run.manifest.arguments))
        return {word for word in words if PLACEHOLDER.encode() in word}
    return set()


def note_of(source: ObjectSource, run_id: Id) -> Note | None:
    """Return the latest background note of a run. A fork or a rerun that has none uses that of its parent."""
    while True:
        if notes := notes_of(source, run_id, BACKGROUND):
            return notes[-1]
        run = source.run(run_id)
        if not (run.lineage and (run.base or (isinstance(source, Store) and source.has_run(run.lineage.parent)))):
            return None
        run_id = run.lineage.parent


def listed(source: ObjectSource, run_id: Id) -> list[str]:
    """Return the names of the calls and the files in a run's background note."""
    if not (note := note_of(source, run_id)):
        return []
    carried = carried_by(note)
    files = [role for role in note.links if role.startswith(FILE)]
    source = source.readable(note.run)
    earlier = (source.text(id_) for role, id_ in note.links.items() if role.endswith(NAME))
    return list(dict.fromkeys([*(step.name for step in carried.set_up), *filter(None, earlier), *files]))


def carried_by(note: Note) -> Carried:
    try:
        return convert(note.body, Carried)
    except ValidationError as error:
        raise IntegrityError(f"a stored background note is malformed: {error}") from None


def put_note(batch: Batch, run_id: Id, drawn: Iterable[Drew], links: dict[str, Id], *, is_whole: bool) -> None:
    """Store the note that carries what a replay drew. `links` are those of the start-up.

    A replay that did not pass may have strayed into another customer's look-ups, so those stay behind.
    """
    drawn = [each for each in drawn if is_whole or each.is_set_up]
    set_up = [each.step for each in drawn if each.step and each.is_set_up]
    earlier = list({each.step.key: each.step for each in drawn if each.step and not each.is_set_up}.values())
    kept = {role: id_ for role, id_ in links.items() if role == "reads" or role.startswith(FILE)}
    for n, step in enumerate(set_up, 1):
        kept |= {f"{n} {role}": id_ for role, id_ in step.blobs()}
    for n, step in enumerate(earlier, 1):
        batch.put("blob", name := step.name.encode(), blob_id(name))
        kept |= {f"{EARLIER}{n} {role}": id_ for role, id_ in step.blobs()} | {f"{EARLIER}{n}{NAME}": blob_id(name)}
    carried = Carried(set_up, [replace(step, name="") for step in earlier], is_whole)
    batch.put("note", encode(Note(run_id, BACKGROUND, now(), to_builtins(carried), kept)))
