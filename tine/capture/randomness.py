"""`random` and UUIDs. What is meant to be unguessable (`secrets`, keys and nonces) is never stored."""

import base64
import os
import random
import sys
import uuid
from collections import deque
from functools import partial
from typing import Any

from tine.capture.boundary import Boundary, Function, Patch, where_present
from tine.capture.reads import NEW_VALUE, read, reader
from tine.engine import frames, lanes
from tine.engine.session import current_recorded, current_unless_first_rules

_urandom = os.urandom
# A library's name or id, such as a ULID, takes a number of bytes between these. A password may be drawn byte by byte.
_SHORTEST_NAME, _SHORTEST_NONCE = 4, 12
# Once the program has seeded the shared generator, its numbers follow from the code. Serving recorded ones would then
# hide a changed seed.
_is_seeded = False
_unseeded_states: deque[int] = deque(maxlen=1000)  # The hashes of the states that the program has saved.

# These keep a counter or are native, so their results are recorded whole.
_ID_GENERATORS = {
    "uuid": ("uuid1", "uuid6", "uuid7"),
    "uuid_utils": ("uuid4", "uuid7"),
    "uuid_utils.compat": ("uuid4", "uuid7"),
    "pydantic_ai._uuid": ("uuid7",),
}


def fresh_bits(size: int) -> int:
    return int.from_bytes(_urandom(size))


def draw_anew() -> None:
    """Give a copy of a process its own chance, wherever the recording does not supply it and no seed was set."""
    if not _is_seeded:
        random.Random.seed(random._inst, fresh_bits(32))
    if reseed := getattr(sys.modules.get("uuid_utils"), "reseed_rng", None):
        reseed()


def _random(original: Function) -> Function:
    def bits() -> int:
        return int(original() * 2**53)

    def random_() -> Any:
        return original() if _is_seeded or (value := read("random", bits)) is None else value / 2**53

    return random_


def _getrandbits(original: Function) -> Function:
    def getrandbits(k: int, /) -> Any:
        if _is_seeded:
            return original(k)
        if k > 4096:  # It is too long for a JSON number.
            return getrandbits(k - 4096) << 4096 | getrandbits(4096)
        return original(k) if (value := read(f"random bits {k}", partial(original, k))) is None else value

    return getrandbits


def _noting_seed(original: Function) -> Function:
    def seed(a: Any = None, *rest: Any, **options: Any) -> Any:
        global _is_seeded
        _is_seeded = a is not None
        return original(a, *rest, **options)

    return seed


def _getstate(original: Function) -> Function:
    def getstate() -> Any:
        state = original()
        if not _is_seeded:
            _unseeded_states.append(hash(state[1]))
        return state

    return getstate


def _setstate(original: Function) -> Function:
    def setstate(state: Any) -> None:
        global _is_seeded
        original(state)
        session = current_recorded()
        _is_seeded = hash(state[1]) not in _unseeded_states or bool(session and session.has_first_rules)

    return setstate


def _seed_of_new_generator(original: Function) -> Function:
    def seed(self: Any, a: Any = None, *rest: Any, **options: Any) -> Any:
        return original(self, read("seed", partial(fresh_bits, 32)) if a is None else a, *rest, **options)

    return seed


def _urandom_for_uuids(original: Function) -> Function:
    def urandom(size: int, /) -> Any:
        who = frames.package_of(sys._getframe(1))
        if who == "uuid" or _makes_a_name(who, size):
            value = read(f"{'uuid' if who == 'uuid' else 'name'} {size}", partial(fresh_bits, size))
            return original(size) if value is None else value.to_bytes(size)
        if (session := current_recorded()) and reader() == frames.OWN:
            session.before_unshared(NEW_VALUE)
            remedy = "a replay draws other bytes; draw them in a @tine.tool if they may be stored"
            session.gap("secrets", "a read of secrets or os.urandom", remedy, hides_changes=False)
        return original(size)

    return urandom


def _makes_a_name(who: str, size: int) -> bool:
    is_library = who not in (frames.OWN, "tine") and who not in sys.stdlib_module_names
    is_short = isinstance(size, int) and _SHORTEST_NAME <= size < _SHORTEST_NONCE
    return is_library and is_short and current_unless_first_rules() is not None


def _entropy(original: Function) -> Function:
    return lambda bits: read(f"seed {bits}", partial(fresh_bits, bits // 8)) or original(bits)


def _whole_uuid(uuid_type: Function, original: Function) -> Function:
    def make(*arguments: Any, **options: Any) -> Any:
        def real() -> Any:
            with lanes.suppress_capture():
                return original(*arguments, **options).int

        value = read(original.__name__, real)
        return original(*arguments, **options) if value is None else uuid_type(int=value)

    return make


def _temporary_name(original: Function) -> Function:
    def next_name(names: Any) -> Any:
        """tempfile's own generator lasts as long as the process, so it may have been seeded before the run began."""
        session = current_recorded()
        if session is None or session.has_first_rules or names is not sys.modules["tempfile"]._name_sequence:
            return original(names)
        return base64.b32encode(session.read("file name", partial(fresh_bits, 5)).to_bytes(5)).decode().lower()

    return next_name


def _tempfile_patches(tempfile: Any) -> list[Patch]:
    return [Patch(tempfile._RandomNameSequence, "__next__", _temporary_name)]


def _patches(random: Any) -> list[Patch]:
    # Every other method of the shared generator is built on `random` and `getrandbits`.
    return [
        Patch(os, "urandom", _urandom_for_uuids),
        Patch(random, "random", _random),
        Patch(random, "getrandbits", _getrandbits),
        # This looks the method up at each call, since a test may replace it in the class.
        Patch(random._inst, "random", lambda _: _random(lambda: random.Random.random(random._inst))),
        Patch(random._inst, "getrandbits", _getrandbits),
        Patch(random, "seed", _noting_seed),
        Patch(random, "getstate", _getstate),
        Patch(random, "setstate", _setstate),
        Patch(random.Random, "seed", _seed_of_new_generator),
    ]


def _id_patches(names: tuple[str, ...], module: Any) -> list[Patch]:
    return where_present(module, partial(_whole_uuid, getattr(module, "UUID", uuid.UUID)), *names)


BOUNDARIES = [
    Boundary("random", random.__name__, _patches),
    Boundary("random", "tempfile", _tempfile_patches, ["_name_sequence"]),
    # numpy seeds each of its generators from this, the global one too.
    Boundary("random", "numpy.random.bit_generator", lambda module: [Patch(module, "randbits", _entropy)]),
    *(Boundary("uuid", module, partial(_id_patches, names)) for module, names in _ID_GENERATORS.items()),
]
