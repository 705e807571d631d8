"""`Scopes`: which block and function a node stands in, and where its names are bound."""

import ast
from collections import defaultdict
from collections.abc import Iterator

from workbench.capture.loops.syntax import (
    DEFINITIONS,
    FUNCTIONS,
    INLINE_SCOPES,
    Place,
    blocks_of,
)


class Scopes:
    """A scope is a module, class, function, lambda or comprehension.

    A binding is a node that gives a name its value: a target, a parameter, a `def` or an import.
    """

    def __init__(self, tree: ast.Module) -> None:
        self._tree = tree
        self.parents = {
            child: node for node in ast.walk(tree) for child in ast.iter_child_nodes(node)
        }
        # The scope that a `global` or `nonlocal` moves a name of another scope to.
        moved: dict[tuple[ast.AST, str], ast.AST] = {}
        for node in self.parents:
            if isinstance(node, ast.Global | ast.Nonlocal):
                scope = self.scope_of(node)
                for name in node.names:
                    is_global = isinstance(node, ast.Global)
                    moved[scope, name] = tree if is_global else self.scope_of(scope)
        self._bindings: defaultdict[tuple[ast.AST, str], list[ast.AST]] = defaultdict(list)
        for node in self.parents:
            if name := bound_name(node):
                scope = self.scope_of(node)
                self._bindings[moved.get((scope, name), scope), name].append(node)

    def ancestors(self, node: ast.AST) -> Iterator[ast.AST]:
        while node in self.parents:
            node = self.parents[node]
            yield node

    def scope_of(self, node: ast.AST) -> ast.AST:
        """Return the scope in which the node's names are looked up first."""
        is_parameter = isinstance(node, ast.arg)
        child = node
        for parent in self.ancestors(node):
            if isinstance(parent, INLINE_SCOPES):
                return parent
            # The decorators, defaults and base classes of a definition are outside its scope.
            if isinstance(parent, DEFINITIONS) and (is_parameter or child in parent.body):
                return parent
            child = parent
        return self._tree

    def bound_in(self, scope: ast.AST, name: str) -> list[ast.AST]:
        return self._bindings.get((scope, name), [])

    def bindings(self, name: str, seen_from: ast.AST) -> list[ast.AST]:
        """Return the bindings of the variable that `name` means at a node."""
        scope = self.scope_of(seen_from)
        while scope is not self._tree and not self.bound_in(scope, name):
            scope = self.scope_of(scope)
            while isinstance(scope, ast.ClassDef):  # its methods do not see its names
                scope = self.scope_of(scope)
        return self.bound_in(scope, name)

    def all_bindings(self, name: str) -> list[ast.AST]:
        """Return the bindings of this name in any scope."""
        return [node for node in self.parents if bound_name(node) == name]

    def places(self, node: ast.AST) -> list[Place]:
        """Return the statements that are or hold the node, each with its block, outermost first."""
        statements = [each for each in (node, *self.ancestors(node)) if isinstance(each, ast.stmt)]
        return [
            Place(statement, block)
            for statement in reversed(statements)
            for block in blocks_of(self.parents[statement])
            if statement in block
        ]

    def statement_of(self, node: ast.AST) -> ast.stmt:
        return self.places(node)[-1].statement

    def always_runs(self, node: ast.AST) -> bool:
        """Return whether the node runs whenever its function or module does."""
        scope = self.scope_of(node)
        for outer in self.ancestors(self.statement_of(node)):
            if outer is scope:
                break
            if not (isinstance(outer, ast.With) or _is_main_guard(outer)):
                return False
        return True


def _is_main_guard(node: ast.AST) -> bool:
    return isinstance(node, ast.If) and ast.unparse(node.test) == "__name__ == '__main__'"


def bound_name(node: ast.AST) -> str:
    """Return the name that a node binds, or ""."""
    if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
        return node.id
    if isinstance(node, ast.alias):
        return node.asname or node.name.partition(".")[0]
    if isinstance(node, ast.arg):
        return node.arg
    if isinstance(node, (*DEFINITIONS, ast.ExceptHandler)):
        return node.name or ""
    return ""


def run_at_once(node: ast.AST) -> Iterator[ast.AST]:
    """Yield the node and those within it, without the bodies of the functions that it defines."""
    waiting = [node]
    while waiting:
        node = waiting.pop()
        yield node
        children = list(ast.iter_child_nodes(node))
        if isinstance(node, FUNCTIONS):
            children = [child for child in children if child not in node.body]
        elif isinstance(node, ast.Lambda):
            children = [node.args]
        waiting += reversed(children)
