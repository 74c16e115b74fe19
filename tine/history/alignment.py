"""Lines two sequences up, in a time that grows with their length. difflib alone takes the square of it."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from difflib import SequenceMatcher
from itertools import pairwise, zip_longest

from tine.objects.common_bytes import common_items

Items = Sequence[Hashable]
Block = tuple[int, int, int]  # Where a common stretch begins in each sequence, and its length.

_FEW_COMPARISONS = 40_000
_MOST_COMPARISONS = 1_000_000


def opcodes(old: Items, new: Items) -> Iterator[tuple[str, int, int, int, int]]:
    """Yield stretches that are "equal" or "changed", each with its start and end in `old` and then in `new`."""
    a = b = size = 0  # This is the common stretch that is being extended.
    for next_a, next_b, next_size in [*_blocks(old, new, 0, 0), (len(old), len(new), 0)]:
        if (next_a, next_b) != (a + size, b + size):
            yield "equal", a, a + size, b, b + size
            yield "changed", a + size, next_a, b + size, next_b
            a, b, size = next_a, next_b, 0
        size += next_size
    yield "equal", a, a + size, b, b + size


def changed_pairs(old: Items, new: Items) -> Iterator[tuple[int, int | None, int | None]]:
    """Yield the place by which each change is known, and its place in `old` and in `new`, if it has one there."""
    for op, a0, a1, b0, b1 in opcodes(old, new):
        for a, b in zip_longest(range(a0, a1), range(b0, b1)) if op != "equal" else ():
            yield a if b is None else b, a, b


def _blocks(old: Items, new: Items, a: int, b: int) -> Iterator[Block]:
    head = common_items(old, new)
    tail = common_items(old[head:][::-1], new[head:][::-1])
    middle = _between(old[head : len(old) - tail], new[head : len(new) - tail], a + head, b + head)
    blocks = (a, b, head), *middle, (a + len(old) - tail, b + len(new) - tail, tail)
    return (block for block in blocks if block[2])


def _between(old: Items, new: Items, a: int, b: int) -> Iterator[Block]:
    """Cut long sequences at the items that each has once, as a patience diff does, or else in the middle."""
    if set(old).isdisjoint(new):
        return
    comparisons = len(old) * len(new)
    cuts = _anchors(old, new) if comparisons > _FEW_COMPARISONS else []
    if not cuts and comparisons > _MOST_COMPARISONS:
        cuts = [(len(old) // 2, len(new) // 2)]
    if not cuts:
        matcher = SequenceMatcher(None, old, new, autojunk=comparisons > _FEW_COMPARISONS)
        yield from ((a + i, b + j, size) for i, j, size in matcher.get_matching_blocks())
        return
    for (i, j), (k, m) in zip([(0, 0), *cuts], [*cuts, (len(old), len(new))], strict=True):
        yield from _blocks(old[i:k], new[j:m], a + i, b + j)


def _anchors(old: Items, new: Items) -> list[tuple[int, int]]:
    """Return the places of the most items that occur once on each side, and in the same order."""
    in_old, in_new = Counter(old), Counter(new)
    places = {item: j for j, item in enumerate(new) if in_old[item] == in_new[item] == 1}
    ends: list[int] = []  # For each length, the lowest place in `new` at which a rising chain of that length ends.
    lengths = []
    pairs = [(i, places[item]) for i, item in enumerate(old) if item in places]
    for _, j in pairs:
        length = bisect_left(ends, j)
        ends[length : length + 1] = [j]
        lengths.append(length)
    chain: list[tuple[int, int]] = []
    for pair, length in zip(reversed(pairs), reversed(lengths), strict=True):
        if length == len(ends) - len(chain) - 1:
            chain.append(pair)
    chain.reverse()
    # Of anchors that follow one another, the first leads to the rest.
    return chain[:1] + [(k, m) for (i, j), (k, m) in pairwise(chain) if (k, m) != (i + 1, j + 1)]
