"""The outputs of a model's frozen part, for all the data or for a sample that stands for it."""

import math
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from workbench.capture.building import build, then, to_stage
from workbench.capture.describe import training_rows
from workbench.capture.stages import ONE_TO_ONE, Stage, batch_stages, without
from workbench.protocol.messages import Readback
from workbench.worker.feed import batch_size_of, examples_in, first_batches, is_arrays
from workbench.worker.pipeline.variation import why_examples_vary
from workbench.worker.rewrites.proof import Unproven
from workbench.worker.validation import chosen_rows

KEY = "precomputed"  # a worker's model takes {KEY: features} as well as its usual inputs
_SAMPLE_SECONDS, _COUNTING_SECONDS = 0.8, 3.0
_SELECTING = frozenset({"take", "skip", "shard", "take_while"})


@dataclass(frozen=True)
class Layout:
    """How one pass over the data becomes an epoch."""

    examples: int
    batch_size: int
    shuffle: dict[str, Any] | None  # the arguments of a pipeline's shuffle
    repeats: bool = False
    # That shuffle is the only one and has a seed, so the epochs' order can be repeated.
    keeps_order: bool = False


def layout_of(arguments: dict[str, Any], what: str, changing: Mapping[str, str]) -> Layout:
    """Raises Unproven unless every epoch has the same examples."""
    x, size = arguments["x"], batch_size_of(arguments)
    if is_arrays(x) and size:
        return Layout(training_rows(arguments), size, None)
    if not isinstance(x, Stage):
        raise Unproven(
            f"the {what} data is Python code, which may give other examples in each epoch"
        )
    if not size:
        raise Unproven(f"no single batch stage sets the size of the {what} batches")
    if reason := why_examples_vary(x, changing):
        raise Unproven(f"{reason}, so the frozen layers get other inputs in each epoch")
    stages = list(x.walk())
    shuffles = list(filter(_reshuffles, stages))
    repeats = [stage for stage in stages if stage.kind == "repeat"]
    for stage in stages:
        if stage.kind in _SELECTING and any(
            earlier in shuffles + repeats for earlier in stage.walk()
        ):
            raise Unproven(
                f"the {stage.kind} after a shuffle or a repeat picks other {what} examples in each"
                " epoch"
            )
    is_mixed = any(earlier in repeats for stage in shuffles for earlier in stage.walk())
    if is_mixed or any(stage.arguments["count"] not in {None, -1} for stage in repeats):
        raise Unproven(f"the {what} data repeats in a way that does not keep its passes apart")
    once = without(x, "repeat")
    whole = once.rewritten(
        lambda stage: stage.changed(drop_remainder=False) if stage.kind == "batch" else stage
    )
    if not (examples := examples_in({"x": whole}, size, _COUNTING_SECONDS)):
        raise Unproven(
            f"the {what} data could not be counted, so its features may not fit in memory"
        )
    if examples % size and any(stage.arguments.get("drop_remainder") for stage in batch_stages(x)):
        raise Unproven(f"drop_remainder would keep some {what} examples out of every epoch")
    if not shuffles:
        return Layout(examples, size, None, bool(repeats))
    buffers = [
        stage.arguments["buffer_size"] * (size if batch_stages(stage) else 1) for stage in shuffles
    ]
    buffer = max(buffers) if min(buffers) > 0 else examples
    shuffle = {"buffer_size": min(buffer, examples), "seed": shuffles[-1].arguments["seed"]}
    return Layout(
        examples,
        size,
        shuffle,
        bool(repeats),
        len(shuffles) == 1 and _can_be_undone(shuffles[0], x),
    )


def _reshuffles(stage: Stage) -> bool:
    return stage.kind == "shuffle" and stage.arguments["reshuffle_each_iteration"] is not False


def _can_be_undone(shuffle: Stage, pipeline: Stage) -> bool:
    """Whether it has a seed, and orders the very examples that the pipeline gives."""
    chain = pipeline.chain()
    if shuffle.arguments["seed"] is None or shuffle not in chain:
        return False
    later = [
        stage.kind
        for stage in chain[chain.index(shuffle) + 1 :]
        if stage.kind not in {*ONE_TO_ONE, "repeat"}
    ]
    return later == ["batch"]


class Extractor:
    def __init__(self, frozen: Any, batch_size: int, readback: Readback, needs_all: bool) -> None:
        self._function = tf.function(frozen, autograph=False)
        self._batch_size, self._readback, self._needs_all = batch_size, readback, needs_all

    def replaced(
        self, arguments: dict[str, Any], layout: Layout, is_training: bool
    ) -> dict[str, Any]:
        """The arguments with features in the place of the inputs."""
        if is_arrays(arguments["x"]):
            inputs = first_batches(
                {"x": arguments["x"], "batch_size": self._batch_size, "shuffle": False}
            )
            (features,), count = self._extract(inputs, layout.examples, is_training)
            return arguments | chosen_rows({"x": features}, np.arange(layout.examples) % count)
        once = without(arguments["x"], "repeat")
        if layout.keeps_order:
            once = once.rewritten(
                lambda stage: stage.input if stage.input and _reshuffles(stage) else stage
            )
        inputs = (
            (build(once) if self._needs_all else first_batches({"x": once}))
            .unbatch()
            .batch(self._batch_size)
        )
        tensors, count = self._extract(inputs, layout.examples, is_training)
        rows: Stage = to_stage(
            tf.data.Dataset.from_tensor_slices(tensors if len(tensors) > 1 else tensors[0])
        )
        if count < layout.examples and not self._needs_all:
            rows = then(then(rows, "repeat"), "take", count=layout.examples)
        if layout.shuffle:
            rows = then(rows, "shuffle", **layout.shuffle, reshuffle_each_iteration=True)
        rows = then(rows, "repeat") if layout.repeats else rows
        return arguments | {"x": then(rows, "batch", batch_size=layout.batch_size)}

    def _extract(
        self, batches: Any, examples: int, is_training: bool
    ) -> tuple[tuple[Any, ...], int]:
        started, parts, ends = time.perf_counter(), [], list[float]()
        spec = batches.element_spec
        extract = self._function.get_concrete_function(spec[0] if isinstance(spec, tuple) else spec)
        is_sample = False
        for batch in batches:
            inputs, *rest = batch if isinstance(batch, tuple) else (batch,)
            if (
                is_sample := not self._needs_all
                and len(ends) > 2
                and ends[-1] - ends[0] > _SAMPLE_SECONDS
            ):
                break
            parts.append(tf.nest.map_structure(np.asarray, ({KEY: extract(inputs)}, *rest)))
            ends.append(time.perf_counter())
        tensors = tf.nest.map_structure(lambda *arrays: np.concatenate(arrays), *parts)
        count = len(tf.nest.flatten(tensors)[0])
        self._readback.preparing += time.perf_counter() - started
        if is_sample:
            batches_left = math.ceil(max(0, examples - count) / self._batch_size)
            self._readback.preparing += batches_left * (ends[-1] - ends[0]) / (len(ends) - 1)
        if is_sample and is_training:
            self._readback.extra_buffer_memory += round(bytes_in(tensors) * (examples / count - 1))
            note = (
                f"Features were computed for {count:,} of {examples:,} examples; time and memory"
                " are scaled up."
            )
            self._readback.label("extrapolated", note)
        return tensors, count


def bytes_in(tensors: Any) -> int:
    return sum(np.asarray(part).nbytes for part in keras.tree.flatten(tensors))
