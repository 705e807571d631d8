"""Records as HTML: a fragment for a notebook, and the report. Jinja escapes every value."""

import base64
from typing import Any

import jinja2

from workbench.questions.compress import view as compression
from workbench.questions.compress.record import Variant
from workbench.results.answer import Answer
from workbench.results.trial import Comparison
from workbench.teaching.machines import SideBySide
from workbench.views import canvas, plots, wording
from workbench.views.report import part_of, parts_of, report_of
from workbench.views.rows import COLUMNS, SCALED, Row, answers_of, by_snapshot, comparisons_of, rows, rows_of
from workbench.views.sentence import summary

_templates = jinja2.Environment(
    loader=jinja2.PackageLoader("workbench.views"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_templates.globals |= {"columns": COLUMNS}
_templates.filters["base64"] = lambda image: base64.b64encode(image).decode()


def render(macro: str, *args: Any, **kwargs: Any) -> str:
    """One of the macros in parts.html."""
    return str(getattr(_templates.get_template("parts.html").module, macro)(*args, **kwargs))


def section(every: list[Row], group: list[Comparison], image: bytes | None = None) -> dict[str, Any]:
    """What the `result` macro shows."""
    return {
        "subject": wording.subject(group[0].snapshot, group[0].machine) if group else "",
        "sentence": summary(group) if group else "",
        "image": image or canvas.png(plots.figure(every)),
        "rows": every,
        "caption": SCALED if len(group) > 1 else "",
        "warnings": list(dict.fromkeys(warning for comparison in group for warning in comparison.warnings)),
    }


def _sections(record: object) -> list[dict[str, Any]]:
    groups = by_snapshot(comparisons_of(record))
    alone = [section(every, [])] if not groups and (every := rows_of(record)) else []
    return [section(rows(group), group) for group in groups] or alone


def answer_fragment(record: Answer) -> str:
    return render("answer", part_of(record))


def fragment(record: object) -> str:
    if isinstance(record, Variant):
        parts = [render("lone_table", compression.table([record]))]
    elif isinstance(record, SideBySide):
        parts = [render("answer", *parts_of(record))]
    else:
        parts = [*(render("result", part) for part in _sections(record)), *map(answer_fragment, answers_of(record))]
    return render("output", "".join(parts), str(record))


def report(record: object) -> str:
    return _templates.get_template("report.html").render(report=report_of(record))
