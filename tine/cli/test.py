"""`promote`, `label`, `gate`, `accept`, `eval` and `monitor`, which test today's code and models against a suite."""

import os
import time
from typing import Any

import click

import tine
from tine.cli import options, report, runner, values
from tine.cli.context import CliContext, TakesCommand, command
from tine.cli.runner import ExperimentRunner
from tine.errors import InputError


@command()
@options.run
@click.option("--to", required=True, metavar="DIR", help="The suite.")
@click.option("--name", metavar="NAME", help="The file's name. Default: the run's id.")
@options.owner
def promote(cli: CliContext, run: str, to: str, name: str | None, owner: dict[str, Any]) -> None:
    """Put a run in a suite: a folder of .tine files, fit for git.

    \b
    Example:
      tine promote --to golden --name broken-kettle
    """
    if owner:
        turns = enumerate(options.recordings(cli, owner, run), 1)
        named = {found: name and f"{name}-{n}" for n, found in turns}
    else:
        named = {cli.repo.get(run): name}
    files = [{"run": found.id, "file": str(tine.promote(found, to, name=each))} for found, each in named.items()]
    lines = (f"Promoted {report.text.run_id(file['run'])} to {report.text.one_line(file['file'])}" for file in files)
    cli.say(lambda: files[-1] | {"runs": files}, lines)


@command()
@click.argument("words", nargs=-1, required=True, metavar="[RUN] KEY=VALUE...")
def label(cli: CliContext, words: tuple[str, ...]) -> None:
    """Say afterwards what a run came to. The key `outcome` is what it should have come to.

    \b
    Example:
      tine label run.tine outcome=refunded disputed=true
    """
    from tine.objects.ids import short
    from tine.store.retention import PROMOTED

    run, pairs = ("HEAD", words) if "=" in words[0] else (words[0], words[1:])
    if not pairs:
        raise InputError("there is no label to attach", "write KEY=VALUE")
    found = cli.repo.get(run)
    found.label(**values.assignments("a label", pairs))
    text = report.text
    lines = (text.labelled(text.one_line(key), text.one_line(text.value(given))) for key, given in found.labels.items())
    is_copied = not os.path.isfile(run) and PROMOTED + short(found.id) in cli.repo.refs()
    hint = [text.labelled("hint", "promote the run again, so that its file has the labels too")] if is_copied else []
    cli.say(lambda: {"run": found.id, "labels": found.labels}, [*lines, *hint])


@command(TakesCommand)
@runner.forbid
@runner.strict
@runner.may_vary
@runner.flags(live=False, summaries=True)
def gate(experiment: ExperimentRunner, **given: Any) -> int:
    """Replay a suite against today's code, offline.

    Exits with 1 if a run is in a forbidden class.

    \b
    Examples:
      tine gate golden --trust --junit report.xml
      tine gate golden --forbid outcome-flip,new-effect,error
    """
    return runner.exit_code(experiment.run("gate", experiment.runs, **given).failures)


@command(TakesCommand)
@runner.flags()
def accept(experiment: ExperimentRunner) -> int:
    """Take a change as intended, and bring a suite up to date.

    It reruns what no longer replays, and replaces its file. No effect is performed.

    \b
    Example:
      tine accept golden
    """
    result = experiment.run("accept", experiment.runs)
    return runner.exit_code([row for row in result.results if row.score is None])


@command(TakesCommand, name="eval")
@runner.at()
@click.option("--trials", type=int, default=1, metavar="K", help="For each run. Default: 1.")
@runner.forbid
@runner.strict
@runner.may_vary
@runner.simulate_user
@runner.max_turns
@options.simulate_tools
@click.option("--dataset", metavar="FILE", help="In place of RUNS: cases in CSV or JSON Lines, for --entry or CMD.")
@click.option("--entry", metavar="MODULE:FUNCTION", help="It is called with each case's columns.")
@options.edits
@runner.flags(summaries=True)
def evaluate(
    experiment: ExperimentRunner,
    at: int | None,
    edits: dict[str, Any],
    dataset: str | None,
    entry: str | None,
    **given: Any,
) -> int:
    """Try a change on many runs, and score them.

    Each is served up to its fork point or first difference, and live after it.

    \b
    Examples:
      tine eval golden --dry-run
      tine eval golden --at 4 --model candidate --trials 3 --max-cost 2
      tine eval --app support --since 1d --system @new.txt --assert 'outcome == "refunded"'
      tine eval --dataset cases.csv --entry app:handle
    """
    if dataset is None and entry is not None:
        raise InputError("--entry needs cases", "add --dataset FILE")
    if dataset is not None and (at is not None or given["forbid"] is not None or given["simulate_user"]):
        raise InputError("--at, --forbid and --simulate-user need a recording", "promote the dataset's runs first")
    runs = experiment.runs if dataset is None else experiment.dataset(dataset, entry)
    result = experiment.run("eval", runs, at, edits, **given)
    if dataset is not None and all(row.exit_code == InputError.exit_code for row in result.results):
        return InputError.exit_code
    return runner.exit_code(result.failures)


@command(TakesCommand)
@runner.at(help="The fork point. Default: the first model step.")
@click.option("--once", is_flag=True, help="Check once and exit, with 1 for a new alert.")
@click.option("--every", default="1h", metavar="T", help="The time between checks. Default: 1h.")
@click.option(
    "--repeats", type=click.IntRange(0), default=3, metavar="K", help="Trials that confirm a flip. Default: 3."
)
@click.option("--webhook", metavar="URL", help="POST new alerts there, as JSON.")
@click.option("--history", metavar="FILE", help="Default: monitor.jsonl in the store.")
@runner.flags(named=False)
def monitor(experiment: ExperimentRunner, at: int | None, once: bool, every: str, **given: Any) -> int:
    """Rerun a suite on a schedule, and alert when the model changes.

    It always asks afresh, and alerts once if an outcome flips or an alias moves.

    \b
    Examples:
      tine monitor golden --once
      tine monitor golden --every 6h --webhook https://hooks.example.com/tine
    """
    seconds = values.span(every).total_seconds()
    while True:
        next_check = time.monotonic() + seconds
        result = experiment.run("monitor", experiment.runs, at, **given)
        if once:
            return int(bool(result.alerts))
        time.sleep(max(0, next_check - time.monotonic()))
