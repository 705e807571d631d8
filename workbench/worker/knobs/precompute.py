"""The `precompute` knob: the frozen first part of a model runs once, and only the rest is trained."""

from dataclasses import dataclass
from typing import Any

import keras
import tensorflow as tf

from workbench.capture import callbacks
from workbench.capture.live import restore_callbacks
from workbench.compat import keras_private
from workbench.compat.interfaces import ModelLike
from workbench.runner import memory
from workbench.worker.editing.model import Edits
from workbench.worker.feed import is_arrays
from workbench.worker.knobs.base import Arguments, KnobHandler, Phase
from workbench.worker.restored import Restored
from workbench.worker.rewrites import features, frozen, proof
from workbench.worker.rewrites.features import KEY, Layout

_NAME = "precompute"
_COPIES = 3  # of the features: the batches, their concatenation, and a shuffle's buffer
# A batch of under so many bytes is made so many times as large.
_SMALL_BATCH, _LARGER = 2_000_000, 4
_HEADING = (
    "# The frozen layers give the same outputs in every epoch, so they run once. The head shares"
    " its layers.\n"
)
_PRECOMPUTED = """\
extract = tf.function(frozen, autograph=False)

def precomputed({parameters}):
    data = data.unbatch(){take}.batch({size})
    run = extract.get_concrete_function(data.element_spec[0])
    batches = [tf.nest.map_structure(np.asarray, (run(x), *rest)) for x, *rest in data]
    arrays = tf.nest.map_structure(lambda *parts: np.concatenate(parts), *batches)
{unshuffling}    return tf.data.Dataset.from_tensor_slices(arrays)

"""
_UNSHUFFLING = """\
    if shuffle:  # undo the shuffle of this one pass, so that the same seed gives the epochs the same order as before
        places = tf.data.Dataset.range(len(tf.nest.flatten(arrays)[0]))
        order = np.argsort(places.shuffle(*shuffle).batch(len(places)).get_single_element())
        arrays = tf.nest.map_structure(lambda part: part[order], arrays)
"""
_WITH_HISTORY = """\

def fit_head(self, *args, **kwargs):
    model.history = keras.Model.fit(self, *args, **kwargs)
    model.history.set_model(model)
    return model.history

head.fit = fit_head.__get__(head)
"""
# What a callback may use of `self.model`: what the head takes from the whole model, and what is the
# same in both.
_OF_THE_MODEL = ("save", "save_weights", "load_weights", "get_weights", "set_weights")
_IF_USED = (
    "predict",
    "predict_on_batch",
    "get_layer",
    "summary",
    "export",
    "count_params",
    "to_json",
)
_IN_THE_HEAD = (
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


class Precompute(KnobHandler):
    names, phase = (_NAME,), Phase.REWRITE

    def obstacle(self, model: ModelLike, arguments: Arguments) -> str | None:
        return frozen.obstacle(model) or _needs_whole_model(model, arguments.get("callbacks", []))

    def apply(self, target: Restored) -> None:
        self._plan: Plan | None = None
        if not target.config.precompute:
            return
        model = target.model
        reason = self.reason_against(target, target.arguments)
        if target.strategy.replicas > 1 or target.config.pins:
            reason = reason or "it needs the whole model on one device"
        if "validation" in target.workload.left_behind:
            reason = reason or "the validation data could not be copied"
        if "call" in vars(model):
            reason = reason or "another knob has changed the model's `call`"
        if reason:
            target.readback.ignored[_NAME] = reason
            return
        if not (found := plan_for(target, self)):
            return
        self._plan, self._training, self._validation = found
        self._input_shape = None
        if not model.built:
            inputs = keras.utils.unpack_x_y_sample_weight(target.quick_batches().element_spec)[0]
            model.build(shape := (None, *inputs.shape[1:]))
            self._input_shape = shape
        parts = proof.run_code(self._plan.cut.text, {"model": model})
        _take_features(model, parts["head"])
        size = self._training.batch_size
        self._size = size * (_LARGER if size * self._plan.input_bytes < _SMALL_BATCH else 1)
        self._extractor = features.Extractor(
            parts["frozen"], self._size, target.readback, target.needs_all_data
        )
        target.replace_data(
            self._extractor.replaced(target.arguments, self._training, is_training=True)
        )

    def change_validation(self, validation: dict[str, Any], target: Restored) -> dict[str, Any]:
        if not (self._plan and self._validation):
            return validation
        return self._extractor.replaced(validation, self._validation, is_training=False)

    def read_back(self, target: Restored) -> dict[str, Any]:
        return {_NAME: bool(self._plan)}

    def write(self, edits: Edits, target: Restored) -> None:
        assert self._plan
        program, fit, validation = (
            edits.program,
            edits.program.fit_call(),
            target.validation(before=self),
        )
        own = ("cut", "inner", "rest", "frozen", "head", "extract", "precomputed", "fit_head")
        names = {name: program.unused_name(name) for name in own} | {"model": program.model}
        text = (
            _HEADING
            + (f"model.build({self._input_shape})\n" if self._input_shape else "")
            + self._plan.cut.text
        )
        text += _compile_line(target.model) + _for_callbacks(target) + _WITH_HISTORY
        if not all(is_arrays(data["x"]) for data in (target.arguments, validation) if data):
            repeats = any(
                layout and layout.repeats for layout in (self._training, self._validation)
            )
            keeps_order = self._training.keeps_order
            text += _PRECOMPUTED.format(
                parameters="data" + ", count" * repeats + ", shuffle=None" * keeps_order,
                take=".take(count)" * repeats,
                size=self._size,
                unshuffling=_UNSHUFFLING * keeps_order,
            )
            names["count"] = "count" if repeats else ""
        program.before_fit("", *program.localised(text, names))
        fit.model = names["head"]

        def replaced(data: str, layout: Layout, of_arrays: bool) -> str:
            if of_arrays:
                return f"{names['frozen']}.predict({data}, batch_size={self._size}, verbose=0)"
            given = [data, str(layout.examples)] if names["count"] else [data]
            shuffle = ""
            if layout.shuffle:
                size, seed = layout.shuffle["buffer_size"], layout.shuffle["seed"]
                shuffle = f".shuffle({size})" if seed is None else f".shuffle({size}, seed={seed})"
                given += (
                    [f"shuffle=({size}, {seed})"]
                    if layout is self._training and layout.keeps_order
                    else []
                )
            rows = f"{names['precomputed']}({', '.join(given)}){shuffle}"
            return f"{rows}{'.repeat()' * layout.repeats}.batch({layout.batch_size})"

        if x := fit.get("x"):
            fit.set(x=replaced(x, self._training, is_arrays(target.arguments["x"])))
        else:
            program.by_hand(
                f"train on {replaced('x', self._training, is_arrays(target.arguments['x']))}"
            )
        if not (validation and self._validation) or target.own_arguments.get("validation_split"):
            return
        if not (whole := fit.get("validation_data")):
            program.by_hand(
                f"validate on {replaced('x', self._validation, is_arrays(validation['x']))}"
            )
        elif is_arrays(validation["x"]):
            count = sum(name in validation for name in ("x", "y", "sample_weight"))
            first, *others = fit.parts("validation_data", count) or [whole]
            fit.set(
                validation_data=f"({', '.join([replaced(first, self._validation, True), *others])})"
            )
        else:
            fit.set(validation_data=replaced(whole, self._validation, False))


def plan_for(target: Restored, knob: object = None) -> tuple[Plan, Layout, Layout | None] | None:
    """The proven cut, and the layouts of the training and the validation data.

    None if the knob is ignored.
    """
    if not (plan := proof.proven(target, _NAME, lambda: _proven_plan(target))):
        return None
    validation = target.validation(before=knob)
    try:
        training = features.layout_of(target.arguments, "training", target.script.changing)
        held = (
            features.layout_of(validation, "validation", target.script.changing)
            if validation
            else None
        )
        size = plan.feature_bytes * (training.examples + (held.examples if held else 0))
        if not memory.holds(round(_COPIES * size)):
            raise proof.Unproven(
                f"the features would take {size / 1e9:,.1f} GB, too much for this machine's memory"
            )
    except proof.Unproven as reason:
        target.readback.ignored[_NAME] = str(reason)
        return None
    return plan, training, held


def _proven_plan(target: Restored) -> Plan:
    batch = proof.few_rows(next(iter(target.spread_batches())))
    if not isinstance(batch, tuple):
        raise proof.Unproven("the batches have no labels")
    inputs, *rest = batch
    model = proof.moved_copy(target.workload, batch)
    cut = frozen.find_cut(model, inputs)
    before = proof.outcomes(model, [batch])
    with proof.failing_as("the model cannot be cut after its frozen layers"):
        parts = proof.run_code(cut.text + _compile_line(model), {"model": model})
        if any(None in tensor.shape[1:] for tensor in parts["head"].inputs):
            raise proof.Unproven(
                "the frozen layers' outputs differ in shape, so they cannot be kept in one array"
            )
        # In two halves, since what is kept must not depend on the other examples of a batch.
        halves = [
            tf.nest.map_structure(lambda part, at=at: part[at], inputs)
            for at in (slice(1), slice(1, None))
        ]
        outputs = [parts["frozen"](half) for half in halves if len(tf.nest.flatten(half)[0])]
        kept = tf.nest.map_structure(lambda *tensors: tf.concat(tensors, 0), *outputs)
        after = proof.outcomes(model, [(kept, *rest)], stepping=parts["head"])
    proof.require_same(
        before,
        after,
        model,
        "the frozen part is random, or passes on a mask or a loss: on its outputs,",
    )
    count = len(tf.nest.flatten(inputs)[0])
    return Plan(cut, features.bytes_in(inputs) / count, features.bytes_in(kept) / count)


def _take_features(model: ModelLike, head: Any) -> None:
    """The model itself goes on training, so that its callbacks, its checkpoints and its state stay whole."""
    call, spec = model.call, model.input_spec

    def on_features_too(inputs: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(inputs, dict) and KEY in inputs:
            return head(inputs[KEY], training=kwargs.get("training"))
        return call(inputs, *args, **kwargs)

    vars(model)["call"] = on_features_too
    if spec:
        model.input_spec = None


def _compile_line(model: ModelLike) -> str:
    arguments = ["model.optimizer", "model.loss"]
    for name, value in keras_private.compile_arguments(model).items():
        is_plain = all(
            isinstance(part, str | int | float | None) for part in keras.tree.flatten(value)
        )
        given = (
            repr(value).replace("'", '"')
            if is_plain
            else f"model.{keras_private.COMPILE_ARGUMENTS[name]}"
        )
        arguments.append(f"{name}={given}")
    arguments += ["run_eagerly=True"] if model.run_eagerly else []
    arguments += (
        [f"steps_per_execution={model.steps_per_execution}"]
        if model.steps_per_execution > 1
        else []
    )
    return f"head.compile({', '.join(arguments)}, jit_compile={bool(model.jit_compile)})\n"


def _needs_whole_model(model: ModelLike, given: list[Any]) -> str | None:
    """Return which callback cannot do with the head, which Keras gives it as `self.model`."""
    for callback in given:
        name = callbacks.name_of(callback)
        if lacking := sorted(
            callbacks.uses_of_the_model(callback) - {*_OF_THE_MODEL, *_IF_USED, *_IN_THE_HEAD}
        ):
            used = f"self.model.{lacking[-1]}".rstrip(".")
            return f"{name} uses `{used}`, and would get only the layers behind the frozen ones"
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
    methods = [
        *_OF_THE_MODEL,
        *(name for name in _IF_USED if name in workload.description.used_by_callbacks),
    ]
    lines = (f"head.{name} = model.{name}\n" for name in methods)
    return "# Callbacks get the head as self.model, and must act on all layers.\n" + "".join(lines)
