"""Every use of a private name of Keras.

Keras objects are copied by their attributes, because `get_config` and `from_config` fail on ordinary subclasses.
"""

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any
from unittest import mock

import keras
import tensorflow as tf
from keras.src.backend.common.masking import get_keras_mask
from keras.src.backend.tensorflow.trainer import Trainer
from keras.src.losses import loss as loss_module
from keras.src.models.functional import Functional
from keras.src.ops import function as graph_function
from keras.src.ops.node import Node
from keras.src.saving.keras_saveable import KerasSaveable
from keras.src.trainers.data_adapters import get_data_adapter
from keras.src.trainers.data_adapters.array_data_adapter import ArrayDataAdapter, can_convert_arrays
from keras.src.trainers.data_adapters.py_dataset_adapter import PyDatasetAdapter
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

# Attributes that past calls and fits leave on a layer, each with a function that gives its initial value.
_UNSET = ("train_function", "test_function", "predict_function", "history", "_eval_epoch_iterator", "_initial_epoch")
_LEFTOVERS: dict[str, Any] = {**dict.fromkeys(_UNSET, type(None)), "_losses": list, "_loss_ids": set}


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
    """Rebuild the tables that Keras keys by object ids, since copies have new ids."""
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
    """The dataset that `fit(**arguments)` would train on, after `arguments["passes"]` epochs if that is given."""
    x, names = arguments["x"], ("x", "y", "sample_weight", "batch_size", "shuffle", "class_weight")
    is_finite = isinstance(x, keras.utils.PyDataset) and x.num_batches is not None
    given = {"shuffle": is_finite or can_convert_arrays(x)}  # `fit` shuffles unless told not to
    adapter = get_data_adapter(**given | {name: arguments[name] for name in names if name in arguments})
    if is_finite:  # arrays keep their first order in Keras's own `fit` too
        adapter._epoch += 1 + arguments.get("passes", 0)  # `fit` ends an empty epoch before its first
    return adapter.get_tf_dataset()


def shuffle_by(seed: int) -> None:
    """Seed the order of arrays and PyDatasets for the rest of this process. Keras shuffles by epoch number alone."""

    def seeded(init: Any) -> Any:
        def initialise(adapter: Any, *args: Any, **kwargs: Any) -> None:
            init(adapter, *args, **kwargs)
            adapter._epoch = seed * 100_000

        return initialise

    for kind in (ArrayDataAdapter, PyDatasetAdapter):
        kind.__init__ = seeded(kind.__init__)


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


def optimizer_attributes(model: Any) -> dict[str, Any]:
    return {name: value for name, value in vars(model).items() if isinstance(value, keras.optimizers.Optimizer)}


def all_optimizers(model: Any) -> list[Any]:
    """The optimizers that are attributes of the model, and the optimizers that they wrap."""
    outer = optimizer_attributes(model).values()
    return [*outer, *(each.inner_optimizer for each in outer if hasattr(each, "inner_optimizer"))]


def optimized_variables(optimizer: Any) -> list[Any]:
    return list(optimizer._trainable_variables)


def slots(optimizer: Any, variable: Any) -> list[Any]:
    """What the optimizer holds for one variable."""
    prefix = variable.path.replace("/", "_") + "_"
    return [slot for slot in optimizer._variables if slot.name.startswith(prefix) and slot.shape == variable.shape]


def is_accumulator(variable: Any) -> bool:
    return bool(variable.name.endswith("gradient_accumulator"))


def is_seed(variable: Any) -> bool:
    return bool(variable.name == "seed_generator_state")


def set_updates(optimizer: Any, updates: int) -> None:
    """Make `optimizer.iterations` equal `updates`, also under gradient accumulation."""
    optimizer._iterations.assign(updates * (optimizer.gradient_accumulation_steps or 1))


def replace_value(variable: Any, value: Any) -> None:
    variable._value = value


def build_on_spec(model: Any, spec: Any) -> None:
    """Build a model, its metrics and its optimizer as Keras does before a distributed fit."""
    if type(model).call is not keras.Model.call:
        with model.distribute_strategy.scope():
            model._symbolic_build(data_batch=spec)


def restored_epoch(model: Any) -> int | None:
    """The epoch at which BackupAndRestore resumes the training."""
    epoch: int | None = vars(model).get("_initial_epoch")
    return epoch


def leave_losses_unscaled() -> None:
    """Keras divides its own losses by the number of replicas, and cannot divide a custom step's."""
    loss_module.scale_loss_for_distribution = loss_module.unscale_loss_for_distribution = lambda value: value


def skip_all_reduce(optimizer: Any) -> None:
    """Even without replicas, Keras's all-reduce would gather all gradients in one operation, and so on one device."""
    set_attribute(optimizer, "_all_reduce_sum_gradients", lambda pairs: pairs)


def apply_reduced_gradients(optimizer: Any) -> None:
    """For an optimizer under MirroredStrategy whose gradients are summed over the replicas already."""
    skip_all_reduce(optimizer)
    if not (steps := optimizer.gradient_accumulation_steps):
        return

    def accumulators(variables: Any) -> list[Any]:
        return [optimizer._accumulated_gradients[optimizer._get_variable_index(variable)] for variable in variables]

    def update(gradients: Any, variables: Any) -> None:
        means = [(gradient + held) / steps for gradient, held in zip(gradients, accumulators(variables), strict=True)]
        optimizer._apply_weight_decay(variables)
        optimizer._backend_update_step(optimizer._clip_gradients(means), variables, optimizer.learning_rate)
        optimizer._backend_reset_gradient_accumulators()

    def accumulate(gradients: Any, variables: Any) -> None:
        optimizer._backend_increment_gradient_accumulators(gradients, accumulators(variables))

    def apply(gradients: Any, variables: Any) -> None:
        # Keras branches within each replica, where a branch may not wait for the others.
        def across_replicas(strategy: Any, gradients: Any) -> None:
            def on_each(branch: Any) -> Any:
                return lambda: strategy.extended.call_for_each_replica(lambda own: branch(own, variables), (gradients,))

            tf.cond(tf.equal((optimizer._iterations + 1) % steps, 0), on_each(update), on_each(accumulate))

        tf.distribute.get_replica_context().merge_call(across_replicas, (list(map(tf.convert_to_tensor, gradients)),))
        if optimizer.use_ema:
            optimizer._update_model_variables_moving_average(optimizer._trainable_variables)
            if optimizer.ema_overwrite_frequency:
                optimizer._backend_maybe_overwrite_model_variables(optimizer._trainable_variables)

    set_attribute(optimizer, "_backend_apply_gradients", apply)


def graph_nodes(model: Any) -> list[tuple[Any, list[Any], list[Any]]] | None:
    """Each call in a Sequential or functional model, in order: its operation, inputs and outputs. Else None."""
    graph = model._functional if isinstance(model, keras.Sequential) else model
    if not isinstance(graph, Functional) or type(graph).call is not FUNCTIONAL_CALL:
        return None
    nodes = [node for _, level in sorted(graph._nodes_by_depth.items(), reverse=True) for node in level]
    return [(node.operation, list(node.input_tensors), list(node.outputs)) for node in nodes]


def lookup_tables(model: Any) -> list[Any]:
    kinds = tf.saved_model.experimental.TrackableResource
    return [value for layer in all_layers(model) for value in vars(layer).values() if isinstance(value, kinds)]


@contextlib.contextmanager
def uncompiled(model: Any) -> Iterator[None]:
    """Within this block, the model is saved without its optimizer and metrics."""
    hidden = [*optimizer_attributes(model), "_compile_loss", "_compile_metrics", "_loss_tracker"]
    with mock.patch.dict(vars(model), dict.fromkeys(hidden), compiled=False):
        yield


def compile_like(model: Any, original: Any) -> None:
    """Compile `model` with the loss of `original`, and an optimizer like its own."""
    optimizer = getattr(original.optimizer, "inner_optimizer", original.optimizer)
    weights = original._compile_loss and original._compile_loss._user_loss_weights
    model.compile(unbuilt_copy(optimizer, learning_rate_of(optimizer)), original.loss, weights, jit_compile=False)
