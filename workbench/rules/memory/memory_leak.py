"""Memory that grows steadily. The pipeline, the model and each callback run alone to show where."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import keras

from workbench.capture.building import build
from workbench.capture.origins import definition, place
from workbench.capture.stages import without
from workbench.protocol.rules import Hypothesis, Where, hypothesis, in_brackets
from workbench.questions.debug.worker.growth import Growth, allocating_line
from workbench.questions.debug.worker.leaks import KeepGoing, MemoryWatch
from workbench.questions.diagnose.record import MemoryTrend
from workbench.results.finding_kinds import FindingKind
from workbench.worker.feed import as_dataset, data_source, for_fit
from workbench.worker.pipeline.samples import without_waits
from workbench.worker.timing.parts import held_arguments

MEMORY_LEAK = FindingKind("memory_leak", "a memory leak", quiz_answer="a leak")

_PART_SECONDS = 1.5
_REPEATED_BATCHES = 4
_LEAST_PER_EPOCH = 1_000_000  # bytes
_LIST_OF_LOSSES = 2_000  # bytes a step that a loop may keep: most keep a few numbers of each

Runner = Callable[[KeepGoing], None]  # runs one part of the training


@MemoryWatch.rule(order=10)
def memory_leak(watch: MemoryWatch) -> Iterator[Hypothesis]:
    trend = watch.trend
    harmless = 0 if watch.setup.workload.capabilities.has_fit else _LIST_OF_LOSSES
    leak = None
    if trend and trend.grows and trend.per_step > harmless:
        leak = _in_steps(watch, trend)
    leak = leak or _at_epoch_ends(watch)
    if leak:
        yield leak


def _in_steps(watch: MemoryWatch, trend: MemoryTrend) -> Hypothesis | None:
    setup = watch.setup
    model = setup.model
    least = trend.per_step / 4
    pipeline = setup.pipeline and without(without_waits(setup.pipeline), "shuffle")
    # On the same few batches a cache of the user's own stops growing, but a leak does not.
    batches = as_dataset(for_fit(setup.arguments, pipeline) | {"shuffle": False})
    run = partial(_read, batches.take(_REPEATED_BATCHES).repeat())
    if _grows(watch, run, least):
        line = allocating_line(run)
        if pipeline:
            stages = list(pipeline.walk())
            in_python = [each for each in stages if each.calls_python or each.kind == "generator"]
            *others, stage = in_python or stages
            for other in others:
                if _grows(watch, partial(_read, build(other).take(128).repeat()), 0):
                    stage = other
                    break
            return _leak(
                trend, stage.label, f"the pipeline, in the {stage.name}", line, stage.location
            )
        name, kind, where = data_source(setup.arguments["x"], setup.workload.origins)
        return _leak(trend, name, f"the pipeline, in the {kind} `{name}`", line, where)

    held = for_fit(held_arguments(setup))
    run = partial(watch.train, held, [])
    if _grows(watch, run, least):
        where = definition(type(model).train_step)
        return _leak(trend, model.name, "the model's step", allocating_line(run), where)

    for callback in watch.callbacks:
        run = partial(watch.train, held | watch.validation, [callback])
        if _grows(watch, run, least):
            return _callback_leak(trend, callback, allocating_line(run), "step")
    if watch.callbacks:
        return None

    if watch.first.epochs >= 3:  # by then, any cache was full
        line = allocating_line(partial(watch.train, setup.quick_arguments(), []))
        part = "training, though neither the pipeline nor the model alone"
        return _leak(trend, model.name, part, line, None)
    watch.notes.append(
        "Memory grows as new data is read, but not when the same data comes again: a cache fills."
    )
    return None


def _at_epoch_ends(watch: MemoryWatch) -> Hypothesis | None:
    """Run each callback in epochs of two steps."""
    for callback in watch.callbacks:
        two_batches = for_fit(held_arguments(watch.setup))["x"].take(2)
        arguments = {"x": two_batches, "shuffle": False, **watch.validation}
        run = partial(watch.train, arguments, [callback], by_epoch=True)
        growth = Growth(_PART_SECONDS, 2 * _PART_SECONDS, watch.room // 4)
        run(growth.keep_going)
        trend = growth.trend()
        if trend and trend.grows and trend.per_step > _LEAST_PER_EPOCH:
            trend = replace(trend, seconds_left=None)  # real epochs take longer
            return _callback_leak(trend, callback, allocating_line(run), "epoch")
    return None


def _grows(watch: MemoryWatch, run: Runner, least: float) -> bool:
    """Return whether this part leaks more than `least` bytes in each step."""
    growth = Growth(_PART_SECONDS, _PART_SECONDS, watch.room // 8)
    run(growth.keep_going)
    trend = growth.trend()
    return trend is not None and trend.grows and trend.per_step > least


def _read(dataset: Any, keep_going: KeepGoing) -> None:
    for _ in dataset:
        if not keep_going(1):
            return


def _callback_leak(trend: MemoryTrend, callback: Any, line: Where, unit: str) -> Hypothesis:
    name = type(callback).__name__
    hooks = [
        getattr(callback, each) for each in dir(keras.callbacks.Callback) if each.startswith("on_")
    ]
    where = next(filter(None, map(definition, hooks)), None)
    return _leak(trend, name, f"the callback `{name}`", line, where, unit)


def _leak(
    trend: MemoryTrend, name: str, part: str, line: Where, where: Where, unit: str = "step"
) -> Hypothesis:
    """`line` allocates what is kept, if that is known. `where` defines the part."""
    low, high = trend.interval
    kept = f": what {place(*line)} allocates is kept" if line else in_brackets(where)
    message = (
        f"Memory grows by {_size(trend.per_step)} each {unit} ({_size(max(0, low))} to"
        f" {_size(high)}) in {part}{kept}."
    )
    if trend.seconds_left is not None:
        minutes = trend.seconds_left / 60
        digits = 1 if minutes < 10 else 0
        message += f" At this pace memory runs out in {minutes:,.{digits}f} minutes."
    message += " Keep a summary in the place of the values, or bound what holds them."
    return hypothesis(MEMORY_LEAK, name, line or where, message)


def _size(count: float) -> str:
    kibibytes = count / 1024
    if kibibytes >= 1024:
        return f"{kibibytes / 1024:,.1f} MiB"
    return f"{kibibytes:,.0f} KiB" if kibibytes >= 8 else f"{kibibytes:,.1f} KiB"
