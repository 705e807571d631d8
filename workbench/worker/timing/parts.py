"""Prepare a burst that is cheaper than the real step: on batches in memory, or in short calls."""

import time
from typing import Any

import tensorflow as tf

from workbench.capture.building import source
from workbench.worker.pipeline import samples
from workbench.worker.setup import Setup

_HELD_BATCHES = 8
_HELD_SECONDS = 0.3
_HELD_BYTES = 50_000_000
_LONG_CALL = 0.15  # seconds


def shorten_calls(setup: Setup) -> None:
    """Fuse fewer steps where the data makes a call long.

    Launching such a call takes under 1% of it either way.
    """
    fused = setup.model.steps_per_execution
    if setup.pipeline and fused > 2 and not samples.has_stage(setup.pipeline, "cache"):
        seconds = samples.pace(samples.without_waits(setup.pipeline), 0.05, fused).seconds_for(1)
        setup.model.steps_per_execution = max(2, min(fused, int(_LONG_CALL / seconds)))


def held_arguments(setup: Setup) -> dict[str, Any]:
    """Return arguments of `fit` with endless data, from a few batches in memory.

    Several batches stand for those of varying length. XLA gets only one.
    """
    batches = setup.quick_batches()
    count = size = 0
    deadline = time.perf_counter() + _HELD_SECONDS
    for batch in batches.take(1 if setup.model.jit_compile else _HELD_BATCHES):
        count += 1
        for part in tf.nest.flatten(batch, expand_composites=True):
            if isinstance(part, tf.Tensor):
                size += part.shape.num_elements() * part.dtype.size
        if size > _HELD_BYTES or time.perf_counter() > deadline:
            break
    held = samples.filled(batches.take(count).cache())
    options = tf.data.Options()
    # A thread between memory and the model only costs.
    options.experimental_optimization.inject_prefetch = False
    return {"x": source(held.repeat().with_options(options), "cached"), "shuffle": False}
