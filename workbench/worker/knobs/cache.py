"""The `cache` knob.

`pipeline/caching.py` finds the place where a cache freezes nothing, and fills.
"""

import keras

from workbench.capture.generators import GeneratorCall
from workbench.capture.stages import Stage, without
from workbench.compat.interfaces import ModelLike
from workbench.worker.knobs.base import OWN_BATCHES, Arguments, DataKnob, Phase, Values
from workbench.worker.pipeline.caching import with_cache
from workbench.worker.restored import Restored


class Cache(DataKnob):
    names = ("cache",)
    phase = Phase.CACHE

    def read(self, model: ModelLike, arguments: Arguments) -> Values:
        if not isinstance(arguments["x"], Stage):
            return {"cache": None}
        return {"cache": any(stage.kind == "cache" for stage in arguments["x"].walk())}

    def obstacle(self, model: ModelLike, arguments: Arguments) -> str | None:
        x = arguments["x"]
        if isinstance(x, Stage):
            return None
        if isinstance(x, keras.utils.PyDataset):
            return "a PyDataset may give other batches in each epoch"
        return OWN_BATCHES if isinstance(x, GeneratorCall) else "arrays are in memory already"

    def change_pipeline(self, pipeline: Stage, value: bool, target: Restored) -> Stage:
        if value:
            return with_cache(pipeline, target.script, target.readback)
        return without(pipeline, "cache")
