"""`log`, `stats`, `show`, `diff`, `textconv`, `ui` and `reflog`, the commands that look at runs."""

import threading
from functools import wraps
from typing import Any

import click

import tine
from tine.cli import options, report, values
from tine.cli.context import CliContext, command

_LISTED = 100
_LIMIT_HELP = f"Only the newest K. Default: {_LISTED}; with --json, all."


_FILTERS = (
    click.option("--app", metavar="A", help="Only the runs of this application."),
    options.owner,
    click.option("--since", metavar="T", help="Only newer runs: 30m, 12h, 7d or a date."),
    click.option("--where", metavar="CEL", help='Only runs of which this holds, such as status == "failed".'),
    click.option("--text", metavar="TEXT", help="Only runs in which this was said, in any case."),
    click.argument("files", nargs=-1, metavar="[RUNS]..."),
)


def _filters(function: options.Decorated) -> options.Decorated:
    """Add the flags that choose runs. The command gets them as the arguments of `Repo.log`."""

    @wraps(function)
    def with_filters(cli: CliContext, since: str | None, owner: dict[str, Any], **given: Any) -> Any:
        return function(cli, since=values.moment(since) if since else None, **owner, **given)

    decorated: options.Decorated = with_filters
    for flag in reversed(_FILTERS):
        decorated = flag(decorated)
    return decorated


@command()
@click.option("-n", "--limit", type=click.IntRange(1), metavar="K", help=_LIMIT_HELP)
@click.option("--graph", is_flag=True, help="Draw forks under their parents.")
@_filters
def log(cli: CliContext, graph: bool, files: tuple[str, ...], **filters: Any) -> None:
    """List the runs in the store, or in .tine files, newest first.

    \b
    Examples:
      tine log --graph
      tine log --app support --since 1d
      tine log --where '"refund" in tools && steps > 5'
    """
    is_capped = not (filters["limit"] or cli.as_json or files)
    filters["limit"] = _LISTED + 1 if is_capped else filters["limit"]
    found = cli.repo.log(*files, **filters)
    left_out = is_capped and len(found) > _LISTED
    found = found[:_LISTED] if left_out else found
    refs = {} if files else cli.repo.refs()
    cli.say(lambda: {"runs": [*map(report.documents.entry, found)], "refs": refs}, report.runs.log(found, refs, graph))
    if left_out:
        click.echo(f"These are the newest {_LISTED}. -n K lists more.", err=True)


@command()
@click.option("--by", required=True, metavar="FIELD", help="app, user, session, model, tool, day or tag:K.")
@_filters
def stats(cli: CliContext, by: str, files: tuple[str, ...], **filters: Any) -> None:
    """Count the runs, errors, tokens and cost of recordings, in groups.

    \b
    Examples:
      tine stats --by user --since 7d
      tine stats --by tool --app support
    """
    groups = cli.repo.stats(*files, by=by, **filters)
    cli.say(lambda: report.documents.stats(groups), report.runs.stats(groups, by))


@command()
@options.run
@click.option("--step", type=int, metavar="N", help="One step in full.")
@options.html
@options.owner
def show(cli: CliContext, run: str, step: int | None, owner: dict[str, Any], html: str | None) -> None:
    """Show a run as a timeline, one step in full, or a session as one conversation.

    \b
    Examples:
      tine show
      tine show run.tine --step 4
      tine show run.tine --html run.html
      tine show --session chat-17
    """
    if owner:
        turns = options.recordings(cli, owner, run, step=step)
        options.write_page(html, turns)
        return cli.say(lambda: report.documents.session(turns), report.runs.session(turns))
    found = cli.repo.get(run)
    options.write_page(html, found, step=step)
    if step is None:
        cli.say(lambda: report.documents.show(found), report.runs.show(found))
    else:
        shown = found.step(step)
        cli.say(lambda: report.documents.show_step(found, shown), report.runs.show_step(found, shown))


@command()
@click.argument("a")
@click.argument("b", default="HEAD")
@options.html
def diff(cli: CliContext, a: str, b: str, html: str | None) -> int:
    """Compare two runs: messages, tool calls, outcome, tokens and cost.

    Exits with 0 if they are the same, and with 1 if they differ.

    \b
    Example:
      tine diff run.tine HEAD
    """
    result = tine.diff(cli.repo.get(a), cli.repo.get(b))
    options.write_page(html, result)
    cli.say(lambda: report.documents.diff(result), report.verdicts.diff(result))
    return int(not result.same)


@command()
@click.argument("file")
def textconv(cli: CliContext, file: str) -> None:
    """Print a .tine file as stable text. After `tine init`, git diff shows this.

    \b
    Example:
      tine textconv golden/kettle.tine
    """
    text = tine.textconv(file)
    cli.say(lambda: {"text": text}, [text.removesuffix("\n")])


@command()
@options.chosen_runs
@click.option("--port", type=click.IntRange(0, 65535), metavar="P", help="0 takes a free one. Default: 7411 if free.")
@click.option("--open/--no-open", "opens", default=True, help="Open it in your browser.")
def ui(cli: CliContext, runs: tuple[str, ...], port: int | None, opens: bool) -> None:
    """See runs, forks, diffs and experiments in a browser.

    \b
    Examples:
      tine ui
      tine ui run.tine --no-open
    """
    import gc
    import webbrowser

    def ready(url: str) -> None:
        gc.freeze()  # Modules are no garbage, and looking among them would hold up every few pages.
        cli.say(lambda: {"url": url}, [url])
        if opens:  # Some browsers return only when they are closed, or have loaded the page.
            threading.Thread(target=webbrowser.open, args=[url], daemon=True).start()

    settings = cli.settings
    rerun: dict[str, Any] = {"max_cost": settings.max_cost, "stubs": settings.stubs, "read_only": settings.read_only}
    tine.ui(cli.repo, *runs, port=port, ready=ready, **rerun)


@command()
def reflog(cli: CliContext) -> None:
    """List each move of HEAD and of every name, newest first.

    \b
    Example:
      tine reflog
    """
    moves = cli.repo.reflog()
    cli.say(lambda: report.documents.reflog(moves), report.runs.reflog(moves))
