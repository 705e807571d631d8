"""Make a `LoopStep` of a running loop, and say what of the loop a measurement leaves out."""

import ast
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from workbench.capture.loops import compiling, syntax
from workbench.capture.loops.cores import FoundCores, find_cores
from workbench.capture.loops.feeding import with_batches
from workbench.capture.loops.reach import package_of
from workbench.capture.loops.running_loop import RunningLoop, rounds_of, space_of
from workbench.capture.loops.statements import Pruning, is_harmless
from workbench.capture.loops.step import LoopStep
from workbench.capture.loops.step_model import StepModel, reachable_layers
from workbench.capture.loops.syntax import loaded, stored
from workbench.capture.origins import LoopLines, place
from workbench.capture.reading import callee, end_of, find_all


@dataclass(frozen=True)
class TakenLoop:
    model: StepModel
    arguments: dict[str, Any]  # those of `fit` that stand for the loop
    lines: LoopLines
    left_out: dict[str, str]  # code that is not measured -> why
    remarks: list[str]


def take(loop: RunningLoop) -> TakenLoop:
    found = find_cores(loop)
    remarks = []
    body = found.body
    given: dict[ast.expr, str] = {}
    has_end = isinstance(loop.node, ast.For)
    if loop.dataset is None:
        loop, body, given, has_rows, has_end = with_batches(loop, found)
        if not has_rows:
            remarks.append("The step's batch was not found, so each step counts as one example.")
    pruning = Pruning(loop, essential=[*found.calls, loop.batch])
    read_by_cores = loop.reach_of(*found.span or found.calls).outer_names
    body = pruning.pruned(body, needed=read_by_cores)

    left_out = {}
    if pruning.left_out:
        where = _lines(loop, pruning.left_out)
        left_out[f"the code at {where}"] = "it may write, send or read other data"
        remarks.append(f"A burst leaves out {where}, which may write, send or read other data.")
    if pruning.exits:
        where = _lines(loop, pruning.exits)
        remarks.append(f"The loop can end early, at {where}. A burst goes on.")

    epochs = 1 if has_end else None
    begin_epoch = None
    if loop.outer_loops:
        running, epoch_loop = loop.outer_loops[0]
        rounds = rounds_of(epoch_loop, space_of(running))
        epochs = len(rounds) if rounds else None
        if not rounds:
            where = place(running.site.file, epoch_loop.lineno)
            remarks.insert(0, f"The number of epochs could not be read from {where}.")
        begin_epoch = _epoch_function(loop, body, epoch_loop, rounds)
        if where := _other_work_of_an_epoch(loop):
            left_out[f"the rest of each epoch, from {where}"] = "only the steps are taken"

    used = found.step + compiling.replaced(body, given)
    why_no_groups = _why_no_groups(loop, found, body, pruning.left_out + pruning.exits)
    step = LoopStep(
        cores=found.cores,
        body=compiling.body_function(loop, body, found.calls, given),
        groups=why_no_groups or compiling.in_two_parts(loop, body, found.calls[0]),
        uses=_objects_used(loop, used),
        attributes=frozenset(node.attr for node in find_all(ast.Attribute, *used)),
        begin_epoch=begin_epoch,
        rebound=_rebound(loop, found.span),
        has_python=not _only_calls(loop, body, found.calls[0]),
        waits_at=_first_read_of_a_value(loop, body),
        reachable=reachable_layers(loop.reach, loop.space),
    )
    arguments = {"x": loop.dataset, "epochs": epochs, "steps_per_epoch": loop.steps}
    return TakenLoop(StepModel(step), arguments, found.lines, left_out, remarks)


def _lines(loop: RunningLoop, numbers: list[int]) -> str:
    """Return words such as `train.py:19 and lines 20, 24`."""
    first, *more = sorted(set(numbers))
    where = place(loop.file, first)
    if not more:
        return where
    noun = "lines" if len(more) > 1 else "line"
    return f"{where} and {noun} {', '.join(map(str, more))}"


def _objects_used(loop: RunningLoop, statements: list[ast.stmt]) -> dict[str, Any]:
    """Return the objects that the statements name, other than the batch or its iterator."""
    of_the_data = loaded([loop.batch]) if isinstance(loop.batch, ast.Call) else loop.batch_names
    names = syntax.read_first(statements, of_the_data)
    return {name: loop.space[name] for name in names if name in loop.space}


def _only_calls(loop: RunningLoop, body: list[ast.stmt], call: ast.Call) -> bool:
    """Return whether the body is just this call, in which nothing varies but the batch."""
    varying = {*stored(loop.own_loops[:-1]), *loop.number_names} - loop.batch_names
    is_the_call = len(body) == 1 and getattr(body[0], "value", None) is call
    return is_the_call and varying.isdisjoint(loaded(body))


def _first_read_of_a_value(loop: RunningLoop, body: list[ast.stmt]) -> tuple[str, int] | None:
    """Return the file and line where every step waits for the value of a tensor."""
    unconditional = [statement for statement in body if not isinstance(statement, ast.If)]
    for call in syntax.calls_in(*unconditional):
        if callee(call) in {"numpy", "float"}:
            return loop.file, call.lineno
    return None


def _rebound(loop: RunningLoop, span: list[ast.stmt]) -> frozenset[str]:
    """Return what the loops set outside the span: variables, and attributes as `.name`."""
    loops = [loop.node, *(outer for _, outer in loop.outer_loops)]
    names = set()
    for target in filter(syntax.is_stored, syntax.nodes_in(*loops) - syntax.nodes_in(*span)):
        if isinstance(target, ast.Name):
            names.add(target.id)
        elif isinstance(target, ast.Attribute):
            names.add(f".{target.attr}")
        elif isinstance(target, ast.Subscript):
            names.update(loaded([target.value]))
    for call in syntax.calls_in(*loops):
        generator = getattr(loop.called_by(call), "__self__", None)
        if callee(call) == "shuffle" and package_of(generator) in {"numpy", "random"}:
            names.update(loaded(call.args[:1]))
    return frozenset(names - {".learning_rate", ".lr"})  # these go into an optimizer's variable


def _why_no_groups(
    loop: RunningLoop, found: FoundCores, body: list[ast.stmt], dropped_lines: list[int]
) -> str:
    """Return why several steps cannot run in one call, or "" if they can.

    The rest of the body would then run after all those steps, and would not get their batches.
    """
    header = syntax.header_of(loop.node)
    if not (header and loop.data and loop.data.end == end_of(header.data)):
        return "the loop does not read straight from a dataset"
    call, *other_calls = found.calls
    if other_calls or call not in ast.walk(body[0]) or any(syntax.blocks_of(body[0])):
        return "the loop does not begin with one step for each batch"
    if any(running is not loop.frames[-1] for running, _ in loop.outer_loops):
        return "the loop's function is called anew for each epoch"
    if dropped_lines:
        return f"{place(loop.file, dropped_lines[0])} would run too late"
    varying = _rebound(loop, found.span) - loop.batch_names
    for name in loaded([call]):
        if name in varying:
            return f"the step gets `{name}`, which the loop changes"
    rest = compiling.replaced(body, {call: "None"})
    for name in syntax.read_first(rest + loop.later):
        if name in loop.batch_names:
            return f"`{name}` is also read outside the step"
    trained = set(map(id, loop.reach_of(*found.span or found.calls).with_variables.values()))
    for name, value in loop.reach_of(*rest).values.items():
        if id(value) in trained:
            return f"the loop reads `{name}` between two steps"
    return ""


def _epoch_function(
    loop: RunningLoop, body: list[ast.stmt], epoch_loop: syntax.Loop, rounds: range | None
) -> Callable[[int], None]:
    """Return a function that counts the epoch, and resets what the user's code resets for it."""
    # The epoch's loop is further out than all of these if it is in another function.
    places = [each for each in loop.places if epoch_loop not in ast.walk(each.statement)]
    statements: list[ast.stmt] = [
        statement
        for statement in syntax.statements_before(places)
        if isinstance(statement, ast.Assign)
        and _is_fresh_value(loop, statement.value)
        and set(stored([statement])).intersection(loaded(body))
    ]
    counter = getattr(epoch_loop, "target", None)
    if rounds and isinstance(counter, ast.Name) and counter.id in loop.space:
        counting = f"{counter.id} = {rounds!r}[_index % {len(rounds)}]"
        statements.append(compiling.statement_at(loop.node, counting))
    return compiling.as_function(loop, ["_index"], statements)


def _is_fresh_value(loop: RunningLoop, value: ast.expr) -> bool:
    """Return whether it is a constant, a container of constants, or a new metric."""
    if isinstance(value, ast.Call):
        called = loop.called_by(value)
        is_metric = isinstance(called, type) and ".metrics." in called.__module__
        return is_metric and is_harmless(value, loop)
    parts = find_all(ast.expr, value)
    return all(isinstance(part, ast.Constant | ast.List | ast.Tuple | ast.Dict) for part in parts)


def _other_work_of_an_epoch(loop: RunningLoop) -> str:
    """Return the place where an epoch first does more than its steps, such as saving, or ""."""
    running, epoch_loop = loop.outer_loops[0]
    line_of_steps = loop.node.lineno if epoch_loop in loop.own_loops else running.site.line
    for statement in epoch_loop.body:
        takes_the_steps = statement.lineno <= line_of_steps <= end_of(statement)[0]
        if not (takes_the_steps or is_harmless(statement, loop)):
            return place(running.site.file, statement.lineno)
    return ""
