"""Read the examples that judge the variants, and check that the model is worth compressing."""

import math
from typing import Any

import keras

from workbench.capture.describe import optimizers_of
from workbench.capture.generators import GeneratorCall
from workbench.capture.stages import Stage
from workbench.capture.state import listed, non_finite_weights
from workbench.compat import keras_private
from workbench.compat.interfaces import ModelLike
from workbench.errors import WorkloadError
from workbench.protocol.job import Job
from workbench.questions.compress.calls import Prepared, PrepareExamples
from workbench.questions.compress.record import UNTRAINED
from workbench.questions.compress.worker.evaluator import Evaluator, predictions
from workbench.questions.compress.worker.examples import Examples, read_pieces
from workbench.questions.compress.worker.runtimes import in_tensorflow
from workbench.questions.compress.worker.setup import same_setup
from workbench.worker.feed import for_fit, for_one_pass
from workbench.worker.validation import validation_of

_MOST_JUDGED = 10_000  # examples
_MOST_CALIBRATED = 300


@PrepareExamples.handler
def prepare_examples(job: Job[Prepared], call: PrepareExamples) -> Prepared:
    setup = same_setup(job)
    model = setup.model
    validation = validation_of(job.workload, setup.arguments)
    if type(model).call is keras.Model.call:
        raise WorkloadError(
            "The model has no `call`, so it cannot predict. Compile the part that does, and hand"
            " that over."
        )
    if not_finite := non_finite_weights(model):
        raise WorkloadError(
            f"The model has weights that are not finite: {listed(not_finite)}. Load or train it"
            " anew; debug on the untrained model finds the cause."
        )
    examples = _read_examples(model, setup.apply().arguments, validation)
    examples.store(call.folder, call.settings.batch_size)

    evaluator = Evaluator(model, examples, call.settings.metric)
    has_stepped = any(optimizer.iterations.numpy() for optimizer in optimizers_of(model).values())
    is_trained = evaluator.beats_chance() if evaluator.metric else has_stepped
    warnings = []
    if not is_trained:
        how = "its optimizer has taken no step"
        if has_stepped:
            how = f"its {evaluator.metric} is no better than by chance"
        warnings.append(f"{UNTRAINED}: {how}. Train it first, with bench.fit() or your own fit.")
    if reason := job.workload.left_behind.get("validation"):
        warnings.append(f"Your validation data could not be used. {reason}")
    count = sum(map(len, examples.judged))
    return Prepared(evaluator.metric, evaluator.less_is_better, count, not is_trained, warnings)


def _read_examples(
    model: ModelLike, arguments: dict[str, Any], validation: dict[str, Any] | None
) -> Examples:
    # Keep the shuffle of real training: without it, data that is sorted by class would calibrate on
    # one class.
    batches = keras_private.batches(for_fit(arguments))
    structure, training = read_pieces(
        batches, _MOST_CALIBRATED if validation else _MOST_JUDGED // 5
    )
    judged = training
    if validation:
        _, judged = read_pieces(_batches(validation), _MOST_JUDGED)
    pieces = math.ceil(len(training) * _MOST_CALIBRATED / sum(map(len, training)))
    examples = Examples(structure, judged, training[:pieces], bool(validation), [], [])
    predict = in_tensorflow("tf_function", model, examples)
    examples.reference = predictions(predict, examples.judged)
    examples.training_reference = predictions(predict, examples.training)
    return examples


def _batches(validation: dict[str, Any]) -> Any:
    # Arrays may be sorted, so a part of them is drawn at random.
    shuffle = not isinstance(validation["x"], Stage | GeneratorCall)
    return keras_private.batches(for_one_pass(validation) | {"shuffle": shuffle})
