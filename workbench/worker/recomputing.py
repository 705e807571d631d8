"""Recomputing activations, in plain TensorFlow and Keras.

`code` hands these two functions to the user as they are.
"""

from typing import Any

import keras
import tensorflow as tf

from workbench.compat.interfaces import ModelLike


def recompute(block: Any) -> None:
    """Keep none of a layer's activations: rerun it in the backward pass, with the same draws."""
    call = block.call
    names = ("seed_generator_state", "moving_mean", "moving_variance")
    state = [variable for variable in block.variables if variable.name in names]

    @tf.custom_gradient  # type: ignore[untyped-decorator]
    def finished(output: Any) -> Any:
        """Hold gradients until the second run ends, or it could read an updated weight."""
        return tf.identity(output), lambda gradient: tf.tuple([gradient, output])[0]

    def recomputed(inputs: Any, *args: Any, **kwargs: Any) -> Any:
        before: list[Any] = []

        def forward(x: Any) -> Any:
            now = [tf.identity(variable.value) for variable in state]
            if not before:  # the forward pass
                before.append(now)
                return call(x, *args, **kwargs)
            for variable, value in zip(state, before[0], strict=True):
                variable.assign(value)
            # Through __call__, which tells the layers within that this is training.
            vars(block)["call"] = call
            outputs = block(x, *args, **{"training": True, **kwargs})
            vars(block)["call"] = recomputed
            for variable, value in zip(state, now, strict=True):
                variable.assign(value)
            return tf.nest.map_structure(finished, outputs)

        return tf.recompute_grad(forward)(inputs)

    vars(block)["call"] = recomputed


def recompute_between(model: ModelLike, cuts: list[int], again: list[int]) -> None:
    """Cut a Sequential or functional model after these layers. Recompute the parts in `again`."""
    if isinstance(model, keras.Sequential):
        ends = [0, *(cut + 1 for cut in cuts), len(model.layers)]
        parts = [
            keras.Sequential(model.layers[ends[i] : ends[i + 1]]) for i in range(len(cuts) + 1)
        ]
    else:
        ends = [model.input, *(model.layers[cut].output for cut in cuts), model.output]
        parts = [keras.Model(ends[i], ends[i + 1]) for i in range(len(cuts) + 1)]
    for index in again:
        recompute(parts[index])

    def call(inputs: Any, training: Any = None, **_: Any) -> Any:
        for part in parts:
            inputs = part(inputs, training=training)
        return inputs

    vars(model)["call"] = call
