"""Find the functions of a pipeline that would now be traced differently, because a value that they read has changed.

tf.data traces a function when its stage is made, and a worker traces it again. The first trace is
the one that counts.
"""

import contextlib
import io
import pickle
import random
import types
import warnings
from collections.abc import Iterator
from typing import Any

import cloudpickle
import numpy as np
import tensorflow as tf

from workbench.capture.origins import is_users
from workbench.compat import tensorflow_private, traces
from workbench.compat.libraries import is_a


def function_for(trace: Any, function: Any, keep_draws: bool = False) -> Any:
    """Return `function` if it still gives `trace`, and else a stand-in that runs the trace.

    A function that draws from NumPy or Python never gives the same trace twice. It stays, unless
    `keep_draws`.
    """
    copier = _Copier(file := io.BytesIO())
    try:
        copier.dump(function)
    except (TypeError, ValueError, pickle.PicklingError):
        # The snapshot will refuse it, and name the culprit.
        return function
    if not copier.met_users_code:
        return function

    def fresh_digest(seed: int) -> str | None:
        with _unnoticed(seed):
            try:
                return traces.digest(traces.traced_again(trace, copier.load(file.getvalue())))
            except Exception:  # noqa: BLE001 - it was traced once, so a name that it reads is gone or has changed
                return None

    fresh = fresh_digest(0)
    if fresh == traces.digest(trace) or (not keep_draws and fresh != fresh_digest(1)):
        return function
    named = getattr(function, "func", function)  # within a partial
    return traces.AsTraced(
        trace, getattr(named, "__name__", None) or getattr(named, "name", type(named).__name__)
    )


@contextlib.contextmanager
def _unnoticed(seed: int) -> Iterator[None]:
    """A trial trace prints nothing, and leaves the user's random generators where they were."""
    of_python, of_numpy = random.getstate(), np.random.get_state(legacy=False)
    random.seed(seed)
    # `np.random.seed` would make it look as if the user had seeded it.
    if of_numpy["bit_generator"] == "MT19937":
        np.random.set_state(np.random.RandomState(seed).get_state())
    try:
        with contextlib.redirect_stdout(io.StringIO()), warnings.catch_warnings(action="ignore"):
            yield
    finally:
        random.setstate(of_python)
        np.random.set_state(of_numpy)


class _Copier(cloudpickle.Pickler):  # type: ignore[misc]
    """Copies a function with the Python values that tracing it may change.

    The libraries' objects are not copied.
    """

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self._kept: list[Any] = []
        self.met_users_code = False

    def persistent_id(self, value: Any) -> int | None:
        if isinstance(value, str | int | float | list | dict | tuple) or _is_plain_tf_function(
            value
        ):
            return None
        is_layer = is_a(value, "layers.Layer")
        self.met_users_code |= is_layer or (
            isinstance(value, types.CodeType) and is_users(value.co_filename)
        )
        self.met_users_code |= _has_users_methods(type(value))
        libraries = {str(cls.__module__).partition(".")[0] for cls in type(value).__mro__}
        is_kept = isinstance(value, type | types.CodeType | types.ModuleType | np.ndarray)
        if not (
            is_kept or libraries & {"tensorflow", "keras", "tf_keras", "pandas", "absl", "_thread"}
        ):
            return None
        self._kept.append(value)
        return len(self._kept) - 1

    def reducer_override(self, value: Any) -> Any:
        if _is_plain_tf_function(value):  # it remembers its traces, and a worker's copy does not
            return tensorflow_private.function_from, tensorflow_private.function_recipe(value)
        return super().reducer_override(value)

    def load(self, data: bytes) -> Any:
        kept = self._kept

        class Unpickler(pickle.Unpickler):
            def persistent_load(self, place: int) -> Any:
                return kept[place]

        return Unpickler(io.BytesIO(data)).load()


def _is_plain_tf_function(value: Any) -> bool:
    is_function = isinstance(value, tf.types.experimental.PolymorphicFunction)
    return is_function and not tensorflow_private.bound_function_parts(value)


def _has_users_methods(cls: type) -> bool:
    methods = (each for each in vars(cls).values() if isinstance(each, types.FunctionType))
    return any(is_users(method.__code__.co_filename) for method in methods)
