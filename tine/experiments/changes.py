"""What a trial changed in the effects and the result of its run, and which of those changes may vary."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Any

from tine.api import Run
from tine.engine.effect_changes import ENDING, Difference, Effect, effect_changes, ending_changes
from tine.engine.loose_keys import Volatile
from tine.experiments.scoring import canonical
from tine.experiments.wording import Wording
from tine.history.contents import readable_outcome
from tine.objects.exchange import Request

OUTCOME = "outcome"
MODEL_TEXT = "model-text"


def changes_between(olds: Sequence[Run], news: Sequence[Run], rules: Sequence[str] = ()) -> list[Difference]:
    """Compare two runs, or two conversations as wholes. `rules` are the user's for volatile text."""
    runs = [*olds, *news]
    surroundings = {value: kind for run in runs for value, kind in run.manifest.surroundings.items()}
    volatile = Volatile([*rules, *(harness.volatile if (harness := olds[0].manifest.harness) else ())], surroundings)
    effects = ([effect for run in side for effect in _effects(run, volatile)] for side in (olds, news))
    return effect_changes(*effects) + ending_changes(_ending(olds[-1], volatile), _ending(news[-1], volatile))


def outcome_changes(olds: Sequence[Run], news: Sequence[Run]) -> list[Difference]:
    """Compare the outcomes that were declared last. Where scorers decide the class, nothing else would show them."""
    old, new = (
        next((run.outcome.label for run in reversed(side) if run.outcome.label is not None), None)
        for side in (olds, news)
    )
    return [] if canonical(old) == canonical(new) else [Difference(OUTCOME, "", old, new)]


def decision_changes(original: Run, rerun: Run, n: int) -> list[Difference]:
    """An import has no program. What it would do is in the tool calls of the one answer that is asked for again."""

    def calls(run: Run) -> list[Effect]:
        made = answer.tool_calls if (answer := run.step(n).answer) else ()
        return [
            Effect("tool", call.name, Request("call", call.name), json.dumps(call.arguments, sort_keys=True).encode())
            for call in made
        ]

    return effect_changes(calls(original), calls(rerun))


def marked(
    changes: Iterable[Difference], may_vary: Sequence[str], olds: Sequence[Run] = (), news: Sequence[Run] = ()
) -> list[Difference]:
    """Mark the changes that the patterns name. No pattern excuses an effect that is added or dropped."""
    wording = Wording(olds, news) if MODEL_TEXT in may_vary else None

    def is_free(change: Difference) -> bool:
        is_wording = wording and change.where != OUTCOME and wording.explains(change.old, change.new)
        return is_wording or any(_names(pattern, change) for pattern in may_vary)

    return [replace(each, may_vary=each.kind == "changed" and is_free(each)) for each in changes]


def _names(pattern: str, change: Difference) -> bool:
    """A pattern names an effect, or a field by any part of its path, or both. It covers all that is within."""
    if pattern in (*ENDING, OUTCOME):  # An effect may have a field of the same name.
        return pattern == change.where
    path = change.field
    ends = [n for n, mark in enumerate(f"{path}.") if mark in ".["]
    starts = [0, *(n + 1 for n, mark in enumerate(path) if mark == ".")]
    names = [path[start:end] for start in starts for end in ends if start < end]
    names += [change.where, *(f"{change.where}{gap}{path[:end]}" for end in ends for gap in " .")]
    return any(fnmatchcase(name, pattern.replace("[", "[[]")) for name in names)


def _effects(run: Run, volatile: Volatile) -> Iterable[Effect]:
    for step in run.steps:
        if step.effect:
            request, body = run._objects.request(step._record), run._objects.blob(step._record.input)
            yield Effect.of(step.kind, step.name, request, body, volatile, step.lane)


def _ending(run: Run, volatile: Volatile) -> dict[str, Any]:
    return readable_outcome(run._record.outcome, lambda id_: volatile.masked(run._objects.text(id_)).encode())
