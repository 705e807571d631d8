"""The `trim_padding` knob: cut each batch to its longest row. Arrays become a pipeline for that."""

from typing import Any

import keras
import tensorflow as tf

from workbench.capture.building import then, to_stage
from workbench.capture.stages import Stage
from workbench.compat.interfaces import ModelLike
from workbench.compat.keras_private import all_layers
from workbench.worker.editing.expressions import path_to
from workbench.worker.editing.model import Edits
from workbench.worker.editing.program import Program
from workbench.worker.feed import batch_size_of, is_arrays
from workbench.worker.knobs.base import Arguments, KnobHandler, Phase
from workbench.worker.restored import Restored
from workbench.worker.rewrites import padding, proof

_NAME = "trim_padding"
_ARRAYS = ("x", "y", "sample_weight")


class TrimPadding(KnobHandler):
    names, phase = (_NAME,), Phase.REWRITE

    def obstacle(self, model: ModelLike, arguments: Arguments) -> str | None:
        kinds = (
            keras.layers.Embedding,
            keras.layers.Masking,
            keras.layers.RNN,
            keras.layers.MultiHeadAttention,
        )
        if not any(isinstance(layer, kinds) for layer in all_layers(model)):
            return "no layer takes sequences"
        return (
            None
            if _can_be_trimmed(arguments)
            else "the data makes its own batches; pad each to its longest row"
        )

    def apply(self, target: Restored) -> None:
        self._plan: padding.Trimming | None = None
        if not (wanted := target.config.trim_padding):
            return
        self._in_buckets = wanted == "bucket"
        reason = self.obstacle(target.model, target.arguments)
        if target.before_rewrites:
            reason = "precompute has replaced the inputs"
        elif self._in_buckets and not (reason or batch_size_of(target.arguments)):
            reason = "no single batch stage sets the size of a bucket's batches"
        if reason:
            target.readback.ignored[_NAME] = reason
            return

        def prove() -> padding.Trimming:
            return padding.proven_trimming(target, self._in_buckets)

        if plan := proof.proven(target, _NAME, prove, wanted, batch_size_of(target.arguments)):
            self._plan, self._trim = (
                plan,
                tf.autograph.experimental.do_not_convert(proof.run_code(plan.text)["trim"]),
            )
            self._relaxed = padding.fixed_length_models(target.model)
            for part in self._relaxed:
                part.input_spec = None
            target.replace_data(self._trimmed(target.arguments, for_training=True))

    def _trimmed(self, arguments: dict[str, Any], for_training: bool) -> dict[str, Any]:
        assert self._plan
        size = batch_size_of(arguments)
        pipeline = (
            arguments["x"]
            if isinstance(arguments["x"], Stage)
            else _as_pipeline(arguments, for_training)
        )
        if self._in_buckets and for_training:
            length = proof.run_code(f"length = {self._plan.row_length}")["length"]
            pipeline = then(
                then(pipeline, "unbatch"),
                "bucket_by_sequence_length",
                element_length_func=tf.autograph.experimental.do_not_convert(length),
                bucket_boundaries=self._plan.boundaries,
                bucket_batch_sizes=[size] * (len(self._plan.boundaries) + 1),
            )
        kept = {
            name: value for name, value in arguments.items() if name not in {*_ARRAYS, "batch_size"}
        }
        return kept | {"x": then(pipeline, "map", map_func=self._trim), "shuffle": False}

    def change_validation(self, validation: dict[str, Any], target: Restored) -> dict[str, Any]:
        return (
            self._trimmed(validation, False)
            if self._plan and _can_be_trimmed(validation)
            else validation
        )

    def read_back(self, target: Restored) -> dict[str, Any]:
        return {_NAME: bool(self._plan) and target.config.trim_padding}

    def write(self, edits: Edits, target: Restored) -> None:
        assert self._plan
        program, validation = edits.program, target.validation(before=self)
        fit, trim, size = (
            program.fit_call(),
            program.unused_name("trim"),
            batch_size_of(target.arguments),
        )
        program.before_fit("", *program.localised(self._plan.text, {"trim": trim}), "")
        for part in self._relaxed:
            program.before_fit(
                f"{program.model}{path_to(target.model, part)}.input_spec = None  # take any length"
            )
        training, held = fit.get("x"), fit.get("validation_data")
        if is_arrays(target.arguments["x"]):
            training, split_off = _write_pipeline(program, target)
            held = (
                f"{split_off}.batch({batch_size_of(validation)})"
                if split_off and validation
                else held
            )
        if (
            held
            and validation
            and is_arrays(validation["x"])
            and not target.own_arguments.get("validation_split")
        ):
            parts = fit.parts("validation_data", sum(name in validation for name in _ARRAYS))
            held = (
                f"{_slices(program, parts, validation)}.batch({batch_size_of(validation)})"
                if parts
                else None
            )
        if self._in_buckets and training:
            (length,), boundaries = program.localised(self._plan.row_length), self._plan.boundaries
            name = program.unused_name("buckets")
            program.before_fit(f"{name} = {training}.unbatch().bucket_by_sequence_length(")
            program.before_fit(
                f"    {length},",
                f"    {boundaries},",
                f"    [{size}] * {len(boundaries) + 1},",
                ")",
            )
            training = name
        if training:
            fit.set(x=f"{training}.map({trim})")
        else:
            program.by_hand(f"add .map({trim}) to the batches of the training data")
        if validation and _can_be_trimmed(validation) and held:
            fit.set(validation_data=f"{held}.map({trim})", validation_batch_size=None)
        elif validation and _can_be_trimmed(validation):
            program.by_hand(f"add .map({trim}) to the batches of the validation data")


def _can_be_trimmed(arguments: Arguments) -> bool:
    return isinstance(arguments["x"], Stage) or is_arrays(arguments["x"])


def _as_pipeline(arguments: Arguments, for_training: bool) -> Stage:
    parts = tuple(
        keras.tree.lists_to_tuples(arguments[name]) for name in _ARRAYS if name in arguments
    )
    rows = tf.data.Dataset.from_tensor_slices(parts if len(parts) > 1 else parts[0])
    if for_training and arguments.get("shuffle", True):
        rows = rows.shuffle(len(rows))
    return to_stage(rows.batch(batch_size_of(arguments)))


def _slices(program: Program, texts: list[str], arguments: Arguments) -> str:
    given = [arguments[name] for name in _ARRAYS if name in arguments]
    parts = [
        f"tuple({text})" if isinstance(part, list) else text
        for text, part in zip(texts, given, strict=True)
    ]
    tensors = f"({', '.join(parts)})" if len(parts) > 1 else parts[0]
    return f"{program.module('tensorflow')}.data.Dataset.from_tensor_slices({tensors})"


def _write_pipeline(program: Program, target: Restored) -> tuple[str | None, str | None]:
    """The text of the training batches, and that of the examples which `validation_split` keeps apart."""
    fit, own = program.fit_call(), target.own_arguments
    texts = [text for name in _ARRAYS if name in own and (text := fit.get(name))]
    if len(texts) < sum(name in own for name in _ARRAYS):
        return None, None
    rows, held = program.unused_name("examples"), None
    program.before_fit(f"{rows} = {_slices(program, texts, own)}")
    training, count = rows, f"len({rows})"
    if share := own.get("validation_split"):
        count = program.unused_name("split")
        program.before_fit(
            f"{count} = int(len({rows}) * (1 - {fit.get('validation_split') or share}))"
        )
        training, held = f"{rows}.take({count})", f"{rows}.skip({count})"
    # Without TensorFlow's global seed, a script that seeds Python alone would no longer repeat its
    # order.
    seed = ", seed=0" if target.script.seeds_python and not target.script.seeds_tensorflow else ""
    training += f".shuffle({count}{seed})" if own.get("shuffle", True) else ""
    training += f".batch({batch_size_of(target.arguments)})" + (
        ".repeat()" if own.get("steps_per_epoch") else ""
    )
    fit.set(**dict.fromkeys(("y", "sample_weight", "batch_size", "validation_split", "shuffle")))
    return training, held
