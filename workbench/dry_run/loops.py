"""The user's own loops in a dry run: those in which variables learn are cut, and recorded."""

import collections
import sys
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

# A loop around `fit`, such as that of K-fold, gets this long: later lines may need all its rounds.
_FITS_SECONDS = 4.0


class LoopWatcher:
    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder
        self.running: list[WatchedLoop] = []  # outermost first
        # The number of loops that learnt and have ended, at each depth.
        self.learning_loops: collections.Counter[int] = collections.Counter()
        self.training: TrainingCall | None = None
        self.tally: Tally | None = None
        self._optimizers: dict[int, Any] = {}
        self._variables: dict[int, Any] = {}  # that learn
        self._is_varied = False

    def new_loop(self) -> PlainLoop:
        return WatchedLoop(self) if self.recorder.is_in_users_code else PlainLoop()

    def note_gradient(self) -> None:
        """Take a gradient outside `fit` as the sign of a training.

        Within a graph, these notes come only once.
        """
        if not self.recorder.is_within_fit:
            self.begin_training()

    def note_optimizer(self, optimizer: OptimizerLike, /, *_: Any, **__: Any) -> None:
        if not self.recorder.is_within_fit:
            self._optimizers[id(optimizer)] = optimizer
            self.begin_training()

    def note_assignment(self, variable: VariableLike, /, *_: Any, **__: Any) -> None:
        may_learn = self.training or any(loop.reads_dataset for loop in self.running)
        if not may_learn or self.recorder.is_within_fit:
            return
        if variable.trainable and variable.dtype.is_floating:
            self._variables[id(variable)] = variable
            self.begin_training()

    def begin_training(self) -> TrainingCall:
        self.training = self.training or self.recorder.begin_training("loop", None)
        return self.training

    def vary_once(self) -> None:
        if self._variables and not self._is_varied:
            self._is_varied = True
            variation.redraw(self.recorder.plan.variation, self._variables.values())

    def end_training(self, logs: dict[str, float], updates: int, seconds: float) -> None:
        training = self.begin_training()
        self.training = None
        training.logs = logs
        training.updates = updates
        training.seconds = seconds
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
        if not (self.recorder.is_in_users_code and self.running and self.running[-1].is_starting):
            return dataset
        *outer, loop = self.running
        loop.is_starting = False
        loop.reads_dataset = True
        if not self.recorder.plan.is_thorough or any(each.reads_dataset for each in outer):
            return dataset
        loop.tally = tally = self.tally = self.tally or Tally(tf.distribute.get_strategy())
        tally.restart()
        if not self._is_varied:
            variation.reorder(self.recorder.plan.variation, dataset)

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
        self._watcher = watcher
        self._recorder = watcher.recorder
        self._rounds = 0

    def __enter__(self) -> Any:
        watcher = self._watcher
        recorder = self._recorder
        depth = len(watcher.running)
        self._frame = sys._getframe(1)  # noqa: SLF001
        self._progress = watcher.progress()
        self._fits = recorder.fits
        self._began = time.monotonic()
        self._scalars = {} if depth else scalars_in(self._frame.f_locals)
        key = ("loop", depth, watcher.learning_loops[depth])
        seconds = recorder.seconds_for(is_examined=not recorder.is_past_examined)
        self._stretch = Stretch(recorder.cuts, key, seconds)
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
            training = watcher.begin_training()
            training.epochs.append(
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
        if self.is_starting:
            self.is_starting = False
            return True
        return not self._is_cut()

    def _is_cut(self) -> bool:
        self._rounds += 1
        recorder = self._recorder
        self._watcher.vary_once()
        if self._has_fitted:
            seconds = time.monotonic() - self._began
            is_good_place = recorder.is_past_examined and seconds > _FITS_SECONDS
        else:
            rounds_per_call = recorder.plan.steps_per_call if self.reads_dataset else 1
            is_good_place = ends_a_call(self._rounds, rounds_per_call)
        if not self._stretch.is_due(self._rounds, is_good_place):
            return False
        if self._has_fitted or self._watcher.progress() != self._progress:
            self._stretch.cut(self._rounds)
        return self._stretch.is_cut
