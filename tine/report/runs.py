"""Runs and steps as text for a terminal, as `log` and `show` print them."""

import json
import shlex
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import datetime
from typing import TYPE_CHECKING

import click

from tine.api import Run, Step
from tine.api.bodies import failure_text, is_binary
from tine.api.step import total_cost
from tine.history.contents import Contents, plain_json
from tine.providers.base import ToolCall, beside_text
from tine.providers.prices import INSTALL_HINT, prices_installed
from tine.report.text import bold, counted, dim, dollars, indented, labelled, one_line, run_id, tokens, value
from tine.store.store import RefMove

if TYPE_CHECKING:
    from tine.api.stats import Group

_MAX_LANES = 8
_STATUS_COLOURS = {"complete": "green", "failed": "red", "interrupted": "red", "forked": "cyan"}


def status(run: Run) -> str:
    return click.style(run.status, fg=_STATUS_COLOURS.get(run.status))


def edits(run: Run, width: int = 40) -> str:
    def flag(op: str, name: str, given: object) -> str:
        return f"--{op} " + one_line(f"{name}={value(given)}" if op in ("set", "tool-result") else value(given), width)

    return " ".join(
        flag(e.op, e.name, e.value) + ("" if e.at == run.forked_at else f" (from {e.at})") for e in run.edits
    )


def _command(run: Run) -> str:
    return f"(imported from {run.manifest.imported})" if run.manifest.imported else shlex.join(run.manifest.command)


def _lineage(run: Run) -> str:
    verb = "fork" if run.status == "forked" else "resume" if run.resumed else "rerun"
    return f"{verb} of {run_id(run.parent or '')} at step {run.forked_at} {edits(run)}".rstrip()


def log(runs: Sequence[Run], refs: Mapping[str, str], graph: bool) -> Iterator[str]:
    names: dict[str, list[str]] = defaultdict(list)
    for name, id_ in refs.items():
        names[id_].append(name)

    def line(run: Run) -> str:
        what = _lineage(run) if run.parent else one_line(run.title or _command(run), 60)
        labels = bold(f" ({', '.join(names[run.id])})", "cyan") if run.id in names else ""
        whose = " ".join(one_line(name, 24) for name in (run.app, run.user, run.session) if name)
        app = f"[{whose}] " if whose else ""
        when = dim(f"{run.created.astimezone():%Y-%m-%d %H:%M}")
        return f"{run_id(run.id)}{labels}  {when}  {status(run)}  {counted(len(run), 'step')}  {app}{what}"

    if not runs:
        yield "No runs. Record one with: tine record -- python agent.py"
    yield from _graph(runs, line) if graph else map(line, runs)


def _graph(runs: Sequence[Run], line: Callable[[Run], str]) -> Iterator[str]:
    listed = {run.id for run in runs}
    children: dict[str | None, list[Run]] = defaultdict(list)
    for run in reversed(runs):
        children[next((id_ for id_ in (run.rerun_of, run.parent) if id_ in listed), None)].append(run)
    pending = [(run, "", "") for run in children[None]]
    while pending:
        run, branch, stem = pending.pop()
        yield dim(branch) + line(run)
        for n, child in enumerate(reversed(children[run.id])):
            pending.append((child, stem + ("├─ " if n else "└─ "), stem + ("│  " if n else "   ")))


def reflog(moves: Sequence[RefMove]) -> Iterator[str]:
    for move in moves:
        when = dim(f"{datetime.fromtimestamp(move.time / 1e6):%Y-%m-%d %H:%M}")
        yield f"{run_id(move.new)}  {when}  {one_line(move.ref)}: {one_line(move.reason)}"


def summary(run: Run) -> Iterator[str]:
    """Yield what `record` prints when the program has ended."""
    calls, effects = sum(step.kind == "model" for step in run.steps), sum(step.effect for step in run.steps)
    counts = f"{counted(len(run), 'step')} ({counted(calls, 'model call')}, {counted(effects, 'effect')})"
    yield f"Recorded {run_id(run.id)}: {status(run)}, {counts}" + (f", {tokens(run.usage)}" if calls else "")
    if not len(run):
        yield bold("Nothing was captured", "red") + ": the program made no call and wrote no file that tine could see."
    if run.status == "paused":
        yield labelled("paused", one_line((run.outcome.exception or "").removeprefix("paused: ")))
    yield from gaps(run)


def forked(run: Run) -> Iterator[str]:
    yield f"Made {run_id(run.id)}: {_lineage(run)}"
    serves = f"serves {counted(len(run), 'step')} from the record, and goes on live"
    yield labelled("next", f"`tine rerun` {'asks for that one decision again' if run.manifest.imported else serves}")


def gaps(run: Run) -> Iterator[str]:
    for state in ("captured", "unused"):
        if names := [name for name, found in run.coverage.boundaries.items() if found == state]:
            yield labelled(state, ", ".join(names) if state == "captured" else dim(", ".join(names)))
    for what, why in run.coverage.housekeeping.items():
        yield labelled("left out", f"{one_line(what)} ({one_line(why)})")
    for what in run.background:
        yield labelled("background", one_line(what))
    for gap in run.coverage.gaps:
        where = f" at {one_line(gap.site)}" if gap.site else ""
        yield labelled("gap", f"{one_line(gap.detail)}{where}: {one_line(gap.remedy)}")


def stats(groups: "Sequence[Group]", by: str) -> Iterator[str]:
    def cost(group: "Group") -> str:
        is_partial = group.cost is None and group.known_cost
        return f"over {dollars(group.known_cost)}" if is_partial else dollars(group.cost)

    rows = [[by, "runs", "calls" if by in ("model", "tool") else "model calls", "errors", "tokens", "cost"]]
    for group in groups:
        counts = (f"{n:,}" for n in (group.runs, group.calls, group.errors))
        rows.append(
            ["(none)" if group.key is None else one_line(group.key, 48), *counts, tokens(group.usage), cost(group)]
        )
    rows = [row[:4] for row in rows] if by == "tool" else rows
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows if groups else ():
        yield "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])])
    if not groups:
        yield "No recording matches."


def session(runs: Sequence[Run]) -> Iterator[str]:
    """Yield each conversation: in each turn what the user said, what was done, and what the agent answered."""
    sessions: dict[str | None, list[Run]] = defaultdict(list)
    for run in runs:
        sessions[run.session].append(run)
    for n, turns in enumerate(sessions.values()):
        yield from [""] * bool(n)
        yield from _turns(turns)


def _turns(runs: Sequence[Run]) -> Iterator[str]:
    users = ", ".join(dict.fromkeys(one_line(run.user) for run in runs if run.user))
    cost = dollars(total_cost(step for run in runs for step in run.steps if step.origin == "live"))
    name = one_line(runs[0].session or "(none)")
    yield f"{bold('session')} {name}  {counted(len(runs), 'turn')}, cost {cost}  {users}".rstrip()
    for run in runs:
        yield f"\n{run_id(run.id)}  {dim(f'{run.created.astimezone():%Y-%m-%d %H:%M:%S}')}  {status(run)}"
        calls = [step for step in run.steps if step.answer]
        asked = [message.text for message in calls[0].messages() if message.role == "user"] if calls else []
        yield from _said("user", asked[-1] if asked else run.title)
        for step in run.steps:
            if step.answer:
                yield from _said("assistant", step.answer.text)
                yield from (labelled("calls", _call(call, 100)) for call in step.answer.tool_calls)
            elif step.effect or step.failed:
                yield labelled("failed" if step.failed else "effect", one_line(step.name, 100))
        yield from _said("exception", run.outcome.exception or "")


def _said(who: str, text: str) -> Iterator[str]:
    for n, line in enumerate(indented(text, 0) if text else ()):
        yield labelled("" if n else who, line)


def moved(verb: str, run: Run) -> Iterator[str]:
    yield f"{verb} {run_id(run.id)}: {counted(len(run), 'step')}"
    yield from (labelled("background", one_line(what)) for what in run.background)


def show(run: Run) -> Iterator[str]:
    yield f"{bold('run')} {click.style(run.id, fg='yellow')}"
    yield labelled("status", f"{status(run)}, {run.created.astimezone():%Y-%m-%d %H:%M:%S %Z}")
    yield labelled("command", one_line(_command(run), 200))
    tags = " ".join(map("=".join, run.tags.items()))
    named = {"title": run.title, "app": run.app, "session": run.session, "user": run.user, "tags": tags}
    facts = {label: text and one_line(text) for label, text in named.items()} | {
        "from": run.parent and _lineage(run),
        "root": run.root,
        "tried in": one_line(", ".join(f"{each.kind} {each.name}" for each in run.experiments), 200),
    }
    yield from (labelled(label, text) for label, text in facts.items() if text)
    advice = "" if prices_installed() or run.cost is not None else dim(f" ({INSTALL_HINT})")
    yield labelled("usage", f"{tokens(run.usage)}, cost {dollars(run.cost)}{advice}")
    coverage = run.coverage
    yield labelled("coverage", "complete" if coverage.complete else bold(counted(len(coverage.gaps), "gap"), "red"))
    yield from gaps(run)
    yield ""
    yield from timeline(run.steps) if len(run) else ["  No steps."]
    if run.status != "forked":
        yield from _outcome(run)


def _outcome(run: Run) -> Iterator[str]:
    outcome = run.outcome
    yield ""
    yield labelled("exit code", "unknown" if outcome.exit_code is None else str(outcome.exit_code))
    for label, given in (("outcome", outcome.label), ("returned", outcome.result)):
        if given is not None:
            yield labelled(label, one_line(value(given), 400))
    for label, text in (("stdout", outcome.stdout), ("exception", outcome.traceback)):
        lines = list(indented(text, 4)) if text else []
        if lines:
            yield labelled(label, dim(f"the last 40 of {len(lines)} lines; --json has all") if len(lines) > 40 else "")
            yield from lines[-40:]


def columns(steps: Sequence[Step]) -> list[list[str | None]]:
    """Return the lane in each column, for each step. A lane is freed by a step that follows from its last one."""
    last, lane_of = {step.lane: step.n for step in steps}, {step.id: step.lane for step in steps}
    busiest = max(last, key=lambda lane: (-lane.count("/"), last[lane]), default=None)
    held, rows = [busiest], []
    for step in steps:
        seen = {lane_of.get(parent) for parent in step.parents}
        held = [None if lane and lane in seen and last[lane] < step.n and lane != busiest else lane for lane in held]
        if step.lane not in held:
            held = [*held, None] if None not in held and len(held) < _MAX_LANES else held
            held[held.index(None) if None in held else -1] = step.lane
        rows.append(held)
    return rows


def timeline(steps: Sequence[Step]) -> Iterator[str]:
    """Draw each lane as a column, from its first step to its last, so that concurrent steps stand side by side."""
    last, held = {step.lane: step.n for step in steps}, columns(steps)
    busiest, width, kind_width = held[0][0], len(held[-1]), max(len(step.kind) for step in steps)
    for step, lanes in zip(steps, held, strict=True):
        rails = ["│" if lane and last[lane] > step.n else " " for lane in [*lanes, *[None] * (width - len(lanes))]]
        marks = [dim(rail) for rail in rails]
        marks[lanes.index(step.lane)] = "◆" if step.effect else "●"
        lane = "" if step.lane == busiest else dim("  " + one_line(step.lane.removeprefix(f"{busiest}/"), 40))
        yield f"{step.n:>4}  {' '.join(marks)}  {step_line(step, kind_width)}{lane}"
        below = [_call(call, 90) for call in step.answer.tool_calls] if step.tool_calls and step.answer else []
        below += [one_line("{id}, version {version}".format(**document), 90) for document in step.documents]
        yield from (f"      {dim(' '.join(rails))}         {dim('↳')} {line}" for line in below)


def step_line(step: Step, kind_width: int = 5) -> str:
    facts = [tokens(step.usage)] if step.usage else []
    facts += [str(step.status)] if step.status and (step.kind != "model" or step.status >= 400) else []
    flags = [bold(one_line(step.error), "red")] if step.error else []
    flags += [click.style("effect", fg="magenta")] if step.effect else []
    flags += [bold("erased", "yellow")] if step.erased else []
    if step.origin != "live":
        source = f" from {step.source.run[:12]} step {step.source.step}" if step.source else ""
        flags.append(click.style(step.origin, fg="cyan" if step.origin == "cached" else "yellow") + dim(source))
    elif step.seconds:  # An import may not know the duration.
        facts.append(f"{step.seconds * 1000:,.0f} ms")
    if step.made_up:
        flags.append(
            bold(f"made up by the model {one_line(step.simulated_by)}" if step.simulated_by else "made up", "yellow")
        )
    return "  ".join([one_line(step.kind).ljust(kind_width), bold(one_line(step.name, 80)), *facts, *flags])


def _call(call: ToolCall, width: int | None = None) -> str:
    return one_line(f"{call.name}({value(call.arguments)})", width)


def show_step(run: Run, step: Step) -> Iterator[str]:
    contents = step.contents()
    yield f"{bold(f'step {step.n}')} of {run_id(run.id)}  {step_line(step)}"
    numbers = {id_: n for n, id_ in enumerate(run.step_ids, 1)}
    after = ", ".join(str(n) for n in sorted(numbers.get(parent, 0) for parent in step.parents))
    cost = step.usage and dollars(step.cost)
    facts = {"id": step.id, "lane": step.lane, "after": after, "site": step.site, "cost": cost}
    yield from (labelled(label, one_line(text)) for label, text in facts.items() if text)
    yield f"\n{bold('request')} {one_line(contents.request.method)} {one_line(contents.request.target)}"
    yield from _headers(contents.request.headers)
    yield from _conversation(contents) if contents.answer else _body(contents.input)
    response, answer = contents.response, contents.answer
    if step.status:
        yield f"\n{bold('response')} {response.status} {one_line(response.reason)}"
        yield from _headers(response.headers)
    if answer and (answer.text or answer.tool_calls):
        yield from _message("reasoning", answer.reasoning) if answer.reasoning else ()
        yield from _message("assistant", answer.text, answer.tool_calls)
        yield from _message("error", answer.error) if answer.error else ()
    else:
        yield from [f"\n{bold('result')}"] if contents.output and not step.status else ()
        yield from _body(contents.output)
    if failure := failure_text(contents):
        yield from _message("raised", failure)


def _headers(headers: Sequence[tuple[str, str]]) -> Iterator[str]:
    return (dim(one_line(f"  {name}: {text}")) for name, text in headers)


def _conversation(contents: Contents) -> Iterator[str]:
    yield ""
    yield from (f"  {one_line(name)}: {one_line(value(setting))}" for name, setting in contents.settings.items())
    for message in contents.messages:
        yield from _message(f"{message.role} {message.name}".strip(), message.text, message.tool_calls)
        yield from (dim(one_line(f"    {name}: {value(held)}")) for name, held in beside_text(message).items())


def _message(role: str, text: str, calls: Sequence[ToolCall] = ()) -> Iterator[str]:
    yield f"\n  {bold(one_line(role), 'cyan')}"
    yield from indented(text, 4) if text else ()
    yield from (f"    {dim('↳')} {_call(call)}" for call in calls)


def _body(data: bytes) -> Iterator[str]:
    if is_binary(data):
        yield f"\n  {counted(len(data), 'byte')} of binary data; --json has them"
    elif data:
        shown = plain_json(data)
        yield ""
        yield from indented(shown if isinstance(shown, str) else json.dumps(shown, indent=2, ensure_ascii=False), 2)
