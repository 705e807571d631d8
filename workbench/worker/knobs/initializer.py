"""The `initializer` knob: draw the kernels of all trainable layers afresh."""

from typing import Any

import keras

from workbench.compat import keras_private
from workbench.compat.interfaces import ModelLike
from workbench.protocol.messages import Readback
from workbench.worker.editing.expressions import constructor
from workbench.worker.editing.model import Edits
from workbench.worker.knobs.base import KnobHandler, Phase
from workbench.worker.knobs.optimizer import keras_object
from workbench.worker.restored import Restored

KERNELS = ("kernel", "depthwise_kernel", "pointwise_kernel")


class Initializer(KnobHandler):
    names, phase = ("initializer",), Phase.WEIGHTS

    def apply(self, target: Restored) -> None:
        if target.config.initializer:
            with target.strategy.scope():
                _draw_afresh(target.model, target.config.initializer, target.readback)

    def read_back(self, target: Restored) -> dict[str, Any]:
        return {
            "initializer": None
            if "initializer" in target.readback.ignored
            else target.config.initializer
        }

    def write(self, edits: Edits, target: Restored) -> None:
        program = edits.program
        new = constructor(
            keras_object(edits.config.initializer, keras.initializers), program.module("keras")
        )
        if names := [
            name for name in KERNELS if any(w.name == name for w in target.model.trainable_weights)
        ]:
            chosen = f'== "{names[0]}"' if len(names) == 1 else f"in {tuple(names)!r}"
            weight = program.unused_name("weight")
            program.before_fit(
                f"for {weight} in {program.model}.trainable_weights:",
                f"    if {weight}.name {chosen}:",
                f"        {weight}.assign({new}({weight}.shape))",
            )
        for layer in keras_private.all_layers(target.model):
            if not layer.built and hasattr(layer, "kernel_initializer"):
                edits.set_on_layer(layer, f"kernel_initializer = {new}")


def _draw_afresh(model: ModelLike, initializer: Any, readback: Readback) -> None:
    kernels = [weight for weight in model.trainable_weights if weight.name in KERNELS]
    for kernel in kernels:
        kernel.assign(keras_object(initializer, keras.initializers)(kernel.shape, kernel.dtype))
    layers = keras_private.all_layers(model)
    unbuilt = [
        layer for layer in layers if not layer.built and hasattr(layer, "kernel_initializer")
    ]
    for layer in unbuilt:
        layer.kernel_initializer = keras_object(initializer, keras.initializers)
    if not kernels and not unbuilt:
        readback.ignored["initializer"] = "the model has no trainable kernel"
