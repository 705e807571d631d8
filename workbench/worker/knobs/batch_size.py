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
from workbench.worker.declined import Declined
from workbench.worker.editing.model import Edits
from workbench.worker.feed import batch_size_of, first_batch_rows, is_arrays, rescaled_steps
from workbench.worker.knobs.base import OWN_BATCHES, Arguments, DataKnob, Values
from workbench.worker.restored import Restored


class BatchSize(DataKnob):
    names = ("batch_size",)
    py_dataset_attribute = "batch_size"

    def read(self, model: ModelLike, arguments: Arguments) -> Values:
        return {"batch_size": batch_size_of(arguments)}

    def obstacle(self, model: ModelLike, arguments: Arguments) -> str | None:
        x = arguments["x"]
        has_size = isinstance(getattr(x, "batch_size", None), int)
        if isinstance(x, keras.utils.PyDataset) and not has_size:
            return "the PyDataset has no batch_size attribute to set"
        return OWN_BATCHES if isinstance(x, GeneratorCall) else None

    def change_pipeline(self, pipeline: Stage, value: int, target: Restored) -> Stage:
        if self.own == value:
            return pipeline
        if self.own:
            return resized(pipeline, self.own, value)
        specs = tf.nest.flatten(build(pipeline).element_spec)
        if not all(spec.shape.rank and spec.shape[1:].is_fully_defined() for spec in specs):
            raise Declined(
                "no single batch stage sets it, and batches that may differ in shape cannot be cut"
                " and joined anew"
            )
        target.readback.notes.append(
            "No batch stage sets the batch size, so the batches are cut and joined anew by rebatch."
        )
        chain = pipeline.chain()
        prefetch = last_prefetch(pipeline)
        position = chain.index(prefetch) if prefetch else len(chain)
        chain.insert(position, Stage("rebatch", rebatch, {"batch_size": value}))
        return linked(chain)

    def change_other_data(self, value: int, target: Restored) -> None:
        data = target.arguments["x"]
        if not isinstance(data, keras.utils.PyDataset):
            target.arguments["batch_size"] = value
        elif value != data.batch_size:
            own_size = data.batch_size
            own_batches = data.num_batches or 0
            data.batch_size = value
            # Either only __init__ reads batch_size, or the new size is larger than the data.
            if own_batches > 1 and data.num_batches in {0, own_batches}:
                data.batch_size = own_size
                raise Declined("the PyDataset's number of batches does not follow its batch_size")

    def change_validation(self, validation: Values, target: Restored) -> Values:
        """Have the validation follow this size where it would in the user's code."""
        size = target.config.batch_size
        if not size or self.name in target.readback.ignored or validation["steps"]:
            return validation
        x = validation["x"]
        training = target.own_arguments["x"]
        if is_arrays(x) and is_arrays(training):
            if "validation_batch_size" not in restore_schedule(target.workload):
                return validation | {"batch_size": size}
        elif isinstance(x, Stage) and shares_batch_line(x, training):
            return validation | {"x": resized(x, batch_size_of(validation) or size, size)}
        return validation

    def read_back(self, target: Restored) -> Values:
        size = batch_size_of(target.arguments)
        first = target.first_step
        # Fused steps can include a short last batch, so a declared size that explains their count
        # is kept.
        if first.steps == 1 or not size or math.ceil(first.examples / size) != first.steps:
            size = max(1, round(first.examples / first.steps))
        readback = target.readback
        if target.config.batch_size not in (None, size) and self.name not in readback.ignored:
            if size == first_batch_rows(target.own_arguments):
                readback.ignored[self.name] = f"the data gives the model batches of {size}"
            else:
                readback.notes.append(f"The data gives the model batches of {size:,}.")
        return {"batch_size": size}

    def write(self, edits: Edits, target: Restored) -> None:
        super().write(edits, target)
        new = batch_size_of(target.arguments)
        if not isinstance(target.arguments["x"], Stage | keras.utils.PyDataset):
            source, fit = edits.program.fit
            was = target.own_arguments.get("batch_size")
            source.set_argument(fit, "batch_size", 2, str(new), was=was)
        steps = target.own_arguments.get("steps_per_epoch")
        if steps and self.own and new and new != self.own:
            edits.program.set_steps_per_epoch(rescaled_steps(steps, self.own, new), was=steps)


def shares_batch_line(validation: Stage, training: Any) -> bool:
    """Return whether one call of `batch` in the user's code serves both pipelines."""
    if not isinstance(training, Stage):
        return False
    sites = {stage.site for stage in training.walk() if stage.site}
    return any(stage.site in sites for stage in batch_stages(validation))


def resized(stage: Stage, old: int, new: int) -> Stage:
    """Return the pipeline with batches of `new` examples in the place of `old`."""
    if stage.kind in {"batch", "rebatch"}:
        return stage.changed(batch_size=new)
    if stage.kind == "assert_cardinality" and stage.input:
        return resized(stage.input, old, new)
    if stage.kind in {"take", "skip"} and stage.input and stage.arguments["count"] > 0:
        # take and skip count batches, and must keep the same examples.
        examples = stage.arguments["count"] * old
        if moved := _before_batch(stage.changed(count=examples), stage.input):
            return resized(moved, old, new)
        stage = stage.changed(count=max(1, round(examples / new)))
    branches = data_branches(stage)
    return stage.with_inputs(
        lambda branch: resized(branch, old, new) if branch in branches else branch
    )


def _before_batch(cut: Stage, upstream: Stage) -> Stage | None:
    """Return `upstream` with `cut`, a take or a skip, just before its batch stage.

    Return None unless the stages after the batch stage keep or only cut its batches.
    """
    if upstream.input is None:
        return None
    if upstream.kind == "batch":
        return upstream.after(cut.after(upstream.input))
    if upstream.kind in ONE_TO_ONE:
        moved = _before_batch(cut, upstream.input)
        return upstream.after(moved) if moved else None
    batches = batch_stages(upstream)
    if upstream.kind in {"take", "skip"} and batches:
        examples = upstream.arguments["count"] * batches[0].arguments["batch_size"]
        moved = _before_batch(upstream.changed(count=examples), upstream.input)
        return _before_batch(cut, moved) if moved else None
    return None
