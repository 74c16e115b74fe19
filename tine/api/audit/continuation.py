"""Says how a model request goes on from an earlier one, so that an audit shows each message once and loses none."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import count

from tine.history.contents import Contents
from tine.objects.common_bytes import common_items
from tine.providers.base import Message

_FEWEST_CITED = 20  # A short history that was edited is easier to read whole.


@dataclass(frozen=True)
class Continuation:
    messages: Sequence[Message]  # Those that step `since` did not send.
    since: int | None = None
    same_settings: bool = False
    words: str | None = None


def continuation(step: Contents, earlier: Iterable[tuple[int, Contents]]) -> Continuation:
    """All requests must come from one `RequestReader`, and the earlier ones with the latest first."""
    best, ids = Continuation(step.messages), [*map(id, step.messages)]
    for n, known in earlier:
        shared = len(ids) - len(best.messages)
        if best.since is not None and len(known.messages) <= shared + (_FEWEST_CITED if shared > _FEWEST_CITED else 0):
            continue
        known_ids, same_settings = [*map(id, known.messages)], known.settings == step.settings
        if ids[: len(known_ids)] == known_ids:
            words = f"all that was sent in step {n}, and then the following" if known_ids else None
            best = Continuation(step.messages[len(known_ids) :], n, same_settings, words)
        elif len(known_ids) >= _FEWEST_CITED:
            new, words = _in_pieces(ids, known_ids)
            if len(ids) - len(new) >= shared + _FEWEST_CITED:
                best = Continuation([step.messages[k] for k in new], n, same_settings, f"from step {n}: {words}")
    return best


def _in_pieces(ids: list[int], known: list[int]) -> tuple[list[int], str]:
    """Return the places of the new messages, and the whole request in words."""
    places = dict(zip(reversed(known), count(len(known) - 1, -1)))
    new: list[int] = []
    pieces: list[str] = []
    at = told = 0
    while at < len(ids):
        start = places.get(ids[at])
        size = 0 if start is None else common_items(ids[at:], known[start:])
        if start is None or size < 2:
            new.append(at)
            at += 1
            continue
        pieces += [f"{len(new) - told} of the following"] * (len(new) > told)
        pieces.append(f"its messages {start + 1} to {start + size}")
        at, told = at + size, len(new)
    pieces += [f"{len(new) - told} of the following"] * (len(new) > told)
    return new, ", then ".join(pieces)
