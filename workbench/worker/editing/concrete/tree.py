"""`ConcreteTree`: LibCST's tree of a source, its nodes found by those of Python's tree, and its code after edits."""

import ast
import bisect
import contextlib
import sys
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import libcst as cst
from libcst.metadata import MetadataWrapper, PositionProvider

from workbench.errors import WorkloadError
from workbench.worker.editing.changes import Changes, ExpressionChange
from workbench.worker.editing.concrete import expressions
from workbench.worker.editing.concrete.arguments import ArgumentList
from workbench.worker.editing.concrete.blocks import Blocks
from workbench.worker.editing.concrete.layout import (
    NO_GAP,
    Gap,
    comment_line,
    comments_in,
    joined_gaps,
)

Position = tuple[int, int]  # line, and column in bytes, as in Python's tree
_DEPTH = 20_000  # LibCST recurses several times for each link of a chain such as `a + b + c`


class ConcreteTree:
    def __init__(self, name: str, text: str, tree: ast.Module) -> None:
        with _deep_recursion():
            try:
                self.module = cst.parse_module(text)
            except cst.ParserSyntaxError as error:
                raise WorkloadError(
                    f"LibCST cannot read line {error.editor_line} of {name}, so it cannot be"
                    " edited. Update libcst."
                ) from error
            ranges = MetadataWrapper(self.module, unsafe_skip_copy=True).resolve(PositionProvider)
            lines = [line.decode() for line in [*self.module.code.encode().splitlines(), b"", b""]]

        def position(place: Any) -> Position:
            return place.line, len(lines[place.line - 1][: place.column].encode())

        by_start = {
            (node.lineno, node.col_offset): node
            for node in ast.walk(tree)
            if isinstance(node, ast.stmt)
        }
        self.statements: dict[cst.CSTNode, ast.stmt] = {}
        self._expressions: list[tuple[Position, Position, cst.BaseExpression]] = []
        for node, span in ranges.items():
            if isinstance(node, cst.BaseExpression):
                self._expressions.append((position(span.start), position(span.end), node))
            elif isinstance(node, cst.BaseSmallStatement | cst.BaseCompoundStatement):
                self.statements[node] = by_start[position(span.start)]
        self._expressions.sort(key=lambda entry: entry[0])

    def expression(self, handle: ast.expr) -> cst.BaseExpression:
        """Return the widest node within the handle's span: only Python counts a tuple's brackets as part of it."""
        start, end = (
            (handle.lineno, handle.col_offset),
            (handle.end_lineno or 0, handle.end_col_offset or 0),
        )
        low = bisect.bisect_left(self._expressions, start, key=lambda entry: entry[0])
        high = bisect.bisect_left(self._expressions, end, key=lambda entry: entry[0])
        within = [entry for entry in self._expressions[low:high] if entry[1] <= end]
        last = max(entry[1] for entry in within)
        return next(node for _, own_end, node in within if own_end == last)

    def code(self, changes: Changes) -> str:
        with _deep_recursion():
            return self.module.visit(_Editing(self, changes)).code

    def code_of_expression(self, handle: ast.expr, changes: Changes) -> str:
        with _deep_recursion():
            edited = self.expression(handle).visit(_Editing(self, changes))
            assert isinstance(edited, cst.BaseExpression)
            return expressions.code_of(edited)

    def code_of_method(self, handle: ast.Call) -> str:
        call = cst.ensure_type(self.expression(handle), cst.Call)
        name = cst.ensure_type(call.func, cst.Attribute).attr
        return f".{expressions.code_of(call.with_changes(func=name))}"

    def code_of_simple_statement(self, handle: ast.stmt, changes: Changes) -> str:
        node = next(node for node, other in self.statements.items() if other is handle)
        with _deep_recursion():
            edited = node.visit(_Editing(self, changes))
            assert isinstance(edited, cst.BaseSmallStatement)
            return self.module.code_for_node(
                edited.with_changes(semicolon=cst.MaybeSentinel.DEFAULT)
            )


@contextlib.contextmanager
def _deep_recursion() -> Iterator[None]:
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(max(limit, _DEPTH))
    try:
        yield
    finally:
        sys.setrecursionlimit(limit)


class _Editing(cst.CSTTransformer):
    """Edits each node after those within it."""

    def __init__(self, tree: ConcreteTree, changes: Changes) -> None:
        super().__init__()
        self._expressions: Mapping[cst.CSTNode, tuple[ast.expr, ExpressionChange]] = {
            tree.expression(handle): (handle, change)
            for handle, change in changes.expressions.items()
        }
        insertions = [
            each
            for change in changes.statements.values()
            for each in (*change.before, *change.after)
        ]
        appended = [
            after for change in changes.expressions.values() for _, after in change.surroundings
        ]
        self._inserted_code = "\n".join([*(insertion.code for insertion in insertions), *appended])
        self._blocks = Blocks(
            changes.statements, tree.statements, tree.module.default_newline, self._inserted_code
        )
        # The gap before a removed method, by what the method followed.
        self._loose_gaps: dict[cst.CSTNode, Gap] = {}
        self._edits_so_far = 0
        self._edits_before: dict[cst.CSTNode, int] = {}

    def on_visit(self, node: cst.CSTNode) -> bool:
        self._edits_before[node] = self._edits_so_far
        return True

    def on_leave(self, original_node: Any, updated_node: Any) -> Any:
        node = updated_node
        if isinstance(node, cst.Attribute) and node.value in self._loose_gaps:
            gap = joined_gaps(self._loose_gaps[node.value], node.dot.whitespace_before)
            node = node.with_changes(dot=node.dot.with_changes(whitespace_before=gap))
        if original_node in self._expressions:
            self._edits_so_far += 1
            return self._expression(node, *self._expressions[original_node])
        if isinstance(node, cst.Module | cst.IndentedBlock):
            return node.with_changes(body=self._blocks.edited(original_node.body, node.body))
        if isinstance(node, cst.SimpleStatementSuite):
            return self._suite(original_node, node)
        # Which is an `elif`.
        if isinstance(node, cst.If) and self._blocks.is_edited([original_node.orelse]):
            body = self._blocks.edited([original_node.orelse], [node.orelse])
            node = node.with_changes(orelse=cst.Else(cst.IndentedBlock(body)))
        if isinstance(node, cst.BaseStatement):
            return self._with_lost_comments(original_node, node)
        return node

    def _suite(
        self, original: cst.SimpleStatementSuite, updated: cst.SimpleStatementSuite
    ) -> cst.BaseSuite:
        """The statements on the line of `if x:` become a block when they need more lines."""
        line = cst.SimpleStatementLine(
            updated.body, trailing_whitespace=updated.trailing_whitespace
        )
        kept = self._with_lost_comments(original, line)
        if kept is line and not self._blocks.is_edited(original.body):
            return updated
        return cst.IndentedBlock(
            self._blocks.edited([cst.SimpleStatementLine(original.body)], [kept])
        )

    def _with_lost_comments(self, original: cst.CSTNode, updated: Any) -> Any:
        """A comment within code that was replaced goes above its statement."""
        if self._edits_before[original] == self._edits_so_far:
            return updated
        missing = Counter(comments_in(original)) - Counter(comments_in(updated))
        lost = [comment for comment in missing.elements() if comment not in self._inserted_code]
        if not lost:
            return updated
        return updated.with_changes(
            leading_lines=[*updated.leading_lines, *map(comment_line, lost)]
        )

    def _expression(
        self, node: cst.BaseExpression, handle: ast.expr, change: ExpressionChange
    ) -> cst.BaseExpression:
        if change.first_arguments or change.rewritten_arguments or change.added_arguments:
            assert isinstance(handle, ast.Call)
            node = _with_arguments(cst.ensure_type(node, cst.Call), handle, change)
        if change.is_method_removed:
            node = self._without_method(cst.ensure_type(node, cst.Call))
        if change.replacement is not None:
            node = expressions.replaced(node, expressions.parsed(change.replacement))
        if change.merged_keys:
            pairs = ", ".join(f"{key}={value}" for key, value in change.merged_keys.items())
            node = expressions.surrounded(node, "dict(", f", {pairs})")
        for before, after in change.surroundings:
            node = expressions.surrounded(node, before, after)
        return node

    def _without_method(self, call: cst.Call) -> cst.BaseExpression:
        method = cst.ensure_type(call.func, cst.Attribute)
        receiver, gap = method.value, method.dot.whitespace_before
        if call.rpar:
            innermost, *outer = call.rpar
            innermost = innermost.with_changes(
                whitespace_before=joined_gaps(gap, innermost.whitespace_before)
            )
            lpar, rpar = [*call.lpar, *receiver.lpar], [*receiver.rpar, innermost, *outer]
            receiver, gap = receiver.with_changes(lpar=lpar, rpar=rpar), NO_GAP
        self._loose_gaps[receiver] = gap
        return receiver


def _with_arguments(call: cst.Call, handle: ast.Call, change: ExpressionChange) -> cst.Call:
    values = [*handle.args, *(keyword.value for keyword in handle.keywords)]
    as_written = sorted(values, key=lambda value: (value.lineno, value.col_offset))
    arguments = ArgumentList(call)
    for value, codes in change.rewritten_arguments.items():
        arguments.rewrite(as_written.index(value), codes)
    for code in change.first_arguments:
        arguments.prepend(code)
    for name, code in change.added_arguments.items():
        arguments.append(f"{name}={code}")
    return arguments.call()
