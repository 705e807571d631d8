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
from workbench.compat import keras_private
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
    """The batch size that the arguments of `fit` declare, if they declare one."""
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
    return int(
        arguments.get("batch_size", math.ceil(training_rows(arguments) / steps) if steps else 32)
    )


def rescaled_steps(steps: int, old_batch_size: int, new_batch_size: int) -> int:
    """Return `steps_per_epoch` for another batch size.

    It rounds down, since more steps could outlast the data.
    """
    return max(1, steps * old_batch_size // new_batch_size)


def for_training_alone(arguments: dict[str, Any], readback: Readback) -> dict[str, Any]:
    """A copy of the arguments of `fit`, without validation rows and without `steps_per_epoch`."""
    x, arguments = arguments["x"], dict(arguments)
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
    """Keras would validate after each epoch; a burst only leaves those rows out."""
    if share := arguments.pop("validation_split", 0):

        def head(array: Any) -> Any:
            return (
                None
                if array is None
                else getattr(array, "iloc", array)[: math.floor(array.shape[0] * (1 - share))]
            )

        for name in {"x", "y", "sample_weight"} & arguments.keys():
            arguments[name] = keras.tree.map_structure(head, arguments[name])


def may_wait(x: Any) -> bool:
    """Whether the data can wait on something outside the process: anything but TensorFlow computing on memory."""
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
    """The arguments as Keras takes them, with `pipeline` in the place of the data if it is given."""
    x = pipeline or arguments["x"]
    if isinstance(x, Stage):
        x = build(x)
    elif isinstance(x, GeneratorCall) and not isinstance(x, Batches):
        x = _endless(x)
    return {**arguments, "x": x}


def first_batches(arguments: dict[str, Any]) -> Any:
    """A dataset whose first batch comes at once.

    Its shuffles are copies, since each pass moves a shuffle on.
    """
    quick = without_waits(x) if isinstance(x := arguments["x"], Stage) else None
    copied = quick and quick.rewritten(
        lambda stage: stage.changed() if stage.kind == "shuffle" else stage
    )
    return as_dataset(for_fit(arguments, copied))


def as_dataset(arguments: Mapping[str, Any]) -> Any:
    """The batches that `for_fit`'s arguments give."""
    return (
        x.as_dataset()
        if isinstance(x := arguments["x"], Batches)
        else keras_private.batches(arguments)
    )


def first_batch_rows(arguments: dict[str, Any]) -> int:
    return rows_in(
        next(iter(x if isinstance(x := arguments["x"], Batches) else first_batches(arguments)))
    )


def _endless(call: GeneratorCall) -> Iterator[Any]:
    while True:
        batch = None
        for batch in call.start():
            yield batch
        if batch is None:
            raise WorkloadError(EMPTY)


def steps_in(arguments: dict[str, Any]) -> int | None:
    """The number of steps in an epoch, if it follows from the arguments of `fit`."""
    x = arguments["x"]
    if isinstance(x, tf.data.Dataset):
        return max(0, int(x.cardinality())) or None
    if isinstance(x, keras.utils.PyDataset):
        return x.num_batches and int(x.num_batches)
    return (
        math.ceil(training_rows(arguments) / arguments["batch_size"])
        if "batch_size" in arguments
        else None
    )


def examples_in(arguments: Mapping[str, Any], batch_size: int, seconds: float) -> int | None:
    """The examples in one pass over the data.

    None if it is endless, or not counted within `seconds`.
    """
    x = arguments["x"]
    if isinstance(x, Stage):
        x = without_waits(x)
        batch = next(
            (stage for stage in x.chain() if stage in batch_stages(x) and stage.kind == "batch"),
            None,
        )
        is_plain = batch and all(
            stage.kind in _KEEP_COUNT for stage in x.chain()[len(batch.chain()) :]
        )
        if batch and batch.input and is_plain and not batch.arguments.get("drop_remainder"):
            return length(batch.input, seconds)
        steps = length(x, seconds)
    elif isinstance(x, GeneratorCall):
        deadline = time.perf_counter() + seconds
        steps = sum(
            1 for _ in itertools.takewhile(lambda _: time.perf_counter() < deadline, x.start())
        )
        steps = steps if time.perf_counter() < deadline else None
    elif isinstance(x, keras.utils.PyDataset):
        steps = x.num_batches
    else:
        return training_rows(arguments)
    return steps and int(steps) * batch_size


def rows(batch: Any) -> Any:
    for part in tf.nest.flatten(batch):
        if isinstance(part, tf.RaggedTensor):
            return part.nrows(tf.int64)
        if part is not None and part.shape.rank != 0:
            return tf.cast(tf.shape(part)[0], tf.int64)
    return tf.constant(1, tf.int64)


def data_source(x: Any, origins: Origins) -> tuple[str, str, tuple[str, int] | None]:
    """The name, kind and place of data that is no pipeline."""
    if isinstance(x, GeneratorCall):
        own = getattr(x, "source", x.function)
        return (
            getattr(own, "__name__", type(own).__name__),
            "generator",
            definition(own) or line_of(origins.fit),
        )
    if isinstance(x, keras.utils.PyDataset):
        kind = type(getattr(x, "sequence", x))
        return kind.__name__, "PyDataset", definition(kind.__getitem__)
    return "arrays", "arrays", line_of(origins.fit)
