"""Every worker draws the same batches, and takes every n-th row of each.

Together they see what one device would.
"""

import math
from typing import Any

import tensorflow as tf

from workbench.capture.building import build, source, then
from workbench.capture.stages import Stage, linked

_PER_ELEMENT = frozenset({"map", "prefetch", "options", "ragged"})


def shard_of(batch: Any, index: int, count: int) -> Any:
    def taken(part: Any) -> Any:
        if isinstance(part, tf.SparseTensor):
            return tf.sparse.from_dense(tf.sparse.to_dense(tf.sparse.reorder(part))[index::count])
        return part[index::count] if part.shape.rank else part

    return tf.nest.map_structure(taken, batch)


def cut_batches(dataset: Any, index: int, count: int) -> Any:
    """Shard the finished batches.

    This works for any data, at the cost that every worker prepares every row.
    """
    # tf.data passes the parts of a tuple as several arguments.
    return dataset.map(lambda *parts: shard_of(parts if len(parts) > 1 else parts[0], index, count))


def sharded_early(pipeline: Stage, index: int, count: int) -> Any | None:
    """Return the rows of `cut_batches`, but chosen before the maps that lead up to `batch`.

    Return None for a pipeline that does not allow it.
    """
    chain = pipeline.chain()
    *earlier, last = [place for place, stage in enumerate(chain) if stage.kind not in _PER_ELEMENT]
    batch = chain[last]
    size = batch.arguments.get("batch_size")
    if batch.kind != "batch" or not isinstance(size, int) or size % count:
        return None
    if "padded_shapes" in batch.arguments:  # a shard alone would be padded to another length
        return None
    before_maps = build(chain[earlier[-1]])
    elements = int(before_maps.cardinality())
    # A worker could not tell that the others have one batch more.
    if elements == tf.data.UNKNOWN_CARDINALITY:
        return None
    if elements > 0 and batch.arguments["drop_remainder"]:
        elements -= elements % size
    own = source(before_maps.take(elements).shard(count, index), "opaque")
    chain[last] = batch.changed(batch_size=size // count, drop_remainder=False)
    dataset = build(linked([own, *chain[earlier[-1] + 1 :]]))
    # If the last batch has no row for this worker, the worker still has to take that step.
    if elements > 0 and int(dataset.cardinality()) < math.ceil(elements / size):
        empty = tf.nest.map_structure(_without_rows, dataset.element_spec)
        if any(part is None for part in tf.nest.flatten(empty)):
            return None
        return dataset.concatenate(tf.data.Dataset.from_tensors(empty))
    return dataset


def _without_rows(spec: Any) -> Any:
    if isinstance(spec, tf.TensorSpec) and spec.shape.rank:
        return tf.zeros([0, *(size or 0 for size in spec.shape[1:])], spec.dtype)
    return None


def in_fixed_order(pipeline: Stage, random_in_order: bool) -> Stage:
    """Make the order deterministic.

    With `random_in_order`, an element gets the same random draws in every process.
    """

    def fixed(stage: Stage) -> Stage:
        is_parallel_map = stage.kind == "map" and stage.arguments.get("num_parallel_calls")
        draws = any("Random" in name or "Assign" in name for name in stage.operations)
        if random_in_order and is_parallel_map and draws:
            return stage.changed(
                num_parallel_calls=None, deterministic=None, use_unbounded_threadpool=False
            )
        if stage.arguments.get("deterministic") is False:
            return stage.changed(deterministic=True)
        return stage

    pipeline = pipeline.rewritten(fixed)
    if any(stage.kind == "options" for stage in pipeline.walk()):
        options = tf.data.Options()
        options.deterministic = True
        return then(pipeline, "with_options", options=options)
    return pipeline
