"""Build the variants of a model."""

import dataclasses
import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras

from workbench.capture.describe import optimizers_of, parameters_of
from workbench.capture.generators import GeneratorCall
from workbench.capture.stages import Stage
from workbench.capture.state import listed, non_finite_weights
from workbench.compat import keras_private
from workbench.compat.interfaces import ModelLike
from workbench.errors import WorkloadError
from workbench.protocol.job import Job
from workbench.questions.compress.calls import (
    BuildVariants,
    CompressPlan,
    Prepared,
    PrepareExamples,
    VariantBuilt,
    VariantStarted,
)
from workbench.questions.compress.options import STRUCTURED
from workbench.questions.compress.record import (
    KERAS,
    ONE_AT_A_TIME,
    SAVED_MODEL,
    TFLITE,
    UNTRAINED,
    is_within,
)
from workbench.questions.compress.worker import exporting, structured
from workbench.questions.compress.worker.evaluator import Evaluator, predictions
from workbench.questions.compress.worker.examples import Examples, read_pieces
from workbench.questions.compress.worker.litert import BLOCK, Converter
from workbench.questions.compress.worker.pruning import FineTuning, Masks
from workbench.questions.compress.worker.runtimes import in_litert, in_tensorflow
from workbench.questions.compress.worker.sensitivity import BitWidthSearch
from workbench.questions.compress.worker.setup import same_setup
from workbench.results.plurals import counted
from workbench.worker import explain
from workbench.worker.feed import for_fit
from workbench.worker.validation import validation_of

_JUDGED, _CALIBRATED = 10_000, 300  # examples at most
_REMOVED_UNITS, _FURTHER_UNITS = 0.5, 0.3
_BITS = {"float16": 16, "int8": 8, "int4": 4}
BuildJob = Job[VariantStarted | VariantBuilt | None]
MadeVariant = tuple[dict[str, Any], dict[str, Path]]  # the fields of a Variant, and its files


@PrepareExamples.handler
def prepare_examples(job: Job[Prepared], call: PrepareExamples) -> Prepared:
    setup, plan = same_setup(job), call.plan
    validation, model = validation_of(job.workload, setup.arguments), setup.model
    if type(model).call is keras.Model.call:
        raise WorkloadError(
            "The model has no `call`, so it cannot predict. Compile the part that does, and hand"
            " that over."
        )
    if spoilt := non_finite_weights(model):
        raise WorkloadError(
            f"The model has weights that are not finite: {listed(spoilt)}. Load or train it anew;"
            " debug on the untrained model finds the cause."
        )
    setup.apply()
    # Keep the shuffle of real training: without it, data that is sorted by class would calibrate on
    # one class.
    batches = keras_private.batches(for_fit(setup.arguments))
    structure, training = read_pieces(batches, _CALIBRATED if validation else _JUDGED // 5)
    judged = read_pieces(_batches(validation), _JUDGED)[1] if validation else training
    training = training[: max(1, math.ceil(len(training) * _CALIBRATED / sum(map(len, training))))]
    examples = Examples(structure, judged, training, bool(validation), [], [])
    predict = in_tensorflow("tf_function", model, examples)
    examples.reference, examples.training_reference = (
        predictions(predict, judged),
        predictions(predict, training),
    )
    examples.store(plan.folder)
    evaluator, warnings = Evaluator(model, examples, plan.metric), []
    never_stepped = not any(
        int(optimizer.iterations.numpy()) for optimizer in optimizers_of(model).values()
    )
    beats_chance = evaluator.beats_chance()
    if untrained := never_stepped if beats_chance is None else not beats_chance:
        at_chance = f"its {evaluator.metric} is no better than by chance"
        how = "its optimizer has taken no step" if never_stepped else at_chance
        warnings.append(f"{UNTRAINED}: {how}. Train it first, with bench.fit() or your own fit.")
    if reason := job.workload.left_behind.get("validation"):
        warnings.append(f"Your validation data could not be used. {reason}")
    return Prepared(
        evaluator.metric, evaluator.less_is_better, sum(map(len, judged)), untrained, warnings
    )


def _batches(validation: dict[str, Any]) -> Any:
    x = validation["x"]
    arguments = {"x": x.start()} if isinstance(x, GeneratorCall) else for_fit(validation)
    # Arrays may be sorted, so a part of them is drawn at random.
    return keras_private.batches(arguments | {"shuffle": not isinstance(x, Stage | GeneratorCall)})


@BuildVariants.handler
def build_variants(job: BuildJob, call: BuildVariants) -> None:
    maker = _Maker(job, call.plan)
    for name in call.names:
        job.send(VariantStarted(name))
        maker.notes.clear()
        try:
            if outcome := maker.make(name):
                fields, files = outcome
                fields["notes"] = [*fields.get("notes", []), *maker.notes]
                sized = exporting.sizes(next(iter(files.values())))
                inputs = {"inputs": maker.examples.names, "input_types": maker.examples.types}
                job.send(VariantBuilt(name, {"status": "ok", **inputs, **sized, **fields}, files))
        except Exception as error:  # noqa: BLE001 - the other variants are still built
            failure = explain.out_of_memory(error) or explain.outside_training(
                error, "Choose another variant."
            )
            job.send(VariantBuilt(name, failure.fields(), {}))


@dataclasses.dataclass
class _Pruned:
    name: str
    converter: Converter
    fields: dict[str, Any]


class _Maker:
    def __init__(self, job: BuildJob, plan: CompressPlan) -> None:
        self.job, self.plan, self.examples = job, plan, Examples.open(plan.folder)
        self.setup = same_setup(job).apply()
        self.model = self.setup.model
        self.evaluator = Evaluator(self.model, self.examples, plan.metric)
        self.converter = self._converter(self.model, "whole")
        self.bit_widths = BitWidthSearch(self.converter, self.examples, self._heartbeat)
        self.drops: dict[str, float] = {}
        self.notes: list[str] = []  # for the variant that is being made
        self.pruned: _Pruned | None = None
        self.masks: tuple[Masks, FineTuning] | None = None

    def _converter(self, model: ModelLike, name: str) -> Converter:
        return Converter(model, self.examples, self.job.folder / name)

    def _heartbeat(self) -> None:
        self.job.send(VariantStarted(None))

    def make(self, name: str) -> MadeVariant | None:
        """None for a mixed variant that is not needed."""
        if name.startswith("pruned_"):
            return self._pruned(name)
        if name.endswith("_mixed"):
            return self._mixed(name, 4 if "int4" in name else 8)
        if name == "litert_int4":
            converted, in_blocks = self.bit_widths.int4
            scales = f"each block of {BLOCK} in dense layers" if in_blocks else "each channel"
            return self._in_litert(
                name, self.converter, converted, [f"The weights have a scale for {scales}."]
            )
        if name.startswith("litert_"):
            convert: Callable[[], bytes] = getattr(self.converter, name.removeprefix("litert_"))
            return self._in_litert(name, self.converter, convert())
        fields = {"runtime": name, **self._described(self.model)}
        return fields, self._own_files(self.model, "whole", keras_first=name.startswith("keras"))

    def _described(self, model: ModelLike) -> dict[str, Any]:
        return {
            "parameters": parameters_of(model),
            "custom_objects": exporting.custom_objects(model),
        }

    def _own_files(self, model: ModelLike, name: str, keras_first: bool) -> dict[str, Path]:
        whole, saved = (self.plan.folder / f"{name}{ending}" for ending in (KERAS, SAVED_MODEL))
        if keras_first and not whole.exists() and (reason := exporting.write_keras(model, whole)):
            whole.unlink(missing_ok=True)
            self.notes.append(f"Its file is a SavedModel, since Keras cannot save it: {reason}")
        elif keras_first:
            return {KERAS: whole}
        return {
            SAVED_MODEL: (
                saved
                if saved.exists()
                else exporting.write_saved_model(model, self.examples, saved)
            )
        }

    def _in_litert(
        self, name: str, converter: Converter, converted: bytes, notes: list[str] | None = None
    ) -> MadeVariant:
        named = re.search(r"int8|int4|float16", name)
        if named and _BITS[named[0]] not in converter.widths(converted):
            raise WorkloadError(
                f"LiteRT can store no layer of this model in {named[0]}. Choose another variant."
            )
        (path := self.plan.folder / f"{name}{TFLITE}").write_bytes(converted)
        fields, bits = (
            self.evaluator.fields(in_litert(converted, self.examples.names)),
            converter.bits(converted),
        )
        self.drops[name] = fields.get("drop", math.inf)
        one_at_a_time = not converter.takes_batches
        notes = [
            *fields.get("notes", []),
            *(notes or []),
            *([ONE_AT_A_TIME] if one_at_a_time else []),
        ]
        floats = [layer for layer, width in bits.items() if width > 8] if "int" in name else []
        fields |= {
            "bits": bits,
            "float_layers": floats,
            "notes": notes,
            "one_at_a_time": one_at_a_time,
        }
        return fields | self._described(converter.model), {TFLITE: path}

    def _mixed(self, name: str, narrow: int) -> MadeVariant | None:
        plain = ["litert_int4"] if narrow == 4 else ["litert_int8_dynamic", "litert_int8_full"]
        least_drop = min((self.drops[other] for other in plain if other in self.drops), default=0)
        if is_within(least_drop, self.plan.tolerance):
            return None
        if not (found := self.bit_widths.mixed(narrow, self._is_good)):
            raise WorkloadError(
                f"No layer can stay at {narrow} bits within the tolerance. Take a wider variant."
            )
        wider = ", ".join(layer.name for layer in found[1])
        note = (
            f"The most sensitive layers are kept in {'INT8' if narrow == 4 else 'float'}: {wider}."
        )
        return self._in_litert(name, self.converter, found[0], [note])

    def _pruned(self, name: str) -> MadeVariant:
        plain = name.removesuffix("_int8")
        if not (self.pruned and self.pruned.name == plain):
            model, fields = (
                self._narrowed()
                if plain == STRUCTURED
                else self._sparse(self.plan.sparsities[plain])
            )
            self.pruned = _Pruned(plain, self._converter(model, plain), fields)
        converter, of_pruning = self.pruned.converter, self.pruned.fields
        if name != plain:
            fields, files = self._in_litert(
                name, converter, converter.int8_dynamic(), of_pruning["notes"]
            )
            return of_pruning | fields, files
        own = self._own_files(converter.model, name, keras_first=True)
        try:
            fields, files = self._in_litert(
                name, converter, converter.float32(), of_pruning["notes"]
            )
            return of_pruning | fields, files | own
        except WorkloadError as error:
            judged = self.evaluator.fields(
                in_tensorflow("tf_function", converter.model, self.examples)
            )
            fields = (
                of_pruning | judged | self._described(converter.model) | {"runtime": "tf_function"}
            )
            self.notes.append(f"It runs in TensorFlow, since it does not convert. {error}")
            return fields, self._own_files(converter.model, name, keras_first=False) | own

    def _fine_tuning(self, model: ModelLike) -> FineTuning:
        return FineTuning(model, lambda: for_fit(self.setup.arguments), self.plan.fine_tune_steps)

    def _sparse(self, sparsity: float) -> tuple[Any, dict[str, Any]]:
        """Prune the model further, from the previous variant's sparsity, which is lower."""
        masks, tuning = self.masks = self.masks or (
            Masks(self.model),
            self._fine_tuning(self.model),
        )
        start = min(masks.sparsity, sparsity)

        def on_stage(done: float) -> None:
            self._heartbeat()
            masks.follow_schedule(start, sparsity, done)

        with masks.enforced():
            tuning.run(on_stage)
        return self.model, {
            "sparsity": masks.sparsity,
            "notes": [f"Fine-tuned for {counted(tuning.steps, 'step')}."],
        }

    def _narrowed(self) -> tuple[Any, dict[str, Any]]:
        own_step = type(self.model).train_step is not keras.Model.train_step
        if own_step or not (model := structured.narrowed(self.model, _REMOVED_UNITS)):
            raise WorkloadError(
                f"No unit of `{self.model.name}` can be removed. That takes a Sequential or"
                " functional model with Keras's train_step, in which a Dense or convolutional"
                " layer feeds another."
            )
        steps = self._recover(model)
        if self._is_good(model) and (smaller := structured.narrowed(model, _FURTHER_UNITS)):
            further = self._recover(smaller)
            model, steps = (smaller, steps + further) if self._is_good(smaller) else (model, steps)
        left = f"{parameters_of(model):,} of {parameters_of(self.model):,} parameters are left"
        return model, {"notes": [f"{left}, fine-tuned for {counted(steps, 'step')}."]}

    def _recover(self, model: ModelLike) -> int:
        keras_private.compile_like(model, self.model)
        (tuning := self._fine_tuning(model)).run(lambda _: self._heartbeat())
        return tuning.steps

    def _is_good(self, model: bytes) -> bool:
        """Whether a Keras model, or the bytes of a LiteRT file, is within the tolerance."""
        if isinstance(model, bytes):
            predict = in_litert(model, self.examples.names)
        else:
            predict = in_tensorflow("tf_function", model, self.examples)
        return is_within(self.evaluator.fields(predict).get("drop"), self.plan.tolerance)
