"""`Repo`: a handle on a store, through which runs are found, recorded, shared and removed."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from datetime import UTC, datetime, timedelta
from functools import partial
from itertools import islice
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

from msgspec.structs import replace

from tine import settings
from tine.api.background import drawn_steps
from tine.api.experiments import Experiment, kept
from tine.api.filters import condition, microseconds, query_of
from tine.api.interop import Import, Place, export, import_files
from tine.api.resolve import locate, resolve, resolve_many
from tine.api.run import Command, Keys, Run, key_ids, patterns, words
from tine.errors import InputError, IntegrityError, RefusedError
from tine.history.search import Query, search
from tine.objects.ids import short
from tine.objects.model import Harness, Identity
from tine.objects.owners import owners_of
from tine.signing.verify import Verification, verify_runs, verify_store
from tine.store import outbox
from tine.store.pack import write_pack
from tine.store.retention import HELD, PROMOTED, Collection, collect, purge_if_due
from tine.store.source import ObjectSource
from tine.store.store import Batch, RefMove, Store, locate_store, now

if TYPE_CHECKING:
    from tine.api.audit.account import Audit
    from tine.api.stats import Group
    from tine.history.erase import Erasure
    from tine.remotes.base import Progress, Remote, Survey, Transfer
    from tine.remotes.tokens import Token

Name = str | os.PathLike[str]
Runs = Iterable[Run | Name] | Run | Name


def open(path: Name | None = None) -> "Repo":
    """Open the store at `path`, else at TINE_STORE, else the nearest `.tine/`. Nothing is created until a write."""
    return Repo(locate_store(path))


class Repo:
    """The store in the folder `path`. `tine.open` returns one.

    A method that takes runs accepts a `Run`, an id or its first digits, a ref, or the path of a `.tine` file.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._store = Store(path)

    def __repr__(self) -> str:
        return f"<Repo {self.path}>"

    def create(self) -> None:
        """Create the store now, if no write has done so yet."""
        self._store.write(lambda batch: None)

    # Finding and recording runs

    def get(self, name: Name = "HEAD") -> Run:
        """Return the one run that an id, a ref or a file names."""
        return self._handle(*resolve(self._recovered(), _name(name)))

    def runs(self, *names: Name) -> list[Run]:
        """Return the named runs. Unlike `get`, this also takes files of several runs, and folders of files."""
        return [self._handle(*found) for name in names for found in resolve_many(self._recovered(), _name(name))]

    def _handle(self, source: ObjectSource, id_: str) -> Run:
        run = Run(self._store, source, id_)
        if run._record.experiment:
            raise InputError(f"{short(id_)} is an experiment, not a run", f"`tine experiments {short(id_)}` shows it")
        return run

    def log(
        self,
        *names: Name,
        app: str | None = None,
        since: datetime | None = None,
        until: datetime | None = None,
        status: str | None = None,
        outcome: str | None = None,
        model: str | None = None,
        text: str | None = None,
        where: str | None = None,
        limit: int | None = None,
        session: str | None = None,
        user: str | None = None,
        tags: Mapping[str, str] | None = None,
    ) -> list[Run]:
        """List the runs of the store, or of the named files and folders, newest first. `where` is a CEL condition."""
        query = query_of(app, since, until, status, outcome, model, text, session, user, tags)
        if names:
            named = sorted(set(self.runs(*names)), key=lambda run: (run.created, run.id), reverse=True)
            runs: Iterable[Run] = (run for run in named if query.admits_run(run._objects, run.id, run._record))
        else:
            runs = (Run(self._store, self._store, key[8:].hex()) for key in self._matching(query))
        return list(islice(filter(condition(where), runs) if where else runs, limit))

    def stats(self, *names: Name, by: str, where: str | None = None, **filters: Any) -> "list[Group]":
        """Count the recordings that `log` would list, by app, user, session, model, tool, day or "tag:NAME"."""
        from tine.api import stats

        if names or where or "limit" in filters:
            return stats.of_runs(self.log(*names, where=where, **filters), by)
        return stats.of_store(self._store, list(self._matching(query_of(**filters))), by)

    def _matching(self, query: Query) -> Iterator[bytes]:
        return (key for key, matches in search(self._recovered(), query) if matches)

    def refs(self) -> dict[str, str]:
        """Return the id of the run that each name points to."""
        return self._recovered().refs()

    def reflog(self) -> list[RefMove]:
        """List each move of HEAD and of every name, newest first."""
        return self._recovered().reflog()

    def record(
        self,
        command: Command,
        *,
        name: str | None = None,
        app: str | None = None,
        read_only: Sequence[str] = (),
        secrets: Sequence[str] = (),
        redact: Sequence[str] = (),
        proxy: bool = False,
        volatile: Sequence[str] = (),
        prompt: str | None = None,
        output: IO[Any] | None = None,
        session: str | None = None,
        user: str | None = None,
        tags: Mapping[str, str] | None = None,
        keep_code: bool | None = None,
    ) -> Run:
        """Run a program for real and record it. It prints to this process's streams, or to `output`, a real file.

        With `keep_code`, or that setting, the run stores the program's own modules and the files that it read.
        """
        from tine.engine.plan import Plan
        from tine.runtime.record import record

        plan = Plan(
            "record", str(self.path), read_only=patterns(read_only), secrets=patterns(secrets), redact=patterns(redact)
        )
        if not proxy:  # A harness keeps its whole folder in any case.
            found = settings.load()
            plan = replace(plan, declared=found.declared, keep_code=found.keep_code if keep_code is None else keep_code)
        harness = Harness(volatile=patterns(volatile), prompt=prompt) if proxy else None
        identity = Identity(session, user, dict(tags or {})) if session or user or tags else None
        run = record(self._recovered(), plan, words(command), name, app, output, harness, identity)
        return Run(self._store, self._store, run)

    # Experiments

    def experiments(self, name: str | None = None) -> list[Experiment]:
        """List the experiments that the store keeps, or those of one name or id, newest first."""
        return kept(self._store, name)

    def experiment(self, name: str) -> Experiment:
        """Return the newest experiment of a name, or the one whose id starts so."""
        if found := self.experiments(name):
            return found[0]
        raise InputError(f"there is no experiment {name[:80]!r} here", "`tine experiments` lists them")

    def remove_experiments(self, name: str) -> list[Experiment]:
        """Delete the experiments of a name or an id, and none of their runs. The next gc removes their bytes."""
        self.experiment(name)
        found = self.experiments(name)
        for each in found:
            if each._links is None:
                (self.path / "experiments" / f"{each.id}.json").unlink(missing_ok=True)
            else:
                self._store.write(partial(Batch.set_deleted, run=each.id, deleted=True))
        return found

    # Files

    def pack(self, runs: Iterable[Run | Name], path: Name) -> list[Run]:
        """Write runs, with all that they need, to one `.tine` file."""
        found = self._find(runs)
        if not found:
            raise InputError("there is no run to pack", "name at least one")
        for run in found:
            run._take_background()
        write_pack([(run._objects, run.id) for run in found], Path(path))
        return list(dict.fromkeys(found))

    def unpack(self, path: Name) -> list[Run]:
        """Add all the runs of a file to the store, or none of them. They are not trusted, and HEAD stays."""
        source, ids = locate(self._store, Path(path))
        if problems := verify_runs(source, ids).problems:
            raise IntegrityError(f"{path} is damaged: {problems[0]}", "get a fresh copy of the file")
        self._store.copy_from(source, ids, lambda batch: None)
        purge_if_due(self._store)
        return [Run(self._store, self._store, id_) for id_ in ids if not source.run(id_).experiment]

    def import_files(self, *files: Place, format: str | None = None, name: str | None = None) -> Import:
        """Import other tools' files, folders of them, or binary streams. One bad file does not stop the others."""
        return import_files(self._recovered(), files, format, name)

    def export(self, runs: Iterable[Run | Name], to: Place, *, format: str | None = None) -> list[Run]:
        """Write runs in another tool's format to a file, a binary stream, or the URL of an OTLP endpoint."""
        found = list(dict.fromkeys(self._find(runs)))
        export(found, to, format)
        return found

    # Checking

    def verify(self, name: Name = "HEAD", keys: Keys = ()) -> Verification:
        """Verify a run, a file of any number of runs however damaged, a proof or an envelope."""
        name = _name(name)
        try:
            store, trusted = self._recovered(), key_ids(keys)
            if not str(name).endswith(".tine") and os.path.isfile(name) and not (store.exists and store.ref(str(name))):
                from tine.signing.documents import is_document, verify_document

                if is_document(Path(name)):
                    return verify_document(Path(name), trusted)
            return verify_runs(*locate(store, name), trusted)
        except IntegrityError as error:
            return Verification([], 0, 0, [error.message])

    def fsck(self) -> Verification:
        """Read every byte of the store, and report what is damaged."""
        if not self._store.exists:
            raise InputError(f"there is no store at {self.path}", "`tine verify FILE` checks a file")
        try:
            return verify_store(self._recovered())
        except IntegrityError as error:
            return Verification([], 0, 0, [error.message])

    def audit(self, name: str = "HEAD", step: int | str | None = None, *, keys: Keys = ()) -> "Audit":
        """Return an account as `Run.audit` does. `name` may also be the id of any step or action in the store."""
        from tine.api.audit.account import run_holding

        try:
            run = self.get(name)
        except InputError:
            holder = run_holding(self._store, name) if step is None else None
            if not holder:
                raise
            run, step = self.get(holder), name
        return run.audit(step, keys=keys)

    # Remotes

    def push(
        self,
        remote: Name,
        runs: Runs | None = "HEAD",
        *,
        force: bool = False,
        token: str | None = None,
        progress: "Progress | None" = None,
    ) -> "Transfer":
        """Send runs to a remote, with the names that were given. HEAD sends all its run's names, and None sends all.

        An experiment goes along if all of its runs do. One that is named takes along those that the store has.
        """
        from tine.remotes.push import push

        store, names = self._recovered(), None if runs is None else _listed(runs)
        refs = {name: run for name, run in store.refs().items() if name != "HEAD" and not name.startswith(HELD)}
        with self._connect(remote, token) as other:
            if names is None:
                deleted = store.deleted()
                everything = {run: store for run in reversed(store.newest_runs()) if run not in deleted}
                return push(store, other, everything, refs, force, progress)
            found, experiments = self._with_experiments(names)
            for each in found:
                each._take_background()
            sources = {run.id: run._objects.plain for run in found}
            for run, source in sources.items():
                if not isinstance(source, Store) and (problems := verify_runs(source, [run]).problems):
                    raise IntegrityError(f"{source.path} is damaged: {problems[0]}", "get a fresh copy of the file")
            head = store.ref("HEAD") if "HEAD" in names else None
            refs = {name: run for name, run in refs.items() if run in sources and (name in names or run == head)}
            return push(store, other, sources | dict.fromkeys(experiments, store), refs, force, progress)

    def _with_experiments(self, names: Sequence[Run | Name]) -> tuple[list[Run], list[str]]:
        """Return the runs and the experiments to push for these names. A run's name wins over an experiment's."""
        runs, experiments, deleted = list[Run](), list[Experiment](), self._store.deleted()
        for name in names:
            try:
                runs += self._find([name])
            except InputError:
                if not (named := [each for each in self.experiments(str(name)) if each._links is not None]):
                    raise
                experiments += named
                quoted = {run for each in named for run in each.runs} - deleted
                runs += map(self.get, filter(self._store.has_run, sorted(quoted)))
        ids = {run.id for run in runs}
        related = (Experiment(self._store, id_) for id_ in self._store.experiments_on(*ids))
        return runs, sorted(each.id for each in {*experiments, *(e for e in related if ids.issuperset(e.runs))})

    def pull(
        self,
        remote: Name,
        names: Sequence[str] = (),
        *,
        force: bool = False,
        token: str | None = None,
        progress: "Progress | None" = None,
        session: str | None = None,
        user: str | None = None,
        tags: Mapping[str, str] | None = None,
    ) -> "Transfer":
        """Get runs from a remote by name, id, session, user or tag, or else all. They earn no trust, and HEAD stays.

        An experiment's name or id gets it with its runs.
        """
        from tine.remotes.pull import pull

        names = patterns(names)
        if "HEAD" in names:
            raise InputError("a remote has no HEAD", "give a name or an id; `tine remote show REMOTE` lists the names")
        with self._connect(remote, token) as other:
            owners = owners_of(Identity(session, user, dict(tags or {})))
            return pull(self._recovered(), other, names, force, progress, owners)

    def survey(self, remote: Name, *, token: str | None = None) -> "Survey":
        """Return the `runs` and `refs` that a remote has."""
        with self._connect(remote, token) as other:
            other.check_exists()
            return other.survey(None, None)

    def remotes(self) -> dict[str, str]:
        """Return the address of each named remote."""
        from tine.remotes import addresses

        return addresses.remotes(self._store)

    def add_remote(self, name: str, address: Name) -> str:
        """Name a folder, a bucket or a server as a remote, and return its address as it is stored."""
        from tine.remotes import addresses

        return addresses.add_remote(self._store, name, address)

    def remove_remote(self, name: str) -> None:
        """Forget the name of a remote."""
        from tine.remotes import addresses

        addresses.remove_remote(self._store, name)

    def tokens(self) -> "list[Token]":
        """List the tokens that a server on this store accepts, without their secrets."""
        from tine.remotes import tokens

        return tokens.tokens(self._store)

    def add_token(self, name: str, scopes: Sequence[str] = ("read",)) -> str:
        """Make a token for a server on this store, and return its secret. Only a hash of that is kept."""
        from tine.remotes import tokens

        return tokens.add_token(self._store, name, patterns(scopes))

    def revoke_token(self, name: str) -> None:
        """Stop accepting a token."""
        from tine.remotes import tokens

        tokens.revoke_token(self._store, name)

    # What the store keeps

    def trust(self, runs: Runs) -> list[Run]:
        """Treat runs as made here: their commands run without asking, and their answers serve other runs."""
        found = self._find_stored(runs)
        for run in found:
            run._check_intact()
        own = {run.id: run.steps[(run.forked_at or 1) - 1 :] for run in found}

        def grant(batch: Batch) -> None:
            for run, steps in own.items():
                batch.require(run)
                batch.trust(run)
                batch.offer_answers(run, [(step.n, step._record) for step in steps if not step.erased])

        self._store.write(grant)
        return found

    def hold(self, runs: Runs) -> list[Run]:
        """Keep runs from being deleted or erased until they are released."""
        found = self._find_stored(runs)

        def hold(batch: Batch) -> None:
            for run in found:
                batch.point([HELD + run.id[:16]], run.id, "hold")

        self._store.write(hold)
        return found

    def release(self, runs: Runs) -> list[Run]:
        """End the hold on runs."""
        found = self._find_stored(runs)

        def release(batch: Batch) -> None:
            holds = {name: run for name, run in batch.refs().items() if name.startswith(HELD)}
            for run in found:
                names = [name for name in holds if holds[name] == run.id]
                if not names:
                    raise InputError(f"run {short(run.id)} is not held", "`tine log` shows each hold as a name")
                for name in names:
                    batch.drop_ref(name)

        self._store.write(release)
        return found

    def remove(self, runs: Runs, *, force: bool = False) -> list[Run]:
        """Take runs and their names out of the log. Until gc they can be read by id, and `restore` undoes this."""
        found = self._find_stored(runs)
        chosen = {run.id for run in found}

        def remove(batch: Batch) -> None:
            for name, run in batch.refs().items():
                if run not in chosen:
                    continue
                if name.startswith(HELD):
                    raise RefusedError(f"run {short(run)} is held", f"first run `tine hold --release {short(run)}`")
                if name.startswith(PROMOTED) and not force:
                    raise RefusedError(f"run {short(run)} is promoted", "--force deletes it here; its suite keeps it")
                batch.drop_ref(name)
            for run in chosen:
                batch.set_deleted(run, True)
                batch.withdraw_answers(run, enumerate(batch.steps(batch.run(run)), 1))

        self._store.write(remove)
        for run in chosen:
            outbox.forget(self._store, run)
        return found

    def restore(self, runs: Runs) -> list[Run]:
        """Put deleted runs back in the log, without their names."""
        found = self._find_stored(runs)

        def restore(batch: Batch) -> None:
            for run in found:
                batch.set_deleted(run.id, False)

        self._store.write(restore)
        self.trust([run for run in found if run.trusted])
        return found

    def gc(
        self, *, older_than: timedelta | datetime | None = None, max_size: int | None = None, dry_run: bool = False
    ) -> Collection:
        """Remove deleted runs, older ones, and the oldest beyond `max_size` bytes, unless something needs them."""
        before = datetime.now(UTC) - older_than if isinstance(older_than, timedelta) else older_than
        if before and before.astimezone() > datetime.now(UTC):
            raise InputError(f"{before:%Y-%m-%d %H:%M} is in the future", "give an age such as 30d, or a past date")
        if max_size is not None and max_size < 0:
            raise InputError(f"{max_size} is no size", "give a number of bytes")
        return collect(self._recovered(), microseconds(before) or 0, max_size, dry_run)

    def erase(
        self,
        run: Run | Name | None = None,
        step: int | None = None,
        *,
        reason: str | None = None,
        dry_run: bool = False,
        session: str | None = None,
        user: str | None = None,
    ) -> "Erasure":
        """Remove for good a step's payload and all that repeats it, or else all runs of a session or a user."""
        from tine.history.erase import erase
        from tine.history.forget import Forgetting

        owners = owners_of(Identity(session, user))
        if len(owners) == 1 and run is None and step is None:
            forgetting = Forgetting(
                self._recovered(),
                owners[0],
                now(),
                session or user,
                lambda id_: drawn_steps(self._store, self.get(id_)._replayer),
            )
            return forgetting.carry_out(reason, dry_run=dry_run)
        if owners or run is None or step is None:
            raise InputError("it is not clear what to erase", "give a run and a step, or a session, or a user")
        [found] = self._find_stored(run)
        return erase(self._recovered(), found.id, step, reason, dry_run)

    def _recovered(self) -> Store:
        """Return the store, after sealing the runs that killed processes left in its journals."""
        if any(self._store.journals.glob("*.journal")):
            from tine.engine.builder import recover

            recover(self._store)
        return self._store

    def _find(self, runs: Runs) -> list[Run]:
        return [run for given in _listed(runs) for run in ([given] if isinstance(given, Run) else self.runs(given))]

    def _find_stored(self, runs: Runs) -> list[Run]:
        found = list(dict.fromkeys(self._find(runs)))
        for run in found:
            source = run._objects.plain
            if source.path != self._store.path:
                hint = f"run `tine unpack {source.path.name}`, and name the run by its id, {short(run.id)}"
                raise InputError(f"this works on a run in the store, and {source.path} is a file", hint)
        return found

    def _connect(self, remote: Name, token: str | None) -> "closing[Remote]":
        from tine.remotes import addresses

        return closing(addresses.connect(addresses.locate(self._store, remote), token))


def _listed(runs: Runs) -> list[Run | Name]:
    return [runs] if isinstance(runs, Run | str | os.PathLike) else list(runs)


def _name(name: Name) -> str | Path:
    return name if isinstance(name, str) else Path(name)
