"""Cut a model where its frozen first part ends, as the lines that a user would write."""

import functools
import inspect
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from workbench.capture import effects
from workbench.capture.origins import definition
from workbench.compat import keras_private
from workbench.compat.datasets import stateful_operations
from workbench.compat.interfaces import LayerLike, ModelLike
from workbench.compat.keras_private import all_layers, graph_nodes, made_by
from workbench.compat.libraries import overrides
from workbench.compat.tensorflow_private import is_draw
from workbench.worker.activations import around_layer_calls
from workbench.worker.pipeline import behaviour
from workbench.worker.rewrites import proof
from workbench.worker.rewrites.proof import Unproven

CANNOT_CUT = "the model cannot be cut after its frozen layers"
Operations = list[Any]  # layers, and Keras operations such as `x * 2`
_IN_INFERENCE_MODE = """\
# In this Keras, your training=False also holds for the later layers, such as Dropout.
# This line keeps it so.
head = keras.Model(head.input, head(head.input, training=False))
"""


@dataclass(frozen=True)
class Cut:
    text: str  # from `model`, it makes `frozen` and `head`
    last: str  # the name of the frozen layer with the most weights
    parameters: int


def obstacle(model: ModelLike) -> str | None:
    frozen = [layer for layer in _leaf_layers(model) if not layer.trainable]
    if not any(layer.weights or not layer.built for layer in frozen):
        return "no layer with weights is frozen"
    if not (isinstance(model, keras.Sequential) or keras_private.has_functional_call(model)):
        return "the model's `call` is code of its own, which cannot be cut"
    for method in ("train_step", "test_step", "compute_loss", "compute_metrics"):
        if overrides(model, method):
            return f"the model has a `{method}` of its own, which needs all of it"
    return None


def first_layers(model: ModelLike) -> Operations:
    """Return the layers up to the last frozen one, with their sublayers.

    They stand for the frozen part where there is no batch to find the cut with.
    """
    layers = list(model.layers)
    while layers and all(part.trainable for part in all_layers(layers[-1])):
        layers.pop()
    return [part for layer in layers for part in all_layers(layer)]


def _leaf_layers(model: ModelLike) -> Operations:
    return [layer for layer in all_layers(model) if not isinstance(layer, keras.Model)]


class Cutter:
    """Finds the cut. An operation is *fixed* if its outputs are the same in every epoch."""

    def __init__(self, model: ModelLike, inputs: Any) -> None:
        """Run the model on real `inputs`, to see which layers draw or update their statistics."""
        self._model = model
        self._inputs = inputs
        self._custom_calls: dict[Any, Any] = {}  # the arguments of layers that run the user's code
        self._may_draw = functools.cache(self._is_random_in_a_trace)
        model(inputs, training=False)
        with around_layer_calls(self._note_call):
            self._stateful = _stateful_layers(model, inputs)

    def _note_call(self, call: Any, layer: LayerLike, /, *args: Any, **kwargs: Any) -> Any:
        if _custom_code(layer):
            self._custom_calls[layer] = args, kwargs
        return call(layer, *args, **kwargs)

    def cut(self) -> Cut:
        model = self._model
        fixed, readers = self._fixed_part(model)
        # The cut can lie within a nested model, such as a backbone whose last layers are trained.
        inner_fixed: Operations = []
        if len(readers) == 1 and _can_be_entered(model, readers[0]):
            inner_fixed, _ = self._fixed_part(readers[0])
        frozen = _with_weights(fixed + inner_fixed)
        if not frozen:
            raise Unproven("a trainable layer comes before the frozen ones")
        if not readers:
            raise Unproven("the whole model is frozen")
        if _with_weights(inner_fixed):
            last = readers[0]
            text = _cut_within(model, fixed, last, inner_fixed)
        else:
            last = max(frozen, key=lambda layer: layer.count_params())
            text = _Halves(model, "model", fixed).lines("head")
        with proof.failing_as(CANNOT_CUT):
            text = self._in_the_same_mode(text)
        return Cut(text, last.name, sum(layer.count_params() for layer in frozen))

    def _fixed_part(self, model: ModelLike) -> tuple[Operations, Operations]:
        """Return the fixed operations, and the others that read their outputs."""
        nodes = graph_nodes(model)
        if nodes is None:
            raise Unproven("the model's layers form no graph that could be cut")
        fixed = []
        readers = []
        fixed_tensors: set[int] = set()
        # A tensor that nothing trainable has touched -> the layer that makes it vary all the same.
        varying: dict[int, Any] = {}
        for operation, inputs, outputs in nodes:
            read = [id(tensor) for tensor in inputs]
            layers = all_layers(operation) if isinstance(operation, keras.Layer) else []
            learns = layers and operation.trainable_weights
            if not learns and all(each in fixed_tensors or each in varying for each in read):
                earlier = [varying[each] for each in read if each in varying]
                culprit = earlier[0] if earlier else self._varying_layer(layers)
                if culprit is None:
                    fixed.append(operation)
                    fixed_tensors.update(map(id, outputs))
                    continue
                if _with_weights([operation]):
                    raise Unproven(self._why_it_varies(culprit))
                varying |= dict.fromkeys(map(id, outputs), culprit)
            if fixed_tensors.intersection(read):
                readers.append(operation)
        return fixed, readers

    def _varying_layer(self, layers: Operations) -> Any:
        for layer in reversed(layers):
            if layer in self._stateful or self._may_draw(layer):
                return layer
        return None

    def _why_it_varies(self, layer: LayerLike) -> str:
        named = f"{type(layer).__name__} `{layer.name}`"
        if layer not in self._stateful or any(map(proof.has_random_state, all_layers(layer))):
            return f"the {named} draws anew in each step, before or within the frozen layers"
        return f"the frozen {named} runs in training mode, and so depends on the batch"

    def _is_random_in_a_trace(self, layer: LayerLike) -> bool:
        """Return whether a custom layer may draw.

        A trace holds every branch and nested function, where a run shows only those that it takes.
        """
        if layer not in self._custom_calls:
            return False
        if behaviour.named_generators(effects.reach_of([layer, *_custom_code(layer)])):
            return True
        args, kwargs = self._custom_calls[layer]
        if proof.takes_training_flag(layer, args):
            kwargs = {"training": True} | kwargs
        tensors = list(filter(tf.is_tensor, keras.tree.flatten(args)))

        def call(*symbolic: Any) -> None:
            replaced = dict(zip(map(id, tensors), symbolic, strict=True))
            given = keras.tree.map_structure(lambda part: replaced.get(id(part), part), args)
            layer(*given, **kwargs)

        with proof.failing_as(
            f"the layer `{layer.name}` cannot be traced, so it may draw in a branch that was not"
            " seen"
        ):
            graph = tf.function(call).get_concrete_function(*tensors).graph
        operations = stateful_operations(graph)
        return any(is_draw(name) or name.startswith(("Rng", "Assign")) for name in operations)

    def _in_the_same_mode(self, text: str) -> str:
        """Return the lines under which the head's layers run in the mode that they had before.

        In newer Keras, `base(x, training=False)` also holds for the layers after it.
        """
        for lines in (text, text + _IN_INFERENCE_MODE):
            parts = proof.run_code(lines, {"model": self._model})
            stateful = _stateful_layers(parts["head"], parts["frozen"](self._inputs))
            if stateful == self._stateful.intersection(all_layers(parts["head"])):
                return lines
        raise Unproven(
            "the layers after the frozen ones would run in another mode than they do in the whole"
            " model"
        )


def _stateful_layers(model: ModelLike, inputs: Any) -> set[Any]:
    """Return the layers whose statistics or random state change in one pass in training mode."""
    before = [
        (layer, variable, variable.numpy())
        for layer in _leaf_layers(model)
        for variable in layer.non_trainable_variables
    ]
    model(inputs, training=True)
    return {layer for layer, variable, old in before if not np.array_equal(old, variable.numpy())}


def _custom_code(layer: LayerLike) -> list[Any]:
    """Return the user's functions that a layer runs: `call`, a Lambda's function, an activation."""
    functions = [type(layer).call, *filter(inspect.isfunction, vars(layer).values())]
    return list(filter(definition, functions))


def _with_weights(operations: Operations) -> Operations:
    layers = [each for each in dict.fromkeys(operations) if isinstance(each, keras.Layer)]
    return [layer for layer in layers if layer.weights]


def _can_be_entered(model: ModelLike, operation: Any) -> bool:
    """Return whether the operation is a nested model with a graph, which is called once."""
    calls = sum(other is operation for other, _, _ in graph_nodes(model) or [])
    return calls == 1 and isinstance(operation, keras.Model) and bool(graph_nodes(operation))


def _cut_within(model: ModelLike, fixed: Operations, inner: Any, inner_fixed: Operations) -> str:
    """Return the lines for a cut within the nested model `inner`."""
    text = f"inner = model.layers[{model.layers.index(inner)}]\n"
    text += _Halves(inner, "inner", inner_fixed).lines("rest")
    if not all(isinstance(operation, keras.layers.InputLayer) for operation in fixed):
        text += f"frozen = keras.Sequential([{_Halves(model, 'model', fixed).first()}, frozen])\n"
    arguments = "rest.inputs"
    if not isinstance(model, keras.Sequential):
        for name, value in keras_private.call_options(model, inner).items():
            if isinstance(value, bool):  # such as training=False
                arguments += f", {name}={value}"
    outputs = f"rest({arguments})"
    if inner is not model.layers[-1]:
        outputs = f"{_Halves(model, 'model', [*fixed, inner]).second()}({outputs})"
    return f"{text}head = keras.Model(rest.inputs, {outputs})\n"


class _Halves:
    """The code for the two halves of a model, whose first half has the operations `fixed`."""

    def __init__(self, model: ModelLike, name: str, fixed: Operations) -> None:
        self._model = model
        self._name = name  # of the model in the code
        self._is_sequential = isinstance(model, keras.Sequential)
        self._index = sum(layer in fixed for layer in model.layers)
        read_later = [
            tensor
            for operation, inputs, _ in graph_nodes(model) or []
            if operation not in fixed
            for tensor in inputs
        ]
        # The tensors that the first half hands to the second, by their ids.
        self._boundary = {
            id(tensor): tensor
            for tensor in [*read_later, *model.outputs]
            if made_by(tensor) in fixed
        }

    def lines(self, second: str) -> str:
        """Return the lines that name the first half `frozen`, and the other `second`."""
        cut = "" if self._is_sequential else f"cut = {self._boundary_code()}\n"
        return f"{cut}frozen = {self.first('cut')}\n{second} = {self.second('cut')}\n"

    def first(self, boundary: str = "") -> str:
        if self._is_sequential:
            return f"keras.Sequential({self._name}.layers[:{self._index}])"
        return f"keras.Model({self._name}.input, {boundary or self._boundary_code()})"

    def second(self, boundary: str = "") -> str:
        if not self._is_sequential:
            return f"keras.Model({boundary or self._boundary_code()}, {self._name}.output)"
        (tensor,) = self._boundary.values()
        dtype = "" if tensor.dtype == "float32" else f', dtype="{tensor.dtype}"'
        layers = f"{self._name}.layers[{self._index}:]"
        return f"keras.Sequential([keras.Input({tensor.shape[1:]}{dtype}), *{layers}])"

    def _boundary_code(self) -> str:
        expressions = {}
        # Later entries win, so a tensor is named as a layer's output where it is one.
        for group in ("operations", "layers"):
            for side in ("input", "output"):
                for index, operation in enumerate(getattr(self._model, group)):
                    value = getattr(operation, side)
                    expression = expressions[id(value)] = f"{self._name}.{group}[{index}].{side}"
                    if isinstance(value, list | tuple):
                        for item, tensor in enumerate(value):
                            expressions[id(tensor)] = f"{expression}[{item}]"
        if self._boundary.keys() - expressions:
            raise Unproven("the layers at the end of the frozen part are called in several places")
        code = ", ".join(expressions[tensor] for tensor in self._boundary)
        return code if len(self._boundary) == 1 else f"({code})"
