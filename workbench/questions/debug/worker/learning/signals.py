"""`dead_units` and `vanishing_gradient`: the layer where the signal ends."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from workbench.capture.describe import optimizers_of
from workbench.capture.origins import Origins, layer_location
from workbench.compat import keras_private
from workbench.compat.interfaces import LayerLike, ModelLike
from workbench.config import Config, changed
from workbench.questions.debug.worker.edits import require_new_weights, set_on_layers
from workbench.questions.debug.worker.findings import in_brackets
from workbench.questions.debug.worker.learning.look import predictor_of
from workbench.questions.debug.worker.learning.sample import inputs_of
from workbench.questions.debug.worker.learning.suspicion import Suspicion
from workbench.questions.debug.worker.learning.trials import Remedy
from workbench.questions.debug.worker.step import in_order
from workbench.worker.activations import around_layer_calls
from workbench.worker.editing.model import Edits

_DEAD, _BATCHES = 0.7, 6
_VANISHED = 2e-3  # of the gradient at the last layer
_USUAL_RATE = 0.001
_INITIALIZERS = {"kernel": "he_normal", "bias": "zeros"}
_RELU = (keras.activations.relu,)
_SATURATING = (
    keras.activations.sigmoid,
    keras.activations.tanh,
    keras.activations.softmax,
    keras.activations.hard_sigmoid,
)


def dead_shares(predictor: Any, batches: Sequence[Any]) -> dict[int, float]:
    """For each ReLU, by its layer's place: the share of its units that give 0 for every example."""
    places, highest = (
        {layer: at for at, layer in enumerate(keras_private.all_layers(predictor))},
        dict[int, Any](),
    )

    def noting(original: Any, layer: LayerLike, /, *args: Any, **kwargs: Any) -> Any:
        outputs = original(layer, *args, **kwargs)
        is_relu = getattr(layer, "activation", None) in (
            keras.activations.relu,
            tf.nn.relu,
        ) or isinstance(layer, keras.layers.ReLU)
        if (
            is_relu
            and layer in places
            and isinstance(outputs, tf.Tensor)
            and not tf.is_symbolic_tensor(outputs)
        ):
            units = np.abs(np.asarray(outputs, "float32")).reshape(-1, outputs.shape[-1]).max(0)
            highest[places[layer]] = np.maximum(highest.get(places[layer], 0), units)
        return outputs

    with around_layer_calls(noting):
        for batch in batches[:: max(1, len(batches) // _BATCHES)]:
            predictor(inputs_of(batch), training=True)
    return {place: float((units == 0).mean()) for place, units in highest.items()}


def _with_kernels(model: ModelLike) -> list[Any]:
    layers = in_order(predictor_of(model))
    plain = [
        each
        for each in layers
        if hasattr(each, "kernel_initializer") and not hasattr(each, "recurrent_activation")
    ]
    return [
        each for each in plain if each.trainable and type(each).__name__ != "MultiHeadAttention"
    ]


def _badly_drawn(model: ModelLike, dead: str) -> list[Any]:
    """Return the dead layer or the one that feeds it, and the others whose kernels start constant."""
    names = [each.name for each in in_order(predictor_of(model))]
    layers = _with_kernels(model)
    feeding = [
        each for each in layers if dead in names and names.index(each.name) <= names.index(dead)
    ][-1:]
    constant = (keras.initializers.Zeros, keras.initializers.Ones, keras.initializers.Constant)
    return [
        each for each in layers if each in feeding or isinstance(each.kernel_initializer, constant)
    ]


def _draw_afresh(model: ModelLike, batch: Any, layers: Sequence[Any]) -> None:
    """Do to a copy what `_write_initializers` does to the source."""
    predictor_of(model)(inputs_of(batch))
    for weight in (weight for layer in layers for weight in layer.trainable_weights):
        if weight.name in _INITIALIZERS:
            weight.assign(keras.initializers.get(_INITIALIZERS[weight.name])(weight.shape))


def _write_initializers(edits: Edits, layers: Sequence[Any]) -> None:
    require_new_weights(edits)
    set_on_layers(edits, layers, "kernel_initializer", _INITIALIZERS["kernel"])
    biased = [
        each for each in layers if not isinstance(each.bias_initializer, keras.initializers.Zeros)
    ]
    set_on_layers(edits, biased, "bias_initializer", _INITIALIZERS["bias"])


def set_rate(model: ModelLike, rate: float) -> None:
    for optimizer in optimizers_of(model).values():
        optimizer.learning_rate = rate


def own_rate(model: ModelLike) -> float | None:
    rates = [
        keras_private.learning_rate_of(optimizer) for optimizer in optimizers_of(model).values()
    ]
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
    where, rate = layer_location(layer, origins), own_rate(start)
    units = f"{shares[place]:.0%} of the units of `{layer.name}`{in_brackets(where)}"
    evidence = f"{units} give 0 for every example, so no gradient passes them"
    found = functools.partial(Suspicion, "dead_units", layer.name, where, shown_by="stall")
    if dead_shares(predictor_of(start), batches).get(place, 0) >= _DEAD:
        redrawn = _badly_drawn(start, layer.name)
        yield found(
            f"{evidence}. They are so from the start.",
            "Draw its kernel at random, with a bias of 0.",
            lambda edits: _write_initializers(edits, redrawn),
            Remedy(
                "such first weights",
                lambda copy, _: _draw_afresh(copy, batches[0], _alike(copy, start, redrawn)),
            ),
        )
    elif rate and rate > 3 * _USUAL_RATE:
        lower = float(f"{max(_USUAL_RATE, rate / 100):.2g}")
        yield found(
            f"{evidence}. They die in training.",
            f"Lower the learning rate from {rate:g}.",
            remedy=Remedy(f"a rate of {lower:g}", lambda copy, _: set_rate(copy, lower)),
            fix=config and changed(config, learning_rate=lower),
        )
    else:
        yield found(
            f"{evidence}. They die in training.",
            "Let them leak.",
            lambda edits: set_on_layers(
                edits, _hidden_with(start, _RELU), "activation", "leaky_relu"
            ),
            Remedy("leaky_relu", lambda copy, _: _replace_activations(copy, _RELU, "leaky_relu")),
        )


def _alike(copy: Any, model: ModelLike, layers: Sequence[Any]) -> list[Any]:
    """Return the copy's layers that stand for these.

    Their names differ if a function builds each copy.
    """
    pairs = zip(in_order(predictor_of(model)), in_order(predictor_of(copy)), strict=False)
    return [new for old, new in pairs if old in layers]


def _hidden_with(model: ModelLike, activations: Sequence[Any]) -> list[Any]:
    layers = in_order(predictor_of(model))
    plain = [
        each
        for each in layers
        if hasattr(each, "activation") and not hasattr(each, "recurrent_activation")
    ]
    return [each for each in plain[:-1] if each.activation in activations]


def _replace_activations(model: ModelLike, old: Sequence[Any], new: str) -> None:
    for layer in _hidden_with(model, old):
        layer.activation = keras.activations.get(new)


def vanishing(
    model: ModelLike, gradients: Mapping[str, float], batch: Any, origins: Origins
) -> Iterator[Suspicion]:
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
        f"The gradient shrinks from {sizes[-1]:.2g} at `{names[-1]}` to {sizes[at]:.2g} at"
        f" `{layer.name}`{in_brackets(where)}"
        + (f", and to {sizes[0]:.2g} at `{names[0]}`." if at else ".")
    )

    def change(copy: Any, _: object) -> None:
        _replace_activations(copy, _SATURATING, "relu")
        _draw_afresh(copy, batch, _with_kernels(copy))

    def edit(edits: Edits) -> None:
        set_on_layers(edits, saturating, "activation", "relu")
        _write_initializers(edits, _with_kernels(model))

    advice = (
        f"Use relu in the place of {saturating[0].activation.__name__}, or add skip connections."
        if saturating
        else "Draw the kernels larger."
    )
    remedy = Remedy("relu and he_normal" if saturating else "he_normal", change)
    yield Suspicion(
        "vanishing_gradient", layer.name, where, evidence, advice, edit, remedy, "stall"
    )
