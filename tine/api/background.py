"""Learns what a request's run needs from the rest of its process, by replaying it."""

import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING

from tine.errors import InputError, RefusedError
from tine.objects.ids import Id, short
from tine.objects.model import BACKGROUND, Step
from tine.store.notes import notes_of
from tine.store.store import Store

if TYPE_CHECKING:
    from tine.runtime.replay import Attempt, Replayer

_PASSING = ("exact", "equivalent")
_PATIENCE_SECONDS = 300


def take_background(store: Store, run: Id, replayer: "Callable[[], Replayer]") -> None:
    """Before a request's run leaves its store, note the background that it needs, and only that."""
    warm = store.run(run).manifest.warm
    if not (warm and warm.start_up and store.has_run(warm.start_up)):
        return
    start_up = store.run(warm.start_up)
    if any(note.body.get("is_whole") for note in notes_of(store, run, BACKGROUND)) or not (
        start_up.steps or start_up.links or store.has_background(warm.start_up)
    ):
        return
    from tine.engine.background import put_note

    attempt = _replay(store, replayer)
    is_whole = attempt.verdict in _PASSING
    if not is_whole:
        why = attempt.divergence.reason if attempt.divergence else attempt.refusal and attempt.refusal.message
        warnings.warn(f"run {short(run)} does not replay here, so it may lack background: {why}", stacklevel=4)
    if attempt.drawn or is_whole:
        store.write(lambda batch: put_note(batch, run, attempt.drawn, start_up.links, is_whole=is_whole))


def drawn_steps(store: Store, replayer: "Callable[[], Replayer]") -> list[Step] | None:
    """Return what a replay draws from the background, or None if the run does not replay here."""
    attempt = _replay(store, replayer)
    return [each.step for each in attempt.drawn if each.step] if attempt.verdict in _PASSING else None


def _replay(store: Store, replayer: "Callable[[], Replayer]") -> "Attempt":
    from subprocess import DEVNULL

    from tine.engine.plan import Plan
    from tine.runtime.replay import Attempt

    try:
        plan = Plan("replay", str(store.path), timeout=_PATIENCE_SECONDS)
        return replayer().replay(plan, DEVNULL)
    except (InputError, RefusedError) as error:
        return Attempt("refused", refusal=RefusedError(error.message, error.hint))
