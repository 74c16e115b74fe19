"""`push`, `pull`, `remote`, `serve` and `token`, which move runs between machines."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import click

import tine
from tine.cli import options, report, values
from tine.cli.context import CliContext, command, status_line
from tine.errors import InputError


@command()
@click.argument("remote")
@options.chosen_runs
@click.option("--all", "everything", is_flag=True, help="Every run and name in the store.")
@click.option("--force", is_flag=True, help="Move a name even if somebody else has moved it.")
def push(cli: CliContext, remote: str, runs: tuple[str, ...], everything: bool, force: bool) -> None:
    """Send runs, with their names and notes, to a folder, a bucket or a server.

    A server's token comes from TINE_TOKEN.

    \b
    Examples:
      tine push team incident
      tine push s3://bucket/runs --all
      tine push /mnt/share/runs run.tine
    """
    if everything and runs:
        raise InputError("--all takes no runs", "give one or the other")
    with _progress("Pushing") as progress:
        moved = cli.repo.push(remote, None if everything else runs or "HEAD", force=force, progress=progress)
    cli.say(lambda: report.transfers.transfer_document(moved), report.transfers.transfer("Pushed", moved))


@command()
@click.argument("remote")
@click.argument("names", nargs=-1, metavar="[REF]...")
@click.option("--force", is_flag=True, help="Move a name even if it has moved here.")
@click.option("-o", "--output", metavar="FILE", help="Also write the runs to this .tine file.")
@options.owner
def pull(
    cli: CliContext, remote: str, names: tuple[str, ...], force: bool, output: str | None, owner: dict[str, Any]
) -> None:
    """Get runs from a remote, by name or id, and verify them.

    With no REF it gets everything. Pulled runs earn no trust, and HEAD stays.

    \b
    Examples:
      tine pull team incident
      tine pull https://tine.example 3fa94c -o run.tine
    """
    options.check_output(output or None)
    with _progress("Pulling") as progress:
        moved = cli.repo.pull(remote, names, **owner, force=force, progress=progress)
    if output:
        cli.repo.pack(moved.runs, output)
    cli.say(lambda: report.transfers.transfer_document(moved), report.transfers.transfer("Pulled", moved))


@command()
@click.argument("action", type=click.Choice(["list", "add", "remove", "show"]), default="list")
@click.argument("words", nargs=-1, metavar="[NAME] [URL]")
def remote(cli: CliContext, action: str, words: tuple[str, ...]) -> None:
    """Name remotes, list them, or show what one holds.

    \b
    Examples:
      tine remote add team https://tine.example
      tine remote show team
    """
    _check_words(f"remote {action}", words, {"list": "", "add": "NAME URL"}.get(action, "NAME"))
    if action == "show":
        held, text = cli.repo.survey(*words), report.text
        names = (f"  {text.run_id(run)}  {text.one_line(name)}" for name, run in sorted(held.refs.items()))
        heading = f"{text.counted(len(held.runs), 'run')}, {text.counted(len(held.refs), 'name')}"
        return cli.say(lambda: {"runs": [{"run": run} for run in held.runs], "refs": held.refs}, [heading, *names])
    if action == "add":
        cli.repo.add_remote(*words)
    elif action == "remove":
        cli.repo.remove_remote(*words)
    remotes = cli.repo.remotes()
    lines = [f"{name}  {report.text.one_line(url)}" for name, url in remotes.items()]
    cli.say(lambda: {"remotes": remotes}, lines or ["No remotes. Add one with: tine remote add NAME URL"])


@command()
@click.option("--host", default="127.0.0.1", metavar="H", help="Any but loopback needs tokens.", show_default=True)
@click.option(
    "--port", type=click.IntRange(0, 65535), default=7410, metavar="P", help="0 takes a free one. [default: 7410]"
)
@click.option("--tls-cert", metavar="FILE", help="A PEM certificate chain, to serve HTTPS.")
@click.option("--tls-key", metavar="FILE", help="Its private key, unless the same file holds it.")
@click.option("--max-size", default="256MiB", metavar="SIZE", help="Of one request.", show_default=True)
@click.option(
    "--rate", type=float, default=500, metavar="N", help="Requests a second for each token.", show_default=True
)
def serve(
    cli: CliContext, host: str, port: int, tls_cert: str | None, tls_key: str | None, max_size: str, rate: float
) -> None:
    """Serve the store to a team: push, pull and a JSON API. Runs nothing recorded.

    \b
    Examples:
      tine serve
      tine serve --store /srv/tine --host 0.0.0.0 --tls-cert chain.pem --tls-key key.pem
    """

    def ready(url: str) -> None:
        cli.say(lambda: {"url": url}, [url])

    size = values.size_of(max_size)
    tine.serve(cli.repo, host, port, certificate=tls_cert, key=tls_key, max_size=size, rate=rate, ready=ready)


@command()
@click.argument("action", type=click.Choice(["list", "add", "revoke"]), default="list")
@click.argument("words", nargs=-1, metavar="[NAME]")
@click.option("--scope", default="read", metavar="S", help="read, write, or read,write.", show_default=True)
def token(cli: CliContext, action: str, words: tuple[str, ...], scope: str) -> None:
    """Make, list and revoke the tokens of `tine serve`. A new one is shown once.

    \b
    Examples:
      tine token add dana --scope read,write
      tine token revoke dana
    """
    _check_words(f"token {action}", words, "" if action == "list" else "NAME")
    if action == "add":
        secret = cli.repo.add_token(words[0], scope.split(","))
        return cli.say(lambda: {"token": secret}, [secret])
    if action == "revoke":
        cli.repo.revoke_token(*words)
    tokens = cli.repo.tokens()
    lines = [f"{each.name}  {','.join(each.scopes)}" for each in tokens]
    listed = [{"name": each.name, "scopes": each.scopes} for each in tokens]
    cli.say(lambda: {"tokens": listed}, lines or ["No tokens. Make one with: tine token add NAME"])


def _check_words(action: str, words: tuple[str, ...], wanted: str) -> None:
    if len(words) != len(wanted.split()):
        raise InputError(f"`tine {action}` takes {wanted or 'nothing more'}", f"see `tine {action.split()[0]} --help`")


@contextmanager
def _progress(verb: str) -> Iterator[Callable[[int, int, int], None]]:
    status_line(f"{verb}...")
    try:
        yield lambda done, total, n: status_line(f"{verb}: {done:,} of {total:,} runs, {report.transfers.size(n)}")
    finally:
        status_line()
