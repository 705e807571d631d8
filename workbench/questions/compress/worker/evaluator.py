"""How good a variant's predictions are, by the user's metric and by agreement with the original."""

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


def in_chunks(predict: Predict, inputs: Arrays, rows: int) -> Arrays:
    """Predict so many rows at a time, and join the outputs."""
    starts = range(0, len(inputs[0]), rows)
    chunks = [predict([array[start : start + rows] for array in inputs]) for start in starts]
    return [np.concatenate(parts) for parts in zip(*chunks, strict=True)]


def predictions(predict: Predict, pieces: list[Piece]) -> list[Arrays]:
    def in_float32(array: Any) -> Any:
        return array.astype("float32") if array.dtype.kind in "fV" else array

    return [list(map(in_float32, in_chunks(predict, piece.inputs, _CHUNK))) for piece in pieces]


def distance(outputs: list[Arrays], reference: list[Arrays]) -> float:
    """Return the mean squared difference, each output in units of its own spread."""
    total = sum(
        float(np.mean((new - old) ** 2) / (np.var(old) or 1))
        for new, old in zip(_by_output(outputs), _by_output(reference), strict=True)
        if old.dtype.kind == "f"
    )
    return total if math.isfinite(total) else math.inf


def _by_output(outputs: list[Arrays]) -> list[Any]:
    """Join the pieces into one array for each of the model's outputs, a row for each prediction."""
    joined = []
    for arrays in zip(*outputs, strict=True):
        widths = {array.shape[-1] if array.ndim > 1 else 1 for array in arrays}
        width = widths.pop() if len(widths) == 1 else 1
        joined.append(np.concatenate([array.reshape(-1, width) for array in arrays]))
    return joined


class Evaluator:
    def __init__(self, model: ModelLike, examples: Examples, metric: str | None) -> None:
        """`metric` is a name. It defaults to the first of the compiled ones, or else the loss."""
        self._model = model
        self._examples = examples
        one_example = _as_tensors(examples.packed(examples.batch(1)))
        self._structure = model(one_example, training=False)
        self.metric: str | None = None
        self.less_is_better = False
        has_labels = examples.is_validation and examples.judged[0].labels is not None
        names = self._metric_names() if has_labels else []
        if not names:
            return
        self.metric = metric or names[0]
        if self.metric not in names:
            raise WorkloadError(
                f"The model has no metric {metric!r}.{suggestion(self.metric, names)} It has:"
                f" {', '.join(names)}."
            )
        self._original = self._jackknife(examples.reference)
        by_name = less_is_better(self.metric)
        if by_name is None:
            self.less_is_better = self._by_chance()[0] > self._original[0]
        else:
            self.less_is_better = by_name

    def _metric_names(self) -> list[str]:
        self._model.reset_metrics()
        arguments = self._arguments(self._examples.judged[0], self._examples.reference[0])
        found = self._model.compute_metrics(*arguments)
        # The model's own trackers are filled by its train_step, and not by predictions.
        own = {metric.name for metric in self._model.metrics}
        names = [name for name in found if name not in own]
        if self._model.loss is not None:
            names.append("loss")
        return names

    def _arguments(self, piece: Piece, outputs: Arrays) -> Any:
        """Return the arguments of `compute_loss` and `compute_metrics`."""
        inputs = self._examples.packed(piece.inputs)
        predicted = tf.nest.pack_sequence_as(self._structure, outputs)
        return _as_tensors([inputs, piece.labels, predicted, piece.weights])

    def _jackknife(self, outputs: list[Arrays]) -> Any:
        """Return the metric on all pieces, and then without each in turn. Any metric allows it."""
        pairs = zip(self._examples.judged, outputs, strict=True)
        states = [self._state(piece, output) for piece, output in pairs]
        totals = [sum(parts) for parts in zip(*states, strict=True)]
        values = [self._result(totals)]
        if len(states) > 2:
            values += [self._result(list(map(np.subtract, totals, state))) for state in states]
        return np.array(values)

    def _state(self, piece: Piece, outputs: Arrays) -> list[Any]:
        """Return the sums from which the metric follows, for one piece."""
        arguments = self._arguments(piece, outputs)
        if self.metric == "loss":
            return [float(self._model.compute_loss(*arguments)) * len(piece), len(piece)]
        self._model.reset_metrics()
        self._model.compute_metrics(*arguments)
        return [variable.numpy() for variable in self._model.metrics_variables]

    def _result(self, state: list[Any]) -> float:
        if self.metric == "loss":
            return float(state[0] / state[1])
        for variable, value in zip(self._model.metrics_variables, state, strict=True):
            variable.assign(value)
        return float(np.mean(self._model.get_metrics_result()[self.metric]))

    def _by_chance(self) -> Any:
        """Return the metric's values when each example gets another example's prediction."""
        reference = self._examples.reference
        return self._jackknife([[np.roll(array, 1, 0) for array in each] for each in reference])

    def beats_chance(self) -> bool:
        gains = self._original - self._by_chance()
        gain, interval = _with_interval(-gains if self.less_is_better else gains)
        return interval is not None and gain > 2 * (gain - interval[0])

    def fields(self, predict: Predict) -> dict[str, Any]:
        """Return the fields of a Variant that say how good these predictions are."""
        outputs = predictions(predict, self._examples.judged)
        fields: dict[str, Any] = {"agreement": self._agreement(outputs)}
        if self.metric is None:
            return fields | {"drop": 1 - fields["agreement"]}
        values = self._jackknife(outputs)
        if not np.isfinite([values, self._original]).all():
            return fields | {"notes": [f"Its {self.metric} is not finite."]}
        drops = self._original - values
        if self.less_is_better:
            drops = (values - self._original) / (abs(self._original[0]) or 1)
        fields["metric"], fields["metric_interval"] = _with_interval(values)
        fields["drop"], fields["drop_interval"] = _with_interval(drops)
        return fields

    def _agreement(self, outputs: list[Arrays]) -> float:
        loss_names = " ".join(
            str(getattr(loss, "name", getattr(loss, "__name__", loss))).lower()
            for loss in keras.tree.flatten(self._model.loss)
        )
        pairs = zip(_by_output(outputs), _by_output(self._examples.reference), strict=True)
        return float(np.mean([_agree(new, old, loss_names).mean() for new, old in pairs]))


def _as_tensors(arrays: Any) -> Any:
    return tf.nest.map_structure(
        lambda array: None if array is None else tf.constant(array), arrays
    )


def _agree(new: Any, old: Any, loss_names: str) -> Any:
    """Return whether each prediction has the same class, side of the threshold, or about value."""
    if old.dtype.kind != "f":
        return (new == old).all(-1)
    are_probabilities = old.min() >= 0 and old.max() <= 1
    sum_to_one = are_probabilities and np.allclose(old.sum(-1), 1, atol=0.02)
    if old.shape[-1] > 1 and ("categorical" in loss_names or sum_to_one):
        return (new.argmax(-1) == old.argmax(-1)) & np.isfinite(new).all(-1)
    if re.search("binary|bce|hinge", loss_names):
        threshold = 0.5 if are_probabilities else 0.0
        return (new > threshold) == (old > threshold)
    return np.abs(new - old) <= _CLOSE * (old.std() or 1e-6)


def _with_interval(jackknife: Any) -> tuple[float, tuple[float, float] | None]:
    """Return the value on all pieces, and its 95% interval."""
    whole, *all_but_one = jackknife.tolist()
    if not all_but_one:
        return whole, None
    freedom = len(all_but_one) - 1
    margin = float(stdtrit(freedom, 0.975) * np.sqrt(freedom * np.var(all_but_one)))
    return whole, (whole - margin, whole + margin)
