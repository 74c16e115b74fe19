"""`init`, `demo` and `completion`, the commands that a new user starts with."""

import click

import tine
from tine.cli import report
from tine.cli.context import CliContext, command
from tine.errors import InputError


@command()
def init(cli: CliContext) -> None:
    """Set up this folder: strict settings, .gitignore, and .tine files in git diff.

    It only adds to your files, and is safe to run again. Each clone needs it once, for git's diff driver.

    \b
    Example:
      tine init
    """
    done = tine.init()
    lines = [f"Wrote {report.text.one_line(path)}" for path in done.written] or ["Nothing was left to write."]
    lines += (report.text.labelled("note", note) for note in done.notes)
    cli.say(lambda: {"written": [*map(str, done.written)], "notes": done.notes}, lines)


@command()
@click.option("--base-url", metavar="URL", help="An OpenAI-compatible server, in place of the scripted provider.")
@click.option("--model", metavar="M", help="The model to ask there.")
def demo(cli: CliContext, base_url: str | None, model: str | None) -> None:
    """Take a small agent through record, replay, fork, rerun and diff.

    It needs no key, and works in a temporary folder.

    \b
    Examples:
      tine demo
      tine demo --base-url http://127.0.0.1:11434/v1 --model llama3.2
    """
    from tine.demo import tour

    if model and not base_url:
        raise InputError("--model needs a server", "add --base-url URL")
    document = tour(base_url, model, cli.agent_output)
    cli.say(lambda: document, [])


@command()
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
def completion(cli: CliContext, shell: str) -> None:
    """Print the script that completes tine's commands in a shell.

    \b
    Examples:
      eval "$(tine completion bash)"
      tine completion fish | source
    """
    from click.shell_completion import get_completion_class

    kind = get_completion_class(shell)
    assert kind
    script = kind(click.get_current_context().find_root().command, {}, "tine", "_TINE_COMPLETE").source()
    cli.say(lambda: {"script": script}, [script])
