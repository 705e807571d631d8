"""Records as text for a terminal."""

from collections.abc import Sequence

from workbench.views.rows import Row
from workbench.views.section import Section, Table, trial_table
from workbench.views.wording import CODE


def plain(words: str) -> str:
    """Drop the backticks that mark code in a sentence, since only a page can render them."""
    return CODE.sub(r"\1", words)


def section(shown: Section, subject: str, warnings: Sequence[str] = ()) -> str:
    findings = []
    for finding in shown.findings:
        line = f"{finding.severity} {finding.kind}: {plain(finding.message)}"
        findings.append(f"{line}\n{finding.change.rstrip()}" if finding.change else line)
    notes = "\n".join([*shown.notes, *(f"Warning: {warning}" for warning in warnings)])
    parts = [subject, *map(aligned, shown.tables), plain(notes), shown.code.rstrip()]
    return "\n\n".join(filter(None, [*parts, plain(shown.sentence), *findings]))


def trials(every: list[Row]) -> str:
    return "".join(map(aligned, trial_table(every)))


def aligned(table: Table) -> str:
    lines = [
        [plain(cell).replace("\n", " ") for cell in line] for line in (table.columns, *table.rows)
    ]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    padded = [
        "  ".join(
            [
                name.ljust(widths[0]),
                *(cell.rjust(width) for cell, width in zip(rest, widths[1:], strict=True)),
            ]
        )
        for name, *rest in lines
    ]
    remarks = [
        f"{row[0]}: {plain(remark)}"
        for row, remark in zip(table.rows, table.remarks, strict=False)
        if remark
    ]
    return "\n".join([*padded, *([""] if remarks else []), *remarks])
