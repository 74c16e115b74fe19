"""Recorded text as Markdown, code and patches. It stays inert: no HTML, link or image in it is ever made one."""

import json
import re
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, Any

from tine.errors import missing_extra
from tine.providers.base import Message
from tine.report.text import safe

if TYPE_CHECKING:
    from markdown_it import MarkdownIt

_RENDERED = 20_000  # Longer text is shown as it is, since parsing it would hold the page up.
_PATCH = re.compile(r"^(?:diff --git |@@ -\d+(?:,\d+)? \+\d+|\*\*\* Begin Patch)", re.MULTILINE)
_MARKS = re.compile(r"^(?:#{1,6} |```|~~~|> | *[-*+] | *\d+\. |\|?[ :]*-{3})|\*\*\S|`\S", re.MULTILINE)
_PART = re.compile(r"^\[\w+\]$\n?", re.MULTILINE)
# Any other name would make Pygments import every installed plugin to look for it.
_LANGUAGES = re.compile(r"py(thon)?|(ba)?sh|shell|[jt]s|(java|type)script|json|yaml|toml|sql|diff|go|rust|java|c(pp)?")


@dataclass(frozen=True)
class Html:
    """Markup that a library has escaped, which a template takes as it is."""

    text: str

    def __html__(self) -> str:
        return self.text


def unix_lines(text: str) -> str:
    return text.replace("\r\n", "\n")


def own_words(message: Message) -> str:
    """Return a message's text without the marks that stand for its other parts."""
    has_others = message.images or message.files or message.reasoning or message.server_tools
    return _PART.sub("", message.text).removesuffix("\n") if has_others else message.text


def rendered(text: str, is_prose: bool = False) -> Html | None:
    """Return a patch in colours, or prose as Markdown. Return None for text that reads best as it is."""
    if len(text) > _RENDERED:
        return None
    text = safe(unix_lines(text))
    if _PATCH.search(text) and not (is_prose and "```" in text):
        return Html(f"<pre>{_coloured(text, 'diff')}</pre>")
    return Html(_markdown().render(text)) if is_prose and _MARKS.search(text) else None


def holds_lines(data: Any, depth: int = 4) -> bool:
    """Whether JSON would escape the lines of some text in this value."""
    if isinstance(data, dict | list) and depth:
        return any(holds_lines(item, depth - 1) for item in (data.values() if isinstance(data, dict) else data))
    return isinstance(data, str) and "\n" in data


def for_clipboard(text: str) -> str:
    """Return the text as JSON if a page cannot hold it as it is, and else nothing."""
    return "" if safe(text) == text else json.dumps(text)


def _coloured(code: str, language: str, _attributes: str = "") -> str:
    try:
        from pygments import highlight
        from pygments.formatters.html import HtmlFormatter
        from pygments.lexers import get_lexer_by_name
    except ImportError:
        raise missing_extra("an HTML page", "html") from None

    lexer = get_lexer_by_name(language if _LANGUAGES.fullmatch(language) else "text", stripnl=False)
    return str(highlight(code, lexer, HtmlFormatter(nowrap=True, classprefix="hl-")))


@cache
def _markdown() -> "MarkdownIt":
    try:
        from markdown_it import MarkdownIt
    except ImportError:
        raise missing_extra("an HTML page", "html") from None

    parser = MarkdownIt("js-default", {"breaks": True, "highlight": _coloured})
    # An entity could spell a character that reorders text, and a reference would vanish from the page.
    parser.disable(["link", "image", "autolink", "reference", "entity"])
    for cell in ("th", "td"):  # The policy forbids the style that aligns a cell.
        parser.add_render_rule(f"{cell}_open", lambda *_, tag=cell: f"<{tag}>")
    return parser
