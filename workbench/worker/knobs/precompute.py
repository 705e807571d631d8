"""The `precompute` knob: the frozen first part of a model runs once, and only the head trains."""

from dataclasses import dataclass
from typing import Any

import keras
import tensorflow as tf

from workbench.capture import callbacks
from workbench.capture.live import restore_callbacks
from workbench.compat import keras_private
from workbench.compat.interfaces import ModelLike
from workbench.runner import memory
from workbench.worker.declined import Declined
from workbench.worker.editing.model import Edits
from workbench.worker.knobs.base import Arguments, Values
from workbench.worker.knobs.rewrite import Rewrite
from workbench.worker.restored import Restored
from workbench.worker.rewrites import frozen, proof
from workbench.worker.rewrites.features import (
    KEY,
    Extractor,
    FeatureCode,
    Layout,
    bytes_in,
    layout_of,
)

_COPIES = 3  # of the features: the batches, their concatenation, and a shuffle's buffer
_SMALL_BATCH = 2_000_000  # bytes; the frozen part gets batches four times as large as such a one
_HEADING = """\
# The frozen layers give the same outputs in every epoch, so they run once.
# The head shares its layers.
"""
_WITH_HISTORY = """\

def fit_head(self, *args, **kwargs):
    model.history = keras.Model.fit(self, *args, **kwargs)
    model.history.set_model(model)
    return model.history

head.fit = fit_head.__get__(head)
"""
_DEFINED = "cut inner rest frozen head extract extracted precomputed fit_head"
# What a callback may use of `self.model`, which is the head. The head takes these methods from the
# whole model: the first always, and the second if a callback uses them. The third are its own.
_ALWAYS_SHARED = ("save", "save_weights", "load_weights", "get_weights", "set_weights")
_SHARED_IF_USED = (
    "predict",
    "predict_on_batch",
    "get_layer",
    "summary",
    "export",
    "count_params",
    "to_json",
)
_SAME_IN_THE_HEAD = (
    "optimizer",
    "stop_training",
    "history",
    "loss",
    "reset_metrics",
    "get_metrics_result",
    "metrics",
)


@dataclass(frozen=True)
class Plan:
    cut: frozen.Cut
    input_bytes: float  # of one example
    feature_bytes: float


class Precompute(Rewrite[Plan]):
    names = ("precompute",)

    def obstacle(self, model: ModelLike, arguments: Arguments) -> str | None:
        return frozen.obstacle(model) or _needs_whole_model(model, arguments.get("callbacks", []))

    def check(self, target: Restored) -> None:
        super().check(target)
        if target.strategy.replicas > 1 or target.config.pins:
            raise Declined("it needs the whole model on one device")
        if "validation" in target.workload.left_behind:
            raise Declined("the validation data could not be copied")
        if "call" in vars(target.model):
            raise Declined("another knob has changed the model's `call`")

    def depends_on(self, target: Restored) -> None:
        """Nothing, so that `plan_for` shares the proof although the knob is not set."""

    def prove(self, target: Restored) -> Plan:
        batch = proof.few_rows(next(iter(target.spread_batches())))
        if not isinstance(batch, tuple):
            raise proof.Unproven("the batches have no labels")
        inputs, *labels = batch
        model = proof.moved_copy(target.workload, batch)
        cut = frozen.Cutter(model, inputs).cut()
        before = proof.outcomes(model, [batch])
        count = len(tf.nest.flatten(inputs)[0])
        with proof.failing_as(frozen.CANNOT_CUT):
            parts = proof.run_code(cut.text + _compile_line(model), {"model": model})
            if any(None in tensor.shape[1:] for tensor in parts["head"].inputs):
                raise proof.Unproven(
                    "the frozen layers' outputs differ in shape, so they cannot be kept in one"
                    " array"
                )
            # In two pieces, since a feature must not depend on the other examples of its batch.
            pieces = [slice(1), slice(1, None)][:count]
            outputs = [parts["frozen"](proof.rows_of(inputs, rows)) for rows in pieces]
            features = tf.nest.map_structure(lambda *each: tf.concat(each, 0), *outputs)
            after = proof.outcomes(model, [(features, *labels)], stand_in=parts["head"])
        why = "the frozen part is random, or passes on a mask or a loss: on its outputs,"
        proof.require_same(before, after, model, why)
        return Plan(cut, bytes_in(inputs) / count, bytes_in(features) / count)

    def run(self, target: Restored) -> None:
        model = target.model
        self._code = _feature_code(self.plan, target, target.validation(before=self))
        self._cutting = self.plan.cut.text
        if not model.built:
            shape = proof.inputs_of(target.quick_batches().element_spec).shape
            self._cutting = f"model.build({(None, *shape[1:])})\n{self._cutting}"
        parts = proof.run_code(self._cutting, {"model": model})
        _accept_features(model, parts["head"])
        self._extractor = Extractor(self._code, parts["frozen"], target)
        target.replace_data(self._extractor.with_features(target.arguments, self._code.layouts[0]))

    def change_validation(self, validation: Values, target: Restored) -> Values:
        if not self.is_applied:
            return validation
        return self._extractor.with_features(validation, self._code.layouts[1])

    def write(self, edits: Edits, target: Restored) -> None:
        program = edits.program
        fit = program.fit_call()
        names = {name: program.unused_name(name) for name in _DEFINED.split()}
        text = _HEADING + self._cutting + _compile_line(target.model) + _for_callbacks(target)
        text += _WITH_HISTORY + self._code.definitions
        program.before_fit("", *program.localised(text, names | {"model": program.model}))
        fit.model = names["head"]

        def features_of(data: str, layout: Layout) -> str:
            arguments = self._code.arguments(data, layout)
            if layout.is_arrays:
                return f"{names['frozen']}.predict({arguments})"
            return f"{names['precomputed']}({arguments}){layout.epoch_code}"

        if x := fit.get("x"):
            fit.set(x=features_of(x, self._code.layouts[0]))
        else:
            program.by_hand(f"train on {features_of('x', self._code.layouts[0])}")
        validation = target.validation(before=self)
        if not validation or target.own_arguments.get("validation_split"):
            return
        layout = self._code.layouts[1]
        data = fit.get("validation_data")
        if not data:
            program.by_hand(f"validate on {features_of('x', layout)}")
        elif layout.is_arrays:
            count = len(validation.keys() & {"x", "y", "sample_weight"})
            arrays = fit.parts("validation_data", count) or [data]
            arrays[0] = features_of(arrays[0], layout)
            fit.set(validation_data=f"({', '.join(arrays)})")
        else:
            fit.set(validation_data=features_of(data, layout))


def plan_for(target: Restored) -> tuple[Plan, FeatureCode] | None:
    """Return what the knob would do, or None if it would be ignored."""
    try:
        plan = Precompute().proven_plan(target)
        return plan, _feature_code(plan, target, target.validation())
    except Declined:
        return None


def _feature_code(plan: Plan, target: Restored, validation: Values | None) -> FeatureCode:
    """This is apart from the proof, since other knobs change the data."""
    layouts = [layout_of(target.arguments, "training", target.script.changing)]
    if validation:
        layouts.append(layout_of(validation, "validation", target.script.changing))
    size = plan.feature_bytes * sum(layout.examples for layout in layouts)
    if not memory.holds(round(_COPIES * size)):
        raise Declined(
            f"the features would take {size / 1e9:,.1f} GB, too much for this machine's memory"
        )
    batch_size = layouts[0].batch_size
    if batch_size * plan.input_bytes < _SMALL_BATCH:
        batch_size *= 4
    return FeatureCode(batch_size, layouts)


def _accept_features(model: ModelLike, head: Any) -> None:
    """Have the model pass features straight to its head.

    The model itself goes on training, so its callbacks, checkpoints and state stay whole.
    """
    call = model.call

    def call_on_features_too(inputs: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(inputs, dict) and KEY in inputs:
            return head(inputs[KEY], training=kwargs.get("training"))
        return call(inputs, *args, **kwargs)

    vars(model)["call"] = call_on_features_too
    if model.input_spec:
        model.input_spec = None


def _compile_line(model: ModelLike) -> str:
    arguments = ["model.optimizer", "model.loss"]
    for name, value in keras_private.compile_arguments(model).items():
        if all(isinstance(part, str | int | float | None) for part in keras.tree.flatten(value)):
            arguments.append(f"{name}={value!r}".replace("'", '"'))
        else:
            arguments.append(f"{name}=model.{keras_private.COMPILE_ARGUMENTS[name]}")
    if model.run_eagerly:
        arguments.append("run_eagerly=True")
    if model.steps_per_execution > 1:
        arguments.append(f"steps_per_execution={model.steps_per_execution}")
    return f"head.compile({', '.join(arguments)}, jit_compile={bool(model.jit_compile)})\n"


def _needs_whole_model(model: ModelLike, given: list[Any]) -> str | None:
    """Return why a callback cannot do with the head, which Keras gives it as `self.model`."""
    for callback in given:
        name = callbacks.name_of(callback)
        used = callbacks.uses_of_the_model(callback)
        if lacking := used.difference(_ALWAYS_SHARED, _SHARED_IF_USED, _SAME_IN_THE_HEAD):
            expression = f"self.model.{max(lacking)}".rstrip(".")
            return (
                f"{name} uses `{expression}`, and would get only the layers behind the frozen ones"
            )
        for attribute in ("stop_training", "history"):
            if callbacks.uses_by_another_name(callback, attribute):
                return (
                    f"{name} uses the `{attribute}` of the whole model, which would not be the one"
                    " that trains"
                )
    for callback, changed, _ in callbacks.changes_in_layers(given, frozen.first_layers(model)):
        return (
            f"{callbacks.name_of(callback)} changes `{changed}`, on which the frozen layers'"
            " outputs may depend"
        )
    return None


def _for_callbacks(target: Restored) -> str:
    workload = target.workload
    if "callbacks" not in workload.left_behind and not restore_callbacks(workload, target.model):
        return ""
    used = [name for name in _SHARED_IF_USED if name in workload.description.used_by_callbacks]
    lines = "".join(f"head.{name} = model.{name}\n" for name in (*_ALWAYS_SHARED, *used))
    return f"# Callbacks get the head as self.model, and must act on all layers.\n{lines}"
