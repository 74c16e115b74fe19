"""What a run, a replay and a rerun report."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

from tine.api.step import Step, total_cost
from tine.errors import TineError
from tine.history.contents import readable_outcome
from tine.objects.model import Gap, RunRecord
from tine.objects.reads import decode_reads
from tine.store.source import ObjectSource

if TYPE_CHECKING:
    from tine.engine.divergence import Divergence

State = Literal["captured", "unused", "gap"]

_CALLS = (
    *("model", "http", "mcp", "tool", "retrieval", "state", "file", "sqlite3", "process"),
    *("smtp", "postgres", "redis", "grpc", "websocket"),
)
_READS = {"clock": ("clock", "date", "timer"), "random": ("random", "seed"), "uuid": ("uuid",)}
_ONLY_GAPS = ("socket", "native", "secrets")


@dataclass(frozen=True)
class Edit:
    """One edit of a fork, in force from step `at` on. `op` is its flag, and `name` is the tool or the field."""

    op: str
    at: int
    name: str
    value: Any


@dataclass(frozen=True)
class Outcome:
    """How a program ended."""

    exit_code: int | None  # It is negative for a signal, and None if the end was not seen.
    stdout: str
    exception: str | None
    traceback: str | None
    label: Any  # What `tine.outcome` was given, as JSON.
    result: Any  # What the entry returned, as JSON.


@dataclass(frozen=True)
class Coverage:
    """What a run captured at each boundary. `source` is the format that an imported run was read from."""

    gaps: Sequence[Gap]
    boundaries: dict[str, State]
    source: str | None = None
    housekeeping: Mapping[str, str] = field(default_factory=dict)  # What was seen and is not compared, and why.

    @property
    def complete(self) -> bool:
        """Whether the run has no gap."""
        return not self.gaps


@dataclass(frozen=True)
class Replay:
    """The result of `Run.replay`: its verdict, the steps that were served, and any divergence or refusal."""

    verdict: Literal["exact", "equivalent", "diverged", "needs-rerun", "refused"]
    root: str | None  # It is computed from this execution.
    steps: Sequence[Step]
    divergence: "Divergence | None"
    refusal: TineError | None
    enforcement: str | None
    notes: Sequence[str]
    run: str = ""  # The id of the run that was replayed.
    code: Mapping[str, str] = field(default_factory=dict)  # The hash of each module that ran, by its path.
    findings: Sequence[str] = ()  # The notes, without those that any replay of the run would have.
    commit: str | None = None  # The commit from which `code=` took files, if it did.
    afresh: str = ""  # In an experiment, why it could not start from a copy of another's process.

    @property
    def effects(self) -> list[Step]:
        """The effects that the program asked for. None of them was performed."""
        return [step for step in self.steps if step.effect]


@dataclass(frozen=True)
class Check:
    """The result of `Run.check`: a replay as CI would make it, and the settings that would help it."""

    replay: Replay
    proposed: Mapping[str, Sequence[str]]

    @property
    def verdict(self) -> str:
        return self.replay.verdict

    @property
    def ok(self) -> bool:
        return self.verdict in ("exact", "equivalent")


@dataclass(frozen=True)
class Receipt:
    """Where the answers of a rerun came from. Its first `kept` steps are shared with its parent.

    Only the handle that `rerun` or `resume` returned knows `enforcement` and `notes`. `afresh` says why a rerun in a
    `warm` block could not start from a copy of a process.
    """

    steps: Sequence[Step]
    kept: int
    enforcement: str | None = None
    notes: Sequence[str] = ()
    afresh: str = ""

    @property
    def cached(self) -> int:
        """The number of steps that were served from a record, including the kept ones."""
        return self.kept + self._count("cached")

    @property
    def live(self) -> int:
        """The number of steps that really ran."""
        return self._count("live")

    @property
    def simulated(self) -> int:
        """The number of steps that a stub answered."""
        return self._count("simulated")

    @property
    def edited(self) -> int:
        """The number of steps that an edit answered."""
        return self._count("edited")

    @property
    def effects(self) -> list[Step]:
        """The effects that the program asked for. This rerun performed only those whose origin is "live"."""
        return [step for step in self.steps if step.effect]

    @property
    def saved(self) -> float | None:
        """The US dollars that the cached steps once cost, or None if a price is unknown."""
        return total_cost(step for step in self.steps if step.origin == "cached")

    @property
    def spent(self) -> float | None:
        """The US dollars that the live steps and a simulator cost, or None if a price is unknown."""
        return total_cost(step for step in self.steps if step._is_paid_here)

    def _count(self, origin: str) -> int:
        return sum(step.origin == origin for step in self.steps[self.kept :])


class RerunError(TineError):
    """A rerun stopped early, because it diverged before the fork point or could not go on.

    `run` is a `Run` of the steps that it paid for, or None.
    """

    # Stored runs name this class by its module, so it cannot move to where `Run` is defined.
    def __init__(self, message: str, hint: str, divergence: "Divergence | None" = None, run: Any = None) -> None:
        super().__init__(message, hint)
        self.divergence, self.run = divergence, run
        self.exit_code = 1 if divergence else 4


def read_edits(objects: ObjectSource, run: RunRecord) -> list[Edit]:
    return [Edit(edit.flag, edit.at, edit.name, objects.edit_value(edit)) for edit in run.edits]


def read_outcome(objects: ObjectSource, run: RunRecord) -> Outcome:
    return Outcome(**readable_outcome(run.outcome, objects.blob), traceback=objects.text(run.outcome.traceback) or None)


def read_coverage(objects: ObjectSource, run: RunRecord, steps: Sequence[Step]) -> Coverage:
    reads = decode_reads(objects.blob(run.reads))
    used = {step._record.boundary or step.kind for step in steps}
    # No boundary of an import or a harness is called unused, because neither a file nor the proxy shows everything.
    if source := run.manifest.imported:
        return Coverage(run.gaps, {**dict.fromkeys(sorted(used), "captured"), "import": "gap"}, source)
    if run.manifest.harness:
        seen: dict[str, State] = {**dict.fromkeys(sorted(used), "captured"), "harness": "gap"}
        return Coverage(run.gaps, seen, housekeeping=run.manifest.housekeeping)
    used |= {name for name, kinds in _READS.items() if any(kind.startswith(kinds) for _, _, kind in reads)}
    inputs = {"variables": run.manifest.variables, "stdin": run.manifest.stdin, "stdout": run.outcome.stdout}
    used |= {name for name, value in inputs.items() if value}
    states: dict[str, State] = {
        name: "captured" if name in used else "unused" for name in (*_CALLS, *_READS, *inputs, *_ONLY_GAPS)
    }
    states.update((gap.boundary, "gap") for gap in run.gaps)
    return Coverage(run.gaps, states, housekeeping=run.manifest.housekeeping)
