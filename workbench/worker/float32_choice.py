"""Which layers must stay in float32 under mixed precision, read from a trace of the training step."""

import contextlib
import threading
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import keras
import tensorflow as tf

from workbench.capture.saved_models import is_loaded
from workbench.compat import keras_2
from workbench.compat.interfaces import LayerLike, ModelLike
from workbench.compat.keras_private import all_layers
from workbench.compat.libraries import is_a, overrides, weights_of
from workbench.errors import WorkloadError
from workbench.worker import explain
from workbench.worker.activations import (
    around_layer_calls,
    forward_pass,
    runs_python,
    without_updates,
)

# These layers take raw measurements, which can exceed float16's 65,504.
_TAKE_RAW_VALUES = ("layers.Normalization", "layers.Discretization")


@dataclass(frozen=True)
class _Call:
    layer: LayerLike
    is_outermost: bool
    inputs: set[Any]  # the operations that produce the input tensors
    outputs: set[Any]


@dataclass(frozen=True)
class KeptInFloat32:
    exact: set[Any] = field(default_factory=set)  # the layers that compute in float32
    uncast: set[Any] = field(default_factory=set)  # those that must not cast what they are given
    # Those whose output comes from an operation, and must be cast.
    widened: set[Any] = field(default_factory=set)


class Untraceable(Exception):
    """Its text says why."""


def choose(model: ModelLike, batch_spec: Any, notes: list[str]) -> KeptInFloat32:
    kept = KeptInFloat32({layer for layer in all_layers(model) if is_a(layer, *_TAKE_RAW_VALUES)})
    kept.exact.update(
        layer for layer in all_layers(model) if any(map(is_loaded, vars(layer).values()))
    )
    try:
        if not is_a(model, "Model"):
            with without_updates(model):
                _read_trace(kept, model.train_step, batch_spec)
        elif not overrides(model, "train_step"):
            _read_trace(
                kept, forward_pass(model), keras.utils.unpack_x_y_sample_weight(batch_spec)[0]
            )
        else:  # it may call the model on something else than the batch, or only parts of it
            # They are built later, for the model as the knobs leave it.
            with without_updates(model):
                _read_trace(
                    kept,
                    lambda batch: model.distribute_strategy.run(model.train_step, (batch,)),
                    batch_spec,
                )
    except Exception as error:
        if (
            isinstance(error, WorkloadError)
            or explain.is_internal(error)
            or not _runs_eagerly(model)
        ):
            raise  # training traces the same code
        reason = explain.located(error)
        parts = [
            part for part in (model, *model.layers) if is_a(part, "Model") and _inputs_of(part)
        ]
        if {id(weight) for part in parts for weight in weights_of(part)} != set(
            map(id, model.weights)
        ) or not parts:
            raise Untraceable(reason) from error
        for part in parts[:1] if parts[0] is model else parts:
            _read_trace(kept, forward_pass(part), _inputs_of(part))
        notes.append(
            "The step cannot be traced, so the layers that stay in float32 come from the model"
            f" alone. {reason}"
        )
    return kept


def _runs_eagerly(model: ModelLike) -> bool:
    return bool(runs_python(model) or tf.config.functions_run_eagerly())


def _inputs_of(model: ModelLike) -> Any:
    spec = [
        tf.TensorSpec(tensor.shape, tensor.dtype) for tensor in getattr(model, "inputs", None) or ()
    ]
    return spec[0] if len(spec) == 1 else spec


def _read_trace(kept: KeptInFloat32, function: Any, spec: Any) -> None:
    calls: list[_Call] = []

    def forward(data: Any) -> None:
        function(data)

    with _recording(calls):
        graph = tf.function(forward, autograph=False).get_concrete_function(spec).graph
    calls = [call for call in calls if all(op.graph is graph for op in call.inputs | call.outputs)]
    # Ids are the floats that reach a cast to an integer straight from the inputs.
    casts = [
        op for op in graph.get_operations() if op.type == "Cast" and op.outputs[0].dtype.is_integer
    ]
    paths = [_float_ancestors([op.inputs[0].op]) for op in casts if op.inputs[0].dtype.is_floating]
    paths += [
        _float_ancestors(call.inputs) for call in calls if is_a(call.layer, *_TAKE_RAW_VALUES)
    ]
    raw = set().union(
        *(path for path in paths if not any(op.type == "ReadVariableOp" for op in path))
    )
    layers = [
        call
        for call in calls
        if not is_a(call.layer, "Model") and not keras_2.is_operation(call.layer)
    ]
    kept.exact.update(call.layer for call in layers if call.outputs & raw)
    kept.uncast.update(call.layer for call in calls if call.inputs & raw)

    outermost = [call for call in calls if call.is_outermost]
    passed_on = set().union(*(call.inputs for call in outermost))
    for call in outermost:
        outputs = call.outputs if is_a(call.layer, "Model") else call.outputs - passed_on
        for op in (op for op in outputs if any(tensor.dtype.is_floating for tensor in op.outputs)):
            last = next((inner.layer for inner in layers if op in inner.outputs), None)
            # A block of the user's own can be the whole network, so only its output is widened.
            if last is not None and (
                len(all_layers(last)) == 1
                or type(last).__module__.startswith(("keras.", "tf_keras."))
            ):
                kept.exact.update(all_layers(last))
            else:
                kept.widened.add(call.layer)


def _float_ancestors(operations: Iterable[Any]) -> set[Any]:
    found, waiting = set(), list(operations)
    while waiting:
        if (op := waiting.pop()) not in found:
            found.add(op)
            waiting += [tensor.op for tensor in op.inputs if tensor.dtype.is_floating]
    return found


def _recording(calls: list[_Call]) -> contextlib.AbstractContextManager[None]:
    depths: dict[int, int] = {}  # by thread, since each replica is traced in one of its own

    def producers(values: Any) -> set[Any]:
        return {value.op for value in keras.tree.flatten(values) if tf.is_symbolic_tensor(value)}

    def recorded(original: Any, layer: LayerLike, /, *args: Any, **kwargs: Any) -> Any:
        depth = depths.get(thread := threading.get_ident(), 0)
        depths[thread] = depth + 1
        try:
            outputs = original(layer, *args, **kwargs)
        finally:
            depths[thread] = depth
        calls.append(_Call(layer, not depth, producers((args, kwargs)), producers(outputs)))
        return outputs

    return around_layer_calls(recorded)
