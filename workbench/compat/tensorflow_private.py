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

from workbench.compat.hooked import function_class
from workbench.compat.versions import patch, private

context = private("tensorflow.python.eager.context")
_TracingDetectors = private(
    "tensorflow.python.eager.polymorphic_function.polymorphic_function:_FrequentTracingDetectorManager"
)
_is_op_determinism_enabled = private("tensorflow.python.framework.config:is_op_determinism_enabled")
_Function = function_class()
_autograph_loader = private("tensorflow.python.autograph.pyct.loader")
_autograph_context = private("tensorflow.python.autograph.core.ag_ctx")
_autograph = private("tensorflow.python.autograph.impl.api")
_summaries = private("tensorflow.python.ops.summary_ops_v2")
_tracing_listeners: list[Callable[[Any], None]] = []

F = TypeVar("F", bound=Callable[..., Any])
Function = tf.types.experimental.PolymorphicFunction


def function_recipe(function: Any) -> tuple[Any, dict[str, Any]]:
    """Return the Python function and the options from which `tf.function` made `function`."""
    return function.python_function, {
        "input_signature": function.input_signature,
        "autograph": function._autograph,
        "jit_compile": function._jit_compile,
        "reduce_retracing": function._reduce_retracing,
    }


def function_from(python_function: Any, options: dict[str, Any]) -> Any:
    """Do the reverse of `function_recipe`."""
    return tf.function(python_function, **options)


def is_compiled_by_xla(value: Any) -> bool:
    return bool(issubclass(type(value), _Function) and value._jit_compile)


def functions_compiled_by_xla() -> list[Any]:
    """Return every `tf.function(jit_compile=True)` in this process."""
    return list(filter(is_compiled_by_xla, gc.get_objects()))


def bound_function_parts(function: Any) -> tuple[Any, str] | None:
    """Return the instance and the name, if it is a bound method that `tf.function` decorates."""
    holder = getattr(getattr(function.python_function, "__wrapped__", None), "__self__", None)
    target = getattr(holder, "weakrefself_target__", None)
    return (target(), function.__name__) if target else None


def is_tracking_proxy(value: Any) -> bool:
    """Return whether it is a dict or a tuple that is an attribute of a `tf.Module`."""
    wrappers = {"_DictWrapper", "_TupleWrapper"}
    return isinstance(value, dict | tuple) and type(value).__name__ in wrappers


def table_recipe(table: Any) -> tuple[Any, ...] | None:
    """Return the function and the arguments that make a lookup table anew, if it is one."""
    if isinstance(table, tf.lookup.experimental.MutableHashTable):
        return _mutable_table, (*table.export(), table._default_value)
    if isinstance(table, tf.lookup.StaticHashTable):
        return _static_table, (*table.export(), table.default_value)
    return None


def _mutable_table(keys: Any, values: Any, default: Any) -> Any:
    table = tf.lookup.experimental.MutableHashTable(keys.dtype, values.dtype, default)
    table.insert(keys, values)
    return table


def _static_table(keys: Any, values: Any, default: Any) -> Any:
    return tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(keys, values), default)


def summary_defaults() -> dict[str, Any]:
    """Return this thread's default `writer` and `step` for `tf.summary`.

    The dict stays current, and can be changed.
    """
    defaults: dict[str, Any] = vars(_summaries._summary_state)
    return defaults


def watch_summary_writers(on_writer: Callable[[Any, dict[str, Any]], None]) -> None:
    """Call `on_writer` with each new writer and its `create_file_writer`'s arguments.

    The writer does not keep them.
    """
    init = _summaries._ResourceSummaryWriter.__init__

    def initialise(writer: Any, create_fn: Any, init_op_fn: Any, **others: Any) -> None:
        init(writer, create_fn, init_op_fn, **others)
        options = {}
        for name, tensor in init_op_fn.keywords.items():
            value = tf.get_static_value(tensor)
            options[name] = value.decode() if isinstance(value, bytes) else value
        on_writer(writer, options)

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


def open_strategy() -> Any:
    """Return the strategy whose scope is open, or None."""
    return tf.distribute.get_strategy() if tf.distribute.has_strategy() else None


def variable_devices(variable: Any) -> list[str]:
    return [part.device for part in getattr(variable, "values", [variable])]


def device_of(variable: Any) -> str:
    """Return the device, as in "GPU:0". For a mirrored variable, that of its first copy."""
    return str(variable.device.rpartition("device:")[2])


def visible_gpus() -> tuple[int, ...] | None:
    """Return the GPUs that `set_visible_devices` leaves, if it hides any, without starting CUDA."""
    if getattr(context.context(), "_physical_devices", ()) is None:
        return None
    present = tf.config.list_physical_devices("GPU")
    visible = tf.config.get_visible_devices("GPU")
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
    """Wrap `function` so that AutoGraph converts it, even in a trace that is taken without."""

    def call(*args: Any, **kwargs: Any) -> Any:
        if tf.executing_eagerly():
            return function(*args, **kwargs)
        enabled = _autograph_context.ControlStatusCtx(_autograph_context.Status.ENABLED)
        return tf.__internal__.autograph.tf_convert(function, enabled)(*args, **kwargs)

    return unconverted(call)


def autograph_helpers() -> Any:
    """Return the made-up module through which converted functions call AutoGraph."""
    return _autograph._TRANSPILER.get_extra_locals()["ag__"]


def around_function_calls(wrapper: Callable[..., Any]) -> contextlib.AbstractContextManager[Any]:
    """Run `wrapper(original, function, *args, **kwargs)` for each call of a `tf.function`."""
    original = _Function.__call__

    def call(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    return mock.patch.object(_Function, "__call__", unconverted(call))


def changing_operands(
    change: Callable[[str, Any, Any], tuple[Any, Any]],
) -> contextlib.AbstractContextManager[Any]:
    """In a trace, give each operation on two tensors what `change` makes of its operands."""
    library = private("tensorflow.python.framework.op_def_library")
    original = library._apply_op_helper

    def apply(kind: str, name: str | None = None, **operands: Any) -> Any:
        if {"x", "y"} <= operands.keys():
            operands["x"], operands["y"] = change(kind, operands["x"], operands["y"])
        return original(kind, name, **operands)

    return mock.patch.object(library, "_apply_op_helper", apply)


def keep_autograph_files_in(folder: Path) -> None:
    """Choose the folder for AutoGraph's files, which a killed worker would leave behind."""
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
    arguments = spec if type(spec) is tuple else (spec,)
    return tf.function(plain).get_concrete_function(*arguments).graph


def nodes_of(graph: Any) -> list[Any]:
    """Return a graph's nodes, with those of its branches, loops and nested functions."""
    return nodes_in_definition(graph.as_graph_def())


def nodes_in_definition(definition: Any) -> list[Any]:
    nested = [node for function in definition.library.function for node in function.node_def]
    return [*definition.node, *nested]


def is_draw(operation: str) -> bool:
    """Return whether operations of this type give random numbers."""
    words = ("Random", "TruncatedNormal", "Multinomial")
    return "Get" not in operation and any(word in operation for word in words)


def moved(variable: Any, device: str) -> Any:
    """Return a copy on another device, which optimizers take for the original."""
    name = variable.name.rpartition(":")[0]
    with tf.device(device):
        copy = tf.Variable(variable.numpy(), variable.trainable, name=name)
    copy._unique_id = variable._unique_id
    return copy


def set_device(operation: Any, device: str) -> None:
    operation._set_device(tf.DeviceSpec.from_string(device).to_string())


def tolerate_pauses(join_seconds: float) -> None:
    """Keep a multi-worker cluster's heartbeats from ending tasks that are paused between turns."""
    context.context().configure_coordination_service(
        "standalone",
        "/job:worker/replica:0/task:0",
        enable_health_check=False,
        cluster_register_timeout_in_ms=round(1000 * join_seconds),
        heartbeat_timeout_in_ms=2**31 - 1,
    )


@contextlib.contextmanager
def recorded_graphs() -> Iterator[list[Any]]:
    """Yield a list that, after the block, holds the graphs of each function that ran.

    They are the traced, the optimized and the partitioned ones.
    """
    graphs: list[Any] = []
    context.enable_run_metadata()
    try:
        yield graphs
        graphs += context.export_run_metadata().function_graphs
    finally:
        context.disable_run_metadata()


def inferred_shapes(graph: Any) -> dict[str, list[Any]]:
    """Return the shapes of each node's outputs, as TensorFlow's graph optimizer infers them."""
    whole = tf.compat.v1.MetaGraphDef(graph_def=graph)
    whole.collection_def["train_op"].node_list.value.extend(node.name for node in graph.node)
    # Grappler trusts a variable's shape, but not an argument's or a placeholder's.
    for node in whole.graph_def.node:
        has_shape = node.op == "_Arg" and "_output_shapes" in node.attr
        if has_shape and node.attr["T"].type != tf.resource.as_datatype_enum:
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
