"""Run the last step again from the weights before it, and keep every tensor."""

from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from workbench.capture.origins import Origins, layer_location, line_of
from workbench.compat import keras_private
from workbench.compat.interfaces import VariableLike
from workbench.protocol.rules import Where, in_brackets
from workbench.questions.debug.worker.step import Tapped, WatchedStep
from workbench.worker import explain
from workbench.worker.scopes import LOSS, Scopes
from workbench.worker.source_lines import runs_users_code, users_frame


@dataclass(frozen=True)
class Replayed:
    tapped: Tapped
    values: dict[str, Any]  # of each float tensor, by its name

    def _is_bad(self, tensor: Any) -> bool:
        value = self.values.get(getattr(tensor, "name", ""))
        return value is not None and not np.isfinite(value).all()

    def first_cause(self) -> Any:
        """Return the earliest tensor that is not finite, or None.

        It is traced back from the loss, or else from a gradient or a value that is stored.
        """
        operations = self.tapped.graph.get_operations()
        stored = [op.inputs[1] for op in operations if op.type.startswith("Assign")]
        gradients = [gradient for gradient, _ in self.tapped.gradients]
        tensor = next(filter(self._is_bad, [self.tapped.loss, *gradients, *stored]), None)
        while tensor is not None:
            # An infinite constant is a deliberate mask.
            bad = [
                part for part in tensor.op.inputs if self._is_bad(part) and part.op.type != "Const"
            ]
            if not bad:
                break
            tensor = max(bad, key=lambda part: bool(np.isnan(self.values[part.name]).any()))
        return tensor


def _as_array(tensor: Any) -> Any:
    return tf.cast(tensor, tf.float64 if tensor.dtype == tf.float64 else tf.float32).numpy()


class StepReplay:
    def __init__(self, step: WatchedStep, origins: Origins) -> None:
        self._step = step
        self._model = step.taps.model
        self._origins = origins
        self.scopes = Scopes().including(self._model)
        self.float32_problem = ""  # why `in_float32` failed, in sentences

    def run(self, data: Any) -> Replayed:
        taps = self._step.taps
        for variable, value in self._step.before:
            variable.assign(value)

        def step(batch: Any) -> dict[str, Any]:
            tensors = [each for op in taps.run(batch).graph.get_operations() for each in op.outputs]
            return {each.name: each for each in tensors if each.dtype.is_floating}

        taps.applies = False
        values = tf.function(step, autograph=False)(data)
        return Replayed(taps.tapped, {name: _as_array(value) for name, value in values.items()})

    def in_float32(self, data: Any) -> Replayed | None:
        """Replay it with the float16 layers in float32. Return None without any, or if it fails."""
        layers = keras_private.all_layers(self._model)
        narrow = [layer for layer in layers if layer.compute_dtype == "float16"]
        if not narrow:
            return None
        for layer in narrow:
            keras_private.set_policy(layer, "float32")
        try:
            return self.run(data)
        except (TypeError, ValueError) as error:  # the model casts to float16 by itself
            if explain.is_internal(error):
                raise
            self.float32_problem = (
                "It may be float16's range: the step could not be tried in float32."
                f" {explain.located(error)}"
            )
            return None

    def locate(self, op: Any) -> tuple[str, str, Where]:
        """Return the name of an operation's layer or function, a phrase for it, and its line."""
        owner = self.scopes.owner(op.name)
        name, where = users_frame(op)
        if isinstance(owner, keras.layers.Layer):
            if not (where and runs_users_code(owner)):
                where = layer_location(owner, self._origins) or where
            name = owner.name
            phrase = f"the {'model' if isinstance(owner, keras.Model) else 'layer'} `{name}`"
        elif where:
            phrase = f"the loss `{name}`" if owner == LOSS else f"`{name}`"
        else:
            name = "loss"
            phrase = "the loss"
            where = line_of(*self._origins.compile[-1:])
        return name, phrase + in_brackets(where), where

    def layer_of(self, variable: VariableLike) -> Any:
        """Return the innermost layer that holds the variable."""
        for layer in reversed(keras_private.all_layers(self._model)):
            if any(variable is weight for weight in layer.weights):
                return layer
        return self._model
