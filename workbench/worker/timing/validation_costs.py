"""Time a validation with Keras's own `evaluate`: all of it if it is short, and else its start."""

import contextlib
import math
import time
from statistics import fmean
from typing import Any

import numpy as np
import tensorflow as tf

from workbench.capture.stages import Stage
from workbench.compat import keras_private, tensorflow_private
from workbench.protocol.messages import Readback
from workbench.worker.feed import batch_size_of, examples_in, for_fit
from workbench.worker.pipeline import samples
from workbench.worker.setup import Setup
from workbench.worker.timing.later_epochs import Planner
from workbench.worker.validation import plain_steps

_SECONDS, _LEAST_CALLS = 0.25, 3


class _Enough(BaseException):
    """Leaves `evaluate`, with the latest logs."""


class ValidationTimer:
    def __init__(self, setup: Setup, arguments: dict[str, Any], counting_seconds: float) -> None:
        self._setup, self._model = setup, setup.model
        # Of each round; empty while the validation's length is unknown.
        self.seconds: list[float] = []
        self.first_extra = 0.0  # what the first one takes beyond the later ones
        self._traces, self._limit = 0, arguments["steps"]
        self._steps = self._limit or _steps_in(
            setup.own_validation or arguments, setup, counting_seconds
        )
        given = {name: value for name, value in arguments.items() if name != "steps"} | {
            "shuffle": False
        }
        x, self._uncached = given["x"], None
        if isinstance(x, Stage) and any(stage.kind == "cache" for stage in x.chain()):
            self._uncached = keras_private.batches(for_fit(given, samples.without_waits(x)))
            given["x"] = Planner(setup.loop, given, Readback(), lambda _: None).briefly_filled(
                x, lambda sizes: sizes
            )
        started = time.perf_counter()
        self._batches = keras_private.batches(for_fit(given))  # `fit` too makes them once
        self.first_extra += time.perf_counter() - started
        test_step = self._model.test_step

        def counted(data: Any) -> Any:
            self._traces += not tf.executing_eagerly()
            return test_step(data)

        keras_private.set_attribute(
            self._model, "test_step", tensorflow_private.unconverted(counted)
        )

    def time(self, callbacks: list[Any]) -> dict[str, Any]:
        """One more round. Returns the logs, as callbacks get them."""
        uncached = (
            self._evaluate(self._uncached, callbacks)[0] if self._uncached is not None else None
        )
        seconds, logs = self._evaluate(self._batches, callbacks)
        self.seconds += [seconds] if seconds else []
        self.first_extra += max(0.0, (uncached or 0) - (seconds or 0))
        self._uncached = None
        return {f"val_{name}": value for name, value in logs.items()}

    def _evaluate(
        self, batches: Any, callbacks: list[Any], may_repeat: bool = True
    ) -> tuple[float | None, dict[str, Any]]:
        model, traces, last = self._model, self._traces, time.perf_counter()
        # The steps so far, the call's seconds, and whether it traced.
        calls: list[tuple[int, float, bool]] = []

        deadline = math.inf  # it starts anew after each trace

        def watched(iterator: Any) -> Any:
            """Not a callback: one for each batch makes Keras fetch the logs, which costs as much as a small step."""
            nonlocal traces, last, deadline
            result, steps = test(iterator), (len(calls) + 1) * model.steps_per_execution
            self._setup.devices.synchronise()
            calls.append((steps, (now := time.perf_counter()) - last, traces != self._traces))
            traces, last = self._traces, now
            deadline = now + _SECONDS if len(calls) == 1 or calls[-1][2] else deadline
            if (
                len(calls) > _LEAST_CALLS
                and now > deadline
                and steps < 0.7 * (self._steps or math.inf)
            ):
                raise _Enough(result)
            return result

        is_plain = model.distribute_strategy.num_replicas_in_sync > 1 or self._setup.config.pins
        with plain_steps(model) if is_plain else contextlib.nullcontext():
            model.make_test_function()
            test, started, was_cut = model.test_function, last, False
            keras_private.set_attribute(model, "test_function", watched)
            try:
                logs = model.evaluate(
                    batches, steps=self._limit, callbacks=callbacks, verbose=0, return_dict=True
                )
            except _Enough as enough:
                logs, was_cut = (
                    {name: np.asarray(value).tolist() for name, value in enough.args[0].items()},
                    True,
                )
            finally:
                keras_private.set_attribute(model, "test_function", test)
        seconds = time.perf_counter() - started
        if any(traced for *_, traced in calls) and not was_cut and may_repeat:  # it is short
            again, logs = self._evaluate(batches, callbacks, may_repeat=False)
            self.first_extra += max(0.0, seconds - (again or 0))
            return again, logs
        if not was_cut:
            return seconds, logs
        usual = fmean(took for _, took, traced in calls[1:] if not traced)
        tracing = sum(max(0.0, took - usual) for _, took, traced in calls if traced)
        self.first_extra += tracing
        calls_left = self._steps and (self._steps - calls[-1][0]) * len(calls) / calls[-1][0]
        return (seconds - tracing + calls_left * usual if calls_left else None), logs


def _steps_in(own: dict[str, Any], setup: Setup, seconds: float) -> int | None:
    """From the examples of the user's own validation, since a knob's stages can hide their number."""
    size = batch_size_of(own) or 1
    examples, knobs = examples_in(own, size, seconds), setup.readback.effective
    return examples and math.ceil(
        examples / ((batch_size_of(own) and knobs.validation_batch_size) or size)
    )
