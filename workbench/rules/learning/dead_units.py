"""ReLU units that give 0 for every example, so that no gradient passes them."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from workbench.capture.origins import layer_location
from workbench.compat.interfaces import LayerLike, ModelLike
from workbench.compat.keras_private import all_layers
from workbench.config import changed
from workbench.protocol.rules import Hypothesis, hypothesis, in_brackets
from workbench.questions.debug.worker.edits import set_on_layers
from workbench.questions.debug.worker.learning import layers
from workbench.questions.debug.worker.learning.evidence import Experiment, TrainedCopy
from workbench.questions.debug.worker.learning.trace import predictor_of
from workbench.questions.debug.worker.learning.training import Intervention
from workbench.questions.debug.worker.step import layers_in_order
from workbench.results.finding_kinds import FindingKind

DEAD_UNITS = FindingKind("dead_units", "dead units", quiz_answer="the gradient")

_DEAD = 0.7  # the share of a layer's units
_BATCHES = 6
_USUAL_RATE = 0.001
_RELU = (keras.activations.relu,)
_CONSTANT = keras.initializers.Zeros | keras.initializers.Ones | keras.initializers.Constant


@TrainedCopy.rule(order=10, topic="dead units and vanishing gradients")
def dead_units(seen: TrainedCopy) -> Iterator[Hypothesis]:
    trained = seen.trainer.as_written()
    if trained.learns_well():
        return
    model = seen.setup.model
    batches = seen.trainer.data.training
    shares = _dead_shares(trained.model, batches)
    most = max(shares.values(), default=0)
    if most < _DEAD:
        return
    # Units behind a dead layer die with it, so blame the first that is about as dead as any.
    index = next(index for index, share in shares.items() if share >= most - 0.1)
    layer = all_layers(predictor_of(model))[index]
    rate = layers.learning_rate(model)
    fix = None
    if _dead_shares(model, batches).get(index, 0) >= _DEAD:
        advice = "They are so from the start. Draw its kernel at random, with a bias of 0."
        experiment = _new_first_weights(model, layer, batches[0])
    elif rate and rate > 3 * _USUAL_RATE:
        advice = f"They die in training. Lower the learning rate from {rate:g}."
        lower = float(f"{max(_USUAL_RATE, rate / 100):.2g}")
        change = Intervention(f"a rate of {lower:g}", partial(layers.set_learning_rate, lower))
        experiment = Experiment(change, criterion="stall")
        if seen.setup.workload.capabilities.offers("learning_rate"):
            fix = changed(seen.setup.config, learning_rate=lower)
    else:
        advice = "They die in training. Let them leak."
        hidden = layers.hidden_layers_with(model, _RELU)
        experiment = Experiment(
            Intervention(
                "leaky_relu", lambda copy: layers.replace_activations(copy, _RELU, "leaky_relu")
            ),
            lambda edits: set_on_layers(edits, hidden, "activation", "leaky_relu"),
            criterion="stall",
        )
    where = layer_location(layer, seen.origins)
    message = (
        f"{shares[index]:.0%} of the units of `{layer.name}`{in_brackets(where)} give 0 for every"
        f" example, so no gradient passes them. {advice}"
    )
    yield hypothesis(DEAD_UNITS, layer.name, where, message, experiment, fix=fix)


def _dead_shares(model: ModelLike, batches: Sequence[Any]) -> dict[int, float]:
    """Return the share of each ReLU layer's units that always give 0, by the layer's index."""
    predictor = predictor_of(model)
    indices = {layer: index for index, layer in enumerate(all_layers(predictor))}
    highest: dict[int, Any] = {}

    def observe(layer: LayerLike, _: Any, output: Any) -> None:
        ends_with_relu = getattr(layer, "activation", None) in (*_RELU, tf.nn.relu)
        is_relu = ends_with_relu or isinstance(layer, keras.layers.ReLU)
        if is_relu and layer in indices and layers.has_values(output):
            by_unit = np.abs(np.asarray(output, "float32")).reshape(-1, output.shape[-1]).max(0)
            highest[indices[layer]] = np.maximum(highest.get(indices[layer], 0), by_unit)

    for batch in batches[:: max(1, len(batches) // _BATCHES)]:
        layers.observe_layers(predictor, batch, observe)
    return {index: float((by_unit == 0).mean()) for index, by_unit in highest.items()}


def _new_first_weights(model: ModelLike, dead: LayerLike, batch: Any) -> Experiment:
    """Initialize anew the dead layer or the one that feeds it, and all with constant kernels."""
    ordered = layers_in_order(predictor_of(model))
    up_to_dead = ordered[: ordered.index(dead) + 1] if dead in ordered else []
    with_kernels = layers.layers_with_kernels(model)
    feeding = [layer for layer in with_kernels if layer in up_to_dead][-1:]
    chosen = [
        layer
        for layer in with_kernels
        if layer in feeding or isinstance(layer.kernel_initializer, _CONSTANT)
    ]

    def change(copy: ModelLike) -> None:
        # The copy's layers have other names if a function builds each copy.
        pairs = zip(ordered, layers_in_order(predictor_of(copy)), strict=False)
        layers.reinitialize(copy, batch, [new for old, new in pairs if old in chosen])

    edit = partial(layers.write_initializers, layers=chosen)
    return Experiment(Intervention("such first weights", change), edit, criterion="stall")
