"""A table that Python goes through row by row: by `iterrows`, by `apply`, or by an index.

No edit is made. A row is a Series of one dtype, so other ways to read it can give other types.
"""

import ast
import copy
import keyword
from collections.abc import Collection

from workbench.questions.timeline.slow_lines.cause import Cause
from workbench.questions.timeline.slow_lines.columns import OF_A_SERIES, column_of, on_whole_columns
from workbench.questions.timeline.slow_lines.syntax import (
    Code,
    Comprehension,
    Loop,
    argument,
    callee,
    lines_of,
    names_in,
    packages_of,
    stored_in,
)

_LONGEST_SKETCH = 6  # lines


def loop_over_iterrows(code: Code, line: int, called: Collection[str]) -> Cause | None:
    if called and not packages_of(called) & {"pandas", "numpy", "tqdm"}:
        return None  # the time goes to another library, however the rows are read
    for node in code.nodes_at(line):
        for outer in (node, *code.around(node)):
            if not isinstance(outer, ast.For | ast.comprehension):
                continue
            for call in ast.walk(outer.iter):
                if isinstance(call, ast.Call) and callee(call) == "iterrows":
                    return _iterrows(code, outer, call)
    return None


def _iterrows(code: Code, loop: ast.For | ast.comprehension, call: ast.Call) -> Cause:
    table = ast.unparse(call.func).removesuffix(".iterrows")
    statement = code.statement_of(loop)
    message = (
        f"`{table}.iterrows()` builds a Series for each row, and each value is then looked up in"
        " it. Compute on whole columns where you can, and else loop over plain rows."
    )
    lines = _over_plain_rows(statement, loop, call, table).split("\n")
    if len(lines) > _LONGEST_SKETCH:
        lines[_LONGEST_SKETCH - 1 :] = ["    ..."]
    return Cause("a loop over iterrows", lines_of(statement), message, "\n".join(lines))


def _over_plain_rows(
    statement: ast.stmt, loop: ast.For | ast.comprehension, call: ast.Call, table: str
) -> str:
    """Return the statement with named tuples for rows, or else dictionaries, or else arrays."""
    row = ast.unparse(loop.target).rpartition(", ")[2].rstrip(")")
    nodes = list(ast.walk(statement))
    uses = [node for node in nodes if isinstance(node, ast.Name) and node.id == row]
    columns = list(filter(None, (column_of(node, row) for node in nodes)))
    attributes = {
        node.attr for node in nodes if isinstance(node, ast.Attribute) and node.value in uses
    }
    if attributes & OF_A_SERIES - {"get"}:
        arrays = f"zip({table}.index, {table}.to_numpy())"
        items = ast.unparse(loop.iter).replace(ast.unparse(call), arrays, 1)
        header = f"for {ast.unparse(loop.target)} in {items}:"
        return f"{header}\n    ...  # {row} is now an array: index it by position"
    are_names = all(name.isidentifier() and not keyword.iskeyword(name) for name in columns)
    fits_a_tuple = are_names and len(columns) == len(uses) - 1  # one use is the loop's target

    class PlainRows(ast.NodeTransformer):
        def visit(self, node: ast.AST) -> ast.AST:
            column = column_of(node, row)
            if not column:
                return self.generic_visit(node)
            if fits_a_tuple:
                return ast.Attribute(ast.Name(row), column)
            return ast.Subscript(ast.Name(row), ast.Constant(column))

    rows = f"{table}.itertuples(index=False)" if fits_a_tuple else f"{table}.to_dict('records')"
    edited = ast.unparse(PlainRows().visit(copy.deepcopy(statement)))
    return edited.replace(ast.unparse(call), f"zip({table}.index, {rows})", 1)


def row_wise_apply(code: Code, line: int, called: Collection[str]) -> Cause | None:
    """The line may be that of `apply`, or one of the function that it calls."""
    here = code.nodes_at(line)
    for call in here:
        if isinstance(call, ast.Call) and (cause := _applied(code, call, call, called)):
            return cause
    function = code.function_of(here[0]) if here else None
    if not isinstance(function, ast.FunctionDef) or packages_of(called) - {"pandas", "numpy"}:
        return None
    calls = [node for node in ast.walk(code.tree) if isinstance(node, ast.Call)]
    passing_it = [call for call in calls if function.name in names_in(*call.args[:1])]
    return next(filter(None, (_applied(code, call, function, ()) for call in passing_it)), None)


def _applied(code: Code, call: ast.Call, slow: ast.AST, called: Collection[str]) -> Cause | None:
    function = argument(call, "func", 0)
    if callee(call) not in {"apply", "progress_apply"} or not function:
        return None
    axis = argument(call, "axis", 1)
    is_row_wise = axis is not None and ast.unparse(axis) in {"1", "'columns'"}
    table = ast.unparse(call.func).rpartition(".")[0]
    faster = on_whole_columns(code, function, table, is_row_wise)
    # On a single column, `apply` itself costs little: it is to blame only for simple arithmetic.
    if not is_row_wise and not (faster and "pandas.Series.apply" in called):
        return None
    message = f"`apply` calls Python for each row of `{table}`"
    if is_row_wise:
        message += ", with a new Series each time"
    if faster:
        message += ". NumPy can compute the same on whole columns at once."
    else:
        message += ". Compute on whole columns where you can, and else loop over plain rows."
        named = ast.unparse(function)
        if isinstance(function, ast.Lambda):
            named = f"({named})"
        faster = f"[{named}(row) for row in {table}.to_dict('records')]"
    statement = code.statement_of(call)
    sketch = faster
    if isinstance(statement, ast.Assign):
        sketch = ast.unparse(statement).replace(ast.unparse(call), faster, 1)
    return Cause("a row-wise apply", lines_of(code.statement_of(slow)), message, sketch)


def indexed_row_by_row(code: Code, line: int, called: Collection[str]) -> Cause | None:
    """Recognise `df.iloc[i]` and `df.loc[i, "a"]`, where a loop changes `i`."""
    from_pandas = [name for name in called if name.startswith("pandas.")]
    if called and not any(name.endswith(("__getitem__", "__setitem__")) for name in from_pandas):
        return None
    for node in code.nodes_at(line):
        if not (isinstance(node, ast.Subscript) and isinstance(node.value, ast.Attribute)):
            continue
        loops = [outer for outer in code.around(node) if isinstance(outer, Loop | Comprehension)]
        if node.value.attr not in {"iloc", "loc", "iat", "at"} or not loops:
            continue
        rows = node.slice.elts[0] if isinstance(node.slice, ast.Tuple) else node.slice
        is_a_mask = any(isinstance(part, ast.Compare | ast.Call) for part in ast.walk(rows))
        if names_in(rows) & stored_in(loops[-1]) and not is_a_mask:
            return _indexed(code, node, node.value, rows)
    return None


def _indexed(code: Code, access: ast.Subscript, indexer: ast.Attribute, rows: ast.expr) -> Cause:
    table = ast.unparse(indexer.value)
    position = ast.unparse(rows)
    selected = table
    outer = code.parents[access]
    if isinstance(access.slice, ast.Tuple):
        columns = ast.unparse(access.slice.elts[-1])
        selected = f"{table}.{'iloc' if indexer.attr.startswith('i') else 'loc'}[:, {columns}]"
    elif isinstance(outer, ast.Subscript) and isinstance(outer.slice, ast.Constant):
        selected = f"{table}[{ast.unparse(outer.slice)}]"
        access = outer
    values = code.unused_name("values")
    comment = f"in the place of {ast.unparse(access)}"
    if not indexer.attr.startswith("i"):
        comment += ", if the index counts from 0"
    sketch = [
        f"{values} = {selected}.to_numpy(copy=True)  # once, before the loop",
        f"{values}[{position}]  # {comment}",
    ]
    if isinstance(access.ctx, ast.Store):
        sketch.append(f"{selected}{'[:]' if selected == table else ''} = {values}  # after it")
    message = (
        f"`{ast.unparse(indexer)}` goes through pandas's indexing in each round, which takes far"
        " longer than indexing an array. Take the values out of the table once."
    )
    lines = lines_of(code.statement_of(access))
    return Cause("a table indexed row by row", lines, message, "\n".join(sketch))
