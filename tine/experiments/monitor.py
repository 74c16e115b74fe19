"""Monitor: it asks the model afresh on a pinned corpus, and alerts once when something has changed."""

import fcntl
import json
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Literal, Unpack

from tine import http
from tine.api import Run, Step
from tine.errors import InputError
from tine.experiments.budget import Spending
from tine.experiments.scheduler import ExperimentOptions, Scheduler
from tine.experiments.trials import Result, Runs, Trial, cases, distinct, live_calls
from tine.objects.exchange import Request
from tine.providers.wire import as_text

HISTORY = "monitor.jsonl"  # This file is in the store's folder.
_WEBHOOK_SECONDS = 600


@dataclass(frozen=True)
class Alert:
    """A change in a run or a model's alias, which `subject` names. `key` stays the same while the change lasts."""

    kind: Literal["flip", "model-version", "error"]
    subject: str
    message: str
    key: str


@dataclass(frozen=True)
class Check:
    """The result of `monitor`. `alerts` are new, and `standing` ones were raised before and still hold."""

    time: datetime
    results: Sequence[Result]
    alerts: Sequence[Alert]
    standing: Sequence[Alert]
    undelivered: str | None  # Why the webhook did not take the alerts. The next check then raises them again.
    spent: Spending


def monitor(
    runs: Runs,
    at: int | None = None,
    *,
    repeats: int = 3,
    webhook: str | None = None,
    history: str | os.PathLike[str] | None = None,
    **options: Unpack[ExperimentOptions],
) -> Check:
    """Make one check. A flip is tried `repeats` more times, and counts if over two thirds of its trials flip."""
    if webhook is not None and not webhook.startswith(("http://", "https://")):
        raise InputError("the webhook is no URL", "start it with http:// or https://")
    options["fresh"] = True
    with Scheduler(**options) as scheduler:
        suite = distinct(cases(runs, scheduler.repo))
        firsts = scheduler.results([Trial(case, [(at, {})]) for case in suite])
        doubtful = [case for case, result in zip(suite, firsts, strict=True) if result.flipped]
        results = firsts + scheduler.results([Trial(c, [(at, {})], k + 1) for c in doubtful for k in range(repeats)])
    scheduler.repo.create()
    with Path(history or scheduler.repo.path / HISTORY).open("a+b") as file:
        fcntl.flock(file, fcntl.LOCK_EX)  # Two checks at once must not both alert.
        file.seek(0)
        text = file.read()
        known, versions = _state(text)
        found = [alert for first in firsts for alert in _trouble(first, [r for r in results if r.name == first.name])]
        found += _new_versions([case.run for case in suite if case.run], results, versions)
        new = [alert for alert in found if alert.key not in known]
        undelivered = _deliver(webhook, new) if webhook and new else None
        check = Check(datetime.now(UTC), results, new, [a for a in found if a not in new], undelivered, scheduler.spent)
        line = json.dumps(_entry(check, known), default=repr).encode() + b"\n"
        file.write(line if text[-1:] in (b"", b"\n") else b"\n" + line)  # A kill may have cut the last line short.
    return check


def read_history(text: bytes) -> Iterator[dict[str, Any]]:
    """Yield the checks in a history, without a line that a kill cut short."""
    for line in text.splitlines():
        with suppress(ValueError):
            if isinstance(entry := json.loads(line), dict):
                yield entry


def _state(text: bytes) -> tuple[set[str], dict[str, set[str]]]:
    """Return the keys of the alerts that stand, and the versions that each alias has been seen to have."""
    standing, versions = set[str](), dict[str, set[str]]()
    for entry in read_history(text):
        standing = standing.difference(entry.get("cleared", ())).union(entry.get("raised", ()))
        for alias, seen in entry.get("versions", {}).items():
            versions.setdefault(alias, set()).update(seen)
    return standing, versions


def _entry(check: Check, known: set[str]) -> dict[str, Any]:
    sound = [r for r in check.results if r.score is not None and not r.trial]
    troubled = {alert.key for alert in (*check.alerts, *check.standing)}
    cleared = {f"error {r.run}" for r in sound} - troubled | {f"flip {r.run}" for r in sound if not r.flipped}
    versions = _versions([step for result in check.results for step in live_calls(result.rerun)])
    return {
        "time": check.time.isoformat(),
        "results": [
            {"name": r.name, "run": r.run, "class": r.class_, "outcome": r.outcome, "rerun": r.rerun and r.rerun.id}
            for r in check.results
        ],
        "alerts": [*map(asdict, check.alerts)],
        "raised": [] if check.undelivered else [alert.key for alert in check.alerts],
        "cleared": sorted(cleared & known),
        "versions": {} if check.undelivered else {alias: sorted(seen) for alias, seen in versions.items()},
    }


def _trouble(first: Result, trials: Sequence[Result]) -> Iterator[Alert]:
    ran = [result for result in trials if result.score is not None]
    flips = sum(result.flipped for result in ran)
    if first.score is None:
        yield Alert("error", first.name, first.reason, f"error {first.run or first.name}")
    elif 3 * flips > 2 * len(trials):
        message = f"{as_text(first.expected)} became {as_text(first.outcome)}, in {flips} of {len(ran)} trials"
        yield Alert("flip", first.name, message, f"flip {first.run}")
    elif 3 * (flips + len(trials) - len(ran)) > 2 * len(trials):
        reason = next(result.reason for result in trials if result.score is None)
        yield Alert("error", first.name, f"a flip could not be confirmed: {reason}", f"error {first.run}")


def _versions(calls: Sequence[Step]) -> dict[str, set[str]]:
    versions: dict[str, set[str]] = {}
    for step in calls:
        if step.model and step.origin != "edited" and step.answer and step.answer.model:
            versions.setdefault(step.model, set()).add(step.answer.model)
    return versions


def _new_versions(pinned: Sequence[Run], results: Sequence[Result], seen: dict[str, set[str]]) -> Iterator[Alert]:
    recorded = _versions([step for run in pinned for step in run.steps])
    for alias, now in _versions([step for result in results for step in live_calls(result.rerun)]).items():
        if known := recorded.get(alias, set()) | seen.get(alias, set()):
            for version in sorted(now - known):
                message = f"{alias} is now answered by {version}, and was by {', '.join(sorted(known))}"
                yield Alert("model-version", alias, message, f"version {alias} {version}")


def _deliver(url: str, alerts: Sequence[Alert]) -> str | None:
    text = "\n".join(f"tine monitor: {alert.subject}: {alert.message}" for alert in alerts)
    body = json.dumps({"text": text, "alerts": [*map(asdict, alerts)]}).encode()
    request = Request("POST", url, [("content-type", "application/json")])
    try:
        response, _ = http.fetch(request, body, timeout=_WEBHOOK_SECONDS)
    except (OSError, ValueError) as error:
        return f"the webhook cannot be reached: {type(error).__name__}"
    return None if response.status < 300 else f"the webhook answered {response.status}"
