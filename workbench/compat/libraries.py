"""Keras 3 and Keras 2 (`tf_keras`), whose classes have the same public paths.

Keras 2 counts once it is imported.
"""

import functools
import operator
import sys
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf
import wrapt


def loaded() -> list[Any]:
    return [keras, *filter(None, [sys.modules.get("tf_keras")])]


def with_each(action: Callable[[Any], None]) -> None:
    """Call `action` with Keras 3 now, and with Keras 2 as soon as it is imported."""
    action(keras)
    wrapt.register_post_import_hook(action, "tf_keras")


def is_keras_2(value: object) -> bool:
    return any(str(cls.__module__).startswith("tf_keras.") for cls in type(value).__mro__)


def is_from_keras(code: object) -> bool:
    """Return whether either Keras defines this class or function."""
    return str(getattr(code, "__module__", "")).startswith(("keras.", "tf_keras."))


def library_of(value: object) -> Any:
    return sys.modules["tf_keras"] if is_keras_2(value) else keras


@functools.cache
def _classes(libraries: tuple[Any, ...], paths: tuple[str, ...]) -> tuple[type, ...]:
    return tuple(operator.attrgetter(path)(library) for library in libraries for path in paths)


def is_a(value: object, *paths: str) -> bool:
    """Return whether it is of one of these classes, such as "layers.Dense", in either Keras."""
    return isinstance(value, _classes(tuple(loaded()), paths))


def is_optimizer(value: object) -> bool:
    if is_keras_2(value):
        optimizers = library_of(value).optimizers
        return isinstance(value, optimizers.Optimizer | optimizers.legacy.Optimizer)
    return isinstance(value, keras.optimizers.Optimizer)


def inner_optimizer(optimizer: Any) -> Any:
    """Return the optimizer without the LossScaleOptimizer that may wrap it."""
    return getattr(optimizer, "inner_optimizer", optimizer)


def update_method(optimizer: Any) -> str:
    """Return the name of the method through which all of its updates go."""
    return "apply_gradients" if is_keras_2(optimizer) else "apply"


def overrides(model: Any, method: str) -> bool:
    usual = getattr(library_of(model).Model, method)
    return getattr(type(model), method, usual) is not usual


def has_keras_step(model: Any) -> bool:
    """Return whether it is a Keras model that trains with Keras's own `train_step`."""
    return is_a(model, "Model") and not overrides(model, "train_step")


def outermost_layers(model: Any) -> list[Any]:
    """Return the model itself, or the models and layers that a loop uses."""
    return [model] if is_a(model, "Model") else list(model.layers)


def loss_scaling_method(optimizer: Any) -> str:
    """Return the name of the method with which a LossScaleOptimizer scales the loss."""
    return "get_scaled_loss" if is_keras_2(optimizer) else "scale_loss"


def progress_bar(model: Any) -> Any:
    """Return the callback that `fit` adds for `verbose`."""
    counting = {"count_mode": "steps"} if is_keras_2(model) else {}
    return library_of(model).callbacks.ProgbarLogger(**counting)


def is_compiled(model: Any) -> bool:
    return bool(model._is_compiled if is_keras_2(model) else model.compiled)


def weights_of(model: Any) -> list[Any]:
    """Return the variables of a model or a layer of either Keras."""
    if not is_keras_2(model):
        return list(model.weights)
    # Keras 2 raises an error for a model that is not built, and counts vocabularies as weights.
    if is_a(model, "Model") and not model.built:
        return []
    return [weight for weight in model.weights if isinstance(weight, tf.Variable)]


def value_of(variable: Any) -> Any:
    """Return TensorFlow's variable, which Keras 3 wraps in one of its own."""
    return variable if isinstance(variable, tf.Variable) else variable.value
