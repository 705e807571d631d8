"""`OwnLoop`: the user's loop, which gives the same events as Keras's `fit` does through `Loop`."""

import contextlib
import functools
import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from statistics import fmean
from typing import Any

import tensorflow as tf

from workbench.capture.loops.batches import rows_in
from workbench.capture.loops.step import Groups
from workbench.capture.loops.step_model import StepModel
from workbench.compat import keras_private, tensorflow_private
from workbench.protocol.calls import TimedPart
from workbench.worker.feed import rows
from workbench.worker.loop import Loop
from workbench.worker.loops.grouping import in_groups

_TOO_OFTEN = 8  # traces; a short last batch or a few buckets take fewer
_MOST_KEPT = 256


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

        self._fit, self._sizes = self._epochs, None
        self.compiled_by_xla = self.model.jit_compile
        tensorflow_private.watch_tracing(traced)
        for optimizer in keras_private.optimizer_attributes(self.model).values():
            self._watch_loss_scaling(optimizer)

    @property
    def logs(self) -> dict[str, Any]:
        """The means since the model's metrics were reset, if it keeps its results."""
        kept = self.model.kept or [self.model.results]
        each = [self.model.logs(results) for results in kept[:: 1 + len(kept) // _MOST_KEPT]]
        return {
            name: tf.constant(fmean(float(logs[name]) for logs in each if name in logs))
            for name in each[-1]
        }

    def why_recompiled(self, with_xla: bool) -> str | None:
        return (
            "The step is traced again and again"
            if len(self.tracing_seconds) >= _TOO_OFTEN
            else None
        )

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
            traces, started = self.traces, time.perf_counter()
            for _call in itertools.islice(self._calls(iterator), steps_per_epoch):
                if self.traces != traces:
                    self.tracing_seconds.append(time.perf_counter() - started)
                self._on_event(False)
                traces, started = self.traces, time.perf_counter()
            for hooks in callbacks:
                hooks.on_epoch_end(epoch, None)

    def _one_by_one(self, batches: Iterator[Any]) -> Iterator[None]:
        model = self.model
        body, cores = model.step.body, model.recording()
        for index, batch in enumerate(batches):
            body(cores, batch, index)
            self._examples += rows_in(batch)
            self._steps += 1
            if model.kept is not None:
                model.kept.append(_small(model.results))
            yield

    def _in_groups(self, batches: Iterator[Any]) -> Iterator[None]:
        model, groups, size = self.model, self.model.step.groups, self.model.steps_per_execution
        assert isinstance(groups, Groups)

        def step(batch: Any) -> Any:
            self._counts.assign_add(tf.stack([rows(batch), 1]))
            return groups.step(model.cores, batch, 0)

        self._grouped, index = (
            self._grouped or in_groups(tensorflow_private.unconverted(step), size),
            -1,
        )
        for index, result in enumerate(self._grouped(batches)):
            groups.rest((), result, index)
            model.results = {0: result}
            if model.kept is not None:
                model.kept.append(model.results)
            if (index + 1) % size == 0:
                yield
        if (index + 1) % size:
            yield

    def isolate(self, part: TimedPart, fused: int) -> None:
        """Time only a part of each step from now on."""
        if part == "input":
            self._calls = self._reading
        if part in {"held", "fused"}:
            self._patches.enter_context(_with_first_numbers())
        if part == "fused":
            self._calls, self._repeats = self._repeating, fused

    def _reading(self, batches: Iterator[Any]) -> Iterator[None]:
        for batch in batches:
            self._examples, self._steps = self._examples + rows_in(batch), self._steps + 1
            yield

    def _repeating(self, batches: Iterator[Any]) -> Iterator[None]:
        """The first step's calls, many times in one graph.

        It only shows what the work costs without Python.
        """
        batch, calls = next(batches), list[tuple[Any, Any, Any]]()

        def noting(graph: Any, *args: Any, **kwargs: Any) -> Any:
            calls.append((graph, args, kwargs))
            return graph(*args, **kwargs)

        def all_calls(at: Any) -> Any:
            for graph, args, kwargs in calls:
                graph(*args, **kwargs)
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
            self._examples, self._steps = (
                self._examples + self._repeats * rows_in(batch),
                self._steps + self._repeats,
            )
            yield


def _small(results: dict[int, Any]) -> dict[int, Any]:
    """Without large tensors, such as the model's outputs."""

    def small(value: Any) -> Any:
        return None if len(getattr(value, "shape", ())) > 1 else value

    return {place: tf.nest.map_structure(small, result) for place, result in results.items()}


def _with_first_numbers() -> Any:
    """Each tf.function keeps the Python numbers of its first call, so that none is traced again for a new one."""
    first: dict[tuple[int, object], Any] = {}

    def call(original: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        def kept(key: object, value: Any) -> Any:
            return (
                first.setdefault((id(function), key), value)
                if type(value) in (int, float)
                else value
            )

        return original(
            function,
            *itertools.starmap(kept, enumerate(args)),
            **{k: kept(k, v) for k, v in kwargs.items()},
        )

    return tensorflow_private.around_function_calls(call)
