"""What a fork can replace at a step, and each edit of a fork beside what it replaces."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from tine.api import Run, Step
from tine.api.browse import abridged
from tine.api.results import Edit
from tine.errors import TineError
from tine.history.abridger import Abridger
from tine.history.changes import Change, changes
from tine.history.contents import decode_json, plain_json
from tine.objects.model import DECLARED_KINDS
from tine.providers.base import Message
from tine.providers.edits import result_numbers, split_tool
from tine.report.text import set_apart, value
from tine.report.viewer.markup import own_words

_SHOWN = 20  # An edit of all results, or of all system prompts, is compared with this many of them.


@dataclass(frozen=True)
class Replacement:
    """One recorded value, and what an edit makes of it."""

    what: str
    old: Any
    new: Any

    @property
    def changes(self) -> list[Change]:
        old, new = (plain_json(value(side).encode(errors="replace")) for side in (self.old, self.new))
        if type(old) is type(new) and not isinstance(old, str):
            return list(changes("", old, new))
        return list(changes("", value(self.old), value(self.new)))

    @property
    def gist(self) -> str:
        """The new value, from just before its first difference."""
        return set_apart(" ".join(value(self.new).split()), [" ".join(value(self.old).split())], 44)


def asked_from(run: Run, n: int) -> Step | None:
    """Return the first model call from step `n` on."""
    return next((step for step in map(run.step, range(n, len(run) + 1)) if step.answer), None)


def tool_of(run: Run, step: Step) -> str | None:
    """Return the tool whose result the program got at this step. An import has no program."""
    return step.name.removeprefix("tools/call ") if step.kind in DECLARED_KINDS and not run.manifest.imported else None


def result_of(step: Step) -> Any:
    return decode_json(step.contents().output.decode(errors="replace"))


def prompts_in(messages: Sequence[Message]) -> dict[str, str]:
    """Return the texts that a fork replaces: the user's latest message, if there is one, and the first system one."""
    users = [own_words(message) for message in messages if message.role == "user"]
    system = next((message.text for message in messages if message.role == "system"), "")
    return {"prompt": users[-1], "system": system} if users else {"system": system}


def told_results(run: Run, asked: Step, messages: Sequence[Message], tool: str) -> dict[int, int | None]:
    """Return the place of each result of a tool among a step's messages, with the K that NAME#K gives it."""
    earlier = [] if run.manifest.imported else run.steps[: asked.n - 1]
    calls = [call for step in earlier if tool in step.tool_calls and step.answer for call in step.answer.tool_calls]
    return result_numbers(messages, tool, calls)


def own_edits(run: Run) -> list[Edit]:
    """Return a fork's edits without those that its parent had already."""
    with suppress(TineError):
        inherited = run.related(run.parent).edits if run.parent else []
        return [edit for edit in run.edits if edit not in inherited]
    return run.edits


def replacements(run: Run, edit: Edit) -> list[Replacement]:
    """Return what an edit replaces. If the run that it was made on is not at hand, the old value is empty."""
    with suppress(TineError):
        while run.parent and edit in run.edits:
            run = run.related(run.parent)
        if found := list(_replaced(run, edit)):
            return found
    return [Replacement(edit.name if edit.op in ("set", "tool-result") else edit.op, "", edit.value)]


def _replaced(run: Run, edit: Edit) -> Iterator[Replacement]:
    asked = asked_from(run, edit.at)
    if edit.op == "result":
        step = run.step(edit.at)
        old = step.answer.text if step.answer else result_of(step)
        yield Replacement(f"{'answer' if step.answer else 'result'} of step {step.n}", old, edit.value)
    elif edit.op == "tool-result":
        yield from _results(run, edit, asked)
    elif asked and edit.op == "prompt":
        yield Replacement("prompt", prompts_in(asked.messages()).get("prompt", ""), edit.value)
    elif asked and edit.op in ("model", "system"):
        yield from _of_every_call(run, edit, asked)


def _of_every_call(run: Run, edit: Edit, asked: Step) -> Iterator[Replacement]:
    """These edits reach other agents too, so yield each model or system prompt that a later call had."""
    later = [asked] if run.manifest.imported else [step for step in run.steps[asked.n - 1 :] if step.kind == "model"]
    abridger, first_with = Abridger(), dict[str, Step]()
    for step in later if edit.op == "model" else later[:_SHOWN]:
        old = step.model if edit.op == "model" else prompts_in(abridged(step, abridger)[0].messages)["system"]
        first_with.setdefault(old or "", step)
    what = "model" if edit.op == "model" else "system prompt"
    for old, step in first_with.items():
        yield Replacement(what if len(first_with) == 1 else f"{what} of step {step.n}", old, edit.value)


def _results(run: Run, edit: Edit, asked: Step | None) -> Iterator[Replacement]:
    tool, k = split_tool(edit.name)
    calls = enumerate((step for step in run.steps if tool_of(run, step) == tool), 1)
    if later := [step for n, step in calls if step.n >= edit.at and k in (None, n)]:
        yield from (Replacement(f"{tool} at step {step.n}", result_of(step), edit.value) for step in later[:_SHOWN])
    elif asked:
        last = next(step for step in reversed(run.steps) if step.lane == asked.lane and step.answer)
        found: dict[int | None, str] = {}
        for step in (asked, last):
            messages = step.messages()
            found = {n: messages[at].text for at, n in told_results(run, step, messages, tool).items()} | found
        chosen = sorted((n or 0, text) for n, text in found.items() if k in (None, n))[:_SHOWN]
        yield from (Replacement(f"{tool}#{n}" if n else tool, text, edit.value) for n, text in chosen)
