"""`code` hands this function to the user as it is."""

import functools
from typing import Any

import tensorflow as tf

from workbench.compat.interfaces import ModelLike


def cast_outputs(model: ModelLike) -> None:
    """Have the model give float32, also where its last operation computes in half precision."""
    call = model.call

    def widened(output: Any) -> Any:
        is_half = "float16" in str(getattr(output, "dtype", ""))
        return tf.cast(output, "float32") if is_half else output

    @functools.wraps(call)
    def call_in_float32(*args: Any, **kwargs: Any) -> Any:
        return tf.nest.map_structure(widened, call(*args, **kwargs))

    vars(model)["call"] = call_in_float32
