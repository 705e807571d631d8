"""Find the cores of a loop: the code in its body that updates variables.

Either the body calls functions that do this, and each is a core. Or it does the work itself, and
that span of statements is made into a function.
"""

import ast
import linecache
from types import CodeType
from typing import NamedTuple

from workbench.capture.loops import compiling, syntax
from workbench.capture.loops.prints import movable_prints, without
from workbench.capture.loops.reach import holds_variables, is_layer, package_of
from workbench.capture.loops.running_loop import RunningLoop, site_of
from workbench.capture.loops.selections import find_selections
from workbench.capture.loops.statements import is_harmless
from workbench.capture.loops.step import LOSS_NAME, Core, name_of, result_names, returned_names
from workbench.capture.loops.syntax import calls_in, is_call_of, read_first, stored
from workbench.capture.origins import EXTRACT, LoopLines, definition, place, source_text
from workbench.capture.reading import callee, end_of, find_all
from workbench.errors import WorkloadError

OWN_STEP = (
    "To measure its step, write a function that trains on one batch, and give that and the batches"
    " to Workbench.from_step."
)
_NEW_FUNCTION = "train_step"
_READS_A_VALUE = {"numpy", "item", "float", "int", "print"}


class FoundCores(NamedTuple):
    cores: tuple[Core, ...]
    body: list[ast.stmt]  # the loop's, with a call in the place of the span
    calls: list[ast.Call]  # of each core, within `body`
    span: list[ast.stmt]  # the statements that were made into a function, if any
    lines: LoopLines
    step: list[ast.stmt]  # the span as that function has it


def find_cores(loop: RunningLoop) -> FoundCores:
    calls = _updating_calls(loop)
    if not calls:
        return _from_span(loop, _updating_span(loop))
    cores = tuple(_called_core(loop, call) for call in calls)
    sites = tuple(site_of(call, loop.file) for call in calls)
    return FoundCores(cores, loop.body, calls, [], LoopLines(loop.data, sites), [])


def _updating_calls(loop: RunningLoop) -> list[ast.Call]:
    """Return the calls of the user's functions that learn. Empty if the body helps."""
    calls = [call for call in calls_in(*loop.body) if _updates_variables(loop, call)]
    body = loop.reach_of(*loop.body, following="none")
    # `model.train_step(batch)` looks like Keras's work, but the user may have overridden it.
    only_calls_own_steps = "apply_gradients" not in body.attributes and all(
        callee(call) == "train_step" for call in calls
    )
    if body.differentiates or (body.optimizes and not only_calls_own_steps):
        return []
    nested = [inner for call in calls for inner in calls_in(call)[1:]]
    return sorted(set(calls).difference(nested), key=syntax.start_of)


def _updates_variables(loop: RunningLoop, call: ast.Call) -> bool:
    function = loop.called_by(call)
    if not definition(function) or is_layer(function):
        return False
    reach = loop.reach_of(call)
    return reach.learns or (reach.assigns and not loop.reach.learns)


def _called_core(loop: RunningLoop, call: ast.Call) -> Core:
    function = loop.called_by(call)
    # The results have names in the function's `return`, and in the loop's assignment.
    results = returned_names(function)
    for assignment in find_all(ast.Assign, loop.node):
        if assignment.value is call:
            assigned = result_names(assignment.targets[0])
            names_the_loss = any(map(LOSS_NAME.search, assigned))
            if not results or (names_the_loss and len(assigned) >= len(results)):
                results = assigned
    is_eager = loop.reach_of(call, following="python").learns_eagerly
    is_plain = not (syntax.starred_arguments(call) or syntax.double_starred_arguments(call))
    return Core(function, name_of(function), is_eager, results, has_plain_arguments=is_plain)


def _updating_span(loop: RunningLoop) -> list[ast.stmt]:
    """Return the statements from the first gradient to the last update, and the maths around."""
    body = loop.body
    learning = []
    assigning = []
    for index, statement in enumerate(body):
        reach = loop.reach_of(statement)
        if reach.differentiates or reach.optimizes:
            learning.append(index)
        calls = calls_in(statement)
        assigns = reach.assigns or any(callee(call).startswith("assign") for call in calls)
        if assigns and not _only_count(calls):
            assigning.append(index)
    first = min(learning or assigning or [0])
    last = max(learning + assigning, default=len(body) - 1)

    # A graph must not read these, since each new value would have it traced again.
    from_step_to_step = set(read_first(body, loop.batch_names)).intersection(stored(body))
    new_in_each_epoch = set(stored(loop.own_loops[:1])).difference(stored([loop.node]))
    varying = from_step_to_step.union(new_in_each_epoch, loop.number_names)
    # Without a dataset, the statements before the first gradient make the batch.
    while loop.dataset is not None and first > 0 and _only_computes(loop, body[first - 1], varying):
        first -= 1
    while last + 1 < len(body) and _only_computes(loop, body[last + 1], varying):
        last += 1
    return body[first : last + 1]


def _only_count(calls: list[ast.Call]) -> bool:
    """Return whether the calls do no more than `step.assign_add(1)` does."""
    return all(
        callee(call) == "assign_add" and isinstance(call.args[0], ast.Constant)
        for call in calls
        if call.args
    )


def _only_computes(loop: RunningLoop, statement: ast.stmt, varying: set[str]) -> bool:
    """Return whether a graph would do the same as the statement.

    It must call nothing but TensorFlow and Keras, and set no attribute or item.
    """
    if not isinstance(statement, ast.Assign | ast.Expr):
        return False
    if varying.intersection(syntax.loaded([statement]) + stored([statement])):
        return False
    targets = filter(syntax.is_stored, ast.walk(statement))
    if not all(isinstance(target, ast.Name | ast.Tuple) for target in targets):
        return False
    for call in calls_in(statement):
        if callee(call) in _READS_A_VALUE or "summary" in ast.unparse(call.func):
            return False
        function = loop.called_by(call)
        owner = getattr(function, "__self__", function)
        if not (holds_variables(owner) or package_of(owner) in {"tensorflow", "keras", "tf_keras"}):
            return False
    return is_harmless(statement, loop)


def _from_span(loop: RunningLoop, span: list[ast.stmt]) -> FoundCores:
    before = syntax.Place(span[0], loop.body).earlier
    prints = movable_prints(loop, span)
    after = [*prints, *syntax.Place(span[-1], loop.body).later]
    span = without(span, prints)
    made = stored(span)

    varying = {*loop.locals, *stored(loop.own_loops[:1])}
    # The span sets these under a condition, and they have no value before it.
    unset = set(made).difference(loop.space, stored(before), loop.batch_names)
    selections = find_selections(loop, span) if loop.dataset is None else {}
    selected = {name: ast.unparse(node) for node, name in selections.items()}
    step = compiling.replaced(span, selections)
    others = [name for name in read_first(step) if name in varying - unset]
    parameters = (*selected, *others)

    losses = _loss_names(span)
    wanted = {
        *losses,
        *read_first(after + loop.later),
        *read_first(loop.own_loops[:1]),  # in the next step or epoch
        *loop.reach_of(*loop.body, *loop.later).outer_names,
    }
    results = tuple(name for name in made if name in wanted)

    code = _compiled_span(loop, span, parameters, results, selections, prints)
    function = compiling.function_in(code, loop.globals)
    is_eager = loop.reach_of(*span, following="python").learns_eagerly
    labels = tuple(_label(name, losses) for name in results)
    core = Core(function, "the loop", is_eager, labels, has_plain_arguments=True)

    arguments = [*selected.values(), *others]
    calling = compiling.statement_at(span[0], syntax.call_text(_NEW_FUNCTION, arguments, results))
    extent = syntax.start_of(span[0]), syntax.start_of(span[-1])
    extents = {(syntax.start_of(node), end_of(node)): name for node, name in selections.items()}
    moved = tuple(map(syntax.start_of, prints))
    lines = LoopLines(loop.data, (), extent, parameters, results, extents, moved)
    return FoundCores((core,), [*before, calling, *after], calls_in(calling)[:1], span, lines, step)


def _loss_names(span: list[ast.stmt]) -> set[str]:
    """Return the variables that are differentiated, or else those that are named like a loss."""
    differentiated = {
        call.args[0].id
        for call in calls_in(*span)
        if is_call_of(call, "gradient", "minimize")
        and call.args
        and isinstance(call.args[0], ast.Name)
    }
    return differentiated or set(filter(LOSS_NAME.search, stored(span)))


def _label(result: str, losses: set[str]) -> str:
    """Return the name of a result in the logs, where only the one true loss may be called that."""
    if len(losses) != 1:
        return result
    return "loss" if result in losses else result.replace("loss", "part")


def _compiled_span(
    loop: RunningLoop,
    span: list[ast.stmt],
    parameters: tuple[str, ...],
    results: tuple[str, ...],
    selections: dict[ast.expr, str],
    prints: list[ast.stmt],
) -> CodeType:
    """Compile the span as a function, in a text of its own, since AutoGraph reads the source.

    Each statement keeps its line and column, so that findings can name the user's lines.
    """
    if loop.batch in syntax.nodes_in(*span):
        raise refusal(loop, "reads its batch in the midst of its training")
    first = span[0]
    last = span[-1]
    # Columns count bytes.
    lines = source_text(loop.file).encode().splitlines()[first.lineno - 1 : last.end_lineno]
    lines[-1] = lines[-1][: last.end_col_offset]
    for statement in prints:
        for number in range(statement.lineno, end_of(statement)[0] + 1):
            lines[number - first.lineno] = b""
    for node, name in reversed(selections.items()):
        _put_name(lines, first.lineno, node, name)
    before = lines[0][: first.col_offset]
    margin = before.removesuffix(before.lstrip()) or b" "
    if before.strip():  # code up to a `;` or a `:`, which a statement without effect replaces
        lines[0] = (margin + b"0;").ljust(len(before)) + lines[0][first.col_offset :]
    text = [
        *["\n"] * (first.lineno - 2),
        f"def {_NEW_FUNCTION}({', '.join(parameters)}):\n",
        *(f"{line.decode()}\n" for line in lines),
        f"{margin.decode()}return {', '.join(results)}\n",
    ]
    file = loop.file + EXTRACT
    try:
        code = compile("".join(text), file, "exec", dont_inherit=True)
    except SyntaxError as error:
        raise refusal(loop, f"has a body that cannot be made a function ({error.msg})") from error
    linecache.cache[file] = (sum(map(len, text)), None, text, file)
    return code


def _put_name(lines: list[bytes], first_line: int, node: ast.expr, name: str) -> None:
    """Write a name in the place of an expression, and keep the number of lines."""
    last_line, end = end_of(node)
    top = node.lineno - first_line
    bottom = last_line - first_line
    code = name.encode()
    if bottom > top:
        code = b"(" + code + b"\n" * (bottom - top) + b")"
    edited = lines[top][: node.col_offset] + code + lines[bottom][end:]
    lines[top : bottom + 1] = edited.split(b"\n")


def refusal(loop: RunningLoop, reason: str) -> WorkloadError:
    return WorkloadError(f"The loop at {place(loop.file, loop.node.lineno)} {reason}. {OWN_STEP}")
