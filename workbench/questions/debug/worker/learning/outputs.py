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
from workbench.compat.interfaces import ModelLike
from workbench.questions.debug.worker.edits import (
    Edit,
    give_logits_to,
    set_last_activation,
    set_loss,
)
from workbench.questions.debug.worker.findings import in_brackets
from workbench.questions.debug.worker.learning.look import (
    PASSING,
    Head,
    downstream,
    predictor_of,
    producer,
)
from workbench.questions.debug.worker.learning.suspicion import Suspicion
from workbench.questions.debug.worker.learning.trials import Remedy
from workbench.worker.editing.model import Edits

_RANGES = {"Softmax": (0, 1), "Sigmoid": (0, 1), "Tanh": (-1, 1), "Relu": (0, np.inf)}
_SQUASHING = {
    "Softmax",
    "LogSoftmax",
    "SoftmaxCrossEntropyWithLogits",
    "SparseSoftmaxCrossEntropyWithLogits",
    "Sigmoid",
}
_SOME, _MANY = 0.03, 0.25  # shares of the labels
_BINARY, _SPARSE = "binary_crossentropy", "sparse_categorical_crossentropy"
_Change = tuple[Edit | None, Remedy | None]  # to the source, and to a copy


def suspicions(head: Head, origins: Origins) -> Iterator[Suspicion]:
    check = _HeadCheck(head, origins)
    for find in (
        check.one_unit,
        check.kind_of_labels,
        check.squashed_twice,
        check.unsquashed,
        check.out_of_reach,
    ):
        if found := find():
            yield found


def _with_ending(
    head: Head, words: str, activation: str | None, loss: str | None = None
) -> _Change:
    """Put another activation in the place of the output's last one, and maybe the named loss in that of its own."""

    def edit(edits: Edits) -> None:
        if (activation or "") != head.activation.lower():
            set_last_activation(edits, head.layer, head.activation.lower(), activation)
        if loss and not (head.loss and _class_name(head.loss.name) == _class_name(loss)):
            set_loss(edits, head.place, loss)

    return edit, _remedy(
        head, words, activation, getattr(keras.losses, _class_name(loss)) if loss else None
    )


def _from_logits(head: Head) -> _Change:
    assert head.loss
    own, name = head.loss.loss, _class_name(head.loss.name)
    cls = getattr(keras.losses, name)
    config = own.get_config() if isinstance(own, cls) else {}
    remedy = _remedy(
        head, "from_logits=True", None, lambda: cls.from_config(config | {"from_logits": True})
    )
    return lambda edits: give_logits_to(edits, head.place, own, name), remedy


def _class_name(loss: str) -> str:
    return "".join(word[0].upper() + word[1:] for word in loss.split("_"))


def _remedy(
    head: Head, words: str, activation: str | None, loss: Callable[[], Any] | None
) -> Remedy:

    def change(model: ModelLike, stack: contextlib.ExitStack) -> None:
        call = (predictor := predictor_of(model)).call

        @functools.wraps(call)
        def changed(*args: Any, **kwargs: Any) -> Any:
            flat = tf.nest.flatten(outputs := call(*args, **kwargs))
            if head.activation:
                shape, before = flat[head.place].shape, producer(flat[head.place]).inputs[0]
                flat[head.place] = (
                    before
                    if before.shape == shape
                    else tf.reshape(before, tf.shape(flat[head.place]))
                )
            flat[head.place] = keras.activations.get(activation)(flat[head.place])
            return tf.nest.pack_sequence_as(outputs, flat)

        keras_private.set_attribute(predictor, "call", changed)
        if loss and head.loss:
            own, old, new = keras.losses.Loss.__call__, head.loss.loss, loss()

            def other(called: Any, *args: Any, **kwargs: Any) -> Any:
                return own(
                    new if (type(called), called.name) == (type(old), old.name) else called,
                    *args,
                    **kwargs,
                )

            stack.enter_context(mock.patch.object(keras.losses.Loss, "__call__", other))

    was_twice = head.activation and producer(producer(head.tensor).inputs[0]).type in {
        "Softmax",
        "Sigmoid",
    }
    gives_logits = not (activation or was_twice or head.family == "distance")
    # The copy's other loss also takes the place of any like it, as of another output.
    return Remedy(
        words,
        change,
        gives_logits=(head.place, gives_logits),
        is_the_edit=not loss or head.is_alone,
    )


class _HeadCheck:
    def __init__(self, head: Head, origins: Origins) -> None:
        self.head, self.width = head, head.values.shape[-1] if head.values.ndim > 1 else 1
        self.at_layer, self.at_loss = (
            layer_location(head.layer, origins),
            line_of(*origins.compile[-1:], origins.fit),
        )
        self.layer = f"`{head.layer.name}`{in_brackets(self.at_layer)}"
        self.loss = (f"`{head.loss.name}`" if head.loss else "the loss") + in_brackets(self.at_loss)
        self.activation = head.activation.lower()

    def _found(self, evidence: str, advice: str, change: _Change, **fields: Any) -> Suspicion:
        fields = {
            "where": self.at_layer or self.at_loss,
            "head": self.head.place,
            "is_plain": True,
        } | fields
        edit, remedy = change
        name = self.head.layer.name
        return Suspicion(
            "output_mismatch",
            name,
            evidence=evidence,
            advice=advice,
            edit=edit,
            remedy=remedy,
            **fields,
        )

    def one_unit(self) -> Suspicion | None:
        head = self.head
        if head.activation != "Softmax" or self.width > 1:
            return None
        wanted = "sigmoid" if head.task == "binary" else None
        loss = _BINARY if head.family == "categorical" else None
        words = (f"a {wanted}" if wanted else "no activation") + (
            " and binary cross-entropy" if loss else ""
        )
        evidence = f"{self.layer} takes a softmax over one unit, which always gives 1."
        return self._found(evidence, f"Use {words}.", _with_ending(head, words, wanted, loss))

    def kind_of_labels(self) -> Suspicion | None:
        head, is_sparse = self.head, self.head.labels.shape[1] != self.width
        if is_sparse and head.family == "categorical" and (head.labels % 1 != 0).mean() > _MANY:
            example = head.labels[head.labels % 1 != 0][0]
            evidence = (
                f"{self.loss} takes class numbers, and cuts labels such as {example:.3g} to whole"
                " ones."
            )
            advice = (
                "For quantities, use one unit without an activation, and the mean squared error."
            )
            return self._found(evidence, advice, (None, None), where=self.at_loss)
        if is_sparse and head.task == "classes" and head.family == "distance":
            evidence = (
                f"{self.loss} pulls each of the {self.width} outputs of {self.layer} towards the"
                " class's number."
            )
            words = "a softmax and sparse categorical cross-entropy"
            change = _with_ending(head, words, "softmax", _SPARSE)
            return self._found(evidence, f"Use {words}.", change, where=self.at_loss)
        if head.task != "binary" or not (
            head.family == "categorical" or head.activation == "Softmax"
        ):
            return None
        several = (head.labels.sum(1) != 1).mean()
        evidence = (
            f"{self.loss} compares classes, and {self.layer} has one unit, so the loss is always 0."
            if self.width == 1
            else (
                f"{self.layer} and {self.loss} choose one class, and {several:.0%} of the rows have"
                " several or none."
            )
        )
        words = "a sigmoid and binary cross-entropy"
        change = _with_ending(head, words, "sigmoid", _BINARY)
        is_plain = head.family != "own" and (
            self.width == 1 or (head.labels.sum(1) > 1).mean() > _MANY
        )
        return self._found(evidence, f"Use {words}.", change, where=self.at_loss, is_plain=is_plain)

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
            evidence = (
                f"{self.layer} takes a {self.activation} of what is a {inner.type.lower()} already."
            )
            words = f"only the first {inner.type.lower()}"
        elif any(op.type in _SQUASHING or "logistic_loss" in op.name for op in users):
            evidence, words = (
                f"{self.layer} gives probabilities, and {self.loss} takes them for logits.",
                f"no {self.activation}",
            )
        else:
            return None
        return self._found(
            evidence,
            f"Remove this {self.activation}.",
            _with_ending(head, words, None),
            shown_by="loss",
        )

    def unsquashed(self) -> Suspicion | None:
        head = self.head
        if (
            head.task not in {"classes", "binary"}
            or head.activation in {"Softmax", "Sigmoid"}
            or head.family == "distance"
        ):
            return None
        low, high, wanted = (
            head.values.min(),
            head.values.max(),
            "softmax" if head.task == "classes" else "sigmoid",
        )
        if not head.is_taken_the_log_of:
            evidence = f"{self.layer} bounds the logits by a {self.activation}."
            if not head.activation:
                return None
            return self._found(
                evidence,
                "Remove it.",
                _with_ending(head, f"no {self.activation}", None),
                is_plain=False,
            )
        if not head.activation and low >= 0 and high <= 1:
            return None
        gives = (
            f"{f'a {self.activation}' if head.activation else 'logits'}, here from {low:.2g} to"
            f" {high:.2g}"
        )
        evidence = f"{self.layer} gives {gives}, and {self.loss} takes them for probabilities."
        if head.family in {"categorical", "binary"} and not head.activation:
            advice = "Give the loss from_logits=True."
            return self._found(
                evidence, advice, _from_logits(head), where=self.at_loss, shown_by="loss"
            )
        change = _with_ending(head, f"a {wanted}", wanted)
        is_plain = head.family in {"categorical", "binary"}
        return self._found(
            evidence, f"End with a {wanted}.", change, shown_by="loss", is_plain=is_plain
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
            f"The labels go from {labels.min():.3g} to {labels.max():.3g}, and the"
            f" {self.activation} of {self.layer} cannot reach {beyond:.0%} of them."
        )
        change = _with_ending(head, f"no {self.activation}", None)
        is_plain = head.family == "distance" and beyond > _MANY
        return self._found(evidence, "Remove it, or scale the labels.", change, is_plain=is_plain)
