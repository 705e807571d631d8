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
_file_folder: list[Path] = []


def keep_files_in(folder: Path) -> None:
    """Choose where caches and snapshots go. They never go to the user's own files."""
    _file_folder[:] = [folder]


def file_folder() -> Path | None:
    return next(iter(_file_folder), None)


def build(stage: Stage) -> Any:
    """The dataset. Each stage is built once, since building traces its functions."""
    if stage not in _built:
        arguments = map_stages(stage.arguments, build)
        if arguments.get(path := _WRITES_TO.get(stage.kind, "")):
            arguments[path] = str(Path(tempfile.mkdtemp(dir=file_folder())) / stage.kind)
        _built[stage] = (
            _shared_slices(**arguments) if is_large_slices(stage) else stage.make(**arguments)
        )
    return _built[stage]


def is_large_slices(stage: Stage) -> bool:
    if stage.kind != "slices":
        return False
    parts = [
        part for part in tf.nest.flatten(stage.arguments["tensors"]) if isinstance(part, tf.Tensor)
    ]
    return bool(sum(part.shape.num_elements() * part.dtype.size for part in parts) > LARGE_SLICES)


def _shared_slices(tensors: Any) -> Any:
    # tf.data copies every tensor of a pipeline when it optimises it. It cannot see one within a
    # variable.
    parts = tf.nest.flatten(tensors)
    with tf.device("CPU"):
        held = [
            tf.Variable(part, trainable=False) if isinstance(part, tf.Tensor) else part
            for part in parts
        ]

    def slices(_: Any) -> Any:
        values = [part.value() if isinstance(part, tf.Variable) else part for part in held]
        return tf.data.Dataset.from_tensor_slices(tf.nest.pack_sequence_as(tensors, values))

    rows = next(part.shape[0] for part in parts if isinstance(part, tf.Tensor))
    return (
        tf.data.Dataset.range(1)
        .flat_map(slices)
        .apply(tf.data.experimental.assert_cardinality(rows))
    )


def _call(input_dataset: Any, method: str, **arguments: Any) -> Any:
    return getattr(input_dataset, method)(**arguments)


def then(upstream: Stage, method: str, **arguments: Any) -> Stage:
    """The stage `upstream.method(**arguments)`."""
    kind = method.removeprefix("with_")
    return Stage(kind, _call, {"input_dataset": upstream, "method": method, **arguments})


def source(dataset: Any, kind: str) -> Stage:
    """A stage that stands for a dataset which is built already."""
    return Stage(kind, lambda: dataset, {})


def to_stage(dataset: Any, choose: Callable[[Any, Any], Any] = function_for) -> Stage:
    """The reverse of `build`. The dataset is neither iterated nor changed.

    `choose` gets the trace of each function and the function, and returns what the stage is to
    call.
    """

    def as_stages(value: Any) -> Any:
        return (
            to_stage(value, choose)
            if isinstance(value, tf.data.Dataset)
            else map_items(value, as_stages)
        )

    call = take_apart(dataset)
    functions = {key: choose(trace, call.arguments[key]) for key, trace in call.traces.items()}
    arguments = as_stages(call.arguments) | functions
    return Stage(call.kind, call.make, arguments, call.operations, made_at.get(call.dataset))


def without_optimizations(pipeline: Stage, *names: str) -> Stage:
    options = tf.data.Options()
    for name in names:
        setattr(options.experimental_optimization, name, False)
    return then(pipeline, "with_options", options=options)
