"""The filters of `Repo.log`: a CEL condition over a run, and a time."""

import re
from collections.abc import Callable, Iterable, Mapping
from datetime import datetime
from typing import Any

from tine.api.run import Run
from tine.errors import InputError
from tine.history.search import Query
from tine.objects.model import usage_fields

_VARIABLES: dict[str, Callable[[Run], Any]] = {
    "id": lambda run: run.id,
    "app": lambda run: run.app,
    "session": lambda run: run.session,
    "user": lambda run: run.user,
    "tags": lambda run: run.tags,
    "arguments": lambda run: run.arguments,
    "status": lambda run: run.status,
    "created": lambda run: run.created,
    "parent": lambda run: run.parent,
    "command": lambda run: list(run.manifest.command),
    "exit_code": lambda run: run._record.outcome.exit_code,
    "outcome": lambda run: run.outcome.label,
    "result": lambda run: run.outcome.result,
    "answer": lambda run: next((step.answer.text for step in reversed(run.steps) if step.answer), ""),
    "exception": lambda run: run.outcome.exception or "",
    "stdout": lambda run: run.outcome.stdout,
    "labels": lambda run: run.labels,
    "steps": len,
    "models": lambda run: sorted({step.model for step in run.steps if step.model}),
    "tools": lambda run: sorted(
        {name for step in run.steps for name in ([step.name] if step.kind == "tool" else step.tool_calls)}
    ),
    "effects": lambda run: [step.name for step in run.steps if step.effect],
    "usage": lambda run: usage_fields(run.usage),
    "cost": lambda run: run.cost,
}


def facts(run: Run, text: str) -> dict[str, Any]:
    """Return the variables that an expression names, with their values for the run."""
    words = set(re.findall(r"\w+", text))
    return {name: value(run) for name, value in _VARIABLES.items() if name in words}


def condition(text: str) -> Callable[[Run], bool]:
    """Compile a condition. A run that lacks a label that it names, or whose cost or count is unknown, fails it."""
    from tine.actions.expressions import MissingFieldError, compile_expression

    expression = compile_expression(text)
    hint = f"write a condition over {', '.join(_VARIABLES)}"

    def holds(run: Run) -> bool:
        given = facts(run, text)
        try:
            result = expression(given)
        except InputError as error:
            lacks_field = isinstance(error, MissingFieldError) and given.keys() & {
                "labels",
                "outcome",
                "result",
                "tags",
                "arguments",
            }
            figures = (value for name, value in given.get("usage", {}).items() if name in text)
            if lacks_field or None in [*given.values(), *figures]:
                return False
            raise InputError(error.message, hint) from None
        if not isinstance(result, bool):
            raise InputError(f"{text!r} is no condition: it gives {result!r:.40}", hint)
        return result

    return holds


def query_of(
    app: str | None = None,
    since: datetime | None = None,
    until: datetime | None = None,
    status: str | None = None,
    outcome: str | None = None,
    model: str | None = None,
    text: str | None = None,
    session: str | None = None,
    user: str | None = None,
    tags: Mapping[str, object] | None = None,
) -> Query:
    start, end, tagged = microseconds(since) or 0, microseconds(until), {k: str(v) for k, v in (tags or {}).items()}
    session, user = (None if value is None else str(value) for value in (session, user))
    return Query(app, start, end, status, outcome, model, text, session, user, tagged)


def tags_of(pairs: Iterable[str]) -> dict[str, str]:
    """Read tags that are written NAME=VALUE."""
    split = [pair.partition("=") for pair in pairs]
    if bad := [name for name, equals, _ in split if not (name and equals)]:
        raise InputError(f"{bad[0]!r} is no tag", "write NAME=VALUE, such as plan=pro")
    return {name: value for name, _, value in split}


def microseconds(time: datetime | None) -> int | None:
    try:
        return None if time is None else max(0, round(time.timestamp() * 1e6))
    except (ValueError, OverflowError):
        raise InputError(f"{time} is out of range", "give a time between 1970 and 9998") from None
