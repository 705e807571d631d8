"""The entry point of a timed worker: restore the workload, apply a Config, and take turns."""

import math
import os
import pickle
import time
import warnings
from typing import Any

import keras
import tensorflow as tf

from workbench.capture import keras_private
from workbench.capture.building import keep_files_in
from workbench.capture.describe import data_settings, model_settings, training_rows
from workbench.capture.live import restore_arguments, restore_model
from workbench.capture.stages import Stage
from workbench.capture.workload import Workload
from workbench.config import Config
from workbench.records.messages import BurstRequest, Channel, Readback, Reading, Traced, Turn
from workbench.worker import explain, turns
from workbench.worker.devices import Devices, apply_globals, peak_host_memory
from workbench.worker.feed import apply_data_knobs, for_fit, may_wait
from workbench.worker.later_epochs import Plan, Planner
from workbench.worker.loop import Loop, Mark, Script
from workbench.worker.model_knobs import apply_step_knobs
from workbench.worker.pipeline.samples import without_waits
from workbench.worker.precision import apply_precision


def main(channel: Channel, payload: bytes) -> None:
    request: BurstRequest = pickle.loads(payload)
    warnings.simplefilter("ignore")
    keras.config.disable_traceback_filtering()  # the frames tell which layer failed
    keep_files_in(channel.folder)
    try:
        _Burst(channel, Workload.open(request.workload), request.config).run()
    except (Exception, SystemExit) as error:  # noqa: BLE001 - a burst that fails is a result
        channel.send(pickle.dumps(explain.failure(error, request.config)))


class _Burst:
    def __init__(self, channel: Channel, workload: Workload, config: Config) -> None:
        self.channel, self.config, self.readback = channel, config, Readback()
        self.cpu_seconds = 0.0
        workload.surroundings.enter()
        self.devices = Devices(config, workload.description, self.readback)
        apply_globals(workload.description.settings)
        with self.devices.strategy.scope():
            model = restore_model(workload.folder, workload.from_functions)
        self.arguments = apply_data_knobs(
            restore_arguments(workload.folder, workload.from_functions), config, self.readback
        )
        x = self.arguments["x"]
        self.quick = without_waits(x) if isinstance(x, Stage) else None
        if config.precision:
            for_fit(self.arguments, self.quick)  # builds the pipeline, which must not happen in the scope
            with self.devices.strategy.scope():
                apply_precision(model, config.precision, self._input_spec, self.readback)
        apply_step_knobs(model, config, self.readback)
        self.loop = Loop(model, workload.calls_own_fit, self.devices.synchronise)

    def _input_spec(self) -> Any:
        return keras_private.input_spec(for_fit(self.arguments, self.quick))

    def run(self) -> None:
        # A fit of its own: buffers that filled while the step was traced would flatter the steps after it.
        warm_up = for_fit(self.arguments, self.quick)
        started = time.perf_counter()
        first = self.loop.first_step(warm_up)
        self.readback.startup = first.time - started
        self._read_back(first)
        self.channel.pause(pickle.dumps(Traced()))

        x = self.arguments["x"]
        plan = Planner(self.loop, self.arguments, self.readback, self._report).plan(x) if self.quick else None
        arguments = for_fit(self.arguments, plan.pipeline if plan else None)
        if plan and plan.corrected:
            self.loop.run(arguments, self._miniature_turns(plan))
        self.loop.run(arguments, turns.take_turns(self.loop, _steps_in(arguments), may_wait(x), self._report))

    def _miniature_turns(self, plan: Plan) -> Script[None]:
        assert plan.corrected
        first = yield from turns.whole_epochs(self.loop)
        yield from turns.take_epoch_turns(self.loop, plan.corrected(first), self._report, plan.corrected)

    def _read_back(self, first: Mark) -> None:
        config, ignored = self.config, self.readback.ignored
        settings = {**model_settings(self.loop.model), **self.devices.settings(), **data_settings(self.arguments)}
        settings["xla"] = self.loop.compiled_by_xla
        if isinstance(x := self.arguments["x"], Stage):
            calls = [stage.arguments.get("num_parallel_calls") for stage in x.walk() if stage.kind == "map"]
            settings["parallel_map"] = settings["parallel_map"] or (1 if None in calls else None)
            settings["prefetch"] = settings["prefetch"] or 0
        declared = settings.get("batch_size")
        # Fused steps can include a short last batch.
        if first.steps == 1 or not declared or math.ceil(first.examples / declared) != first.steps:
            settings["batch_size"] = max(1, round(first.examples / first.steps))
        self.readback.effective = effective = Config(**settings)
        if config.batch_size and config.batch_size != effective.batch_size:
            ignored.setdefault("batch_size", f"the data gives the model batches of {effective.batch_size}")
        for name in ("xla", "allocator"):
            if getattr(config, name) not in (None, getattr(effective, name)):
                ignored.setdefault(name, "TensorFlow did not take this setting")
        if effective.precision == "mixed_float16" and not self.loop.scales_loss:
            self.readback.notes.append("train_step does not call optimizer.scale_loss, so small gradients can vanish.")

    def _report(self, turn: Turn, pause: bool = False) -> None:
        readback = self.readback
        if readback.steady and readback.effective.xla and self.loop.shapes_vary:
            readback.steady = False
            readback.notes.append("XLA compiles again for each new shape of batch: this is the speed while it does.")
        used = sum(os.times()[:4])
        reading = Reading(
            turn,
            readback,
            peak_host_memory() + readback.unheld_memory,
            self.devices.peak_device_memory(),
            used - self.cpu_seconds,
            paused=pause,
        )
        self.cpu_seconds = used
        (self.channel.pause if pause else self.channel.send)(pickle.dumps(reading))


def _steps_in(arguments: dict[str, Any]) -> int | None:
    x = arguments["x"]
    if isinstance(x, tf.data.Dataset):
        return max(0, int(x.cardinality())) or None
    if isinstance(x, keras.utils.PyDataset):
        return x.num_batches and int(x.num_batches)
    return math.ceil(training_rows(arguments) / arguments["batch_size"]) if "batch_size" in arguments else None
