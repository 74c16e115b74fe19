"""What the commands that run many trials share: their flags, a progress bar, and the files that they write."""

import re
import sys
from collections.abc import Callable
from functools import partial, wraps
from typing import Any

import click

import tine
from tine.cli import options, report, values
from tine.cli.context import CliContext, status_line
from tine.cli.options import Decorated
from tine.errors import InputError, RefusedError

at = partial(click.option, "--at", type=int, metavar="N", help="The fork point.")
forbid = click.option(
    "--forbid", metavar="CLASS,...", help="The classes that fail. Default: all but identical and same-outcome."
)
strict = click.option(
    "--strict/--no-strict", default=None, help="Also fail if an effect's arguments or the result change."
)
may_vary = click.option(
    "--may-vary", multiple=True, metavar="FIELD", help="A field whose change fails nothing, or model-text."
)
simulate_user = click.option("--simulate-user", metavar="MODEL", help="This model plays the user of a conversation.")
max_turns = click.option("--max-turns", type=int, metavar="N", help="For that user. Default: 2 more than recorded.")

_NAMED = (click.option("--name", metavar="NAME", help="Keep the experiment under this name."),)
_ALWAYS = (
    click.option("-j", "--workers", type=click.IntRange(1), metavar="K", help="How many run at once."),
    click.option("--executor", metavar="dask://HOST:PORT", help="Run them on a Dask cluster."),
    click.option("--timeout", type=float, default=600, metavar="SECONDS", help="For each run. Default: 600."),
    click.option("--dry-run", is_flag=True, help="Estimate the cost, and run nothing."),
    click.option("--csv", metavar="FILE", help="Also write each trial as a row."),
    options.html,
    options.harness,
    options.trust,
)
_LIVE = (
    click.option("--scorer", multiple=True, metavar="[NAME=]MODULE:FUNCTION", help="The outcome is what this says."),
    click.option("--assert", "condition", multiple=True, metavar="[NAME=]CEL", help="The outcome is whether it holds."),
    click.option("--judge", nargs=2, multiple=True, metavar="[NAME=]MODEL QUESTION", help="A model's yes or no."),
    click.option("--max-cost", type=float, metavar="USD", help="For all trials together."),
    click.option("--fresh", is_flag=True, help="Ask again, even where an earlier experiment has the trial."),
    click.option("--stub", multiple=True, metavar="PATTERN=VALUE", help="What an effect answers. None is performed."),
)
_CHOOSING = (
    options.runs,
    click.option("--app", metavar="A", help="In place of RUNS: the recordings of this application."),
    options.owner,
    click.option("--since", metavar="T", help="In place of RUNS: the recordings since 12h, 7d or a date."),
)
_SUMMARIES = (
    click.option("--junit", metavar="FILE", help="Also write JUnit XML."),
    click.option("--markdown", metavar="FILE", help="Also write a Markdown summary."),
)
_NAMES = (
    *("workers", "executor", "timeout", "dry_run", "csv", "html", "harness", "trust", "command"),
    *("scorer", "condition", "judge", "max_cost", "fresh", "stub", "runs", "app", "since", "junit", "markdown"),
    *("owner", "name"),
)


class ExperimentRunner:
    """Runs an experiment with the flags that `flags` added to its command."""

    def __init__(self, cli: CliContext, flags: dict[str, Any]) -> None:
        self._cli, self._flags = cli, flags

    @property
    def runs(self) -> list[Any]:
        named, app, since = (self._flags[name] for name in ("runs", "app", "since"))
        owner = self._flags["owner"]
        if not (app or since or owner):
            if not named:
                raise InputError(
                    "there is no run to try", "name a suite or runs, or choose with --app, --session, --user or --since"
                )
            return list(named)
        from tine.experiments.role_model import ROLES

        found = self._cli.repo.log(*named, app=app, since=values.moment(since) if since else None, **owner)
        real = (run for run in found if (run.resumed or not run.parent) and (app or run.app not in ROLES))
        return [run for run in real if run.status in ("complete", "failed")]

    def dataset(self, file: str, entry: str | None) -> list[Any]:
        """Return a dataset's cases. They take the command after `--`, which is then no longer the experiment's."""
        if any(self._flags[name] for name in ("runs", "app", "since", "owner", "harness")):
            raise InputError("--dataset takes the place of runs, and runs no harness", "give one or the other")
        command, self._flags["command"] = self._flags["command"], None
        return tine.dataset(file, entry=entry, command=command, repo=self._cli.repo)

    def run(self, kind: str, *arguments: Any, **given: Any) -> Any:
        """Run the experiment, print its result and return it. A dry run prints its estimate, and exits."""
        files, experiment = report.experiment_files, getattr(tine, "evaluate" if kind == "eval" else kind)
        given = {name: value for name, value in given.items() if value is not None} | self._options()
        if kind in ("gate", "eval", "ab"):
            given["may_vary"] = [*self._cli.settings.may_vary, *given["may_vary"]]
        if kind in ("gate", "eval"):
            given.setdefault("strict", self._cli.settings.strict)
        if self._flags["dry_run"]:
            cost = tine.estimate(experiment, *arguments, **given)
            self._cli.say(lambda: files.document(kind, cost), report.experiments.spending(cost, "estimate"))
            raise click.exceptions.Exit
        if self._flags["html"]:
            report.pages.environment()  # A missing extra or a wrong path must fail before anything is paid for.
        self._write(csv=bytes, junit=bytes, markdown=bytes, html=bytes)
        if kind == "monitor":  # It has a history of its own.
            result, kept = experiment(*arguments, **given, progress=_draw), None
        else:
            result, kept = tine.keep(experiment, *arguments, **given, name=self._flags["name"], progress=_draw)
        status_line()
        document = files.document(kind, result)
        _, lines = report.experiments.KINDS[type(result)]
        self._cli.say(lambda: document | ({"id": kept.id} if kept else {}), lines(result))
        self._write(junit=lambda: files.junit(kind, result), markdown=lambda: files.markdown(kind, result))
        self._write(csv=lambda: files.csv(document))
        options.write_page(
            self._flags["html"] or None, kept or result, repo=self._cli.repo, history=given.get("history")
        )
        return result

    def _options(self) -> dict[str, Any]:
        flags, settings = self._flags, self._cli.settings
        chosen = {name: flags[name] for name in ("workers", "executor", "timeout", "trust")}
        prompt = "{prompt}" if flags["harness"] else None  # Each run then puts in its own prompt.
        chosen["command"] = options.harness_command(self._cli, flags["harness"], prompt, flags["command"])
        if "scorer" in flags:
            chosen["stubs"] = options.stubs(self._cli, flags["stub"])
            chosen |= {"scorer": self._scorer(), "fresh": flags["fresh"]}
            chosen["max_cost"] = settings.max_cost if flags["max_cost"] is None else flags["max_cost"]
        return chosen | {"repo": self._cli.repo, "read_only": settings.read_only, "volatile": settings.volatile}

    def _scorer(self) -> Any:
        from tine.experiments.scoring import named_scorer

        flags, found = self._flags, list[tuple[str | None, str, Any]]()
        for name, function in map(_named, flags["scorer"]):
            sys.path.insert(0, "")
            found.append((name, function.rpartition(":")[2], named_scorer(function)))
        found += ((name, text, tine.Assertion(text)) for name, text in map(_named, flags["condition"]))
        for judge, question in flags["judge"]:
            name, model = _named(judge)
            found.append((name, question, tine.Judge(model, values.text_of(question))))
        scorers = {name or default: scorer for name, default, scorer in found}
        if len(scorers) < len(found):
            raise InputError("two scorers have the same name", "write NAME= before each")
        return found[0][2] if len(found) == 1 and not found[0][0] else scorers or None

    def _write(self, **makers: Callable[[], bytes]) -> None:
        from tine.store.text_files import write_whole

        for flag, make in makers.items():
            if self._flags.get(flag):
                write_whole(self._flags[flag], make())


def flags(
    *, live: bool = True, many: bool = True, summaries: bool = False, named: bool = True
) -> Callable[[Decorated], Decorated]:
    """Add the shared flags to a command, which gets an `ExperimentRunner` in place of them and of its context."""
    groups = ((_CHOOSING, many), (_SUMMARIES, summaries), (_LIVE, live), (_NAMED, named), (_ALWAYS, True))

    def decorate(function: Decorated) -> Decorated:
        @wraps(function)
        def with_runner(cli: CliContext, **given: Any) -> Any:
            shared = {name: given.pop(name) for name in _NAMES if name in given}
            return function(ExperimentRunner(cli, shared), **given)

        decorated: Decorated = with_runner
        for flag in reversed([flag for group, wanted in groups if wanted for flag in group]):
            decorated = flag(decorated)
        return decorated

    return decorate


def exit_code(failures: list[Any]) -> int:
    """Return 4 if every failure is a refusal, such as for lack of consent or of budget, and else 1 or 0."""
    refused = failures and all(failure.exit_code == RefusedError.exit_code for failure in failures)
    return RefusedError.exit_code if refused else int(bool(failures))


def _named(text: str) -> tuple[str | None, str]:
    found = re.fullmatch(r"([\w-]+)=(?!=)(.*)", text, re.DOTALL)
    return (found[1], found[2]) if found else (None, text)


def _draw(done: int, total: int) -> None:
    filled = 30 * done // max(total, 1)
    status_line(f"{'█' * filled}{'░' * (30 - filled)} {done}/{total}")
