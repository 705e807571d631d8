"""The mean and the standard deviation of each numeric input, and batches with other scales."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from workbench.questions.debug.worker.learning.data import inputs_of, with_inputs
from workbench.questions.debug.worker.step import holds_numbers

_MOST_VALUES = 2_000_000


@dataclass(frozen=True)
class InputScale:
    """The statistics of one input, for each column of a table and otherwise for each channel."""

    path: tuple[Any, ...]  # in the batch
    mean: Any
    deviation: Any
    is_table: bool
    has_only_integers: bool

    @property
    def size(self) -> Any:
        """The root mean square."""
        return np.hypot(self.mean, self.deviation)

    @property
    def divisor(self) -> Any:
        """The deviation, with 1 for a constant column."""
        return np.where(self.deviation, self.deviation, 1)


def scales_of(batches: Sequence[Any]) -> dict[int, InputScale]:
    """Return the scale of each numeric input, by its index among the flattened inputs."""
    scales = {}
    for index, (path, first) in enumerate(keras.tree.flatten_with_path(inputs_of(batches[0]))):
        if not holds_numbers(first):
            continue
        some = batches[: max(1, _MOST_VALUES // first.shape.num_elements())]
        arrays = [
            np.asarray(keras.tree.flatten(inputs_of(each))[index], "float64") for each in some
        ]
        has_columns = first.shape.rank > 1 and len({each.shape[-1] for each in arrays}) == 1
        columns = first.shape[-1] if has_columns else 1
        values = np.concatenate([each.reshape(-1, columns) for each in arrays])
        scales[index] = InputScale(
            (0, *path),
            values.mean(0),
            values.std(0),
            is_table=first.shape.rank == 2,
            has_only_integers=(values % 1 == 0).all(),
        )
    return scales


def rescaled(changes: dict[int, tuple[Any, Any]], batch: Any) -> Any:
    """Return the batch with each of these inputs multiplied by its factor, plus its offset."""
    inputs = inputs_of(batch)
    flat = keras.tree.flatten(inputs)
    for index, (factor, offset) in changes.items():
        flat[index] = tf.cast(tf.cast(flat[index], tf.float64) * factor + offset, tf.float32)
    return with_inputs(batch, keras.tree.pack_sequence_as(inputs, flat))
