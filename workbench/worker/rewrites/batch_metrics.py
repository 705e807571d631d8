"""Whether the validation's loss and metrics depend on how its examples are cut into batches."""

import itertools
from collections.abc import Sequence
from typing import Any
from unittest import mock

import keras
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

DEPENDS = "a result depends on the batch: on the same examples,"
# Unequal, as a last batch is: a mean of the batches' means then differs.
_CUTS = (0, 0.03, 0.1, 0.2, 0.35, 0.6, 1)
_OWN_STEPS = ("test_step", "compute_loss", "compute_metrics")


def rows_of(batch: Any, rows: slice) -> Any:
    return tf.nest.map_structure(lambda part: part[rows], batch)


def logs_on(model: ModelLike, batches: Sequence[Any]) -> proof.NamedArrays:
    model.reset_metrics()
    for batch in batches:
        logs = model.test_step(batch)
    return {f"the {name}": np.asarray(value) for name, value in logs.items()}


def require_same_on_other_predictions(
    model: ModelLike, batch: Any, on_its_own: proof.NamedArrays
) -> None:
    """Raise Unproven unless the user's own metrics and losses can be cut anywhere, whatever the model predicts.

    An untrained model may never predict a rare class, and F1 is then 0 for batches of any size.
    """
    if not _has_own_measures(model):
        return
    count = rows_in(batch)
    parts = [
        slice(*ends)
        for ends in itertools.pairwise(sorted({round(share * count) for share in _CUTS}))
    ]
    with proof.failing_as("the validation fails on batches of other sizes"):
        if overrides(model, "test_step"):  # which may call the model on anything
            whole, in_parts = (
                logs_on(model, [batch]),
                logs_on(model, [rows_of(batch, rows) for rows in parts]),
            )
        else:
            predictions = _made_up(
                model(keras.utils.unpack_x_y_sample_weight(batch)[0], training=False)
            )
            whole, in_parts = (
                _logs_given(model, batch, predictions, cut) for cut in ([slice(count)], parts)
            )
    proof.require_same([in_parts], [whole], model, DEPENDS)
    for name, value in whole.items():
        if not np.any(value) and not np.any(on_its_own.get(name)):
            raise proof.Unproven(
                f"{name} was 0 on all examples that were tried, so it may yet depend on the batch"
            )


def _has_own_measures(model: ModelLike) -> bool:
    if not capabilities_of(model).shows_compile_arguments:
        return True
    if any(overrides(model, method) for method in _OWN_STEPS):
        return True
    return bool(
        effects.reach_of(
            [model.loss, compile_arguments(model)], *STEP_METHODS, "fn", "_fn"
        ).functions
    )


def _made_up(outputs: Any) -> Any:
    """Return random outputs of the same kind, on both sides of any usual threshold."""
    noise = np.random.default_rng(0)

    def like(output: Any) -> Any:
        if not (isinstance(output, tf.Tensor) and output.dtype.is_floating):
            return output
        own = np.asarray(output, "float64")
        values = noise.normal(0, 3, own.shape)
        are_probabilities = own.min() >= 0 and own.max() <= 1
        if (
            are_probabilities
            and own.ndim > 1
            and own.shape[-1] > 1
            and np.allclose(own.sum(-1), 1, atol=0.02)
        ):
            values = tf.nn.softmax(values)
        elif are_probabilities:
            values = tf.sigmoid(values)
        elif own.min() >= 0:
            values = np.abs(values)
        return tf.cast(values, output.dtype)

    return tf.nest.map_structure(like, outputs)


def _logs_given(
    model: ModelLike, batch: Any, predictions: Any, parts: list[slice]
) -> proof.NamedArrays:
    """Return the logs over these parts of a batch, were the model to give these predictions."""
    waiting = (rows_of(predictions, rows) for rows in parts)
    with mock.patch.dict(vars(model), call=lambda *_, **__: next(waiting)):
        return logs_on(model, [rows_of(batch, rows) for rows in parts])
