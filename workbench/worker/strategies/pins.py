"""The `pins` knob: layers on devices of their own, with their variables, their backward pass and their updates."""

import contextlib
import functools
from collections.abc import Iterable, Mapping
from typing import Any

import tensorflow as tf

from workbench.compat import keras_private, tensorflow_private
from workbench.compat.interfaces import LayerLike, ModelLike, VariableLike
from workbench.config.pins import is_device
from workbench.config.values import suggestion
from workbench.errors import WorkloadError
from workbench.protocol.messages import Readback
from workbench.worker.strategies.base import Strategy


class Pinned(Strategy):
    xla_obstacle = "XLA compiles for one device, and layers are pinned"

    def __init__(self, pins: Mapping[str, str], default: str) -> None:
        self._pins, self._default = pins, default

    def scope(self) -> contextlib.AbstractContextManager[Any]:
        # The whole may not fit on any one GPU.
        scope: contextlib.AbstractContextManager[Any] = tf.device("CPU:0")
        return scope

    def adopt(self, model: ModelLike, readback: Readback) -> None:
        devices = devices_of(model, self._pins, self._default)
        present = {
            device.name.partition("device:")[2] for device in tf.config.list_logical_devices()
        }
        if absent := sorted(set(devices.values()) - present):
            readback.notes.append(
                f"There is no {' or '.join(absent)}, so soft placement chose another device."
            )
        pinned = {id(variable) for layer in devices for variable in layer.variables}
        if self._default != "CPU:0":
            move(
                model,
                [variable for variable in model.variables if id(variable) not in pinned],
                self._default,
            )
        pin(model, devices)

    def settings(self) -> dict[str, Any]:
        return {"pins": self._pins}


def devices_of(model: ModelLike, pins: Mapping[str, str], default: str) -> dict[Any, str]:
    """Each pinned layer's device, outer layers first.

    A layer pinned to another layer gets that layer's device.
    """
    layers = keras_private.all_layers(model)
    named = {name: layer for layer in layers for name in (layer.name, layer.path) if name}
    for name in (*pins, *(place for place in pins.values() if not is_device(place))):
        if name not in named:
            raise WorkloadError(
                f"pins names `{name}`, which is neither a layer nor a"
                f" device.{suggestion(name, named)} model.summary() lists the layers; devices are"
                " written CPU:1 or GPU:0."
            )
    places = {named[name]: place for name, place in pins.items()}

    def device(layer: LayerLike, passed: tuple[Any, ...]) -> str:
        holders = [
            outer
            for outer in layers
            if outer in places and layer in keras_private.all_layers(outer)
        ]
        if not holders or layer in passed:
            return default
        place = places[holders[-1]]
        return place if is_device(place) else device(named[place], (*passed, layer))

    return {layer: device(layer, ()) for layer in layers if layer in places}


def pin(model: ModelLike, devices: Mapping[Any, str]) -> None:
    scopes = {}
    for number, (layer, device) in enumerate(devices.items()):
        move(model, layer.variables, device)
        scopes[f"pinned_{number}_/"] = device
        keras_private.set_attribute(layer, "call", _on(device, f"pinned_{number}_", layer.call))
    update_beside_variables(model)
    train_step = model.train_step

    def placed_step(data: Any) -> Any:
        logs = train_step(data)
        # A tape runs the backward pass on the default device. Its operations bear the names of the
        # forward ones.
        for op in (
            [] if tf.executing_eagerly() else tf.compat.v1.get_default_graph().get_operations()
        ):
            if not op.device and (inside := [scope for scope in scopes if scope in op.name]):
                tensorflow_private.set_device(op, scopes[max(inside, key=op.name.index)])
            elif op.type == "AddN" and len(sources := {part.op.device for part in op.inputs}) == 1:
                # The sum of a tensor's gradients has no such name.
                tensorflow_private.set_device(op, sources.pop())
        return logs

    keras_private.set_attribute(model, "train_step", placed_step)


def _on(device: str, scope: str, call: Any) -> Any:
    @functools.wraps(call)
    def placed(*args: Any, **kwargs: Any) -> Any:
        with tf.device(device), tf.name_scope(scope):
            return call(*args, **kwargs)

    return placed


def move(model: ModelLike, variables: Iterable[Any], device: str) -> None:
    """Move variables to a device, together with the optimizers' state for them."""
    for variable in variables:
        slots = [
            slot
            for each in keras_private.all_optimizers(model)
            for slot in keras_private.slots(each, variable)
        ]
        for moved in (variable, *slots):
            keras_private.replace_value(moved, tensorflow_private.moved(moved.value, device))


def update_beside_variables(model: ModelLike) -> None:
    """Update each variable on its own device, so that only the gradient is transferred, not the optimizer's state."""
    for optimizer in keras_private.all_optimizers(model):

        def update_step(
            gradient: Any,
            variable: VariableLike,
            learning_rate: Any,
            own: Any = optimizer.update_step,
        ) -> None:
            with tf.device(variable.device):
                own(gradient, variable, learning_rate)

        def add_slot(
            reference_variable: Any,
            *args: Any,
            own: Any = optimizer.add_variable_from_reference,
            **kwargs: Any,
        ) -> Any:
            with tf.init_scope():
                slot = own(reference_variable, *args, **kwargs)
                keras_private.replace_value(
                    slot, tensorflow_private.moved(slot.value, reference_variable.value.device)
                )
            return slot

        keras_private.skip_all_reduce(optimizer)
        keras_private.set_attribute(optimizer, "update_step", update_step)
        keras_private.set_attribute(optimizer, "add_variable_from_reference", add_slot)
