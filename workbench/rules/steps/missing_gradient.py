"""Layers that no gradient reaches."""

from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from workbench.capture.origins import layer_location
from workbench.protocol.rules import Hypothesis, hypothesis
from workbench.questions.debug.worker.evidence import FailedStep, LastStep, LatestStep
from workbench.rules.runtime.graph_error import GRAPH_ERROR

_ROUNDING = {"ArgMax", "ArgMin", "Round", "Rint", "Floor", "Ceil"}
_WITHOUT_GRADIENT = _ROUNDING | {"StopGradient", "PyFunc", "PyFuncStateless"}


@FailedStep.rule()
def no_gradient_at_all(seen: FailedStep) -> Iterator[Hypothesis]:
    if "No gradients provided" in str(seen.error):  # Keras raises a plain ValueError
        yield from missing_gradient(seen)


@LastStep.rule(order=10)
def missing_gradient(seen: LatestStep) -> Iterator[Hypothesis]:
    tapped = seen.step.taps.tapped
    missing = [variable for gradient, variable in tapped.gradients if gradient is None]
    if not missing:
        return
    layers = list(dict.fromkeys(map(seen.replay.layer_of, missing)))
    listed = ", ".join(f"`{layer.name}`" for layer in layers[:3])
    if len(layers) > 3:
        listed += f" and {len(layers) - 3} more"
    blocker = _blocker(seen, layers)
    if blocker:
        name, phrase, where = seen.replay.locate(blocker)
        cause = f"{blocker.type} in {phrase} has none. Use a differentiable operation in its place"
    else:
        name = layers[0].name
        where = layer_location(layers[0], seen.setup.workload.origins)
        cause = (
            "the loss does not depend on it, as the gradient tape saw it. Use it within the tape,"
            " or freeze it"
        )
    message = f"No gradient reaches {listed}, which so never learns: {cause}."
    severity = "warning" if tapped.with_gradient else "error"
    yield hypothesis(GRAPH_ERROR, name, where, message, severity=severity)


def _blocker(seen: LatestStep, layers: list[Any]) -> Any:
    """Return the first operation without a gradient on the way from these layers to the loss."""
    tapped = seen.step.taps.tapped
    if not tf.is_symbolic_tensor(tapped.loss):
        return None
    feed_the_loss = set()
    waiting = [tapped.loss.op]
    while waiting:
        op = waiting.pop()
        if op not in feed_the_loss and op.type != "Shape":
            feed_the_loss.add(op)
            waiting += [part.op for part in op.inputs]
    reads = (op for op in feed_the_loss if op.type == "ReadVariableOp")
    reached = {op for op in reads if seen.replay.scopes.owner(op.name) in layers}
    for op in tapped.graph.get_operations():
        if op in feed_the_loss and any(part.op in reached for part in op.inputs):
            gives_floats = any(part.dtype.is_floating for part in op.outputs)
            if op.type in _WITHOUT_GRADIENT or not gives_floats:
                return op
            reached.add(op)
    return None
