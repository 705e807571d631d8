"""The knobs that act on the optimizer and on the weights."""

from typing import Any

import keras

from workbench.capture.describe import optimizers_of
from workbench.compat import keras_private
from workbench.config import Config, specs
from workbench.errors import WorkloadError
from workbench.protocol.messages import Readback

KERNELS = ("kernel", "depthwise_kernel", "pointwise_kernel")
_KNOBS = ("optimizer", "learning_rate", "accumulate")


def made(value: Any, module: Any) -> Any:
    """The Keras object that a knob's value stands for. A number stays a number."""
    if isinstance(value, str):
        names = {specs.snake_case(name): name for name in specs.INITIALIZERS}
        return getattr(module, (names | {name.lower(): name for name in specs.OPTIMIZERS})[value])()
    if not isinstance(value, dict):
        return value
    try:
        return module.deserialize(dict(value))
    except (TypeError, ValueError) as error:
        reason = str(error).rpartition("Exception encountered: ")[2].partition(" Full object config")[0]
        raise WorkloadError(f"Keras cannot make a {value['class_name']}: {reason} Check its arguments.") from None


def apply_learning_knobs(model: Any, config: Config, readback: Readback) -> None:
    asked = [name for name in _KNOBS if getattr(config, name) is not None]
    optimizers = optimizers_of(model) if asked else {}
    if not optimizers:
        readback.ignored.update(dict.fromkeys(asked, "the model has no optimizer as an attribute"))
    for attribute, old in optimizers.items():
        new = changed_optimizer(old, config, config.accumulate)
        if new is not old:
            replace_optimizer(model, attribute, new)
            if int(old.iterations.numpy()) and not config.optimizer:
                readback.notes.append("The optimizer's state starts afresh, since a built one cannot take this change.")
    if config.initializer:
        _draw_afresh(model, config.initializer, readback)


def replace_optimizer(model: Any, attribute: str, new: Any) -> None:
    scaled = isinstance(vars(model)[attribute], keras.optimizers.LossScaleOptimizer)
    keras_private.set_attribute(model, attribute, keras.optimizers.LossScaleOptimizer(new) if scaled else new)


def changed_optimizer(old: Any, config: Config, accumulate: int | None) -> Any:
    """`old`, changed in place if it can be; else a new one."""
    new, rate = old, made(config.learning_rate, keras.optimizers.schedules)
    if config.optimizer:
        new = made(config.optimizer, keras.optimizers)
        if isinstance(config.optimizer, str):  # the other knobs stay as written
            rate = keras_private.learning_rate_of(old) if rate is None else rate
            accumulate = accumulate or old.gradient_accumulation_steps
    steps = new.gradient_accumulation_steps if accumulate is None else accumulate if accumulate > 1 else None
    from_schedule = isinstance(rate, float) and callable(keras_private.learning_rate_of(new))
    if from_schedule or (new.built and steps != new.gradient_accumulation_steps):
        new = keras_private.unbuilt_copy(new, keras_private.learning_rate_of(new) if rate is None else rate)
    elif rate is not None:
        new.learning_rate = rate
    new.gradient_accumulation_steps = steps
    return new


def _draw_afresh(model: Any, initializer: Any, readback: Readback) -> None:
    kernels = [weight for weight in model.trainable_weights if weight.name in KERNELS]
    for kernel in kernels:
        kernel.assign(made(initializer, keras.initializers)(kernel.shape, kernel.dtype))
    layers = keras_private.all_layers(model)
    unbuilt = [layer for layer in layers if not layer.built and hasattr(layer, "kernel_initializer")]
    for layer in unbuilt:
        layer.kernel_initializer = made(initializer, keras.initializers)
    if not kernels and not unbuilt:
        readback.ignored["initializer"] = "the model has no trainable kernel"
