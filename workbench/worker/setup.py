"""A workload restored in this process, under a Config."""

import copy
from typing import Any, Self

import keras
import tensorflow as tf

from workbench.capture.live import restore_arguments, restore_model, restore_schedule
from workbench.capture.loops.batches import Batches
from workbench.capture.pickling import on_their_devices
from workbench.capture.stages import Stage
from workbench.capture.watching import watch
from workbench.capture.workload import Workload
from workbench.compat import keras_2, keras_private
from workbench.compat.libraries import is_a
from workbench.config import Config, changed, own_classes
from workbench.protocol.entry_point import Request
from workbench.protocol.job import Job
from workbench.protocol.messages import Readback
from workbench.worker.devices import Devices, apply_globals
from workbench.worker.editing.loop_edits import LoopProgram
from workbench.worker.editing.program import Program
from workbench.worker.feed import for_fit, for_training_alone, is_arrays
from workbench.worker.knobs import new_handlers
from workbench.worker.knobs.base import KnobHandler, Phase
from workbench.worker.loop import Counters, Loop
from workbench.worker.loops.running import OwnLoop
from workbench.worker.pipeline.seeding import seeded, shared_randomness
from workbench.worker.restored import Restored
from workbench.worker.script_facts import ScriptFacts
from workbench.worker.strategies.cluster import Cluster

_FEW_EXAMPLES = 8


class Setup(Restored):
    """The constructor sets the knobs that belong to the process; `apply` sets the others."""

    knobs: list[KnobHandler]

    def __init__(
        self,
        workload: Workload,
        config: Config,
        seed: int | None = None,
        cluster: Cluster | None = None,
    ) -> None:
        self.workload, self.readback = workload, Readback()
        self.config = config = self._possible(config)
        self.readback.notes += workload.notes()
        self.knobs = new_handlers(workload.capabilities)
        if workload.from_functions:
            watch()  # the pipeline is made here, so this is where its lines are seen
        for knob in self.knobs:
            knob.configure_process(config, workload.description.settings)
        self.devices = Devices(config, workload.description, self.readback, cluster)
        self.strategy = self.devices.strategy()
        for knob in self.knobs:
            knob.observe_process()
        apply_globals(workload.description.settings)
        if seed is not None:
            keras.utils.set_random_seed(seed)
        with self.strategy.scope(), on_their_devices(self.devices.keeps_placement):
            self.model = self._restore_model()
        keras_2.adapt(self.model)
        # No frame of Keras 3 then tells the user's errors from ours.
        if not isinstance(self.model, keras.Model):
            tf.debugging.disable_traceback_filtering()
        self.was_built = self.model.built
        self.arguments = restore_arguments(workload.folder, workload.from_functions)
        self.script = ScriptFacts.of(workload, self.arguments.get("steps_per_epoch"))
        if isinstance(data := self.arguments["x"], Batches):
            self.model.as_given = data.as_given

    def _restore_model(self) -> Any:
        return restore_model(self.workload.folder, self.workload.from_functions)

    def _possible(self, config: Config) -> Config:
        """Without the knobs that this kind of code lacks."""
        lacks, written = self.workload.capabilities.lacks, self.workload.description.written
        lacking = {name: value for name, value in config.to_dict().items() if name in lacks}
        self.readback.ignored |= {
            name: lacks[name]
            for name, value in lacking.items()
            if value != (getattr(written, name) or False)
        }
        return changed(config, **dict.fromkeys(lacking)) if lacking else config

    def apply(self, config: Config | None = None) -> Self:
        self.config = self._possible(config) if config else self.config
        self.own_arguments, self.arguments = (
            self.arguments,
            for_training_alone(self.arguments, self.readback),
        )
        for knob in self.knobs:
            knob.apply(self)
        return self

    def another_model(self) -> Any:
        """A fresh copy under the same knobs."""
        other = copy.copy(self)
        other.model, other.readback = (
            restore_model(self.workload.folder, self.workload.from_functions),
            Readback(),
        )
        for knob in new_handlers(self.workload.capabilities):
            if Phase.WEIGHTS <= knob.phase <= Phase.LAYERS:
                knob.apply(other)
        return other.model

    def seed_pipeline(self) -> None:
        """Give the pipeline the seeds that all tasks of a cluster share. Call it before `apply`."""
        if self.strategy.seed is not None and self.pipeline:
            self.arguments["x"] = seeded(self.pipeline, self.strategy.seed)

    def feed(self, pipeline: Stage | None = None) -> dict[str, Any]:
        """The arguments of `fit` for this task, with `pipeline` in the place of the data if it is given."""
        if self.strategy.seed is None:
            return for_fit(self.arguments, pipeline)
        with shared_randomness(self.strategy.seed, self.model, seed_graphs=not self.pipeline):
            return self.strategy.feed(self.arguments, pipeline)

    def warm_up_arguments(self) -> dict[str, Any]:
        """Arguments for the first call.

        Two batches are enough to trace a call of any `steps_per_execution`.
        """
        return self.feed(self.quick_pipeline(2 if self.model.steps_per_execution > 1 else -1))

    def new_loop(self) -> Loop:
        def synchronise() -> None:
            self.strategy.synchronise()
            self.devices.synchronise()

        if not self.workload.capabilities.has_fit:
            return OwnLoop(self.model, synchronise)
        return Loop(self.model, self.workload.calls_own_fit, synchronise, self.strategy.counts)

    def new_program(self) -> Program:
        """Return the user's sources, ready to be edited."""
        origins = self.workload.origins
        epochs = self.workload.description.epochs
        if not self.workload.capabilities.has_fit:
            return LoopProgram(origins, self.model.step, epochs)
        return Program(origins, "y" in self.own_arguments, epochs, self._given_to_fit())

    def _given_to_fit(self) -> dict[str, object]:
        """Return the arguments that the user's call gave, as far as the snapshot has them."""
        given: dict[str, object] = self.own_arguments | restore_schedule(self.workload)
        if not is_arrays(given["x"]):
            given.pop("shuffle", None)  # the snapshot sets it
        if not given.get("validation_split") and self.own_validation:
            given["validation_data"] = self.own_validation
        return given

    def read_back(self, loop: Loop, first: Counters) -> None:
        """Fill in the effective settings, after the first step."""
        self.loop, self.first_step = loop, first
        settings = {
            name: value
            for knob in self.knobs
            for name, value in knob.read_back(self.unrewritten()).items()
        }
        self.readback.effective = Config(**settings)
        sharing = 1 if settings["strategy"] == "parameter_server" else settings["replicas"]
        self._note_small_batch_statistics(settings["batch_size"] // sharing)

    def _note_small_batch_statistics(self, examples: int) -> None:
        for layer in keras_private.all_layers(self.model):
            normalises = is_a(layer, "layers.BatchNormalization") and layer.trainable
            if normalises and not layer.synchronized and examples < _FEW_EXAMPLES:
                self.readback.cautions.append(
                    f"BatchNormalization (`{layer.name}`) gets only {examples}"
                    f" example{'' if examples == 1 else 's'} per replica, so its statistics are"
                    " noisy. Use a larger batch, or GroupNormalization."
                )
                return


def take_request(job: Job[Any, Any], request: Request) -> None:
    """Make the request's Config the job's, with the user's classes that it names."""
    job.config = request.config
    own_classes.pickles.update(request.classes)
