"""The `parallel_map` knob: how many calls each map runs at once, or a PyDataset's workers."""

from typing import Any

import keras

from workbench.capture.building import without_optimizations
from workbench.capture.generators import GeneratorCall
from workbench.capture.stages import AUTOTUNE, Stage
from workbench.protocol.messages import Readback
from workbench.runner.container import core_count
from workbench.worker.knobs.base import OWN_BATCHES, Arguments, DataKnob
from workbench.worker.restored import Restored


class ParallelMap(DataKnob):
    names = ("parallel_map",)
    py_dataset_attribute = "workers"

    def read(self, model: Any, arguments: Arguments) -> dict[str, Any]:
        if isinstance(x := arguments["x"], keras.utils.PyDataset):
            return {"parallel_map": max(1, x.workers)}
        calls = _parallel_calls(x)
        return {"parallel_map": calls.pop() if len(calls) == 1 else None}

    def obstacle(self, model: Any, arguments: Arguments) -> str | None:
        if isinstance(x := arguments["x"], Stage):
            return None if _parallel_calls(x) else "the pipeline has no map stage"
        if isinstance(x, keras.utils.PyDataset):
            return None
        return OWN_BATCHES if isinstance(x, GeneratorCall) else "arrays have no map stage"

    def change_pipeline(self, pipeline: Stage, value: Any, readback: Readback) -> Stage:
        return _with_parallel_map(pipeline, AUTOTUNE if value == "auto" else value)

    def change_other_data(self, arguments: dict[str, Any], value: Any, readback: Readback) -> None:
        data = arguments["x"]
        data.workers = core_count() if value == "auto" else value
        data.use_multiprocessing &= data.workers > 1

    def read_back(self, target: Restored) -> dict[str, Any]:
        has_serial_map = None in _parallel_calls(target.pipeline)
        return {"parallel_map": 1} if has_serial_map else self.read(target.model, target.arguments)


def _parallel_calls(x: Any) -> set[int | None]:
    stages = x.walk() if isinstance(x, Stage) else ()
    return {stage.arguments.get("num_parallel_calls") for stage in stages if stage.kind == "map"}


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
    return without_optimizations(pipeline, "map_parallelization", "map_and_batch_fusion") if calls == 1 else pipeline
