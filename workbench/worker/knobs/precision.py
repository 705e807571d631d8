"""The `precision` knob: half precision for the layers that can take it, float32 for outputs and exact values."""

import contextlib
import functools
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import keras
import tensorflow as tf

from workbench.compat import keras_private
from workbench.compat.keras_private import all_layers, set_attribute
from workbench.config.knobs import KNOBS
from workbench.protocol.messages import Readback
from workbench.worker.activations import around_layer_calls
from workbench.worker.editing.model import Edits, first_statement
from workbench.worker.knobs.base import Arguments, KnobHandler, Phase
from workbench.worker.restored import Restored

# These layers take raw measurements, which can exceed float16's 65,504.
_TAKE_RAW_VALUES = (keras.layers.Normalization, keras.layers.Discretization)


@dataclass(frozen=True)
class _Call:
    layer: Any
    inputs: set[Any]  # the operations that produce the input tensors
    outputs: set[Any]


@dataclass(frozen=True)
class KeptInFloat32:
    exact: set[Any] = field(default_factory=set)  # the layers that compute in float32
    uncast: set[Any] = field(default_factory=set)  # those that must not cast what they are given


class Precision(KnobHandler):
    names, phase = ("precision",), Phase.LAYERS

    def read(self, model: Any, arguments: Arguments) -> dict[str, Any]:
        return {"precision": precision_of(model)}

    def apply(self, target: Restored) -> None:
        if policy := target.config.precision:
            spec = keras_private.input_spec(target.quick_batches())  # a dataset must be made outside the scope
            with target.strategy.scope():
                self._kept = apply_precision(target.model, policy, spec, target.readback)

    def read_back(self, target: Restored) -> dict[str, Any]:
        if precision_of(target.model) == "mixed_float16" and not target.loop.scales_loss:
            note = "train_step does not call optimizer.scale_loss, so small gradients can vanish."
            target.readback.notes.append(note)
        return self.read(target.model, target.arguments)

    def write(self, edits: Edits, target: Restored) -> None:
        program, policy = edits.program, edits.config.precision
        is_set = program.set_in_calls(["set_global_policy", "set_dtype_policy"], "policy", 0, f'"{policy}"')
        if not is_set and (first := first_statement(program)):
            line = f'{program.module("keras", first[0])}.mixed_precision.set_global_policy("{policy}")'
            first[0].insert_before(first[1], [line])
        elif not is_set:
            program.remarks.append(f'Before you make the model: keras.mixed_precision.set_global_policy("{policy}")')
        kept = self._kept
        for layer in all_layers(target.model):
            if layer in kept.exact and (found := edits.constructor_call(layer)):
                found[0].set_argument(found[1], "dtype", None, '"float32"')
            elif layer in kept.exact:
                edits.set_on_layer(layer, 'dtype_policy = "float32"')
            if layer in kept.uncast - kept.exact:
                edits.set_on_layer(layer, "autocast = False")


def apply_precision(model: Any, policy: str, input_spec: Any, readback: Readback) -> KeptInFloat32:
    current, kept = precision_of(model), KeptInFloat32()
    if current is None:
        readback.ignored["precision"] = f"the model computes in {model.dtype_policy.name}"
        return kept
    if current == policy:
        return kept
    if current == "float32":
        exact, uncast = _float32_layers(model, input_spec)
        changing = [layer for layer in all_layers(model) if layer.dtype_policy.name == current and layer not in exact]
        parts = [layer for layer in changing if not isinstance(layer, keras.Model)]
        if not any(layer.weights or not layer.built for layer in parts) and any(layer.weights for layer in exact):
            readback.ignored["precision"] = "every layer with weights gives an output, and outputs stay in float32"
            return kept
        kept = KeptInFloat32(exact, uncast)
        for layer in uncast:
            layer.autocast = False
        _cast_outputs(model)
    else:  # the user has chosen which layers stay in float32
        changing = [layer for layer in all_layers(model) if layer.dtype_policy.name == current]
    keras.config.set_dtype_policy(policy)  # for layers that are made later, in a `build`
    for layer in changing:
        layer.dtype_policy = policy
    _set_loss_scaling(model, policy == "mixed_float16")
    return kept


def _set_loss_scaling(model: Any, wanted: bool) -> None:
    scaled = isinstance(model.optimizer, keras.optimizers.LossScaleOptimizer)
    if wanted and not scaled and model.optimizer is not None:
        set_attribute(model, "optimizer", keras.optimizers.LossScaleOptimizer(model.optimizer))
    elif scaled and not wanted:
        set_attribute(model, "optimizer", model.optimizer.inner_optimizer)


def _cast_outputs(model: Any) -> None:
    """For outputs that come from an operation and not from a layer."""
    call = model.call

    def widened(value: Any) -> Any:
        return tf.cast(value, tf.float32) if getattr(value, "dtype", None) in (tf.float16, tf.bfloat16) else value

    @functools.wraps(call)
    def call_in_float32(*args: Any, **kwargs: Any) -> Any:
        return keras.tree.map_structure(widened, call(*args, **kwargs))

    set_attribute(model, "call", call_in_float32)


def _float32_layers(model: Any, input_spec: Any) -> tuple[set[Any], set[Any]]:
    """The layers that must compute in float32, and those that must not cast what they are given."""
    if type(model).call is not keras.Model.call:
        with contextlib.suppress(Exception):  # a custom train_step may call it on something else than the batch
            return _read_trace(model, input_spec)
    exact, uncast = set(), {model}  # without a trace, assume that the model's inputs may be ids
    for part in model.layers:
        if isinstance(part, keras.Model) and getattr(part, "inputs", None):
            spec = [tf.TensorSpec(tensor.shape, tensor.dtype) for tensor in part.inputs]
            part_exact, part_uncast = _read_trace(part, spec[0] if len(spec) == 1 else spec)
            exact |= part_exact
            uncast |= part_uncast
    return exact, uncast


def _read_trace(model: Any, spec: Any) -> tuple[set[Any], set[Any]]:
    calls: list[_Call] = []
    with _recording(calls):
        graph = tf.function(lambda x: model(x), autograph=False).get_concrete_function(spec).graph
    calls = [call for call in calls if all(op.graph is graph for op in call.inputs | call.outputs)]
    outputs = calls[-1].outputs

    # Ids are the floats that reach a cast to an integer straight from the inputs.
    casts = [op for op in graph.get_operations() if op.type == "Cast" and op.outputs[0].dtype.is_integer]
    paths = [_float_ancestors([op.inputs[0].op]) for op in casts if op.inputs[0].dtype.is_floating]
    paths += [_float_ancestors(call.inputs) for call in calls if isinstance(call.layer, _TAKE_RAW_VALUES)]
    raw = set().union(*(path for path in paths if not any(op.type == "ReadVariableOp" for op in path)))

    leaves = [call for call in calls if not isinstance(call.layer, keras.Model)]
    innermost = {next((call.layer for call in leaves if op in call.outputs), None) for op in outputs}
    exact = {call.layer for call in leaves if call.outputs & raw or isinstance(call.layer, _TAKE_RAW_VALUES)}
    uncast = {call.layer for call in calls if call.inputs & raw}
    return exact | (innermost - {None}), uncast


def _float_ancestors(operations: Iterable[Any]) -> set[Any]:
    found, waiting = set(), list(operations)
    while waiting:
        if (op := waiting.pop()) not in found:
            found.add(op)
            waiting += [tensor.op for tensor in op.inputs if tensor.dtype.is_floating]
    return found


def _recording(calls: list[_Call]) -> contextlib.AbstractContextManager[None]:
    def producers(values: Any) -> set[Any]:
        return {value.op for value in keras.tree.flatten(values) if tf.is_symbolic_tensor(value)}

    def recorded(original: Any, layer: Any, /, *args: Any, **kwargs: Any) -> Any:
        outputs = original(layer, *args, **kwargs)
        calls.append(_Call(layer, producers((args, kwargs)), producers(outputs)))
        return outputs

    return around_layer_calls(recorded)


def precision_of(model: Any) -> str | None:
    policies = {layer.dtype_policy.name for layer in all_layers(model)}
    return next((str(name) for name in reversed(KNOBS["precision"].choices) if name in policies), None)
