"""The model, data and callbacks of a real training, which share objects as in the user's code."""

import dataclasses
import functools
from typing import Any

from workbench.capture import callbacks, summaries
from workbench.capture.arguments import all_callbacks, for_reading
from workbench.capture.live import built_arguments, built_model, restore_schedule, use_data_function
from workbench.capture.stages import Stage, linked
from workbench.capture.training_objects import CALLBACKS, DATA, LENT, MODEL, Lent, TrainingObjects
from workbench.capture.workload import Workload
from workbench.compat import tensorflow_private
from workbench.config import Config
from workbench.questions.fit.worker.lineage import Weights
from workbench.worker.knobs import read_knobs
from workbench.worker.setup import Setup
from workbench.worker.strategies.cluster import Cluster


class FitSetup(Setup):
    needs_all_data = True

    def __init__(
        self,
        workload: Workload,
        config: Config,
        cluster: Cluster | None,
        with_stored_callbacks: bool,
    ) -> None:
        self.objects = TrainingObjects(workload.folder)
        super().__init__(workload, config, workload.description.settings.seed, cluster)
        self.given_weights = Weights.of(self.model)  # before a knob can replace the optimizer
        if workload.from_functions:
            self.objects.link_layers(self.model)
        self._restore(DATA)
        if with_stored_callbacks:
            self._restore(CALLBACKS)
        self._restore(LENT)
        parts = self.objects.parts
        self.arguments = self._with_linked(self.arguments, "x")
        lent: Lent = parts.get(LENT, Lent())
        if lent.callbacks is not None:
            self.callbacks = lent.callbacks
            self._respect_callbacks()
        elif workload.from_functions:
            self.callbacks = all_callbacks(built_arguments(workload.folder).get("callbacks"))
        else:
            self.callbacks = parts[CALLBACKS]
        summary = parts.get(DATA, {}).get("summary") or lent.summary or {}
        tensorflow_private.summary_defaults().update(summary)

    def _restore(self, *names: str) -> None:
        with summaries.for_real(self.strategy.leads):
            self.objects.restore(*names)

    def _restore_model(self) -> Any:
        self._restore(MODEL)
        if not self.workload.from_functions:
            return self.objects.parts[MODEL]
        build_model, build_data = self.objects.parts[MODEL]
        use_data_function(self.workload.folder, build_data)
        return built_model(self.workload.folder, build_model)

    def _with_linked(self, arguments: dict[str, Any], name: str) -> dict[str, Any]:
        """Return the arguments with the data that shares its objects in the place of a burst's."""
        data = self.objects.parts.get(DATA, {}).get(name)
        if isinstance(data, Stage):  # only the snapshot knows the lines of a live pipeline
            pairs = zip(data.chain(), arguments["x"].chain(), strict=True)
            data = linked([dataclasses.replace(stage, site=same.site) for stage, same in pairs])
        return arguments if data is None else arguments | {"x": data}

    @functools.cached_property
    def own_validation(self) -> dict[str, Any] | None:
        validation = super().own_validation
        return validation and self._with_linked(validation, "validation")

    def _respect_callbacks(self) -> None:
        """Tell the knobs what they must not do to callbacks that the snapshot has not seen."""
        if not self.callbacks or self.config == Config():
            return
        self.own_arguments = self.arguments
        schedule = restore_schedule(self.workload) | {"callbacks": self.callbacks}
        knobs = read_knobs(self.model, for_reading(self.arguments, schedule, self.own_validation))
        about = self.workload.description
        about = dataclasses.replace(about, unavailable=knobs.unavailable | about.unavailable)
        self.workload = dataclasses.replace(self.workload, description=about)

        data = (self.arguments["x"], (self.own_validation or {}).get("x"))
        pipelines = [x for x in data if isinstance(x, Stage)]
        changing = callbacks.changes_in_data(self.callbacks, self.model, pipelines)
        act_on_batches = any(map(callbacks.acts_on_training_batches, self.callbacks))
        self.script = dataclasses.replace(
            self.script,
            changing={**self.script.changing, **changing},
            has_batch_callbacks=self.script.has_batch_callbacks or act_on_batches,
        )
