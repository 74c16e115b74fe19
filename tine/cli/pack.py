"""`pack`, `unpack`, `verify` and `fsck`, which move runs between a store and files, and check their bytes."""

import click

import tine
from tine.cli import options, report
from tine.cli.context import CliContext, command
from tine.errors import IntegrityError


@command()
@options.chosen_runs
@click.option("-o", "--output", required=True, metavar="FILE", help="The .tine file to write.")
def pack(cli: CliContext, runs: tuple[str, ...], output: str) -> None:
    """Write runs, with all that they need, to one .tine file.

    \b
    Examples:
      tine pack -o run.tine
      tine pack incident golden/ -o all.tine
    """
    cli.say_runs("Packed", cli.repo.pack(runs or ["HEAD"], output))


@command()
@click.argument("file")
def unpack(cli: CliContext, file: str) -> None:
    """Add the runs of a .tine file to the store.

    \b
    Example:
      tine unpack run.tine
    """
    cli.say_runs("Unpacked", cli.repo.unpack(file))


@command()
@options.run
@options.keys
def verify(cli: CliContext, run: str, keys: tuple[str, ...]) -> int:
    """Check every byte and signature of a run, a file or a proof. Runs nothing.

    \b
    Examples:
      tine verify run.tine
      tine verify run.tine --key ours.pub
      tine verify proof.json --key ours.pub
    """
    return _say_verification(cli, cli.repo.verify(run, keys))


@command()
def fsck(cli: CliContext) -> int:
    """Read every byte of the store, and name what is damaged.

    \b
    Example:
      tine fsck
    """
    return _say_verification(cli, cli.repo.fsck())


def _say_verification(cli: CliContext, result: "tine.Verification") -> int:
    document, lines = report.verification.document(result), report.verification.lines(result)
    if result.problems:
        return cli.fail(IntegrityError(result.problems[0], "restore it from a good copy"), document, lines)
    if result.untrusted:
        what = "this proof" if result.disclosure else f"run {result.untrusted[0][:12]}"
        error = IntegrityError(f"no key that you gave has signed {what}", "check the key, or ask for a signed copy")
        return cli.fail(error, document, lines)
    cli.say(lambda: document, lines)
    return 0
