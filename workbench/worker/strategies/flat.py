"""Many tensors as one vector, so that one collective carries them all."""

from collections.abc import Iterable
from typing import Any

import tensorflow as tf

from workbench.compat.interfaces import VariableLike


def flattened(tensors: Iterable[Any], dtype: str = "float32") -> Any:
    """Join tensors, variables or sparse gradients into one vector."""
    dense = map(tf.convert_to_tensor, tensors)
    return tf.concat([tf.reshape(tf.cast(tensor, dtype), [-1]) for tensor in dense], 0)


def unflattened(vector: Any, variables: list[VariableLike]) -> list[Any]:
    """Cut a vector into tensors with the shapes and types of these variables."""
    parts = tf.split(vector, [variable.shape.num_elements() for variable in variables])
    return [
        tf.reshape(tf.cast(part, variable.dtype), variable.shape)
        for variable, part in zip(variables, parts, strict=True)
    ]


def assign_flat(vector: Any, variables: list[VariableLike]) -> None:
    for variable, value in zip(variables, unflattened(vector, variables), strict=True):
        variable.value.assign(value)
