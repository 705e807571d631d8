"""The `parallel_map` knob: how many calls each map runs at once, or a PyDataset's workers."""

from typing import Any

import keras

from workbench.capture.building import without_optimizations
from workbench.capture.generators import GeneratorCall
from workbench.capture.stages import AUTOTUNE, Stage
from workbench.compat.interfaces import ModelLike
from workbench.runner.container import core_count
from workbench.worker.declined import Declined, decline_if
from workbench.worker.knobs.base import OWN_BATCHES, Arguments, DataKnob, Values
from workbench.worker.pipeline import concurrency
from workbench.worker.restored import Restored


class ParallelMap(DataKnob):
    names = ("parallel_map",)
    py_dataset_attribute = "workers"

    def __init__(self) -> None:
        self._serial: dict[object, str] = {}  # a map's identity -> why its calls must not overlap

    def read(self, model: ModelLike, arguments: Arguments) -> Values:
        x = arguments["x"]
        if isinstance(x, keras.utils.PyDataset):
            return {self.name: max(1, x.workers)}
        calls = self._calls(x)
        return {self.name: calls.pop() if len(calls) == 1 else None}

    def obstacle(self, model: ModelLike, arguments: Arguments) -> str | None:
        x = arguments["x"]
        if isinstance(x, keras.utils.PyDataset) or self._calls(x):
            return None
        if isinstance(x, Stage):
            return "the pipeline has no map stage"
        return OWN_BATCHES if isinstance(x, GeneratorCall) else "arrays have no map stage"

    def _acts_on(self, stage: Stage) -> bool:
        return stage.kind == "map" and stage.identity not in self._serial

    def _calls(self, x: Any) -> set[int | None]:
        """Return the values of `num_parallel_calls` in the maps that it acts on."""
        maps = filter(self._acts_on, x.walk()) if isinstance(x, Stage) else ()
        return set(map(_parallel_calls, maps))

    def change_pipeline(self, pipeline: Stage, value: Any, target: Restored) -> Stage:
        if value == 1:
            # Left alone, tf.data makes a serial map parallel by itself.
            serial = pipeline.rewritten(_made_serial)
            return without_optimizations(serial, "map_parallelization", "map_and_batch_fusion")
        decline_if(concurrency.why_not_ahead(pipeline, target.script))
        for stage in pipeline.walk():
            is_serial = stage.kind == "map" and _parallel_calls(stage) in {None, 1}
            if is_serial and (reason := concurrency.why_serial(stage, pipeline, target.script)):
                self._serial[stage.identity] = reason
        calls = AUTOTUNE if value == "auto" else value
        reasons = list(self._serial.values())
        if reasons and self._calls(pipeline) <= {calls}:  # no map would change
            self._serial = {}
            raise Declined(reasons[0])
        target.readback.notes += [f"One map stays serial: {reason}." for reason in reasons]
        return pipeline.rewritten(
            lambda stage: _made_parallel(stage, calls) if self._acts_on(stage) else stage
        )

    def change_other_data(self, value: Any, target: Restored) -> None:
        data = target.arguments["x"]
        workers = core_count() if value == "auto" else value
        if data.workers <= 1 < workers:
            decline_if(concurrency.why_one_worker(target.spare_data(), target.script))
        data.workers = workers
        data.use_multiprocessing &= workers > 1

    def read_back(self, target: Restored) -> Values:
        if None in self._calls(target.pipeline):
            return {self.name: 1}
        return super().read_back(target)


def _parallel_calls(stage: Stage) -> int | None:
    return stage.arguments.get("num_parallel_calls")


def _made_serial(stage: Stage) -> Stage:
    if stage.kind != "map":
        return stage
    return stage.changed(
        num_parallel_calls=None,
        deterministic=None,
        force_synchronous=True,
        use_unbounded_threadpool=False,
    )


def _made_parallel(stage: Stage, calls: int) -> Stage:
    # TensorFlow's own pool has a thread for each core, so calls that wait would overlap no further
    # than that.
    waits = stage.calls_python or "ReadFile" in stage.operations
    unbounded = waits or stage.arguments.get("use_unbounded_threadpool", False)
    return stage.changed(
        num_parallel_calls=calls, force_synchronous=None, use_unbounded_threadpool=unbounded
    )
