"""Time a validation with Keras's own `evaluate`: all of it if it is short, or else its start."""

import contextlib
import math
import time
from statistics import fmean
from typing import Any

import numpy as np
import tensorflow as tf

from workbench.capture.stages import Stage
from workbench.compat import image_flows, keras_private, tensorflow_private
from workbench.protocol.messages import Readback
from workbench.worker.feed import batch_size_of, examples_in, for_fit
from workbench.worker.pipeline import samples
from workbench.worker.setup import Setup
from workbench.worker.timing.cached_flows import FlowStandIns
from workbench.worker.timing.later_epochs import Planner
from workbench.worker.validation import plain_steps

_SECONDS = 0.25
_LEAST_CALLS = 3
_NEARLY_DONE = 0.7  # a validation that has got through this share of its steps is not cut


class _Enough(BaseException):
    """Leaves `evaluate`, with the latest logs."""


class ValidationTimer:
    def __init__(self, setup: Setup, arguments: dict[str, Any], counting_seconds: float) -> None:
        self._setup = setup
        self.seconds: list[float] = []  # of each round; empty while its length is unknown
        self._traces = 0
        given = arguments | {"shuffle": False}
        self._limit = given.pop("steps")
        self._steps = self._limit or _steps_in(
            setup.own_validation or arguments, setup, counting_seconds
        )
        self._uncached = None  # the batches of the first validation, which fills a cache
        x = given["x"]
        if isinstance(x, Stage) and any(stage.kind == "cache" for stage in x.chain()):
            self._uncached = keras_private.batches(for_fit(given, samples.without_waits(x)))
            planner = Planner(setup.loop, given, Readback(), lambda _: None)
            given["x"] = planner.briefly_filled(x, lambda sizes: sizes)
        elif image_flows.is_cached(x):
            flow = FlowStandIns(x)
            self._uncached = keras_private.batches(given | {"x": flow.first_epoch()})
            given["x"] = flow.later_epoch()
        started = time.perf_counter()
        self._batches = keras_private.batches(for_fit(given))  # `fit` too makes them once
        # What the first validation takes beyond the later ones.
        self.first_extra = time.perf_counter() - started
        test_step = setup.model.test_step

        def counted(data: Any) -> Any:
            self._traces += not tf.executing_eagerly()
            return test_step(data)

        keras_private.set_attribute(
            setup.model, "test_step", tensorflow_private.unconverted(counted)
        )

    def time(self, callbacks: list[Any]) -> dict[str, Any]:
        """Time one more round, and return the logs as callbacks get them."""
        uncached = 0.0
        if self._uncached is not None:
            uncached, _ = self._evaluate(self._uncached, callbacks)
            self._uncached = None
        seconds, logs = self._evaluate(self._batches, callbacks)
        if seconds:
            self.seconds.append(seconds)
        self.first_extra += max(0.0, uncached - seconds)
        return {f"val_{name}": value for name, value in logs.items()}

    def _evaluate(
        self, batches: Any, callbacks: list[Any], may_repeat: bool = True
    ) -> tuple[float, dict[str, Any]]:
        """Return a whole validation's seconds without tracing, or 0 if unknown; and its logs."""
        model = self._setup.model
        traces = self._traces
        started = last = time.perf_counter()
        deadline = math.inf  # it starts anew after each trace
        steps = 0
        tracing: list[float] = []  # the seconds of each call that traced the step
        others: list[float] = []  # and of each other call, except the very first

        # This is no callback: one for each batch makes Keras fetch the logs, which costs as much as
        # a small step.
        def watched(iterator: Any) -> Any:
            nonlocal traces, last, deadline, steps
            result = test(iterator)
            self._setup.devices.synchronise()
            now = time.perf_counter()
            if traces != self._traces:
                tracing.append(now - last)
            elif steps:
                others.append(now - last)
            if traces != self._traces or not steps:
                deadline = now + _SECONDS
            traces = self._traces
            last = now
            steps += fused
            has_enough = now > deadline and steps > _LEAST_CALLS * fused
            if has_enough and steps < _NEARLY_DONE * (self._steps or math.inf):
                raise _Enough(result)
            return result

        is_plain = model.distribute_strategy.num_replicas_in_sync > 1 or self._setup.config.pins
        was_cut = False
        with plain_steps(model) if is_plain else contextlib.nullcontext():
            model.make_test_function()
            test = model.test_function
            fused = model.steps_per_execution
            keras_private.set_attribute(model, "test_function", watched)
            try:
                logs = model.evaluate(
                    batches, steps=self._limit, callbacks=callbacks, verbose=0, return_dict=True
                )
            except _Enough as enough:
                logs = {name: np.asarray(value).tolist() for name, value in enough.args[0].items()}
                was_cut = True
            finally:
                keras_private.set_attribute(model, "test_function", test)
        seconds = time.perf_counter() - started
        if was_cut:
            usual = fmean(others)
            for_tracing = sum(max(0.0, took - usual) for took in tracing)
            self.first_extra += for_tracing
            if not self._steps:
                return 0.0, logs
            return seconds - for_tracing + (self._steps - steps) / fused * usual, logs
        if tracing and may_repeat:  # it is short, so it can be timed again without the tracing
            again, logs = self._evaluate(batches, callbacks, may_repeat=False)
            self.first_extra += max(0.0, seconds - again)
            return again, logs
        return seconds, logs


def _steps_in(own: dict[str, Any], setup: Setup, seconds: float) -> int | None:
    """Count the steps from the user's own examples, since a knob's stages can hide their number."""
    size = batch_size_of(own)
    examples = examples_in(own, size or 1, seconds)
    if not (examples and size):
        return examples
    return math.ceil(examples / (setup.readback.effective.validation_batch_size or size))
