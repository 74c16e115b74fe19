"""What `accept` changes in each file, for a terminal."""

from collections.abc import Iterator

from tine.experiments.acceptance import Acceptance
from tine.report.text import bold, changes, counted, dim, labelled, one_line

_MAX_CHANGES = 5


def updates(result: Acceptance) -> Iterator[str]:
    shown = []  # One edit makes the same change in every file.
    for update in result.updates:
        yield f"\n{bold(one_line(update.name))}"
        edited = [[part for part in change.parts if part[0] != "same"] for change in update.changes]
        if edited not in shown:
            shown.append(edited)
            yield from changes(update.changes[:_MAX_CHANGES], 4)
            yield from [dim(f"    and {len(edited) - _MAX_CHANGES} more")] if edited[_MAX_CHANGES:] else []
        yield labelled("before", one_line(update.before, 300))
        yield labelled("after", one_line(update.after, 300))
        yield from (labelled("needs", one_line(stub)) for stub in update.stubs)
    yield ("\n" if result.updates else "") + f"Replaced {counted(len(result.replaced), 'file')}"
    if any(update.stubs for update in result.updates):
        yield labelled("next", "check each --stub against the real service, and accept that file with it")
