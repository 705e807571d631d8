"""Find the functions of a pipeline whose trace would now differ, since a value has changed.

tf.data traces a function when its stage is made, and a worker traces it again. The first trace is
the one that counts.
"""

import contextlib
import inspect
import io
import pickle
import random
import types
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

import cloudpickle
import numpy as np

from workbench.capture.origins import is_users
from workbench.compat import tensorflow_private, traces
from workbench.compat.libraries import is_a

# A trial trace gets the objects of these classes and packages themselves, and not copies.
_KEPT_CLASSES = (type, types.CodeType, types.ModuleType, np.ndarray)
_KEPT_PACKAGES = {"tensorflow", "keras", "tf_keras", "pandas", "absl", "_thread"}


def function_for(trace: Any, function: Any, keep_draws: bool = False) -> Any:
    """Return `function` if it still gives `trace`, and else a stand-in that runs the trace.

    A function that draws from NumPy or Python never gives the same trace twice. It stays, unless
    `keep_draws`.
    """
    file = io.BytesIO()
    copier = _Copier(file)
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
                copy = unpickler_of(file.getvalue(), copier.kept).load()
                return traces.digest(traces.traced_again(trace, copy))
            except Exception:  # noqa: BLE001
                # It was traced once, so a name that it reads is gone or has changed.
                return None

    fresh = fresh_digest(0)
    if fresh == traces.digest(trace) or (not keep_draws and fresh != fresh_digest(1)):
        return function
    named = getattr(function, "func", function)  # within a partial
    name = getattr(named, "__name__", None) or getattr(named, "name", type(named).__name__)
    return traces.AsTraced(trace, str(name))


def unpickler_of(data: bytes, shared: Any, buffers: Iterable[Any] = ()) -> pickle.Unpickler:
    """Return an unpickler that looks up each persistent id in `shared`."""

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, place: Any) -> Any:
            return shared[place]

    return Unpickler(io.BytesIO(data), buffers=buffers)


@contextlib.contextmanager
def _unnoticed(seed: int) -> Iterator[None]:
    """Keep a trial trace from printing, and from moving the user's random generators."""
    of_python = random.getstate()
    of_numpy = np.random.get_state(legacy=False)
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
        self.kept: list[Any] = []
        self.met_users_code = False

    def persistent_id(self, value: Any) -> int | None:
        is_plain = isinstance(value, str | int | float | list | dict | tuple)
        if is_plain or _is_plain_tf_function(value):
            return None
        self.met_users_code |= _may_run_users_code(value)
        packages = {str(cls.__module__).partition(".")[0] for cls in type(value).__mro__}
        if not (isinstance(value, _KEPT_CLASSES) or packages & _KEPT_PACKAGES):
            return None
        self.kept.append(value)
        return len(self.kept) - 1

    def reducer_override(self, value: Any) -> Any:
        if _is_plain_tf_function(value):  # it remembers its traces, and a worker's copy does not
            return tensorflow_private.function_from, tensorflow_private.function_recipe(value)
        return super().reducer_override(value)


def _is_plain_tf_function(value: Any) -> bool:
    is_function = isinstance(value, tensorflow_private.Function)
    return is_function and not tensorflow_private.bound_function_parts(value)


def _may_run_users_code(value: Any) -> bool:
    if isinstance(value, types.CodeType):
        return is_users(value.co_filename)
    methods = filter(inspect.isfunction, vars(type(value)).values())
    has_users_methods = any(is_users(method.__code__.co_filename) for method in methods)
    return has_users_methods or is_a(value, "layers.Layer")
