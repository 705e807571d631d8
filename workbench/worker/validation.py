"""The validation at an epoch's end."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from workbench.capture.building import build
from workbench.capture.describe import training_rows
from workbench.capture.live import restore_schedule, restore_validation
from workbench.capture.loops.batches import rows_in
from workbench.capture.stages import Stage
from workbench.capture.workload import Workload
from workbench.compat import keras_private
from workbench.compat.interfaces import ModelLike
from workbench.worker.feed import batch_size_of, for_fit, for_one_pass, is_arrays
from workbench.worker.pipeline import samples, spread
from workbench.worker.pipeline.seeding import seeded

Arguments = dict[str, Any]
_ARRAYS = ("x", "y", "sample_weight")
_SPREAD_BATCHES = 4


class Validation:
    def __init__(self, arguments: dict[str, Any], schedule: dict[str, Any], seed: int) -> None:
        self._arguments = {
            name: arguments[name] for name in (*_ARRAYS, "batch_size") if name in arguments
        }
        if isinstance(arguments["x"], Stage):  # it is built once, so that its caches stay full
            self._arguments["x"] = build(seeded(arguments["x"], seed))
        self._steps = arguments.get("steps")
        self._frequency = schedule.get("validation_freq", 1)

    def logs(self, model: ModelLike, epoch: int, callbacks: Any) -> dict[str, Any]:
        if not is_due(epoch, self._frequency):
            return {}
        with plain_steps(model):
            logs = model.evaluate(
                **for_one_pass(self._arguments),
                steps=self._steps,
                callbacks=callbacks,
                verbose=0,
                return_dict=True,
            )
        return {f"val_{name}": value for name, value in logs.items()}


def is_due(epoch: int, frequency: Any) -> bool:
    """Tell whether Keras validates after this epoch, which counts from 0."""
    if isinstance(frequency, int):
        return (epoch + 1) % frequency == 0
    return epoch + 1 in frequency


def validation_of(workload: Workload, training: Arguments) -> Arguments | None:
    """Return the user's validation data or validation_split. `training` is without any knob."""
    validation = restore_validation(workload)
    schedule = restore_schedule(workload)
    if not validation and training.get("validation_split"):
        rows = np.arange(training_rows(training), training_rows({"x": training["x"]}))
        size = schedule.get("validation_batch_size") or training.get("batch_size", 32)
        validation = chosen_rows(training, rows) | {"batch_size": size}
    if not validation:
        return None
    return validation | {"steps": schedule.get("validation_steps")}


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
    """Return the arguments with a few batches from all over the data, or `count` rows if more."""
    x = arguments["x"]
    count = max(count, _SPREAD_BATCHES * (batch_size_of(arguments) or 32))
    if isinstance(x, Stage):
        return arguments | {"x": spread.across(x, count)}
    if not is_arrays(x):
        return arguments
    rows = spread.positions(training_rows(arguments), count)
    return arguments | chosen_rows(arguments, rows) | {"shuffle": False}


def in_memory(arguments: Arguments, examples: int) -> tuple[Any, int]:
    """Return cached batches that are alike in every worker, and the number of their rows.

    They have at least so many `examples`, if the data does.
    """
    keras.utils.set_random_seed(0)
    x = arguments["x"]
    quick = samples.without_waits(x) if isinstance(x, Stage) else None
    # Arrays may be sorted by class, so a part of them is drawn at random.
    batches = keras_private.batches(for_fit(arguments | {"shuffle": is_arrays(x)}, quick))
    batch_size = max(1, rows_in(next(iter(batches))))
    held = batches.take(math.ceil(examples / batch_size)).cache()
    return held, sum(map(rows_in, held))


@contextlib.contextmanager
def plain_steps(model: ModelLike) -> Iterator[None]:
    """Turn off XLA, which evaluation need not use, and fusing, which fails on several replicas."""
    own = model.jit_compile, model.steps_per_execution
    model.jit_compile = False
    model.steps_per_execution = 1
    try:
        yield
    finally:
        model.jit_compile, model.steps_per_execution = own
