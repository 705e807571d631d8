"""The user's live model and callbacks. `fit` and `compress` start from them, and `fit` alone writes to them."""

import contextlib
import dataclasses
import os
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from workbench.capture.workload import Workload
from workbench.errors import WorkloadError
from workbench.measure.intake import capture_in_worker
from workbench.protocol.calls import StoreState
from workbench.questions.fit.calls import FitResult
from workbench.results.files import replacing
from workbench.sandbox.files import CHANGES

if TYPE_CHECKING:
    from workbench.capture.live import Caught


class LiveModel:
    def __init__(self, workload: Workload, model: Any = None, callbacks: Any = None) -> None:
        """Without a `model`, one is restored from the snapshot on first use."""
        self.workload, self._model, self._callbacks = workload, model, callbacks
        self._sent_callbacks: list[Any] = []
        self.history: Any = None

    @classmethod
    def capture(cls, folder: Path, model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Self:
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
        from workbench.capture.live import capture
        from workbench.worker.knobs import read_knobs

        workload = capture(folder, training, read_knobs, typed_cell=typed_cell)
        return cls(workload, training.model, named_arguments(training.args, training.kwargs).get("callbacks"))

    @property
    def has_model(self) -> bool:
        return self._model is not None

    @property
    def model(self) -> Any:
        if not self.workload.description.kind.has_fit:
            raise WorkloadError("A loop of your own has no one model. Yours are in your variables, as they were.")
        if self._model is None:
            from workbench.capture.live import restore_as_placed

            os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")  # or it would leave no GPU to the workers
            self._model = restore_as_placed(self.workload)
            if self.history is not None:
                self._model.history = self.history
        return self._model

    def change(self, **fields: Any) -> None:
        self.workload = dataclasses.replace(self.workload, **fields)
        self.workload.store()

    def refresh(self) -> bool:
        """Store the live model in the snapshot. Returns False if there is no live model, so nothing has changed."""
        if self._model is not None:
            self.workload = _with_model(self.workload, self._model)
        return self._model is not None

    @contextlib.contextmanager
    def live_copy(self) -> Iterator[Workload]:
        """A temporary snapshot of the live model. It shares the main snapshot's data, and leaves its model alone."""
        if self._model is None:
            yield self.workload
            return
        with tempfile.TemporaryDirectory(dir=self.workload.folder, ignore_cleanup_errors=True) as folder:
            for part in (*filter(Path.is_file, self.workload.folder.iterdir()), self.workload.folder / CHANGES):
                Path(folder, part.name).symlink_to(part)
            yield _with_model(dataclasses.replace(self.workload, folder=Path(folder)), self._model)

    def send_callbacks(self, given: Any) -> str:
        """Store the next fit's callbacks (`given`, or else the user's), and return their name in the snapshot."""
        self._sent_callbacks = []
        chosen = self._callbacks if given is None else given
        if chosen is not None:
            from workbench.capture.arguments import all_callbacks
            from workbench.capture.live import store_callbacks

            self._sent_callbacks = all_callbacks(chosen)
            store_callbacks(self.workload.folder, self._model, self._sent_callbacks, "lent_callbacks")
            return "lent_callbacks"
        if reason := self.workload.left_behind.get("callbacks"):
            raise WorkloadError(f"Your callbacks cannot run in a worker. {reason} Or pass callbacks=[] to fit.")
        return "callbacks"

    def apply_fit(self, fitted: FitResult | None) -> list[str]:
        """Write what was learnt to the live objects, and make the History. Returns warnings on state left out."""
        import keras

        from workbench.capture.state import load_state

        self.history = history = keras.callbacks.History() if self.has_model else _new_history(lambda: self.model)
        history.epoch = []
        if fitted is None:
            return []
        problems: list[str] = []
        if self.has_model:
            problems = load_state(self._model, fitted.state) if fitted.state else []
            history.set_model(self._model)
            self._model.history = history
        elif fitted.state:
            unfinished = "The trained weights could not be stored."
            self.workload, problems = capture_in_worker(StoreState(fitted.state), unfinished, self.workload.folder)
        history.history, history.epoch = fitted.fields["history"], fitted.fields["epochs"]
        history.set_params({"epochs": len(history.epoch), "steps": fitted.fields["steps_per_epoch"], "verbose": 0})
        for callback, changes in zip(self._sent_callbacks, fitted.callbacks, strict=False):
            for name, value in changes["attributes"].items():
                _update(callback, name, value)
        return problems


def _with_model(workload: Workload, model: Any) -> Workload:
    from workbench.capture.live import with_model
    from workbench.worker.knobs import model_values

    return with_model(workload, model, model_values(model))


def _new_history(get_model: Callable[[], Any]) -> Any:
    import keras

    class History(keras.callbacks.History):  # type: ignore[misc]
        @property
        def model(self) -> Any:
            """Made only for whoever asks for it."""
            return get_model()

        def __reduce__(self) -> Any:  # a pickle holds a plain History
            return keras.callbacks.History, (), vars(self)

    return History()


def _update(callback: Any, name: str, value: Any) -> None:
    old = vars(callback).get(name)
    if isinstance(old, list) and isinstance(value, list):  # in place, since the user may hold it under another name
        old[:] = value
    else:
        vars(callback)[name] = value


def save_model(model: Any, path: Path) -> str:
    """Save the model, or else its weights, and say what was written. A failure leaves an older file intact."""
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
