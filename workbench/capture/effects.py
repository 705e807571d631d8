"""What the user's functions change and what they depend on, read from their source without running them."""

import ast
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from workbench.capture.loops.reach import Reach
from workbench.capture.loops.syntax import syntax_of
from workbench.capture.reading import callee

_CHANGES_RECEIVER = re.compile(
    r"assign\w*|scatter_\w+|(set|load)_weights|update|append|extend|insert|pop\w*|remove|clear|add|discard|setdefault"
    r"|sort|reverse|fill|put|rotate|__setitem__|__setattr__"
)
_CHANGES_ARGUMENT = frozenset({"shuffle", "set_value", "copyto", "setattr", "setitem"})
_CALLED_BY_SYNTAX = ("__getitem__", "__iter__", "__next__")


def reach_of(code: Any, *methods: str) -> Reach:
    """Return what a function can reach, or an object whose `methods` are called."""
    return Reach({"self": code}, (*_CALLED_BY_SYNTAX, *methods))


def last_name(label: str) -> str:
    """Return the variable or attribute that holds a value of a `Reach`: `sizes` for `self.sizes[0]`."""
    return re.sub(r"\[.*?\]", "", label).rpartition(".")[2]


def nodes_in(reach: Reach) -> list[ast.AST]:
    """Return every node of the user's functions that are reached."""
    return [
        node
        for function in reach.functions
        for root in syntax_of(function)
        for node in ast.walk(root)
    ]


def consulted(reach: Reach) -> set[str]:
    """Return the names on which the code's results can depend.

    A counter that is only raised or logged is left out.
    """
    names: set[str] = set()
    for function in reach.functions:
        if not (roots := syntax_of(function)):
            return reach.names | reach.attributes
        local = {*function.__code__.co_varnames, *function.__code__.co_cellvars} - {"self"}
        names.update(name for root in roots for name in _consulted_in(root, local))
    return names


def _consulted_in(node: ast.AST, local: set[str]) -> Iterator[str]:
    if _only_reports(node, local):
        return
    if isinstance(node, ast.AugAssign):
        yield from _consulted_in(node.value, local)
        return
    if isinstance(node, ast.Name | ast.Attribute) and isinstance(node.ctx, ast.Load):
        yield _name_of(node)
    for child in ast.iter_child_nodes(node):
        yield from _consulted_in(child, local)


def _only_reports(node: ast.AST, local: set[str]) -> bool:
    """Whether a statement only prints or records, as `if count % 100 == 0: print(count)` does."""
    if isinstance(node, ast.If):
        return all(_only_reports(part, local) for part in [*node.body, *node.orelse])
    if not (isinstance(node, ast.Expr) and isinstance(node.value, ast.Call)):
        return False
    # A call whose result is dropped reaches the data only by changing one of the function's own
    # values.
    call = node.value
    changed = [call.func.value] if isinstance(call.func, ast.Attribute) else call.args
    roots = (part for each in changed for part in ast.walk(each) if isinstance(part, ast.Name))
    return callee(call) == "print" or (
        callee(call) != "seed" and not any(root.id in local for root in roots)
    )


def _name_of(node: ast.AST) -> str:
    while isinstance(node, ast.Subscript):
        node = node.value
    return str(getattr(node, "attr", None) or getattr(node, "id", ""))


@dataclass
class Writes:
    # Globals, and attributes of other objects than `self`.
    rebound: set[str] = field(default_factory=set)
    of_self: set[str] = field(default_factory=set)  # attributes of `self` that get a new value
    # The names of containers and variables that are changed.
    in_place: set[str] = field(default_factory=set)
    counted: set[str] = field(default_factory=set)  # the targets of `+=` and its like

    @classmethod
    def of(cls, nodes: Iterable[ast.AST]) -> "Writes":
        writes = cls()
        for node in nodes:
            writes._note(node)
        return writes

    def _note(self, node: ast.AST) -> None:
        if isinstance(node, ast.Global | ast.Nonlocal):
            self.rebound.update(node.names)
        elif isinstance(node, ast.AugAssign):
            self.counted.add(_name_of(node.target))
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            (self.of_self if ast.unparse(node.value) == "self" else self.rebound).add(node.attr)
        elif isinstance(node, ast.Subscript) and not isinstance(node.ctx, ast.Load):
            self._note_in_place(node.value, [node.slice])
        elif isinstance(node, ast.Call) and callee(node) in _CHANGES_ARGUMENT and node.args:
            self._note_in_place(
                node.args[0], node.args[1:2] if callee(node) == "setattr" else [], is_namespace=True
            )
        elif isinstance(node, ast.Call) and _CHANGES_RECEIVER.fullmatch(callee(node)):
            receiver = getattr(node.func, "value", node.func)
            self._note_in_place(receiver, [ast.Constant(keyword.arg) for keyword in node.keywords])

    def _note_in_place(
        self, target: ast.expr, keys: list[ast.expr], is_namespace: bool = False
    ) -> None:
        named = {
            key.value
            for key in keys
            if isinstance(key, ast.Constant) and isinstance(key.value, str)
        }
        # As in `globals()["level"] = 2`.
        if named and (is_namespace or isinstance(target, ast.Call)):
            self.rebound |= named
        else:
            self.in_place.add(_name_of(target))


def changed_values(writer: Reach, reader: Reach) -> dict[str, Any]:
    """Return, by their names, the values that the code of `reader` depends on and the code of `writer` changes."""
    writes, needed = Writes.of(nodes_in(writer)), consulted(reader)
    shared = set(map(id, writer.values.values()))
    altered = {
        id(value) for label, value in writer.values.items() if last_name(label) in writes.in_place
    }
    # Keras gives a callback its model only in `fit`, so what lies behind `self.model` is known by
    # name alone.
    behind_model = (
        writes.in_place - set(map(last_name, writer.values))
        if "model" in writer.attributes
        else set()
    )
    found = {}
    for label, value in reader.values.items():
        name, holder = last_name(label), reader.values.get(label.rpartition(".")[0])
        is_rebound = name in writes.rebound or (name in writes.of_self and id(holder) in shared)
        is_altered = id(value) in altered and not isinstance(
            value, str | bytes | int | float | None
        )
        if name in needed and (is_rebound or is_altered or name in behind_model):
            found[name] = value
    return found
