"""`Handover`: give the kernel's objects to a real training, and take back what it changes."""

from dataclasses import dataclass, field
from typing import Any

from workbench.capture import changes
from workbench.capture.arguments import all_callbacks
from workbench.capture.changes import Change
from workbench.capture.live import store_functions
from workbench.capture.summaries import Relay
from workbench.capture.training_objects import (
    CALLBACKS,
    DATA,
    LENT,
    MODEL,
    Lent,
    TrainingObjects,
    default_summary,
)
from workbench.capture.workload import Workload
from workbench.compat.interfaces import ModelLike
from workbench.compat.tensorflow_private import summary_defaults


@dataclass(frozen=True)
class Own:
    """What a Workbench of live objects keeps besides the model and the data."""

    callbacks: Any
    # These are of the user's thread. The panel trains in another, which has no default writer.
    summary_defaults: dict[str, Any] = field(default_factory=summary_defaults)


class Handover:
    def __init__(
        self,
        workload: Workload,
        objects: TrainingObjects,
        model: ModelLike,
        own: Own | None,
        given: Any,
    ) -> None:
        """`model` is the kernel's, if it has one. `given` are callbacks that replace the user's."""
        self._objects = objects
        self._from_functions = workload.from_functions
        callbacks = None
        if given is not None:
            callbacks = all_callbacks(given)
        elif own:
            callbacks = all_callbacks(own.callbacks)
        summary = default_summary(summary_defaults())
        if own and not summary:
            summary = default_summary(own.summary_defaults)
        lent = Lent(callbacks, summary)
        self.has_model = MODEL in objects.parts and not workload.from_functions
        if self.has_model:
            if not own:  # a script's model has come into the kernel, so the rest must follow it
                objects.restore(DATA, CALLBACKS)
            self._known = objects.store(lent)
        else:
            if model is not None:
                objects.link_layers(model)
            self._known = objects.lend(lent)
        self._relay = Relay(self._known.relayed)

    def close(self) -> list[str]:
        """Clean up once the workers have ended. Returns warnings."""
        (self._objects.folder / LENT).unlink(missing_ok=True)
        return self._relay.close()

    def take_back(self, made: list[Change]) -> list[str]:
        """Make the training's changes to the kernel's objects. Returns warnings."""
        problems = changes.apply(made, self._known)
        if self._from_functions and any(change.place[0] == MODEL for change in made):
            store_functions(self._objects)
        return problems
