"""An operation that turns finite values into NaN or infinity, or a gradient that underflows."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from workbench.capture.origins import layer_location, line_of
from workbench.config import changed
from workbench.protocol.rules import Hypothesis, hypothesis, in_brackets
from workbench.questions.debug.worker.evidence import BrokenStep, LastStep
from workbench.questions.debug.worker.replay import Replayed
from workbench.results.finding_kinds import FindingKind
from workbench.worker import explain
from workbench.worker.activations import runs_python
from workbench.worker.knobs.precision import precision_of
from workbench.worker.scopes import Scopes, is_backward

NAN_FORWARD = FindingKind(
    "nan_forward", "NaN or infinity in the forward pass", quiz_answer="the forward pass"
)
NAN_GRADIENT = FindingKind(
    "nan_gradient", "NaN or infinity in the gradient", quiz_answer="the gradient"
)

_REPLAYS = 3  # a random operation may draw other values in each
_EPSILON = 1e-7
_NEEDS_POSITIVE = {
    "Log": "its argument",
    "Sqrt": "what is under the root",
    "Rsqrt": "what is under the root",
    "Pow": "its base",
}
_DIVISIONS = {"RealDiv", "Div", "Reciprocal"}
_FAILS_AT_ZERO = {"Log", "Sqrt", "Rsqrt", "RealDiv", "Reciprocal"}
_ARITHMETIC = {"Identity", "Cast", "AddV2", "Sub", "Mul", "RealDiv"}
_OTHER_ADVICE = {
    "Exp": "Clip its argument, or use softplus or logsumexp.",
    "Acos": "Clip its argument to just within ±1.",
    "Asin": "Clip its argument to just within ±1.",
    "ReadVariableOp": "Its weights are so before the step: load or make the model anew.",
}


@BrokenStep.rule()
def nan_operation(seen: BrokenStep) -> Iterator[Hypothesis]:
    if not seen.may_replay:
        yield _unexplained(seen, "It was not replayed")
        return
    try:
        yield _by_replay(seen)
    except Exception as error:
        if not runs_python(seen.setup.model) or explain.is_internal(error):
            raise
        reason = "The model runs only eagerly, so its operations cannot be replayed"
        yield _unexplained(seen, f"{reason}. {explain.located(error).rstrip('.')}")


def _by_replay(seen: BrokenStep) -> Hypothesis:
    for _ in range(_REPLAYS):
        replayed = seen.replay.run(seen.batch.data)
        tensor = replayed.first_cause()
        if tensor is not None:
            return _explained(seen, replayed, tensor)
    cause = "a rare random draw"
    if seen.setup.model.jit_compile:
        cause = "XLA computes it otherwise; try xla=False"
    return _unexplained(
        seen, f"It is finite when run again: suspect the optimizer, or that {cause}"
    )


def _unexplained(seen: BrokenStep, reason: str) -> Hypothesis:
    step = seen.batch.step
    where = line_of(seen.setup.workload.origins.fit)
    message = f"The loss or the weights stop being finite at batch {step}. {reason}."
    return hypothesis(NAN_FORWARD, seen.setup.model.name, where, message, step=step)


def _explained(seen: BrokenStep, replayed: Replayed, tensor: Any) -> Hypothesis:
    batch = seen.batch
    in_gradient = is_backward(tensor.op.name)
    op = _forward_operation(tensor.op, seen.replay.scopes) if in_gradient else tensor.op
    op_type = op.type.removesuffix("Grad")
    name, phrase, where = seen.replay.locate(op)
    value = replayed.values[tensor.name]
    given = [replayed.values[part.name] for part in op.inputs if part.name in replayed.values]
    at_zero = any((part == 0).any() for part in given)

    gives = f"in {phrase} gives {'NaN' if np.isnan(value).any() else 'an infinity'}"
    if in_gradient:
        operation = f"{op_type} at 0" if at_zero else op_type
        problem = f"The forward pass is finite, but the gradient of {operation} {gives}"
    else:
        problem = f"{op_type} {gives}"
        spans = [f"{part.min():.3g} to {part.max():.3g}" for part in given[:2] if part.size]
        if spans:
            problem += f" from values of {' and '.join(spans)}"

    fix = None
    in_float32 = seen.replay.in_float32(batch.data)
    if in_float32 and in_float32.first_cause() is None:
        underflows = at_zero and op_type in _FAILS_AT_ZERO
        advice = (
            f"That is float16's {'underflow to 0' if underflows else 'overflow, beyond 65,504'}:"
            ' the same step is finite in float32. Give that layer dtype="float32", scale its'
            " input, or use mixed_bfloat16."
        )
        fix = changed(seen.setup.config, precision="float32")
    else:
        advice = f"{_advice(op, op_type, given)} {seen.replay.float32_problem}".strip()

    example = _first_bad_example(value, batch.size)
    message = f"{problem}, at {batch.describe(example)}. {advice}"
    kind = NAN_GRADIENT if in_gradient else NAN_FORWARD
    return hypothesis(kind, name, where, message, step=batch.step, row=batch.row(example), fix=fix)


def _first_bad_example(value: Any, batch_size: int) -> int | None:
    """Return None unless the value has a row for each example, and only some of them are bad."""
    if not value.ndim or len(value) != batch_size:
        return None
    bad = np.unique(np.argwhere(~np.isfinite(value))[:, 0])
    return int(bad[0]) if len(bad) < max(2, batch_size) else None


def _forward_operation(op: Any, scopes: Scopes) -> Any:
    """Return the operation whose gradient this one is a part of."""
    scope = op.name.partition("gradient_tape/")[2].rpartition("/")[0]
    for other in op.graph.get_operations():
        if other.name == scope:
            return other
    # Otherwise it is the nearest forward operation of the same layer.
    nearest = [op]
    for current in nearest:
        for source in (part.op for part in current.inputs):
            if is_backward(source.name):
                if source not in nearest and len(nearest) < 50:
                    nearest.append(source)
            elif source.type != "Const" and scopes.owner(source.name) == scopes.owner(op.name):
                return source
    return op


def _advice(op: Any, op_type: str, given: list[Any]) -> str:
    """Return what to do about the operation, judged by the values that it was `given`."""
    if op_type in _DIVISIONS and given and (np.abs(given[-1]) < _EPSILON).any():
        return "Add a small epsilon to the divisor."
    if op_type not in _NEEDS_POSITIVE or not given or not (given[0] < _EPSILON).any():
        return _OTHER_ADVICE.get(op_type, "Check the values that reach it.")
    argument = _NEEDS_POSITIVE[op_type]
    least = float(given[0].min())
    if _is_weight(op.inputs[0]):
        return (
            f"{argument.capitalize()} is a weight, which training can take below 0 and is at"
            f" {least:.3g}. Keep it positive: use softplus of the weight in its place."
        )
    rounding_error = 10 * _EPSILON * max(1.0, np.abs(given[0]).max())
    if least < -rounding_error:
        for_log = "; for probabilities, with softmax or sigmoid" if op_type == "Log" else ""
        return (
            f"{argument.capitalize()} is negative, down to {least:.3g}. Make it positive where it"
            f" comes from, as with softplus or a square{for_log}."
        )
    if least < 0:
        return (
            f"Rounding takes {argument} just below 0. Keep it above, with"
            " keras.ops.maximum(x, 1e-7)."
        )
    for_log = ", or work with logits" if op_type == "Log" else ""
    return f"Add a small epsilon to {argument}{for_log}."


def _is_weight(tensor: Any) -> bool:
    """Return whether it is a variable, or one with constants added or multiplied."""
    op = tensor.op
    if op.type == "ReadVariableOp":
        return True
    varying = [part for part in op.inputs if part.op.type != "Const"]
    return op.type in _ARITHMETIC and len(varying) == 1 and _is_weight(varying[0])


@LastStep.rule(order=20)
def float16_underflow(seen: LastStep) -> Iterator[Hypothesis]:
    model = seen.setup.model
    if precision_of(model) != "mixed_float16" or runs_python(model):
        return
    variables = zip(seen.step.taps.tapped.with_gradient, seen.had_gradient, strict=True)
    always_zero = {id(variable) for variable, had_one in variables if not had_one}
    in_float32 = seen.replay.in_float32(seen.batch.data) if always_zero else None
    if not in_float32:
        return
    for gradient, variable in in_float32.tapped.gradients:
        if gradient is None or id(variable) not in always_zero:
            continue
        if in_float32.values[gradient.name].any():
            layer = seen.replay.layer_of(variable)
            where = layer_location(layer, seen.setup.workload.origins)
            message = (
                f"The gradient of the layer `{layer.name}`{in_brackets(where)} underflows to 0 in"
                " float16, so it does not learn; in float32 the same step has one. Call"
                " optimizer.scale_loss in train_step, or use mixed_bfloat16."
            )
            fix = changed(seen.setup.config, precision="float32")
            yield hypothesis(NAN_GRADIENT, layer.name, where, message, fix=fix)
            return
