"""The first part of the training and the validation data, in memory."""

import itertools
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import tensorflow as tf

from workbench.capture.generators import GeneratorCall
from workbench.capture.loops.batches import Batches, rows_in
from workbench.capture.stages import Stage, linked, without
from workbench.worker.feed import as_dataset, for_fit, is_arrays

_KEPT_BYTES, _READ_ROWS = 200_000_000, 512


@dataclass
class DataSample:
    batches: list[Any] = field(default_factory=list)  # those that are kept
    # Of every batch that was read, each with its arrays.
    labels: list[list[Any]] = field(default_factory=list)
    digests: list[int] = field(default_factory=list)  # of the inputs of every row that was read
    is_whole: bool = False  # all was read

    @property
    def rows(self) -> int:
        return sum(map(rows_in, self.batches))


@dataclass(frozen=True)
class Sample:
    """What a trial trains on, and what it is judged on."""

    training: list[Any]
    held_out: list[Any]

    def mapped(self, change: Callable[[Any], Any]) -> "Sample":
        return replace(
            self,
            training=list(map(change, self.training)),
            held_out=list(map(change, self.held_out)),
        )


def sample_of(training: DataSample, validation: DataSample | None) -> Sample:
    if validation and validation.batches:
        return Sample(training.batches, validation.batches)
    return Sample(
        [each for at, each in enumerate(training.batches) if at % 5 != 4], training.batches[4::5]
    )


def inputs_of(batch: Any) -> Any:
    return batch[0] if type(batch) is tuple else batch


def labels_of(batch: Any) -> Any:
    return batch[1] if type(batch) is tuple and len(batch) > 1 else None


def with_inputs(batch: Any, inputs: Any) -> Any:
    return (inputs, *batch[1:]) if type(batch) is tuple else inputs


def read(arguments: dict[str, Any], seconds: float, most_rows: int) -> DataSample:
    """One pass, or what `seconds` allow from its first batch on. Of that, `most_rows` are kept."""
    x, size = arguments["x"], arguments.get("batch_size") or 32
    given = {name: value for name, value in arguments.items() if name != "steps"}
    if is_arrays(x):
        given |= {"batch_size": size * max(1, _READ_ROWS // size), "shuffle": True}
    part, kept, held, deadline = DataSample(), 0, 0, None
    batches: Iterator[Any] = iter(
        as_dataset(for_fit(given, one_pass(x) if isinstance(x, Stage) else None))
    )
    if isinstance(x, GeneratorCall) and not isinstance(x, Batches):  # ours repeats it
        batches = itertools.islice(batches, arguments.get("steps") or 1000)
    for batch in batches:
        deadline = deadline or time.monotonic() + seconds
        part.labels.append(
            [
                each.numpy()
                for each in tf.nest.flatten(labels_of(batch))
                if isinstance(each, tf.Tensor)
            ]
        )
        part.digests += digests(inputs_of(batch))
        if kept < most_rows and held < _KEPT_BYTES:
            part.batches += cut(batch, size) if is_arrays(x) else [batch]
            tensors = (
                each for each in tf.nest.flatten(batch, expand_composites=True) if each is not None
            )
            kept, held = (
                kept + rows_in(batch),
                held + sum(each.shape.num_elements() * each.dtype.size for each in tensors),
            )
        if time.monotonic() > deadline:
            return part
    return replace(part, is_whole=not isinstance(x, GeneratorCall) or isinstance(x, Batches))


def one_pass(pipeline: Stage) -> Stage:
    """Its shuffles stay, since they decide what a batch and a split hold."""
    chain = without(pipeline, "cache").chain()
    return linked(
        [
            each
            for at, each in enumerate(chain)
            if not (each.kind == "repeat" and _is_uncut(chain[at:]))
        ]
    )


def _is_uncut(stages: list[Stage]) -> bool:
    return not any(stage.kind in {"take", "skip"} for stage in stages)


def cut(batch: Any, size: int) -> list[Any]:
    def rows_from(start: int) -> Any:
        return tf.nest.map_structure(
            lambda each: None if each is None else each[start : start + size], batch
        )

    return list(map(rows_from, range(0, rows_in(batch), size)))


def digests(inputs: Any) -> list[int]:
    """One for each row. Empty if an input is ragged or sparse."""
    parts = [each for each in tf.nest.flatten(inputs) if each is not None]
    if not all(isinstance(each, tf.Tensor) and each.shape.rank for each in parts):
        return []
    arrays = [each.numpy().reshape(each.shape[0], -1) for each in parts if each.shape[0]]
    columns = [
        map(tuple if array.dtype == object else np.ndarray.tobytes, array) for array in arrays
    ]
    return list(map(hash, zip(*columns, strict=False)))
