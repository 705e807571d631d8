"""`broadcast`: a loss or a metric that pairs each label with every example."""

import ast
import contextlib
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import tensorflow as tf

from workbench.capture.loops.batches import rows_in
from workbench.capture.origins import Origins, line_of
from workbench.compat import tensorflow_private
from workbench.questions.debug.worker.edits import NoEdit, source_of
from workbench.questions.debug.worker.findings import Where, in_brackets
from workbench.questions.debug.worker.learning.look import Look, downstream, users_frame
from workbench.questions.debug.worker.learning.sample import labels_of
from workbench.questions.debug.worker.learning.suspicion import Suspicion
from workbench.questions.debug.worker.learning.trials import Remedy
from workbench.worker.editing.model import Edits
from workbench.worker.editing.source import Source

_PAIRING = frozenset(
    {"Sub", "AddV2", "Mul", "RealDiv", "SquaredDifference", "Equal", "NotEqual", "Less", "Greater"}
)


def suspicions(look: Look, origins: Origins) -> Iterator[Suspicion]:
    labels, rows = (
        [each for each in tf.nest.flatten(labels_of(look.batch)) if isinstance(each, tf.Tensor)],
        rows_in(look.batch),
    )
    operations = look.graph.get_operations()
    reads = (op.outputs[0] for op in operations if op.type == "ReadVariableOp")
    learnt = downstream(reads, _passes_values)
    given = (downstream(labels, _passes_values) | {each.op for each in labels}) - learnt
    for at, op in enumerate(operations if rows > 1 else ()):
        if (
            op.type not in _PAIRING
            or "gradient_tape/" in op.name
            or not op.outputs[0].shape.is_fully_defined()
        ):
            continue
        label, output = sorted(op.inputs, key=lambda tensor: tensor.op not in given)
        if (
            label.op in given
            and output.op in learnt
            and _pairs_all(op, rows)
            and not any(map(_is_meant, op.inputs))
        ):
            yield _suspicion(look, origins, at, op, label.shape, output.shape)


def _passes_values(op: Any) -> bool:
    return op.type not in {"Shape", "ShapeN", "Size", "ZerosLike", "OnesLike"}


def _pairs_all(op: Any, rows: int) -> bool:
    a, b, result = (tensor.shape.as_list() for tensor in (*op.inputs, op.outputs[0]))
    return len(a) != len(b) and result.count(rows) > a.count(rows) == b.count(rows) == 1


def _is_meant(tensor: Any) -> bool:
    """The user has added an axis for it, as for a loss over pairs."""
    while (op := tensor.op).type in {"Cast", "Identity"}:
        tensor = op.inputs[0]
    adds_one = op.type in {"ExpandDims", "Transpose"} or (
        op.type == "StridedSlice" and op.get_attr("new_axis_mask")
    )
    return bool(adds_one and users_frame(op)[1])


def _suspicion(
    look: Look, origins: Origins, at: int, op: Any, label: Any, output: Any
) -> Suspicion:
    function, where = users_frame(op)
    loss = next((call for call in look.loss_calls if at in call.operations), None)
    is_metric = op.outputs[0].dtype.is_bool or (
        look.first_of_metrics is not None and at >= look.first_of_metrics
    )
    name, where = (
        loss.name if loss else function or "loss",
        where or line_of(*origins.compile[-1:], origins.fit),
    )
    shapes = [str(tuple(shape)) for shape in (label, output, op.outputs[0].shape)]
    evidence = (
        f"The {'metric' if is_metric else 'loss'} `{name}`{in_brackets(where)} sets labels of shape"
        f" {shapes[0]} against outputs of shape {shapes[1]}. That broadcasts to {shapes[2]}: each"
        " label meets every example."
    )
    ranks = {label.rank, output.rank}

    def same_shapes(kind: str, a: Any, b: Any) -> tuple[Any, Any]:
        are_these = (
            kind == op.type
            and tf.is_tensor(a)
            and tf.is_tensor(b)
            and {a.shape.rank, b.shape.rank} == ranks
        )
        if not are_these or max(a, b, key=lambda each: each.shape.rank).shape[1] != 1:
            return a, b
        return (
            (tf.expand_dims(a, 1), b) if a.shape.rank < b.shape.rank else (a, tf.expand_dims(b, 1))
        )

    def change(_: Any, stack: contextlib.ExitStack) -> None:
        stack.enter_context(tensorflow_private.changing_operands(same_shapes))

    advice = "Give both one shape."
    found = Suspicion(
        "broadcast",
        name,
        where,
        evidence,
        advice,
        shown_by="nothing" if is_metric else "loss",
        is_plain=True,
    )
    if label.num_elements() != output.num_elements():
        return found
    shape, inside = (-1, *output[1:]), users_frame(op)[1]
    remedy = Remedy("one shape for both", change, is_the_edit=False)
    return replace(found, remedy=remedy, edit=lambda edits: _reshape_labels(edits, inside, shape))


def _reshape_labels(edits: Edits, where: Where, shape: tuple[int, ...]) -> None:
    """Reshape the labels as they enter the user's loss or metric that has this line."""
    source = source_of(edits.program, where[0]) if where else None
    function = _function_at(source, where[1]) if source and where else None
    if not (source and function):
        raise NoEdit("the two do not meet in a function of yours that takes labels and outputs")
    labels = _parameters(function)[0]
    before, after = f"{edits.program.module('keras', source)}.ops.reshape(", f", {shape})"
    if isinstance(function, ast.FunctionDef):
        first = function.body[1 if ast.get_docstring(function) else 0]
        source.insert_before(first, [f"{labels} = {before}{labels}{after}"])
        return
    for node in ast.walk(function.body):
        if isinstance(node, ast.Name) and node.id == labels:
            source.surround(node, before, after)


def _function_at(source: Source, line: int) -> ast.FunctionDef | ast.Lambda | None:
    functions = (node for node in source.nodes if isinstance(node, ast.FunctionDef | ast.Lambda))
    around = [node for node in functions if node.lineno <= line <= (node.end_lineno or 0)]
    return next((node for node in reversed(around) if len(_parameters(node)) == 2), None)


def _parameters(function: ast.FunctionDef | ast.Lambda) -> list[str]:
    return [each.arg for each in function.args.args if each.arg not in {"self", "sample_weight"}]
