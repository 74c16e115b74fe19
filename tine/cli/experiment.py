"""`ab`, `fuzz`, `matrix` and `blame`, which vary something and say what difference it makes, and `experiments`."""

from typing import Any

import click

from tine.cli import options, report, runner, values
from tine.cli.context import CliContext, TakesCommand, command
from tine.cli.runner import ExperimentRunner
from tine.errors import InputError

_SIDE = "A model, or FACTOR=VALUE, such as system=@new.txt."


@command(TakesCommand)
@runner.at(help="The fork point. Default: the first model step.")
@click.option("--a", required=True, multiple=True, metavar="MODEL", help=_SIDE)
@click.option("--b", required=True, multiple=True, metavar="MODEL", help=_SIDE)
@click.option("--trials", type=int, default=1, metavar="K", help="For each run and side. Default: 1.")
@runner.may_vary
@runner.simulate_user
@runner.max_turns
@options.simulate_tools
@runner.flags()
def ab(experiment: ExperimentRunner, at: int | None, a: tuple[str, ...], b: tuple[str, ...], **given: Any) -> int:
    """Compare two models or prompts on real runs, in pairs.

    Exits with 1 if one side is shown to be better.

    \b
    Examples:
      tine ab golden --at 4 --a gpt-4o --b gpt-4o-mini
      tine ab --app support --since 1d --a system=@old.txt --b system=@new.txt --trials 3
    """
    result = experiment.run("ab", experiment.runs, at, a=_side(a), b=_side(b), **given)
    if result.p_value is None:
        return runner.exit_code([row for row in (*result.a.results, *result.b.results) if row.score is None])
    return int(result.verdict in ("a", "b"))


def _side(given: tuple[str, ...]) -> dict[str, Any]:
    from tine.experiments.observations import merged_edits

    pairs = (word.split("=", 1) if "=" in word else ["model", word] for word in given)
    readers = dict.fromkeys(("model", "system", "prompt"), values.text_of)
    return merged_edits((name, readers.get(name, values.value_of)(text)) for name, text in pairs)


@command(TakesCommand)
@options.run
@runner.at(required=True)
@click.option("--trials", type=int, metavar="K", help="Default: 20, or one for each of your variants.")
@click.option("--seed", type=int, default=0, metavar="S", help="Chooses the mutations. Default: 0.")
@click.option("--variants", metavar="FILE", help="Your own, in a text, JSON Lines or CSV file.")
@click.option("--target", metavar="WHAT", help="At a model step: prompt, system or tool:NAME.")
@click.option("--shrink/--no-shrink", default=True, help="Make a variant that flips the outcome small.")
@runner.flags(many=False)
def fuzz(experiment: ExperimentRunner, run: str, at: int, **given: Any) -> int:
    """Vary a prompt or an observation, and count the outcomes.

    Exits with 1 if a variant flips the outcome.

    \b
    Examples:
      tine fuzz --at 4 --trials 50 --seed 1
      tine fuzz run.tine --at 1 --variants prompts.csv
    """
    return int(bool(experiment.run("fuzz", run, at, **given).flips))


@command(TakesCommand)
@options.run
@runner.at(required=True)
@click.option("--vary", required=True, multiple=True, metavar="FACTOR=V1,V2", help="A factor and its values.")
@click.option("--trials", type=int, default=5, metavar="K", help="For each combination. Default: 5.")
@runner.flags(many=False)
def matrix(experiment: ExperimentRunner, run: str, at: int, vary: tuple[str, ...], trials: int) -> int:
    """Cross some factors, and say which cause the outcome and which are noise.

    A FACTOR is model, system, prompt, tool:NAME, step:N or a field of the request. Exits with 1 if one is causal.

    \b
    Example:
      tine matrix --at 4 --vary step:2=@v1.json,@v2.json --vary model=a,b --vary temperature=0,1
    """
    factors = {name: values.values_of(text) for name, _, text in (word.partition("=") for word in vary)}
    if len(factors) < len(vary):
        raise InputError("a factor is given twice", "list all its values in one --vary")
    result = experiment.run("matrix", run, at, factors, trials=trials)
    return int(any(factor.causal for factor in result.factors))


@command(TakesCommand)
@click.argument("bad")
@click.option("--good", required=True, metavar="GOOD", help="A run of the same task that ended well.")
@click.option("--trials", type=int, default=10, metavar="K", help="The most for any one swap. Default: 10.")
@runner.flags(many=False)
def blame(experiment: ExperimentRunner, bad: str, good: str, trials: int) -> int:
    """Find the steps that cause a failure.

    It swaps a good run's observations into the bad one. Exits with 1 if it names a cause.

    \b
    Example:
      tine blame incident.tine --good golden/refund.tine
    """
    return int(bool(experiment.run("blame", bad, good, trials=trials).causes))


@command()
@click.argument("name", required=False)
@click.argument("other", required=False)
@click.option("--delete", is_flag=True, help="Delete the experiments of that name, and none of their runs.")
def experiments(cli: CliContext, name: str | None, other: str | None, delete: bool) -> int:
    """List the experiments that the store keeps, show one, or compare two.

    NAME is what --name gave, or the start of an id. A comparison exits with 1 if any case fared otherwise.

    \b
    Examples:
      tine experiments
      tine experiments stricter
      tine experiments baseline stricter
    """
    shown = report.kept_experiments
    if delete and (name is None or other is not None):
        raise InputError("--delete takes one name", "`tine experiments` lists them")
    if name is None:
        found = cli.repo.experiments()
        cli.say(lambda: {"experiments": [*map(shown.entry, found)]}, shown.listing(found))
    elif delete:
        found = cli.repo.remove_experiments(name)
        lines = [f"Deleted {report.text.counted(len(found), 'experiment')}"]
        cli.say(lambda: {"experiments": [*map(shown.entry, found)]}, lines)
    elif other is None:
        results, found = cli.repo.experiment(name).results, cli.repo.experiments(name)
        cli.say(lambda: {"experiments": [*map(shown.entry, found)], "results": results}, shown.show(found))
    else:
        result = cli.repo.experiment(name).compare(cli.repo.experiment(other))
        cli.say(lambda: shown.comparison_document(result), shown.comparison(result))
        return int(not result.same)
    return 0
