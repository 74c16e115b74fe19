"""HTML pages. Every template extends `base.html`, and every value in one is escaped."""

from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tine.errors import missing_extra
from tine.report.text import safe

if TYPE_CHECKING:
    from jinja2 import Environment

TEMPLATES = Path(__file__).with_name("templates")


@cache
def environment() -> "Environment":
    try:
        from jinja2 import Environment, FileSystemLoader, StrictUndefined
    except ImportError:
        raise missing_extra("an HTML page", "html") from None

    return Environment(
        loader=FileSystemLoader(TEMPLATES),
        autoescape=True,
        auto_reload=False,
        optimized=False,  # Folding constants takes longer than it saves.
        finalize=_visible,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )


def page(template: str, **values: Any) -> str:
    return environment().get_template(template).render(values)


def _visible(value: Any) -> Any:
    """Show control characters and changes of direction, which HTML escaping would let hide or reorder text."""
    if type(value) is str and value.isprintable():
        return value
    return value if isinstance(value, (int, float)) or hasattr(value, "__html__") else safe(value)
