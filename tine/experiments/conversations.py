"""A session as one case. Its turns are tried in order, and each sees the new answers to those before it."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

from tine.api import Run, Step
from tine.engine.effect_changes import Difference
from tine.errors import TineError
from tine.experiments.scorecard import Mark, combined, worst
from tine.experiments.scoring import CLASSES, FAILING, canonical, effects
from tine.experiments.simulated_user import Exchange, SimulatedUser
from tine.experiments.trials import Case, Fork, Result, Trial, original_of
from tine.history.contents import plain_json
from tine.providers import provider_of
from tine.providers.earlier_turns import ChangedTurn, conversation_of
from tine.providers.wire import events, mapping, string

Attempt = Callable[[Trial], Result]
Compare = Callable[[Sequence[Run], Sequence[Run]], tuple[Mark, list[Difference]]]  # It takes whole conversations.

_OF_ONE_STEP = ("result", "prompt")  # These edits are for the first turn alone.


def by_session(suite: Iterable[Case], *, even_alone: bool = False) -> list[Case]:
    """Join the cases that share a session. An import has no program that could go on from a new answer."""
    groups: dict[object, list[Case]] = defaultdict(list)
    for n, case in enumerate(suite):
        run = case.run
        groups[(run.app, run.session) if run and run.session and not run.manifest.imported else n].append(case)

    def joined(turns: list[Case]) -> Case:
        turns.sort(key=lambda turn: _began(turn.run) if turn.run else 0)
        first = turns[0].run
        if len(turns) > 1:
            return Case(f"session {first and first.session}", first, turns=turns)
        return replace(turns[0], turns=turns) if even_alone and first and not first.manifest.imported else turns[0]

    return [*map(joined, groups.values())]


def turn_trials(trial: Trial) -> list[Trial]:
    """Return a trial for each turn, as it is if no earlier answer changes. A fork point is one of the first turn."""
    trials = []
    for n, turn in enumerate(trial.case.turns):
        asks_a_model = bool(turn.run and _model_steps(turn.run))
        trials.append(Trial(turn, (_later(trial) if n else trial.forks) if asks_a_model else (), trial.number))
    return trials or [trial]


def converse(trial: Trial, attempt: Attempt, compare: Compare, user: SimulatedUser | None) -> Result:
    """Try each turn through `attempt`, up to the first that has no outcome, and return them as one result.

    With a `user`, the recorded messages are used only for as long as the agent answers as it did.
    """
    changed: list[ChangedTurn] = []
    results: list[Result] = []
    planned = turn_trials(trial)
    for each in planned:
        original = each.case.run
        results.append(result := attempt(_after(each, changed)))
        if not (original and result.rerun and result.score is not None):
            break
        changed += filter(None, [_change(original, result.rerun)])
        if user and answer_of(original) != answer_of(result.rerun):
            return _played(trial, results, changed, attempt, compare, user)
    return _joined(trial, results) if planned[1:] else results[0]


def exchanges(runs: Iterable[Run | None]) -> list[Exchange]:
    return [(_question(steps[0]), answer_of(run)) for run in runs if run and (steps := _model_steps(run))]


def answer_of(run: Run) -> str:
    """Return what the model said last."""
    return next((step.answer.text.strip() for step in reversed(_model_steps(run)) if step.answer), "")


def _later(trial: Trial) -> list[Fork]:
    return [(None, {k: v for k, v in edits.items() if k not in _OF_ONE_STEP}) for _, edits in trial.forks]


def _after(turn: Trial, changed: Sequence[ChangedTurn]) -> Trial:
    if changed and turn.case.run and _model_steps(turn.case.run):
        return replace(turn, forks=[*turn.forks, (None, {"earlier_turns": list(changed)})])
    return turn


def _played(
    trial: Trial,
    results: list[Result],
    changed: list[ChangedTurn],
    attempt: Attempt,
    compare: Compare,
    user: SimulatedUser,
) -> Result:
    """Go on with the simulated user's messages, each in a recorded turn. The last turn also carries any extra ones."""
    turns = trial.case.turns
    originals = [original_of(turn.run) for turn in turns if turn.run]
    asking = [n for n, run in enumerate(originals) if _model_steps(run)]
    recorded, limit, played = exchanges(originals), user.limit(len(asking)), 0
    carrier, before_last = len(results) - 1, changed[:-1]
    added: list[ChangedTurn] = []
    is_over = False
    while len(so_far := exchanges(result.rerun for result in results)) < limit:
        try:
            message = user.reply(originals[0], recorded, so_far, trial.number)
        except TineError as error:
            results.append(Result(trial.case.name, originals[0].id, "error", str(error), exit_code=error.exit_code))
            return _joined(trial, results)
        if is_over := message is None:
            break
        if following := [n for n in asking if n > carrier]:
            carrier, before_last = following[0], list(changed)
        else:
            added.append({"added": so_far[-1]})
        asked = Trial(turns[carrier], [*_later(trial), (None, {"prompt": message})], trial.number)
        results.append(result := attempt(_after(asked, before_last + added)))
        played += 1
        if not (result.rerun and result.score is not None):
            return _joined(trial, results)
        changed += filter(None, [_change(originals[carrier], result.rerun)])
    reruns = [result.rerun for result in results if result.rerun]
    mark, changes = compare(originals, reruns)
    new = sorted(set(effects(*reruns)) - set(effects(*originals)))
    told = [f"attempts {', '.join(new)}"] if new else []
    # Only the last turns' endings are compared, so a crash before them would go unseen.
    failures = [f"turn {n} fails: {why}" for n, why in enumerate(map(_failure, reruns), 1) if why]
    if len(failures) > sum(bool(_failure(run)) for run in originals):
        told, mark = [*told, *failures], replace(mark, score=0.0, direction="regressed")
    told.append(f"a model played the user in {played} of {len(results)} turns, where the recording has {len(turns)}")
    return replace(
        results[-1],
        name=trial.case.name,
        class_="new-effect"
        if new
        else "same-outcome"
        if canonical(mark.was) == canonical(mark.now) and mark.direction != "regressed"
        else "outcome-flip",
        reason="; ".join(told if is_over else [*told, "the limit of turns ended it"]),
        first_difference=None,
        played=played,
        changes=changes,
        **mark.fields(),
        **_totals(results),
    )


def _failure(run: Run) -> str:
    status = mapping(run.result).get("status")
    if isinstance(status, int) and status >= 500 and not run.outcome.exception:
        return f"the status is {status}"
    return run.outcome.exception or (f"the exit code is {run.outcome.exit_code}" if run.outcome.exit_code else "")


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
    """A turn that improved is no failure, so any other turn that differs counts before it."""
    lowest = max(turns, key=lambda turn: (turn.class_ in FAILING and not turn._is_excused, CLASSES.index(turn.class_)))
    scores, outcomes = [turn.score for turn in turns if turn.score is not None], [turn.outcome for turn in turns]
    is_whole = len(scores) == len(turns) == len(trial.case.turns)
    are_verdicts = all(isinstance(outcome, bool) for outcome in outcomes)
    told = [f"turn {turns.index(lowest) + 1}: {lowest.reason or lowest.class_}"] if lowest.class_ in FAILING else []
    direction = worst(turn.direction for turn in turns)
    if direction == "improved" and lowest.class_ in FAILING and lowest.direction != "improved":
        direction = lowest.direction
    return replace(
        lowest,
        name=trial.case.name,
        reason="; ".join([*told, *_reused_messages(trial, turns)]),
        outcome=all(outcomes) if are_verdicts else outcomes,
        expected=all(turn.expected for turn in turns) if are_verdicts else [turn.expected for turn in turns],
        score=combined(scores) if is_whole else None,
        scores={name: combined([turn.scores[name] for turn in turns]) for name in lowest.scores} if is_whole else {},
        unmet=[*dict.fromkeys(name for turn in turns for name in turn.unmet)],
        direction=direction,
        changes=[replace(change, turn=n) for n, turn in enumerate(turns, 1) for change in turn.changes],
        **_totals(turns),
    )


def _totals(turns: Sequence[Result]) -> dict[str, Any]:
    made_up = sum(turn.made_up for turn in turns)
    return {"reused": all(turn.reused for turn in turns), "made_up": made_up, "turns": turns}


def _reused_messages(trial: Trial, turns: Sequence[Result]) -> list[str]:
    """The user of the recording was answering something else, so a later turn may no longer make sense."""
    numbers = [
        str(n + 1)
        for n, (case, turn) in enumerate(zip(trial.case.turns, turns[:-1], strict=False), 1)
        if case.run and turn.rerun and answer_of(case.run) != answer_of(turn.rerun)
    ]
    return [f"the answer changed under the user's recorded message in turn {', '.join(numbers)}"] if numbers else []
