"""Look for a leak in real training, and then for the part that leaks."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras

from workbench.capture.arguments import own_callbacks
from workbench.capture.building import build
from workbench.capture.live import restore_callbacks, restore_validation
from workbench.capture.origins import definition, place
from workbench.capture.stages import Stage, without
from workbench.capture.watching import users_stack
from workbench.compat import keras_private
from workbench.protocol.job import Job
from workbench.questions.debug.calls import FindLeaks, LeakReport
from workbench.questions.debug.record import MemoryTrend
from workbench.questions.debug.worker.findings import Where, in_brackets, new_finding
from workbench.questions.debug.worker.growth import Growth, tracing_allocations
from workbench.results.finding import Finding
from workbench.worker.feed import as_dataset, data_source, for_fit
from workbench.worker.loop import Controller
from workbench.worker.pipeline.samples import without_waits
from workbench.worker.retracing import TraceCounter
from workbench.worker.setup import Setup
from workbench.worker.timing import turns
from workbench.worker.timing.parts import held_arguments
from workbench.worker.validation import in_memory

_SECONDS, _LONGEST, _PART_SECONDS = 3.0, 8.0, 1.5
_REPEATED_BATCHES, _TRACED_STEPS = 4, 20
_LEAST_PREDICT_CALLS = 5
_LEAST_PER_EPOCH = 1_000_000
_LIST_OF_LOSSES = 2_000  # bytes a step that a loop may keep: most keep a few numbers of each
# Runs one part of training while the given function returns True.
Drive = Callable[[Callable[[int], bool]], None]


@FindLeaks.handler
def find_leaks(job: Job[float | LeakReport], call: FindLeaks) -> LeakReport:
    search = _LeakSearch(job, call.room)
    return search.run(search.users_callbacks() if call.callbacks else [])


class _LeakSearch:
    def __init__(self, job: Job[float | LeakReport], room: int) -> None:
        self.job, self.room = job, room
        self.setup = Setup(job.workload, job.config).apply()
        self.notes: list[str] = []
        self.loop, self.traces = self.setup.new_loop(), TraceCounter(self.notes)
        self.epochs = 0
        self.predictions: collections.Counter[tuple[str, int]] = collections.Counter()
        predict = keras_private.FIT_OWNER.predict

        @functools.wraps(predict)
        def counted(*args: Any, **kwargs: Any) -> Any:
            self.predictions.update((site.file, site.line) for site in users_stack()[-1:])
            return predict(*args, **kwargs)

        keras_private.FIT_OWNER.predict = counted

    def users_callbacks(self) -> list[Any]:
        workload = self.job.workload
        if reason := workload.left_behind.get("callbacks"):
            self.notes.append(f"Your callbacks did not run. {reason}")
            return []
        found = own_callbacks(restore_callbacks(workload, self.setup.model))
        names = ", ".join(type(callback).__name__ for callback in found)
        self.notes.append(
            f"These callbacks ran: {names}." if found else "fit has no callbacks of your own."
        )
        return list(found)

    def run(self, callbacks: list[Any]) -> LeakReport:
        self.loop.first_step(self.setup.warm_up_arguments())
        # TensorFlow's caches and shuffle buffers grow too, but no further than the data.
        arguments = self.setup.quick_arguments()
        validation = restore_validation(self.job.workload) if callbacks else None
        with_validation = {"validation_data": in_memory(validation, 1)[0]} if validation else {}
        growth = Growth(_SECONDS, _LONGEST, self.room // 2)
        self.loop.run(arguments | with_validation, self._script(growth.keep_going), callbacks)
        trend, looping = growth.trend(), self._predictions_in_loops(growth.steps / 10 + self.epochs)
        self.job.send(0.5)
        least = 0 if self.job.workload.capabilities.has_fit else _LIST_OF_LOSSES
        leak = (
            self._locate(trend, callbacks, with_validation)
            if trend and trend.grows and trend.per_step > least
            else None
        )
        if callbacks and not leak:
            leak = self._per_epoch(callbacks, with_validation)
            looping = looping or self._predictions_in_loops(_LEAST_PREDICT_CALLS * self.epochs)
        if trend is None:
            self.notes.append("The steps are too slow to look for a leak in the time given.")
        findings = [*filter(None, [leak]), *looping, *self.traces.findings()]
        return LeakReport(
            findings,
            trend and dataclasses.replace(trend, grows=trend.grows and bool(leak)),
            self.notes,
        )

    def _script(
        self, keep_going: Callable[[int], bool], per_epoch: bool = False
    ) -> Controller[None]:
        self.epochs = 0
        self.predictions.clear()
        yield from turns.one_call()
        while True:
            ended = yield
            self.epochs += ended
            if ended == per_epoch and not keep_going(
                1 if per_epoch else self.loop.model.steps_per_execution
            ):
                return

    def _predictions_in_loops(self, usual: float) -> list[Finding]:
        counts = self.predictions.most_common()
        return [
            _predict_in_loop(where, count)
            for where, count in counts
            if count >= max(_LEAST_PREDICT_CALLS, usual)
        ]

    def _grows(self, drive: Drive, least: float) -> tuple[bool, Where]:
        """Whether a part leaks more than `least` bytes a step, and the user's line that allocates them."""
        growth = Growth(_PART_SECONDS, _PART_SECONDS, self.room // 8)
        drive(growth.keep_going)
        trend = growth.trend()
        if not (trend and trend.grows and trend.per_step > least):
            return False, None
        return True, self._allocating_line(drive)

    def _allocating_line(self, drive: Drive) -> Where:
        lines: list[tuple[str, int]] = []
        left = iter(range(_TRACED_STEPS, -1, -1))
        with tracing_allocations(lines, _TRACED_STEPS):
            drive(lambda _: next(left) > 0)
        return next(iter(lines), None)

    def _training(
        self, arguments: dict[str, Any], callbacks: Sequence[Any], per_epoch: bool = False
    ) -> Any:
        return lambda keep_going: self.loop.run(
            arguments, self._script(keep_going, per_epoch), callbacks
        )

    def _locate(
        self, trend: MemoryTrend, callbacks: list[Any], with_validation: dict[str, Any]
    ) -> Finding | None:
        epochs, least = self.epochs, trend.per_step / 4
        grows, line = self._grows(_reading(self._same_batches(self.setup.pipeline)), least)
        if grows:
            name, called, where = self._leaking_stage()
            return _leak(trend, name, f"the pipeline, in {called}", line, where)
        held, model = for_fit(held_arguments(self.setup)), self.setup.model
        grows, line = self._grows(self._training(held, []), least)
        if grows:
            return _leak(
                trend, model.name, "the model's step", line, definition(type(model).train_step)
            )
        for callback in callbacks:
            grows, line = self._grows(self._training(held | with_validation, [callback]), least)
            if grows:
                return _callback_leak(trend, callback, line)
        if epochs >= 3 and not callbacks:
            line = self._allocating_line(self._training(self.setup.quick_arguments(), []))
            return _leak(
                trend,
                model.name,
                "training, though neither the pipeline nor the model alone",
                line,
                None,
            )
        if not callbacks:
            self.notes.append(
                "Memory grows as new data is read, but not when the same data comes again: a cache"
                " fills."
            )
        return None

    def _same_batches(self, pipeline: Stage | None) -> Any:
        """Repeat a few batches.

        A cache of the user's own then stops growing, but a leak does not.
        """
        arguments = for_fit(
            self.setup.arguments, pipeline and without(without_waits(pipeline), "shuffle")
        )
        return as_dataset({**arguments, "shuffle": False}).take(_REPEATED_BATCHES).repeat()

    def _leaking_stage(self) -> tuple[str, str, Where]:
        if not (pipeline := self.setup.pipeline):
            name, kind, where = data_source(self.setup.arguments["x"], self.setup.workload.origins)
            return name, f"the {kind} `{name}`", where
        stages = list(without(without_waits(pipeline), "shuffle").walk())
        *others, last = [
            stage for stage in stages if stage.calls_python or stage.kind == "generator"
        ] or stages
        leaking = (
            stage
            for stage in others
            if self._grows(_reading(build(stage).take(128).repeat()), 0)[0]
        )
        stage = next(leaking, last)
        return stage.label, f"the {stage.name}", stage.location

    def _per_epoch(self, callbacks: list[Any], with_validation: dict[str, Any]) -> Finding | None:
        """Epochs of two steps, for callbacks that act at an epoch's end."""
        short = {
            "x": for_fit(held_arguments(self.setup))["x"].take(2),
            "shuffle": False,
            **with_validation,
        }
        for callback in callbacks:
            growth = Growth(_PART_SECONDS, _SECONDS, self.room // 4)
            drive = self._training(short, [callback], per_epoch=True)
            drive(growth.keep_going)
            if (trend := growth.trend()) and trend.grows and trend.per_step > _LEAST_PER_EPOCH:
                trend = dataclasses.replace(trend, seconds_left=None)
                return _callback_leak(trend, callback, self._allocating_line(drive), "epoch")
        return None


def _reading(dataset: Any) -> Drive:
    def drive(keep_going: Callable[[int], bool]) -> None:
        elements: Iterator[Any] = iter(dataset)
        while next(elements, None) is not None and keep_going(1):
            pass

    return drive


def _predict_in_loop(where: tuple[str, int], count: int) -> Finding:
    message = (
        f"predict is called in a loop ({place(*where)}): {count} times here. Each call sets up a"
        " pipeline anew, which costs time and can keep memory. Use predict_on_batch, or predict"
        " all at once."
    )
    return new_finding("predict_in_loop", "predict", where, message, severity="warning")


def _callback_leak(trend: MemoryTrend, callback: Any, line: Where, unit: str = "step") -> Finding:
    name = type(callback).__name__
    hooks = (
        definition(getattr(callback, hook))
        for hook in dir(keras.callbacks.Callback)
        if hook.startswith("on_")
    )
    return _leak(trend, name, f"the callback `{name}`", line, next(filter(None, hooks), None), unit)


def _size(count: float) -> str:
    return (
        f"{count / 2**20:,.1f} MiB"
        if count >= 2**20
        else f"{count / 2**10:,.{0 if count >= 2**13 else 1}f} KiB"
    )


def _leak(
    trend: MemoryTrend, name: str, part: str, line: Where, where: Where, unit: str = "step"
) -> Finding:
    low, high = trend.interval
    kept = f": what {place(*line)} allocates is kept" if line else in_brackets(where)
    left = trend.seconds_left
    until = (
        ""
        if left is None
        else f" At this pace memory runs out in {left / 60:,.{1 if left < 600 else 0}f} minutes."
    )
    growth = f"{_size(trend.per_step)} each {unit} ({_size(max(0, low))} to {_size(high)})"
    remedy = "Keep a summary in the place of the values, or bound what holds them."
    return new_finding(
        "memory_leak",
        name,
        line or where,
        f"Memory grows by {growth} in {part}{kept}.{until} {remedy}",
    )
