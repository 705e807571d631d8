"""Compare a knob's values: those that were given, or a batch size that doubles while it pays."""

import dataclasses
import functools
import itertools
from collections.abc import Mapping
from typing import Any

from workbench.config import Config, changed
from workbench.config.knobs import KNOBS
from workbench.errors import BadValueError
from workbench.measure.arguments import TIMEOUT, Size, as_values
from workbench.measure.options import Task, WorkloadInfo
from workbench.questions.compare.curves import curves_of, is_number
from workbench.questions.compare.record import Comparison
from workbench.questions.compare.run import compare, compare_task
from workbench.results.trial import batch_cap

_LEVEL_POINTS = 2  # beyond the knee; one alone could be noise
_MOST_POINTS = 14


def sweep_task(
    workload: WorkloadInfo,
    knobs: Mapping[str, Any],
    effort: float = 1,
    max_memory: Size = None,
    timeout: float = TIMEOUT,
    join_timeout: float | None = None,
) -> Task[Comparison]:
    """Compare every combination. Each knob has a list of values, or a single one."""
    values = {name: as_values(given) for name, given in knobs.items()}
    if not values or not all(values.values()):
        raise BadValueError(
            "sweep needs at least one value for each knob, as in sweep(batch_size=[32, 128])."
        )
    configs = [
        Config(**dict(zip(values, row, strict=True))) for row in itertools.product(*values.values())
    ]
    task = compare_task(workload, configs, effort, max_memory, timeout, join_timeout)
    swept = [name for name, each in values.items() if len(each) > 1]
    return Task(dataclasses.replace(task.options, swept=swept, may_stop_early=False), compare)


def curve_task(workload: WorkloadInfo, knob: str, rest: Config) -> Task[Comparison]:
    """Sweep one knob over values of our own choice, on top of the other knobs in `rest`."""
    others = changed(rest, **{knob: None}).to_dict()
    own = getattr(workload.written, knob)
    if knob == "batch_size":
        middle = own or 32
        values = list(dict.fromkeys([max(1, middle // 2), middle, 2 * middle, 4 * middle]))
    else:
        values = list(filter(is_number, KNOBS[knob].choices))
    values = [value for value in values if others or value != own]  # the baseline is that point
    task = sweep_task(workload, {name: [value] for name, value in others.items()} | {knob: values})
    if knob == "batch_size":
        return Task(task.options, functools.partial(compare, extend=next_batch))
    return task


def next_batch(so_far: Comparison) -> Config | None:
    """Double the size, until the speed levels off, or a size did not run or held all the data."""
    (curve,) = curves_of(so_far)
    largest = max(curve.points)
    knee = curve.knee
    if knee is None or largest not in curve.speedups or len(curve.points) >= _MOST_POINTS:
        return None
    if any(map(batch_cap, so_far.trials)):
        return None
    is_level = sum(size > knee for size in curve.speedups) >= _LEVEL_POINTS
    return None if is_level else changed(curve.rest, batch_size=2 * largest)
