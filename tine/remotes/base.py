"""What every kind of remote does. Runs and notes travel as packs, one each, so a transfer can stop after any."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import TypeVar

from tine.errors import RefusedError, StoreError
from tine.objects.codec import Value
from tine.objects.ids import Id, digest, short
from tine.store.store import Batch, Store

T = TypeVar("T")
R = TypeVar("R")

Progress = Callable[[int, int, int], None]  # runs done, runs in all, bytes moved


class Survey(Value, frozen=True):
    """A survey lists the runs and the refs that a remote has."""

    runs: dict[Id, dict[Id, bool]]  # of each run that is there, its notes, and whether each is an erasure
    refs: dict[str, Id]


@dataclass
class Transfer:
    """A transfer says which runs, notes and refs a push or a pull moved, and how many bytes that took."""

    runs: list[Id] = field(default_factory=list)  # those that were asked for, whether or not they had to move
    new_runs: list[Id] = field(default_factory=list)
    new_notes: int = 0
    refs: dict[str, Id] = field(default_factory=dict)  # those that moved
    ahead: list[str] = field(default_factory=list)  # names that a pull left alone, because only this side has moved
    bytes: int = 0
    experiments: list[Id] = field(default_factory=list)  # those that moved


class Remote(ABC):
    url: str
    width = 1  # how many requests are worth having in flight

    @property
    def key(self) -> str:
        """The name of this remote among a store's facts."""
        return digest("key", self.url.encode(errors="replace"))[:16].hex()

    @abstractmethod
    def survey(self, runs: Sequence[Id] | None, refs: Sequence[str] | None) -> Survey:
        """Return which of these runs and refs the remote has. None asks for all."""

    @abstractmethod
    def find(self, prefix: str) -> list[Id]: ...

    @abstractmethod
    def fetch_run(self, run: Id) -> bytes: ...

    @abstractmethod
    def fetch_note(self, run: Id, note: Id, erases: bool) -> bytes: ...

    @abstractmethod
    def send_run(self, run: Id, parent: Id | None, pack: bytes) -> None: ...

    @abstractmethod
    def send_note(self, run: Id, note: Id, erases: bool, pack: bytes) -> None: ...

    @abstractmethod
    def move_ref(self, name: str, old: Id | None, new: Id) -> None:
        """Move a ref that is still at `old`. One that is at `new` is not a conflict, so a request can be repeated."""

    @abstractmethod
    def owned_by(self, owner: Id) -> list[Id]:
        """Return the runs of a session or a user."""

    @abstractmethod
    def forget(self, owner: Id, until: int) -> None:
        """Erase the runs of a session or a user, up to a time."""

    def list_under(self, run: Id, created: int, owners: Sequence[Id]) -> None:
        """Say whose a run is, before it is sent, to a kind of remote that cannot look into it."""
        return

    def check_exists(self) -> None:
        """Raise if nothing is at the address, for a kind of remote that would otherwise read as empty."""
        return

    def close(self) -> None:
        return

    def each(self, work: Callable[[T], R], items: Sequence[T]) -> Iterator[R]:
        """Do the work in parallel, and yield the results in order. Only a few wait for the caller at a time."""
        if self.width == 1 or len(items) < 2:
            yield from map(work, items)
            return
        with ThreadPoolExecutor(self.width) as pool:
            for at in range(0, len(items), 4 * self.width):
                yield from pool.map(work, items[at : at + 4 * self.width])


class AgreedRefs:
    """Where each ref was when both sides last agreed on it. Only a side that has not moved since is overwritten."""

    def __init__(self, store: Store, remote: Remote) -> None:
        self._prefix = f"seen/{remote.key}/"
        self.refs = store.facts(self._prefix)

    def note(self, batch: Batch, refs: Iterable[tuple[str, Id]]) -> None:
        for name, run in refs:
            batch.set_fact(self._prefix + name, run)


def conflict(name: str, here: Id, there: Id | None) -> RefusedError:
    theirs = short(there) if there else "another run"
    hint = f"`tine pull REMOTE {theirs}` gets theirs by its id, and --force overwrites the name"
    message = f"{name} is {short(here)} here and {theirs} on the remote, so no name was moved"
    return RefusedError(message, hint if there else "try again")


def unreachable(url: str, why: object, hint: str = "check the address, and run the command again") -> StoreError:
    return StoreError(f"cannot use the remote {url}: {why}", hint)
