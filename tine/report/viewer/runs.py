"""The pages of runs: the list, one run, and two side by side."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby, islice
from typing import Any

from tine.api import Diff, Run
from tine.api.browse import outcome_label
from tine.errors import IntegrityError
from tine.history.contents import decode_json
from tine.history.diff import StepDiff
from tine.report.text import value
from tine.report.viewer.site import Site
from tine.report.viewer.steps import SHORT, StepReader, StepRow, row, timeline

PAIRS = 40  # A served comparison shows this many differing steps at first.
_MAX_ANCESTORS = 8


@dataclass(frozen=True)
class Branch:
    run: Run
    stems: Sequence[bool]  # For each level of the tree, whether its line goes on below.
    matches: bool  # A run that does not match the search is shown as the parent of one that does.


@dataclass(frozen=True)
class Pair:
    step: StepDiff
    a: StepRow | None
    b: StepRow | None


def tree(site: Site, found: Sequence[Run]) -> Iterator[Branch]:
    """Yield families of runs, ordered by their newest run. A fork that was rerun is shown as its rerun."""
    rerun = {run.rerun_of for run in found}
    shown = {run.id: run for run in found if run.id not in rerun}
    matching, roots = set(shown), dict[str, Run]()
    for run in list(shown.values()):
        for _ in range(_MAX_ANCESTORS):
            parent = run.parent and (shown.get(run.parent) or site.find(run.parent))
            if not parent:
                break
            run = shown[parent.id] = parent
        roots.setdefault(run.id, run)
    children: dict[str | None, list[Run]] = defaultdict(list)
    for run in sorted(shown.values(), key=lambda run: run.created, reverse=True):
        children[run.parent if run.parent in shown else None].append(run)
    order = {id_: n for n, id_ in enumerate(roots)}
    pending = [(run, list[bool]()) for run in sorted(children[None], key=lambda run: -order.get(run.id, 0))]
    while pending:
        run, stems = pending.pop()
        yield Branch(run, stems, run.id in matching)
        pending += [(child, [*stems, n > 0]) for n, child in enumerate(children[run.id])]


def list_page(site: Site, found: Sequence[Run], *, is_sorted: bool = False, **values: Any) -> str:
    def label(run: Run) -> str:
        try:
            return value(decode_json(outcome_label(run)))
        except IntegrityError:
            return "(damaged)"

    branches = [Branch(run, (), True) for run in found] if is_sorted else list(tree(site, found))
    return site.page("runs", branches=branches, label=label, **values)


def run_page(site: Site, run: Run, at: int | str | None = None, **more: Any) -> str:
    """`at` is a step's number, "transcript", "start" or "end"."""
    if at is None:
        first = next((step.n for step in run.steps if step.kind == "model"), 1)
        at = _where_it_failed(run) if run.status == "failed" else first if len(run) else "start"
    elif isinstance(at, int):
        run.step(at)
    values: dict[str, Any] = {"names": [], "replayed": None, "short": len(run) <= SHORT} | more
    return site.page("run", run=run, at=at, timeline=timeline(run), reader=StepReader(run), **values)


def _where_it_failed(run: Run) -> int | str:
    """An import may have no ending that says why."""
    if run.manifest.imported and not run.outcome.exception:
        return next((step.n for step in reversed(run.steps) if step.failed), "end")
    return "end"


def comparison(diff: Diff, limit: int | None = None) -> dict[str, Any]:
    """Return the argument of the `compared` macro. Each stretch of equal steps is one group, to be folded."""

    def side(run: Run, n: int | None) -> StepRow | None:
        return row(run.step(n), read=len(run) <= SHORT) if n else None

    steps, differing = [StepDiff("same", n, n, "", "") for n in range(1, diff.shared + 1)], 0
    rest = diff.walk()
    for step in rest:
        steps.append(step)
        differing += step.op != "same"
        if differing == limit:
            break
    pairs = (Pair(step, side(diff.a, step.a), side(diff.b, step.b)) for step in steps)
    groups = [(same, list(group)) for same, group in groupby(pairs, lambda pair: pair.step.op == "same")]
    more, readers = limit and any(islice(rest, 1)) and 4 * limit, (StepReader(diff.a), StepReader(diff.b))
    return {"diff": diff, "groups": groups, "more": more, "short": SHORT, "readers": readers}


def diff_page(site: Site, diff: Diff, limit: int | None = None, notes: Sequence[str] = ()) -> str:
    return site.page("compare", found=comparison(diff, limit), notes=notes)


def divergence(site: Site, id_: str | None, found: dict[str, Any]) -> dict[str, Any]:
    """Return the argument of the `diverged` macro, from a divergence's document. The run may be gone by now."""
    run = site.find(id_) if id_ else None
    if run and run.status == "forked" and run.parent:
        run = site.find(run.parent)
    rows = [row(step, read=len(run) <= SHORT) for step in run.steps] if run else []
    at = (found["step"] or len(rows) + 1) - 1
    around = {"before": rows[:at], "recorded": next(iter(rows[at:]), None), "rest": rows[at + 1 :]}
    return found | around | {"run": run, "reader": run and StepReader(run)}
