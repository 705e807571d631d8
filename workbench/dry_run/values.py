"""Plain numbers and small arrays for the record, from what Keras and the user's code hold."""

import types
from collections.abc import Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from workbench.compat.libraries import is_a
from workbench.dry_run.record import Returned

_MOST_VALUES = 10_000
_MOST_ROWS = 32
_FLOATS = "fV"  # NumPy's kinds; "V" is bfloat16
NUMBERS = f"{_FLOATS}iub"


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
    """Return the variables of a loop that hold a float tensor of one number, such as its loss."""
    scalars = {}
    for name, value in variables.items():
        is_eager = isinstance(value, tf.Tensor) and not tf.is_symbolic_tensor(value)
        if is_eager and value.shape == () and value.dtype.is_floating:
            scalars[name] = float(value)
    return scalars


def sample_of(values: Any, kinds: str = _FLOATS, most: int = _MOST_VALUES) -> Any:
    """Return a flat array of evenly spaced numbers from the arrays of these kinds in a structure.

    None if it has none.
    """
    samples = [
        part.ravel()[:: 1 + part.size // most].astype(float)
        for part in map(np.asarray, tf.nest.flatten(values, expand_composites=True))
        if part.dtype.kind in kinds
    ]
    return np.concatenate(samples) if samples else None


def returned(result: Any, most: int) -> Returned:
    parts = tf.nest.flatten(result)
    shapes = tuple(tuple(getattr(part, "shape", ())) for part in parts)
    return Returned(shapes, sample_of(result, NUMBERS, most))


def some_inputs(x: Any) -> Any:
    """Return a few inputs of a `fit`: rows from all over an array, or else the next batch."""
    if isinstance(x, tf.data.Dataset | types.GeneratorType):
        x = keras.utils.unpack_x_y_sample_weight(next(iter(x), None))[0]
    elif isinstance(x, keras.utils.PyDataset) or is_a(x, "utils.Sequence"):
        x = keras.utils.unpack_x_y_sample_weight(x[0])[0]

    def rows(part: Any) -> Any:
        if hasattr(part, "to_numpy"):
            part = part.to_numpy()
        return part[:: 1 + part.shape[0] // _MOST_ROWS] if getattr(part, "ndim", 0) else part

    return tf.nest.map_structure(rows, x)
