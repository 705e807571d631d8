"""Records as text for a terminal."""

import re

from workbench.views import wording
from workbench.views.rows import COLUMNS, SCALED, Row, by_snapshot, comparisons_of, rows, rows_of
from workbench.views.sentence import summary

_CONTROL = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]")


def text(record: object) -> str:
    sections = []
    for group in by_snapshot(comparisons_of(record)):
        warnings = dict.fromkeys(f"Warning: {warning}" for comparison in group for warning in comparison.warnings)
        heading = wording.subject(group[0].snapshot, group[0].machine)
        closing = [*([SCALED] if len(group) > 1 else []), summary(group), *warnings]
        sections.append("\n".join([heading, "", _table(rows(group)), "", *closing]))
    # A name or an error must not steer the terminal.
    return _CONTROL.sub(" ", "\n\n".join(sections) or _table(rows_of(record)))


def _table(every: list[Row]) -> str:
    lines = [COLUMNS, *(row.cells for row in every)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    table = [
        "  ".join([name.ljust(widths[0]), *(cell.rjust(width) for cell, width in zip(rest, widths[1:], strict=True))])
        for name, *rest in lines
    ]
    remarks = [f"{row.label}: {remark}" for row in every for remark in row.remarks]
    return "\n".join([*table, *([""] if remarks else []), *remarks])
