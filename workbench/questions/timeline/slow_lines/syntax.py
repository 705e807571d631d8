"""`Code`: a file or a cell, and the searches of its syntax tree that the causes share."""

import ast
from collections.abc import Collection, Iterable, Iterator

Loop = ast.For | ast.While
Comprehension = ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp
Function = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda

# For a cell whose imports are not known.
_USUAL_IMPORTS = {"np": "numpy", "pd": "pandas", "tf": "tensorflow"}


class Code:
    def __init__(self, text: str, earlier: Iterable[str]) -> None:
        self.text = text
        self.tree = ast.parse(text)
        self.trees = [*map(ast.parse, earlier), self.tree]
        self.nodes = [node for tree in self.trees for node in ast.walk(tree)]
        self.parents = {child: node for node in self.nodes for child in ast.iter_child_nodes(node)}
        self._imports = _USUAL_IMPORTS | dict(_imported(self.nodes))

    def full_name(self, node: ast.expr) -> str:
        """Return `numpy.append` for `np.append`, and "" for what is no dotted name."""
        if isinstance(node, ast.Name):
            return self._imports.get(node.id, node.id)
        if isinstance(node, ast.Attribute) and (owner := self.full_name(node.value)):
            return f"{owner}.{node.attr}"
        return ""

    def name_of_module(self, module: str) -> str:
        """Return the name under which the user has imported a module, or else its usual one."""
        names = [name for name, full_name in self._imports.items() if full_name == module]
        return names[-1] if names else module

    def written(self, node: ast.AST) -> str:
        return ast.get_source_segment(self.text, node) or ""

    def ancestors(self, node: ast.AST) -> Iterator[ast.AST]:
        while node in self.parents:
            node = self.parents[node]
            yield node

    def around(self, node: ast.AST) -> Iterator[ast.AST]:
        """Yield what holds the node within its function, innermost first."""
        for outer in self.ancestors(node):
            if isinstance(outer, Function):
                return
            yield outer

    def function_of(self, node: ast.AST) -> Function | None:
        return next((outer for outer in self.ancestors(node) if isinstance(outer, Function)), None)

    def statement_of(self, node: ast.AST) -> ast.stmt:
        return next(each for each in (node, *self.ancestors(node)) if isinstance(each, ast.stmt))

    def statements_at(self, line: int) -> list[ast.stmt]:
        """Return the innermost statements that have this line. A `;` makes several."""
        statements = [node for node in ast.walk(self.tree) if isinstance(node, ast.stmt)]
        holding = [node for node in statements if line in lines_of(node)]
        outer = {each for node in holding for each in self.ancestors(node)}
        return [node for node in holding if node not in outer]

    def nodes_at(self, line: int) -> list[ast.AST]:
        """Return the nodes of the statements on this line, without those of their blocks."""
        return [
            node
            for statement in self.statements_at(line)
            for node in ast.walk(statement)
            if self.statement_of(node) is statement
        ]

    def unused_name(self, name: str) -> str:
        fields = ("id", "name", "asname", "arg")
        taken = {getattr(node, field, None) for node in self.nodes for field in fields}
        while name in taken:
            name += "_"
        return name


def _imported(nodes: Iterable[ast.AST]) -> Iterator[tuple[str, str]]:
    """Yield each imported name, with the full name of what it stands for."""
    for node in nodes:
        if isinstance(node, ast.ImportFrom):
            for alias in node.names:
                yield alias.asname or alias.name, f"{node.module}.{alias.name}"
        elif isinstance(node, ast.Import):
            for alias in node.names:
                package = alias.name.partition(".")[0]
                yield (alias.asname, alias.name) if alias.asname else (package, package)


def lines_of(node: ast.stmt | ast.expr) -> range:
    return range(node.lineno, (node.end_lineno or node.lineno) + 1)


def names_in(*trees: ast.AST) -> set[str]:
    return {node.id for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Name)}


def stored_in(tree: ast.AST) -> set[str]:
    names = (node for node in ast.walk(tree) if isinstance(node, ast.Name))
    return {name.id for name in names if isinstance(name.ctx, ast.Store)}


def callee(node: ast.AST) -> str:
    """Return the last name of what a node calls, or "" if it is no call."""
    if not isinstance(node, ast.Call):
        return ""
    return str(getattr(node.func, "attr", None) or getattr(node.func, "id", ""))


def argument(call: ast.Call, name: str, position: int) -> ast.expr | None:
    if position < len(call.args):
        return call.args[position]
    return next((keyword.value for keyword in call.keywords if keyword.arg == name), None)


def packages_of(called: Collection[str]) -> set[str]:
    return {name.partition(".")[0] for name in called}
