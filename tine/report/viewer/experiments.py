"""The pages of experiments, from the documents that `--json` prints."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any

from tine.api import Diff, Experiment, Run
from tine.api.experiments import trials_in
from tine.errors import TineError
from tine.experiments.blame import differences
from tine.experiments.scoring import canonical
from tine.history.changes import changes, word_diff
from tine.report import rows
from tine.report.text import counted
from tine.report.viewer.previews import answer
from tine.report.viewer.runs import PAIRS, comparison, divergence
from tine.report.viewer.site import Site
from tine.report.viewer.steps import timeline

Json = dict[str, Any]

_TEMPLATES = {"gate": "suite", "eval": "suite", "accept": "suite"}
_MAX_DIFFS = 20  # A self-contained file holds this many comparisons.
_MAX_CHECKS = 60


def page(site: Site, document: Json, kept: Experiment | None = None) -> str:
    kind = document["experiment"]
    values: Json = {"document": document, "verdict": verdict(document), "flipped": _flipped, "extent": _extent}
    values |= {"notes": rows.notes, "kept": kept, "answer": answer, "is_worse": _is_worse, "is_unmended": _is_unmended}
    values |= {"diffs": {} if site.served else dict(islice(_diffs(site, document), _MAX_DIFFS))}
    values |= {"divergence": lambda result: divergence(site, result["run"], result["divergence"])}
    if kind == "ab":
        values |= {"side": rows.side, "between": list(changes("", document["a"]["edits"], document["b"]["edits"]))}
    if kind == "matrix":
        names = (factor["name"] for factor in document["factors"])
        values["levels"] = {name: [cell["levels"][name] for cell in document["cells"]] for name in names}
    if kind == "fuzz" and (small := document["shrunk"]):
        values["shrinking"] = list(changes(small["target"], document["original"], small["value"]))
    if kind == "blame":
        bad = site.find(document["bad"])
        values |= {"bad": bad, "timeline": bad and timeline(bad), "marks": _marks(document)}
        values["seen"] = _seen(bad, site.find(document["good"]))
    return site.page(f"experiments/{_TEMPLATES.get(kind, kind)}", **values)


def verdict(document: Json) -> tuple[str, str]:
    """Return the tone and the headline of a result."""
    match document["experiment"]:
        case "gate" | "eval":
            classes = Counter(result["class"] for result in document["results"]).most_common()
            told = ", ".join(f"{n} {class_}" for class_, n in classes)
            doubts = rows.caveats(document["results"])
            if unmended := sum(map(_is_unmended, document["results"])):
                doubts += f", with {unmended} still not as wanted"
            return (
                ("warn" if doubts else "good", f"Passed{doubts}: {told}")
                if document["ok"]
                else ("bad", f"Failed: {told}")
            )
        case "accept":
            return "plain", f"Replaced {counted(len(document['replaced']), 'file')}"
        case "ab":
            told = document["verdict"]
            return ("good", f"{told.upper()} is better") if told in ("a", "b") else ("warn", told.capitalize())
        case "fuzz":
            flips = sum(_flipped(variant["result"]) for variant in document["variants"])
            told = f"{flips} of {counted(len(document['variants']), 'variant')} at step {document['at']}"
            return "bad" if flips else "good", f"{told} flip the outcome"
        case "matrix":
            if causal := [factor["name"] for factor in document["factors"] if factor["causal"]]:
                return "bad", f"The outcome depends on {' and '.join(causal)}"
            doubt = any(factor["causal"] is None for factor in document["factors"])
            return ("warn", "Not enough trials") if doubt else ("good", "Every factor is within sampling noise")
        case "blame":
            for cause in document["causes"]:
                told = f"step {cause['step']}, {cause['name']}"
                if cause["confirmed"]:
                    return "bad", f"The cause is {told}"
                return "warn", f"Too few trials to confirm {told}"
            return "warn", "No swap mends the run"
    raise KeyError(document["experiment"])


def monitor_page(site: Site, checks: Sequence[Json]) -> str:
    """Draw a row for each run and a column for each check, with the first trial of that check."""
    recent, standing = checks[-_MAX_CHECKS:], dict[str, Json]()
    by_run: dict[str, dict[int, Json]] = defaultdict(dict)
    for n, check in enumerate(recent):
        for result in check["results"]:
            by_run[result["name"]].setdefault(n, result)
    alerts: list[Json] = []
    for check in checks:
        for key in check.get("cleared", ()):
            standing.pop(key, {}).update(open=False, cleared=True)
        for alert in check["alerts"]:
            is_trouble = alert["kind"] != "model-version"  # A new version is only news, and is never cleared.
            alerts.append(alert | {"time": check["time"], "open": is_trouble, "cleared": False})
            if is_trouble:
                standing.get(alert["key"], {}).update(open=False)  # No webhook took it, so it was raised again.
                standing[alert["key"]] = alerts[-1]
    values = {"total": len(checks), "rows": by_run, "alerts": alerts[::-1], "standing": standing}
    return site.page("experiments/monitor", checks=recent, diffs={}, **values)


def _flipped(result: Json) -> bool:
    return result["score"] is not None and canonical(result["outcome"]) != canonical(result["expected"])


def _is_unmended(result: Json) -> bool:
    return bool(result.get("direction") == "unchanged" and result["score"] == 0)


def _is_worse(result: Json) -> bool:
    """Where nothing says what was wanted, any departure from the recording may be a regression."""
    if result.get("direction") in ("improved", "regressed"):
        return bool(result["direction"] == "regressed")
    has_changed = any(not change["may_vary"] for change in result.get("changes", ()))
    return has_changed or result["class"] not in ("identical", "same-outcome")


def _seen(bad: Run | None, good: Run | None) -> dict[tuple[int, str], Any]:
    """Return the words that differ in each observation, from the bad run's to the good run's."""
    found = {}
    with suppress(TineError):  # The result stands, even if a run is damaged or erased by now.
        for swap, *values in differences(bad, good) if bad and good else ():
            ours, theirs = map(_as_text, values)
            found[swap.step, swap.name] = list(word_diff(ours, theirs))
    return found


def _as_text(seen: Any) -> str:
    return seen if isinstance(seen, str) else json.dumps(seen, ensure_ascii=False, default=str)


def _diffs(site: Site, document: Json) -> Iterator[tuple[str, Json]]:
    """Yield the comparisons that the rows link to, flips first. A file has no server to ask for them."""
    if document["experiment"] == "ab":
        for pair in zip(document["a"]["results"], document["b"]["results"], strict=True):
            a, b = (site.find(result["rerun"]) if result["rerun"] else None for result in pair)
            if a and b:
                yield f"{a.id}-{b.id}", comparison(Diff(a, b), PAIRS)
        return
    trials = trials_in(document, ("shrunk", "results", "result", "a", "b", "cells", "variants"))
    for result in sorted(trials, key=lambda result: not _flipped(result)):
        if result["rerun"] not in (None, result["run"]):
            a, b = site.find(result["run"]), site.find(result["rerun"])
            if a and b:
                yield b.id, comparison(Diff(a, b), PAIRS)


def _extent(intervals: Sequence[Json | None]) -> tuple[float, float]:
    """Return the ends of an axis that holds 0 and all the intervals."""
    ends = [0, *(found.get(end) or 0 for found in intervals if found for end in ("low", "value", "high"))]
    return min(ends), max(ends)


def _marks(document: Json) -> dict[int, tuple[str, str]]:
    marks = {step: ("plain", "differs") for step, _ in document["candidates"]}
    return marks | {c["step"]: ("bad", "cause") if c["confirmed"] else ("warn", "suspect") for c in document["causes"]}
