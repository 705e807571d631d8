"""`ArgumentList`: add, replace and remove the arguments of a call, in the layout that the call has."""

from dataclasses import dataclass

import libcst as cst

from workbench.worker.editing.concrete import expressions
from workbench.worker.editing.concrete.layout import (
    NO_GAP,
    SPACE,
    Gap,
    joined_gaps,
    without_comments,
)


@dataclass
class _Entry:
    argument: cst.Arg
    gap: Gap  # up to the next argument, or to the closing bracket
    place: int | None = None  # among the arguments that the user wrote


class ArgumentList:
    def __init__(self, call: cst.Call) -> None:
        self._call = call
        self._opening = call.whitespace_before_args
        self._entries = [
            _Entry(argument, _gap_after(argument), place)
            for place, argument in enumerate(call.args)
        ]
        self._has_trailing_comma = bool(call.args) and isinstance(call.args[-1].comma, cst.Comma)

    def prepend(self, code: str) -> None:
        gap = _separator_like(self._opening) if self._entries else NO_GAP
        self._entries.insert(0, _Entry(_parsed(code), gap))

    def append(self, code: str) -> None:
        if self._entries:
            self._insert_after(len(self._entries) - 1, code)
        else:
            self.prepend(code)

    def rewrite(self, place: int, codes: list[str]) -> None:
        """Put any number of arguments in the place of one."""
        index = next(index for index, entry in enumerate(self._entries) if entry.place == place)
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
        """The new argument gets a line of its own if its neighbour has one."""
        neighbour, before = self._entries[index], self._gap_before(index)
        after = neighbour.gap
        if isinstance(before, cst.ParenthesizedWhitespace) and isinstance(
            after, cst.ParenthesizedWhitespace
        ):
            neighbour.gap = without_comments(before).with_changes(first_line=after.first_line)
            after = after.with_changes(first_line=cst.TrailingWhitespace())
        else:
            neighbour.gap = SPACE
        self._entries.insert(index + 1, _Entry(_parsed(code), after))

    def _remove(self, index: int) -> None:
        before, removed = self._gap_before(index), self._entries.pop(index)
        is_followed_on_its_line = index < len(self._entries) and isinstance(
            removed.gap, cst.SimpleWhitespace
        )
        gap = before if is_followed_on_its_line else joined_gaps(before, removed.gap)
        if index:
            self._entries[index - 1].gap = gap
        else:
            self._opening = gap


def _parsed(code: str) -> cst.Arg:
    return cst.ensure_type(expressions.parsed(f"call({code})"), cst.Call).args[0]


def _separator_like(gap: Gap) -> Gap:
    return without_comments(gap) if isinstance(gap, cst.ParenthesizedWhitespace) else SPACE


def _gap_after(argument: cst.Arg) -> Gap:
    if isinstance(argument.comma, cst.Comma) and argument.whitespace_after_arg.empty:
        return argument.comma.whitespace_after
    return argument.whitespace_after_arg


def _finished(entry: _Entry, has_comma: bool) -> cst.Arg:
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
