"""`audit` and `approve`."""

from collections.abc import Iterable
from typing import Any

import click

import tine
from tine.cli import options, report
from tine.cli.context import CliContext, command
from tine.errors import InputError, IntegrityError

_FORMS = {".html": "html", ".htm": "html", ".md": "markdown", ".json": "json", ".txt": "text"}


@command()
@options.run
@click.option("--step", metavar="N", help="Only this step, by number or id, with its action and what led to it.")
@options.keys
@click.option("-o", "--output", metavar="FILE", help="Write it to a .html, .md, .json or .txt file.")
@click.option("--format", "form", type=click.Choice(["text", "markdown", "json", "html"]), help="Default: by FILE.")
@options.owner
def audit(
    cli: CliContext,
    run: str,
    step: str | None,
    keys: tuple[str, ...],
    output: str | None,
    form: str | None,
    owner: dict[str, Any],
) -> int:
    """Write an ordered account of what was recorded. Runs nothing.

    RUN may also be the id of an action or of any step.

    \b
    Examples:
      tine audit incident --key ours.pub -o account.html
      tine audit run.tine --step 12 --format markdown
    """
    from pathlib import Path

    from tine.signing.documents import write_text

    form = form or _FORMS.get(Path(output or "").suffix.lower())
    if output and not form:
        raise InputError(f"{output} names no format", f"end it in {', '.join(_FORMS)}, or give --format")
    if owner:
        accounts = [each.audit(keys=keys) for each in options.recordings(cli, owner, run, step=step)]
    else:
        accounts = [cli.repo.audit(run, step, keys=keys)]
    found = accounts if owner else accounts[0]
    if output and form:
        write_text(report.audit.rendered(found, form), Path(output))
        lines: Iterable[str] = [f"Wrote {output}"]
    elif form:
        lines = [report.audit.rendered(found, form).rstrip()]
    else:
        lines = (line for account in accounts for line in report.audit.terminal(account))
    if not (failed := [account.verification for account in accounts if not account.verification.ok]):
        cli.say(lambda: report.audit.document(found), lines)
        return 0
    problem = next(iter(failed[0].problems), "no key that you gave has signed this run")
    error = IntegrityError(problem, "do not rely on this account")
    return cli.fail(error, report.audit.document(found), lines, aside=False)


@command()
@options.run
@click.option("--by", required=True, metavar="WHO", help="Who answers.")
@click.option("--reason", required=True, metavar="WHY", help="Why.")
@click.option("--deny", is_flag=True, help="Refuse the action.")
@click.option("--key", metavar="PRIVATE", help="Sign the answer.")
@click.option("--step", type=int, metavar="N", help="The escalation, if several wait.")
def approve(cli: CliContext, run: str, by: str, reason: str, deny: bool, key: str | None, step: int | None) -> None:
    """Answer the escalation at which a run paused.

    The answer holds for that exact action. `tine audit` shows it, and `tine resume` then goes on.

    \b
    Examples:
      tine approve --by sam --reason "The sofa came back." --key sam.key
      tine approve run.tine --deny --by sam --reason "It did not."
    """
    from msgspec.structs import asdict

    found = cli.repo.get(run)
    asked = found.escalation(step)
    answer = found.approve(tine.Approval(by, reason, not deny, options.unlocked(key) if key else None), asked.step)
    action = report.text.one_line(f"{asked.name}({report.text.value(asked.args)})")
    lines = [
        f"{'Denied' if deny else 'Approved'} step {asked.step} of {report.text.run_id(found.id)}: {action}",
        report.text.labelled("next", f"`{asked.next_command}` goes on with this answer"),
    ]
    document = {"run": found.id, "step": asked.step, "name": asked.name, "args": asked.args}
    cli.say(lambda: document | asdict(answer), lines)
