"""Whether the inputs say anything of the labels, by two simple learners that owe nothing to the user's model."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from workbench.capture.loops.batches import rows_in
from workbench.questions.debug.worker.learning.look import Head
from workbench.questions.debug.worker.learning.sample import Sample, inputs_of, labels_of

_MOST_ROWS, _MOST_COLUMNS, _NEIGHBOURS = 4000, 1000, 10
_SURE = 4  # standard errors of a correlation


def is_shown(sample: Sample, head: Head) -> bool:
    """False does not show that there is no link: these learners miss many."""
    known, judged = (
        _table(sample.training, head, _MOST_ROWS),
        _table(sample.held_out, head, _MOST_ROWS // 4),
    )
    if (
        not (known and judged)
        or known[0].shape[1] != judged[0].shape[1]
        or len(known[0]) <= _NEIGHBOURS
    ):
        return False
    mean, deviation = known[0].mean(0), known[0].std(0) + 1e-9
    x, other = (known[0] - mean) / deviation, (judged[0] - mean) / deviation
    y, right = known[1] - known[1].mean(0), judged[1]
    linear = other @ np.linalg.solve(x.T @ x + np.eye(x.shape[1]), x.T @ y)
    distances = (x**2).sum(1) - 2 * other @ x.T
    nearest = y[np.argpartition(distances, _NEIGHBOURS, 1)[:, :_NEIGHBOURS]].mean(1)
    return max(_correlation(linear, right), _correlation(nearest, right)) > _SURE / math.sqrt(
        len(right)
    )


def _table(batches: Sequence[Any], head: Head, most_rows: int) -> tuple[Any, Any] | None:
    """Return the numeric inputs and the labels, with a row for each example.

    None if they make no such table.
    """
    inputs, labels = [], []
    for batch in batches[: max(1, most_rows // rows_in(batches[0]))]:
        parts = [each for each in tf.nest.flatten(inputs_of(batch)) if isinstance(each, tf.Tensor)]
        arrays = [
            np.reshape(each, (rows_in(batch), -1)) for each in parts if each.dtype != tf.string
        ]
        if not arrays:
            return None
        inputs.append(_thinned(np.concatenate(arrays, 1)))
        labels.append(
            _thinned(
                np.reshape(
                    tf.nest.flatten(labels_of(batch))[head.label_place], (rows_in(batch), -1)
                )
            )
        )
    if len({(x.shape[1], y.shape[1]) for x, y in zip(inputs, labels, strict=True)}) != 1:
        return None
    y = np.concatenate(labels)
    if head.task == "classes" and y.shape[1] == 1:
        y = (y == np.arange(min(head.values.shape[-1], _MOST_COLUMNS))).astype("float64")
    return np.concatenate(inputs), y


def _thinned(values: Any) -> Any:
    return np.nan_to_num(values[:, :: 1 + values.shape[1] // _MOST_COLUMNS].astype("float64"))


def _correlation(predicted: Any, labels: Any) -> float:
    predicted, labels = predicted - predicted.mean(0), labels - labels.mean(0)
    norm = np.linalg.norm(predicted) * np.linalg.norm(labels)
    return float((predicted * labels).sum() / norm) if norm else 0.0
