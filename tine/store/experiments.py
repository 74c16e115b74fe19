"""Writing an experiment. It is a run with no steps, so it is verified, moved and collected as any run is."""

from collections.abc import Mapping

from msgspec.structs import replace

from tine.objects.codec import encode
from tine.objects.ids import Id
from tine.objects.model import EXPERIMENT, ExperimentRecord, Identity, Manifest, Outcome, RunRecord
from tine.objects.owners import NAME_TAG, owners_of
from tine.objects.root import execution_root
from tine.store.store import Batch, Store, now


def experiment_record(
    kind: str, name: str | None, runs: Mapping[Id, RunRecord], erasures: Mapping[Id, list[Id]]
) -> RunRecord:
    """Describe an experiment that quotes these runs, which had these erasures before it began."""
    owners: dict[Id, int] = {}
    for run in runs.values():
        whose = Identity(run.identity.session, run.identity.user) if run.identity else None
        owners |= {owner: min(run.created, owners.get(owner, run.created)) for owner in owners_of(whose)}
    experiment = ExperimentRecord(kind, {id_: erasures.get(id_, []) for id_ in runs}, owners)
    identity = Identity(tags={NAME_TAG: name}) if name else None
    root = execution_root([], Outcome())
    return RunRecord(
        "complete", now(), Manifest(begins=EXPERIMENT), root=root, identity=identity, experiment=experiment
    )


def write_experiment(store: Store, record: RunRecord, parts: Mapping[str, bytes]) -> Id | None:
    """Store the experiment with these blobs as its links, unless it quotes a payload that the store has erased."""

    def write(batch: Batch) -> Id | None:
        if batch.has_erased_from(record):
            return None
        links = {role: batch.put("blob", data) for role, data in parts.items()}
        return batch.put("run", encode(replace(record, links=links)))

    return store.write(write)
