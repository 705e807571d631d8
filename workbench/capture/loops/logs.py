"""Turn what a loop's cores return into logs such as Keras's `train_step` gives."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from workbench.capture.loops.step import LOSS_NAME, Core

Results = dict[int, Any]  # what each core last returned, by its index


def logs_of(results: Results, cores: Sequence[Core], metrics: Sequence[Any]) -> dict[str, Any]:
    """Return the numbers among the results, by name. If one is the loss, it is called "loss"."""
    named: dict[str, Any] = {}
    for index, result in results.items():
        named |= _by_name(result, cores[index], cores[:index])
    numbers = {name: value for name, value in named.items() if _is_floating(value)}

    losses = list(filter(LOSS_NAME.search, numbers))
    if not losses:  # the step may keep its loss in a metric
        for metric in metrics:
            if type(metric).__name__ == "Mean" and LOSS_NAME.search(metric.name):
                numbers[metric.name] = metric.result()
        losses = list(filter(LOSS_NAME.search, numbers))
    if not losses:  # take the first number that is no accuracy
        losses = [name for name in numbers if "acc" not in name][:1]

    totals = losses
    if len(losses) > 1:
        totals = [name for name in losses if name == "loss" or "total" in name]
    logs = {}
    for name, value in numbers.items():
        is_scalar = len(np.shape(value)) == 0
        if is_scalar or name in losses:  # a loss may have a value for each example
            key = "loss" if totals == [name] else name
            logs[key] = tf.reduce_mean(tf.cast(value, tf.float32))
    return logs


def _by_name(result: Any, core: Core, earlier_cores: Sequence[Core]) -> dict[str, Any]:
    if isinstance(result, Mapping):
        return {str(name): value for name, value in result.items()}
    values = result if isinstance(result, tuple | list) else [result]
    names = getattr(result, "_fields", core.results)  # a named tuple has its own
    if len(names) != len(values):
        names = [f"{core.name}[{index}]" for index in range(len(values))]
    if any(other.results == core.results for other in earlier_cores):
        names = [f"{core.name}: {name}" for name in names]
    return dict(zip(names, values, strict=True))


def _is_floating(value: Any) -> bool:
    if isinstance(value, tf.Tensor):
        return bool(value.dtype.is_floating)
    if isinstance(value, np.ndarray):
        return np.issubdtype(value.dtype, np.floating)
    return isinstance(value, float | np.floating)
