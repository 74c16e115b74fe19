"""Learns what a request's run needs from the rest of its process, by replaying it."""

import warnings
from typing import TYPE_CHECKING

from tine.errors import InputError, RefusedError
from tine.objects.ids import short
from tine.objects.model import BACKGROUND, Step
from tine.store.notes import notes_of

if TYPE_CHECKING:
    from tine.api.run import Run
    from tine.runtime.replay import Attempt

_PASSING = ("exact", "equivalent")
_PATIENCE_SECONDS = 300


def take_background(run: "Run") -> None:
    """Before a request's run leaves its store, note the background that it needs, and only that."""
    warm, store = run.manifest.warm, run._store
    if not (warm and warm.start_up and run._objects is store and run.trusted and store.has_run(warm.start_up)):
        return None
    if run._record.base:
        return take_background(run.related(run._record.base))
    start_up = store.run(warm.start_up)
    if any(note.body.get("is_whole") for note in notes_of(store, run.id, BACKGROUND)) or not (
        start_up.steps or start_up.links or store.has_background(warm.start_up)
    ):
        return None
    from tine.engine.background import put_note

    attempt = _replay(run)
    is_whole = attempt.verdict in _PASSING
    if not is_whole:
        why = attempt.divergence.reason if attempt.divergence else attempt.refusal and attempt.refusal.message
        warnings.warn(f"run {short(run.id)} does not replay here, so it may lack background: {why}", stacklevel=3)
    if attempt.drawn or is_whole:
        store.write(lambda batch: put_note(batch, run.id, attempt.drawn, start_up.links, is_whole=is_whole))


def drawn_steps(run: "Run") -> list[Step] | None:
    """Return what a replay draws from the background, or None if the run does not replay here."""
    attempt = _replay(run)
    return [each.step for each in attempt.drawn if each.step] if attempt.verdict in _PASSING else None


def _replay(run: "Run") -> "Attempt":
    from subprocess import DEVNULL

    from tine.engine.plan import Plan
    from tine.runtime.replay import Attempt

    try:
        plan = Plan("replay", str(run.store_path), timeout=_PATIENCE_SECONDS)
        return run._replayer(None, False).replay(plan, DEVNULL)
    except (InputError, RefusedError) as error:
        return Attempt("refused", refusal=RefusedError(error.message, error.hint))
