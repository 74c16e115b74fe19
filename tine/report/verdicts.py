"""The results of `replay`, `rerun` and `diff`, as text for a terminal."""

import json
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

import click

from tine.api import Diff, Replay, Run, Step
from tine.api.results import Check
from tine.report.runs import status, step_line
from tine.report.text import bold, changes, counted, dim, dollars, labelled, one_line, run_id, tokens

if TYPE_CHECKING:
    from tine.engine.divergence import Divergence
    from tine.runtime.debugger.channel import Frame

_OPS = {"same": ("=", None), "changed": ("~", "yellow"), "added": ("+", "green"), "removed": ("-", "red")}


def replay(result: Replay) -> Iterator[str]:
    if result.divergence:
        yield from divergence(result.divergence, result.verdict)
        if result.verdict == "needs-rerun":
            yield labelled("next", "`tine rerun` asks the model for the rest")
    elif result.verdict == "equivalent":
        steps = counted(len(result.steps), "step")
        yield f"{bold('equivalent', 'yellow')}: the code did the same again in {steps}, but for what the notes say"
    else:
        yield f"{bold('exact', 'green')}: the code did the same again, in {counted(len(result.steps), 'step')}"
        yield labelled("root", result.root or "")
    yield from _effects(result.effects)
    yield from notes(result.notes, result.enforcement)


def check(result: Check) -> Iterator[str]:
    colour, does = ("green", "replays") if result.ok else ("red", "does not replay")
    yield f"{bold('check', colour)}: this run {does} in another folder, with another home and no keys"
    if result.replay.refusal:
        yield labelled("refused", one_line(str(result.replay.refusal)))
    else:
        yield from replay(result.replay)
    for name, values in result.proposed.items():
        yield labelled("settings", one_line(f"{name} = {json.dumps(values)}"))
    if result.proposed.keys() - {"volatile"}:
        yield labelled("next", "if that is right for your program, put it in tine.toml and record again")


def divergence(found: "Divergence", verdict: str = "diverged") -> Iterator[str]:
    where = f" at step {found.step}" if found.step else ""
    site = f" ({one_line(found.site)})" if found.site else ""
    yield f"{bold(verdict, 'red')}{where}{site}: {one_line(found.reason)}"
    yield from changes(found.diff, 4)
    yield labelled("cause", found.cause)
    for changed in found.changed:
        detail = f" ({one_line(changed.detail, 200)})" if changed.detail else ""
        yield labelled("changed", f"{changed.what} {one_line(changed.name, 200)}{detail}")
        for line in changed.lines:
            yield click.style(f"    {one_line(line.expandtabs(4), 200)}", fg={"+": "green", "-": "red"}.get(line[0]))
    if found.recent:
        yield labelled("after", ", ".join(f"{n} {one_line(name, 60)}" for n, name in found.recent))
    if found.hint:
        yield labelled("hint", one_line(found.hint))


def frames(found: "Sequence[Frame]") -> Iterator[str]:
    for frame in found:
        yield f"{bold(one_line(frame.function))} at {one_line(frame.file)}:{frame.line}"
        yield from (one_line(f"  {name} = {shown}") for name, shown in frame.variables.items())
    if not found:
        yield "None of the program's own code is running at that step."


def _effects(effects: Sequence[Step]) -> Iterator[str]:
    for step in effects:
        done = bold("performed", "red") if step.origin == "live" else "not performed"
        yield labelled("effect", f"step {step.n}, {one_line(step.name)}: {done}")


def notes(found: Iterable[str], enforcement: str | None = None) -> Iterator[str]:
    if enforcement:
        yield labelled("confined", enforcement)
    yield from (labelled("note", one_line(note)) for note in found)


def rerun(run: Run) -> Iterator[str]:
    receipt = run.receipt
    assert receipt
    counts = {"cached": receipt.cached, "live": receipt.live, "simulated": receipt.simulated, "edited": receipt.edited}
    told = ", ".join(f"{n} {origin}" for origin, n in counts.items() if n or origin in ("cached", "live"))
    yield f"Reran as {run_id(run.id)}: {status(run)}, {told}"
    if receipt.kept:
        span = "1" if receipt.kept == 1 else f"1-{receipt.kept}"
        yield f"{span:>8}  {click.style('cached', fg='cyan')} from {run_id(run.parent or '')}"
    for step in receipt.steps[receipt.kept :]:
        yield f"{step.n:>8}  {step_line(step)}" + ("  live" if step.origin == "live" else "")
    yield from _effects(receipt.effects)
    yield labelled("cost", f"saved {dollars(receipt.saved)}, spent {dollars(receipt.spent)}")
    yield from notes(receipt.notes, receipt.enforcement)


def diff(result: Diff) -> Iterator[str]:
    a, b = result.a, result.b
    if result.same:
        yield f"{run_id(a.id)} and {run_id(b.id)} are {bold('the same', 'green')}: {counted(len(a), 'step')}"
        return
    where = f"from step {result.first_difference}" if result.first_difference else "in how they end"
    yield f"{run_id(a.id)} and {run_id(b.id)} {bold('differ', 'red')} {where}"
    if result.shared:
        yield dim(f"  {counted(result.shared, 'step')} shared")
    for step in result.steps:
        sign, colour = _OPS[step.op]
        numbers = f"{step.a}→{step.b}" if step.a and step.b and step.a != step.b else str(step.a or step.b)
        yield click.style(f"  {sign} {numbers:>5}  {one_line(step.kind):<5}  {one_line(step.name)}", fg=colour)
        yield from changes(step.changes, 11)
    if result.outcome and "forked" not in (a.status, b.status):
        yield bold("  outcome")
        yield from changes(result.outcome, 4)
    totals = ((run.status, tokens(run.usage), dollars(run.cost)) for run in (a, b))
    for label, old, new in zip(("status", "tokens", "cost"), *totals, strict=True):
        yield labelled(label, old if old == new else f"{old} → {new}")
