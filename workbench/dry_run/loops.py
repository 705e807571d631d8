"""The user's own loops in a dry run: those in which variables learn are cut short, and recorded."""

import collections
import sys
import threading
import time
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from workbench.compat.interfaces import OptimizerLike, VariableLike
from workbench.compat.tensorflow_private import unconverted
from workbench.dry_run import variation
from workbench.dry_run.cuts import Stretch, ends_a_call
from workbench.dry_run.record import TrainingCall
from workbench.dry_run.recorder import Recorder
from workbench.dry_run.sources import PlainLoop
from workbench.dry_run.tally import Tally
from workbench.dry_run.values import sample_of, scalars_in

# For a loop around `fit`, such as that of K-fold: later lines may count on all its rounds.
_FITS_SECONDS = 4.0


class LoopWatcher:
    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder
        self.running: list[WatchedLoop] = []  # outermost first
        # That have ended, by depth.
        self.learning_loops: collections.Counter[int] = collections.Counter()
        self.training: TrainingCall | None = None
        self.tally: Tally | None = None
        self._optimizers: dict[int, Any] = {}
        self._variables: dict[int, Any] = {}  # that learn
        self._is_varied = False

    @property
    def is_watching(self) -> bool:
        in_main_thread = threading.current_thread() is threading.main_thread()
        return in_main_thread and not self.recorder.is_within_keras and not tf.inside_function()

    def new_loop(self) -> PlainLoop:
        return WatchedLoop(self) if self.is_watching else PlainLoop()

    def note_gradient(self) -> None:
        """A gradient outside `fit` is the sign of a training.

        Within a graph, these notes come only once.
        """
        if not self.recorder.is_within_fit:
            self.begin_training()

    def note_optimizer(self, optimizer: OptimizerLike) -> None:
        if not self.recorder.is_within_fit:
            self._optimizers[id(optimizer)] = optimizer
            self.begin_training()

    def note_assignment(self, variable: VariableLike) -> None:
        may_learn = self.training or any(loop.reads_dataset for loop in self.running)
        if (
            may_learn
            and not self.recorder.is_within_fit
            and variable.trainable
            and variable.dtype.is_floating
        ):
            self._variables[id(variable)] = variable
            self.begin_training()

    def begin_training(self) -> TrainingCall:
        self.training = self.training or self.recorder.begin_training("loop", None)
        return self.training

    def vary_once(self) -> None:
        if self._variables and not self._is_varied:
            self._is_varied = True
            variation.redraw(self.recorder.plan.variation, list(self._variables.values()))

    def end_training(self, logs: dict[str, float], updates: int, seconds: float) -> None:
        training, self.training = self.begin_training(), None
        training.logs, training.updates, training.seconds = logs, updates, seconds
        training.outputs = sample_of([variable.numpy() for variable in self._variables.values()])
        training.shapes_vary = bool(self.tally and self.tally.shapes_vary)
        self.recorder.end_training(training)

    def updates(self) -> int:
        return sum(int(optimizer.iterations.numpy()) for optimizer in self._optimizers.values())

    def progress(self) -> tuple[int, bytes]:
        """Return a value that changes whenever something learns outside a `fit`."""
        if self._optimizers or not self._variables:
            return self.updates(), b""
        return 0, np.asarray(next(reversed(self._variables.values()))).tobytes()

    def tapped(self, dataset: Any) -> Any:
        """Count the batches if the innermost loop is about to go through this dataset."""
        if not (self.is_watching and self.running and self.running[-1].is_starting):
            return dataset
        loop = self.running[-1]
        loop.is_starting, loop.reads_dataset = False, True
        if not self.recorder.plan.is_thorough or any(
            outer.reads_dataset for outer in self.running[:-1]
        ):
            return dataset
        loop.tally = tally = self.tally = self.tally or Tally(tf.distribute.get_strategy())
        tally.restart()
        variation.reorder(0 if self._is_varied else self.recorder.plan.variation, dataset)

        def counted(*parts: Any) -> Any:
            tally.count(parts)
            return parts if type(dataset.element_spec) is tuple else parts[0]

        in_step = tf.data.Options()  # a batch that is fetched ahead must not count
        in_step.experimental_optimization.inject_prefetch = False
        return dataset.map(unconverted(counted)).with_options(in_step)


class WatchedLoop(PlainLoop):
    def __init__(self, watcher: LoopWatcher) -> None:
        super().__init__()
        self.is_starting = True
        self.reads_dataset = False
        self.tally: Tally | None = None
        self._watcher, self._recorder = watcher, watcher.recorder
        self._rounds = 0

    def __enter__(self) -> Any:
        watcher, depth = self._watcher, len(self._watcher.running)
        self._frame = sys._getframe(1)  # noqa: SLF001
        self._progress, self._fits, self._began = (
            watcher.progress(),
            self._recorder.fits,
            time.monotonic(),
        )
        self._scalars = {} if depth else scalars_in(self._frame.f_locals)
        key = ("loop", depth, watcher.learning_loops[depth])
        self._stretch = Stretch(
            self._recorder.cuts,
            key,
            self._recorder.seconds_for(not self._recorder.is_past_examined),
        )
        watcher.running.append(self)
        return self

    def __exit__(self, *error: object) -> None:
        watcher = self._watcher
        watcher.running.pop()
        has_learnt = watcher.progress() != self._progress
        if has_learnt or self._has_fitted:
            watcher.learning_loops[len(watcher.running)] += 1
        if any(error) or not has_learnt:
            return
        updates = watcher.updates() - self._progress[0]
        if self.tally:
            watcher.begin_training().epochs.append(
                self.tally.end_epoch(updates=updates, is_whole=self.is_exhausted)
            )
        if not watcher.running:
            scalars = scalars_in(self._frame.f_locals).items() - self._scalars.items()
            watcher.end_training(dict(scalars), updates, time.monotonic() - self._began)

    @property
    def _has_fitted(self) -> bool:
        return self._recorder.fits > self._fits

    def over(self, items: Iterable[Any]) -> Iterator[Any]:
        for item in items:
            self.is_starting = False
            yield item
            if self._is_cut():
                return
        self.is_exhausted = True

    def goes_on(self) -> bool:
        is_first, self.is_starting = self.is_starting, False
        return is_first or not self._is_cut()

    def _is_cut(self) -> bool:
        self._rounds += 1
        recorder = self._recorder
        self._watcher.vary_once()
        if self._has_fitted:
            is_good_place = (
                recorder.is_past_examined and time.monotonic() - self._began > _FITS_SECONDS
            )
        else:
            is_good_place = ends_a_call(
                self._rounds, recorder.plan.steps_per_call if self.reads_dataset else 1
            )
        if not self._stretch.is_due(self._rounds, is_good_place):
            return False
        if self._has_fitted or self._watcher.progress() != self._progress:
            self._stretch.cut(self._rounds)
        return self._stretch.is_cut
