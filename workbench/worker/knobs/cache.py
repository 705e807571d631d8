"""The `cache` knob.

`pipeline/caching.py` finds the place where a cache freezes nothing, and fills.
"""

from typing import Any

import keras

from workbench.capture.generators import GeneratorCall
from workbench.capture.stages import Stage, without
from workbench.compat.interfaces import ModelLike
from workbench.protocol.messages import Readback
from workbench.worker.knobs.base import OWN_BATCHES, Arguments, DataKnob, Phase
from workbench.worker.pipeline.caching import with_cache


class Cache(DataKnob):
    names, phase = ("cache",), Phase.CACHE

    def read(self, model: ModelLike, arguments: Arguments) -> dict[str, Any]:
        x = arguments["x"]
        return {
            "cache": (
                any(stage.kind == "cache" for stage in x.walk()) if isinstance(x, Stage) else None
            )
        }

    def obstacle(self, model: ModelLike, arguments: Arguments) -> str | None:
        if isinstance(x := arguments["x"], Stage):
            return None
        if isinstance(x, keras.utils.PyDataset):
            return "a PyDataset may give other batches in each epoch"
        return OWN_BATCHES if isinstance(x, GeneratorCall) else "arrays are in memory already"

    def change_pipeline(self, pipeline: Stage, value: bool, readback: Readback) -> Stage:
        return with_cache(pipeline, self.script, readback) if value else without(pipeline, "cache")
