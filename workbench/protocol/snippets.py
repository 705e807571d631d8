"""Present the edits to a cell as lines to paste.

The edits are made in the Python that IPython has translated the cell to. What the user gets has
its `%` and `!` lines as they were typed.
"""

import ast
import difflib
import re
from collections.abc import Sequence
from typing import NamedTuple

from workbench.compat.notebook import is_translated, timed_prefix
from workbench.protocol.diffs import lines_of


class _Typed(NamedTuple):
    """What was typed for one line of Python. A magic can be continued over several lines."""

    first: int  # the numbers of those lines in the cell
    last: int
    lines: list[str]


class Snippets:
    """A `range` here holds indices of lines, in the Python before or after the edits."""

    def __init__(self, original: str, edited: str, typed: str | None) -> None:
        self._cell = typed or original
        self._old = _bare_lines(original)
        self._new = _bare_lines(edited)
        self._typed = _typed_for_each(self._old, _bare_lines(self._cell))
        # IPython removes an indentation that the whole cell has.
        first_typed = self._typed[0].lines[0]
        self._margin = _indentation(first_typed).removesuffix(_indentation(self._old[0]))
        self._simple_statements = _simple_statements(original)
        self._timed = self._timed_statements(edited)

    def cell(self) -> str:
        """Return the edited cell, in which every other line is as it was, with its ending."""
        newline = next(iter(re.findall(r"\r\n|\r|\n", self._cell)), "\n")
        added = "" if self._cell.endswith(("\n", "\r")) else newline
        lines = lines_of(self._cell + added)
        for old, new in reversed(self._changed_ranges()):
            start = self._typed[-1].last
            if old.start < len(self._old):
                start = self._typed[old.start].first - 1
            stop = self._typed[old[-1]].last if old else start
            lines[start:stop] = [line + newline for line in self._as_typed(old, new)]
        return "".join(lines).removesuffix(added)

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
            last_line = _indices(statement).stop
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
            if index in self._timed:
                lines += self._timed[index]
            else:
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
        return [indentation + code if code else ""]

    def _timed_statements(self, edited: str) -> dict[int, list[str]]:
        """Return what to type for each new line of the edited statements that had `%time`."""
        typed: dict[int, list[str]] = {}
        for old in self._simple_statements:
            prefixes = timed_prefix(self._typed[old.lineno - 1].lines[0])
            before_it = self._old[old.lineno - 1].encode()[: old.col_offset]
            new = self._successor(old, edited) if prefixes and not before_it.strip() else None
            if not (prefixes and new):
                continue
            first, *continued = (self._new[index] for index in _indices(new))
            code = first.lstrip()
            if not all(line.endswith("\\") for line in [first, *continued][:-1]):
                code = ast.unparse(new)  # a magic ends with its line
                continued = []
            in_python, as_typed = prefixes  # such as `a = ` and `a = %time `
            if not code.startswith(in_python):
                as_typed = "%time "
            line = _indentation(first) + as_typed + code.removeprefix(in_python)
            typed |= {index: [] for index in _indices(new)}
            typed[new.lineno - 1] = [self._margin + each for each in (line, *continued)]
        return typed

    def _successor(self, old: ast.stmt, edited: str) -> ast.stmt | None:
        """Return what an edit has made of a statement: the most similar of those in its place."""
        ranges = self._changed_ranges()
        in_its_place = next((new for lines, new in ranges if old.lineno - 1 in lines), None)
        if in_its_place is None:
            return None
        candidates = []
        for new in _simple_statements(edited):
            is_changed = any(new.lineno - 1 in lines for _, lines in ranges)
            has_moved = is_changed and ast.dump(new) == ast.dump(old)
            if has_moved or (new.lineno - 1 in in_its_place and type(new) is type(old)):
                candidates.append(new)

        def similarity(new: ast.stmt) -> tuple[bool, float]:
            is_the_same_call = _last_callee(new) == _last_callee(old)
            return is_the_same_call, _matcher(ast.unparse(old), ast.unparse(new)).ratio()

        return max(candidates, key=similarity, default=None)


def _simple_statements(python: str) -> list[ast.stmt]:
    statements = (node for node in ast.walk(ast.parse(python)) if isinstance(node, ast.stmt))
    return [statement for statement in statements if not hasattr(statement, "body")]


def _indices(statement: ast.stmt) -> range:
    return range(statement.lineno - 1, statement.end_lineno or statement.lineno)


def _last_callee(statement: ast.stmt) -> str:
    """Return `fit` for `history = model.fit(x)`."""
    function = getattr(getattr(statement, "value", None), "func", None)
    return ast.unparse(function).rpartition(".")[2] if function else ""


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
