"""The results of experiments, for a terminal."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import click

from tine.experiments.acceptance import Acceptance
from tine.experiments.blame import Blame
from tine.experiments.eval import AbTest, Evaluation
from tine.experiments.fuzz import Fuzzing
from tine.experiments.gate import Gate
from tine.experiments.matrix import Cell, Matrix
from tine.experiments.monitor import Check
from tine.experiments.scheduler import Spending
from tine.experiments.statistics import Interval
from tine.experiments.trials import Result, Tally
from tine.history.changes import changes as changes_between
from tine.report import verdicts
from tine.report.text import bold, changes, counted, dim, dollars, labelled, one_line, run_id, value

_COLOURS = {"identical": "green", "same-outcome": "green", "ineligible": "yellow"}
_MAX_EXPLAINED = 3


def share(found: Interval | None, show: Callable[[float], str] = "{:.0%}".format) -> str:
    if found is None:
        return "unknown"
    bounds = "one run only" if found.low is None or found.high is None else f"{show(found.low)} to {show(found.high)}"
    return f"{show(found.value)} ({bounds})"


def detail(result: Result) -> str:
    if result.turns:
        flips = ((n, turn) for n, turn in enumerate(result.turns, 1) if turn.class_ == "outcome-flip")
        return "; ".join(filter(None, [result.reason, *(f"in turn {n}, {detail(turn)}" for n, turn in flips)]))
    step = f"step {result.first_difference}: " if result.first_difference else ""
    if result.class_ == "outcome-flip" and result.score is not None:
        return f"{step}{value(result.expected)} → {value(result.outcome)}"
    return step + result.reason if result.reason else ""


def counts(results: Sequence[Result]) -> str:
    return ", ".join(f"{n} {class_}" for class_, n in Counter(result.class_ for result in results).most_common())


def spending(spent: Spending, verb: str = "spent") -> Iterator[str]:
    reused = f" ({spent.reused} from earlier experiments)" if spent.reused else ""
    calls = f"{counted(spent.model_calls, 'model call')}, {counted(spent.tokens, 'token')}"
    yield labelled(verb, f"{counted(spent.trials, 'trial')}{reused}, {calls}, cost {dollars(spent.cost)}")


def _footer(spent: Spending, judge: str | None, results: Sequence[Result]) -> Iterator[str]:
    for reason, n in Counter(result.reason for result in results if result.score is None).most_common(_MAX_EXPLAINED):
        yield labelled("left out", f"{counted(n, 'trial')}: {one_line(reason, 300)}")
    if any(result.rerun and result.rerun.manifest.imported for result in results):
        yield labelled("note", "of an imported run only one step was rerun, and its decision is the outcome")
    if judge:
        yield labelled("note", f"the outcomes are model-judged, by {one_line(judge)}")
    yield from spending(spent)


def _rows(results: Sequence[Result]) -> Iterator[str]:
    for result in results:
        class_ = click.style(f"{result.class_:<12}", fg=_COLOURS.get(result.class_, "red"))
        rerun = f"  {run_id(result.rerun.id)}" if result.rerun and result.rerun.id != result.run else ""
        yield f"  {class_}  {one_line(result.name)}{rerun}  {dim(one_line(detail(result), 300))}".rstrip()


def _verdict(result: Gate) -> str:
    return f"{bold('passed', 'green') if result.ok else bold('failed', 'red')}: {counts(result.results)}"


def gate(result: Gate) -> Iterator[str]:
    yield from _rows(result.results)
    diverged = [(failure.name, failure.divergence) for failure in result.failures if failure.divergence]
    for name, divergence in diverged[:_MAX_EXPLAINED]:
        yield f"\n{bold(one_line(name))}"
        yield from verdicts.divergence(divergence)
    yield f"\n{_verdict(result)}" if diverged else _verdict(result)
    if diverged:
        yield labelled("next", "`tine eval` shows where the change leads, and `tine accept` records it as intended")


def acceptance(result: Acceptance) -> Iterator[str]:
    yield from _rows(result.results)
    yield f"Replaced {counted(len(result.replaced), 'file')}"
    yield from spending(result.spent)


def evaluation(result: Evaluation) -> Iterator[str]:
    yield from _rows(result.results)
    yield _verdict(result)
    if result.asserted:
        failed = sum(row.outcome is False for row in result.results)
        yield labelled("asserted", f"does not hold in {counted(failed, 'trial')}")
    if result.score:
        yield labelled("score", f"{share(result.score, '{:.2f}'.format)}, over {counted(result.score.n, 'run')}")
    if result.trials > 1 and result.pass_all is not None:
        yield labelled(f"pass^{result.trials}", f"{result.pass_all:.2f}")
    yield from _footer(result.spent, result.judged_by, [r for r in result.results if r.score is not None])


def comparison(result: AbTest) -> Iterator[str]:
    for name, arm in (("A", result.a), ("B", result.b)):
        told = arm.edits["model"] if arm.edits.keys() == {"model"} else value(arm.edits)
        yield f"{bold(name)} {one_line(told, 100)}"
        yield labelled("score", share(arm.score, "{:.2f}".format))
        yield labelled("cost", share(arm.cost, lambda amount: dollars(max(0, amount))))
        yield labelled("latency", share(arm.seconds, lambda seconds: f"{max(0, seconds):.2f} s"))
    yield f"{bold('B against A')}: {result.wins} won, {result.losses} lost, {result.ties} tied"
    yield labelled("score", share(result.differences["score"], "{:+.2f}".format))
    yield labelled("cost", share(result.differences["cost"], "${:+.6f}".format))
    yield labelled("latency", share(result.differences["seconds"], "{:+.2f} s".format))
    told = f"{result.verdict.upper()} is better" if result.verdict in ("a", "b") else result.verdict
    yield bold(told) + ("" if result.p_value is None else f" (p = {result.p_value:.3g}, exact sign test over runs)")
    if result.verdict == "not enough trials":
        yield labelled("hint", "it takes 6 runs to show a difference; more trials of one run count as one")
    yield from _footer(result.spent, result.judged_by, [*result.a.results, *result.b.results])


def _outcome(tally: Tally) -> str:
    return "(no outcome)" if tally.outcome is None else one_line(value(tally.outcome), 100)


def fuzzing(result: Fuzzing) -> Iterator[str]:
    yield f"{len(result.flips)} of {counted(len(result.variants), 'variant')} at step {result.at} flip the outcome"
    yield from (f"  {tally.count:>4}  {share(tally.share):<20}  {_outcome(tally)}" for tally in result.outcomes)
    for (target, mutation), n in Counter((flip.target, flip.mutation) for flip in result.flips).most_common():
        yield labelled("flips", f"{n} by {mutation}, in {one_line(target)}")
    if small := result.shrunk:
        rerun = f" ({run_id(small.result.rerun.id)})" if small.result.rerun else ""
        yield f"{bold('A small change that flips it')}{rerun}: {one_line(value(small.result.outcome), 100)}"
        yield from changes(changes_between(small.target, result.original, small.value), 4)
    yield from _footer(result.spent, result.judged_by, [variant.result for variant in result.variants])


def _levels(cell: Cell) -> str:
    return "  ".join(one_line(f"{name}={value(level)}", 50) for name, level in cell.levels.items()) or "control"


def matrix(result: Matrix) -> Iterator[str]:
    cells = [*result.cells, result.control]
    width = max(len(_levels(cell)) for cell in cells)
    yield dim(f"  {'':<{width}}  {'flipped':<20}  most often")
    yield from (f"  {_levels(c):<{width}}  {share(c.flipped):<20}  {_outcome(c.outcomes[0])}" for c in cells)
    for factor in result.factors:
        told = {True: bold("causal", "red"), False: "within sampling noise", None: bold("not enough trials", "yellow")}
        yield f"{one_line(factor.name)}: {told[factor.causal]} (p = {factor.p_value:.3g})"
    yield from _footer(result.spent, result.judged_by, [r for cell in cells for r in cell.results])


def blame(result: Blame) -> Iterator[str]:
    yield f"{run_id(result.bad)} and {run_id(result.good)} differ in {counted(len(result.candidates), 'observation')}"
    for cause in result.causes:
        doubt = "" if cause.confirmed else f" ({bold('not enough trials', 'yellow')})"
        yield f"{bold(f'step {cause.step}', 'red')}  {one_line(cause.name)}{doubt}"
        if cause.sampling:
            yield labelled("sampling", f"asked again with nothing swapped, the run ends well {share(cause.mended)}")
        else:
            also = f", with step {', '.join(map(str, cause.together))}" if cause.together else ""
            yield labelled("swapped", f"ends well {share(cause.mended)}{also}")
            yield labelled("as it was", f"ends well {share(cause.control)}")
    if not result.causes:
        yield "No swap mends the run: look at the code, the model and `tine diff`."
    yield from _footer(result.spent, result.judged_by, result.results)


def check(result: Check) -> Iterator[str]:
    yield f"{result.time.astimezone():%Y-%m-%d %H:%M}  {counts([r for r in result.results if not r.trial])}"
    for label, alerts in ((bold("alert", "red"), result.alerts), (dim("still"), result.standing)):
        yield from (f"{label}  {one_line(alert.subject)}: {one_line(alert.message, 300)}" for alert in alerts)
    if result.undelivered:
        yield labelled("webhook", f"{result.undelivered}; the next check alerts again")
    yield from spending(result.spent)


# The name of each kind of result, and how it is printed.
KINDS: dict[type, tuple[str, Callable[[Any], Iterator[str]]]] = {
    Gate: ("gate", gate),
    Acceptance: ("accept", acceptance),
    Evaluation: ("eval", evaluation),
    AbTest: ("ab", comparison),
    Fuzzing: ("fuzz", fuzzing),
    Matrix: ("matrix", matrix),
    Blame: ("blame", blame),
    Check: ("monitor", check),
}
