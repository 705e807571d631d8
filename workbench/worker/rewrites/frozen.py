"""Cut a model where its frozen first part ends, as the lines that a user would write."""

import contextlib
import functools
import inspect
import itertools
from collections.abc import Callable, Iterator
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
from workbench.compat.keras_private import all_layers, made_by
from workbench.compat.tensorflow_private import is_draw
from workbench.worker.activations import around_layer_calls
from workbench.worker.pipeline import behaviour
from workbench.worker.rewrites.proof import Unproven, draws, failing_as, run_code

_IN_INFERENCE_MODE = """\
# In this Keras, your training=False also holds for the later layers, such as Dropout. This line keeps it so.
head = keras.Model(head.input, head(head.input, training=False))
"""


@dataclass(frozen=True)
class Cut:
    text: str  # from `model`, it makes `frozen` and `head`
    last: str  # the name of the frozen layer with the most weights
    parameters: int


def obstacle(model: ModelLike) -> str | None:
    layers = [layer for layer in all_layers(model) if not isinstance(layer, keras.Model)]
    if not any(not layer.trainable and (layer.weights or not layer.built) for layer in layers):
        return "no layer with weights is frozen"
    if not (isinstance(model, keras.Sequential) or keras_private.has_functional_call(model)):
        return "the model's `call` is code of its own, which cannot be cut"
    for method in ("train_step", "test_step", "compute_loss", "compute_metrics"):
        if getattr(type(model), method) is not getattr(keras.Model, method):
            return f"the model has a `{method}` of its own, which needs all of it"
    return None


def first_layers(model: ModelLike) -> list[Any]:
    """Return the layers up to the last frozen one, with those within them.

    The cut is not known without a batch.
    """
    parts = [all_layers(layer) for layer in model.layers]
    last = max(
        (at for at, layers in enumerate(parts) if not all(layer.trainable for layer in layers)),
        default=-1,
    )
    return [layer for layers in parts[: last + 1] for layer in layers]


def find_cut(model: ModelLike, inputs: Any) -> Cut:
    """`inputs` is a real batch.

    One pass in training mode shows which layers draw, or update their statistics.
    """
    model(inputs, training=False)
    with _noting_own_calls() as calls:
        changed = _moving_layers(model, inputs)
    cutter = _Cutter(
        changed, functools.cache(lambda layer: layer in calls and _may_draw(layer, *calls[layer]))
    )
    lines = cutter.lines(model)
    heaviest = max(cutter.frozen, key=lambda layer: layer.count_params())
    parameters = sum(layer.count_params() for layer in cutter.frozen)
    with failing_as("the model cannot be cut after its frozen layers"):
        text = _in_the_same_mode("\n".join(lines) + "\n", model, inputs, changed)
    return Cut(text, cutter.within or heaviest.name, parameters)


def _moving_layers(model: ModelLike, inputs: Any) -> set[Any]:
    """Return the layers whose statistics or random state one pass in training mode moves."""
    state = {
        layer: layer.non_trainable_variables
        for layer in all_layers(model)
        if not isinstance(layer, keras.Model)
    }
    before = {
        layer: [variable.numpy() for variable in variables] for layer, variables in state.items()
    }
    model(inputs, training=True)
    return {
        layer
        for layer, variables in state.items()
        if not all(
            np.array_equal(old, new.numpy())
            for old, new in zip(before[layer], variables, strict=True)
        )
    }


def _in_the_same_mode(text: str, model: ModelLike, inputs: Any, moving: set[Any]) -> str:
    """In newer Keras, `base(x, training=False)` also holds for the layers after it.

    So it must for the head.
    """
    features = run_code(text, {"model": model})["frozen"](inputs)
    for lines in (text, text + _IN_INFERENCE_MODE):
        head = run_code(lines, {"model": model})["head"]
        if _moving_layers(head, features) == moving.intersection(all_layers(head)):
            return lines
    raise Unproven(
        "the layers after the frozen ones would run in another mode than they do in the whole model"
    )


def _own_code(layer: LayerLike) -> list[Any]:
    """Return the user's functions that a layer runs itself: its `call`, a Lambda's function or an activation."""
    return [
        code
        for code in (type(layer).call, *filter(inspect.isfunction, vars(layer).values()))
        if definition(code)
    ]


@contextlib.contextmanager
def _noting_own_calls() -> Iterator[dict[Any, tuple[Any, Any]]]:
    """Give the arguments with which each layer that runs the user's code is called within the block."""
    calls = {}

    def noted(original: Any, layer: LayerLike, /, *args: Any, **kwargs: Any) -> Any:
        if _own_code(layer):
            calls[layer] = args, kwargs
        return original(layer, *args, **kwargs)

    with around_layer_calls(noted):
        yield calls


def _may_draw(layer: LayerLike, args: Any, kwargs: dict[str, Any]) -> bool:
    """A trace holds every branch and every nested function, where a run shows only those that it takes."""
    if behaviour.named_generators(effects.reach_of([layer, *_own_code(layer)])):
        return True
    if "training" in list(inspect.signature(layer.call).parameters)[len(args) :]:
        kwargs = {"training": True} | kwargs
    tensors = [part for part in keras.tree.flatten(args) if tf.is_tensor(part)]

    def call(*given: Any) -> None:
        fed = dict(zip(map(id, tensors), given, strict=True))
        layer(*keras.tree.map_structure(lambda part: fed.get(id(part), part), args), **kwargs)

    with failing_as(
        f"the layer `{layer.name}` cannot be traced, so it may draw in a branch that was not seen"
    ):
        operations = stateful_operations(tf.function(call).get_concrete_function(*tensors).graph)
    return any(is_draw(name) or name.startswith(("Rng", "Assign")) for name in operations)


class _Cutter:
    def __init__(self, changing: set[Any], may_draw: Callable[[Any], bool]) -> None:
        self._may_draw = may_draw
        self._changing = changing  # the layers whose state moves in training
        self.frozen: list[Any] = []  # the layers with weights that run once
        self.within = ""  # the nested model in which the cut lies

    def lines(self, model: ModelLike) -> list[str]:
        fixed, following = self._fixed_part(model)
        self.frozen = _weighty(fixed)
        inner = (
            following[0]
            if len(following) == 1 and self._can_be_entered(model, following[0])
            else None
        )
        inner_fixed = self._fixed_part(inner)[0] if inner else []
        self.frozen += _weighty(inner_fixed)
        if not self.frozen:
            raise Unproven("a trainable layer comes before the frozen ones")
        if not following:
            raise Unproven("the whole model is frozen")
        if not (inner and _weighty(inner_fixed)):
            return _halves(model, "model", fixed, "frozen", "head")

        self.within = inner.name
        lines = [f"inner = model.layers[{model.layers.index(inner)}]"]
        lines += _halves(inner, "inner", inner_fixed, "frozen", "rest")
        if any(not isinstance(operation, keras.layers.InputLayer) for operation in fixed):
            first = _first_half(model, "model", fixed, _boundary_text(model, "model", fixed))
            lines.append(f"frozen = keras.Sequential([{first}, frozen])")
        options = (
            {} if isinstance(model, keras.Sequential) else keras_private.call_options(model, inner)
        )
        given = "".join(
            f", {name}={value!r}" for name, value in options.items() if isinstance(value, bool)
        )
        if inner is model.layers[-1]:
            return [*lines, f"head = keras.Model(rest.inputs, rest(rest.inputs{given}))"]
        top = _second_half(
            model, "model", [*fixed, inner], _boundary_text(model, "model", [*fixed, inner])
        )
        return [*lines, f"head = keras.Model(rest.inputs, {top}(rest(rest.inputs{given})))"]

    def _can_be_entered(self, model: ModelLike, operation: Any) -> bool:
        nodes = keras_private.graph_nodes(model) or []
        is_called_once = sum(other is operation for other, _, _ in nodes) == 1
        return (
            is_called_once
            and isinstance(operation, keras.Model)
            and bool(keras_private.graph_nodes(operation))
        )

    def _fixed_part(self, model: ModelLike) -> tuple[list[Any], list[Any]]:
        """The operations whose outputs are the same in every epoch, and the others that read those outputs."""
        nodes = keras_private.graph_nodes(model)
        if nodes is None:
            raise Unproven("the model's layers form no graph that could be cut")
        fixed, following, same = [], [], set[int]()
        spoilt: dict[int, Any] = {}  # a tensor that would be the same, were it not for this layer
        for operation, inputs, outputs in nodes:
            layers = all_layers(operation) if isinstance(operation, keras.Layer) else []
            learns = bool(layers) and bool(operation.trainable_weights)
            if learns or not all(id(tensor) in same or id(tensor) in spoilt for tensor in inputs):
                following += [operation] if any(id(tensor) in same for tensor in inputs) else []
                continue
            earlier = (spoilt[id(tensor)] for tensor in inputs if id(tensor) in spoilt)
            own = (
                layer
                for layer in reversed(layers)
                if layer in self._changing or self._may_draw(layer)
            )
            if (culprit := next(itertools.chain(earlier, own), None)) is None:
                fixed.append(operation)
                same.update(map(id, outputs))
            elif _weighty([operation]):
                raise Unproven(_why_not(culprit, draws_itself=culprit not in self._changing))
            else:
                following += [operation] if any(id(tensor) in same for tensor in inputs) else []
                spoilt |= dict.fromkeys(map(id, outputs), culprit)
        return fixed, following


def _why_not(layer: LayerLike, draws_itself: bool) -> str:
    if draws_itself or any(map(draws, all_layers(layer))):
        return (
            f"the {type(layer).__name__} `{layer.name}` draws anew in each step, before or within"
            " the frozen layers"
        )
    return (
        f"the frozen {type(layer).__name__} `{layer.name}` runs in training mode, and so depends on"
        " the batch"
    )


def _weighty(operations: list[Any]) -> list[Any]:
    return [
        part for part in dict.fromkeys(operations) if isinstance(part, keras.Layer) and part.weights
    ]


def _halves(model: ModelLike, name: str, fixed: list[Any], first: str, second: str) -> list[str]:
    boundary = _boundary_text(model, name, fixed)
    lines = [f"cut = {boundary}"] if boundary else []
    halves = _first_half(model, name, fixed, "cut"), _second_half(model, name, fixed, "cut")
    return [*lines, f"{first} = {halves[0]}", f"{second} = {halves[1]}"]


def _first_half(model: ModelLike, name: str, fixed: list[Any], boundary: str) -> str:
    if isinstance(model, keras.Sequential):
        return f"keras.Sequential({name}.layers[:{sum(layer in fixed for layer in model.layers)}])"
    return f"keras.Model({name}.input, {boundary})"


def _second_half(model: ModelLike, name: str, fixed: list[Any], boundary: str) -> str:
    if not isinstance(model, keras.Sequential):
        return f"keras.Model({boundary}, {name}.output)"
    (tensor,) = _boundary(model, fixed)
    kind = "" if tensor.dtype == "float32" else f', dtype="{tensor.dtype}"'
    later = f"{name}.layers[{sum(layer in fixed for layer in model.layers)}:]"
    return f"keras.Sequential([keras.Input({tensor.shape[1:]}{kind}), *{later}])"


def _boundary(model: ModelLike, fixed: list[Any]) -> list[Any]:
    """The tensors that the fixed part hands to the rest."""
    nodes = keras_private.graph_nodes(model) or []
    read = [tensor for operation, inputs, _ in nodes if operation not in fixed for tensor in inputs]
    return list(
        {
            id(tensor): tensor for tensor in [*read, *model.outputs] if made_by(tensor) in fixed
        }.values()
    )


def _boundary_text(model: ModelLike, name: str, fixed: list[Any]) -> str:
    """Empty for a Sequential model, which is cut by the places of its layers."""
    if isinstance(model, keras.Sequential):
        return ""
    known: dict[int, str] = {}
    for group in ("operations", "layers"):
        for side in ("input", "output"):
            for at, operation in enumerate(getattr(model, group)):
                value = getattr(operation, side)
                many = enumerate(value) if isinstance(value, list | tuple) else ()
                known |= {
                    id(tensor): f"{name}.{group}[{at}].{side}[{index}]" for index, tensor in many
                }
                known[id(value)] = f"{name}.{group}[{at}].{side}"
    texts = [known.get(id(tensor)) for tensor in _boundary(model, fixed)]
    if not all(texts):
        raise Unproven("the layers at the end of the frozen part are called in several places")
    return str(texts[0]) if len(texts) == 1 else f"({', '.join(map(str, texts))})"
