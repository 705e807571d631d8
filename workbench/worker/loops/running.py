"""`OwnLoop`: the user's loop, with the same events that `Loop` gets from Keras's `fit`."""

import contextlib
import functools
import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from statistics import fmean
from typing import Any

import tensorflow as tf

from workbench.capture.loops.batches import Batches, rows_in
from workbench.capture.loops.step import Groups
from workbench.capture.loops.step_model import StepModel
from workbench.compat import keras_private, tensorflow_private
from workbench.errors import WorkloadError
from workbench.protocol.calls import TimedPart
from workbench.worker.feed import rows
from workbench.worker.loop import Loop
from workbench.worker.loops.grouping import in_groups

_TOO_OFTEN = 8  # traces; a short last batch or a few buckets take fewer
_MOST_AVERAGED = 256  # results of steps, for the logs


class OwnLoop(Loop):
    model: StepModel

    def __init__(self, model: StepModel, synchronise: Callable[[], None]) -> None:
        self._calls = self._one_by_one if model.steps_per_execution == 1 else self._in_groups
        self._grouped: Any = None
        self._graph: Any = None
        self._patches = contextlib.ExitStack()  # for the rest of this process
        super().__init__(model, True, synchronise)
        self.traces_short_batch = model.steps_per_execution == 1

    def _instrument(self) -> None:
        def traced(_: Any) -> None:
            self.traces += 1

        self._fit = self._epochs
        self._sizes = None
        self.compiled_by_xla = self.model.jit_compile
        tensorflow_private.watch_tracing(traced)
        for optimizer in keras_private.optimizer_attributes(self.model).values():
            self._watch_loss_scaling(optimizer)

    @property
    def logs(self) -> dict[str, Any]:
        """The means since the model's metrics were reset, or the last step's if it keeps none."""
        kept = self.model.kept or [self.model.results]
        stride = 1 + len(kept) // _MOST_AVERAGED
        each = list(map(self.model.logs, kept[::stride]))
        return {
            name: tf.constant(fmean(float(logs[name]) for logs in each if name in logs))
            for name in each[-1]
        }

    def why_recompiled(self, with_xla: bool) -> str | None:
        if len(self.tracing_seconds) < _TOO_OFTEN:
            return None
        return "The step is traced again and again"

    def _epochs(
        self,
        x: Any,
        epochs: int,
        callbacks: Sequence[Any] = (),
        steps_per_epoch: int | None = None,
        **_: Any,
    ) -> None:
        for hooks in callbacks:
            hooks.on_train_begin(None)
        for epoch in range(epochs):
            self.model.begin_epoch(epoch)
            as_given = self.model.as_given if isinstance(x, tf.data.Dataset) else None
            iterator = map(as_given, x) if as_given else iter(x)
            self._hold(iterator)
            traces = self.traces
            started = time.perf_counter()
            examples = self._examples
            for _call in itertools.islice(self._calls(iterator), steps_per_epoch):
                if self.traces != traces:
                    self.tracing_seconds.append(time.perf_counter() - started)
                self._on_event(False)
                traces = self.traces
                started = time.perf_counter()
            if self._examples == examples and isinstance(x, Batches):
                raise WorkloadError(
                    "The loop's data gave no example. A measurement reads it many times, so it must"
                    " start anew each time."
                )
            for hooks in callbacks:
                hooks.on_epoch_end(epoch, None)

    def _count(self, batch: Any, steps: int = 1) -> None:
        self._examples += steps * rows_in(batch)
        self._steps += steps

    def _one_by_one(self, batches: Iterator[Any]) -> Iterator[None]:
        model = self.model
        cores = model.recording()
        for index, batch in enumerate(batches):
            model.step.body(cores, batch, index)
            self._count(batch)
            if model.kept is not None:
                model.kept.append(_small(model.results))
            yield

    def _in_groups(self, batches: Iterator[Any]) -> Iterator[None]:
        model = self.model
        groups = model.step.groups
        size = model.steps_per_execution
        assert isinstance(groups, Groups)

        def step(batch: Any) -> Any:
            self._counts.assign_add(tf.stack([rows(batch), 1]))
            return groups.step(model.cores, batch, 0)

        if not self._grouped:
            self._grouped = in_groups(tensorflow_private.unconverted(step), size)
        taken = 0
        for result in self._grouped(batches):
            groups.rest((), result, taken)
            taken += 1
            model.results = {0: result}
            if model.kept is not None:
                model.kept.append(model.results)
            if taken % size == 0:
                yield
        if taken % size:  # the last group was short
            yield

    def isolate(self, part: TimedPart, fused: int) -> None:
        """Time only a part of each step from now on."""
        if part == "input":
            self._calls = self._reading
        if part in {"held", "fused"}:
            self._patches.enter_context(_with_first_numbers())
        if part == "fused":
            self._calls = self._repeating
            self._repeats = fused

    def _reading(self, batches: Iterator[Any]) -> Iterator[None]:
        for batch in batches:
            self._count(batch)
            yield

    def _repeating(self, batches: Iterator[Any]) -> Iterator[None]:
        """Repeat the first step's calls in one graph, to show what they cost without Python."""
        batch = next(batches)
        calls = []

        def noting(graph: Any, /, *args: Any, **kwargs: Any) -> Any:
            calls.append(functools.partial(graph, *args, **kwargs))
            return calls[-1]()

        def all_calls(at: Any) -> Any:
            for call in calls:
                call()
            return [at + 1]

        def repeat() -> None:
            tf.while_loop(lambda at: at < self._repeats, all_calls, [0], parallel_iterations=1)

        if self._graph is None:
            tf.config.run_functions_eagerly(False)
            graphs = (
                core if isinstance(core, tensorflow_private.Function) else tf.function(core)
                for core in self.model.cores
            )
            self.model.step.body([functools.partial(noting, graph) for graph in graphs], batch, 0)
            self._graph = tf.function(repeat, autograph=False)
        while True:
            self._graph()
            self._count(batch, self._repeats)
            yield


def _small(results: dict[int, Any]) -> dict[int, Any]:
    """Return the results without large tensors, such as the model's outputs."""

    def small(value: Any) -> Any:
        return None if len(getattr(value, "shape", ())) > 1 else value

    return {place: tf.nest.map_structure(small, result) for place, result in results.items()}


def _with_first_numbers() -> Any:
    """Have each tf.function keep the Python numbers of its first call, so that none retraces."""
    first: dict[tuple[int, object], Any] = {}

    def call(original: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        def kept(key: object, value: Any) -> Any:
            if type(value) in (int, float):
                return first.setdefault((id(function), key), value)
            return value

        keywords = {name: kept(name, value) for name, value in kwargs.items()}
        return original(function, *itertools.starmap(kept, enumerate(args)), **keywords)

    return tensorflow_private.around_function_calls(call)
