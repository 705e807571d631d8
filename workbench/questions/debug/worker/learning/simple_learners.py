"""Whether ridge regression or k-nearest neighbours can predict the labels from the inputs."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from workbench.capture.loops.batches import rows_in
from workbench.questions.debug.worker.learning.data import (
    TrialData,
    inputs_of,
    labels_of,
    tensors_in,
)
from workbench.questions.debug.worker.learning.scoring import correlation, one_hot
from workbench.questions.debug.worker.learning.trace import ModelOutput

_MOST_ROWS = 4000
_MOST_COLUMNS = 1000
_NEIGHBOURS = 10
_SIGNIFICANT = 4  # standard errors of a correlation


def can_predict(data: TrialData, output: ModelOutput) -> bool:
    """False does not show that the labels are unrelated to the inputs: these learners miss much."""
    training = _as_table(data.training, output, _MOST_ROWS)
    held_out = _as_table(data.held_out, output, _MOST_ROWS // 4)
    if not (training and held_out):
        return False
    x, y = training
    x_test, y_test = held_out
    if x.shape[1] != x_test.shape[1] or len(x) <= _NEIGHBOURS:
        return False
    mean = x.mean(0)
    deviation = x.std(0) + 1e-9
    x = (x - mean) / deviation
    x_test = (x_test - mean) / deviation
    y = y - y.mean(0)

    by_ridge = x_test @ np.linalg.solve(x.T @ x + np.eye(x.shape[1]), x.T @ y)
    distances = (x**2).sum(1) - 2 * x_test @ x.T  # squared, less a constant for each test row
    neighbours = np.argpartition(distances, _NEIGHBOURS, 1)[:, :_NEIGHBOURS]
    by_neighbours = y[neighbours].mean(1)
    best = max(correlation(by_ridge, y_test), correlation(by_neighbours, y_test))
    return best > _SIGNIFICANT / math.sqrt(len(y_test))


def _as_table(
    batches: Sequence[Any], output: ModelOutput, most_rows: int
) -> tuple[Any, Any] | None:
    """Return the numeric inputs and the labels with a row for each example, if they make one."""
    inputs = []
    labels = []
    for batch in batches[: max(1, most_rows // rows_in(batches[0]))]:
        numeric = [each for each in tensors_in(inputs_of(batch)) if each.dtype != tf.string]
        if not numeric:
            return None
        inputs.append(_as_columns(numeric))
        labels.append(_as_columns([tf.nest.flatten(labels_of(batch))[output.label_index]]))
    widths = {(x.shape[1], y.shape[1]) for x, y in zip(inputs, labels, strict=True)}
    if len(widths) != 1:
        return None
    y = np.concatenate(labels)
    if output.problem == "classes" and y.shape[1] == 1:
        y = one_hot(y[:, 0], min(output.units, _MOST_COLUMNS))
    return np.concatenate(inputs), y


def _as_columns(tensors: list[Any]) -> Any:
    """Return the tensors side by side as finite floats. Of many columns, keep every n-th."""
    table = np.concatenate([np.reshape(each, (rows_in(tensors), -1)) for each in tensors], 1)
    stride = 1 + table.shape[1] // _MOST_COLUMNS
    return np.nan_to_num(table[:, ::stride].astype("float64"))
