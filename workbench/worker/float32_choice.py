"""Find the layers that must stay in float32 under mixed precision, from a trace of the step."""

import threading
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import keras
import tensorflow as tf

from workbench.capture.describe import capabilities_of
from workbench.capture.saved_models import is_loaded
from workbench.compat import keras_2
from workbench.compat.interfaces import LayerLike, ModelLike
from workbench.compat.keras_private import all_layers
from workbench.compat.libraries import has_keras_step, is_a, is_from_keras, weights_of
from workbench.errors import WorkloadError
from workbench.worker import explain
from workbench.worker.activations import (
    around_layer_calls,
    forward_pass,
    runs_python,
    without_updates,
)
from workbench.worker.declined import Declined
from workbench.worker.rewrites.proof import inputs_of

Layers = set[Any]
Operations = set[Any]  # of a TensorFlow graph
# These layers take raw measurements, which can exceed float16's 65,504.
_TAKE_RAW_VALUES = ("layers.Normalization", "layers.Discretization")


@dataclass(frozen=True)
class KeptInFloat32:
    exact: Layers = field(default_factory=set)  # these compute in float32
    uncast: Layers = field(default_factory=set)  # these must not cast what they are given
    widened: Layers = field(default_factory=set)  # the output of these is cast to float32


@dataclass(frozen=True)
class _LayerCall:
    layer: LayerLike
    is_outermost: bool
    inputs: Operations  # those that produce the input tensors
    outputs: Operations


def choose(model: ModelLike, batch_spec: Any, notes: list[str]) -> KeptInFloat32:
    kept = KeptInFloat32()
    for layer in all_layers(model):
        if is_a(layer, *_TAKE_RAW_VALUES) or any(map(is_loaded, vars(layer).values())):
            kept.exact.add(layer)
    try:
        _read_step(kept, model, batch_spec)
    except Exception as error:
        is_eager = runs_python(model) or tf.config.functions_run_eagerly()
        if isinstance(error, WorkloadError) or explain.is_internal(error) or not is_eager:
            raise  # training traces the same code
        reason = explain.located(error)
        parts = _functional_parts(model)
        if not parts:
            why = "the step cannot be traced to find the layers that must stay in float32"
            raise Declined(f"{why}. {reason}".rstrip(".")) from error
        for part in parts:
            specs = [tf.TensorSpec(tensor.shape, tensor.dtype) for tensor in part.inputs]
            _read_trace(kept, forward_pass(part), specs[0] if len(specs) == 1 else specs)
        notes.append(
            "The step cannot be traced, so the layers that stay in float32 come from the model"
            f" alone. {reason}"
        )
    return kept


def _read_step(kept: KeptInFloat32, model: ModelLike, batch_spec: Any) -> None:
    if has_keras_step(model):
        _read_trace(kept, forward_pass(model), inputs_of(batch_spec))
        return

    # A custom step may call the model on something else than the batch, or call only parts of it.
    def step(batch: Any) -> None:
        if capabilities_of(model).has_fit:
            model.distribute_strategy.run(model.train_step, (batch,))
        else:
            model.train_step(batch)

    with without_updates(model):  # the optimizers are built later, once all knobs have applied
        _read_trace(kept, step, batch_spec)


def _functional_parts(model: ModelLike) -> list[Any]:
    """Return the models that declare their inputs, if together they hold all the weights."""
    models = [part for part in (model, *model.layers) if is_a(part, "Model")]
    parts = [part for part in models if getattr(part, "inputs", None)]
    covered = {id(weight) for part in parts for weight in weights_of(part)}
    if covered != set(map(id, model.weights)):
        return []
    return [model] if model in parts else parts


def _read_trace(kept: KeptInFloat32, function: Any, spec: Any) -> None:
    graph, calls = _traced(function, spec)
    leaves = [
        call
        for call in calls
        if not (is_a(call.layer, "Model") or keras_2.is_operation(call.layer))
    ]
    raw = _raw_values(graph, calls)
    kept.exact.update(call.layer for call in leaves if call.outputs & raw)
    kept.uncast.update(call.layer for call in calls if call.inputs & raw)

    outermost = [call for call in calls if call.is_outermost]
    passed_on = {op for call in outermost for op in call.inputs}
    for call in outermost:
        outputs = call.outputs if is_a(call.layer, "Model") else call.outputs - passed_on
        for op in outputs:
            if not any(tensor.dtype.is_floating for tensor in op.outputs):
                continue
            last = next((leaf.layer for leaf in leaves if op in leaf.outputs), None)
            # A custom block can be the whole network, so only its output is widened.
            if last is not None and (len(all_layers(last)) == 1 or is_from_keras(type(last))):
                kept.exact.update(all_layers(last))
            else:
                kept.widened.add(call.layer)


def _raw_values(graph: Any, calls: list[_LayerCall]) -> Operations:
    """Return the operations that carry ids or raw measurements from the inputs.

    Ids are the floats that reach a cast to an integer without meeting a weight.
    """
    ends = [call.inputs for call in calls if is_a(call.layer, *_TAKE_RAW_VALUES)]
    for op in graph.get_operations():
        if op.type == "Cast" and op.inputs[0].dtype.is_floating and op.outputs[0].dtype.is_integer:
            ends.append({op.inputs[0].op})
    raw = set()
    for path in map(_float_ancestors, ends):
        if not any(op.type == "ReadVariableOp" for op in path):
            raw |= path
    return raw


def _float_ancestors(operations: Iterable[Any]) -> Operations:
    found = set()
    waiting = list(operations)
    while waiting:
        op = waiting.pop()
        if op not in found:
            found.add(op)
            waiting += [tensor.op for tensor in op.inputs if tensor.dtype.is_floating]
    return found


def _traced(function: Any, spec: Any) -> tuple[Any, list[_LayerCall]]:
    """Return the function's graph, and the calls of layers in it."""
    calls = []
    thread = threading.local()  # each replica is traced in a thread of its own

    def producers(values: Any) -> Operations:
        return {value.op for value in keras.tree.flatten(values) if tf.is_symbolic_tensor(value)}

    def record(call: Any, layer: LayerLike, /, *args: Any, **kwargs: Any) -> Any:
        depth = getattr(thread, "depth", 0)
        thread.depth = depth + 1
        try:
            outputs = call(layer, *args, **kwargs)
        finally:
            thread.depth = depth
        calls.append(_LayerCall(layer, depth == 0, producers((args, kwargs)), producers(outputs)))
        return outputs

    def without_result(data: Any) -> None:
        function(data)

    with around_layer_calls(record):
        graph = tf.function(without_result, autograph=False).get_concrete_function(spec).graph
    return graph, [
        call for call in calls if all(op.graph is graph for op in call.inputs | call.outputs)
    ]
