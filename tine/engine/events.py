"""What a running program appends to its journal. Whoever outlives the program folds these events into a run.

The name of each class is its tag in the journal. Renaming one would lose the runs that were killed before an upgrade.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, Literal

import msgspec

from tine.errors import IntegrityError, RefusedError, TineError
from tine.objects.codec import Value
from tine.objects.exchange import Request, Response
from tine.objects.ids import Id, ObjectType
from tine.objects.model import Gap, Identity, RunRecord, Step
from tine.objects.reads import Reads, decode_reads, encode_reads
from tine.store.journal import Journal

Verdict = Literal["diverged", "needs-rerun", "refused"]


class _Event(Value, frozen=True, tag=True):
    pass


class Begun(_Event, frozen=True):
    header: RunRecord
    reason: str
    name: str | None = None
    moves_head: bool = True


class Attached(_Event, frozen=True):
    enforcement: str


class Facts(_Event, frozen=True):
    """Sets fields of the manifest. A table is merged into what is there."""

    fields: dict[str, Any]
    process: int = 0  # Only the process that first told of a field or an entry can change it.


class Read(_Event, frozen=True):
    encoded: bytes


class Streamed(_Event, frozen=True):
    stream: Literal["stdin", "stdout"]
    data: bytes
    from_start: bool = False


class Opened(_Event, frozen=True):
    """A step that stands as interrupted unless it is done later. For an effect this precedes the act."""

    slot: int
    step: Step
    response: Response
    blobs: Sequence[bytes] = ()  # A small request travels here, which spares the store a commit.


class Held(_Event, frozen=True):
    """Objects that go to the store when the run is sealed, each with its type and its id."""

    objects: Sequence[tuple[ObjectType, Id, bytes]]


class Arrived(_Event, frozen=True):
    """A step began, or the program got its head, a chunk or its end."""

    slot: int
    chunk: bytes = b""


class Done(_Event, frozen=True):
    slot: int
    id: Id
    step: Step
    kept: int | None = None  # Its number in the run that is played back.


class Missed(_Event, frozen=True):
    gap: Gap
    of_machine: bool = False  # It comes from what is installed, and not from what the program did.


class Noted(_Event, frozen=True):
    text: str


class Asked(Value, frozen=True):
    kind: str
    name: str
    request: Request
    body: bytes
    effect: bool = False


class Stopped(_Event, frozen=True):
    """The program was stopped. `reason` is for people, and no code reads it."""

    verdict: Verdict
    reason: str
    step: int | None = None
    site: str | None = None
    asked: Asked | None = None
    nearest: int | None = None  # The recorded step to compare the request with.
    hint: str = ""
    cause: Literal["", "input", "integrity", "time-out", "ending"] = ""  # What kind of stop it is.
    libraries: Sequence[str] = ()  # The frames of those that made the call, from the program inwards.
    missing: Sequence[str] = ()  # The recording read these files, and they are not here.


class Doubted(_Event, frozen=True):
    """A difference that is reported only if no clearer one follows."""

    stop: Stopped


class Raised(_Event, frozen=True):
    exception: str
    traceback: str
    site: str | None = None
    libraries: Sequence[str] = ()  # These two are as in `Stopped`.
    missing: Sequence[str] = ()


class Edited(_Event, frozen=True):
    edits: Sequence[int]  # The positions of the edits that took hold.


class Ended(_Event, frozen=True):
    part: Literal["label", "result"]
    data: bytes


class Named(_Event, frozen=True):
    app: str


class Identified(_Event, frozen=True):
    identity: Identity


class Drew(_Event, frozen=True):
    """A replay took a call's answer, or with no step a file, from the background."""

    name: str
    step: Step | None = None
    is_set_up: bool = False


class Loosened(_Event, frozen=True):
    """A match that needed a rule for volatile text."""

    step: int | None  # None stands for what the program printed.
    rule: str


INTERLEAVED = "the order in which a library's threads printed"
RACED = "the order in which the tasks and threads of unchanged code printed"


HOUSEKEEPING_DIFFERS = "housekeeping, which differs from that of the recording"


class Uncompared(_Event, frozen=True):
    """Something that a replay did and could not hold against the record."""

    what: str


class Suspended(_Event, frozen=True):
    reason: str


class Continued(_Event, frozen=True):
    """A resume has served the whole record, and acts for real from here on."""


class Exited(_Event, frozen=True):
    code: int | None


Event = (
    Begun
    | Attached
    | Facts
    | Read
    | Streamed
    | Opened
    | Held
    | Arrived
    | Done
    | Missed
    | Noted
    | Stopped
    | Doubted
    | Raised
    | Edited
    | Ended
    | Named
    | Identified
    | Drew
    | Loosened
    | Uncompared
    | Suspended
    | Continued
    | Exited
)

_encode = msgspec.msgpack.Encoder().encode


def refusal(error: TineError, site: str | None = None) -> Stopped:
    """Return the event by which an error inside the program's process reaches the launcher."""
    stopped = Stopped("refused", error.message, site=site, hint=error.hint)
    if isinstance(error, RefusedError):
        return stopped
    return msgspec.structs.replace(stopped, cause="integrity" if isinstance(error, IntegrityError) else "input")


def append_event(journal: Journal, event: Event, durable: bool = False) -> None:
    journal.append(_encode(event), durable)


def condensed(journal: Journal) -> list[bytes]:
    """Return frames that tell the same as the journal's, with all reads in one, and all of each stream in one."""
    others: list[Event] = []
    reads: Reads = defaultdict(list)
    streams: dict[Literal["stdin", "stdout"], list[bytes]] = defaultdict(list)
    for event in events(journal):
        if isinstance(event, Read):
            for queue, values in decode_reads(event.encoded).items():
                reads[queue] += values
        elif isinstance(event, Streamed):
            streams[event.stream][0 if event.from_start else len(streams[event.stream]) :] = [event.data]
        else:
            others.append(event)
    whole = (Streamed(name, b"".join(parts)) for name, parts in streams.items())
    return [*map(_encode, (*others, Read(encode_reads(reads)), *whole))]


def events(journal: Journal) -> Iterator[Event]:
    decoder = msgspec.msgpack.Decoder(Event)
    for frame in journal.frames():
        try:
            yield decoder.decode(frame)
        except ValueError:  # A power cut can leave a tail of zeros.
            return
