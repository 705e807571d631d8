"""Calls of `print` in the midst of a step. A graph would run them once, so they follow it."""

import ast
import copy
from collections.abc import Iterator

from workbench.capture.loops import syntax
from workbench.capture.loops.running_loop import RunningLoop
from workbench.capture.loops.statements import is_harmless
from workbench.capture.loops.syntax import loaded, stored
from workbench.capture.reading import find_all


def movable_prints(loop: RunningLoop, span: list[ast.stmt]) -> list[ast.stmt]:
    """Return the statements that print the same after the span as where they are."""
    statements = list(_always_run(span))
    # What a tape's block computes is a tensor, as each result of a graph is.
    tensors = stored(part for each in span if isinstance(each, ast.With) for part in each.body)
    found = []
    for index, statement in enumerate(statements):
        if not (_only_prints(statement) and _has_lines_of_its_own(statement, statements)):
            continue
        read = set(loaded([statement]))
        is_settled = read.isdisjoint(stored(statements[index + 1 :]))
        is_returned = read.intersection(stored(span)) <= set(tensors)
        reads_weights = loop.reach_of(statement).with_variables  # which the step then changes
        if is_settled and is_returned and not reads_weights and is_harmless(statement, loop):
            found.append(statement)
    # If one must stay there is no graph, and the others may as well keep their places.
    return found if len(found) == sum(map(_only_prints, statements)) else []


def without(block: list[ast.stmt], prints: list[ast.stmt]) -> list[ast.stmt]:
    kept = []
    for statement in block:
        if isinstance(statement, ast.With) and prints:
            statement = copy.copy(statement)
            statement.body = without(statement.body, prints)
        if statement not in prints:
            kept.append(statement)
    return kept


def _always_run(block: list[ast.stmt]) -> Iterator[ast.stmt]:
    for statement in block:
        if isinstance(statement, ast.With) and not all(map(_only_prints, statement.body)):
            yield from _always_run(statement.body)
        else:
            yield statement


def _only_prints(statement: ast.stmt) -> bool:
    if find_all(ast.NamedExpr, statement):
        return False
    match statement:
        case ast.Expr(ast.Call(ast.Name("print"))):
            return True
        case ast.If(_, body, []):
            return all(map(_only_prints, body))
    return False


def _has_lines_of_its_own(statement: ast.stmt, statements: list[ast.stmt]) -> bool:
    """Tell whether its lines can be cut out, and indented anew."""
    texts = find_all(ast.Constant, statement) + find_all(ast.JoinedStr, statement)
    if any(text.lineno != text.end_lineno for text in texts):
        return False
    lines = {statement.lineno, statement.end_lineno}
    others = (each for each in statements if each is not statement)
    return not any(lines & {syntax.start_of(each)[0], each.end_lineno} for each in others)
