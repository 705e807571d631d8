"""`output_mismatch`: the last activation, the loss and the labels do not fit."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import keras
import numpy as np
import tensorflow as tf

from workbench.capture.origins import Origins, layer_location, line_of
from workbench.compat import keras_private
from workbench.questions.debug.worker.findings import in_brackets
from workbench.questions.debug.worker.learning.look import PASSING, Head, downstream, predictor_of, producer
from workbench.questions.debug.worker.learning.suspicion import Suspicion
from workbench.questions.debug.worker.learning.trials import Remedy

_RANGES = {"Softmax": (0, 1), "Sigmoid": (0, 1), "Tanh": (-1, 1), "Relu": (0, np.inf)}
_SQUASHING = {
    "Softmax",
    "LogSoftmax",
    "SoftmaxCrossEntropyWithLogits",
    "SparseSoftmaxCrossEntropyWithLogits",
    "Sigmoid",
}
_SOME, _MANY = 0.03, 0.25  # shares of the labels


def suspicions(head: Head, origins: Origins) -> Iterator[Suspicion]:
    check = _HeadCheck(head, origins)
    for find in (check.one_unit, check.kind_of_labels, check.squashed_twice, check.unsquashed, check.out_of_reach):
        if found := find():
            yield found


def _remedy(head: Head, words: str, activation: str | None, loss: Callable[[], Any] | None = None) -> Remedy:
    """The output with another activation in the place of its last one, and maybe with another loss."""

    def change(model: Any, stack: contextlib.ExitStack) -> None:
        call = (predictor := predictor_of(model)).call

        @functools.wraps(call)
        def changed(*args: Any, **kwargs: Any) -> Any:
            flat = tf.nest.flatten(outputs := call(*args, **kwargs))
            if head.activation:
                shape, before = flat[head.place].shape, producer(flat[head.place]).inputs[0]
                flat[head.place] = before if before.shape == shape else tf.reshape(before, tf.shape(flat[head.place]))
            flat[head.place] = keras.activations.get(activation)(flat[head.place])
            return tf.nest.pack_sequence_as(outputs, flat)

        keras_private.set_attribute(predictor, "call", changed)
        if loss and head.loss:
            own, old, new = keras.losses.Loss.__call__, head.loss.loss, loss()

            def other(called: Any, *args: Any, **kwargs: Any) -> Any:
                return own(new if (type(called), called.name) == (type(old), old.name) else called, *args, **kwargs)

            stack.enter_context(mock.patch.object(keras.losses.Loss, "__call__", other))

    was_twice = head.activation and producer(producer(head.tensor).inputs[0]).type in {"Softmax", "Sigmoid"}
    return Remedy(words, change, gives_logits=(head.place, not (activation or was_twice or head.family == "distance")))


class _HeadCheck:
    def __init__(self, head: Head, origins: Origins) -> None:
        self.head, self.width = head, head.values.shape[-1] if head.values.ndim > 1 else 1
        self.at_layer, self.at_loss = layer_location(head.layer, origins), line_of(*origins.compile[-1:], origins.fit)
        self.layer = f"`{head.layer.name}`{in_brackets(self.at_layer)}"
        self.loss = (f"`{head.loss.name}`" if head.loss else "the loss") + in_brackets(self.at_loss)
        self.activation = head.activation.lower()

    def _found(self, evidence: str, advice: str, change: str, remedy: Remedy | None, **fields: Any) -> Suspicion:
        fields = {"where": self.at_layer or self.at_loss, "head": self.head.place, "is_plain": True} | fields
        return Suspicion(
            "output_mismatch",
            self.head.layer.name,
            evidence=evidence,
            advice=advice,
            change=change,
            remedy=remedy,
            **fields,
        )

    def one_unit(self) -> Suspicion | None:
        head = self.head
        if head.activation != "Softmax" or self.width > 1:
            return None
        wanted = "sigmoid" if head.task == "binary" else None
        loss = keras.losses.BinaryCrossentropy if head.family == "categorical" else None
        words = (f"a {wanted}" if wanted else "no activation") + (" and binary cross-entropy" if loss else "")
        evidence = f"{self.layer} takes a softmax over one unit, which always gives 1."
        return self._found(
            evidence, f"Use {words}.", f"activation={wanted!r}".replace("'", '"'), _remedy(head, words, wanted, loss)
        )

    def kind_of_labels(self) -> Suspicion | None:
        head, is_sparse = self.head, self.head.labels.shape[1] != self.width
        if is_sparse and head.family == "categorical" and (head.labels % 1 != 0).mean() > _MANY:
            example = head.labels[head.labels % 1 != 0][0]
            evidence = f"{self.loss} takes class numbers, and cuts labels such as {example:.3g} to whole ones."
            return self._found(
                evidence, "For quantities, use one unit without an activation.", 'loss="mse"', None, where=self.at_loss
            )
        if is_sparse and head.task == "classes" and head.family == "distance":
            evidence = f"{self.loss} pulls each of the {self.width} outputs of {self.layer} towards the class's number."
            words, loss = "a softmax and sparse categorical cross-entropy", keras.losses.SparseCategoricalCrossentropy
            change = 'loss="sparse_categorical_crossentropy"'
            return self._found(
                evidence, f"Use {words}.", change, _remedy(head, words, "softmax", loss), where=self.at_loss
            )
        if head.task != "binary" or not (head.family == "categorical" or head.activation == "Softmax"):
            return None
        several = (head.labels.sum(1) != 1).mean()
        evidence = (
            f"{self.loss} compares classes, and {self.layer} has one unit, so the loss is always 0."
            if self.width == 1
            else f"{self.layer} and {self.loss} choose one class, and {several:.0%} of the rows have several or none."
        )
        words = "a sigmoid and binary cross-entropy"
        remedy, change = (
            _remedy(head, words, "sigmoid", keras.losses.BinaryCrossentropy),
            'activation="sigmoid"; loss="binary_crossentropy"',
        )
        is_plain = head.family != "own" and (self.width == 1 or (head.labels.sum(1) > 1).mean() > _MANY)
        return self._found(evidence, f"Use {words}.", change, remedy, where=self.at_loss, is_plain=is_plain)

    def squashed_twice(self) -> Suspicion | None:
        """Keras's own losses go back to the logits where they can, and the graph shows whether they did."""
        head = self.head
        if head.activation not in {"Softmax", "Sigmoid"} or head.task == "values":
            return None
        inner, users = (
            producer(producer(head.tensor).inputs[0]),
            downstream([head.tensor], lambda op: op.type in PASSING),
        )
        if inner.type in {"Softmax", "Sigmoid"}:
            evidence = f"{self.layer} takes a {self.activation} of what is a {inner.type.lower()} already."
            words = f"only the first {inner.type.lower()}"
        elif any(op.type in _SQUASHING or "logistic_loss" in op.name for op in users):
            evidence, words = (
                f"{self.layer} gives probabilities, and {self.loss} takes them for logits.",
                f"no {self.activation}",
            )
        else:
            return None
        return self._found(
            evidence, f"Remove this {self.activation}.", "activation=None", _remedy(head, words, None), shown_by="loss"
        )

    def unsquashed(self) -> Suspicion | None:
        head = self.head
        if (
            head.task not in {"classes", "binary"}
            or head.activation in {"Softmax", "Sigmoid"}
            or head.family == "distance"
        ):
            return None
        low, high, wanted = head.values.min(), head.values.max(), "softmax" if head.task == "classes" else "sigmoid"
        if not head.is_taken_the_log_of:
            evidence = f"{self.layer} bounds the logits by a {self.activation}."
            remedy = _remedy(head, f"no {self.activation}", None)
            return (
                self._found(evidence, "Remove it.", "activation=None", remedy, is_plain=False)
                if head.activation
                else None
            )
        if not head.activation and low >= 0 and high <= 1:
            return None
        gives = f"{f'a {self.activation}' if head.activation else 'logits'}, here from {low:.2g} to {high:.2g}"
        evidence = f"{self.layer} gives {gives}, and {self.loss} takes them for probabilities."
        if head.family in {"categorical", "binary"} and not head.activation:
            remedy = _remedy(head, "from_logits=True", wanted)
            return self._found(
                evidence,
                "Give the loss from_logits=True.",
                "from_logits=True",
                remedy,
                where=self.at_loss,
                shown_by="loss",
            )
        remedy = _remedy(head, f"a {wanted}", wanted)
        is_plain = head.family in {"categorical", "binary"}
        return self._found(
            evidence, f"End with a {wanted}.", f'activation="{wanted}"', remedy, shown_by="loss", is_plain=is_plain
        )

    def out_of_reach(self) -> Suspicion | None:
        head = self.head
        if head.task != "values" or not head.activation:
            return None
        (low, high), labels = _RANGES[head.activation], head.labels
        margin = 0.1 * labels.std()
        if (beyond := ((labels < low - margin) | (labels > high + margin)).mean()) < _SOME:
            return None
        evidence = (
            f"The labels go from {labels.min():.3g} to {labels.max():.3g}, and the {self.activation} of {self.layer} "
            f"cannot reach {beyond:.0%} of them."
        )
        advice, remedy = "Remove it, or scale the labels.", _remedy(head, f"no {self.activation}", None)
        return self._found(
            evidence, advice, "activation=None", remedy, is_plain=head.family == "distance" and beyond > _MANY
        )
