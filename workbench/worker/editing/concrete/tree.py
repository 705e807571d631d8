"""`ConcreteTree`: LibCST's tree of a source, and its code after edits."""

import ast
import contextlib
import sys
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

import libcst as cst
from libcst.metadata import CodePosition, MetadataWrapper, PositionProvider

from workbench.capture.loops.syntax import start_of
from workbench.capture.reading import end_of, find_all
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


@contextlib.contextmanager
def _deep_recursion() -> Iterator[None]:
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(max(limit, _DEPTH))
    try:
        yield
    finally:
        sys.setrecursionlimit(limit)


class _Located(NamedTuple):
    start: Position
    end: Position
    node: cst.BaseExpression


class ConcreteTree:
    """Edits name the nodes of Python's tree. LibCST's are matched to those by their positions."""

    @_deep_recursion()
    def __init__(self, name: str, text: str, tree: ast.Module) -> None:
        try:
            self.module = cst.parse_module(text)
        except cst.ParserSyntaxError as error:
            raise WorkloadError(
                f"LibCST cannot read line {error.editor_line} of {name}, so it cannot be"
                " edited. Update libcst."
            ) from error
        # A node may end beyond the last line.
        lines = [*self.module.code.encode().splitlines(), b"", b""]

        def in_bytes(position: CodePosition) -> Position:
            before = lines[position.line - 1].decode()[: position.column]
            return position.line, len(before.encode())

        by_start = {start_of(node): node for node in find_all(ast.stmt, tree)}
        self.statements: dict[cst.CSTNode, ast.stmt] = {}
        self._expressions: list[_Located] = []
        ranges = MetadataWrapper(self.module, unsafe_skip_copy=True).resolve(PositionProvider)
        for node, span in ranges.items():
            if isinstance(node, cst.BaseExpression):
                self._expressions.append(_Located(in_bytes(span.start), in_bytes(span.end), node))
            elif isinstance(node, cst.BaseSmallStatement | cst.BaseCompoundStatement):
                self.statements[node] = by_start[in_bytes(span.start)]
        self._expressions.sort(key=lambda located: located.start)

    def expression(self, node: ast.expr) -> cst.BaseExpression:
        """Return LibCST's node for one of Python's.

        That is the widest within its span, since only Python counts a tuple's brackets as its own.
        """
        start = start_of(node)
        end = end_of(node)
        within = [each for each in self._expressions if start <= each.start and each.end <= end]
        return max(within, key=lambda located: located.end).node

    @_deep_recursion()
    def code(self, changes: Changes) -> str:
        return self.module.visit(_Editing(self, changes)).code

    @_deep_recursion()
    def code_of(self, node: ast.expr | ast.stmt, changes: Changes) -> str:
        """Return an expression or a simple statement, with the edits within it."""
        editing = _Editing(self, changes)
        if isinstance(node, ast.expr):
            edited: Any = self.expression(node).visit(editing)
            return expressions.code_of(edited)
        small = next(small for small, statement in self.statements.items() if statement is node)
        edited = small.visit(editing)
        return self.module.code_for_node(edited.with_changes(semicolon=cst.MaybeSentinel.DEFAULT))

    def code_of_method(self, node: ast.Call) -> str:
        call: Any = self.expression(node)
        return f".{expressions.code_of(call.with_changes(func=call.func.attr))}"


class _Editing(cst.CSTTransformer):
    """Edits each node after those within it."""

    def __init__(self, tree: ConcreteTree, changes: Changes) -> None:
        super().__init__()
        self._changes = changes
        self._to_edit = {tree.expression(node): node for node in changes.expressions}
        new_code = []
        for change in changes.statements.values():
            new_code += [insertion.code for insertion in change.before + change.after]
        for expression_change in changes.expressions.values():
            new_code += [after for _, after in expression_change.surroundings]
        self._new_code = "\n".join(new_code)  # a comment in it has moved, and is not lost
        self._blocks = Blocks(
            changes.statements, tree.statements, tree.module.default_newline, self._new_code
        )
        # The gap that stood before the dot of each removed method, by the method's receiver.
        self._loose_gaps: dict[cst.CSTNode, Gap] = {}
        # A node has an edited expression within it if the count has risen since its visit began.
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
        if original_node in self._to_edit:
            self._edits_so_far += 1
            return self._expression(node, self._to_edit[original_node])
        if isinstance(node, cst.Module | cst.IndentedBlock):
            return node.with_changes(body=self._blocks.edited(original_node.body, node.body))
        if isinstance(node, cst.SimpleStatementSuite):
            return self._suite(original_node, node)
        # An `elif` that gets statements before it becomes an `if` within an `else`.
        if isinstance(node, cst.If) and self._blocks.is_edited([original_node.orelse]):
            body = self._blocks.edited([original_node.orelse], [node.orelse])
            node = node.with_changes(orelse=cst.Else(cst.IndentedBlock(body)))
        if isinstance(node, cst.BaseStatement):
            return self._with_lost_comments(original_node, node)
        return node

    def _suite(
        self, original: cst.SimpleStatementSuite, updated: cst.SimpleStatementSuite
    ) -> cst.BaseSuite:
        """Return the statements on the line of `if x:`, as a block if they need more lines."""
        line = cst.SimpleStatementLine(
            updated.body, trailing_whitespace=updated.trailing_whitespace
        )
        commented = self._with_lost_comments(original, line)
        if commented is line and not self._blocks.is_edited(original.body):
            return updated
        original_line = cst.SimpleStatementLine(original.body)
        return cst.IndentedBlock(self._blocks.edited([original_line], [commented]))

    def _with_lost_comments(self, original: cst.CSTNode, updated: Any) -> Any:
        """Return the statement below the comments that were within its replaced expressions."""
        if self._edits_before[original] == self._edits_so_far:
            return updated
        missing = Counter(comments_in(original)) - Counter(comments_in(updated))
        lost = [comment_line(text) for text in missing.elements() if text not in self._new_code]
        if not lost:
            return updated
        return updated.with_changes(leading_lines=[*updated.leading_lines, *lost])

    def _expression(self, node: Any, in_python: Any) -> Any:
        change = self._changes.expressions[in_python]
        if change.first_arguments or change.rewritten_arguments or change.added_arguments:
            node = _with_arguments(node, in_python, change)
        if change.is_method_removed:
            node = self._without_method(node)
        if change.replacement is not None:
            node = expressions.replaced(node, cst.parse_expression(change.replacement))
        if change.merged_keys:
            pairs = ", ".join(f"{key}={value}" for key, value in change.merged_keys.items())
            node = expressions.surrounded(node, "dict(", f", {pairs})")
        for before, after in change.surroundings:
            node = expressions.surrounded(node, before, after)
        return node

    def _without_method(self, call: cst.Call) -> cst.BaseExpression:
        """Return the receiver of a call, within any brackets that the call had."""
        method = cst.ensure_type(call.func, cst.Attribute)
        receiver = method.value
        gap = method.dot.whitespace_before
        if call.rpar:
            closing, *outer = call.rpar
            gap = joined_gaps(gap, closing.whitespace_before)
            receiver = receiver.with_changes(
                lpar=[*call.lpar, *receiver.lpar],
                rpar=[*receiver.rpar, closing.with_changes(whitespace_before=gap), *outer],
            )
            gap = NO_GAP
        self._loose_gaps[receiver] = gap
        return receiver


def _with_arguments(call: cst.Call, in_python: ast.Call, change: ExpressionChange) -> cst.Call:
    # Python's tree has the keywords apart, even one that stands before a `*`.
    values = in_python.args + [keyword.value for keyword in in_python.keywords]
    as_written = sorted(values, key=start_of)
    arguments = ArgumentList(call)
    for value, codes in change.rewritten_arguments.items():
        arguments.rewrite(as_written.index(value), codes)
    for code in change.first_arguments:
        arguments.prepend(code)
    for name, code in change.added_arguments.items():
        arguments.append(f"{name}={code}")
    return arguments.call()
