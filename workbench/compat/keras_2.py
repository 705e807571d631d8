"""The private names of Keras 2: to copy its objects, and to make its models act as Keras 3's.

`tf_keras` is no dependency of ours, so it is imported only once the user's code has shown that it
is there.
"""

import functools
import importlib
import inspect
import itertools
import os
import sys
import time
import types
import weakref
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf

from workbench.compat import tensorflow_private
from workbench.compat.hooks import Hooks
from workbench.compat.libraries import is_a, is_keras_2, is_optimizer
from workbench.errors import WorkloadError

VARIABLE = "TF_USE_LEGACY_KERAS"
SEQUENCE_ARGUMENTS = ("workers", "use_multiprocessing", "max_queue_size")  # of `fit`
_TRUE = ("true", "True", "1")  # as TensorFlow reads it
_UNSET = (
    "train_function",
    "test_function",
    "predict_function",
    "train_tf_function",
    "history",
    "_eval_data_handler",
)
_ENDLESS = 2**31 - 1  # steps
_COUNTING_SECONDS = 3.0
_lengths: weakref.WeakKeyDictionary[Any, int | None] = weakref.WeakKeyDictionary()


def is_selected() -> bool:
    return os.environ.get(VARIABLE) in _TRUE


def select() -> None:
    """Make `tf.keras` Keras 2. TensorFlow does that on import, which in a worker is long past."""
    try:
        newer = importlib.import_module("tf_keras.api._v2.keras")
        older = importlib.import_module("tf_keras.api._v1.keras")
    except ModuleNotFoundError as error:
        raise WorkloadError(
            f"{VARIABLE} selects Keras 2, which is not installed. Install tf_keras."
        ) from error
    for name in list(sys.modules):
        if f"{name}.".startswith("tensorflow.keras."):
            del sys.modules[name]
    for module, api in ((tf, newer), (tf.compat.v2, newer), (tf.compat.v1, older)):
        module.keras = api
        module.__path__ = [str(Path(api.__path__[0]).parent), *module.__path__]
    for module in (tf, tf.compat.v2):
        for name in ("losses", "metrics", "optimizers", "initializers"):
            setattr(module, name, getattr(newer, name))


def select_when_set() -> None:
    """Select Keras 2 as soon as a script sets the variable.

    The hook slows Python down, so no timed worker has it.
    """

    def on_setting(name: bytes, value: bytes) -> None:
        if os.fsdecode(name) == VARIABLE and os.fsdecode(value) in _TRUE:
            select()

    Hooks().listen({"os.putenv": on_setting})


class SequenceData(keras.utils.PyDataset):  # type: ignore[misc]
    """A `Sequence`, with those arguments of `fit` that Keras 3 keeps in a PyDataset."""

    def __init__(self, sequence: Any, **arguments: Any) -> None:
        super().__init__(**arguments)
        self.sequence = sequence

    def __len__(self) -> int:
        return len(self.sequence)

    def __getitem__(self, index: int) -> Any:
        return keras.tree.lists_to_tuples(self.sequence[index])

    @property
    def batch_size(self) -> Any:
        return self.sequence.batch_size

    @batch_size.setter
    def batch_size(self, size: int) -> None:
        self.sequence.batch_size = size


def is_sequence(value: object) -> bool:
    return is_keras_2(value) and is_a(value, "utils.Sequence")


def is_node(value: object) -> bool:
    return type(value).__name__ == "Node" and is_keras_2(value)


def is_operation(layer: object) -> bool:
    """Return whether it is the layer that Keras 2 makes of an operation in a functional model."""
    return type(layer).__module__ == "tf_keras.src.layers.core.tf_op_layer"


def recipe(value: Any) -> tuple[Any, tuple[Any, ...], dict[str, Any]] | None:
    """Return the call that makes a blank layer, model, metric or optimizer, and its attributes."""
    if not (is_keras_2(value) and (is_a(value, "layers.Layer") or is_optimizer(value))):
        return None
    state = {name: None if name in _UNSET else held for name, held in vars(value).items()}
    state.pop("_checkpoint", None)
    if is_a(value, "metrics.Metric"):  # its __new__ wraps these two methods, for this instance
        del state["update_state"], state["result"]
        return _blank_metric, (type(value),), state
    if is_operation(value) and state.get("symbol"):  # its `call` holds TensorFlow's dispatcher
        del state["call"], state["function"]
        return _operation, (type(value), value.symbol), state
    return object.__new__, (type(value),), state


def _blank_metric(cls: Any) -> Any:
    return importlib.import_module("tf_keras").metrics.Metric.__new__(cls)


def _operation(cls: Any, symbol: str) -> Any:
    return cls.from_config({"function": symbol})


def autocast_recipe(variable: Any) -> tuple[Any, ...] | None:
    if not is_keras_2(variable):
        return None
    from tf_keras.src.mixed_precision.autocast_variable import create_autocast_variable

    return create_autocast_variable, (variable._variable,)


def reindex(restored: Iterable[Any], nodes: Iterable[Any], variable_ids: Mapping[str, str]) -> None:
    """Rebuild the tables that Keras 2 keys by ids, since copies have new ones."""
    for node in filter(is_node, nodes):
        ids = _ids(node._flat_arguments)
        node._keras_inputs_ids_and_indices = [
            (ids[place], place) for _, place in node._keras_inputs_ids_and_indices
        ]
        node.flat_input_ids = _ids(node._keras_inputs)
        node.flat_output_ids = _ids(tf.nest.flatten(node.outputs))
    strategy = tensorflow_private.open_strategy()
    for value in filter(is_keras_2, restored):
        state = vars(value)
        if "_tensor_usage_count" in state:
            value._compute_tensor_usage_count()
        if is_a(value, "Model"):
            state["_checkpoint"] = tf.train.Checkpoint(root=weakref.ref(value))
        if "_distribution_strategy" in state and (strategy or not is_optimizer(value)):
            state["_distribution_strategy"] = strategy
        for name in {"_index_dict", "_slots"} & state.keys():
            state[name] = {variable_ids.get(key, key): item for key, item in state[name].items()}


def _ids(tensors: Iterable[Any]) -> list[str]:
    return [str(id(tensor)) for tensor in tensors]


def was_given_a_policy(layer: Any) -> bool:
    """Return whether a layer of either Keras has its own, as each layer of a loaded model does."""
    if not is_keras_2(layer):
        return layer.dtype_policy is not keras.config.dtype_policy()
    return "dtype" in getattr(getattr(layer, "_auto_config", None), "config", ())


def set_policy(layer: Any, policy: str) -> None:
    """Set a layer's policy. Keras 2 has no setter, and casts only variables made under it."""
    from tf_keras.src.mixed_precision.autocast_variable import (
        AutoCastVariable,
        create_autocast_variable,
    )

    layer._set_dtype_policy(policy)
    kinds = {cls.__name__ for cls in type(layer).__mro__}
    if policy == "float32" or kinds & {"BatchNormalizationBase", "LayerNormalization", "Embedding"}:
        return
    for weights in (layer._trainable_weights, layer._non_trainable_weights):
        for at, weight in enumerate(weights):
            if weight.dtype.is_floating and not isinstance(weight, AutoCastVariable):
                weights[at] = create_autocast_variable(weight)
                for name, held in vars(layer).items():
                    if held is weight:
                        vars(layer)[name] = weights[at]


def optimizer_variables(optimizer: Any, weights: list[Any]) -> list[Any]:
    """Build the optimizer for these weights, and return what it then holds."""
    build = getattr(optimizer, "_create_all_weights", None) or optimizer.build
    build(weights)
    return list(optimizer.variables())


def keeps_iterator(model: Any, x: Any) -> bool:
    """Return whether all epochs come from one iterator, as those of arrays do in Keras 2."""
    return is_keras_2(model) and not isinstance(x, tf.data.Dataset | SequenceData)


def adapt(model: Any) -> None:
    """In a worker, give a model of Keras 2 what we expect of one of Keras 3. Others stay."""
    if is_keras_2(model):
        _adapt_class()
        vars(model).update(
            _fused=int(model._steps_per_execution.numpy()),
            # Its layers count on AutoGraph, which our own traces do not use.
            train_step=tensorflow_private.with_autograph(model.train_step),
            test_step=tensorflow_private.with_autograph(model.test_step),
        )


@functools.cache
def _adapt_class() -> None:
    cls = importlib.import_module("tf_keras").Model
    # Keras 2's own setter would drop the training function.
    cls.jit_compile = property(
        lambda model: model._jit_compile, lambda model, on: vars(model).update(_jit_compile=on)
    )
    # Its own variable for the steps shrinks for an epoch's last call.
    cls.steps_per_execution = property(lambda model: vars(model).get("_fused", 1), _set_fused)
    cls._assert_weights_created = lambda _: None
    cls.fit = _taking_any_data(cls.fit, "steps_per_epoch")
    cls.evaluate = _taking_any_data(cls.evaluate, "steps")


def _set_fused(model: Any, steps: int) -> None:
    vars(model)["_fused"] = steps
    model._steps_per_execution.assign(steps)


def _taking_any_data(method: Callable[..., Any], steps: str) -> Callable[..., Any]:
    """Wrap `fit` or `evaluate`, which must be told the steps of endless data and of fused data.

    `steps` is the name of that argument.
    """
    signature = inspect.signature(method)

    @functools.wraps(method)
    def call(model: Any, *args: Any, **kwargs: Any) -> Any:
        bound = signature.bind(model, *args, **kwargs)
        named = bound.arguments
        x = named.get("x")
        if "_fused" in vars(model):
            _set_fused(model, model.steps_per_execution)
        if isinstance(x, SequenceData):
            named["x"] = x.sequence
            named |= {name: getattr(x, name) for name in SEQUENCE_ARGUMENTS}
        elif not named.get(steps) and (counted := _with_steps(x, model)):
            named["x"], named[steps] = counted
        return method(*bound.args, **bound.kwargs)

    return call


def _with_steps(x: Any, model: Any) -> tuple[Any, int] | None:
    """Return the data and the steps to give Keras 2, unless it can do without."""
    cardinality = x.cardinality() if isinstance(x, tf.data.Dataset) else 0
    if isinstance(x, types.GeneratorType) or cardinality == tf.data.INFINITE_CARDINALITY:
        return x, _ENDLESS
    if cardinality != tf.data.UNKNOWN_CARDINALITY or model.steps_per_execution == 1:
        return None
    if length := _length(x):
        return x.apply(tf.data.experimental.assert_cardinality(length)), length
    return x.repeat(), _ENDLESS


def _length(dataset: Any) -> int | None:
    """Count the batches, or return None if that takes too long."""
    if dataset not in _lengths:
        deadline = time.monotonic() + _COUNTING_SECONDS
        count = sum(1 for _ in itertools.takewhile(lambda _: time.monotonic() < deadline, dataset))
        _lengths[dataset] = count if time.monotonic() < deadline else None
    return _lengths[dataset]
