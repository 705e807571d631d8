"""The `initializer` knob: draw the kernels of all trainable layers afresh."""

from typing import Any

import keras

from workbench.compat.interfaces import ModelLike
from workbench.compat.keras_private import all_layers
from workbench.worker.declined import Declined
from workbench.worker.editing.expressions import constructor
from workbench.worker.editing.model import Edits
from workbench.worker.knobs.base import KnobHandler, Phase, Values
from workbench.worker.knobs.optimizer import keras_object
from workbench.worker.restored import Restored

KERNELS = ("kernel", "depthwise_kernel", "pointwise_kernel")


class Initializer(KnobHandler):
    names = ("initializer",)
    phase = Phase.WEIGHTS
    _applied = None

    def change(self, value: Any, target: Restored) -> None:
        kernels = [weight for weight in target.model.trainable_weights if weight.name in KERNELS]
        unbuilt = _unbuilt_layers(target.model)
        if not kernels and not unbuilt:
            raise Declined("the model has no trainable kernel")
        with target.strategy.scope():
            # Each gets an instance of its own, since one instance repeats its draws.
            for kernel in kernels:
                kernel.assign(keras_object(value, keras.initializers)(kernel.shape, kernel.dtype))
            for layer in unbuilt:
                layer.kernel_initializer = keras_object(value, keras.initializers)
        self._applied = value

    def read_back(self, target: Restored) -> Values:
        return {"initializer": self._applied}

    def write(self, edits: Edits, target: Restored) -> None:
        program = edits.program
        new = constructor(keras_object(self._applied, keras.initializers), program.module("keras"))
        present = {weight.name for weight in target.model.trainable_weights}
        names = tuple(name for name in KERNELS if name in present)
        if names:
            condition = f'== "{names[0]}"' if len(names) == 1 else f"in {names!r}"
            weight = program.unused_name("weight")
            program.before_fit(
                f"for {weight} in {program.model}.trainable_weights:",
                f"    if {weight}.name {condition}:",
                f"        {weight}.assign({new}({weight}.shape))",
            )
        for layer in _unbuilt_layers(target.model):
            edits.set_on_layer(layer, f"kernel_initializer = {new}")


def _unbuilt_layers(model: ModelLike) -> list[Any]:
    unbuilt = [layer for layer in all_layers(model) if not layer.built]
    return [layer for layer in unbuilt if hasattr(layer, "kernel_initializer")]
