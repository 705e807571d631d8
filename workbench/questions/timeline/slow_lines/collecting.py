"""Edit a loop that grows an array or a table, so that it collects a list and joins that once."""

import ast
import itertools
import re
from collections.abc import Iterator

from workbench.questions.timeline.slow_lines.growth import Growth, growth_in
from workbench.questions.timeline.slow_lines.syntax import (
    Code,
    Function,
    Loop,
    callee,
    lines_of,
    names_in,
    stored_in,
)

# The arguments under which one join of all parts gives what a join of each in turn does. Along
# `axis=1`, pandas would give other numbers to columns without a name.
_SURE_OPTIONS = {
    "numpy": r"(axis=)?-?\d+",
    "pandas": r"axis=(0|'index')|(ignore_index|sort)=(True|False)",
}
_READ_ANY_VARIABLE = {"eval", "exec", "get_ipython", "globals", "locals", "vars"}
_DEEPCOPY = "copy.deepcopy"
_MAKE_A_NEW_OBJECT = {"numpy.array", "numpy.empty", "numpy.ones", "numpy.zeros", "pandas.read_csv"}


def collected(code: Code, growth: Growth, parts: str) -> str | None:
    """Return the text with the list `parts` in the place of the growth, or None if in doubt."""
    loop = _widest_loop(code, growth)
    if not loop or _is_read_elsewhere(code, loop, growth.grown):
        return None
    replacements = {
        each.statement: _collecting(code, each, parts) for each in _like(code, growth, loop)
    }
    before = [f"{parts} = [{_first_part(code, growth)}]"]
    if "deepcopy(" in "".join([*before, *replacements.values()]):
        if (
            "deepcopy" in names_in(*code.trees)
            and code.full_name(ast.Name("deepcopy")) != _DEEPCOPY
        ):
            return None
        before.insert(0, "from copy import deepcopy")
    after = [
        f"if len({parts}) > 1:",  # without a round, it keeps even its type and shape
        f"\t{growth.grown} = {growth.joined(parts)}",
        f"del {parts}",  # which holds a second copy of the data
    ]
    return _edited(code.text, loop, before, replacements, after)


def _widest_loop(code: Code, growth: Growth) -> Loop | None:
    """Return the outermost loop in which nothing needs the variable, except to grow it."""
    around = list(code.around(growth.statement))
    # Code that catches an error would go on with the rows so far, or pass over one that misfits.
    if not _is_plain(growth) or any(map(_catches_errors, around)):
        return None
    widest = None
    for loop in (outer for outer in around if isinstance(outer, Loop)):
        names = [node for node in ast.walk(loop) if isinstance(node, ast.Name)]
        uses = [name for name in names if name.id == growth.grown]
        is_only_grown = len(uses) == 2 * len(_like(code, growth, loop))
        is_in_a_query = f"@{growth.grown}" in code.written(loop)
        if not is_only_grown or is_in_a_query or names_in(loop) & _READ_ANY_VARIABLE:
            break
        widest = loop
    return widest


def _is_plain(growth: Growth) -> bool:
    """Return whether the statement adds to one end of a variable, and does nothing else."""
    statement = growth.statement
    library = growth.function.partition(".")[0]
    if library not in _SURE_OPTIONS or not isinstance(growth.callable, ast.Attribute):
        return False
    joining = ast.unparse(growth.joining)
    ends = (ast.unparse(growth.parts[0]), ast.unparse(growth.parts[-1]))
    is_directive = isinstance(growth.joining, ast.Subscript) and any(
        isinstance(part, ast.Slice | ast.Constant) for part in growth.added
    )
    return (
        len(statement.targets) == 1
        and isinstance(statement.targets[0], ast.Name)
        and ast.unparse(statement.value) in {joining, f"{joining}.reset_index(drop=True)"}
        and all(re.fullmatch(_SURE_OPTIONS[library], option) for option in growth.options)
        and growth.grown in ends
        and growth.grown not in names_in(*growth.added)
        and len(growth.added) == len(growth.parts) - 1
        and not any(isinstance(part, ast.Starred) for part in growth.added)
        and not is_directive
    )


def _catches_errors(node: ast.AST) -> bool:
    if isinstance(node, ast.With):
        return any(callee(item.context_expr) == "suppress" for item in node.items)
    return isinstance(node, ast.Try | ast.TryStar)


def _like(code: Code, growth: Growth, loop: Loop) -> list[Growth]:
    """Return the loop's statements that grow the same variable in the same way."""
    growths = filter(None, (growth_in(code, node) for node in ast.walk(loop)))
    return [
        each
        for each in growths
        if (each.grown, each.joined("")) == (growth.grown, growth.joined(""))
        and _is_plain(each)
        and code.function_of(each.statement) is code.function_of(loop)
        and not any(map(_catches_errors, code.around(each.statement)))
    ]


def _is_read_elsewhere(code: Code, loop: Loop, variable: str) -> bool:
    """Return whether code that the loop may call, or its own caller, can see the variable."""
    owner = code.function_of(loop)
    if owner and not _is_local(variable, owner):
        return True
    outermost = [each for each in (loop, *code.around(loop)) if isinstance(each, Loop)][-1]
    for node in ast.walk(owner) if owner else code.nodes:
        if node is owner or not isinstance(node, Function | ast.GeneratorExp):
            continue
        is_defined_later = (
            code.tree in code.ancestors(node) and node.lineno > lines_of(outermost)[-1]
        )
        if variable in names_in(node) and not is_defined_later and not _is_local(variable, node):
            return True
    return False


def _is_local(variable: str, scope: ast.AST) -> bool:
    if isinstance(scope, ast.GeneratorExp):
        return variable in stored_in(scope)
    for node in ast.walk(scope):
        if isinstance(node, ast.Global | ast.Nonlocal) and variable in node.names:
            return False
    return variable in _bound_by(scope)


def _bound_by(scope: ast.AST) -> Iterator[str]:
    """Yield the names that a function binds, without those of the scopes within it."""
    for node in ast.iter_child_nodes(scope):
        if isinstance(node, ast.arg):
            yield node.arg
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id
        elif not isinstance(node, Function | ast.ClassDef | ast.comprehension):
            yield from _bound_by(node)


def _first_part(code: Code, growth: Growth) -> str:
    """Return the variable, or a copy of it if it may be a view of something that will change."""
    variable = growth.grown
    for node in code.nodes:
        if isinstance(node, ast.arg) and node.arg == variable:
            return _copied(growth, variable)
        is_binding = isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)
        if is_binding and variable in names_in(node) and not _gets_a_new_object(code, node):
            return _copied(growth, variable)
    return variable


def _gets_a_new_object(code: Code, target: ast.AST) -> bool:
    statement = code.statement_of(target)
    if not isinstance(statement, ast.Assign) or len(statement.targets) > 1:
        return False
    values = [statement.value]
    if statement.targets[0] is not target and isinstance(statement.value, ast.Tuple):
        values = statement.value.elts
    return bool(growth_in(code, statement)) or all(_is_new(code, value) for value in values)


def _is_new(code: Code, value: ast.expr) -> bool:
    if isinstance(value, ast.Call):
        function = code.full_name(value.func)
        return function in _MAKE_A_NEW_OBJECT or (function == "pandas.DataFrame" and not value.args)
    return ast.unparse(value) in {"[]", "None"}


def _collecting(code: Code, growth: Growth, parts: str) -> str:
    """Return the statement that takes the growth's place."""
    copies = []
    for part in growth.added:
        written = code.written(part)
        if isinstance(part, ast.Yield | ast.YieldFrom):
            written = f"({written})"
        copies.append(written if _is_new(code, part) else _copied(growth, written))
    listed = ", ".join(copies)
    if growth.is_prepended:
        return f"{parts}[:0] = [{listed}]"
    return f"{parts}.append({listed})" if len(copies) == 1 else f"{parts} += [{listed}]"


def _copied(growth: Growth, part: str) -> str:
    """Return code for a copy: the join made one at once, and the loop may reuse a buffer."""
    assert isinstance(growth.callable, ast.Attribute)
    numpy = ast.unparse(growth.callable.value)
    # These also take what is no array: pandas drops None, and `r_` gives a number its own dtype.
    if growth.function in {"pandas.concat", "numpy.r_", "numpy.c_"}:
        return f"deepcopy({part})"
    is_flattened = growth.function == "numpy.append" and not growth.options
    if is_flattened or (part.startswith("[") and part.endswith("]")):
        return f"{numpy}.array({part})"
    return f"{numpy}.array({part}, subok=True)"


def _edited(
    text: str, loop: Loop, before: list[str], replacements: dict[ast.Assign, str], after: list[str]
) -> str:
    """Return the text with lines around the loop. A tab in them stands for a level of indent."""
    content = text.encode()  # the tree counts columns in bytes
    lines = content.splitlines(keepends=True)
    starts = [0, *itertools.accumulate(map(len, lines))]
    indent = _indentation(lines[loop.lineno - 1])
    level = _indentation(lines[loop.body[0].lineno - 1]).removeprefix(indent) or "    "
    newline = next(iter(re.findall(r"\r\n|\r|\n", text)), "\n")

    def block(new_lines: list[str]) -> str:
        return "".join(indent + line.replace("\t", level) + newline for line in new_lines)

    last_line = lines_of(loop)[-1]
    ending = "" if lines[last_line - 1].endswith((b"\n", b"\r")) else newline
    edits = [
        (starts[loop.lineno - 1], starts[loop.lineno - 1], block(before)),
        (starts[last_line], starts[last_line], ending + block(after)),
    ]
    for statement, new in replacements.items():
        start = starts[statement.lineno - 1] + statement.col_offset
        end = starts[lines_of(statement)[-1] - 1] + (statement.end_col_offset or 0)
        edits.append((start, end, new))
    for start, end, new in sorted(edits, reverse=True):
        content = content[:start] + new.encode() + content[end:]
    return content.decode()


def _indentation(line: bytes) -> str:
    return line.removesuffix(line.lstrip()).decode()
