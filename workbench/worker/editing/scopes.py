"""`Scopes`: which block and function a node stands in, and where its names are bound."""

import ast
from collections import defaultdict
from collections.abc import Iterator

from workbench.capture.loops.syntax import Place, blocks_of

FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
INLINE_SCOPES = (ast.Lambda, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)


class Scopes:
    def __init__(self, tree: ast.Module) -> None:
        self._tree = tree
        self.parents = {
            child: node for node in ast.walk(tree) for child in ast.iter_child_nodes(node)
        }
        self._bindings: defaultdict[tuple[ast.AST, str], list[ast.AST]] = defaultdict(list)
        declared = {
            (self.scope_of(node), name): node
            for node in self.parents
            if isinstance(node, ast.Global | ast.Nonlocal)
            for name in node.names
        }
        for node in self.parents:
            if name := bound_name(node):
                scope = self.scope_of(node)
                if declaration := declared.get((scope, name)):
                    scope = tree if isinstance(declaration, ast.Global) else self.scope_of(scope)
                self._bindings[scope, name].append(node)

    def ancestors(self, node: ast.AST) -> Iterator[ast.AST]:
        while node in self.parents:
            node = self.parents[node]
            yield node

    def scope_of(self, node: ast.AST) -> ast.AST:
        """Return the module, class, function or comprehension in which the node's names are looked up first."""
        child = node
        for parent in self.ancestors(node):
            if isinstance(parent, INLINE_SCOPES):
                return parent
            if isinstance(parent, (*FUNCTIONS, ast.ClassDef)) and (
                isinstance(node, ast.arg) or child in parent.body
            ):
                return parent
            child = parent
        return self._tree

    def bound_in(self, scope: ast.AST, name: str) -> list[ast.AST]:
        return self._bindings.get((scope, name), [])

    def bindings(self, name: str, seen_from: ast.AST) -> list[ast.AST]:
        """Return the nodes that bind the variable which `name` means at that node."""
        scope = self.scope_of(seen_from)
        while scope is not self._tree and not self.bound_in(scope, name):
            scope = self.scope_of(scope)
            while isinstance(scope, ast.ClassDef):  # its methods do not see its names
                scope = self.scope_of(scope)
        return self.bound_in(scope, name)

    def all_bindings(self, name: str) -> list[ast.AST]:
        return [
            node for (_, bound), nodes in self._bindings.items() if bound == name for node in nodes
        ]

    def places(self, node: ast.AST) -> list[Place]:
        """Return the statements that are or hold the node, each with its block, outermost first."""
        found = []
        for statement in (node, *self.ancestors(node)):
            if isinstance(statement, ast.stmt):
                block = next(
                    block for block in blocks_of(self.parents[statement]) if statement in block
                )
                found.append(Place(statement, block))
        return found[::-1]

    def statement_of(self, node: ast.AST) -> ast.stmt:
        return self.places(node)[-1].statement

    def always_runs(self, node: ast.AST) -> bool:
        """Whether the node runs whenever its function or module does."""
        scope = self.scope_of(node)
        for outer in self.ancestors(self.statement_of(node)):
            if outer is scope:
                break
            if not (isinstance(outer, ast.With) or is_main_guard(outer)):
                return False
        return True


def is_main_guard(node: ast.AST) -> bool:
    return isinstance(node, ast.If) and ast.unparse(node.test) == "__name__ == '__main__'"


def bound_name(node: ast.AST) -> str | None:
    if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
        return node.id
    if isinstance(node, ast.alias):
        return node.asname or node.name.partition(".")[0]
    if isinstance(node, ast.arg):
        return node.arg
    if isinstance(node, (*FUNCTIONS, ast.ClassDef, ast.ExceptHandler)):
        return node.name
    return None


def earlier(place: Place) -> list[ast.stmt]:
    return place.block[: place.block.index(place.statement)]


def run_at_once(statement: ast.AST) -> Iterator[ast.AST]:
    """Yield the nodes of a statement, without the bodies of the functions that it defines."""
    waiting = [statement]
    while waiting:
        node = waiting.pop()
        yield node
        children = list(ast.iter_child_nodes(node))
        if isinstance(node, FUNCTIONS):
            children = [child for child in children if child not in node.body]
        elif isinstance(node, ast.Lambda):
            children = [node.args]
        waiting += reversed(children)
