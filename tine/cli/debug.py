"""`debug`, and the terminal through which a person talks to a replay."""

import sys
from contextlib import suppress
from typing import Any

import click

import tine
from tine.cli import options, report
from tine.cli.context import CliContext, TakesCommand, command
from tine.errors import RefusedError


@command(TakesCommand)
@options.run
@click.option("--at", type=int, metavar="N", help="Stop just before step N. Default: at the failure, else step 1.")
@click.option("--listen", type=click.IntRange(0, 65535), metavar="PORT", help="Wait for an editor, on loopback.")
@options.volatile
@options.trust
@options.code
def debug(cli: CliContext, run: str, at: int | None, listen: int | None, **launch: Any) -> int:
    """Replay in a debugger, stopped in the agent's own code.

    It is pdb, with three more commands: `forward` to the next step, `back` to the one before, and `goto N`.

    \b
    Examples:
      tine debug                       at the exception, or the first divergence
      tine debug run.tine --at 7
      tine debug --code recorded
      tine debug --listen 5678         for VS Code
    """
    from tine.api import debugging

    found = cli.repo.get(run)
    arguments = options.launch_arguments(cli, found, launch | {"harness": None, "prompt": None})
    result = debugging.debug(found, _Terminal(cli), at, listen, **arguments)
    if result is None:
        cli.say(lambda: {"run": found.id, "verdict": None}, ["left before the end, so there is no verdict"])
        return 0
    if result.refusal:
        return cli.fail(result.refusal, report.documents.replay(found, result))
    cli.say(lambda: report.documents.replay(found, result), report.verdicts.replay(result))
    return int(result.divergence is not None)


def with_breakpoints(cli: CliContext, run: "tine.Run", arguments: dict[str, Any]) -> "tine.Replay":
    """Replay a run. On a terminal, `breakpoint()` opens the debugger."""
    if not (sys.stdin and sys.stdin.isatty() and cli.agent_output.isatty()):
        return run.replay(**arguments)
    from tine.api import debugging

    if not debugging.can_stop(run):
        return run.replay(**arguments)
    if (result := debugging.replay_with_breakpoints(run, _Terminal(cli), **arguments)) is None:
        raise RefusedError("the replay was left before its end, so there is no verdict", "`continue` runs it out")
    return result


class _Terminal:
    def __init__(self, cli: CliContext) -> None:
        self._output = cli.agent_output

    def say(self, text: str) -> None:
        self._write(f"{text}\n")

    def ask(self, prompt: str) -> str | None:
        if self._output is sys.stdout and sys.stdin and sys.stdin.isatty() and sys.stdout.isatty():
            with suppress(ImportError):
                import readline  # noqa: F401  It gives `input` its editing and history.
            with suppress(EOFError):
                return input(prompt).encode(errors="replace").decode()
            line = b""
        else:
            self._write(prompt)
            line = self._line()
        if not line.endswith(b"\n") or not sys.stdin.isatty():  # No terminal has shown the end of the line.
            self.say(line.decode(errors="replace").rstrip("\r\n"))
        return line.decode(errors="replace").rstrip("\r\n") if line else None

    def _line(self) -> bytes:
        """A buffered read would hold a lock that Python needs at its exit."""
        with suppress(OSError), open(0, "rb", buffering=0, closefd=False) as raw:
            return raw.readline()
        return b""

    def _write(self, text: str) -> None:
        encoding = self._output.encoding
        click.echo(text.encode(encoding, "backslashreplace").decode(encoding), self._output, nl=False)
