"""The `prefetch` knob: how many batches are prepared while the model trains."""

from typing import Any

import keras

from workbench.capture.building import then, without_optimizations
from workbench.capture.generators import GeneratorCall
from workbench.capture.stages import AUTOTUNE, Stage, last_prefetch, linked, without
from workbench.compat.interfaces import ModelLike
from workbench.protocol.messages import Readback
from workbench.worker.knobs.base import OWN_BATCHES, Arguments, DataKnob, Phase
from workbench.worker.pipeline.concurrency import why_not_ahead
from workbench.worker.restored import Restored


class Prefetch(DataKnob):
    names, phase = ("prefetch",), Phase.PREFETCH
    py_dataset_attribute = "max_queue_size"

    def read(self, model: ModelLike, arguments: Arguments) -> dict[str, Any]:
        if isinstance(x := arguments["x"], Stage):
            return {
                "prefetch": last.arguments["buffer_size"] if (last := last_prefetch(x)) else None
            }
        return {
            "prefetch": x.max_queue_size
            if isinstance(x, keras.utils.PyDataset) and x.workers > 1
            else AUTOTUNE
        }

    def obstacle(self, model: ModelLike, arguments: Arguments) -> str | None:
        if isinstance(x := arguments["x"], Stage | keras.utils.PyDataset):
            return None
        return OWN_BATCHES if isinstance(x, GeneratorCall) else "Keras prefetches arrays by itself"

    def change_pipeline(self, pipeline: Stage, value: Any, readback: Readback) -> Stage:
        if value == 0:
            return without_optimizations(without(pipeline, "prefetch"), "inject_prefetch")
        if reason := why_not_ahead(pipeline, self.script):
            readback.ignored["prefetch"] = reason
            return pipeline
        size = AUTOTUNE if value == "auto" else value
        if last := last_prefetch(pipeline):
            return linked(
                [
                    stage.changed(buffer_size=size) if stage is last else stage
                    for stage in pipeline.chain()
                ]
            )
        return then(pipeline, "prefetch", buffer_size=size)

    def change_other_data(self, arguments: dict[str, Any], value: Any, readback: Readback) -> None:
        if value == "auto":
            return
        if arguments["x"].workers > 1 and value:
            arguments["x"].max_queue_size = value
        else:
            readback.ignored["prefetch"] = (
                "Keras prefetches a PyDataset by itself; a count needs several workers"
            )

    def read_back(self, target: Restored) -> dict[str, Any]:
        return {"prefetch": self.read(target.model, target.arguments)["prefetch"] or 0}
