"""Records as HTML: a fragment for a notebook, and the report. Jinja escapes every value."""

import base64
from typing import Any

import jinja2

from workbench.records.comparison import Comparison
from workbench.views import plots, wording
from workbench.views.rows import COLUMNS, SCALED, Row, by_snapshot, comparisons_of, rows, rows_of
from workbench.views.sentence import summary

_templates = jinja2.Environment(
    loader=jinja2.PackageLoader("workbench.views"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_templates.globals |= {"columns": COLUMNS, "megabytes": wording.megabytes}


def render(macro: str, *args: Any, **kwargs: Any) -> str:
    """One of the macros in parts.html."""
    return str(getattr(_templates.get_template("parts.html").module, macro)(*args, **kwargs))


def section(every: list[Row], group: list[Comparison], image: bytes | None = None) -> dict[str, Any]:
    """What the `result` macro shows."""
    return {
        "subject": wording.subject(group[0].snapshot, group[0].machine) if group else "",
        "sentence": summary(group) if group else "",
        "image": base64.b64encode(image or plots.png(plots.figure(every))).decode(),
        "rows": every,
        "caption": SCALED if len(group) > 1 else "",
        "warnings": list(dict.fromkeys(warning for comparison in group for warning in comparison.warnings)),
        "comparisons": group,
    }


def _sections(record: object) -> list[dict[str, Any]]:
    groups = by_snapshot(comparisons_of(record))
    return [section(rows(group), group) for group in groups] or [section(rows_of(record), [])]


def fragment(record: object) -> str:
    return render("style") + "".join(render("result", part) for part in _sections(record))


def report(record: object) -> str:
    return _templates.get_template("report.html").render(sections=_sections(record))
