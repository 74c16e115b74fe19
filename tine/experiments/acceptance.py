"""Accept: it brings a suite up to date with a change that was intended."""

import glob
import json
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Unpack

from tine.api import Run, Step, diff
from tine.errors import InputError
from tine.experiments.budget import Spending
from tine.experiments.scheduler import ExperimentOptions, Scheduler
from tine.experiments.scoring import default_outcome
from tine.experiments.trials import Case, Result, Runs, Trial, cases
from tine.history.changes import Change
from tine.objects.model import NOT_PERFORMED
from tine.providers.wire import as_text

_LONGEST_STUB = 300


@dataclass(frozen=True)
class Update:
    """A file's run before and after, each as its outcome and its last words, and where the two first differ."""

    name: str
    before: str
    after: str
    changes: Sequence[Change]
    stubs: Sequence[str]  # The file is kept as it was until these flags give its effects an answer.


@dataclass(frozen=True)
class Acceptance:
    """The result of `accept`. `replaced` lists the files that it wrote again."""

    results: Sequence[Result]
    replaced: Sequence[str]
    spent: Spending
    updates: Sequence[Update] = ()


def accept(runs: Runs, **options: Unpack[ExperimentOptions]) -> Acceptance:
    """Replace each file that today's code does not replay by a rerun, which goes live at the first difference."""
    with Scheduler(**options) as scheduler:
        suite = cases(runs, scheduler.repo)
        if stray := next((case for case in suite if case.run and not case.file), None):
            raise InputError(f"{stray.name} is not a file of one run", "name a suite, or files in it")
        results, replaced, updates = [], [], []
        for case, result in zip(suite, scheduler.results([Trial(case) for case in suite]), strict=True):
            old, new = case.run, result.rerun
            if old and new and case.file and result.score is not None and result.class_ != "identical" and new != old:
                updates.append(update := _update(case, old, new))
                if objection := _objection(old, new, update):
                    result = replace(result, class_="error", reason=f"kept as it was, since {objection}", score=None)
                else:
                    if old.labels:
                        new.label(**old.labels)
                    new.save(case.file, promote=True)
                    replaced.append(case.name)
            results.append(result)
        return Acceptance(results, replaced, scheduler.spent, updates)


def _objection(old: Run, new: Run, update: Update) -> str | None:
    """Neither a missing package nor an answer to another request may become the behaviour that a suite demands."""
    if update.stubs:
        return "an effect has no answer of its own; give one with --stub, or record it again"
    if new.outcome.exception and not old.outcome.exception:
        return f"the code now raises {new.outcome.exception}; if that is intended, record it and promote it"
    return None


def _update(case: Case, old: Run, new: Run) -> Update:
    known = {step.key for step in old.steps}
    stubs = {step.name: _stub_for(step) for step in new.steps if step.key not in known and _lacks_an_answer(step)}
    first = next((step.changes for step in diff(old, new).walk() if step.op != "same"), ())
    return Update(case.name, _summary(old), _summary(new), first, [*stubs.values()])


def _lacks_an_answer(step: Step) -> bool:
    """A count of rows fits any write. SQLite takes no stub, and answers for itself where it has the database."""
    if step.kind == "file":
        return False
    if step._record.boundary == "postgres":
        return step.made_up and b'"rows"' in step.contents().output
    return step.made_up or step.error == NOT_PERFORMED


def _stub_for(step: Step) -> str:
    """Offer the made-up answer, for a person to check."""
    text = step.contents().output.decode(errors="replace")
    if step.error or len(text) > _LONGEST_STUB or not text.isprintable():
        text = "VALUE"
    elif '"$"' in text or text.startswith("@") or step.status not in (None, 200):
        text = json.dumps({"$answer": {"status": step.status or 200, "body": text}})
    elif not text:
        text = '""'
    pattern = glob.escape(step.name).replace("=", "?")
    return "--stub " + shlex.quote(f"{pattern}={text}")


def _summary(run: Run) -> str:
    answers = (step.answer.text for step in reversed(run.steps) if step.answer)
    words = run.outcome.exception or run.result or run.outcome.stdout.strip() or next(answers, "")
    return ": ".join(filter(None, [as_text(default_outcome(run)), as_text(words)]))
