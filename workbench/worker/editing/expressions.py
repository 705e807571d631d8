"""Python expressions for Keras objects, and for the path from a model to one of its layers."""

import collections
import inspect
import math
from collections.abc import Mapping
from typing import Any

import keras

from workbench.compat import keras_private
from workbench.compat.interfaces import LayerLike, ModelLike
from workbench.compat.libraries import is_a
from workbench.errors import WorkloadError

_HOMES = {
    keras.optimizers.Optimizer: "optimizers",
    keras.optimizers.schedules.LearningRateSchedule: "optimizers.schedules",
    keras.initializers.Initializer: "initializers",
}


def constructor(value: Any, keras_name: str, spelt_out: Mapping[str, str] | None = None) -> str:
    """A call that makes the same object, with only the arguments that differ from their defaults.

    `spelt_out` has the user's own code for some of them.
    """
    home = next((home for base, home in _HOMES.items() if isinstance(value, base)), None)
    if home is None:
        return str(value.__name__) if callable(value) else repr(value)
    cls = type(value)
    is_optimizer = isinstance(value, keras.optimizers.Optimizer)
    try:
        config = (keras_private.unbuilt_copy(value, 1.0) if is_optimizer else value).get_config()
    except NotImplementedError:
        raise WorkloadError(
            f"A call of {cls.__name__} cannot be written. Give that class a get_config."
        ) from None
    if is_optimizer:
        config["learning_rate"] = keras_private.learning_rate_of(value)
    defaults = {
        name: parameter.default for name, parameter in inspect.signature(cls).parameters.items()
    }
    codes = {
        name: constructor(given, keras_name)
        for name, given in config.items()
        if name != "name" and name not in (spelt_out or {}) and not _same(given, defaults.get(name))
    }
    arguments = [f"{name}={code}" for name, code in {**(spelt_out or {}), **codes}.items()]
    prefix = f"{keras_name}.{home}." if cls.__module__.startswith("keras.") else ""
    return f"{prefix}{cls.__name__}({', '.join(arguments)})"


def _same(given: object, default: object) -> bool:
    both_numbers = isinstance(given, float) and isinstance(default, float)
    return math.isclose(given, default, rel_tol=1e-6) if both_numbers else given == default  # type: ignore[arg-type]


def path_to(model: ModelLike, layer: LayerLike) -> str | None:
    """Such as `.layers[2].query`.

    Positions and not names, which Keras numbers anew when a cell runs again.
    """
    waiting = collections.deque([(model, "")])
    seen = set()
    while waiting:
        owner, path = waiting.popleft()
        if owner is layer:
            return path
        if id(owner) in seen:
            continue
        seen.add(id(owner))
        attributes = {
            name: value for name, value in vars(owner).items() if not name.startswith("_")
        }
        for name, value in attributes.items():
            if is_a(value, "layers.Layer"):
                waiting.append((value, f"{path}.{name}"))
            elif isinstance(value, list):
                layers = [
                    (index, item) for index, item in enumerate(value) if is_a(item, "layers.Layer")
                ]
                waiting += [(item, f"{path}.{name}[{index}]") for index, item in layers]
        if is_a(owner, "Model"):
            last = len(owner.layers) - 1
            waiting += [
                (part, f"{path}.layers[{-1 if at == last else at}]")
                for at, part in enumerate(owner.layers)
            ]
    return None
