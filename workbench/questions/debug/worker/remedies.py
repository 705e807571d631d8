"""What to do about an operation that gave a value which is not finite, judged by the values that it was given."""

from typing import Any

import numpy as np

_EPSILON = 1e-7
_NEEDS_POSITIVE = {
    "Log": "its argument",
    "Sqrt": "what is under the root",
    "Rsqrt": "what is under the root",
    "Pow": "its base",
}
_DIVISIONS = {"RealDiv", "Div", "Reciprocal"}
_ARITHMETIC = {"Identity", "Cast", "AddV2", "Sub", "Mul", "RealDiv"}
_OTHERS = {
    "Exp": "Clip its argument, or use softplus or logsumexp.",
    "Acos": "Clip its argument to just within ±1.",
    "Asin": "Clip its argument to just within ±1.",
    "ReadVariableOp": "Its weights are so before the step: load or make the model anew.",
}


def remedy(op: Any, given: list[Any]) -> str:
    """`given` holds the values of the operation's inputs."""
    kind = op.type.removesuffix("Grad")
    if kind in _DIVISIONS and given and (np.abs(given[-1]) < _EPSILON).any():
        return "Add a small epsilon to the divisor."
    if kind not in _NEEDS_POSITIVE or not given or not (given[0] < _EPSILON).any():
        return _OTHERS.get(kind, "Check the values that reach it.")
    argument, least = _NEEDS_POSITIVE[kind], float(given[0].min())
    if _is_weight(op.inputs[0]):
        return (
            f"{argument.capitalize()} is a weight, which training can take below 0 and is at"
            f" {least:.3g}. Keep it positive: use softplus of the weight in its place."
        )
    if least < -10 * _EPSILON * max(1.0, float(np.abs(given[0]).max())):
        return (
            f"{argument.capitalize()} is negative, down to {least:.3g}. Make it positive where it"
            " comes from, as with softplus or a"
            f" square{'; for probabilities, with softmax or sigmoid' if kind == 'Log' else ''}."
        )
    if least < 0:
        return (
            f"Rounding takes {argument} just below 0. Keep it above, with keras.ops.maximum(x,"
            " 1e-7)."
        )
    return f"Add a small epsilon to {argument}{', or work with logits' if kind == 'Log' else ''}."


def _is_weight(tensor: Any) -> bool:
    """Whether it is a variable, or one with constants added or multiplied."""
    op = tensor.op
    varying = [part for part in op.inputs if part.op.type != "Const"]
    return op.type == "ReadVariableOp" or (
        op.type in _ARITHMETIC and len(varying) == 1 and _is_weight(varying[0])
    )
