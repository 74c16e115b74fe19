"""Where a page is shown, and what every page has: its filters and its content security policy."""

import base64
import hashlib
import json
import re
import shlex
from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime
from functools import cache
from typing import Any

from tine.api import Run
from tine.api.stats import errors_of, seconds_of
from tine.history.contents import plain_json
from tine.providers.parts import described
from tine.report import pages
from tine.report.text import counted, dollars, one_line, set_apart, tokens, value
from tine.report.viewer import edits, markup, provider_tools, steps, tools, transcript

_WIDTH = 100


@dataclass(frozen=True)
class Site:
    root: str | None = None  # Every link starts with this. It is None in a file, which links only to itself.
    place: str = ""  # The store or the files that are shown.
    local: bool = False  # Whether the viewer may fork and run code.
    find: Callable[[str], Run | None] = lambda id_: None
    signed_in: bool = False
    may_label: bool = False

    @property
    def served(self) -> bool:
        return self.root is not None

    def page(self, template: str, **values: Any) -> str:
        return _rendered(template, site=self, policy=policy(self.served), **values)


@cache
def policy(served: bool) -> str:
    """Allow only our own script and styles, by their hashes. A file may not connect even to where it came from."""
    empty = _rendered("layout", site=Site(), policy="")
    rules = ["default-src 'none'", "base-uri 'none'", "img-src data:"]
    for tag in ("script", "style"):
        digests = (hashlib.sha256(text.encode()).digest() for text in re.findall(f"(?s)<{tag}>(.*?)</{tag}>", empty))
        rules.append(" ".join([f"{tag}-src", *(f"'sha256-{base64.b64encode(d).decode()}'" for d in digests)]))
    return "; ".join([*rules, *(["connect-src 'self'", "form-action 'self'"] if served else ["form-action 'none'"])])


def _parsed(data: Any) -> Any:
    return plain_json(data.encode(errors="replace")) if isinstance(data, str) and data[:1] in "[{" else data


def pretty(data: Any) -> str:
    """Indent JSON, even if it came as text."""
    parsed = _parsed(data)
    return parsed if isinstance(parsed, str) else _laid_out(parsed, "")


def _laid_out(data: Any, indent: str) -> str:
    """Indent only what does not fit on one line."""
    line, inner = json.dumps(data, ensure_ascii=False), indent + "  "
    if not isinstance(data, dict | list) or len(indent + line) <= _WIDTH or len(indent) > _WIDTH // 2:
        return line
    keys = [f"{json.dumps(key, ensure_ascii=False)}: " for key in data] if isinstance(data, dict) else [""] * len(data)
    items = zip(keys, data.values() if isinstance(data, dict) else data, strict=True)
    rows = ",\n".join(inner + key + _laid_out(item, inner) for key, item in items)
    return f"{line[0]}\n{rows}\n{indent}{line[-1]}"


def _rendered(template: str, **values: Any) -> str:
    pages.environment().filters.update(_FILTERS)
    return pages.page(f"viewer/{template}.html", **values)


def _spaced(data: Any) -> str:
    return " ".join(value(data).split())


def _duration(seconds: float) -> str:
    if seconds >= 120:
        return f"{seconds / 60:,.0f} min"
    return f"{seconds:.1f} s" if seconds >= 1 else f"{seconds * 1000:.0f} ms" if seconds >= 0.001 else "<1 ms"


def _when(time: datetime | str, form: str = "%Y-%m-%d %H:%M") -> str:
    return (datetime.fromisoformat(time) if isinstance(time, str) else time).astimezone().strftime(form)


def _command(run: Run) -> str:
    if source := run.manifest.imported:
        return f"imported from {source}"
    program, *words = run.manifest.command or [""]
    return shlex.join([program.rpartition("/")[2], *words]) if program else "no command"


_FILTERS: dict[str, Callable[..., Any]] = {
    "as_text": lambda data: data if isinstance(data, str) else pretty(data),
    "attachment": described,
    "brief": lambda data, width=120: one_line(" ".join(value(data)[: 4 * width].split()), width),
    "command": _command,
    "counted": counted,
    "dollars": dollars,
    "duration": _duration,
    "errors": errors_of,
    "failed_calls": lambda run, first, count: set(tools.failed_calls(run, run.steps[first - 1 :][:count])),
    "for_clipboard": markup.for_clipboard,
    "holds_lines": markup.holds_lines,
    "number": lambda n: "unknown" if n is None else f"{n:,}",
    "own_edits": edits.own_edits,
    "own_words": markup.own_words,
    "parsed": _parsed,
    "passages": transcript.passages,
    "pretty": pretty,
    "provider_calls": provider_tools.provider_calls,
    "rendered": markup.rendered,
    "replacements": edits.replacements,
    "seconds": seconds_of,
    "set_apart": lambda data, others, width: set_apart(_spaced(data), map(_spaced, others), width),
    "shell": shlex.join,
    "short": lambda id_: id_[:12],
    "timeline": steps.timeline,
    "tokens": tokens,
    "unix_lines": markup.unix_lines,
    "when": _when,
}
