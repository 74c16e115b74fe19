"""Pieces of terminal output. Recorded text goes through `safe`, so that it can never act as an escape sequence."""

import json
import re
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

import click

if TYPE_CHECKING:
    from tine.history.changes import Change

_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_COLOURS = {"removed": "red", "added": "green"}


def safe(text: object) -> str:
    return _UNSAFE.sub(lambda found: ascii(found[0])[1:-1], str(text))


def one_line(text: object, width: int | None = None) -> str:
    line = str(text)
    line = line if line.isprintable() else safe(line).replace("\n", "\\n").replace("\t", "\\t")
    return line if width is None or len(line) <= width else line[: width - 1] + "…"


def indented(text: object, by: int) -> Iterator[str]:
    return (line and " " * by + line for line in safe(text).removesuffix("\n").split("\n"))


def dim(text: str) -> str:
    return click.style(text, dim=True)


def bold(text: str, colour: str | None = None) -> str:
    return click.style(text, fg=colour, bold=True)


def run_id(id_: str) -> str:
    return click.style(id_[:12], fg="yellow")


def labelled(label: str, value: str) -> str:
    return f"  {dim(label)}{' ' * (10 - len(label))} {value}".rstrip()


def counted(n: int, noun: str) -> str:
    return f"{n:,} {noun}{'' if n == 1 else 's'}"


def dollars(amount: float | None) -> str:
    if amount is None:
        return "unknown"
    return "$0" if not amount else f"${amount:,.2f}" if amount >= 1 else f"${max(amount, 1e-6):.6f}".rstrip("0")


def tokens(usage: Any) -> str:
    if usage.input_tokens is None and usage.output_tokens is None:
        return "tokens unknown"
    counts = ("?" if n is None else f"{n:,}" for n in (usage.input_tokens, usage.output_tokens))
    return "{} in, {} out".format(*counts)


def value(data: Any) -> str:
    return data if isinstance(data, str) else json.dumps(data, ensure_ascii=False)


def set_apart(data: Any, others: Iterable[Any], width: int) -> str:
    """Return a value on one line. A long one starts just before it differs from the other that is most like it."""
    from tine.objects.common_bytes import common_items

    text = value(data)
    shared = (common_items(text, other) for other in map(value, others) if other != text)
    start = max(shared, default=0) - width // 3
    if len(text) <= width or start <= 0:
        return one_line(text, width)
    return one_line("…" + text[start:], width)


def strict_json(data: Any, indent: int | None = None) -> str:
    """Return valid JSON. Recorded data can hold NaN or Infinity, and these become strings."""
    try:
        return json.dumps(data, indent=indent, allow_nan=False)
    except ValueError:
        return json.dumps(json.loads(json.dumps(data), parse_constant=str), indent=indent)


def changes(found: Iterable["Change"], by: int) -> Iterator[str]:
    from tine.history.changes import MARKS

    def marked(op: str, text: str) -> str:
        part = MARKS[op][0] + one_line(text) + MARKS[op][1]
        return click.style(part, fg=_COLOURS[op]) if op in _COLOURS else part

    for change in found:
        yield f"{' ' * by}{dim(one_line(change.path) + ':')} {''.join(marked(*part) for part in change.parts)}"
