"""`import` and `export`, which read and write other tools' files, and `mcp`, which serves a coding assistant."""

import sys

import click

import tine
from tine.cli import options, report
from tine.cli.context import CliContext, command
from tine.errors import InputError


@command(name="import")
@click.argument("files", nargs=-1, required=True, metavar="FILE...")
@click.option("--format", "format_", metavar="F", help="The format, where its content does not tell it.")
@click.option("--name", metavar="REF", help="Name the last run.")
def import_(cli: CliContext, files: tuple[str, ...], format_: str | None, name: str | None) -> int:
    """Read cassettes, traces and agents' logs as runs.

    FILE may be a folder, or - for standard input. The formats are vcr, har, otlp, messages, atif, swe-agent,
    mini-swe-agent, openhands, claude-code, codex, gemini-cli, cursor, inspect, langfuse, langsmith, opentine and steps.

    \b
    Examples:
      tine import tests/cassettes/
      tine import trace.json --name incident
      tine import ~/.claude/projects/my-project/
    """
    sources = (sys.stdin.buffer if file == "-" else file for file in files)
    result = cli.repo.import_files(*sources, format=format_, name=name)
    if result.runs and cli.settings.redact:
        click.echo("note: the redact setting is for recordings; an import keeps the file's personal data", err=True)
    document, lines = report.transfers.import_document(result), report.transfers.import_lines(result)
    if not result.errors:
        cli.say(lambda: document, lines)
        return 0
    if not cli.as_json:
        cli.say(dict, lines)
    error = result.errors[0]
    if len(result.files) > 1:
        click.echo("\n".join(report.transfers.error_lines(result)), err=True)
        worst = max(result.errors, key=lambda each: each.exit_code)
        error = type(worst)(f"{len(result.errors)} of {len(result.files)} files were not imported", "see above")
    return cli.fail(error, document)


@command()
@options.chosen_runs
@click.option("--format", "format_", metavar="F", help="otlp, atif, jsonl or csv.")
@click.option("-o", "--output", required=True, metavar="FILE", help="A file, - or the URL of an OTLP endpoint.")
def export(cli: CliContext, runs: tuple[str, ...], format_: str | None, output: str) -> None:
    """Write runs as OpenTelemetry traces, ATIF, JSON Lines or CSV.

    \b
    Examples:
      tine export --format otlp -o trace.json
      tine export incident -o http://localhost:4318
      tine export golden/ -o steps.csv
    """
    if output == "-" and cli.as_json:
        raise InputError("--json and -o - both need standard output", "leave out one of them")
    found = cli.repo.export(runs or ["HEAD"], sys.stdout.buffer if output == "-" else output, format=format_)
    cli.say_runs("Exported", found, aside=output == "-")


@command()
@click.option("--allow-live", is_flag=True, help="Also offer rerun, which pays for model calls.")
@click.option("--max-cost", type=float, metavar="USD", help="For all reruns together, until the server ends.")
def mcp(cli: CliContext, allow_live: bool, max_cost: float | None) -> None:
    """Let a coding assistant read, replay, fork and gate runs, over MCP.

    The assistant starts this, and talks to it on standard input and output.

    \b
    Examples:
      tine mcp
      tine mcp --allow-live --max-cost 2
    """
    tine.mcp(cli.repo, allow_live=allow_live, max_cost=max_cost)
