"""A workload restored in this process, under a Config."""

import math
import pickle
from typing import Any, Self

import keras

from workbench.capture.building import then
from workbench.capture.describe import data_settings, model_settings
from workbench.capture.live import restore_arguments, restore_model
from workbench.capture.stages import Stage
from workbench.capture.watching import watch
from workbench.capture.workload import Workload
from workbench.compat import keras_private
from workbench.config import Config
from workbench.protocol.entry_point import Request
from workbench.protocol.job import Job
from workbench.protocol.messages import Readback
from workbench.worker.devices import Devices, apply_globals
from workbench.worker.feed import apply_data_knobs, for_fit
from workbench.worker.knobs.optimizer import apply_learning_knobs
from workbench.worker.knobs.precision import KeptInFloat32, apply_precision
from workbench.worker.knobs.recompute import Blocks, apply_recompute
from workbench.worker.knobs.xla import apply_step_knobs
from workbench.worker.loop import Counters, Loop
from workbench.worker.pipeline.samples import without_waits
from workbench.worker.pipeline.seeding import alike_in_every_process, seeded
from workbench.worker.strategies.cluster import Cluster

_FEW_EXAMPLES = 8


class Setup:
    """Making it sets the knobs that belong to the process; `apply` sets the others."""

    def __init__(
        self, workload: Workload, config: Config, seed: int | None = None, cluster: Cluster | None = None
    ) -> None:
        self.workload, self.config, self.readback = workload, config, Readback()
        self.kept_in_float32, self.recomputed = KeptInFloat32(), Blocks()
        if workload.from_functions:
            watch()  # the pipeline is made here, so this is where its lines are seen
        self.devices = Devices(config, workload.description, self.readback, cluster)
        self.strategy = self.devices.strategy()
        apply_globals(workload.description.settings)
        if seed is not None:
            keras.utils.set_random_seed(seed)
        with self.strategy.scope():
            self.model = restore_model(workload.folder, workload.from_functions)
        self.was_built = self.model.built
        self.arguments = restore_arguments(workload.folder, workload.from_functions)

    def apply(self, config: Config | None = None) -> Self:
        self.config = config = config or self.config
        self.arguments = apply_data_knobs(self.arguments, config, self.readback)
        batches = self.quick_batches() if config.precision or config.recompute else None  # not within the scope
        with self.strategy.scope():
            apply_learning_knobs(self.model, config, self.readback)
            if config.precision:
                spec = keras_private.input_spec(batches)
                self.kept_in_float32 = apply_precision(self.model, config.precision, spec, self.readback)
        apply_step_knobs(self.model, config, self.readback, self.strategy.xla_obstacle)
        if config.recompute:
            self.recomputed = apply_recompute(self.model, batches, self.readback)
        self.strategy.adopt(self.model, self.readback)
        return self

    @property
    def pipeline(self) -> Stage | None:
        x = self.arguments["x"]
        return x if isinstance(x, Stage) else None

    def _quick_pipeline(self, steps: int = -1) -> Stage | None:
        pipeline = self.pipeline and without_waits(self.pipeline)
        return pipeline and (then(pipeline, "take", count=steps) if steps > 0 else pipeline)

    def quick_arguments(self) -> dict[str, Any]:
        """The arguments of `fit`, with data whose first batch comes at once."""
        return for_fit(self.arguments, self._quick_pipeline())

    def quick_batches(self) -> Any:
        return keras_private.batches(self.quick_arguments())

    def draw_alike(self) -> None:
        """Give the pipeline the seeds that all tasks of a cluster share. Before any knob is applied."""
        if self.strategy.seed is not None and self.pipeline:
            self.arguments["x"] = seeded(self.pipeline, self.strategy.seed)

    def feed(self, pipeline: Stage | None = None) -> dict[str, Any]:
        """The arguments of `fit` for this task, with `pipeline` in the place of the data if it is given."""
        if self.strategy.seed is None:
            return for_fit(self.arguments, pipeline)
        with alike_in_every_process(self.strategy.seed, self.model, seed_graphs=not self.pipeline):
            return self.strategy.feed(self.arguments, pipeline)

    def warm_up_arguments(self) -> dict[str, Any]:
        """Two steps trace a fused call as well as all of its steps do."""
        return self.feed(self._quick_pipeline(2 if self.model.steps_per_execution > 1 else -1))

    def loop(self) -> Loop:
        def synchronise() -> None:
            self.strategy.synchronise()
            self.devices.synchronise()

        return Loop(self.model, self.workload.calls_own_fit, synchronise, self.strategy.counts)

    def read_back(self, loop: Loop, first: Counters) -> None:
        """Fill in the effective settings, after the first step."""
        config, ignored, notes = self.config, self.readback.ignored, self.readback.notes
        settings = {**model_settings(self.model), **self.devices.settings(), **data_settings(self.arguments)}
        settings |= {"xla": loop.compiled_by_xla, "recompute": bool(self.recomputed), **self.strategy.settings()}
        settings["initializer"] = None if "initializer" in ignored else config.initializer
        for name in ("optimizer", "learning_rate"):  # a spec says more than the name that reads back
            if isinstance(asked := getattr(config, name), dict) and name not in ignored:
                settings[name] = asked
        if pipeline := self.pipeline:
            calls = [stage.arguments.get("num_parallel_calls") for stage in pipeline.walk() if stage.kind == "map"]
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
        if effective.precision == "mixed_float16" and not loop.scales_loss:
            notes.append("train_step does not call optimizer.scale_loss, so small gradients can vanish.")
        sharing = 1 if effective.strategy == "parameter_server" else settings["replicas"]
        self._note_small_batch_statistics(settings["batch_size"] // sharing)

    def _note_small_batch_statistics(self, examples: int) -> None:
        for layer in keras_private.all_layers(self.model):
            normalises = isinstance(layer, keras.layers.BatchNormalization) and layer.trainable
            if normalises and not layer.synchronized and examples < _FEW_EXAMPLES:
                self.readback.cautions.append(
                    f"BatchNormalization (`{layer.name}`) gets only {examples} example{'s' * (examples != 1)} per "
                    "replica, so its statistics are noisy. Use a larger batch, or GroupNormalization."
                )
                return


def take_request(job: Job[Any, Any], request: Request) -> None:
    """Make the request's Config the job's, and tell Keras of the user's classes that it names."""
    job.config = request.config
    keras.saving.get_custom_objects().update(pickle.loads(request.classes) if request.classes else {})
