"""The knobs that act on the data, for each kind of data."""

import math
import os
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from workbench.capture.building import build, is_large_slices
from workbench.capture.describe import data_obstacles, data_settings, training_rows
from workbench.capture.generators import GeneratorCall
from workbench.capture.origins import Origins, definition, line_of
from workbench.capture.pickling import as_tensor
from workbench.capture.stages import Stage
from workbench.config import Config
from workbench.errors import WorkloadError
from workbench.protocol.messages import Readback
from workbench.worker.knobs.batch_size import rewrite

EMPTY = "The training data yielded no batch. Check its source and its filters, and whether drop_remainder drops all."


def apply_data_knobs(arguments: dict[str, Any], config: Config, readback: Readback) -> dict[str, Any]:
    """The arguments of `fit` under `config`."""
    x, before = arguments["x"], data_settings(arguments)
    knobs = config.to_dict()
    for name, reason in data_obstacles(x).items():
        value = knobs.pop(name, None)
        if value is not None and value != getattr(Config(**{"cache": False, **before}), name):
            readback.ignored[name] = reason
    config = Config(**knobs)

    arguments = dict(arguments)
    if isinstance(x, Stage):
        arguments["x"] = rewrite(x, config, readback)
        if any(map(is_large_slices, x.walk())):
            readback.notes.append(
                "Workers share the large arrays. The further copy that from_tensor_slices makes of them "
                "is in neither the time nor the memory."
            )
    elif isinstance(x, keras.utils.PyDataset):
        _set_py_dataset(x, config, readback)
    elif not isinstance(x, GeneratorCall):
        arguments["batch_size"] = config.batch_size or before["batch_size"]
        _split_off_validation(arguments)
        for name in {"x", "y"} & arguments.keys():
            arguments[name] = keras.tree.map_structure(_shared, arguments[name])

    # It only cuts one stream of batches into epochs: Keras keeps the iterator from one to the next.
    arguments.pop("steps_per_epoch", None)
    return arguments


def _shared(array: Any) -> Any:
    return (
        as_tensor(array)
        if isinstance(array, np.ndarray) and array.nbytes > 1e7 and array.dtype.kind in "fiu"
        else array
    )


def _split_off_validation(arguments: dict[str, Any]) -> None:
    """Keras would validate after each epoch; a burst only leaves those rows out."""
    if share := arguments.pop("validation_split", 0):

        def head(array: Any) -> Any:
            rows = None if array is None else math.floor(array.shape[0] * (1 - share))
            return None if array is None else getattr(array, "iloc", array)[:rows]

        for name in {"x", "y", "sample_weight"} & arguments.keys():
            arguments[name] = keras.tree.map_structure(head, arguments[name])


def _set_py_dataset(data: Any, config: Config, readback: Readback) -> None:
    if config.batch_size and config.batch_size != data.batch_size:
        own, batches = data.batch_size, data.num_batches
        data.batch_size = config.batch_size
        if batches and batches > 1 and data.num_batches in {0, batches}:  # it was used up in __init__, or is too large
            data.batch_size = own
            readback.ignored["batch_size"] = "the PyDataset's number of batches does not follow its batch_size"
    if config.parallel_map:
        data.workers = (os.cpu_count() or 1) if config.parallel_map == "auto" else config.parallel_map
        data.use_multiprocessing &= data.workers > 1
    if isinstance(config.prefetch, int):
        if data.workers > 1 and config.prefetch:
            data.max_queue_size = config.prefetch
        else:
            readback.ignored["prefetch"] = "Keras prefetches a PyDataset by itself; a count needs several workers"


def may_wait(x: Any) -> bool:
    """Whether the data can wait on something outside the process: anything but TensorFlow computing on memory."""
    if not isinstance(x, Stage):
        return isinstance(x, keras.utils.PyDataset | GeneratorCall)
    return any(
        stage.kind in {"opaque", "csv", "snapshot", "generator"}
        or bool(stage.arguments.get("filename"))
        or any("Random" not in name and "Variable" not in name and name != "Assert" for name in stage.operations)
        for stage in x.walk()
    )


def for_fit(arguments: dict[str, Any], pipeline: Stage | None = None) -> dict[str, Any]:
    """The arguments as Keras takes them, with `pipeline` in the place of the data if it is given."""
    x = pipeline or arguments["x"]
    if isinstance(x, Stage):
        x = build(x)
    elif isinstance(x, GeneratorCall):
        x = _endless(x)
    return {**arguments, "x": x}


def _endless(call: GeneratorCall) -> Iterator[Any]:
    while True:
        batch = None
        for batch in call.start():
            yield batch
        if batch is None:
            raise WorkloadError(EMPTY)


def steps_in(arguments: dict[str, Any]) -> int | None:
    """The steps of an epoch, where the arguments of `fit` tell."""
    x = arguments["x"]
    if isinstance(x, tf.data.Dataset):
        return max(0, int(x.cardinality())) or None
    if isinstance(x, keras.utils.PyDataset):
        return x.num_batches and int(x.num_batches)
    return math.ceil(training_rows(arguments) / arguments["batch_size"]) if "batch_size" in arguments else None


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
        return x.function.__name__, "generator", definition(x.function)
    if isinstance(x, keras.utils.PyDataset):
        return type(x).__name__, "PyDataset", definition(type(x).__getitem__)
    return "arrays", "arrays", line_of(origins.fit)
