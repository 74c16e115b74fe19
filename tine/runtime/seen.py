"""The calls of a stretch of a program that makes no run. They wait in memory, until a run may need them."""

from collections import Counter
from collections.abc import Iterable

from msgspec.structs import replace

from tine.engine.builder import RunBuilder
from tine.objects.codec import decode, encode
from tine.objects.exchange import Response, decoded
from tine.objects.ids import Id, ObjectType, blob_id, object_id
from tine.objects.model import (
    CANCELLED,
    CURRENT_RULES,
    SET_UP,
    Identity,
    Manifest,
    Outcome,
    RunRecord,
    Step,
    Warm,
    is_lasting,
)
from tine.objects.root import execution_root
from tine.privacy.credentials import Credentials
from tine.privacy.identities import storable
from tine.store.store import Batch, now


def places_of(steps: Iterable[Step]) -> Counter[tuple[str | None, str]]:
    return Counter((step.site, step.name) for step in steps)


class Seen:
    def __init__(self, begins: str) -> None:
        self.begins, self.created, self.size = begins, now(), 0
        self.steps: list[Step] = []
        self.places = places_of(self.steps)
        self._blobs: dict[Id, bytes] = {}
        self._links: dict[str, Id] = {}
        self._identity: Identity | None = None

    def take_steps(self, builder: RunBuilder) -> None:
        """Keep the steps that a replay could draw on."""
        self._identity = builder.identity
        self.keep(replace(entry.step, parents=()) for entry in builder.entries if self._is_useful(entry.step))

    def keep(self, steps: Iterable[Step]) -> None:
        self.steps = list(steps)
        self.places = places_of(self.steps)
        wanted = [*(id_ for step in self.steps for _, id_ in step.blobs()), *self._links.values()]
        self._blobs = {id_: self._blobs[id_] for id_ in wanted}
        self.size = sum(map(len, self._blobs.values()))

    def link(self, role: str, data: bytes) -> None:
        self._links[role] = blob_id(data)
        self._blobs[blob_id(data)] = data

    def keep_clean(self, credentials: Credentials) -> None:
        """Drop what these rules would scrub. They were not known yet, or they number what they hide for each run."""
        plain = dict(self._blobs)
        for step in self.steps:
            plain[step.output] = decoded(decode(self._blobs[step.response], Response).headers, self._blobs[step.output])
        unclean = {id_ for id_, data in plain.items() if credentials.scrub(data) != data}
        self._identity = self._identity and storable(self._identity, credentials)
        self._links = {role: id_ for role, id_ in self._links.items() if role == "reads" or id_ not in unclean}
        self.keep(step for step in self.steps if unclean.isdisjoint(id_ for _, id_ in step.blobs()))

    def as_a_run(self, start_up: Id | None) -> RunRecord:
        warm = Warm(start_up, self.created) if start_up else None
        manifest = Manifest(begins=self.begins, rules=CURRENT_RULES, warm=warm)
        steps, root = [object_id("step", encode(step)) for step in self.steps], execution_root(self.steps, Outcome())
        return RunRecord(
            "complete", self.created, manifest, steps, root=root, links=self._links, identity=self._identity
        )

    def store(self, batch: Batch, run: RunRecord) -> Id:
        for id_, data in self._blobs.items():
            batch.put("blob", data, id_)
        for step in self.steps:
            batch.put("step", encode(step))
        batch.trust(id_ := batch.put("run", encode(run)))
        return id_

    def _is_useful(self, step: Step) -> bool:
        if not all(id_ in self._blobs for _, id_ in step.blobs()):
            return False
        if self.begins == SET_UP:
            return step.error != CANCELLED and (step.kind != "file" or step.boundary is not None)
        return is_lasting(step)

    # It stands in for the store's transaction.

    def put(self, type_: ObjectType, data: bytes, id_: Id) -> None:
        self.size += len(data)
        if type_ == "blob":
            self._blobs[id_] = data

    def put_part(self, data: bytes) -> bytes:
        return b""

    def join_parts(self, *_: object) -> None:
        pass
