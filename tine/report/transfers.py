"""What enters or leaves a store, as text and as JSON: push, pull, gc, erase and import."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from tine.api.interop import Import
from tine.report.documents import Json, entry
from tine.report.text import bold, counted, labelled, one_line, run_id, tokens

if TYPE_CHECKING:
    from tine.history.erase import Erasure
    from tine.remotes.base import Transfer
    from tine.store.retention import Collection

_MOST_LINES = 20


def size(n: float) -> str:
    for unit in ("bytes", "kB", "MB", "GB"):
        if n < 1000 or unit == "GB":
            break
        n /= 1000
    return f"{n:,.0f} {unit}" if unit == "bytes" else f"{n:,.1f} {unit}"


def transfer_document(moved: "Transfer") -> Json:
    return vars(moved) | {"runs": [{"run": run} for run in moved.runs]}


def transfer(verb: str, moved: "Transfer") -> Iterator[str]:
    if moved.bytes:
        notes = f" and {counted(moved.new_notes, 'note')}" if moved.new_notes else ""
        experiments = f", with {counted(len(moved.experiments), 'experiment')}" if moved.experiments else ""
        yield f"{verb} {counted(len(moved.new_runs), 'run')}{notes}{experiments}: {size(moved.bytes)}"
    elif not moved.refs:
        yield "Nothing is new."
    named = set(moved.refs.values())
    lines = [f"  {run_id(run)}  {one_line(name)}" for name, run in moved.refs.items()]
    yield from _some(lines + [f"  {run_id(run)}" for run in moved.new_runs if run not in named])
    yield from (f"  {one_line(name)} has moved on here, and stays; --force takes the remote's" for name in moved.ahead)


def collection_document(result: "Collection") -> Json:
    spared = [{"run": run, "reason": reason} for run, reason in result.spared.items()]
    return vars(result) | {"removed": [{"run": run} for run in result.removed], "spared": spared}


def collection(result: "Collection") -> Iterator[str]:
    verb, about = ("Would remove", "about ") if result.dry_run else ("Removed", "")
    sizes = f"{size(result.bytes_before)} to {about}{size(result.bytes_after)}"
    experiments = f" and {counted(len(result.experiments), 'experiment')}" if result.experiments else ""
    yield f"{verb} {counted(len(result.removed), 'run')}{experiments}, taking the store from {sizes}"
    yield from _some([f"  {run_id(run)}" for run in result.removed])
    yield from _some([labelled("kept", f"{run_id(run)}: {one_line(why)}") for run, why in result.spared.items()])


def erasure_document(result: "Erasure") -> Json:
    runs = [{"run": run, "steps": steps} for run, steps in result.steps.items()]
    return {name: getattr(result, name) for name in ("payloads", "remains", "dry_run", "experiments")} | {"runs": runs}


def erasure(result: "Erasure", *, of_whole_runs: bool = False) -> Iterator[str]:
    verb = "Would erase" if result.dry_run else "Erased"
    experiments = f", and {counted(len(result.experiments), 'experiment')}" if result.experiments else ""
    yield f"{verb} {counted(result.payloads, 'payload')} in {counted(len(result.steps), 'run')}{experiments}"
    places = {
        run: f"steps {', '.join(map(str, steps))}" if steps and not of_whole_runs else ""
        for run, steps in result.steps.items()
    }
    yield from _some([f"  {run_id(run)}  {one_line(place, 100)}".rstrip() for run, place in places.items()])
    yield from _some([f"  {bold('remains', 'yellow')}    {one_line(place)}" for place in result.remains])
    if of_whole_runs and not result.dry_run:
        yield labelled(
            "next", "the next push to each remote erases them there; delete .tine files and exports yourself"
        )
    elif result.payloads and not result.dry_run:
        yield labelled("next", "push these runs to erase them on each remote too, and pack any .tine file again")


def _some(lines: list[str]) -> Iterator[str]:
    yield from lines[:_MOST_LINES]
    if len(lines) > _MOST_LINES:
        yield f"  and {len(lines) - _MOST_LINES:,} more; --json has all"


def import_document(result: Import) -> Json:
    files = [
        {
            "path": file.path,
            "format": file.format,
            "runs": [run.id for run in file.runs],
            "skipped": file.skipped,
            "error": file.error and file.error.message,
            "hint": file.error and file.error.hint,
        }
        for file in result.files
    ]
    return {"runs": [*map(entry, result.runs)], "files": files}


def import_lines(result: Import) -> Iterator[str]:
    for file in result.files:
        if file.runs:
            yield f"Imported {one_line(file.path)} ({file.format})"
        for run in file.runs:
            calls = sum(step.kind == "model" for step in run.steps)
            usage = f", {tokens(run.usage)}" if calls else ""
            yield f"  {run_id(run.id)}  {counted(len(run), 'step')} ({counted(calls, 'model call')}){usage}"
        yield from (labelled("skipped", f"{n:,} \u00d7 {one_line(what)}") for what, n in file.skipped.items())


def error_lines(result: Import) -> Iterator[str]:
    return (f"{bold('error', 'red')}: {one_line(error)}" for error in result.errors)
