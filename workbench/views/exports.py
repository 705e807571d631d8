"""A report as Markdown with images, and its numbers as CSV."""

import re
from collections.abc import Iterator, Sequence
from typing import Any
from urllib.parse import quote

import pandas as pd

from workbench.views.canvas import printable
from workbench.views.findings import heading
from workbench.views.report import Conclusion, Rendered, Report
from workbench.views.section import Table
from workbench.views.text import plain
from workbench.views.wording import CODE


def _plain(text: str) -> str:
    """The text on one line, with nothing that Markdown, HTML or MathJax would act on."""
    return _escaped(" ".join(printable(text).split()))


def _escaped(text: str) -> str:
    escaped = re.sub(r"([\\`*_\[\]<>|$&~#!])", r"\\\1", text)
    return re.sub(r"^(\d+(?=[.)] )|(?=[-+=]))", r"\1\\", escaped)


def _prose(text: str) -> str:
    """The same, but what stands in backticks becomes code."""
    pieces = CODE.split(" ".join(printable(text).split()))
    return "".join(f"`{piece}`" if at % 2 else _escaped(piece) for at, piece in enumerate(pieces))


def _fenced(code: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", code))])
    return f"{fence}\n{code.rstrip()}\n{fence}"


def _conclusion(conclusion: Conclusion) -> str:
    about = f" ({_plain(conclusion.subject)})" if conclusion.subject else ""
    return f"- **{_plain(conclusion.title)}**{about}: {_prose(conclusion.words)}"


def _table(table: Table) -> Iterator[str]:
    def line(cells: Sequence[str]) -> str:
        # Code stays plain text here, since a `|` within it would end the cell.
        return "| " + " | ".join(_plain(plain(cell)) for cell in cells) + " |"

    yield f"*{_plain(table.title)}*"
    yield "\n".join(
        [line(table.columns), "|---|" + "--:|" * (len(table.columns) - 1), *map(line, table.rows)]
    )
    remarks = zip(table.rows, table.remarks, strict=False)
    yield "\n".join(f"- {_plain(row[0])}: {_prose(remark)}" for row, remark in remarks if remark)


def _part(part: Rendered, image: str) -> Iterator[str]:
    section = part.section
    yield from (f"## {_plain(section.title)}", _plain(part.subject), _prose(section.sentence))
    yield f"![{_plain(section.picture)}]({quote(image)})" if part.image else ""
    for table in section.tables:
        yield from _table(table)
    for finding in section.findings:
        yield f"{_prose(heading(finding))}. {_prose(finding.message)}"
        yield _fenced(finding.change) if finding.change else ""
    yield from map(_prose, [*section.notes, *(f"Warning: {warning}" for warning in part.warnings)])


def markdown(report: Report, folder: str) -> tuple[str, dict[str, bytes]]:
    """The text, and the images that belong in `folder` beside it."""
    images: dict[str, bytes] = {}
    blocks = [f"# {_plain(report.title)}", "## Conclusion" if report.conclusions else ""]
    blocks += [
        "\n".join(map(_conclusion, report.conclusions)),
        "## Code to paste" if report.code else "",
    ]
    blocks += [
        block
        for section in report.code
        for block in (_plain(section.code_title), _fenced(section.code))
    ]
    for number, part in enumerate(
        (part for part in report.parts if not part.section.is_only_code), start=1
    ):
        name = f"{number}-{part.section.title.lower().replace(' ', '-')}.png"
        blocks += _part(part, f"{folder}/{name}")
        images |= {name: part.image} if part.image else {}
    blocks += [
        "## Method",
        *(f"*{_plain(title)}.* {_plain(method)}" for title, method in report.methods),
    ]
    blocks += [
        "## Measured on",
        "\n".join(f"- {_plain(name)}: {_plain(fact)}" for name, fact in report.facts),
    ]
    return "\n\n".join(filter(None, blocks)) + "\n", images


def csv(rows: list[dict[Any, Any]]) -> str:
    table = pd.DataFrame(
        [{str(name): _csv_cell(value) for name, value in row.items()} for row in rows], dtype=object
    )
    header = [str(_csv_cell(name)) for name in table.columns] or False
    # The byte-order mark tells spreadsheets that this is UTF-8.
    return "\ufeff" + table.to_csv(index=False, header=header, lineterminator="\n")


def _csv_cell(value: object) -> object:
    """The value for a cell.

    Text that starts like a formula gets a `'`, since a spreadsheet would run it.
    """
    if isinstance(value, dict):
        value = (
            "; ".join(f"{key}: {item}" for key, item in value.items())
            if type(value) is dict
            else str(value)
        )
    elif isinstance(value, list | tuple):
        value = "; ".join(map(str, value))
    return (
        f"'{value}" if isinstance(value, str) and re.match(r"\s*[=+\-@]|[\t\r]", value) else value
    )
