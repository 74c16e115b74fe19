"""What a trial changed in the effects and the result of its run, and which of those changes may vary."""

import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Any

from tine.api import Run
from tine.engine.effect_changes import Difference, Effect, effect_changes, ending_changes
from tine.engine.loose_keys import Volatile
from tine.experiments.scoring import canonical
from tine.history.contents import readable_outcome
from tine.objects.exchange import Request
from tine.providers.wire import decode_json

OUTCOME = "outcome"
MODEL_TEXT = "model-text"
_FEWEST_WORDS = 3  # A shorter answer is more likely a decision than a wording.
_PROVIDER_ID = re.compile(r'"(?:id|call_id)": ?"((?:resp|msg|rs|fc|call|toolu|chatcmpl)[_-][\w-]{8,})"')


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
    texts = [_prose(side) if MODEL_TEXT in may_vary else [] for side in (olds, news)]

    def is_free(change: Difference) -> bool:
        is_wording = (
            any(texts) and change.where != OUTCOME and _without(change.old, texts[0]) == _without(change.new, texts[1])
        )
        return is_wording or any(_names(pattern, change) for pattern in may_vary)

    return [replace(each, may_vary=each.kind == "changed" and is_free(each)) for each in changes]


def _names(pattern: str, change: Difference) -> bool:
    """A pattern names an effect, or a field by any part of its path, or both. It covers all that is within."""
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


def _prose(runs: Sequence[Run]) -> list[str]:
    """Return what the models said in words, as it stands in text and in JSON, and their ids, with the longest first."""
    said = {step.answer.text.strip() for run in runs for step in run.steps if step.answer}
    prose = [text for text in said if len(text.split()) >= _FEWEST_WORDS and not _is_data(text)]
    escaped = (json.dumps(text, ensure_ascii=only)[1:-1] for text in prose for only in (True, False))
    return sorted({*prose, *escaped, *_ids(runs)}, key=len, reverse=True)


def _ids(runs: Sequence[Run]) -> set[str]:
    """Return the ids that providers gave to answers and tool calls, which a program keeps with its history."""
    steps = [(step, step.answer) for run in runs for step in run.steps if step.answer]
    chosen = json.dumps([[answer.text, *(call.arguments for call in answer.tool_calls)] for _, answer in steps])
    bodies = (step.contents().output.decode(errors="replace") for step, _ in steps)
    return {id_ for body in bodies for id_ in _PROVIDER_ID.findall(body) if id_ not in chosen}


def _is_data(text: str) -> bool:
    return text.startswith("```") or isinstance(decode_json(text), dict | list)


def _without(value: Any, texts: Sequence[str]) -> Any:
    if not isinstance(value, str):
        return [json.dumps(value, sort_keys=True)]
    for text in texts:
        value = value.replace(text, "\0")
    return value.strip()
