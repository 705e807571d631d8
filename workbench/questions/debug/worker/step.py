"""The user's own `train_step`, with taps: wrappers that record its loss, gradients, and looked-up ids and labels."""

import functools
from dataclasses import dataclass, field
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from workbench.compat import keras_private
from workbench.compat.keras_private import optimizer_attributes
from workbench.compat.libraries import is_keras_2, value_of
from workbench.worker.activations import runs_python


@dataclass
class Lookup:
    """Values that must lie between 0 and `most`."""

    layer: Any  # None for labels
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


@dataclass(frozen=True)
class StepValues:
    loss: float
    gradient_norm: float
    weight_sum: float  # of absolute values
    finite_inputs: bool
    ranges: Any  # the least and the greatest value of each lookup
    gradient_sums: Any  # for each variable


class Taps:
    def __init__(self, model: Any) -> None:
        self.model, self.tapped, self.applies = model, Tapped(), True
        if hasattr(model, "compute_loss"):
            self._tap_loss()
        self._tap_lookups()
        for optimizer in optimizer_attributes(model).values():
            if not is_keras_2(optimizer):
                self._tap_optimizer(optimizer)

    def run(self, batch: Any) -> Tapped:
        self.tapped = tapped = Tapped(tf.compat.v1.get_default_graph())
        logs = self.model.train_step(batch)
        if tapped.loss is None:  # a train_step that computes its own
            losses = (
                [value for name, value in logs.items() if "loss" in name]
                if isinstance(logs, dict)
                else []
            )
            tapped.loss = logs["loss"] if losses and "loss" in logs else sum(losses, tf.zeros([]))
        return tapped

    @property
    def _in_step(self) -> bool:
        """False inside a loop or a nested function of the step, since their tensors cannot be read from outside."""
        return tf.compat.v1.get_default_graph() is self.tapped.graph

    def _tap_loss(self) -> None:
        compute_loss = self.model.compute_loss
        loss = self.model.loss
        binary_by_name = isinstance(loss, str) and loss == "binary_crossentropy"
        binary = binary_by_name or isinstance(loss, keras.losses.BinaryCrossentropy)

        def tapped(x: Any = None, y: Any = None, *args: Any, **kwargs: Any) -> Any:
            value = compute_loss(x, y, *args, **kwargs)
            if self._in_step:
                self.tapped.loss = value
                self.tapped.lookups += (
                    [Lookup(None, y, 1, binary=True)] if binary and tf.is_tensor(y) else []
                )
            return value

        keras_private.set_attribute(
            self.model, "compute_loss", functools.wraps(compute_loss)(tapped)
        )

    def _tap_lookups(self) -> None:
        """A value out of range raises on a CPU, and passes on a GPU or under XLA. Here it is noted, and clipped."""
        embed, cross_entropy = (
            keras.layers.Embedding.call,
            tf.nn.sparse_softmax_cross_entropy_with_logits,
        )

        def checked(layer: Any, values: Any, size: int | None) -> Any:
            if not (size and self._in_step and isinstance(values, tf.Tensor)):
                return values
            self.tapped.lookups.append(Lookup(layer, values, size - 1))
            most = min(size - 1, values.dtype.max)
            return tf.clip_by_value(values, tf.cast(0, values.dtype), tf.cast(most, values.dtype))

        def embedding(layer: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
            return embed(layer, checked(layer, inputs, layer.input_dim), *args, **kwargs)

        def entropy(labels: Any, logits: Any, name: str | None = None) -> Any:
            return cross_entropy(
                checked(None, labels, logits.shape[-1] if logits.shape.rank else None), logits, name
            )

        keras.layers.Embedding.call = functools.wraps(embed)(embedding)
        tf.nn.sparse_softmax_cross_entropy_with_logits = entropy

    def _tap_optimizer(self, optimizer: Any) -> None:
        apply = optimizer.apply

        def tapped(gradients: Any, trainable_variables: Any = None) -> Any:
            if self._in_step:
                variables = trainable_variables or self.model.trainable_weights
                # An Embedding's are sparse.
                dense = [getattr(gradient, "values", gradient) for gradient in gradients]
                self.tapped.gradients += zip(dense, variables, strict=False)
            return apply(gradients, trainable_variables) if self.applies else None

        keras_private.set_attribute(optimizer, "apply", tapped)


class WatchedStep:
    """One compiled training step.

    It also returns the variables' earlier values, so that it can be replayed.
    """

    def __init__(self, taps: Taps) -> None:
        self._taps, model = taps, taps.model
        self.before: list[tuple[Any, Any]] = []
        self.handles_nan = False  # the model looks for NaN itself
        self._variables: list[Any] = []
        compiled = tf.function(
            self._step, autograph=False, reduce_retracing=True, jit_compile=model.jit_compile
        )
        self._call = self._step if runs_python(model) else compiled

    def __call__(self, batch: Any) -> StepValues:
        before, numbers = self._call(batch)
        self.before = [(self._variables[index], value) for index, value in before.items()]
        values = numbers.numpy()
        lookups = 2 * len(self._taps.tapped.lookups)
        ranges, sums = values[4 : 4 + lookups].reshape(-1, 2), values[4 + lookups :]
        return StepValues(
            float(values[0]),
            float(values[1]),
            float(values[2]),
            bool(np.isfinite(values[3])),
            ranges,
            sums,
        )

    def _step(self, batch: Any) -> tuple[dict[int, Any], Any]:
        model = self._taps.model
        known = {id(variable) for variable in self._variables}
        self._variables += [variable for variable in model.variables if id(variable) not in known]
        before = {
            index: tf.identity(value_of(variable)) for index, variable in enumerate(self._variables)
        }
        scaled = isinstance(model.optimizer, keras.optimizers.LossScaleOptimizer)
        scale = model.optimizer.scale_loss(tf.ones([])) if scaled else 1.0
        tapped = self._taps.run(batch)
        if not tf.executing_eagerly():
            op_types = (op.type for op in tapped.graph.get_operations())
            self.handles_nan = not scaled and any(
                kind in {"IsNan", "IsFinite"} for kind in op_types
            )

        sums = [
            tf.reduce_sum(tf.square(tf.cast(g, tf.float32)))
            for g, _ in tapped.gradients
            if g is not None
        ]
        weights = list(filter(is_learnt, model.weights))
        inputs = [
            part for part in tf.nest.flatten(batch, expand_composites=True) if _is_float(part)
        ]
        looked_up = [tf.cast(lookup.values, tf.float64) for lookup in tapped.lookups]
        numbers = [
            tf.reduce_mean(tapped.loss),
            tf.sqrt(sum(sums, tf.zeros([]))) / scale,
            sum(
                (
                    tf.reduce_sum(tf.abs(tf.cast(value_of(weight), tf.float32)))
                    for weight in weights
                ),
                tf.zeros([]),
            ),
            tf.where(
                tf.reduce_all(
                    [tf.reduce_all(tf.math.is_finite(part)) for part in inputs] or [True]
                ),
                0.0,
                np.nan,
            ),
            *(
                extreme(values)
                for values in looked_up
                for extreme in (tf.reduce_min, tf.reduce_max)
            ),
            *sums,
        ]
        return before, tf.stack([tf.cast(number, tf.float64) for number in numbers])


def in_order(model: Any) -> list[Any]:
    """The layers within it, in the order in which they were given to it."""
    parts = model.layers if hasattr(model, "layers") else keras_private.all_layers(model)[1:]
    return list(dict.fromkeys(each for part in parts for each in (part, *in_order(part))))


def is_learnt(variable: Any) -> bool:
    return (
        bool(variable.trainable or variable.name.startswith("moving_"))
        and tf.as_dtype(variable.dtype).is_floating
    )


def _is_float(part: Any) -> bool:
    return isinstance(part, tf.Tensor) and part.dtype.is_floating
