"""`Tally`: count the steps and the examples where they are consumed, and digest them."""

from typing import Any

import numpy as np
import psutil
import tensorflow as tf

from workbench.compat.interfaces import ModelLike
from workbench.compat.tensorflow_private import summed_variable, tracing_for_xla, unconverted
from workbench.dry_run.record import Epoch


class Tally:
    def __init__(self, strategy: Any) -> None:
        self._shapes: set[tuple[Any, ...]] = set()
        # The steps, the examples, the two digests, and the validated examples.
        self._sums = summed_variable(strategy, 5, tf.float64)
        self._at_last_epoch = np.zeros(5)

    @property
    def shapes_vary(self) -> bool:
        has_free_axis = any(None in shape for shapes in self._shapes for shape in shapes)
        return has_free_axis or len(self._shapes) > 1

    def watch_steps(self, model: ModelLike) -> None:
        train_step = model.train_step
        test_step = model.test_step

        def counted_train_step(data: Any) -> Any:
            self.count(data)
            return train_step(data)

        def counted_test_step(data: Any) -> Any:
            self._add(0, 0, 0, 0, _rows(_parts(data)))
            return test_step(data)

        vars(model).update(
            train_step=unconverted(counted_train_step), test_step=unconverted(counted_test_step)
        )
        model.train_function = model.test_function = None

    def count(self, batch: Any) -> None:
        parts = _parts(batch)
        self._shapes.add(tuple(tuple(part.shape[1:]) for part in parts if part.shape.rank))
        digest = sum(map(_digest, parts), tf.constant(0, tf.float64))
        self._add(1, _rows(parts), digest, tf.sin(7 * digest), 0)

    def validated(self) -> int:
        return round(float(self._since_last_epoch()[4]))

    def restart(self) -> None:
        self._at_last_epoch = np.nan_to_num(self._sums.numpy())

    def end_epoch(self, **fields: Any) -> Epoch:
        """Return the epoch since the last one. `fields` are what only the caller knows of it."""
        steps, examples, of_examples, of_batches, validated = self._since_last_epoch().tolist()
        self.restart()
        fields.setdefault("updates", round(steps))
        return Epoch(
            examples=round(examples),
            examples_digest=of_examples,
            batches_digest=of_batches,
            memory=psutil.Process().memory_info().rss,
            validated=round(validated),
            **fields,
        )

    def _since_last_epoch(self) -> Any:
        return self._sums.numpy() - self._at_last_epoch

    def _add(self, *values: Any) -> None:
        self._sums.assign_add(tf.stack([tf.cast(value, tf.float64) for value in values]))


def _parts(batch: Any) -> list[Any]:
    """Return the tensors of a batch that have rows."""
    parts = []
    for part in tf.nest.flatten(batch):
        if isinstance(part, tf.RaggedTensor):
            parts.append(part.to_tensor())
        elif isinstance(part, tf.Tensor) and part.shape.rank != 0:
            parts.append(part)
    return parts


def _rows(parts: list[Any]) -> Any:
    return tf.shape(parts[0])[0] if parts else 1


def _digest(part: Any) -> Any:
    """Sum a smooth function of each row.

    The order of the rows does not move it, and rounding hardly does.
    """
    if part.dtype == tf.string and (tf.executing_eagerly() or not tracing_for_xla()):
        part = tf.strings.to_hash_bucket_fast(part, 1000)
    if not (part.dtype.is_floating or part.dtype.is_integer or part.dtype.is_bool):
        return tf.constant(0, tf.float64)
    width = tf.reduce_prod(tf.shape(part)[1:])
    rows = tf.reshape(tf.cast(part, tf.float64), [tf.shape(part)[0], width])
    rows = tf.where(tf.math.is_finite(rows), rows, tf.zeros_like(rows))
    weights = tf.sin(tf.square(tf.cast(tf.range(1, width + 1), tf.float64)))
    norms = tf.norm(rows, axis=1)
    directions = tf.reduce_sum(rows * weights, axis=1) / (1 + norms)
    return tf.reduce_sum(tf.sin(directions) + tf.math.log1p(norms))
