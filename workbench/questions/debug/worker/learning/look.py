"""`Look`: one trace of the step on a real batch, and what it shows of outputs, labels and losses."""

import contextlib
import re
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from typing import Any, Literal
from unittest import mock

import keras
import numpy as np
import tensorflow as tf

from workbench.capture.origins import is_users
from workbench.compat import keras_private
from workbench.compat.interfaces import LayerLike, ModelLike
from workbench.compat.libraries import has_keras_step, is_a, overrides
from workbench.questions.debug.worker.findings import Where
from workbench.questions.debug.worker.learning.sample import inputs_of, labels_of
from workbench.worker.activations import around_layer_calls, without_updates

ProblemType = Literal[
    "classes", "binary", "values"
]  # one class for each output vector; yes or no for each output; numbers
PASSING = frozenset({"Identity", "Cast", "Reshape", "Squeeze", "ExpandDims", "EnsureShape"})
_ACTIVATIONS = frozenset({"Softmax", "Sigmoid", "Relu", "Tanh"})
_TO_A_LOG = PASSING | {
    "Minimum",
    "Maximum",
    "ClipByValue",
    "AddV2",
    "Sub",
    "Mul",
    "RealDiv",
    "Sum",
    "GatherV2",
    "GatherNd",
}


@dataclass(frozen=True)
class LossCall:
    loss: Any
    prediction: Any
    operations: range  # their places in the graph

    @property
    def _own(self) -> Any:
        """The function, where Keras has wrapped one."""
        return (
            self.loss.fn if type(self.loss).__name__ == "LossFunctionWrapper" else type(self.loss)
        )

    @property
    def name(self) -> str:
        return str(getattr(self._own, "__name__", type(self._own).__name__))

    @property
    def family(self) -> Literal["own", "categorical", "binary", "distance", "other"]:
        if not str(self._own.__module__).startswith("keras."):
            return "own"
        name = self.name.lower().replace("_", "")
        if "crossentropy" in name:
            return "binary" if "binary" in name else "categorical"
        return (
            "distance" if re.search("^mean(squared|absolute)error|huber|logcosh", name) else "other"
        )


@dataclass(frozen=True)
class Head:
    """An output of the model, with its labels."""

    place: int  # among the outputs
    label_place: int
    layer: LayerLike  # which gives it
    tensor: Any
    values: Any  # on the batch
    labels: Any  # of the whole sample
    loss: LossCall | None
    task: ProblemType | None
    is_alone: bool  # the model has no other output

    @property
    def activation(self) -> str:
        return str(kind) if (kind := producer(self.tensor).type) in _ACTIVATIONS else ""

    @property
    def family(self) -> str:
        return self.loss.family if self.loss else "own"

    @property
    def is_taken_the_log_of(self) -> bool:
        return any(
            op.type == "Log" for op in downstream([self.tensor], lambda op: op.type in _TO_A_LOG)
        )

    @property
    def gives_logits(self) -> bool:
        squashed = self.activation in {"Softmax", "Sigmoid"}
        return not (squashed or self.is_taken_the_log_of or self.family == "distance")


def producer(tensor: Any) -> Any:
    while tensor.op.type in PASSING:
        tensor = tensor.op.inputs[0]
    return tensor.op


def downstream(tensors: Iterable[Any], passes: Callable[[Any], bool]) -> set[Any]:
    """The operations that these tensors reach through those that `passes` accepts."""
    found, waiting = set(), [op for tensor in tensors for op in tensor.consumers()]
    while waiting:
        if (op := waiting.pop()) not in found:
            found.add(op)
            waiting += (
                [other for tensor in op.outputs for other in tensor.consumers()]
                if passes(op)
                else []
            )
    return found


def users_frame(op: Any) -> tuple[str, Where]:
    """The user's innermost function that made the operation, and its line."""
    frames = [frame for frame in op.traceback if is_users(frame.filename)]
    return (frames[-1].name, (frames[-1].filename, frames[-1].lineno)) if frames else ("", None)


def predictor_of(model: ModelLike) -> Any:
    """The Keras model that may be called on a batch's inputs."""
    if is_a(model, "Model"):
        return model if overrides(model, "call") else None
    return (
        model.layers[0]
        if len(model.layers) == 1 and isinstance(model.layers[0], keras.Model)
        else None
    )


class Look:
    def __init__(self, model: ModelLike, batch: Any, labels: list[list[Any]]) -> None:
        """`labels` are those of many batches, since one may lack a kind of them."""
        self.model, self.predictor = model, predictor_of(model)
        self.is_keras_step = has_keras_step(model)
        self.loss_calls: list[LossCall] = []
        self.forward: Collection[Any] = ()  # the operations of the predictor's call
        self.layers: dict[Any, Any] = {}  # operation -> the innermost layer that made it
        self.first_of_metrics: int | None = None  # the place in the graph
        self._outputs: Any = None
        traced = tf.function(self._step, autograph=False).get_concrete_function(batch)
        self.graph, self.variables = traced.graph, traced.variables
        self.heads: list[Head] = (
            self._heads(traced(batch), labels) if labels and self._outputs is not None else []
        )

    def _step(self, batch: Any) -> list[Any]:
        model, self.batch = self.model, batch
        self.loss_calls.clear()
        with self._watching():
            if self.is_keras_step:  # without gradients, which take most of a trace's time
                x, y, weights = keras.utils.unpack_x_y_sample_weight(batch)
                outputs = model(x, training=True)
                model.compute_loss(x=x, y=y, y_pred=outputs, sample_weight=weights)
                self.first_of_metrics = _operations_so_far()
                model.compute_metrics(x, y, outputs, weights)
            else:
                with without_updates(model):
                    model.train_step(batch)
        return [] if self._outputs is None else list(tf.nest.flatten(self._outputs))

    def _watching(self) -> contextlib.ExitStack:
        graph, own_call = tf.compat.v1.get_default_graph(), keras.losses.Loss.__call__

        def of_layer(original: Any, layer: LayerLike, /, *args: Any, **kwargs: Any) -> Any:
            if tf.compat.v1.get_default_graph() is not graph:  # within a loop, or a build
                return original(layer, *args, **kwargs)
            first = _operations_so_far()
            outputs = original(layer, *args, **kwargs)
            made = graph.get_operations()[first:]
            self.layers.update({op: layer for op in made if op not in self.layers})
            if layer is self.predictor and args and _are_same(args[0], inputs_of(self.batch)):
                self._outputs, self.forward = outputs, made
            return outputs

        def of_loss(loss: Any, y_true: Any, y_pred: Any, *args: Any, **kwargs: Any) -> Any:
            first = _operations_so_far()
            value = own_call(loss, y_true, y_pred, *args, **kwargs)
            self.loss_calls.append(LossCall(loss, y_pred, range(first, _operations_so_far())))
            return value

        stack = contextlib.ExitStack()
        stack.enter_context(around_layer_calls(of_layer))
        stack.enter_context(mock.patch.object(keras.losses.Loss, "__call__", of_loss))
        return stack

    def _heads(self, values: list[Any], labels: list[list[Any]]) -> list[Head]:
        given, outputs = labels_of(self.batch), tf.nest.flatten(self._outputs)
        tensors = tf.nest.flatten(given)
        if len(tensors) != len(outputs) or not all(
            isinstance(each, tf.Tensor) for each in (*tensors, *outputs)
        ):
            return []
        names = getattr(self.predictor, "output_names", None) or ()
        is_by_name = (
            isinstance(given, dict)
            and not isinstance(self._outputs, dict)
            and set(names) == set(given)
        )
        heads = []
        for place, output in enumerate(outputs):
            label_place = sorted(given).index(names[place]) if is_by_name else place
            arrays = [each[label_place] for each in labels[:200]]
            if not (
                output.dtype.is_floating and arrays[0].dtype.kind in "fiub"
            ) or keras_private.has_mask(output):
                continue
            loss = next((each for each in self.loss_calls if each.prediction is output), None)
            width, is_sparse = output.shape[-1] if output.shape.rank > 1 else 1, False
            if tensors[label_place].shape.num_elements() != values[place].shape.num_elements():
                is_sparse = (
                    tensors[label_place].shape.num_elements() * width
                    == values[place].shape.num_elements()
                )
                if not is_sparse:
                    continue
            flat = np.concatenate(
                [each.reshape(-1, 1 if is_sparse else width) for each in arrays]
            ).astype("float64")
            task = self._task(flat, width, loss)
            layer = self.layers.get(producer(output), self.predictor)
            given_values = np.asarray(values[place], "float64")
            heads.append(
                Head(
                    place,
                    label_place,
                    layer,
                    output,
                    given_values,
                    flat,
                    loss,
                    task,
                    len(outputs) == 1,
                )
            )
        return heads

    def _task(self, labels: Any, width: int, loss: LossCall | None) -> ProblemType | None:
        if labels.shape[1] == width:
            if not np.isin(labels, (0, 1)).all():
                return "values"
            return "classes" if width > 1 and (labels.sum(1) == 1).all() else "binary"
        kinds = {op.type for op in self.graph.get_operations()}
        is_classifier = kinds & {"SparseSoftmaxCrossEntropyWithLogits", "OneHot"} or (
            loss and loss.family == "distance"
        )
        return "classes" if is_classifier and np.isin(labels, range(width)).all() else None


def _operations_so_far() -> int:
    return len(tf.compat.v1.get_default_graph().get_operations())


def _are_same(given: Any, other: Any) -> bool:
    return list(map(id, tf.nest.flatten(given))) == list(map(id, tf.nest.flatten(other)))
