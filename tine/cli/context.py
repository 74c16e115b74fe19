"""What every command shares: `--json`, `--store`, settings, printing and errors."""

import os
import re
import sys
import warnings
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cached_property, wraps
from typing import TYPE_CHECKING, Any

import click

import tine
from tine.cli import report
from tine.errors import TineError

if TYPE_CHECKING:
    from tine.settings import Settings

_NAMES_A_PATH = r"RUN|FILE|DIR|PATH|PRIVATE|PUBLIC|GOOD|CMD|^(a|b|bad|file)$"
_STORE_HELP = "The store. Default: TINE_STORE, else the nearest .tine/."


class Sections(click.Group):
    """A group whose help lists its commands under headings, each with one short line, and examples after the first."""

    def __init__(self, sections: dict[str, dict[click.Command, str]], examples: str, **options: Any) -> None:
        store = click.Option(["--store"], metavar="DIR", help=_STORE_HELP)
        commands = [command for section in sections.values() for command in section]
        super().__init__(commands=commands, params=[store], **options)
        self._sections, self._examples = sections, examples

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        width = max(map(len, self.commands))
        for place, (title, commands) in enumerate(self._sections.items()):
            with formatter.section(title):
                formatter.write_dl([(f"{command.name:<{width}}", line) for command, line in commands.items()])
            if place == 0:
                formatter.write(f"\n{self._examples}")
        click.Command.format_options(self, ctx, formatter)

    def format_epilog(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        formatter.write(f"\n{self.epilog}")


class TakesCommand(click.Command):
    """A command that passes all words after `--` as `command`, so that none is taken for RUN."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        cut = args.index("--") if "--" in args else len(args)
        rest = super().parse_args(ctx, args[:cut])
        ctx.params["command"] = args[cut + 1 :] if cut < len(args) else None
        return rest

    def collect_usage_pieces(self, ctx: click.Context) -> list[str]:
        return [*super().collect_usage_pieces(ctx), "[-- CMD...]"]


class _PathOrRun(click.types.StringParamType):
    """Text that the shell completes as the name of a run, or else as a path."""

    def shell_complete(self, ctx: click.Context, param: click.Parameter, incomplete: str) -> list[Any]:
        from glob import escape, glob

        from click.shell_completion import CompletionItem

        names: list[str] = []
        if isinstance(param, click.Argument) or param.name == "good":
            with suppress(TineError):
                refs = CliContext(as_json=False, store=ctx.params.get("store")).repo.refs()
                names = [name for name in refs if name.startswith(incomplete)]
        if names:
            return [CompletionItem(name) for name in (*names, *glob(f"{escape(incomplete)}*.tine"))]
        return [CompletionItem(incomplete, type="file")]


class CliContext:
    """One invocation of a command: its settings, its store, and how it prints."""

    def __init__(self, as_json: bool, store: str | None) -> None:
        self.as_json = as_json
        self._store = store

    @cached_property
    def settings(self) -> "Settings":
        from tine.settings import load

        return load()

    @cached_property
    def repo(self) -> "tine.Repo":
        return tine.open(self._store or self.settings.store)

    @property
    def agent_output(self) -> Any:
        return sys.stderr if self.as_json else sys.stdout

    def say(self, document: Callable[[], dict[str, Any]], lines: Iterable[str], *, aside: bool = False) -> None:
        """Print the document with --json, and else the lines. With `aside` those go to standard error."""
        if self.as_json:
            click.echo(report.text.strict_json(document(), indent=2))
        else:
            _print_lines(lines, aside=aside)

    def say_runs(self, verb: str, runs: "list[tine.Run]", *, aside: bool = False) -> None:
        lines = (line for run in runs for line in report.runs.moved(verb, run))
        entries = (report.documents.entry(run) | {"background": run.background} for run in runs)
        self.say(lambda: {"runs": [*entries]}, lines, aside=aside)

    def fail(self, error: TineError, document: dict[str, Any], lines: Iterable[str] = (), *, aside: bool = True) -> int:
        """Print the lines and the error, or with --json the document with the error in it. Return the exit code."""
        if not self.as_json:
            _print_lines(lines, aside=aside)
        return complain(error, document)


def command(cls: type[click.Command] = click.Command, **options: Any) -> Callable[[Callable[..., Any]], click.Command]:
    def make(function: Callable[..., Any]) -> click.Command:
        @wraps(function)
        def with_context(as_json: bool, store: str | None, **arguments: Any) -> Any:
            store = store or click.get_current_context().find_root().params["store"]
            warnings.formatwarning = lambda message, *_, **__: f"warning: {report.text.one_line(str(message))}\n"
            return function(CliContext(as_json, store), **arguments)

        made = click.command(cls=cls, **options)(with_context)
        made.params.append(click.Option(["--json", "as_json"], is_flag=True, help="Print one JSON document."))
        made.params.append(click.Option(["--store"], metavar="DIR", help=_STORE_HELP))
        for parameter in made.params:
            if parameter.type is click.STRING and re.search(_NAMES_A_PATH, parameter.metavar or parameter.name or ""):
                parameter.type = _PathOrRun()
        return made

    return make


def status_line(text: str = "") -> None:
    """Replace the last line of a terminal, to show progress. Without a text, clear it."""
    if sys.stderr.isatty():
        click.echo(f"\r\x1b[K{text}", err=True, nl=False)


def complain(error: TineError, document: dict[str, Any] | None = None) -> int:
    own_words = sys.argv[: sys.argv.index("--")] if "--" in sys.argv else sys.argv
    if "--json" in own_words:
        click.echo(report.text.strict_json((document or {}) | {"error": error.message, "hint": error.hint}, indent=2))
    _print_lines([f"{report.text.bold('error', 'red')}: {report.text.one_line(error)}"], aside=True)
    return error.exit_code


def _print_lines(lines: Iterable[str], *, aside: bool) -> None:
    """Render everything first, so that a damaged object gives an error and not half a page."""
    stream = sys.stderr if aside else sys.stdout
    if text := "\n".join(lines):
        printable = text.encode(stream.encoding, "backslashreplace").decode(stream.encoding)
        click.echo(printable, err=aside, color=False if os.environ.get("NO_COLOR") else None)
