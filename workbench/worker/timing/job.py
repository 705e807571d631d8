"""Time what a job costs besides its steps, within a burst that is between two turns."""

import contextlib
import dataclasses
import io
import math
from statistics import median
from typing import Any

from workbench.capture.live import restore_schedule
from workbench.protocol.job_costs import JobCosts, TimeJob
from workbench.worker import explain
from workbench.worker.feed import batch_size_of, examples_in, first_batch_rows
from workbench.worker.loop import Loop
from workbench.worker.remembered import remembered
from workbench.worker.setup import Setup
from workbench.worker.timing.callback_costs import CallbackTimer
from workbench.worker.timing.validation_costs import ValidationTimer
from workbench.worker.validation import is_due

_SECOND_TRACE = 0.7  # of the first trace, which also makes the optimizer's variables


class JobTimer:
    def __init__(self, setup: Setup, loop: Loop) -> None:
        self._setup, self._loop = setup, loop
        self._validation: ValidationTimer | None = None
        self._callbacks: dict[bool, CallbackTimer] = {}  # with and without the user's own
        self._prepared_validation = 0.0

    def time(self, request: TimeJob, rate: float) -> JobCosts:
        """One more round. `rate` is that of the training, in examples per second."""
        setup, schedule = self._setup, restore_schedule(self._setup.workload)
        first = schedule.get("initial_epoch", 0)
        epochs = range(first, max(first + 1, request.epochs or 0))
        examples = self._examples(request)
        costs = JobCosts(
            epochs=request.epochs and len(epochs),
            examples=examples,
            startup=self._startup(examples),
        )
        if not examples:
            return costs
        try:
            with contextlib.redirect_stdout(io.StringIO()):  # progress bars
                costs = self._with_the_rest(costs, request, schedule, rate)
        except Exception as error:
            if explain.is_internal(error):
                raise
            setup.readback.steady = False
            return dataclasses.replace(
                costs, problem=f"The validation or a callback failed. {explain.located(error)}"
            )
        due = (
            sum(is_due(epoch, schedule.get("validation_freq", 1)) for epoch in epochs)
            if request.epochs
            else 1
        )
        return dataclasses.replace(costs, validations=due if costs.validation else 0)

    def _examples(self, request: TimeJob) -> int | None:
        """In an epoch of the data as the user wrote it. No knob changes that."""
        setup = self._setup
        own = setup.own_arguments
        size = batch_size_of(own) or first_batch_rows(own)
        if steps := own.get("steps_per_epoch"):
            return int(steps * size)
        return remembered(
            setup.workload, "examples", lambda: examples_in(own, size, request.counting_seconds)
        )

    def _startup(self, examples: int | None) -> float:
        readback, traces = self._setup.readback, self._loop.tracing_seconds
        again = [] if readback.recompiles else traces[1:]  # which then are in the steps' speed
        has_short_batch = self._loop.traces_short_batch and (examples or 0) % (
            readback.effective.batch_size or 1
        )
        if len(traces) == 1 and has_short_batch and self._setup.model.steps_per_execution == 1:
            again = [_SECOND_TRACE * traces[0]]  # the burst has not reached an epoch's end yet
        return (readback.startup or 0) + sum(again)

    def _with_the_rest(
        self, costs: JobCosts, request: TimeJob, schedule: dict[str, Any], rate: float
    ) -> JobCosts:
        setup, own = self._setup, request.own_callbacks
        size = setup.readback.effective.batch_size or 1
        if own not in self._callbacks:
            steps = math.ceil((costs.examples or 0) / size)
            self._callbacks[own] = CallbackTimer(
                setup, self._loop, own, schedule.get("verbose", "auto"), steps
            )
        callbacks, before = self._callbacks[own], setup.readback.preparing
        if self._validation is None and (arguments := setup.validation()):
            self._prepared_validation = setup.readback.preparing - before
            self._validation = ValidationTimer(setup, arguments, request.counting_seconds)
        left_out, fields = dict(callbacks.left_out), dict[str, Any]()
        if reason := setup.workload.left_behind.get("validation"):
            left_out["the validation"] = f"it could not be copied. {reason.rstrip('.')}"
        logs = self._validation.time(callbacks.in_validation) if self._validation else {}
        if self._validation and self._validation.seconds:
            later = median(self._validation.seconds)
            fields = {"validation": later, "first_validation": later + self._validation.first_extra}
        elif self._validation:
            left_out["the validation"] = "its length is unknown; validation_steps would give it"
        callbacks.time(logs, size / rate)
        return dataclasses.replace(
            costs,
            **fields,
            startup=costs.startup + self._prepared_validation,
            callbacks=callbacks.costs(),
            left_out=left_out,
            may_stop_early=callbacks.may_stop_early,
        )
