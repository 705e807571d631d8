"""Records as HTML: fragments for a notebook, and the report. Jinja escapes every value."""

import base64
from typing import Any

import jinja2

from workbench.views import findings, images, wording
from workbench.views.report import Report

templates = jinja2.Environment(
    loader=jinja2.PackageLoader("workbench.views"),
    autoescape=jinja2.select_autoescape(disabled_extensions=["md.jinja"], default=True),
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
templates.filters |= {
    "base64": lambda image: base64.b64encode(image).decode(),
    "heading": findings.heading,
    "around_code": wording.CODE.split,
    "size": images.size_of,
}


def render(macro: str, *args: Any) -> str:
    """Render one of the macros in parts.html."""
    return str(getattr(templates.get_template("parts.html").module, macro)(*args))


def report(content: Report) -> str:
    return templates.get_template("report.html").render(report=content)
