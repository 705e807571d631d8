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
from workbench.worker.declined import Declined
from workbench.worker.devices import reset_host_peak
from workbench.worker.remembered import remembered

T = TypeVar("T")
NamedArrays = dict[str, Any]  # logs and gradients, by what a message calls them
Namespace = dict[str, Any]

_ROWS = 16
_MOVED_ZERO = 0.3
_TOLERANCE = 1e-3
_HALF_PRECISION_TOLERANCE = 5e-2


class Unproven(Declined):
    """A proof has failed."""


def once(workload: Workload, key: object, prove: Callable[[], T]) -> T:
    """Return the plan that `prove` gives, or raise Unproven.

    Later workers on this snapshot get the same answer for the same `key`, without a new proof.
    """

    def attempt() -> tuple[Any, str | None]:
        try:
            with failing_as("it could not be checked on a batch"), _isolated():
                return prove(), None
        except Declined as reason:
            return None, str(reason)
        finally:
            gc.collect()
            reset_host_peak()

    plan: T
    plan, reason = remembered(workload, key, attempt)
    if reason:
        raise Unproven(reason)
    return plan


@contextlib.contextmanager
def failing_as(reason: str) -> Iterator[None]:
    """Turn an error of the user's code into Unproven, with this reason. Our own errors pass."""
    try:
        yield
    except Declined:
        raise
    except Exception as error:
        if explain.is_internal(error) or explain.out_of_memory(error):
            raise
        if is_wrong_call_of_a_library(error):  # raised from here, it counts as ours
            raise RuntimeError(explain.cause(error)) from error
        raise Unproven(f"{reason}. {explain.located(error)}".rstrip(".")) from error


@contextlib.contextmanager
def _isolated() -> Iterator[None]:
    """Turn TensorFloat-32 off, and restore the random generators and the dtype policy after."""
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    policy = keras.config.dtype_policy()
    had_tf32 = tf.config.experimental.tensor_float_32_execution_enabled()
    tf.config.experimental.enable_tensor_float_32_execution(False)
    try:
        yield
    finally:
        tf.config.experimental.enable_tensor_float_32_execution(had_tf32)
        keras.config.set_dtype_policy(policy)
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def inputs_of(batch: Any) -> Any:
    return keras.utils.unpack_x_y_sample_weight(batch)[0]


def forward_on(model: ModelLike, batch: Any) -> Forward:
    """Trace the model on a batch's inputs. A custom `train_step` may give it something else."""
    with failing_as("the model cannot be called on a batch's inputs"):
        return trace_forward(model, inputs_of(batch))


def plain_copy(workload: Workload) -> Any:
    """Return a copy of the model. All copies have the same weights, also those built later."""
    keras.config.set_dtype_policy(workload.description.settings.policy)
    random.seed(0)
    np.random.seed(0)
    model = restore_model(workload.folder, workload.from_functions)
    keras_2.adapt(model)
    return model


def moved_copy(workload: Workload, batch: Any) -> Any:
    """Return a copy whose weights have left their first values, each time in the same way."""
    model = plain_copy(workload)
    if is_keras_2(model) or overrides(model, "train_step"):
        if not all(layer.built for layer in all_layers(model)):
            outcomes(model, [batch])  # only that step knows how the layers are called
    elif not model.built:
        build_on_spec(model, batch)
    moving_means = [
        layer.moving_mean
        for layer in all_layers(model)
        if is_a(layer, "layers.BatchNormalization") and layer.trainable and layer.built
    ]
    noise = np.random.default_rng(0)
    for weight in model.trainable_weights + moving_means:
        values = np.asarray(weight.numpy())
        # No value changes its sign, and zeros become positive: they then pass a ReLU, and a square
        # root stays defined.
        fan_in = max(1, math.prod(values.shape[:-1]))
        nonzero = np.where(values == 0, _MOVED_ZERO / math.sqrt(fan_in), values)
        factors = noise.random(values.shape, np.float32) + 0.5
        weight.assign((factors * nonzero).astype(values.dtype))
    return model


def rows_of(batch: Any, rows: slice) -> Any:
    return tf.nest.map_structure(lambda part: part[rows], batch)


def has_rows(batch: Any) -> bool:
    """Return whether all parts of the batch are dense tensors with a batch axis."""
    return all(isinstance(part, tf.Tensor) and part.shape.rank for part in tf.nest.flatten(batch))


def few_rows(batch: Any) -> Any:
    return rows_of(batch, slice(_ROWS)) if has_rows(batch) else batch


def outcomes(
    model: ModelLike, batches: Sequence[Any], stand_in: Any = None, as_graph: bool = False
) -> list[NamedArrays]:
    """Return the logs and gradients of a training step on each batch. No weight is updated.

    A `stand_in` takes the steps in the place of `model`, and shares its variables.
    """
    trained = stand_in or model

    def step(batch: Any) -> NamedArrays:
        gradients: list[Any] = []
        with without_updates(trained, gradients.extend):
            logs = trained.train_step(batch) or {}
        found = {f"the {name}": value for name, value in logs.items()}
        indices = {id(variable): index for index, variable in enumerate(model.trainable_variables)}
        for gradient, variable in gradients:
            if gradient is not None:
                index = indices.get(id(variable), variable.name)
                found[f"gradient {index}"] = tf.convert_to_tensor(gradient)
        return found

    run = tf.function(step, autograph=False) if as_graph else step
    trained.reset_metrics()
    with without_noise():
        return [tf.nest.map_structure(np.asarray, run(batch)) for batch in batches]


def require_same(
    old: Sequence[NamedArrays], new: Sequence[NamedArrays], model: ModelLike, why: str
) -> None:
    """Raise Unproven unless the outcomes agree. Its reason is `why`, followed by what differs."""
    is_half = any("16" in layer.compute_dtype for layer in model.layers)
    tolerance = _HALF_PRECISION_TOLERANCE if is_half else _TOLERANCE
    for before, after in zip(old, new, strict=True):
        if difference := _first_difference(before, after, tolerance):
            raise Unproven(f"{why} {difference}")


def _first_difference(before: NamedArrays, after: NamedArrays, tolerance: float) -> str | None:
    """Describe how the loss differs, or else a metric, or else the gradients."""

    def differs(name: str, least_norm: float) -> bool:
        if name not in before or name not in after or before[name].shape != after[name].shape:
            return True
        allowed = tolerance * max(_norm(before[name]), least_norm)
        return not _norm(before[name] - after[name]) <= allowed  # so that NaN differs

    names = list(before | after)
    gradients = [name for name in names if name.startswith("gradient")]
    for name in sorted(names, key=lambda name: name != "the loss"):
        if name not in gradients and differs(name, 1e-4):
            if name in before and name in after and before[name].shape == after[name].shape == ():
                return f"{name} goes from {float(before[name]):.5g} to {float(after[name]):.5g}"
            return f"{name} changes"
    largest = max((_norm(before.get(name, 0)) for name in gradients), default=0)
    if any(differs(name, 1e-3 * largest) for name in gradients):
        return "the gradients change"
    return None


def _norm(values: Any) -> float:
    return float(np.linalg.norm(np.asarray(values, "float64").ravel()))


def has_random_state(layer: LayerLike) -> bool:
    attributes = vars(layer)
    return "_random_generator" in attributes or any(
        isinstance(value, keras.random.SeedGenerator) for value in attributes.values()
    )


def takes_training_flag(layer: LayerLike, args: Sequence[Any]) -> bool:
    """Return whether `training=` can be added to a call with these positional arguments."""
    return "training" in list(inspect.signature(layer.call).parameters)[len(args) :]


@contextlib.contextmanager
def without_noise() -> Iterator[None]:
    """Turn dropout off, and fix the draws of `tf.random`.

    Dropout draws other numbers for another shape, and TensorFlow other ones in a graph. Neither is
    a difference in learning.
    """

    def call_in_inference_mode(call: Any, layer: LayerLike, /, *args: Any, **kwargs: Any) -> Any:
        may_draw = has_random_state(layer) or is_a(layer, "layers.RNN")
        if may_draw and takes_training_flag(layer, args):
            kwargs["training"] = False
        return call(layer, *args, **kwargs)

    def with_fixed_seed(name: str) -> Any:
        stateless = getattr(tf.random, f"stateless_{name}")
        return lambda shape, *args, seed=None, **kwargs: stateless(shape, [0, 0], *args, **kwargs)

    fixed = {name: with_fixed_seed(name) for name in ("normal", "uniform", "truncated_normal")}
    with around_layer_calls(call_in_inference_mode), mock.patch.multiple(tf.random, **fixed):
        yield


def run_code(text: str, names: Namespace | None = None) -> Namespace:
    """Run the very lines that `code` gives to the user, and return the names that they define."""
    namespace = (names or {}) | {"__name__": "__main__", "tf": tf, "keras": keras, "np": np}
    exec(compile(text, GENERATED, "exec"), namespace)
    return namespace


def evaluate(expression: str, **names: Any) -> Any:
    """Return the value of an expression that `code` gives to the user."""
    return run_code(f"result = {expression}", names)["result"]


def without_autograph(function: Any) -> Any:
    """Prepare a function from `run_code` for tf.data. AutoGraph could not find its source."""
    return tf.autograph.experimental.do_not_convert(function)
