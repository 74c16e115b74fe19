"""A remote that is only files, in a folder or a bucket. Nobody coordinates, and no file changes once it is there.

tine-remote                          the format version
runs/RUN/CHECKSUM.pack or .thin      the run, whole or built on its parent
runs/RUN/NOTE.note or .erasure
runs/RUN/OTHER.kin                   empty: OTHER is its parent or its child
owners/HASH/RUN.TIME                 empty: the run of this time belongs to that session or user, or quotes them
refs/HASH/NUMBER/ref                 each value that a name has had; whoever creates the next number has moved it
refs/HASH/NUMBER/RUN                 empty: that value again, so that a listing tells it
"""

import errno
import os
import re
import shutil
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from tine.errors import InputError, IntegrityError
from tine.objects.codec import Value, decode, encode
from tine.objects.ids import Id, digest, short
from tine.objects.owners import quoting
from tine.remotes.base import Remote, Survey, conflict, unreachable
from tine.remotes.bundles import RunBundle, accept, note_pack, open_pack, run_pack, travelling_notes
from tine.remotes.pull import Fetcher
from tine.store.database import sync_folder
from tine.store.pack import builds_on_another
from tine.store.pack_frame import NewerFormatError
from tine.store.store import Store, check_ref
from tine.store.text_files import replace_file

FORMAT = 1
MARKER = "tine-remote"
# Anything else, such as a half-written file or a sync tool's conflicted copy, is passed over.
_KEY = re.compile(
    r"\w+/([0-9a-f]{64})/([0-9a-f]{64}\.(?:pack|thin|note|erasure|kin|\d{1,20})|\d{10}/(?:ref|[0-9a-f]{64}))"
)
_PAGE = 1000


class _Ref(Value, frozen=True):
    name: str
    run: Id


class FileRemote(Remote):
    _is_marked = False

    @abstractmethod
    def keys(self, folder: str, limit: int | None = None) -> Sequence[str]:
        """List the keys under a folder. It may stop once it has more than `limit`."""

    @abstractmethod
    def get(self, key: str) -> bytes | None: ...

    @abstractmethod
    def put(self, key: str, data: bytes) -> None:
        """Write a file, which appears whole or not at all."""

    @abstractmethod
    def create(self, key: str, data: bytes) -> bool:
        """Make the first file of a folder, and return whether that worked. Only one caller succeeds."""

    @abstractmethod
    def delete(self, key: str) -> None: ...

    def survey(self, runs: Sequence[Id] | None, refs: Sequence[str] | None) -> Survey:
        held = {
            run: {name[:64]: name.endswith("erasure") for name in names if name.endswith(("note", "erasure"))}
            for run, names in self._folders("runs", runs).items()
            if _packs(names)
        }
        names = None if refs is None else {_hashed(name): name for name in refs}
        histories = self._folders("refs", None if names is None else [*names])
        found = self.each(lambda key: self._latest(key, histories[key], names[key] if names else None)[1], [*histories])
        return Survey(held, {ref.name: ref.run for ref in found if ref})

    def find(self, prefix: str) -> list[Id]:
        return [run for run in self.survey([prefix] if len(prefix) == 64 else None, []).runs if run.startswith(prefix)]

    def fetch_run(self, run: Id) -> bytes:
        for _ in range(2):  # an erasure may replace the pack in between
            for name in _packs(self._folders("runs", [run]).get(run, [])):
                if (data := self.get(f"runs/{run}/{name}")) is not None:
                    return data
        raise self._missing(f"run {short(run)}")

    def fetch_note(self, run: Id, note: Id, erases: bool) -> bytes:
        if (data := self.get(_note_key(run, note, erases))) is None:
            raise self._missing(f"note {short(note)}")
        return data

    def send_run(self, run: Id, parent: Id | None, pack: bytes) -> None:
        self._mark()
        for one, other in [(run, parent), (parent, run)] if parent else []:
            self.put(f"runs/{one}/{other}.kin", b"")
        self.put(f"runs/{run}/{_pack_name(pack)}", pack)

    def send_note(self, run: Id, note: Id, erases: bool, pack: bytes) -> None:
        self._mark()
        if erases:
            self._erase(run, note, pack)
        self.put(_note_key(run, note, erases), pack)

    def move_ref(self, name: str, old: Id | None, new: Id) -> None:
        check_ref(name)
        self._mark()
        key = _hashed(name)
        for attempt in range(2):  # the loser of a race looks again, to see who won
            number, ref = self._latest(key, self._folders("refs", [key]).get(key, []), name)
            there = ref.run if ref else None
            if there == new:
                return None
            if there != old or attempt:
                raise conflict(name, new, there)
            if self.create(f"refs/{key}/{number + 1:010}/ref", encode(_Ref(name, new))):
                return self.put(f"refs/{key}/{number + 1:010}/{new}", b"")

    def list_under(self, run: Id, created: int, owners: Sequence[Id]) -> None:
        self._mark()
        for owner in owners:
            self.put(f"owners/{owner}/{run}.{created}", b"")

    def owned_by(self, owner: Id) -> list[Id]:
        listed = [name[:64] for name in self._folders("owners", [owner]).get(owner, [])]
        return sorted(self.survey(listed, []).runs) if listed else []

    def forget(self, owner: Id, until: int) -> None:
        self._delete_listed(quoting(owner), until)
        self._delete_listed(owner, until)

    def _delete_listed(self, owner: Id, until: int) -> None:
        """The list of the owner's runs goes last, so that after a kill this can be done again."""
        listed = [name for name in self._folders("owners", [owner]).get(owner, []) if int(name[65:]) <= until]
        if not (runs := {name[:64] for name in listed}):
            return
        for key, files in self._folders("refs", None).items():
            if (ref := self._latest(key, files, None)[1]) and ref.run in runs:
                for file in files:
                    self.delete(f"refs/{key}/{file}")
        for run, files in self._folders("runs", sorted(runs)).items():
            for file in files:
                self.delete(f"runs/{run}/{file}")
        for name in listed:
            self.delete(f"owners/{owner}/{name}")

    def check_exists(self) -> None:
        if not self._has_marker():
            raise InputError(f"there is no tine remote at {self.url}", "check the address; the first push makes one")

    def check_is_free(self) -> None:
        """Raise if the place holds something else. This runs before the first push."""

    def _mark(self) -> None:
        if not self._is_marked and not self._has_marker():
            self.check_is_free()
            self.put(MARKER, b"%d\n" % FORMAT)
        self._is_marked = True

    def _has_marker(self) -> bool:
        if (version := self.get(MARKER)) is None:
            return False
        if not version.strip().isdigit():
            raise IntegrityError(f"{MARKER} on {self.url} is damaged", f"it should hold {FORMAT} and a line break")
        if int(version) > FORMAT:
            raise NewerFormatError(f"the remote {self.url} has format {int(version)}, newer than this tine")
        return True

    def _folders(self, top: str, wanted: Sequence[str] | None) -> dict[str, list[str]]:
        """List the wanted folders. On a slow remote, first try one listing of everything, if that takes fewer pages."""
        keys = None
        if wanted is None:
            keys = self.keys(top)
        elif self.width > 1 and len(wanted) > 2:
            limit = _PAGE * (1 + len(wanted) // self.width)
            everything = self.keys(top, limit)
            keys = everything if len(everything) <= limit else None
        if keys is None:
            keys = [key for some in self.each(self.keys, [f"{top}/{one}" for one in wanted or ()]) for key in some]
        found, chosen = defaultdict(list), set(wanted or ())
        for match in filter(None, map(_KEY.fullmatch, keys)):
            if wanted is None or match[1] in chosen:
                found[match[1]].append(match[2])
        return dict(found)

    def _latest(self, key: str, files: Sequence[str], name: str | None) -> tuple[int, _Ref | None]:
        number = max((file[:10] for file in files if file.endswith("/ref")), default=None)
        if number is None:
            return 0, None
        told = [file[11:] for file in files if file.startswith(number) and not file.endswith("/ref")]
        if name and len(told) == 1:
            return int(number), _Ref(name, told[0])
        ref = decode(self.get(f"refs/{key}/{number}/ref") or b"", _Ref)
        if _hashed(ref.name) != key or (told and ref.run not in told):
            raise IntegrityError(f"refs/{key}/{number}/ref on {self.url} is altered", "remove that file's folder")
        return int(number), ref

    def _missing(self, what: str) -> IntegrityError:
        return IntegrityError(f"{what} is missing on {self.url}", "if the folder is still syncing, try again later")

    def _erase(self, run: Id, note: Id, pack: bytes) -> None:
        """Erase in a local copy of the run's relatives, and replace their packs. After a kill it can be done again."""
        files, pending = dict[Id, list[str]](), [run]
        while pending:
            files |= {each: [] for each in pending} | self._folders("runs", pending)
            kin = {name[:64] for each in pending for name in files[each] if name.endswith("kin")}
            pending = sorted(kin - files.keys())
        family = [each for each, names in files.items() if _packs(names)]
        with TemporaryDirectory(prefix="tine-") as folder:
            copy = Store(Path(folder, "store"))
            Fetcher(copy, self, None, {}).fetch(family)
            accept(copy, RunBundle(copy, run, {note: open_pack(run, pack)}), run)
            for each in family:
                if copy.erased(each):
                    self._delete_listed(quoting(each), 0)
                for id_, erases in travelling_notes(copy, each).items():
                    if id_ != note and (erases or copy.note(id_).links):
                        self.put(_note_key(each, id_, erases), note_pack(copy, each, id_))
            replaced = []
            for each in sorted(family, key=lambda each: copy.run(each).created, reverse=True):
                fresh = run_pack(copy, each, lambda parent: False)
                self.put(f"runs/{each}/{_pack_name(fresh)}", fresh)
                replaced += [f"runs/{each}/{name}" for name in _packs(files[each]) if name != _pack_name(fresh)]
        for key in replaced:
            self.delete(key)


def _packs(names: Sequence[str]) -> list[str]:
    """Return the names of packs, whole ones before thin ones."""
    return sorted((name for name in names if name.endswith(("pack", "thin"))), key=lambda name: name[64:])


def _pack_name(pack: bytes) -> str:
    return pack[-32:].hex() + (".thin" if builds_on_another(pack) else ".pack")


def _note_key(run: Id, note: Id, erases: bool) -> str:
    return f"runs/{run}/{note}.{'erasure' if erases else 'note'}"


def _hashed(name: str) -> str:
    """Hash a ref's name, so that it cannot lead out of the folder or collide where case does not count."""
    return digest("key", name.encode()).hex()


class Folder(FileRemote):
    """A remote in a folder. It needs no locks and no links, so a network drive or a synced folder will do."""

    def __init__(self, path: Path) -> None:
        self._path, self.url = path, str(path)

    def keys(self, folder: str, limit: int | None = None) -> list[str]:
        def unless_absent(error: OSError) -> None:
            if not isinstance(error, FileNotFoundError):
                raise error

        with self._reporting():
            found = os.walk(self._path / folder, onerror=unless_absent)
            return [f"{Path(place).relative_to(self._path)}/{name}" for place, _, names in found for name in names]

    def get(self, key: str) -> bytes | None:
        with self._reporting(), suppress(FileNotFoundError):
            return (self._path / key).read_bytes()
        return None

    def put(self, key: str, data: bytes) -> None:
        path = self._path / key
        with self._reporting():
            _make_folder(path.parent)
            replace_file(path, [data])
            sync_folder(path.parent)

    def create(self, key: str, data: bytes) -> bool:
        """A folder cannot be renamed over one that holds a file."""
        path = self._path / key
        with self._reporting():
            _make_folder(path.parent.parent)
            draft = path.parent.with_name(f".{os.urandom(8).hex()}.draft")
            try:
                draft.mkdir()
                replace_file(draft / path.name, [data])
                draft.rename(path.parent)
            except OSError as error:
                if error.errno in (errno.ENOTEMPTY, errno.EEXIST) or path.exists():
                    return False
                raise
            finally:
                shutil.rmtree(draft, ignore_errors=True)
            sync_folder(draft.parent)
        return True

    def delete(self, key: str) -> None:
        with self._reporting():
            (self._path / key).unlink(missing_ok=True)

    def check_is_free(self) -> None:
        expected = {MARKER, "runs", "refs", "owners", "lost+found", "desktop.ini"}
        others = {path.name for path in self._path.glob("[!.]*")} - expected
        if others or (self._path / ".tine").exists():
            hint = "name a new or empty folder; to share a store, run `tine serve` there"
            raise InputError(f"{self.url} holds other files, and is not a tine remote", hint)

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            hint = "check the path, its permissions and the free disk space, and run the command again"
            raise unreachable(self.url, error.strerror, hint) from None


def _make_folder(folder: Path) -> None:
    if not folder.is_dir():
        folder.mkdir(parents=True, exist_ok=True)
        sync_folder(folder.parent)
