"""cloudpickle, extended to pickle TensorFlow's and Keras's objects."""

import collections
import contextlib
import contextvars
import importlib
import io
import linecache
import marshal
import mmap
import pickle
import threading
import types
import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import absl.flags
import cloudpickle
import numpy as np
import tensorflow as tf

from workbench.capture import flags, origins, saved_models, summaries
from workbench.capture.building import build, file_folder, to_stage
from workbench.capture.generators import GeneratorCall, call_behind
from workbench.capture.rebinding import unpickler_of
from workbench.capture.stages import Stage
from workbench.capture.summaries import setting
from workbench.compat import keras_2, keras_private, tensorflow_private
from workbench.compat.datasets import Opaque
from workbench.compat.libraries import is_a

_SHARE_FROM = 1_000_000  # bytes; smaller tensors are simply copied
_FRESH = {type(make()): make for make in (threading.Lock, threading.RLock, threading.local)}
# For the id of a restored memmap, the mode that the user opened its file in.
_own_modes: dict[int, str] = {}
_WEAK_MAPS = (weakref.WeakKeyDictionary, weakref.WeakValueDictionary)

OnBuffer = Callable[[pickle.PickleBuffer], bool]  # it tells whether an array stays in the pickle


class _NodesSoFar:
    """Pickled behind a dataset's stages, whose functions may call a model when it is built."""


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, buffer_callback: OnBuffer) -> None:
        self._file = io.BytesIO()
        super().__init__(self._file, protocol=5, buffer_callback=buffer_callback)
        self.seen: list[Any] = []  # in order, so the last is the culprit of a failure
        self._nodes: list[Any] = []
        # For the id of each part of a loaded SavedModel: the part, that model, and the way to it.
        self._of_loaded: dict[int, tuple[Any, Any, saved_models.Way]] = {}

    def dumps(self, value: Any) -> bytes:
        self.dump(value)
        # Pickle the nodes of a model's graph in a loop: recursion would overflow the stack on a
        # deep model.
        while self._nodes:
            self.dump(self._waiting_nodes())
        self.dump(None)
        self.dump((self._sources(), self._listed_objects()))
        return self._file.getvalue()

    def _listed_objects(self) -> list[Any]:
        """Return the objects within the value whose copies `loads_with_objects` is to list."""
        return []

    def _waiting_nodes(self) -> list[tuple[Any, dict[str, Any]]]:
        waiting = [(node, vars(node)) for node in self._nodes]
        self._nodes.clear()
        return waiting

    def _sources(self) -> dict[str, tuple[list[str], str | None]]:
        # AutoGraph reads a function's source, and a cell has no file.
        files = {
            origins.in_its_cell(value).co_filename
            for value in self.seen
            if isinstance(value, types.CodeType)
        }
        return {
            file: (linecache.getlines(file), origins.cell_label(file))
            for file in files
            if origins.is_users(file)
        }

    def reducer_override(self, value: Any) -> Any:
        self.seen.append(value)
        if keras_private.is_graph_node(value):
            self._nodes.append(value)
            return keras_private.blank, (type(value),)
        if isinstance(value, _NodesSoFar):
            nodes = self._waiting_nodes()
            return _fill, (nodes, _NodesSoFar() if nodes else None)  # they may lead to more nodes
        if isinstance(value, tf.summary.SummaryWriter):
            return summaries.restored_writer, (self._options_of(value),)
        return (
            self._reduce_loaded(value)
            or _reduce_keras(value)
            or _reduce_tensorflow(value)
            or _reduce_python(value)
            or super().reducer_override(value)
        )

    def _options_of(self, writer: Any) -> dict[str, Any] | None:
        return summaries.options_of(writer)

    def _reduce_loaded(self, value: Any) -> Any:
        # A layer may name the variables before it names the SavedModel.
        held = vars(value).values() if is_a(value, "layers.Layer") else [value]
        for root in filter(saved_models.is_loaded, held):
            if id(root) not in self._of_loaded:
                for part, way in saved_models.parts_of(root):
                    self._of_loaded[id(part)] = part, root, way
        if id(value) not in self._of_loaded:
            return None
        _, root, way = self._of_loaded[id(value)]
        if not way:
            return saved_models.loaded_from, (saved_models.files_of(root),)
        old_id = tensorflow_private.variable_id(value) if isinstance(value, tf.Variable) else None
        return _part, (root, way, old_id)


class SharingPickler(Pickler):
    """Stores the index of each `shared` object instead of a copy of it."""

    def __init__(self, buffer_callback: OnBuffer, shared: Sequence[Any]) -> None:
        super().__init__(buffer_callback)
        self._places = {id(value): place for place, value in enumerate(shared)}

    def persistent_id(self, value: Any) -> int | None:
        return self._places.get(id(value))


@dataclass
class _Load:
    restored: list[Any] = field(default_factory=list)
    nodes: list[Any] = field(default_factory=list)
    variable_ids: dict[str, str] = field(default_factory=dict)

    def reindex(self, restored: list[Any]) -> None:
        keras_2.reindex(restored, self.nodes, self.variable_ids)
        keras_private.reindex(restored, self.variable_ids)


_load: contextvars.ContextVar[_Load] = contextvars.ContextVar("load")
_keeps_devices = contextvars.ContextVar("keeps_devices", default=False)


def on_their_devices(wanted: bool) -> contextlib.AbstractContextManager[None]:
    """If `wanted`, restore each variable in this block on the device of its original."""
    return setting(_keeps_devices, wanted)


def loads(data: bytes, buffers: Iterable[Any], shared: Any = ()) -> Any:
    return loads_with_objects(data, buffers, shared)[0]


def loads_with_objects(data: bytes, buffers: Iterable[Any], shared: Any) -> tuple[Any, list[Any]]:
    """Restore a value. Its variables are made here, so within the strategy whose scope is open.

    `shared` is indexed with the place of each object that was not copied.
    """
    unpickler = unpickler_of(data, shared, buffers)
    load = _Load()
    with setting(_load, load):
        value = unpickler.load()
        for nodes in iter(unpickler.load, None):
            _fill(nodes)
        load.reindex(load.restored)
    sources, objects = unpickler.load()
    for file, (lines, label) in sources.items():
        if label:
            origins.cell_labels[file] = label
        origins.register_source(file, "".join(lines))
    return value, objects


def _fill(nodes: list[tuple[Any, dict[str, Any]]], _: object = None) -> None:
    for node, state in nodes:
        vars(node).update(state)
        _load.get().nodes.append(node)


def _dataset(stage: Stage, _: object) -> Any:
    load = _load.get()
    load.reindex([value for value in load.restored if is_a(value, "layers.Layer")])
    return build(stage)


def _part(root: Any, way: saved_models.Way, old_id: str | None) -> Any:
    part = saved_models.follow(root, way)
    if old_id:
        _load.get().variable_ids[old_id] = tensorflow_private.variable_id(part)
    return part


def _reduce_keras(value: Any) -> Any:
    # After the call that makes a blank object come its state, no items, and what sets that state.
    if isinstance(value, keras_private.COPIED_BY_ATTRIBUTES):
        state = keras_private.attributes(value)
        return keras_private.blank, (type(value),), state, None, None, _set_attributes
    if recipe := keras_2.recipe(value):
        return *recipe, None, None, _set_attributes
    if isinstance(value, keras_private.TRACKED_CONTAINERS):
        items = list(value.items() if isinstance(value, dict) else value)
        return type(value), (), (items, vars(value)), None, None, _fill_container
    return None


def _set_attributes(value: Any, state: dict[str, Any]) -> None:
    vars(value).update(state)
    _load.get().restored.append(value)


def _fill_container(container: Any, state: tuple[list[Any], dict[str, Any]]) -> None:
    items, attributes = state
    # The items must go in before the container has its tracker.
    if isinstance(container, list):
        container.extend(items)
    else:
        container.update(items)
    vars(container).update(attributes)


def _reduce_tensorflow(value: Any) -> Any:
    if isinstance(value, tf.Variable):
        if wrapped := keras_2.autocast_recipe(value):
            return wrapped
        names = ("trainable", "aggregation", "synchronization", "shape", "constraint")
        options = {name: getattr(value, name) for name in names}
        options["name"] = value.name.rpartition(":")[0]
        identity = tensorflow_private.variable_id(value), tensorflow_private.device_of(value)
        return _variable, (tf.convert_to_tensor(value), options, *identity)
    if isinstance(value, tf.Tensor):
        if tf.is_symbolic_tensor(value):
            return type(None), ()  # left on a layer by an earlier trace; the next trace replaces it
        if value.dtype == tf.variant:
            return tf.io.parse_tensor, (tf.io.serialize_tensor(value), tf.variant)
        array = value.numpy() if value.dtype == tf.string else np.asarray(value)
        return _tensor, (array, value.dtype)
    if isinstance(value, tf.data.Dataset):
        return _dataset, (to_stage(value), _NodesSoFar())
    if isinstance(value, Opaque):
        graph = value.graph()
        if not graph or b"PyFunc" in graph:
            raise pickle.PicklingError("over 2 GB, or a Python function")
        return value.from_graph, (graph, value.dataset.element_spec)
    if tensorflow_private.is_tracking_proxy(value):  # it would come back as a plain dict or tuple
        return type(value), (value.__wrapped__,)
    if type(value) is types.ModuleType and value is tensorflow_private.autograph_helpers():
        return tensorflow_private.autograph_helpers, ()
    if isinstance(value, tf.distribute.Strategy):
        return tf.distribute.get_strategy, ()
    if isinstance(value, tensorflow_private.Function):
        if bound := tensorflow_private.bound_function_parts(value):
            return getattr, bound
        return tensorflow_private.function_from, tensorflow_private.function_recipe(value)
    return tensorflow_private.table_recipe(value)


def _variable(value: Any, options: dict[str, Any], old_id: str, device: str) -> Any:
    with tf.device(device) if _keeps_devices.get() else contextlib.nullcontext():
        variable = tf.Variable(value, **options)
    _load.get().variable_ids[old_id] = tensorflow_private.variable_id(variable)
    return variable


def _tensor(array: Any, dtype: Any) -> Any:
    return as_tensor(array) if dtype.is_floating or dtype.is_integer else tf.constant(array, dtype)


def as_tensor(array: Any) -> Any:
    """Return a tensor that shares the memory of a large array, where TensorFlow can."""
    is_shareable = array.dtype.kind in "fiu" and array.flags.carray and array.ctypes.data % 64 == 0
    if array.nbytes >= _SHARE_FROM and is_shareable:
        return tf.experimental.dlpack.from_dlpack(array.__dlpack__())
    with tf.device("CPU"):
        return tf.constant(array)


def _reduce_python(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return _reduce_array(value)
    # Cloudpickle drops the file's name, which AutoGraph and messages need.
    if isinstance(value, types.CodeType):
        return marshal.loads, (marshal.dumps(origins.in_its_cell(value)),)
    if isinstance(value, types.GeneratorType):
        return GeneratorCall.start, (call_behind(value),)
    # TensorFlow's lazy modules are of a subclass.
    if isinstance(value, types.ModuleType) and type(value) is not types.ModuleType:
        return importlib.import_module, (value.__name__,)
    if isinstance(value, absl.flags.FlagValues):
        return flags.restored, (flags.saved(value),)
    if type(value) is weakref.ref:
        target = value()
        # Nothing holds the copy of the UserList, so that reference is dead too.
        return weakref.ref, (collections.UserList() if target is None else target,)
    if type(value) in _WEAK_MAPS:
        return type(value), (dict(value),)
    if type(value) in _FRESH:
        return _FRESH[type(value)], ()
    return None


def _reduce_array(array: Any) -> Any:
    root = array
    while isinstance(root.base, np.ndarray):
        root = root.base
    if isinstance(root, np.memmap) and isinstance(root.base, mmap.mmap) and root.filename:
        mode = _own_modes.get(id(root), root.mode)
        if mode != "c":  # under copy-on-write, the file need not hold the values
            offset = root.offset + array.ctypes.data - root.ctypes.data
            layout = array.shape, array.dtype, offset, array.strides
            return _mapped_array, (str(root.filename), layout, mode)
    if type(array) is np.ndarray and array.dtype.kind in "fiub":
        # As plain bytes, the values go to the mapped file, and come back writable even if the
        # original was not.
        flat: Any = array.ravel()
        return _array, (pickle.PickleBuffer(flat), array.dtype, array.shape)
    return None


def _array(buffer: Any, dtype: Any, shape: tuple[int, ...]) -> Any:
    # Only the original was read-only, not this copy.
    if isinstance(buffer, memoryview) and buffer.readonly:
        buffer = buffer.obj
    if isinstance(buffer, bytes):
        buffer = bytearray(buffer)
    return np.frombuffer(buffer, dtype).reshape(shape)


def _mapped_array(file: str, layout: tuple[Any, ...], own_mode: str) -> Any:
    """Map an array on disk, which can be larger than memory."""
    if not (file_folder() or Path(file).exists()):
        # A script has written the file, so only workers see it.
        return _Call(_mapped_array, (file, layout, own_mode))
    # Only a real training's writes reach the file.
    writes_file = own_mode in {"r+", "w+"} and summaries.is_for_real()
    mapped: Any = np.memmap(file, mode="r+" if writes_file else "c")
    _own_modes[id(mapped)] = own_mode
    weakref.finalize(mapped, _own_modes.pop, id(mapped))
    shape, dtype, offset, strides = layout
    array = np.ndarray(shape, dtype, mapped, offset, strides).view(np.memmap)
    vars(array).update(vars(mapped))  # so that it has the `flush` of a memmap
    return array


@dataclass
class _Call:
    """Stands for what this process cannot restore, and is pickled as the call that restores it."""

    function: Callable[..., Any]
    arguments: tuple[Any, ...]

    def __reduce__(self) -> Any:
        return self.function, self.arguments
