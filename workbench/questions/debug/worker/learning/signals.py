"""`dead_units` and `vanishing_gradient`: the layer where the signal ends."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from workbench.capture.describe import optimizers_of
from workbench.capture.origins import Origins, layer_location
from workbench.compat import keras_private
from workbench.config import Config, changed
from workbench.questions.debug.worker.findings import in_brackets
from workbench.questions.debug.worker.learning.look import predictor_of
from workbench.questions.debug.worker.learning.sample import inputs_of
from workbench.questions.debug.worker.learning.suspicion import Suspicion
from workbench.questions.debug.worker.learning.trials import Remedy
from workbench.questions.debug.worker.step import in_order
from workbench.worker.activations import around_layer_calls

_DEAD, _BATCHES = 0.7, 6
_VANISHED = 2e-3  # of the gradient at the last layer
_USUAL_RATE = 0.001
_SATURATING = (
    keras.activations.sigmoid,
    keras.activations.tanh,
    keras.activations.softmax,
    keras.activations.hard_sigmoid,
)


def dead_shares(predictor: Any, batches: Sequence[Any]) -> dict[int, float]:
    """For each ReLU, by its layer's place: the share of its units that give 0 for every example."""
    places, highest = {layer: at for at, layer in enumerate(keras_private.all_layers(predictor))}, dict[int, Any]()

    def noting(original: Any, layer: Any, /, *args: Any, **kwargs: Any) -> Any:
        outputs = original(layer, *args, **kwargs)
        is_relu = getattr(layer, "activation", None) in (keras.activations.relu, tf.nn.relu) or isinstance(
            layer, keras.layers.ReLU
        )
        if is_relu and layer in places and isinstance(outputs, tf.Tensor) and not tf.is_symbolic_tensor(outputs):
            units = np.abs(np.asarray(outputs, "float32")).reshape(-1, outputs.shape[-1]).max(0)
            highest[places[layer]] = np.maximum(highest.get(places[layer], 0), units)
        return outputs

    with around_layer_calls(noting):
        for batch in batches[:: max(1, len(batches) // _BATCHES)]:
            predictor(inputs_of(batch), training=True)
    return {place: float((units == 0).mean()) for place, units in highest.items()}


def _draw_afresh(model: Any, batch: Any) -> None:
    (predictor := predictor_of(model))(inputs_of(batch))
    for weight in predictor.trainable_weights:
        if weight.name in {"kernel", "bias"}:
            weight.assign(
                (keras.initializers.HeNormal() if weight.name == "kernel" else keras.initializers.Zeros())(weight.shape)
            )


def set_rate(model: Any, rate: float) -> None:
    for optimizer in optimizers_of(model).values():
        optimizer.learning_rate = rate


def own_rate(model: Any) -> float | None:
    rates = [keras_private.learning_rate_of(optimizer) for optimizer in optimizers_of(model).values()]
    return rates[0] if len(rates) == 1 and isinstance(rates[0], float) else None


def dead_units(
    start: Any, trained: Any, batches: Sequence[Any], origins: Origins, config: Config | None
) -> Iterator[Suspicion]:
    """`config` is the one that is examined, if knobs can set the learning rate."""
    shares = dead_shares(predictor_of(trained), batches)
    if not shares or (most := max(shares.values())) < _DEAD:
        return
    place = next(place for place, share in shares.items() if share >= most - 0.1)
    layer = keras_private.all_layers(predictor_of(start))[place]
    where, rate, fix = layer_location(layer, origins), own_rate(start), None
    units = f"{shares[place]:.0%} of the units of `{layer.name}`{in_brackets(where)}"
    evidence = f"{units} give 0 for every example, so no gradient passes them"
    if dead_shares(predictor_of(start), batches).get(place, 0) >= _DEAD:
        evidence, advice = f"{evidence}. They are so from the start.", "Draw its kernel at random, with a bias of 0."
        change, remedy = (
            'kernel_initializer="he_normal", bias_initializer="zeros"',
            Remedy("such first weights", lambda copy, _: _draw_afresh(copy, batches[0])),
        )
    elif rate and rate > 3 * _USUAL_RATE:
        lower = float(f"{max(_USUAL_RATE, rate / 100):.2g}")
        evidence, advice = f"{evidence}. They die in training.", f"Lower the learning rate from {rate:g}."
        change, remedy = (
            f"learning_rate={lower:g}",
            Remedy(f"a rate of {lower:g}", lambda copy, _: set_rate(copy, lower)),
        )
        fix = config and changed(config, learning_rate=lower)
    else:
        evidence, advice, change = f"{evidence}. They die in training.", "Let them leak.", 'activation="leaky_relu"'
        remedy = Remedy(
            "leaky_relu", lambda copy, _: _replace_activations(copy, [keras.activations.relu], "leaky_relu")
        )
    yield Suspicion("dead_units", layer.name, where, evidence, advice, change, remedy, "stall", fix=fix)


def _hidden_with(model: Any, activations: Sequence[Any]) -> list[Any]:
    layers = in_order(predictor_of(model))
    plain = [each for each in layers if hasattr(each, "activation") and not hasattr(each, "recurrent_activation")]
    return [each for each in plain[:-1] if each.activation in activations]


def _replace_activations(model: Any, old: Sequence[Any], new: str) -> None:
    for layer in _hidden_with(model, old):
        layer.activation = keras.activations.get(new)


def vanishing(model: Any, gradients: Mapping[str, float], batch: Any, origins: Origins) -> Iterator[Suspicion]:
    """`gradients` has their size at the start for each layer, from the input to the output."""
    names, sizes = list(gradients), list(gradients.values())
    if len(sizes) < 3 or not sizes[0] < _VANISHED * sizes[-1]:
        return
    at = max(at for at, size in enumerate(sizes) if size < _VANISHED * sizes[-1])
    layers = {each.name: each for each in keras_private.all_layers(model)}
    if (layer := layers.get(names[at])) is None:
        return
    where, saturating = layer_location(layer, origins), _hidden_with(model, _SATURATING)
    evidence = (
        f"The gradient shrinks from {sizes[-1]:.2g} at `{names[-1]}` to {sizes[at]:.2g} at `{layer.name}`"
        f"{in_brackets(where)}" + (f", and to {sizes[0]:.2g} at `{names[0]}`." if at else ".")
    )

    def change(copy: Any, _: object) -> None:
        _replace_activations(copy, _SATURATING, "relu")
        _draw_afresh(copy, batch)

    advice = (
        f"Use relu in the place of {saturating[0].activation.__name__}, or add skip connections."
        if saturating
        else "Draw the kernels larger."
    )
    line = 'activation="relu", ' * bool(saturating) + 'kernel_initializer="he_normal"'
    remedy = Remedy("relu and he_normal" if saturating else "he_normal", change)
    yield Suspicion("vanishing_gradient", layer.name, where, evidence, advice, line, remedy, "stall")
