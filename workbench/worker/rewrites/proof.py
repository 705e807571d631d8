"""Show on real batches that a rewrite leaves the loss and the gradients as they are.

Proofs run on a copy of the model as the user wrote it, so they disturb neither its weights nor its
random streams. The copy's weights are moved first: at the start of a training, a bias of 0 hides
whatever would come through it.
"""

import contextlib
import gc
import inspect
import math
import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar
from unittest import mock

import keras
import numpy as np
import tensorflow as tf

from workbench.capture.faults import GENERATED, is_wrong_call_of_a_library
from workbench.capture.live import restore_model
from workbench.capture.workload import Workload
from workbench.compat import keras_2
from workbench.compat.interfaces import LayerLike, ModelLike
from workbench.compat.keras_private import all_layers, build_on_spec
from workbench.compat.libraries import is_a, is_keras_2, overrides
from workbench.worker import explain
from workbench.worker.activations import Forward, around_layer_calls, trace_forward, without_updates
from workbench.worker.devices import reset_host_peak
from workbench.worker.remembered import remembered
from workbench.worker.restored import Restored

T = TypeVar("T")
NamedArrays = dict[str, Any]  # arrays, by what a message calls them
_ROWS = 16
_MOVED_ZERO = 0.3
_ROUNDING, _HALF_ROUNDING = 1e-3, 5e-2


class Unproven(Exception):
    """Its text is the reason for which the knob is ignored."""


def proven(target: Restored, knob: str, find: Callable[[], T], *key: object) -> T | None:
    """The plan that `find` makes and proves, once for a snapshot and `key`.

    None if the knob must be ignored.
    """

    def attempt() -> T | Unproven:
        try:
            with failing_as("it could not be checked on a batch"), _exact():
                return find()
        except Unproven as reason:
            return Unproven(str(reason))
        finally:
            gc.collect()
            reset_host_peak()

    if isinstance(plan := remembered(target.workload, (knob, *key), attempt), Unproven):
        target.readback.ignored[knob] = str(plan)
        return None
    return plan


@contextlib.contextmanager
def failing_as(reason: str) -> Iterator[None]:
    """An error of the user's code within this block is a reason to ignore the knob.

    One of ours is raised.
    """
    try:
        yield
    except Unproven:
        raise
    except Exception as error:
        if explain.is_internal(error) or explain.out_of_memory(error):
            raise
        if is_wrong_call_of_a_library(error):  # raised from here, it counts as ours
            raise RuntimeError(explain.cause(error)) from error
        raise Unproven(f"{reason}. {explain.located(error)}".rstrip(".")) from error


def forward_on(model: ModelLike, batch: Any) -> Forward:
    """A `train_step` of the user's may give the model something else than the batch's inputs."""
    with failing_as("the model cannot be called on a batch's inputs"):
        return trace_forward(model, keras.utils.unpack_x_y_sample_weight(batch)[0])


@contextlib.contextmanager
def _exact() -> Iterator[None]:
    """Without TensorFloat-32, and without a trace in the generators or the policy."""
    states, policy = (random.getstate(), np.random.get_state()), keras.config.dtype_policy()
    rounds = tf.config.experimental.tensor_float_32_execution_enabled()
    tf.config.experimental.enable_tensor_float_32_execution(False)
    try:
        yield
    finally:
        tf.config.experimental.enable_tensor_float_32_execution(rounds)
        keras.config.set_dtype_policy(policy)
        random.setstate(states[0])
        np.random.set_state(states[1])


def plain_copy(workload: Workload) -> Any:
    """Each copy gets the same weights, also where they are drawn when it is first called."""
    keras.config.set_dtype_policy(workload.description.settings.policy)
    random.seed(0)
    np.random.seed(0)
    keras_2.adapt(model := restore_model(workload.folder, workload.from_functions))
    return model


def moved_copy(workload: Workload, batch: Any) -> Any:
    """Return a copy whose trainable weights have left their first values, each time in the same way."""
    model, noise = plain_copy(workload), np.random.default_rng(0)
    has_own_step = is_keras_2(model) or overrides(model, "train_step")
    if has_own_step and not all(layer.built for layer in all_layers(model)):
        outcomes(model, [batch])  # only that step knows how the layers are called
    elif not has_own_step and not model.built:
        build_on_spec(model, batch)
    normalising = [layer for layer in all_layers(model) if is_a(layer, "layers.BatchNormalization")]
    means = [layer.moving_mean for layer in normalising if layer.trainable and layer.built]
    for weight in (*model.trainable_weights, *means):
        values = np.asarray(weight.numpy())
        weight.assign(_moved(values, noise).astype(values.dtype))
    return model


def _moved(values: Any, noise: np.random.Generator) -> Any:
    """No value changes its sign, and zeros become positive: they then pass a ReLU, and a root of one stays defined."""
    factors = noise.random(values.shape, np.float32) + 0.5
    inputs = math.prod(values.shape[:-1])
    return factors * np.where(values == 0, _MOVED_ZERO / math.sqrt(max(1, inputs)), values)


def few_rows(batch: Any) -> Any:
    parts = tf.nest.flatten(batch)
    can_be_cut = all(isinstance(part, tf.Tensor) and part.shape.rank for part in parts)
    return tf.nest.map_structure(lambda part: part[:_ROWS], batch) if can_be_cut else batch


def outcomes(
    model: ModelLike, batches: Sequence[Any], stepping: Any = None, as_graph: bool = False
) -> list[NamedArrays]:
    """The logs and gradients of a training step on each batch, without an update.

    `stepping` takes the steps in the place of `model`, and shares its variables.
    """
    stepping = stepping or model

    def step(batch: Any) -> NamedArrays:
        pairs: list[Any] = []
        with without_updates(stepping, pairs.extend):
            logs = stepping.train_step(batch)
        places = {id(variable): place for place, variable in enumerate(model.trainable_variables)}
        found = {f"the {name}": value for name, value in (logs or {}).items()}
        for gradient, variable in pairs:
            if gradient is not None:
                found[f"gradient {places.get(id(variable), variable.name)}"] = tf.convert_to_tensor(
                    gradient
                )
        return found

    run = tf.function(step, autograph=False) if as_graph else step
    stepping.reset_metrics()
    with without_noise():
        return [tf.nest.map_structure(np.asarray, run(batch)) for batch in batches]


def require_same(
    old: Sequence[NamedArrays], new: Sequence[NamedArrays], model: ModelLike, why: str
) -> None:
    """`why` starts the reason, which goes on with what differs."""
    rounding = (
        _HALF_ROUNDING if any("16" in layer.compute_dtype for layer in model.layers) else _ROUNDING
    )
    for before, after in zip(old, new, strict=True):
        largest = max(
            [_norm(value) for name, value in before.items() if name.startswith("gradient")],
            default=0,
        )
        for name in sorted(
            before.keys() | after.keys(), key=lambda name: (name != "the loss", "gradient" in name)
        ):
            a, b = before.get(name), after.get(name)
            floor = 1e-3 * largest if name.startswith("gradient") else 1e-4
            if (
                a is None
                or b is None
                or a.shape != b.shape
                or not _norm(a - b) <= rounding * max(_norm(a), floor)
            ):
                raise Unproven(f"{why} {_difference(name, a, b)}")


def _difference(name: str, old: Any, new: Any) -> str:
    if name.startswith("gradient"):
        return "the gradients change"
    are_numbers = np.shape(old) == np.shape(new) == () and old is not None and new is not None
    return (
        f"{name} goes from {float(old):.5g} to {float(new):.5g}"
        if are_numbers
        else f"{name} changes"
    )


def _norm(values: Any) -> float:
    return float(np.linalg.norm(np.asarray(values, "float64").ravel()))


def draws(layer: LayerLike) -> bool:
    held = vars(layer)
    return "_random_generator" in held or any(
        isinstance(value, keras.random.SeedGenerator) for value in held.values()
    )


def without_noise() -> contextlib.ExitStack:
    """Dropout draws other numbers for another shape, and TensorFlow other ones in a graph.

    Neither is a difference.
    """

    def calm(original: Any, layer: LayerLike, /, *args: Any, **kwargs: Any) -> Any:
        if draws(layer) or is_a(layer, "layers.RNN"):
            parameters = list(inspect.signature(layer.call).parameters)
            kwargs |= {"training": False} if "training" in parameters[len(args) :] else {}
        return original(layer, *args, **kwargs)

    def fixed(stateless: Any) -> Any:
        return lambda shape, *args, seed=None, **kwargs: stateless(shape, [0, 0], *args, **kwargs)

    stack = contextlib.ExitStack()
    stack.enter_context(around_layer_calls(calm))
    for name in ("normal", "uniform", "truncated_normal"):
        stack.enter_context(
            mock.patch.object(tf.random, name, fixed(getattr(tf.random, f"stateless_{name}")))
        )
    return stack


def run_code(text: str, names: dict[str, Any] | None = None) -> dict[str, Any]:
    """Run the very lines that `code` will give to the user, and return the names that they define."""
    space = (names or {}) | {"__name__": "__main__", "tf": tf, "keras": keras, "np": np}
    exec(compile(text, GENERATED, "exec"), space)
    return space
