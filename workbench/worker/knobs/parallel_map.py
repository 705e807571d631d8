"""The `parallel_map` knob: how many calls each map runs at once, or a PyDataset's workers."""

from typing import Any

import keras

from workbench.capture.building import without_optimizations
from workbench.capture.generators import GeneratorCall
from workbench.capture.stages import AUTOTUNE, Stage
from workbench.compat.interfaces import ModelLike
from workbench.protocol.messages import Readback
from workbench.runner.container import core_count
from workbench.worker.knobs.base import OWN_BATCHES, Arguments, DataKnob
from workbench.worker.pipeline import concurrency
from workbench.worker.restored import Restored

_NAME = "parallel_map"


class ParallelMap(DataKnob):
    names = (_NAME,)
    py_dataset_attribute = "workers"
    # The identities of the maps whose calls must not overlap.
    _left_serial: frozenset[object] = frozenset()

    def apply(self, target: Restored) -> None:
        self._spare_data = target.spare_data
        super().apply(target)

    def read(self, model: ModelLike, arguments: Arguments) -> dict[str, Any]:
        if isinstance(x := arguments["x"], keras.utils.PyDataset):
            return {_NAME: max(1, x.workers)}
        calls = _parallel_calls(x)
        return {_NAME: calls.pop() if len(calls) == 1 else None}

    def obstacle(self, model: ModelLike, arguments: Arguments) -> str | None:
        if isinstance(x := arguments["x"], Stage):
            return None if _parallel_calls(x) else "the pipeline has no map stage"
        if isinstance(x, keras.utils.PyDataset):
            return None
        return OWN_BATCHES if isinstance(x, GeneratorCall) else "arrays have no map stage"

    def change_pipeline(self, pipeline: Stage, value: Any, readback: Readback) -> Stage:
        if value == 1:
            return _with_parallel_map(pipeline, 1)
        if reason := concurrency.why_not_ahead(pipeline, self.script):
            readback.ignored[_NAME] = reason
            return pipeline
        maps = [stage for stage in pipeline.walk() if stage.kind == "map"]
        serial = (stage for stage in maps if stage.arguments.get("num_parallel_calls") in {None, 1})
        reasons = {
            stage.identity: why
            for stage in serial
            if (why := concurrency.why_serial(stage, pipeline, self.script))
        }
        others = [stage for stage in maps if stage.identity not in reasons]
        calls = AUTOTUNE if value == "auto" else value
        if reasons and all(stage.arguments.get("num_parallel_calls") == calls for stage in others):
            readback.ignored[_NAME] = next(iter(reasons.values()))
            return pipeline
        readback.notes += [f"One map stays serial: {why}." for why in reasons.values()]
        self._left_serial = frozenset(reasons)
        return _with_parallel_map(pipeline, calls, self._left_serial)

    def change_other_data(self, arguments: dict[str, Any], value: Any, readback: Readback) -> None:
        data, workers = arguments["x"], core_count() if value == "auto" else value
        if data.workers <= 1 < workers and (
            reason := concurrency.why_one_worker(self._spare_data(), self.script)
        ):
            readback.ignored[_NAME] = reason
            return
        data.workers = workers
        data.use_multiprocessing &= data.workers > 1

    def read_back(self, target: Restored) -> dict[str, Any]:
        if not target.pipeline:
            return self.read(target.model, target.arguments)
        calls = _parallel_calls(target.pipeline, self._left_serial)
        if None in calls:
            return {_NAME: 1}
        return {_NAME: calls.pop() if len(calls) == 1 else None}


def _parallel_calls(x: Any, but: frozenset[object] = frozenset()) -> set[int | None]:
    stages = x.walk() if isinstance(x, Stage) else ()
    maps = (stage for stage in stages if stage.kind == "map" and stage.identity not in but)
    return {stage.arguments.get("num_parallel_calls") for stage in maps}


def _with_parallel_map(pipeline: Stage, calls: int, but: frozenset[object] = frozenset()) -> Stage:
    settings: dict[str, Any] = {"num_parallel_calls": calls, "force_synchronous": None}
    if calls == 1:
        settings = {"num_parallel_calls": None, "deterministic": None, "force_synchronous": True}

    def changed(stage: Stage) -> Stage:
        if stage.kind != "map" or stage.identity in but:
            return stage
        # TensorFlow's own pool has a thread for each core, so calls that wait would overlap no
        # further than that.
        waits = stage.calls_python or "ReadFile" in stage.operations
        unbounded = calls != 1 and (waits or stage.arguments.get("use_unbounded_threadpool", False))
        return stage.changed(**settings, use_unbounded_threadpool=unbounded)

    pipeline = pipeline.rewritten(changed)
    # Left alone, tf.data makes a serial map parallel by itself.
    return (
        without_optimizations(pipeline, "map_parallelization", "map_and_batch_fusion")
        if calls == 1
        else pipeline
    )
