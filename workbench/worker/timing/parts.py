"""Experiments that time one part of a step: the input without the model, or the model without the input."""

import time
from typing import Any

import tensorflow as tf

from workbench.capture.building import source
from workbench.compat import keras_private
from workbench.compat.interfaces import ModelLike
from workbench.protocol.calls import TimedPart
from workbench.worker.loop import Loop
from workbench.worker.loops.running import OwnLoop
from workbench.worker.pipeline import samples
from workbench.worker.setup import Setup

_HELD_BATCHES, _HELD_SECONDS, _HELD_BYTES = 8, 0.3, 50_000_000
_LONG_CALL = 0.15  # seconds


def isolated(setup: Setup, part: TimedPart, fused: int) -> Loop:
    """`fused` is the number of steps in a call, for the parts that leave the launch of each step out."""
    if part in {"held", "fused"}:
        setup.arguments = held_arguments(setup)
    if setup.workload.capabilities.has_fit:
        _isolate_in_fit(setup.model, part, fused)
    if isinstance(loop := setup.new_loop(), OwnLoop):
        loop.isolate(part, fused)
    return loop


def _isolate_in_fit(model: ModelLike, part: TimedPart, fused: int) -> None:
    if part == "input":
        keras_private.set_attribute(model, "train_step", lambda _: {"loss": tf.zeros([])})
        # No step ever builds the metrics.
        keras_private.set_attribute(model, "get_metrics_result", dict)
        model.jit_compile = False
    if part in {"input", "fused"} and model.distribute_strategy.num_replicas_in_sync == 1:
        model.run_eagerly = False
        model.steps_per_execution = max(fused, model.steps_per_execution)


def shorten_calls(setup: Setup) -> None:
    """Fuse fewer steps where the data makes a call long.

    Launching such a call takes under 1% of it either way.
    """
    model, pipeline = setup.model, setup.pipeline
    if (
        pipeline
        and model.steps_per_execution > 2
        and not any(stage.kind == "cache" for stage in pipeline.walk())
    ):
        seconds = samples.pace(
            samples.without_waits(pipeline), 0.05, model.steps_per_execution
        ).seconds_for(1)
        model.steps_per_execution = max(
            2, min(model.steps_per_execution, int(_LONG_CALL / seconds))
        )


def held_arguments(setup: Setup) -> dict[str, Any]:
    """Endless data from a few batches in memory.

    Several stand for batches of varying length; XLA gets one.
    """
    batches = setup.quick_batches()
    count, size, deadline = 0, 0, time.perf_counter() + _HELD_SECONDS
    for batch in batches.take(1 if setup.model.jit_compile else _HELD_BATCHES):
        count += 1
        parts = tf.nest.flatten(batch, expand_composites=True)
        size += sum(
            part.shape.num_elements() * part.dtype.size
            for part in parts
            if isinstance(part, tf.Tensor)
        )
        if size > _HELD_BYTES or time.perf_counter() > deadline:
            break
    held = samples.filled(batches.take(count).cache())
    options = tf.data.Options()
    # A thread between memory and the model only costs.
    options.experimental_optimization.inject_prefetch = False
    return {"x": source(held.repeat().with_options(options), "cached"), "shuffle": False}
