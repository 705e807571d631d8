"""Look at a model's layers, and change their activations, first weights and learning rate."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import keras
import tensorflow as tf

from workbench.capture.describe import optimizers_of
from workbench.compat import keras_private
from workbench.compat.interfaces import LayerLike, ModelLike
from workbench.questions.debug.worker.edits import require_new_weights, set_on_layers
from workbench.questions.debug.worker.learning.data import inputs_of
from workbench.questions.debug.worker.learning.trace import predictor_of
from workbench.questions.debug.worker.step import layers_in_order
from workbench.worker.activations import around_layer_calls
from workbench.worker.editing.model import Edits

_INITIALIZERS = {"kernel": "he_normal", "bias": "zeros"}


def observe_layers(predictor: Any, batch: Any, observe: Callable[[Any, Any, Any], None]) -> None:
    """Run the model eagerly, and call `observe` with each layer, its first input and its output."""

    def call(original: Any, layer: LayerLike, /, *args: Any, **kwargs: Any) -> Any:
        output = original(layer, *args, **kwargs)
        observe(layer, args[0] if args else None, output)
        return output

    with around_layer_calls(call):
        predictor(inputs_of(batch), training=True)


def has_values(tensor: Any) -> bool:
    """Return whether it is one dense tensor, and not a symbolic one as while a layer is built."""
    return isinstance(tensor, tf.Tensor) and not tf.is_symbolic_tensor(tensor)


def _feed_forward_layers(model: ModelLike, attribute: str) -> list[Any]:
    layers = layers_in_order(predictor_of(model))
    return [
        each
        for each in layers
        if hasattr(each, attribute) and not hasattr(each, "recurrent_activation")
    ]


def layers_with_kernels(model: ModelLike) -> list[Any]:
    """Return the trainable layers such as Dense and Conv2D."""
    layers = _feed_forward_layers(model, "kernel_initializer")
    return [
        each for each in layers if each.trainable and type(each).__name__ != "MultiHeadAttention"
    ]


def hidden_layers_with(model: ModelLike, activations: Collection[Any]) -> list[Any]:
    hidden = _feed_forward_layers(model, "activation")[:-1]
    return [layer for layer in hidden if layer.activation in activations]


def replace_activations(model: ModelLike, old: Collection[Any], new: str) -> None:
    for layer in hidden_layers_with(model, old):
        layer.activation = keras.activations.get(new)


def reinitialize(model: ModelLike, batch: Any, layers: Sequence[LayerLike]) -> None:
    """Do to these layers of a copy what `write_initializers` does to the source."""
    predictor_of(model)(inputs_of(batch))  # this builds the model
    for layer in layers:
        for weight in layer.trainable_weights:
            if weight.name in _INITIALIZERS:
                weight.assign(keras.initializers.get(_INITIALIZERS[weight.name])(weight.shape))


def write_initializers(edits: Edits, layers: Sequence[Any]) -> None:
    require_new_weights(edits)
    set_on_layers(edits, layers, "kernel_initializer", _INITIALIZERS["kernel"])
    biased = [
        each for each in layers if not isinstance(each.bias_initializer, keras.initializers.Zeros)
    ]
    set_on_layers(edits, biased, "bias_initializer", _INITIALIZERS["bias"])


def learning_rate(model: ModelLike) -> float | None:
    """Return the learning rate, or None for a schedule and for several optimizers."""
    match list(map(keras_private.learning_rate_of, optimizers_of(model).values())):
        case [float(rate)]:
            return rate
    return None


def set_learning_rate(rate: float, model: ModelLike) -> None:
    for optimizer in optimizers_of(model).values():
        optimizer.learning_rate = rate
