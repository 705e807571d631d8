"""Plain numbers and small arrays for the record, from what Keras and the user's code hold."""

import types
from collections.abc import Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from workbench.compat.libraries import is_a

_MOST_VALUES = 10_000
_MOST_ROWS = 32


def numbers_in(logs: Any) -> dict[str, float]:
    """Return the scalars among what `evaluate`, a step or an epoch logged."""
    if not isinstance(logs, Mapping):
        values = keras.tree.flatten(logs)
        logs = {f"metric {place}" if place else "loss": value for place, value in enumerate(values)}
    arrays = {name: np.asarray(value) for name, value in logs.items()}
    return {
        name: float(array)
        for name, array in arrays.items()
        if array.shape == () and array.dtype.kind in "fiu"
    }


def scalars_in(variables: Mapping[str, Any]) -> dict[str, float]:
    """Return the values of those variables of a loop that hold a float tensor of one number, such as its loss."""
    tensors = {name: value for name, value in variables.items() if isinstance(value, tf.Tensor)}
    eager = {name: value for name, value in tensors.items() if not tf.is_symbolic_tensor(value)}
    return {
        name: float(value)
        for name, value in eager.items()
        if value.shape == () and value.dtype.is_floating
    }


def sample_of(values: Any) -> Any:
    """Return a flat array of evenly spaced numbers from the float arrays in a structure.

    None if it has none.
    """
    parts = [
        np.asarray(part)
        for part in tf.nest.flatten(values, expand_composites=True)
        if part is not None
    ]
    floats = [
        part.ravel()[:: 1 + part.size // _MOST_VALUES] for part in parts if part.dtype.kind in "fV"
    ]
    return np.concatenate([part.astype(float) for part in floats]) if floats else None


def some_inputs(x: Any) -> Any:
    """Return a few inputs from the data of a `fit`: rows from all over an array, or else its next batch."""
    if isinstance(x, tf.data.Dataset | types.GeneratorType):
        x = keras.utils.unpack_x_y_sample_weight(next(iter(x), None))[0]
    elif isinstance(x, keras.utils.PyDataset) or is_a(x, "utils.Sequence"):
        x = keras.utils.unpack_x_y_sample_weight(x[0])[0]

    def rows(part: Any) -> Any:
        part = part.to_numpy() if hasattr(part, "to_numpy") else part
        return part[:: 1 + part.shape[0] // _MOST_ROWS] if getattr(part, "ndim", 0) else part

    return tf.nest.map_structure(rows, x)
