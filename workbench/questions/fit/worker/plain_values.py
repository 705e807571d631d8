"""The user's values in a checkpoint, which holds JSON values and arrays and no pickle."""

from typing import Any

import numpy as np
import tensorflow as tf


class NotPlainError(Exception):
    """A checkpoint cannot hold this value."""


def to_plain(value: Any) -> Any:
    """Return the value as JSON values and arrays.

    A tuple, and a dict whose keys may be numbers, are marked as such.
    """
    if isinstance(value, tf.Tensor) and not tf.is_symbolic_tensor(value):
        value = value.numpy()
    if isinstance(value, list):
        return list(map(to_plain, value))
    if type(value) is tuple:
        return {"tuple": to_plain(list(value))}
    if type(value) is dict:
        return {"dict": [to_plain(list(pair)) for pair in value.items()]}
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "fiub":
        return value
    if value is None or type(value) in (bool, int, float, str):
        return value
    raise NotPlainError


def from_plain(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(from_plain, value))
    if not isinstance(value, dict):
        return value
    if "tuple" in value:
        return tuple(from_plain(value["tuple"]))
    return dict(from_plain(value["dict"]))
