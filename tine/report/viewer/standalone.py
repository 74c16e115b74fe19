"""`tine.html` and `--html`: one view as a file that needs nothing else."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from tine.api import Diff, Experiment, Repo, Run, open
from tine.api.browse import Catalogue
from tine.errors import InputError, TineError
from tine.experiments.monitor import HISTORY, Check
from tine.report import experiment_files
from tine.report.experiments import KINDS
from tine.report.viewer import experiments, runs
from tine.report.viewer.site import Site


def html(result: Any, *, step: int | None = None, repo: Repo | None = None, history: str | None = None) -> str:
    """Return a self-contained web page of a run, opened at `step`, of a diff, or of the result of an experiment.

    A list of runs is shown as one conversation. An `Experiment`, as `keep` returns it, also shows its settings. `repo`
    holds the experiment's runs, and `history` is a monitor's file.
    """
    if isinstance(result, Run):
        return runs.run_page(Site(), result, step)
    if isinstance(result, list) and result and all(isinstance(each, Run) for each in result):
        return Site().page("session", runs=result, more=False)
    if isinstance(result, Diff):
        return runs.diff_page(Site(), result)
    source = repo or open()
    if isinstance(result, Check):
        path = source.path / HISTORY if history is None else Path(history)
        return experiments.monitor_page(Site(), experiment_files.monitor_checks(path))
    if isinstance(result, Experiment):
        source, document, kept = repo or Repo(result._store.path), result.results, result
    elif type(result) in KINDS:
        document, kept = experiment_files.document(KINDS[type(result)][0], result), None
    else:
        raise InputError(f"a {type(result).__name__} has no page", "give a run, a diff or the result of an experiment")
    catalogue = Catalogue(source)
    catalogue.open_suite(document)

    def find(id_: str) -> Run | None:
        with suppress(TineError):
            return catalogue.find(id_)
        return None

    return experiments.page(Site(find=find), document, kept)
