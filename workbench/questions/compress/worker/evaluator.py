"""How good a variant's predictions are: by the user's metric, and by their agreement with the original's."""

import math
import re
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from scipy.special import stdtrit

from workbench.compat.interfaces import ModelLike
from workbench.config.values import suggestion
from workbench.errors import WorkloadError
from workbench.questions.compress.worker.examples import Arrays, Examples, Piece
from workbench.results.metrics import less_is_better

Predict = Callable[[Arrays], Arrays]
_CHUNK = 64  # rows in one call
_CLOSE = 0.1  # a continuous output agrees within this share of its standard deviation


def predictions(predict: Predict, pieces: list[Piece]) -> list[Arrays]:
    def predict_piece(piece: Piece) -> Arrays:
        starts = range(0, len(piece), _CHUNK)
        chunks = [predict([array[row : row + _CHUNK] for array in piece.inputs]) for row in starts]
        joined = [np.concatenate(parts) for parts in zip(*chunks, strict=True)]
        return [array.astype("float32") if array.dtype.kind in "fV" else array for array in joined]

    return list(map(predict_piece, pieces))


def distance(outputs: list[Arrays], reference: list[Arrays]) -> float:
    """The mean squared difference, each output in units of its own spread."""
    total = 0.0
    for new, old in zip(_by_output(outputs), _by_output(reference), strict=True):
        total += (
            float(np.mean((new - old) ** 2) / (np.var(old) or 1)) if old.dtype.kind == "f" else 0.0
        )
    return total if math.isfinite(total) else math.inf


def _by_output(outputs: list[Arrays]) -> list[Any]:
    """Join the pieces into one array for each output of the model, with a row for every prediction."""
    joined = []
    for arrays in zip(*outputs, strict=True):
        parts = [array.reshape(-1, array.shape[-1] if array.ndim > 1 else 1) for array in arrays]
        same_width = len({part.shape[1] for part in parts}) == 1
        joined.append(
            np.concatenate(parts if same_width else [part.reshape(-1, 1) for part in parts])
        )
    return joined


class Evaluator:
    def __init__(self, model: ModelLike, examples: Examples, metric: str | None) -> None:
        """`metric` is a name; by default the first of the compiled ones, or else the loss."""
        self._model, self._examples = model, examples
        self._structure = model(
            tf.nest.map_structure(tf.constant, examples.packed(examples.batch(1))), training=False
        )
        self.metric: str | None = None
        self.less_is_better = False
        self._original: Any = None
        has_labels = examples.judged[0].labels is not None
        if examples.is_validation and has_labels and (names := self._names()):
            self.metric = metric or names[0]
            if self.metric not in names:
                raise WorkloadError(
                    f"The model has no metric {metric!r}.{suggestion(self.metric, names)} It has:"
                    f" {', '.join(names)}."
                )
            self._original = self._values(examples.reference)
            by_name = less_is_better(self.metric)
            self.less_is_better = (
                self._by_chance()[0] > self._original[0] if by_name is None else by_name
            )

    def _names(self) -> list[str]:
        self._model.reset_metrics()
        found = self._model.compute_metrics(
            *self._arguments(self._examples.judged[0], self._examples.reference[0])
        )
        # The model's own trackers are filled by its train_step, and not by predictions.
        own = {metric.name for metric in self._model.metrics}
        return [name for name in found if name not in own] + (
            [] if self._model.loss is None else ["loss"]
        )

    def _arguments(self, piece: Piece, outputs: Arrays) -> list[Any]:
        predicted = tf.nest.pack_sequence_as(self._structure, outputs)
        given = [self._examples.packed(piece.inputs), piece.labels, predicted, piece.weights]
        return list(
            tf.nest.map_structure(
                lambda array: None if array is None else tf.constant(array), given
            )
        )

    def _values(self, outputs: list[Arrays]) -> Any:
        """The metric on all pieces, and then on all but one, for each: the jackknife, which any metric allows."""
        model, states = self._model, []
        for piece, output in zip(self._examples.judged, outputs, strict=True):
            if self.metric == "loss":
                loss = float(model.compute_loss(*self._arguments(piece, output)))
                states.append([np.float64(loss * len(piece)), np.float64(len(piece))])
            else:
                model.reset_metrics()
                model.compute_metrics(*self._arguments(piece, output))
                states.append([variable.numpy() for variable in model.metrics_variables])
        totals = [sum(parts) for parts in zip(*states, strict=True)]
        all_but_one = [
            [total - part for total, part in zip(totals, state, strict=True)] for state in states
        ]
        return np.array(
            [
                self._result(state)
                for state in ([totals, *all_but_one] if len(states) > 2 else [totals])
            ]
        )

    def _result(self, state: list[Any]) -> float:
        if self.metric == "loss":
            return float(state[0] / state[1])
        for variable, value in zip(self._model.metrics_variables, state, strict=True):
            variable.assign(value)
        return float(np.mean(self._model.get_metrics_result()[self.metric]))

    def _by_chance(self) -> Any:
        """The metric's values when each example gets another example's prediction."""
        return self._values(
            [[np.roll(array, 1, 0) for array in outputs] for outputs in self._examples.reference]
        )

    def beats_chance(self) -> bool | None:
        if self.metric is None:
            return None
        gain, interval = _estimate(
            (self._original - self._by_chance()) * (-1 if self.less_is_better else 1)
        )
        return bool(interval and gain > 2 * (gain - interval[0]))

    def fields(self, predict: Predict) -> dict[str, Any]:
        """The fields of a Variant that say how good these predictions are."""
        outputs = predictions(predict, self._examples.judged)
        agreement = self._agreement(outputs)
        if self.metric is None:
            return {"agreement": agreement, "drop": 1 - agreement}
        values = self._values(outputs)
        if not np.isfinite([*values, *self._original]).all():
            return {"agreement": agreement, "notes": [f"Its {self.metric} is not finite."]}
        original = self._original
        drops = (
            (values - original) / (abs(original[0]) or 1)
            if self.less_is_better
            else original - values
        )
        names = ("metric", "metric_interval", "drop", "drop_interval")
        return {
            "agreement": agreement,
            **dict(zip(names, (*_estimate(values), *_estimate(drops)), strict=True)),
        }

    def _agreement(self, outputs: list[Arrays]) -> float:
        losses = keras.tree.flatten(self._model.loss)
        loss = " ".join(
            str(getattr(part, "name", getattr(part, "__name__", part))) for part in losses
        )
        pairs = zip(_by_output(outputs), _by_output(self._examples.reference), strict=True)
        return float(np.mean([np.mean(_agree(new, old, loss.lower())) for new, old in pairs]))


def _agree(new: Any, old: Any, loss: str) -> Any:
    """For each prediction: the same class, the same side of the threshold, or a value close by."""
    if old.dtype.kind != "f":
        return (new == old).all(-1)
    are_probabilities = bool(old.min() >= 0 and old.max() <= 1)
    if old.shape[-1] > 1 and (
        "categorical" in loss or (are_probabilities and np.allclose(old.sum(-1), 1, atol=0.02))
    ):
        return (new.argmax(-1) == old.argmax(-1)) & np.isfinite(new).all(-1)
    if re.search("binary|bce|hinge", loss):
        threshold = 0.5 if are_probabilities else 0.0
        return (new > threshold) == (old > threshold)
    return np.abs(new - old) <= _CLOSE * (old.std() or 1e-6)


def _estimate(values: Any) -> tuple[float, tuple[float, float] | None]:
    whole, all_but_one = float(values[0]), values[1:]
    if not len(all_but_one):
        return whole, None
    margin = float(
        stdtrit(len(all_but_one) - 1, 0.975) * np.sqrt((len(all_but_one) - 1) * np.var(all_but_one))
    )
    return whole, (whole - margin, whole + margin)
