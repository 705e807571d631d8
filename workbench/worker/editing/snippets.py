"""Present the edits to a cell as lines to paste.

The edits are made in the Python that IPython has translated the cell to. What the user gets has
its `%` and `!` lines as they were typed.
"""

import ast
import difflib
from collections.abc import Sequence
from typing import NamedTuple

from workbench.capture.loops.syntax import is_compound
from workbench.capture.reading import end_of, find_all
from workbench.compat.notebook import is_translated, timed_prefix
from workbench.worker.editing.diffs import lines_of
from workbench.worker.editing.source import Source


class _Typed(NamedTuple):
    """What was typed for one line of Python. A magic can be continued over several lines."""

    first: int  # the numbers of those lines in the cell
    last: int
    lines: list[str]


class Snippets:
    """A `range` here holds indices of lines, in the Python before or after the edits."""

    def __init__(self, source: Source, edited: str, typed: str | None) -> None:
        self._source = source
        self._old = _bare_lines(source.original)
        self._new = _bare_lines(edited)
        self._typed = _typed_for_each(self._old, _bare_lines(typed or source.original))
        # IPython removes an indentation that the whole cell has.
        first_typed = self._typed[0].lines[0]
        self._margin = _indentation(first_typed).removesuffix(_indentation(self._old[0]))
        statements = find_all(ast.stmt, source.tree)
        self._simple_statements = [node for node in statements if not is_compound(node)]

    def whole(self) -> list[str]:
        """Return all lines of the edited cell."""
        return self._as_typed(range(len(self._old)), range(len(self._new)))

    def each_change(self, label: str) -> str:
        """Return the changed statements, each under a comment that names its place in `label`."""
        text = ""
        for old, new in self._changed_ranges():
            text += f"# {self._instruction(old, new)} of {label}:\n"
            text += "".join(f"{line}\n" for line in self._as_typed(old, new))
            text += "\n"
        return text

    def _instruction(self, old: range, new: range) -> str:
        if old.start == len(self._old):
            return f"After line {self._typed[-1].last}"
        first = self._typed[old.start].first
        if not old:
            return f"Before line {first}"
        last = self._typed[old[-1]].last
        lines = f"line {first}" if first == last else f"lines {first} to {last}"
        return f"In the place of {lines}" if new else f"Remove {lines}"

    def _changed_ranges(self) -> list[tuple[range, range]]:
        """Return the old and the new lines of each change, widened to whole simple statements."""
        ranges: list[tuple[range, range]] = []
        for tag, start, end, new_start, new_end in _matcher(self._old, self._new).get_opcodes():
            if tag == "equal":
                continue
            above, _ = self._cut_at(start)
            _, below = self._cut_at(end)
            start -= above
            new_start -= above
            if ranges and start < ranges[-1][0].stop:  # two changes in one statement
                start, new_start = (lines.start for lines in ranges.pop())
            ranges.append((range(start, end + below), range(new_start, new_end + below)))
        return ranges

    def _cut_at(self, index: int) -> tuple[int, int]:
        """Return how many lines of one statement lie above and below a cut before this line."""
        for statement in self._simple_statements:
            last_line, _ = end_of(statement)
            if statement.lineno <= index < last_line:
                return index - statement.lineno + 1, last_line - index
        return 0, 0

    def _as_typed(self, old: range, new: range) -> list[str]:
        """Return these new lines, which take the place of those old ones."""
        old_code = [self._old[index].strip() for index in old]
        new_code = [self._new[index].strip() for index in new]
        old_index: dict[int, int] = {}  # of each new line that at most has another indentation
        for start, new_start, size in _matcher(old_code, new_code).get_matching_blocks():
            old_index.update(zip(new[new_start:][:size], old[start:][:size], strict=True))
        lines = []
        for index in new:
            lines += self._line_as_typed(self._new[index], old_index.get(index))
        return lines

    def _line_as_typed(self, line: str, old_index: int | None) -> list[str]:
        if old_index is not None and line == self._old[old_index]:
            return self._typed[old_index].lines
        old_code = [old.strip() for old in self._old]
        if old_index is None and is_translated(line) and line.strip() in old_code:  # it has moved
            old_index = old_code.index(line.strip())
        indentation = self._margin + _indentation(line)
        if old_index is not None:
            first, *continued = self._typed[old_index].lines
            return [indentation + first.lstrip(), *continued]
        code = line.lstrip()
        return [indentation + self._with_its_magic(code) if code else ""]

    def _with_its_magic(self, code: str) -> str:
        """Put `%time` back, if the line begins an edited statement that had it."""
        for statement in self._simple_statements:
            prefixes = timed_prefix(self._typed[statement.lineno - 1].lines[0])
            if prefixes and code.startswith(self._source.current(statement).splitlines()[0]):
                in_python, as_typed = prefixes  # such as `a = ` and `a = %time `
                if code.startswith(in_python):
                    return as_typed + code.removeprefix(in_python)
                return f"%time {code}"
        return code


def _typed_for_each(python: list[str], typed: list[str]) -> list[_Typed]:
    """Return what was typed for each line of Python.

    IPython drops a cell's leading blank lines, and joins the lines of a continued magic.
    """
    start = max(0, _leading_blanks(typed) - _leading_blanks(python))
    found = []
    for line in python:
        end = start + 1
        while is_translated(line) and end < len(typed) and typed[end - 1].endswith("\\"):
            end += 1
        found.append(_Typed(start + 1, end, typed[start:end] or [line]))
        start = end
    return found


def _leading_blanks(lines: list[str]) -> int:
    return next((index for index, line in enumerate(lines) if line.strip()), 0)


def _bare_lines(text: str) -> list[str]:
    return [line.rstrip("\r\n") for line in lines_of(text.rstrip("\r\n"))]


def _indentation(line: str) -> str:
    return line.removesuffix(line.lstrip())


def _matcher(old: Sequence[str], new: Sequence[str]) -> difflib.SequenceMatcher[str]:
    return difflib.SequenceMatcher(None, old, new, autojunk=False)
