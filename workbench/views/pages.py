"""Records as HTML: a fragment for a notebook, and the report. Jinja escapes every value."""

import base64
from collections.abc import Sequence
from typing import Any

import jinja2

from workbench.views import canvas, plots
from workbench.views.report import Report
from workbench.views.rows import COLUMNS, Row

_loader = jinja2.PackageLoader("workbench.views")
_templates = jinja2.Environment(
    loader=_loader, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
)
_templates.globals |= {"columns": COLUMNS}
_templates.filters["base64"] = lambda image: base64.b64encode(image).decode()


def render(macro: str, *args: Any, **kwargs: Any) -> str:
    """Render one of the macros in parts.html."""
    return str(getattr(_templates.get_template("parts.html").module, macro)(*args, **kwargs))


def trials_html(
    rows: list[Row],
    image: bytes | None = None,
    subject: str = "",
    sentence: str = "",
    caption: str = "",
    warnings: Sequence[str] = (),
) -> str:
    """The bars and the table of some trials. `image` saves drawing the bars again."""
    return render("trials", rows, image or canvas.png(plots.figure(rows)), subject, sentence, caption, warnings)


def report(content: Report) -> str:
    return _templates.get_template("report.html").render(report=content)
