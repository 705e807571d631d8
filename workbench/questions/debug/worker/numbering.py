"""Batches together with the number that each of their examples has in the user's own data."""

import contextlib
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from workbench.capture.building import build, then
from workbench.capture.generators import GeneratorCall
from workbench.capture.stages import PASSING, Stage
from workbench.compat import keras_private
from workbench.worker.feed import as_dataset, for_fit

# Stages that never look inside an element, so that a row number passes through them.
_KEEP_ROW_NUMBERS = (PASSING - {"filter", "take_while"}) | {"batch", "rebatch", "ragged"}


def numbered(arguments: dict[str, Any]) -> Any:
    """Return a dataset of (rows, batch).

    `rows` is None where examples cannot be followed through the stages.
    """
    x = arguments["x"]
    if isinstance(x, Stage):
        with contextlib.suppress(TypeError, ValueError):
            inside = _with_row_numbers(x).map(_into_inputs)
            return keras_private.batches({**arguments, "x": inside}).map(_out_of_inputs)
    elif not isinstance(x, keras.utils.PyDataset | GeneratorCall):
        rows = next(array for array in keras.tree.flatten(x) if array is not None).shape[0]
        with_rows = {"rows": np.arange(rows), "x": x}
        return keras_private.batches({**arguments, "x": with_rows}).map(_out_of_inputs)
    # Without shuffling, a batch's number is its index in a PyDataset.
    in_order = for_fit(arguments) | {"shuffle": False}
    return as_dataset(in_order).map(lambda *batch: (None, _whole(batch)))


def _whole(parts: tuple[Any, ...]) -> Any:
    return parts[0] if len(parts) == 1 else parts


def _into_inputs(rows: Any, batch: Any) -> Any:
    inputs, *rest = batch if type(batch) is tuple else (batch,)
    return ({"rows": rows, "x": inputs}, *rest)


def _out_of_inputs(numbered_inputs: Any, *rest: Any) -> Any:
    return numbered_inputs["rows"], _whole((numbered_inputs["x"], *rest))


def _with_row_numbers(pipeline: Stage) -> Any:
    first, *rest = pipeline.chain()
    if any(stage.kind in {"shuffle", "batch", "choose"} for stage in first.walk()):
        raise ValueError("the source has no order of its own")
    current = then(first, "enumerate")
    for stage in rest:
        current = _passing_row_numbers(stage).after(current)
    return build(current)


def _passing_row_numbers(stage: Stage) -> Stage:
    function = stage.function

    def applied(element: Any) -> Any:
        return function(*element) if type(element) is tuple else function(element)

    if stage.kind == "map":
        return stage.changed(map_func=lambda row, element: (row, _as_tuple(applied(element))))
    if stage.kind in {"filter", "take_while"}:
        return stage.changed(predicate=lambda _, element: applied(element))
    if "padded_shapes" in stage.arguments:
        return stage.changed(
            padded_shapes=(tf.zeros(0, tf.int64), stage.arguments["padded_shapes"]),
            padding_values=(np.int64(0), stage.arguments["padding_values"]),
        )
    if stage.kind not in _KEEP_ROW_NUMBERS:
        raise ValueError(f"{stage.kind} mixes examples")
    return stage


def _as_tuple(value: Any) -> Any:
    return tuple(value) if isinstance(value, list) else value
