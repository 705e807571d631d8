"""`Growth`: a statement such as `x = np.append(x, row)`, taken apart."""

import ast
from dataclasses import dataclass

from workbench.questions.timeline.slow_lines.syntax import Code, argument, callee

_TAKE_A_SEQUENCE = {
    *(f"numpy.{name}" for name in ("concatenate", "concat", "column_stack", "row_stack")),
    *(f"numpy.{letter}stack" for letter in "vhd"),
    "pandas.concat",
    "tensorflow.concat",
    "keras.ops.concatenate",
}


@dataclass(frozen=True)
class Growth:
    statement: ast.Assign
    function: str  # the full name of what joins the parts
    joining: ast.Call | ast.Subscript
    parts: list[ast.expr]  # the grown variable is one of them
    options: list[str]  # the other arguments, as code

    @property
    def grown(self) -> str:
        return ast.unparse(self.statement.targets[0])

    @property
    def added(self) -> list[ast.expr]:
        return [part for part in self.parts if ast.unparse(part) != self.grown]

    @property
    def is_prepended(self) -> bool:
        return ast.unparse(self.parts[0]) != self.grown

    @property
    def callable(self) -> ast.expr:
        """The `np.vstack` or `np.r_` of the statement."""
        return self.joining.func if isinstance(self.joining, ast.Call) else self.joining.value

    def joined(self, parts: str) -> str:
        """Return code that joins a list of all parts, as the statement joins a few."""
        function = ast.unparse(self.callable)
        options = self.options
        if self.function == "numpy.append":
            function = function.rpartition(".")[0] or "np"
            function += ".concatenate"
            options = options or ["axis=None"]  # without an axis, `append` flattens
        call = f"{function}({', '.join([parts, *options])})"
        if isinstance(self.joining, ast.Subscript):
            call = f"{function}[tuple({parts})]"
        return ast.unparse(self.statement.value).replace(ast.unparse(self.joining), call, 1)


def growth_in(code: Code, statement: ast.AST) -> Growth | None:
    """Return the growth if the statement gives a variable its old value joined with more."""
    if not isinstance(statement, ast.Assign):
        return None
    for node in ast.walk(statement.value):
        growth = _taken_apart(code, statement, node)
        if growth and 0 < len(growth.added) < len(growth.parts):
            return growth
    return None


def _taken_apart(code: Code, statement: ast.Assign, node: ast.AST) -> Growth | None:
    if isinstance(node, ast.Subscript) and isinstance(node.slice, ast.Tuple):
        function = code.full_name(node.value)
        if function in {"numpy.r_", "numpy.c_"}:
            return Growth(statement, function, node, node.slice.elts, [])
    if not (isinstance(node, ast.Call) and callee(node)):
        return None
    function = code.full_name(node.func)
    if function == "numpy.append":
        parts = [argument(node, "arr", 0), argument(node, "values", 1)]
        axis = argument(node, "axis", 2)
        options = [f"axis={ast.unparse(axis)}"] if axis else []
        return Growth(statement, function, node, list(filter(None, parts)), options)
    arguments: list[ast.AST] = [*node.args, *node.keywords]
    if function in _TAKE_A_SEQUENCE and arguments:
        first, *others = arguments
        sequence = first.value if isinstance(first, ast.keyword) else first
        if isinstance(sequence, ast.List | ast.Tuple):
            return Growth(statement, function, node, sequence.elts, list(map(ast.unparse, others)))
    return None
