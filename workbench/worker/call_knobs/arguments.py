"""What the source of a call shows of its arguments."""

import ast

from workbench.capture.reading import callee
from workbench.dry_run.record import DATA_ARGUMENTS, CallSite
from workbench.worker.declined import Declined
from workbench.worker.editing.source import Call


def arguments_of(call: Call, facts: CallSite) -> dict[str, ast.expr]:
    """Return the arguments by name, in the order in which they are written."""
    node = call.node
    has_star = any(isinstance(value, ast.Starred) for value in node.args)
    if has_star or not all(keyword.arg for keyword in node.keywords):
        raise Declined("`*` or `**` hides its arguments")
    positional = dict(zip(facts.parameters, node.args, strict=False))
    return positional | {str(keyword.arg): keyword.value for keyword in node.keywords}


def may_serve_other_libraries(call: Call, facts: CallSite) -> bool:
    """Return whether the call may also be made on, say, a scikit-learn model.

    It may if the object is a parameter or a loop's variable, and gets none of Keras's options.
    """
    receiver = call.receiver
    if not isinstance(receiver, ast.Name):
        return False
    if not arguments_of(call, facts).keys() <= set(DATA_ARGUMENTS):
        return False
    scopes = call.source.scopes
    for binding in scopes.bindings(receiver.id, receiver):
        outer = next(node for node in scopes.ancestors(binding) if not isinstance(node, ast.Tuple))
        if isinstance(binding, ast.arg) or isinstance(outer, ast.For | ast.comprehension):
            return True
    return False


def is_repeatable(node: ast.expr) -> bool:
    """Return whether it may be evaluated twice, or not at all."""
    for part in ast.walk(node):
        if isinstance(part, ast.NamedExpr | ast.Await | ast.Yield | ast.YieldFrom):
            return False
        if isinstance(part, ast.Call) and callee(part) != "len":
            return False
    return True


def fits_one_batch(x: ast.expr, batch_size: ast.expr | None, facts: CallSite) -> bool:
    """Return whether the source shows that `x` is one batch in every call, seen or not."""
    if batch_size is None or isinstance(batch_size, ast.Constant):
        return set(facts.rows) == {_rows_written(x)}
    code = ast.unparse(x)
    size = ast.unparse(batch_size)
    if size in {f"len({code})", f"{code}.shape[0]"}:
        return True
    length = _length_of_slice(_first_index(x))
    is_that_slice = length is not None and ast.unparse(length) == size
    return is_that_slice or set(facts.rows) == {_rows_written(x)} == {1}


def _rows_written(x: ast.expr) -> int | None:
    """Return the rows that an expression spells out, such as 1 for `row[None]`."""
    if isinstance(x, ast.Call):
        return _rows_made_by(x)
    index = _first_index(x)
    if isinstance(index, ast.List):
        return _length_of_list(index)
    if index is not None and ast.unparse(index).rpartition(".")[2] in {"None", "newaxis"}:
        return 1
    return _number(_length_of_slice(index))


def _rows_made_by(call: ast.Call) -> int | None:
    name = callee(call)
    arguments = [*call.args, *(keyword.value for keyword in call.keywords)]
    if not arguments:
        return None
    if name in {"array", "asarray", "constant", "convert_to_tensor", "stack"}:
        has_axis = name == "stack" and len(arguments) > 1
        return None if has_axis else _length_of_list(arguments[0])
    if name == "expand_dims":
        return 1 if _number(arguments[-1]) == 0 else None
    if name == "reshape":  # `x.reshape(1, -1)`, `x.reshape((1, -1))` or `np.reshape(x, (1, -1))`
        shape = arguments[-1]
        return _number(shape.elts[0] if isinstance(shape, ast.Tuple | ast.List) else arguments[0])
    if name == "astype" and isinstance(call.func, ast.Attribute):
        return _rows_written(call.func.value)
    return None


def _first_index(x: ast.expr) -> ast.expr | None:
    if not isinstance(x, ast.Subscript):
        return None
    index = x.slice
    return index.elts[0] if isinstance(index, ast.Tuple) and index.elts else index


def _length_of_slice(index: ast.expr | None) -> ast.expr | None:
    """Return `n` for the slice `i : i + n`."""
    if not (isinstance(index, ast.Slice) and index.lower and not index.step):
        return None
    end = index.upper
    if not (isinstance(end, ast.BinOp) and isinstance(end.op, ast.Add)):
        return None
    return end.right if ast.unparse(end.left) == ast.unparse(index.lower) else None


def _length_of_list(node: ast.expr) -> int | None:
    if not isinstance(node, ast.List) or any(isinstance(each, ast.Starred) for each in node.elts):
        return None
    return len(node.elts)


def _number(node: ast.expr | None) -> int | None:
    if isinstance(node, ast.Constant) and isinstance(node.value, int):
        return node.value
    return None
