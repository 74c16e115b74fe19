"""`tine.keep`, which runs an experiment and stores it with all that it was run with."""

import inspect
import json
import os
import re
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from msgspec import UNSET

from tine import git
from tine.api import Experiment, Repo, Run, open
from tine.api.experiments import summarised
from tine.errors import InputError, RefusedError, TineError
from tine.experiments.eval import ab, evaluate
from tine.experiments.gate import gate
from tine.experiments.scoring import Assertion, Judge
from tine.experiments.trials import Case, cases
from tine.history.forget import is_forgotten
from tine.objects.ids import blob_id
from tine.privacy.credentials import Credentials
from tine.report.experiment_files import document
from tine.report.experiments import KINDS
from tine.runtime.environment import working_folder
from tine.store.batch import is_ref
from tine.store.experiments import experiment_record, write_experiment

R = TypeVar("R")

_RUN_ARGUMENTS = ("runs", "run", "bad", "good")
_NO_SETTINGS = ("repo", "progress", "workers", "executor", "trust", "webhook")  # None of these changes a result.


def keep(
    experiment: Callable[..., R], /, *arguments: Any, name: str | None = None, **options: Any
) -> tuple[R, Experiment | None]:
    """Run an experiment, such as `tine.evaluate`, and store it. Return its result and the stored experiment.

    A result has been paid for, so if it cannot be stored there is only a warning, and no experiment.
    """
    if name is not None and not is_ref(name):
        hint = "use up to 200 letters, digits and . _ - /, in a name that looks like no id and no .tine file"
        raise InputError(f"{name[:80]!r} cannot be the name of an experiment", hint)
    repo: Repo = options.get("repo") or open()
    arguments, options = tuple(map(_lasting, arguments)), {key: _lasting(each) for key, each in options.items()}
    given = dict(zip(inspect.signature(experiment).parameters, arguments, strict=False)) | options
    found = {key: _found(given.pop(key), repo) for key in _RUN_ARGUMENTS if given.get(key)}
    runs = [case.run for each in found.values() for case in each if case.run]
    if found.get("runs") and arguments and experiment in (gate, evaluate, ab):  # They need not open the files again.
        arguments = (found["runs"], *arguments[1:])
    settings, erasures = _settings(given, runs), {run.id: run._objects.erasures(run.id) for run in runs}
    result = experiment(*arguments, **options)
    try:
        if any(run._record.is_blank for run in runs):  # Only its trials show which code a dataset runs.
            settings = _settings(given, runs, tried=[*map(repo.get, _quoted(repo, result))])
        return result, _store(repo, name, settings, runs, erasures, result)
    except (TineError, OSError) as error:
        warnings.warn(f"the experiment is not kept: {error}", stacklevel=2)
        return result, None


def _lasting(argument: Any) -> Any:
    return [*argument] if isinstance(argument, Iterator) else argument


def _found(runs: Any, repo: Repo) -> list[Case]:
    with suppress(TineError):  # The experiment itself says what is wrong.
        return cases(runs, repo)
    return []


def _quoted(repo: Repo, result: object) -> set[str]:
    """Return the ids of the stored runs that a result names."""
    return set(filter(repo._store.has_run, re.findall("[0-9a-f]{64}", json.dumps(document("", result)))))


def _store(
    repo: Repo,
    name: str | None,
    settings: bytes,
    given: Sequence[Run],
    erasures: Mapping[str, list[str]],
    result: object,
) -> Experiment:
    store, (kind, _) = repo._store, KINDS[type(result)]
    results = document(kind, result)
    text = json.dumps(results)
    runs = {run.id: run._record for run in given}
    runs |= {id_: store.run(id_) for id_ in _quoted(repo, result) - runs.keys()}
    record = experiment_record(kind, name, runs, erasures)
    parts = {"settings": settings, "summary": json.dumps(summarised(results)).encode(), "results": text.encode()}
    if is_forgotten(store, record) or not (id_ := write_experiment(store, record, parts)):
        raise RefusedError("it quotes something that has been erased here", "delete or replace any file that holds it")
    return Experiment(store, id_)


def _settings(given: Mapping[str, Any], runs: Sequence[Run], tried: Sequence[Run] = ()) -> bytes:
    """Return the settings as JSON, with no credential, since they travel."""
    credentials = Credentials(os.environ, (name for run in runs for name in run.manifest.secrets))
    chosen = {key: _plain(value) for key, value in given.items() if key not in _NO_SETTINGS}
    chosen = {key: value for key, value in chosen.items() if value is not False and value not in (None, [], {})}
    if "command" in chosen:
        chosen["command"] = credentials.command(chosen["command"])
    scorer = chosen.pop("scorer", [])
    scorers = scorer if isinstance(scorer, list | dict) else [scorer]
    ids = [*dict.fromkeys(run.id for run in runs)]
    settings = {"runs": ids, "edits": {}, "scorers": scorers, **chosen, "code": _code([*runs, *tried])}
    return credentials.scrub(json.dumps(settings).encode())


def _plain(value: Any) -> Any:
    if isinstance(value, str | int | float | None):
        return value
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items() if item is not UNSET}
    if isinstance(value, list | tuple | set | frozenset):
        return [*map(_plain, sorted(value, key=repr) if isinstance(value, set | frozenset) else value)]
    if isinstance(value, Assertion):
        return f"assert {value._text}"
    if isinstance(value, Judge):
        return f"judge {value.model}: {value.question}"
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    named = value if hasattr(value, "__qualname__") else type(value)  # A repr may hold an address or a key.
    return f"{named.__module__}:{named.__qualname__}"


def _code(runs: Iterable[Run]) -> dict[str, Any]:
    """Return the commit, and today's hash of each of the project's modules that the runs loaded."""
    modules = {
        (working_folder(run.manifest, run.store_path.parent), name) for run in runs for name in run.manifest.code
    }
    files: dict[str, str | None] = {}
    for folder, name in sorted(modules):
        if name.endswith(".py") and not os.path.isabs(name) and ".." not in Path(name).parts:
            files[name] = None
            with suppress(OSError, ValueError):
                files[name] = blob_id((folder / name).read_bytes()) if (folder / name).is_file() else None
    return {"commit": git.commit(Path.cwd()) or None, "files": files}
