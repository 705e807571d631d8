"""Show that the validation's loss and metrics do not depend on how its examples are batched."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from workbench.capture import effects
from workbench.capture.callbacks import STEP_METHODS
from workbench.capture.describe import capabilities_of
from workbench.capture.loops.batches import rows_in
from workbench.compat.interfaces import ModelLike
from workbench.compat.keras_private import compile_arguments
from workbench.compat.libraries import overrides
from workbench.worker.rewrites import proof
from workbench.worker.rewrites.proof import NamedArrays, rows_of

DEPENDS_ON_BATCH = "a result depends on the batch: on the same examples,"
# Where a batch is cut. The parts are unequal, as a last batch is, so a mean of their means differs.
_CUTS = (0, 0.03, 0.1, 0.2, 0.35, 0.6, 1)


def logs_on(model: ModelLike, batches: Sequence[Any]) -> NamedArrays:
    """Evaluate the model on these batches, and return the loss and the metrics."""
    model.reset_metrics()
    for batch in batches:
        logs = model.test_step(batch)
    return {f"the {name}": np.asarray(value) for name, value in logs.items()}


def require_same_on_other_predictions(model: ModelLike, batch: Any, real_logs: NamedArrays) -> None:
    """Raise Unproven if a custom metric or loss depends on the batch for some predictions.

    The model's real ones may not show it: if it never predicts a rare class, F1 is 0 for batches
    of any size.
    """
    if not _has_custom_metric_or_loss(model):
        return
    ends = sorted({round(share * rows_in(batch)) for share in _CUTS})
    parts = [slice(start, end) for start, end in itertools.pairwise(ends)]
    with proof.failing_as("the validation fails on batches of other sizes"):
        if not overrides(model, "test_step"):  # a custom one may call the model on anything
            _predict_at_random(model, batch, parts)
        whole = logs_on(model, [batch])
        in_parts = logs_on(model, [rows_of(batch, rows) for rows in parts])
    proof.require_same([in_parts], [whole], model, DEPENDS_ON_BATCH)
    for name, value in whole.items():
        if not np.any(value) and not np.any(real_logs.get(name)):
            raise proof.Unproven(
                f"{name} was 0 on all examples that were tried, so it may yet depend on the batch"
            )


def _has_custom_metric_or_loss(model: ModelLike) -> bool:
    if not capabilities_of(model).shows_compile_arguments:
        return True
    if any(overrides(model, name) for name in ("test_step", "compute_loss", "compute_metrics")):
        return True
    reach = effects.reach_of([model.loss, compile_arguments(model)], *STEP_METHODS, "fn", "_fn")
    return bool(reach.functions)


def _predict_at_random(model: ModelLike, batch: Any, parts: list[slice]) -> None:
    """Have this copy give random predictions: for the whole batch, then for each of its parts."""
    noise = np.random.default_rng(0)
    outputs = model(proof.inputs_of(batch), training=False)
    predictions = tf.nest.map_structure(lambda output: _random_like(output, noise), outputs)
    answers = (rows_of(predictions, rows) for rows in [slice(None), *parts])
    vars(model)["call"] = lambda *_, **__: next(answers)


def _random_like(output: Any, noise: np.random.Generator) -> Any:
    """Return random values in the output's range, on both sides of any usual threshold."""
    if not (isinstance(output, tf.Tensor) and output.dtype.is_floating):
        return output
    real = np.asarray(output, "float64")
    values = noise.normal(0, 3, real.shape)
    if real.min() >= 0 and real.max() <= 1:
        has_classes = real.ndim > 1 and real.shape[-1] > 1
        is_softmax = has_classes and np.allclose(real.sum(-1), 1, atol=0.02)
        values = tf.nn.softmax(values) if is_softmax else tf.sigmoid(values)
    elif real.min() >= 0:
        values = np.abs(values)
    return tf.cast(values, output.dtype)
