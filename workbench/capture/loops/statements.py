"""The role of each statement in a loop's body: it trains, it may run beside the training, or it is left out."""

import ast
import copy
import itertools
import re
from collections.abc import Sequence

import tensorflow as tf

from workbench.capture.loops import syntax
from workbench.capture.loops.reach import Reach, holds_variables, is_pure, package_of
from workbench.capture.loops.running_loop import RunningLoop, value_in
from workbench.capture.origins import definition
from workbench.capture.reading import callee
from workbench.compat.libraries import is_a

_VERBS = "save|write|dump|export|to_?file|remove|fit|evaluate|predict"
_CALL_THAT_LEAVES_A_TRACE = re.compile(rf"({_VERBS}).*|open|exit|quit|input")
# It may be passed on, and called there.
_METHOD_THAT_LEAVES_A_TRACE = re.compile(rf"({_VERBS})(_.*)?|open|io|exit")
_ALSO_HARMLESS = frozenset({"time", "random", "datetime"})
_READS_A_VALUE = frozenset({"numpy", "item", "float", "int", "print"})


def core_calls(loop: RunningLoop) -> list[ast.Call]:
    """The calls of the user's functions that do all the learning.

    Empty if the body does a part of it itself.
    """
    own = Reach.of(loop.node.body, loop.space, following="none")
    calls = [
        part
        for statement in loop.node.body
        for part in ast.walk(statement)
        if isinstance(part, ast.Call)
    ]
    calls = [
        call
        for call in calls
        if definition(value_in(call.func, loop.space)) and not _is_a_layer(call, loop)
    ]
    calls = [call for call in calls if _updates(Reach.of([call], loop.space), loop)]
    by_own_methods = (
        all(callee(call) == "train_step" for call in calls)
        and "apply_gradients" not in own.attributes
    )
    if own.differentiates or (own.optimizes and not (calls and by_own_methods)):
        return []
    inner = {id(part) for call in calls for part in ast.walk(call) if part is not call}
    return sorted(
        (call for call in calls if id(call) not in inner),
        key=lambda call: (call.lineno, call.col_offset),
    )


def _is_a_layer(call: ast.Call, loop: RunningLoop) -> bool:
    return is_a(value_in(call.func, loop.space), "layers.Layer")


def _updates(reach: Reach, loop: RunningLoop) -> bool:
    return reach.learns or (reach.assigns and not loop.reach.learns)


def core_span(loop: RunningLoop) -> list[ast.stmt]:
    """The statements from the first gradient to the last update, and the computing around them."""
    body, reaches = (
        loop.node.body,
        [Reach.of([statement], loop.space) for statement in loop.node.body],
    )
    learning = [at for at, reach in enumerate(reaches) if reach.differentiates or reach.optimizes]
    assigning = [at for at, statement in enumerate(body) if _assigns(statement, reaches[at])]
    first = min(learning or assigning or [0])
    last = max([*learning, *assigning] or [len(body) - 1])
    carried = set(syntax.read_first(body, syntax.stored([loop.batch]))) & set(syntax.stored(body))
    # What each epoch makes anew would have the graph traced anew.
    carried |= set(syntax.stored(syntax.loops_among(loop.places)[:1])) - set(
        syntax.stored([loop.node])
    )
    varying = carried | set(syntax.stored([loop.number] if loop.number else []))
    while first and _only_computes(body[first - 1], loop, varying):
        first -= 1
    while last + 1 < len(body) and _only_computes(body[last + 1], loop, varying):
        last += 1
    return body[first : last + 1]


def _assigns(statement: ast.stmt, reach: Reach) -> bool:
    """But not as a counter does."""
    calls = [part for part in ast.walk(statement) if isinstance(part, ast.Call)]
    counts = all(
        callee(call) == "assign_add" and isinstance(call.args[0], ast.Constant)
        for call in calls
        if call.args
    )
    return not counts and (
        reach.assigns or any(callee(call).startswith("assign") for call in calls)
    )


def _only_computes(statement: ast.stmt, loop: RunningLoop, varying: set[str]) -> bool:
    """Whether a graph would do the same: it calls only TensorFlow and Keras, and sets only its own variables."""
    if not isinstance(statement, ast.Assign | ast.Expr) or varying & {
        *syntax.loaded([statement]),
        *syntax.stored([statement]),
    }:
        return False
    if any(
        isinstance(getattr(part, "ctx", None), ast.Store)
        and not isinstance(part, ast.Name | ast.Tuple)
        for part in ast.walk(statement)
    ):
        return False
    for call in (part for part in ast.walk(statement) if isinstance(part, ast.Call)):
        function = value_in(call.func, loop.space)
        owner = getattr(function, "__self__", function)
        is_tensorflows = owner is not None and (
            holds_variables(owner) or package_of(owner) in {"tensorflow", "keras", "tf_keras"}
        )
        if (
            not is_tensorflows
            or callee(call) in _READS_A_VALUE
            or "summary" in ast.unparse(call.func)
        ):
            return False
    return is_harmless(statement, loop)


def is_harmless(node: ast.AST, loop: RunningLoop) -> bool:
    """Whether it writes no file, sends nothing, and reads no other data."""
    reach = Reach.of([node], loop.space)
    is_foreign = any(
        not is_pure(package) and package not in _ALSO_HARMLESS for package in reach.packages
    )
    if is_foreign or any(
        isinstance(part, ast.Yield | ast.YieldFrom | ast.Await) for part in ast.walk(node)
    ):
        return False
    reads_data = any(isinstance(value, tf.data.Dataset) for value in reach.values.values())
    calls_out = any(map(_CALL_THAT_LEAVES_A_TRACE.fullmatch, _called_names(node, reach)))
    return not (
        reads_data or calls_out or any(map(_METHOD_THAT_LEAVES_A_TRACE.fullmatch, reach.attributes))
    )


def _called_names(node: ast.AST, reach: Reach) -> set[str]:
    """Return what it calls, less the metrics, layers and functions of the user's, whose own code is in `reach`."""
    definitions = [syntax.syntax_of(function) for function in reach.functions]
    if not all(definitions):  # one has no source
        return reach.attributes | reach.names
    roots = [node, *itertools.chain(*definitions)]
    calls = [part for root in roots for part in ast.walk(root) if isinstance(part, ast.Call)]
    known = {
        label
        for label, value in reach.values.items()
        if definition(value) or holds_variables(value)
    }
    return {callee(call) for call in calls if ast.unparse(call.func) not in known}


def value_read_at(statements: Sequence[ast.stmt]) -> int | None:
    """The first line that reads a tensor's value in every step."""
    plain = (
        part
        for statement in statements
        if not isinstance(statement, ast.If)
        for part in ast.walk(statement)
    )
    return next(
        (
            part.lineno
            for part in plain
            if isinstance(part, ast.Call) and callee(part) in {"numpy", "float"}
        ),
        None,
    )


class Pruning:
    """A loop's body without what a burst must not run.

    The statements that hold an essential node stay.
    """

    def __init__(self, loop: RunningLoop, essential: Sequence[ast.AST]) -> None:
        self._loop, self._essential = loop, {id(node) for node in essential}
        self.left_out: list[int] = []  # their lines
        self.leaves_at: list[int] = []

    def of(self, block: Sequence[ast.stmt], needed: set[str]) -> list[ast.stmt]:
        """From the end back, since a statement also stays if a later one needs what it sets."""
        kept = [new for statement in reversed(block) if (new := self._statement(statement, needed))]
        return kept[::-1]

    def _statement(self, statement: ast.stmt, needed: set[str]) -> ast.stmt | None:
        if isinstance(statement, ast.Global | ast.Nonlocal):
            return None
        if isinstance(statement, ast.Break | ast.Return):
            self.leaves_at.append(statement.lineno)
            return None
        # A global variable takes no annotation.
        if isinstance(statement, ast.AnnAssign) and statement.value:
            statement = ast.copy_location(
                ast.Assign([statement.target], statement.value), statement
            )
        is_essential = any(id(part) in self._essential for part in ast.walk(statement))
        if isinstance(statement, ast.If) and (
            is_essential or is_harmless(statement.test, self._loop)
        ):
            statement = copy.copy(statement)
            statement.body, statement.orelse = (
                self.of(statement.body, needed) or [ast.Pass()],
                self.of(statement.orelse, needed),
            )
            needed.update(syntax.loaded([statement.test]))
            return statement
        if (
            is_essential
            or needed & set(syntax.stored([statement]))
            or is_harmless(statement, self._loop)
        ):
            needed.update(syntax.read_first([statement]))
            return statement
        self.left_out.append(statement.lineno)
        return None
