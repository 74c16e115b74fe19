"""Push: ask what the remote has, send the rest with parents first, and then move its refs."""

from collections import defaultdict
from collections.abc import Mapping
from functools import partial

from tine.errors import RefusedError
from tine.history.forget import FORGOTTEN, KEPT, STRIPPED, UNOWNED
from tine.objects.ids import Id, short
from tine.objects.model import ExperimentRecord
from tine.objects.owners import owners_of, quoting
from tine.remotes.base import AgreedRefs, Progress, Remote, Transfer, conflict
from tine.remotes.bundles import note_pack, run_pack, travelling_notes
from tine.store.source import ObjectSource
from tine.store.store import Batch, Store


def push(
    store: Store,
    remote: Remote,
    runs: Mapping[Id, ObjectSource],
    refs: Mapping[str, Id],
    force: bool = False,
    progress: Progress | None = None,
) -> Transfer:
    _pass_on_erasures(store, remote)
    experiments = {id_: record for id_, source in runs.items() if (record := source.run(id_).experiment)}
    sender = _Sender(store, remote, {id_: source for id_, source in runs.items() if id_ not in experiments})
    survey = remote.survey(sender.first_questions, list(refs))
    seen = AgreedRefs(store, remote)
    moves = {name: run for name, run in refs.items() if survey.refs.get(name) != run}
    for name, run in moves.items():
        if not force and survey.refs.get(name) not in (None, seen.refs.get(name)):
            raise conflict(name, run, survey.refs[name])
    moved = sender.send(survey.runs, progress)
    if experiments:
        sent = _push_experiments(store, remote, experiments)
        moved.experiments, moved.bytes = sent.new_runs, moved.bytes + sent.bytes
    try:
        for name, run in moves.items():
            remote.move_ref(name, survey.refs.get(name), run)
            moved.refs[name] = run
    finally:
        agreed = [(name, run) for name, run in refs.items() if name not in moves or name in moved.refs]
        if any(seen.refs.get(name) != run for name, run in agreed):
            store.write(lambda batch: seen.note(batch, agreed))
    return moved


def _push_experiments(store: Store, remote: Remote, experiments: Mapping[Id, ExperimentRecord]) -> Transfer:
    """Send those that are new there, unless one of their runs has had an erasure there that is unknown here."""
    there = remote.survey([*experiments], []).runs
    new = {id_: experiment for id_, experiment in experiments.items() if id_ not in there}
    quoted = sorted({run for experiment in new.values() for run in experiment.runs})
    notes = remote.survey(quoted, []).runs if quoted else {}
    unknown = {run: {note for note in notes[run] if notes[run][note]} - {*store.note_ids(run)} for run in notes}
    sound = [id_ for id_ in new if all(unknown.get(run, set()) <= {*known} for run, known in new[id_].runs.items())]
    for id_ in sound:
        for subject, time in (dict.fromkeys(new[id_].runs, 0) | new[id_].owners).items():
            remote.list_under(id_, time, [quoting(subject)])
    return _Sender(store, remote, dict.fromkeys(sound, store)).send({}, None)


def _pass_on_erasures(store: Store, remote: Remote) -> None:
    """Erase there the sessions and users that have been erased here since the last push."""
    told = f"told/{remote.key}/"
    known = store.facts(told)
    news = {owner: until for owner, until in store.facts(FORGOTTEN).items() if known.get(owner) != until}
    if not news:
        return
    stripped = remote.survey(ids, []).runs if (ids := sorted(store.facts(STRIPPED))) else {}
    if changed := {run: store for run in (*store.facts(KEPT), *stripped) if store.has_run(run)}:
        sender = _Sender(store, remote, changed)
        sender.send(remote.survey(sender.first_questions, []).runs, None)
    unowned = {owner: store.facts(f"{UNOWNED}{owner}/") for owner in news}
    # A server learns a user's name from their runs, so their sessions must not go first.
    for owner, until in sorted(news.items(), key=lambda item: not unowned[item[0]]):
        for run, created in unowned[owner].items():
            remote.list_under(run, int(created), [owner])
        remote.forget(owner, int(until))
        store.write(partial(Batch.set_fact, key=told + owner, value=until))


class _Sender:
    def __init__(self, store: Store, remote: Remote, runs: Mapping[Id, ObjectSource]) -> None:
        self._store, self._remote, self._asked = store, remote, list(runs)
        self._sources = dict(runs)
        self._parents: dict[Id, Id] = {}
        for id_, source in runs.items():
            if base := source.run(id_).base:
                self._sources.setdefault(base, source)
        for id_, source in self._sources.items():
            if lineage := source.run(id_).lineage:
                self._parents[id_] = lineage.parent
        self._there: dict[Id, dict[Id, bool]] = {}
        # These runs are asked about first. A remote that has a fork has its parent, but may lack its notes.
        self.first_questions = [run for run, source in self._sources.items() if run in runs or source.note_ids(run)]

    def send(self, there: dict[Id, dict[Id, bool]], progress: Progress | None) -> Transfer:
        self._there, known = dict(there), set(self.first_questions)
        while unknown := {parent for run in known - self._there.keys() if (parent := self._parents.get(run))} - known:
            self._there |= self._remote.survey(sorted(unknown), []).runs
            known |= unknown
        for run, parent in self._parents.items():
            if run in known and run not in self._there and parent in self._there:
                self._check_erasures(run, parent)
                if (lineage := self._sources[run].run(run).lineage) and lineage.resumed and self._store.has_run(parent):
                    self._sources.setdefault(parent, self._store)  # its note keeps others from resuming it again
        moved = Transfer(self._asked)
        wanted = [run for run in self._sources if run in known]
        done = 0
        for generation in self._generations(wanted):
            for run, (is_new, notes, size) in zip(generation, self._remote.each(self._send, generation), strict=True):
                moved.new_runs += [run] if is_new else []
                moved.new_notes += notes
                moved.bytes += size
                done += 1
                if progress:
                    progress(done, len(wanted), moved.bytes)
        return moved

    def _check_erasures(self, run: Id, parent: Id) -> None:
        """Where the parent has lost a payload, both sides must know, or its child would carry that across."""
        if self._store.has_run(parent) and self._store.erasures(parent):
            self._sources.setdefault(parent, self._store)
        elif any(self._there[parent].values()) and not self._sources[run].erasures(run):
            hint = f"`tine pull REMOTE {short(parent)}` erases it here too; then push again"
            raise RefusedError(f"run {short(run)} may repeat a payload that is erased on the remote", hint)

    def _generations(self, runs: list[Id]) -> list[list[Id]]:
        by_depth: dict[int, list[Id]] = defaultdict(list)
        for run in runs:
            depth, at = 0, run
            while at in self._parents:
                depth, at = depth + 1, self._parents[at]
            by_depth[depth].append(run)
        return [by_depth[depth] for depth in sorted(by_depth)]

    def _send(self, run: Id) -> tuple[bool, int, int]:
        source, is_new, size = self._sources[run], run not in self._there, 0
        if is_new:
            home = self._store if self._store.has_run(run) else source  # a file may lack the parent to build on
            pack = run_pack(home, run, lambda parent: home is self._store and self._can_build_on(parent))
            if owners := owners_of(home.run(run).identity):
                self._remote.list_under(run, home.run(run).created, owners)
            self._remote.send_run(run, self._parents.get(run), pack)
            self._there[run], size = {}, len(pack)
        notes = travelling_notes(source, run)
        missing = [note for note in notes if note not in self._there[run]]
        for note in missing:
            pack = note_pack(source, run, note)
            self._remote.send_note(run, note, notes[note], pack)
            size += len(pack)
        return is_new, len(missing), size

    def _can_build_on(self, parent: Id) -> bool:
        return parent in self._there and not any(self._there[parent].values()) and self._store.has_run(parent)
