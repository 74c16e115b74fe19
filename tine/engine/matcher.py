"""Decides how each call is answered, in every mode. All such rules live in this file, and it does no I/O.

A run has two phases. In the *prefix*, the program must ask for the recorded steps, and each is kept as it is. In the
*suffix*, it may ask for anything, and each answer makes a new step. The modes differ in where the prefix ends:

- A recording has no prefix.
- The replay of a finished run, and of a cassette, has no suffix.
- A fork's prefix ends at its fork point. The rerun of a run that is no fork ends it at the first difference.
- A resume's prefix is all that the run had finished before it was interrupted.

`Matcher.decide` finds the recorded step that a call matches, works out its phase, and tries the sources in its row of
`POLICY` from left to right. If none answers, the program is stopped.

Content decides a match, and the lane only breaks ties, so renaming a function changes nothing. Order counts too: a
call must come after all that its step came after. Another task may just be slow to ask for those, so the matcher says
to wait once before it calls that a difference.
"""

from collections import Counter, defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum
from itertools import chain
from typing import Any, Literal, NamedTuple

from tine.engine.call import Call, endpoint_of, statement_of
from tine.engine.plan import Plan
from tine.objects.ids import Id
from tine.objects.model import CANCELLED, DECLARED_KINDS, INTERRUPTED, NOT_PERFORMED, Edit, Origin, Step

Mode = Literal["record", "replay", "rerun", "resume", "cassette"]
Phase = Literal["prefix", "suffix"]
Role = Literal[
    "allowed effect", "ready copy", "changed copy", "state", "file", "process", "effect", "model", "read", "any"
]
Keys = Sequence[tuple[Id, range]]  # Each key comes with the step numbers that it may match.

_NO_ANSWERS = (CANCELLED, INTERRUPTED, NOT_PERFORMED)
_MAX_EXAMPLES = 5


class Action(Enum):
    """The decisions that need no details."""

    GO_LIVE = "Really make the call, and record it."
    LOOK_UP = "Answer from the store's cache. If that has nothing, stop with `Matcher.no_answer`."
    SKIP = "Make a new step which says that the effect was not performed."
    SUCCEED = "Make a new step with an empty answer, as if the effect had succeeded."
    IGNORE = "Make no step, and let the call succeed."
    NOT_INSTALLED = "Make no step, and let the call fail as if the program that it starts were not installed."


@dataclass(frozen=True)
class Keep:
    """The call is this recorded step."""

    step: int


@dataclass(frozen=True)
class Reuse:
    """Make a new step with the answer of this recorded one."""

    step: int
    origin: Origin


@dataclass(frozen=True)
class Supply:
    """Make a new step that answers with this value. `edits` are the positions of the edits that gave it."""

    value: Any
    origin: Origin
    edits: Sequence[int] = ()


@dataclass(frozen=True)
class Simulate:
    """Make a new step with a model's answer. The model is shown these recorded steps."""

    examples: Sequence[int]


@dataclass(frozen=True)
class Rehearse:
    """Make the call on a scratch copy of its database, and record that."""

    nearest: int | None = None  # This step's answer stands in if the copy cannot give one.
    replaces: bool = False  # The call takes that step's place.


@dataclass(frozen=True)
class WaitFor:
    """Decide again once `Matcher.is_over` holds or the program has stalled. `seconds` is added to the patience."""

    step: int | None  # The step whose predecessors are awaited, or None for the whole prefix.
    seconds: float = 0


@dataclass(frozen=True)
class Stop:
    """End the program."""

    kind: Literal["mismatch", "out of order", "past the end", "unfinished", "no answer", "no credential", "unknown API"]
    verdict: Literal["diverged", "needs-rerun", "refused"]
    step: int
    nearest: int | None = None  # The recorded step to compare the call with.


Decision = Action | Keep | Reuse | Supply | Simulate | Rehearse | WaitFor | Stop

_OWN_ANSWER = ("edit", "same_request", "stub", "same_effect")  # These make nothing up.

# A call takes the row of its most particular role. A source is a decision, or names a method of `Matcher`.
POLICY: dict[tuple[Mode, Phase, Role], tuple[str | Decision, ...]] = {
    ("record", "suffix", "any"): (Action.GO_LIVE,),
    ("replay", "prefix", "any"): ("keep",),
    ("replay", "suffix", "model"): ("edit", "same_request", Action.LOOK_UP),
    ("replay", "suffix", "read"): ("edit", "same_request", Action.LOOK_UP),
    ("replay", "suffix", "state"): ("edit", "same_request", Supply(None, "cached")),
    ("replay", "suffix", "effect"): (*_OWN_ANSWER, "same_endpoint", Action.SKIP),
    ("rerun", "prefix", "any"): ("keep",),
    ("rerun", "suffix", "model"): ("edit", "check_credential", Action.GO_LIVE),
    ("rerun", "suffix", "read"): ("edit", "same_request", "check_credential", Action.GO_LIVE),
    ("rerun", "suffix", "effect"): (*_OWN_ANSWER, "simulate", "same_endpoint", "no_record", Action.SKIP),
    ("rerun", "suffix", "ready copy"): (*_OWN_ANSWER, "rehearse"),
    ("rerun", "suffix", "changed copy"): ("edit", "rehearse"),
    ("rerun", "suffix", "allowed effect"): ("edit", "check_credential", Action.GO_LIVE),
    ("resume", "prefix", "any"): ("keep",),
    ("resume", "suffix", "any"): ("settled", "check_credential", Action.GO_LIVE),
    ("cassette", "prefix", "any"): ("keep",),
    ("cassette", "prefix", "state"): (Action.IGNORE,),
    ("cassette", "prefix", "file"): (Action.IGNORE,),
    # A test runner's plugins look for git and the like, and do without them.
    ("cassette", "prefix", "process"): (Action.NOT_INSTALLED,),
}


@dataclass
class Query:
    """A call that awaits a decision. The matcher fills in the last four fields, and in the suffix edits the call."""

    call: Call
    lane: str
    keys: Keys
    matched: int | None = None
    position: int = 0  # The number that a new step gets.
    nth: int = 0  # It is this call of its tool in the run.
    waited: WaitFor | None = None


@dataclass(frozen=True)
class Script:
    """What the matcher needs to know of the recorded run, and of the fork that is made from it."""

    ids: Sequence[Id] = ()
    steps: Sequence[Step] = ()
    unfinished: bool = False
    is_blank: bool = False  # Nothing was recorded, as for a case of a dataset.
    fork_point: int | None = None
    edits: Sequence[tuple[Edit, Any]] = ()  # Each comes with its value.
    inherited_edits: int = 0  # This many were in force in the recorded run already.
    partly_read: Collection[int] = ()  # These reads lack the end of their answer.
    signs_in: Collection[int] = ()  # The answers of these have a placeholder for a credential.
    unanswered: Collection[int] = ()  # These steps began and have no result.
    not_models: Collection[str] = ()  # These URLs look like a model's, and answered as something else.
    statements: Mapping[int, bytes] = field(default_factory=dict)  # The SQL of each write to SQLite.


class Progress(NamedTuple):
    """How far a matcher has come. Each set of step numbers is a bit mask in hexadecimal."""

    unused: str
    unclaimed: str
    kept: int
    added: int
    prefix_end: int
    results: list[int]
    tool_calls: dict[str, int]


def _mask(numbers: Iterable[int]) -> str:
    return hex(sum(1 << n for n in numbers))


class StepIndex:
    """The recorded steps, by number from 1, and which of them the program has yet to ask for."""

    def __init__(self, ids: Sequence[Id], steps: Sequence[Step]) -> None:
        self.steps = dict(enumerate(steps, 1))
        self.unused = set(self.steps)
        self._first_unused = 1
        self.by_key: dict[Id, list[int]] = defaultdict(list)
        self._unclaimed: dict[Id, deque[int]] = defaultdict(deque)
        self._unclaimed_in_lane: dict[tuple[Id, str], deque[int]] = defaultdict(deque)
        self._predecessors: dict[int, list[int]] = {}
        numbers = {id_: n for n, id_ in enumerate(ids, 1)}
        latest_in_lane: dict[str, int] = {}
        for n, step in self.steps.items():
            self.by_key[step.key].append(n)
            self._unclaimed[step.key].append(n)
            self._unclaimed_in_lane[step.key, step.lane].append(n)
            parents = [numbers.get(parent, 0) for parent in step.parents]
            self._predecessors[n] = [*parents, latest_in_lane.get(step.lane, 0)]
            latest_in_lane[step.lane] = n

    def candidates(self, keys: Keys) -> Iterator[int]:
        return (n for key, numbers in keys for n in self._unclaimed.get(key, ()) if n in numbers)

    def expects(self, keys: Keys) -> bool:
        """Return whether a call can be one of the steps now, and not only after others of the same lane."""
        return any(
            all(m not in self.unused or self.steps[m].lane != self.steps[n].lane for m in self._predecessors[n])
            for n in self.candidates(keys)
        )

    def claim(self, keys: Keys, lane: str) -> int | None:
        """Take the best step that has one of the keys, so that no other call can match it.

        A step of the call's own lane is best, then one that is ready, and then the earliest.
        """
        own = [(self._unclaimed_in_lane.get((key, lane), ()), numbers) for key, numbers in keys]
        n = self._best(own) or self._best([(self._unclaimed.get(key, ()), numbers) for key, numbers in keys])
        if n:
            step = self.steps[n]
            self._unclaimed[step.key].remove(n)
            self._unclaimed_in_lane[step.key, step.lane].remove(n)
        return n

    def _best(self, queues: Sequence[tuple[Iterable[int], range]]) -> int | None:
        """Each queue is in order, and is read only up to its first step that fits. Requests may repeat without end."""
        for fits in (self.is_ready, bool):
            firsts = [next((n for n in queue if n in numbers and fits(n)), None) for queue, numbers in queues]
            if any(firsts):
                return min(filter(None, firsts))
        return None

    def masks(self) -> tuple[str, str]:
        return _mask(self.unused), _mask(n for numbers in self._unclaimed.values() for n in numbers)

    def keep_only(self, unused: int, unclaimed: int) -> None:
        self.unused = {n for n in self.unused if unused >> n & 1}
        for numbers in (*self._unclaimed.values(), *self._unclaimed_in_lane.values()):
            for n in [n for n in numbers if not unclaimed >> n & 1]:
                numbers.remove(n)

    def is_ready(self, n: int) -> bool:
        """Return whether the program has asked for every step that this one came after."""
        return self.unused.isdisjoint(self._predecessors[n])

    def first_unused(self) -> int:
        while self._first_unused in self.steps and self._first_unused not in self.unused:
            self._first_unused += 1
        return self._first_unused

    def nearest(self, call: Call, lane: str) -> int | None:
        """Return the step that a call which matched nothing was most likely meant to be."""

        def distance(n: int) -> tuple[int, ...]:
            step = self.steps[n]
            return not self.is_ready(n), step.kind != call.kind, step.lane != lane, step.name != call.name, n

        return min(self.unused, key=distance, default=None)


class Matcher:
    """Follows a program through a script. `apply_edits` gives a call as the fork's edits leave it at a step number."""

    def __init__(self, mode: Mode, plan: Plan, script: Script, apply_edits: Callable[[Call, int], Call]) -> None:
        self._mode, self._plan, self._script, self._apply_edits = mode, plan, script, apply_edits
        self.index = StepIndex(script.ids, script.steps)
        self._steps = self.index.steps
        self.take_edits(script.edits)
        # The replay of a fork that edits nothing is a replay of its parent.
        self._has_suffix = mode in ("record", "rerun", "resume") or bool(self._own_edits)
        self.forks_at_first_difference = mode == "rerun" and script.fork_point is None
        self._prefix_end = script.fork_point if script.fork_point and self._has_suffix else len(script.steps) + 1
        self._kept = self._added = 0
        self._tool_calls: Counter[str] = Counter()
        self._cut_off: set[int] = set()
        if mode == "resume":
            self._leave_out_what_was_cut_off()

    def decide(self, query: Query) -> Decision:
        """Say how a call is answered. After a `WaitFor`, ask again with the same query."""
        if query.waited is None:
            query.matched = self.index.claim(query.keys, query.lane)
            if query.matched in self._cut_off:
                self.index.unused.discard(query.matched)
            if query.call.kind in DECLARED_KINDS:
                self._tool_calls[query.call.request.target] += 1
                query.nth = self._tool_calls[query.call.request.target]
        wait = self._wait_for(query)
        if wait and wait != query.waited and not self.is_over(wait):
            query.waited = wait
            return wait
        phase = self._phase(query)
        if phase == "suffix":
            self._enter_suffix(query)
        rows = (POLICY.get((self._mode, phase, role)) for role in self._roles(query.call))
        for source in next(filter(None, rows)):
            decision: Decision | None = getattr(self, f"_{source}")(query) if isinstance(source, str) else source
            if decision:
                return decision
        return self._difference(query)

    def take_edits(self, edits: Sequence[tuple[Edit, Any]]) -> None:
        """No decision within the prefix depends on the edits, so up to its end they may be exchanged."""
        script = self._script = replace(self._script, edits=edits)
        self._own_edits = list(enumerate(edits))[script.inherited_edits :] if script.fork_point else []
        self._results = {k: (edit, value) for k, (edit, value) in self._own_edits if edit.op == "result"}

    def progress(self) -> Progress:
        counts = self._kept, self._added, self._prefix_end
        return Progress(*self.index.masks(), *counts, list(self._results), dict(self._tool_calls))

    def catch_up(self, other: Progress) -> None:
        """Take in the progress that another process has made in the same run."""
        self.index.keep_only(int(other.unused, 16), int(other.unclaimed, 16))
        self._kept, self._added = max(self._kept, other.kept), max(self._added, other.added)
        self._prefix_end = min(self._prefix_end, other.prefix_end)
        self._results = {k: result for k, result in self._results.items() if k in other.results}
        self._tool_calls |= Counter(other.tool_calls)

    def is_over(self, wait: WaitFor) -> bool:
        if wait.step is None:
            return self.prefix_is_served()
        return self.index.is_ready(wait.step) or not self.is_in_prefix(wait.step)

    def expects(self, keys: Keys) -> bool:
        """Return whether a call may be one of the run's own steps. After the fork point its order does not matter."""
        if self._added:
            return any(key in self.index.by_key for key, _ in keys)
        return self.index.expects(keys)

    @property
    def is_past_prefix(self) -> bool:
        return self._added > 0

    def is_in_prefix(self, n: int | None) -> bool:
        return n is not None and n < self._prefix_end and n not in self._cut_off

    def prefix_is_served(self) -> bool:
        return self.index.first_unused() >= self._prefix_end

    def next_step(self) -> int:
        """Return the number of the step that the program is expected to ask for next."""
        return self._kept + self._added + 1 if self._added else self.index.first_unused()

    def no_answer(self, query: Query) -> Stop:
        """Return the stop for a call that the cache could not answer either."""
        nearest = query.matched or self.index.nearest(query.call, query.lane)
        return Stop("no answer", "needs-rerun", query.position, nearest)

    def _leave_out_what_was_cut_off(self) -> None:
        """A resume need not repeat the unanswered steps, nor what the program then did about them in a `finally`."""
        ids: set[Id] = set()
        for n, step in self._steps.items():
            is_unanswered = n in self._script.unanswered
            if is_unanswered or not ids.isdisjoint(step.parents):
                self._cut_off.add(n)
                ids.add(self._script.ids[n - 1])
                # An effect in doubt must be asked for again, or a changed form of it could pass for a new one.
                if not (step.effect and is_unanswered):
                    self.index.unused.discard(n)

    def _wait_for(self, query: Query) -> WaitFor | None:
        if self.is_in_prefix(query.matched):
            return WaitFor(query.matched)
        if not self._has_suffix or self.forks_at_first_difference or self._settled(query):
            return None
        # Nothing goes live while the prefix may yet diverge. In a resume, a lane may need as long as it first did.
        steps = self._script.steps
        is_slow = self._mode == "resume" and not self.prefix_is_served() and len({step.lane for step in steps}) > 1
        return WaitFor(None, (steps[-1].started - steps[0].started) / 1e6 if is_slow else 0)

    def _phase(self, query: Query) -> Phase:
        n = query.matched
        is_ready = n is not None and self.index.is_ready(n)
        if self.forks_at_first_difference:
            if n and is_ready and self.is_in_prefix(n) and self._steps[n].error != INTERRUPTED:
                return "prefix"
            self._prefix_end = 1
            return "suffix"
        if self.is_in_prefix(n) or not self._has_suffix:
            return "prefix"
        # The rest of the prefix may be waiting for this very call, if that is how it went in the recording.
        may_go_ahead = self._settled(query) is not None if self._mode == "resume" else is_ready
        return "suffix" if may_go_ahead or self.prefix_is_served() else "prefix"

    def _enter_suffix(self, query: Query) -> None:
        if self._mode == "resume":
            query.position = query.matched or self.next_step()
            return
        self._added += 1
        query.position = max(self._kept, self._prefix_end - 1) + self._added
        query.call = self._apply_edits(query.call, query.position)
        if query.call.provider and query.call.request.target in self._script.not_models:
            query.call = replace(query.call, effect=True)
        self.index.unused.discard(query.matched or 0)

    def _roles(self, call: Call) -> Iterator[Role]:
        if call.effect and self._plan.allow_effects and call.matches(self._plan.allow_effects) is not None:
            yield "allowed effect"
        if call.copy:
            yield "ready copy" if call.copy == "ready" else "changed copy"
        kinds: tuple[Role, ...] = ("state", "file", "process")
        yield from (kind for kind in kinds if kind == call.kind and not call.boundary)
        yield "effect" if call.effect else "model" if call.kind == "model" else "read"
        yield "any"

    def _difference(self, query: Query) -> Stop:
        is_early = query.matched is not None and query.matched not in self._cut_off
        nearest = self.index.first_unused() if is_early else self.index.nearest(query.call, query.lane)
        n = nearest or len(self._steps) + 1
        if not nearest and self._script.unfinished:
            return Stop("unfinished", "needs-rerun", n)
        is_past_fork = self._script.fork_point is not None and n >= self._script.fork_point
        kind: Any = "out of order" if is_early else "mismatch" if nearest else "past the end"
        return Stop(kind, "needs-rerun" if is_past_fork else "diverged", n, nearest)

    # The sources. Each returns None to leave the call to the next one in its row.

    def _keep(self, query: Query) -> Keep | None:
        n = query.matched
        if not (n and self.is_in_prefix(n) and self.index.is_ready(n)):
            return None
        self.index.unused.discard(n)
        self._kept += 1
        return Keep(n)

    def _edit(self, query: Query) -> Supply | None:
        """Answer with `--tool-result` or `--result`. If the code changed the request, its successor gets the result."""
        call, edits = query.call, self._script.edits
        in_force = [k for k, (edit, _) in enumerate(edits) if edit.op == "tool" and edit.at <= query.position]
        names = (call.request.target, f"{call.request.target}#{query.nth}") if call.kind in DECLARED_KINDS else ()
        of_tool = [k for name in names for k in in_force if edits[k][0].name == name]
        if of_tool and not any(edit.at == query.matched for edit, _ in self._results.values()):
            return Supply(edits[of_tool[-1]][1], "edited", of_tool)
        if not self._results:
            return None
        n = query.matched or self.index.nearest(call, query.lane)
        of_step = [k for k, (edit, _) in self._results.items() if edit.at == n]
        if not (n and of_step and self._steps[n].kind == call.kind):
            return None
        self.index.unused.discard(n)
        values = [self._results.pop(k)[1] for k in of_step]
        return Supply(values[-1], "edited", of_step)

    def _same_request(self, query: Query) -> Reuse | None:
        n = query.matched
        if not n or self._steps[n].key != query.call.key or self._steps[n].failed:
            return None
        # A rerun can fetch the whole of an answer that the recording read only in part.
        if self._mode == "rerun" and n in self._script.partly_read and not query.call.effect:
            return None
        # A sign-in that is declared read-only is made again, since live calls need a real token.
        is_repeatable = n in self._script.signs_in and not (query.call.effect or query.call.lacks_credential)
        if is_repeatable and query.call.matches(self._plan.read_only):
            return None
        return self._reuse(n, query.call)

    def _stub(self, query: Query) -> Supply | None:
        pattern = query.call.matches(self._plan.stubs) if query.call.kind != "file" else None
        return Supply(self._plan.stubs[pattern], "simulated") if pattern else None

    def _same_effect(self, query: Query) -> Reuse | None:
        """Answer as the very same effect was answered, also if that was a refusal or the code now repeats it."""
        call, matched = query.call, [query.matched] if query.matched else []
        repeated = reversed(self.index.by_key.get(call.key, []) if call.kind != "file" else [])
        for n in chain(matched, repeated):
            if self._steps[n].key == call.key and self._steps[n].error not in _NO_ANSWERS:
                return self._reuse(n, call)
        return None

    def _simulate(self, query: Query) -> Simulate | None:
        """A model can stand in for a service or a tool. The answers of a driver have a form that it would miss."""
        call = query.call
        if not self._plan.simulator or call.boundary or call.kind not in ("http", *DECLARED_KINDS):
            return None
        return Simulate(self._alike(query)[:_MAX_EXAMPLES])

    def _rehearse(self, query: Query) -> Rehearse:
        found = self._alike(query)
        n = query.matched if query.matched in found else next(iter(found), None)
        return Rehearse(n, replaces=n == query.matched or n in self.index.unused)

    def _same_endpoint(self, query: Query) -> Reuse | Stop | None:
        call = query.call
        if call.asks_unknown_api:  # The answer to another prompt would pass for the model's answer to this one.
            return Stop("unknown API", "refused", query.position) if self._mode == "rerun" else self.no_answer(query)
        found = self._alike(query)
        return self._reuse(found[0], call) if found else None

    def _no_record(self, query: Query) -> Action | None:
        """With no recording at all, an error at the first effect would keep every case from reaching its outcome."""
        return Action.SUCCEED if self._script.is_blank else None

    def _alike(self, query: Query) -> list[int]:
        """Return the recorded successes at a call's endpoint, whatever ids stand in its path, with the nearest first.

        In SQLite that is the same statement with other values, since a toolkit checks how many rows it changed.
        """
        call, endpoint = query.call, endpoint_of(query.call.name)
        found = [
            (step.name != call.name, n not in self.index.unused, abs(n - query.position), n)
            for n, step in self._steps.items()
            if step.kind == call.kind and not step.failed and endpoint_of(step.name) == endpoint
            if call.kind != "file" or self._script.statements.get(n) == statement_of(call.body)
        ]
        return [n for *_, n in sorted(found)]

    def _reuse(self, n: int, call: Call) -> Reuse:
        if call.effect:
            return Reuse(n, "simulated")
        return Reuse(n, "edited" if self._steps[n].origin == "edited" else "cached")

    def _settled(self, query: Query) -> Supply | Reuse | None:
        """Answer an effect that was cut off and must not be performed again: it has a result, or is given one."""
        n = query.matched
        if n is None or n not in self._cut_off:
            return None
        if n in self._plan.results:
            return Supply(self._plan.results[n], "edited")
        return Reuse(n, "cached") if self._steps[n].effect and n not in self._script.unanswered else None

    def _check_credential(self, query: Query) -> Stop | None:
        return Stop("no credential", "refused", query.position) if query.call.lacks_credential else None
