"""Find the expressions by which a step picks its batch from arrays, such as `x[at : at + 32]`.

A graph must get their values as arguments. It would be traced anew for each index, and would keep
one draw of NumPy's.
"""

import ast
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from workbench.capture.loops import syntax
from workbench.capture.loops.reach import package_of
from workbench.capture.loops.running_loop import RunningLoop, value_in
from workbench.capture.loops.syntax import calls_in, is_call_of, loaded, stored
from workbench.capture.reading import callee, find_all

# What is within these may run several times, or never.
_UNCERTAIN = (
    *syntax.INLINE_SCOPES,
    *syntax.DEFINITIONS,
    ast.If,
    ast.IfExp,
    ast.BoolOp,
    ast.For,
    ast.While,
    ast.Try,
    ast.Match,
)
_GATHERS = ("gather", "take")
# These take arrays that a graph does not have.
_CONVERSIONS = {"constant", "convert_to_tensor", "to_categorical"}


def is_array(value: Any) -> bool:
    """Return whether it is an array, a table or a tensor with rows, or a container of such."""
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return bool(value) and is_array(value[0])
    if isinstance(value, np.ndarray | tf.Tensor):
        return len(value.shape) > 0
    return package_of(value) == "pandas"


def has_selection(*trees: ast.AST) -> bool:
    """Return whether the code takes a part of anything."""
    gathers = [call for call in calls_in(*trees) if callee(call) in _GATHERS]
    return bool(gathers or find_all(ast.Subscript, *trees))


def find_selections(loop: RunningLoop, span: Sequence[ast.stmt]) -> dict[ast.expr, str]:
    """Return the selections that can be made ahead of these statements, each with a new name."""
    taken = {node.id for node in find_all(ast.Name, syntax.tree_of(loop.file))}
    by_code: dict[object, str] = {}
    names = {}
    finder = _Finder(loop, span)
    for node in sorted(finder.within(*span), key=syntax.start_of):
        # Two draws differ, though their code is the same.
        key = node if any(map(finder.draws, calls_in(node))) else ast.unparse(node)
        if key not in by_code:
            by_code[key] = _unused(_stem(node, loop), taken)
            taken.add(by_code[key])
        names[node] = by_code[key]
    return names


def _stem(node: ast.expr, loop: RunningLoop) -> str:
    for part in sorted(find_all(ast.expr, node), key=syntax.start_of):
        if not isinstance(part, ast.Name | ast.Attribute):
            continue
        name = syntax.last_name(part)
        if is_array(value_in(part, loop.space)) and name not in {"iloc", "loc", "values"}:
            return f"{name}_batch"
    return "drawn"


def _unused(stem: str, taken: set[str]) -> str:
    name = stem
    number = 1
    while name in taken:
        number += 1
        name = f"{stem}_{number}"
    return name


class _Finder:
    def __init__(self, loop: RunningLoop, span: Sequence[ast.stmt]) -> None:
        self._loop = loop
        self._varying = {*stored(loop.own_loops[:1]), *loop.locals}
        # A tape follows a tensor that it watches only through what is computed within its block.
        watched = [call for call in calls_in(*span) if callee(call) == "watch"]
        self._unready = {*stored(span), *loaded(watched)}

    def within(self, *nodes: ast.AST) -> Iterator[ast.expr]:
        """Yield the outermost selections."""
        for node in nodes:
            if isinstance(node, ast.Expr):  # it is there for its effect
                yield from self.within(*ast.iter_child_nodes(node.value))
            elif isinstance(node, ast.expr) and self._selects(node) and self._is_ready(node):
                yield node
            elif not isinstance(node, _UNCERTAIN):
                yield from self.within(*ast.iter_child_nodes(node))

    def draws(self, call: ast.Call) -> bool:
        owner = getattr(self._loop.called_by(call), "__self__", None)
        return isinstance(owner, np.random.RandomState | np.random.Generator)

    def _is_ready(self, node: ast.expr) -> bool:
        is_computed_there = self._unready.intersection(loaded([node]))
        return not (is_computed_there or self._loop.reach_of(node).with_variables)

    def _selects(self, node: ast.expr) -> bool:
        """Return whether it picks rows or draws, or is NumPy's work on the result of that."""
        match node:
            case ast.Subscript(whole, index, ast.Load()):
                return self._picks(whole, index) or self._selects(whole)
            case ast.Attribute(whole, "values" | "T"):
                return self._selects(whole)
            case ast.BinOp(left, _, right):
                return self._selects(left) or self._selects(right)
            case ast.Call(_, [whole, index, *_]) if is_call_of(node, *_GATHERS):
                return self._picks(whole, index)
            case ast.Call(ast.Attribute(whole)) if self._selects(whole):
                return True
            case ast.Call(function, arguments):
                is_numpy = package_of(value_in(function, self._loop.space)) == "numpy"
                converts = is_numpy or callee(node) in _CONVERSIONS
                return self.draws(node) or (converts and any(map(self._is_rows, arguments)))
        return False

    def _is_rows(self, node: ast.expr) -> bool:
        if isinstance(node, ast.Name):
            return node.id in self._varying and is_array(self._loop.space.get(node.id))
        return self._selects(node)

    def _picks(self, whole: ast.expr, index: ast.expr) -> bool:
        is_drawn = any(map(self.draws, calls_in(index)))
        varies = is_drawn or self._varying.intersection(loaded([index]))
        return bool(varies) and is_array(value_in(whole, self._loop.space))
