"""Decide which statements of a loop's body a measurement may run, and drop the others."""

import ast
import copy
import itertools
import re
from collections.abc import Sequence

import tensorflow as tf

from workbench.capture.loops import syntax
from workbench.capture.loops.reach import Reach, is_pure
from workbench.capture.loops.running_loop import RunningLoop
from workbench.capture.origins import definition
from workbench.capture.reading import callee

_VERBS = "save|write|dump|export|to_?file|remove|fit|evaluate|predict"
_CALL_WITH_SIDE_EFFECT = re.compile(rf"({_VERBS}).*|open|exit|quit|input")
# Such an attribute counts even where it is not called, since it may be passed on.
_ATTRIBUTE_WITH_SIDE_EFFECT = re.compile(rf"({_VERBS})(_.*)?|open|io|exit")
_IMPURE_BUT_HARMLESS = {"time", "random", "datetime"}


def is_harmless(node: ast.AST, loop: RunningLoop) -> bool:
    """Return whether the code writes no file, sends nothing, and reads no other data."""
    reach = loop.reach_of(node)
    if not all(map(is_pure, reach.packages - _IMPURE_BUT_HARMLESS)):
        return False
    if any(isinstance(part, ast.Yield | ast.YieldFrom | ast.Await) for part in ast.walk(node)):
        return False
    return not (
        reach.holds(tf.data.Dataset)
        or any(map(_CALL_WITH_SIDE_EFFECT.fullmatch, _called_names(node, reach)))
        or any(map(_ATTRIBUTE_WITH_SIDE_EFFECT.fullmatch, reach.attributes))
    )


def _called_names(node: ast.AST, reach: Reach) -> set[str]:
    """Return the names that the code calls, also within the user's functions.

    Those functions themselves do not count, whatever their names, nor do layers and metrics.
    """
    definitions = list(map(syntax.syntax_of, reach.functions))
    if not all(definitions):  # one has no source
        return reach.attributes | reach.names
    known = [label for label, value in reach.values.items() if definition(value)]
    known += reach.with_variables
    calls = syntax.calls_in(node, *itertools.chain(*definitions))
    return {callee(call) for call in calls if ast.unparse(call.func) not in known}


class Pruning:
    """Drops from a loop's body what a measurement must not run.

    A statement stays if it holds an `essential` node, or sets a variable that is needed later.
    """

    def __init__(self, loop: RunningLoop, essential: Sequence[ast.AST]) -> None:
        self._loop = loop
        self._essential = set(essential)
        self.left_out: list[int] = []  # the lines of statements that are not harmless
        self.exits: list[int] = []  # the lines of `break` and `return`

    def pruned(self, block: Sequence[ast.stmt], needed: set[str]) -> list[ast.stmt]:
        """Return the statements that stay, and add the variables that they read to `needed`."""
        kept = [self._pruned_statement(statement, needed) for statement in reversed(block)]
        return list(filter(None, reversed(kept)))

    def _pruned_statement(self, statement: ast.stmt, needed: set[str]) -> ast.stmt | None:
        if isinstance(statement, ast.Global | ast.Nonlocal):
            return None
        if isinstance(statement, ast.Break | ast.Return):
            self.exits.append(statement.lineno)
            return None
        if isinstance(statement, ast.AnnAssign) and statement.value:
            # The variable will be a global one, which takes no annotation.
            plain = ast.Assign([statement.target], statement.value)
            statement = ast.copy_location(plain, statement)

        is_essential = not self._essential.isdisjoint(ast.walk(statement))
        # An `if` is judged by its test, and the statements within it one by one.
        judged = statement.test if isinstance(statement, ast.If) else statement
        is_needed = needed.intersection(syntax.stored([statement]))
        can_run = is_essential or is_harmless(judged, self._loop)
        if can_run and isinstance(statement, ast.If):
            statement = copy.copy(statement)
            statement.body = self.pruned(statement.body, needed) or [ast.Pass()]
            statement.orelse = self.pruned(statement.orelse, needed)
            needed.update(syntax.loaded([statement.test]))
            return statement
        if can_run or is_needed:
            needed.update(syntax.read_first([statement]))
            return statement
        self.left_out.append(statement.lineno)
        return None
