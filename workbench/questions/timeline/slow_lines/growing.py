"""An array or a table that grows in a loop, and so is copied whole in each round."""

import ast
import re
from collections.abc import Collection

from workbench.questions.timeline.slow_lines.cause import Cause
from workbench.questions.timeline.slow_lines.collecting import collected
from workbench.questions.timeline.slow_lines.growth import Growth, growth_in
from workbench.questions.timeline.slow_lines.syntax import Code, Loop, callee, lines_of


def grown_in_a_loop(code: Code, line: int, called: Collection[str]) -> Cause | None:
    for statement in code.statements_at(line):
        if not (isinstance(statement, ast.Assign) and _is_repeated(code, statement)):
            continue
        if growth := growth_in(code, statement):
            return _joined_again(code, growth)
        if new_row := _new_row(statement):
            return _row_added(code, statement, *new_row)
    return None


def _is_repeated(code: Code, statement: ast.Assign) -> bool:
    """Return whether each run of the statement can find what its last run has left."""
    target = statement.targets[0]
    loop = _loop_of(code, statement)
    if loop:
        grown = ast.unparse(target)
        return not any(_sets_anew(other, grown) for other in loop.body)
    function = code.function_of(statement)
    if not function:
        return False
    declared = [node for node in ast.walk(function) if isinstance(node, ast.Global | ast.Nonlocal)]
    outlasts_call = any(ast.unparse(target) in node.names for node in declared)
    return outlasts_call or not isinstance(target, ast.Name)


def _sets_anew(statement: ast.stmt, variable: str) -> bool:
    if not isinstance(statement, ast.Assign) or ".loc[" in variable:  # that sets only a row
        return False
    target = statement.targets[0]
    is_set = variable in map(ast.unparse, getattr(target, "elts", [target]))
    return is_set and variable not in map(ast.unparse, ast.walk(statement.value))


def _loop_of(code: Code, statement: ast.stmt) -> Loop | None:
    return next((outer for outer in code.around(statement) if isinstance(outer, Loop)), None)


def _joined_again(code: Code, growth: Growth) -> Cause:
    parts = code.unused_name(f"{_as_a_name(growth.grown)}_parts")
    method = "insert(0, " if growth.is_prepended else "append("
    added = growth.added[::-1] if growth.is_prepended else growth.added
    sketch = [
        f"{parts} = [{growth.grown}]",
        _header(code, growth.statement),
        *(f"    {parts}.{method}{ast.unparse(part)})" for part in added),
        f"{growth.grown} = {growth.joined(parts)}",
    ]
    kind = "a table" if growth.function == "pandas.concat" else "an array"
    return Cause(
        f"{kind} grown in a loop",
        lines_of(growth.statement),
        _message(ast.unparse(growth.callable), growth.grown),
        "\n".join(sketch),
        collected(code, growth, parts),
    )


def _new_row(statement: ast.Assign) -> tuple[str, ast.expr] | None:
    """Return the table and the row of `df.loc[len(df)] = row` or `df = df.append(row)`."""
    target = ast.unparse(statement.targets[0])
    value = statement.value
    at_its_end = r"(.+)\.loc\[(len\(\1(\.index)?\)|\1\.shape\[0\])( \+ 1)?(, :)?\]"
    if match := re.fullmatch(at_its_end, target):
        return match[1], value
    if isinstance(value, ast.Call) and value.args and callee(value) in {"append", "_append"}:
        is_own_method = ast.unparse(value.func) == f"{target}.{callee(value)}"
        return (target, value.args[0]) if is_own_method else None
    return None


def _row_added(code: Code, statement: ast.Assign, table: str, row: ast.expr) -> Cause:
    """No edit is made, since pandas chooses other dtypes for a list of rows than row by row."""
    rows = code.unused_name(f"{_as_a_name(table)}_rows")
    pandas = code.name_of_module("pandas")
    columns = f", columns={table}.columns" if isinstance(row, ast.List | ast.Tuple) else ""
    new_rows = f"{pandas}.DataFrame({rows}{columns})"
    sketch = [
        f"{rows} = []",
        _header(code, statement),
        f"    {rows}.append({ast.unparse(row)})",
        f"{table} = {pandas}.concat([{table}, {new_rows}], ignore_index=True)",
    ]
    target = ast.unparse(statement.targets[0])
    how = f"{table}.{callee(statement.value)}" if target == table else target
    return Cause(
        "a table grown in a loop", lines_of(statement), _message(how, table), "\n".join(sketch)
    )


def _message(how: str, grown: str) -> str:
    return (
        f"`{how}` copies all earlier rows of `{grown}` in each round, so the time grows with the"
        " square of the rows. Collect them in a list, and join them once."
    )


def _header(code: Code, statement: ast.stmt) -> str:
    loop = _loop_of(code, statement)
    return ast.unparse(loop).partition("\n")[0] if loop else "for ...:"


def _as_a_name(variable: str) -> str:
    return "_".join(re.findall(r"\w+", variable.removeprefix("self.")))
