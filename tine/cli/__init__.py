"""The command line: it parses, calls the library, and renders. Only click is imported before a command runs."""

import os
import sys
from gc import freeze, set_threshold
from typing import NoReturn

import click

from tine.cli import audit, debug, experiment, gc, inspect, interop, pack, record, remote, replay, sign, start, test
from tine.cli.context import Sections, complain
from tine.errors import InputError, TineError
from tine.version import __version__

_HELP = """Git for AI agent runs: record, replay, fork, rerun and diff."""
_EPILOG = """\b
Examples:
  tine record -o run.tine -- python agent.py
  tine replay --cached                        no network, no key, no effects
  tine fork run.tine --at 7 --model other
  tine rerun                                  pays only for the suffix
  tine diff run.tine HEAD

\b
RUN is an id or its first digits, a name, HEAD (the default) or a .tine file.

\b
Exit codes:
  0  fine, or the same      2  bad usage or input      4  refused
  1  differs                3  damaged
"""

_SECTIONS = {
    "Start here": [start.init, start.demo, start.completion],
    "Run an agent": [record.record, replay.replay, replay.check, debug.debug, replay.fork, replay.rerun, record.resume],
    "Look": [inspect.log, inspect.stats, inspect.show, inspect.diff, inspect.textconv, inspect.ui, inspect.reflog],
    "Test": [test.promote, test.label, test.gate, test.accept, test.evaluate, test.monitor],
    "Experiment": [experiment.ab, experiment.fuzz, experiment.matrix, experiment.blame, experiment.experiments],
    "Keep and check": [pack.pack, pack.unpack, pack.verify, pack.fsck],
    "Evidence": [audit.audit, audit.approve, sign.keygen, sign.sign, sign.prove],
    "Share and retain": [
        *(remote.push, remote.pull, remote.remote, remote.serve, remote.token),
        *(gc.trust, gc.hold, gc.rm, gc.gc, gc.erase),
    ],
    "Other tools": [interop.import_, interop.export, interop.mcp],
}
_CONTEXT = {"help_option_names": ["-h", "--help"], "max_content_width": 100}

tine = Sections(_SECTIONS, name="tine", help=_HELP, epilog=_EPILOG, context_settings=_CONTEXT)
click.version_option(__version__, prog_name="tine")(tine)


def main() -> NoReturn:
    set_threshold(100_000)  # A command is short and most of its objects are modules, so it rarely needs to collect.
    try:
        if os.name == "nt":
            raise InputError("tine does not run on Windows", "use WSL")
        code = tine.main(prog_name="tine", standalone_mode=False)
        sys.stdout.flush()
    except click.exceptions.NoArgsIsHelpError as error:
        click.echo(error.format_message(), err=True)
        code = 2
    except click.UsageError as error:
        command = error.ctx.command_path if error.ctx else "tine"
        code = complain(InputError(error.format_message().rstrip("."), f"see `{command} --help`"))
    except TineError as error:
        code = complain(error)
    except click.Abort:
        code = 130
    except BrokenPipeError:
        os._exit(141)
    except OSError as error:
        code = complain(InputError(str(error), "check the path, its permissions and the free disk space"))
    freeze()  # This spares the garbage collection at exit.
    sys.exit(code or 0)
