"""The interface that every knob implements in a worker."""

import enum
from collections.abc import Mapping
from typing import Any, ClassVar

import keras

from workbench.capture.stages import AUTOTUNE, Stage
from workbench.capture.workload import GlobalSettings
from workbench.compat.interfaces import ModelLike
from workbench.config import Config
from workbench.protocol.messages import Readback
from workbench.worker.editing.model import Edits
from workbench.worker.restored import Restored

# Those of `fit`; while a snapshot is taken, with the validation's under "validation".
Arguments = Mapping[str, Any]


class Phase(enum.IntEnum):
    """When a knob applies and writes its code.

    Knobs of one phase go in the order of their declaration.
    """

    CACHE = enum.auto()  # first, so that the cache is placed in the pipeline as the user wrote it
    DATA = enum.auto()
    ORDER = enum.auto()  # of the stages, once their arguments are set
    PREFETCH = enum.auto()  # behind all other stages
    EXECUTION = enum.auto()  # whether there is a graph at all
    STEP = enum.auto()
    WEIGHTS = enum.auto()  # before a trace builds the model
    LAYERS = enum.auto()
    VALIDATION = enum.auto()
    REWRITE = enum.auto()  # these replace the data that the earlier knobs have made
    FUSING = enum.auto()  # of steps, on the validation data as the rewrites have left it
    PROCESS = enum.auto()
    STRATEGY = enum.auto()  # last, since a strategy takes over the finished model


class KnobHandler:
    """One instance serves one worker, so it can keep what `apply` found for `read_back` and `write`."""

    names: ClassVar[tuple[str, ...]]  # its knobs: one, unless several only make sense together
    phase: ClassVar[Phase] = Phase.STEP
    # Set if it serves only code with a `fit`, or only code without.
    with_fit: ClassVar[bool | None] = None

    def read(self, model: ModelLike, arguments: Arguments) -> dict[str, Any]:
        """Its knobs' values as the model and the data have them. This also runs in the kernel."""
        return {}

    def obstacle(self, model: ModelLike, arguments: Arguments) -> str | None:
        """Why it cannot apply to this workload.

        The panel then disables its control. This also runs in the kernel.
        """
        return None

    def obstacles(self, model: ModelLike, arguments: Arguments) -> dict[str, str | None]:
        return dict.fromkeys(self.names, self.obstacle(model, arguments))

    def reason_against(self, target: Restored, arguments: Arguments) -> str | None:
        """Return its obstacle in a worker, or the one that was seen in the snapshot, where the callbacks are known."""
        return self.obstacle(
            target.model, arguments
        ) or target.workload.description.unavailable.get(self.names[0])

    def configure_process(self, config: Config, own: GlobalSettings) -> None:
        """Runs before TensorFlow's first operation, for a knob that is declared `of_process`."""

    def observe_process(self) -> None:
        """Runs once TensorFlow has started, and before anything is restored."""

    def apply(self, target: Restored) -> None:
        """Called in every worker, also when its knobs are not set.

        Reasons go into `target.readback.ignored`.
        """

    def change_validation(self, validation: dict[str, Any], target: Restored) -> dict[str, Any]:
        """The validation's arguments under this knob.

        It is called after `apply`, and only if they are needed.
        """
        return validation

    def read_back(self, target: Restored) -> dict[str, Any]:
        """The values in effect, after the first step."""
        return self.read(target.model, target.arguments)

    def write(self, edits: Edits, target: Restored) -> None:
        """Edit the user's source. It is called only if one of its knobs is in `edits.config`."""


class DataKnob(KnobHandler):
    """A knob on the training data.

    The code for a changed pipeline is written from the change itself.
    """

    phase = Phase.DATA
    py_dataset_attribute: ClassVar[str] = ""

    def change_pipeline(self, pipeline: Stage, value: Any, readback: Readback) -> Stage:
        return pipeline

    def change_other_data(self, arguments: dict[str, Any], value: Any, readback: Readback) -> None:
        """For arrays and PyDatasets, in place."""

    def apply(self, target: Restored) -> None:
        name, arguments = self.names[0], target.arguments
        if (value := getattr(target.config, name)) is None:
            return
        self.script = target.script
        self.own = self.read(target.model, arguments).get(name)
        if reason := self.obstacle(target.model, arguments):
            if value != (getattr(Config(**{name: self.own}), name) or False):
                target.readback.ignored[name] = reason
        elif target.pipeline:
            arguments["x"] = self.change_pipeline(target.pipeline, value, target.readback)
        else:
            self.change_other_data(arguments, value, target.readback)

    def write(self, edits: Edits, target: Restored) -> None:
        now = self.read(target.model, target.arguments).get(self.names[0])
        if isinstance(target.arguments["x"], keras.utils.PyDataset) and now not in {
            self.own,
            AUTOTUNE,
        }:
            edits.set_on_data(target.arguments["x"], **{self.py_dataset_attribute: now})


OWN_BATCHES = "the data makes its own batches; wrap it in tf.data.Dataset.from_generator"


def confirm(target: Restored, name: str, value: Any) -> dict[str, Any]:
    """For `read_back`: note it if the value in effect is not the one that was asked for."""
    if getattr(target.config, name) not in (None, value):
        target.readback.ignored.setdefault(name, "TensorFlow did not take this setting")
    return {name: value}
