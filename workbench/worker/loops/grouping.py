"""`code` hands this function to the user as it is."""

from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf


def in_groups(step: Callable[[Any], Any], size: int) -> Callable[[Any], Iterator[Any]]:
    """Return a function that trains on a dataset, `size` steps a call, and yields their results."""
    one = tf.function(step)

    def several(batches: Any) -> Any:
        like = one.get_concrete_function(batches.element_spec).structured_outputs
        like = () if like is None else like
        kept = [
            tf.TensorArray(part.dtype, size, element_shape=()) for part in tf.nest.flatten(like)
        ]
        taken = tf.constant(0)
        for batch in batches:
            results = tf.nest.flatten(one(batch))
            kept = [array.write(taken, results[at]) for at, array in enumerate(kept)]
            taken += 1
            if taken == size:
                break
        columns = [tf.unstack(array.stack(), size) for array in kept]
        rows = [[column[at] for column in columns] for at in range(size)]
        return taken, [tf.nest.pack_sequence_as(like, row) for row in rows]

    graph = tf.function(several)

    def train(data: Any) -> Iterator[Any]:
        batches = iter(data)
        taken = size
        while taken == size:
            count, results = graph(batches)
            taken = int(count)
            yield from results[:taken]

    return train
