"""Add up what training holds, from the sizes of tensors."""

import math
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from workbench.capture.building import build
from workbench.capture.describe import optimizers_of, training_rows
from workbench.capture.stages import Stage, batch_stages, without
from workbench.compat import keras_2, keras_private
from workbench.compat.interfaces import ModelLike
from workbench.compat.libraries import is_a, is_keras_2, overrides, weights_of
from workbench.protocol.job import Job
from workbench.questions.capacity.calls import AddUpSizes, Sizes
from workbench.questions.capacity.record import Footprint
from workbench.worker.activations import size, trace_step
from workbench.worker.feed import steps_in
from workbench.worker.pipeline import samples
from workbench.worker.rewrites import proof
from workbench.worker.setup import Setup

# Batches assumed in an AUTOTUNE prefetch buffer, which grows only while the model waits.
_AUTOTUNED_BUFFER = 2
_COUNTING_SECONDS = 3.0
# Examples in a batch of data that repeats; any larger one would only take long.
_MOST_REPEATED = 2**16


@AddUpSizes.handler
def add_up_sizes(job: Job[Sizes], _: AddUpSizes) -> Sizes:
    setup = Setup(job.workload, job.config).apply()
    model, batch = setup.model, next(iter(setup.quick_batches()))
    tensors = [
        part
        for part in tf.nest.flatten(batch, expand_composites=True)
        if isinstance(part, tf.Tensor)
    ]
    rows = next(
        part.shape[0] for part in tf.nest.flatten(batch) if part is not None and part.shape.rank
    )
    notes: list[str] = []
    activations = _activations(model, batch, notes)
    footprint = Footprint(
        batch_size=int(rows),
        weights=_bytes(weights_of(model)),
        gradients=_bytes(model.trainable_weights),
        optimizer=_optimizer_state(model),
        activations=activations,
        batch=sum(map(size, tensors)),
        buffers=_buffers(setup.pipeline) if setup.pipeline else 0,
        data=_data(setup),
    )
    return Sizes(footprint, _largest_batch(setup, int(rows)), notes)


def _largest_batch(setup: Setup, own: int) -> int | None:
    """All the examples.

    A map before the batch stage makes room for a whole batch, however few there are.
    """
    if not setup.pipeline:
        steps = steps_in(setup.arguments)
        return (
            training_rows(setup.arguments)
            if "batch_size" in setup.arguments
            else steps and steps * own
        )
    pipeline = samples.without_waits(setup.pipeline)
    once = without(pipeline, "repeat")
    stage = next((stage for stage in batch_stages(once) if stage.kind == "batch"), None)
    count = samples.length(stage.input if stage and stage.input else once, _COUNTING_SECONDS)
    examples = count and count * (1 if stage else own)
    repeats = any(
        stage.kind == "repeat" for batch in batch_stages(pipeline) for stage in batch.walk()
    )
    is_endless = build(once).cardinality() == tf.data.INFINITE_CARDINALITY
    return max(examples or 0, _MOST_REPEATED) if (repeats and examples) or is_endless else examples


def _bytes(variables: list[Any]) -> int:
    return sum(
        math.prod(variable.shape) * tf.as_dtype(variable.dtype).size for variable in variables
    )


def _activations(model: ModelLike, batch: Any, notes: list[str]) -> dict[str, int]:
    if is_a(model, "Model") and (not overrides(model, "call") or model.run_eagerly):
        return {}
    try:
        with proof.failing_as("the step cannot be traced"):
            forward = (
                proof.forward_on(model, batch) if is_a(model, "Model") else trace_step(model, batch)
            )
    except proof.Unproven as reason:
        notes.append(f"Activations are not listed, since {reason}.")
        return {}
    held: dict[str, int] = {}
    counted: set[Any] = set()
    # Nested layers come first, so each operation counts for its innermost layer.
    for call in forward.calls:
        own = [op for op in call.operations if op not in counted]
        counted.update(own)
        held[call.layer.name] = held.get(call.layer.name, 0) + forward.held(own)
    return {name: count for name, count in held.items() if count}


def _optimizer_state(model: ModelLike) -> int:
    optimizers = list(optimizers_of(model).values())
    if optimizers and is_keras_2(optimizers[0]):
        return _bytes(keras_2.optimizer_variables(optimizers[0], model.trainable_weights))
    if optimizers and not all(optimizer.built for optimizer in optimizers):
        # Several optimizers divide the variables among them, so one built on all variables has
        # about their size.
        optimizers = [keras_private.unbuilt_copy(optimizers[0], 1.0)]
        optimizers[0].build(model.trainable_weights)
    return sum(_bytes(optimizer.variables) for optimizer in optimizers)


def _buffers(pipeline: Stage) -> int:
    total = 0.0
    for stage in pipeline.walk():
        if (
            stage.input is None
            or stage.kind not in {"cache", "shuffle", "prefetch"}
            or stage.arguments.get("filename")
        ):
            continue
        # Its buffer only points into the cache.
        if stage.kind == "shuffle" and stage.input.kind == "cache":
            continue
        upstream, count = samples.without_waits(stage.input), stage.arguments.get("buffer_size", -1)
        if stage.kind == "prefetch":
            count = count if count > 0 else _AUTOTUNED_BUFFER
        else:
            count = min(
                [number for number in (count, samples.length(upstream) or 0) if number > 0],
                default=0,
            )
        total += count * samples.element_bytes(upstream)
    return round(total)


def _data(setup: Setup) -> int:
    arguments = setup.arguments
    held = [arguments.get(name) for name in ("x", "y", "sample_weight")]
    if setup.pipeline:
        held = [
            stage.arguments["tensors"]
            for stage in setup.pipeline.walk()
            if "tensors" in stage.arguments
        ]
    arrays = keras.tree.flatten(held)
    return sum(
        a.nbytes if isinstance(a, np.ndarray) else size(a) if isinstance(a, tf.Tensor) else 0
        for a in arrays
    )
