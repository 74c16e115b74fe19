"""Counts and costs of many runs, in groups."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import date
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from itertools import islice

import msgspec

from tine.api.run import Run
from tine.api.step import Step, total_cost
from tine.errors import InputError, IntegrityError
from tine.history import index
from tine.history.measures import Measures, MeasuresTable
from tine.objects.model import DECLARED_KINDS, TOKEN_COUNTS, Usage, total_usage
from tine.store.store import Store
from tine.version import __version__

FIELDS = ("app", "user", "session", "model", "tool", "day", "tag:NAME")


@dataclass(frozen=True)
class Group:
    """The runs that share a `key`, which is None for those that lack one.

    `errors` counts failed runs, or by model and by tool the failed `calls`. `cost` is None if that of any run is
    unknown, and `known_cost` is then the sum of the others.
    """

    key: str | None
    runs: int
    calls: int
    errors: int
    usage: Usage
    cost: float | None
    known_cost: float


class _Part(msgspec.Struct, array_like=True, gc=False):
    key: str | None
    calls: int
    errors: int
    tokens: tuple[int | None, ...] = (0, 0, None, None, None)
    cost: float | None = 0.0


class _Figures(msgspec.Struct, array_like=True, gc=False):
    """All that counting needs of a run. A fork or a rerun is an experiment, and has no `whole`."""

    whole: _Part | None
    created: int = 0
    names: dict[str, str | None] = {}
    models: list[_Part] = []
    tools: list[_Part] = []


def of_runs(runs: Iterable[Run], by: str) -> list[Group]:
    return _grouped(map(_figures, runs), by)


def of_store(store: Store, keys: Sequence[bytes], by: str) -> list[Group]:
    """Count the runs with these timeline keys, through the index."""
    _parts_by(by)  # A wrong field is refused before the index is built.
    return _grouped(_indexed(store, keys), by)


def seconds_of(run: Run) -> float:
    """Return the time from a run's first call to the end of its last, without the steps that it kept of a parent."""
    steps = run.steps[(run.forked_at or 1) - 1 :]
    if spans := [(step.started, step.started + step.seconds) for step in steps if step.started]:
        return max(end for _, end in spans) - min(spans)[0]
    return sum(step.seconds for step in steps)


def errors_of(run: Run) -> int:
    return sum(step.failed for step in run.steps)


def measures_of(run: Run) -> Measures:
    created = run._record.created
    try:
        figures = _figures(run)
        sortable = created, round(seconds_of(run) * 1e6), run.cost, errors_of(run), len(run)
    except IntegrityError:  # A damaged run is still listed, and fsck names the damage.
        return Measures(created, steps=len(run), is_counted=not run.parent or run.resumed)
    spent = figures.whole.cost if figures.whole else None
    return Measures(*sortable, bool(figures.whole), run.status == "failed", spent, msgspec.msgpack.encode(figures))


@cache
def measures_version() -> str:
    prices = "none"
    with suppress(PackageNotFoundError):
        prices = version("genai-prices")
    return f"{__version__} {prices} {_Figures.__struct_fields__}"


def _indexed(store: Store, keys: Sequence[bytes]) -> Iterator[_Figures]:
    """What the index lacks is added to it."""

    def run_at(key: bytes) -> Run:
        return Run(store, store, key[8:].hex())

    known: dict[bytes, bytes | None] = {}
    with index.opened(store) as connection:
        if connection and keys:
            table = MeasuresTable(connection, measures_version())
            known = table.figures(min(keys), max(keys))
            missing = store.summaries([key for key in keys if key not in known])
            while some := [(key, summary, measures_of(run_at(key))) for key, summary in islice(missing, 2000)]:
                known |= {key: measures.figures for key, _, measures in some}
                with connection:
                    for row in some:
                        table.add(*row)
    decode = msgspec.msgpack.Decoder(_Figures).decode
    return (decode(stored) if (stored := known.get(key)) else _figures(run_at(key)) for key in keys)


def _parts_by(by: str) -> Callable[[_Figures], Iterable[tuple[str | None, _Part]]]:
    if by in ("model", "tool"):
        return lambda run: ((part.key, part) for part in (run.models if by == "model" else run.tools))
    if by == "day":
        return lambda run: [(date.fromtimestamp(run.created / 1e6).isoformat(), run.whole)] if run.whole else ()
    if by not in ("app", "user", "session") and not (by.startswith("tag:") and by != "tag:"):
        raise InputError(f"runs cannot be counted by {by!r}", f"choose one of {', '.join(FIELDS)}")
    return lambda run: [(run.names.get(by), run.whole)] if run.whole else ()


def _grouped(runs: Iterable[_Figures], by: str) -> list[Group]:
    """Days are in their order. Otherwise the dearest group comes first, and then the one with the most errors."""
    parts_of = _parts_by(by)
    members: dict[str | None, list[_Part]] = defaultdict(list)
    for run in runs:
        for key, part in parts_of(run):
            members[key].append(part)
    groups = (_group(key, parts) for key, parts in members.items())
    if by == "day":
        return sorted(groups, key=lambda group: group.key or "")
    return sorted(groups, key=lambda group: (-group.known_cost, -group.errors, -group.runs, group.key or ""))


def _group(key: str | None, parts: list[_Part]) -> Group:
    inputs, outputs, *details = zip(*(part.tokens for part in parts), strict=True)
    tokens = [None if None in column else sum(column) for column in (inputs, outputs)]
    tokens += [sum(filter(None, column)) if set(column) - {None} else None for column in details]
    costs = [part.cost for part in parts]
    known = sum(filter(None, costs), 0.0)
    calls, errors = sum(part.calls for part in parts), sum(part.errors for part in parts)
    return Group(key, len(parts), calls, errors, Usage(*tokens), None if None in costs else known, known)


def _figures(run: Run) -> _Figures:
    if run.parent and not run.resumed:
        return _Figures(None)
    steps = run.steps[(run.forked_at or 1) - 1 :]  # The run that was resumed has paid for the others.
    by_model: dict[str | None, list[Step]] = defaultdict(list)
    for step in steps:
        if step.kind == "model":
            by_model[step.model].append(step)
    whole = _spent(None, steps, sum(map(len, by_model.values())), int(run.status == "failed"))
    models = [_spent(name, own, len(own), sum(step.failed for step in own)) for name, own in by_model.items()]
    names = {"app": run.app, "user": run.user, "session": run.session} | {f"tag:{k}": v for k, v in run.tags.items()}
    return _Figures(whole, run._record.created, names, models, list(_tools(steps)))


def _spent(key: str | None, steps: Sequence[Step], calls: int, errors: int) -> _Part:
    usage = total_usage([step._record for step in steps])
    return _Part(key, calls, errors, tuple(getattr(usage, name) for name in TOKEN_COUNTS), total_cost(steps))


def _tools(steps: Sequence[Step]) -> Iterator[_Part]:
    """A declared tool has steps of its own. Any other shows only in what the model asked for and was told."""
    declared = [step for step in steps if step.kind in DECLARED_KINDS and step._record.boundary in (None, "mcp")]
    calls = Counter(step.name for step in declared)
    errors = Counter(step.name for step in declared if step.failed)
    asked = Counter(name for step in steps for name in step.tool_calls if name not in calls)
    ids = {call.id for step in steps if step.tool_calls and step.answer for call in step.answer.tool_calls}
    for last in {step.lane: step for step in steps if asked and step.kind == "model"}.values():
        for message in last.messages():
            has_failed = message.is_error or message.text.lstrip('{" ').lower().startswith("error")
            if message.role == "tool" and message.name in asked and message.call_id in ids and has_failed:
                errors[message.name] += 1
    return (_Part(name, count, min(count, errors[name])) for name, count in (calls + asked).items())
