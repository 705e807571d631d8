"""The `batch_size` knob.

A pipeline's batch stage changes in place, and its `take` and `skip` keep their examples.
"""

import math
from typing import Any

import keras
import tensorflow as tf

from workbench.capture.building import build
from workbench.capture.generators import GeneratorCall
from workbench.capture.live import restore_schedule
from workbench.capture.stages import (
    ONE_TO_ONE,
    Stage,
    batch_stages,
    data_branches,
    last_prefetch,
    linked,
)
from workbench.compat.datasets import rebatch
from workbench.compat.interfaces import ModelLike
from workbench.protocol.messages import Readback
from workbench.worker.editing.model import Edits
from workbench.worker.feed import batch_size_of, first_batch_rows, is_arrays, rescaled_steps
from workbench.worker.knobs.base import OWN_BATCHES, Arguments, DataKnob
from workbench.worker.restored import Restored


class BatchSize(DataKnob):
    names = ("batch_size",)
    py_dataset_attribute = "batch_size"

    def read(self, model: ModelLike, arguments: Arguments) -> dict[str, Any]:
        return {"batch_size": batch_size_of(arguments)}

    def obstacle(self, model: ModelLike, arguments: Arguments) -> str | None:
        x = arguments["x"]
        if isinstance(x, keras.utils.PyDataset) and not isinstance(
            getattr(x, "batch_size", None), int
        ):
            return "the PyDataset has no batch_size attribute to set"
        return OWN_BATCHES if isinstance(x, GeneratorCall) else None

    def change_pipeline(self, pipeline: Stage, value: int, readback: Readback) -> Stage:
        if (old := batch_size_of({"x": pipeline})) is None:
            return _rebatched(pipeline, value, readback)
        return pipeline if old == value else resized(pipeline, old, value)

    def change_other_data(self, arguments: dict[str, Any], value: int, readback: Readback) -> None:
        if not isinstance(data := arguments["x"], keras.utils.PyDataset):
            arguments["batch_size"] = value
        elif value != data.batch_size:
            own, batches = data.batch_size, data.num_batches
            data.batch_size = value
            # Either only __init__ reads batch_size, or the new size is larger than the data.
            if batches and batches > 1 and data.num_batches in {0, batches}:
                data.batch_size = own
                readback.ignored["batch_size"] = (
                    "the PyDataset's number of batches does not follow its batch_size"
                )

    def change_validation(self, validation: dict[str, Any], target: Restored) -> dict[str, Any]:
        """In the user's code, the validation follows this size if it has none of its own."""
        x, own = validation["x"], target.own_arguments["x"]
        if not (size := target.config.batch_size) or "batch_size" in target.readback.ignored:
            return validation
        if (
            is_arrays(x)
            and is_arrays(own)
            and "validation_batch_size" not in restore_schedule(target.workload)
        ):
            return validation if validation["steps"] else validation | {"batch_size": size}
        if isinstance(x, Stage) and shares_batch_line(x, own) and not validation["steps"]:
            return validation | {"x": resized(x, batch_size_of(validation) or size, size)}
        return validation

    def read_back(self, target: Restored) -> dict[str, Any]:
        size, first = batch_size_of(target.arguments), target.first_step
        # Fused steps can include a short last batch, so a declared size that explains their count
        # is kept.
        if first.steps == 1 or not size or math.ceil(first.examples / size) != first.steps:
            size = max(1, round(first.examples / first.steps))
        if (
            target.config.batch_size not in (None, size)
            and "batch_size" not in target.readback.ignored
        ):
            if size == first_batch_rows(target.own_arguments):
                target.readback.ignored["batch_size"] = (
                    f"the data gives the model batches of {size}"
                )
            else:
                target.readback.notes.append(f"The data gives the model batches of {size:,}.")
        return {"batch_size": size}

    def write(self, edits: Edits, target: Restored) -> None:
        super().write(edits, target)
        (source, fit), old, new = edits.program.fit, self.own, batch_size_of(target.arguments)
        if not isinstance(target.arguments["x"], Stage | keras.utils.PyDataset):
            source.set_argument(
                fit, "batch_size", 2, str(new), was=target.own_arguments.get("batch_size")
            )
        if (steps := target.own_arguments.get("steps_per_epoch")) and old and new and old != new:
            edits.program.set_steps_per_epoch(rescaled_steps(steps, old, new), was=steps)


def shares_batch_line(validation: Stage, training: Any) -> bool:
    sites = {stage.site for stage in training.walk()} if isinstance(training, Stage) else set()
    return any(stage.site and stage.site in sites for stage in batch_stages(validation))


def _rebatched(pipeline: Stage, size: int, readback: Readback) -> Stage:
    specs = tf.nest.flatten(build(pipeline).element_spec)
    if not all(spec.shape.rank and spec.shape[1:].is_fully_defined() for spec in specs):
        reason = (
            "no single batch stage sets it, and batches that may differ in shape cannot be cut and"
            " joined anew"
        )
        readback.ignored["batch_size"] = reason
        return pipeline
    readback.notes.append(
        "No batch stage sets the batch size, so the batches are cut and joined anew by rebatch."
    )
    chain = pipeline.chain()
    last = chain.index(prefetch) if (prefetch := last_prefetch(pipeline)) else len(chain)
    return linked([*chain[:last], Stage("rebatch", rebatch, {"batch_size": size}), *chain[last:]])


def resized(stage: Stage, old: int, new: int) -> Stage:
    if stage.kind in {"batch", "rebatch"}:
        return stage.changed(batch_size=new)
    if stage.kind == "assert_cardinality" and stage.input:
        return resized(stage.input, old, new)
    if stage.kind in {"take", "skip"} and stage.input and (batches := stage.arguments["count"]) > 0:
        # take and skip count batches, and must keep the same examples.
        if moved := _before_batch(stage.changed(count=batches * old), stage.input):
            return resized(moved, old, new)
        stage = stage.changed(count=max(1, round(batches * old / new)))
    branches = data_branches(stage)
    return stage.with_inputs(
        lambda branch: resized(branch, old, new) if branch in branches else branch
    )


def _before_batch(cut: Stage, upstream: Stage) -> Stage | None:
    """`upstream` with `cut` just before its batch stage, if only one-to-one stages follow that."""
    if upstream.input is None:
        return None
    if upstream.kind in {"take", "skip"} and (batches := batch_stages(upstream)):
        inner = upstream.changed(
            count=upstream.arguments["count"] * batches[0].arguments["batch_size"]
        )
        moved = _before_batch(inner, upstream.input)
        return moved and _before_batch(cut, moved)
    if upstream.kind == "batch":
        return upstream.after(cut.after(upstream.input))
    moved = _before_batch(cut, upstream.input) if upstream.kind in ONE_TO_ONE else None
    return moved and upstream.after(moved)
