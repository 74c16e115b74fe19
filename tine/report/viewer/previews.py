"""What a row of a list says about a run: its answer, its figures, and where it matches a search."""

from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass

from tine.api import Run
from tine.history.said import folded
from tine.report.text import value

_AROUND = 60  # A match is shown with this many characters on each side.


@dataclass(frozen=True)
class Match:
    at: int | str
    before: str
    found: str
    after: str


def answer(run: Run) -> str:
    """Return what the run returned, or else what its model said last, or else what it printed."""
    if run.result is not None:
        return value(run.result)
    said = (step.answer.text for step in map(run.step, range(len(run), 0, -1)) if step.answer)
    return run.outcome.exception or next(said, "") or run.outcome.stdout


def match(run: Run, text: str) -> Match | None:
    """Return the first place where the text is said."""
    wanted = folded(text)
    return next((_cut(at, said, wanted) for at, said in _said(run) if wanted in folded(said)), None)


def _cut(at: int | str, said: str, wanted: str) -> Match:
    """Folding can change a text's length, so the ends are looked for in the text as it was."""
    first, places = folded(said).index(wanted), range(len(said))
    start, end = (bisect_left(places, n, key=lambda i: len(folded(said[:i]))) for n in (first, first + len(wanted)))
    before = "…" * (start > _AROUND) + said[:start][-_AROUND:]
    return Match(at, before, said[start:end], said[end : end + _AROUND] + "…" * (len(said) > end + _AROUND))


def _said(run: Run) -> Iterator[tuple[int | str, str]]:
    seen = set[str]()
    for step in map(run.step, range(1, len(run) + 1)):
        contents = step.contents()
        if told := contents.answer:
            texts = [*(message.text for message in contents.messages), told.text]
            texts += [f"{call.name} {value(call.arguments)}" for call in told.tool_calls]
        else:
            texts = [body.decode(errors="replace") for body in (contents.input, contents.output)]
        yield from ((step.n, text) for text in texts if text not in seen)
        seen.update(texts)
    yield "start", run.title
    yield from (("end", text) for text in (answer(run), run.outcome.stdout))
