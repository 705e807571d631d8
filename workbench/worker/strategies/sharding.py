"""Every worker draws the same batches, and takes every n-th row of each: together they see what one device would."""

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
    return dataset.map(lambda *batch: shard_of(_whole(batch), index, count))


def sharded_early(pipeline: Stage, index: int, count: int) -> Any | None:
    """The same rows, chosen before the maps that lead up to the batch stage.

    None where that cannot be.
    """
    chain = pipeline.chain()
    last = max(place for place, stage in enumerate(chain) if stage.kind not in _PER_ELEMENT)
    batch, size = chain[last], chain[last].arguments.get("batch_size")
    if batch.kind != "batch" or not isinstance(size, int) or size % count:
        return None
    if "padded_shapes" in batch.arguments:  # a shard alone would be padded to another length
        return None
    cut = 1 + max(place for place in range(last) if chain[place].kind not in _PER_ELEMENT)
    elements = int(build(chain[cut - 1]).cardinality())
    # A worker could not tell that the others have one batch more.
    if elements == tf.data.UNKNOWN_CARDINALITY:
        return None
    if elements > 0 and batch.arguments["drop_remainder"]:
        elements -= elements % size
    whole = then(source(build(chain[cut - 1]), "opaque"), "take", count=elements)
    own = then(whole, "shard", num_shards=count, index=index)
    smaller = batch.changed(batch_size=size // count, drop_remainder=False)
    rest = [*chain[cut:last], smaller, *chain[last + 1 :]]
    dataset = build(linked([own, *rest]))
    # The last batch has no row for it.
    if elements > 0 and int(dataset.cardinality()) < math.ceil(elements / size):
        empty = tf.nest.map_structure(_without_rows, dataset.element_spec)
        if any(part is None for part in tf.nest.flatten(empty)):
            return None
        return dataset.concatenate(tf.data.Dataset.from_tensors(empty))
    return dataset


def _without_rows(spec: Any) -> Any:
    plain = isinstance(spec, tf.TensorSpec) and spec.shape.rank
    return tf.zeros([0, *(size or 0 for size in spec.shape[1:])], spec.dtype) if plain else None


def in_fixed_order(pipeline: Stage, random_in_order: bool) -> Stage:
    """Make the order deterministic.

    With `random_in_order`, an element gets the same random draws in every process.
    """

    def fixed(stage: Stage) -> Stage:
        if stage.arguments.get("deterministic") is False:
            stage = stage.changed(deterministic=True)
        draws = any("Random" in name or "Assign" in name for name in stage.operations)
        if (
            random_in_order
            and draws
            and stage.kind == "map"
            and stage.arguments.get("num_parallel_calls")
        ):
            return stage.changed(
                num_parallel_calls=None, deterministic=None, use_unbounded_threadpool=False
            )
        return stage

    pipeline = pipeline.rewritten(fixed)
    if any(stage.kind == "options" for stage in pipeline.walk()):
        options = tf.data.Options()
        options.deterministic = True
        return then(pipeline, "with_options", options=options)
    return pipeline


def _whole(batch: tuple[Any, ...]) -> Any:
    return batch if len(batch) > 1 else batch[0]
