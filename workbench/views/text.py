"""Records as text for a terminal."""

import re

from workbench.questions.compress import view as compression
from workbench.questions.compress.record import Variant
from workbench.results.answer import Answer
from workbench.teaching import machines_view as machines
from workbench.teaching.machines import SideBySide
from workbench.views import wording
from workbench.views.rows import SCALED, Row, answers_of, by_snapshot, comparisons_of, rows, rows_of
from workbench.views.section import Section, Table, trial_table
from workbench.views.sentence import summary
from workbench.views.view import view_of

_CONTROL = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]")


def text(record: object) -> str:
    sections = [_aligned(compression.table([record]))] if isinstance(record, Variant) else []
    sections += [_section(machines.section(record), "", [])] if isinstance(record, SideBySide) else []
    for group in by_snapshot(comparisons_of(record)):
        warnings = dict.fromkeys(f"Warning: {warning}" for comparison in group for warning in comparison.warnings)
        heading = wording.subject(group[0].snapshot, group[0].machine)
        closing = [*([SCALED] if len(group) > 1 else []), summary(group), *warnings]
        sections.append("\n".join([heading, "", _table(rows(group)), "", *closing]))
    sections += map(_answer, answers_of(record))
    # A name or an error must not steer the terminal.
    return _CONTROL.sub(" ", "\n\n".join(sections) or _table(rows_of(record)))


def _answer(record: Answer) -> str:
    notes = [*record.notes, *(f"Warning: {warning}" for warning in record.warnings)]
    return _section(view_of(record).section(record), wording.examined(record), notes)


def _section(section: Section, subject: str, notes: list[str]) -> str:
    findings = [f"{f.severity} {f.kind}: {f.message}" + f"\n    {f.change}" * bool(f.change) for f in section.findings]
    parts = [subject, *map(_aligned, section.tables), "\n".join([*section.notes, *notes]), section.code.rstrip()]
    return "\n\n".join(filter(None, [*parts, section.sentence, *findings]))


def _table(every: list[Row]) -> str:
    return "".join(map(_aligned, trial_table(every)))


def _aligned(table: Table) -> str:
    lines = [[cell.replace("\n", " ") for cell in line] for line in (table.columns, *table.rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    aligned = [
        "  ".join([name.ljust(widths[0]), *(cell.rjust(width) for cell, width in zip(rest, widths[1:], strict=True))])
        for name, *rest in lines
    ]
    remarks = [f"{row[0]}: {remark}" for row, remark in zip(table.rows, table.remarks, strict=False) if remark]
    return "\n".join([*aligned, *([""] if remarks else []), *remarks])
