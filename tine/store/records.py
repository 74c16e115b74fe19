"""How one object is laid out in the `objects` table: whole or as a delta, compressed, and found through `ids`."""

import struct
from collections import OrderedDict
from collections.abc import Sequence

import zstandard

from tine.errors import IntegrityError
from tine.objects.ids import OBJECT_TYPES, Id, ObjectType, object_id, short
from tine.objects.model import Step
from tine.store.database import Transaction
from tine.store.delta import MAX_BASE_BYTES, MAX_BLOB_BYTES, MIN_DELTA_BYTES, Bases, apply_deltas

_WHOLE, _DELTA, _PARTS = 0, 1, 2
_HEAD = struct.Struct("<BB")  # type, form
_DELTA_HEAD = struct.Struct("<BB32sQ")  # then the base's id, and the weight of the chain
_RECENT_BLOBS = 8


def base_of(record: bytes) -> Id | None:
    return record[2:34].hex() if record[1:2] == bytes([_DELTA]) else None


def parts_of(record: bytes) -> list[bytes]:
    """Return the serial numbers of a large blob's pieces."""
    return [record[at : at + 8] for at in range(_HEAD.size, len(record), 8)] if record[1:2] == bytes([_PARTS]) else []


class Records:
    def __init__(self) -> None:
        self._compressor = zstandard.ZstdCompressor(level=3)
        self._decompressor = zstandard.ZstdDecompressor()
        self._bases: Bases[Id] = Bases()
        self._recent: OrderedDict[Id, bytes] = OrderedDict()  # reading in order then follows one delta a blob
        self.at_hand: dict[Id, Step] = {}  # Whoever is going to read these steps often has put them here.

    def put(self, txn: Transaction, type_: ObjectType, id_: Id, data: bytes) -> bool:
        """Store an object, and return whether it is new. Writing an id again as a delta could make a cycle."""
        if record := self._record(txn, id_):
            if type_ == "blob":
                weight = _DELTA_HEAD.unpack_from(record)[3] if record[1] == _DELTA else len(data)
                self._bases.offer(id_, data, weight)
            return False
        base, payload, weight = self._bases.encode(id_, data) if type_ == "blob" else (None, data, 0)
        code = OBJECT_TYPES.index(type_)
        if base and base != id_ and txn.get("ids", bytes.fromhex(base)):
            record = _DELTA_HEAD.pack(code, _DELTA, bytes.fromhex(base), weight) + self._compressor.compress(payload)
        else:
            record = _HEAD.pack(code, _WHOLE) + self._compressor.compress(data)
        txn.put("ids", bytes.fromhex(id_), txn.append("objects", record))
        return True

    def store_whole(self, txn: Transaction, id_: Id) -> None:
        """Store a delta as a whole blob, so that it no longer needs its base."""
        record = _HEAD.pack(0, _WHOLE) + self._compressor.compress(self.get(txn, "blob", id_))
        txn.put("objects", txn.get("ids", bytes.fromhex(id_)) or b"", record)

    def put_part(self, txn: Transaction, data: bytes) -> bytes:
        return txn.append("objects", self._compressor.compress(data))

    def join_parts(self, txn: Transaction, id_: Id, parts: Sequence[bytes]) -> bool:
        if txn.get("ids", bytes.fromhex(id_)) is None:
            txn.put("ids", bytes.fromhex(id_), txn.append("objects", _HEAD.pack(0, _PARTS) + b"".join(parts)))
            return True
        for serial in parts:
            txn.delete("objects", serial)
        return False

    def get(self, txn: Transaction, type_: ObjectType, id_: Id) -> bytes:
        try:
            data = self._rebuild(txn, id_)
        except (zstandard.ZstdError, struct.error, IndexError):
            data = None
        except IntegrityError as error:
            raise IntegrityError(f"{type_} {short(id_)} cannot be read: {error.message}") from None
        if data is None or object_id(type_, data) != id_:
            raise IntegrityError(f"{type_} {short(id_)} is damaged: its bytes do not match its id")
        if MIN_DELTA_BYTES <= len(data) <= MAX_BASE_BYTES:
            self._recent[id_] = data
            while len(self._recent) > _RECENT_BLOBS or (
                len(self._recent) > 3 and sum(map(len, self._recent.values())) > MAX_BASE_BYTES
            ):
                self._recent.popitem(last=False)
        return data

    def identify(self, txn: Transaction, record: bytes) -> Id:
        """Compute the id of a record that is whole or a delta."""
        if base := base_of(record):
            delta = self._decompress(record[_DELTA_HEAD.size :])
            return object_id("blob", apply_deltas([delta], self.get(txn, "blob", base)))
        return object_id(OBJECT_TYPES[record[0]], self._decompress(record[_HEAD.size :]))

    def type_of(self, txn: Transaction, id_: Id) -> ObjectType:
        """Return the type that a record claims to have. Reading it as that type checks the claim."""
        record = self._record(txn, id_)
        return OBJECT_TYPES[record[0]] if record and record[0] < len(OBJECT_TYPES) else "blob"

    def _record(self, txn: Transaction, id_: Id) -> bytes | None:
        serial = txn.get("ids", bytes.fromhex(id_))
        return serial and txn.get("objects", serial)

    def _rebuild(self, txn: Transaction, id_: Id) -> bytes:
        deltas: dict[Id, bytes] = {}
        while not (deltas and id_ in self._recent):
            record = self._record(txn, id_)
            if record is None:
                raise IntegrityError(f"its delta base {short(id_)} is missing" if deltas else "it is missing")
            if record[1] in (_WHOLE, _PARTS):
                parts = (txn.get("objects", serial) or b"" for serial in parts_of(record))
                frames = [record[_HEAD.size :]] if record[1] == _WHOLE else parts
                whole = b"".join(map(self._decompress, frames))
                return apply_deltas(list(deltas.values()), whole) if deltas else whole
            if record[1] != _DELTA or id_ in deltas:
                raise IntegrityError("its chain of deltas is damaged")
            deltas[id_] = self._decompress(record[_DELTA_HEAD.size :])
            id_ = _DELTA_HEAD.unpack_from(record)[2].hex()
        return apply_deltas(list(deltas.values()), self._recent[id_])

    def _decompress(self, frame: bytes) -> bytes:
        if not 0 <= zstandard.frame_content_size(frame) <= MAX_BLOB_BYTES:
            raise IntegrityError("its size is out of range")
        return self._decompressor.decompress(frame, allow_extra_data=False)
