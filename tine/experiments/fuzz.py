"""Fuzz: it forks one run at a step many times, each with a variant of what the agent was told there."""

import copy
import json
import os
import random
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from difflib import SequenceMatcher
from pathlib import Path
from typing import Any, Unpack

from tine.api import Run
from tine.errors import InputError
from tine.experiments.budget import Spending
from tine.experiments.case_files import read_rows
from tine.experiments.observations import Observation, observed_at
from tine.experiments.scheduler import ExperimentOptions, Scheduler
from tine.experiments.scoring import canonical
from tine.experiments.trials import Case, Given, Result, Tally, Trial, check_any_ran, check_trials, single, tallies
from tine.history.contents import plain_json
from tine.providers.wire import as_text
from tine.runtime.case import column_name

_COLUMNS = ("variant", "prompt", "text", "value", "result")
_FAILED = "the service is unavailable"
_MAX_SHRINKING_TRIALS = 30
_WORDS = re.compile(r"\w+|\W")


@dataclass(frozen=True)
class Variant:
    """One trial of a fuzz, in which `target` had `value`."""

    target: str
    mutation: str
    value: Any
    result: Result


@dataclass(frozen=True)
class Fuzzing:
    """The result of `fuzz`. `shrunk` is a small change that flips the outcome, and replaces the value `original`."""

    run: str
    at: int
    outcomes: Sequence[Tally]
    variants: Sequence[Variant]
    shrunk: Variant | None
    original: Any
    spent: Spending
    judged_by: str | None

    @property
    def flips(self) -> list[Variant]:
        """The variants that changed the outcome."""
        return [variant for variant in self.variants if variant.result.flipped]


def fuzz(
    run: Given,
    at: int,
    *,
    trials: int | None = None,
    seed: int = 0,
    variants: str | os.PathLike[str] | Iterable[Any] | None = None,
    target: str | None = None,
    shrink: bool = True,
    **options: Unpack[ExperimentOptions],
) -> Fuzzing:
    """Vary what a run was told at step `at`, and count the outcomes.

    `target` is prompt, system or tool:NAME. `variants` is a file or the values, which the trials take in turn.
    """
    given = read_variants(Path(variants)) if isinstance(variants, str | os.PathLike) else list(variants or ())
    trials = (len(given) or 20) if trials is None else trials
    check_trials(trials)
    with Scheduler(**options) as scheduler:
        case, found = single(run, scheduler.repo)
        targets = _targets(found, at, target, only_one=bool(given))
        if given:
            chosen = [(targets[0], "given", _fitted(targets[0], given[k % len(given)])) for k in range(trials)]
        else:
            chance, kind = random.Random(seed), found.step(at).kind
            chosen = [_mutation(chance, targets, kind) for _ in range(trials)]
        results = scheduler.results([Trial(case, [(at, s.edit(value))], k) for k, (s, _, value) in enumerate(chosen)])
        check_any_ran(results)
        tried = [Variant(seen.target, how, value, r) for (seen, how, value), r in zip(chosen, results, strict=True)]
        flipped = [variant for variant in tried if variant.result.flipped]
        small, original = None, None
        # A flip that comes with no change at all is the model's own noise.
        if shrink and flipped and not scheduler.results([Trial(case, [(at, {})])])[0].flipped:
            first = min(flipped, key=lambda variant: variant.mutation in ("empty", "failure"))
            seen = next(seen for seen in targets if seen.target == first.target)
            small = _smallest_flip(scheduler, case, seen, first, first_number=trials)
            original = seen.value if small else None
    return Fuzzing(found.id, at, tallies(results), tried, small, original, scheduler.spent, scheduler.judged_by)


def _smallest_flip(
    scheduler: Scheduler, case: Case, seen: Observation, variant: Variant, *, first_number: int
) -> Variant | None:
    """Shrink a variant that flipped the outcome. A flip counts only if it comes twice in a row."""
    numbers, results = iter(range(first_number, first_number + _MAX_SHRINKING_TRIALS)), dict[str, Result]()

    def flips(value: Any) -> bool:
        for _ in range(2):
            number = next(numbers, None)
            if number is None:
                return False
            [result] = scheduler.results([Trial(case, [(seen.step, seen.edit(value))], number)])
            if not result.flipped:
                return False
        results.setdefault(canonical(value), result)
        return True

    if not flips(variant.value):
        return None
    small = variant.value if variant.mutation == "failure" else shrunk(seen.value, variant.value, flips)
    return replace(variant, value=small, result=results.get(canonical(small), variant.result))


def _targets(run: Run, at: int, wanted: str | None, only_one: bool) -> list[Observation]:
    step = run.step(at)
    found = {seen.target: seen for seen in observed_at(run, step)}
    for message in step.contents().messages:  # A prompt from an earlier turn can be varied too.
        if target := {"user": "prompt", "system": "system"}.get(message.role):
            earlier = Observation(at, target, target, message.text)
            found[target] = earlier if target == "prompt" else found.get(target, earlier)
    if wanted is None and only_one:
        wanted = "result" if "result" in found else "prompt"
    targets = [seen for name, seen in found.items() if name == wanted or (wanted is None and name != "system")]
    if not targets:
        hint = f"it has {', '.join(found)}" if found else "choose a model call, a tool or a request"
        raise InputError(f"step {at} has no {wanted or 'prompt or result'} to vary", hint)
    return targets


def _fitted(seen: Observation, value: Any) -> Any:
    if seen.target == "result":
        return plain_json(value.encode()) if isinstance(value, str) and not isinstance(seen.value, str) else value
    return as_text(_unwrapped(value, _COLUMNS) if seen.target in ("prompt", "system") else value)


def _mutation(chance: random.Random, targets: Sequence[Observation], step_kind: str) -> tuple[Observation, str, Any]:
    for _ in range(20):  # Some mutations leave a short value as it was.
        seen = chance.choice(targets)
        how = chance.choice(_OF_PROMPTS if seen.target in ("prompt", "system") else _OF_RESULTS)
        value = _failure(step_kind) if how == "failure" else mutated(chance, how, seen.value)
        if value != seen.value:
            break
    return seen, how, value


def _failure(step_kind: str) -> Any:
    if step_kind == "model":
        return f"Error: {_FAILED}"
    if step_kind == "http":
        return {"$answer": {"status": 503, "body": _FAILED}}
    return {"$answer": {"status": 0, "failure": {"type": "ConnectionError", "message": _FAILED}}}


def _typos(chance: random.Random, text: str) -> str:
    letters = list(text)
    places = [n for n, letter in enumerate(letters[:-1]) if letter.isalnum()]
    for n in chance.sample(places, min(len(places), 1 + len(places) // 25)):
        here, after = letters[n : n + 2]
        letters[n : n + 2] = chance.choice([(after, here), ("", after), (here * 2, after)])
    return "".join(letters)


def _case(chance: random.Random, text: str) -> str:
    return chance.choice([text.upper(), text.lower(), text.title(), text.swapcase()])


def _order(chance: random.Random, text: str) -> str:
    sentences = re.split(r"(?<=[.!?\n])\s+", text)
    pieces = sentences if len(sentences) > 1 else text.split()
    return " ".join(chance.sample(pieces, len(pieces)))


def _truncation(chance: random.Random, text: str) -> str:
    return text[: chance.randint(min(1, len(text)), max(min(1, len(text)), len(text) - 1))]


_OF_TEXT = {"typos": _typos, "case": _case, "order": _order, "truncation": _truncation}
_OF_PROMPTS = tuple(_OF_TEXT)
_OF_RESULTS = (*_OF_TEXT, "empty", "failure")


def mutated(chance: random.Random, kind: str, value: Any) -> Any:
    """Return the value with one mutation. JSON keeps its shape, so that more than the agent's parser is tested."""
    if kind == "empty":
        return type(value)() if isinstance(value, str | list | dict) else None
    if isinstance(value, str):
        return _OF_TEXT[kind](chance, value)
    holder = [copy.deepcopy(value)]
    places = list(_places(holder))
    lists = [parent[key] for parent, key in places if isinstance(parent[key], list) and len(parent[key]) > 1]
    texts = [(parent, key) for parent, key in places if isinstance(parent[key], str) and parent[key]]
    if lists and kind == "order":
        chance.shuffle(chance.choice(lists))
    elif lists and kind == "truncation":
        chosen = chance.choice(lists)
        del chosen[chance.randrange(1, len(chosen)) :]
    elif texts:
        parent, key = chance.choice(texts)
        parent[key] = _OF_TEXT[kind](chance, parent[key])
    return holder[0]


def _places(value: Any) -> Iterator[tuple[Any, Any]]:
    for key in list(value) if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        if key != "$":  # That key names a type.
            yield value, key
            yield from _places(value[key])


def shrunk(original: Any, variant: Any, flips: Callable[[Any], bool]) -> Any:
    """Delta debugging (Zeller and Hildebrandt, 2002) over the words in which the variant differs from the original."""
    is_text = isinstance(original, str) and isinstance(variant, str)
    old, new = (_WORDS.findall(value if is_text else json.dumps(value)) for value in (original, variant))
    pieces: list[tuple[str, str]] = []  # Each is a piece of the original, and its form in the variant.
    for op, a0, a1, b0, b1 in SequenceMatcher(None, old, new, autojunk=len(old) > 2000).get_opcodes():
        if op == "equal" or not is_text:
            pieces.append(("".join(old[a0:a1]), "".join(new[b0:b1])))
        else:
            removed, added = _with_spaces(old[a0:a1]), _with_spaces(new[b0:b1])
            if len(removed) == len(added):  # Each word was altered. Half of that change would run two words together.
                pieces += zip(removed, added, strict=True)
            else:
                pieces += [(word, "") for word in removed] + [("", word) for word in added]

    def made(changes: list[int]) -> Any:
        chosen = set(changes)
        text = "".join(now if n in chosen else was for n, (was, now) in enumerate(pieces))
        return text if is_text else json.loads(text)

    def still_flips(changes: list[int]) -> bool:
        try:
            value = made(changes)
        except ValueError:
            return False
        return bool(changes) and flips(value)

    changes = [n for n, (was, now) in enumerate(pieces) if was != now]
    size = len(changes) // 2
    while size:
        rests = (changes[:start] + changes[start + size :] for start in range(0, len(changes), size))
        smaller = next(filter(still_flips, rests), None)
        changes, size = (changes, size // 2) if smaller is None else (smaller, min(size, len(smaller) // 2))
    return made(changes)


def _with_spaces(words: list[str]) -> list[str]:
    return re.findall(r"\s*\S+\s*|\s+", "".join(words))


def read_variants(path: Path) -> list[Any]:
    """Read one variant from each line or row. A table or a JSON object may hold it under a name in `_COLUMNS`."""
    found = []
    for row in read_rows(path, _COLUMNS, needs_header=False):
        # Beside other keys, "text", "value" and "result" may be fields of a result that is meant whole.
        is_whole = isinstance(row.value, dict) and len(row.value) > 1 and not row.is_of_table
        value = _unwrapped(row.value, _COLUMNS[:2] if is_whole else _COLUMNS)
        found += [] if row.is_of_table and not value.strip() else [value]
    if not found:
        raise InputError(f"{path} holds no variant", "write one in each line")
    return found


def _unwrapped(value: Any, names: Sequence[str]) -> Any:
    columns = {column_name(name): item for name, item in value.items()} if isinstance(value, dict) else {}
    return next((columns[name] for name in names if name in columns), value)
