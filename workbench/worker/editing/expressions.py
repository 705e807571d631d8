"""Write code for Keras objects, and for the path from a model to one of its layers."""

import collections
import inspect
import math
from collections.abc import Mapping
from typing import Any

import keras

from workbench.compat import keras_private
from workbench.compat.interfaces import LayerLike
from workbench.compat.libraries import is_a
from workbench.errors import WorkloadError

# The module of Keras in which the subclasses of each are found.
_MODULES = {
    keras.optimizers.Optimizer: "optimizers",
    keras.optimizers.schedules.LearningRateSchedule: "optimizers.schedules",
    keras.initializers.Initializer: "initializers",
}


def constructor(value: Any, keras_name: str, spelt_out: Mapping[str, str] | None = None) -> str:
    """Return a call that makes the same object, with the arguments that are not their defaults.

    `spelt_out` has the user's own code for some of the arguments.
    """
    module = next((module for base, module in _MODULES.items() if isinstance(value, base)), None)
    if module is None:
        return str(value.__name__) if callable(value) else repr(value)
    cls = type(value)
    parameters = inspect.signature(cls).parameters
    codes = dict(spelt_out or {})
    for name, given in _config_of(value).items():
        default = parameters[name].default if name in parameters else None
        if name != "name" and name not in codes and not _is_default(given, default):
            codes[name] = constructor(given, keras_name)
    prefix = f"{keras_name}.{module}." if cls.__module__.startswith("keras.") else ""
    return f"{prefix}{cls.__name__}({', '.join(as_keywords(codes))})"


def as_keywords(arguments: Mapping[str, object]) -> list[str]:
    return [f"{name}={code}" for name, code in arguments.items()]


def _config_of(value: Any) -> Any:
    try:
        if not isinstance(value, keras.optimizers.Optimizer):
            return value.get_config()
        config = keras_private.unbuilt_copy(value, 1.0).get_config()
    except NotImplementedError:
        raise WorkloadError(
            f"A call of {type(value).__name__} cannot be written. Give that class a get_config."
        ) from None
    return config | {"learning_rate": keras_private.learning_rate_of(value)}


def _is_default(given: object, default: object) -> bool:
    if isinstance(given, float) and isinstance(default, float):
        return math.isclose(given, default, rel_tol=1e-6)
    return given == default


def path_to(model: LayerLike, layer: LayerLike) -> str | None:
    """Return the shortest path from a model to a layer, such as `.layers[2].query`.

    It has positions and not layers' names, which Keras numbers anew when a cell runs again.
    """
    waiting: collections.deque[tuple[Any, str]] = collections.deque([(model, "")])
    seen = set()
    while waiting:
        owner, path = waiting.popleft()
        if owner is layer:
            return path
        if id(owner) in seen or (path and not is_a(owner, "layers.Layer")):
            continue
        seen.add(id(owner))
        for name, value in vars(owner).items():
            if name.startswith("_"):
                continue
            waiting.append((value, f"{path}.{name}"))
            if isinstance(value, list):
                waiting += [(item, f"{path}.{name}[{index}]") for index, item in enumerate(value)]
        if is_a(owner, "Model") and owner.layers:
            *earlier, last = owner.layers
            waiting += [(item, f"{path}.layers[{index}]") for index, item in enumerate(earlier)]
            waiting.append((last, f"{path}.layers[-1]"))
    return None
