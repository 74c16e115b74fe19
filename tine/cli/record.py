"""`record` and `resume`, the commands that run an agent for real."""

import sys

import click

import tine
from tine.cli import options, report, values
from tine.cli.context import CliContext, command
from tine.errors import InputError, RefusedError


@command(context_settings={"allow_interspersed_args": False})
@options.name
@click.option("--app", metavar="A", help="The application that the run belongs to.")
@click.option("--session", metavar="S", help="The conversation that it is a part of.")
@click.option("--user", metavar="U", help="The user whom it serves.")
@click.option("--tag", multiple=True, metavar="K=V", help="Anything else to find and count it by.")
@options.output
@options.read_only
@click.option("--secret", multiple=True, metavar="VARIABLE", help="A secret whose name does not say so.")
@click.option("--redact", multiple=True, metavar="KIND,...", help="Keep out email, phone, card, key or re:PATTERN.")
@click.option("--sign", metavar="PRIVATE", help="Sign the run with this key.")
@click.option("--keep-code", is_flag=True, help="Store the modules and the files that it reads, for --code recorded.")
@click.option("--proxy", is_flag=True, help="Record any program, through its providers' base-URL variables.")
@click.option("--check", is_flag=True, help="Then replay it as CI would, and exit with 1 if that fails.")
@options.harness
@options.prompt
@options.volatile
@click.argument("words", nargs=-1, metavar="-- CMD...")
def record(
    cli: CliContext,
    name: str | None,
    app: str | None,
    session: str | None,
    user: str | None,
    tag: tuple[str, ...],
    output: str | None,
    read_only: tuple[str, ...],
    secret: tuple[str, ...],
    redact: tuple[str, ...],
    sign: str | None,
    keep_code: bool,
    proxy: bool,
    check: bool,
    harness: str | None,
    prompt: str | None,
    volatile: tuple[str, ...],
    words: tuple[str, ...],
) -> int:
    """Run an agent for real, unmodified, and record it.

    Exits with the agent's own code.

    \b
    Examples:
      tine record -- python agent.py "Refund order A1"
      tine record --name incident -o run.tine -- uv run agent.py
      tine record --proxy -- node agent.mjs
    """
    from tine.api.filters import tags_of

    options.check_output(output)
    if volatile and not (proxy or harness):
        hint = "a Python program's clock is recorded; `replay` takes --volatile too"
        raise InputError("--volatile needs --proxy", hint)
    key = options.needed_key(cli, sign) if sign or cli.settings.sign else None
    given = options.harness_command(cli, harness, prompt, list(words)) or ()
    run = cli.repo.record(
        given,
        proxy=proxy or harness is not None,
        volatile=[*cli.settings.volatile, *volatile] if proxy or harness else (),
        prompt=prompt and values.text_of(prompt),
        name=name,
        app=app or cli.settings.app,
        session=session,
        user=user,
        tags=tags_of(tag),
        read_only=[*cli.settings.read_only, *read_only],
        secrets=[*cli.settings.secrets, *secret],
        redact=[*cli.settings.redact, *redact],
        keep_code=keep_code or None,
        output=sys.stderr if cli.as_json else None,
    )
    if key:
        run.sign(key)
    if output:
        run.save(output)
    checked = run.check(given if run.manifest.harness else None) if check else None
    lines = [*report.runs.summary(run), *(report.verdicts.check(checked) if checked else ())]
    if cli.as_json:
        click.echo("\n".join(lines), err=True)
    more = report.documents.check(run, checked) if checked else {}
    cli.say(lambda: more | report.documents.recorded(run), lines, aside=True)
    return _exit_code(run) or int(checked is not None and not checked.ok)


@command()
@options.run
@click.option("--retry", multiple=True, type=int, metavar="N", help="Perform the effect in doubt at step N again.")
@click.option("--result", multiple=True, metavar="N=VALUE", help="It was performed, and this is its result.")
@options.trust
@options.name
@options.output
def resume(
    cli: CliContext,
    run: str,
    retry: tuple[int, ...],
    result: tuple[str, ...],
    trust: bool,
    name: str | None,
    output: str | None,
) -> int:
    """Continue an interrupted or paused run for real, repeating no effect.

    Refuses if the code, tools, model or policy changed. Exits with the agent's own code.

    \b
    Examples:
      tine resume
      tine resume run.tine --trust --result '5={"refund_id": "r-17"}'
    """
    options.check_output(output)
    found, results = cli.repo.get(run), values.assignments("--result", result)
    if not all(map(str.isdecimal, results)):
        raise InputError("--result needs the number of a step", "write --result N=VALUE")
    key = options.needed_key(cli, None) if cli.settings.sign else None
    made = found.resume(
        retry=retry,
        results={int(n): value for n, value in results.items()},
        name=name,
        trust=trust or options.consents(found, None),
        output=sys.stderr if cli.as_json else None,
    )
    if key:
        made.sign(key)
    if output:
        made.save(output)
    notes = report.verdicts.notes(made.receipt.notes if made.receipt else ())
    cli.say(lambda: report.documents.rerun(made), [*report.runs.summary(made), *notes], aside=True)
    return _exit_code(made)


def _exit_code(run: "tine.Run") -> int:
    code = RefusedError.exit_code if run.status == "paused" else run.outcome.exit_code or 0
    return code if code >= 0 else 128 - code
