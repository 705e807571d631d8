"""The user's own `train_step`, with taps that record its loss, gradients, ids and labels."""

import functools
from dataclasses import dataclass, field
from typing import Any

import keras
import tensorflow as tf

from workbench.compat import keras_private
from workbench.compat.interfaces import ModelLike, OptimizerLike, VariableLike
from workbench.compat.libraries import update_method, value_of
from workbench.questions.debug.loss_history import StepFigures
from workbench.worker.activations import runs_python


@dataclass
class Lookup:
    """Ids or labels, which must lie between 0 and `most`."""

    layer: Any  # the Embedding, or None for labels
    values: Any
    most: int
    binary: bool = False


@dataclass
class Tapped:
    """What one trace of the step, or one eager run of it, has seen."""

    graph: Any = None
    loss: Any = None
    gradients: list[tuple[Any, Any]] = field(default_factory=list)  # each with its variable
    lookups: list[Lookup] = field(default_factory=list)

    @property
    def with_gradient(self) -> list[Any]:
        """The variables that a gradient reaches."""
        return [variable for gradient, variable in self.gradients if gradient is not None]


@dataclass(frozen=True)
class StepValues:
    figures: StepFigures
    finite_inputs: bool
    ranges: Any  # the least and the greatest value of each lookup
    squared_gradients: Any  # their sum, for each variable in `Tapped.with_gradient`


class Taps:
    def __init__(self, model: ModelLike) -> None:
        self.model = model
        self.tapped = Tapped()
        self.applies = True  # whether the optimizers update the weights
        if hasattr(model, "compute_loss"):
            self._tap_loss()
        self._tap_lookups()
        for optimizer in keras_private.optimizer_attributes(model).values():
            if update_method(optimizer) == "apply":
                self._tap_optimizer(optimizer)

    def run(self, batch: Any) -> Tapped:
        self.tapped = tapped = Tapped(tf.compat.v1.get_default_graph())
        logs = self.model.train_step(batch)
        if tapped.loss is None:  # the train_step computes its own
            logs = logs if isinstance(logs, dict) else {}
            losses = [value for name, value in logs.items() if "loss" in name]
            tapped.loss = logs["loss"] if "loss" in logs else sum(losses, tf.zeros([]))
        return tapped

    @property
    def _in_step(self) -> bool:
        """False in a loop or a nested function, whose tensors cannot be read from outside."""
        return tf.compat.v1.get_default_graph() is self.tapped.graph

    def _tap_loss(self) -> None:
        compute_loss = self.model.compute_loss
        loss = self.model.loss
        binary_by_name = isinstance(loss, str) and loss == "binary_crossentropy"
        binary = binary_by_name or isinstance(loss, keras.losses.BinaryCrossentropy)

        @functools.wraps(compute_loss)
        def tapped(x: Any = None, y: Any = None, *args: Any, **kwargs: Any) -> Any:
            value = compute_loss(x, y, *args, **kwargs)
            if self._in_step:
                self.tapped.loss = value
                if binary and tf.is_tensor(y):
                    self.tapped.lookups.append(Lookup(None, y, 1, binary=True))
            return value

        keras_private.set_attribute(self.model, "compute_loss", tapped)

    def _tap_lookups(self) -> None:
        """Note ids and labels, and clip them.

        A value out of range would raise on a CPU, and pass unseen on a GPU or under XLA.
        """
        embed = keras.layers.Embedding.call
        cross_entropy = tf.nn.sparse_softmax_cross_entropy_with_logits

        def clipped(layer: Any, values: Any, size: int | None) -> Any:
            if not (size and self._in_step and isinstance(values, tf.Tensor)):
                return values
            self.tapped.lookups.append(Lookup(layer, values, size - 1))
            most = min(size - 1, values.dtype.max)
            return tf.clip_by_value(values, tf.cast(0, values.dtype), tf.cast(most, values.dtype))

        @functools.wraps(embed)
        def tapped_embedding(layer: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
            return embed(layer, clipped(layer, inputs, layer.input_dim), *args, **kwargs)

        def tapped_cross_entropy(labels: Any, logits: Any, name: str | None = None) -> Any:
            classes = logits.shape[-1] if logits.shape.rank else None
            return cross_entropy(clipped(None, labels, classes), logits, name)

        keras.layers.Embedding.call = tapped_embedding
        tf.nn.sparse_softmax_cross_entropy_with_logits = tapped_cross_entropy

    def _tap_optimizer(self, optimizer: OptimizerLike) -> None:
        apply = optimizer.apply

        def tapped(gradients: Any, trainable_variables: Any = None) -> Any:
            if self._in_step:
                variables = trainable_variables or self.model.trainable_weights
                # The gradient of an Embedding is sparse.
                dense = [getattr(gradient, "values", gradient) for gradient in gradients]
                self.tapped.gradients += zip(dense, variables, strict=False)
            return apply(gradients, trainable_variables) if self.applies else None

        keras_private.set_attribute(optimizer, "apply", tapped)


class WatchedStep:
    """One compiled training step. It keeps the variables' earlier values, for a replay."""

    def __init__(self, model: ModelLike) -> None:
        self.taps = Taps(model)
        self.before: list[tuple[Any, Any]] = []  # each variable with its value
        self.handles_nan = False  # the model looks for NaN itself
        self.scales_loss = isinstance(model.optimizer, keras.optimizers.LossScaleOptimizer)
        self._variables: dict[int, Any] = {}  # by id; the first step may build more
        compiled = tf.function(
            self._step, autograph=False, reduce_retracing=True, jit_compile=model.jit_compile
        )
        self._call = self._step if runs_python(model) else compiled

    def __call__(self, batch: Any) -> StepValues:
        before, numbers = self._call(batch)
        self.before = list(zip(self._variables.values(), before, strict=False))
        values = numbers.numpy()
        end_of_ranges = 4 + 2 * len(self.taps.tapped.lookups)
        return StepValues(
            StepFigures(*values[:3].tolist()),
            finite_inputs=bool(values[3]),
            ranges=values[4:end_of_ranges].reshape(-1, 2),
            squared_gradients=values[end_of_ranges:],
        )

    def _step(self, batch: Any) -> tuple[list[Any], Any]:
        """Return the earlier values, and all numbers in one tensor, which is quickest to fetch."""
        model = self.taps.model
        self._variables |= {id(variable): variable for variable in model.variables}
        before = [tf.identity(value_of(variable)) for variable in self._variables.values()]
        scale = model.optimizer.scale_loss(tf.ones([])) if self.scales_loss else 1.0
        tapped = self.taps.run(batch)
        if not (tf.executing_eagerly() or self.scales_loss):
            operations = tapped.graph.get_operations()
            self.handles_nan = any(op.type in {"IsNan", "IsFinite"} for op in operations)

        gradients = [gradient for gradient, _ in tapped.gradients if gradient is not None]
        squares = [tf.reduce_sum(tf.square(tf.cast(each, tf.float32))) for each in gradients]
        weights = [value_of(weight) for weight in model.weights if is_learnt(weight)]
        sizes = [tf.reduce_sum(tf.abs(tf.cast(each, tf.float32))) for each in weights]
        inputs = filter(is_float_tensor, tf.nest.flatten(batch, expand_composites=True))
        are_finite = [tf.reduce_all(tf.math.is_finite(each)) for each in inputs]
        numbers = [
            tf.reduce_mean(tapped.loss),
            tf.sqrt(sum(squares, tf.zeros([]))) / scale,
            sum(sizes, tf.zeros([])),
            tf.reduce_all(are_finite or [True]),
        ]
        for lookup in tapped.lookups:
            values = tf.cast(lookup.values, tf.float64)
            numbers += [tf.reduce_min(values), tf.reduce_max(values)]
        return before, tf.stack([tf.cast(number, tf.float64) for number in numbers + squares])


def layers_in_order(model: Any) -> list[Any]:
    """Return the layers at any depth within a model or layer, in the order they were given."""
    layers = []
    for part in model.layers if hasattr(model, "layers") else keras_private.all_layers(model)[1:]:
        layers += [part, *layers_in_order(part)]
    return list(dict.fromkeys(layers))


def is_learnt(variable: VariableLike) -> bool:
    is_updated = variable.trainable or variable.name.startswith("moving_")
    return is_updated and tf.as_dtype(variable.dtype).is_floating


def is_float_tensor(part: Any) -> bool:
    return isinstance(part, tf.Tensor) and part.dtype.is_floating


def holds_numbers(part: Any) -> bool:
    """Return whether this part of a batch is a dense tensor with numbers for each example."""
    if not (isinstance(part, tf.Tensor) and part.shape.rank):
        return False
    return bool(part.dtype.is_floating or part.dtype.is_integer)
