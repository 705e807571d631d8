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
    """Return up to `count` places from the first to the last, in an order in which any first few lie far apart."""
    count = min(count, length)
    evenly = np.array([at * (length - 1) // max(1, count - 1) for at in range(count)], "int64")
    by_reversed_bits = sorted(range(1, count - 1), key=lambda at: f"{at:032b}"[::-1])
    order = [0, count - 1, *by_reversed_bits] if count > 1 else list(range(count))
    return evenly[order]


def across(pipeline: Stage, count: int) -> Stage:
    """Return the pipeline on about `count` rows from all over its source, for one pass without shuffles or caches."""
    chain = pipeline.chain()
    placed = (
        index for index, stage in enumerate(chain) if _has_places(stage) and _length(stage) > 0
    )
    index = max(placed, default=None)
    start = (
        samples.without_waits(chain[0])
        if index is None
        else _at(chain[index], positions(_length(chain[index]), count))
    )
    rest = [stage for stage in chain[(index or 0) + 1 :] if stage.kind not in _LEFT_OUT]
    # Records that come from files or from a generator can only be read in their order.
    reading = max((at + 1 for at, stage in enumerate(rest) if stage.kind in _EXPANDING), default=0)
    if reading or index is None:
        start, rest = _thinned(linked([start, *rest[:reading]]), count), rest[reading:]
    sample = linked([start, *rest])
    may_drop = (
        stage.kind not in {*_MAPPING, "batch"} or stage.arguments.get("drop_remainder")
        for stage in rest
    )
    if (reading or any(may_drop)) and next(iter(build(sample)), None) is None:
        return then(samples.without_waits(pipeline), "take", count=count)
    return sample


def _length(stage: Stage) -> int:
    return int(build(stage).cardinality())


def _has_places(stage: Stage) -> bool:
    """Whether any of its elements can be had without reading the earlier ones."""
    if stage.kind == "slices":
        return all(
            isinstance(part, tf.Tensor | tf.RaggedTensor)
            for part in tf.nest.flatten(stage.arguments["tensors"])
        )
    if stage.kind in _MAPPING | _KEEPING_PLACES | {"skip", "shard", "repeat", "zip", "concatenate"}:
        needs_length = stage.kind in {"repeat", "concatenate"}
        return all(
            _has_places(part) and not (needs_length and _length(part) <= 0) for part in stage.inputs
        )
    return stage.kind in {"range", "tensors"}


def _at(stage: Stage, places: Any) -> Stage:
    """Return a stage with the elements at these places, as they would be without shuffles."""
    arguments, upstream = stage.arguments, stage.input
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
        first = _length(upstream)
        second = _at(arguments["dataset_to_concatenate"], places[places >= first] - first)
        branches = [build(_at(upstream, places[places < first])), build(second)]
        choices = tf.data.Dataset.from_tensor_slices((places >= first).astype("int64"))
        return source(tf.data.Dataset.choose_from_datasets(branches, choices), "cached")
    if stage.kind == "skip":
        places = places + arguments["count"]
    elif stage.kind == "shard":
        places = places * arguments["num_shards"] + arguments["index"]
    elif stage.kind == "repeat":
        places = places % _length(upstream)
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
    """Return `held_sample` as fresh copies in each pass, since Python may write into the arrays that it gets."""

    def copy(part: Any) -> Any:
        return (
            tf.raw_ops.DeepCopy(x=part)
            if isinstance(part, tf.Tensor) and part.dtype != tf.string
            else part
        )

    def copies(*parts: Any) -> Any:
        return tf.nest.pack_sequence_as(spec, list(map(copy, tf.nest.flatten(parts))))

    sample = held_sample(stage, count, seconds, least)
    spec = build(sample).element_spec
    return then(sample, "map", map_func=tf.autograph.experimental.do_not_convert(copies))


def held_sample(stage: Stage, count: int, seconds: float, least: int = 2) -> Stage:
    """Return up to `count` elements from all over a stage, in memory, so that each pass gives the same ones."""
    sample = then(across(stage, count), "take", count=count)
    return samples.held(sample, sum(1 for _ in within(on_demand(sample), seconds, least)))
