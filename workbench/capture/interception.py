"""Hooks in TensorFlow and Keras that hand the user's training to a `Catcher`.

Each is set once its library is imported, since the user's code may have to set variables before that.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Self
from unittest import mock

import wrapt

if TYPE_CHECKING:
    from workbench.capture.catching import Catcher, End


class Interception(contextlib.ExitStack):
    def __init__(self, index: int, skips_earlier: bool, end: "End") -> None:
        super().__init__()
        self._choice, self._is_open = (index, skips_earlier, end), False
        self.later_cells: list[tuple[str, str]] = []  # the names and sources of a notebook's cells that are yet to run

    def __enter__(self) -> Self:
        self._is_open = True
        self.callback(setattr, self, "_is_open", False)
        for module, hook in (
            ("tensorflow", self._hook_data),
            ("keras", self._hook_keras),
            ("tf_keras", self._hook_keras),
        ):
            wrapt.register_post_import_hook(functools.partial(self._if_open, hook), module)
        return self

    def _if_open(self, hook: Callable[[Any], None], library: Any) -> None:
        if self._is_open:
            hook(library)

    @functools.cached_property
    def catcher(self) -> "Catcher":
        from workbench.capture.catching import Catcher

        return Catcher(*self._choice, self, self.later_cells)

    def refuse_ending(self, name: str) -> str:
        """What to say if the user's code came to its end."""
        if "catcher" in vars(self) and (count := self.catcher.count):
            return f"{name} trains {count} time(s), so fit_index must be below {count}."
        return (
            f"{name} ended without calling model.fit, and without a training loop over a tf.data.Dataset. Check that "
            "its arguments make it train. For other loops, use wb.Workbench.from_step(train_step, batches, epochs=3)."
        )

    def _around(self, cls: Any, name: str, wrapper: Callable[..., Any]) -> None:
        owner = next(each for each in cls.__mro__ if name in vars(each))
        real = vars(owner)[name]

        @functools.wraps(real)
        def call(*args: Any, **kwargs: Any) -> Any:
            return wrapper(real, *args, **kwargs)

        vars(call)["autograph_info__"] = None  # AutoGraph leaves it alone
        self.enter_context(mock.patch.object(owner, name, call))

    def _update(self, real: Any, owner: Any, /, *args: Any, **kwargs: Any) -> Any:
        if getattr(owner, "trainable", True):
            self.catcher.update()
        return real(owner, *args, **kwargs)

    def _hook_keras(self, library: Any) -> None:
        self._around(library.Model, "fit", lambda real, model, /, *a, **k: self.catcher.fit(real, model, a, k))
        self._around(
            library.optimizers.Optimizer, "apply" if library.__name__ == "keras" else "apply_gradients", self._update
        )
        if library.__name__ == "tf_keras":
            self._around(library.optimizers.legacy.Optimizer, "apply_gradients", self._update)

    def _hook_data(self, tf: Any) -> None:
        def read(real: Any, iterator: Any) -> Any:
            self.catcher.read(iterator)
            return real(iterator)

        self._around(tf.data.Dataset, "__iter__", lambda real, dataset: self.catcher.iterate(real, dataset))
        for cls in tf.data.Iterator.__subclasses__():
            self._around(cls, "__next__", read)
        for cls in (cls for cls in tf.Variable.__subclasses__() if cls.__name__ == "BaseResourceVariable"):
            self._around(cls, "assign_sub", self._update)
