"""Take one `tf.data.Dataset` apart into the call that makes it.

TensorFlow keeps its arguments in private names.
"""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf

from workbench.compat.tensorflow_private import nodes_of
from workbench.compat.versions import private, require

_V1Adapter = private("tensorflow.python.data.ops.dataset_ops:DatasetV1Adapter")
_TracedFunction = private(
    "tensorflow.python.data.ops.structured_function:StructuredFunctionWrapper"
)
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
_RESTRUCTURED = "_RestructuredDataset"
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
    """The dataset is neither iterated nor changed."""
    require(_TracedFunction)
    while isinstance(dataset, _V1Adapter):
        dataset = dataset._dataset
    if type(dataset).__name__ in _READERS:
        return take_apart(dataset._impl)._replace(dataset=dataset)
    kind, make, arguments = _call_of(dataset)
    traced = [value for value in vars(dataset).values() if _is_traced(value)]
    operations = frozenset().union(
        *(stateful_operations(wrapper.function.graph) for wrapper in traced)
    )
    plain = {key: _plain(key, value) for key, value in arguments.items()}
    traces = {key: value for key, value in arguments.items() if _is_traced(value)}
    return DatasetCall(kind, make, plain, operations, dataset, traces)


def _call_of(dataset: Any) -> tuple[str, Callable[..., Any], dict[str, Any]]:
    name = type(dataset).__name__
    if name in {"_MapDataset", "_ParallelMapDataset"}:
        return "map", _map, _recorded(dataset, _map)
    if name == "_FlatMapDataset" and (closure := _generator_closure(dataset._map_func._func)):
        return "generator", tf.data.Dataset.from_generator, closure
    if (
        name in {"_UnbatchDataset", "_RebatchDataset"}
        and type(dataset._input_dataset).__name__ == _RESTRUCTURED
    ):
        # `unbatch` and `rebatch` put a map and a change of structure of their own before
        # themselves.
        upstream = {"input_dataset": dataset._input_dataset._input_dataset._input_dataset}
        if name == "_UnbatchDataset":
            return "unbatch", _unbatch, upstream
        sizes = {"batch_size": dataset._batch_sizes, "drop_remainder": dataset._drop_remainder}
        return "rebatch", rebatch, upstream | sizes
    if name == _RESTRUCTURED:
        return (
            "restructure",
            type(dataset),
            {"dataset": dataset._input_dataset, "element_spec": dataset.element_spec},
        )
    if name in KINDS:
        return KINDS[name], type(dataset), _recorded(dataset, type(dataset))
    if name == "_TensorSliceDataset":
        rows = int(dataset._tensors[0].shape[0])
        spec = tf.nest.map_structure(lambda part: part._batch(rows), dataset.element_spec)
        return (
            "slices",
            tf.data.Dataset.from_tensor_slices,
            {"tensors": _composed(spec, dataset._tensors)},
        )
    if name == "_TensorDataset":
        return (
            "tensors",
            tf.data.Dataset.from_tensors,
            {"tensors": _composed(dataset.element_spec, dataset._tensors)},
        )
    if name == "_RangeDataset":
        return "range", _range, _recorded(dataset, _range)
    if name == "_RandomDataset":
        redraws = dataset._rerandomize
        return (
            "random",
            tf.data.Dataset.random,
            {"seed": _seed(dataset), "rerandomize_each_iteration": redraws},
        )
    if name == "_OptionsDataset":
        options = tf.data.Options().merge(dataset._options_attr)._to_proto().SerializeToString()
        return (
            "options",
            _with_options,
            {"input_dataset": dataset._input_dataset, "options": options},
        )
    if name == "_DenseToRaggedDataset":
        return "ragged", _to_ragged, {"input_dataset": dataset._input_dataset, "cls": type(dataset)}
    return "opaque", _unchanged, {"whole": Opaque(dataset)}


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
    return int(dataset._seed2) or (0 if int(dataset._seed) else None)


def _is_traced(value: object) -> bool:
    return isinstance(value, _TracedFunction)


def _plain(key: str, value: Any) -> Any:
    if _is_traced(value):
        return value._func
    if (
        key not in {"tensors", "initial_state", "padding_values"}
        and tf.is_tensor(value)
        and value.shape == ()
    ):
        scalar = value.numpy()
        return scalar if isinstance(scalar, bytes) else scalar.item()
    return value


def _generator_closure(function: Any) -> dict[str, Any] | None:
    if getattr(function, "__qualname__", "") != "_from_generator.<locals>.flat_map_fn":
        return None
    outer = inspect.getclosurevars(function).nonlocals
    inner = inspect.getclosurevars(outer["get_iterator_id_fn"]).nonlocals
    generator = inner["generator_state"]._generator
    return {
        "generator": generator,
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


class Opaque:
    """A dataset of a kind that is not understood.

    It is sent as a TensorFlow graph, with all earlier stages.
    """

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset

    def graph(self) -> bytes:
        policy = tf.data.experimental.ExternalStatePolicy.IGNORE.value
        variant = tf.data.experimental.to_variant(self.dataset)
        return bytes(
            tf.raw_ops.DatasetToGraphV2(input_dataset=variant, external_state_policy=policy).numpy()
        )

    @classmethod
    def from_graph(cls, graph: bytes, element_spec: Any) -> "Opaque":
        return cls(
            tf.data.experimental.from_variant(
                tf.raw_ops.DatasetFromGraph(graph_def=graph), element_spec
            )
        )


def _unchanged(whole: Opaque) -> Any:
    return whole.dataset
