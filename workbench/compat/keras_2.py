"""The private names of Keras 2: to copy its objects, and to let its models behave as those of Keras 3 do.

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
_ENDLESS, _COUNTING_SECONDS = 2**31 - 1, 3.0
_lengths: weakref.WeakKeyDictionary[Any, int | None] = weakref.WeakKeyDictionary()


def is_selected() -> bool:
    return os.environ.get(VARIABLE) in _TRUE


def select() -> None:
    """Make `tf.keras` Keras 2. TensorFlow would do that on import, but a worker has imported it long before."""
    try:
        newer, older = (
            importlib.import_module(f"tf_keras.api._{version}.keras") for version in ("v2", "v1")
        )
    except ModuleNotFoundError as error:
        raise WorkloadError(
            f"{VARIABLE} selects Keras 2, which is not installed. Install tf_keras."
        ) from error
    for name in [name for name in sys.modules if f"{name}.".startswith("tensorflow.keras.")]:
        del sys.modules[name]
    for module, api in ((tf, newer), (tf.compat.v2, newer), (tf.compat.v1, older)):
        module.keras, module.__path__ = api, [str(Path(api.__path__[0]).parent), *module.__path__]
    for module, name in itertools.product(
        (tf, tf.compat.v2), ("losses", "metrics", "optimizers", "initializers")
    ):
        setattr(module, name, getattr(newer, name))


def select_when_set() -> None:
    """For a script, which may set the variable itself.

    The hook slows Python down, so no timed worker has it.
    """

    def on_event(event: str, arguments: tuple[Any, ...]) -> None:
        if (
            event == "os.putenv"
            and os.fsdecode(arguments[0]) == VARIABLE
            and os.fsdecode(arguments[1]) in _TRUE
        ):
            select()

    sys.addaudithook(on_event)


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
    """Keras 2 makes a layer of each operation in a functional model."""
    return type(layer).__module__ == "tf_keras.src.layers.core.tf_op_layer"


def recipe(value: Any) -> tuple[Any, tuple[Any, ...], dict[str, Any]] | None:
    """For a layer, model, metric or optimizer: the call that makes a blank one, and the attributes to give it."""
    if not (is_keras_2(value) and (is_a(value, "layers.Layer") or is_optimizer(value))):
        return None
    state = {
        name: None if name in _UNSET else held
        for name, held in vars(value).items()
        if name != "_checkpoint"
    }
    make: tuple[Any, tuple[Any, ...]] = object.__new__, (type(value),)
    if is_a(value, "metrics.Metric"):  # its __new__ wraps these two methods, for this instance
        make = _blank_metric, (type(value),)
        del state["update_state"], state["result"]
    elif is_operation(value) and state.get("symbol"):  # its `call` holds TensorFlow's dispatcher
        make = _operation, (type(value), value.symbol)
        del state["call"], state["function"]
    return *make, state


def _blank_metric(cls: Any) -> Any:
    return importlib.import_module("tf_keras").metrics.Metric.__new__(cls)


def _operation(cls: Any, symbol: str) -> Any:
    return cls.from_config({"function": symbol})


def autocast_recipe(variable: Any) -> tuple[Any, ...] | None:
    if not is_keras_2(variable):
        return None
    module = importlib.import_module("tf_keras.src.mixed_precision.autocast_variable")
    return module.create_autocast_variable, (variable._variable,)


def reindex(restored: Iterable[Any], nodes: Iterable[Any], variable_ids: Mapping[str, str]) -> None:
    """Rebuild the tables that Keras 2 keys by ids, since copies have new ones."""
    for node in filter(is_node, nodes):
        places = [place for _, place in node._keras_inputs_ids_and_indices]
        node._keras_inputs_ids_and_indices = [
            (str(id(node._flat_arguments[place])), place) for place in places
        ]
        node.flat_input_ids = [str(id(tensor)) for tensor in node._keras_inputs]
        node.flat_output_ids = [str(id(tensor)) for tensor in tf.nest.flatten(node.outputs)]
    for value in filter(is_keras_2, restored):
        state = vars(value)
        if "_tensor_usage_count" in state:
            value._compute_tensor_usage_count()
        if is_a(value, "Model"):
            state["_checkpoint"] = tf.train.Checkpoint(root=weakref.ref(value))
        if "_distribution_strategy" in state and (
            tf.distribute.has_strategy() or not is_optimizer(value)
        ):
            state["_distribution_strategy"] = (
                tf.distribute.get_strategy() if tf.distribute.has_strategy() else None
            )
        for name in {"_index_dict", "_slots"} & state.keys():
            state[name] = {variable_ids.get(key, key): item for key, item in state[name].items()}


def was_given_a_policy(layer: Any) -> bool:
    """Return whether a layer of either Keras has its own, as each layer of a loaded model does."""
    if not is_keras_2(layer):
        return layer.dtype_policy is not keras.config.dtype_policy()
    return "dtype" in getattr(getattr(layer, "_auto_config", None), "config", ())


def set_policy(layer: Any, policy: str) -> None:
    """Keras 2 has no setter for this, and casts only the variables that were made under a mixed policy."""
    from tf_keras.src.mixed_precision import autocast_variable

    layer._set_dtype_policy(policy)
    kinds = {cls.__name__ for cls in type(layer).__mro__}
    if policy == "float32" or kinds & {"BatchNormalizationBase", "LayerNormalization", "Embedding"}:
        return
    for weights in (layer._trainable_weights, layer._non_trainable_weights):
        for at, weight in enumerate(weights):
            if weight.dtype.is_floating and not isinstance(
                weight, autocast_variable.AutoCastVariable
            ):
                weights[at] = autocast_variable.create_autocast_variable(weight)
                vars(layer).update(
                    {name: weights[at] for name, held in vars(layer).items() if held is weight}
                )


def optimizer_variables(optimizer: Any, weights: list[Any]) -> list[Any]:
    """What the optimizer holds once it has updated these weights. This builds it."""
    (getattr(optimizer, "_create_all_weights", None) or optimizer.build)(weights)
    return list(optimizer.variables())


def keeps_iterator(model: Any, x: Any) -> bool:
    """Keras 2 reads all epochs of arrays from one iterator."""
    return is_keras_2(model) and not isinstance(x, tf.data.Dataset | SequenceData)


def adapt(model: Any) -> None:
    """In a worker, give a model of Keras 2 what the workbench expects of one of Keras 3. Any other stays as it is."""
    if is_keras_2(model):
        _adapt_class()
        state = vars(model)
        state["_fused"] = int(model._steps_per_execution.numpy())
        # Its layers count on AutoGraph, which our own traces do not use.
        state |= {
            name: tensorflow_private.with_autograph(getattr(model, name))
            for name in ("train_step", "test_step")
        }


@functools.cache
def _adapt_class() -> None:
    cls = importlib.import_module("tf_keras").Model
    # Its own setter would drop the training function, and its own variable shrinks for an epoch's
    # last call.
    cls.jit_compile = property(
        lambda model: model._jit_compile, lambda model, on: vars(model).update(_jit_compile=on)
    )
    cls.steps_per_execution = property(lambda model: vars(model).get("_fused", 1), _set_fused)
    cls._assert_weights_created = lambda _: None
    cls.fit = _taking_any_data(cls.fit, "steps_per_epoch")
    cls.evaluate = _taking_any_data(cls.evaluate, "steps")


def _set_fused(model: Any, steps: int) -> None:
    vars(model)["_fused"] = steps
    model._steps_per_execution.assign(steps)


def _taking_any_data(method: Callable[..., Any], steps: str) -> Callable[..., Any]:
    """Keras 2 must be told the steps of endless data, and of any data whose steps it is to fuse."""
    signature = inspect.signature(method)

    @functools.wraps(method)
    def call(model: Any, *args: Any, **kwargs: Any) -> Any:
        bound = signature.bind(model, *args, **kwargs)
        named, x = bound.arguments, bound.arguments.get("x")
        if "_fused" in vars(model):
            _set_fused(model, model.steps_per_execution)
        if isinstance(x, SequenceData):
            named |= {"x": x.sequence} | {name: getattr(x, name) for name in SEQUENCE_ARGUMENTS}
        elif not named.get(steps) and isinstance(x, types.GeneratorType):
            named[steps] = _ENDLESS
        elif not named.get(steps) and isinstance(x, tf.data.Dataset):
            if x.cardinality() == tf.data.INFINITE_CARDINALITY:
                named[steps] = _ENDLESS
            elif x.cardinality() == tf.data.UNKNOWN_CARDINALITY and model.steps_per_execution > 1:
                length = _length(x)
                sized = (
                    x.apply(tf.data.experimental.assert_cardinality(length))
                    if length
                    else x.repeat()
                )
                named |= {"x": sized, steps: length or _ENDLESS}
        return method(*bound.args, **bound.kwargs)

    return call


def _length(dataset: Any) -> int | None:
    if dataset not in _lengths:
        deadline = time.monotonic() + _COUNTING_SECONDS
        count = sum(1 for _ in itertools.takewhile(lambda _: time.monotonic() < deadline, dataset))
        _lengths[dataset] = count if time.monotonic() < deadline else None
    return _lengths[dataset]
