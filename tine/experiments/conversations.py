"""A session as one case. Its turns are tried in order, and each sees the new answers to those before it."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any

from tine.api import Run, Step
from tine.experiments.scoring import CLASSES
from tine.experiments.trials import Case, Result, Trial
from tine.history.contents import plain_json
from tine.providers import provider_of
from tine.providers.earlier_turns import ChangedTurn, conversation_of
from tine.providers.wire import events, mapping, string

_OF_ONE_STEP = ("result", "prompt")  # These edits are for the first turn alone.


def by_session(suite: Iterable[Case]) -> list[Case]:
    """Join the cases that share a session. An import has no program that could go on from a new answer."""
    groups: dict[object, list[Case]] = defaultdict(list)
    for n, case in enumerate(suite):
        run = case.run
        groups[(run.app, run.session) if run and run.session and not run.manifest.imported else n].append(case)

    def joined(turns: list[Case]) -> Case:
        turns.sort(key=lambda turn: _began(turn.run) if turn.run else 0)
        first = turns[0].run
        return Case(f"session {first and first.session}", first, turns=turns)

    return [turns[0] if len(turns) == 1 else joined(turns) for turns in groups.values()]


def turn_trials(trial: Trial) -> list[Trial]:
    """Return a trial for each turn, as it is if no earlier answer changes. A fork point is one of the first turn."""
    later = [(None, {k: v for k, v in edits.items() if k not in _OF_ONE_STEP}) for _, edits in trial.forks]
    trials = []
    for n, turn in enumerate(trial.case.turns):
        asks_a_model = bool(turn.run and _model_steps(turn.run))
        trials.append(Trial(turn, (later if n else trial.forks) if asks_a_model else (), trial.number))
    return trials or [trial]


def converse(trial: Trial, attempt: Callable[[Trial], Result]) -> Result:
    """Try each turn through `attempt`, up to the first that has no outcome, and return them as one result."""
    changed: list[ChangedTurn] = []
    results: list[Result] = []
    for each in turn_trials(trial):
        original = each.case.run
        if changed and original and _model_steps(original):
            each = replace(each, forks=[*each.forks, (None, {"earlier_turns": list(changed)})])
        results.append(result := attempt(each))
        if not (original and result.rerun and result.score is not None):
            break
        if turn := _change(original, result.rerun):
            changed.append(turn)
    return _joined(trial, results)


def answer_of(run: Run) -> str:
    """Return what the model said last."""
    return next((step.answer.text.strip() for step in reversed(_model_steps(run)) if step.answer), "")


def _began(run: Run) -> int:
    """A rerun that has taken a turn's place in a suite is younger than the later turns."""
    return run.manifest.warm.began if run.manifest.warm else run._record.created


def _model_steps(run: Run) -> list[Step]:
    return [step for step in run.steps if step.kind == "model" and not step.failed]


def _change(original: Run, rerun: Run) -> ChangedTurn:
    steps = [_model_steps(run) for run in (original, rerun)]
    if original == rerun or not all(steps):
        return {}
    pairs: dict[str, list[Any]] = {
        "user": [_question(each[0]) for each in steps],
        "assistant": [answer_of(original), answer_of(rerun)],
        "items": [*map(_tool_items, steps)],
        "response_id": [_response_id(each[-1]) for each in steps],
    }
    return {name: pair for name, pair in pairs.items() if pair[0] and pair[0] != pair[1]}


def _question(step: Step) -> str:
    return next((message.text.strip() for message in reversed(step.messages()) if message.role == "user"), "")


def _tool_items(steps: Sequence[Step]) -> list[Any]:
    """Return what a turn's last request holds beyond its first."""
    call = steps[0]._record.call
    if not (call and (provider := provider_of(call.api))):
        return []
    first, last = (conversation_of(provider, mapping(plain_json(steps[n].contents().input))) for n in (0, -1))
    return last[len(first) :]


def _response_id(step: Step) -> str:
    call = step._record.call
    found = (mapping(event.get("response", event)).get("id") for event in events(step.contents().output))
    return string(next(filter(None, found), "")) if call and call.api == "openai-responses" else ""


def _joined(trial: Trial, turns: Sequence[Result]) -> Result:
    worst = max(turns, key=lambda turn: CLASSES.index(turn.class_))
    scores, outcomes = [turn.score for turn in turns if turn.score is not None], [turn.outcome for turn in turns]
    is_whole = len(scores) == len(trial.case.turns)
    are_verdicts = all(isinstance(outcome, bool) for outcome in outcomes)
    told = [f"turn {turns.index(worst) + 1}: {worst.reason or worst.class_}"] if worst.class_ in CLASSES[2:] else []
    return replace(
        worst,
        name=trial.case.name,
        reason="; ".join([*told, *_reused_messages(trial, turns)]),
        outcome=all(outcomes) if are_verdicts else outcomes,
        expected=all(turn.expected for turn in turns) if are_verdicts else [turn.expected for turn in turns],
        score=(min(scores) if set(scores) <= {0, 1} else fmean(scores)) if is_whole else None,
        reused=all(turn.reused for turn in turns),
        turns=turns,
    )


def _reused_messages(trial: Trial, turns: Sequence[Result]) -> list[str]:
    """The user of the recording was answering something else, so a later turn may no longer make sense."""
    numbers = [
        str(n + 1)
        for n, (case, turn) in enumerate(zip(trial.case.turns, turns[:-1], strict=False), 1)
        if case.run and turn.rerun and answer_of(case.run) != answer_of(turn.rerun)
    ]
    return [f"the answer changed under the user's recorded message in turn {', '.join(numbers)}"] if numbers else []
