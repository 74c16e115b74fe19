"""Steps, runs and notes. docs/format.md is their specification. Times are microseconds; no field is a float."""

import re
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal

from msgspec import Meta, field, to_builtins

from tine.objects.codec import Value
from tine.objects.ids import Id

Status = Literal["complete", "failed", "interrupted", "paused", "forked"]
Origin = Literal["live", "cached", "simulated", "edited"]
Time = Annotated[int, Meta(ge=0, lt=2**57)]
Number = Annotated[int, Meta(ge=1)]

DECLARED_KINDS = ("tool", "retrieval", "mcp")  # the steps that are calls of a named tool
# A function that the settings declare a tool, and the parameters that are not compared.
DECLARED_TOOL = re.compile(r"(?!__main__:)(\w+(?:\.\w+)*):(\w+(?:\.\w+)*)(?: ignore=(\w+(?:,\w+)*))?")
CANCELLED = "cancelled"  # the error of a step whose task was cancelled
INTERRUPTED = "interrupted"  # the error of a step that the end of the process cut short
NOT_PERFORMED = "tine.NotPerformed"  # the error of an effect that a dry run could not answer
UNKNOWN_MODEL = "unknown model API"  # the boundary of an HTTP step that looks like a model call, and cannot be read
RESUMED = "resumed"  # the kind of the note that a run gets once it has been continued
# A run that is only background begins in one of these ways. The second is also the kind of the note that carries it.
SET_UP, BACKGROUND = "set-up", "background"
EARLIER = "earlier "  # In that note, this begins the roles of the links to what an earlier request saw.
KEPT = "code "  # This begins the roles of a run's links to the modules and files that it keeps.
EXPERIMENT = "experiment"  # A run that only holds an experiment begins so.
_LASTING = {  # By kind, the effects that a program does once, and whose outcome it keeps.
    "file": re.compile("(pragma|create|alter) "),
    "http": re.compile(r"POST .*(tokens?|auth2?|authenticate|log-?in|sign-?in\w*|session)(\.\w+)?/?$", re.IGNORECASE),
}

# The rules say what counts as a step, what is compared and what is scrubbed. A run is replayed under its own.
FIRST_RULES, CURRENT_RULES = 1, 2


class Billing(Value, frozen=True, repr_omit_defaults=True):
    """What else sets a model call's price. Each count of tokens is a part of those in its `Usage`."""

    cache_write_1h_tokens: int = 0
    input_audio_tokens: int = 0
    cache_audio_read_tokens: int = 0
    output_audio_tokens: int = 0
    output_image_tokens: int = 0
    compaction_tokens: int = 0  # input that the provider read in a pass of its own, to summarise it
    billed_input_tokens: int = 0  # These two are no parts: each is paid for in place of the count in the `Usage`.
    billed_output_tokens: int = 0
    web_searches: int = 0
    storage_searches: int = 0
    service_tier: str = ""  # unless it is the standard one
    speed: str = ""
    unpriced: str = ""  # something billed that these counts do not measure
    pending: str = ""  # the id of a background response, whose usage comes when it is fetched


class _Billed(Value, frozen=True, kw_only=True):
    billing: Billing = Billing()  # It is given by name only, so that a row of counts can be unpacked into a `Usage`.


class Usage(_Billed, frozen=True):
    """A model call's tokens. Input includes cached tokens, and output includes reasoning tokens. None is unknown."""

    input_tokens: int | None = None
    output_tokens: int | None = None
    cache_read_tokens: int | None = None
    cache_write_tokens: int | None = None
    reasoning_tokens: int | None = None


TOKEN_COUNTS = ("input_tokens", "output_tokens", "cache_read_tokens", "cache_write_tokens", "reasoning_tokens")


class ModelCall(Value, frozen=True):
    """What a model step's bodies say, kept in the step so that listing a run reads no body."""

    api: str
    model: str | None = None
    answered_by: str | None = None  # the version that an alias resolved to
    tool_calls: Sequence[str] = ()
    usage: Usage = Usage()


class Source(Value, frozen=True):
    run: Id
    step: Number


class Step(Value, frozen=True):
    kind: str
    name: str
    key: Id  # the hash of the request in canonical form
    request: Id
    input: Id
    response: Id
    output: Id
    lane: str = "main"
    parents: Sequence[Id] = ()
    effect: bool = False
    boundary: str | None = None  # where the kind does not tell it: sqlite3, smtp
    status: int = 0
    error: str | None = None
    site: str | None = None
    started: Time = 0
    duration: Time = 0
    origin: Origin = "live"
    source: Source | None = None  # where a cached or simulated answer came from
    made_up: bool = False  # the answer was given to another request, or a model invented it
    simulator: ModelCall | None = None  # that model; it was paid in this run unless the step has a source
    call: ModelCall | None = None
    links: dict[str, Id] = field(default_factory=dict)

    @property
    def failed(self) -> bool:
        return self.error is not None or self.status >= 400

    def blobs(self) -> Iterator[tuple[str, Id]]:
        yield from (("request", self.request), ("input", self.input))
        yield from (("response", self.response), ("output", self.output))
        yield from sorted(self.links.items())


class Edit(Value, frozen=True):
    op: Literal["result", "tool", "tool-result", "model", "system", "prompt", "set", "earlier-turns"]
    at: Number
    value: Id  # a blob of UTF-8 text
    name: str = ""  # the tool, the field's path, or the prompt that is replaced

    @property
    def flag(self) -> str:
        return "tool-result" if self.op == "tool" else self.op


class Lineage(Value, frozen=True):
    parent: Id
    at: Number
    kept: Sequence[Number] = ()  # the parent's numbers of the steps before `at`, unless they are 1, 2, 3...
    via: Id | None = None  # the fork that was rerun to make this run
    resumed: bool = False  # the parent was continued for real


class Before(Value, frozen=True):
    """A path as it was before the program first changed it."""

    kind: Literal["absent", "file", "folder"]
    size: Annotated[int, Meta(ge=0)] = 0
    content: Id | None = None  # kept only if the program could see it


class Harness(Value, frozen=True):
    """A program that was recorded through the proxy, and its working folder as it was before it ran."""

    folder: str = ""  # the absolute path, which the program may have told the model
    files: dict[str, Id] = field(default_factory=dict)
    executable: Sequence[str] = ()
    links: dict[str, str] = field(default_factory=dict)
    volatile: Sequence[str] = ()  # regular expressions for text in requests that may differ
    prompt: str | None = None


class Declared(Value, frozen=True):
    """The project's settings that change what counts as a step."""

    ignore: Sequence[str] = ()
    tools: Sequence[str] = ()
    read_only_tools: Sequence[str] = ()


class Warm(Value, frozen=True):
    """The long-lived process in which a run began."""

    start_up: Id | None  # the run that holds what the process saw as it started; it need not be present
    began: Time
    earlier: int = 0  # how many requests the process had begun before


class Identity(Value, frozen=True):
    """Whose run it is."""

    session: str | None = None
    user: str | None = None
    tags: dict[str, str] = field(default_factory=dict)

    def __or__(self, later: "Identity | None") -> "Identity":
        later = later or Identity()
        return Identity(later.session or self.session, later.user or self.user, self.tags | later.tags)


class Checkout(Value, frozen=True):
    """The state of git's working tree when the program started."""

    commit: str
    dirty: bool | None  # None if git did not say
    folder: str = "."  # the working folder, from the top of the tree


class Layout(Value, frozen=True):
    """Where the program's parts lay, so that they can be put together again."""

    imports: Sequence[str] = ()  # the folders from which it imported its own modules
    folder: str = ""  # the working folder in full, if a part is named in full
    home: str = ""


class Manifest(Value, frozen=True):
    command: Sequence[str] = ()
    launch: Sequence[str] = ()  # what a replay runs; empty if no Python program was seen
    begins: str = ""  # where in it the run begins: at its start, at "record N", at the "entry" or at "agent NAME"
    arguments: Id | None = None  # of the entry
    folder: str = "."
    stdin: Id | None = None
    stdin_ended: bool = False
    terminals: Sequence[str] = ()
    variables: dict[str, str | None] = field(default_factory=dict)
    dotenv: dict[str, str] = field(default_factory=dict)  # variables that python-dotenv loaded
    code: dict[str, Id] = field(default_factory=dict)
    files: dict[str, Id] = field(default_factory=dict)
    checkout: Checkout | None = None
    layout: Layout | None = None
    before: dict[str, Before] = field(default_factory=dict)
    carried: dict[str, Id] = field(default_factory=dict)  # what stands in for a file that a replay's machine lacks
    made: dict[str, Id] = field(default_factory=dict)  # "N path": what was read after N child processes and tools
    found: dict[str, Before] = field(default_factory=dict)  # "N path": what was there then, and was only looked at
    native: dict[str, bool] = field(default_factory=dict)  # what native code changed, and whether it is kept as it was
    appended: dict[str, int] = field(default_factory=dict)  # bytes by file, those of files still open included
    unsettled: dict[str, bool] = field(default_factory=dict)  # what a tool left for later, which a resume cannot redo
    housekeeping: dict[str, str] = field(default_factory=dict)  # what was seen and is no step, and why
    looked_up: dict[str, Id] = field(default_factory=dict)  # what housekeeping queries gave, by their hash
    declared: Declared | None = None
    surroundings: dict[str, str] = field(default_factory=dict)  # by value, which of the machine's it is
    python: str = ""
    packages: dict[str, str] = field(default_factory=dict)
    plugins: Sequence[str] = ()  # Other packages' plugins that were in force. A replay uses no others.
    rules: Number = FIRST_RULES
    hash_seed: int | None = None
    timezone: str = ""
    read_only: Sequence[str] = ()
    secrets: Sequence[str] = ()  # variables that the user declared secret
    redact: Sequence[str] = ()  # the rules by which personal data was replaced
    redacted: dict[str, int] = field(default_factory=dict)  # by kind, the highest number of a placeholder
    harness: Harness | None = None
    warm: Warm | None = None
    imported: str = ""  # the format that the run was read from, such as "vcr"; such a run has no program


class Gap(Value, frozen=True):
    """Something that the program did and tine did not capture."""

    boundary: str
    detail: str
    remedy: str
    site: str | None = None
    needs_world: bool = False
    hides_changes: bool = False  # Changed code could pass unnoticed here, so no replay is exact.
    function: str | None = None  # Declaring this function of a library a tool would close the gap.


class Outcome(Value, frozen=True):
    exit_code: int | None = None
    stdout: Id | None = None
    exception: Id | None = None  # "Type: message"
    traceback: Id | None = None
    label: Id | None = None  # what the program declared its outcome to be, as JSON
    result: Id | None = None  # what the entry returned, as JSON


class ExperimentRecord(Value, frozen=True):
    """What an experiment quotes. It goes when one of these runs loses a payload, or one of these owners is erased."""

    kind: str
    runs: dict[Id, list[Id]] = field(default_factory=dict)  # each with the erasure notes that it had already
    owners: dict[Id, Time] = field(default_factory=dict)  # each session and user, with the time of their first run


class RunRecord(Value, frozen=True):
    status: Status
    created: Time
    manifest: Manifest
    steps: Sequence[Annotated[str, Meta(min_length=64, max_length=64)]] = ()
    order: Id | None = None  # which step each head, chunk and end belonged to; absent if none overlapped
    reads: Id | None = None
    outcome: Outcome = Outcome()
    root: Id | None = None
    gaps: Sequence[Gap] = ()
    app: str | None = None
    lineage: Lineage | None = None
    edits: Sequence[Edit] = ()
    links: dict[str, Id] = field(default_factory=dict)
    identity: Identity | None = None
    experiment: ExperimentRecord | None = None

    def __post_init__(self) -> None:
        """Check all ids at once, since matching each to the pattern would be nine tenths of reading a long run."""
        if "".join(self.steps).encode().translate(None, b"0123456789abcdef"):
            raise ValueError("a step's id is not lower-case hex")

    @property
    def base(self) -> Id | None:
        """Return the parent of a fork that is not rerun yet, whose steps it needs. Any other run has none."""
        return self.lineage.parent if self.lineage and self.status == "forked" else None

    @property
    def is_blank(self) -> bool:
        """Whether it only says how to start a program, as a case of a dataset does. Nothing was recorded."""
        return self.status == "interrupted" and self.root is None and not self.steps

    @property
    def kept_code(self) -> dict[str, Id]:
        """Return the blob of each module and file that it keeps, by its name in the manifest."""
        return {role.removeprefix(KEPT): id_ for role, id_ in self.links.items() if role.startswith(KEPT)}

    @property
    def unfinished(self) -> bool:
        return self.status in ("interrupted", "paused")

    def blobs(self) -> Iterator[tuple[str, Id]]:
        named = [(role, getattr(self.manifest, role)) for role in ("stdin", "arguments")]
        named += [("order", self.order), ("reads", self.reads)]
        ending = ("stdout", "exception", "traceback", "label", "result")
        named += [(role, getattr(self.outcome, role)) for role in ending]
        named += [(f"earlier {path}", before.content) for path, before in sorted(self.manifest.before.items())]
        named += [(f"made {path}", id_) for path, id_ in sorted(self.manifest.made.items())]
        named += [(f"carried {path}", id_) for path, id_ in sorted(self.manifest.carried.items())]
        named += [(f"look-up {key}", id_) for key, id_ in sorted(self.manifest.looked_up.items())]
        harness = self.manifest.harness or Harness()
        named += [(f"folder {path}", id_) for path, id_ in sorted(harness.files.items())]
        named += [(f"{edit.op} edit", edit.value) for edit in self.edits]
        named += sorted(self.links.items())
        return ((role, id_) for role, id_ in named if id_)


class Note(Value, frozen=True):
    """A later statement about a run. It leaves the run's id alone."""

    run: Id
    kind: str
    created: Time
    body: dict[str, Any] = field(default_factory=dict)
    links: dict[str, Id] = field(default_factory=dict)

    def blobs(self) -> Iterator[tuple[str, Id]]:
        yield from sorted(self.links.items())


def may_be_remembered(kind: str, name: str, effect: bool) -> bool:
    """Return whether a program could keep this call's answer from one request to the next, and not ask again."""
    return bool(kind in _LASTING and _LASTING[kind].match(name)) if effect else kind not in ("model", "state")


def is_lasting(step: Step) -> bool:
    """As `may_be_remembered`. A failure is not, except of a migration that had been made before."""
    is_settled = step.error is None or (step.kind == "file" and step.effect)
    return is_settled and may_be_remembered(step.kind, step.name, step.effect)


def usage_fields(usage: Usage) -> dict[str, Any]:
    """Return a usage as JSON has it: every count of tokens, and `billing` if it holds anything."""
    return dict.fromkeys(TOKEN_COUNTS) | dict(to_builtins(usage))


def total_usage(steps: Sequence[Step]) -> Usage:
    """A total of input or output is unknown if any call that was answered left it out."""
    usages = [step.call.usage for step in steps if step.call and (0 < step.status < 400 or step.call.usage != Usage())]
    usages += [Usage() for step in steps if step.boundary == UNKNOWN_MODEL and 0 < step.status < 400]
    inputs, outputs, *details = ([getattr(usage, name) for usage in usages] for name in TOKEN_COUNTS)
    totals = [None if None in column else sum(column) for column in (inputs, outputs)]
    totals += [sum(filter(None, column)) if set(column) - {None} else None for column in details]
    return Usage(*totals)
