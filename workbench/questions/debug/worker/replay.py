"""Run the bad step again from the weights before it, keep every tensor, and follow the bad values to their start."""

from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from workbench.capture.origins import is_users, layer_location, line_of
from workbench.compat import keras_private
from workbench.compat.interfaces import VariableLike
from workbench.config import changed
from workbench.questions.debug.worker import remedies
from workbench.questions.debug.worker.findings import Where, in_brackets, new_finding
from workbench.questions.debug.worker.inputs import NumberedBatch
from workbench.questions.debug.worker.step import Tapped, Taps
from workbench.results.finding import Finding, FindingKind
from workbench.worker import explain
from workbench.worker.scopes import LOSS, Scopes, is_backward
from workbench.worker.setup import Setup

_TRIES = 3  # a random operation may draw other values in a replay
_WITHOUT_GRADIENT = {
    "ArgMax",
    "ArgMin",
    "Round",
    "Rint",
    "Floor",
    "Ceil",
    "StopGradient",
    "PyFunc",
    "PyFuncStateless",
}


@dataclass(frozen=True)
class _Run:
    tapped: Tapped
    values: dict[str, Any]

    def is_bad(self, tensor: Any) -> bool:
        value = self.values.get(getattr(tensor, "name", ""))
        return value is not None and not np.isfinite(value).all()

    def first_cause(self) -> Any:
        """The earliest tensor that is not finite, traced back from the loss, or else a gradient or a stored value."""
        stored = [
            op.inputs[1]
            for op in self.tapped.graph.get_operations()
            if op.type.startswith("Assign")
        ]
        ends = [self.tapped.loss, *(gradient for gradient, _ in self.tapped.gradients), *stored]
        tensor = next((end for end in ends if self.is_bad(end)), None)
        while tensor is not None:
            # An infinite constant is a deliberate mask.
            bad = [
                part for part in tensor.op.inputs if self.is_bad(part) and part.op.type != "Const"
            ]
            if not bad:
                break
            tensor = max(bad, key=lambda part: bool(np.isnan(self.values[part.name]).any()))
        return tensor


def _as_array(tensor: Any) -> Any:
    return tf.cast(tensor, tf.float64 if tensor.dtype == tf.float64 else tf.float32).numpy()


class StepReplay:
    def __init__(self, setup: Setup, taps: Taps, scopes: Scopes) -> None:
        self._setup, self._taps, self._scopes = setup, taps, scopes
        self._float32_problem = ""

    def _run(self, before: list[tuple[Any, Any]], data: Any) -> _Run:
        for variable, value in before:
            variable.assign(value)

        def step(tensors: Any) -> dict[str, Any]:
            operations = self._taps.run(tensors).graph.get_operations()
            return {
                part.name: part
                for op in operations
                for part in op.outputs
                if part.dtype.is_floating
            }

        self._taps.applies = False
        values = tf.function(step, autograph=False)(data)
        return _Run(self._taps.tapped, {name: _as_array(value) for name, value in values.items()})

    def _in_float32(self, before: list[tuple[Any, Any]], data: Any) -> _Run | None:
        """Replay the step with the float16 layers in float32. None if there are none, or if that fails."""
        layers = [
            layer
            for layer in keras_private.all_layers(self._taps.model)
            if layer.compute_dtype == "float16"
        ]
        for layer in layers:
            keras_private.set_policy(layer, "float32")
        try:
            return self._run(before, data) if layers else None
        except (TypeError, ValueError) as error:  # the model casts to float16 by itself
            if explain.is_internal(error):
                raise
            self._float32_problem = (
                "It may be float16's range: the step could not be tried in float32."
                f" {explain.located(error)}"
            )
            return None

    def _place(self, op: Any) -> tuple[str, str, Where]:
        """The name of the layer or function that an operation belongs to, its phrase in a message, and its line."""
        owner, origins = self._scopes.owner(op.name), self._setup.workload.origins
        frames = [frame for frame in op.traceback if is_users(frame.filename)]
        where = (frames[-1].filename, frames[-1].lineno) if frames else None
        if isinstance(owner, keras.layers.Layer):
            users = isinstance(owner, keras.layers.Lambda) or not type(owner).__module__.startswith(
                "keras."
            )
            where = where if users and where else layer_location(owner, origins) or where
            name, called = (
                owner.name,
                f"the {'model' if isinstance(owner, keras.Model) else 'layer'} `{owner.name}`",
            )
        else:
            where = where or line_of(*origins.compile[-1:])
            name = frames[-1].name if frames else "loss"
            called = (
                "the loss" if not frames else f"the loss `{name}`" if owner == LOSS else f"`{name}`"
            )
        return name, called + in_brackets(where), where

    def _forward_of(self, op: Any) -> Any:
        """The operation whose gradient this one is part of."""
        scope = op.name.partition("gradient_tape/")[2].rpartition("/")[0]
        by_name = {other.name: other for other in op.graph.get_operations()}
        if scope in by_name:
            return by_name[scope]
        owner, nearest = self._scopes.owner(op.name), [op]
        for current in nearest:
            sources = [part.op for part in current.inputs]
            for source in sources:
                if (
                    not is_backward(source.name)
                    and source.type != "Const"
                    and self._scopes.owner(source.name) == owner
                ):
                    return source
            unseen = [
                source for source in sources if is_backward(source.name) and source not in nearest
            ]
            nearest += unseen[: 50 - len(nearest)]
        return op

    def explain(self, before: list[tuple[Any, Any]], batch: NumberedBatch) -> Finding:
        for _ in range(_TRIES):
            run = self._run(before, batch.data)
            if (tensor := run.first_cause()) is not None:
                return self._finding(run, tensor, before, batch)
        cause = (
            "XLA computes it otherwise; try xla=False"
            if self._taps.model.jit_compile
            else "a rare random draw"
        )
        return unexplained(
            self._setup,
            batch,
            f"It is finite when run again: suspect the optimizer, or that {cause}",
        )

    def _finding(
        self, run: _Run, tensor: Any, before: list[tuple[Any, Any]], batch: NumberedBatch
    ) -> Finding:
        value, backward = run.values[tensor.name], is_backward(tensor.op.name)
        op = self._forward_of(tensor.op) if backward else tensor.op
        name, called, where = self._place(op)
        bad = np.argwhere(~np.isfinite(value)) if value.ndim else np.empty((0, 1))
        in_some_rows = (
            len(bad) and len(value) == batch.size and len({*bad[:, 0]}) < max(2, batch.size)
        )
        index = int(bad[0][0]) if in_some_rows else None
        what = "NaN" if np.isnan(value).any() else "an infinity"
        given = [run.values[part.name] for part in op.inputs if part.name in run.values]
        at_zero = any((part == 0).any() for part in given)
        kind = op.type.removesuffix("Grad")
        fix = None
        if (wide := self._in_float32(before, batch.data)) and wide.first_cause() is None:
            under = at_zero and kind in {"Log", "Sqrt", "Rsqrt", "RealDiv", "Reciprocal"}
            remedy = (
                f"That is float16's {'underflow to 0' if under else 'overflow, beyond 65,504'}: the"
                ' same step is finite in float32. Give that layer dtype="float32", scale its'
                " input, or use mixed_bfloat16."
            )
            fix = changed(self._setup.config, precision="float32")
        else:
            remedy = " ".join(filter(None, [remedies.remedy(op, given), self._float32_problem]))
        if backward:
            operation = f"{kind} at 0" if at_zero else kind
            problem = (
                f"The forward pass is finite, but the gradient of {operation} in {called} gives"
                f" {what}"
            )
        else:
            spans = " and ".join(
                f"{part.min():.3g} to {part.max():.3g}" for part in given[:2] if part.size
            )
            problem = f"{kind} in {called} gives {what}" + (
                f" from values of {spans}" if spans else ""
            )
        message = f"{problem}, at {batch.describe(index)}. {remedy}"
        fault: FindingKind = "nan_gradient" if backward else "nan_forward"
        return new_finding(
            fault, name, where, message, step=batch.step, row=batch.row(index), fix=fix
        )

    def underflow(
        self, before: list[tuple[Any, Any]], batch: NumberedBatch, stuck: list[Any]
    ) -> Finding | None:
        """Find a gradient that underflows in float16. `stuck` are the variables whose gradient was always 0."""
        if not (wide := self._in_float32(before, batch.data)):
            return None
        for gradient, variable in wide.tapped.gradients:
            if (
                gradient is not None
                and any(variable is other for other in stuck)
                and wide.values[gradient.name].any()
            ):
                layer = self._layer_of(variable)
                where = layer_location(layer, self._setup.workload.origins)
                message = (
                    f"The gradient of the layer `{layer.name}`{in_brackets(where)} underflows to 0"
                    " in float16, so it does not learn; in float32 the same step has one. Call"
                    " optimizer.scale_loss in train_step, or use mixed_bfloat16."
                )
                fix = changed(self._setup.config, precision="float32")
                return new_finding("nan_gradient", layer.name, where, message, fix=fix)
        return None

    def _layer_of(self, variable: VariableLike) -> Any:
        layers = reversed(keras_private.all_layers(self._taps.model))
        return next(
            (layer for layer in layers if any(variable is w for w in layer.weights)),
            self._taps.model,
        )

    def missing_gradients(self, tapped: Tapped) -> Finding | None:
        missing = [variable for gradient, variable in tapped.gradients if gradient is None]
        if not missing:
            return None
        layers = list(dict.fromkeys(map(self._layer_of, missing)))
        listed = ", ".join(f"`{layer.name}`" for layer in layers[:3])
        listed += f" and {len(layers) - 3} more" if len(layers) > 3 else ""
        name, where = layers[0].name, layer_location(layers[0], self._setup.workload.origins)
        cause = (
            "the loss does not depend on it, as the gradient tape saw it. Use it within the tape,"
            " or freeze it"
        )
        if blocker := self._blocker(tapped, layers):
            name, called, where = self._place(blocker)
            cause = (
                f"{blocker.type} in {called} has none. Use a differentiable operation in its place"
            )
        message = f"No gradient reaches {listed}, which so never learns: {cause}."
        severity = "error" if len(missing) == len(tapped.gradients) else "warning"
        return new_finding("graph_error", name, where, message, severity=severity)

    def _blocker(self, tapped: Tapped, layers: list[Any]) -> Any:
        """The first operation without a gradient on the way from these layers to the loss."""
        if not tf.is_symbolic_tensor(tapped.loss):
            return None
        needed, waiting = set(), [tapped.loss.op]
        while waiting:
            if (op := waiting.pop()) not in needed:
                needed.add(op)
                waiting += [part.op for part in op.inputs if op.type != "Shape"]
        reached = {
            op
            for op in needed
            if op.type == "ReadVariableOp" and self._scopes.owner(op.name) in layers
        }
        for op in tapped.graph.get_operations():
            if (
                op in needed
                and op.type != "Shape"
                and any(part.op in reached for part in op.inputs)
            ):
                if op.type in _WITHOUT_GRADIENT or not any(
                    part.dtype.is_floating for part in op.outputs
                ):
                    return op
                reached.add(op)
        return None


def unexplained(setup: Setup, batch: NumberedBatch, reason: str) -> Finding:
    message = f"The loss or the weights stop being finite at batch {batch.step}. {reason}."
    return new_finding(
        "nan_forward",
        setup.model.name,
        line_of(setup.workload.origins.fit),
        message,
        step=batch.step,
    )
