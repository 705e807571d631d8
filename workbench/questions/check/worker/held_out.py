"""The data that `check` evaluates on: the user's validation data, or else a part held out of the training data."""

import keras
import numpy as np
import tensorflow as tf

from workbench.capture.building import source, then
from workbench.capture.describe import training_rows
from workbench.capture.generators import GeneratorCall
from workbench.capture.stages import Stage, linked
from workbench.capture.workload import Workload
from workbench.compat import keras_private
from workbench.questions.check.record import HELD_OUT_DATA, VALIDATION_DATA, Basis
from workbench.worker.feed import batch_size_of, for_fit
from workbench.worker.pipeline import samples
from workbench.worker.validation import Arguments, chosen_rows, validation_of

_ONE_IN = 10
_MIXING = frozenset({"shuffle", "repeat", "batch", "group_by_window", "window"})


def split(workload: Workload, training: Arguments) -> tuple[Arguments, Arguments, Basis]:
    """The arguments for training, the arguments for evaluation, and where the latter's data comes from."""
    if validation := validation_of(workload, training):
        return training, validation, VALIDATION_DATA
    x = training["x"]
    if isinstance(x, keras.utils.PyDataset | GeneratorCall):
        x = source(keras_private.batches(for_fit({"x": x})), "opaque")
    if isinstance(x, Stage):
        kept, held = _split_pipeline(x)
        return {**training, "x": kept, "shuffle": False}, {"x": held}, HELD_OUT_DATA

    rows, size = training_rows(training), {"batch_size": batch_size_of(training)}
    held_rows = np.arange(rows) % _ONE_IN == 0
    kept_arrays = chosen_rows(training, np.flatnonzero(~held_rows))
    return (
        training | kept_arrays | size,
        chosen_rows(training, np.flatnonzero(held_rows)) | size,
        HELD_OUT_DATA,
    )


def _split_pipeline(pipeline: Stage) -> tuple[Stage, Stage]:
    """Every tenth element is held out before any shuffle, so that no epoch trains on it."""
    chain = [stage for stage in pipeline.chain() if stage.kind != "assert_cardinality"]
    head, rest = chain[:1], chain[1:]
    while rest:
        if rest[0].kind in _MIXING and samples.pace(linked(head), 1, _ONE_IN).elements >= _ONE_IN:
            break
        # Split after this stage: it mixes nothing, or has too few elements, such as file names.
        stage = rest.pop(0)
        head += [] if stage.kind == "shuffle" else [stage]

    def part(held: bool) -> Stage:
        numbered = then(linked(head), "enumerate")
        chosen = then(
            numbered, "filter", predicate=lambda index, _: tf.equal(index % _ONE_IN == 0, held)
        )
        return Stage(
            "held_out",
            lambda input_dataset: input_dataset.map(lambda _, e: e),
            {"input_dataset": chosen},
        )

    # Keep a short last batch: it could be all the held-out data there is.
    once = [
        s.changed(drop_remainder=False) if s.kind == "batch" else s
        for s in rest
        if s.kind != "repeat"
    ]
    return linked([part(False), *rest]), linked(
        [part(True), *(s for s in once if s.kind != "skip")]
    )
