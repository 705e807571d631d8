"""The validation at an epoch's end."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from workbench.capture.describe import training_rows
from workbench.capture.generators import GeneratorCall
from workbench.capture.live import restore_schedule, restore_validation
from workbench.capture.stages import Stage
from workbench.capture.workload import Workload
from workbench.compat import keras_private
from workbench.compat.interfaces import ModelLike
from workbench.worker.feed import batch_size_of, for_fit, is_arrays
from workbench.worker.pipeline import samples, spread
from workbench.worker.pipeline.seeding import seeded

Arguments = dict[str, Any]
_ARRAYS = ("x", "y", "sample_weight")
_SPREAD_BATCHES = 4


class Validation:
    def __init__(self, arguments: dict[str, Any], schedule: dict[str, Any], seed: int) -> None:
        x = arguments["x"]
        self._generator = x if isinstance(x, GeneratorCall) else None
        made = for_fit(arguments, seeded(x, seed) if isinstance(x, Stage) else None)
        self._arguments: Arguments = {
            name: made[name] for name in (*_ARRAYS, "batch_size") if name in made
        }
        self._steps, self._frequency = arguments.get("steps"), schedule.get("validation_freq", 1)

    def logs(self, model: ModelLike, epoch: int, callbacks: Any) -> dict[str, Any]:
        if not is_due(epoch, self._frequency):
            return {}
        arguments: dict[str, Any] = (
            {"x": self._generator.start()} if self._generator else self._arguments
        )
        with plain_steps(model):
            logs = model.evaluate(
                **arguments, steps=self._steps, callbacks=callbacks, verbose=0, return_dict=True
            )
        return {f"val_{name}": value for name, value in logs.items()}


def is_due(epoch: int, frequency: Any) -> bool:
    """Whether Keras validates after this epoch, which counts from 0."""
    return not (epoch + 1) % frequency if isinstance(frequency, int) else epoch + 1 in frequency


def validation_of(workload: Workload, training: Arguments) -> Arguments | None:
    """The user's validation data, or their validation_split. `training` is without any knob."""
    validation, schedule = restore_validation(workload), restore_schedule(workload)
    if not validation and training.get("validation_split"):
        rows = np.arange(training_rows(training), training_rows({"x": training["x"]}))
        size = schedule.get("validation_batch_size") or training.get("batch_size", 32)
        validation = chosen_rows(training, rows) | {"batch_size": size}
    return validation and validation | {"steps": schedule.get("validation_steps")}


def chosen_rows(arguments: Arguments, rows: Any) -> Arguments:
    def chosen(array: Any) -> Any:
        if tf.is_tensor(array):
            return tf.gather(array, rows)
        return None if array is None else getattr(array, "iloc", array)[rows]

    return {
        name: keras.tree.map_structure(chosen, arguments[name])
        for name in _ARRAYS
        if name in arguments
    }


def spread_rows(arguments: Arguments, count: int = 0) -> Arguments:
    """Return the arguments with examples from all over the data: a few batches, or `count` if that is more."""
    x = arguments["x"]
    count = max(count, _SPREAD_BATCHES * (batch_size_of(arguments) or 32))
    if isinstance(x, Stage):
        return arguments | {"x": spread.across(x, count)}
    if not is_arrays(x):
        return arguments
    return (
        arguments
        | chosen_rows(arguments, spread.positions(training_rows(arguments), count))
        | {"shuffle": False}
    )


def in_memory(arguments: Arguments, examples: int) -> tuple[Any, int]:
    """Cached batches, alike in every worker, with at least `examples` rows if the data has them; and their rows."""
    keras.utils.set_random_seed(0)
    x = arguments["x"]
    quick = samples.without_waits(x) if isinstance(x, Stage) else None
    # Arrays may be sorted by class, so a part of them is drawn at random.
    drawn = is_arrays(x)
    batches = keras_private.batches(for_fit({**arguments, "shuffle": drawn}, quick))
    held = batches.take(math.ceil(examples / max(1, _rows_in(next(iter(batches)))))).cache()
    return held, sum(map(_rows_in, held))


def _rows_in(batch: Any) -> int:
    return int(
        next(part for part in tf.nest.flatten(batch) if getattr(part, "shape", None)).shape[0]
    )


@contextlib.contextmanager
def plain_steps(model: ModelLike) -> Iterator[None]:
    """For evaluation, which need not be compiled, and which Keras cannot fuse under several replicas."""
    own = model.jit_compile, model.steps_per_execution
    model.jit_compile, model.steps_per_execution = False, 1
    try:
        yield
    finally:
        model.jit_compile, model.steps_per_execution = own
