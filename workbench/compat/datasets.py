"""Take one `tf.data.Dataset` apart into the call that makes it.

TensorFlow keeps its arguments in private names.
"""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import tensorflow as tf

from workbench.compat.tensorflow_private import nodes_of
from workbench.compat.versions import private, require

_V1Adapter = private("tensorflow.python.data.ops.dataset_ops:DatasetV1Adapter")
TracedFunction = private("tensorflow.python.data.ops.structured_function:StructuredFunctionWrapper")
_composed = private("tensorflow.python.data.util.structure:from_compatible_tensor_list")
_op_definition = private("tensorflow.python.framework.op_def_registry:get")

# Classes that store each constructor argument `name` as the attribute `_name`, with the kind of
# stage that each is.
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
# Constructor arguments that are required, but that the class does not store.
_UNRECORDED = {"log_warning": False}
_DETERMINISTIC = {"default": None, "true": True, "false": False}
_READERS = {"TFRecordDatasetV2", "TextLineDatasetV2", "FixedLengthRecordDatasetV2"}


class DatasetCall(NamedTuple):
    """`make(**arguments)` makes the dataset again.

    The datasets that it reads are among the arguments.
    """

    kind: str
    make: Callable[..., Any]
    arguments: dict[str, Any]
    operations: frozenset[str]  # the stateful operations of its functions, as they were traced
    dataset: Any  # as the user's code got it, without any adapter around it
    traces: dict[str, Any]  # what tf.data made of each argument that is a function


def take_apart(dataset: Any) -> DatasetCall:
    """Return the call that makes the dataset, which is neither iterated nor changed."""
    require(TracedFunction)
    while isinstance(dataset, _V1Adapter):
        dataset = dataset._dataset
    if type(dataset).__name__ in _READERS:
        return take_apart(dataset._impl)._replace(dataset=dataset)
    kind, make, arguments = _call_of(dataset)
    graphs = (value.function.graph for value in vars(dataset).values() if _is_traced(value))
    operations = frozenset().union(*map(stateful_operations, graphs))
    plain = {key: _plain(key, value) for key, value in arguments.items()}
    traces = {key: value for key, value in arguments.items() if _is_traced(value)}
    return DatasetCall(kind, make, plain, operations, dataset, traces)


def _call_of(dataset: Any) -> tuple[str, Callable[..., Any], dict[str, Any]]:
    """Return the kind of stage, the function that makes it, and that function's arguments."""
    cls = type(dataset)
    upstream: Any = getattr(dataset, "_input_dataset", None)
    match cls.__name__:
        case "_MapDataset" | "_ParallelMapDataset":
            return "map", _map, _recorded(dataset, _map)
        case "_FlatMapDataset" if closure := _generator_closure(dataset._map_func._func):
            return "generator", tf.data.Dataset.from_generator, closure
        case "_UnbatchDataset" if type(upstream).__name__ == "_RestructuredDataset":
            return "unbatch", _unbatch, {"input_dataset": _before_restructuring(upstream)}
        case "_RebatchDataset" if type(upstream).__name__ == "_RestructuredDataset":
            arguments = {
                "input_dataset": _before_restructuring(upstream),
                "batch_size": dataset._batch_sizes,
                "drop_remainder": dataset._drop_remainder,
            }
            return "rebatch", rebatch, arguments
        case "_RestructuredDataset":
            return "restructure", cls, {"dataset": upstream, "element_spec": dataset.element_spec}
        case name if name in KINDS:
            return KINDS[name], cls, _recorded(dataset, cls)
        case "_TensorSliceDataset":
            rows = int(dataset._tensors[0].shape[0])
            spec = tf.nest.map_structure(lambda part: part._batch(rows), dataset.element_spec)
            tensors = _composed(spec, dataset._tensors)
            return "slices", tf.data.Dataset.from_tensor_slices, {"tensors": tensors}
        case "_TensorDataset":
            tensors = _composed(dataset.element_spec, dataset._tensors)
            return "tensors", tf.data.Dataset.from_tensors, {"tensors": tensors}
        case "_RangeDataset":
            return "range", _range, _recorded(dataset, _range)
        case "_RandomDataset":
            arguments = {"seed": _seed(dataset), "rerandomize_each_iteration": dataset._rerandomize}
            return "random", tf.data.Dataset.random, arguments
        case "_OptionsDataset":
            options = tf.data.Options().merge(dataset._options_attr)._to_proto().SerializeToString()
            return "options", _with_options, {"input_dataset": upstream, "options": options}
        case "_DenseToRaggedDataset":
            return "ragged", _to_ragged, {"input_dataset": upstream, "cls": cls}
    return "opaque", _unchanged, {"whole": Opaque(dataset)}


def _before_restructuring(restructured: Any) -> Any:
    """Skip the map and the change of structure that `unbatch` and `rebatch` put before them."""
    return restructured._input_dataset._input_dataset


def _recorded(dataset: Any, make: Callable[..., Any]) -> dict[str, Any]:
    arguments = {}
    for name, parameter in inspect.signature(make).parameters.items():
        is_required = parameter.default is parameter.empty
        if hasattr(dataset, f"_{name}") or (is_required and name not in _UNRECORDED):
            arguments[name] = getattr(dataset, f"_{name}")
        elif is_required:
            arguments[name] = _UNRECORDED[name]
    if "seed" in arguments:
        arguments["seed"] = _seed(dataset)
    if "deterministic" in arguments:
        arguments["deterministic"] = _DETERMINISTIC[arguments["deterministic"]]
    return arguments


def _seed(dataset: Any) -> int | None:
    """Return the seed that the user gave. TensorFlow stores the global one, and then that."""
    is_seeded = int(dataset._seed) or int(dataset._seed2)
    return int(dataset._seed2) if is_seeded else None


def _is_traced(value: object) -> bool:
    return isinstance(value, TracedFunction)


def _plain(key: str, value: Any) -> Any:
    if _is_traced(value):
        return value._func
    is_data = key in {"tensors", "initial_state", "padding_values"}
    if not is_data and tf.is_tensor(value) and value.shape == ():
        scalar = value.numpy()
        return scalar if isinstance(scalar, bytes) else scalar.item()
    return value


def _generator_closure(function: Any) -> dict[str, Any] | None:
    if getattr(function, "__qualname__", "") != "_from_generator.<locals>.flat_map_fn":
        return None
    outer = inspect.getclosurevars(function).nonlocals
    inner = inspect.getclosurevars(outer["get_iterator_id_fn"]).nonlocals
    return {
        "generator": inner["generator_state"]._generator,
        "args": inner["args"],
        "output_signature": outer["output_signature"],
    }


def stateful_operations(graph: Any) -> set[str]:
    definitions = (_op_definition(kind) for kind in {node.op for node in nodes_of(graph)})
    return {
        op.name
        for op in definitions
        if op and (op.is_stateful or "PyFunc" in op.name or "Shuffle" in op.name)
    }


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
        map_func,
        num_parallel_calls,
        deterministic,
        force_synchronous,
        use_unbounded_threadpool,
        name,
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


@dataclass(eq=False)
class Opaque:
    """A dataset of a kind that is not understood.

    It is sent as a TensorFlow graph, with all earlier stages.
    """

    dataset: Any

    def graph(self) -> bytes:
        policy = tf.data.experimental.ExternalStatePolicy.IGNORE.value
        variant = tf.data.experimental.to_variant(self.dataset)
        graph = tf.raw_ops.DatasetToGraphV2(input_dataset=variant, external_state_policy=policy)
        return bytes(graph.numpy())

    @classmethod
    def from_graph(cls, graph: bytes, element_spec: Any) -> "Opaque":
        variant = tf.raw_ops.DatasetFromGraph(graph_def=graph)
        return cls(tf.data.experimental.from_variant(variant, element_spec))


def _unchanged(whole: Opaque) -> Any:
    return whole.dataset
