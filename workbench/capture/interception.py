"""Hooks in TensorFlow and Keras that hand the user's training to a `Catcher`.

Each is set once its library is imported, since the user's code may have to set variables before
that.
"""

import functools
from typing import TYPE_CHECKING, Any, Self

from workbench.compat.hooked import update_methods, variable_class
from workbench.compat.hooks import Hooks

if TYPE_CHECKING:
    from workbench.capture.catching import Catcher, End, Skipper


class Interception(Hooks):
    def __init__(self, index: int, skipper: "Skipper | None", end: "End") -> None:
        super().__init__()
        self._choice = (index, skipper, end)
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

    def refuse_ending(self, name: str) -> str:
        """Return what to say if the user's code came to its end."""
        if "catcher" in vars(self) and self.catcher.count:
            count = self.catcher.count
            times = "once" if count == 1 else f"{count} times"
            return f"{name} trains {times}, so fit_index must be below {count}."
        return (
            f"{name} ended without calling model.fit, and without a training loop over a"
            " tf.data.Dataset. Check that its arguments make it train. For other loops, use"
            " wb.Workbench.from_step(train_step, batches, epochs=3)."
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

    def _hook_data(self, tf: Any) -> None:
        # The lambdas put off making the catcher, which imports Keras.
        self.around_method(tf.data.Dataset, "__iter__", lambda *args: self.catcher.iterate(*args))
        for cls in tf.data.Iterator.__subclasses__():
            self.before_method(cls, "__next__", lambda iterator: self.catcher.read(iterator))
        self.before_method(variable_class(), "assign_sub", self._update)
