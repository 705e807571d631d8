"""What the user's functions change and depend on, read from their source without running them."""

import ast
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from workbench.capture.loops.reach import Reach
from workbench.capture.loops.syntax import syntax_of
from workbench.capture.reading import callee, find_all

_CHANGES_RECEIVER = re.compile(
    r"assign\w*|scatter_\w+|(set|load)_weights|update|append|extend|insert|pop\w*|remove|clear|add"
    r"|discard|setdefault|sort|reverse|fill|put|rotate|__setitem__|__setattr__"
)
_CHANGES_ARGUMENT = frozenset({"shuffle", "set_value", "copyto", "setattr", "setitem"})
_CALLED_BY_SYNTAX = ("__getitem__", "__iter__", "__next__")


def reach_of(code: Any, *methods: str) -> Reach:
    """Return what a function can reach, or an object whose `methods` are called."""
    return Reach({"self": code}, (*_CALLED_BY_SYNTAX, *methods))


def last_name(label: str) -> str:
    """Return the variable or attribute in a label of a `Reach`: `sizes` for `self.sizes[0]`."""
    return re.sub(r"\[.*?\]", "", label).rpartition(".")[2]


def nodes_in(reach: Reach) -> list[ast.AST]:
    """Return every node of the user's functions that are reached."""
    return [node for each in reach.functions for node in find_all(ast.AST, *syntax_of(each))]


def consulted(reach: Reach) -> set[str]:
    """Return the names on which the code's results can depend.

    A counter that is only raised or logged is left out.
    """
    names: set[str] = set()
    for function in reach.functions:
        roots = syntax_of(function)
        if not roots:
            return reach.names | reach.attributes
        local = {*function.__code__.co_varnames, *function.__code__.co_cellvars} - {"self"}
        for root in roots:
            names.update(_consulted_in(root, local))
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
    """Return whether a statement only prints or records, like `if n % 100 == 0: print(n)`."""
    if isinstance(node, ast.If):
        return all(_only_reports(part, local) for part in node.body + node.orelse)
    if not (isinstance(node, ast.Expr) and isinstance(node.value, ast.Call)):
        return False
    call = node.value
    if callee(call) == "print":
        return True
    # A call whose result is dropped reaches the data only by seeding, or by changing one of the
    # function's own values.
    changed = [call.func.value] if isinstance(call.func, ast.Attribute) else call.args
    changes_own_value = any(name.id in local for name in find_all(ast.Name, *changed))
    return callee(call) != "seed" and not changes_own_value


def _name_of(node: ast.AST) -> str:
    while isinstance(node, ast.Subscript):
        node = node.value
    return str(getattr(node, "attr", None) or getattr(node, "id", ""))


@dataclass
class Writes:
    """The names that some code assigns to or changes."""

    # Globals, and attributes of other objects than `self`.
    rebound: set[str] = field(default_factory=set)
    of_self: set[str] = field(default_factory=set)  # attributes of `self` that get a new value
    in_place: set[str] = field(default_factory=set)  # containers and variables that are changed
    counted: set[str] = field(default_factory=set)  # the targets of `+=` and its like

    @classmethod
    def of(cls, nodes: Iterable[ast.AST]) -> "Writes":
        writes = cls()
        for node in nodes:
            writes._note(node)
        return writes

    def _note(self, node: ast.AST) -> None:
        match node:
            case ast.Global(names) | ast.Nonlocal(names):
                self.rebound.update(names)
            case ast.AugAssign(target):
                self.counted.add(_name_of(target))
            case ast.Attribute(ast.Name("self"), name, ast.Store()):
                self.of_self.add(name)
            case ast.Attribute(_, name, ast.Store()):
                self.rebound.add(name)
            # As in `globals()["level"] = 2`.
            case ast.Subscript(ast.Call(), ast.Constant(str(name)), ast.Store() | ast.Del()):
                self.rebound.add(name)
            case ast.Subscript(target, _, ast.Store() | ast.Del()):
                self.in_place.add(_name_of(target))
            case ast.Call(_, [_, ast.Constant(str(name)), *_]) if callee(node) == "setattr":
                self.rebound.add(name)
            case ast.Call(_, [target, *_]) if callee(node) in _CHANGES_ARGUMENT:
                self.in_place.add(_name_of(target))
            case ast.Call(function) if _CHANGES_RECEIVER.fullmatch(callee(node)):
                receiver = getattr(function, "value", function)
                keys = {keyword.arg for keyword in node.keywords if keyword.arg}
                # As in `globals().update(level=2)`.
                if keys and isinstance(receiver, ast.Call):
                    self.rebound |= keys
                else:
                    self.in_place.add(_name_of(receiver))


def changed_values(writer: Reach, reader: Reach) -> dict[str, Any]:
    """Return, by their names, the values that `reader` depends on and `writer` changes."""
    writes = Writes.of(nodes_in(writer))
    needed = consulted(reader)
    shared = set(map(id, writer.values.values()))
    altered = {
        id(value)
        for label, value in writer.values.items()
        if last_name(label) in writes.in_place
        and not isinstance(value, str | bytes | int | float | None)
    }
    if "model" in writer.attributes:
        # Keras gives a callback its model only in `fit`, so what lies behind `self.model` is known
        # by name alone.
        writes.rebound |= writes.in_place - set(map(last_name, writer.values))
    found = {}
    for label, value in reader.values.items():
        name = last_name(label)
        holder = reader.values.get(label.rpartition(".")[0])
        is_rebound = name in writes.rebound or (name in writes.of_self and id(holder) in shared)
        if name in needed and (is_rebound or id(value) in altered):
            found[name] = value
    return found
