"""`trust`, `hold`, `rm`, `gc` and `erase`, which decide what a store keeps."""

from typing import Any

import click

import tine
from tine.cli import options, report, values
from tine.cli.context import CliContext, command


@command()
@options.chosen_runs
def trust(cli: CliContext, runs: tuple[str, ...]) -> None:
    """Treat runs from elsewhere as your own.

    Their commands then run without asking, and their answers serve other runs from the cache.

    \b
    Example:
      tine trust incident
    """
    _say_runs(cli, "Trusted", cli.repo.trust(_required(runs)))


@command()
@options.chosen_runs
@click.option("--release", is_flag=True, help="End the hold.")
def hold(cli: CliContext, runs: tuple[str, ...], release: bool) -> None:
    """Keep runs from rm, gc and erase until they are released.

    \b
    Example:
      tine hold incident
    """
    verb, act = ("Released", cli.repo.release) if release else ("Holding", cli.repo.hold)
    _say_runs(cli, verb, act(runs or "HEAD"))


@command()
@options.chosen_runs
@click.option("--force", is_flag=True, help="Also a promoted run.")
@click.option("--undo", is_flag=True, help="Put deleted runs back, by id. Their names stay gone.")
def rm(cli: CliContext, runs: tuple[str, ...], force: bool, undo: bool) -> None:
    """Delete runs and their names. The next gc removes their bytes.

    \b
    Example:
      tine rm 3fa94c && tine gc
    """
    found = cli.repo.restore(_required(runs)) if undo else cli.repo.remove(_required(runs), force=force)
    _say_runs(cli, "Restored" if undo else "Deleted", found)


@command()
@click.option("--older-than", metavar="T", help="Also runs before then: 12h, 30d or a date.")
@click.option("--max-size", metavar="SIZE", help="Also the oldest runs, until the store fits: 500MB, 2GiB.")
@click.option("--dry-run", is_flag=True, help="Only say what would go.")
def gc(cli: CliContext, older_than: str | None, max_size: str | None, dry_run: bool) -> None:
    """Remove deleted runs, and give their disk space back.

    Named, held and promoted runs stay, and so does the parent of a fork that stays.

    \b
    Example:
      tine gc --older-than 30d --max-size 2GB --dry-run
    """
    before = None if older_than is None else values.moment(older_than)
    size = None if max_size is None else values.size_of(max_size)
    result = cli.repo.gc(older_than=before, max_size=size, dry_run=dry_run)
    lines = [*report.transfers.collection(result)]
    if size is not None and result.bytes_after > size:
        lines.append(f"  That is still over {report.transfers.size(size)}: what is left must stay.")
    cli.say(lambda: report.transfers.collection_document(result), lines)


@command()
@click.argument("run", required=False)
@click.option("--step", type=int, metavar="N", help="The first step that holds the payload.")
@options.session
@options.user
@click.option("--reason", metavar="TEXT", help="Kept in the erasure's note.")
@click.option("--dry-run", is_flag=True, help="Only say what would go, and what would remain.")
def erase(cli: CliContext, run: str | None, step: int | None, **given: Any) -> None:
    """Remove a user, a session, or a step's payload and all that repeats it, for good.

    A run that loses only a payload still verifies, and can no longer be replayed.

    \b
    Examples:
      tine erase --user ann --dry-run
      tine erase incident --step 2 --reason "request 4711"
    """
    result = cli.repo.erase(run, step, **given)
    lines = report.transfers.erasure(result, of_whole_runs=run is None)
    cli.say(lambda: report.transfers.erasure_document(result), lines)


def _required(runs: tuple[str, ...]) -> tuple[str, ...]:
    if not runs:
        raise click.UsageError("Missing argument 'RUNS...'", click.get_current_context())
    return runs


def _say_runs(cli: CliContext, verb: str, runs: "list[tine.Run]") -> None:
    lines = (f"{verb} {report.text.run_id(run.id)}" for run in runs)
    cli.say(lambda: {"runs": [{"run": run.id} for run in runs]}, lines)
