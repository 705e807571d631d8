"""A last activation, a loss and labels that do not fit together."""

import ast
import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any
from unittest import mock

import keras
import numpy as np
import tensorflow as tf

from workbench.capture.origins import Origins, layer_location
from workbench.capture.reading import argument, callee
from workbench.compat import keras_private
from workbench.compat.interfaces import ModelLike
from workbench.protocol.rules import Hypothesis, hypothesis, in_brackets
from workbench.questions.debug.scores import Criterion
from workbench.questions.debug.worker.edits import NoEdit, layer_call, set_on_layers
from workbench.questions.debug.worker.learning.evidence import Experiment, ModelGraph, NotExamined
from workbench.questions.debug.worker.learning.trace import (
    GIVE_PROBABILITIES,
    SAME_VALUES,
    ModelOutput,
    downstream,
    predictor_of,
    producer,
)
from workbench.questions.debug.worker.learning.training import Intervention
from workbench.results.finding_kinds import FindingKind
from workbench.worker.editing.definitions import Outside
from workbench.worker.editing.model import Edits
from workbench.worker.editing.source import At
from workbench.worker.source_lines import compile_line

OUTPUT_MISMATCH = FindingKind(
    "output_mismatch", "an output that does not suit the loss", quiz_answer="the forward pass"
)

_RANGES = {"Softmax": (0, 1), "Sigmoid": (0, 1), "Tanh": (-1, 1), "Relu": (0, np.inf)}
_TAKE_LOGITS = GIVE_PROBABILITIES | {
    "LogSoftmax",
    "SoftmaxCrossEntropyWithLogits",
    "SparseSoftmaxCrossEntropyWithLogits",
}
# Shares of the labels.
_SOME = 0.03
_MANY = 0.25


@ModelGraph.rule(order=20, topic="activations and losses")
def output_mismatch(seen: ModelGraph) -> Iterator[Hypothesis]:
    if not seen.trace.outputs:
        raise NotExamined("no output could be matched with labels")
    for output in seen.trace.outputs:
        checks = _Checks(output, seen.origins)
        yield from checks.softmax_over_one_unit()
        yield from checks.class_numbers()
        yield from checks.binary_labels()
        yield from checks.probabilities_as_logits()
        yield from checks.logits_as_probabilities()
        yield from checks.labels_out_of_reach()


class _Checks:
    def __init__(self, output: ModelOutput, origins: Origins) -> None:
        self.output = output
        self.activation = output.activation.lower()
        self.loss_line = compile_line(origins)
        self.layer_line = layer_location(output.layer, origins)
        # The two as messages name them.
        self.layer = f"`{output.layer.name}`{in_brackets(self.layer_line)}"
        self.loss = f"`{output.loss.name}`" if output.loss else "the loss"
        self.loss += in_brackets(self.loss_line)

    def _found(
        self,
        message: str,
        experiment: Experiment,
        criterion: Criterion = "score",
        is_certain: bool = True,
        at_loss: bool = False,
    ) -> Hypothesis:
        where = self.loss_line if at_loss or not self.layer_line else self.layer_line
        output = self.output
        experiment = replace(
            experiment, criterion=criterion, is_certain=is_certain, output=output.index
        )
        return hypothesis(OUTPUT_MISMATCH, output.layer.name, where, message, experiment)

    def _without_activation(self) -> Experiment:
        return _new_ending(self.output, f"no {self.activation}", None)

    def softmax_over_one_unit(self) -> Iterator[Hypothesis]:
        output = self.output
        if output.activation != "Softmax" or output.units > 1:
            return
        activation = "sigmoid" if output.problem == "binary" else None
        words = "a sigmoid" if activation else "no activation"
        loss = ""
        if output.loss_family == "categorical":
            loss = "binary_crossentropy"
            words += " and binary cross-entropy"
        message = f"{self.layer} takes a softmax over one unit, which always gives 1. Use {words}."
        yield self._found(message, _new_ending(output, words, activation, loss))

    def class_numbers(self) -> Iterator[Hypothesis]:
        output = self.output
        if output.labels.shape[1] == output.units:
            return
        is_fraction = output.labels % 1 != 0
        if output.loss_family == "categorical" and is_fraction.mean() > _MANY:
            message = (
                f"{self.loss} takes class numbers, and cuts labels such as"
                f" {output.labels[is_fraction][0]:.3g} to whole ones. For quantities, use one unit"
                " without an activation, and the mean squared error."
            )
            yield self._found(message, Experiment(), at_loss=True)
        elif output.loss_family == "distance" and output.problem == "classes":
            words = "a softmax and sparse categorical cross-entropy"
            message = (
                f"{self.loss} pulls each of the {output.units} outputs of {self.layer} towards the"
                f" class's number. Use {words}."
            )
            experiment = _new_ending(output, words, "softmax", "sparse_categorical_crossentropy")
            yield self._found(message, experiment, at_loss=True)

    def binary_labels(self) -> Iterator[Hypothesis]:
        output = self.output
        chooses_one_class = output.loss_family == "categorical" or output.activation == "Softmax"
        if output.problem != "binary" or not chooses_one_class:
            return
        per_row = output.labels.sum(1)
        if output.units == 1:
            fault = (
                f"{self.loss} compares classes, and {self.layer} has one unit, so the loss is"
                " always 0."
            )
        else:
            fault = (
                f"{self.layer} and {self.loss} choose one class, and {(per_row != 1).mean():.0%} of"
                " the rows have several or none."
            )
        is_certain = output.loss_family != "own" and (
            output.units == 1 or (per_row > 1).mean() > _MANY
        )
        words = "a sigmoid and binary cross-entropy"
        experiment = _new_ending(output, words, "sigmoid", "binary_crossentropy")
        yield self._found(f"{fault} Use {words}.", experiment, is_certain=is_certain, at_loss=True)

    def probabilities_as_logits(self) -> Iterator[Hypothesis]:
        """Keras's losses go back to the logits where they can. The graph shows whether they did."""
        output = self.output
        if output.activation not in GIVE_PROBABILITIES or output.problem == "values":
            return
        earlier = _operation_before_activation(output).lower()
        readers = downstream([output.tensor], lambda op: op.type in SAME_VALUES)
        if earlier in {"softmax", "sigmoid"}:
            fault = f"{self.layer} takes a {self.activation} of what is a {earlier} already."
            experiment = _new_ending(output, f"only the first {earlier}", None)
        elif any(op.type in _TAKE_LOGITS or "logistic_loss" in op.name for op in readers):
            fault = f"{self.layer} gives probabilities, and {self.loss} takes them for logits."
            experiment = self._without_activation()
        else:
            return
        yield self._found(f"{fault} Remove this {self.activation}.", experiment, "score or loss")

    def logits_as_probabilities(self) -> Iterator[Hypothesis]:
        output = self.output
        is_classifier = output.problem in {"classes", "binary"} and output.loss_family != "distance"
        if not is_classifier or output.activation in GIVE_PROBABILITIES:
            return
        if not output.reaches_a_log:
            if self.activation:
                message = f"{self.layer} bounds the logits by a {self.activation}. Remove it."
                yield self._found(message, self._without_activation(), is_certain=False)
            return
        low = output.values.min()
        high = output.values.max()
        if not self.activation and low >= 0 and high <= 1:
            return
        gives = f"a {self.activation}" if self.activation else "logits"
        fault = (
            f"{self.layer} gives {gives}, here from {low:.2g} to {high:.2g}, and {self.loss} takes"
            " them for probabilities."
        )
        is_cross_entropy = output.loss_family in {"categorical", "binary"}
        if is_cross_entropy and not self.activation:
            message = f"{fault} Give the loss from_logits=True."
            yield self._found(message, _from_logits(output), "score or loss", at_loss=True)
        else:
            wanted = "softmax" if output.problem == "classes" else "sigmoid"
            experiment = _new_ending(output, f"a {wanted}", wanted)
            message = f"{fault} End with a {wanted}."
            yield self._found(message, experiment, "score or loss", is_certain=is_cross_entropy)

    def labels_out_of_reach(self) -> Iterator[Hypothesis]:
        output = self.output
        if output.problem != "values" or not self.activation:
            return
        labels = output.labels
        low, high = _RANGES[output.activation]
        margin = 0.1 * labels.std()
        beyond = ((labels < low - margin) | (labels > high + margin)).mean()
        if beyond < _SOME:
            return
        message = (
            f"The labels go from {labels.min():.3g} to {labels.max():.3g}, and the"
            f" {self.activation} of {self.layer} cannot reach {beyond:.0%} of them. Remove it, or"
            " scale the labels."
        )
        is_certain = output.loss_family == "distance" and beyond > _MANY
        yield self._found(message, self._without_activation(), is_certain=is_certain)


def _operation_before_activation(output: ModelOutput) -> str:
    return str(producer(producer(output.tensor).inputs[0]).type) if output.activation else ""


def _class_name(loss: str) -> str:
    """Return "BinaryCrossentropy" for "binary_crossentropy", and a class's name as it is."""
    return "".join(word[0].upper() + word[1:] for word in loss.split("_"))


def _new_ending(
    output: ModelOutput, words: str, activation: str | None, loss: str = ""
) -> Experiment:
    """Replace the output's last activation, and also its loss if another is named."""

    def edit(edits: Edits) -> None:
        if (activation or "") != output.activation.lower():
            _write_activation(edits, output, activation)
        own_loss = _class_name(output.loss.name) if output.loss else None
        if loss and _class_name(loss) != own_loss:
            _replace(_given_loss(edits, output.index), f'"{loss}"')

    make_loss = getattr(keras.losses, _class_name(loss)) if loss else None
    return Experiment(_on_a_copy(output, words, activation, make_loss), edit)


def _from_logits(output: ModelOutput) -> Experiment:
    assert output.loss
    own = output.loss.loss
    cls = getattr(keras.losses, _class_name(output.loss.name))
    config = own.get_config() if isinstance(own, cls) else {}
    make_loss = functools.partial(cls.from_config, config | {"from_logits": True})
    edit = functools.partial(_write_from_logits, output.index, type(own), cls.__name__)
    return Experiment(_on_a_copy(output, "from_logits=True", None, make_loss), edit)


def _on_a_copy(
    output: ModelOutput, words: str, activation: str | None, make_loss: Callable[[], Any] | None
) -> Intervention:
    def change(model: ModelLike) -> contextlib.AbstractContextManager[Any] | None:
        _replace_activation(predictor_of(model), output, activation)
        return _replacing_loss(output.loss.loss, make_loss()) if make_loss and output.loss else None

    gives_probabilities = activation or _operation_before_activation(output) in GIVE_PROBABILITIES
    gives_logits = not gives_probabilities and output.loss_family != "distance"
    # In the copy the new loss also replaces an equal loss of another output.
    equals_the_edit = output.is_only_output or not make_loss
    return Intervention(words, change, None, {output.index: gives_logits}, equals_the_edit)


def _replace_activation(predictor: Any, output: ModelOutput, activation: str | None) -> None:
    """Work on the graph, since the activation may be any operation in a `call` of the user's."""
    original = predictor.call

    @functools.wraps(original)
    def call(*args: Any, **kwargs: Any) -> Any:
        outputs = original(*args, **kwargs)
        flat = tf.nest.flatten(outputs)
        old = linear = flat[output.index]
        if output.activation:
            linear = producer(old).inputs[0]
            if linear.shape != old.shape:
                linear = tf.reshape(linear, tf.shape(old))
        flat[output.index] = keras.activations.get(activation)(linear)
        return tf.nest.pack_sequence_as(outputs, flat)

    keras_private.set_attribute(predictor, "call", call)


def _replacing_loss(old: Any, new: Any) -> contextlib.AbstractContextManager[Any]:
    original = keras.losses.Loss.__call__

    def call(loss: Any, *args: Any, **kwargs: Any) -> Any:
        is_the_copy_of_old = type(loss) is type(old) and loss.name == old.name
        return original(new if is_the_copy_of_old else loss, *args, **kwargs)

    return mock.patch.object(keras.losses.Loss, "__call__", call)


def _write_activation(edits: Edits, output: ModelOutput, new: str | None) -> None:
    layer = output.layer
    class_name = type(layer).__name__
    if class_name in {"Softmax", "ReLU"}:  # the whole layer is the activation
        source, call = layer_call(edits, layer, [layer])
        arguments = [f'"{new}"'] if new else []
        for name in ("name", "dtype"):
            if given := argument(call, name, None):
                arguments.append(f"{name}={source.text(given)}")
        module = f"{edits.program.module('keras', source)}.layers"
        source.replace(
            call, f"{module}.{'Activation' if new else 'Identity'}({', '.join(arguments)})"
        )
        return
    own = getattr(getattr(layer, "activation", None), "__name__", None)
    if own != (output.activation.lower() or "linear") or hasattr(layer, "recurrent_activation"):
        raise NoEdit(f"the output's activation is no argument of `{layer.name}`")
    if class_name == "Activation":
        new = new or "linear"
    set_on_layers(edits, [layer], "activation", new)


def _replace(expression: At, code: str) -> None:
    assert isinstance(expression.node, ast.expr)
    expression.source.replace(expression.node, code)


def _given_loss(edits: Edits, index: int) -> At:
    """Return the expression that the user's `compile` has for the loss of this output."""
    definitions = edits.program.definitions
    passed = []
    if edits.compile:
        with contextlib.suppress(Outside):
            passed = definitions.passed(*edits.compile, "loss", 1)
    if len(passed) != 1:
        raise NoEdit("the loss is not written out in a call of compile")
    names = getattr(edits.model, "output_names", None) or [""]
    source, node = definitions.trail(passed[0]).end or passed[0]
    if isinstance(node, ast.List | ast.Tuple) and len(node.elts) == len(names):
        return At(source, node.elts[index])
    if isinstance(node, ast.Dict) and index < len(names):
        for key, value in zip(node.keys, node.values, strict=True):
            if isinstance(key, ast.Constant) and key.value == names[index]:
                return At(source, value)
    if len(names) > 1 or isinstance(edits.model.loss, dict | list | tuple):
        raise NoEdit("this output has no loss of its own in the call of compile")
    return passed[0]


def _write_from_logits(index: int, own: Any, class_name: str, edits: Edits) -> None:
    """Set `from_logits` where the loss is made. `own` is the class of the loss that Keras calls.

    A name or a function takes no argument, so it becomes an object of the named class.
    """
    program = edits.program
    parameters = list(inspect.signature(own.__init__).parameters)[1:]
    if not edits.compile:  # a custom loop
        calls = list(program.calls_of(class_name))
        if len(calls) != 1 or "from_logits" not in parameters:
            raise NoEdit("no single call in your source makes the loss")
        source, call = calls[0]
        source.set_argument(call, "from_logits", parameters.index("from_logits"), "True")
        return
    given = _given_loss(edits, index)
    source, made = program.definitions.trail(given).end or (given.source, None)
    if own.__name__ != class_name or isinstance(made, ast.Constant):
        keras_name = program.module("keras", given.source)
        _replace(given, f"{keras_name}.losses.{class_name}(from_logits=True)")
    elif isinstance(made, ast.Call) and callee(made) == class_name:
        source.set_argument(made, "from_logits", parameters.index("from_logits"), "True")
    else:
        raise NoEdit("no call in your source makes the loss")
