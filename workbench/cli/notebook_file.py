"""`Notebook`: an .ipynb file, and new sources for its cells that leave every other byte alone.

nbformat would write the whole file anew, in its own layout and order of keys.
"""

import itertools
import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from workbench.compat.notebook import cell_name
from workbench.errors import BadValueError

_BETWEEN_VALUES = re.compile(r"[\s,:]*")
_LINE = re.compile(r"[^\n]*\n|[^\n]+")
_ESCAPED_LINE = re.compile(r"(?:\\[^n]|[^\\])*\\n|.+")  # within a string of JSON


class _Span(NamedTuple):
    """Where a value stands in the text."""

    start: int
    stop: int


class Notebook:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.content = path.read_bytes()
        self.cells: dict[str, str] = {}  # the code cells as typed, by the names that they run under
        self._spans: dict[str, _Span] = {}  # of their sources
        try:
            version = json.loads(self.content)["nbformat"]
            self._text = self.content.decode()
            if version == 4:
                self._find_cells()
        except (ValueError, KeyError, TypeError) as error:
            raise BadValueError(
                f"{path.name} is not a notebook that can be read. Save it again."
            ) from error
        if version != 4:
            raise BadValueError(
                f"--apply writes notebooks of nbformat 4, but {path.name} has nbformat {version}."
                " Open it in Jupyter and save it, or leave out --apply."
            )

    def with_cells(self, typed: Mapping[str, str]) -> bytes:
        """Return the file's content with these sources for the cells of these names."""
        text = self._text
        for name in sorted(typed, key=lambda name: self._spans[name], reverse=True):
            span = self._spans[name]
            text = text[: span.start] + self._as_json(typed[name], span) + text[span.stop :]
        return text.encode()

    def _find_cells(self) -> None:
        cells = self._members(self._text.index("{"))["cells"]
        for number, cell in enumerate(self._values(cells.start), 1):
            members = self._members(cell.start)
            if json.loads(self._at(members["cell_type"])) == "code":
                name = cell_name(self.path, number)
                self._spans[name] = members["source"]
                self.cells[name] = "".join(json.loads(self._at(members["source"])))

    def _at(self, span: _Span) -> str:
        return self._text[span.start : span.stop]

    def _values(self, opening: int) -> Iterator[_Span]:
        """Yield the items of the list that opens there, or an object's keys and values in turn."""
        stop = opening + 1
        while gap := _BETWEEN_VALUES.match(self._text, stop):
            if self._text[gap.end()] in "]}":
                return
            _, stop = json.JSONDecoder().raw_decode(self._text, gap.end())
            yield _Span(gap.end(), stop)

    def _members(self, opening: int) -> dict[str, _Span]:
        spans = list(self._values(opening))
        keys = [json.loads(self._at(span)) for span in spans[::2]]
        return dict(zip(keys, spans[1::2], strict=True))

    def _as_json(self, source: str, old: _Span) -> str:
        """Return the source in the form of the old one: a string, or a list in the same layout."""
        if self._text[old.start] == '"':
            return f'"{"".join(self._escaped_lines(source, [old]))}"'
        items = list(self._values(old.start))
        lines = [f'"{line}"' for line in self._escaped_lines(source, items)]
        if not items:
            return f"[{', '.join(lines)}]"
        opening = self._text[old.start : items[0].start]
        closing = self._text[items[-1].stop : old.stop]
        gaps = (self._text[one.stop : other.start] for one, other in itertools.pairwise(items))
        separator = next(gaps, f",{opening[1:]}")
        return opening + separator.join(lines) + closing

    def _escaped_lines(self, source: str, old_strings: list[_Span]) -> list[str]:
        """Return the lines as JSON without quotes. One that stays keeps its own escapes."""
        spellings = {}
        for string in old_strings:
            for escaped in _ESCAPED_LINE.findall(self._at(string)[1:-1]):
                spellings[json.loads(f'"{escaped}"')] = escaped
        is_ascii = self._text.isascii()
        return [
            spellings.get(line) or json.dumps(line, ensure_ascii=is_ascii)[1:-1]
            for line in _LINE.findall(source)
        ]
