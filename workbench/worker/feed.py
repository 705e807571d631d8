"""Each kind of training data: what can be known of it, and the form in which Keras takes it."""

import itertools
import math
import time
from collections.abc import Iterator, Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from workbench.capture.building import build, is_large_slices
from workbench.capture.describe import training_rows
from workbench.capture.generators import GeneratorCall
from workbench.capture.loops.batches import Batches, rows_in
from workbench.capture.origins import Origins, definition, line_of
from workbench.capture.pickling import as_tensor
from workbench.capture.stages import ONE_TO_ONE, Stage, batch_stages
from workbench.compat import image_flows, keras_private
from workbench.errors import WorkloadError
from workbench.protocol.messages import Readback
from workbench.worker.pipeline.samples import length, without_waits

EMPTY = (
    "The training data yielded no batch. Check its source and its filters, and whether"
    " drop_remainder drops all."
)
_KEEP_COUNT = ONE_TO_ONE | {"shuffle"}


def is_arrays(x: Any) -> bool:
    return not isinstance(x, Stage | keras.utils.PyDataset | GeneratorCall)


def batch_size_of(arguments: Mapping[str, Any]) -> int | None:
    """Return the batch size that the arguments of `fit` declare, if they declare one."""
    x = arguments["x"]
    if isinstance(x, Stage):
        sizes = {stage.arguments["batch_size"] for stage in batch_stages(x)}
        return sizes.pop() if len(sizes) == 1 else None
    if isinstance(x, keras.utils.PyDataset):
        size = getattr(x, "batch_size", None)
        return size if isinstance(size, int) and size > 0 else None
    if isinstance(x, GeneratorCall):
        return None
    steps = arguments.get("steps_per_epoch")
    default = math.ceil(training_rows(arguments) / steps) if steps else 32
    return int(arguments.get("batch_size", default))


def rescaled_steps(steps: int, old_batch_size: int, new_batch_size: int) -> int:
    """Return `steps_per_epoch` for another batch size.

    It rounds down, since more steps could outlast the data.
    """
    return max(1, steps * old_batch_size // new_batch_size)


def for_training_alone(arguments: dict[str, Any], readback: Readback) -> dict[str, Any]:
    """Copy the arguments of `fit`, without validation rows and without `steps_per_epoch`."""
    arguments = dict(arguments)
    x = arguments["x"]
    if isinstance(x, Stage) and any(map(is_large_slices, x.walk())):
        readback.notes.append(
            "Workers share the large arrays. The further copy that from_tensor_slices makes of them"
            " is in neither the time nor the memory."
        )
    if is_arrays(x):
        arguments["batch_size"] = batch_size_of(arguments)
        _split_off_validation(arguments)
        for name in {"x", "y"} & arguments.keys():
            arguments[name] = keras.tree.map_structure(_shared, arguments[name])
    # steps_per_epoch only cuts one stream of batches into epochs: Keras keeps the iterator from one
    # to the next.
    arguments.pop("steps_per_epoch", None)
    return arguments


def _shared(array: Any) -> Any:
    is_large = isinstance(array, np.ndarray) and array.nbytes > 1e7 and array.dtype.kind in "fiu"
    return as_tensor(array) if is_large else array


def _split_off_validation(arguments: dict[str, Any]) -> None:
    """Leave out the rows of `validation_split`, on which Keras would validate after each epoch."""
    share = arguments.pop("validation_split", 0)

    def head(array: Any) -> Any:
        if array is None:
            return None
        return getattr(array, "iloc", array)[: math.floor(array.shape[0] * (1 - share))]

    if share:
        for name in {"x", "y", "sample_weight"} & arguments.keys():
            arguments[name] = keras.tree.map_structure(head, arguments[name])


def may_wait(x: Any) -> bool:
    """Tell whether the data can wait on something outside the process.

    Anything can, except TensorFlow's own computing on memory.
    """
    if not isinstance(x, Stage):
        return isinstance(x, keras.utils.PyDataset | GeneratorCall)
    return any(
        stage.kind in {"opaque", "csv", "snapshot", "generator"}
        or bool(stage.arguments.get("filename"))
        or any(
            "Random" not in name and "Variable" not in name and name != "Assert"
            for name in stage.operations
        )
        for stage in x.walk()
    )


def for_fit(arguments: dict[str, Any], pipeline: Stage | None = None) -> dict[str, Any]:
    """Return the arguments as Keras takes them. A `pipeline` takes the place of the data."""
    x = pipeline or arguments["x"]
    if isinstance(x, Stage):
        x = build(x)
    elif isinstance(x, GeneratorCall) and not isinstance(x, Batches):
        x = _endless(x)
    return {**arguments, "x": x}


def for_one_pass(arguments: dict[str, Any], pipeline: Stage | None = None) -> dict[str, Any]:
    """Return `for_fit`'s arguments, but with a generator that comes to its end."""
    if isinstance(arguments["x"], GeneratorCall):
        return arguments | {"x": arguments["x"].start()}
    return for_fit(arguments, pipeline)


def first_batches(arguments: dict[str, Any]) -> Any:
    """Return a dataset whose first batch comes at once.

    Its shuffles are copies, since each pass moves a shuffle on.
    """
    quick = None
    if isinstance(arguments["x"], Stage):
        quick = without_waits(arguments["x"]).rewritten(
            lambda stage: stage.changed() if stage.kind == "shuffle" else stage
        )
    return as_dataset(for_fit(arguments, quick))


def as_dataset(arguments: Mapping[str, Any]) -> Any:
    """Return the batches that `for_fit`'s arguments give."""
    x = arguments["x"]
    return x.as_dataset() if isinstance(x, Batches) else keras_private.batches(arguments)


def first_batch_rows(arguments: dict[str, Any]) -> int:
    x = arguments["x"]
    batches = x if isinstance(x, Batches) else first_batches(arguments)
    return rows_in(next(iter(batches)))


def _endless(call: GeneratorCall) -> Iterator[Any]:
    while True:
        batch = None
        for batch in call.start():
            yield batch
        if batch is None:
            raise WorkloadError(EMPTY)


def steps_in(arguments: dict[str, Any]) -> int | None:
    """Return the number of steps in an epoch, if it follows from the arguments of `fit`."""
    x = arguments["x"]
    if isinstance(x, tf.data.Dataset):
        return max(0, int(x.cardinality())) or None
    if isinstance(x, keras.utils.PyDataset):
        return int(x.num_batches) if x.num_batches else None
    size: int | None = arguments.get("batch_size")
    return math.ceil(training_rows(arguments) / size) if size else None


def examples_in(arguments: Mapping[str, Any], batch_size: int, seconds: float) -> int | None:
    """Count the examples in one pass over the data.

    Returns None if it is endless, or cannot be counted within `seconds`.
    """
    x = arguments["x"]
    if isinstance(x, Stage):
        x = without_waits(x)
        if unbatched := _unbatched(x):
            return length(unbatched, seconds)
        steps = length(x, seconds)
    elif isinstance(x, GeneratorCall):
        deadline = time.perf_counter() + seconds
        in_time = itertools.takewhile(lambda _: time.perf_counter() < deadline, x.start())
        steps = sum(1 for _ in in_time)
        if time.perf_counter() >= deadline:
            return None
    elif isinstance(x, keras.utils.PyDataset):
        steps = x.num_batches
    else:
        return training_rows(arguments)
    return None if steps is None else int(steps) * batch_size


def _unbatched(pipeline: Stage) -> Stage | None:
    """Return the input of the pipeline's `batch`, if all of its elements reach the model."""
    for stage in reversed(pipeline.chain()):
        if stage.kind not in _KEEP_COUNT:
            is_whole = stage.kind == "batch" and not stage.arguments.get("drop_remainder")
            return stage.input if is_whole and stage in batch_stages(pipeline) else None
    return None


def rows(batch: Any) -> Any:
    for part in tf.nest.flatten(batch):
        if isinstance(part, tf.RaggedTensor):
            return part.nrows(tf.int64)
        if part is not None and part.shape.rank != 0:
            return tf.cast(tf.shape(part)[0], tf.int64)
    return tf.constant(1, tf.int64)


def data_source(x: Any, origins: Origins) -> tuple[str, str, tuple[str, int] | None]:
    """Return the name, kind and place of data that is no pipeline."""
    if isinstance(x, GeneratorCall):
        own = getattr(x, "source", x.function)
        return (
            getattr(own, "__name__", type(own).__name__),
            "generator",
            definition(own) or line_of(origins.fit),
        )
    if method := image_flows.method_of(image_flows.flow_of(x)):
        return method, "PyDataset", line_of(origins.fit)
    if isinstance(x, keras.utils.PyDataset):
        kind = type(getattr(x, "sequence", x))
        return kind.__name__, "PyDataset", definition(kind.__getitem__)
    return "arrays", "arrays", line_of(origins.fit)
