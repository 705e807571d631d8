"""The `precision` knob: half precision where it is safe, and float32 for outputs and ids."""

import ast
from typing import Any

import keras

from workbench.capture.reading import argument, callee
from workbench.compat import keras_2, libraries
from workbench.compat.interfaces import LayerLike, ModelLike
from workbench.compat.keras_private import (
    ALL_LAYERS_CALL,
    all_layers,
    autocast_name,
    set_attribute,
    set_policy,
)
from workbench.compat.libraries import is_a, library_of, weights_of
from workbench.config.knobs import KNOBS
from workbench.worker import float32_choice
from workbench.worker.declined import Declined, decline_if
from workbench.worker.editing.model import Edits, first_statement
from workbench.worker.editing.program import Program
from workbench.worker.editing.source import Call
from workbench.worker.float32_choice import KeptInFloat32, Layers
from workbench.worker.knobs.base import Arguments, KnobHandler, Phase, Values
from workbench.worker.output_casting import cast_outputs
from workbench.worker.restored import Restored


class Precision(KnobHandler):
    names = ("precision",)
    phase = Phase.LAYERS

    def read(self, model: ModelLike, arguments: Arguments) -> Values:
        return {"precision": precision_of(model)}

    def obstacle(self, model: ModelLike, arguments: Arguments) -> str | None:
        return None if all_layers(model) else "the step uses no Keras layer"

    def change(self, value: str, target: Restored) -> None:
        model = target.model
        decline_if(self.obstacle(model, {}))
        self._own = precision_of(model)
        if self._own == value:
            return
        if self._own is None:
            raise Declined(f"the model computes in {all_layers(model)[0].dtype_policy.name}")
        self._kept = KeptInFloat32()
        self._explicit: Layers = set()
        if self._own == "float32":  # under a mixed policy, the user has chosen what stays
            self._choose_float32_layers(target)
        self._changing = self._layers_to_change(model)
        for layer in self._kept.uncast:
            setattr(layer, autocast_name(layer), False)
        for part in self._kept.widened:
            cast_outputs(part)
        for library in libraries.loaded():  # for layers that are made later, in a `build`
            library.mixed_precision.set_global_policy(value)
        for layer in self._changing:
            set_policy(layer, value)
        with target.strategy.scope():
            _set_loss_scaling(model, value == "mixed_float16")

    def _choose_float32_layers(self, target: Restored) -> None:
        spec = target.quick_batches().element_spec  # a dataset must be made outside the scope
        with target.strategy.scope():
            self._kept = float32_choice.choose(target.model, spec, target.readback.notes)
        self._explicit = _with_explicit_dtype(target)
        for layer in self._layers_to_change(target.model):
            if not is_a(layer, "Model") and (layer.weights or not layer.built):
                return
        if any(map(weights_of, self._explicit)):
            raise Declined('your code gives its layers dtype="float32"')
        if any(map(weights_of, self._kept.exact)):
            raise Declined("every layer with weights gives an output, and outputs stay in float32")

    def _layers_to_change(self, model: ModelLike) -> list[Any]:
        staying = self._kept.exact | self._explicit
        return [
            layer
            for layer in _layers_with_policies(model)
            if layer.dtype_policy.name == self._own and layer not in staying
        ]

    def read_back(self, target: Restored) -> Values:
        if precision_of(target.model) == "mixed_float16" and not target.loop.scales_loss:
            note = "train_step does not call optimizer.scale_loss, so small gradients can vanish."
            target.readback.notes.append(note)
        return super().read_back(target)

    def write(self, edits: Edits, target: Restored) -> None:
        own_policies = target.workload.description.own_policies
        follow_global = not any(layer.name in own_policies for layer in self._changing)
        is_global = follow_global and _write_global_policy(edits, was_set=self._own != "float32")
        if is_global:
            exact = self._kept.exact - self._explicit
        else:
            exact = self._kept.exact | self._explicit
            self._write_each_policy(edits)
            self._write_loss_scaling(edits)
        # A block that stays in float32 as a whole gets one loop over its sublayers.
        blocks = [layer for layer in exact if exact.issuperset(all_layers(layer))]
        sublayers = {part for block in blocks for part in all_layers(block)[1:]}
        for layer in all_layers(target.model):
            if layer in exact - sublayers:
                with_sublayers = not sublayers.isdisjoint(all_layers(layer))
                _write_float32(edits, layer, with_sublayers, in_constructor=is_global)
            if layer in self._kept.uncast - self._kept.exact:
                edits.set_on_layer(layer, f"{autocast_name(layer)} = False")
        for layer in all_layers(target.model):
            if layer in self._kept.widened:
                _write_cast(edits, layer)

    def _write_each_policy(self, edits: Edits) -> None:
        """Write it for layers that do not follow the global policy, as in a loaded model."""
        program = edits.program
        policy = edits.config.precision
        layer = program.unused_name("layer")
        setting = _policy_line(edits, layer, policy)
        edits.step_is_stale = True
        program.before_fit(
            f'{program.module("keras")}.mixed_precision.set_global_policy("{policy}")'
        )
        for part in edits.parts:
            if expression := edits.expression_for(part):
                program.before_fit(
                    f"for {layer} in {expression}.{ALL_LAYERS_CALL}:  # these were made under"
                    " another policy",
                    f'    if {layer}.dtype_policy.name == "{self._own}":',
                    f"        {setting}",
                )
            else:
                program.by_hand(f'give `{part.name}` and its layers the policy "{policy}"')

    def _write_loss_scaling(self, edits: Edits) -> None:
        if edits.model.optimizer is None:
            return
        program = edits.program
        module = "optimizers" if program.origins.keras == "keras" else "mixed_precision"
        scaler = f"{program.module('keras')}.{module}.LossScaleOptimizer"
        optimizer = f"{program.model}.optimizer"
        is_scaled = f"isinstance({optimizer}, {scaler})"
        if edits.config.precision == "mixed_float16":
            program.before_fit(f"if not {is_scaled}:", f"    {optimizer} = {scaler}({optimizer})")
        elif self._own == "mixed_float16":
            program.before_fit(f"if {is_scaled}:", f"    {optimizer} = {optimizer}.inner_optimizer")


def _call_that_made(layer: LayerLike, program: Program, class_name: str) -> Call | None:
    """Return the call in the user's code that made the layer, if it names this class."""
    sites = program.origins.layers.get(layer.name)
    found = program.call(sites[-1]) if sites else None
    return found if found and callee(found[1]) == class_name else None


def _with_explicit_dtype(target: Restored) -> Layers:
    """Return the layers whose dtype the user's code fixes. A global policy leaves those alone."""
    own_policies = target.workload.description.own_policies
    # A layer of Keras 2 does not always tell whether it was given one.
    candidates = [
        layer
        for layer in all_layers(target.model)
        if (layer.name in own_policies or libraries.is_keras_2(layer)) and not is_a(layer, "Model")
    ]
    program = Program(target.workload.origins, has_labels=False)
    explicit = set()
    for layer in candidates:
        found = _call_that_made(layer, program, type(layer).__name__)
        sets_its_own = layer.name in own_policies and not layer.weights
        if found and (sets_its_own or argument(found[1], "dtype", None)):
            explicit.add(layer)
            explicit.update(part for part in all_layers(layer) if part.name in own_policies)
    return explicit


def _write_global_policy(edits: Edits, was_set: bool) -> bool:
    """Set the global policy before the first layer, and return whether there was a place for it."""
    program = edits.program
    policy = f'"{edits.config.precision}"'
    if program.set_in_calls(
        ["set_global_policy", "set_dtype_policy"], "policy", 0, policy, was_set
    ):
        return True
    first = first_statement(program)
    if not first:
        return False
    source, statement = first
    line = f"{program.module('keras', source)}.mixed_precision.set_global_policy({policy})"
    source.insert_before(statement, [line])
    return True


def _write_float32(
    edits: Edits, layer: LayerLike, with_sublayers: bool, in_constructor: bool
) -> None:
    program = edits.program
    if with_sublayers and (expression := edits.expression_for(layer)):
        part = program.unused_name("layer")
        setting = _policy_line(edits, part, "float32")
        program.before_fit(f"for {part} in {expression}.{ALL_LAYERS_CALL}:", f"    {setting}")
    elif in_constructor and (found := edits.constructor_call(layer)):
        found[0].set_argument(found[1], "dtype", None, '"float32"')
    elif expression := edits.expression_for(layer):
        program.before_fit(_policy_line(edits, expression, "float32"))
    else:
        program.by_hand(f'on the layer `{layer.name}`, set dtype_policy = "float32"')


def _policy_line(edits: Edits, layer: str, policy: str | None) -> str:
    """Return the line that gives a layer a policy."""
    if edits.program.origins.keras == "keras":
        return f'{layer}.dtype_policy = "{policy}"'
    return f'{edits.define(keras_2.set_policy)}({layer}, "{policy}")'


def _write_cast(edits: Edits, part: Any) -> None:
    """Cast the output of a layer or a model to float32, within `keras.Model(...)` if possible."""
    program = edits.program
    if found := _call_that_made(part, program, "Model"):
        source, call = found
        outputs = argument(call, "outputs", 1)
        if outputs and not isinstance(outputs, ast.List | ast.Tuple) and _has_plain_output(part):
            source.surround(outputs, f"{program.module('keras', source)}.ops.cast(", ', "float32")')
            return
    if expression := edits.expression_for(part):
        program.before_fit(f"{edits.define(cast_outputs)}({expression})")
        edits.step_is_stale = True
    else:
        program.by_hand(f"cast what the layer `{part.name}` returns to float32")


def _has_plain_output(model: Any) -> bool:
    """Return whether it has one output, whose name no dict of losses needs. A cast renames it."""
    if not isinstance(model.output, keras.KerasTensor):
        return False
    return not (model.compiled and isinstance(model.loss, dict))


def _set_loss_scaling(model: ModelLike, wanted: bool) -> None:
    optimizer = model.optimizer
    is_scaled = is_a(optimizer, "mixed_precision.LossScaleOptimizer")
    if wanted and not is_scaled and optimizer is not None:
        scaled = library_of(model).mixed_precision.LossScaleOptimizer(optimizer)
        set_attribute(model, "optimizer", scaled)
    elif is_scaled and not wanted:
        set_attribute(model, "optimizer", optimizer.inner_optimizer)


def _layers_with_policies(model: ModelLike) -> list[Any]:
    return [layer for layer in all_layers(model) if not keras_2.is_operation(layer)]


def precision_of(model: ModelLike) -> str | None:
    """Return the model's mixed policy if any layer has one, or else float32 if any has that."""
    policies = {layer.dtype_policy.name for layer in _layers_with_policies(model)}
    for name in reversed(KNOBS["precision"].choices):
        if name in policies:
            return str(name)
    return None
