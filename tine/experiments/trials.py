"""Cases and trials. A case is a run that an experiment is given, and a trial forks it and reruns the fork.

A case that cannot be read or run becomes a row of the result, and stops nothing.
"""

import json
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from msgspec import UNSET

from tine.api import Replay, Repo, RerunError, Run, Step
from tine.errors import AgentError, InputError, RefusedError, TineError
from tine.experiments.scoring import ResultClass, canonical, class_of_ending
from tine.experiments.statistics import Interval, wilson
from tine.history.fork import Edits
from tine.objects.ids import short

if TYPE_CHECKING:
    from tine.engine.divergence import Divergence
    from tine.engine.effect_changes import Difference
    from tine.experiments.scorecard import Direction

Given = Run | str | os.PathLike[str]
Runs: TypeAlias = "Given | Iterable[Given | Case]"
ForkArguments = Mapping[str, Any]  # The keyword arguments of `Run.fork`.
Fork = tuple[int | None, ForkArguments]  # A fork point of None is the first model step.

_BUSY = (429, 503, 529)
_ENDINGS = {
    "label": "the outcome went",
    "exception": "the exception went",
    "exit_code": "the exit code went",
    "result": "the result went",
}
_MAX_SHOWN = 100


@dataclass(frozen=True)
class Case:
    name: str
    run: Run | None
    problem: str = ""
    file: Path | None = None  # It is set only if the file holds no other run.
    turns: Sequence["Case"] = ()  # A session has these, in order, and its `run` is the first.
    wanted: Any = UNSET  # The outcome that a dataset expects. Its `run` is blank.


def cases(runs: Runs, repo: Repo) -> list[Case]:
    found = []
    for given in [runs] if isinstance(runs, Run | str | os.PathLike) else runs:
        if isinstance(given, Case):
            found.append(given)
        elif isinstance(given, Run):
            found.append(Case(short(given.id), given))
        elif os.path.isdir(given):
            files = sorted(file for file in Path(given).rglob("*.tine") if not file.is_dir())
            if not files:
                raise InputError(f"the suite {given} is empty", f"add a run with `tine promote --to {given}`")
            found += [case for file in files for case in _of_file(file, repo)]
        elif os.path.isfile(given):
            found += _of_file(Path(given), repo)
        else:
            found += [Case(str(given), run) for run in repo.runs(given)]
    if not found:
        raise InputError("there is no run to try", "name a suite or a run, or widen --app and --since")
    return found


def distinct(found: Iterable[Case]) -> list[Case]:
    """Drop the repeats, because a run that is given twice is still one sample."""
    first: dict[str, Case] = {}
    for case in found:
        first.setdefault(case.run.id if case.run else case.name, case)
    return list(first.values())


def _of_file(file: Path, repo: Repo) -> list[Case]:
    try:
        runs = repo.runs(file)
    except TineError as error:
        return [Case(str(file), None, str(error))]
    if len(runs) == 1:
        return [Case(str(file), runs[0], file=file)]
    return [Case(f"{file}:{short(run.id)}", run) for run in runs]


def single(run: Given, repo: Repo) -> tuple[Case, Run]:
    found = run if isinstance(run, Run) else repo.get(run)
    return Case(short(run.id) if isinstance(run, Run) else str(run), found), found


@dataclass(frozen=True)
class Trial:
    case: Case
    forks: Sequence[Fork] = ()  # With none, the run goes live at its first difference.
    number: int = 0  # Trials that differ only in this are separate samples.


@dataclass(frozen=True)
class TrialOptions:
    """The arguments that a worker passes to `Run.replay` and `Run.rerun`. They allow no effect."""

    command: Sequence[str] | None = None
    trust: bool = False
    timeout: float | None = 600
    volatile: Sequence[str] = ()
    stubs: Mapping[str, Any] | None = None
    simulate_tools: str | None = None
    read_only: Sequence[str] = ()
    max_cost: float | None = None

    def replay(self, run: Run) -> Replay:
        return run.replay(self.command, trust=self.trust, timeout=self.timeout, volatile=self.volatile_for(run))

    def rerun(self, run: Run) -> Run:
        return run.rerun(**vars(replace(self, volatile=self.volatile_for(run))))

    def volatile_for(self, run: Run) -> Sequence[str]:
        return self.volatile if run.manifest.harness else ()


@dataclass(frozen=True)
class Result:
    """One trial of the run whose id is `run`: its class, its `outcome`, and the `expected` outcome of that run."""

    name: str
    run: str | None
    class_: ResultClass
    reason: str = ""
    trial: int = 0
    rerun: Run | None = None
    outcome: Any = None
    expected: Any = None
    score: float | None = None  # It is None if the trial has no outcome.
    first_difference: int | None = None
    divergence: "Divergence | None" = None
    reused: bool = False  # Whether an earlier experiment paid for it.
    exit_code: int = 0  # The exit code of the error that stopped it.
    turns: Sequence["Result"] = ()  # A session has a result for each turn that was tried. Its own is their worst.
    changes: Sequence["Difference"] = ()  # How its effects and its result differ from the run's.
    direction: "Direction | None" = None  # It is None if nothing says what was wanted.
    made_up: int = 0  # This many of its answers were given to another request, or invented by a model.
    scores: Mapping[str, float] = field(default_factory=dict)  # Each named scorer has one.
    unmet: Sequence[str] = ()  # The assertions that do not hold.
    played: int | None = None  # Once a model has taken the place of the user, it wrote this many messages.
    of_dataset: bool = False  # Nothing was recorded, so `run` is the trial's own.
    afresh: str = ""  # Why it had a new process, where others could have shared the start of theirs.
    _hint: str = field(default="", repr=False)  # The hint of that error, which also ends `reason`.
    _explains: bool = field(default=True, repr=False)  # Whether an improvement is a reason for what else changed.

    @property
    def _is_excused(self) -> bool:
        """Whether an improvement accounts for its class."""
        is_explained = self.class_ == "outcome-flip" or (self.class_ == "new-effect" and self._explains)
        return self.direction == "improved" and is_explained

    @property
    def flipped(self) -> bool:
        """Whether the trial has an outcome, and it is not the expected one."""
        return self.score is not None and canonical(self.outcome) != canonical(self.expected)


@dataclass(frozen=True)
class Tally:
    """How many trials had an outcome. Those that ended in an error have the outcome None."""

    outcome: Any
    count: int
    share: Interval | None


@dataclass(frozen=True)
class TrialOutput:
    """What a worker hands back: a run to score, or else the class of the trial and the reason for it."""

    run: Run | None = None
    class_: ResultClass = "error"
    reason: str = ""
    divergence: "Divergence | None" = None
    exit_code: int = 0
    hint: str = ""
    busy: bool = False  # Whether the provider asked for a pause.
    paid_for: Run | None = None
    expected: Any = None
    outcome: Any = None
    afresh: str = ""

    def unscored(self, name: str, run: Run, number: int = 0) -> Result:
        return Result(
            name,
            run.id,
            self.class_,
            self.reason,
            trial=number,
            rerun=self.paid_for,
            outcome=self.outcome,
            expected=self.expected,
            first_difference=self.divergence.step if self.divergence else None,
            divergence=self.divergence,
            exit_code=self.exit_code,
            afresh=self.afresh,
            _hint=self.hint,
        )


TrialJob = Callable[..., TrialOutput]  # It takes a run, and then arguments that can be pickled.


def other_ending(
    run: Run,
    ending: Mapping[str, tuple[Any, Any]],
    findings: Sequence[str] = (),
    divergence: "Divergence | None" = None,
) -> TrialOutput:
    """Describe a trial that differs from `run` only in these parts of its outcome, each with its old and new value."""
    differing = [(words, *ending[part]) for part, words in _ENDINGS.items() if part in ending]
    told = [f"{words} {_brief(old)} → {_brief(new)}" for words, old, new in differing]
    reason = "; ".join([f"every step matched, and {', '.join(told) or 'what is printed differs'}", *findings])
    _, old, new = differing[0] if differing else ("", None, None)
    class_ = class_of_ending(ending, is_declared=run.outcome.label is not None)
    return TrialOutput(class_=class_, reason=reason, divergence=divergence, expected=old, outcome=new)


def _brief(value: Any) -> str:
    text = json.dumps(value, ensure_ascii=False)
    return text if len(text) <= _MAX_SHOWN else f"{text[:_MAX_SHOWN]}…"


def check_trials(trials: int) -> None:
    if trials < 1:
        raise InputError(f"{trials} trials show nothing", "give 1 or more")


def check_any_ran(results: Sequence[Result]) -> None:
    """Raise the error of the first trial if no trial has an outcome."""
    if all(result.score is None for result in results):
        first = results[0]
        is_usage = first.class_ == "ineligible" and first.exit_code == InputError.exit_code
        message = "no trial could be run: " + first.reason.removesuffix(f" (hint: {first._hint})")
        raise (InputError if is_usage else RefusedError)(message, first._hint or "try one `tine rerun`")


def tallies(results: Sequence[Result]) -> list[Tally]:
    outcomes = {canonical(result.outcome): result.outcome for result in results}
    counts = Counter(canonical(result.outcome) for result in results)
    return [Tally(outcomes[key], n, wilson(n, len(results))) for key, n in counts.most_common()]


def first_model_step(run: Run) -> int:
    if run._record.is_blank:
        return 1
    for step in original_of(run).steps:
        if step.kind == "model":
            return step.n
    raise InputError(f"{run} has no model step", "choose the fork point with --at")


def original_of(run: Run) -> Run:
    """Return the run that a trial is compared with. For a fork that was not rerun yet, that is its parent."""
    return run.related(run.parent) if run.status == "forked" and run.parent else run


def live_calls(run: Run | None) -> list[Step]:
    """A call in an unknown format is no model step, and its cost is unknown all the same."""
    live = [step for step in run.steps if step.origin == "live"] if run and run.parent else []
    return [step for step in live if step.kind == "model" or step.cost is None]


@contextmanager
def forked(run: Run, forks: Sequence[Fork]) -> Iterator[Run]:
    """Fork the run once for each of `forks`. Afterwards they are removed from the log, so that gc may take them."""
    chain = [run.detached()]
    try:
        for at, edits in forks:
            n, last = first_model_step(run) if at is None else at, chain[-1]
            chain.append(last._fork(n, Edits(**edits)) if "earlier_turns" in edits else last.fork(n, **edits))
        yield chain[-1]
    finally:
        if chain[1:]:
            repo = Repo(run.store_path)
            repo._store = run._store  # That has their steps at hand.
            repo.remove(chain[1:])


def perform(run: Run, forks: Sequence[Fork], options: TrialOptions) -> TrialOutput:
    try:
        with forked(run, forks) as fork:
            return _attempt(run, fork, options)
    except TineError as error:
        return _stopped_by(error, ineligible=isinstance(error, InputError | RefusedError))


def _attempt(run: Run, fork: Run, options: TrialOptions) -> TrialOutput:
    try:
        if fork.status != "forked" and not (run._record.is_blank or run.changed()):
            replay = options.replay(run)
            if replay.verdict in ("exact", "equivalent"):
                reason = "; ".join(replay.findings) if replay.verdict == "equivalent" else ""
                return TrialOutput(run, reason=reason, afresh=replay.afresh)
        rerun = _rerun(fork, options)
    except TineError as error:
        return _stopped_by(error, ineligible=isinstance(error, RefusedError))
    afresh = rerun.receipt.afresh if rerun.receipt else ""
    # An agent that fails because its provider did has shown nothing of its own.
    last = next(reversed(live_calls(rerun)), None)
    if last and (last.error not in (None, "cancelled") or (last.status or 0) >= 400):
        told = " ".join(filter(None, [str(last.status or ""), last.error, last.answer.error if last.answer else None]))
        reason = f"the model call at step {last.n} failed: {told}"
        return TrialOutput(reason=reason, busy=last.status in _BUSY, paid_for=rerun, afresh=afresh)
    return TrialOutput(rerun, paid_for=rerun, afresh=afresh)


def _rerun(fork: Run, options: TrialOptions) -> Run:
    """If today's code differs before the fork point, go live from that step."""
    try:
        return options.rerun(fork)
    except RerunError as error:
        if error.run or not (error.divergence and error.divergence.step):
            raise
        return options.rerun(fork.fork(error.divergence.step))


def _stopped_by(error: TineError, *, ineligible: bool) -> TrialOutput:
    return TrialOutput(
        class_="ineligible" if ineligible else "error",
        reason=str(error),
        exit_code=error.exit_code,
        hint=error.hint,
        busy=isinstance(error, AgentError) and error.status in _BUSY,
        paid_for=error.run if isinstance(error, RerunError) else None,
    )
