"""Apply batch_size, parallel_map, cache and prefetch to the stages of a pipeline."""

from typing import Any

import tensorflow as tf

from workbench.capture.building import build, then
from workbench.capture.stages import (
    AUTOTUNE,
    ONE_TO_ONE,
    Stage,
    batch_stages,
    data_branches,
    last_prefetch,
    linked,
    without,
)
from workbench.compat.datasets import rebatch
from workbench.config import Config
from workbench.protocol.messages import Readback
from workbench.worker.pipeline.caching import with_cache


def rewrite(pipeline: Stage, config: Config, readback: Readback) -> Stage:
    if config.cache is not None:
        pipeline = with_cache(pipeline, readback) if config.cache else without(pipeline, "cache")
    if config.batch_size:
        pipeline = _with_batch_size(pipeline, config.batch_size, readback)
    if config.parallel_map:
        pipeline = _with_parallel_map(pipeline, AUTOTUNE if config.parallel_map == "auto" else config.parallel_map)
    if config.prefetch is not None:
        pipeline = _with_prefetch(pipeline, AUTOTUNE if config.prefetch == "auto" else config.prefetch)
    return pipeline


def _with_batch_size(pipeline: Stage, size: int, readback: Readback) -> Stage:
    sizes = {stage.arguments["batch_size"] for stage in batch_stages(pipeline)}
    if len(sizes) == 1:
        old = sizes.pop()
        return pipeline if old == size else _resized(pipeline, old, size)
    specs = tf.nest.flatten(build(pipeline).element_spec)
    if not all(spec.shape.rank and spec.shape[1:].is_fully_defined() for spec in specs):
        readback.ignored["batch_size"] = (
            "no single batch stage sets it, and batches that may differ in shape cannot be cut and joined anew"
        )
        return pipeline
    readback.notes.append("No batch stage sets the batch size, so the batches are cut and joined anew by rebatch.")
    chain = pipeline.chain()
    last = chain.index(prefetch) if (prefetch := last_prefetch(pipeline)) else len(chain)
    return linked([*chain[:last], Stage("rebatch", rebatch, {"batch_size": size}), *chain[last:]])


def _resized(stage: Stage, old: int, new: int) -> Stage:
    if stage.kind in {"batch", "rebatch"}:
        return stage.changed(batch_size=new)
    if stage.kind == "assert_cardinality" and stage.input:
        return _resized(stage.input, old, new)
    if stage.kind in {"take", "skip"} and stage.input and (batches := stage.arguments["count"]) > 0:
        # They count batches, and must keep the same examples.
        if moved := _before_batch(stage.changed(count=batches * old), stage.input):
            return _resized(moved, old, new)
        stage = stage.changed(count=max(1, round(batches * old / new)))
    branches = data_branches(stage)
    return stage.with_inputs(lambda branch: _resized(branch, old, new) if branch in branches else branch)


def _before_batch(cut: Stage, upstream: Stage) -> Stage | None:
    """`upstream` with `cut` just before its batch stage, if only one-to-one stages follow that."""
    if upstream.input is None:
        return None
    if upstream.kind in {"take", "skip"} and (batches := batch_stages(upstream)):
        inner = upstream.changed(count=upstream.arguments["count"] * batches[0].arguments["batch_size"])
        moved = _before_batch(inner, upstream.input)
        return moved and _before_batch(cut, moved)
    if upstream.kind == "batch":
        return upstream.after(cut.after(upstream.input))
    moved = _before_batch(cut, upstream.input) if upstream.kind in ONE_TO_ONE else None
    return moved and upstream.after(moved)


def _with_parallel_map(pipeline: Stage, calls: int) -> Stage:
    settings: dict[str, Any] = {"num_parallel_calls": calls, "force_synchronous": None}
    if calls == 1:
        settings = {"num_parallel_calls": None, "deterministic": None, "force_synchronous": True}

    def changed(stage: Stage) -> Stage:
        if stage.kind != "map":
            return stage
        # TensorFlow's own pool has a thread for each core, so calls that wait would overlap no further than that.
        waits = stage.calls_python or "ReadFile" in stage.operations
        unbounded = calls != 1 and (waits or stage.arguments.get("use_unbounded_threadpool", False))
        return stage.changed(**settings, use_unbounded_threadpool=unbounded)

    pipeline = pipeline.rewritten(changed)
    # Left alone, tf.data makes a serial map parallel by itself.
    return _without_optimizations(pipeline, "map_parallelization", "map_and_batch_fusion") if calls == 1 else pipeline


def _with_prefetch(pipeline: Stage, size: int) -> Stage:
    if size == 0:
        return _without_optimizations(without(pipeline, "prefetch"), "inject_prefetch")
    if last := last_prefetch(pipeline):
        return linked([stage.changed(buffer_size=size) if stage is last else stage for stage in pipeline.chain()])
    return then(pipeline, "prefetch", buffer_size=size)


def _without_optimizations(pipeline: Stage, *names: str) -> Stage:
    options = tf.data.Options()
    for name in names:
        setattr(options.experimental_optimization, name, False)
    return then(pipeline, "with_options", options=options)
