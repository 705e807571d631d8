"""The private names of TensorFlow that we use. Those of tf.data are in `datasets.py`."""

import contextlib
import functools
import gc
import tempfile
import types
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar
from unittest import mock

import tensorflow as tf

from workbench.compat.versions import patch, private

context = private("tensorflow.python.eager.context")
_TracingDetectors = private(
    "tensorflow.python.eager.polymorphic_function.polymorphic_function:_FrequentTracingDetectorManager"
)
_is_op_determinism_enabled = private("tensorflow.python.framework.config:is_op_determinism_enabled")
_Function = private("tensorflow.python.eager.polymorphic_function.polymorphic_function:Function")
_autograph_loader = private("tensorflow.python.autograph.pyct.loader")
_autograph_context = private("tensorflow.python.autograph.core.ag_ctx")
_autograph = private("tensorflow.python.autograph.impl.api")
_summaries = private("tensorflow.python.ops.summary_ops_v2")
_tracing_listeners: list[Callable[[Any], None]] = []

F = TypeVar("F", bound=Callable[..., Any])
Function = tf.types.experimental.PolymorphicFunction


def function_recipe(function: Any) -> tuple[Any, dict[str, Any]]:
    """The Python function and the options from which `tf.function` made `function`."""
    return function.python_function, {
        "input_signature": function.input_signature,
        "autograph": function._autograph,
        "jit_compile": function._jit_compile,
        "reduce_retracing": function._reduce_retracing,
    }


def function_from(python_function: Any, options: dict[str, Any]) -> Any:
    """The reverse of `function_recipe`."""
    return tf.function(python_function, **options)


def is_compiled_by_xla(value: Any) -> bool:
    return bool(issubclass(type(value), _Function) and value._jit_compile)


def functions_compiled_by_xla() -> list[Any]:
    """Every `tf.function(jit_compile=True)` in this process."""
    return list(filter(is_compiled_by_xla, gc.get_objects()))


def bound_function_parts(function: Any) -> tuple[Any, str] | None:
    """The instance and the name, if `function` is a method that `tf.function` decorates, taken from an instance."""
    holder = getattr(getattr(function.python_function, "__wrapped__", None), "__self__", None)
    target = getattr(holder, "weakrefself_target__", None)
    return (target(), function.__name__) if target else None


def is_tracking_proxy(value: Any) -> bool:
    """A dict or a tuple that is an attribute of a `tf.Module`."""
    return isinstance(value, dict | tuple) and type(value).__name__ in {
        "_DictWrapper",
        "_TupleWrapper",
    }


def table_recipe(table: Any) -> Callable[[], Any] | None:
    """A picklable function that makes a lookup table anew; None for any other object."""
    if isinstance(table, tf.lookup.experimental.MutableHashTable):
        return functools.partial(_mutable_table, table.export(), table._default_value)
    if isinstance(table, tf.lookup.StaticHashTable):
        return functools.partial(_static_table, table.export(), table.default_value)
    return None


def _mutable_table(entries: Any, default: Any) -> Any:
    keys, values = entries
    table = tf.lookup.experimental.MutableHashTable(keys.dtype, values.dtype, default)
    table.insert(keys, values)
    return table


def _static_table(entries: Any, default: Any) -> Any:
    return tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(*entries), default)


def summary_defaults() -> dict[str, Any]:
    """This thread's default `writer` and `step` for `tf.summary`.

    The dict stays current, and can be changed.
    """
    defaults: dict[str, Any] = vars(_summaries._summary_state)
    return defaults


def watch_summary_writers(on_writer: Callable[[Any, dict[str, Any]], None]) -> None:
    """Call `on_writer` with each new writer and the arguments of its `create_file_writer`, which it does not keep."""
    init = _summaries._ResourceSummaryWriter.__init__

    def initialise(writer: Any, create_fn: Any, init_op_fn: Any, **others: Any) -> None:
        init(writer, create_fn, init_op_fn, **others)
        options = {name: tf.get_static_value(value) for name, value in init_op_fn.keywords.items()}
        on_writer(
            writer,
            {
                name: each.decode() if isinstance(each, bytes) else each
                for name, each in options.items()
            },
        )

    patch(_summaries._ResourceSummaryWriter, "__init__", initialise)


def write_event(writer: Any, event: bytes) -> None:
    with tf.device("CPU"):
        tf.raw_ops.ImportEvent(writer=writer._resource, event=event)


def writes_summaries(writer: Any) -> bool:
    return getattr(writer, "_resource", None) is not None


def variable_id(variable: Any) -> str:
    return str(variable._unique_id)


def summed_variable(strategy: Any, size: int, dtype: Any) -> Any:
    """Return counters that each replica raises by itself, and that are summed when read."""
    with strategy.scope():
        return tf.Variable(
            tf.zeros(size, dtype),
            trainable=False,
            synchronization=tf.VariableSynchronization.ON_READ,
            aggregation=tf.VariableAggregation.SUM,
        )


def variable_devices(variable: Any) -> list[str]:
    return [part.device for part in getattr(variable, "values", [variable])]


def device_of(variable: Any) -> str:
    """As in "GPU:0". For a mirrored variable, that of its first copy."""
    return str(variable.device.rpartition("device:")[2])


def visible_gpus() -> tuple[int, ...] | None:
    """None unless tf.config.set_visible_devices hides some. It does not start CUDA to find out."""
    if getattr(context.context(), "_physical_devices", ()) is None:
        return None
    present, visible = tf.config.list_physical_devices("GPU"), tf.config.get_visible_devices("GPU")
    return None if visible == present else tuple(map(present.index, visible))


def global_seed() -> int | None:
    seed: int | None = context.global_seed()
    return seed


def ops_are_deterministic() -> bool:
    return bool(_is_op_determinism_enabled())


def tracing_for_xla() -> bool:
    return tf.__internal__.get_enclosing_xla_context() is not None


def watch_tracing(on_trace: Callable[[Any], None]) -> None:
    """Call `on_trace` with the Python function whenever a call of a `tf.function` has traced it."""

    def tell(_self: Any, _key: Any, function: Any, _omit: Any) -> None:
        for listener in _tracing_listeners:
            listener(function)

    patch(_TracingDetectors, "called_with_tracing", tell)
    _tracing_listeners.append(on_trace)


def unconverted(function: F) -> F:
    """Have AutoGraph leave this function of ours alone.

    Unlike under `do_not_convert`, it stays on within.
    """
    vars(function)["autograph_info__"] = None
    return function


def with_autograph(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, which AutoGraph converts also in a trace that is taken without it."""

    def call(*args: Any, **kwargs: Any) -> Any:
        if tf.executing_eagerly():
            return function(*args, **kwargs)
        enabled = _autograph_context.ControlStatusCtx(_autograph_context.Status.ENABLED)
        return tf.__internal__.autograph.tf_convert(function, enabled)(*args, **kwargs)

    return unconverted(call)


def autograph_helpers() -> Any:
    """The module, made up by AutoGraph, through which the functions that it has converted call it."""
    return _autograph._TRANSPILER.get_extra_locals()["ag__"]


def around_function_calls(wrapper: Callable[..., Any]) -> contextlib.AbstractContextManager[Any]:
    """Have `wrapper(original, function, *args, **kwargs)` run in the place of every call of a `tf.function`."""
    original = _Function.__call__

    def call(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    return mock.patch.object(_Function, "__call__", unconverted(call))


def changing_operands(
    change: Callable[[str, Any, Any], tuple[Any, Any]],
) -> contextlib.AbstractContextManager[Any]:
    """In a trace, give each operation on two tensors what `change` makes of its type and its operands."""
    library = private("tensorflow.python.framework.op_def_library")
    original = library._apply_op_helper

    def apply(kind: str, name: str | None = None, **operands: Any) -> Any:
        if {"x", "y"} <= operands.keys():
            operands["x"], operands["y"] = change(kind, operands["x"], operands["y"])
        return original(kind, name, **operands)

    return mock.patch.object(library, "_apply_op_helper", apply)


def keep_autograph_files_in(folder: Path) -> None:
    """AutoGraph removes its files when Python exits, which a worker that is killed never does."""
    (folder / "__pycache__").mkdir(0o700, exist_ok=True)  # Python would make it readable by all
    new_file = functools.partial(tempfile.NamedTemporaryFile, dir=folder)
    patch(_autograph_loader, "tempfile", types.SimpleNamespace(NamedTemporaryFile=new_file))


def end_iterator(iterator: Any) -> None:
    """Free a finished iterator's threads and buffers now, though Keras still refers to it."""
    if isinstance(iterator, tf.data.Iterator):
        iterator._iterator_resource = None


@contextlib.contextmanager
def graphs_seeded(seed: int | None) -> Iterator[None]:
    """Seed the functions traced in this block.

    `tf.random.set_seed` would drop every kernel, and so recompile.
    """
    own = context.context()._seed
    context.context()._seed = seed
    try:
        yield
    finally:
        context.context()._seed = own


def traced(function: Any, spec: Any) -> Any:
    """Return the graph of a map's function for elements of this spec."""
    plain = getattr(function, "python_function", function)
    return (
        tf.function(plain).get_concrete_function(*(spec if type(spec) is tuple else (spec,))).graph
    )


def nodes_of(graph: Any) -> list[Any]:
    """Return a graph's nodes, with those of its branches, loops and nested functions."""
    definition = graph.as_graph_def()
    return [
        *definition.node,
        *(node for function in definition.library.function for node in function.node_def),
    ]


def is_draw(operation: str) -> bool:
    """Whether operations of this type give random numbers."""
    return (
        any(word in operation for word in ("Random", "TruncatedNormal", "Multinomial"))
        and "Get" not in operation
    )


def moved(variable: Any, device: str) -> Any:
    """A copy on another device, which optimizers take for the original."""
    with tf.device(device):
        copy = tf.Variable(
            variable.numpy(), variable.trainable, name=variable.name.rpartition(":")[0]
        )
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
    """A list that, after the block, holds the graphs of each function that ran: traced, optimized and partitioned."""
    graphs: list[Any] = []
    context.enable_run_metadata()
    try:
        yield graphs
        graphs += context.export_run_metadata().function_graphs
    finally:
        context.disable_run_metadata()


def inferred_shapes(graph: Any) -> dict[str, list[Any]]:
    """The shapes of each node's outputs, by the inference that TensorFlow's graph optimizer uses."""
    whole = tf.compat.v1.MetaGraphDef(graph_def=graph)
    whole.collection_def["train_op"].node_list.value.extend(node.name for node in graph.node)
    # Grappler trusts a variable's shape, but not an argument's or a placeholder's.
    for node in whole.graph_def.node:
        if (
            node.op == "_Arg"
            and "_output_shapes" in node.attr
            and node.attr["T"].type != tf.resource.as_datatype_enum
        ):
            shape = tf.compat.v1.AttrValue(shape=node.attr["_output_shapes"].list.shape[0])
            attributes = {"dtype": node.attr["T"], "shape": shape}
            node.CopyFrom(tf.compat.v1.NodeDef(name=node.name, op="VariableV2", attr=attributes))
    properties = private("tensorflow.python.grappler.item:Item")(whole).GetOpProperties()
    return {
        name: [_known_shape(output.shape) for output in outputs]
        for name, outputs in properties.items()
    }


def _known_shape(shape: Any) -> Any:
    return tf.TensorShape(shape if all(dimension.size >= 0 for dimension in shape.dim) else None)
