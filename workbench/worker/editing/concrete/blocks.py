"""`Blocks`: insert, replace, wrap and move statements.

LibCST gives each line the indentation of its new place.
"""

import ast
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import libcst as cst

from workbench.worker.editing.changes import Insertion, Rank, StatementChange
from workbench.worker.editing.concrete.layout import comment_line, comments_in

Statement = cst.SimpleStatementLine | cst.BaseCompoundStatement
# Holds the comments of a removed statement, until the next statement takes them.
_REMOVED = cst.Pass()


@dataclass
class _Line:
    """A line of simple statements, or a compound statement."""

    node: Statement
    statements: list[ast.stmt]


class Blocks:
    def __init__(
        self,
        changes: Mapping[ast.stmt, StatementChange],
        handles: Mapping[cst.CSTNode, ast.stmt],
        newline: str,
        new_code: str,
    ) -> None:
        """`new_code` is all that is inserted anywhere. A comment in it has moved there."""
        self._changes = changes
        self._handles = handles
        self._newline = newline
        self._new_code = new_code
        spans = [
            span
            for change in changes.values()
            for span in (change.replacement, change.header)
            if span
        ]
        self._ends = {span.last for span in spans}
        # A block is edited before the one that it moves to.
        self._moved: dict[ast.stmt, list[Statement]] = {}

    def is_edited(self, statements: Iterable[cst.CSTNode]) -> bool:
        return any(self._handles.get(statement) in self._changes for statement in statements)

    def edited(self, originals: Sequence[Any], updated: Sequence[Any]) -> list[Statement]:
        """Return a block's statements after the edits.

        `updated` has those within each statement already.
        """
        lines = [
            line for pair in zip(originals, updated, strict=True) for line in self._lines(*pair)
        ]
        return self._edited(lines)

    def _lines(self, original: Statement, updated: Statement) -> list[_Line]:
        if not isinstance(original, cst.SimpleStatementLine):
            return [_Line(updated, [self._handles[original]])]
        assert isinstance(updated, cst.SimpleStatementLine)
        statements = [self._handles[small] for small in original.body]
        if not any(
            statement in self._changes or statement in self._ends for statement in statements
        ):
            return [_Line(updated, statements)]
        return [
            _Line(line, [statement])
            for line, statement in zip(_split(updated), statements, strict=True)
        ]

    def _edited(self, lines: list[_Line], wrapped: ast.stmt | None = None) -> list[Statement]:
        """`wrapped` is the first statement, if these lines are the body of a new block."""
        block: list[Statement] = []
        while lines:
            first = lines[0].statements[0]
            change = self._changes.get(first, StatementChange())
            header = None if first is wrapped else change.header
            span = header or change.replacement
            count = 1 + next(
                at for at, line in enumerate(lines) if not span or span.last in line.statements
            )
            taken, lines = lines[:count], lines[count:]
            before = change.before
            after = self._changes.get(taken[-1].statements[-1], StatementChange()).after
            if header:
                before = [insertion for insertion in before if insertion.rank < Rank.ORDINARY]
                after = []
                new = [self._under(header.code, self._edited(taken, wrapped=first))]
            elif change.replacement:
                new = self._replacing(taken, change)
            else:
                new = [self._decorated(taken[0].node, change.decorators)]
            if first is wrapped:
                before = [insertion for insertion in before if insertion.rank == Rank.ORDINARY]
            block += self._with_insertions(before, new, after, is_first=not block)
        return _without_removed(block)

    def _with_insertions(
        self,
        before: list[Insertion],
        statements: list[Statement],
        after: list[Insertion],
        is_first: bool,
    ) -> list[Statement]:
        """The comment directly above a statement stays with it."""
        earlier, pending = self._inserted(before)
        if earlier:
            apart, attached = _split_at_last_blank(statements[0].leading_lines)
            own = list(earlier[0].leading_lines)
            if apart or is_first:
                own = [line for line in own if line.comment]
            earlier[0] = earlier[0].with_changes(leading_lines=[*apart, *own])
            statements[0] = statements[0].with_changes(leading_lines=[*pending, *attached])
        return [*earlier, *statements, *self._inserted(after)[0]]

    def _inserted(self, insertions: list[Insertion]) -> tuple[list[Statement], list[cst.EmptyLine]]:
        """Return the new statements, and the blank lines and comments that follow the last of them."""
        statements: list[Statement] = []
        pending: list[cst.EmptyLine] = []
        for insertion in sorted(insertions, key=lambda insertion: insertion.rank):
            module = self._parsed(insertion.code)
            new = list(module.body)
            pending += module.header
            if insertion.body_from:
                new[0] = self._with_moved_body(new[0], insertion.body_from)
            if new:
                new[0] = new[0].with_changes(leading_lines=[*pending, *new[0].leading_lines])
                pending = []
            statements += new
            pending += module.footer
        return statements, pending

    def _with_moved_body(self, function: Statement, first: ast.stmt) -> Statement:
        block = cst.ensure_type(cst.ensure_type(function, cst.FunctionDef).body, cst.IndentedBlock)
        ending = [line for line in block.body if not _is_pass(line)]
        return function.with_changes(body=block.with_changes(body=[*self._moved[first], *ending]))

    def _replacing(self, lines: list[_Line], change: StatementChange) -> list[Statement]:
        assert change.replacement
        old = [line.node for line in lines]
        apart, attached = _split_at_last_blank(old[0].leading_lines)
        old[0] = old[0].with_changes(leading_lines=attached)
        if change.is_moved:
            self._moved[lines[0].statements[0]] = old
        else:
            comments = [
                comment for statement in old for comment in comments_in(statement, with_blocks=True)
            ]
            apart += [
                comment_line(comment) for comment in comments if comment not in self._new_code
            ]
        if not change.replacement.code:
            return [cst.SimpleStatementLine([_REMOVED], leading_lines=apart)]
        first, *others = self._parsed(change.replacement.code).body
        return [first.with_changes(leading_lines=apart), *others]

    def _under(self, header: str, body: list[Statement]) -> Statement:
        apart, attached = _split_at_last_blank(body[0].leading_lines)
        body[0] = body[0].with_changes(leading_lines=attached)
        (compound,) = self._parsed(f"{header} pass").body
        return compound.with_changes(body=cst.IndentedBlock(body), leading_lines=apart)

    def _decorated(self, statement: Statement, decorators: list[str]) -> Statement:
        if not decorators:
            return statement
        new = [cst.Decorator(cst.parse_expression(code)) for code in decorators]
        return statement.with_changes(
            decorators=[*new, *cst.ensure_type(statement, cst.FunctionDef).decorators]
        )

    def _parsed(self, code: str) -> cst.Module:
        return cst.parse_module(re.sub(r"\r?\n", self._newline, f"{code}\n")).visit(
            _BareBlankLines()
        )


class _BareBlankLines(cst.CSTTransformer):
    def leave_EmptyLine(
        self, original_node: cst.EmptyLine, updated_node: cst.EmptyLine
    ) -> cst.EmptyLine:
        return updated_node if updated_node.comment else cst.EmptyLine(indent=False)


def _without_removed(block: list[Statement]) -> list[Statement]:
    """At the end of a block, comments that have no other statement keep a `pass`."""
    kept: list[Statement] = []
    for statement in reversed(block):
        is_removed = (
            isinstance(statement, cst.SimpleStatementLine) and statement.body[0] is _REMOVED
        )
        if is_removed and kept:
            kept[-1] = kept[-1].with_changes(
                leading_lines=[*statement.leading_lines, *kept[-1].leading_lines]
            )
        elif not is_removed or any(comments_in(statement)):
            kept.append(statement)
    return kept[::-1]


def _split(line: cst.SimpleStatementLine) -> list[Statement]:
    """Give each statement a line. A last semicolon stays, since it hides a cell's output."""
    *earlier, last = line.body
    bare = [small.with_changes(semicolon=cst.MaybeSentinel.DEFAULT) for small in earlier]
    lines: list[Statement] = [cst.SimpleStatementLine([small]) for small in bare]
    lines.append(cst.SimpleStatementLine([last], trailing_whitespace=line.trailing_whitespace))
    lines[0] = lines[0].with_changes(leading_lines=line.leading_lines)
    return lines


def _split_at_last_blank(
    lines: Sequence[cst.EmptyLine],
) -> tuple[list[cst.EmptyLine], list[cst.EmptyLine]]:
    end = max((at + 1 for at, line in enumerate(lines) if not line.comment), default=0)
    return list(lines[:end]), list(lines[end:])


def _is_pass(line: cst.BaseStatement) -> bool:
    return isinstance(line, cst.SimpleStatementLine) and isinstance(line.body[0], cst.Pass)
