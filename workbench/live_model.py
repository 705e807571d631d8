"""The user's live model and callbacks.

`fit` and `compress` start from them, and `fit` alone writes to them.
"""

import contextlib
import dataclasses
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from workbench.capture.workload import Workload
from workbench.compat import memory_growth
from workbench.compat.interfaces import ModelLike
from workbench.errors import WorkloadError
from workbench.measure.intake import capture_in_worker
from workbench.questions.fit.calls import STORED_CALLBACKS, FitResult, KeepTraining
from workbench.results.files import replacing
from workbench.sandbox.files import CHANGES

if TYPE_CHECKING:
    from workbench.capture.handover import Handover, Own
    from workbench.capture.live import Caught
    from workbench.capture.training_objects import TrainingObjects


class LiveModel:
    def __init__(self, workload: Workload, objects: "TrainingObjects | None" = None) -> None:
        """The model is restored from the snapshot on first use.

        `objects` holds the functions that build it, if any.
        """
        self.workload = workload
        self._objects = objects
        self._model: Any = None
        self._own: Own | None = None
        self._handover: Handover | None = None
        self.history: Any = None

    @classmethod
    def of_model(
        cls, folder: Path, model: ModelLike, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Self:
        """Take the snapshot of a model and the arguments of its `fit`."""
        from workbench.capture.live import Caught

        return cls.of(folder, Caught(model, args, kwargs))

    @classmethod
    def of_step(cls, folder: Path, step: Any, data: Any, epochs: int | None) -> Self:
        from workbench.capture.live import Caught
        from workbench.capture.loops.step_model import from_function

        model, arguments = from_function(step, data)
        return cls.of(folder, Caught(model, (), arguments | {"epochs": epochs}))

    @classmethod
    def of(cls, folder: Path, training: "Caught", typed_cell: str = "") -> Self:
        from workbench.capture.arguments import named_arguments
        from workbench.capture.handover import Own
        from workbench.capture.live import capture
        from workbench.capture.training_objects import TrainingObjects
        from workbench.worker.knobs import read_knobs

        workload = capture(folder, training, read_knobs, typed_cell=typed_cell)
        live = cls(workload)
        live._model = training.model
        if workload.capabilities.offers("fit"):
            named = named_arguments(training.args, training.kwargs)
            live._objects = TrainingObjects.of(folder, training.model, named, workload.left_behind)
            live._own = Own(named.get("callbacks"))
        return live

    @property
    def has_model(self) -> bool:
        return self._model is not None

    @property
    def is_in_kernel(self) -> bool:
        """Whether `model` is a Keras model that this process already holds."""
        return self.has_model and self.workload.capabilities.has_one_model

    @property
    def model(self) -> Any:
        if reason := self.workload.capabilities.lacks.get("step"):
            raise WorkloadError(f"This Workbench has no model, since {reason}.")
        if not self.workload.capabilities.has_one_model:
            raise WorkloadError(
                "A loop of your own has no one model. Yours are in your variables, as they were."
            )
        if self._model is None:
            from workbench.capture.live import restore_trainable

            memory_growth.allow_unless_set()
            self._model = restore_trainable(self.workload, self._training_objects())
            if self.history is not None:
                self._model.history = self.history
        return self._model

    def _training_objects(self) -> "TrainingObjects":
        from workbench.capture.training_objects import TrainingObjects

        self._objects = self._objects or TrainingObjects(self.workload.folder)
        return self._objects

    def change(self, **fields: Any) -> None:
        self.workload = dataclasses.replace(self.workload, **fields)
        self.workload.store()

    def refresh(self) -> bool:
        """Store the live model in the snapshot, and return whether there is one."""
        if self.has_model:
            self.workload = _with_model(self.workload, self._model)
        return self.has_model

    @contextlib.contextmanager
    def live_copy(self) -> Iterator[Workload]:
        """Yield a temporary snapshot of the live model.

        It shares the main snapshot's data, and leaves its model alone.
        """
        if not self.has_model:
            yield self.workload
            return
        main = self.workload.folder
        with tempfile.TemporaryDirectory(dir=main, ignore_cleanup_errors=True) as folder:
            for part in (*filter(Path.is_file, main.iterdir()), main / CHANGES):
                Path(folder, part.name).symlink_to(part)
            yield _with_model(dataclasses.replace(self.workload, folder=Path(folder)), self._model)

    def send_callbacks(self, given: Any) -> str:
        """Store what the next fit trains with, as it is now, and return `FitPlan.callbacks`.

        The callbacks are `given`, or else the user's. `apply_fit` must follow.
        """
        reason = self.workload.left_behind.get("callbacks")
        uses_stored = given is None and self._own is None
        if reason and uses_stored:
            raise WorkloadError(
                f"Your callbacks cannot run in a worker. {reason} Or pass callbacks=[] to fit."
            )
        if given is None and "tensorflow" not in sys.modules:
            return STORED_CALLBACKS  # nothing in this kernel takes part
        from workbench.capture.handover import Handover

        self._handover = Handover(
            self.workload, self._training_objects(), self._model, self._own, given
        )
        return STORED_CALLBACKS if uses_stored else ""

    def apply_fit(self, fitted: FitResult | None) -> list[str]:
        """Write what was learnt to the live objects, and make the History.

        Returns warnings about state that was left out.
        """
        import keras

        handover = self._handover
        self._handover = None
        problems = handover.close() if handover else []
        history = keras.callbacks.History() if self.has_model else _lazy_history(self)
        history.epoch = []
        self.history = history
        if fitted is None:
            return problems
        problems += self._take_back(fitted, handover)
        history.history = fitted.fields["history"]
        history.epoch = fitted.fields["epochs"]
        steps = fitted.fields["steps_per_epoch"]
        history.set_params({"epochs": len(history.epoch), "steps": steps, "verbose": 0})
        return problems

    def _take_back(self, fitted: FitResult, handover: "Handover | None") -> list[str]:
        """Apply a training's changes in the kernel, or without a live model to the snapshot."""
        from workbench.capture import changes
        from workbench.capture.state import load_state
        from workbench.capture.training_objects import CALLBACKS, DATA

        problems = []
        if self.has_model:
            if fitted.state:
                problems += load_state(self._model, fitted.state)
            self.history.set_model(self._model)
            self._model.history = self.history
        if handover:
            problems += handover.take_back(fitted.changes)
        if self.has_model:
            came_during_training = self.workload.script and not (handover and handover.has_model)
            if came_during_training:
                objects = self._training_objects()
                objects.restore(DATA, CALLBACKS)
                problems += changes.apply(fitted.changes, objects.known)
        elif fitted.state or fitted.changes:
            self.workload, unkept = capture_in_worker(
                KeepTraining(fitted.state, fitted.changes),
                "The trained weights could not be stored.",
                self.workload.folder,
            )
            problems += unkept
        return problems


def _with_model(workload: Workload, model: ModelLike) -> Workload:
    from workbench.capture.live import with_model
    from workbench.worker.knobs import model_values

    return with_model(workload, model, model_values(model))


def _lazy_history(live: LiveModel) -> Any:
    """Return a History whose model is restored only for whoever asks for it."""
    import keras

    class History(keras.callbacks.History):  # type: ignore[misc]
        @property
        def model(self) -> Any:
            return live.model

        def __reduce__(self) -> Any:  # a pickle holds a plain History
            return keras.callbacks.History, (), vars(self)

    return History()


def save_model(model: ModelLike, path: Path) -> str:
    """Save the model, or else its weights, and say what was written.

    A failure leaves an older file intact.
    """
    try:
        with replacing(path) as draft:
            model.save(draft)
    except (NotImplementedError, TypeError, ValueError) as error:
        path = path.with_suffix(".weights.h5")
        with replacing(path) as draft:
            model.save_weights(draft)
        reason = str(error).strip().partition("\n")[0]
        return f"Wrote {path}, with the weights alone, since Keras cannot save the model: {reason}"
    return f"Wrote {path}"
