"""Every use of a private name of TensorFlow. tests/capture/test_private_names.py fails by name on an upgrade."""

import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf
from tensorflow.python.data.ops import dataset_ops, structured_function
from tensorflow.python.eager import context
from tensorflow.python.eager.polymorphic_function import polymorphic_function
from tensorflow.python.framework import op_def_registry
from tensorflow.python.ops import lookup_ops

from workbench.capture.stages import INPUT, Stage, made_at, map_items

Function = tf.types.experimental.PolymorphicFunction

# Classes whose constructor's arguments stand in attributes of the same names, after an underscore.
KINDS = {
    "CacheDataset": "cache",
    "CsvDatasetV2": "csv",
    "_AssertCardinalityDataset": "assert_cardinality",
    "_BatchDataset": "batch",
    "_ConcatenateDataset": "concatenate",
    "_DirectedInterleaveDataset": "choose",
    "_FilterDataset": "filter",
    "_FlatMapDataset": "flat_map",
    "_GroupByWindowDataset": "group_by_window",
    "_IgnoreErrorsDataset": "ignore_errors",
    "_InterleaveDataset": "interleave",
    "_PaddedBatchDataset": "batch",
    "_ParallelBatchDataset": "batch",
    "_ParallelInterleaveDataset": "interleave",
    "_PrefetchDataset": "prefetch",
    "_RepeatDataset": "repeat",
    "_ScanDataset": "scan",
    "_ShardDataset": "shard",
    "_ShuffleDataset": "shuffle",
    "_SkipDataset": "skip",
    "_SnapshotDataset": "snapshot",
    "_TakeDataset": "take",
    "_TakeWhileDataset": "take_while",
    "_UniqueDataset": "unique",
    "_WindowDataset": "window",
    "_ZipDataset": "zip",
}
_UNRECORDED = {"log_warning": False}  # required, yet not kept by the class
_ORDER = {"default": None, "true": True, "false": False}
_RESTRUCTURED = "_RestructuredDataset"
_READERS = {"TFRecordDatasetV2", "TextLineDatasetV2", "FixedLengthRecordDatasetV2"}


def to_stage(dataset: Any) -> Stage:
    """Take a dataset apart. It is neither iterated nor changed."""
    while isinstance(dataset, dataset_ops.DatasetV1Adapter):
        dataset = dataset._dataset
    name = type(dataset).__name__
    if name in _READERS:
        return dataclasses.replace(to_stage(dataset._impl), site=made_at.get(dataset))
    kind, make, arguments = _recipe(dataset)
    traced = [value for value in vars(dataset).values() if _is_traced(value)]
    operations = frozenset().union(*(_stateful_operations(wrapper.function.graph) for wrapper in traced))
    plain = {key: _plain(key, value) for key, value in arguments.items()}
    return Stage(kind, make, plain, operations, made_at.get(dataset))


def _recipe(dataset: Any) -> tuple[str, Callable[..., Any], dict[str, Any]]:
    name = type(dataset).__name__
    if name in {"_MapDataset", "_ParallelMapDataset"}:
        return "map", _map, _recorded(dataset, _map)
    if name == "_FlatMapDataset" and (closure := _generator_closure(dataset._map_func._func)):
        return "generator", tf.data.Dataset.from_generator, closure
    if name in {"_UnbatchDataset", "_RebatchDataset"} and type(dataset._input_dataset).__name__ == _RESTRUCTURED:
        # `unbatch` and `rebatch` put a map and a change of structure of their own before themselves.
        upstream = {INPUT: dataset._input_dataset._input_dataset._input_dataset}
        if name == "_UnbatchDataset":
            return "unbatch", _unbatch, upstream
        sizes = {"batch_size": dataset._batch_sizes, "drop_remainder": dataset._drop_remainder}
        return "rebatch", rebatch, upstream | sizes
    if name == _RESTRUCTURED:
        return "restructure", type(dataset), {"dataset": dataset._input_dataset, "element_spec": dataset.element_spec}
    if name in KINDS:
        return KINDS[name], type(dataset), _recorded(dataset, type(dataset))
    if name == "_TensorSliceDataset":
        rows = int(dataset._tensors[0].shape[0])
        spec = tf.nest.map_structure(lambda part: part._batch(rows), dataset.element_spec)
        return "slices", tf.data.Dataset.from_tensor_slices, {"tensors": _composed(spec, dataset._tensors)}
    if name == "_TensorDataset":
        return "tensors", tf.data.Dataset.from_tensors, {"tensors": _composed(dataset.element_spec, dataset._tensors)}
    if name == "_RangeDataset":
        return "range", _range, _recorded(dataset, _range)
    if name == "_RandomDataset":
        again = dataset._rerandomize
        return "random", tf.data.Dataset.random, {"seed": _seed(dataset), "rerandomize_each_iteration": again}
    if name == "_OptionsDataset":
        options = tf.data.Options().merge(dataset._options_attr)._to_proto().SerializeToString()
        return "options", _with_options, {INPUT: dataset._input_dataset, "options": options}
    if name == "_DenseToRaggedDataset":
        return "ragged", _to_ragged, {INPUT: dataset._input_dataset, "cls": type(dataset)}
    return "opaque", _unchanged, {"whole": Opaque(dataset)}


def _recorded(dataset: Any, make: Callable[..., Any]) -> dict[str, Any]:
    arguments = {}
    for name, parameter in inspect.signature(make).parameters.items():
        if hasattr(dataset, f"_{name}"):
            arguments[name] = getattr(dataset, f"_{name}")
        elif parameter.default is parameter.empty:
            arguments[name] = _UNRECORDED[name]
    if "seed" in arguments:
        arguments["seed"] = _seed(dataset)
    if "deterministic" in arguments:
        arguments["deterministic"] = _ORDER[arguments["deterministic"]]
    return arguments


def _seed(dataset: Any) -> int | None:
    return int(dataset._seed2) or (0 if int(dataset._seed) else None)


def _is_traced(value: object) -> bool:
    return isinstance(value, structured_function.StructuredFunctionWrapper)


def _plain(key: str, value: Any) -> Any:
    if isinstance(value, tf.data.Dataset):
        return to_stage(value)
    if _is_traced(value):
        return value._func
    if key in {"datasets", "data_inputs"}:
        return map_items(value, lambda item: _plain(key, item))
    if key not in {"tensors", "initial_state", "padding_values"} and tf.is_tensor(value) and value.shape == ():
        scalar = value.numpy()
        return scalar if isinstance(scalar, bytes) else scalar.item()
    return value


def _composed(spec: Any, tensors: list[Any]) -> Any:
    from tensorflow.python.data.util import structure

    return structure.from_compatible_tensor_list(spec, tensors)


def _generator_closure(function: Any) -> dict[str, Any] | None:
    if getattr(function, "__qualname__", "") != "_from_generator.<locals>.flat_map_fn":
        return None
    outer = inspect.getclosurevars(function).nonlocals
    inner = inspect.getclosurevars(outer["get_iterator_id_fn"]).nonlocals
    generator = inner["generator_state"]._generator
    return {"generator": generator, "args": inner["args"], "output_signature": outer["output_signature"]}


def _stateful_operations(graph: Any) -> set[str]:
    definition = graph.as_graph_def()
    nodes = [*definition.node, *(node for function in definition.library.function for node in function.node_def)]
    definitions = (op_def_registry.get(kind) for kind in {node.op for node in nodes})
    return {op.name for op in definitions if op and (op.is_stateful or "PyFunc" in op.name or "Shuffle" in op.name)}


def _map(
    input_dataset: Any,
    map_func: Any,
    num_parallel_calls: int | None = None,
    deterministic: bool | None = None,
    force_synchronous: bool | None = None,
    use_unbounded_threadpool: bool = False,
    name: str | None = None,
) -> Any:
    return input_dataset.map(
        map_func, num_parallel_calls, deterministic, force_synchronous, use_unbounded_threadpool, name
    )


def _range(start: int, stop: int, step: int, output_type: Any) -> Any:
    return tf.data.Dataset.range(start, stop, step, output_type=output_type)


def _with_options(input_dataset: Any, options: bytes) -> Any:
    restored = tf.data.Options()
    restored._from_proto(type(restored._to_proto()).FromString(options))
    return input_dataset.with_options(restored)


def _to_ragged(input_dataset: Any, cls: Any) -> Any:
    return cls(input_dataset, tf.int64)


def _unbatch(input_dataset: Any) -> Any:
    return input_dataset.unbatch()


def rebatch(input_dataset: Any, batch_size: int, drop_remainder: bool = False) -> Any:
    return input_dataset.rebatch(batch_size, drop_remainder)


class Opaque:
    """A dataset of a kind that is not understood. It travels as TensorFlow's own graph, with all that precedes it."""

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset

    def graph(self) -> bytes:
        policy = tf.data.experimental.ExternalStatePolicy.IGNORE.value
        variant = tf.data.experimental.to_variant(self.dataset)
        return bytes(tf.raw_ops.DatasetToGraphV2(input_dataset=variant, external_state_policy=policy).numpy())

    @classmethod
    def from_graph(cls, graph: bytes, element_spec: Any) -> "Opaque":
        return cls(tf.data.experimental.from_variant(tf.raw_ops.DatasetFromGraph(graph_def=graph), element_spec))


def _unchanged(whole: Opaque) -> Any:
    return whole.dataset


def function_recipe(function: Any) -> tuple[Any, dict[str, Any]]:
    """The Python function and the options from which `tf.function` made `function`."""
    return function.python_function, {
        "input_signature": function.input_signature,
        "autograph": function._autograph,
        "jit_compile": function._jit_compile,
        "reduce_retracing": function._reduce_retracing,
    }


def bound_function_parts(function: Any) -> tuple[Any, str] | None:
    """The instance and the name, if `function` is a method that `tf.function` decorates, taken from an instance."""
    holder = getattr(getattr(function.python_function, "__wrapped__", None), "__self__", None)
    target = getattr(holder, "weakrefself_target__", None)
    return (target(), function.__name__) if target else None


def table_recipe(table: Any) -> Callable[[], Any] | None:
    """A picklable function that makes a lookup table anew; None for any other object."""
    if isinstance(table, lookup_ops.MutableHashTable):
        return functools.partial(_mutable_table, table.export(), table._default_value)
    if isinstance(table, lookup_ops.StaticHashTable):
        return functools.partial(_static_table, table.export(), table.default_value)
    return None


def _mutable_table(entries: Any, default: Any) -> Any:
    keys, values = entries
    table = tf.lookup.experimental.MutableHashTable(keys.dtype, values.dtype, default)
    table.insert(keys, values)
    return table


def _static_table(entries: Any, default: Any) -> Any:
    return tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(*entries), default)


def variable_id(variable: Any) -> str:
    return str(variable._unique_id)


def variable_devices(variable: Any) -> list[str]:
    return [part.device for part in getattr(variable, "values", [variable])]


def global_seed() -> int | None:
    seed: int | None = context.global_seed()
    return seed


def ops_are_deterministic() -> bool:
    from tensorflow.python.framework import config

    return bool(config.is_op_determinism_enabled())


def tracing_for_xla() -> bool:
    return tf.__internal__.get_enclosing_xla_context() is not None


def watch_tracing(on_trace: Callable[[Any], None]) -> None:
    """Call `on_trace` with the Python function whenever a call of a `tf.function` has traced it."""
    detectors = polymorphic_function._FrequentTracingDetectorManager
    detectors.called_with_tracing = lambda _self, _key, function, _omit: on_trace(function)


def end_iterator(iterator: Any) -> None:
    """Free a finished iterator's threads and buffers now, though Keras still refers to it."""
    if isinstance(iterator, tf.data.Iterator):
        iterator._iterator_resource = None


@contextlib.contextmanager
def graphs_seeded(seed: int) -> Iterator[None]:
    """For functions traced meanwhile. `tf.random.set_seed` would also drop every kernel, and so recompile the step."""
    own = context.context()._seed
    context.context()._seed = seed
    try:
        yield
    finally:
        context.context()._seed = own


def moved(variable: Any, device: str) -> Any:
    """A copy on another device, which optimizers take for the original."""
    with tf.device(device):
        copy = tf.Variable(variable.numpy(), variable.trainable, name=variable.name.rpartition(":")[0])
    copy._unique_id = variable._unique_id
    return copy


def set_device(operation: Any, device: str) -> None:
    operation._set_device(tf.DeviceSpec.from_string(device).to_string())


def tolerate_pauses(join_seconds: float) -> None:
    """Keep the heartbeats of a multi-worker cluster from ending tasks that are paused between turns."""
    context.context().configure_coordination_service(
        "standalone",
        "/job:worker/replica:0/task:0",
        enable_health_check=False,
        cluster_register_timeout_in_ms=round(1000 * join_seconds),
        heartbeat_timeout_in_ms=2**31 - 1,
    )


@contextlib.contextmanager
def recorded_graphs() -> Iterator[list[Any]]:
    """Afterwards, the graphs of each function that ran: as traced, as optimized, and as cut up for the devices."""
    graphs: list[Any] = []
    context.enable_run_metadata()
    try:
        yield graphs
        graphs += context.export_run_metadata().function_graphs
    finally:
        context.disable_run_metadata()


def inferred_shapes(graph: Any) -> dict[str, list[Any]]:
    """The shapes of each node's outputs, by the inference that TensorFlow's graph optimizer uses."""
    from tensorflow.python.grappler import item

    whole = tf.compat.v1.MetaGraphDef(graph_def=graph)
    whole.collection_def["train_op"].node_list.value.extend(node.name for node in graph.node)
    for node in whole.graph_def.node:  # it trusts the shape of a variable, and not of an argument or a placeholder
        if node.op == "_Arg" and "_output_shapes" in node.attr and node.attr["T"].type != tf.resource.as_datatype_enum:
            attributes = {"dtype": node.attr["T"], "shape": {"shape": node.attr["_output_shapes"].list.shape[0]}}
            node.CopyFrom(tf.compat.v1.NodeDef(name=node.name, op="VariableV2", attr=attributes))
    properties = item.Item(whole).GetOpProperties()
    return {
        name: [
            tf.TensorShape(output.shape) if all(size.size >= 0 for size in output.shape.dim) else tf.TensorShape(None)
            for output in outputs
        ]
        for name, outputs in properties.items()
    }
