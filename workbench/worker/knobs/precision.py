"""The `precision` knob: half precision for the layers that can take it, float32 for outputs and exact values."""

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
from workbench.worker.editing.model import Edits, first_statement
from workbench.worker.editing.program import Program
from workbench.worker.float32_choice import KeptInFloat32
from workbench.worker.knobs.base import Arguments, KnobHandler, Phase
from workbench.worker.output_casting import cast_outputs
from workbench.worker.restored import Restored


class Precision(KnobHandler):
    names, phase = ("precision",), Phase.LAYERS

    def read(self, model: ModelLike, arguments: Arguments) -> dict[str, Any]:
        return {"precision": precision_of(model)}

    def obstacle(self, model: ModelLike, arguments: Arguments) -> str | None:
        return None if all_layers(model) else "the step uses no Keras layer"

    def apply(self, target: Restored) -> None:
        model, policy = target.model, target.config.precision
        if not policy or (own := precision_of(model)) == policy:
            return
        self._own, self._kept, self._chosen = own, KeptInFloat32(), set[Any]()
        if own is None:
            target.readback.ignored["precision"] = self.obstacle(model, {}) or (
                f"the model computes in {all_layers(model)[0].dtype_policy.name}"
            )
            return
        # Else the user has chosen what stays.
        if own == "float32" and (reason := self._keep_in_float32(target)):
            target.readback.ignored["precision"] = reason
            return
        self._changing = self._layers_to_change(model)
        for layer in self._kept.uncast:
            setattr(layer, autocast_name(layer), False)
        for part in self._kept.widened:
            cast_outputs(part)
        for library in libraries.loaded():
            # For layers that are made later, in a `build`.
            library.mixed_precision.set_global_policy(policy)
        for layer in self._changing:
            set_policy(layer, policy)
        with target.strategy.scope():
            _set_loss_scaling(model, policy == "mixed_float16")

    def _keep_in_float32(self, target: Restored) -> str | None:
        """Choose the layers that stay as they are.

        Returns why the knob cannot apply, if it cannot.
        """
        spec = target.quick_batches().element_spec  # a dataset must be made outside the scope
        try:
            with target.strategy.scope():
                self._kept = float32_choice.choose(target.model, spec, target.readback.notes)
        except float32_choice.Untraceable as error:
            return f"the step cannot be traced to find the layers that must stay in float32. {error}".rstrip(
                "."
            )
        self._chosen = _given_their_type(target)
        changing = [
            layer for layer in self._layers_to_change(target.model) if not is_a(layer, "Model")
        ]
        if any(layer.weights or not layer.built for layer in changing):
            return None
        if any(map(weights_of, self._chosen)):
            return 'your code gives its layers dtype="float32"'
        has_weights = any(map(weights_of, self._kept.exact))
        return (
            "every layer with weights gives an output, and outputs stay in float32"
            if has_weights
            else None
        )

    def _layers_to_change(self, model: ModelLike) -> list[Any]:
        staying = {
            *self._kept.exact,
            *self._chosen,
            *filter(keras_2.is_operation, all_layers(model)),
        }
        return [
            layer
            for layer in all_layers(model)
            if layer.dtype_policy.name == self._own and layer not in staying
        ]

    def read_back(self, target: Restored) -> dict[str, Any]:
        if precision_of(target.model) == "mixed_float16" and not target.loop.scales_loss:
            note = "train_step does not call optimizer.scale_loss, so small gradients can vanish."
            target.readback.notes.append(note)
        return self.read(target.model, target.arguments)

    def write(self, edits: Edits, target: Restored) -> None:
        own_policies = target.workload.description.own_policies
        follow_it = not any(layer.name in own_policies for layer in self._changing)
        by_global = follow_it and _write_global_policy(edits, was_set=self._own != "float32")
        if not by_global:
            self._write_each_policy(edits)
        exact = self._kept.exact - self._chosen if by_global else self._kept.exact | self._chosen
        within = {
            part
            for layer in exact
            for part in all_layers(layer)[1:]
            if {*all_layers(layer)} <= exact
        }
        for layer in all_layers(target.model):
            if layer in exact - within:
                _write_float32(
                    edits,
                    layer,
                    with_parts=bool(within & {*all_layers(layer)}),
                    at_making=by_global,
                )
            if layer in self._kept.uncast - self._kept.exact:
                edits.set_on_layer(layer, f"{autocast_name(layer)} = False")
        _write_casts(
            edits, [layer for layer in all_layers(target.model) if layer in self._kept.widened]
        )

    def _write_each_policy(self, edits: Edits) -> None:
        """For layers that do not follow the global policy, such as those of a model that was loaded."""
        program, policy = edits.program, edits.config.precision
        layer = program.unused_name("layer")
        setting = _setting(edits, layer, str(policy))
        edits.step_is_stale = True
        program.before_fit(
            f'{program.module("keras")}.mixed_precision.set_global_policy("{policy}")'
        )
        for part in edits.parts:
            if (expression := edits.expression_for(part)) is None:
                program.by_hand(f'give `{part.name}` and its layers the policy "{policy}"')
                continue
            program.before_fit(
                f"for {layer} in {expression}.{ALL_LAYERS_CALL}:  # these were made under another"
                " policy",
                f'    if {layer}.dtype_policy.name == "{self._own}":',
                f"        {setting}",
            )
        if edits.model.optimizer is None:
            return
        home = "optimizers" if program.origins.keras == "keras" else "mixed_precision"
        model, scaler = program.model, f"{program.module('keras')}.{home}.LossScaleOptimizer"
        is_scaled = f"isinstance({model}.optimizer, {scaler})"
        if policy == "mixed_float16":
            program.before_fit(
                f"if not {is_scaled}:", f"    {model}.optimizer = {scaler}({model}.optimizer)"
            )
        elif self._own == "mixed_float16":
            program.before_fit(
                f"if {is_scaled}:", f"    {model}.optimizer = {model}.optimizer.inner_optimizer"
            )


def _given_their_type(target: Restored) -> set[Any]:
    """The layers whose own call in the user's code fixes their type.

    A global policy would leave those alone too.
    """
    own = [
        layer
        for layer in all_layers(target.model)
        if layer.name in target.workload.description.own_policies
    ]
    # A layer of Keras 2 does not always tell whether it was given one.
    unsure = [
        layer
        for layer in all_layers(target.model)
        if libraries.is_keras_2(layer) and layer not in own
    ]
    program, chosen = (
        Program(target.workload.origins, has_labels=False) if own or unsure else None,
        set(),
    )
    for layer in (*own, *unsure):
        found = program and program.call(program.origins.layers.get(layer.name, (None,))[-1])
        is_own_call = (
            found and callee(found[1]) == type(layer).__name__ and not is_a(layer, "Model")
        )
        if (
            found
            and is_own_call
            and (argument(found[1], "dtype", None) or (layer in own and not layer.weights))
        ):
            chosen |= {part for part in all_layers(layer) if part in own or part is layer}
    return chosen


def _write_global_policy(edits: Edits, was_set: bool) -> bool:
    """Returns whether there was a place for it."""
    program, policy = edits.program, edits.config.precision
    if program.set_in_calls(
        ["set_global_policy", "set_dtype_policy"], "policy", 0, f'"{policy}"', was_set
    ):
        return True
    if first := first_statement(program):
        line = f'{program.module("keras", first[0])}.mixed_precision.set_global_policy("{policy}")'
        first[0].insert_before(first[1], [line])
    return bool(first)


def _write_float32(edits: Edits, layer: LayerLike, with_parts: bool, at_making: bool) -> None:
    if with_parts and (expression := edits.expression_for(layer)):
        part = edits.program.unused_name("layer")
        setting = _setting(edits, part, "float32")
        edits.program.before_fit(f"for {part} in {expression}.{ALL_LAYERS_CALL}:", f"    {setting}")
    elif at_making and (found := edits.constructor_call(layer)):
        found[0].set_argument(found[1], "dtype", None, '"float32"')
    elif expression := edits.expression_for(layer):
        edits.program.before_fit(_setting(edits, expression, "float32"))
    else:
        edits.program.by_hand(f'on the layer `{layer.name}`, set dtype_policy = "float32"')


def _setting(edits: Edits, layer: str, policy: str) -> str:
    """The line that gives a layer a policy."""
    if edits.program.origins.keras == "keras":
        return f'{layer}.dtype_policy = "{policy}"'
    return f'{edits.define(keras_2.set_policy)}({layer}, "{policy}")'


def _write_casts(edits: Edits, parts: list[Any]) -> None:
    program = edits.program
    for part in parts:
        found = program.call(program.origins.layers.get(part.name, (None,))[-1])
        outputs = (
            argument(found[1], "outputs", 1) if found and callee(found[1]) == "Model" else None
        )
        # A cast renames the output, which a dict of losses may refer to.
        is_single = (
            outputs
            and isinstance(part.output, keras.KerasTensor)
            and not isinstance(part.loss if part.compiled else None, dict)
        )
        if found and outputs and is_single and not isinstance(outputs, ast.List | ast.Tuple):
            found[0].surround(
                outputs, f"{program.module('keras', found[0])}.ops.cast(", ', "float32")'
            )
        elif (expression := edits.expression_for(part)) is None:
            program.by_hand(f"cast what the layer `{part.name}` returns to float32")
        else:
            program.before_fit(f"{edits.define(cast_outputs)}({expression})")
            edits.step_is_stale = True


def _set_loss_scaling(model: ModelLike, wanted: bool) -> None:
    scaled = is_a(model.optimizer, "mixed_precision.LossScaleOptimizer")
    if wanted and not scaled and model.optimizer is not None:
        set_attribute(
            model,
            "optimizer",
            library_of(model).mixed_precision.LossScaleOptimizer(model.optimizer),
        )
    elif scaled and not wanted:
        set_attribute(model, "optimizer", model.optimizer.inner_optimizer)


def precision_of(model: ModelLike) -> str | None:
    policies = {
        layer.dtype_policy.name for layer in all_layers(model) if not keras_2.is_operation(layer)
    }
    return next(
        (str(name) for name in reversed(KNOBS["precision"].choices) if name in policies), None
    )
