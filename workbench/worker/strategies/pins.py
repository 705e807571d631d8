"""The `pins` knob: layers on other devices, with their variables, backward pass and updates."""

import functools
import itertools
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
        self._pins = pins
        self._default = default

    def scope(self) -> Any:
        return tf.device("CPU:0")  # the whole model may not fit on any one GPU

    def adopt(self, model: ModelLike, readback: Readback) -> None:
        devices = _devices_of(model, self._pins, self._default)
        present = {each.name.partition("device:")[2] for each in tf.config.list_logical_devices()}
        if absent := sorted(set(devices.values()) - present):
            readback.notes.append(
                f"There is no {' or '.join(absent)}, so soft placement chose another device."
            )
        if self._default != "CPU:0":
            pinned = {id(variable) for layer in devices for variable in layer.variables}
            others = [variable for variable in model.variables if id(variable) not in pinned]
            move(model, others, self._default)
        _pin(model, devices)

    def settings(self) -> dict[str, Any]:
        return {"pins": self._pins}


def _devices_of(model: ModelLike, pins: Mapping[str, str], default: str) -> dict[Any, str]:
    """Return each pinned layer's device, outer layers first.

    A layer pinned to another layer gets that layer's device.
    """
    layers = keras_private.all_layers(model)
    named = {name: layer for layer in layers for name in (layer.name, layer.path) if name}
    for name in (*pins, *itertools.filterfalse(is_device, pins.values())):
        if name not in named:
            raise WorkloadError(
                f"pins names `{name}`, which is neither a layer nor a"
                f" device.{suggestion(name, named)} model.summary() lists the layers; devices are"
                " written CPU:1 or GPU:0."
            )
    places = {named[name]: place for name, place in pins.items()}
    pinned = [layer for layer in layers if layer in places]

    def device(layer: LayerLike, passed: tuple[Any, ...]) -> str:
        enclosing = [outer for outer in pinned if layer in keras_private.all_layers(outer)]
        if not enclosing or layer in passed:
            return default
        place = places[enclosing[-1]]
        return place if is_device(place) else device(named[place], (*passed, layer))

    return {layer: device(layer, ()) for layer in pinned}


def _pin(model: ModelLike, devices: Mapping[Any, str]) -> None:
    scopes = {}
    for number, (layer, device) in enumerate(devices.items()):
        move(model, layer.variables, device)
        scope = f"pinned_{number}_"
        scopes[f"{scope}/"] = device
        keras_private.set_attribute(layer, "call", _on(device, scope, layer.call))
    update_beside_variables(model)
    train_step = model.train_step

    def placed_step(data: Any) -> Any:
        logs = train_step(data)
        if not tf.executing_eagerly():
            _place_backward_pass(scopes)
        return logs

    keras_private.set_attribute(model, "train_step", placed_step)


def _on(device: str, scope: str, call: Any) -> Any:
    @functools.wraps(call)
    def placed(*args: Any, **kwargs: Any) -> Any:
        with tf.device(device), tf.name_scope(scope):
            return call(*args, **kwargs)

    return placed


def _place_backward_pass(scopes: Mapping[str, str]) -> None:
    """Give each operation of the traced graph the device of the innermost scope in its name.

    A tape runs the backward pass on the default device, under the names of the forward pass.
    """
    for op in tf.compat.v1.get_default_graph().get_operations():
        inside = [scope for scope in scopes if scope in op.name]
        if inside and not op.device:
            tensorflow_private.set_device(op, scopes[max(inside, key=op.name.index)])
        elif op.type == "AddN":  # the sum of a tensor's gradients has no such name
            sources = {part.op.device for part in op.inputs}
            if len(sources) == 1:
                tensorflow_private.set_device(op, sources.pop())


def move(model: ModelLike, variables: Iterable[Any], device: str) -> None:
    """Move variables to a device, together with the optimizers' state for them."""
    for variable in variables:
        _move_one(variable, device)
        for optimizer in keras_private.all_optimizers(model):
            for slot in keras_private.slots(optimizer, variable):
                _move_one(slot, device)


def _move_one(variable: VariableLike, device: str) -> None:
    keras_private.replace_value(variable, tensorflow_private.moved(variable.value, device))


def update_beside_variables(model: ModelLike) -> None:
    """Update each variable on its own device, so that the optimizer's state is not transferred."""
    for optimizer in keras_private.all_optimizers(model):
        _update_beside_variables(optimizer)


def _update_beside_variables(optimizer: Any) -> None:
    own_update_step = optimizer.update_step
    own_add_slot = optimizer.add_variable_from_reference

    def update_step(gradient: Any, variable: VariableLike, learning_rate: Any) -> None:
        with tf.device(variable.device):
            own_update_step(gradient, variable, learning_rate)

    def add_slot(reference_variable: VariableLike, *args: Any, **kwargs: Any) -> Any:
        with tf.init_scope():
            slot = own_add_slot(reference_variable, *args, **kwargs)
            _move_one(slot, reference_variable.value.device)
        return slot

    keras_private.skip_all_reduce(optimizer)
    keras_private.set_attribute(optimizer, "update_step", update_step)
    keras_private.set_attribute(optimizer, "add_variable_from_reference", add_slot)
