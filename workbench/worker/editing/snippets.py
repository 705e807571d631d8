"""The changes to a cell, as lines to paste, with IPython's `%` and `!` lines as the user typed them."""

import ast
import difflib
from dataclasses import dataclass

from workbench.compat.notebook import is_translated, timed_prefix
from workbench.worker.editing.diffs import lines_of
from workbench.worker.editing.source import Source


@dataclass(frozen=True)
class _Typed:
    """What was typed for one line of Python. A magic can be continued over several lines."""

    first: int
    lines: list[str]


class Snippets:
    def __init__(self, source: Source, edited: str, typed: str | None) -> None:
        self._source = source
        self._old = _bare_lines(source.original)
        self._new = _bare_lines(edited)
        self._typed = _aligned(self._old, _bare_lines(typed or source.original))
        # IPython removes an indentation that the whole cell has.
        self._margin = _indentation(self._typed[0].lines[0]).removesuffix(
            _indentation(self._old[0])
        )
        self._timed = self._timed_statements()

    def whole(self) -> list[str]:
        return self._as_typed(range(len(self._old)), range(len(self._new)))

    def each_change(self, label: str) -> str:
        """Return whole statements, indented as in the cell, under comments that name the lines they replace."""
        parts = []
        for old, new in self._spans():
            lines = self._as_typed(old, new)
            parts.append(
                "\n".join([f"# {self._action(old, bool(lines))} of {label}:", *lines, "", ""])
            )
        return "".join(parts)

    def _action(self, old: range, has_lines: bool) -> str:
        if old.start == len(self._old):
            return f"After line {self._last_number(old.start - 1)}"
        first = self._typed[old.start].first
        if not old:
            return f"Before line {first}"
        last = self._last_number(old[-1])
        lines = f"line {first}" if first == last else f"lines {first} to {last}"
        return f"In the place of {lines}" if has_lines else f"Remove {lines}"

    def _last_number(self, index: int) -> int:
        return self._typed[index].first + len(self._typed[index].lines) - 1

    def _spans(self) -> list[tuple[range, range]]:
        """Return the old and the new lines of each change, widened to whole simple statements."""
        statements = [
            node
            for node in self._source.nodes
            if isinstance(node, ast.stmt) and not hasattr(node, "body")
        ]
        extents = [(node.lineno, node.end_lineno or 0) for node in statements]
        spans: list[tuple[range, range]] = []
        for tag, start, end, new_start, new_end in _opcodes(self._old, self._new):
            if tag == "equal":
                continue
            back = max(
                (start - first + 1 for first, last in extents if first <= start < last), default=0
            )
            on = max((last - end for first, last in extents if first <= end < last), default=0)
            start, new_start = start - back, new_start - back
            if spans and start < spans[-1][0].stop:
                start, new_start = (lines.start for lines in spans.pop())
            spans.append((range(start, end + on), range(new_start, new_end + on)))
        return spans

    def _as_typed(self, old: range, new: range) -> list[str]:
        """Return these new lines, which take the place of those old ones."""
        same_code: dict[int, int] = {}
        stripped = [self._old[at].strip() for at in old], [self._new[at].strip() for at in new]
        for tag, start, end, new_start, new_end in _opcodes(*stripped):
            if tag == "equal":
                same_code.update(zip(new[new_start:new_end], old[start:end], strict=True))
        return [
            line for at in new for line in self._line_as_typed(self._new[at], same_code.get(at))
        ]

    def _line_as_typed(self, line: str, was: int | None) -> list[str]:
        if was is not None and line == self._old[was]:
            return self._typed[was].lines
        if was is None and is_translated(line):  # it has moved
            was = next(
                (at for at, old in enumerate(self._old) if old.strip() == line.strip()), None
            )
        indentation, code = self._margin + _indentation(line), line.lstrip()
        if was is not None:
            first, *others = self._typed[was].lines
            return [indentation + first.lstrip(), *others]
        for statement, (before, prefix) in self._timed.items():
            if code.startswith(statement):
                return [indentation + prefix + code.removeprefix(before)]
        return [indentation + code if code else ""]

    def _timed_statements(self) -> dict[str, tuple[str, str]]:
        """Map the new code of each statement under `%time` to how its line starts in Python, and as typed."""
        timed = {}
        for node in self._source.nodes:
            if not isinstance(node, ast.stmt) or hasattr(node, "body"):
                continue
            if starts := timed_prefix(self._typed[node.lineno - 1].lines[0]):
                code = self._source.current(node).splitlines()[0]
                timed[code] = starts if code.startswith(starts[0]) else ("", "%time ")
        return timed


def _aligned(python: list[str], typed: list[str]) -> list[_Typed]:
    """Pair the lines.

    IPython drops a cell's leading blank lines, and joins the lines of a continued magic.
    """
    at = max(0, _leading_blanks(typed) - _leading_blanks(python))
    pairs = []
    for line in python:
        end = at + 1
        while is_translated(line) and end < len(typed) and typed[end - 1].endswith("\\"):
            end += 1
        pairs.append(_Typed(at + 1, typed[at:end] or [line]))
        at = end
    return pairs


def _leading_blanks(lines: list[str]) -> int:
    return next((at for at, line in enumerate(lines) if line.strip()), 0)


def _bare_lines(text: str) -> list[str]:
    return [line.rstrip("\r\n") for line in lines_of(text.rstrip("\r\n"))]


def _indentation(line: str) -> str:
    return line.removesuffix(line.lstrip())


def _opcodes(old: list[str], new: list[str]) -> list[tuple[str, int, int, int, int]]:
    return list(difflib.SequenceMatcher(None, old, new, autojunk=False).get_opcodes())
