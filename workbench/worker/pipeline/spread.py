"""Samples from all over the data, which is often sorted by class or by length."""

import time
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from workbench.capture.building import build, source, then, without_optimizations
from workbench.capture.stages import Stage, linked
from workbench.worker.pipeline import samples

_SCAN_SECONDS = 0.2  # for a source that can only be read from its start
_MAPPING = frozenset({"map", "ragged", "options"})
_EXPANDING = frozenset({"flat_map", "interleave"})
_KEEPING_PLACES = frozenset({"take", "shuffle", "cache", "prefetch", "assert_cardinality"})
# These mean nothing on a sample.
_LEFT_OUT = _KEEPING_PLACES | {"repeat", "skip", "shard", "take_while"}


def positions(length: int, count: int) -> Any:
    """Return up to `count` evenly spaced places, ordered so that any first few lie far apart."""
    count = min(count, length)
    evenly = np.array([at * (length - 1) // max(1, count - 1) for at in range(count)], "int64")
    by_reversed_bits = sorted(range(1, count - 1), key=lambda at: f"{at:032b}"[::-1])
    order = [0, count - 1, *by_reversed_bits] if count > 1 else list(range(count))
    return evenly[order]


def across(pipeline: Stage, count: int) -> Stage:
    """Return one pass of the pipeline on about `count` rows from all over its source.

    It has no shuffles and no caches.
    """
    start, *rest = pipeline.chain()
    start = samples.without_waits(start)
    indexable = [
        stage for stage in pipeline.chain() if _has_places(stage) and samples.cardinality(stage) > 0
    ]
    if indexable:
        last = indexable[-1]
        start = _at(last, positions(samples.cardinality(last), count))
        rest = pipeline.chain()[len(last.chain()) :]
    rest = [stage for stage in rest if stage.kind not in _LEFT_OUT]
    # Records that come from files or from a generator can only be read in their order.
    reading = max((at + 1 for at, stage in enumerate(rest) if stage.kind in _EXPANDING), default=0)
    if reading or not indexable:
        start = _thinned(linked([start, *rest[:reading]]), count)
        rest = rest[reading:]
    sample = linked([start, *rest])
    may_be_empty = reading or any(
        stage.kind not in {*_MAPPING, "batch"} or stage.arguments.get("drop_remainder")
        for stage in rest
    )
    if may_be_empty and next(iter(build(sample)), None) is None:
        return then(samples.without_waits(pipeline), "take", count=count)
    return sample


def _has_places(stage: Stage) -> bool:
    """Tell whether any of its elements can be had without reading the earlier ones."""
    if stage.kind == "slices":
        return all(
            isinstance(part, tf.Tensor | tf.RaggedTensor)
            for part in tf.nest.flatten(stage.arguments["tensors"])
        )
    if stage.kind in _MAPPING | _KEEPING_PLACES | {"skip", "shard", "repeat", "zip", "concatenate"}:
        needs_length = stage.kind in {"repeat", "concatenate"}
        return all(
            _has_places(part) and not (needs_length and samples.cardinality(part) <= 0)
            for part in stage.inputs
        )
    return stage.kind in {"range", "tensors"}


def _at(stage: Stage, places: Any) -> Stage:
    """Return a stage with the elements at these places, as they would be without shuffles."""
    arguments = stage.arguments
    upstream = stage.input
    if stage.kind == "slices":
        return stage.changed(
            tensors=tf.nest.map_structure(
                lambda part: tf.gather(part, places), arguments["tensors"]
            )
        )
    if stage.kind == "range":
        values = tf.cast(arguments["start"] + arguments["step"] * places, arguments["output_type"])
        return source(tf.data.Dataset.from_tensor_slices(values), "cached")
    if stage.kind == "tensors":
        return then(stage, "repeat", count=len(places))
    if upstream is None or stage.kind in _MAPPING:
        return stage.with_inputs(lambda part: _at(part, places))
    if stage.kind == "concatenate":
        first = samples.cardinality(upstream)
        second = _at(arguments["dataset_to_concatenate"], places[places >= first] - first)
        branches = [build(_at(upstream, places[places < first])), build(second)]
        choices = tf.data.Dataset.from_tensor_slices((places >= first).astype("int64"))
        return source(tf.data.Dataset.choose_from_datasets(branches, choices), "cached")
    if stage.kind == "skip":
        places = places + arguments["count"]
    elif stage.kind == "shard":
        places = places * arguments["num_shards"] + arguments["index"]
    elif stage.kind == "repeat":
        places = places % samples.cardinality(upstream)
    return _at(upstream, places)


def _thinned(records: Stage, count: int) -> Stage:
    """Return every n-th of the elements that a source gives in a moment, in another order."""
    reached = max(1, samples.pace(records, _SCAN_SECONDS).elements)
    thinned = then(records, "shard", num_shards=max(1, reached // count), index=0)
    mixed = then(
        thinned,
        "shuffle",
        buffer_size=min(reached, 2 * count),
        seed=0,
        reshuffle_each_iteration=False,
    )
    return then(mixed, "take", count=count)


def within(dataset: Any, seconds: float, least: int) -> Iterator[Any]:
    """Yield the elements that come in so many seconds after the first, and at least `least`."""
    deadline = None
    for count, element in enumerate(dataset, 1):
        yield element
        deadline = deadline or time.perf_counter() + seconds
        if count >= least and time.perf_counter() > deadline:
            return


def on_demand(stage: Stage) -> Any:
    """Return the stage's dataset, which computes no element before it is asked for."""
    return build(without_optimizations(stage, "inject_prefetch"))


def repeatable_sample(stage: Stage, count: int, seconds: float, least: int = 2) -> Stage:
    """Return `held_sample` as fresh copies in each pass, since Python may write into them."""

    def copy(part: Any) -> Any:
        if isinstance(part, tf.Tensor) and part.dtype != tf.string:
            return tf.raw_ops.DeepCopy(x=part)
        return part

    def copies(*parts: Any) -> Any:
        return tf.nest.pack_sequence_as(spec, list(map(copy, tf.nest.flatten(parts))))

    sample = held_sample(stage, count, seconds, least)
    spec = build(sample).element_spec
    return then(sample, "map", map_func=tf.autograph.experimental.do_not_convert(copies))


def held_sample(stage: Stage, count: int, seconds: float, least: int = 2) -> Stage:
    """Hold up to `count` elements from all over a stage in memory, the same ones in each pass."""
    sample = then(across(stage, count), "take", count=count)
    in_time = sum(1 for _ in within(on_demand(sample), seconds, least))
    return source(samples.filled(build(sample).take(in_time).cache()), "cached")
