"""`Blocks`: insert, replace, wrap and move statements.

LibCST gives each line the indentation of its new place.
"""

import ast
import dataclasses
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import libcst as cst

from workbench.worker.editing.changes import Insertion, Rank, StatementChange
from workbench.worker.editing.concrete.layout import comment_line, comments_in

Statement = cst.SimpleStatementLine | cst.BaseCompoundStatement
# Stands for a removed statement and holds its comments, until the next statement takes them.
_REMOVED = cst.Pass()


class _Line(NamedTuple):
    """A line of simple statements, or a compound statement."""

    node: Statement
    statements: list[ast.stmt]  # the same in Python's tree


class Blocks:
    def __init__(
        self,
        changes: Mapping[ast.stmt, StatementChange],
        statements: Mapping[cst.CSTNode, ast.stmt],
        newline: str,
        new_code: str,
    ) -> None:
        """`new_code` is all that is inserted anywhere. A comment in it has moved there."""
        self._changes = dict(changes)
        self._statements = statements
        self._newline = newline
        self._new_code = new_code
        # An edit begins or ends with each of these, so it needs a line of its own.
        self._touched = set(changes)
        for change in changes.values():
            self._touched.update(span.last for span in (change.replacement, change.header) if span)
        # The statements that move into a function. Their block is edited before the function's.
        self._moved: dict[ast.stmt, list[Statement]] = {}

    def is_edited(self, nodes: Iterable[cst.CSTNode]) -> bool:
        return any(self._statements.get(node) in self._changes for node in nodes)

    def edited(self, originals: Sequence[Any], updated: Sequence[Any]) -> list[Statement]:
        """Return a block after its edits. `updated` has the edits within each statement already."""
        lines = []
        for original, node in zip(originals, updated, strict=True):
            if not isinstance(original, cst.SimpleStatementLine):
                lines.append(_Line(node, [self._statements[original]]))
                continue
            statements = [self._statements[small] for small in original.body]
            if self._touched.isdisjoint(statements):
                lines.append(_Line(node, statements))
                continue
            for line, statement in zip(_split(node), statements, strict=True):
                lines.append(_Line(line, [statement]))
        return self._edited(lines)

    def _edited(self, lines: list[_Line]) -> list[Statement]:
        block: list[Statement] = []
        while lines:
            first = lines[0].statements[0]
            change = self._changes.get(first, StatementChange())
            span = change.header or change.replacement
            covered = [lines.pop(0)]
            while span and span.last not in covered[-1].statements:
                covered.append(lines.pop(0))

            before = change.before
            after = self._changes.get(covered[-1].statements[-1], StatementChange()).after
            if change.header:
                # Imports and settings of the process stay outside. All else is done in the block.
                inside = [insertion for insertion in before if insertion.rank == Rank.ORDINARY]
                before = [insertion for insertion in before if insertion not in inside]
                after = []
                self._changes[first] = dataclasses.replace(change, header=None, before=inside)
                new = [self._under(change.header.code, self._edited(covered))]
            elif change.replacement:
                if change.is_moved:  # a statement that was removed does not move along
                    covered[1:] = filter(self._is_kept, covered[1:])
                new = self._replacing(covered, change.replacement.code, change.is_moved)
            else:
                new = [_decorated(covered[0].node, change.decorators)]
            block += self._with_insertions(before, new, after, is_first=not block)
        return _without_removed(block)

    def _is_kept(self, line: _Line) -> bool:
        replacement = self._changes.get(line.statements[0], StatementChange()).replacement
        return not replacement or bool(replacement.code)

    def _with_insertions(
        self,
        before: list[Insertion],
        statements: list[Statement],
        after: list[Insertion],
        is_first: bool,
    ) -> list[Statement]:
        """Return all three in order. The comment directly above a statement stays with it."""
        earlier, trailing_lines = self._inserted(before)
        if earlier:
            apart, attached = _split_at_last_blank(statements[0])
            own = earlier[0].leading_lines
            if apart or is_first:  # no further blank lines are needed above
                own = [line for line in own if line.comment]
            earlier[0] = _below([*apart, *own], earlier[0])
            statements[0] = _below(trailing_lines + attached, statements[0])
        later, _ = self._inserted(after)
        return earlier + statements + later

    def _inserted(self, insertions: list[Insertion]) -> tuple[list[Statement], list[cst.EmptyLine]]:
        """Return the new statements, and the blank lines and comments that follow them."""
        statements: list[Statement] = []
        pending: list[cst.EmptyLine] = []
        for insertion in sorted(insertions, key=lambda insertion: insertion.rank):
            module = self._parsed(insertion.code)
            new = list(module.body)
            pending += module.header
            if insertion.body_from:
                new[0] = self._with_moved_body(new[0], insertion.body_from)
            if new:
                new[0] = _below([*pending, *new[0].leading_lines], new[0])
                pending = []
            statements += new
            pending += module.footer
        return statements, pending

    def _with_moved_body(self, function: Any, first: ast.stmt) -> Any:
        """Return the function with the moved statements at its start, and without its `pass`."""
        ending = [line for line in function.body.body if not _is_pass(line)]
        return function.with_deep_changes(function.body, body=self._moved[first] + ending)

    def _replacing(self, lines: list[_Line], code: str, is_moved: bool) -> list[Statement]:
        """Return the statements that take the place of these lines, below any lost comments."""
        old = [line.node for line in lines]
        above, attached = _split_at_last_blank(old[0])
        old[0] = _below(attached, old[0])
        if is_moved:
            self._moved[lines[0].statements[0]] = old
        else:
            for statement in old:
                comments = comments_in(statement, with_blocks=True)
                above += [comment_line(text) for text in comments if text not in self._new_code]
        if not code:
            return [cst.SimpleStatementLine([_REMOVED], leading_lines=above)]
        first, *others = self._parsed(code).body
        return [_below(above, first), *others]

    def _under(self, header: str, body: list[Statement]) -> Statement:
        """Return a compound statement such as `with scope:`, with this body."""
        apart, attached = _split_at_last_blank(body[0])
        body[0] = _below(attached, body[0])
        (compound,) = self._parsed(f"{header} pass").body
        return compound.with_changes(body=cst.IndentedBlock(body), leading_lines=apart)

    def _parsed(self, code: str) -> cst.Module:
        with_users_newlines = re.sub(r"\r?\n", self._newline, f"{code}\n")
        return cst.parse_module(with_users_newlines).visit(_BareBlankLines())


class _BareBlankLines(cst.CSTTransformer):
    """Keeps blank lines from being indented."""

    def leave_EmptyLine(
        self, original_node: cst.EmptyLine, updated_node: cst.EmptyLine
    ) -> cst.EmptyLine:
        return updated_node if updated_node.comment else cst.EmptyLine(indent=False)


def _below(lines: Sequence[cst.EmptyLine], statement: Statement) -> Statement:
    """Return the statement with these blank lines and comments above it, and no others."""
    return statement.with_changes(leading_lines=lines)


def _decorated(function: Any, decorators: list[str]) -> Any:
    if not decorators:
        return function
    new = [cst.Decorator(cst.parse_expression(code)) for code in decorators]
    return function.with_changes(decorators=[*new, *function.decorators])


def _without_removed(block: list[Statement]) -> list[Statement]:
    """Give the comments of each removed statement to the next. At the end, they keep a `pass`."""
    kept: list[Statement] = []
    for statement in reversed(block):
        is_removed = _REMOVED in statement.children
        if is_removed and kept:
            kept[0] = _below([*statement.leading_lines, *kept[0].leading_lines], kept[0])
        elif not is_removed or any(comments_in(statement)):
            kept.insert(0, statement)
    return kept


def _split(line: cst.SimpleStatementLine) -> list[Statement]:
    """Give each statement a line. A last semicolon stays, since it hides a cell's output."""
    *earlier, last = line.body
    bare = [small.with_changes(semicolon=cst.MaybeSentinel.DEFAULT) for small in earlier]
    lines: list[Statement] = [cst.SimpleStatementLine([small]) for small in bare]
    lines.append(cst.SimpleStatementLine([last], trailing_whitespace=line.trailing_whitespace))
    lines[0] = _below(line.leading_lines, lines[0])
    return lines


def _split_at_last_blank(statement: Statement) -> tuple[list[cst.EmptyLine], list[cst.EmptyLine]]:
    """Return the lines above a statement: those apart from it, and the comments that touch it."""
    lines = list(statement.leading_lines)
    end = len(lines)
    while end > 0 and lines[end - 1].comment:
        end -= 1
    return lines[:end], lines[end:]


def _is_pass(line: cst.BaseStatement) -> bool:
    return isinstance(line, cst.SimpleStatementLine) and isinstance(line.body[0], cst.Pass)
