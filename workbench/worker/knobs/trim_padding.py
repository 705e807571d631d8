"""The `trim_padding` knob: cut each batch to its longest row. Arrays become a pipeline for that."""

import keras

from workbench.capture.building import then, to_stage
from workbench.capture.stages import INPUT, Stage
from workbench.compat.interfaces import ModelLike
from workbench.compat.keras_private import all_layers
from workbench.worker.declined import Declined
from workbench.worker.editing.expressions import path_to
from workbench.worker.editing.model import Edits
from workbench.worker.editing.program import Program
from workbench.worker.feed import batch_size_of, is_arrays
from workbench.worker.knobs.base import Arguments, Values
from workbench.worker.knobs.rewrite import Rewrite
from workbench.worker.restored import Restored
from workbench.worker.rewrites import proof, trimming

_ARRAYS = ("x", "y", "sample_weight")
_SEQUENCE_LAYERS = (
    keras.layers.Embedding,
    keras.layers.Masking,
    keras.layers.RNN,
    keras.layers.MultiHeadAttention,
)


class TrimPadding(Rewrite[trimming.Trimming]):
    names = ("trim_padding",)

    def obstacle(self, model: ModelLike, arguments: Arguments) -> str | None:
        if not any(isinstance(layer, _SEQUENCE_LAYERS) for layer in all_layers(model)):
            return "no layer takes sequences"
        if not _can_be_trimmed(arguments):
            return "the data makes its own batches; pad each to its longest row"
        return None

    def check(self, target: Restored) -> None:
        if target.before_rewrites:
            raise Declined("precompute has replaced the inputs")
        super().check(target)
        self._in_buckets = target.config.trim_padding == "bucket"
        if self._in_buckets and not batch_size_of(target.arguments):
            raise Declined("no single batch stage sets the size of a bucket's batches")

    def depends_on(self, target: Restored) -> object:
        return self._in_buckets, batch_size_of(target.arguments)

    def prove(self, target: Restored) -> trimming.Trimming:
        return trimming.proven_trimming(target, self._in_buckets)

    def run(self, target: Restored) -> None:
        self._trim = proof.without_autograph(proof.run_code(self.plan.text)["trim"])
        self._relaxed = trimming.allow_any_length(target.model)
        batches = _as_pipeline(target.arguments, _training_batches(target, "len(examples)"))
        if self._in_buckets:
            code = "batches" + self.plan.bucket_code(batch_size_of(target.arguments))
            make = proof.without_autograph(
                lambda input_dataset: proof.evaluate(code, batches=input_dataset)
            )
            batches = Stage("bucket_by_sequence_length", make, {INPUT: batches})
        target.replace_data(self._trimmed(target.arguments, batches))

    def change_validation(self, validation: Values, target: Restored) -> Values:
        if not (self.is_applied and _can_be_trimmed(validation)):
            return validation
        return self._trimmed(validation, _as_pipeline(validation, _in_batches(validation)))

    def _trimmed(self, arguments: Values, batches: Stage) -> Values:
        others = {name: arguments[name] for name in arguments.keys() - {*_ARRAYS, "batch_size"}}
        return others | {"x": then(batches, "map", map_func=self._trim), "shuffle": False}

    def write(self, edits: Edits, target: Restored) -> None:
        program = edits.program
        fit = program.fit_call()
        trim = program.unused_name("trim")
        program.before_fit("", *program.localised(self.plan.text, {"trim": trim}), "")
        for part in self._relaxed:
            program.before_fit(
                f"{program.model}{path_to(target.model, part)}.input_spec = None  # take any length"
            )
        training, split_off = _write_training_batches(program, target)
        if training and self._in_buckets:
            code = self.plan.bucket_code(batch_size_of(target.arguments))
            first, *rest = program.localised(code)
            buckets = program.unused_name("buckets")
            program.before_fit(f"{buckets} = {training}{first}", *rest)
            training = buckets
        if training:
            fit.set(x=f"{training}.map({trim})")
        else:
            program.by_hand(f"add .map({trim}) to the batches of the training data")

        validation = target.validation(before=self)
        if not (validation and _can_be_trimmed(validation)):
            return
        if batches := _validation_batches(program, validation, split_off):
            fit.set(validation_data=f"{batches}.map({trim})", validation_batch_size=None)
        else:
            program.by_hand(f"add .map({trim}) to the batches of the validation data")


def _can_be_trimmed(arguments: Arguments) -> bool:
    return isinstance(arguments["x"], Stage) or is_arrays(arguments["x"])


def _slices(arguments: Arguments, texts: list[str], tensorflow: str) -> str:
    """Return the code for a dataset of the arrays' rows. `texts` has the code for each array."""
    parts = [
        f"tuple({text})" if isinstance(arguments[name], list) else text
        for name, text in zip(_array_names(arguments), texts, strict=True)
    ]
    tensors = f"({', '.join(parts)})" if len(parts) > 1 else parts[0]
    return f"{tensorflow}.data.Dataset.from_tensor_slices({tensors})"


def _array_names(arguments: Arguments) -> list[str]:
    return [name for name in _ARRAYS if name in arguments]


def _in_batches(arguments: Arguments) -> str:
    return f".batch({batch_size_of(arguments)})"


def _training_batches(target: Restored, count: str) -> str:
    """Return the calls that shuffle and batch the rows as `fit` does. `count` is code."""
    if not target.arguments.get("shuffle", True):
        return _in_batches(target.arguments)
    # A script that seeds Python but not TensorFlow must still repeat its order.
    needs_seed = target.script.seeds_python and not target.script.seeds_tensorflow
    seed = ", seed=0" if needs_seed else ""
    return f".shuffle({count}{seed}){_in_batches(target.arguments)}"


def _as_pipeline(arguments: Values, batching: str) -> Stage:
    """Return the pipeline itself, or run the code that makes one of arrays."""
    if isinstance(arguments["x"], Stage):
        return arguments["x"]
    examples = proof.evaluate(_slices(arguments, _array_names(arguments), "tf"), **arguments)
    return to_stage(proof.evaluate(f"examples{batching}", examples=examples))


def _write_training_batches(program: Program, target: Restored) -> tuple[str | None, str | None]:
    """Return the code for the training batches, and for the rows that `validation_split` takes."""
    fit = program.fit_call()
    own = target.own_arguments
    if not is_arrays(own["x"]):
        return fit.get("x"), None
    texts = [fit.get(name) or "" for name in _array_names(own)]
    if not all(texts):
        return None, None
    rows = program.unused_name("examples")
    program.before_fit(f"{rows} = {_slices(own, texts, program.module('tensorflow'))}")
    count = f"len({rows})"
    split_off = None
    if own.get("validation_split"):
        share = fit.get("validation_split") or own["validation_split"]
        count = program.unused_name("split")
        program.before_fit(f"{count} = int(len({rows}) * (1 - {share}))")
        split_off = f"{rows}.skip({count})"
        rows += f".take({count})"
    batches = rows + _training_batches(target, count)
    if own.get("steps_per_epoch"):
        batches += ".repeat()"
    fit.set(y=None, sample_weight=None, batch_size=None, validation_split=None, shuffle=None)
    return batches, split_off


def _validation_batches(program: Program, validation: Values, split_off: str | None) -> str | None:
    """Return the code for the validation's batches, if the call of `fit` shows its data."""
    if split_off:
        return split_off + _in_batches(validation)
    fit = program.fit_call()
    if not is_arrays(validation["x"]):
        return fit.get("validation_data")
    texts = fit.parts("validation_data", len(_array_names(validation)))
    if not texts:
        return None
    return _slices(validation, texts, program.module("tensorflow")) + _in_batches(validation)
