"""The experiments that a store keeps, and the comparison of two, as text and as JSON."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict

from tine.api.experiments import Comparison, Experiment, Side, trials_in
from tine.errors import IntegrityError
from tine.report import documents
from tine.report.documents import Json
from tine.report.text import bold, changes, counted, dim, dollars, labelled, one_line, run_id, value

_COLOURS = {"improved": "green", "regressed": "red"}


def entry(experiment: Experiment) -> Json:
    """A damaged experiment has an `error` in place of its settings and summary, and hides no other."""
    found: Json = {"name": experiment.name, "id": experiment.id, "kind": experiment.kind}
    found |= {"created": experiment.created.isoformat(), "runs": experiment.runs}
    try:
        return found | {"settings": experiment.settings, "summary": experiment.summary}
    except IntegrityError as error:
        return found | {"settings": {}, "summary": {}, "error": error.message}


def listing(experiments: Sequence[Experiment]) -> Iterator[str]:
    yield from map(_line, experiments)
    if not experiments:
        yield "There is no experiment here yet. Each gate, eval, A/B, fuzz, matrix and blame is kept."


def _line(experiment: Experiment) -> str:
    try:
        told = _summary(experiment.summary)
    except (IntegrityError, LookupError, TypeError, ValueError, AttributeError):
        told = "cannot be read"
    is_named = not experiment.id.startswith(experiment.name)
    name = f"{run_id(experiment.id)}  {bold(one_line(experiment.name))}" if is_named else experiment.name
    return f"{experiment.created.astimezone():%Y-%m-%d %H:%M}  {one_line(experiment.kind):<6}  {name}  {dim(told)}"


def _summary(summary: Json) -> str:
    def counts(of: Mapping[str, int]) -> str:
        return ", ".join(f"{n} {what}" for what, n in of.items())

    verdict = {"a": "A is better", "b": "B is better"}.get(summary["verdict"], summary["verdict"])
    parts = ["failed" if summary["ok"] is False else verdict, counts(summary["classes"]), counts(summary["directions"])]
    parts.append("" if summary["score"] is None else f"score {summary['score']:.2f}")
    parts.append("" if summary["cost"] == 0 else f"cost {dollars(summary['cost'])}")
    return one_line("; ".join(filter(None, parts)))


def show(experiments: Sequence[Experiment]) -> Iterator[str]:
    """Show the newest experiment of a name in full, and list the earlier ones."""
    newest, *earlier = experiments
    yield _line(newest)
    for key, setting in newest.settings.items():
        if setting:
            yield labelled(one_line(key), one_line(_setting(key, setting), 300))
    for trial in trials_in(newest.results):
        runs = " → ".join(run_id(one_line(run)) for run in dict.fromkeys([trial["run"], trial["rerun"]]) if run)
        told = trial["reason"] or ("" if trial["outcome"] is None else value(trial["outcome"]))
        parts = [f"{one_line(trial['class']):<12}", one_line(trial["name"]), one_line(trial["group"], 60), runs]
        yield "  " + "  ".join(filter(None, [*parts, told and dim(one_line(told, 200))]))
    if earlier:
        yield f"\n{bold('Earlier')}"
        yield from map(_line, earlier)


def _setting(key: str, setting: object) -> str:
    if key == "code" and isinstance(setting, dict):
        commit = f" at commit {setting['commit'][:12]}" if setting.get("commit") else ""
        return counted(len(setting.get("files", ())), "module") + commit
    return counted(len(setting), "run") if key == "runs" and isinstance(setting, list) else value(setting)


def comparison_document(result: Comparison) -> Json:
    return {
        "experiments": [entry(result.a), entry(result.b)],
        "same": result.same,
        "settings": documents.differences(result.settings),
        "rows": [asdict(row) | {"direction": row.direction} for row in result.rows],
    }


def comparison(result: Comparison) -> Iterator[str]:
    yield from (f"{bold(letter)}  {_line(each)}" for letter, each in (("A", result.a), ("B", result.b)))
    yield from changes(result.settings, 2)
    for row in result.rows:
        if row.direction != "unchanged":
            direction = bold(f"{row.direction:<9}", _COLOURS.get(row.direction))
            name = one_line(f"{row.name} {row.group}".strip(), 200)
            yield f"  {direction}  {name}  {' → '.join(_side(side) for side in (row.a, row.b) if side)}"
    directions = Counter(row.direction for row in result.rows).most_common()
    yield ", ".join(f"{n} {direction}" for direction, n in directions)


def _side(side: Side) -> str:
    outcomes = ", ".join(value(outcome) for outcome in side.outcomes if outcome is not None)
    score = "" if side.score is None else f"score {side.score:.2f}"
    told = "; ".join(filter(None, [outcomes, score, value(side.changes) if side.changes else ""]))
    return one_line(", ".join(side.classes) + (f" ({told})" if told else ""), 200)
