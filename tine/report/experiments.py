"""The results of experiments, for a terminal."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from statistics import fmean
from typing import Any

import click

from tine.experiments.acceptance import Acceptance
from tine.experiments.blame import Blame
from tine.experiments.budget import Spending
from tine.experiments.eval import AbTest, Evaluation
from tine.experiments.fuzz import Fuzzing
from tine.experiments.gate import Gate
from tine.experiments.matrix import Cell, Matrix
from tine.experiments.monitor import Check
from tine.experiments.statistics import Interval
from tine.experiments.trials import Result, Tally
from tine.history.changes import changes as changes_between
from tine.report import rows, verdicts
from tine.report.acceptance import updates
from tine.report.rows import counts, detail
from tine.report.text import bold, changes, counted, dim, dollars, labelled, one_line, run_id, set_apart, value

_COLOURS = {"identical": "green", "same-outcome": "green", "ineligible": "yellow"}
_MAX_EXPLAINED = 3
_MAX_NOTES = 10


def share(found: Interval | None, show: Callable[[float], str] = "{:.0%}".format) -> str:
    if found is None:
        return "unknown"
    bounds = "one run only" if found.low is None or found.high is None else f"{show(found.low)} to {show(found.high)}"
    return f"{show(found.value)} ({bounds})"


def spending(spent: Spending, verb: str = "spent") -> Iterator[str]:
    reused = f" ({spent.reused} from earlier experiments)" if spent.reused else ""
    calls = f"{counted(spent.model_calls, 'model call')}, {counted(spent.tokens, 'token')}"
    yield labelled(verb, f"{counted(spent.trials, 'trial')}{reused}, {calls}, cost {dollars(spent.cost)}")


def _footer(spent: Spending, judge: str | None, results: Sequence[Result], user: str | None = None) -> Iterator[str]:
    for reason, n in Counter(result.reason for result in results if result.score is None).most_common(_MAX_EXPLAINED):
        yield labelled("left out", f"{counted(n, 'trial')}: {one_line(reason, 300)}")
    if any(result.rerun and result.rerun.manifest.imported for result in results):
        yield labelled("note", "of an imported run only one step was rerun, and its decision is the outcome")
    yield from (labelled("note", note) for note in _by_models(judge, user))
    yield from _afresh(results)
    yield from spending(spent)


def _afresh(results: Sequence[Result]) -> Iterator[str]:
    """Say why trials each had a new process, which is slower than a copy of one."""
    turns = [turn for result in results for turn in result.turns or [result]]
    for why, n in Counter(turn.afresh for turn in turns if turn.afresh).most_common(_MAX_EXPLAINED):
        yield labelled("afresh", f"{n} of {len(turns)} ran in a new process: {one_line(why, 300)}")


def _by_models(judge: str | None, user: str | None) -> Iterator[str]:
    if judge:
        yield f"the outcomes are model-judged, by {one_line(judge)}"
    if user:
        yield f"where the agent's answer changed, the user is a model, {one_line(user)}"


def _by_simulator(model: str | None) -> list[str]:
    return [f"changed effects are answered by a model, {one_line(model)}"] if model else []


def notes(result: Result) -> list[str]:
    return [*rows.notes(_as_json(result))]


def caveats(results: Sequence[Result]) -> str:
    return rows.caveats([*map(_as_json, results)])


def _as_json(result: Result) -> dict[str, Any]:
    return vars(result) | {"changes": [*map(vars, result.changes)]}


def _rows(results: Sequence[Result], failures: Sequence[Result] | None = None) -> Iterator[str]:
    failed = {*map(id, failures or ())}
    for result in results:
        colour = "red" if id(result) in failed else "green" if result.direction == "improved" else None
        class_ = click.style(f"{result.class_:<12}", fg=colour or _COLOURS.get(result.class_, "red"))
        rerun = (
            f"  {run_id(result.rerun.id)}"
            if result.rerun and (result.of_dataset or result.rerun.id != result.run)
            else ""
        )
        direction = f"  {result.direction}" if result.direction in ("improved", "regressed") else ""
        yield f"  {class_}  {one_line(result.name)}{rerun}{direction}  {dim(one_line(detail(result), 300))}".rstrip()
        told = notes(result)
        yield from (f"      {note}" for note in told[:_MAX_NOTES])
        if told[_MAX_NOTES:]:
            yield dim(f"      and {len(told) - _MAX_NOTES} more, which --json lists")


def summary(result: Gate) -> Iterator[tuple[str, str]]:
    """Yield the lines that follow the verdict, each with its label."""
    results = result.results
    if told := rows.directions(results):
        yield "direction", told
    if changed := sum(any(not change.may_vary for change in row.changes) for row in results):
        strict = "--may-vary FIELD lets one differ" if result.strict else "--strict fails on these"
        yield "changed", f"effects or results in {changed} of {len(results)}; {strict}"
    if resting := [row for row in results if row.made_up]:
        others = [row for row in results if not row.made_up]
        yield "made up", f"answers in {len(resting)} of {len(results)}: {counts(resting)}{_mean(resting)}"
        if others:
            yield "the rest", f"{counts(others)}{_mean(others)}"
    if isinstance(result, Evaluation):
        if result.asserted:
            yield "asserted", f"does not hold in {counted(sum(bool(row.unmet) for row in results), 'trial')}"
        if result.score:
            yield "score", f"{share(result.score, '{:.2f}'.format)}, over {counted(result.score.n, 'run')}"
        yield from _named(result.scores)
        if result.trials > 1 and result.pass_all is not None:
            yield f"pass^{result.trials}", f"{result.pass_all:.2f}"
        yield from (("note", note) for note in _by_models(result.judged_by, result.user_played_by))
        yield from (("note", note) for note in _by_simulator(result.tools_played_by))


def _named(scores: Mapping[str, Interval | None]) -> Iterator[tuple[str, str]]:
    return (("", f"{one_line(name, 100)}: {share(found, '{:.2f}'.format)}") for name, found in scores.items())


def _mean(results: Sequence[Result]) -> str:
    scores = [result.score for result in results if result.score is not None]
    return f"; score {fmean(scores):.2f}" if scores else ""


def _verdict(result: Gate) -> Iterator[str]:
    doubts = caveats(result.results)
    word = bold(f"passed{doubts}", "yellow" if doubts else "green") if result.ok else bold("failed", "red")
    yield f"{word}: {counts(result.results)}"
    yield from (labelled(*line) for line in summary(result))
    yield from _afresh(result.results)


def gate(result: Gate) -> Iterator[str]:
    yield from _rows(result.results, result.failures)
    causes = rows.by_cause([failure for failure in result.failures if failure.divergence])
    for first, *others in causes[:_MAX_EXPLAINED]:
        assert first.divergence
        yield f"\n{bold(one_line(first.name))}" + (f", and {len(others)} more in the same way" if others else "")
        yield from verdicts.divergence(first.divergence)
    yield from [""] if causes else []
    yield from _verdict(result)
    if causes:
        yield labelled("next", "`tine eval` shows where the change leads, and `tine accept` records it as intended")


def acceptance(result: Acceptance) -> Iterator[str]:
    yield from _rows(result.results)
    yield from updates(result)
    yield from spending(result.spent)


def evaluation(result: Evaluation) -> Iterator[str]:
    yield from _rows(result.results, result.failures)
    yield from _verdict(result)
    yield from _footer(result.spent, None, [r for r in result.results if r.score is not None])


def comparison(result: AbTest) -> Iterator[str]:
    for name, arm, other in (("A", result.a, result.b), ("B", result.b, result.a)):
        yield f"{bold(name)} {rows.side(arm.edits, other.edits, 90)}"
        yield from _rows([row for row in arm.results if notes(row) or row.direction in ("improved", "regressed")])
        yield labelled("score", share(arm.score, "{:.2f}".format) + caveats(arm.results))
        yield from (labelled(*line) for line in _named(arm.scores))
        live, whole = (share(cost, lambda amount: dollars(max(0, amount))) for cost in (arm.cost, arm.whole_cost))
        yield labelled("cost", live if live == whole else f"{live} from the fork on, {whole} for a whole run")
        yield labelled("latency", share(arm.seconds, lambda seconds: f"{max(0, seconds):.2f} s"))
    yield f"{bold('B against A')}: {result.wins} won, {result.losses} lost, {result.ties} tied"
    yield labelled("score", share(result.differences["score"], "{:+.2f}".format))
    yield labelled("cost", share(result.differences["cost"], _signed_dollars))
    yield labelled("latency", share(result.differences["seconds"], "{:+.2f} s".format))
    told = f"{result.verdict.upper()} is better" if result.verdict in ("a", "b") else result.verdict
    yield bold(told) + ("" if result.p_value is None else f" (p = {result.p_value:.3g}, exact sign test over runs)")
    if result.verdict == "not enough trials":
        yield labelled("hint", "it takes 6 runs to show a difference; more trials of one run count as one")
    yield from (labelled("note", note) for note in _by_simulator(result.tools_played_by))
    yield from _footer(result.spent, result.judged_by, [*result.a.results, *result.b.results], result.user_played_by)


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


def _signed_dollars(amount: float) -> str:
    return f"{'-' if amount < 0 else '+'}{dollars(abs(amount))}"


def _levels(cell: Cell, result: Matrix) -> str:
    levels = {name: [other.levels[name] for other in result.cells] for name in cell.levels}
    told = (f"{one_line(name)}={set_apart(level, levels[name], 42)}" for name, level in cell.levels.items())
    return "  ".join(told) or "control"


def matrix(result: Matrix) -> Iterator[str]:
    cells = [*result.cells, result.control]
    width = max(len(_levels(cell, result)) for cell in cells)
    yield dim(f"  {'':<{width}}  {'flipped':<20}  most often")
    yield from (f"  {_levels(c, result):<{width}}  {share(c.flipped):<20}  {_outcome(c.outcomes[0])}" for c in cells)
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
