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
_EXAMPLES = """\
Examples:
  tine record -o run.tine -- python agent.py
  tine replay --cached                        no network, no key, no effects
  tine fork run.tine --at 7 --model other
  tine rerun                                  pays only for the steps from 7 on
  tine diff run.tine HEAD

  A run is named by its id or the first digits of it, a name, a .tine file, or
  HEAD, which is the default. `tine COMMAND --help` explains any command.
"""
_EPILOG = """\
Exit codes:
  0  fine, or the same      2  bad usage or input      4  refused
  1  differs                3  damaged
"""

_SECTIONS = {
    "Main commands": {
        start.demo: "Watch tine work on a small agent. It needs no key.",
        record.record: "Run your agent for real, unmodified, and record it.",
        inspect.show: "Show a recorded run, step by step.",
        replay.replay: "Run the agent's code against the record, offline.",
        replay.fork: "Branch a run at a step, with another model, prompt or result.",
        replay.rerun: "Run a fork: from the record up to that step, and live after.",
        inspect.diff: "Compare two runs: messages, tool calls, outcome and cost.",
        test.promote: "Keep a run as a test, in a folder that goes into git.",
        test.gate: "Replay those tests against today's code, offline.",
        inspect.ui: "See runs, forks, diffs and experiments in a browser.",
    },
    "Find and debug": {
        inspect.log: "List runs.",
        inspect.stats: "Count runs, errors and cost.",
        inspect.reflog: "List where names pointed.",
        debug.debug: "Replay in a debugger.",
        replay.check: "See if a run will replay in CI.",
        record.resume: "Continue an interrupted run.",
    },
    "Test and experiment": {
        test.accept: "Update tests to a change.",
        test.label: "Note what a run came to.",
        test.evaluate: "Score a change on many runs.",
        test.monitor: "Watch for a model that changes.",
        experiment.ab: "Compare two models or prompts.",
        experiment.fuzz: "Vary a prompt or a result.",
        experiment.matrix: "Find the factors that matter.",
        experiment.blame: "Find the step behind a failure.",
        experiment.experiments: "List past experiments.",
    },
    "Share": {
        pack.pack: "Write runs to a .tine file.",
        pack.unpack: "Add a file's runs to the store.",
        remote.push: "Send runs to a remote.",
        remote.pull: "Get runs from a remote.",
        remote.remote: "Name and list remotes.",
        remote.serve: "Serve the store to a team.",
        remote.token: "Manage the server's tokens.",
        gc.trust: "Treat others' runs as your own.",
        interop.import_: "Read other tools' recordings.",
        interop.export: "Write traces, JSON Lines or CSV.",
    },
    "Audit": {
        audit.audit: "Write an account of a run.",
        audit.approve: "Answer a paused run.",
        sign.keygen: "Make a signing key.",
        sign.sign: "Sign a run.",
        sign.prove: "Disclose one step, with proof.",
        pack.verify: "Check bytes and signatures.",
    },
    "Set up and maintain": {
        start.init: "Set up this folder.",
        start.completion: "Complete commands in a shell.",
        interop.mcp: "Serve a coding assistant.",
        inspect.textconv: "Print a .tine file for git diff.",
        pack.fsck: "Look for damage in the store.",
        gc.hold: "Protect runs from deletion.",
        gc.rm: "Delete runs.",
        gc.gc: "Free the space of deleted runs.",
        gc.erase: "Remove personal data for good.",
    },
}
_CONTEXT = {"help_option_names": ["-h", "--help"], "max_content_width": 100}

tine = Sections(_SECTIONS, _EXAMPLES, name="tine", help=_HELP, epilog=_EPILOG, context_settings=_CONTEXT)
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
