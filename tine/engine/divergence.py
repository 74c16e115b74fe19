"""Judges a finished replay, and explains a difference: where, what, and the likely cause."""

import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from tine.engine import frames
from tine.engine.builder import RunBuilder
from tine.engine.client_ids import UUID_PATTERN
from tine.engine.effect_changes import Difference, Effect, effect_changes, ending_changes
from tine.engine.events import Raised, Stopped
from tine.engine.loose_keys import Volatile
from tine.history.changes import Change, changes, request_changes
from tine.history.contents import readable_outcome
from tine.objects.model import Manifest, RunRecord, Step
from tine.store.source import ObjectSource

Cause = Literal["code", "model", "data", "memory", "unknown"]

MISSING = "missing"
_ENDED = "the program ended without asking for"
_RECENT_STEPS = 3
# Values that are made up anew in each run, with the most particular first.
_MADE_UP = (
    UUID_PATTERN,
    r"\d{4}-\d\d-\d\d[T ]\d\d:\d\d:\d\d(\.\d+)?",
    r"0x[0-9a-f]{8,}",
    r"\b[0-9a-f]{16,}\b",
)
_IN_MEMORY = (
    "this was request {} of its process, and what the earlier ones left in memory cannot be recovered: keep it in a"
    " database, or read it through a @tine.tool. A cached call is recovered while the run that made it is in the store"
)
_DENIED = re.compile("permission denied|read-?only", re.IGNORECASE)
_IF_DENIED = (
    "the sandbox may have denied native code a write: keep its files in the working folder and record again, "
    "or use it only inside a @tine.tool"
)


@dataclass(frozen=True)
class Changed:
    """Something that the program depends on and that is not as it was recorded."""

    what: Literal["code", "file", "variable", "arguments", "package", "python"]
    name: str
    detail: str = ""
    lines: Sequence[str] = field(default=(), compare=False)  # A unified diff of a module, if tine has both versions.


@dataclass(frozen=True)
class Divergence:
    """Where a replay left its recording, what differs there, and the likely cause."""

    step: int | None  # It is None if every step matched, and the ending did not.
    reason: str
    site: str | None
    cause: Cause
    diff: Sequence[Change] = ()
    changed: Sequence[Changed] = ()
    recent: Sequence[tuple[int, str]] = ()  # The numbers and names of the last steps that were served.
    hint: str = ""
    effect: str | None = None  # The name of the request, if that is an effect.
    # If nothing else differs: each part of the outcome that does, with its recorded value and its new one.
    ending: Mapping[str, tuple[Any, Any]] = field(default_factory=dict)
    changes: Sequence[Difference] = ()  # What differs there, if that is an effect or the result.


def unused_step(builder: RunBuilder, steps: Sequence[Step], required: int) -> Stopped | None:
    """Return the stop for the first of the `required` steps that the program ended without asking for."""
    kept = {entry.kept for entry in builder.entries}
    n = next((n for n in range(1, required + 1) if n not in kept), None)
    if n is None:
        return None
    reason = f"{_ENDED} {steps[n - 1].name}"
    if builder.raised:
        return Stopped("diverged", f"{reason}: it raised {builder.raised.exception}", n, builder.raised.site)
    return Stopped("diverged", reason, n, steps[n - 1].site)


def other_ending(builder: RunBuilder, how: str = "ended differently") -> Stopped:
    site = builder.raised.site if builder.raised else None
    return Stopped("diverged", f"every step matched, and the program {how}", site=site, cause="ending")


def explain(
    source: ObjectSource, base: RunRecord, builder: RunBuilder, stop: Stopped, folder: str, volatile: Volatile
) -> Divergence:
    steps = source.steps(base)
    diff: list[Change] = []
    other_model, ending, differences = False, {}, _effect_changes(source, steps, stop, volatile)
    if stop.asked and stop.nearest:
        step = steps[stop.nearest - 1]
        both = [(source.request(step), source.blob(step.input)), (stop.asked.request, stop.asked.body)]
        diff = request_changes(*volatile.for_diff(step.kind, *both) if volatile else both)
        other_model = step.kind == stop.asked.kind == "model" and step.name != stop.asked.name
    elif stop.asked:
        diff = list(changes("request", None, f"{stop.asked.request.method} {stop.asked.request.target}"))
    elif not builder.stopped:
        old = readable_outcome(base.outcome, source.blob)
        new = readable_outcome(builder.outcome, builder.blobs.__getitem__)
        diff = list(changes("", *(side | {"stdout": volatile.masked(side["stdout"] or "")} for side in (old, new))))
        if stop.cause == "ending":
            differing = (part for part in old if getattr(base.outcome, part) != getattr(builder.outcome, part))
            ending = {part: (old[part], new[part]) for part in differing}
            differences = ending_changes(old, new)
    ended_by = builder.raised if builder.raised and not builder.stopped else stop
    missing = [Changed("file", name, MISSING) for name in ended_by.missing]
    changed = [*_changed(base.manifest, builder.manifest), *missing]
    changed.sort(key=lambda change: not _shows_in(change, diff, folder))
    recent = [(entry.kept or n, entry.step.name) for n, entry in enumerate(builder.entries, 1)][-_RECENT_STEPS:]
    hint = stop.hint or "; ".join(dict.fromkeys(f"not captured: {gap.detail}" for gap in base.gaps))
    if not any(change.what == "code" for change in changed):
        hint = "; ".join(filter(None, [*_hints_for_unchanged_code(ended_by, diff), hint]))
    effect = stop.asked.name if stop.asked and stop.asked.effect else None
    cause = "model" if other_model else _cause(changed)
    if cause == "unknown" and (warm := base.manifest.warm) and warm.earlier and not stop.hint:
        cause, hint = "memory", "; ".join(filter(None, [hint, _IN_MEMORY.format(warm.earlier + 1)]))
    return Divergence(
        stop.step, stop.reason, stop.site, cause, diff, changed, recent, hint, effect, ending, differences
    )


def _effect_changes(source: ObjectSource, steps: Sequence[Step], stop: Stopped, volatile: Volatile) -> list[Difference]:
    """A recorded effect counts as dropped only if the program ended without it, since it might yet have come."""
    asked, n = stop.asked, stop.nearest if stop.asked else stop.step
    step = steps[n - 1] if n and n <= len(steps) and steps[n - 1].effect else None
    old = [Effect.of(step.kind, step.name, source.request(step), source.blob(step.input), volatile)] if step else []
    if not asked:
        return effect_changes(old, []) if stop.reason.startswith(_ENDED) else []
    new = [Effect.of(asked.kind, asked.name, asked.request, asked.body, volatile)] if asked.effect else []
    return [change for change in effect_changes(old, new) if change.kind != "dropped"]


def volatile_rules(diff: Sequence[Change]) -> list[str]:
    """Return the rules that would mask a difference, or none if some of it does not look made up."""
    rules = set()
    for change in diff:
        old, new = ("".join(text for op, text in change.parts if op != other) for other in ("added", "removed"))
        rules.add(next((rule for rule in _MADE_UP if re.sub(rule, "", old) == re.sub(rule, "", new)), ""))
    return [] if "" in rules else sorted(rules)


def _hints_for_unchanged_code(ended_by: Stopped | Raised, diff: Sequence[Change]) -> Iterator[str]:
    if ended_by.libraries:
        yield f"the call came through {', '.join(ended_by.libraries)}"
    if ended_by.missing:
        yield "if the program needs a missing file, commit it in the project, or have CI put it there"
    if isinstance(ended_by, Raised):
        if _DENIED.search(ended_by.exception):
            yield _IF_DENIED
    elif not (ended_by.asked and ended_by.asked.effect) and (rules := volatile_rules(diff)):
        yield f"if that value may differ, pass {' '.join(f'--volatile {shlex.quote(rule)}' for rule in rules)}"


def _changed(old: Manifest, new: Manifest) -> Iterator[Changed]:
    def differing(a: dict[str, Any], b: dict[str, Any]) -> list[str]:
        return [name for name in a if name in b and a[name] != b[name]]

    yield from (Changed("code", path) for path in differing(old.code, new.code))
    yield from (Changed("code", path, "new") for path in new.code if path not in old.code)
    yield from (Changed("file", path) for path in differing(old.files, new.files))
    for name in differing(old.variables, new.variables):
        was, now = (repr(v) if (v := side.variables[name]) is not None else "unset" for side in (old, new))
        yield Changed("variable", name, f"{was} → {now}")
    if (arguments := _arguments(new)) != _arguments(old):
        yield Changed("arguments", " ".join(arguments), f"was {' '.join(_arguments(old)) or 'none'}")
    for name in differing(old.packages, new.packages):
        yield Changed("package", name, f"{old.packages[name]} → {new.packages[name]}")
    for name in sorted(set(old.plugins) - set(new.plugins)):
        yield Changed("package", name, "the recording had this plugin, and it is not installed")
    if old.python != new.python:
        yield Changed("python", new.python, f"was {old.python}")


def _arguments(manifest: Manifest) -> list[str]:
    """Return the words after the script. Its own name is a matter of code."""
    words = list(manifest.launch[1:])
    script = next((n for n, word in enumerate(words) if not word.startswith("-")), 0)
    return words[script + 1 :]


def _shows_in(change: Changed, diff: Sequence[Change], folder: str) -> bool:
    """Return whether the words that are new in the diff stand in the new value or the changed file."""
    text = f"{change.name} {change.detail}"
    if change.what in ("file", "code"):  # The replay itself has just read these files.
        try:
            with open(frames.absolute(change.name, folder), errors="replace") as file:
                text = file.read(1 << 24)
        except OSError:
            return False
    words = [word for found in diff for op, part in found.parts if op == "added" for word in re.findall(r"\w+", part)]
    return bool(words) and all(word in text for word in words)


def _cause(changed: Sequence[Changed]) -> Cause:
    if not changed:
        return "unknown"
    return "data" if changed[0].what in ("file", "variable", "arguments") else "code"
