"""What a forward pass holds, layer by layer, read from a trace of it. Nothing is computed."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import keras
import tensorflow as tf

from workbench.compat import keras_private, libraries, tensorflow_private
from workbench.compat.interfaces import ModelLike, OptimizerLike


@dataclass
class LayerCall:
    layer: Any
    depth: int  # 0 for the model
    inputs: list[Any]  # every tensor among its arguments
    outputs: list[Any] = field(default_factory=list)
    operations: list[Any] = field(default_factory=list)  # including the operations of its sublayers
    masked: bool = False


@dataclass(frozen=True)
class Forward:
    calls: list[LayerCall]  # in the order in which they returned, so a layer follows its sublayers
    kept: set[str]  # the tensors that the backward pass reads
    losses: set[Any]  # the operations that give what `add_loss` was called with

    def held(self, operations: list[Any]) -> int:
        return sum(
            size(tensor) for op in operations for tensor in op.outputs if tensor.name in self.kept
        )


def size(tensor: Any) -> int:
    if not tensor.dtype.is_numeric:
        return 0
    return int((tensor.shape.num_elements() or 0) * tensor.dtype.size)


def forward_pass(model: ModelLike) -> Any:
    """Return the model, to be called in a trace. The layers of Keras 2 count on AutoGraph."""
    return tensorflow_private.with_autograph(model) if libraries.is_keras_2(model) else model


def runs_python(model: ModelLike) -> bool:
    """Tell whether each step runs the user's Python, so that a trace may fail or miss something."""
    return bool(model.run_eagerly or getattr(model, "has_python", False))


def trace_step(model: ModelLike, batch: Any) -> Forward:
    """Trace as `trace_forward` does, for what has a `train_step` and no `call`."""
    calls: list[LayerCall] = []

    def step(data: Any) -> None:
        calls.clear()
        graph = tf.compat.v1.get_default_graph()
        with _recording(calls), without_updates(model):
            model.train_step(data)
        calls.append(LayerCall(model, 0, [], operations=graph.get_operations()))

    graph = tf.function(step, autograph=False).get_concrete_function(batch).graph
    backward = {op for op in graph.get_operations() if "gradient_tape/" in op.name}
    kept = {
        part.name
        for part in _read_by(backward)
        if part.op not in backward and part.op.type != "Const"
    }
    return Forward(calls, kept, set())


def _read_by(operations: Iterable[Any]) -> list[Any]:
    """Return the tensors whose values these operations need, apart from the weights."""
    reading = [op for op in operations if op.type not in {"Shape", "ShapeN"}]
    return [part for op in reading for part in op.inputs if part.op.type != "ReadVariableOp"]


def trace_forward(model: ModelLike, inputs: Any) -> Forward:
    """Trace the model's forward pass. `inputs` is a real batch, so that every shape is known."""
    calls: list[LayerCall] = []
    kept: set[str] = set()
    losses: set[Any] = set()

    def step(x: Any) -> None:
        calls.clear()
        graph = tf.compat.v1.get_default_graph()
        with tf.GradientTape() as tape, _recording(calls):
            outputs = tf.nest.flatten(forward_pass(model)(x, training=True))
        outputs = [part for part in outputs if part.dtype.is_floating]
        losses.update(
            loss.op for call in calls for loss in call.layer.losses if tf.is_symbolic_tensor(loss)
        )
        first = len(graph.get_operations())
        tape.gradient(outputs, list(map(libraries.value_of, model.trainable_weights)))
        kept.update(part.name for part in _read_by(graph.get_operations()[first:]))

    tf.function(step, autograph=False).get_concrete_function(inputs)
    return Forward(calls, kept, losses)


@contextlib.contextmanager
def around_layer_calls(wrapper: Callable[..., Any]) -> Iterator[None]:
    """Run `wrapper(original, layer, *args, **kwargs)` in the place of every call of a layer."""
    tensorflow_private.unconverted(wrapper)

    def around(original: Any) -> Any:
        def call(*args: Any, **kwargs: Any) -> Any:
            return wrapper(original, *args, **kwargs)

        return tensorflow_private.unconverted(call)

    with contextlib.ExitStack() as stack:
        for cls in (library.layers.Layer for library in libraries.loaded()):
            stack.enter_context(mock.patch.object(cls, "__call__", around(cls.__call__)))
        yield


def without_updates(
    model: ModelLike, seen: Callable[[Any], object] = lambda _: None
) -> contextlib.ExitStack:
    """Have the model's optimizers only pass their gradients, paired with variables, to `seen`."""

    def apply(
        optimizer: OptimizerLike, grads: Any, trainable_variables: Any = None, **_: Any
    ) -> None:
        variables = trainable_variables or keras_private.optimized_variables(optimizer)
        seen(zip(grads, variables, strict=True))

    def apply_gradients(_: Any, grads_and_vars: Any, *__: Any, **___: Any) -> None:
        seen(grads_and_vars)

    stack = contextlib.ExitStack()
    for cls in {type(optimizer) for optimizer in keras_private.all_optimizers(model)}:
        for method in (apply, apply_gradients):
            stand_in = tensorflow_private.unconverted(method)
            stack.enter_context(mock.patch.object(cls, method.__name__, stand_in, create=True))
    return stack


def _recording(calls: list[LayerCall]) -> contextlib.AbstractContextManager[None]:
    graph = tf.compat.v1.get_default_graph()
    depth = 0

    def tensors(values: Any) -> list[Any]:
        return [value for value in keras.tree.flatten(values) if tf.is_symbolic_tensor(value)]

    def recorded(original: Any, layer: Any, /, *args: Any, **kwargs: Any) -> Any:
        nonlocal depth
        if tf.compat.v1.get_default_graph() is not graph:  # within a loop, or a build
            return original(layer, *args, **kwargs)
        call = LayerCall(layer, depth, tensors((args, kwargs)))
        first = len(graph.get_operations())
        depth += 1
        try:
            outputs = original(layer, *args, **kwargs)
        finally:
            depth -= 1
        call.outputs = tensors(outputs)
        call.operations = graph.get_operations()[first:]
        call.masked = any(map(keras_private.has_mask, [*call.inputs, *call.outputs]))
        calls.append(call)
        return outputs

    return around_layer_calls(recorded)
