"""`ArgumentList`: add, replace and remove arguments, in the layout that their call has."""

from dataclasses import dataclass

import libcst as cst

from workbench.worker.editing.concrete import expressions
from workbench.worker.editing.concrete.layout import (
    NO_GAP,
    SPACE,
    Gap,
    LineBreak,
    joined_gaps,
    without_comments,
)


@dataclass
class _Entry:
    argument: cst.Arg
    gap: Gap  # up to the next argument, or to the closing bracket
    position: int | None = None  # among the arguments that the user wrote


class ArgumentList:
    def __init__(self, call: cst.Call) -> None:
        self._call = call
        self._opening = call.whitespace_before_args
        self._entries = [
            _Entry(argument, _gap_after(argument), position)
            for position, argument in enumerate(call.args)
        ]
        self._has_trailing_comma = bool(call.args) and isinstance(call.args[-1].comma, cst.Comma)

    def prepend(self, code: str) -> None:
        gap: Gap = SPACE
        if not self._entries:
            gap = NO_GAP
        elif isinstance(self._opening, LineBreak):
            gap = without_comments(self._opening)
        self._entries.insert(0, _Entry(_parsed(code), gap))

    def append(self, code: str) -> None:
        if self._entries:
            self._insert_after(len(self._entries) - 1, code)
        else:
            self.prepend(code)

    def rewrite(self, position: int, codes: list[str]) -> None:
        """Put any number of arguments in the place of the user's one at this position."""
        index = next(
            index for index, entry in enumerate(self._entries) if entry.position == position
        )
        for offset, code in enumerate(codes[1:]):
            self._insert_after(index + offset, code)
        if codes:
            self._entries[index].argument = _parsed(codes[0])
        else:
            self._remove(index)

    def call(self) -> cst.Call:
        arguments = []
        for entry in self._entries:
            has_comma = self._has_trailing_comma or entry is not self._entries[-1]
            arguments.append(_finished(entry, has_comma))
        return self._call.with_changes(args=arguments, whitespace_before_args=self._opening)

    def _gap_before(self, index: int) -> Gap:
        return self._entries[index - 1].gap if index else self._opening

    def _insert_after(self, index: int, code: str) -> None:
        """Insert an argument, on a line of its own if its neighbour has one."""
        neighbour = self._entries[index]
        before = self._gap_before(index)
        after = neighbour.gap
        if isinstance(before, LineBreak) and isinstance(after, LineBreak):
            # The comment at the end of the neighbour's line stays there.
            neighbour.gap = without_comments(before).with_changes(first_line=after.first_line)
            after = after.with_changes(first_line=cst.TrailingWhitespace())
        else:
            neighbour.gap = SPACE
        self._entries.insert(index + 1, _Entry(_parsed(code), after))

    def _remove(self, index: int) -> None:
        gap = self._gap_before(index)
        removed = self._entries.pop(index)
        was_last = index == len(self._entries)
        if was_last or isinstance(removed.gap, LineBreak):
            gap = joined_gaps(gap, removed.gap)
        if index:
            self._entries[index - 1].gap = gap
        else:
            self._opening = gap


def _parsed(code: str) -> cst.Arg:
    return cst.ensure_type(cst.parse_expression(f"call({code})"), cst.Call).args[0]


def _gap_after(argument: cst.Arg) -> Gap:
    if isinstance(argument.comma, cst.Comma) and argument.whitespace_after_arg.empty:
        return argument.comma.whitespace_after
    return argument.whitespace_after_arg


def _finished(entry: _Entry, has_comma: bool) -> cst.Arg:
    """Return the argument with its gap, which LibCST keeps in the comma if there is one."""
    argument = entry.argument
    if isinstance(argument.value, cst.GeneratorExp):  # only a sole argument can do without brackets
        argument = argument.with_changes(value=expressions.bracketed(argument.value))
    if not has_comma:
        return argument.with_changes(
            comma=cst.MaybeSentinel.DEFAULT, whitespace_after_arg=entry.gap
        )
    comma = argument.comma if isinstance(argument.comma, cst.Comma) else cst.Comma()
    return argument.with_changes(
        comma=comma.with_changes(whitespace_after=entry.gap), whitespace_after_arg=NO_GAP
    )
