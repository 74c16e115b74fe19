"""Flags that several commands share, and what they mean."""

import sys
from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any

import click

import tine
from tine.cli import report
from tine.cli.context import CliContext
from tine.cli.values import assignments, text_of, value_of
from tine.errors import InputError

Decorated = Callable[..., Any]
_EDITS: dict[str, Decorated] = {"result": value_of, "model": str, "system": text_of, "prompt": text_of}

run = click.argument("run", default="HEAD", metavar="[RUN]")
runs = click.argument("runs", nargs=-1, metavar="[RUNS]...")
html = click.option("--html", metavar="FILE", help="Also write it as one self-contained web page.")
keys = click.option(
    "--key", "keys", multiple=True, metavar="PUBLIC", help="A key that you trust. One must have signed."
)
name = click.option("--name", metavar="REF", help="Name the new run.")
output = click.option("-o", "--output", metavar="FILE", help="Also write the new run to a .tine file.")
trust = click.option("--trust", is_flag=True, help="Run the command of a run that was not recorded here.")
code = click.option(
    "--code", metavar="recorded|REVISION", help="Run the recorded code, or that of a git commit, in a scratch folder."
)
volatile = click.option(
    "--volatile", multiple=True, metavar="REGEX", help="Text in requests that may differ, such as a date."
)
harness = click.option("--harness", metavar="NAME", help="A harness from the settings, in place of -- CMD.")
prompt = click.option("--prompt", metavar="TEXT", help="What stands for {prompt} in that harness's command.")
read_only = click.option(
    "--read-only", multiple=True, metavar="PATTERN", help="A POST that only reads, such as /search."
)
simulate_tools = click.option(
    "--simulate-tools", metavar="MODEL", help="This model answers a changed effect, from the recorded examples."
)
session = click.option("--session", metavar="S", help="The runs of this conversation.")
user = click.option("--user", metavar="U", help="The runs of this user.")


def owner(function: Decorated) -> Decorated:
    """Add --session, --user and --tag. The command gets those that are given as `owner`, for `Repo.log`."""

    @session
    @user
    @click.option("--tag", multiple=True, metavar="K=V", help="The runs with this tag.")
    @wraps(function)
    def with_owner(cli: CliContext, session: str | None, user: str | None, tag: tuple[str, ...], **given: Any) -> Any:
        from tine.api.filters import tags_of

        named = {"session": session, "user": user, "tags": tags_of(tag) or None}
        return function(cli, owner={name: value for name, value in named.items() if value is not None}, **given)

    return with_owner


def chosen_runs(function: Decorated) -> Decorated:
    """Add RUNS, and the flags that choose among them or else among the store's. The command gets `runs`."""

    @runs
    @owner
    @wraps(function)
    def with_runs(cli: CliContext, runs: tuple[str, ...], owner: dict[str, Any], **given: Any) -> Any:
        return function(cli, runs=owned(cli, runs, owner) if owner else runs, **given)

    return with_runs


def owned(cli: CliContext, names: Sequence[str], owner: dict[str, Any]) -> "list[tine.Run]":
    """Return the runs of a session, a user or a tag, oldest first."""
    return _unless_none(cli.repo.log(*names, **owner)[::-1], owner)


def recordings(cli: CliContext, owner: dict[str, Any], run: str, **flags: object) -> "list[tine.Run]":
    """As `owned`, without forks and reruns. It refuses RUN, and the `flags` that are about one run."""
    from tine.api.browse import turns

    if run != "HEAD" or any(value is not None for value in flags.values()):
        others = " or ".join(["RUN", *(f"--{name}" for name in flags)])
        raise InputError(f"--session, --user and --tag cannot be given with {others}", "name one run by its id")
    return _unless_none(turns(owned(cli, (), owner)), owner)


def _unless_none(found: "list[tine.Run]", owner: dict[str, Any]) -> "list[tine.Run]":
    if not found:
        whose = " and ".join(f"the {kind} {name!r}" for kind, name in owner.items())
        raise InputError(f"there is no run of {whose}", "`tine stats --by session` and `--by user` list them")
    return found


def edits(function: Decorated) -> Decorated:
    """Add the flags of a fork. The command gets them as `edits`, which are the arguments of `Run.fork`."""

    @click.option("--result", metavar="VALUE", help="Replace what step N observed.")
    @click.option(
        "--tool-result", multiple=True, metavar="NAME[#K]=VALUE", help="Replace a tool's results, or only its Kth."
    )
    @click.option("--model", metavar="M", help="Ask another model.")
    @click.option("--system", metavar="TEXT", help="Replace the system prompt.")
    @click.option("--prompt", metavar="TEXT", help="Replace the user's latest message.")
    @click.option("--set", "fields", multiple=True, metavar="PATH=VALUE", help="Set any field of the model request.")
    @wraps(function)
    def with_edits(cli: CliContext, **given: Any) -> Any:
        found = {key: read(text) for key, read in _EDITS.items() if (text := given.pop(key)) is not None}
        for key, flag, named in (("tool_results", "--tool-result", "tool_result"), ("fields", "--set", "fields")):
            if pairs := given.pop(named):
                found[key] = assignments(flag, pairs)
        return function(cli, edits=found, **given)

    return with_edits


def harness_command(
    cli: CliContext, named: str | None, text: str | None, given: list[str] | None, of: "tine.Run | None" = None
) -> list[str] | None:
    """Return the command after `--`, or the named harness with the given prompt, or else with the recorded one."""
    if named is None:
        if text is not None:
            raise InputError("--prompt needs --harness", "name a harness from the settings, or put the prompt in CMD")
        return given
    if given:
        raise InputError("--harness and -- CMD both name a command", "give one of them")
    words = cli.settings.harnesses.get(named)
    if not words:
        known = ", ".join(cli.settings.harnesses) or 'none; add [harnesses] NAME = ["node", "agent.mjs", "{prompt}"]'
        raise InputError(f"the settings have no harness named {named!r}", f"they have {known}")
    recorded = of.manifest.harness.prompt if of and of.manifest.harness else None
    text = recorded if text is None else text_of(text)
    if any("{prompt}" in word for word in words):
        if text is None:
            raise InputError(f"the harness {named} needs a prompt", "pass --prompt TEXT")
        return [word.replace("{prompt}", text) for word in words]
    return words if text is None else [*words, text]


def launch(function: Decorated) -> Decorated:
    """Add the flags that say how a run's program is launched again. `launch_arguments` reads them."""
    return harness(prompt(volatile(trust(function))))


def launch_arguments(cli: CliContext, run: "tine.Run", flags: dict[str, Any]) -> dict[str, Any]:
    """Return the arguments that `Run.replay` and `Run.rerun` share. This may ask for consent.

    A command that has the flag `code` gets that argument too.
    """
    command = harness_command(cli, flags["harness"], flags["prompt"], flags["command"], run)
    rules = [*cli.settings.volatile, *flags["volatile"]] if run.manifest.harness else flags["volatile"]
    trusted = flags["trust"] or consents(run, command, with_its_code=flags.get("code") == "recorded")
    chosen = {"code": flags["code"]} if "code" in flags else {}
    return {"command": command, "volatile": rules, "trust": trusted, "output": cli.agent_output, **chosen}


def stubs(cli: CliContext, given: tuple[str, ...]) -> dict[str, Any]:
    """Merge --stub with the settings. The patterns of the flags are tried first, and win."""
    flags = assignments("--stub", given)
    return flags | cli.settings.stubs | flags


def write_page(path: str | None, result: Any, **options: Any) -> None:
    from tine.store.text_files import write_whole

    if path is not None:
        write_whole(path, tine.html(result, **options).encode(errors="backslashreplace"))


def check_output(output: str | None) -> None:
    """Refuse a bad path before anything runs or is paid for."""
    from pathlib import Path

    from tine.store.pack import check_destination

    if output is not None:
        check_destination(Path(output))


def consents(run: "tine.Run", command: list[str] | None, with_its_code: bool = False) -> bool:
    import shlex

    is_needed = not run.trusted and (command is None or with_its_code)
    if not (is_needed and run.manifest.launch and sys.stdin.isatty() and sys.stderr.isatty()):
        return False
    shown = report.text.one_line(shlex.join(command or run.manifest.launch))
    what = ", on the code that it holds or names" if with_its_code else ""
    return click.confirm(f"This run was not recorded here. It would run{what}:\n  {shown}\nGo on?", err=True)


def unlocked(path: str) -> "tine.PrivateKey":
    from tine.signing.keys import LockedKeyError, PrivateKey

    try:
        return PrivateKey(path)
    except LockedKeyError:
        if not sys.stdin.isatty():
            raise
    return PrivateKey(path, click.prompt(f"Passphrase of {path}", hide_input=True, err=True))


def needed_key(cli: CliContext, path: str | None) -> "tine.PrivateKey":
    path = path or cli.settings.sign
    if not path:
        raise InputError("there is no key to sign with", "give --key PRIVATE; `tine keygen -o PATH` makes one")
    return unlocked(path)
