"""The `prefetch` knob: how many batches are prepared while the model trains."""

from typing import Any

import keras

from workbench.capture.building import then, without_optimizations
from workbench.capture.generators import GeneratorCall
from workbench.capture.stages import AUTOTUNE, Stage, last_prefetch, linked, without
from workbench.compat.interfaces import ModelLike
from workbench.worker.declined import Declined, decline_if
from workbench.worker.knobs.base import OWN_BATCHES, Arguments, DataKnob, Phase, Values
from workbench.worker.pipeline.concurrency import why_not_ahead
from workbench.worker.restored import Restored


class Prefetch(DataKnob):
    names = ("prefetch",)
    phase = Phase.PREFETCH
    py_dataset_attribute = "max_queue_size"

    def read(self, model: ModelLike, arguments: Arguments) -> Values:
        x = arguments["x"]
        if isinstance(x, Stage):
            last = last_prefetch(x)
            return {"prefetch": last.arguments["buffer_size"] if last else None}
        has_queue = isinstance(x, keras.utils.PyDataset) and x.workers > 1
        return {"prefetch": x.max_queue_size if has_queue else AUTOTUNE}

    def obstacle(self, model: ModelLike, arguments: Arguments) -> str | None:
        x = arguments["x"]
        if isinstance(x, Stage | keras.utils.PyDataset):
            return None
        return OWN_BATCHES if isinstance(x, GeneratorCall) else "Keras prefetches arrays by itself"

    def change_pipeline(self, pipeline: Stage, value: Any, target: Restored) -> Stage:
        if value == 0:
            return without_optimizations(without(pipeline, "prefetch"), "inject_prefetch")
        decline_if(why_not_ahead(pipeline, target.script))
        size = AUTOTUNE if value == "auto" else value
        last = last_prefetch(pipeline)
        if not last:
            return then(pipeline, "prefetch", buffer_size=size)
        resized = last.changed(buffer_size=size)
        return linked([resized if stage is last else stage for stage in pipeline.chain()])

    def change_other_data(self, value: Any, target: Restored) -> None:
        if value == "auto":
            return
        data = target.arguments["x"]
        if data.workers <= 1 or not value:
            raise Declined("Keras prefetches a PyDataset by itself; a count needs several workers")
        data.max_queue_size = value

    def read_back(self, target: Restored) -> Values:
        return {"prefetch": super().read_back(target)["prefetch"] or 0}
