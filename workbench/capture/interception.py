"""Hooks in TensorFlow and Keras that hand the user's training to a `Catcher`.

Each is set once its library is imported, since the user's code may have to set variables before
that.
"""

import functools
from typing import TYPE_CHECKING, Any, NoReturn, Self

from workbench.capture.origins import Line, place
from workbench.compat.hooked import function_class, update_methods, variable_class
from workbench.compat.hooks import Hooks
from workbench.errors import WorkloadError

if TYPE_CHECKING:
    from workbench.capture.catching import Catcher, End, Skipper

_INFERENCE = ("predict", "predict_on_batch", "evaluate", "test_on_batch")


class Interception(Hooks):
    def __init__(
        self,
        wanted: int | Line,
        skipper: "Skipper | None",
        end: "End",
        stops_at_inference: bool = False,
    ) -> None:
        """`wanted` is the index of a training, or the line of its `fit` or of a loop around it."""
        super().__init__()
        self._choice = (wanted, skipper, end)
        self._stops_at_inference = stops_at_inference
        # The names and sources of a notebook's cells that are yet to run.
        self.later_cells: list[tuple[str, str]] = []

    def __enter__(self) -> Self:
        self.on_import("tensorflow", self._hook_data)
        self.on_import("keras", self._hook_keras)
        self.on_import("tf_keras", self._hook_keras)
        return self

    @functools.cached_property
    def catcher(self) -> "Catcher":
        from workbench.capture.catching import Catcher

        return Catcher(*self._choice, self.later_cells)

    def end_without_training(self, name: str) -> NoReturn:
        """Refuse the code that came to its end, unless it used a model in some other way."""
        if "catcher" in vars(self):
            self.catcher.end_if_used()
        raise WorkloadError(self.refuse_ending(name))

    def refuse_ending(self, name: str) -> str:
        """Return what to say if the user's code came to its end."""
        wanted = self._choice[0]
        if not isinstance(wanted, int):
            return f"{name} ended without a training at {place(*wanted)}."
        if "catcher" in vars(self) and self.catcher.count:
            count = self.catcher.count
            times = "once" if count == 1 else f"{count} times"
            return f"{name} trains {times}, so fit_index must be below {count}."
        return (
            f"{name} ended without calling model.fit, and without a training loop. Check that its"
            " arguments make it train."
        )

    def _update(self, owner: Any, /, *_: Any, **__: Any) -> None:
        if getattr(owner, "trainable", True):
            self.catcher.update()

    def _hook_keras(self, library: Any) -> None:
        self.around_method(
            library.Model,
            "fit",
            lambda real, model, /, *args, **kwargs: self.catcher.fit(real, model, args, kwargs),
        )
        for optimizer, method in update_methods(library):
            self.before_method(optimizer, method, self._update)
        self.before_method(library.Model, "train_on_batch", self._train_on_batch)
        if self._stops_at_inference:
            for method in _INFERENCE:
                self.before_method(library.Model, method, functools.partial(self._infer, method))
            self.before(library.Model, "__call__", self._call_model)

    def _train_on_batch(self, /, *_: Any, **__: Any) -> None:
        self.catcher.update(by_keras=True)

    def _infer(self, method: str, /, *_: Any, **__: Any) -> None:
        self.catcher.infer(f"`{method}`")

    def _call_model(self, _model: Any, /, *args: Any, **kwargs: Any) -> None:
        self.catcher.call_model([args, kwargs])

    def _hook_data(self, tf: Any) -> None:
        # The lambdas put off making the catcher, which imports Keras.
        self.around_method(tf.data.Dataset, "__iter__", lambda *args: self.catcher.iterate(*args))
        for cls in tf.data.Iterator.__subclasses__():
            self.before_method(cls, "__next__", lambda iterator: self.catcher.read(iterator))
        self.before_method(variable_class(), "assign_sub", self._update)
        self.before(tf.GradientTape, "__enter__", lambda _: self.catcher.open_tape())
        self.before(function_class(), "__call__", self._call_graph)

    def _call_graph(self, function: Any, /, *_: Any, **__: Any) -> None:
        self.catcher.call_graph(function)
