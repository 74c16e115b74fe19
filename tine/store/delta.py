"""Deltas: a blob as ranges of an earlier blob and new bytes.

Agents send their whole history with each request, so raw bytes grow with the square of the run. A delta may copy many
ranges, because clients also move cache markers, put a clock in the system prompt and drop old turns.
"""

import struct
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import accumulate
from typing import Generic, NamedTuple, TypeVar

from tine.errors import IntegrityError
from tine.objects.common_bytes import common_run, common_start

MAX_BLOB_BYTES = 1 << 31
MIN_DELTA_BYTES = 1024  # a smaller blob is stored whole
MAX_BASE_BYTES = 16 << 20  # a larger one is not held in memory for others to copy from

_MIN_COPY = 32
_PROBE = 48
_PROBES = (8, 4, 12, 2, 14, 6, 10, 1, 15)  # where in an unmatched stretch to look for an anchor, in sixteenths
_MAX_SEARCHES = 256
_BASES = 8
_LINK_COST = 256  # what following one more delta costs a reader, in bytes read

_COUNT = struct.Struct("<I")
_OP = struct.Struct("<III")  # new bytes to take, then the offset and length of a range of the base

Key = TypeVar("Key")
Range = tuple[int, int]


def _anchor(base: bytes, old: Range, target: bytes, new: Range) -> tuple[int, int, int]:
    """Return the longest match that a few probes find, as (length, offset in the target, offset in the base)."""
    best, size = (0, 0, 0), new[1] - new[0]
    for sixteenths in _PROBES:
        at = new[0] + (size - _PROBE) * sixteenths // 16
        found = base.find(target[at : at + _PROBE], *old)
        if found >= 0:
            back = common_run(base, found, target, at, limit=min(found - old[0], at - new[0]), backwards=True)
            ahead = common_run(base, found, target, at, limit=min(old[1] - found, new[1] - at))
            best = max(best, (back + ahead, at - back, found - back))
            if best[0] > size // 8:
                break
    return best


def _matches(base: bytes, target: bytes) -> list[tuple[int, int, int]]:
    """Return the ranges to copy, in order, each as (offset in the target, offset in the base, length)."""
    shorter = min(len(base), len(target))
    head = common_start(base, target)
    tail = common_run(base, len(base), target, len(target), limit=shorter - head, backwards=True)
    found = [(0, 0, head), (len(target) - tail, len(base) - tail, tail)]
    stretches = [((head, len(base) - tail), (head, len(target) - tail))]
    for old, new in stretches:
        if min(old[1] - old[0], new[1] - new[0]) < 2 * _PROBE or len(stretches) > _MAX_SEARCHES:
            continue
        length, at, source = _anchor(base, old, target, new)
        if length >= 2 * _PROBE:
            found.append((at, source, length))
            stretches.append(((old[0], source), (new[0], at)))
            stretches.append(((source + length, old[1]), (at + length, new[1])))
    return sorted(match for match in found if match[2] >= _MIN_COPY)


def encode_delta(base: bytes, target: bytes) -> bytes:
    ops, fresh, done = [], [], 0
    for at, source, length in [*_matches(base, target), (len(target), 0, 0)]:
        ops.append(_OP.pack(at - done, source, length))
        fresh.append(target[done:at])
        done = at + length
    return b"".join([_COUNT.pack(len(ops)), *ops, *fresh])


def _pieces(delta: bytes) -> Iterator[memoryview | Range]:
    view = memoryview(delta)
    if len(delta) < _COUNT.size or (at := _COUNT.size + _OP.size * _COUNT.unpack_from(delta)[0]) > len(delta):
        raise IntegrityError("a delta is cut short")
    for fresh, source, length in _OP.iter_unpack(view[_COUNT.size : at]):
        yield view[at : at + fresh]
        yield source, length
        at += fresh
    if at != len(delta):
        raise IntegrityError("a delta's lengths do not add up")


def _size(piece: memoryview | Range) -> int:
    return piece[1] if isinstance(piece, tuple) else len(piece)


@cache
def _reuse_large_blocks() -> None:
    """glibc maps fresh pages for a block that is larger than any yet freed, as each request of a growing history is.

    Faulting them in takes longer than filling and hashing them. This block is never touched, so it costs nothing.
    """
    bytes(MAX_BASE_BYTES)


def apply_deltas(deltas: Sequence[bytes], base: bytes, limit: int = MAX_BLOB_BYTES) -> bytes:
    """Rebuild a blob from its chain, newest delta first.

    The wanted ranges are mapped back through each delta in turn, so no blob in between is ever built.
    """
    placed: list[tuple[int, memoryview]] = []
    wanted: list[tuple[int, int, int]] | None = None  # (place in the result, offset in this layer, length)
    layers = [list(_pieces(delta)) for delta in deltas]
    layers.append([memoryview(base)])
    for pieces in layers:
        starts = [0, *accumulate(map(_size, pieces))]
        if starts[-1] > limit:
            raise IntegrityError(f"a delta expands past the limit of {limit:,} bytes")
        deeper = []
        for place, offset, length in [(0, 0, starts[-1])] if wanted is None else wanted:
            if offset + length > starts[-1]:
                raise IntegrityError("a delta copies past the end of its base")
            index = bisect_right(starts, offset) - 1
            while length:
                piece, skip = pieces[index], offset - starts[index]
                if size := min(length, starts[index + 1] - offset):
                    if isinstance(piece, tuple):
                        deeper.append((place, piece[0] + skip, size))
                    else:
                        placed.append((place, piece[skip : skip + size]))
                place, offset, length, index = place + size, offset + size, length - size, index + 1
        wanted = deeper
    placed.sort(key=lambda pair: pair[0])
    _reuse_large_blocks()
    return b"".join([view for _, view in placed])


class _Base(NamedTuple, Generic[Key]):
    key: Key
    data: bytes
    weight: int  # the bytes that a reader goes through to rebuild it


class Bases(Generic[Key]):
    """The last few large blobs written, so that interleaved conversations each find their own history."""

    def __init__(self) -> None:
        self._recent: list[_Base[Key]] = []

    def offer(self, key: Key, data: bytes, weight: int) -> None:
        if MIN_DELTA_BYTES <= len(data) <= MAX_BASE_BYTES:
            self._recent = [*self._recent[1 - _BASES :], _Base(key, data, weight)]

    def encode(self, key: Key, data: bytes) -> tuple[Key | None, bytes, int]:
        """Return a blob's base or None, its delta or else the blob itself, and the weight of its chain."""
        if len(data) >= MIN_DELTA_BYTES and self._recent:
            base = self._recent[0]
            if len(self._recent) > 1:
                base = max(reversed(self._recent), key=lambda base: _likeness(base.data, data))
            delta = encode_delta(base.data, data)
            copied, weight = len(data) - len(delta), base.weight + len(delta) + _LINK_COST
            if copied > len(data) // 4:
                # A base that lives on in its successor, or whose chain ends here, makes room for other conversations.
                too_heavy = weight > 2 * len(data) + 64 * _LINK_COST
                if too_heavy or len(base.data) - copied < _LINK_COST:
                    self._recent = [other for other in self._recent if other is not base]
                if not too_heavy:
                    self.offer(key, data, weight)
                    return base.key, delta, weight
        self.offer(key, data, len(data))
        return None, data, len(data)


class DeltaList:
    """Blobs in memory, which take about the room of their unique content."""

    def __init__(self) -> None:
        self._bases: Bases[int] = Bases()
        self._entries: list[tuple[int | None, bytes]] = []

    def add(self, data: bytes) -> int:
        """Return the blob's index."""
        self._entries.append(self._bases.encode(len(self._entries), data)[:2])
        return len(self._entries) - 1

    def __getitem__(self, index: int) -> bytes:
        deltas = []
        base, data = self._entries[index]
        while base is not None:
            deltas.append(data)
            base, data = self._entries[base]
        return apply_deltas(deltas, data)


def _likeness(base: bytes, data: bytes) -> int:
    """Score how alike two blobs are. The score is coarse, so that the newest of several similar bases wins."""
    shorter = min(len(base), len(data))
    head = common_start(base, data)
    return (head + common_run(base, len(base), data, len(data), limit=shorter - head, backwards=True)) // 256
