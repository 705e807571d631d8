"""Build the variants of a model."""

import functools
import math
from pathlib import Path
from typing import Any, NamedTuple

import keras

from workbench.capture.describe import parameters_of
from workbench.compat import keras_private
from workbench.compat.interfaces import Method, ModelLike
from workbench.errors import WorkloadError
from workbench.protocol.job import Job
from workbench.questions.compress.calls import BuildVariants, VariantBuilt, VariantStarted
from workbench.questions.compress.options import STRUCTURED
from workbench.questions.compress.record import KERAS, ONE_AT_A_TIME, SAVED_MODEL, TFLITE, is_within
from workbench.questions.compress.worker import exporting, litert_file, structured
from workbench.questions.compress.worker.evaluator import Evaluator, Predict
from workbench.questions.compress.worker.examples import Examples
from workbench.questions.compress.worker.litert import BLOCK, Converter
from workbench.questions.compress.worker.pruning import FineTuning, Masks
from workbench.questions.compress.worker.runtimes import in_litert, in_tensorflow
from workbench.questions.compress.worker.sensitivity import BitWidthSearch
from workbench.questions.compress.worker.setup import same_setup
from workbench.results.plurals import counted
from workbench.worker import explain
from workbench.worker.feed import for_fit

# Structured pruning removes these shares of the units, the second only if the first did no harm.
_REMOVED_UNITS = 0.5
_FURTHER_UNITS = 0.3
_BITS = {"float16": 16, "int8": 8, "int4": 4}
BuildJob = Job[VariantStarted | VariantBuilt | None]


@BuildVariants.handler
def build_variants(job: BuildJob, call: BuildVariants) -> None:
    maker = _Maker(job, call)
    for name in call.names:
        job.send(VariantStarted(name))
        try:
            if built := maker.make(name):
                job.send(built)
        except Exception as error:  # the other variants are still built
            if explain.out_of_memory(error):  # the kernel may make room, and try again
                raise
            failure = explain.outside_training(error, "Choose another variant.")
            job.send(VariantBuilt(name, failure.fields(), {}))


class _Pruned(NamedTuple):
    converter: Converter
    note: str
    sparsity: float | None = None


class _Maker:
    """Its methods add to the `fields`, `files` and `notes` of the variant that is being made."""

    def __init__(self, job: BuildJob, call: BuildVariants) -> None:
        self.job = job
        self.folder = call.folder
        self.settings = call.settings
        self.examples = Examples.open(call.folder)
        self.setup = same_setup(job).apply()
        self.model = self.setup.model
        self.evaluator = Evaluator(self.model, self.examples, call.settings.metric)
        self.converter = self._converter(self.model, "whole")
        self.bit_widths = BitWidthSearch(self.converter, self.examples, self._heartbeat)
        self.drops: dict[str, float] = {}
        # Variants that follow each other share a pruned model, or a file.
        self.prune = functools.lru_cache(1)(self._prune)
        self.write_keras: Method = functools.cache(exporting.write_keras)
        self.saved_models: set[Path] = set()

    def _converter(self, model: ModelLike, name: str) -> Converter:
        return Converter(model, self.examples, self.job.folder / name)

    def _heartbeat(self) -> None:
        self.job.send(VariantStarted(None))

    def make(self, name: str) -> VariantBuilt | None:
        """Return the variant, or None for a mixed one that is not needed."""
        self.fields: dict[str, Any] = {"status": "ok", "runtime": "litert"}
        self.files: dict[str, Path] = {}
        self.notes: list[str] = []
        model = self.model
        if name.startswith("pruned_"):
            model = self._add_pruned(name)
        elif name.endswith("_mixed"):
            self._add_mixed(name)
        elif name == "litert_int4":
            converted, in_blocks = self.bit_widths.int4
            scales = f"each block of {BLOCK} in dense layers" if in_blocks else "each channel"
            self.notes.append(f"The weights have a scale for {scales}.")
            self._add_litert(name, self.converter, converted)
        elif name.startswith("litert_"):
            convert = getattr(self.converter, name.removeprefix("litert_"))
            self._add_litert(name, self.converter, convert())
        else:
            self.fields["runtime"] = name
            add_file = self._add_keras if name.startswith("keras") else self._add_saved_model
            add_file(model, "whole")
        if not self.files:
            return None
        self.fields |= exporting.sizes(next(iter(self.files.values()))) | {
            "inputs": self.examples.names,
            "input_types": self.examples.types,
            "parameters": parameters_of(model),
            "custom_objects": exporting.custom_objects(model),
            "notes": self.fields.get("notes", []) + self.notes,
        }
        return VariantBuilt(name, self.fields, self.files)

    def _add_keras(self, model: ModelLike, stem: str) -> None:
        path = self.folder / f"{stem}{KERAS}"
        if reason := self.write_keras(model, path):
            self.notes.append(f"Its file is a SavedModel, since Keras cannot save it: {reason}")
            self._add_saved_model(model, stem)
        else:
            self.files[KERAS] = path

    def _add_saved_model(self, model: ModelLike, stem: str) -> None:
        path = self.files[SAVED_MODEL] = self.folder / stem
        if path not in self.saved_models:
            self.saved_models.add(exporting.write_saved_model(model, self.examples, path))

    def _add_litert(self, name: str, converter: Converter, converted: bytes) -> None:
        for dtype, width in _BITS.items():
            if dtype in name and not litert_file.has_width(converted, width):
                raise WorkloadError(
                    f"LiteRT can store no layer of this model in {dtype}. Choose another variant."
                )
        self.fields |= self.evaluator.fields(in_litert(converted, self.examples.names))
        self.drops[name] = self.fields.get("drop", math.inf)
        bits = self.fields["bits"] = litert_file.layer_bits(converted, converter.model)
        if "int" in name:
            self.fields["float_layers"] = [layer for layer in bits if bits[layer] > 8]
        if not converter.takes_batches:
            self.fields["one_at_a_time"] = True
            self.notes.append(ONE_AT_A_TIME)
        self.files[TFLITE] = self.folder / f"{name}{TFLITE}"
        self.files[TFLITE].write_bytes(converted)

    def _add_mixed(self, name: str) -> None:
        """Keep the most sensitive layers wider, unless a plain variant is good enough."""
        if "int4" in name:
            narrow, wide, plain = 4, "INT8", ["litert_int4"]
        else:
            narrow, wide, plain = 8, "float", ["litert_int8_dynamic", "litert_int8_full"]
        least_drop = min((self.drops[other] for other in plain if other in self.drops), default=0)
        if is_within(least_drop, self.settings.tolerance):
            return
        converted, layers = self.bit_widths.mixed(narrow, self._is_good)
        names = ", ".join(layer.name for layer in layers)
        self.notes.append(f"The most sensitive layers are kept in {wide}: {names}.")
        self._add_litert(name, self.converter, converted)

    def _add_pruned(self, name: str) -> ModelLike:
        plain = name.removesuffix("_int8")
        converter, note, self.fields["sparsity"] = self.prune(plain)
        model = converter.model
        self.notes.append(note)
        if name != plain:
            self._add_litert(name, converter, converter.int8_dynamic())
            return model
        try:
            self._add_litert(name, converter, converter.float32())
        except WorkloadError as error:
            self.fields["runtime"] = "tf_function"
            self.fields |= self.evaluator.fields(in_tensorflow("tf_function", model, self.examples))
            self.notes.append(f"It runs in TensorFlow, since it does not convert. {error}")
            self._add_saved_model(model, name)
        self._add_keras(model, name)
        return model

    def _prune(self, name: str) -> _Pruned:
        return self._prune_units() if name == STRUCTURED else self._prune_weights(name)

    def _fine_tuning(self, model: ModelLike) -> FineTuning:
        steps = self.settings.fine_tune_steps
        return FineTuning(model, lambda: for_fit(self.setup.arguments), steps)

    @functools.cached_property
    def _masked_tuning(self) -> tuple[Masks, FineTuning]:
        return Masks(self.model), self._fine_tuning(self.model)

    def _prune_weights(self, name: str) -> _Pruned:
        """Prune the model further, from the previous variant's sparsity, which is lower."""
        masks, tuning = self._masked_tuning
        end = self.settings.sparsities[name]
        start = min(masks.sparsity, end)

        def on_stage(done: float) -> None:
            self._heartbeat()
            masks.follow_schedule(start, end, done)

        with masks.enforced():
            steps = tuning.run(on_stage)
        note = f"Fine-tuned for {counted(steps, 'step')}."
        return _Pruned(self._converter(self.model, name), note, masks.sparsity)

    def _prune_units(self) -> _Pruned:
        has_own_step = type(self.model).train_step is not keras.Model.train_step
        model = None if has_own_step else structured.narrowed(self.model, _REMOVED_UNITS)
        if not model:
            raise WorkloadError(
                f"No unit of `{self.model.name}` can be removed. That takes a Sequential or"
                " functional model with Keras's train_step, in which a Dense or convolutional"
                " layer feeds another."
            )
        steps, is_good = self._recover(model)
        if is_good and (smaller := structured.narrowed(model, _FURTHER_UNITS)):
            further_steps, is_good = self._recover(smaller)
            if is_good:
                model = smaller
                steps += further_steps
        note = (
            f"{parameters_of(model):,} of {parameters_of(self.model):,} parameters are left,"
            f" fine-tuned for {counted(steps, 'step')}."
        )
        return _Pruned(self._converter(model, STRUCTURED), note)

    def _recover(self, model: ModelLike) -> tuple[int, bool]:
        """Fine-tune the model. Return the steps, and whether it is then within the tolerance."""
        keras_private.compile_like(model, self.model)
        steps = self._fine_tuning(model).run(lambda _: self._heartbeat())
        return steps, self._is_good(in_tensorflow("tf_function", model, self.examples))

    def _is_good(self, predict: Predict) -> bool:
        return is_within(self.evaluator.fields(predict).get("drop"), self.settings.tolerance)
