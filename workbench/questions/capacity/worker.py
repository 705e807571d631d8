"""Add up what training holds, from the sizes of tensors."""

import collections
import math
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from workbench.capture.building import build
from workbench.capture.capabilities import Capabilities
from workbench.capture.describe import optimizers_of, training_rows
from workbench.capture.stages import batch_stages, without
from workbench.compat import image_flows, keras_private
from workbench.compat.interfaces import ModelLike
from workbench.compat.libraries import overrides, weights_of
from workbench.protocol.job import Job
from workbench.questions.capacity.calls import AddUpSizes, Sizes
from workbench.questions.capacity.record import Footprint
from workbench.worker.activations import size, trace_step
from workbench.worker.feed import steps_in
from workbench.worker.pipeline import samples
from workbench.worker.rewrites import proof
from workbench.worker.setup import Setup
from workbench.worker.timing.cached_flows import FlowStandIns

# Batches assumed in an AUTOTUNE prefetch buffer, which grows only while the model waits.
_AUTOTUNED_BUFFER = 2
_COUNTING_SECONDS = 3.0
# The most examples in a batch of data that repeats. Any larger batch would only take long.
_MOST_REPEATED = 2**16


@AddUpSizes.handler
def add_up_sizes(job: Job[Sizes], _: AddUpSizes) -> Sizes:
    setup = Setup(job.workload, job.config).apply()
    model = setup.model
    batch = next(iter(setup.quick_batches()))
    own = next(
        int(part.shape[0])
        for part in tf.nest.flatten(batch)
        if part is not None and part.shape.rank
    )
    notes = []
    try:
        activations = _activations(model, batch, job.workload.capabilities)
    except proof.Unproven as reason:
        activations = {}
        notes.append(f"Activations are not listed, since {reason}.")
    optimizers = list(optimizers_of(model).values())
    footprint = Footprint(
        batch_size=own,
        weights=_bytes(weights_of(model)),
        gradients=_bytes(model.trainable_weights),
        optimizer=_bytes(keras_private.optimizer_state(optimizers, model.trainable_weights)),
        activations=activations,
        batch=_array_bytes(tf.nest.flatten(batch, expand_composites=True)),
        buffers=_buffers(setup),
        data=_array_bytes(_users_arrays(setup)),
    )
    return Sizes(footprint, _largest_batch(setup, own), notes)


def _largest_batch(setup: Setup, own: int) -> int | None:
    """Return the number of examples, if it can be found.

    No larger batch may be tried: a map before the batch stage makes room for a whole batch, however
    few examples there are.
    """
    if not setup.pipeline:
        if "batch_size" in setup.arguments:
            return training_rows(setup.arguments)
        steps = steps_in(setup.arguments)
        return steps * own if steps else None
    pipeline = samples.without_waits(setup.pipeline)
    once = without(pipeline, "repeat")
    unbatched = next((stage.input for stage in batch_stages(once) if stage.kind == "batch"), None)
    examples = samples.length(unbatched or once, _COUNTING_SECONDS) or 0
    if unbatched is None:
        examples *= own
    repeats = any(
        stage.kind == "repeat" for batch in batch_stages(pipeline) for stage in batch.walk()
    )
    is_endless = build(once).cardinality() == tf.data.INFINITE_CARDINALITY
    if (repeats and examples) or is_endless:
        return max(examples, _MOST_REPEATED)
    return examples or None


def _bytes(variables: list[Any]) -> int:
    return sum(
        math.prod(variable.shape) * tf.as_dtype(variable.dtype).size for variable in variables
    )


def _activations(model: ModelLike, batch: Any, capabilities: Capabilities) -> dict[str, int]:
    with proof.failing_as("the step cannot be traced"):
        if not capabilities.has_one_model:
            forward = trace_step(model, batch)
        elif overrides(model, "call") and not model.run_eagerly:
            forward = proof.forward_on(model, batch)
        else:
            return {}
    held = collections.Counter[str]()
    counted: set[Any] = set()
    # Nested layers come first, so each operation counts for its innermost layer.
    for call in forward.calls:
        own = [op for op in call.operations if op not in counted]
        counted.update(own)
        held[call.layer.name] += forward.held(own)
    return {name: count for name, count in held.items() if count}


def _buffers(setup: Setup) -> int:
    if image_flows.is_cached(setup.arguments["x"]):
        return FlowStandIns(setup.arguments["x"]).full_bytes
    total = 0.0
    for stage in setup.pipeline.walk() if setup.pipeline else ():
        if stage.input is None or stage.kind not in {"cache", "shuffle", "prefetch"}:
            continue
        only_points_into_cache = stage.kind == "shuffle" and stage.input.kind == "cache"
        if only_points_into_cache or stage.arguments.get("filename"):
            continue
        upstream = samples.without_waits(stage.input)
        count = stage.arguments.get("buffer_size", -1)
        if stage.kind != "prefetch":
            length = samples.length(upstream) or 0
            count = min((number for number in (count, length) if number > 0), default=0)
        elif count <= 0:
            count = _AUTOTUNED_BUFFER
        total += count * samples.element_bytes(upstream)
    return round(total)


def _users_arrays(setup: Setup) -> list[Any]:
    if setup.pipeline:
        return [stage.arguments.get("tensors") for stage in setup.pipeline.walk()]
    return [setup.arguments.get(name) for name in ("x", "y", "sample_weight")]


def _array_bytes(structure: Any) -> int:
    total = 0
    for part in keras.tree.flatten(structure):
        if isinstance(part, np.ndarray):
            total += part.nbytes
        elif isinstance(part, tf.Tensor):
            total += size(part)
    return total
