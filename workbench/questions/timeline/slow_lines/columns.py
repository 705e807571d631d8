"""Turn a function of one row into arithmetic on whole columns, for a sketch."""

import ast

from workbench.questions.timeline.slow_lines.syntax import Code

# The usual attributes of a row that are no columns.
OF_A_SERIES = {
    *("at", "copy", "drop", "get", "iloc", "index", "items", "loc", "name", "values"),
    *("astype", "isna", "isnull", "max", "mean", "min", "sum", "to_dict", "to_numpy", "tolist"),
}
# Python's functions of numbers, and what NumPy calls those of arrays.
_ON_ARRAYS = {
    "abs": "abs",
    "max": "maximum",
    "min": "minimum",
    "round": "round",
    **{
        f"{module}.{name}": name
        for module in ("math", "numpy")
        for name in ("ceil", "cos", "exp", "floor", "isnan", "log", "log1p", "sin", "sqrt", "tanh")
    },
}


class _NoArithmetic(Exception):
    """The function does something that has no counterpart on columns."""


def column_of(node: ast.AST, row: str) -> str | None:
    """Return "a" for `row["a"]` and for `row.a`."""
    if isinstance(node, ast.Attribute) and ast.unparse(node.value) == row:
        return None if node.attr in OF_A_SERIES else node.attr
    if not (isinstance(node, ast.Subscript) and ast.unparse(node.value) == row):
        return None
    key = node.slice
    return key.value if isinstance(key, ast.Constant) and isinstance(key.value, str) else None


def on_whole_columns(code: Code, function: ast.expr, table: str, takes_rows: bool) -> str | None:
    """Return code for the function's results on all of `table`, or None if it is not that simple.

    Unless the function takes rows, `table` is one column.
    """
    definitions = [node for node in code.nodes if isinstance(node, ast.FunctionDef)]
    by_name = {node.name: node for node in definitions}
    found = function if isinstance(function, ast.Lambda) else by_name.get(ast.unparse(function))
    if not found or len(found.args.args) != 1:
        return None
    try:
        result = found.body if isinstance(found, ast.Lambda) else _result_of(found.body)
        translator = _Translator(code, found.args.args[0].arg, table, takes_rows)
        return ast.unparse(translator.translated(result))
    except _NoArithmetic:
        return None


def _result_of(block: list[ast.stmt]) -> ast.expr:
    """Return one expression for a block of nothing but `if` and `return`."""
    match block:
        case [ast.Expr(value=ast.Constant()), *rest]:  # a docstring
            return _result_of(rest)
        case [ast.Return(value=ast.expr() as value), *_]:
            return value
        case [ast.If(test=test, body=body, orelse=orelse), *rest]:
            return ast.IfExp(test, _result_of(body + rest), _result_of(orelse + rest))
    raise _NoArithmetic


class _Translator:
    def __init__(self, code: Code, parameter: str, table: str, takes_rows: bool) -> None:
        self._code = code
        self._parameter = parameter
        self._table = ast.Name(table)
        self._takes_rows = takes_rows

    def translated(self, node: ast.expr) -> ast.expr:
        column = column_of(node, self._parameter)
        if column and self._takes_rows:
            return ast.Subscript(self._table, ast.Constant(column))
        match node:
            case ast.Name(id=self._parameter):
                if not self._takes_rows:
                    return self._table
            case ast.Name() | ast.Constant():
                return node
            case ast.BinOp(left=left, op=operator, right=right):
                return ast.BinOp(self.translated(left), operator, self.translated(right))
            case ast.UnaryOp(op=ast.Not(), operand=operand):
                return self._numpy("logical_not", operand)
            case ast.UnaryOp(op=operator, operand=operand):
                return ast.UnaryOp(operator, self.translated(operand))
            case ast.Compare(left=left, ops=[comparison], comparators=[right]):
                if not isinstance(comparison, ast.In | ast.NotIn | ast.Is | ast.IsNot):
                    return ast.Compare(self.translated(left), node.ops, [self.translated(right)])
            case ast.BoolOp(op=operator, values=[first, *others]):
                rest = ast.BoolOp(operator, others) if others[1:] else others[0]
                name = "logical_and" if isinstance(operator, ast.And) else "logical_or"
                return self._numpy(name, first, rest)
            case ast.IfExp(test=test, body=body, orelse=orelse):
                return self._numpy("where", test, body, orelse)
            case ast.Call(func=function, args=arguments, keywords=[]):
                name = _ON_ARRAYS.get(self._code.full_name(function), "")
                if name and len(arguments) == (2 if name.endswith("imum") else 1):
                    return self._numpy(name, *arguments)
        raise _NoArithmetic

    def _numpy(self, function: str, *arguments: ast.expr) -> ast.expr:
        name = ast.Name(f"{self._code.name_of_module('numpy')}.{function}")
        return ast.Call(name, list(map(self.translated, arguments)), [])
