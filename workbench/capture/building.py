"""Convert between a `tf.data.Dataset` and its stages."""

import tempfile
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

import tensorflow as tf

from workbench.capture.rebinding import function_for
from workbench.capture.stages import Stage, made_at, map_items, map_stages
from workbench.compat.datasets import take_apart

# Over this size, `from_tensor_slices` is kept from copying its arrays in each worker.
LARGE_SLICES = 100_000_000
_WRITES_TO = {"cache": "filename", "snapshot": "path"}

_built: weakref.WeakKeyDictionary[Stage, Any] = weakref.WeakKeyDictionary()
_file_folders: list[Path | None] = [None]  # the last one counts


def keep_files_in(folder: Path) -> None:
    """Choose where caches and snapshots go. They never go to the user's own files."""
    _file_folders.append(folder)


def file_folder() -> Path | None:
    return _file_folders[-1]


def new_scratch_folder() -> str:
    return tempfile.mkdtemp(dir=file_folder())


def build(stage: Stage) -> Any:
    """Return the dataset. Each stage is built once, since building traces its functions."""
    if stage not in _built:
        arguments = map_stages(stage.arguments, build)
        path = _WRITES_TO.get(stage.kind)
        if arguments.get(path):
            arguments[path] = f"{new_scratch_folder()}/{stage.kind}"
        make = _shared_slices if is_large_slices(stage) else stage.make
        _built[stage] = make(**arguments)
    return _built[stage]


def is_large_slices(stage: Stage) -> bool:
    if stage.kind != "slices":
        return False
    tensors = _dense_tensors(stage.arguments["tensors"])
    return bool(sum(each.shape.num_elements() * each.dtype.size for each in tensors) > LARGE_SLICES)


def _dense_tensors(structure: Any) -> list[Any]:
    return [part for part in tf.nest.flatten(structure) if isinstance(part, tf.Tensor)]


def _shared_slices(tensors: Any) -> Any:
    """Slice the tensors from variables: tf.data copies every tensor that it sees in a pipeline."""
    dense = _dense_tensors(tensors)
    with tf.device("CPU"):
        variables = {id(part): tf.Variable(part, trainable=False) for part in dense}

    def read(part: Any) -> Any:
        return variables[id(part)].value() if id(part) in variables else part

    def slices(_: Any) -> Any:
        return tf.data.Dataset.from_tensor_slices(tf.nest.map_structure(read, tensors))

    with_length = tf.data.experimental.assert_cardinality(dense[0].shape[0])
    return tf.data.Dataset.range(1).flat_map(slices).apply(with_length)


def _call(input_dataset: Any, method: str, **arguments: Any) -> Any:
    return getattr(input_dataset, method)(**arguments)


def then(upstream: Stage, method: str, **arguments: Any) -> Stage:
    """Return the stage `upstream.method(**arguments)`."""
    kind = method.removeprefix("with_")
    return Stage(kind, _call, {"input_dataset": upstream, "method": method, **arguments})


def source(dataset: Any, kind: str) -> Stage:
    """Return a stage that stands for a dataset which is built already."""
    return Stage(kind, lambda: dataset, {})


def to_stage(dataset: Any, choose: Callable[[Any, Any], Any] = function_for) -> Stage:
    """Do the reverse of `build`. The dataset is neither iterated nor changed.

    `choose` gets the trace of each function and the function, and returns what the stage is to
    call.
    """

    def as_stages(value: Any) -> Any:
        if isinstance(value, tf.data.Dataset):
            return to_stage(value, choose)
        return map_items(value, as_stages)

    call = take_apart(dataset)
    functions = {key: choose(trace, call.arguments[key]) for key, trace in call.traces.items()}
    arguments = as_stages(call.arguments) | functions
    return Stage(call.kind, call.make, arguments, call.operations, made_at.get(call.dataset))


def without_optimizations(pipeline: Stage, *names: str) -> Stage:
    options = tf.data.Options()
    for name in names:
        setattr(options.experimental_optimization, name, False)
    return then(pipeline, "with_options", options=options)
