"""Every use of a private name of Keras. tests/capture/test_private_names.py fails by name on an upgrade.

Keras objects travel by their attributes, because the config route fails on ordinary subclasses.
"""

from collections.abc import Iterable, Mapping
from typing import Any

import keras
import tensorflow as tf
from keras.src.backend.common.masking import get_keras_mask
from keras.src.backend.tensorflow.trainer import Trainer
from keras.src.models.functional import Functional
from keras.src.ops import function as graph_function
from keras.src.ops.node import Node
from keras.src.saving.keras_saveable import KerasSaveable
from keras.src.trainers.data_adapters import get_data_adapter
from keras.src.utils import tracking
from keras.src.utils.backend_utils import DynamicBackend
from keras.src.utils.module_utils import LazyModule

# The class whose `fit` every model inherits.
FIT_OWNER = Trainer
FUNCTIONAL_CALL = Functional.call
TRACKED_CONTAINERS = (tracking.TrackedList, tracking.TrackedDict, tracking.TrackedOrderedDict, tracking.TrackedSet)
COPIED_BY_ATTRIBUTES = (
    KerasSaveable,
    keras.Operation,
    keras.Variable,
    tracking.Tracker,
    DynamicBackend,
    LazyModule,
    Node,
)

# What past calls and fits leave on a layer, and the value that it starts with.
_LEFTOVERS: dict[str, Any] = {
    "train_function": type(None),
    "test_function": type(None),
    "predict_function": type(None),
    "history": type(None),
    "_eval_epoch_iterator": type(None),
    "_initial_epoch": type(None),
    "_losses": list,
    "_loss_ids": set,
}


def is_graph_node(value: object) -> bool:
    return isinstance(value, Node)


def blank(cls: Any) -> Any:
    # A layer's __new__ wraps its `build`, for this instance.
    return keras.layers.Layer.__new__(cls) if issubclass(cls, keras.layers.Layer) else object.__new__(cls)


def attributes(value: Any) -> dict[str, Any]:
    state = dict(vars(value))
    if isinstance(value, keras.layers.Layer):
        state.pop("build", None)
        state.update({name: start() for name, start in _LEFTOVERS.items() if name in state})
    return state


def reindex(restored: Iterable[Any], variable_ids: Mapping[str, str]) -> None:
    """Mend what Keras files under the identities of objects, which are new after a copy."""
    for value in restored:
        state = vars(value)
        if isinstance(value, tracking.Tracker):
            value.stored_ids = {name: set(map(id, store)) for name, (_, store) in value.config.items()}
        if "_distribute_strategy" in state:
            state["_distribute_strategy"] = tf.distribute.get_strategy() if tf.distribute.has_strategy() else None
        if isinstance(value, keras.Function):
            nodes = [node for level in value._nodes_by_depth.values() for node in level]
            key = graph_function.make_node_key
            state["_nodes"] = {key(node.operation, node.operation._inbound_nodes.index(node)) for node in nodes}
        if isinstance(value, keras.optimizers.Optimizer):
            for name, held in state.items():
                if isinstance(held, dict) and any(key in variable_ids for key in held):
                    state[name] = {variable_ids.get(key, key): item for key, item in held.items()}
                elif isinstance(held, set) and any(key in variable_ids for key in held):
                    state[name] = {variable_ids.get(key, key) for key in held}


def all_layers(layer: Any) -> list[Any]:
    """`layer` and every layer within it."""
    return list(layer._flatten_layers())


def set_attribute(owner: Any, name: str, value: Any) -> None:
    """Set an attribute without Keras tracking it, which a built layer refuses."""
    vars(owner)[name] = value


def build_from_one_replica(model: Any) -> None:
    """Before a distributed fit Keras averages the replicas' batches to build on, which fails on strings and on a
    model without `call`. One replica's batch serves as well."""
    strategy = model.distribute_strategy

    def build(iterator: Any = None, data_batch: Any = None) -> None:
        if type(model).call is not keras.Model.call and any(model._get_unbuilt_components()):
            _, _, batches = next(iter(iterator))
            with strategy.scope():
                model._symbolic_build(data_batch=strategy.experimental_local_results(next(batches))[0])

    set_attribute(model, "_maybe_symbolic_build", build)


def batches(arguments: Mapping[str, Any]) -> Any:
    """The dataset that `fit(**arguments)` would train on."""
    names = ("x", "y", "sample_weight", "batch_size", "shuffle", "class_weight")
    return get_data_adapter(**{name: arguments[name] for name in names if name in arguments}).get_tf_dataset()


def input_spec(dataset: Any) -> Any:
    """The spec of the inputs that `fit` would call the model with."""
    return keras.utils.unpack_x_y_sample_weight(dataset.element_spec)[0]


def has_mask(tensor: Any) -> bool:
    return get_keras_mask(tensor) is not None


def unbuilt_copy(optimizer: Any, learning_rate: Any) -> Any:
    """The same optimizer without its state. Its schedule need not have a `get_config`."""
    shallow = vars(optimizer) | {"_learning_rate": 1.0}
    stand_in = object.__new__(type(optimizer))
    vars(stand_in).update(shallow)
    new = type(optimizer)(**stand_in.get_config() | {"learning_rate": learning_rate})
    vars(new).update({name: value for name, value in shallow.items() if name.startswith("_exclude_from_weight_decay")})
    return new


def learning_rate_of(optimizer: Any) -> Any:
    """A number, a schedule or a function, where `optimizer.learning_rate` gives only the current value."""
    rate = vars(optimizer).get("_learning_rate")
    return float(f"{float(rate.numpy()):.6g}") if isinstance(rate, keras.Variable) else rate
