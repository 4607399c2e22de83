"""Render the HTML templates. Every value is escaped, so a user's text is never read as markup."""

import re
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup, escape

from odet.data.problems import DataFinding
from odet.diagnostics.findings import counted

__all__ = ["counted", "render"]

_CODE_SPAN = re.compile(r"`([^`\n]+)`")

_environment = Environment(
    loader=PackageLoader("odet.reporting"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


def render(template: str, **values: Any) -> str:
    page = _environment.get_template(template).render(values)
    # A file name that is not UTF-8 holds surrogates, which could not be written.
    return page.encode(errors="backslashreplace").decode()


def _prose(text: str) -> Markup:
    """Show what a message puts between backticks as code."""
    return Markup(_CODE_SPAN.sub(r"<code>\1</code>", str(escape(text))))


def _percent(part: float, whole: float) -> str:
    return f"{100 * part / (whole or 1):.2f}%"


_environment.filters.update(
    grouped="{:,}".format, counted=counted, percent_of=_percent, prose=_prose
)
_environment.globals.update(with_faults=DataFinding.of)
