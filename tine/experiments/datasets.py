"""Datasets: an eval that starts from a file of cases, with no recording."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from msgspec import UNSET

from tine import settings
from tine.api import Repo, Run, open
from tine.api.run import Command, words
from tine.errors import InputError
from tine.experiments.case_files import Row, read_rows
from tine.experiments.scorecard import WANTED, Scorecard, combined
from tine.experiments.scoring import Assertion, Judge, ResultClass, canonical
from tine.experiments.trials import Case, Result, Trial
from tine.providers.wire import as_text, decode_json
from tine.runtime.case import check_python, column_name, entry_command, store_cases

_EXPECTED = "expected"
_PLACE = re.compile(r"\{(\w[\w -]*)\}")


def dataset(
    file: str | os.PathLike[str], *, entry: str | None = None, command: Command | None = None, repo: Repo | None = None
) -> list[Case]:
    """Return the cases in a CSV or JSON Lines file, which `evaluate` and `ab` take in place of runs.

    The columns are the arguments of `entry`, which is MODULE:FUNCTION, or fill each {column} in `command`. The column
    `expected` holds the wanted outcome.
    """
    if (entry is None) == (command is None):
        raise InputError("a dataset needs one program to run", "give --entry MODULE:FUNCTION, or a command after --")
    template = entry_command(entry or "") if command is None else words(command)
    check_python(template)
    places = {column_name(name) for word in template for name in _PLACE.findall(word)}
    rows = read_rows(Path(file), {_EXPECTED, *places}, needs_header=True)
    if not rows:
        raise InputError(f"{file} holds no case", "write the names of the columns, and then one case in each row")
    parts = [_split(row, f"{file}, line {row.line},") for row in rows]
    started: list[tuple[Sequence[str], Mapping[str, Any] | None]]
    if command is None:
        started = [(template, columns) for columns, _ in parts]
    else:
        started = [(line, None) for line in _commands(template, [columns for columns, _ in parts], rows, file)]
    repo = repo or open()
    ids = store_cases(repo._store, started, settings.load())
    runs = (Run(repo._store, repo._store, id_) for id_ in ids)
    return [
        Case(f"{file}:{row.line}", run, wanted=wanted) for row, run, (_, wanted) in zip(rows, runs, parts, strict=True)
    ]


def _split(row: Row, where: str) -> tuple[dict[str, Any], Any]:
    """Return a row's columns, and its expected outcome. An empty cell expects nothing."""
    if not isinstance(row.value, dict):
        raise InputError(f"{where} is no object", 'write a case as {"question": "...", "expected": "..."}')
    columns = {name: value for name, value in row.value.items() if column_name(name) != _EXPECTED}
    wanted = next((value for name, value in row.value.items() if name not in columns), UNSET)
    misnamed = next((name for name in columns if column_name(name).startswith("expect")), None)
    if wanted is UNSET and misnamed:  # Every case would pass unchecked.
        raise InputError(f"{where} has a column {misnamed!r}, and none named expected", "rename it, or add that")
    if isinstance(wanted, str):
        wanted = wanted.strip() or UNSET
    return columns, UNSET if wanted is None else wanted


def _commands(
    template: Sequence[str], cases: Sequence[Mapping[str, Any]], rows: Sequence[Row], file: object
) -> list[list[str]]:
    """Braces that hold no column's name stay as they are, as in a line of Python, unless they are the whole word."""
    known = {column_name(name) for columns in cases for name in columns}
    places = [found for word in template for found in _PLACE.finditer(word)]
    hint = f"the columns are {', '.join(sorted(known)) or 'none'}"
    if typo := next(
        (p for p in places if column_name(p[1]) not in known and p[0] == p.string.rpartition("=")[2]), None
    ):
        raise InputError(f"{file} has no column for {typo[0]}", hint)
    used = known & {column_name(place[1]) for place in places}
    if not used:
        raise InputError("the command takes nothing from the dataset", f"write {{column}} in it; {hint}")
    commands = []
    for columns, row in zip(cases, rows, strict=True):
        cells = {column_name(name): "" if value is None else as_text(value) for name, value in columns.items()}
        if missing := used - cells.keys():
            raise InputError(f"{file}, line {row.line}, has no {min(missing)}", "give it to every case")
        commands.append([template[0], *(_filled(word, cells) for word in template[1:])])
    return commands


def _filled(word: str, cells: Mapping[str, str]) -> str:
    return _PLACE.sub(lambda place: cells.get(column_name(place[1]), place[0]), word)


def judged(trial: Trial, run: Run, scorecard: Scorecard, *, reused: bool) -> Result:
    """Hold a case's run to what is expected of it, and label the run with that."""
    ending, wanted = run.outcome, trial.case.wanted
    mark = scorecard.mark(run, run) if scorecard.scorers else None
    outcome = next(each for each in (ending.label, ending.result, ending.stdout.strip()) if each is not None)
    scores = [mark.score] if mark else []
    # A scorer of the user's own says what the outcome is, unless it gives a verdict where words are expected.
    is_outcome = "" in scorecard.scorers and not isinstance(scorecard.scorers[""], Assertion | Judge)
    if mark and (wanted is UNSET or (is_outcome and isinstance(_like(wanted, mark.now), type(mark.now)))):
        outcome, scores = mark.now, scores if wanted is UNSET else []
    # A scorer's no is a failure, since no recording shows that it was so before. An assertion's is in `unmet`.
    verdicts = {} if not (mark and scores) else {"": mark.now} if "" in scorecard.scorers else mark.now
    noes = [
        name for name, now in verdicts.items() if now is False and not isinstance(scorecard.scorers[name], Assertion)
    ]
    class_: ResultClass = "same-outcome"
    reason = "" if mark else "nothing is expected of it, and it ran to its end"
    if wanted is not UNSET:
        wanted, reason = _like(wanted, outcome), ""
        scores.append(float(canonical(outcome) == canonical(wanted)))
        class_ = "same-outcome" if scores[-1] else "outcome-flip"
        if canonical(run.labels.get(WANTED)) != canonical(wanted):
            run.label(**{WANTED: wanted})
    if noes and class_ == "same-outcome":
        class_, reason = "outcome-flip", f"{', '.join(noes) or 'the scorer'} says no"
    if ending.exit_code:
        class_, reason, scores = "error", ending.exception or f"the exit code is {ending.exit_code}", [0.0]
    is_wrong = class_ != "same-outcome" or bool(mark and mark.unmet)
    return Result(
        trial.case.name,
        run.id,
        class_,
        reason,
        trial=trial.number,
        rerun=run,
        outcome=outcome,
        expected=None if wanted is UNSET else wanted,
        score=combined(scores or [1.0]),
        reused=reused,
        direction=None
        if wanted is UNSET and not (scorecard.asserts or noes)
        else "regressed"
        if is_wrong
        else "unchanged",
        made_up=sum(step.made_up for step in run.steps),
        scores=mark.scores if mark else {},
        unmet=mark.unmet if mark else (),
        of_dataset=True,
    )


def _like(wanted: Any, outcome: Any) -> Any:
    """Return the expected outcome in the type of the real one, since a table spells everything as text."""
    if isinstance(outcome, str):
        return as_text(wanted) if isinstance(wanted, int | float) else wanted
    if isinstance(wanted, str):
        wanted = decode_json(
            wanted.lower() if isinstance(outcome, bool) and wanted.lower() in ("true", "false") else wanted
        )
    return outcome if {type(wanted), type(outcome)} == {int, float} and wanted == outcome else wanted
