"""`replay`, `check`, `fork` and `rerun`."""

import sys
from typing import Any

import click

import tine
from tine.cli import debug, options, report
from tine.cli.context import CliContext, TakesCommand, command
from tine.errors import InputError


@command(TakesCommand)
@options.run
@click.option("--cached", is_flag=True, expose_value=False, help="Serve every answer from the record (the default).")
@options.launch
@options.code
@click.option("--actions", is_flag=True, help="Decide the governed actions again. RUN may be a folder.")
@click.option("--policy", metavar="FILE", help="A what-if: which decisions this policy would change.")
@click.option("--attest", metavar="FILE", help="If it is exact, write a signed statement of that.")
@click.option("--key", metavar="PRIVATE", help="The key that signs the attestation.")
def replay(
    cli: CliContext, run: str, actions: bool, policy: str | None, attest: str | None, key: str | None, **launch: Any
) -> int:
    """Run the agent's code against the record: offline, with no effects.

    Exits with 0 if the code does exactly the same again, and with 1 at the first difference.

    \b
    Examples:
      tine replay --cached
      tine replay run.tine --trust
      tine replay run.tine -- python new_agent.py
      tine replay --code recorded
      tine replay suite/ --actions --policy stricter.toml
    """
    if actions or policy is not None:
        if launch["command"] is not None or attest or key:
            raise InputError("--actions takes no command and makes no attestation", "those are for `replay --cached`")
        if launch["code"] is not None:
            raise InputError("--actions takes no --code", "that is for `replay --cached`")
        return _replay_actions(cli, run, policy, trust=launch["trust"])
    found = cli.repo.get(run)
    private = _attestation_key(cli, attest, key)
    arguments = options.launch_arguments(cli, found, launch)
    # What is attested must be the work of the code alone.
    result = found.replay(**arguments) if attest else debug.with_breakpoints(cli, found, arguments)
    if result.refusal:
        return cli.fail(result.refusal, report.documents.replay(found, result))
    lines = list(report.verdicts.replay(result))
    if attest and private and result.verdict == "exact":
        signature = found.attest(result, private, attest)
        lines.append(report.text.labelled("attested", f"{attest}, with key {signature.key[:16]}"))
    elif private:
        lines.append(report.text.labelled("note", "nothing was attested, since the replay is not exact"))
    cli.say(lambda: report.documents.replay(found, result), lines)
    return int(result.divergence is not None)


@command(TakesCommand)
@options.run
@options.launch
def check(cli: CliContext, run: str, **launch: Any) -> int:
    """Find out whether a run will replay in CI.

    Replays it in a copy of the project, with another home folder and no keys, and proposes settings that would help.
    Exits with 1 if it does not replay there.

    \b
    Examples:
      tine check
      tine check run.tine --trust
      tine check -- node agent.mjs
    """
    found = cli.repo.get(run)
    given = options.launch_arguments(cli, found, launch)
    result = found.check(given["command"], volatile=given["volatile"], trust=given["trust"])
    cli.say(lambda: report.documents.check(found, result), report.verdicts.check(result))
    return int(not result.ok)


@command()
@options.run
@click.option("--at", type=int, required=True, metavar="N", help="Keep steps 1 to N-1. N is the first that may differ.")
@options.edits
@options.name
@options.output
def fork(cli: CliContext, run: str, at: int, edits: dict[str, Any], name: str | None, output: str | None) -> None:
    """Branch a run at a step, with edits. Copies nothing and runs nothing.

    Each edit is in force from step N on. A VALUE is JSON, plain text or @file, and a TEXT may be @file too.

    \b
    Examples:
      tine fork run.tine --at 7 --model other
      tine fork --at 4 --tool-result 'get_policy=NO REFUNDS' --set temperature=0
      tine fork --at 1 --system @prompt.txt
    """
    options.check_output(output)
    made = cli.repo.get(run).fork(at, name=name, **edits)
    if output:
        made.save(output)
    cli.say(lambda: report.documents.forked(made), report.runs.forked(made))


@command(TakesCommand)
@options.run
@click.option("--allow-effects", multiple=True, metavar="PATTERN", help="Really perform the new effects that match.")
@click.option("--max-cost", type=float, metavar="USD", help="Stop before a model call that would spend more.")
@click.option("--stub", multiple=True, metavar="PATTERN=VALUE", help="What an effect that is not performed answers.")
@options.simulate_tools
@options.read_only
@options.launch
@options.code
@options.name
@options.output
def rerun(
    cli: CliContext,
    run: str,
    allow_effects: tuple[str, ...],
    max_cost: float | None,
    stub: tuple[str, ...],
    simulate_tools: str | None,
    read_only: tuple[str, ...],
    name: str | None,
    output: str | None,
    **launch: Any,
) -> int:
    """Make a new attempt: cached up to the fork point, and live after it.

    Effects are a dry run. A run that is no fork goes live at its first difference.

    \b
    Examples:
      tine rerun --max-cost 0.50
      tine rerun --allow-effects 'POST /refund' --allow-effects ledger.txt
    """
    options.check_output(output)
    found, stubs = cli.repo.get(run), options.stubs(cli, stub)
    try:
        made = found.rerun(
            allow_effects=allow_effects,
            max_cost=cli.settings.max_cost if max_cost is None else max_cost,
            stubs=stubs,
            simulate_tools=simulate_tools,
            read_only=[*cli.settings.read_only, *read_only],
            name=name,
            **options.launch_arguments(cli, found, launch),
        )
    except tine.RerunError as error:
        document, lines = {"run": None, "cached": 0, "live": 0, "effects": list[Any]()}, []
        if error.run:
            document, lines = report.documents.rerun(error.run), list(report.verdicts.rerun(error.run))
        lines += report.verdicts.divergence(error.divergence) if error.divergence else ()
        return cli.fail(error, document | {"divergence": report.documents.divergence(error.divergence)}, lines)
    if output:
        made.save(output)
    cli.say(lambda: report.documents.rerun(made), report.verdicts.rerun(made))
    return 0


def _attestation_key(cli: CliContext, path: str | None, key: str | None) -> "tine.PrivateKey | None":
    """Check --attest and --key before anything runs."""
    if path is None:
        if key:
            raise InputError("--key signs an attestation", "add --attest FILE")
        return None
    from pathlib import Path

    from tine.signing.documents import check_writable

    check_writable(Path(path))
    return options.needed_key(cli, key)


def _replay_actions(cli: CliContext, name: str, policy: str | None, *, trust: bool) -> int:
    """Replay the actions of a run, or of a folder or file of runs, in which those with no action do not count."""
    from tine.api.audit.actions import NoActionsError

    runs = cli.repo.log(name)[::-1]
    consent = trust or (not policy and _consents(runs))
    results = [run.replay_actions(policy, trust=consent, output=cli.agent_output) for run in runs]
    results = [result for result in results if not isinstance(result.refusal, NoActionsError)] or results[:1]
    if report.actions.verdict(results) == "refused":
        refusal = next(result.refusal for result in results if result.refusal)
        return cli.fail(refusal, report.actions.document(results), report.actions.lines(results) if results[1:] else ())
    cli.say(lambda: report.actions.document(results), report.actions.lines(results))
    return int(report.actions.verdict(results) != "exact")


def _consents(runs: "list[tine.Run]") -> bool:
    if all(run.trusted for run in runs) or not (sys.stdin.isatty() and sys.stderr.isatty()):
        return False
    return click.confirm("This was not recorded here. Import the files that it names, to run their handlers?", err=True)
