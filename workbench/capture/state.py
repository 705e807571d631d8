"""What training changes in a model, as plain arrays that can go from one copy to another."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from workbench.capture.describe import optimizers_of
from workbench.compat import keras_private
from workbench.compat.interfaces import ModelLike, VariableLike


@dataclass(frozen=True)
class OptimizerState:
    kind: str
    updates: int
    slots: list[Any]
    learning_rate: float | None  # None for a schedule, and for one that is not the user's


@dataclass(frozen=True)
class State:
    variables: list[Any]
    optimizers: dict[str, OptimizerState]  # by attribute
    spec: Any  # of a batch, to build a copy that is not built yet


def make_variables(model: ModelLike, spec: Any) -> None:
    """Build the model, its metrics and its optimizers, without taking a step."""
    strategy = model.distribute_strategy
    if model.run_eagerly or strategy.num_replicas_in_sync > 1:
        keras_private.build_on_spec(model, spec)
    if not model.run_eagerly:
        step = tf.function(lambda data: strategy.run(model.train_step, (data,)), autograph=False)
        step.get_concrete_function(spec)


def state_of(model: ModelLike, spec: Any, with_rates: bool = True) -> State:
    optimizers = {}
    for attribute, optimizer in optimizers_of(model).items():
        rate = keras_private.learning_rate_of(optimizer)
        optimizers[attribute] = OptimizerState(
            kind=type(optimizer).__name__,
            updates=int(optimizer.iterations.numpy()),
            slots=[slot.numpy() for slot in _slots(optimizer)],
            learning_rate=rate if with_rates and isinstance(rate, float) else None,
        )
    return State([variable.numpy() for variable in own_variables(model)], optimizers, spec)


def load_state(model: ModelLike, state: State, spec: Callable[[], Any] | None = None) -> list[str]:
    """Give the model this state. `spec`, if given, replaces `state.spec`.

    Returns a sentence for each optimizer whose state does not fit.
    """
    optimizers = optimizers_of(model)
    misfits = []
    unbuilt = any(
        state.optimizers[name].slots and not optimizer.built
        for name, optimizer in optimizers.items()
    )
    if not state.variables and not unbuilt:  # from a model that was not built
        return []
    if unbuilt or len(own_variables(model)) != len(state.variables):
        make_variables(model, spec() if spec else state.spec)
    for variable, value in zip(own_variables(model), state.variables, strict=True):
        variable.assign(value)
    for attribute, optimizer in optimizers.items():
        trained = state.optimizers[attribute]
        slots = _slots(optimizer)
        same_shapes = _shapes(slots) == _shapes(trained.slots)
        if trained.kind != type(optimizer).__name__ or not same_shapes:
            misfits.append(
                f"It trained with {trained.kind}, so your {type(optimizer).__name__} keeps its old"
                " state."
            )
            continue
        for slot, value in zip(slots, trained.slots, strict=True):
            slot.assign(value)
        keras_private.set_updates(optimizer, trained.updates)
        if trained.learning_rate not in (None, keras_private.learning_rate_of(optimizer)):
            optimizer.learning_rate = trained.learning_rate
    return misfits


def own_variables(model: ModelLike) -> list[Any]:
    """Return the weights and the seeds, without the metrics."""
    metrics = {id(variable) for variable in model.metrics_variables}
    return [variable for variable in model.variables if id(variable) not in metrics]


def non_finite_weights(model: ModelLike) -> list[str]:
    """Return the paths of the weights that hold a NaN or an infinity."""
    return [each.path for each in model.weights if "float" in each.dtype and _is_spoilt(each)]


def _is_spoilt(weight: VariableLike) -> bool:
    if weight.trainable or weight.name.startswith("moving_"):
        return not np.isfinite(weight.numpy()).all()
    # An infinity in a weight that does not learn may be a mask.
    return bool(np.isnan(weight.numpy()).any())


def listed(paths: list[str]) -> str:
    text = ", ".join(f"`{path}`" for path in paths[:3])
    if len(paths) > 3:
        text += f" and {len(paths) - 3} more"
    return text


def _slots(optimizer: keras.optimizers.Optimizer) -> list[Any]:
    skip = {"iteration", "learning_rate"}  # OptimizerState holds these in fields of their own
    return [
        slot
        for slot in optimizer.variables
        if slot.name not in skip and not keras_private.is_accumulator(slot)
    ]


def _shapes(arrays: list[Any]) -> list[tuple[int, ...]]:
    return [tuple(array.shape) for array in arrays]


def variables_of(model: ModelLike) -> dict[str, list[Any]]:
    optimizers = keras_private.all_optimizers(model)
    held = {id(each): each for optimizer in optimizers for each in optimizer.variables}
    return {
        "model": own_variables(model),
        "optimizer": list(held.values()),
        "metrics": model.metrics_variables,
    }
